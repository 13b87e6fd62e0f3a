"""Seeded random programs, spread over a parent and its children, give stock's outputs, gradients and side effects."""

import contextlib
import copy
import os
import random

import pytest
import torch
import torch.nn.functional as F
from support import distance
from torch import nn
from torch.utils.checkpoint import checkpoint

import voxboost
from voxboost.ops import handover

SEEDS = range(*map(int, os.environ.get("VOXBOOST_TEST_SEEDS", "0:210").split(":")))
CHANNELS = 6
LAYERS = [
    *["{new} = m.convs[{i}]({a})"] * 5,
    *["{new} = m.norms[{i}]({a})", "{new} = m.acts[{i}]({a})"] * 2,
    *["{new} = m.acts[{i}](m.norms[{j}](m.convs[{i}]({a})))"] * 4,
    *["{new} = {a} + {b}", "{new} = m.wide(torch.cat([{a}, {b}], 1))"] * 2,
    "{new} = F.relu(F.instance_norm({a}))",
    "{new} = F.conv3d(F.pad({a}, [1] * 6, 'replicate'), m.convs[0].weight)",
    "{new} = F.interpolate(F.max_pool3d({a}, 2), scale_factor=2.0, mode='trilinear')",
    "{new} = {a} * torch.sigmoid({b}.mean((2, 3, 4), keepdim=True))",
    "{new} = torch.tanh({a})",
    "{new} = F.layer_norm({a}.permute(0, 2, 3, 4, 1), [6]).permute(0, 4, 1, 2, 3)",
    "{new} = ({a} - {a}.mean(1, keepdim=True)) * torch.rsqrt({b}.var(1, keepdim=True) + 1)",
    "{new} = F.silu(F.normalize({a}, dim=1) * m.acts[1].weight.view(6, 1, 1, 1) - {b} / 2)",
    "t = {a}.movedim(1, -1); {new} = (m.acts[1].weight * t / (t * t + 1).sum(-1, keepdim=True).sqrt()).movedim(-1, 1)",
    "{new} = F.rms_norm({a}.movedim(1, -1), [6], eps=0.1).movedim(-1, 1).contiguous()",
    "t = m.expand({a}.movedim(1, -1)); {new} = {b} + m.project(m.acts[{i} * 2 % 4](t)).movedim(-1, 1)",
    "t = m.expand({a}.flatten(2).mT); m.kept.append(t[..., :3]); {new} = {b} * m.project(t.relu_()).mean()",
    "t = {a}.flatten(2).mT; s = (t @ t.mT / 3).softmax(-1); {new} = (s @ t).mT.reshape({a}.shape).contiguous()",
    "t = {a}.flatten(2); s = t.mT @ t + t[:, :1]; m.kept.append(s); {new} = {b} * (s.softmax(2) @ t.mT).mean()",
    "{new} = F.dropout({a}, 0.3, {i} == 0)",
    "{new} = torch.cat([{a}[:, :2], {b}[:, 2:]], dim=1)",
    "{new} = torch.cat({a}.chunk(2, 1)[::-1], 1)",
    "{new} = checkpoint(lambda y: F.silu(m.norms[{i}](m.convs[{j}](y))), {a}, use_reentrant=False)",
    "{new} = checkpoint(m.block, {a}, use_reentrant=False)",
    *["{new} = m.parts[{child}](m, {a}, {b})"] * 3,
]
ALIASES = [
    "{new} = {a}[:]",
    "{new} = {a}.clone()",
    "{new} = {a}.detach()",
    "{new} = {a}.contiguous()",
    "{new} = {a}.transpose(2, 3)",
    "{new} = {a}.flatten(2).reshape({a}.shape)",
    "{new} = torch.autograd.Variable({a})",
    "{new} = torch.from_numpy({a}.detach().numpy())",
    "m.kept.append({a})",
    "m.kept.append({a}[:, 1:3])",
    "m.arrays.append({a}.detach().numpy())",
    "m.log.append({a}.is_contiguous())",
    "m.convs[{i}].register_forward_hook(lambda _, inputs, y: m.kept.append(y))",
    "{a}.requires_grad and {a}.register_hook(lambda g: m.slopes.append(g.clone()) if g is not None else None)",
]
WRITES = [
    "{a} += {b}.clone()",
    "{a}.relu_()",
    "{a}.mul_(0.5)",
    "{a}[:, 1] = 0.25",
    "{a}.data.clamp_(-0.5, 0.5)",
    "{a}.reshape(len({a}), -1)[:, ::7].add_(1.0)",
    "F.relu({a}.flatten(1), inplace=True)",
    "m.arrays and m.arrays[-1].__setitem__((slice(None), 0), 0.5)",
    "m.convs[{i}].weight.data.mul_(0.9)",
    "with contextlib.suppress(RuntimeError): m.wide({a})",
    "with torch.no_grad(): {a}.add_(0.1)",
]


def body(rng, names, length, children, writes):
    lines = []
    for number in range(length):
        line = rng.choice(rng.choices([LAYERS, ALIASES, WRITES], [6, 2, writes])[0])
        if "{child}" in line and not children:
            continue
        chosen = {"a": rng.choice(names[-2:]), "b": rng.choice(names), "i": rng.randrange(3), "j": rng.randrange(3)}
        lines.append(line.format(new=f"v{number}", child=rng.randrange(2), **chosen))
        names += [f"v{number}"] * ("{new}" in line)
    return lines


def program(rng):
    writes, lines = rng.choice([0, 1, 3]), []
    for child in range(2):
        names = ["b", "a"]
        own = body(rng, names, rng.randint(1, 4), False, writes)
        lines += [f"def child{child}(self, m, a, b):", *(f"    {line}" for line in own), f"    return {names[-1]}"]
    names = ["x"]
    own = body(rng, names, rng.randint(4, 14), True, writes)
    ending = "raise KeyError" if rng.random() < 0.1 else f"return {names[-1]}, {rng.choice(names)}"
    return "\n".join([*lines, "def forward(m, x):", *(f"    {line}" for line in (*own, ending))])


def for_images(source):
    changes = {"3d": "2d", "[1] * 6": "[1] * 4", "tril": "bil", "(2, 3, 4)": "(2, 3)", "(6, 1, 1, 1)": "(6, 1, 1)"}
    changes |= {"(0, 2, 3, 4, 1)": "(0, 2, 3, 1)", "(0, 4, 1, 2, 3)": "(0, 3, 1, 2)"}
    for old, new in changes.items():
        source = source.replace(old, new)
    return source


def network(source, rank):
    code = {"torch": torch, "F": F, "checkpoint": checkpoint, "contextlib": contextlib}
    exec(source, code)
    model, c = type("Parent", (nn.Module,), {"forward": code["forward"]})(), CHANNELS
    model.parts = nn.ModuleList(type("Child", (nn.Module,), {"forward": code[f"child{i}"]})() for i in range(2))
    conv, batch_norm, instance_norm = (getattr(nn, f"{name}{rank}d") for name in ("Conv", "BatchNorm", "InstanceNorm"))
    model.convs = nn.ModuleList([conv(c, c, 3, padding=1), conv(c, c, 1), conv(c, c, 3, 1, 1, groups=2)])
    # Stock's group norm crashes if a channels-last input needs no gradient but the weight does.
    group_norm = nn.GroupNorm(2, c, affine="layer_norm" not in source)
    model.norms = nn.ModuleList([instance_norm(c, affine=True), batch_norm(c), group_norm])
    model.acts = nn.ModuleList([nn.LeakyReLU(0.2, inplace=True), nn.PReLU(c), nn.SiLU()])
    model.wide = conv(2 * c, c, 3, padding=1)
    model.block = nn.Sequential(conv(c, c, 3, padding=1), batch_norm(c), nn.ReLU(), conv(c, c, 1))
    model.expand, model.project = nn.Linear(c, 20), nn.Linear(20, c)
    model.kept, model.arrays, model.log, model.slopes = [], [], [], []
    return model


def outcome(model, x, mode, are_results_copies):
    """All that the caller can see afterwards: tensors, whether the passes failed, and gradients."""
    torch.manual_seed(1)
    source = x.clone().requires_grad_(mode is torch.enable_grad)
    with mode():
        given, results, failure = source * 1, (), None
        try:
            results = model(given)
        except (KeyError, RuntimeError) as error:
            failure = type(error)
    seen = [given, *results, *model.kept]
    values = [each.detach().clone() for each in (*seen, *map(torch.from_numpy, model.arrays))]
    ends = [each for each in seen[1:] if each.requires_grad]
    slopes = None
    with contextlib.suppress(RuntimeError):  # the program overwrites what its own backward pass needs
        if ends:
            loss = sum((each * torch.linspace(-1, 2, each.numel()).view(each.shape)).sin().sum() for each in ends)
            inputs = [source, *model.parameters(), *([] if are_results_copies else ends)]
            slopes = torch.autograd.grad(loss, inputs, materialize_grads=True)
    return seen, [*values, *model.state_dict().values()], (failure, model.log), slopes


def aliasing(tensors):
    return [[a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr() for a in tensors] for b in tensors]


def strides(x):
    return [stride for stride, size in zip(x.stride(), x.shape, strict=True) if size > 1]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.filterwarnings("ignore")
def test_random_program(seed, monkeypatch):
    rng = random.Random(seed)
    rank = 2 if seed % 3 == 0 else 3
    print(source := for_images(program(rng)) if rank == 2 else program(rng))
    monkeypatch.setattr("voxboost.cpu.convolution.pointwise._LEAST_CHANNELS", 2 if seed % 5 else 16)
    if seed % 4 == 0:  # any call may go either way
        monkeypatch.setattr(handover, "ENABLED", True)
        monkeypatch.setattr(handover, "_answers", {})
        monkeypatch.setattr(handover, "_decide", lambda *_: rng.random() < 0.4)
    stock, x = network(source, rank).train(rng.random() < 0.5), torch.randn(2, CHANNELS, *[6] * (rank - 1), 8)
    ours = voxboost.accelerate(copy.deepcopy(stock))
    mode = rng.choice([torch.enable_grad, torch.enable_grad, torch.no_grad, torch.inference_mode])
    may_convert = "layer_norm" in source  # which leaves volumes channels-last, but results take the input's layout
    (seen, values, events, slopes), expected = (outcome(model, x, mode, may_convert) for model in (ours, stock))
    assert events == expected[2]
    for mine, theirs in zip(values, expected[1], strict=True):
        assert distance(mine, theirs, floor=1) < 2e-4
    if not may_convert:
        assert list(map(strides, seen)) == list(map(strides, expected[0])) and aliasing(seen) == aliasing(expected[0])
    if expected[3] is not None:
        floor = 1e-2 * max(float(each.norm()) for each in expected[3]) + 1e-9
        for mine, theirs in zip([*slopes, *ours.slopes], [*expected[3], *stock.slopes], strict=True):
            assert distance(mine, theirs, floor) < 5e-3
