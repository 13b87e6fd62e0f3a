"""The kernels that take a box of patches at a time, at sizes below, at and above each unit of their work.

Another test reruns this file between guard pages.
"""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from forced_convolutions import IN_16_BITS, LAUNCHES, Layer, force
from support import VIEWS, distance, on_kernels, plan_for_threads, thread_count, volume
from torch import nn

from voxboost.core.settings import Settings
from voxboost.cpu.convolution import slabs
from voxboost.eager import watching
from voxboost.jit import machine

with_float16 = pytest.mark.skipif(not machine.host().converts_float16, reason="this processor cannot convert float16")
FORWARD = ["planewise", "planewise pairs", "taps", "matrix unit"]
FUSED = {"is_pending": True, "has_residual": True, "measures": True, "activation": "relu"}
# Along the width a tile is 4 voxels, a segment 6, 12 or 16, and a box 36 or 48 tiles, or 256 or 2,048 voxels.
WIDTHS = [1, 3, 4, 5, 6, 7, 11, 12, 13, 15, 16, 17, 31, 32, 33, 143, 144, 145, 191, 192, 193, 255, 256, 257, 2049]
SIZES = [
    *((2, 2, width) for width in WIDTHS),
    *((2, height, 4) for height in (1, 3, 4, 5, 44, 48, 49, 144, 145, 192, 193, 257)),
    *((depth, 5, 9) for depth in (1, 3, 4, 5, 8, 9)),
    (5, 29, 35),
]
WINDOWS = {
    "strided": {"stride": (2, 2, 2)},
    "uneven": {"kernel": (2, 5, 4), "stride": (1, 1, 3), "padding": (0, 3, 2)},
    "long": {"kernel": (1, 2, 7), "padding": (0, 1, 3)},
    "image": {"kernel": (3, 1, 3), "padding": (1, 0, 1)},
    "transposed": {"kernel": (3, 2, 4), "stride": (1, 2, 2), "padding": (1, 0, 1), "transposed": True},
}


@pytest.fixture(params=[*FORWARD, "gradient"])
def check(request, monkeypatch):
    """Checks a layer on each of the kernels."""
    if request.param == "gradient":
        force(monkeypatch, "planewise")
        return Layer.check_weight_gradient
    force(monkeypatch, request.param)
    return lambda layer: layer.check(request.param)


@pytest.fixture(params=FORWARD)
def kernel(request, monkeypatch):
    force(monkeypatch, request.param)
    return request.param


def joined(size=(5, 6, 19), **options):
    """Its sources end within a vector, and one is less than a vector. Sizes and padding compile nothing new."""
    return Layer((9, 3, 7), 19, size, **FUSED, **options)


def test_sizes(check):
    for number, size in enumerate(SIZES):
        check(joined(size, batch=1 + number % 2))


def test_padding_and_dilation(check):
    for mode in ("zeros", "reflect", "replicate", "circular"):
        check(joined(padding=(2, 1, 3), padding_mode=mode))
        check(joined((7, 9, 37), padding=(2, 3, 2), dilation=(2, 3, 2), padding_mode=mode))
    check(joined(padding=(0, 0, 0)))
    check(joined((2, 2, 2), padding=(7, 7, 7)))
    check(joined((1, 2, 3), padding=(4, 4, 4), dilation=(4, 4, 4)))


def test_views(check):
    for view in VIEWS:
        check(joined(batch=2, view=view))


@pytest.mark.parametrize("window", WINDOWS)
def test_windows(check, window):
    for size, dilation in [((3, 4, 5), 1), ((6, 9, 33), 1), ((7, 8, 50), 3)]:
        check(Layer((16,), 8, size, dilation=(dilation, 1, dilation), batch=2, **WINDOWS[window]))


@pytest.mark.parametrize(("inputs", "outputs"), [(17, 1), (31, 33), (257, 129)])
def test_channels(check, inputs, outputs):
    """The last has several blocks of each, and a shorter last one."""
    check(Layer((inputs,), outputs, (5, 1, 18), kernel=(3, 1, 1), padding=(1, 0, 0)))


@pytest.mark.parametrize("inputs", [1, 3])
def test_a_stem(inputs, monkeypatch):
    force(monkeypatch, "taps")
    for width in WIDTHS:
        Layer((inputs,), 32, (2, 3, width), measures=True).check("taps")


def test_an_upsampling(monkeypatch):
    force(monkeypatch, "taps")
    for width in WIDTHS:
        Layer((9,), 5, (2, 3, width), *[(2, 2, 2)] * 2, (0, 0, 0), transposed=True, is_pending=True).check("taps")


def test_the_longest_tile(monkeypatch):
    force(monkeypatch, "planewise", tiles=(6, 4, 2))
    for depth in (5, 6, 7, 13):
        layer = Layer((8,), 8, (depth, 5, 6))
        layer.check("planewise")
        layer.check_weight_gradient()
        assert layer.method == "Winograd 6×4×2"


@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float16, marks=with_float16)])
def test_groups_of_16_bit_values(check, dtype):
    check(Layer((17,), 9, (5, 1, 18), groups=3, batch=2, dtype=dtype, **WINDOWS["image"]))


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("pairs", ["pairs", "planewise pairs"])
def test_groups_in_half_precision_each_have_their_own_scale(pairs, transposed, monkeypatch):
    force(monkeypatch, pairs)
    layer = Layer((17,), 19, groups=3, batch=2, transposed=transposed)
    x, weight = layer.sources[0].volume, layer.weight.unflatten(0, (3, -1))
    x[:, 20] *= 3000
    (weight[1, 3] if transposed else weight[1, :, 3]).div_(3000)
    weight[2] *= 1e-12
    layer.bias.zero_()
    y, expected = layer.check(pairs), layer.expected()
    assert max(map(distance, y.chunk(3, 1), expected.chunk(3, 1))) < 2e-3


def test_threads_change_no_bit(kernel, monkeypatch):
    layer = joined((8, 24, 40))
    with thread_count(1):
        expected, moments = layer.check(kernel), layer.moments
    with thread_count(3):
        assert torch.equal(layer.check(kernel), expected)
    for count in (8, 64, 200):
        plan_for_threads(monkeypatch, count)
        assert torch.equal(layer.check(kernel), expected) and distance(layer.moments, moments) < 1e-14


def test_a_weight_gradient_adds_up_its_slices_and_their_runs_of_boxes(monkeypatch):
    force(monkeypatch, "planewise")
    for count in (1, 3):
        plan_for_threads(monkeypatch, count)
        for boxes in (15, 16, 17, 33, 100):
            Layer((3,), 2, (4 * boxes, 1, 144), **WINDOWS["image"]).check_weight_gradient()


@pytest.mark.parametrize("special", [math.nan, math.inf])
def test_values_that_are_not_finite_land_where_stock_puts_them(kernel, special):
    for place in [(0, 0, 0), (2, 3, 15), (4, 5, 18)]:
        layer = joined()
        layer.sources[1].volume[0, 2][place] = special
        y, expected = layer.run(half=kernel in IN_16_BITS), layer.expected()
        assert LAUNCHES[kernel] in layer.launches and not expected.isfinite().all()
        torch.testing.assert_close(y, expected.float(), atol=1e-4, rtol=1e-4, equal_nan=True)


def test_a_weight_gradient_spreads_no_nan_further_than_stock(monkeypatch):
    force(monkeypatch, "planewise")
    layer = joined()
    layer.sources[1].volume[0, 2, 0, 0, 0] = math.nan
    ours, expected = layer.weight_gradient(volume(*layer.geometry.output_shape))
    assert "convolution.planewise_gradient.accumulate" in layer.launches and ours.isnan().sum() == 8 * 19
    torch.testing.assert_close(ours, expected.float(), atol=1e-3, rtol=1e-4, equal_nan=True)


@torch.no_grad()
def test_a_block_in_slabs(kernel, monkeypatch):
    monkeypatch.setattr("voxboost.ops.convolution._FEW_WEIGHTS", math.inf)
    monkeypatch.setattr(slabs, "SLAB_BYTES", 64)
    layer, operands = nn.Conv3d(19, 19, 3, padding=1), [volume(2, channels, 13, 5, 18) for channels in (9, 10, 19)]

    def block(layer, x, skip, residual):
        both = torch.cat([F.leaky_relu(F.instance_norm(F.avg_pool3d(x, 3, 1, 1)), 0.1), skip], 1)
        return F.instance_norm(layer(both) + residual)

    settings = Settings(precision="half" if kernel in IN_16_BITS else "float32")
    with on_kernels() as steps:
        y = watching.call(block, (layer, *operands), {}, settings)
    launches = [name for step in steps for name, _ in step.kernels if name.endswith(".convolve")]
    assert set(launches) == {LAUNCHES[kernel]} and len(launches) >= 8
    expected = block(copy.deepcopy(layer).double(), *(each.double() for each in operands))
    assert distance(y, expected) < (2e-3 if kernel in IN_16_BITS else 1e-5)
