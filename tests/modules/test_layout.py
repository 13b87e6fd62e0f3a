"""Channels-last inside a model is invisible to the code around it."""

import collections
import dataclasses

import pytest
import torch
import torch.nn.functional as F
import torchscript
from support import distance, is_last, last, on_kernels, twins
from torch import nn

import voxboost


def as_rows(x):
    return x.view(x.size(0), -1)


class Around(nn.Module):
    """Applies a function to a convolution's result."""

    def __init__(self, function):
        super().__init__()
        self.convolution, self.function = nn.Conv3d(2, 8, 3), function

    def forward(self, x):
        return self.function(self.convolution(x))


class Flatten(nn.Module):
    def forward(self, x):
        return self.helper(x)

    @staticmethod
    def helper(x):
        return as_rows(x)


@pytest.fixture
def x():
    return torch.randn(2, 2, 8, 9, 10)


@pytest.mark.parametrize(
    "function",
    [
        as_rows,
        Flatten(),
        nn.Sequential(nn.InstanceNorm3d(8), nn.ReLU(), Flatten()),
        nn.LocalResponseNorm(2),
        torch.fx.symbolic_trace(Flatten()),
    ],
)
def test_view_inside_a_model(function, x):
    ours, exact = twins(Around(function))
    assert distance(ours(x), exact(x.double())) < 1e-5


def test_a_models_own_group_norm_stays_accurate():
    model = Around(lambda y: F.group_norm(y, 2))
    model.convolution.bias.data.fill_(100)
    ours, exact = twins(model)
    x = torch.randn(1, 2, 40, 40, 40)
    assert distance(ours(x), exact(x.double())) < 2 * distance(model(x), exact(x.double()))


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution = nn.Conv3d(8, 8, 3, padding=1)

    def forward(self, x):
        return self.convolution(x) + x


class OwnNormThenResidual(Around):
    def forward(self, x):
        return self.function(F.instance_norm(self.convolution(x)))


@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.Sequential(Around(F.instance_norm), Residual()),
        lambda: OwnNormThenResidual(Residual()),
        lambda: nn.Sequential(Around(torch.Tensor.contiguous), nn.InstanceNorm3d(8), Residual()),
    ],
)
def test_stock_instance_norm_never_meets_a_channels_last_gradient(build, x):
    slopes = [
        torch.autograd.grad(model(x[:1].to(dtype)).sin().sum(), x)[0]
        for model, dtype in zip(twins(build()), (x.requires_grad_().dtype, torch.float64), strict=True)
    ]
    assert distance(*slopes) < 1e-5


def test_results_and_gradients_take_the_inputs_layout(x):
    ours, _ = twins(nn.Sequential(nn.Conv3d(2, 8, 3), nn.InstanceNorm3d(8), nn.AvgPool3d(2)))
    for call in (ours, ours.forward, ours[0], ours[:2]):
        for given in (x.clone(), last(x)):
            y = call(given.requires_grad_())
            assert y.is_contiguous() == given.is_contiguous() and is_last(y) == is_last(given)
            assert torch.autograd.grad(y.square().sum(), given)[0].stride() == given.stride()


Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True)
class Output:
    sample: torch.Tensor


def test_nested_and_sliced_results_have_stocks_strides(x):
    result, stock = (
        model(given)
        for model, given in zip(
            twins(Around(lambda y: {"a": [Pair(y, y[:, 0])], "b": Output(y), "c": y.flatten(2), "d": 3})),
            (x, x.double()),
            strict=True,
        )
    )
    ours, theirs = ([each.stride() for each in (*r["a"][0], r["b"].sample, r["c"])] for r in (result, stock))
    assert ours == theirs
    assert result["a"][0].first is result["b"].sample and result["d"] == 3


def test_concatenating_both_layouts(x):
    ours, exact = twins(nn.Sequential(Around(lambda y: torch.cat([y, y.contiguous()], 1)), nn.Conv3d(16, 4, 3)))
    with on_kernels():
        assert distance(ours(x), exact(x.double())) < 1e-5


class DoublesInPlace(nn.Module):
    def forward(self, x):
        x.view(-1).mul_(2)


class ReliesOnTheChange(Around):
    def forward(self, x):
        y = self.convolution(x)
        self.function(y)
        return y


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_strict_modules_change_in_place_reaches_its_caller(mode, x):
    ours, exact = twins(ReliesOnTheChange(DoublesInPlace()))
    with mode():
        assert distance(ours(x), exact(x.double())) < 1e-5


@pytest.mark.parametrize("channels_last", [True, False])
def test_code_that_hides_what_it_calls(channels_last, x):
    hidden = "".join(["vi", "ew"])
    ours, exact = twins(Around(lambda y: getattr(y, hidden)(2, -1)), channels_last=channels_last)
    with on_kernels():
        assert distance(ours(x), exact(x.double())) < 1e-5


class Helper(nn.Module):
    def rows(self, x):
        return as_rows(x)


class CallsAHelper(Around):
    def forward(self, x):
        return self.function.rows(self.convolution(x))


class NamesItsBase(nn.GroupNorm):
    def forward(self, x):
        return nn.GroupNorm.forward(self, x + 1000)


def writes_through_flatten(y):
    y.flatten(1)[:, :100] = 0
    return y


@dataclasses.dataclass
class State:
    features: torch.Tensor


class UpdatesState(nn.Module):
    def forward(self, state):
        state.features = as_rows(state.features) * 2


class PassesState(Around):
    def forward(self, x):
        self.function(state := State(self.convolution(x)))
        return state.features


@pytest.mark.parametrize(
    "model",
    [CallsAHelper(Helper()), Around(NamesItsBase(2, 8)), Around(writes_through_flatten), PassesState(UpdatesState())],
)
def test_less_obvious_dependence_on_layout(model, x):
    ours, exact = twins(model)
    assert distance(ours(x), exact(x.double())) < 2e-4


class Chain(nn.Module):
    def __init__(self):
        super().__init__()
        self.steps = nn.ModuleList([nn.Conv3d(2, 8, 3), nn.Sigmoid()])

    def forward(self, x):
        for step in self.steps:
            x = step(x)
        return x


def test_layers_and_hooks_added_later(x):
    model, sealed = voxboost.accelerate(Chain()), voxboost.accelerate(Around(nn.Identity()))
    model.steps.append(Flatten())
    sealed.function = torch.fx.symbolic_trace(Flatten())
    assert model(x).shape == sealed(x).shape == (2, 8 * 6 * 7 * 8)
    seen = []
    model.steps[1].register_forward_hook(lambda _, inputs, output: seen.append(as_rows(output)))
    assert torch.equal(model(x), seen[0])
    assert distance(torch.compile(model, backend="eager", fullgraph=True)(x), seen[0]) < 1e-5
    assert distance(torchscript.script(voxboost.accelerate(chain := Chain()))(x), chain(x)) < 1e-5


class ReturnsFeatures(Around):
    def forward(self, x):
        features = self.convolution(x)
        return self.function(features) + features, features


@pytest.mark.parametrize("source", ["result", "hook"])
def test_features_stay_in_the_graph(source, x):
    slopes, kept = [], []
    for model, given in zip(twins(ReturnsFeatures(nn.Conv3d(8, 8, 1))), (x, x.double()), strict=True):
        if source == "hook":
            model.function.register_forward_pre_hook(lambda _, inputs: kept.append(inputs[0]))
        y, features = model(given)
        features = kept[-1] if kept else features
        assert y.is_contiguous() and features.is_contiguous()
        slopes.append(torch.autograd.grad(y.sin().sum(), [features, model.function.weight]))
    assert max(map(distance, *slopes)) < 1e-5


@pytest.mark.parametrize("channels", [1, 2])
def test_fortran_ordered_and_sliced_scans_give_contiguous_results(channels):
    ours, exact = twins(nn.Sequential(nn.Conv3d(channels, 8, 3), nn.ELU()))
    for x in (torch.randn(9, 8, 7, channels).permute(3, 2, 1, 0)[None], torch.randn(1, channels, 7, 8, 18)[..., ::2]):
        for y in (ours(x), ours[1](ours[0](x))):
            assert y.is_contiguous() and distance(y, exact(x.double())) < 1e-5


class Unpooling(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv3d(1, 32, 3, padding=1), nn.Conv3d(32, 32, 3, padding=1)
        self.pool, self.unpool = nn.MaxPool3d(2, return_indices=True), nn.MaxUnpool3d(2)

    def forward(self, x):
        return self.unpool(*self.pool(self.second(self.first(x))))


class FunctionalUnpooling(Unpooling):
    def __init__(self):
        super().__init__()
        del self.pool, self.unpool

    def forward(self, x):
        return F.max_unpool3d(*F.max_pool3d(self.second(self.first(x)), 2, return_indices=True), 2)


@pytest.mark.parametrize("kind", [Unpooling, FunctionalUnpooling])
def test_unpooling_on_a_flat_background(kind):
    x = torch.full((1, 1, 24, 24, 24), -1.0)
    x[..., 10:13, 10:13, 10:13] = torch.randn(3, 3, 3)
    ours, exact = twins(kind())
    with on_kernels():
        assert distance(ours(x), exact(x.double())) < 1e-5
