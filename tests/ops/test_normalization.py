import copy

import pytest
import torch
from support import check, distance, is_last, last, on_kernels, twins, volume
from torch import nn

import voxboost
from voxboost import functional

NORMS = {
    "batch": nn.BatchNorm3d,
    "instance": lambda channels: nn.InstanceNorm3d(channels, affine=True),
    "group": lambda channels: nn.GroupNorm(2, channels),
}
ACTIVATIONS = {
    "relu": nn.ReLU(inplace=True),
    "leaky": nn.LeakyReLU(0.2),
    "prelu": nn.PReLU(),
    "prelu per channel": nn.PReLU(10),
    "elu": nn.ELU(0.7),
    "silu": nn.SiLU(),
    "gelu": nn.GELU(),
    "gelu tanh": nn.GELU("tanh"),
}


@pytest.mark.parametrize("kind", NORMS)
def test_large_mean(kind):
    ours, exact = twins(NORMS[kind](32))
    x, gradient = (volume(1, 32, 64, 64, 64) + 1000).requires_grad_(), torch.randn(1, 32, 64, 64, 64)
    with on_kernels():
        y = ours(x)
    expected = exact(x.double().contiguous())
    assert is_last(y) and distance(y, expected) < 1e-6
    assert distance(*(torch.autograd.grad(each, x, gradient)[0] for each in (y, expected))) < 1e-6


def test_the_stock_path_is_accurate_too():
    x = volume(1, 8, 32, 32, 32) + 1000
    negated_lazily = torch._neg_view(-x)
    expected = nn.functional.group_norm(x.double().contiguous(), 2)
    assert distance(functional.group_norm(negated_lazily, 2), expected) < 1e-4


@pytest.mark.parametrize("kind", NORMS)
def test_variance_beyond_float16(kind):
    x = torch.full((2, 4, 4, 4, 4), 512.0)
    x[..., ::2] = -512
    with on_kernels():
        y = voxboost.accelerate(NORMS[kind](4))(last(x).half())
    assert y.dtype == torch.float16 and torch.equal(y.float(), x.sign())


def test_constant_channel():
    x, bias = volume(2, 4, 5, 6, 7), torch.randn(4)
    x[:, 1] = 123.456
    y = functional.instance_norm(x.requires_grad_(), bias=bias)
    assert torch.equal(y[:, 1], bias[1].expand(2, 5, 6, 7))
    assert torch.autograd.grad(y, x, torch.randn_like(y))[0].isfinite().all()


def test_one_voxel():
    x = torch.randn(2, 6, 1, 1, 1)
    check("group_norm", x, 2, tolerance=1e-4)
    with pytest.raises(ValueError, match="more than 1 spatial element"):
        functional.instance_norm(x)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("before", [*NORMS, "frozen", "convolution", "convolution and frozen", "pooling", "nothing"])
def test_fused_activation(before, activation):
    layers = {
        **{kind: [make(10)] for kind, make in NORMS.items()},
        "frozen": [nn.BatchNorm3d(10)],
        "convolution": [nn.Conv3d(10, 10, 3)],
        "convolution and frozen": [nn.Conv3d(10, 10, 3), nn.BatchNorm3d(10)],
        "pooling": [nn.AvgPool3d(2)],
        "nothing": [],
    }[before]
    model = nn.Sequential(*layers, copy.deepcopy(ACTIVATIONS[activation])).train("frozen" not in before)
    model[-1].inplace = False if before == "nothing" else getattr(model[-1], "inplace", False)
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point() and tensor.dim() == 1:
            tensor.copy_(torch.rand_like(tensor) + 0.5 if "var" in name else torch.randn_like(tensor))
    ours, exact = twins(model)
    x = volume(2, 10, 6, 7, 8).requires_grad_()
    expected = exact(x.double().contiguous())
    with on_kernels() as records, torch.no_grad():
        assert distance(ours(x), expected) < 1e-5
    assert before in ("pooling", "nothing") or "activate" not in [record.operator for record in records]
    gradient = torch.randn(expected.shape)
    with on_kernels():
        gradients = torch.autograd.grad(ours(x), [x, *ours.parameters()], gradient)
    for mine, theirs in zip(gradients, torch.autograd.grad(expected, [x, *exact.parameters()], gradient), strict=True):
        assert distance(mine, theirs) < 1e-5


@pytest.mark.parametrize("activation", [name for name in ACTIVATIONS if name != "relu"])
def test_activation_over_its_whole_range(activation):
    magnitudes = torch.logspace(-20, 30, 1000)
    x = torch.cat([magnitudes, -magnitudes, torch.linspace(-12, 12, 2990), torch.full((10,), float("nan"))])
    x = x.view(1, 5, 10, 10, 10).permute(0, 4, 1, 2, 3)
    ours, exact = twins(ACTIVATIONS[activation])
    with on_kernels():
        torch.testing.assert_close(ours(x).double(), exact(x.double()), rtol=2e-5, atol=1e-14, equal_nan=True)


@pytest.mark.parametrize(
    "norm",
    [
        nn.BatchNorm3d(6, momentum=0.3),
        nn.BatchNorm3d(6, momentum=None),
        nn.BatchNorm3d(6, track_running_stats=False),
        nn.InstanceNorm3d(6, track_running_stats=True),
    ],
)
def test_running_statistics(norm):
    ours, exact = twins(norm)
    for step in range(4):
        x = volume(3, 6, 4, 3, 2) * (step + 1) + step
        with on_kernels():
            y = ours.train(step < 3)(x)
        assert distance(y, exact.train(step < 3)(x.double())) < 1e-6
    torch.testing.assert_close(ours.state_dict(), exact.state_dict(), check_dtype=False, rtol=1e-6, atol=1e-6)
