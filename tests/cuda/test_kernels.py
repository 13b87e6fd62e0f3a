"""Each kernel's values and gradients, against stock's in float64 on the CPU."""

import copy
import math
import random

import pytest
import torch
import torch.nn.functional as F
from support import VIEWS, as_view, distance, is_last, last, on_kernels, volume
from torch import nn

import voxboost
from voxboost import functional
from voxboost.bench import networks
from voxboost.core.geometry import Samples
from voxboost.cuda import cudnn
from voxboost.ops import labels

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's NumPy, about masked lanes
TOLERANCES = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}
DTYPES = list(TOLERANCES)


def compare(model, x, device, view="last", tolerance=None):
    """A layer's result, gradients and buffers."""
    model, tolerance = model.to(x.dtype), tolerance or TOLERANCES[x.dtype]
    exact, ours = copy.deepcopy(model).double(), voxboost.accelerate(model.to(device))
    mine = as_view(x.to(device), view).detach().requires_grad_()
    theirs = as_view(x, view).double().contiguous().requires_grad_()
    expected, gradient = exact(theirs), None
    with on_kernels():
        y = ours(mine)
        gradient = torch.randn(y.shape).to(y.dtype)
        y.backward(gradient.to(device))
    expected.backward(gradient.double())
    assert y.dtype == x.dtype and distance(y.cpu(), expected) < tolerance
    for a, b in zip([mine, *ours.parameters()], [theirs, *exact.parameters()], strict=True):
        assert distance(a.grad.cpu(), b.grad, floor=0.1) < tolerance
    for a, b in zip(ours.buffers(), exact.buffers(), strict=True):
        assert distance(a.cpu(), b) < tolerance
    return y


def norm(kind, channels):
    layer = {
        "batch": lambda: nn.BatchNorm3d(channels),
        "frozen": lambda: nn.BatchNorm3d(channels).eval(),
        "instance": lambda: nn.InstanceNorm3d(channels, affine=True, track_running_stats=True),
        "plain": lambda: nn.InstanceNorm3d(channels),
    }.get(kind, lambda: nn.GroupNorm(channels // kind if kind else 1, channels))()
    for parameter in layer.parameters():
        parameter.data.normal_()
    return layer


@pytest.fixture
def few_programs(monkeypatch):
    """So that a program loops over several tiles, as on a large volume."""
    from voxboost.cuda import normalization

    monkeypatch.setattr(normalization, "PROGRAMS", 4)
    monkeypatch.setattr(normalization, "plan", normalization.Launches)  # which remembers nothing


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", ["batch", "frozen", "instance", "plain", 3, 1, 0])
def test_norms(kind, dtype, forced, few_programs):
    # 69 spans two tiles, and is slow to interpret. The two kinds left out split their work as instance norm does.
    channels = 69 if dtype == torch.float32 and kind not in ("plain", 1) else 6
    assert is_last(compare(norm(kind, channels), torch.randn(2, channels, 3, 5, 7).to(dtype), forced))


@pytest.mark.parametrize(
    "activation",
    [nn.ReLU(), nn.LeakyReLU(0.2), nn.PReLU(), nn.PReLU(12), nn.ELU(0.7), nn.SiLU(), nn.GELU(), nn.GELU("tanh")],
)
def test_fused_activations(activation, forced):
    compare(nn.Sequential(norm(3, 12), activation), torch.randn(1, 12, 4, 5, 9), forced)


@pytest.mark.parametrize("kind", ["batch", "plain", 4])
def test_statistics_survive_hard_values(kind, forced, few_programs):
    compare(norm(kind, 8), torch.randn(1, 8, 12, 12, 12) + 1000, forced, tolerance=1e-4)
    alternating = torch.tensor([-512.0, 512.0]).repeat(2, 8, 4, 4, 2).half()
    compare(norm(kind, 8), alternating, forced, tolerance=5e-3)
    layer, x = norm(kind, 8), torch.randn(1, 8, 4, 4, 4)
    x[:, :4] = 3.7
    assert distance(compare(layer, x, forced, tolerance=1e-4)[0, :4].cpu().std((1, 2, 3)), torch.zeros(4), floor=1) == 0


def test_one_voxel(forced):
    compare(norm(3, 6), torch.randn(2, 6, 1, 1, 1), forced, tolerance=1e-4)
    with pytest.raises(ValueError, match="more than 1"):
        functional.instance_norm(torch.randn(2, 6, 1, 1, 1, device=forced))


@pytest.mark.parametrize("view", [view for view in VIEWS if view not in ("first", "expanded")])
def test_views(view, forced):
    for layer in (norm("batch", 5), nn.MaxPool3d(2), nn.AvgPool3d(2), nn.Upsample(scale_factor=2)):
        compare(layer, torch.randn(2, 5, 4, 3, 5), forced, view)


@pytest.mark.parametrize("seed", range(12))
def test_pooling_and_upsampling(seed, forced):
    rng, dtype = random.Random(seed), DTYPES[seed % 3]
    kernel, stride = [rng.randint(1, 5) for _ in range(3)], [rng.choice([1, 1, 2, 3]) for _ in range(3)]
    window = {"stride": stride, "padding": [rng.randint(0, size // 2) for size in kernel], "ceil_mode": seed % 2 == 0}
    dilation = [rng.choice([1, 1, 2]) for _ in range(3)]
    size = [(k - 1) * d + rng.randint(1, 4) for k, d in zip(kernel, dilation, strict=True)]
    x = torch.randn(rng.randint(1, 2), rng.choice([2, 3, 8, 70] if math.prod(size) < 80 else [2, 3]), *size).to(dtype)
    compare(nn.MaxPool3d(kernel, dilation=dilation, **window), x, forced)
    compare(
        nn.AvgPool3d([min(k, 3) for k in kernel], stride, 0, window["ceil_mode"], divisor_override=seed % 3 or None),
        x,
        forced,
    )
    mode = ["nearest", "nearest-exact", "trilinear", "trilinear"][seed % 4]
    compare(
        nn.Upsample([rng.randint(2, 9) for _ in range(3)], mode=mode, align_corners=seed % 4 == 3 or None), x, forced
    )
    ties = torch.randint(-2, 2, x.shape).to(dtype).masked_fill(x > 1.8, math.nan).masked_fill(x < -1, -math.inf)
    for batch in (last(ties), last(ties)[0]):
        with on_kernels():
            ours = functional.max_pool3d(batch.to(forced), kernel, dilation=dilation, **window, return_indices=True)
        stock = F.max_pool3d(batch.contiguous(), kernel, dilation=dilation, **window, return_indices=True)
        torch.testing.assert_close([each.cpu() for each in ours], list(stock), atol=0, rtol=0, equal_nan=True)


def test_pooling_edges(forced):
    compare(nn.AvgPool3d(3, 2, 1, ceil_mode=True), torch.ones(1, 2, 4, 4, 4), forced)
    compare(nn.AvgPool3d(3, 2, 1, count_include_pad=False), torch.randn(1, 2, 4, 5, 6), forced)
    assert compare(nn.MaxPool3d(1, 2, ceil_mode=True), torch.randn(1, 2, 6, 7, 5), forced).shape[2:] == (3, 4, 3)
    x = volume(1, 2, 1, 1, 2).to(forced).requires_grad_()
    with on_kernels():
        y, indices = functional.max_pool3d(
            x, (2, 2, 1), 1, (1, 1, 0), 2, return_indices=True
        )  # no window holds an input
    assert (y == -math.inf).all() and (indices == -1).all() and not torch.autograd.grad(y.sum(), x)[0].any()
    with pytest.raises(RuntimeError, match="at most half"):
        functional.max_pool3d(x, 2, padding=2)


def test_second_derivatives(forced):
    model = nn.Sequential(
        norm("batch", 4), nn.SiLU(), nn.Upsample(scale_factor=2, mode="trilinear"), nn.MaxPool3d(3, 2)
    )

    def penalty(model, x):
        (slope,) = torch.autograd.grad(model(x.requires_grad_()).square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), x)[0].cpu()

    x = volume(2, 4, 3, 3, 4)
    expected = penalty(copy.deepcopy(model).double(), x.double().contiguous())
    with on_kernels():
        assert distance(penalty(voxboost.accelerate(model).to(forced), x.to(forced)), expected) < 1e-4


@pytest.mark.parametrize("dtype", DTYPES)
def test_bilinear(dtype, forced, monkeypatch):
    monkeypatch.setattr("voxboost.cuda.bilinear._PROGRAMS", 8)

    def derivatives(run, tensors):
        tensors = [each.requires_grad_() for each in tensors]
        y = run(tensors[0].transpose(0, 1), tensors[1][..., ::2], *tensors[2:])
        first = torch.autograd.grad((y * y).sum() / 64, tensors, create_graph=True)
        return [y, *first, *torch.autograd.grad(sum((each * each).sum() for each in first[:3]) / 64, tensors[:3])]

    tensors = [(torch.randn(shape) / 2).to(dtype) for shape in [(7, 5, 3), (5, 7, 70), (6, 3, 35), (6,)]]
    with on_kernels() as records:
        ours = derivatives(functional.bilinear, [each.to(forced, copy=True) for each in tensors])
    assert [record.operator for record in records] == ["bilinear"]
    for mine, theirs in zip(ours, derivatives(F.bilinear, [each.double() for each in tensors]), strict=True):
        assert distance(mine.cpu(), theirs) < 2 * TOLERANCES[dtype]
    assert functional.bilinear(*(torch.ones(shape, device=forced) for shape in [(0, 2), (0, 3), (5, 2, 3)])).shape == (
        0,
        5,
    )


@pytest.mark.parametrize("regions", [False, True])
@pytest.mark.parametrize("classes", [1, 7, 118])
def test_labels(classes, regions, forced):
    logits = torch.randint(-3, 2, (3, 5, 6, classes)).float()
    samples = [Samples.between(3, 6), Samples.between(5, 7, nearest=True), Samples.between(6, 3)]
    with on_kernels():
        assert torch.equal(
            labels.choose(logits.to(forced), samples, regions).cpu(), labels.label.definition(logits, samples, regions)
        )


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("channels", [(1, 8), (3, 5), (8, 1)])
def test_cudnn_gets_channels_last_operands(channels, transposed, forced):
    layer = (nn.ConvTranspose3d if transposed else nn.Conv3d)(*channels, 3, 2, 1)
    x, strides = torch.randn(2, channels[0], 5, 6, 7), layer.weight.stride()
    y = compare(layer, x, forced)
    assert layer.weight.stride() == layer.weight.grad.stride() == strides

    padded, (weight, bias) = (
        cudnn.padded_input(x.to(forced), x.dtype),
        cudnn.padded_parameters(*layer.parameters(), x.dtype),
    )
    assert (
        padded.stride(1) == weight.stride(1) == 1 and padded.shape[1] % 4 == len(weight) % 4 == weight.shape[1] % 4 == 0
    )
    assert (
        distance((F.conv_transpose3d if transposed else F.conv3d)(padded, weight, bias, 2, 1)[:, : channels[1]], y)
        < 1e-5
    )
    assert cudnn.channels_last(x, x.dtype).stride(1) == 1


@pytest.mark.parametrize("entrance", ["modules", "compile"])
def test_nnunet_is_channels_last_from_end_to_end(entrance, forced):
    stock, x = networks.nnunet(3, (4, 8)), torch.randn(1, 1, 4, 8, 8)
    ours = copy.deepcopy(stock).to(forced)
    torch.compiler.reset()
    with on_kernels() as records:
        y = (voxboost.accelerate(ours) if entrance == "modules" else torch.compile(ours, backend="voxboost"))(
            x.to(forced)
        )
    steps = [record.operator for record in records]
    assert steps.count("instance_norm") == 2 * 6 and y.is_contiguous()  # each norm is measured, and later applied
    y.square().sum().backward()
    (expected := stock.double()(x.double())).square().sum().backward()
    assert distance(y.cpu(), expected) < 1e-4
    assert distance(next(ours.parameters()).grad.cpu(), next(stock.parameters()).grad) < 1e-3


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_max_pooling_backward_past_two_billion_elements(forced):
    if torch.cuda.mem_get_info()[0] < 20e9:
        pytest.skip("needs 20 GB on the GPU")
    x = torch.empty(1, 34, 400, 400, 400, dtype=torch.float16, device=forced, memory_format=torch.channels_last_3d)
    x.normal_().requires_grad_()
    with on_kernels():
        (gradient,) = torch.autograd.grad(functional.max_pool3d(x, 2).sum(), x)
    end = x.detach()[:, :, -8:].float().contiguous().requires_grad_()
    assert x.numel() > 2**31 and torch.equal(
        gradient[:, :, -8:].float(), torch.autograd.grad(F.max_pool3d(end, 2).sum(), end)[0]
    )
