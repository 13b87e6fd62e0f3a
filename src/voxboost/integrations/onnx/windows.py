"""ONNX's convolutions and poolings, whose padding may differ on the two sides of an axis."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from voxboost.core.arithmetic import ceil_div

Ints = Sequence[int] | None


class _Window(NamedTuple):
    kernel: list[int]
    strides: list[int]
    dilations: list[int]
    before: list[int]
    after: list[int]

    @classmethod
    def of(cls, kernel: Sequence[int], strides: Ints, dilations: Ints, pads: Ints) -> "_Window":
        rank = len(kernel)
        if not 1 <= rank <= 3:
            raise ValueError(f"windows of {rank} axes are not supported")
        pads = list(pads or [0] * 2 * rank)
        return cls(list(kernel), list(strides or [1] * rank), list(dilations or [1] * rank), pads[:rank], pads[rank:])

    @property
    def spans(self) -> list[int]:
        return [dilation * (kernel - 1) + 1 for kernel, dilation in zip(self.kernel, self.dilations, strict=True)]

    def sharing(self, totals: Sequence[int], auto_pad: str) -> "_Window":
        """With this much padding along each axis. SAME_UPPER puts an odd voxel at the end."""
        before = [total // 2 if auto_pad == "SAME_UPPER" else total - total // 2 for total in totals]
        return self._replace(before=before, after=[total - own for total, own in zip(totals, before, strict=True)])

    def for_input(self, x: Tensor, auto_pad: str) -> "_Window":
        if not _is_same(auto_pad):
            return self
        axes = zip(x.shape[2:], self.strides, self.spans, strict=True)
        return self.sharing(
            [max((ceil_div(n, stride) - 1) * stride + span - n, 0) for n, stride, span in axes], auto_pad
        )

    @property
    def amounts(self) -> list[int]:
        """As `F.pad` takes them."""
        return [amount for pair in zip(self.before[::-1], self.after[::-1], strict=True) for amount in pair]

    @property
    def suits_pooling(self) -> bool:
        return self.before == self.after and all(2 * p <= k for p, k in zip(self.before, self.kernel, strict=True))

    def cropped(self, y: Tensor, x: Tensor) -> Tensor:
        """Without the windows that start in the trailing padding, which rounding up can add."""
        axes = zip(x.shape[2:], self.before, self.strides, strict=True)
        kept: Any = (..., *(slice(ceil_div(size + before, stride)) for size, before, stride in axes))
        return y[kept]


def _is_same(auto_pad: str) -> bool:
    if auto_pad not in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"):
        raise ValueError(f"auto_pad cannot be {auto_pad!r}")
    return auto_pad.startswith("SAME")


def _function(name: str, x: Tensor) -> Any:
    return getattr(F, f"{name}{x.dim() - 2}d")


def convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    window = _Window.of(weight.shape[2:], strides, dilations, pads).for_input(x, auto_pad)
    x, padding = (x, window.before) if window.before == window.after else (F.pad(x, window.amounts), 0)
    return _function("conv", x)(x, weight, bias, window.strides, padding, window.dilations, group)


def convolve_transposed(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    output_padding: Ints = None,
    output_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    window, run = _Window.of(weight.shape[2:], strides, dilations, pads), _function("conv_transpose", x)
    extra = list(output_padding or [0] * len(window.kernel))
    if _is_same(auto_pad) or output_shape:
        wanted = output_shape or list(map(int.__mul__, x.shape[2:], window.strides))
        axes = zip(x.shape[2:], window.strides, window.spans, extra, wanted[-len(extra) :], strict=True)
        totals = [(n - 1) * stride + span + more - size for n, stride, span, more, size in axes]
        window = window.sharing([max(total, 0) for total in totals], auto_pad)
        extra = [more - min(total, 0) for more, total in zip(extra, totals, strict=True)]
    gains = [before - after + more for before, after, more in zip(window.before, window.after, extra, strict=True)]
    if all(0 <= gain < stride for gain, stride in zip(gains, window.strides, strict=True)):
        return run(x, weight, bias, window.strides, window.before, gains, group, window.dilations)
    crop = window._replace(after=[after - more for after, more in zip(window.after, extra, strict=True)])
    y = F.pad(run(x, weight, None, window.strides, 0, 0, group, window.dilations), [-each for each in crop.amounts])
    return y if bias is None else y + bias.view(-1, *[1] * len(extra))


def max_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = None,
    pads: Ints = None,
    storage_order: int = 0,
    strides: Ints = None,
) -> Tensor:
    window = _Window.of(kernel_shape, strides, dilations, pads).for_input(x, auto_pad)
    if not x.is_floating_point():
        raise ValueError(f"pooling {x.dtype} is not supported")

    def pool(x: Tensor, padding: Any) -> Tensor:
        return _function("max_pool", x)(x, window.kernel, window.strides, padding, window.dilations, bool(ceil_mode))

    if window.suits_pooling:
        return pool(x, window.before)
    y = pool(F.pad(x, window.amounts, value=-math.inf), 0)
    return window.cropped(y, x) if ceil_mode else y


def average_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    window = _Window.of(kernel_shape, strides, dilations, pads).for_input(x, auto_pad)
    if max(window.dilations) > 1:
        raise ValueError("a dilated average is not supported")

    def pool(x: Tensor, padding: Any) -> Tensor:
        options = bool(ceil_mode), bool(count_include_pad)
        return _function("avg_pool", x)(x, window.kernel, window.strides, padding, *options)

    if window.suits_pooling and all(map(int.__le__, window.kernel, x.shape[2:])):
        return pool(x, window.before)
    y = pool(F.pad(x, window.amounts), 0)
    if not count_include_pad:
        y = y / pool(F.pad(torch.ones_like(x[:1, :1]), window.amounts), 0)
    return window.cropped(y, x) if ceil_mode else y
