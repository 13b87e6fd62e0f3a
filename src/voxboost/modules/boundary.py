"""Keeps channels-last tensors away from code that does not expect them.

Each thread tracks who will receive the result now being computed: the model's caller, who gets the
input's layout; a strict module or a hook, which gets channels-first; or a module that takes either.
"""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from voxboost.core import devices, torch_versions
from voxboost.core.geometry import is_channels_last
from voxboost.modules.options import Options
from voxboost.modules.trees import map_tensors, tensors_in
from voxboost.ops import layout

_ADVICE = (
    "voxboost passes channels-last tensors between this model's layers. "
    "Use reshape in place of view, or call voxboost.accelerate(model, channels_last=False)."
)


_OUTSIDE, _STRICT, _TOLERANT = "outside", "strict", "tolerant"  # receivers; an enum's members are slow to look up


class _State(threading.local):
    receiver = _OUTSIDE


_state = _State()


def inside_tolerant_module() -> bool:
    return _state.receiver is _TOLERANT


def result_leaves() -> bool:
    """Whether the result now being computed must have another layout than the one that suits us."""
    return torch.compiler.is_compiling() or _state.receiver is not _TOLERANT


def deliver(y: Any, x: torch.Tensor, channels_last: bool, stock_keeps_layout: bool = True) -> Any:
    """A layer's result, given its input `x`, in the layout that the receiver needs."""
    if channels_last and inside_tolerant_module():
        return y
    leaving = channels_last and _state.receiver is _OUTSIDE
    if is_channels_last(x) and (leaving or stock_keeps_layout):
        return y
    return tuple(map(layout.contiguous, y)) if isinstance(y, tuple) else layout.contiguous(y)


def deliver_stock(y: Any, x: torch.Tensor, options: Options) -> Any:
    """`deliver` for what stock gave, which a module of either kind takes as it is."""
    if torch.compiler.is_compiling() or _state.receiver is not _OUTSIDE:
        return y
    return layout.like_input(y, x) if options.channels_last else y


def is_simple(x: Any) -> bool:
    """Whether it is a plain, channels-first tensor."""
    return type(x) is torch.Tensor and x.layout is torch.strided and x.is_contiguous()


def cross(
    function: Callable[..., Any], strict: bool, args: tuple[Any, ...], kwargs: dict[str, Any], recomputes: bool = False
) -> Any:
    """Calls a module's code, converting what goes in and what comes out as far as either side needs."""
    caller = _state.receiver
    if caller is _TOLERANT and not strict:
        return function(*args, **kwargs)
    given = tensors_in(args[0] if len(args) == 1 and not kwargs else (args, kwargs))
    if given and not any(map(devices.uses_channels_last, given)):
        return function(*args, **kwargs)
    if caller is _TOLERANT:
        return _enter_strict(function, args, kwargs)
    for tensor in given:
        layout.keep_gradient_channels_first(tensor)
    if recomputes:  # only from channels-first input does code give the same layouts inside a model and outside
        result = _enter_strict(function, args, kwargs)
    else:
        result = _call_for(_STRICT if strict else _TOLERANT, function, args, kwargs)
    volumes = [tensor for tensor in given if tensor.dim() in (4, 5)]
    if caller is _OUTSIDE and volumes and _asks_for_channels_last(volumes[0]):
        return map_tensors(_channels_last, result)
    unchanged = set(map(id, given))
    # One result may lie upstream of another, as when a model returns its features for Grad-CAM.
    convert = _restride if sum(tensor.requires_grad for tensor in tensors_in(result)) > 1 else _channels_first
    return map_tensors(lambda tensor: tensor if id(tensor) in unchanged else convert(tensor), result)


def _enter_strict(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    copies = _Copies()
    args, kwargs = map_tensors(copies.channels_first, (args, kwargs))
    result = _call_for(_STRICT, function, args, kwargs)
    copies.write_back()
    for tensor in tensors_in(result):
        layout.keep_gradient_channels_first(tensor)
    return result


def _call_for(receiver: str, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    caller, _state.receiver = _state.receiver, receiver
    try:
        return function(*args, **kwargs)
    except RuntimeError as error:
        if "view size is not compatible" in str(error) and _ADVICE not in str(error):
            error.args = (f"{error}\n{_ADVICE}",)
        raise
    finally:
        _state.receiver = caller


def call_with_hooks(module: nn.Module, call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Hooks are code that we have not read, so they are treated as strict."""
    if inside_tolerant_module() and torch_versions.has_hooks(module):
        for tensor in tensors_in((args, kwargs)):
            if tensor.grad_fn is not None and not torch_versions.is_view(tensor):
                _restride(tensor)  # a hook that keeps it must see the gradient of all its uses
        return cross(call, True, args, kwargs)
    return call(*args, **kwargs)


class _Copies:
    """Channels-first stand-ins for a strict module's arguments."""

    def __init__(self) -> None:
        self._made: list[tuple[torch.Tensor, torch.Tensor, int]] = []

    def channels_first(self, tensor: torch.Tensor) -> torch.Tensor:
        if not _is_interleaved(tensor):
            return tensor
        if torch.is_inference_mode_enabled():
            with torch.inference_mode(False), torch.no_grad():  # only a normal tensor counts its changes
                stand_in = layout.contiguous(tensor)
        else:
            stand_in = layout.contiguous(tensor)
        self._made.append((tensor, stand_in, torch_versions.version_of(stand_in)))
        return stand_in

    def write_back(self) -> None:
        """The caller may rely on a change that the module made in place."""
        for tensor, stand_in, version in self._made:
            if torch_versions.version_of(stand_in) != version:
                tensor.copy_(stand_in)


def _is_interleaved(tensor: torch.Tensor) -> bool:
    """True of a channels-last volume, and of what slicing or flattening makes of one."""
    if tensor.is_nested or tensor.layout != torch.strided or tensor.is_contiguous():
        return False
    if tensor.dim() < 2 or not devices.uses_channels_last(tensor) or 0 in tensor.stride():
        return False
    return tensor.stride(1) == 1 or tensor.stride(0) == 1 or tensor.stride(-1) != 1


def _channels_first(tensor: torch.Tensor) -> torch.Tensor:
    return layout.contiguous(tensor) if _is_interleaved(tensor) else tensor


def _restride(tensor: torch.Tensor) -> torch.Tensor:
    """Channels-first, and where it can be, still the same node of the autograd graph."""
    if tensor.grad_fn is None or torch_versions.is_view(tensor) or not _is_interleaved(tensor):
        return _channels_first(tensor)
    tensor.data = layout.contiguous(tensor.detach())
    return tensor


def _asks_for_channels_last(x: torch.Tensor) -> bool:
    if not _is_interleaved(x):
        return False
    return is_channels_last(x) or (x.dim() == 4 and x.is_contiguous(memory_format=torch.channels_last))


def _channels_last(tensor: torch.Tensor) -> torch.Tensor:
    is_volume = tensor.dim() == 5 and devices.uses_channels_last(tensor) and tensor.layout == torch.strided
    return layout.channels_last(tensor) if is_volume and tensor.is_contiguous() else tensor
