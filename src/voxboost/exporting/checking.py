"""Compares what has been made with the model, before anything is written."""

import ctypes
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from voxboost.core import torch_graphs
from voxboost.exporting.library import programs
from voxboost.exporting.library.contents import Contents
from voxboost.exporting.library.contexts import MESSAGES, Status
from voxboost.exporting.library.objects import Member
from voxboost.exporting.networks import Network
from voxboost.graph import entrance as graphs
from voxboost.jit import compiler
from voxboost.plan import threads
from voxboost.plan.plans import Plan
from voxboost.runtime.executable import Stopped

# Of the largest result. Rounding stays far below them, and stock's own layouts can differ by 1e-4.
_TOLERANCES = {"float32": 1e-3, "half": 5e-2}


class _OnStock(TorchFunctionMode):
    """Under any mode, an accelerated model runs on PyTorch's own operators."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return function(*args, **kwargs or {})


def stock_result(models: Sequence[nn.Module], x: torch.Tensor) -> torch.Tensor:
    with torch.inference_mode(), _OnStock():
        results = [torch_graphs.first_leaf(graphs.leave(model)(x.clone())) for model in models]
    if len(shapes := {tuple(each.shape) for each in results if isinstance(each, torch.Tensor)}) != 1:
        raise ValueError(f"the results must be tensors of one shape, not {list(map(list, shapes)) or results[0]!r:.80}")
    return torch.stack([each.as_subclass(torch.Tensor) for each in results]).float().mean(0)


def _results_of_library(contents: Contents, members: Sequence[Member], x: torch.Tensor) -> Iterator[torch.Tensor]:
    """Loads the very object files, and runs each set of kernels that this processor can."""
    with compiler.lock:
        machine = replace(contents.target.plainest_machine, for_linker=False)
        loaded = compiler.Program([bytes(each.content) for each in members], machine, use_lmm=True)

    def call(name: str, *arguments: Any) -> int:
        kind = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * len(arguments))
        return int(kind(loaded.address_of(f"{contents.name}_{name}"))(*arguments))

    for each in contents.target.machines(contents.precision):
        context, y = ctypes.c_void_p(), torch.full(contents.output_shape, torch.nan, dtype=torch.float32)
        status = call("create_with", each.isa.name.encode(), threads.count(), ctypes.byref(context))
        try:
            status = status or call("run", context, x.data_ptr(), y.data_ptr())
        finally:
            call("destroy", context)
        if status == Status.OK:
            yield y
        elif status != Status.UNSUPPORTED_PROCESSOR:
            raise ValueError(f"the library cannot be checked: {MESSAGES[Status(status)]}")


def _result_of_graphs(contents: Contents, x: torch.Tensor) -> torch.Tensor:
    """On this machine's own kernels, for a library that cannot run here."""

    def run(network: Network, may_narrow: bool = True) -> torch.Tensor:
        plan = Plan(lambda: programs.add_launches(network.entries, may_narrow), 1 + len(network.constants))
        try:
            return plan([x, *network.constants])[0]
        except Stopped:
            return run(network, may_narrow=False)

    return torch.stack(list(map(run, contents.members))).mean(0).view(contents.output_shape)


def error_of(
    contents: Contents, members: Sequence[Member], x: torch.Tensor, expected: torch.Tensor, each_set: bool
) -> float:
    """As a share of the largest expected value, with `each_set` of kernels or the fastest. Raises if it is large."""
    if contents.target.is_here:
        results = list(itertools.islice(_results_of_library(contents, members, x), None if each_set else 1))
    else:
        results = [_result_of_graphs(contents, x)]
    if not results:
        raise ValueError("the library cannot be checked, since it has no kernels for this processor")
    peak = float(expected.abs().max()) or 1.0
    error = float(torch.stack([(each - expected).abs().max() for each in results]).max()) / peak
    if not error <= _TOLERANCES[contents.precision]:
        advice = (
            "Try float32" if contents.precision == "half" else "It may keep state, or read its input outside PyTorch"
        )
        raise ValueError(f"the exported network differs from the model by {error:.2g} of its largest result. {advice}")
    return error
