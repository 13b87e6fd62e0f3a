"""Layers on images and on lines, which reach the kernels as thin volumes."""

import copy
import os
import random

import pytest
import torch
import torch.nn.functional as F
import torchscript
from support import distance, on_kernels
from torch import nn

import voxboost
from voxboost.core import recorder
from voxboost.plan.kernel import Kernel

SEEDS = range(*map(int, os.environ.get("VOXBOOST_TEST_SEEDS", "0:24").split(":")))
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


def named(name, rank):
    return getattr(nn, f"{name}{rank}d")


def random_layer(rng, rank, channels):
    def each(*options):
        return tuple(rng.choice(options) for _ in range(rank))

    kind = rng.choice(["plain", "plain", "padded", "transposed", "norm", "norm", "pool", "upsample"])
    if kind == "plain":
        window = each(1, 3, 3, 5), each(1, 1, 2), each(2, 4), each(1, 1, 2)
        return named("Conv", rank)(channels, channels, *window, groups=rng.choice([1, 1, channels]))
    if kind == "padded":
        mode = rng.choice(["zeros", "reflect", "replicate", "circular"])
        return named("Conv", rank)(channels, channels, 3, padding=rng.choice([1, "same"]), padding_mode=mode)
    if kind == "transposed":
        return named("ConvTranspose", rank)(channels, channels, each(2, 3), 2, output_padding=each(0, 1))
    if kind == "norm":
        norms = named("BatchNorm", rank)(channels), named("InstanceNorm", rank)(channels), nn.GroupNorm(1, channels)
        activations = nn.LeakyReLU(inplace=True), nn.PReLU(channels), nn.SiLU(), nn.ReLU(inplace=True)
        return nn.Sequential(rng.choice(norms), rng.choice(activations))
    if kind == "pool":
        sliding = [named(name, rank)(3, each(1, 2), 1, ceil_mode=True) for name in ("MaxPool", "AvgPool")]
        return rng.choice([*sliding, named("AdaptiveAvgPool", rank)(each(5, 9)), named("AdaptiveMaxPool", rank)(7)])
    mode = rng.choice(["nearest", "nearest-exact", "area", "bilinear" if rank == 2 else "linear"])
    return nn.Upsample(**rng.choice([{"scale_factor": 2}, {"size": each(7, 20)}]), mode=mode)


class Joined(nn.Module):
    def __init__(self, rng, rank, channels):
        super().__init__()
        self.first, self.second = (named("Conv", rank)(channels, channels, 3, padding=1) for _ in range(2))
        self.joining = named("Conv", rank)(2 * channels, channels, 1)
        self.rest = nn.Sequential(*(random_layer(rng, rank, channels) for _ in range(3)))

    def forward(self, x):
        y = self.first(x)
        z = self.second(F.relu(y))
        z += y
        return self.rest(self.joining(torch.cat([z.tanh(), y], dim=1)))


@pytest.mark.parametrize("seed", SEEDS)
def test_random_networks_match_stock_in_values_strides_and_gradients(seed):
    rng = random.Random(seed)
    rank, channels = rng.choice([1, 2, 2]), rng.choice([3, 8, 17, 32, 40])
    stock = Joined(rng, rank, channels).train(rng.random() < 0.5)
    x = torch.randn(rng.randint(1, 2), channels, *(rng.randint(12, 30) for _ in range(rank)))
    ours, exact = voxboost.accelerate(copy.deepcopy(stock)), copy.deepcopy(stock).double()
    wide = x.double().requires_grad_()
    if rank == 2 and rng.random() < 0.4:
        x = x.contiguous(memory_format=torch.channels_last)
    expected = exact(wide)
    with on_kernels() as steps, torch.no_grad():
        y = ours(x)
    assert sum(step.operator == "convolution" for step in steps) >= 3 and y._base is None
    assert distance(y, expected) < 2e-5 and y.stride()[1:] == stock(x).stride()[1:]
    y, gradient = ours(x.requires_grad_()), torch.randn(expected.shape)
    mine = torch.autograd.grad(y, [x, *ours.parameters()], gradient)
    theirs = torch.autograd.grad(expected, [wide, *exact.parameters()], gradient.double())
    floor = 0.1 * max(float(each.norm()) for each in theirs)
    assert max(distance(a, b, floor) for a, b in zip(mine, theirs, strict=True)) < 1e-4


def block():
    layers = nn.Conv2d(32, 32, 3, padding=1), nn.InstanceNorm2d(32, affine=True), nn.LeakyReLU(inplace=True)
    return nn.Sequential(*layers, nn.MaxPool2d(2), nn.Upsample(scale_factor=2.0), nn.Conv2d(32, 32, 3)).eval()


ENTRANCES = {
    "script": lambda model, x: voxboost.accelerate(torchscript.script(model)),
    "trace": lambda model, x: voxboost.accelerate(torchscript.trace(model, x)),
    "export": lambda model, x: voxboost.accelerate(torch.export.export(model, (x,))),
    "compile": lambda model, x: torch.compiler.reset() or torch.compile(model, backend="voxboost"),
    "half": lambda model, x: voxboost.accelerate(copy.deepcopy(model), precision="half"),
}


@pytest.mark.parametrize("entrance", ENTRANCES)
@pytest.mark.filterwarnings("ignore")
@torch.no_grad()
def test_each_entrance(entrance):
    model, x = block(), torch.randn(2, 32, 36, 36)
    ours = ENTRANCES[entrance](model, x)
    with on_kernels() as steps:
        y = ours(x)
    assert distance(y, model(x)) < (2e-3 if entrance == "half" else 1e-5)
    assert {"convolution", "max_pool", "interpolate"} <= {step.operator for step in steps}
    assert sum(len(step.conversions) for step in steps) == 2


@torch.no_grad()
def test_a_new_image_size_compiles_nothing(monkeypatch):
    ours = voxboost.accelerate(block())
    ours(torch.randn(1, 32, 64, 64))
    monkeypatch.setattr(Kernel, "_load", lambda *_: pytest.fail("it compiled"))
    for size in ((40, 90), (128, 70)):
        assert ours(torch.randn(1, 32, *size)).shape[2:] == (size[0] - 2, size[1] - 2)


def test_functional_has_their_names():
    x, weight = torch.randn(2, 8, 20, 21), torch.randn(9, 8, 3, 3)
    with on_kernels():
        y, pooled = voxboost.functional.conv2d(x, weight, padding=1), voxboost.functional.max_pool1d(x[:, :, 0] * 1, 2)
    assert distance(y, F.conv2d(x, weight, padding=1)) < 1e-5 and y.is_contiguous()
    assert torch.equal(pooled, F.max_pool1d(x[:, :, 0], 2))


@pytest.mark.parametrize(
    "call",
    [
        lambda module, x: module.conv2d(x, torch.ones(2, 3, 3, 3)),
        lambda module, x: module.conv2d(x, torch.ones(2, 4, 9, 9)),
        lambda module, x: module.conv2d(x, torch.ones(2, 4, 3, 3), torch.ones(3)),
        lambda module, x: module.conv2d(x, torch.ones(2, 4, 3, 3).double()),
        lambda module, x: module.conv2d(x, torch.ones(2, 4, 3, 3), stride=(1, 1, 1)),
        lambda module, x: module.max_pool2d(x, 2, padding=2),
        lambda module, x: module.avg_pool2d(x, 9),
    ],
)
def test_errors_are_stocks(call):
    x = torch.ones(1, 4, 6, 6)
    with pytest.raises(RuntimeError) as expected:
        call(F, x)
    with pytest.raises(RuntimeError) as ours:
        call(voxboost.functional, x)
    assert str(ours.value) == str(expected.value)


def test_a_write_to_a_saved_image_is_noticed():
    class Overwrites(nn.Sequential):
        def forward(self, x):
            y = self[1](self[0](x))
            z = self[2](y)
            y.view(-1)[0] = 5
            return z

    model = voxboost.accelerate(Overwrites(nn.Conv2d(8, 8, 3), nn.InstanceNorm2d(8), nn.Conv2d(8, 8, 3)))
    with pytest.raises(RuntimeError, match="inplace"):
        model(torch.randn(1, 8, 12, 12)).sum().backward()


class Unpooling(nn.Module):
    def __init__(self, passes):
        super().__init__()
        self.down, self.middle, self.up = (nn.Conv2d(32, 32, 3, padding=1) for _ in range(3))
        self.pool, self.unpool, self.passes = nn.MaxPool2d(2, return_indices=True), nn.MaxUnpool2d(2), passes

    def once(self, x):
        pooled, indices = self.pool(skip := self.down(x))
        return self.up(torch.maximum(self.unpool(self.middle(pooled), indices), skip))

    def forward(self, x):
        return self.passes(self.once, x)


@pytest.mark.parametrize("entrance", ["accelerate", "compile"])
@torch.no_grad()
def test_winograd_resumes_after_the_last_indices(entrance):
    model, x = Unpooling(lambda once, x: once(x) + once(x.flip(2))), torch.randn(1, 32, 32, 32)
    x[:, :, 8:24] = 1  # ties
    ours = voxboost.accelerate(copy.deepcopy(model)) if entrance == "accelerate" else ENTRANCES[entrance](model, x)
    for _ in range(2):
        with recorder.recording() as steps:
            assert distance(ours(x), model(x)) < 1e-5
    fast = [step.method != "direct" for step in steps if step.operator == "convolution"]
    assert len(fast) == 6 and sum(fast) == (4 if entrance == "accelerate" else 2)  # a graph counts both poolings


@torch.no_grad()
def test_indices_of_a_decoded_image_keep_their_ties():
    model, x = Unpooling(lambda once, x: once(once(x))), torch.randn(1, 32, 32, 32)
    x[:, :, 4:28] = 1
    ours = voxboost.accelerate(copy.deepcopy(model))
    assert all(distance(ours(x), model(x)) < 1e-5 for _ in range(2))
