"""Calls on images and on lines, as calls on volumes. No other operator knows of a lower rank."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from voxboost.core import devices, torch_graphs, torch_versions
from voxboost.core.geometry import is_dense
from voxboost.ops import (
    activations,
    checks,
    combination,
    conversions,
    convolution,
    handover,
    max_pooling,
    norms,
    resampling,
)
from voxboost.ops.checks import Declined, require
from voxboost.ops.operator import BINDERS, Call, aten
from voxboost.pending import history, placeholders, ranks
from voxboost.pending.placeholders import Shown


class Lifted(NamedTuple):
    call: Call  # on volumes
    rank: int
    channels_first: bool | None = None  # stock's result, where its rule is not the one for volumes

    def lowered(self, result: Any) -> Any:
        if isinstance(result, tuple):
            return tuple(map(self.lowered, result))
        if result.dim() != 5:  # stock has run the call as it was
            return result
        if (first := self.channels_first) is not None:
            if not (cell := placeholders.cell_of(result)):
                result = conversions.exactly(result, first)
            elif cell.channels_first != first:
                result = combination.copy(Shown(first), result)
        return ranks.twin(result, self.rank)


LIFTERS: dict[Any, Callable[..., Lifted]] = {}  # by stock callable
_ANY_RANK = (norms.batch_norm, norms.instance_norm, norms.group_norm, activations.activate, combination.clone)
_MODES = {3: {"linear": "trilinear"}, 4: {"bilinear": "trilinear"}}


def lifted(function: Any, args: Sequence[Any], kwargs: dict[str, Any], holds_image: bool) -> Lifted | None:
    """Operators that take any rank are lifted only where a placeholder `holds_image`."""
    try:
        if function in LIFTERS:
            return LIFTERS[function](*args, **kwargs)
        return _of_any_rank(BINDERS[function], args, kwargs) if holds_image and args and function in BINDERS else None
    except (Declined, TypeError):  # stock will say what is wrong, or it takes a form that we do not
        return None


@contextlib.contextmanager
def declining_errors() -> Iterator[None]:
    """An error would speak of volumes, so stock is to raise its own for the call as it was."""
    try:
        yield
    except (RuntimeError, ValueError, TypeError, IndexError) as error:
        raise Declined("arguments that stock rejects") from error


def _volume(x: Any, rank: int) -> torch.Tensor:
    require(isinstance(x, torch.Tensor) and rank in (3, 4) and checks.is_plain(x) and x.dim() == rank)
    require(x.dtype in checks.DTYPES and x.numel() and devices.back_end(x) == "cpu")
    require(rank == 4 or x.is_contiguous())  # stock's layouts for other lines follow no rule
    return ranks.lifted(x)


def spread(value: Any, rank: int, unit: Any) -> tuple[Any, ...]:
    """A value for each axis, with `unit` for those that were added."""
    values = tuple(value) if isinstance(value, (tuple, list)) else (value,) * (rank - 2)
    require(len(values) == rank - 2)
    return (values[0], unit, values[1]) if rank == 4 else (unit, unit, values[0])


def _is_channels_first(volume: torch.Tensor, rank: int) -> bool:
    """Of the results that follow their input's layout."""
    is_last = torch_versions.suggests_channels_last(volume)
    require(not is_last or (rank == 4 and not volume.is_contiguous() and is_dense(volume, channels_first=False)))
    return not is_last


def _lifts(lifter: Callable[..., Lifted], name: str, *extra: Any) -> None:
    """For the functions and the overloads that have this name, with 1 or 2 in place of its braces."""
    for rank in (3, 4):
        own = name.format(rank - 2)
        packet = getattr(aten, own, None)
        overloads = [getattr(packet, each, None) for each in ("default", "padding", "input")]
        for function in filter(None, (getattr(F, own, None), getattr(torch, own, None), *overloads)):
            LIFTERS[function] = functools.partial(lifter, rank, *extra)


def _convolution(rank: int, x: Any, weight: Any, bias: Any, *window: Any, output_padding: Any = None) -> Lifted:
    stride, padding, dilation, groups = window
    require(isinstance(weight, torch.Tensor) and checks.is_plain(weight) and weight.dim() == rank)
    operands = _volume(x, rank), ranks.lifted(weight), bias, spread(stride, rank, 1)
    padding, dilation = padding if isinstance(padding, str) else spread(padding, rank, 0), spread(dilation, rank, 1)
    if output_padding is None:
        call = convolution.conv3d.bind(*operands, padding, dilation, groups)
    else:
        call = convolution.conv_transpose3d.bind(*operands, padding, spread(output_padding, rank, 0), groups, dilation)
    geometry, channels_first = convolution.geometry_for(call), True
    if any(map(torch_versions.suggests_channels_last, call[:2])):
        require(rank == 4)
        _, _, _, strides, paddings, dilations = zip(*geometry.axes[::2], strict=True)
        extra = (0, 0) if output_padding is None else call.output_padding[::2]
        channels_first = not torch_versions.convolves_to_channels_last(
            x, weight, strides, paddings, dilations, geometry.transposed, extra, geometry.groups
        )
    return Lifted(call, rank, channels_first)


def _plain(
    rank: int,
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: Any = 1,
) -> Lifted:
    return _convolution(rank, input, weight, bias, stride, padding, dilation, groups)


def _transposed(rank: int, *args: Any, **kwargs: Any) -> Lifted:
    x, weight, bias, stride, padding, extra, groups, dilation = convolution.conv_transpose3d.bind(*args, **kwargs)
    require(extra is not None)
    return _convolution(rank, x, weight, bias, stride, padding, dilation, groups, output_padding=extra)


def _general_convolution(
    x: Any, weight: Any, bias: Any, stride: Any, padding: Any, dilation: Any, *rest: Any
) -> Lifted:
    require(isinstance(weight, torch.Tensor) and len(rest) >= 3)
    transposed, extra, groups = rest[:3]
    window = stride, padding, dilation, groups
    return _convolution(weight.dim(), x, weight, bias, *window, output_padding=extra if transposed else None)


def _pooling(rank: int, operator: Any, changes: dict[str, Any], *args: Any, **kwargs: Any) -> Lifted:
    require(not torch.is_autocast_enabled("cpu"))  # which widens only a volume's
    call = operator.bind(*args, **kwargs)._replace(**changes)
    require(getattr(call, "divisor_override", None) is None or rank == 4)
    if rank == 3 and operator is max_pooling.max_pool3d and handover.ENABLED and not call.return_indices:
        require(ranks.is_held_image(call.input) or history.needs_gradient(call.input))  # stock has a fast kernel
    units = {"kernel_size": 1, "stride": 1, "padding": 0, "dilation": 1, "output_size": 1}
    given = {name: getattr(call, name) for name in units.keys() & call._fields}
    if "stride" in given and (given["stride"] is None or given["stride"] in ([], ())):
        given["stride"] = given["kernel_size"]
    for_volumes = {name: spread(value, rank, units[name]) for name, value in given.items()}
    call = call._replace(input=_volume(call.input, rank), **for_volumes)
    return Lifted(call, rank, _is_channels_first(call.input, rank))


def _interpolation(*args: Any, **kwargs: Any) -> Lifted:
    x, size, scales, mode, *rest = resampling.interpolate.bind(*args, **kwargs)
    require(ranks.is_held_image(x) and not torch.is_autocast_enabled("cpu"))
    rank = x.dim()
    require(isinstance(mode, str) and mode in ("nearest", "nearest-exact", "area", *_MODES[rank]))
    size, scales = (None if each is None else spread(each, rank, 1) for each in (size, scales))
    call = resampling.interpolate.bind(_volume(x, rank), size, scales, _MODES[rank].get(mode, mode), *rest)
    resampling.request_of(call)
    require(resampling.ignores_layout(call))  # stock runs a small image on its channels-last code, in any layout
    return Lifted(call, rank, _is_channels_first(call.input, rank))


def _upsampling(mode: str, x: Any, size: Any, *rest: Any) -> Lifted:
    *align_corners, scales = rest
    return _interpolation(x, size, scales, mode, *align_corners)


def _of_any_rank(bind: Callable[..., Call | None], args: Sequence[Any], kwargs: dict[str, Any]) -> Lifted:
    given, *rest = args
    parts = given if isinstance(given, (list, tuple)) else [given]
    require(parts and isinstance(parts[0], torch.Tensor))
    rank = parts[0].dim()
    volumes = [_volume(part, rank) for part in parts]
    call = bind(volumes if parts is given else volumes[0], *rest, **kwargs)
    if call is None:
        raise Declined("no operator covers it")
    if call.operator is combination.add:
        call = call._replace(other=_volume(call.other, rank))
    elif call.operator is combination.cat:
        require(call.dim in (1, 1 - rank))
        call = call._replace(dim=1)
    elif call.operator is combination.pad:
        require(isinstance(call.pad, (list, tuple)) and len(call.pad) == 2 * (rank - 2))
        call = call._replace(pad=[*call.pad[:2], 0, 0, *(call.pad[2:] or (0, 0))])
    else:
        require(call.operator in _ANY_RANK)
    return Lifted(call, rank)


_lifts(_plain, "conv{}d")
_lifts(_transposed, "conv_transpose{}d")
_lifts(_pooling, "max_pool{}d", max_pooling.max_pool3d, {})
_lifts(_pooling, "max_pool{}d_with_indices", max_pooling.max_pool3d, {"return_indices": True})
_lifts(_pooling, "avg_pool{}d", resampling.avg_pool3d, {})
_lifts(_pooling, "adaptive_avg_pool{}d", resampling.adaptive_avg_pool3d, {})
for _rank, _function, _with_indices in (
    (3, F.adaptive_max_pool1d, F.adaptive_max_pool1d_with_indices),
    (4, F.adaptive_max_pool2d, F.adaptive_max_pool2d_with_indices),
):
    _adaptive = functools.partial(_pooling, _rank, max_pooling.adaptive_max_pool3d)
    LIFTERS[_function] = functools.partial(_adaptive, {})
    for _each in (_with_indices, getattr(aten, f"adaptive_max_pool{_rank - 2}d").default):
        LIFTERS[_each] = functools.partial(_adaptive, {"return_indices": True})
_GENERAL = torch.convolution, aten.convolution.default, *torch_graphs.CONVOLUTIONS
LIFTERS.update(dict.fromkeys(_GENERAL, _general_convolution))
LIFTERS[F.interpolate] = _interpolation
for _mode, _overloads in {
    "nearest": (aten.upsample_nearest1d.vec, aten.upsample_nearest2d.vec),
    "nearest-exact": (torch_graphs.NEAREST_EXACT[1], torch_graphs.NEAREST_EXACT[2]),
    "linear": (aten.upsample_linear1d.vec,),
    "bilinear": (aten.upsample_bilinear2d.vec,),
}.items():
    LIFTERS.update(dict.fromkeys(_overloads, functools.partial(_upsampling, _mode)))
