"""What a kernel asks of its arguments. It takes only calls that stock is sure to accept."""

import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch.overrides import has_torch_function_unary

from voxboost.core import torch_versions
from voxboost.cpu import self_test
from voxboost.jit import machine
from voxboost.jit.machine import KernelUnavailable
from voxboost.pending.masks import Masked

Sizes = int | Sequence[int]

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
PLAIN = {torch.Tensor, torch.nn.Parameter, Masked}
_LARGEST_ARGUMENT = 2**31 - 1


class Declined(Exception):
    """The stock operator should take this call. The message says why."""


def only_carries_metadata(kind: type) -> bool:
    """Whether this tensor subclass leaves the meaning of operators alone."""
    if not issubclass(kind, torch.Tensor) or kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return False
    owner = next(base for base in kind.__mro__ if "__torch_function__" in vars(base))
    return owner is torch.Tensor or (owner.__module__, owner.__name__) == ("monai.data.meta_tensor", "MetaTensor")


def check_kernels_work() -> None:
    if failure := self_test.failure():
        raise KernelUnavailable(failure)


def is_plain(tensor: torch.Tensor, like: torch.Tensor | None = None) -> bool:
    """Whether the tensor's values are simply the numbers at its address, on the CPU or the device of `like`."""
    return (
        (type(tensor) in PLAIN or (only_carries_metadata(type(tensor)) and not has_torch_function_unary(tensor)))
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


def triple(value: Any, least: int, single: bool = True) -> tuple[int, ...]:
    """An integer for each axis. With `single`, a sequence of one stands for all three."""
    if type(value) is int and least <= value <= _LARGEST_ARGUMENT:
        return value, value, value
    values = tuple(value) if isinstance(value, (tuple, list)) else (value,) * 3
    if single and len(values) == 1:
        values *= 3
    require(len(values) == 3)
    return tuple(whole(number, least) for number in values)


def whole(number: Any, least: int) -> int:
    """Python's or NumPy's."""
    is_whole = type(number) is int or (isinstance(number, numbers.Integral) and not isinstance(number, bool))
    require(is_whole and least <= number <= _LARGEST_ARGUMENT)
    return int(number)


def batched(x: torch.Tensor) -> torch.Tensor:
    return x if x.dim() == 5 else x.unsqueeze(0)


def batched_like(y: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    return y if x.dim() == 5 else y.squeeze(0)
