"""Tensors past 32-bit offsets, each checked at its far end, and the largest bilinear layer."""

import ctypes
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support import distance, is_last, on_kernels

from voxboost import functional
from voxboost.cpu import layout

pytestmark = pytest.mark.huge
SHAPE = (1, 28, 514, 514, 256)  # 7.6 GB in float32
SMALLER = (1, 32, 520, 256, 256)  # still past 2³² bytes, and four of them fit


def huge(shape, dtype=torch.float32):
    """Every plane differs, so a wrapped offset reads the wrong values."""
    x, plane = layout.empty(shape, dtype), torch.randn(*shape[3:], shape[1]).permute(2, 0, 1)
    for depth in range(shape[2]):
        x[0, :, depth] = plane.roll(depth, 2) * (1 + depth / shape[2])
    assert x.nbytes > 2**32
    return x


def compare_far_end(name, x, *arguments, planes=8, **keywords):
    """Only the last output plane gets a gradient, so a crop gives every gradient exactly."""
    weights = [argument for argument in arguments if torch.is_tensor(argument)]
    crop = x[:, :, -planes:].double().contiguous().requires_grad_()
    exact = [a.detach().double().requires_grad_() if torch.is_tensor(a) else a for a in arguments]
    expected = getattr(F, name)(crop, *exact, **keywords)[:, :, -1]
    incoming = torch.randn(expected.shape).to(x.dtype)
    theirs = torch.autograd.grad(expected, [crop, *filter(torch.is_tensor, exact)], incoming.double())
    with on_kernels():
        y = getattr(functional, name)(x.requires_grad_(), *arguments, **keywords)
    tolerance = max(1e-5, torch.finfo(x.dtype).eps)
    assert distance(y[:, :, -1], expected) < tolerance
    gradient = y.detach().zero_()
    gradient[:, :, -1] = incoming
    for_input, *for_weights = torch.autograd.grad(y, [x, *weights], gradient)
    assert not any(plane.any() for plane in for_input[0, :, :-planes].unbind(1))
    for mine, stock in zip([for_input[:, :, -planes:], *for_weights], theirs, strict=True):
        assert distance(mine, stock) < tolerance


def test_max_pooling_past_two_billion_elements():
    x = huge((1, 32, 1040, 256, 256), torch.bfloat16)
    assert x.numel() > 2**31
    compare_far_end("max_pool3d", x, 2)


@pytest.mark.parametrize(
    ("shape", "weight", "stride", "groups"),
    [(SHAPE, (8, 28, 3, 3, 3), 1, 1), (SMALLER, (32, 32, 1, 1, 1), 1, 1), (SMALLER, (32, 1, 3, 3, 3), 1, 32)],
    ids=["winograd", "direct", "depthwise"],
)
def test_convolution(shape, weight, stride, groups):
    weight = torch.randn(weight, requires_grad=True)
    compare_far_end(
        "conv3d",
        huge(shape),
        weight,
        None,
        stride,
        weight.shape[2] // 2,
        1,
        groups,
        planes=6 if groups == 1 and weight.shape[2] == 3 else 3,
    )


def test_resampling():
    compare_far_end("avg_pool3d", huge(SMALLER), 2)


def test_norm():
    x = huge(SMALLER).requires_grad_()
    with on_kernels():
        y = functional.instance_norm(x)
    last_channel = x.detach()[:, -1:].double().contiguous().requires_grad_()
    expected = F.instance_norm(last_channel)
    assert distance(y[:, -1:], expected) < 1e-5
    gradient = y.detach().square_()
    (theirs,) = torch.autograd.grad(expected, last_channel, gradient[:, -1:].double().contiguous())
    assert distance(torch.autograd.grad(y, x, gradient)[0][:, -1:], theirs) < 1e-5


def test_layout_conversion():
    x = huge(SMALLER)
    first = layout.convert(x, channels_first=True)
    assert first.is_contiguous() and torch.equal(first[:, :, -1], x[:, :, -1])
    back = layout.convert(first, channels_first=False)
    assert is_last(back) and torch.equal(back, x)


@pytest.mark.parametrize("passes", ["forward", "backward", "double backward"])
def test_bilinear_workspace(passes):
    """Resident memory at its peak, beyond inputs, outputs and gradients."""

    def run(x, y, weight, gradient):
        with torch.set_grad_enabled(passes != "forward"):
            result = functional.bilinear(x, y, weight, weight.new_zeros(len(weight)))
        if passes == "forward":
            return [result]
        if passes == "backward":
            return [result, *torch.autograd.grad(result, [x, y, weight], gradient)]
        slopes = torch.autograd.grad(result, [x, y], gradient, create_graph=True)
        return [result, *slopes, *torch.autograd.grad(slopes, [x, y, weight], [gradient, gradient])]

    def operands(batch, features):
        shapes = [(batch, features), (batch, features), (features,) * 3, (batch, features)]
        return [torch.randn(shape, requires_grad=position < 3) for position, shape in enumerate(shapes)]

    def resident(field):
        return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])

    run(*operands(200, 40))  # loads the compiler
    large = operands(8192, 512)
    ctypes.CDLL(None).malloc_trim(0)  # or memory freed earlier could hide new allocations
    Path("/proc/self/clear_refs").write_text("5")
    before = resident("VmRSS")
    results = run(*large)
    workspace = resident("VmHWM") - before - sum(result.nbytes for result in results)
    print(f"{passes}: {workspace / 2**20:.0f} MiB")
    assert workspace <= 64 << 20
    assert (
        distance(results[0][-3:], F.bilinear(large[0][-3:].double(), large[1][-3:].double(), large[2].double())) < 1e-5
    )
