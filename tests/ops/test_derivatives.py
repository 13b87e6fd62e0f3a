"""Higher derivatives, and the parts of torch that differentiate in other ways."""

import pytest
import torch
import torch.nn.functional as F
from support import distance, last, on_kernels, twins, volume
from torch import nn
from torch.autograd import forward_ad

import voxboost
from voxboost.core.geometry import Axis
from voxboost.ops.library import flatten_axes

LAYERS = {
    "convolution": lambda: nn.Conv3d(4, 6, 3, padding=1),
    "strided": lambda: nn.Conv3d(4, 6, 3, 2, 1),
    "depthwise": lambda: nn.Conv3d(4, 4, 3, groups=4),
    "transposed": lambda: nn.ConvTranspose3d(4, 6, 3, 2),
    "batch norm": lambda: nn.Sequential(nn.BatchNorm3d(4), nn.SiLU()),
    "frozen norm": lambda: nn.Sequential(nn.BatchNorm3d(4), nn.PReLU(4)).eval(),
    "instance norm": lambda: nn.Sequential(nn.InstanceNorm3d(4, affine=True), nn.ELU()),
    "recomputed input": lambda: nn.Sequential(nn.GroupNorm(2, 4), nn.GELU(), nn.Conv3d(4, 4, 3)),
    "max pooling": lambda: nn.MaxPool3d(3, 2, 1),
    "average pooling": lambda: nn.AvgPool3d(3, 2, 1),
    "global pooling": lambda: nn.AdaptiveAvgPool3d(1),
    "upsampling": lambda: nn.Upsample(scale_factor=1.5, mode="trilinear"),
}


@pytest.fixture(params=LAYERS)
def layer(request):
    return LAYERS[request.param]()


def test_first_and_second_derivatives_of_the_kernels(layer):
    ours, exact = twins(layer)
    x = volume(2, 4, 5, 6, 7)

    def derivatives(model, x):
        sources = [x.requires_grad_(), *model.parameters()]
        first = torch.autograd.grad(model(x).sin().sum(), sources, create_graph=True)
        return *first, *torch.autograd.grad(sum(gradient.square().sum() for gradient in first), sources)

    expected = derivatives(exact, x.double().contiguous())
    with on_kernels():
        actual = derivatives(ours, x)
    for mine, theirs in zip(actual, expected, strict=True):
        assert distance(mine, theirs) < 2e-5


def test_gradcheck(layer):
    model, x = voxboost.accelerate(layer.double()), volume(2, 4, 3, 3, 4).double().requires_grad_()
    assert torch.autograd.gradcheck(model, x, fast_mode=True)
    assert torch.autograd.gradgradcheck(model, x, fast_mode=True)


def test_forward_mode_and_function_transforms(layer):
    ours, exact = twins(layer.eval())
    x, tangent = torch.randn(2, 4, 5, 6, 7), torch.randn(2, 4, 5, 6, 7)

    def everything(model, x, tangent):
        with forward_ad.dual_level():
            derivative = forward_ad.unpack_dual(model(forward_ad.make_dual(x, tangent))).tangent
        per_sample = torch.func.vmap(torch.func.grad(lambda sample: model(sample[None]).sin().sum()))(x)
        return derivative, per_sample

    for mine, theirs in zip(
        everything(ours, x, tangent), everything(exact, x.double().contiguous(), tangent.double()), strict=True
    ):
        assert distance(mine, theirs) < 1e-5


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_batched_gradients(layer):
    ours, exact = twins(layer)
    x = volume(2, 4, 5, 6, 7).requires_grad_()
    y, expected = ours(x), exact(x.double().contiguous())
    batch = torch.randn(3, *y.shape)
    mine, theirs = (torch.autograd.grad(each, x, batch, is_grads_batched=True)[0] for each in (y, expected))
    assert distance(mine, theirs) < 1e-5


@pytest.mark.parametrize("gradient", ["first", "last", "sum"])
def test_gradient_has_the_inputs_layout(layer, gradient):
    ours, exact = twins(layer)
    for x in (volume(2, 4, 5, 6, 7), torch.randn(2, 4, 5, 6, 7)):
        y = ours(x.requires_grad_())
        incoming = {"first": torch.randn(y.shape), "last": volume(*y.shape), "sum": torch.ones(()).expand(y.shape)}
        (mine,) = torch.autograd.grad(y, x, incoming[gradient])
        (theirs,) = torch.autograd.grad(exact(x.double().contiguous()), x, incoming[gradient].contiguous())
        strides = x.stride()
        if x.is_contiguous() and isinstance(layer, nn.AdaptiveAvgPool3d):  # newer torch expands a mean's gradient
            strides = torch.autograd.grad(layer(x), x, incoming[gradient].contiguous())[0].stride()
        assert mine.stride() == strides
        assert distance(mine, theirs, floor=1) < 1e-5


def test_changing_a_saved_tensor_raises():
    convolution, norm = map(voxboost.accelerate, (nn.Conv3d(4, 4, 3), nn.Sequential(nn.BatchNorm3d(4), nn.ReLU())))
    source = volume(2, 4, 5, 5, 5).requires_grad_()
    for model, x in [
        (convolution, source * 1),
        (convolution, source.contiguous()),
        (norm, source * 1),
        (convolution, norm(source)),
    ]:
        y = model(x)
        x.mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.sum().backward()


def test_an_input_changed_before_it_is_saved_is_not_recomputed():
    ours, exact = twins(nn.ModuleList([nn.Sequential(nn.GroupNorm(2, 4), nn.SiLU()), nn.Conv3d(4, 4, 3)]))
    x = volume(2, 4, 5, 5, 5)
    for (first, second), given in ((ours, x), (exact, x.double().contiguous())):
        middle = first(given)
        with torch.no_grad():
            middle.add_(1)
        second(middle).square().sum().backward()
    assert distance(ours[1].weight.grad, exact[1].weight.grad) < 1e-5


@pytest.mark.parametrize("other_is_frozen", [False, True])
def test_only_the_gradients_asked_for_are_computed(other_is_frozen, monkeypatch):
    x, weight = volume(1, 4, 5, 5, 5), torch.randn(4, 4, 3, 3, 3)
    for needed, other, skipped in ((x, weight, "weight_gradient"), (weight, x, "convolve")):
        needed.requires_grad_(), other.requires_grad_(not other_is_frozen)
        y = voxboost.functional.conv3d(x, weight)
        with monkeypatch.context() as patch:
            patch.setattr(f"voxboost.cpu.convolution.{skipped}", lambda *_: pytest.fail("computed needlessly"))
            (gradient,) = torch.autograd.grad(y.sum(), needed)
        assert distance(gradient, torch.autograd.grad(F.conv3d(x, weight).sum(), needed)[0]) < 1e-5


def operator_samples():
    def tensor(*shape):
        return (volume(*shape) if len(shape) == 5 else torch.rand(shape) + 0.5).requires_grad_()

    x, float32 = tensor(2, 4, 6, 6, 6), torch.float32
    axes = flatten_axes([Axis(6, 3, 3, 2, 1, 1)] * 3)
    geometry, statistics = [2, 1, 4, 4, 0, *axes], torch.rand(2, 4).double()
    indices = last(F.max_pool3d(x, 3, 2, 1, return_indices=True)[1])
    return {
        "convolve": (x, tensor(4, 4, 3, 3, 3), tensor(4), geometry, float32, True),
        "weight_gradient": (x, tensor(2, 4, 3, 3, 3), geometry, float32, True),
        "normalize_backward": (
            x.detach(),
            x.detach(),
            None,
            None,
            None,
            torch.stack([statistics] * 2, 1),
            2,
            1e-5,
            "relu",
            0.0,
            True,
            True,
        ),
        "max_pool": (x, axes, False, float32, torch.int32),
        "max_unpool": (tensor(2, 4, 3, 3, 3), indices, axes, False, float32),
        "resample": (x, "average", axes, True, [0.0], False, float32),
        "voxel_sums": (x,),
        "relayout": (x, True),
    }


@pytest.mark.parametrize("name", operator_samples())
def test_opcheck(name):
    verdicts = torch.library.opcheck(getattr(torch.ops.voxboost, name).default, operator_samples()[name])
    assert set(verdicts.values()) == {"SUCCESS"}
