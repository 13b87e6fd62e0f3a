"""Finds how a bundle's own steps number its classes, by giving them a block in which the network is sure."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from monai.data import MetaTensor

from voxboost.integrations.bundles.postprocessing import PREDICTION, Ending, has_no_effect
from voxboost.integrations.bundles.steps import keys_of, stock_name

_KEEP_NUMBERS = ("Invertd", "KeepLargestConnectedComponentd", "FillHolesd", "RemoveSmallObjectsd", "LabelFilterd")
_SIDE, _LOGIT = 12, 20.0

Paint = Callable[[Sequence[int]], int | None]  # the number for a voxel in just these channels, if it is known


def may_renumber(ending: Ending) -> bool:
    usual = (*_KEEP_NUMBERS, "Activationsd")
    others = [step for step in ending.steps if stock_name(step) not in usual and not has_no_effect(step)]
    if len(others) == 1 and stock_name(pick := others[0]) == "AsDiscreted":
        return any(pick.argmax) and any(each is not None for each in pick.threshold)
    return bool(others)


def number_of(ending: Ending, count: int, chosen: Sequence[int]) -> int | None:
    """None if the steps fail, or if it depends on the other channels."""
    found = set[int | None]()
    for slope in (1, -1):
        values = _probe(ending, count, chosen, slope)
        found.add(None if values is None else int(values.argmax() if len(values) > 1 else values.round()))
    return found.pop() if len(found) == 1 else None


def painting(ending: Ending, count: int) -> Paint | None:
    """None if the masks certainly stay masks."""
    values = _probe(ending, count, [0], 0) if count else None
    return functools.partial(number_of, ending, count) if values is None or len(values) == 1 else None


def _probe(ending: Ending, count: int, chosen: Sequence[int], slope: float) -> torch.Tensor | None:
    """The result's channels at one voxel."""
    scores = torch.linspace(0, slope, count) - _LOGIT
    scores[list(chosen)] = _LOGIT
    block = torch.ones(1, _SIDE, _SIDE, _SIDE)
    keys = {PREDICTION, *(key for step in ending.steps[:1] for key in keys_of(step))}  # an ensemble has several
    data: dict[str, Any] = {key: MetaTensor(block * scores.view(-1, 1, 1, 1)) for key in keys}
    data["image"] = MetaTensor(block)
    try:
        for step in ending.steps:
            data = data if stock_name(step) in _KEEP_NUMBERS else step(data)
        result = torch.as_tensor(data[ending.key]).as_subclass(torch.Tensor).float()
    except Exception:  # its own code may need a real scan
        return None
    is_block = result.shape[-3:] == block.shape[1:] and bool(result.isfinite().all())
    return result[..., _SIDE // 2, _SIDE // 2, _SIDE // 2].flatten() if is_block else None
