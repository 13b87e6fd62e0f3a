"""Writes seeded random models, spread over a parent and its children, and compares all that a call of one does."""

import contextlib
import os
import random
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
import torch.nn.functional as F
from support import distance
from torch import nn
from torch.utils.checkpoint import checkpoint

from voxboost.ops import handover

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
    "{new} = m.parts[{child}](m, {a}, {a})",
    "{new} = {a} + {a}",
    "{new} = m.wide(torch.cat([{a}, {a}], 1))",
    "{new} = F.relu(m.convs[{i}]({a}), inplace=True)",
    "{new} = m.acts[0](m.convs[{i}]({a}))",
    "{new} = F.silu(m.convs[{i}]({a}), inplace=True)",
    "{new} = m.convs[{i}]({a}).add_({b}).relu_()",
    "{new} = m.convs[{j}](F.interpolate(F.max_pool3d(m.convs[{i}]({a}), 2), scale_factor=2.0))",
    "{new} = m.wide(torch.cat([F.interpolate(F.avg_pool3d(m.norms[{i}]({a}), 2), {b}.shape[2:]), {b}], 1))",
    # Stock's backward pass of a frozen norm would read the buffers as the second call leaves them.
    "t = F.batch_norm({a}.detach(), m.mean, m.var); {new} = t + F.batch_norm({b}, m.mean, m.var, training=True)",
    "{new} = m.convs[{i}]({a}) if m.switches[{j}] else m.norms[{i}]({b})",
    "{new} = F.leaky_relu(m.convs[{i}]({a}), 0.1 + 0.2 * m.switches[{j}])",
    "t = F.adaptive_avg_pool3d(m.convs[1]({b}), 3); {new} = F.conv3d({a}, torch.cat([t[:1]] * 6) / 9, padding=1)",
    "t = m.convs[1]({b}); {new} = F.instance_norm(m.convs[{i}]({a}), bias=t[0].flatten(1)[:, 0])",
    "{new} = F.conv3d(F.pad({a}, [1] * 6, value=torch.tensor(0.5 * m.switches[{j}])), m.convs[0].weight)",
    "{new} = in_a_thread(torch.tanh, {a}.detach())",
]
ALIASES = [
    "{new} = {a}[:]",
    "{new} = {a}.clone()",
    "{new} = {a}.detach()",
    "{new} = {a}.contiguous()",
    "{new} = {a}.transpose(2, 3)",
    "{new} = {a}.flatten(2).reshape({a}.shape)",
    "{new} = torch.autograd.Variable({a})",
    "{new} = torch.from_numpy({a}.detach().float().numpy())",
    "m.kept.append({a})",
    "m.kept.append({a}[:, 1:3])",
    "m.arrays.append({a}.detach().float().numpy())",
    "m.log.append({a}.is_contiguous())",
    "m.log.append(type({a}))",
    "m.switches[{j}] and m.kept.append({a})",
    "for count in range(1000): abs(count)",  # long enough for the profile hook to step back
    "m.hooks.append(m.convs[{i}].register_forward_hook(lambda _, inputs, y: m.kept.append(y)))",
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
    "with torch.inference_mode(False): m.convs[{i}].weight.data = m.convs[{i}].weight.data * 0.9",
    "m.convs[{i}].weight.detach().numpy()[0] *= -1",
    "through_dlpack(m.convs[{i}].bias)[:] += 0.5",
    "for array in m.exports: array *= 0.9",
]
_SHARED_STATE = "dropout", "m.mean", "m.hooks", "weight.data", "weight.detach", "through_dlpack"


def seeds(count):
    """The first `count`, or the range that VOXBOOST_TEST_SEEDS gives as start:stop."""
    return range(*map(int, os.environ.get("VOXBOOST_TEST_SEEDS", f"0:{count}").split(":")))


def through_dlpack(x):
    """An array on its memory. Unlike `numpy`, this leaves no mark on its storage."""
    return torch.from_dlpack(x.detach()).numpy()


def in_a_thread(function, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args).result()


def body(rng, names, length, children, writes, is_thread_safe):
    lines = []
    for number in range(length):
        line = rng.choice(rng.choices([LAYERS, ALIASES, WRITES], [6, 2, writes])[0])
        if ("{child}" in line and not children) or (is_thread_safe and any(each in line for each in _SHARED_STATE)):
            continue
        chosen = {"a": rng.choice(names[-2:]), "b": rng.choice(names), "i": rng.randrange(3), "j": rng.randrange(3)}
        lines.append(line.format(new=f"v{number}", child=rng.randrange(2), **chosen))
        names += [f"v{number}"] * ("{new}" in line)
        if len(names) > 2 and rng.random() < 0.4:  # only a value that has been dropped can be fused away
            lines.append(f"del {names.pop(-2)}")
    return lines


def program(rng, rank, is_thread_safe=False):
    writes, lines = rng.choice([0, 1, 3]), []
    for child in range(2):
        names = ["b", "a"]
        own = body(rng, names, rng.randint(1, 4), False, writes, is_thread_safe)
        lines += [f"def child{child}(self, m, a, b):", *(f"    {line}" for line in own), f"    return {names[-1]}"]
    names = ["x"]
    own = body(rng, names, rng.randint(4, 14), True, writes, is_thread_safe)
    ending = "raise KeyError" if rng.random() < 0.1 else f"return {names[-1]}, {rng.choice(names)}"
    source = "\n".join([*lines, "def forward(m, x):", *(f"    {line}" for line in (*own, ending))])
    return for_images(source) if rank == 2 else source


def for_images(source):
    changes = {"3d": "2d", "[1] * 6": "[1] * 4", "tril": "bil", "(2, 3, 4)": "(2, 3)", "(6, 1, 1, 1)": "(6, 1, 1)"}
    changes |= {"(0, 2, 3, 4, 1)": "(0, 2, 3, 1)", "(0, 4, 1, 2, 3)": "(0, 3, 1, 2)"}
    for old, new in changes.items():
        source = source.replace(old, new)
    return source


def network(source, rank, may_get_channels_last=False):
    code = {"torch": torch, "F": F, "checkpoint": checkpoint, "contextlib": contextlib}
    code |= {"through_dlpack": through_dlpack, "in_a_thread": in_a_thread}
    exec(source, code)
    model, c = type("Parent", (nn.Module,), {"forward": code["forward"]})(), CHANNELS
    model.parts = nn.ModuleList(type("Child", (nn.Module,), {"forward": code[f"child{i}"]})() for i in range(2))
    conv, batch_norm, instance_norm = (getattr(nn, f"{name}{rank}d") for name in ("Conv", "BatchNorm", "InstanceNorm"))
    model.convs = nn.ModuleList([conv(c, c, 3, padding=1), conv(c, c, 1), conv(c, c, 3, 1, 1, groups=2)])
    # Stock's group norm crashes if a channels-last input needs no gradient but the weight does.
    group_norm = nn.GroupNorm(2, c, affine=not (may_get_channels_last or "layer_norm" in source))
    model.norms = nn.ModuleList([instance_norm(c, affine=True), batch_norm(c), group_norm])
    model.acts = nn.ModuleList([nn.LeakyReLU(0.2, inplace=True), nn.PReLU(c), nn.SiLU()])
    model.wide = conv(2 * c, c, 3, padding=1)
    model.block = nn.Sequential(conv(c, c, 3, padding=1), batch_norm(c), nn.ReLU(), conv(c, c, 1))
    model.expand, model.project = nn.Linear(c, 20), nn.Linear(20, c)
    model.register_buffer("mean", torch.randn(c))
    model.register_buffer("var", torch.rand(c) + 0.5)
    model.switches, model.hooks, model.exports = [True, False, True], [], []
    return model


def vary_the_rules(seed, rng, monkeypatch):
    """Lets small layers take paths that are meant for large ones, and the reverse."""
    monkeypatch.setattr("voxboost.cpu.convolution.pointwise._LEAST_CHANNELS", 2 if seed % 5 else 16)
    if seed % 4 == 0:  # any call may go either way
        choices = random.Random(rng.random())
        monkeypatch.setattr(handover, "ENABLED", True)
        monkeypatch.setattr(handover, "_answers", {})
        monkeypatch.setattr(handover, "_decide", lambda *_: choices.random() < 0.4)


class Outcome(NamedTuple):
    """All that the caller can see after a call and its backward pass."""

    seen: list  # the input, the results and what the model kept, themselves
    values: list  # copies of those, of the model's arrays and of its state
    events: tuple
    slopes: tuple | None
    hooked_slopes: list


def outcome(model, x, mode, are_results_copies, export=None):
    """`export` gives an array on the input's memory, to which the model may write."""
    torch.manual_seed(1)
    model.kept, model.arrays, model.log, model.slopes = [], [], [], []
    source, exports = x.clone().requires_grad_(mode is torch.enable_grad), model.exports
    with mode():
        given, results, failure = source * 1, (), None
        model.exports = [*exports, export(given)] if export else exports
        try:
            results = model(given)
        except (KeyError, RuntimeError) as error:
            failure = type(error)
    seen, model.exports = [given, *results, *model.kept], exports
    state = model.state_dict().values()
    values = [each.detach().clone() for each in (*seen, *map(torch.from_numpy, model.arrays), *state)]
    ends = [each for each in seen[1:] if each.requires_grad]
    slopes = None
    with contextlib.suppress(RuntimeError):  # the program overwrites what its own backward pass needs
        if ends:
            loss = sum((each * torch.linspace(-1, 2, each.numel()).view(each.shape)).sin().sum() for each in ends)
            inputs = [source, *model.parameters(), *([] if are_results_copies else ends)]
            slopes = torch.autograd.grad(loss, inputs, materialize_grads=True)
    return Outcome(seen, values, (failure, model.log), slopes, model.slopes)


def aliasing(tensors):
    return [[a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr() for a in tensors] for b in tensors]


def strides(x):
    return [stride for stride, size in zip(x.stride(), x.shape, strict=True) if size > 1]


def assert_alike(ours, stock, may_convert, tolerance=2e-4):
    assert ours.events == stock.events
    for mine, theirs in zip(ours.values, stock.values, strict=True):
        assert mine.dtype == theirs.dtype
        assert distance(mine, theirs, floor=1) < tolerance
    assert list(map(type, ours.seen)) == list(map(type, stock.seen))
    if not may_convert:
        assert list(map(strides, ours.seen)) == list(map(strides, stock.seen))
        assert aliasing(ours.seen) == aliasing(stock.seen)
    if stock.slopes is not None:
        floor = 1e-2 * max(float(each.norm()) for each in stock.slopes) + 1e-9
        for mine, theirs in zip(
            [*ours.slopes, *ours.hooked_slopes], [*stock.slopes, *stock.hooked_slopes], strict=True
        ):
            assert distance(mine, theirs, floor) < 5e-3
