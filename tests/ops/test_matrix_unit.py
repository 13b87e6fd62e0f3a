"""Half precision as pairs of bfloat16, on this processor's matrix unit or on an emulated one."""

import pytest
import torch
from forced_convolutions import Layer, force, take_matrix_unit
from support import distance

from voxboost.cpu.convolution import tile_products
from voxboost.jit.builder import Builder
from voxboost.jit.values import Pointer
from voxboost.plan.kernel import Kernel


@Kernel
def _multiply(k: Builder, spec: None, left: Pointer, right: Pointer, sums: Pointer) -> None:
    for _ in k.tasks():
        unit = tile_products.MatrixUnit(k)
        unit.clear(3)
        unit.load(4, left, 20)
        unit.load(7, right, 16, is_streamed=True)
        for _ in range(2):
            unit.add_product(3, 4, 7)
        unit.store(3, sums, 17)
        unit.release()


def test_the_unit_multiplies_rows_of_pairs_by_columns_of_pairs(monkeypatch):
    take_matrix_unit(monkeypatch)
    monkeypatch.setattr(_multiply, "_functions", {})
    monkeypatch.setattr("voxboost.core.disk_cache.read", lambda _: None)  # whose keys know nothing of this file
    left, right = (torch.randint(-99, 99, shape).bfloat16() for shape in [(16, 20, 2), (16, 16, 2)])
    sums = torch.ones(16, 17)
    _multiply(None, 1, 1, left=left, right=right, sums=sums)
    assert torch.equal(sums[:, :16], 2 * torch.einsum("mkp,knp->mn", left[:, :16].float(), right.float()))
    assert (sums[:, 16] == 1).all()


@pytest.fixture
def layer(monkeypatch):
    force(monkeypatch, "matrix unit")
    return Layer((16,), 16, (5, 1, 18), kernel=(3, 1, 3), padding=(1, 0, 1))


@pytest.mark.parametrize("scale", [1e-25, 1, 1e25])
def test_pairs_err_by_under_a_thousandth_at_any_scale(layer, scale):
    layer.sources[0].volume.mul_(scale)
    layer.bias.zero_()
    assert distance(layer.check("matrix unit"), layer.expected(), floor=0) < 1e-3


@pytest.mark.parametrize("where", ["input", "weight"])
@pytest.mark.parametrize("bits", [0x7FC00000, 0x7FFFFFFF, -1, 0x7FFFE000, 0x7F800001], ids=hex)
def test_no_nan_is_rounded_to_a_number(layer, where, bits):
    """CUDA's NaN has every bit of its fraction set, so adding half a step carries through its exponent."""
    (layer.sources[0].volume if where == "input" else layer.weight).view(torch.int32)[0, 5, 1, 0, 1] = bits
    y, expected = layer.run(half=True), layer.expected()
    assert expected.isnan().any() and torch.equal(y.isnan(), expected.isnan())


def test_a_number_that_rounds_to_infinity_is_multiplied_in_float32(layer):
    layer.sources[0].volume[0, 5, 0, 0, 0] = torch.finfo(torch.float32).max
    assert distance(layer.run(half=True), layer.expected()) < 1e-5
