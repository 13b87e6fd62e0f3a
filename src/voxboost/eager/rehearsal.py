"""Before a network's first call on a machine, runs it with no launches, to compile all its kernels at once.

That calls the model twice, so it is done only where a second call can change nothing.
"""

import contextlib
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from voxboost.core import kinds, recorder, torch_graphs, torch_versions
from voxboost.core.trees import tensors_in
from voxboost.cpu import self_test
from voxboost.eager import ties
from voxboost.jit import kernel

_LEAST_VOXELS = 1 << 16  # a smaller call needs few kernels
_LIBRARIES = ("torch.nn.modules.", "dynamic_network_architectures.", "monai.networks.")

_seen: weakref.WeakSet[Any] = weakref.WeakSet()


def is_due(model: Any, arguments: Any) -> bool:
    """True at most once for a model."""
    if model in _seen or torch.is_grad_enabled() or torch_versions.is_profiling():
        return False
    if not any(x.is_cpu and x.numel() >= _LEAST_VOXELS for x in tensors_in(arguments)):
        return False
    _seen.add(model)
    return True


def has_no_effects(model: nn.Module) -> bool:
    """As far as can be known: it is all made of libraries' layers, which nobody watches, in evaluation mode."""
    return not torch_versions.has_global_module_hooks() and all(
        type(each).__module__.startswith(_LIBRARIES)
        and not (each.training or each._forward_hooks or each._forward_pre_hooks or "forward" in vars(each))
        for each in model.modules()
    )


def rehearse(model: nn.Module, run: Callable[..., Any], arguments: Sequence[Any]) -> None:
    """`run` gets copies of the tensors. Its results are rubbish, and its errors are the real call's to raise."""
    network = repr([kinds.name_of(model), *(each.shape for each in kinds.weights(model))])
    if self_test.failure() or not kernel.is_new(network):
        return
    with (
        kernel.compiling_ahead(),
        torch.random.fork_rng([]),
        recorder.recording(),
        ties.ignored(),
        warnings.catch_warnings(),
        contextlib.suppress(Exception),
    ):
        warnings.simplefilter("ignore")
        run(*torch_graphs.with_copied_tensors(arguments))
