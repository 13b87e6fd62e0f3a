"""Whatever layout a model's input and weights have, its code sees the strides that stock would give."""

import copy
import itertools
import random

import pytest
import torch
import torch.nn.functional as F
from support import VIEWS, as_view, distance, last
from torch import nn

import voxboost
from voxboost.core import operator_names, torch_versions

STEPS = {
    "convolution": lambda: nn.Conv3d(4, 6, 3, padding=1),
    "pointwise": lambda: nn.Conv3d(4, 6, 1),
    "to one channel": lambda: nn.Sequential(nn.Conv3d(4, 1, 3), nn.Conv3d(1, 4, 3)),
    "depthwise": lambda: nn.Conv3d(4, 4, 3, groups=4),
    "same": lambda: nn.Conv3d(4, 4, 2, padding="same"),
    "reflecting": lambda: nn.Conv3d(4, 4, 3, padding=1, padding_mode="reflect"),
    "transposed": lambda: nn.ConvTranspose3d(4, 4, 2, 2),
    "batch": lambda: nn.BatchNorm3d(4),
    "frozen": lambda: nn.BatchNorm3d(4).eval(),
    "instance": lambda: nn.InstanceNorm3d(4),
    "group": lambda: nn.GroupNorm(2, 4),
    "max": lambda: nn.MaxPool3d(2),
    "adaptive max": lambda: nn.AdaptiveMaxPool3d(3),
    "average": lambda: nn.AvgPool3d(2),
    "adaptive average": lambda: nn.AdaptiveAvgPool3d(3),
    "nearest": lambda: nn.Upsample(scale_factor=2),
    "fractional": lambda: nn.Upsample(scale_factor=(1.1, 2.1, 1.5)),
    "trilinear": lambda: nn.Upsample(scale_factor=2, mode="trilinear"),
    "area": lambda: nn.Upsample(3, mode="area"),
    "activation": nn.GELU,
    "prelu": nn.PReLU,
    "padding": lambda: nn.ConstantPad3d(1, 0.5),
    "dropout": nn.Dropout3d,
    "sum": lambda: lambda y: y + y.contiguous(),
    "gate": lambda: lambda y: F.adaptive_avg_pool3d(y, 1).sigmoid() * y,
    "cat": lambda: lambda y: torch.cat([y, y * 2], 1),
    "cat in depth": lambda: lambda y: torch.cat([y[:, :, :1], y], 2),
    "permuted": lambda: lambda y: y.permute(0, 2, 1, 4, 3).relu() + 1,
    "reduced": lambda: lambda y: y.amax(2),
    "copy": lambda: lambda y: y[..., ::2].clone(),
}


class Looks(nn.Module):
    def __init__(self, step, is_first):
        super().__init__()
        self.first, self.step = nn.Identity() if is_first else nn.Conv3d(4, 4, 1), step

    def forward(self, x):
        y = self.step(self.first(x))
        self.strides = [stride for stride, size in zip(y.stride(), y.shape, strict=True) if size > 1]
        return y


@pytest.mark.parametrize("name", STEPS)
@pytest.mark.filterwarnings("ignore")
@torch.no_grad()
def test_strides_inside_a_model(name):
    for number, view in enumerate([*VIEWS, "last", "first", "last", "first"] * 2):
        stock = Looks(STEPS[name](), is_first=number >= 10)
        stock = stock.to(memory_format=torch.channels_last_3d) if number % 10 >= 8 else stock
        ours = voxboost.accelerate(copy.deepcopy(stock))
        x = as_view(torch.randn(1 if number % 10 in (6, 7) else 2, 4, 6, 7, 8), view)
        torch.manual_seed(1)
        y = ours(x)
        torch.manual_seed(1)
        assert distance(y, stock(x)) < 1e-4 and ours.strides == stock.strides, (number, view)


ELEMENTWISE = sorted(
    {name for owner in (torch.Tensor, F) for name in dir(owner) if name[0] != "_"}
    & {name for name in dir(torch) if operator_names.is_elementwise(name) or operator_names.is_random(name)}
)
FORMS = [
    lambda y, mask: (y,),
    lambda y, mask: (y, 0.5),
    lambda y, mask: (y, y.contiguous()),
    lambda y, mask: (y, mask),
    lambda y, mask: (y, mask, 0.5),
    lambda y, mask: (y, y, y),
    lambda y, mask: (y, 0.1, 0.3, True),
]
ARRANGEMENTS = {
    "channels-first": (torch.Tensor.contiguous, lambda y: y),
    "channels-last": (last, lambda y: y),
    "permuted": (torch.Tensor.contiguous, lambda y: y.movedim(1, -1)),
}


@pytest.mark.parametrize("arrangement", ARRANGEMENTS)
@pytest.mark.filterwarnings("ignore")
@torch.no_grad()
def test_every_elementwise_function_gives_stocks_strides_and_random_numbers(arrangement):
    lay_out, view = ARRANGEMENTS[arrangement]
    x, mask = lay_out(torch.rand(2, 4, 3, 5, 6)), view(torch.rand(2, 1, 3, 5, 6) > 0.5).contiguous()
    stock, faults, compared = Looks(None, is_first=False), [], 0
    stock.first.weight.copy_(torch.eye(4).view(4, 4, 1, 1, 1))  # so that both sides get the same bits
    stock.first.bias.zero_()
    ours = voxboost.accelerate(copy.deepcopy(stock))
    for name, form in itertools.product(ELEMENTWISE, FORMS):
        function = getattr(F, name, None) or getattr(torch.Tensor, name)
        stock.step = ours.step = lambda y, function=function, form=form: function(*form(view(y), mask))
        try:
            torch.manual_seed(1)
            expected = stock(x)
        except (TypeError, ValueError, RuntimeError, AttributeError):  # it takes no such arguments
            continue
        torch.manual_seed(1)
        compared += 1
        if not (torch.allclose(ours(x), expected, 1e-3, 1e-5, equal_nan=True) and ours.strides == stock.strides):
            faults.append((name, FORMS.index(form)))
    assert not faults and compared > 200


def test_the_wish_for_channels_last_is_read_as_torch_reads_it():
    rng = random.Random(0)
    for _ in range(3000):
        shape, order = (
            [rng.choice([1, 1, 2, 3]) for _ in range(5)],
            rng.choice([(0, 2, 3, 4, 1), rng.sample(range(5), 5)]),
        )
        x = torch.empty_permuted([side * rng.choice([1, 1, 2]) for side in shape], order)[tuple(map(slice, shape))]
        x = x.expand([side if side > 1 else rng.choice([1, 1, 1, 2]) for side in shape])
        expected = torch.ops.aten.is_strides_like_format(x, torch.channels_last_3d)  # the rule in C++
        assert torch_versions.suggests_channels_last(x) == expected
