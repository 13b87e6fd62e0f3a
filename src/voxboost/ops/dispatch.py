"""Decides whether a call may reach a kernel."""

import functools
import importlib
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Concatenate, ParamSpec, TypeVar

import torch
from torch.overrides import handle_torch_function

from voxboost.core import devices, timeline, torch_versions, trace
from voxboost.cpu import self_test
from voxboost.jit import machine
from voxboost.jit.machine import KernelUnavailable

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
PLAIN = (torch.Tensor, torch.nn.Parameter)
_LARGEST_ARGUMENT = 2**31 - 1

_P = ParamSpec("_P")
_R = TypeVar("_R")


class Declined(Exception):
    """The stock operator should take this call. The message says why."""


def operator(
    function: Callable[Concatenate[torch.Tensor, _P], _R], stock_is_faster: Callable[..., bool] | None = None
) -> Callable[Concatenate[torch.Tensor, _P], _R | None]:
    """Guards a function of a volume. It sees a plain CPU tensor, and gives None if anything declines.

    On a GPU, its namesake in `ops/gpu` takes the call.
    """

    @functools.wraps(function)
    def guarded(x: torch.Tensor, /, *args: _P.args, **kwargs: _P.kwargs) -> _R | None:
        if torch.compiler.is_compiling() or (stock_is_faster and stock_is_faster(x, *args, **kwargs)):
            return None
        if (watcher := timeline.watched.timeline) and watcher.open is None:
            with watcher.step(function.__name__) as step:
                answer = guarded(x, *args, **kwargs)
                step.is_refusal = answer is None
                return answer
        try:
            if torch_versions.is_intercepted():
                raise Declined("a tracer, mode or transform is active")
            if type(x) not in PLAIN and _only_carries_metadata(x):
                return handle_torch_function(unwrapped, (x,), x, *args, **kwargs)
            result = (function if _check_volume(x) else _counterpart(function.__name__, x))(x, *args, **kwargs)
        except (Declined, KernelUnavailable) as reason:
            note_fallback(function.__name__, reason)
            return None
        trace.note(function.__name__)
        return result

    def unwrapped(x: torch.Tensor, /, *args: _P.args, **kwargs: _P.kwargs) -> _R | None:
        return guarded(x.as_subclass(torch.Tensor), *args, **kwargs)

    vars(guarded)["stock_is_faster"] = stock_is_faster
    return guarded


def operator_unless(
    stock_is_faster: Callable[..., bool],
) -> Callable[[Callable[Concatenate[torch.Tensor, _P], _R]], Callable[Concatenate[torch.Tensor, _P], _R | None]]:
    """`operator`, which first passes its arguments to a function that asks `handover`."""
    return lambda function: operator(function, stock_is_faster)


def note_fallback(name: str, reason: Exception) -> None:
    if isinstance(reason, KernelUnavailable):
        _warn_once(str(reason))
    trace.note(name, str(reason))


def _only_carries_metadata(x: object) -> bool:
    """Whether `x` is of a tensor subclass that leaves the meaning of operators alone."""
    kind = type(x)
    if not issubclass(kind, torch.Tensor) or kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return False
    owner = next(base for base in kind.__mro__ if "__torch_function__" in vars(base))
    return owner is torch.Tensor or (owner.__module__, owner.__name__) == ("monai.data.meta_tensor", "MetaTensor")


def _check_volume(x: torch.Tensor) -> bool:
    """Whether it is for the CPU's kernels."""
    check_tensor(x, x)
    if x.dim() not in (4, 5) or x.numel() == 0:
        raise Declined("the input is empty or not a volume")
    if devices.back_end(x) != "cpu":
        return False
    check_kernels_work()
    return True


def _counterpart(name: str, x: torch.Tensor) -> Callable[..., Any]:
    """The operator of this name for the tensor's device."""
    back_end = devices.back_end(x)
    if found := back_end and getattr(_operators_of(back_end), name, None):
        return found
    raise Declined(f"no kernel for {x.device.type}")


@functools.cache
def _operators_of(back_end: str) -> Any:
    return importlib.import_module(f"voxboost.ops.gpu.{back_end}")


def check_kernels_work() -> None:
    if failure := self_test.failure():
        raise KernelUnavailable(failure)


def is_plain(tensor: torch.Tensor, like: torch.Tensor | None = None) -> bool:
    """Whether the tensor's values are simply the numbers at its address, on the CPU or the device of `like`."""
    return (
        type(tensor) in PLAIN
        and (tensor.is_cpu if like is None or like.is_cpu else tensor.device == like.device)
        and torch_versions.owns_memory(tensor)
        and not (tensor.is_nested or tensor.is_neg())
    )


def check_tensor(tensor: torch.Tensor, like: torch.Tensor | None = None) -> None:
    if not is_plain(tensor, like):
        raise Declined("not a plain tensor on the input's device")
    if tensor.dtype not in DTYPES:
        raise Declined(f"no kernels for {tensor.dtype}")
    if tensor.dtype == torch.float16 and tensor.is_cpu and not machine.host().converts_float16:
        raise Declined("this processor cannot convert float16")


def check_per_channel(channels: int, *tensors: torch.Tensor | None, like: torch.Tensor | None = None) -> None:
    for tensor in tensors:
        if tensor is not None:
            check_tensor(tensor, like)
            require(tensor.shape == (channels,))


def require(valid: object) -> None:
    if not valid:
        raise Declined("arguments that stock may reject")


@functools.cache
def _warn_once(reason: str) -> None:
    warnings.warn(f"voxboost is using PyTorch's own operators: {reason}", RuntimeWarning, stacklevel=2)


def triple(value: Any, least: int, single: bool = True) -> tuple[int, ...]:
    """An integer for each axis. With `single`, a sequence of one stands for all three."""
    if type(value) is int and least <= value <= _LARGEST_ARGUMENT:
        return value, value, value
    values = tuple(value) if isinstance(value, (tuple, list)) else (value,) * 3
    if single and len(values) == 1:
        values *= 3
    require(len(values) == 3)
    for number in values:
        require(type(number) is int and least <= number <= _LARGEST_ARGUMENT)
    return values


def needs_gradient(*arguments: object) -> bool:
    return torch.is_grad_enabled() and any(getattr(argument, "requires_grad", False) for argument in arguments)


def autocast_dtype(device_type: str = "cpu") -> torch.dtype | None:
    return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None


def autocasts() -> tuple[torch.dtype | None, ...]:
    return tuple(map(autocast_dtype, devices.BACK_ENDS))


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    enabled = device.type != "meta" and torch.is_autocast_enabled(device.type)
    return torch.autocast(device.type, enabled=False) if enabled else nullcontext()


def output_dtype(stock: Callable[[torch.Tensor], torch.Tensor], x: torch.Tensor) -> torch.dtype:
    """What `stock` returns for this input's dtype. Autocast's rules differ between versions, so we ask it."""
    autocast = autocast_dtype("cpu" if x.is_cpu else x.device.type)
    if autocast is None:
        return x.dtype
    result = _probe(stock, x.dtype, x.device, autocast)
    if result == torch.float16 and x.is_cpu and not machine.host().converts_float16:
        raise Declined("this processor cannot convert float16")
    return result


@functools.cache
def _probe(
    stock: Callable[[torch.Tensor], torch.Tensor], dtype: torch.dtype, device: torch.device, autocast: torch.dtype
) -> torch.dtype:
    try:
        return stock(torch.zeros(1, 1, 1, 1, 1, dtype=dtype, device=device)).dtype
    except RuntimeError as error:
        raise Declined(f"stock has no answer for {dtype} under autocast") from error


def batched(x: torch.Tensor) -> torch.Tensor:
    return x if x.dim() == 5 else x.unsqueeze(0)


def batched_like(y: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    return y if x.dim() == 5 else y.squeeze(0)
