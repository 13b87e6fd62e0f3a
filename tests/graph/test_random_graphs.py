"""Seeded random programs with branches, views and in-place calls, through each entrance."""

import copy
import os
import random

import pytest
import torch
import torch.nn.functional as F
import torchscript
from support import distance, last
from torch import nn

import voxboost

SEEDS = range(*map(int, os.environ.get("VOXBOOST_TEST_SEEDS", "0:36").split(":")))
CHANNELS = 6
LINES = [
    *["{new} = self.convs[{i}]({a})"] * 5,
    *["{new} = self.norms[{i}]({a})"] * 3,
    *["{new} = self.acts[{i}]({a})"] * 2,
    *["{new} = {a} + {b}", "{new} = self.wide(torch.cat([{a}, {b}], 1))"] * 2,
    "{new} = self.acts[{i}](self.norms[{i}](self.convs[{i}]({a})))",
    "{new} = torch.cat([{a}[:, :2], {b}[:, 2:]], dim=1)",
    "{new} = torch.cat(({a}, {b}), -4)[:, ::2]",
    "{new} = {a} * torch.sigmoid({b}.mean((2, 3, 4), keepdim=True))",
    "{new} = {a}",
    "{new} = {a}[:]",
    "{new} = {a}.contiguous()",
    "{new} = {a}.transpose(2, 3)",
    "{new} = {a}.flatten(2).reshape({a}.shape)",
    "{new} = F.dropout({a}, 0.5, False)",
    "{new} = F.interpolate(F.avg_pool3d({a}, 2), scale_factor=2.0, mode='trilinear')",
    "{new} = F.pad({a}, (0, 0, 0, 0, 0, 0))",
]
CHANGES = [
    "{a} += {b}.clone()",
    "{a}.relu_()",
    "{new} = F.leaky_relu({a}, 0.1, True)",
    "{a}.mul_(0.5)",
    "{a}[:, 1] = 0.25",
    "{a}.reshape(len({a}), -1)[:, ::7].add_(1.0)",
]


def program(seed):
    rng, names = random.Random(seed), ["x"]
    lines = ["def forward(self, x):"]
    for number in range(rng.randint(5, 14)):
        line = rng.choice(CHANGES if rng.random() < 0.2 else LINES)
        a, b = rng.choice(names[-2:]), rng.choice(names)
        lines.append("    " + line.format(new=f"v{number}", a=a, b=b, i=rng.randrange(3)))
        names += [f"v{number}"] * ("{new}" in line)
    return "\n".join([*lines, f"    return {names[-1]}, {rng.choice(names)}"])


def network(source):
    namespace = {"torch": torch, "F": F}
    exec(source, namespace)
    model = type("Random", (nn.Module,), {"forward": namespace["forward"]})()
    c = CHANNELS
    model.convs = nn.ModuleList([nn.Conv3d(c, c, 3, padding=1), nn.Conv3d(c, c, 1), nn.Conv3d(c, c, 3, 1, 1, groups=2)])
    model.norms = nn.ModuleList([nn.InstanceNorm3d(c, affine=True), nn.BatchNorm3d(c), nn.GroupNorm(2, c)])
    model.acts = nn.ModuleList([nn.LeakyReLU(0.2, inplace=True), nn.PReLU(c), nn.SiLU()])
    model.wide = nn.Conv3d(2 * c, c, 3, padding=1)
    return model


def enter(model, entrance, x):
    if entrance == "compile":
        torch.compiler.reset()
        return torch.compile(model, backend="voxboost")
    if entrance == "export":
        return voxboost.accelerate(torch.export.export(model, (x.clone(),)))
    return voxboost.accelerate(torchscript.trace(model, x.clone(), check_trace=False))


def shares_memory(first, second):
    return first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()


def gradients(model, x):
    source = x.clone().requires_grad_()
    results = model(source * 1)
    loss = sum((result * torch.linspace(-1, 2, result.numel()).view(result.shape)).sin().sum() for result in results)
    parameters = [parameter for _, parameter in sorted(model.named_parameters())]
    found = torch.autograd.grad(loss, [source, *parameters], allow_unused=True, materialize_grads=True)
    return torch.cat([gradient.flatten() for gradient in found])


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.filterwarnings("ignore")
def test_random_graph(seed):
    source = program(seed)
    print(source)
    stock, x = network(source).train(seed % 5 == 0), torch.randn(2, CHANNELS, 8, 8, 6)
    x = last(x) if seed % 7 == 0 and "reshape" not in source and "contiguous" not in source else x
    with torch.no_grad():
        ours = enter(copy.deepcopy(stock), ["compile", "export", "trace"][seed % 3], x)
        ours.load_state_dict(dict(zip(ours.state_dict(), stock.state_dict().values(), strict=True)))
        inputs = x.clone(), x.clone()
        results, expected = (inputs[0], *ours(inputs[0])), (inputs[1], *stock(inputs[1]))
    for mine, theirs in zip(results, expected, strict=True):
        assert distance(mine, theirs, floor=1) < 1e-4
        if x.is_contiguous() and "transpose" not in source:  # or else torch's tracers mispredict stock's layout
            assert mine.is_contiguous() or not theirs.is_contiguous()
        assert [shares_memory(mine, other) for other in results] == [shares_memory(theirs, other) for other in expected]
    for mine, theirs in zip(ours.state_dict().values(), stock.state_dict().values(), strict=True):
        assert distance(mine, theirs, floor=1) < 1e-4
    try:
        exact = gradients(stock, x)
    except RuntimeError:  # the program overwrites what its own backward pass needs
        return
    assert distance(gradients(ours, x), exact) < 2e-3
