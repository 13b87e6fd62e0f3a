"""Sends a small convolution to a chosen kernel, with all that it can fuse, and compares it with stock in float64."""

import contextlib
import ctypes
import dataclasses
import inspect
import math
import sys

import altered_machine
import pytest
import torch
import torch.nn.functional as F
from support import as_view, distance, last

from voxboost.core import recorder
from voxboost.core.fusion import Activation, Epilogue, Source
from voxboost.core.geometry import Axis, Convolution
from voxboost.cpu import convolution
from voxboost.cpu.convolution import costs, forward_plan, gradient_plan, sixteen_bits
from voxboost.cpu.convolution.algorithms import LONG_TILE
from voxboost.jit import machine
from voxboost.plan import cache
from voxboost.plan.plans import Plan

LAUNCHES = {
    "dense": "convolution.dense.convolve",
    "narrow": "convolution.narrow.convolve",
    "pairs": "convolution.dense.convolve",
    "planewise": "convolution.planewise.convolve",
    "planewise pairs": "convolution.planewise.convolve",
    "staged": "convolution.staged.multiply",
    "staged pairs": "convolution.staged.multiply",
    "matrix unit": "convolution.planewise.convolve",
    "taps": "convolution.taps.convolve",
}
IN_16_BITS = "pairs", "planewise pairs", "staged pairs", "matrix unit"
_choose, _forward, _gradient = costs.choose, forward_plan.forward, gradient_plan.weight_gradient


def force(monkeypatch, kernel, tiles=(4, 4, 4)):
    """Whatever the costs. An axis takes the longest tile that it can, up to its own in `tiles`."""

    def longest(axis, limit):
        is_long = (axis.kernel, axis.stride, limit) == (3, 1, LONG_TILE)
        return limit if is_long else costs.longest_tile(axis, limit)

    def choose(geometry, isa, winograd, dense_only=False):
        if not winograd:
            return _choose(geometry, isa, winograd, dense_only=True)
        if kernel == "narrow" and not dense_only:
            return next(costs._narrow_choices(geometry, isa))
        if kernel == "taps" and not dense_only:
            return costs.Choice((1, 1, 1), by_taps=True)
        return costs.Choice(tuple(map(longest, geometry.axes, tiles)))

    if kernel == "matrix unit":
        take_matrix_unit(monkeypatch)
    if "pairs" in kernel and not machine.host().isa.pair_multiplier:
        pytest.skip("this processor gains nothing from 16 bits")
    leave_in_memory(monkeypatch, 0xFF)  # which reads as NaN
    monkeypatch.setattr(costs, "choose", choose)
    monkeypatch.setattr(forward_plan, "forward", _forward.__wrapped__)  # so that no cache keeps what was forced
    monkeypatch.setattr(gradient_plan, "weight_gradient", _gradient.__wrapped__)
    monkeypatch.setattr(forward_plan, "_shares_transforms", lambda _, own: "planewise" in kernel and max(own.tiles) > 1)
    monkeypatch.setattr(sixteen_bits, "_fills_segments", lambda _: kernel == "matrix unit")
    if "staged" in kernel:
        monkeypatch.setattr(forward_plan, "is_packed", lambda *_: False)
    if kernel == "planewise pairs":  # with few channels too
        monkeypatch.setattr(sixteen_bits, "choose", lambda _, choice, channels: choice._replace(in_pairs=True))
    if kernel not in IN_16_BITS:
        monkeypatch.setattr(sixteen_bits, "choose", lambda _, choice, channels: choice)
    cache.forget()


@contextlib.contextmanager
def forced(kernel):
    with pytest.MonkeyPatch.context() as patch:
        force(patch, kernel)
        yield
    cache.forget()


def take_matrix_unit(monkeypatch):
    """This processor's, or else an emulated one."""
    if machine.host().isa.uses_matrix_unit:
        return
    if sys.platform == "win32":
        pytest.skip("a stack frame that holds the unit's registers needs a probe, which the JIT cannot provide")
    altered_machine.install(monkeypatch, machine.AMX)


def leave_in_memory(monkeypatch, byte):
    """Each plan finds this in every byte of its arena and its scratch, as if an earlier one had left it."""

    def run(plan, addresses, origins):
        ctypes.memset(addresses[0], byte, plan.arena_bytes)
        plain(plan, addresses, origins)

    plain = run.__wrapped__ = inspect.unwrap(Plan._run)
    monkeypatch.setattr(Plan, "_run", run)


@dataclasses.dataclass
class Layer:
    """A convolution with random operands, which a test may change before it runs."""

    parts: tuple  # the channels of each source, in each group
    outputs: int
    size: tuple = (5, 6, 7)
    kernel: tuple = (3, 3, 3)
    stride: tuple = (1, 1, 1)
    padding: tuple = (1, 1, 1)
    dilation: tuple = (1, 1, 1)
    transposed: bool = False
    padding_mode: str = "zeros"
    groups: int = 1
    batch: int = 1
    is_pending: bool = False  # the first source, and every second after it
    has_residual: bool = False
    measures: bool = False
    activation: str = "identity"
    dtype: torch.dtype = torch.float32
    view: str = "last"

    def __post_init__(self):
        axes = tuple(map(self._axis, self.size, self.kernel, self.stride, self.padding, self.dilation))
        inputs, channels = sum(self.parts), self.groups * self.outputs
        self.geometry = Convolution(
            self.batch, self.groups, inputs, self.outputs, axes, self.transposed, self.padding_mode
        )
        self.sources = [self._source(part, self.is_pending and i % 2 == 0) for i, part in enumerate(self.parts)]
        self.weight = (torch.randn(self.geometry.weight_shape) / math.sqrt(inputs * math.prod(self.kernel))).to(
            self.dtype
        )
        self.bias = torch.randn(channels)
        self.residual = last(torch.randn(self.geometry.output_shape)).to(self.dtype) if self.has_residual else None

    def _axis(self, size, kernel, stride, padding, dilation):
        reach = dilation * (kernel - 1) - 2 * padding
        output = (size - 1) * stride + reach + 1 if self.transposed else (size - reach - 1) // stride + 1
        return Axis(size, output, kernel, stride, padding, dilation)

    def _source(self, channels, is_pending):
        x = as_view(torch.randn(self.batch, self.groups * channels, *self.size).to(self.dtype), self.view)
        return (
            Source(x, torch.randn(self.batch, 2, x.shape[1]), Activation("leaky_relu", 0.1))
            if is_pending
            else Source(x)
        )

    def plain(self, weight):
        """In float64, before the epilogue."""

        def applied(volume, affine, activation):
            if affine is None:
                return volume.double()
            scale, shift = affine.double()[..., None, None, None].unbind(1)
            return activation.stock(volume.double() * scale + shift)

        x = torch.cat([applied(*source) for source in self.sources], 1).contiguous()
        if self.transposed:
            return F.conv_transpose3d(x, weight, None, self.stride, self.padding, 0, self.groups, self.dilation)
        amounts = [amount for amount in reversed(self.padding) for _ in range(2)]
        x = F.pad(x, amounts, self.padding_mode.replace("zeros", "constant"))
        return F.conv3d(x, weight, None, self.stride, 0, self.dilation, self.groups)

    def expected(self):
        y = self.plain(self.weight.double()) + self.bias.double().view(-1, 1, 1, 1)
        return Activation(self.activation).stock(y + self.residual.double() if self.has_residual else y)

    def run(self, **options):
        """Gives the result, and keeps its moments, its method and the names of the convolutions that were launched."""
        self.moments = torch.zeros(self.batch, 2, len(self.bias), dtype=torch.float64) if self.measures else None
        epilogue = Epilogue(None, self.bias, Activation(self.activation), self.residual, self.moments)
        with recorder.recording(), recorder.step("convolution") as step:
            y = convolution.convolve(self.sources, self.weight, self.geometry, epilogue, self.dtype, True, **options)
        self.launches, self.method = (
            {name for name, _ in step.kernels if name.endswith((".convolve", ".multiply"))},
            step.method,
        )
        return y

    def check(self, kernel, **options):
        """The kernel's own result must stand, since the direct convolution that may follow would hide its faults."""
        y, expected = self.run(half=kernel in IN_16_BITS, **options), self.expected()
        assert self.launches == {LAUNCHES[kernel]}, self
        assert ("16-bit" in self.method, "matrix unit" in self.method) == (
            kernel in IN_16_BITS,
            kernel == "matrix unit",
        )
        tolerance = max(2e-3 if kernel in IN_16_BITS else 2e-5, torch.finfo(y.dtype).eps)
        assert distance(y, expected) < tolerance, self
        assert (y - expected).abs().max() < 10 * tolerance * expected.abs().max(), self
        if self.measures and y.dtype == torch.float32:
            self.check_moments(y)
        return y

    def check_moments(self, y):
        """As a norm uses them: against the spread of the values that were written."""
        values = y.double().flatten(2)
        mean, squares = (self.moments / values.shape[2]).unbind(1)
        variance = values.var(2, correction=0)
        slack = 1e-14 * values.square().mean(2)  # for the rounding of float64
        assert ((mean - values.mean(2)).square() <= 1e-10 * variance + 1e-12 * slack).all(), self
        assert ((squares - mean.square() - variance).abs() <= 1e-5 * variance + slack).all(), self

    def weight_gradient(self, gradient):
        """Ours and stock's. Keeps the names of the kernels that were launched to sum it."""
        with recorder.recording(), recorder.step("weight gradient") as step:
            ours = convolution.weight_gradient(self.sources, gradient, self.geometry, torch.float32, True)
        self.launches = {name for name, _ in step.kernels if name.endswith(".accumulate")}
        weight = self.weight.double().requires_grad_()
        return ours, *torch.autograd.grad(self.plain(weight), weight, gradient.double().contiguous())

    def check_weight_gradient(self):
        gradient = as_view(torch.randn(self.geometry.output_shape).to(self.dtype), self.view)
        ours, expected = self.weight_gradient(gradient)
        assert self.launches == {"convolution.planewise_gradient.accumulate"}, self
        assert distance(ours, expected, floor=0.1) < 2e-5, self
        return ours
