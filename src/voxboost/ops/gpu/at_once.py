"""The decision for a CUDA call that launches at once. Only its conversion to stock's layout waits."""

import functools
from typing import Any

import torch

from voxboost.core import recorder
from voxboost.core.geometry import is_channels_last
from voxboost.ops import conversions
from voxboost.ops.gpu import trial
from voxboost.ops.gpu.contest import Operands, Run, Verdict
from voxboost.ops.gpu.networks import Place
from voxboost.ops.operator import Call, Decision, How
from voxboost.pending import history
from voxboost.pending.placeholders import Shown


def decision(call: Call, how: How, verdict: Verdict, compute: Run, operands: Operands) -> Decision:
    """`compute` gets the operands, with the first as it lies. It must hold no tensor."""
    return Decision(functools.partial(run, call.operator.label, verdict, how.place, compute), operands)


def run(label: str, verdict: Verdict, place: Place | None, compute: Run, shown: Shown, x: Any, *others: Any) -> Any:
    x = history.opened(x)
    with recorder.step(label):
        trial.note(verdict, place)
        result = compute(x, *others)
    return tuple(_as_shown(y, shown) for y in result) if isinstance(result, tuple) else _as_shown(result, shown)


def _as_shown(y: torch.Tensor, shown: Shown) -> torch.Tensor:
    if shown.waits and shown.channels_first and y.is_floating_point() and is_channels_last(y):
        return history.wrap(y, channels_first=True)
    return conversions.exactly(y, shown.channels_first)
