"""Exports networks, and builds and runs programs on them."""

import subprocess

import numpy
import torch

from voxboost.core.settings import Settings
from voxboost.exporting import targets
from voxboost.exporting.capture import tracing
from voxboost.exporting.library import contents, programs
from voxboost.exporting.networks import Network
from voxboost.jit import machine
from voxboost.plan.plans import Plan

STRICT = "-Wall", "-Wextra", "-Werror", "-pedantic", "-trigraphs"


def with_one_variant(monkeypatch):
    """Libraries hold only what this machine would run on a few threads, and so take a third of the time."""
    machines = targets.Target.machines

    def own(target, precision):
        every = machines(target, precision)
        return [next((each for each in every if set(each.isa.required) <= features), every[-1])]

    features = {each[1:] for each in machine.host().features.split(",") if each.startswith("+")}
    monkeypatch.setattr(targets.Target, "machines", own)
    monkeypatch.setattr(contents, "PLANNED_THREADS", (4,))


def run(*command, folder, status=0, **options):
    done = subprocess.run(list(map(str, command)), cwd=folder, capture_output=True, text=True, timeout=600, **options)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


def build(folder, *flags, name="model", compiler="cc"):
    run(compiler, *STRICT, *flags, "example.c", f"{name}.a", "-lm", "-pthread", "-o", "example", folder=folder)


def result_from_c(folder, x, *arguments, prefix=(), program="./example", dtype="float32", **options):
    x.numpy().tofile(folder / "in.raw")
    run(*prefix, program, "in.raw", "out.raw", *arguments, folder=folder, **options)
    return torch.from_numpy(numpy.fromfile(folder / "out.raw", dtype).astype(numpy.float32))


def labels_from_c(folder, volume, threads=2, **options):
    size = volume.shape[1:]
    return result_from_c(folder, volume, threads, *size, dtype="uint16", **options).view(size)


def error(y, expected):
    assert y.numel() == expected.numel()
    return float((y.flatten() - expected.flatten()).abs().max() / expected.abs().max())


def through_the_graph(model, x, precision="float32"):
    """What an export would compute, on this process's own kernels. It is traced on other values."""
    trace = tracing.trace(model, torch.rand_like(x) + 1, Settings(precision=precision))
    network = Network.of(trace)
    plan = Plan(lambda: programs.add_launches(network.entries, may_narrow=False), 1 + len(network.constants))
    return plan([x, *network.constants])[0].view(trace.shape)


class Function(torch.nn.Module):
    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            self.add_module(name, layer)

    def forward(self, x):
        return self.function(x, **dict(self.named_children()))
