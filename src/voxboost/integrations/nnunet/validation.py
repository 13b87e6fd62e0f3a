"""Checks a results folder's files as they are read, so that a fault in one is never blamed on a scan."""

import contextlib
import json
import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from voxboost.core.messages import cause
from voxboost.integrations import checkpoints
from voxboost.integrations.nnunet.plans import Unsupported, configuration_of

_ABSURD = 1e12  # no length is this large or its reciprocal, in any unit
_WRONG_UNIT = 100  # no planner moves this far from the training scans' spacing
_LARGEST_PATCH = 2**31  # voxels
_FLOAT32 = torch.finfo(torch.float32).max


class Checkpoint(NamedTuple):
    trainer: str
    configuration: str
    mirror: list[int]
    state: dict[str, torch.Tensor]


@contextlib.contextmanager
def blaming(path: Path) -> Iterator[None]:
    """Names this file in any error, for steps that read no other."""
    try:
        yield
    except Unsupported as error:
        raise Unsupported(f"{path}: {error}") from None
    except KeyError as error:
        raise ValueError(f"{path} is not whole, or not nnU-Net v2's: {error} is missing") from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    except (TypeError, AttributeError, IndexError, ArithmeticError, AssertionError, RuntimeError) as error:
        raise ValueError(f"{path} holds a value that nnU-Net would not write: {cause(error)}") from None


def read_json(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise ValueError(f"{path.parent} has no {path.name}")
    try:
        content = json.loads(path.read_bytes())  # which detects a byte order mark and UTF-16
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object, not {content!r:.60}")
    return content


def read_checkpoint(path: Path) -> Checkpoint:
    saved = checkpoints.read(path)
    with blaming(path):
        if not isinstance(saved, dict):
            raise ValueError(f"it holds a {type(saved).__name__}, where nnU-Net saves a dictionary")
        _require(saved, "trainer_name", "a name", _is_text)
        _require(saved["init_args"], "configuration", "a name", _is_text)
        weights, key = saved["network_weights"], "inference_allowed_mirroring_axes"
        if not isinstance(weights, dict):
            raise ValueError("network_weights is not a state_dict")
        if saved.get(key):
            _require(saved, key, "axes from 0 to 2, each once", _is_axes)
        mirror = [int(axis) for axis in saved.get(key) or ()]
        name = saved["init_args"]["configuration"]
        return Checkpoint(saved["trainer_name"], name, mirror, checkpoints.without_wrapper_names(weights))


def channels_of(dataset: Mapping[str, Any]) -> int:
    key = "modality" if "modality" in dataset and not dataset.get("channel_names") else "channel_names"
    _require(dataset, key, "a name for each channel", lambda names: isinstance(names, (dict, list)) and bool(names))
    if dataset.get("file_ending") is not None:
        _require(dataset, "file_ending", "text", _is_text)
    return len(dataset[key])


def check_plans(plans: Mapping[str, Any], name: str, channels: int) -> None:
    """What prediction reads of this configuration, apart from its network and its resampling."""
    configuration = configuration_of(plans, name)
    _require(plans, "image_reader_writer", "a name", _is_text)
    if "dataset_name" in plans:
        _require(plans, "dataset_name", "a name", _is_text)
    _require(plans, "transpose_forward", "0, 1 and 2 in some order", lambda axes: _is_axes(axes) and len(axes) == 3)
    undoing = [list(plans["transpose_forward"]).index(axis) for axis in range(3)]
    if "transpose_backward" in plans:
        _require(plans, "transpose_backward", f"{undoing}, to undo transpose_forward", lambda axes: axes == undoing)
    _require(configuration, "patch_size", "2 or 3 whole numbers above 0", lambda sides: _is_size(sides, _is_count))
    if math.prod(configuration["patch_size"]) > _LARGEST_PATCH:
        raise ValueError(f"patch_size {configuration['patch_size']} is too large for any memory")
    _check_spacing(plans, configuration)
    _check_normalisation(plans, configuration, channels)
    _check_stages(plans, name)


def _check_spacing(plans: Mapping[str, Any], configuration: Mapping[str, Any]) -> None:
    _require(configuration, "spacing", "2 or 3 lengths above 0", lambda lengths: _is_size(lengths, _is_length))
    spacing, usual = configuration["spacing"], plans.get("original_median_spacing_after_transp", ())
    if _is_size(usual, _is_length) and any(
        not 1 / _WRONG_UNIT < own / other < _WRONG_UNIT for own, other in zip(spacing[::-1], usual[::-1], strict=False)
    ):
        raise ValueError(f"spacing is {spacing}, but original_median_spacing_after_transp is {usual}: check the units")


def _check_normalisation(plans: Mapping[str, Any], configuration: Mapping[str, Any], channels: int) -> None:
    for key, what, is_valid in (
        ("normalization_schemes", "a name", _is_text),
        ("use_mask_for_norm", "true or false", lambda value: value in (True, False, None)),
    ):
        entries = configuration[key]
        if not (isinstance(entries, list) and len(entries) >= channels and all(map(is_valid, entries))):
            raise ValueError(f"{key} must list {what} for each of dataset.json's {channels} channels, not {entries!r}")
    key = "foreground_intensity_properties_per_channel"
    properties = plans.get(key) or plans.get("foreground_intensity_properties_by_modality") or {}
    for channel, scheme in enumerate(configuration["normalization_schemes"]):
        if str(channel) not in properties:
            raise ValueError(f"{key} has no channel {channel}")
        if scheme == "CTNormalization":  # no other reads them, and they are NaN for a dataset without foreground
            _check_statistics(properties[str(channel)], f" of channel {channel}")


def _check_statistics(known: Mapping[str, Any], owner: str) -> None:
    """A percentile may be infinite, to turn the clipping off."""
    _require(known, "mean", "a finite number", _is_finite, owner)
    _require(known, "std", "a finite number, 0 or more", lambda std: _is_finite(std) and std >= 0, owner)
    _require(known, "percentile_00_5", "a number", lambda low: _is_finite(low) or low == -math.inf, owner)
    _require(known, "percentile_99_5", "a number", lambda high: _is_finite(high) or high == math.inf, owner)
    if known["percentile_00_5"] > known["percentile_99_5"]:
        raise ValueError(f"percentile_00_5{owner} is above its percentile_99_5")


def _check_stages(plans: Mapping[str, Any], name: str) -> None:
    seen = [name]
    while name in plans["configurations"] and (configuration := configuration_of(plans, name)).get("previous_stage"):
        _require(configuration, "previous_stage", "an earlier stage", lambda each: _is_text(each) and each not in seen)
        seen.append(name := configuration["previous_stage"])


def _require(holder: Mapping[str, Any], key: str, what: str, is_valid: Callable[[Any], bool], owner: str = "") -> None:
    if not is_valid(holder[key]):
        raise ValueError(f"{key}{owner} must be {what}, not {holder[key]!r:.80}")


def _is_text(value: Any) -> bool:
    return isinstance(value, str)


def _is_finite(value: Any) -> bool:
    return isinstance(value, (int, float)) and abs(value) <= _FLOAT32


def _is_count(value: Any) -> bool:
    return type(value) is int and value > 0


def _is_length(value: Any) -> bool:
    return _is_finite(value) and 1 / _ABSURD < value < _ABSURD


def _is_size(values: Any, is_valid: Callable[[Any], bool]) -> bool:
    return isinstance(values, list) and len(values) in (2, 3) and all(map(is_valid, values))


def _is_axes(axes: Any) -> bool:
    return (
        isinstance(axes, (list, tuple))
        and all(axis in (0, 1, 2) and not isinstance(axis, float) for axis in axes)
        and len(set(axes)) == len(axes)
    )
