"""The kernels that deep layers share, at sizes below, at and above each unit of their work.

Another test reruns this file between guard pages.
"""

import math

import pytest
import torch
from forced_convolutions import IN_16_BITS, LAUNCHES, Layer, force
from support import VIEWS, distance, only_plan, plan_for_threads, thread_count

from voxboost.cpu.convolution import staged_plan

FUSED = {"is_pending": True, "has_residual": True, "measures": True, "activation": "relu"}
IMAGE = {"kernel": (3, 1, 3), "padding": (1, 0, 1)}


@pytest.fixture(params=["staged", "staged pairs"])
def kernel(request, monkeypatch):
    force(monkeypatch, request.param)
    return request.param


@pytest.fixture
def runs_of_12(monkeypatch):
    monkeypatch.setattr(staged_plan, "_MOST_TILES", 12)


def test_tiles_around_a_register_tile_and_a_run(kernel, runs_of_12):
    for number, tiles in enumerate([1, 2, 3, 4, 5, 6, 7, 8, 11, 12, 13, 24, 25]):
        Layer((64, 64), 32, (3, 1, 4 * tiles - number % 4), batch=1 + number % 3, **IMAGE, **FUSED).check(kernel)


@pytest.mark.parametrize(("parts", "outputs"), [((64,), 96), ((128, 64), 64), ((64, 128, 64), 32)])
def test_channels_and_views(kernel, parts, outputs):
    for view in VIEWS:
        Layer(parts, outputs, (5, 6, 7), batch=2, view=view, **FUSED).check(kernel)


def test_sources_that_end_within_a_block(monkeypatch):
    force(monkeypatch, "staged")
    for parts in [(32,), (32, 96), (96, 32, 32)]:
        Layer(parts, 32, (5, 1, 9), **IMAGE, **FUSED).check("staged")


@pytest.mark.parametrize(
    "window",
    [
        {"padding": (2, 1, 3), "dilation": (2, 1, 3), "padding_mode": "circular"},
        {"kernel": (1, 5, 2), "padding": (0, 2, 1), "dtype": torch.bfloat16},
        {"transposed": True, **IMAGE},
    ],
)
def test_windows(kernel, window):
    Layer((64,), 64, (5, 6, 11), batch=2, **window).check(kernel)


@pytest.mark.parametrize("transposed", [False, True])
def test_strides(transposed, monkeypatch):
    force(monkeypatch, "staged")
    Layer((64,), 64, (5, 6, 11), (3, 2, 4), (2, 2, 3), transposed=transposed, batch=2, **FUSED).check("staged")


def test_threads_change_no_bit(kernel, runs_of_12, monkeypatch):
    layer = Layer((64, 64), 96, (17, 1, 30), **IMAGE, **FUSED)
    with thread_count(1):
        expected, moments = layer.check(kernel), layer.moments
    with thread_count(3):
        assert torch.equal(layer.check(kernel), expected)
    for count in (4, 5, 16, 200):
        plan_for_threads(monkeypatch, count)
        assert torch.equal(layer.check(kernel), expected) and torch.equal(layer.moments, moments)


@pytest.mark.parametrize("special", [math.nan, math.inf])
@pytest.mark.parametrize("is_weight", [False, True])
def test_values_that_are_not_finite_land_where_stock_puts_them(kernel, special, is_weight):
    layer = Layer((64,), 32, (6, 1, 9), kernel=(3, 1, 3), padding=(0, 0, 0))
    (layer.weight if is_weight else layer.sources[0].volume)[0, 63, 2, 0, 1] = special
    y, expected = layer.run(half=kernel in IN_16_BITS), layer.expected()
    assert not expected.isfinite().all() and (is_weight or LAUNCHES[kernel] in layer.launches)
    torch.testing.assert_close(y, expected.float(), atol=1e-4, rtol=1e-4, equal_nan=True)


def test_a_small_but_heavily_weighted_channel_counts_in_16_bits(monkeypatch):
    force(monkeypatch, "staged pairs")
    layer = Layer((128,), 32, (9, 1, 9), **IMAGE)
    layer.sources[0].volume[:, 70] *= 3000
    layer.weight[:, 70] /= 3000
    assert distance(layer.check("staged pairs"), layer.expected()) < 1e-3


def test_layers_of_other_widths_compile_nothing_more(kernel, monkeypatch):
    planned = only_plan(monkeypatch)
    Layer((128,), 32).run(half=kernel in IN_16_BITS)
    first = set(planned)
    Layer((256, 128), 160).run(half=kernel in IN_16_BITS)
    assert {(each.name, spec) for each, spec in planned - first if "staged" in each.name} == set()
    assert sum("staged" in each.name for each, _ in first) == 3
