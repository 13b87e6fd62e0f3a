"""Tensors past 32-bit offsets: `make test-huge`. Each is checked at its far end, on a crop."""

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
    assert not any(plane.any() for plane in for_input[0, :, : -planes].unbind(1))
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
    compare_far_end("conv3d", huge(shape), weight, None, stride, weight.shape[2] // 2, 1, groups, planes=6 if groups == 1 and weight.shape[2] == 3 else 3)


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
