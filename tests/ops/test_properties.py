"""Seeded random geometry for every operator, forward and backward. Other tests rerun this file on
other instruction sets and between guard pages."""

import copy
import functools
import math
import os
import random

import pytest
import torch
import torch.nn.functional as F
from support import VIEWS, as_view, check, distance, last, on_kernels, plan_for_threads
from torch import nn

from voxboost import functional
from voxboost.core import recorder
from voxboost.core.settings import Settings
from voxboost.cpu.convolution import costs, slabs
from voxboost.eager import watching

SEEDS = range(*map(int, os.environ.get("VOXBOOST_TEST_SEEDS", "0:12").split(":")))
CHANNELS = [1, 2, 3, 4, 7, 8, 9, 15, 16, 17, 30, 32, 33, 48, 70]


@pytest.fixture(params=SEEDS)
def draw(request):
    torch.manual_seed(request.param)
    return random.Random(f"{request.node.originalname} {request.param}")


def three(draw, *options):
    return tuple(draw.choice(options) for _ in range(3))


def random_volume(draw, channels, least=(1, 1, 1), views=VIEWS):
    size = [smallest + draw.randrange(12) for smallest in least]
    return as_view(torch.randn(draw.randint(1, 3), channels, *size), draw.choice(views))


def random_channels(draw):
    kind = draw.choice(["dense", "dense", "dense", "grouped", "depthwise"])
    if kind == "depthwise":
        return draw.choice(CHANNELS[1:]), 1, 1
    return draw.choice([2, 3]) if kind == "grouped" else 1, draw.choice(CHANNELS), draw.choice(CHANNELS)


def test_convolution(draw):
    groups, inputs, outputs = random_channels(draw)
    kernel = three(draw, 1, 2, 3, 3, 3, 4, 5, 7)
    stride = three(draw, 1, 1, 1, 2, 2, 3)
    dilation = three(draw, 1, 1, 2, 3)
    padding = three(draw, 0, 1, 1, 2, 4)
    least = [max(d * (k - 1) + 1 - 2 * p, 1) for k, d, p in zip(kernel, dilation, padding, strict=True)]
    x = random_volume(draw, groups * inputs, least)
    weight = as_view(torch.randn(groups * outputs, inputs, *kernel), draw.choice(VIEWS))
    bias = torch.randn(2 * groups * outputs)[::2] if draw.random() < 0.7 else None
    check("conv3d", x, weight, bias, stride, padding, dilation, groups, gradient_view=draw.choice(VIEWS))


def test_transposed_convolution(draw):
    groups, inputs, outputs = random_channels(draw)
    kernel = three(draw, 1, 2, 2, 3, 3, 4, 5)
    stride = three(draw, 1, 2, 2, 3, 4)
    dilation = three(draw, 1, 1, 1, 2, 3)
    padding, extra = three(draw, 0, 0, 1, 2), tuple(draw.randrange(s) for s in stride)
    x = random_volume(draw, groups * inputs, [2 * p // s + 2 for p, s in zip(padding, stride, strict=True)])
    weight, bias = torch.randn(groups * inputs, outputs, *kernel), torch.randn(groups * outputs)
    check(
        "conv_transpose3d", x, weight, bias, stride, padding, extra, groups, dilation, gradient_view=draw.choice(VIEWS)
    )


def test_wide_convolution(draw):
    inputs, outputs = (draw.choice([64, 100, 129, 160, 257, 300]) for _ in range(2))
    kernel, stride = draw.choice([(3, 1), (3, 1), (3, 2), (2, 2), (1, 1)])
    x = random_volume(draw, inputs, (2, 2, 2), ["last"])
    check("conv3d", x, torch.randn(outputs, inputs, *[kernel] * 3), torch.randn(outputs), stride, (kernel - 1) // 2)


def test_norm(draw):
    channels = draw.choice(CHANNELS[1:])
    x = random_volume(draw, channels, (2, 2, 2), [view for view in VIEWS if view != "first"])
    x.detach()[:, :, :1] += 3
    weight, bias = (torch.randn(channels) if draw.random() < 0.8 else None for _ in range(2))
    view = draw.choice(VIEWS)
    groups = draw.choice([count for count in range(1, channels + 1) if channels % count == 0])
    check("group_norm", x, groups, weight, bias if weight is not None else None, gradient_view=view)
    check("instance_norm", x, None, None, weight, bias, gradient_view=view)
    check("batch_norm", x, None, None, weight, bias, True, gradient_view=view)


def random_window(draw, dilations=(1,)):
    kernel, dilation = three(draw, 1, 2, 2, 3, 4, 5, 9), three(draw, *dilations)
    padding = tuple(draw.randint(0, k // 2) for k in kernel)
    least = [d * (k - 1) + 1 for k, d in zip(kernel, dilation, strict=True)]
    return (random_volume(draw, draw.choice(CHANNELS), least), kernel, three(draw, 1, 2, 3, 4), padding, dilation)


def with_ties(draw, x):
    rough = (x * 1.5).round()
    for special in draw.sample([float("nan"), float("inf"), -float("inf")], 2):
        rough[torch.rand(x.shape) < 0.02] = special
    return as_view(rough, draw.choice(VIEWS))


def assert_same_pooling(name, x, *arguments):
    expected = getattr(F, name)(x.contiguous(), *arguments, return_indices=True)
    with on_kernels():
        pooled = getattr(functional, name)(x, *arguments, return_indices=True)
        values = getattr(functional, name)(x, *arguments)
    torch.testing.assert_close((*pooled, values), (*expected, expected[0]), rtol=0, atol=0, equal_nan=True)


def test_max_pooling(draw):
    x, *window = random_window(draw, (1, 1, 2, 3))
    window.append(draw.random() < 0.5)
    assert_same_pooling("max_pool3d", with_ties(draw, x), *window)
    check("max_pool3d", x, *window, gradient_view=draw.choice(VIEWS))


def test_average_pooling(draw):
    x, *window, _ = random_window(draw)
    flags = draw.random() < 0.5, draw.random() < 0.5, draw.choice([None, None, 3, -2])
    check("avg_pool3d", x, *window, *flags, gradient_view=draw.choice(VIEWS))


def test_adaptive_pooling(draw):
    x = random_volume(draw, draw.choice(CHANNELS), (2, 2, 2))
    size = (draw.randint(2, 9), *three(draw, 1, 2, 3, 15, None)[1:])
    check("adaptive_avg_pool3d", x, size, gradient_view=draw.choice(VIEWS))
    check("adaptive_avg_pool3d", as_view(x, "last"), 1)
    check("adaptive_max_pool3d", x, size, gradient_view=draw.choice(VIEWS))
    assert_same_pooling("adaptive_max_pool3d", with_ties(draw, x), size)


def test_interpolation(draw):
    x = random_volume(draw, draw.choice(CHANNELS), (2, 2, 2))
    scaled = {
        "scale_factor": three(draw, 0.5, 1, 1.1, 1.5, 2, 2.7),
        "recompute_scale_factor": draw.choice([None, True]),
    }
    for target in ({"size": three(draw, 1, 2, 5, 8, 13, 24)}, scaled):
        check("interpolate", x, **target, mode="trilinear", align_corners=draw.choice([None, False, True]))
        for mode in ("nearest", "nearest-exact"):
            with on_kernels():
                assert torch.equal(
                    functional.interpolate(x, **target, mode=mode), F.interpolate(x.contiguous(), **target, mode=mode)
                )
    check("interpolate", x, scale_factor=2, gradient_view=draw.choice(VIEWS))
    check("interpolate", x, size=(3, 4, 5), mode="area")


def test_half_precision(draw):
    dtype = torch.bfloat16 if os.environ.get("VOXBOOST_ISA") == "sse" else draw.choice([torch.bfloat16, torch.float16])
    groups, inputs, outputs = random_channels(draw)
    x = random_volume(draw, max(groups * inputs, 2), (3, 3, 3), ["last"]).to(dtype)
    weight = torch.randn(groups * outputs, x.shape[1] // groups, 3, 3, 3, dtype=dtype) / 8
    rounding = {"tolerance": torch.finfo(dtype).eps}
    assert (
        check("conv3d", x, weight, None, draw.randint(1, 2), 1, 1, groups, gradient_view="first", **rounding).dtype
        == dtype
    )
    assert check("instance_norm", x, None, None, torch.randn(x.shape[1]), **rounding).dtype == dtype
    assert check("max_pool3d", x, 3, 1, **rounding).dtype == dtype
    assert check("interpolate", x, scale_factor=2, mode="trilinear", **rounding).dtype == dtype


def test_bilinear(draw):
    batch = draw.choice([1, 2, 3, 5, 13, 50, 193, 400])
    first, second, outputs = draw.sample([2, 3, 8, 15, 17, 33, 129, 150], 3)
    order = draw.sample(range(3), 3)
    weight = torch.randn(outputs, first, second).permute(order).contiguous().permute(*map(order.index, range(3)))
    check("bilinear", torch.randn(batch, first), torch.randn(batch, second), weight, torch.randn(outputs))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("kernel", ["dense", "narrow", "taps"])
def test_fused_convolution(kernel, seed, monkeypatch):
    """Joined and pending sources, a residual, moments and slabs, on each of the kernels that take them."""
    monkeypatch.setattr(costs, "_narrow_cycles", lambda *_: 0 if kernel == "narrow" else math.inf)
    monkeypatch.setattr(costs, "_taps_cycles", lambda *_: 0 if kernel == "taps" else math.inf)
    for name in ("choose", "_cheapest"):
        monkeypatch.setattr(costs, name, getattr(costs, name).__wrapped__)
    monkeypatch.setattr(slabs, "SLAB_BYTES", 64)
    rng = random.Random(seed)
    size = [rng.randint(5, 9), rng.randint(5, 9), rng.randint(5, 40)]
    parts = [rng.choice([2, 3, 8, 13]) for _ in range(rng.randint(1, 3))]
    outputs = rng.choice([1, 2] if kernel == "narrow" else [2, 19])
    parts, outputs = ([2], 21) if seed % 4 == 0 else (parts, outputs)
    window = [[rng.randint(low, high) for _ in range(3)] for low, high in [(1, 3), (1, 2), (0, 1), (1, 2)]]
    layer = (nn.ConvTranspose3d if seed % 3 == 0 else nn.Conv3d)(sum(parts), outputs, *window[:3], dilation=window[3])
    volumes = [torch.randn(2, channels, *size) for channels in parts]
    volumes = [last(volumes[0]), *volumes[1:], torch.randn(layer(torch.cat(volumes, 1)).shape)]

    def block(layer, first, *others):
        joined = torch.cat([F.leaky_relu(F.instance_norm(first), 0.1), *others[:-1]], 1)
        y = layer(joined) + others[-1]
        return F.group_norm(y, 1) if outputs > 1 else y  # the norm of one channel is left to stock

    exact, operands = copy.deepcopy(layer).double(), [each.double().contiguous().requires_grad_() for each in volumes]
    expected = block(exact, *operands)
    with on_kernels() as steps, torch.no_grad():
        assert distance(watching.call(block, (layer, *volumes), {}, Settings()), expected) < 1e-5
    (fused,) = (step.fused for step in steps if step.operator == "convolution")
    assert {"input's norm", "residual add"} <= set(fused) or len(parts) == 1
    assert ("norm statistics" in fused) == (outputs > 1)
    with on_kernels():
        y = watching.call(block, (layer, *(each.requires_grad_() for each in volumes)), {}, Settings())
    gradient = torch.randn(y.shape)
    ours = torch.autograd.grad(y, [layer.weight, *volumes], gradient)
    assert max(map(distance, ours, torch.autograd.grad(expected, [exact.weight, *operands], gradient.double()))) < 1e-5


@torch.no_grad()
def test_sixteen_bit_products_and_storage(draw, monkeypatch):
    """Two layers with a norm between them, and a second source for the last."""
    monkeypatch.setattr("voxboost.cpu.convolution.LEAST_NARROWED_BYTES", 0)
    monkeypatch.setattr(slabs, "SLAB_BYTES", draw.choice([1 << 12, 1 << 24]))
    inputs, middle, outputs = (draw.choice([16, 17, 24, 30, 32, 33, 48, 70, 150]) for _ in range(3))
    kernel, stride, is_transposed = draw.choice(
        [(3, 1, False)] * 3 + [(3, 2, False), (5, 1, False), (2, 2, True), (3, 2, True)]
    )
    x = random_volume(draw, inputs, (8, 8, 8), ["last", "first"])[:2]
    first = torch.randn(middle, inputs, 3, 3, 3) / (27 * inputs) ** 0.5
    second = torch.randn(outputs, middle + inputs, *[kernel] * 3)

    def layers(x, first, second):
        both = torch.cat([F.leaky_relu(F.instance_norm(F.conv3d(x, first, padding=1))), x], 1)
        if is_transposed:
            return F.conv_transpose3d(both, second.transpose(0, 1), stride=stride)
        return F.conv3d(both, second, stride=stride, padding=kernel // 2)

    with on_kernels():
        y, again = (watching.call(layers, (x, first, second), {}, Settings(precision="half")) for _ in range(2))
    assert y.dtype == torch.float32 and torch.equal(y, again)
    assert distance(y, layers(x.double(), first.double(), second.double())) < 2e-3


def test_many_threads_change_no_bit_of_a_deep_layer(draw, monkeypatch):
    inputs, outputs = draw.choice([128, 192, 200, 256]), draw.choice([160, 200, 256])
    x, weight = random_volume(draw, inputs, (4, 4, 4), ["last"])[:1], torch.randn(outputs, 2 * inputs, 3, 3, 3)
    stride, results = draw.choice([1, 1, 2]), []

    def layer(x, weight):
        return F.conv3d(torch.cat([F.relu(F.instance_norm(x)), x], 1), weight, stride=stride, padding=1)

    for count in (1, draw.choice([16, 64])):
        plan_for_threads(monkeypatch, count)
        y = watching.call(layer, (x, weight.requires_grad_()), {}, Settings())
        results.append((y, *torch.autograd.grad(y, weight, y.detach().sin())))
    assert torch.equal(results[0][0], results[1][0]) and distance(results[1][1], results[0][1]) < 1e-5


@torch.no_grad()
def test_a_head_writes_channels_first(draw, monkeypatch):
    monkeypatch.setattr(slabs, "SLAB_BYTES", draw.choice([1 << 10, 1 << 24]))
    x = random_volume(draw, draw.choice(CHANNELS[1:]), (1, 11, 12), ["first"])
    head = nn.Conv3d(x.shape[1], draw.choice(CHANNELS[1:]), 1, bias=draw.random() < 0.7)
    x[0, 0, 0, 0, 0] = draw.choice([0.0, torch.nan])

    first = nn.Sequential(nn.Conv3d(x.shape[1], x.shape[1], 1), nn.InstanceNorm3d(x.shape[1]), nn.LeakyReLU())
    model = nn.Sequential(first[: draw.choice([0, 3])], head)

    with recorder.recording() as steps:
        y = watching.call(model, (x,), {}, Settings())
    assert steps[-1].method == "direct, to channels-first"
    assert y.is_contiguous() and not any(each.to == "channels-first" for step in steps for each in step.conversions)
    torch.testing.assert_close(y, model(x), atol=1e-5, rtol=1e-5, equal_nan=True)


@torch.no_grad()
def test_an_upsampled_volume_is_never_written(draw, monkeypatch):
    monkeypatch.setattr("voxboost.ops.convolution._FEW_WEIGHTS", math.inf)
    monkeypatch.setattr(slabs, "SLAB_BYTES", 64)
    stride, middle = three(draw, 1, 2, 2, 3), draw.choice(CHANNELS[1:])
    x = random_volume(draw, draw.choice(CHANNELS[1:]), (3, 3, 3), ["last"])
    up = nn.ConvTranspose3d(x.shape[1], middle, stride, stride)
    skip, parts = torch.randn(len(x), 3, *up(x).shape[2:]), draw.choice([(0,), (0, 1), (1, 0)])
    skip[-1, 0, -1, 0, 0] = draw.choice([0.0, torch.nan])
    window = {"kernel_size": draw.choice([2, 3]), "stride": draw.choice([1, 1, 2]), "padding": draw.randint(0, 3)}
    after = nn.Conv3d(middle + 3 * (len(parts) - 1), draw.choice(CHANNELS[6:]), **window)

    def decode(x, skip):
        both = up(F.relu(F.instance_norm(x))), skip
        return after(torch.cat([both[i] for i in parts], 1) if len(parts) > 1 else both[0])

    with on_kernels() as steps:
        y = watching.call(decode, (x, skip), {}, Settings())
    (fused,) = (step.fused for step in steps if step.operator == "convolution")
    assert "input's transposed convolution" in fused
    torch.testing.assert_close(y, decode(x, skip), atol=2e-5, rtol=1e-5, equal_nan=True)


def test_a_large_stem(draw):
    kernel, stride, padding = three(draw, 7, 7, 6, 8), three(draw, 1, 2), three(draw, 0, 3)
    x = random_volume(draw, 1, [15 * s + k for s, k in zip(stride, kernel, strict=True)])[:2]
    weight = torch.randn(draw.choice([32, 33]), 1, *kernel)
    check("conv3d", x, weight, torch.randn(len(weight)), stride, padding)
    x = x.clone()
    x[0, 0, 9, 9, 9] = torch.inf
    ours, stock = (module.conv3d(x, weight, None, stride, padding) for module in (functional, F))
    assert torch.equal(ours.isfinite(), stock.isfinite())


def test_grid_sample(draw):
    x = random_volume(draw, draw.choice([1, 2, 3, 9]))
    grid = torch.rand(len(x), *three(draw, 1, 5, 8, 19), 3) * 2.6 - 1.3
    grid[0, 0, 0, 0, 0] = draw.choice([0.3, 1e30, -1e30])
    options = {"padding_mode": draw.choice(["zeros", "border"]), "align_corners": draw.random() < 0.5}
    ours, exact = ([kind(each).requires_grad_() for each in (x, grid)] for kind in (torch.detach, torch.Tensor.double))
    with on_kernels():
        y = watching.call(F.grid_sample, ours, options, Settings())
    expected, gradient = F.grid_sample(*exact, **options), torch.randn(y.shape)
    assert y.is_contiguous() and distance(y, expected, floor=0.1) < 1e-5
    pairs = zip(torch.autograd.grad(y, ours, gradient), torch.autograd.grad(expected, exact, gradient.double()))  # noqa: B905
    assert all(distance(mine, theirs, floor=0.1) < 1e-5 for mine, theirs in pairs)
    grid[-1, -1, -1, -1, 1] = torch.nan
    y = watching.call(F.grid_sample, (x, grid), options, Settings())
    torch.testing.assert_close(y, F.grid_sample(x, grid, **options), equal_nan=True)


def _written_layer_norm(x, weight, gate):
    mean = x.mean(1, keepdim=True)
    return weight * ((x - mean) / torch.sqrt((x - mean).pow(2).mean(1, keepdim=True) + 1e-6)) + weight


def _written_token_norm(x, weight):
    return weight * (x - x.mean(-1, keepdim=True)) * torch.rsqrt(x.var(-1, keepdim=True, unbiased=False) + 1e-5)


FORMULAS = [
    _written_layer_norm,
    lambda x, weight, gate: F.silu(F.normalize(x, dim=1) * 3.0 * weight + 0.5),
    lambda x, weight, gate: x * torch.rsqrt(x.square().sum(dim=[1], keepdim=True) + 1),
    lambda x, weight, gate: F.prelu(F.relu(F.instance_norm(x)) * gate, weight.flatten()),
    lambda x, weight, gate: torch.maximum(1 - x, 2 / (1 + x.sigmoid())) - gate,
    lambda x, weight, gate: (x * torch.sigmoid(x.mean(1, True)) + x) / 3,
    lambda x, weight, gate: _written_token_norm(x.movedim(1, -1), weight.flatten()).movedim(-1, 1),
]


@torch.no_grad()
def test_a_formula_takes_one_pass(draw, request):
    formula = FORMULAS[request.node.callspec.params["draw"] % len(FORMULAS)]
    x = random_volume(draw, draw.choice(CHANNELS[3:]), (2, 2, 2), ["first"])
    x = x[:, :, 0].contiguous() if draw.random() < 0.3 else x
    units, channels = [1] * (x.dim() - 2), x.shape[1]
    operands = (
        x,
        torch.randn(channels, channels, *units),
        torch.randn(channels, *units),
        torch.randn(*x.shape[:2], *units),
    )
    x.view(-1)[-1] = draw.choice([0.0, 0.0, torch.nan])

    def layers(x, mixing, weight, gate):
        return formula((F.conv3d if x.dim() == 5 else F.conv2d)(x, mixing / channels**0.5), weight, gate)

    with on_kernels() as steps:
        y = watching.call(layers, operands, {}, Settings())
    assert [step.operator for step in steps].count("element-wise") == 1 and y.is_contiguous()
    expected = layers(*(each.double() for each in operands))
    assert torch.equal(y.isnan(), expected.isnan()) and distance(y.nan_to_num(), expected.nan_to_num()) < 1e-5


@torch.no_grad()
def test_a_bottleneck_is_one_kernel(draw):
    inputs, hidden, outputs = (draw.choice([16, 17, 32, 33, 70, 128]) for _ in range(3))
    x = random_volume(draw, inputs, (4, 4, 4))
    activation = draw.choice([nn.GELU(), nn.PReLU(hidden), nn.LeakyReLU(0.3), nn.SiLU()])
    layers = nn.Conv3d(inputs, hidden, 1, bias=draw.random() < 0.7), activation, nn.Conv3d(hidden, outputs, 1)
    model = nn.Sequential(
        nn.Conv3d(inputs, inputs, 1), nn.GroupNorm(1, inputs), *layers, nn.BatchNorm3d(outputs)
    ).eval()
    residual = torch.randn(len(x), outputs, *x.shape[2:])

    def block(x, residual):
        return F.relu(model(x) + residual)

    with on_kernels() as steps:
        y = watching.call(block, (x, residual), {}, Settings())
    assert [step.method == "bottleneck" for step in steps if step.operator == "convolution"] == [False, True]
    model.double()
    assert distance(y, block(x.double(), residual.double())) < 1e-5


@torch.no_grad()
def test_a_pointwise_layer_in_both_precisions(draw):
    parts, outputs = [draw.choice([16, 33, 64, 70, 300]) for _ in range(draw.randint(1, 2))], draw.choice([16, 65, 600])
    x = random_volume(draw, sum(parts), (2, 2, 2))
    layer, residual = nn.Conv3d(sum(parts), outputs, 1), last(torch.randn(len(x), outputs, *x.shape[2:]))

    def block(x, residual):
        first, *others = x.split(parts, 1)
        return F.gelu(layer(torch.cat([F.relu(F.instance_norm(last(first))), *others], 1)) + residual)

    exact, half = (watching.call(block, (x, residual), {}, Settings(precision=name)) for name in ("float32", "half"))
    layer.double()
    expected = block(x.double(), residual.double())
    assert distance(exact, expected) < 1e-5 and distance(half, expected) < 1e-3


@torch.no_grad()
def test_linear_layers(draw):
    inputs, hidden = draw.choice([16, 48, 70, 129]), draw.choice([17, 150, 1100])
    activation = draw.choice([nn.GELU(), nn.ReLU(inplace=True), nn.SiLU()])
    model = nn.Sequential(nn.Linear(inputs, hidden), activation, nn.Dropout(), nn.Linear(hidden, 65, bias=False)).eval()
    x = torch.randn(inputs, *[draw.randint(2, 9) for _ in range(draw.randint(1, 4))]).movedim(0, -1)
    x = x.contiguous() if draw.random() < 0.5 else x
    with recorder.recording() as steps:
        exact, half = (watching.call(model, (x,), {}, Settings(precision=name)) for name in ("float32", "half"))
    expected = model.double()(x.double())
    assert distance(exact, expected) < 1e-5 and distance(half, expected) < 1e-3 and exact.is_contiguous()
    is_bottleneck = inputs < hidden < 1100 and x[..., 0].numel() >= 48
    assert any(step.operator == "linear" for step in steps) and (steps[0].method == "bottleneck" or not is_bottleneck)


@torch.no_grad()
def test_attention(draw):
    features, value_features = draw.choice([1, 7, 8, 16, 33]), draw.choice([1, 8, 16, 17, 70])
    queries, keys = (max(2 * features, 16) + draw.randrange(110) for _ in range(2))
    q, k = (torch.randn(2, count, 3, features).transpose(1, 2) for count in (queries, keys))
    v = torch.randn(2, 3, value_features, keys).mT
    shapes = draw.sample([(queries, keys), (3, queries, keys), (2, 1, 1, keys)], draw.randint(0, 2))

    def layers(q, k, v, *addends):
        return functools.reduce(torch.add, addends, q @ k.mT * 0.7).softmax(-1) @ v

    operands = q, k, v, *(3 * torch.randn(shape) for shape in shapes)
    with on_kernels() as steps:
        y = watching.call(layers, operands, {}, Settings())
    assert [step.operator for step in steps] == ["attention"]
    assert distance(y, layers(*(x.double() for x in operands))) < 1e-5
    k, v, mask = k.contiguous(), torch.randn(k.shape), operands[-1] if shapes else None
    with on_kernels():
        y = watching.call(F.scaled_dot_product_attention, (q, k, v, mask), {}, Settings())
    stock = F.scaled_dot_product_attention(q, k, v, mask)
    assert distance(y, stock) < 1e-5 and (y.stride() == stock.stride() or features == 1)
