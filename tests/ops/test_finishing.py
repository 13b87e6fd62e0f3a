"""What a convolution does as it writes: a norm's moments, the range of float16, and stores past the caches."""

import dataclasses

import altered_machine
import pytest
import torch
from forced_convolutions import Layer, force, leave_in_memory
from support import distance

from voxboost.cpu import convolution
from voxboost.cpu.convolution import finishing
from voxboost.jit import machine
from voxboost.runtime.executable import Stopped

IMAGE = {"kernel": (3, 1, 3), "padding": (1, 0, 1)}  # which compiles soonest


@pytest.fixture(params=["dense", "planewise"])
def winograd(request, monkeypatch):
    force(monkeypatch, request.param)
    return request.param


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("mean_of", ["bias", "residual"])
def test_a_large_mean_costs_the_moments_no_accuracy(winograd, mean_of, transposed):
    """If it is also dilated, a transposed convolution's first tile begins outside the volume."""
    for dilation in (1, 3):
        window = (3, 1, 3), (2, 1, 2), (3, 0, 3), (dilation, 1, dilation)
        layer = Layer((8,), 9, (9, 1, 22), *window, transposed=transposed, has_residual=True, measures=True)
        getattr(layer, mean_of).add_(3000)
        layer.check(winograd)


@pytest.mark.parametrize("kernel", ["dense", "planewise", "matrix unit"])
def test_the_moments_of_long_flat_rows(kernel, monkeypatch):
    """All of the variance comes from the ends of the rows, where the padding is."""
    force(monkeypatch, kernel)
    layer = Layer((16,), 9, (10, 1, 192), (3, 1, 3), padding=(0, 0, 1), measures=True)
    layer.sources[0].volume.fill_(-1)
    layer.check(kernel)


@pytest.mark.parametrize("scale", [1e-25, 1e-18, 1e19, 1e25])
def test_moments_whose_squares_float32_cannot_hold(winograd, scale):
    layer = Layer((8,), 9, (9, 1, 22), batch=2, measures=True, **IMAGE)
    layer.weight[8] *= scale
    layer.bias[8] = 0
    assert distance(layer.check(winograd)[:, 8], layer.expected()[:, 8]) < 1e-5


@pytest.fixture
def stem(monkeypatch):
    """Its rows end within a segment, whose other outputs are sums of whatever the scratch holds."""
    if not machine.host().converts_float16:
        pytest.skip("this processor cannot convert float16")
    force(monkeypatch, "taps")
    monkeypatch.setattr(convolution, "LEAST_NARROWED_BYTES", 0)
    return Layer((4,), 32, (3, 4, 13))


def test_large_numbers_in_the_scratch_do_not_put_a_result_out_of_range(stem, monkeypatch):
    leave_in_memory(monkeypatch, 0x70)  # 3e29
    assert stem.check("taps", may_narrow=True).dtype == torch.float16


def test_ordinary_numbers_in_the_scratch_do_not_put_a_tiny_result_in_range(stem, monkeypatch):
    leave_in_memory(monkeypatch, 0x40)  # 3.0
    stem.sources[0].volume.mul_(1e-7)
    stem.bias.zero_()
    with pytest.raises(Stopped):
        stem.run(may_narrow=True)


@pytest.mark.skipif(not machine.host().triple.startswith("x86"), reason="only x86 processors stream")
@pytest.mark.parametrize("kernel", ["dense", "planewise", "taps"])
@pytest.mark.parametrize(("groups", "outputs", "dtype"), [(1, 16, "float32"), (2, 8, "float32"), (2, 32, "bfloat16")])
def test_streamed_results_at_any_alignment(kernel, groups, outputs, dtype, monkeypatch):
    """A streaming store that is not aligned would crash."""
    altered_machine.install(monkeypatch, dataclasses.replace(machine.host().isa, streams_results=True))
    force(monkeypatch, kernel)
    monkeypatch.setattr(finishing, "LEAST_STREAMED_BYTES", 0)
    verdicts = set()
    for module in ("forward_plan", "box_plan"):
        monkeypatch.setattr(
            f"voxboost.cpu.convolution.{module}.may_stream",
            lambda y: verdicts.add(verdict := finishing.may_stream(y)) or verdict,
        )
    layer = Layer((8,), outputs, (5, 1, 13), groups=groups, batch=2, dtype=getattr(torch, dtype), **IMAGE)
    channels = groups * outputs
    for before, after in [(0, 0), (32, 0), (1, 31), (4, 28), (0, 1), (0, 4)]:
        wide = torch.zeros(2, 5, 1, 13, before + channels + after, dtype=layer.dtype).movedim(-1, 1)
        y = layer.check(kernel, out=wide[:, before : before + channels])
        assert wide.count_nonzero() == y.count_nonzero()
    assert verdicts == {False, True}
