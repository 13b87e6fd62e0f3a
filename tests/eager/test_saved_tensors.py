"""Whatever a model changes between the two passes, its gradients are stock's wherever stock gives any."""

import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
from support import distance
from torch import nn

import voxboost

CHANNELS = 8


def named(name, x):
    return getattr(F, name.format(x.dim() - 2))


def statistics():
    return torch.linspace(-1, 1, CHANNELS), torch.linspace(1, 2, CHANNELS)


def attention(x, weight, bias):
    values = x.flatten(2).unflatten(1, (2, -1)).mT
    keys = values * weight[:4]
    return ((keys + 1) @ keys.mT / 8).softmax(-1) @ values


def warp(x, weight, bias):
    grid = (x[:, : x.dim() - 2] * weight[0] / 4).movedim(1, -1)
    return F.grid_sample(x, grid, align_corners=False)


# Each takes the input, a weight and a bias. A convolution's weight has filters, and the rest have a vector.
CONVOLUTIONS = {
    "convolution": lambda x, w, b: named("conv{}d", x)(x, w, b, padding=1),
    "even, same": lambda x, w, b: named("conv{}d", x)(x, w[..., :2], b, padding="same"),
    "autocast": torch.autocast("cpu")(lambda x, w, b: named("conv{}d", x)(x, w, b, padding=1)),
    "transposed": lambda x, w, b: named("conv_transpose{}d", x)(x, w, b, 2),
}
OTHERS = {
    "batch norm": lambda x, w, b: F.batch_norm(x, None, None, w, b, True),
    "fixed norm": lambda x, w, b: F.batch_norm(x, *statistics(), w, b),
    "instance norm": lambda x, w, b: F.instance_norm(x, weight=w, bias=b),
    "group norm": lambda x, w, b: F.group_norm(x, 2, w, b),
    "norm and relu": lambda x, w, b: F.relu(F.batch_norm(x, None, None, w, b, True)),
    "norm and silu": lambda x, w, b: F.silu(F.instance_norm(x, weight=w, bias=b)),
    "norm and prelu": lambda x, w, b: F.prelu(F.instance_norm(x, bias=b), w),
    "relu": lambda x, w, b: F.relu(x),
    "leaky relu": lambda x, w, b: F.leaky_relu(x, 0.2),
    "prelu": lambda x, w, b: F.prelu(x, w),
    "elu": lambda x, w, b: F.elu(x),
    "silu": lambda x, w, b: F.silu(x),
    "gelu": lambda x, w, b: F.gelu(x),
    "max pooling": lambda x, w, b: named("max_pool{}d", x)(x, 2),
    "average pooling": lambda x, w, b: named("avg_pool{}d", x)(x, 2),
    "upsampling": lambda x, w, b: F.interpolate(x, scale_factor=2.0),
    "sum and cat": lambda x, w, b: torch.cat([x, x + x], 1),
    "attention": attention,
    "warp": warp,
    "bilinear": lambda x, w, b: F.bilinear(x.movedim(1, -1), x.movedim(1, -1), w.expand(CHANNELS, CHANNELS, -1), b),
}


def swap(tensor):
    tensor.data = tensor.data * 0.5 + 0.25


CHANGES = {
    "in place": lambda tensor: tensor.mul_(0.5).add_(0.25),
    "through data": lambda tensor: tensor.data.mul_(0.5).add_(0.25),
    "swapped": swap,
}


class Layer(nn.Module):
    def __init__(self, name, rank, source, victim, change):
        super().__init__()
        self.function, self.source, self.victim, self.change = {**CONVOLUTIONS, **OTHERS}[name], source, victim, change
        self.stem = getattr(nn, f"Conv{rank}d")(CHANNELS, CHANNELS, 1)
        shape = (CHANNELS, CHANNELS, *[3] * rank) if name in CONVOLUTIONS else (CHANNELS,)
        self.weight, self.bias = nn.Parameter(torch.randn(shape)), nn.Parameter(torch.randn(CHANNELS))

    def forward(self, x):
        x = self.stem(x) if self.source == "a layer" else x * 1
        x = torch.cat([x, x], 1)[:, 3 : 3 + CHANNELS] if self.source == "a slice" else x
        y = self.function(x, self.weight, self.bias)
        victim = {"input": x, "weight": self.weight, "bias": self.bias, "result": y}[self.victim]
        with torch.set_grad_enabled(not victim.is_leaf):
            CHANGES[self.change](victim)
        return y


def gradients(case, prepare):
    torch.manual_seed(0)
    model, (_, rank, source, *_) = Layer(*case), case
    x = torch.randn(2, *(4, 6, 6)[-rank:], CHANNELS).movedim(-1, 1)
    x = (x if source in ("channels-last", "a slice") else x.contiguous()).requires_grad_()
    y = prepare(model)(x)
    slopes = torch.linspace(-1, 2, y.numel()).sin().view(y.shape)
    return torch.autograd.grad((y * slopes).sum(), [x, *model.parameters()], materialize_grads=True)


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("entrance", ["model", "layer", "function"])
def test_real_weights_that_are_put_back_after_the_forward_pass(entrance, rank):
    """As binary networks are trained."""
    stock = getattr(nn, f"Conv{rank}d")(CHANNELS, CHANNELS, 3)
    own, x = copy.deepcopy(stock), torch.randn(2, CHANNELS, *[7] * rank, requires_grad=True)
    ours = {
        "model": lambda x: voxboost.accelerate(nn.Sequential(own))(x),
        "layer": lambda x: voxboost.accelerate(own)(x),
        "function": lambda x: getattr(voxboost.functional, f"conv{rank}d")(x, own.weight, own.bias),
    }[entrance]
    found = []
    for run, layer in ((ours, own), (stock, stock)):
        real, layer.weight.data = layer.weight.data, layer.weight.data.sign()
        y = run(x)
        layer.weight.data = real
        found.append(torch.autograd.grad(y.square().sum(), [x, layer.weight]))
    assert max(map(distance, *found)) < 1e-5


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(("rank", "channels_last"), [(1, True), (2, True), (3, True), (3, False)])
@pytest.mark.parametrize("name", [*CONVOLUTIONS, *OTHERS])
def test_changes_between_the_passes(name, rank, channels_last):
    faults, compared = [], 0
    sources, victims = ("a layer", "channels-first", "channels-last", "a slice"), ("input", "weight", "bias", "result")
    for case in itertools.product([name], [rank], sources, victims, CHANGES):
        try:
            expected = gradients(case, lambda model: model)
        except RuntimeError:  # it needed what was overwritten
            continue
        compared += 1
        try:
            found = gradients(case, lambda model: voxboost.accelerate(model, channels_last=channels_last))
        except RuntimeError:
            faults.append((*case[2:], "raises"))
            continue
        floor = 1e-2 * max(float(each.norm()) for each in expected)
        tolerance = 2e-2 if name == "autocast" else 1e-3
        if not all(distance(mine, theirs, floor) < tolerance for mine, theirs in zip(found, expected, strict=True)):
            faults.append((*case[2:], "differs"))
    assert not faults and (compared >= 24 or (name, rank) == ("warp", 1))


@pytest.mark.parametrize("activation", [nn.ReLU, nn.PReLU, nn.SiLU])
@pytest.mark.parametrize("norm", [nn.BatchNorm3d(CHANNELS), nn.GroupNorm(2, CHANNELS)], ids=["batch", "group"])
def test_an_activation_does_not_see_its_norms_new_weight(norm, activation):
    stock = nn.Sequential(nn.Conv3d(3, CHANNELS, 3), copy.deepcopy(norm), activation(), nn.Conv3d(CHANNELS, 3, 1))
    stock[1].bias.data.normal_()
    x, found = torch.randn(2, 3, 6, 6, 6), []
    for model in (voxboost.accelerate(copy.deepcopy(stock)), stock):
        y = model(x)
        model[1].weight.data.mul_(2)
        found.append(torch.autograd.grad(y.square().sum(), [model[0].weight, *model[1:].parameters()]))
    assert max(map(distance, *found)) < 1e-4


@pytest.mark.parametrize("is_revealed", [False, True])
def test_a_linear_layer_saves_a_copy_of_permuted_tokens(is_revealed):
    class Mixing(nn.Sequential):
        def forward(self, x):
            y = self[0](x)
            mixed = self[1](y.movedim(1, -1)).movedim(-1, 1)
            (y[:, :4] if is_revealed else y).add_(mixed[:, :4] if is_revealed else mixed)
            return y

    stock, x = Mixing(nn.Conv3d(3, CHANNELS, 3), nn.Linear(CHANNELS, CHANNELS)), torch.randn(2, 3, 6, 6, 6)
    models = voxboost.accelerate(copy.deepcopy(stock)), stock
    found = [torch.autograd.grad(model(x).square().sum(), list(model.parameters())) for model in models]
    assert max(map(distance, *found)) < 1e-4
