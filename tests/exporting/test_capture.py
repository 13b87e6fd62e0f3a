"""Each operator that an export takes, against stock, and the refusal of the others."""

import inspect
import math
import random

import pytest
import torch
import torch.nn.functional as F
import torchscript
from libraries import Function, error, through_the_graph
from torch import nn

import voxboost
from voxboost.cpu.functions import FUNCTIONS
from voxboost.exporting.capture.tracing import Unsupported


def constant(*shape):
    return torch.arange(1.0, 1 + math.prod(shape)).square().sin().view(shape)


def assigned(x):
    y = x.new_zeros(2, 9, 4, 5, 6)
    y[:, 1:7] = x
    y[:, 7:] += x[:, :2].sigmoid()
    y[0, :, ::2].mul_(3)
    y[:, [0, 2]] = x[:, :2]
    return y.scatter(1, torch.ones(1, 1, 2, 2, 2, dtype=torch.int64), 7)


def changed_through_a_view(x):
    y = x * 2
    before, part = y.clone(), y.transpose(1, 3)[1]
    part.relu_().add_(1)
    x[..., 0] = 0
    return y - before * x


def reusing_a_constant(x):
    scale = torch.ones(6, 1, 1, 1)
    y = x * scale
    scale += 1
    return y + x * scale


CASES = {
    "the input itself": lambda x: x,
    "arithmetic": lambda x: (2 - x) * x / (x.abs() + 1) + torch.add(x, x.neg(), alpha=3) - 1 / (x * x + 2),
    "broadcasts": lambda x: x * constant(6, 1, 1, 1) + x[:, :1] * constant(5, 1) - x.mean((2, 3, 4), keepdim=True),
    "powers": lambda x: x**3 + (x.abs() + 1) ** -0.5 + (x.abs() + 1) ** 1.3 + x**0 + (x.abs() + 1).log(),
    "activations": lambda x: F.mish(x) + F.hardswish(x) + F.softplus(x, 2) + F.selu(x) + F.celu(x, 2) + F.relu6(x * 9),
    "in place": lambda x: F.leaky_relu(F.elu(x + 1, inplace=True) - 1, 0.2, inplace=True).clamp_(-0.1, 1).tanh_(),
    "slopes": lambda x: F.prelu(x, constant(6)) + F.prelu(x[:, :2], constant(1)).sum(1, keepdim=True),
    "masks": lambda x: x.masked_fill(constant(6) > 0, 2) + torch.where(constant(4, 1, 1) > 0, x, x * x),
    "reductions": lambda x: x.amax((1, 3), True) + x.min(0).values + x.var(-1, False, True) + x.std() + x.sum(),
    "softmax": lambda x: x.softmax(1) + x.softmax(3) + x.log_softmax(-1) + F.normalize(x) + x[:, :2].softmax(1)[:, :1],
    "norms": lambda x: F.group_norm(x, 3) + F.layer_norm(x, (5, 6), constant(5, 6)) + F.instance_norm(x[:, :1]),
    "one normalised channel": lambda x: F.conv3d(F.instance_norm(x[:, :1]).relu(), constant(20, 1, 3, 3, 3)),
    "batch statistics": lambda x: F.batch_norm(x, None, None, constant(6), training=True),
    "products": lambda x: F.linear(x, constant(7, 6), constant(7)) @ x[..., :1].mT.expand(2, 6, 4, 7, 5),
    "attention": lambda x: F.scaled_dot_product_attention(x[0], x[1], x[0] * 2, constant(5, 5) > -1),
    "padding": lambda x: torch.cat([F.pad(x, (1, 2, 0, 1, 2, 0), m) for m in ("reflect", "circular", "constant")]),
    "other padding": lambda x: F.pad(x, (1, -2, 0, 0, -1, 1, 2, 1), value=3),
    "images and lines": lambda x: F.pad(x[0], (1, 0, 0, 2), "replicate").sum() + F.pad(x[0, 0], (2, 1), "reflect"),
    "orders": lambda x: x.flip(2, 4) + x.roll((1, -2), (1, 3)) + x[:, [0, 2, 2, -1, 1, 0]] + x.roll(7),
    "copies": lambda x: torch.stack([x, x * 2], 2).repeat(1, 1, 2, 1, 1, 2).permute(0, 3, 1, 2, 5, 4).reshape(4, -1),
    "shuffles": lambda x: F.pixel_shuffle(x[:, 0], 2) + F.interpolate(x[:, 1, :1], scale_factor=2.0, mode="bilinear"),
    "pools": lambda x: F.max_pool3d(x, 3, 2, 1, ceil_mode=True) + F.adaptive_avg_pool3d(x, (3, 3, 4)),
    "image pools": lambda x: F.avg_pool2d(x[0], 3, 2, 1, count_include_pad=False) + F.adaptive_max_pool2d(x[1], 3),
    "upsampling": lambda x: sum(F.interpolate(x, (7, 9, 8), mode=m) for m in ("nearest", "nearest-exact", "trilinear")),
    "fractional scales": lambda x: F.interpolate(x, scale_factor=(1.7, 2.5, 1.0), mode="trilinear"),
    "lines": lambda x: F.conv_transpose1d(F.conv1d(x[0, 0], constant(3, 5, 2), None, 1, "same"), x[0, 0, :3], None, 2),
    "gates": lambda x: (1 - x.sigmoid()) * x + F.glu(x, 1).repeat(1, 2, 1, 1, 1) + F.logsigmoid(x) + F.celu(x, -2),
    "thresholds": lambda x: torch.where(x > 0.5, x, F.softplus(x)) + F.threshold(x, -0.25, 2) + 2**x,
    "vectors": lambda x: x @ constant(6) + x[0, 0, 0, 0] @ x[1, 1, 1, 1] + x.norm(math.inf, -1) + x.max(-1)[0],
    "both moments": lambda x: torch.stack([*torch.var_mean(x, (2, 4)), *torch.std_mean(x, (2, 4), correction=0)]),
    "wide averages": lambda x: F.avg_pool2d(x[0, :, :, :2, :1], 3, 1, 1),
    "by constants": lambda x: x[..., constant(6) > 0].sum() + x.gather(1, constant(2, 3, 4, 5, 6).argsort(1)),
    "computed weights": lambda x: F.conv3d(x, x[:, :, :1, :1, :1]),
    **{each.__name__: each for each in (assigned, changed_through_a_view, reusing_a_constant)},
}  # fmt: skip


@pytest.mark.filterwarnings("ignore:Using padding")
@pytest.mark.parametrize("after_a_layer", [False, True], ids=["on the input", "after a convolution"])
@pytest.mark.parametrize("case", CASES)
def test_operators_give_stocks_result(case, after_a_layer):
    first = nn.Conv3d(6, 6, 1) if after_a_layer else nn.Identity()
    model, x = nn.Sequential(first, Function(CASES[case])), torch.randn(2, 6, 4, 5, 6)
    given = x.clone()
    with torch.no_grad():
        y, expected = through_the_graph(model, x), model(x.clone())
    assert y.shape == expected.shape and error(y, expected) < 1e-5 and torch.equal(x, given)


@pytest.mark.parametrize(
    "name", [name for name in FUNCTIONS if len(inspect.signature(FUNCTIONS[name]).parameters) == 1]
)
def test_functions_are_accurate_over_the_whole_range(name):
    sizes = torch.cat(
        [torch.logspace(-44, 38.5, 3000), torch.linspace(0, 100, 3000), torch.tensor([math.inf, math.nan])]
    )
    x, function = torch.cat([sizes, -sizes]), getattr(torch, name)
    expected = function(x.double()).float()
    torch.testing.assert_close(
        through_the_graph(Function(function), x), expected, rtol=2e-6, atol=2e-38, equal_nan=True
    )


def random_view(x, rng):
    axis = rng.randrange(x.dim())
    start = rng.randrange(x.shape[axis])
    return rng.choice(
        [
            lambda: x.transpose(axis, rng.randrange(x.dim())),
            lambda: x[(*[slice(None)] * axis, slice(start, None, rng.choice([1, 2])))],
            lambda: x.flatten(axis, min(axis + 1, x.dim() - 1)),
            lambda: x.unflatten(axis, (2, -1)) if x.shape[axis] % 2 == 0 else x.unsqueeze(axis),
            lambda: x.reshape(x.shape[::-1]),
        ]
    )()


@pytest.mark.parametrize("seed", range(40))
def test_random_views_are_read_and_written(seed):
    def program(x, layer):
        rng, whole = random.Random(seed), layer(x)
        part = whole
        for _ in range(rng.randint(1, 4)):
            part = random_view(part, rng)
        copy = part + 1
        part.mul_(copy)
        return torch.cat([whole.flatten(), copy.flatten()])

    model, x = Function(program, layer=nn.Conv3d(6, 6, 1)), torch.randn(2, 6, 4, 5, 6)
    with torch.no_grad():
        assert error(through_the_graph(model, x), model(x)) < 1e-5


def catching(x):
    try:
        return x.cumsum(1)
    except ValueError:
        return x


REFUSED = {
    "cumsum": catching,
    "fft_fftn": torch.fft.fftn,
    "argmax": lambda x: x.argmax(1),
    "gt against zero": lambda x: x * (x > 0),
    "ge against zero or another tensor": lambda x: torch.where(x >= F.max_pool3d(x, 3, 1, 1), x, 0),
    "on torch.bool": lambda x: x[x > 1],
    "gather on torch.int64": lambda x: x.gather(1, x.max(1, True)[1]),
    "softmax in this form": lambda x: x.sum().softmax(0),
    "to with a result in torch.float64": lambda x: x.double(),
    "bool, which hands": lambda x: x if x.sum() else -x,
    "numpy, which hands": lambda x: x + float(x.numpy().mean()),
    "tolist, which hands": lambda x: x + x.flatten().tolist()[0],
    "with random numbers": lambda x: x + torch.randn(x.shape),
    "dropout": lambda x: F.dropout(x, training=True),
    "mul on torch.int64": lambda x: x[..., 0] * F.max_pool3d(x, 1, return_indices=True)[1][..., 0],
    "add with out=": lambda x: torch.add(x, 1, out=torch.empty(x.shape)),
}


@pytest.mark.parametrize("words", REFUSED)
def test_what_has_no_kernel_is_refused_with_its_layer_before_anything_is_written(words, tmp_path):
    model = nn.Sequential(nn.Conv3d(1, 2, 1), nn.Sequential(nn.ReLU(), Function(REFUSED[words])))
    with pytest.raises(Unsupported, match=f"no kernel for .*{words}.* in the layer 1.1 "):
        voxboost.export(model, torch.randn(1, 1, 4, 4, 4), tmp_path / "library")
    assert not list(tmp_path.iterdir())


def test_a_model_that_keeps_state_is_refused_and_left_as_it_was(tmp_path):
    model = Function(lambda x, norm: x * norm.running_mean.add_(x.mean()), norm=nn.BatchNorm3d(1))
    with pytest.raises(Unsupported, match="on a parameter or a buffer"):
        voxboost.export(model, torch.ones(1, 1, 4, 4, 4), tmp_path)
    assert model.training and not model.norm.running_mean.any()


class Summing(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv3d(1, 2, 1)

    def forward(self, x):
        return self.stem(x).cumsum(1)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["TorchScript", "export", "core aten", "accelerated"])
def test_other_forms_of_a_model(kind):
    def saved(model):
        if kind in ("TorchScript", "accelerated"):
            return torchscript.script(model) if kind == "TorchScript" else voxboost.accelerate(model)
        program = torch.export.export(model, (x,))
        return (program if kind == "export" else program.run_decompositions()).module()

    layers = nn.Conv3d(1, 4, 1), nn.InstanceNorm3d(4), nn.BatchNorm3d(4), nn.GroupNorm(2, 4), nn.Upsample(None, 2.0)
    model, x = nn.Sequential(*layers, nn.Softmax(1)).eval(), torch.randn(1, 1, 4, 5, 6)
    expected = model(x).detach()
    assert error(through_the_graph(saved(model), x), expected) < 1e-5
    with pytest.raises(Unsupported, match="cumsum"):
        through_the_graph(saved(Summing()), x)
