import pytest
import torch
import torch.nn.functional as F
from support import check, distance, is_last, last, on_kernels, thread_count, twins, volume
from torch import nn

from voxboost import functional
from voxboost.core import disk_cache
from voxboost.core.geometry import Axis, Convolution
from voxboost.cpu.convolution import costs, planewise_gradient
from voxboost.jit import machine


@pytest.mark.parametrize(
    ("inputs", "outputs", "size", "kernel", "stride", "dilation"),
    [
        (32, 32, 24, (3, 3, 3), 1, 1),
        (32, 32, 24, (1, 3, 3), 1, 1),
        (30, 30, 24, (3, 3, 3), 1, 2),
        (16, 16, 20, (5, 5, 5), 1, 1),
        (16, 16, 18, (7, 7, 7), 1, 1),
        (32, 64, 32, (3, 3, 3), 2, 1),
        (320, 320, 8, (3, 3, 3), 1, 1),
    ],
)
def test_winograd_is_chosen_and_accurate(inputs, outputs, size, kernel, stride, dilation):
    padding = tuple(k // 2 * dilation for k in kernel)
    axes = tuple(Axis(size, size // stride, k, stride, p, dilation) for k, p in zip(kernel, padding, strict=True))
    choice = costs.choose(Convolution(1, 1, inputs, outputs, axes), machine.host().isa, winograd=True)
    assert [tile > 1 for tile in choice.tiles] == [k > 1 for k in kernel]
    x, weight = volume(1, inputs, size, size, size), torch.randn(outputs, inputs, *kernel)
    check("conv3d", x, weight, torch.randn(outputs), stride, padding, dilation)


@pytest.mark.parametrize("mode", ["zeros", "reflect", "replicate", "circular"])
@pytest.mark.parametrize(
    ("padding", "stride", "groups"), [((2, 1, 3), (1, 2, 1), 1), ("same", 1, 1), (1, 1, 8), ("valid", 1, 2)]
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_padding(mode, padding, stride, groups):
    ours, exact = twins(nn.Conv3d(8, 8, (2, 4, 3), stride, padding, groups=groups, padding_mode=mode))
    x = volume(2, 8, 7, 9, 10).requires_grad_()
    expected = exact(x.double())
    with on_kernels(), torch.no_grad():
        assert distance(ours(x), expected) < 1e-5
    with on_kernels():
        gradients = torch.autograd.grad(ours(x).square().sum(), [x, ours.weight])
    for mine, theirs in zip(gradients, torch.autograd.grad(expected.square().sum(), [x, exact.weight]), strict=True):
        assert distance(mine, theirs) < 1e-5


def assert_same_non_finite(actual, expected):
    assert torch.equal(actual.isnan(), expected.isnan())
    assert torch.equal(actual == float("inf"), expected == float("inf"))
    assert distance(actual.nan_to_num(0, 0, 0), expected.nan_to_num(0, 0, 0)) < 1e-5


@pytest.mark.parametrize("special", [float("nan"), float("inf")])
@pytest.mark.parametrize("place", ["input", "gradient"])
@pytest.mark.parametrize(("stride", "groups"), [(1, 1), (2, 1), (1, 32)])
def test_non_finite_values_spread_no_further_than_stock_spreads_them(special, place, stride, groups):
    x, weight = volume(1, 32, 12, 12, 12), torch.randn(32, 32 // groups, 3, 3, 3)
    gradient = volume(1, 32, *[12 // stride] * 3)
    (x if place == "input" else gradient)[0, 5, 4, 3, 4] = special

    def run(conv3d, dtype):
        sources = [tensor.detach().to(dtype).requires_grad_() for tensor in (x, weight)]
        y = conv3d(*sources, None, stride, 1, 1, groups)
        return y, *torch.autograd.grad(y, sources, gradient.to(dtype))

    with on_kernels():
        results = run(functional.conv3d, torch.float32)
    for actual, expected in zip(results, run(F.conv3d, torch.float64), strict=True):
        assert_same_non_finite(actual, expected)
    if (place, stride, groups) == ("input", 1, 1):
        assert (~results[0].isfinite()).sum() == 27 * 32


def test_values_that_overflow_only_in_a_transform():
    x, weight = last(torch.full((1, 32, 12, 12, 12), 3e38)), torch.randn(32, 32, 3, 3, 3) * 1e-6
    assert distance(functional.conv3d(x, weight), F.conv3d(x.double(), weight.double())) < 1e-5


@pytest.mark.parametrize("background", [-1024.0, 0.0])
@pytest.mark.parametrize("channels", [4, 32])
def test_flat_background_beside_metal(background, channels):
    x = torch.full((1, channels, 24, 24, 24), background)
    x[..., 9:14, 9:14, 9:14] = 3000
    weight = torch.randn(32, channels, 3, 3, 3)
    expected = F.conv3d(x.double(), weight.double(), padding=1)
    actual = functional.conv3d(x, weight, padding=1)
    assert distance(actual, expected) < 1e-5
    assert (actual - expected).abs().max() < 1e-5 * expected.abs().max()


def test_weight_gradient_adds_up_its_runs_of_blocks(monkeypatch):
    monkeypatch.setattr(planewise_gradient, "KEPT_BOXES", 3)
    monkeypatch.setattr(planewise_gradient.accumulate, "_functions", {})
    monkeypatch.setattr(disk_cache, "read", lambda _: None)
    monkeypatch.setattr(disk_cache, "write", lambda *_: None)
    with thread_count(1):
        check("conv3d", volume(1, 16, 28, 28, 24), torch.randn(16, 16, 3, 3, 3), None, 1, 1)


def test_direct_convolution_keeps_exact_zeros():
    x = torch.zeros(1, 32, 16, 16, 16)
    x[..., :6] = torch.randn(1, 32, 16, 16, 6)
    ours, _ = twins(nn.Conv3d(32, 32, 3, padding=1, bias=False), winograd=False)
    with on_kernels():
        assert ours(x)[..., 7:].count_nonzero() == 0


def test_tiny_inputs_that_are_not_denormal():
    x, weight = volume(1, 8, 8, 8, 8) * 1e-32, torch.randn(8, 8, 3, 3, 3) * 1e10
    assert distance(functional.conv3d(x, weight), F.conv3d(x.double(), weight.double()), floor=0) < 1e-4


def test_layout_of_results_and_gradients():
    weight = torch.randn(6, 4, 3, 3, 3)
    for x in (torch.randn(2, 4, 5, 6, 7), volume(2, 4, 5, 6, 7)):
        y = functional.conv3d(x.requires_grad_(), weight)
        assert is_last(y) == is_last(x) == is_last(torch.autograd.grad(y.sum(), x)[0])
    single = torch.randn(2, 1, 5, 6, 7)
    assert is_last(check("conv3d", single, torch.randn(6, 1, 3, 3, 3)))
    assert is_last(check("conv_transpose3d", single, torch.randn(1, 6, 2, 2, 2), None, 2))


def test_unbatched_input_and_meaningless_strides():
    x = torch.randn(108).as_strided((4, 3, 3, 3), (1, 36, 12, 4))
    assert check("conv3d", x, torch.randn(5, 4, 3, 3, 3), None, 1, 1).stride(0) == 1
    assert check("max_pool3d", x, 2, 1).stride(0) == 1
    odd = torch.randn(200).as_strided((1, 4, 1, 5, 1), (977, 1, 31, 4, 63))
    check("conv3d", odd, torch.randn(5, 4, 3, 3, 3), None, 1, 1)
    check("group_norm", odd, 2)
    check("avg_pool3d", odd, (1, 2, 1))


def test_empty_batch():
    assert functional.conv3d(torch.empty(0, 4, 5, 5, 5), torch.randn(6, 4, 3, 3, 3)).shape == (0, 6, 3, 3, 3)


def test_results_are_ordinary_tensors():
    x, weight = volume(1, 8, 9, 9, 9), torch.randn(8, 8, 3, 3, 3)
    first, second = functional.conv3d(x, weight), functional.conv3d(x, weight)
    kept = second.clone()
    first.relu_().detach_().resize_(10**6)
    assert torch.equal(second, kept)


@pytest.mark.parametrize(("inputs", "outputs", "size", "groups"), [(32, 32, 21, 1), (256, 160, 6, 1), (32, 32, 21, 32)])
def test_thread_counts_agree_and_repeat(inputs, outputs, size, groups):
    x = volume(1, inputs, size, size, size).requires_grad_()
    weight = torch.randn(outputs, inputs // groups, 3, 3, 3, requires_grad=True)

    def run(threads):
        with thread_count(threads):
            y = functional.conv3d(x, weight, padding=1, groups=groups)
            return y, *torch.autograd.grad(y, [x, weight], y.detach())

    serial = run(1)
    for threads in (2, 3, 64):
        first, again = run(threads), run(threads)
        assert all(map(torch.equal, first, again))
        assert torch.equal(first[0], serial[0]) and torch.equal(first[1], serial[1])
        assert distance(first[2], serial[2]) < 1e-5
