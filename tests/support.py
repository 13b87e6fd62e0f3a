"""Helpers that compare voxboost with stock operators in float64."""

import contextlib
import copy
import os
import re
import subprocess
import sys
from pathlib import Path

import torch

import voxboost
from voxboost.core import recorder
from voxboost.cpu.convolution import balance, pairs, pointwise

CHANNELS_LAST = torch.channels_last_3d
ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md")])
REAL_DATA = Path(__file__).parents[2] / "shared" / "real"
VIEWS = ["last", "first", "channel slice", "step 2", "unaligned", "expanded"]


def last(x):
    return x.contiguous(memory_format=CHANNELS_LAST)


def volume(*shape, **options):
    return last(torch.randn(shape, **options))


def is_last(x):
    return x.is_contiguous(memory_format=CHANNELS_LAST)


def as_view(x, kind):
    """A volume of the same shape as `x`, laid out in one of the ways that users' tensors are."""
    n, c, d, h, w = x.shape
    if kind == "channel slice":
        return last(x.new_zeros(n, c + 3, d, h, w))[:, 1 : c + 1].copy_(x)
    if kind == "step 2":
        return last(x.new_zeros(n, c, d, 2 * h, 2 * w))[..., ::2, ::2].copy_(x)
    if kind == "unaligned":
        return x.new_zeros(x.numel() + 1)[1:].view(n, d, h, w, c).permute(0, 4, 1, 2, 3).copy_(x)
    if kind == "expanded":
        return last(x)[:, :, :1].expand(x.shape)
    return last(x) if kind == "last" else x.contiguous()


def distance(actual, expected, floor=1e-30):
    assert actual.shape == expected.shape
    actual, expected = actual.detach().double(), expected.detach().double()
    return float((actual - expected).norm() / expected.norm().clamp_min(floor))


@contextlib.contextmanager
def on_kernels():
    """Fails unless something ran on a kernel and nothing fell back."""
    with recorder.recording() as records:
        yield records
    assert records
    assert not (fallbacks := [record for record in records if record.fallback]), fallbacks


def check(name, *arguments, tolerance=1e-5, gradient_view="last", **keywords):
    """Compares a function's values and all its gradients with stock's in float64. Returns our result."""

    def run(module, prepare):
        own = [prepare(a).requires_grad_() if torch.is_tensor(a) else a for a in arguments]
        return getattr(module, name)(*own, **keywords), [a for a in own if torch.is_tensor(a)]

    expected, exact = run(torch.nn.functional, lambda a: a.detach().double().contiguous())
    with on_kernels():
        actual, sources = run(voxboost.functional, torch.Tensor.detach)
        with torch.no_grad():
            assert distance(run(voxboost.functional, torch.Tensor.detach)[0], expected) < tolerance
    assert distance(actual, expected) < tolerance
    gradient = torch.randn(actual.shape, dtype=actual.dtype)
    gradient = as_view(gradient, gradient_view) if actual.dim() == 5 else gradient
    ours = torch.autograd.grad(actual, sources, gradient)
    stock = torch.autograd.grad(expected, exact, gradient.double().contiguous())
    for position, (mine, theirs) in enumerate(zip(ours, stock, strict=True)):
        assert distance(mine, theirs, floor=0.1) < tolerance, f"gradient {position}"
    return actual


def twins(model, **options):
    """An accelerated copy and a float64 copy."""
    return voxboost.accelerate(copy.deepcopy(model), **options), copy.deepcopy(model).double()


def python(*arguments, **environment):
    """Runs a fresh interpreter, which must succeed, and returns what it printed."""
    path = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": path, **environment}
    done = subprocess.run(
        [sys.executable, *arguments], env=environment, capture_output=True, encoding="utf-8", timeout=900
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


HALF_PRECISION_KERNELS = {pairs.narrow_weights, balance._measure, balance._scale, pointwise._judge}


def only_plan(monkeypatch):
    """Nothing is compiled or launched. Gives the set that each planned routine and spec is added to."""
    planned = set()

    class Idle:
        def __init__(self, steps, openmp):
            planned.update((step.routine, step.spec) for step in steps if step.routine)

        def run(self, addresses):
            pass

        def stepper(self, addresses):
            return lambda step: True

    monkeypatch.setattr("voxboost.plan.plans.Executable", Idle)
    monkeypatch.setattr("voxboost.cpu.self_test.failure", lambda: None)
    return planned


def plan_for_threads(monkeypatch, count):
    """Plans are made for this many threads, and one thread runs them."""
    monkeypatch.setattr("voxboost.plan.threads.count", lambda: count)
    monkeypatch.setattr("voxboost.runtime.team.run", lambda function, frame, *_: function.call(frame))


@contextlib.contextmanager
def thread_count(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def documented(language):
    """Each example in this language, with the name of its page."""
    for page in PAGES:
        for code in re.findall(f"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL):
            yield page.name, code
