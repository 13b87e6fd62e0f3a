"""Tries each private part of torch that we lean on, and sees whether it still behaves as we expect.

They need a thread with torch's default state. None runs a backward pass, which would start autograd's threads and so
forbid it in any child that the program forks later.
"""

import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from voxboost.core import torch_dispatch, torch_graphs, torch_storage, torch_versions
from voxboost.core.messages import cause

_PROBES: dict[str, Callable[[], bool]] = {}


def difference() -> str | None:
    """The first part that does not behave as expected, or None."""
    for part, probe in _PROBES.items():
        try:
            if not probe():
                return f"its handling of {part} has changed"
        except Exception as error:
            return f"its handling of {part} has changed ({cause(error)})"
    return None


def _probe(part: str) -> Callable[[Callable[[], bool]], None]:
    return lambda probe: _PROBES.update({part: probe})


def _ones(*shape: int) -> torch.Tensor:
    return torch.ones(shape, dtype=torch.float32, device="cpu")


class _FunctionCounter(TorchFunctionMode):
    calls = 0

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.calls += 1
        return function(*args, **kwargs or {})


@_probe("function modes")
def _function_modes() -> bool:
    x, mode = _ones(1), _FunctionCounter()
    torch_versions.push_function_mode(mode)
    try:
        is_seen = torch_versions.function_mode_count() == 1 and torch_versions.is_intercepted()
        x.neg()
        with torch_versions.without_function_modes():
            x.neg()
    finally:
        torch_versions.pop_function_mode()
    x.neg()
    return is_seen and mode.calls == 1 and torch_versions.function_mode_count() == 0


@_probe("dispatch keys")
def _dispatch_keys() -> bool:
    hollow, x = torch_storage.hollow((1,), (1,), torch.float32, torch.device("cpu")), _ones(1)
    storage, thread = torch_versions.storage_of(hollow), threading.get_ident()
    waiting = [lambda: torch_storage.fill(storage, x)]
    torch_dispatch.when_sprung(lambda: waiting.pop()() if waiting and threading.get_ident() == thread else None)
    torch_dispatch.set_trap(True)
    try:
        return hollow.neg().tolist() == [-1] and torch_versions.dispatch_mode_count() == 0
    finally:
        torch_dispatch.set_trap(False)
        waiting.clear()


@_probe("tracers and transforms")
def _interception() -> bool:
    answers = [torch_versions.is_intercepted(), torch_versions.may_be_in_checkpoint()]

    def ask(x: torch.Tensor) -> torch.Tensor:
        answers.append(torch_versions.is_transformed())
        return x

    torch.func.functionalize(ask)(_ones(1))  # the one transform that imports nothing more
    return answers == [False, False, True]


@_probe("custom autograd functions")
def _custom_functions() -> bool:
    answers = [torch_versions.is_outside_autograd_function()]

    class Asks(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, x: torch.Tensor) -> torch.Tensor:
            answers.append(torch_versions.is_outside_autograd_function())
            return x.neg()

    Asks.apply(_ones(1))
    return answers == [True, False]


@_probe("saved tensors")
def _saved_tensors() -> bool:
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x):
        are_hooked = torch_versions.saved_tensors_are_hooked()
    x = _ones(1).requires_grad_()
    return are_hooked and bool(torch_versions.saved_result(x.exp())) and not torch_versions.saved_result(x.neg())


@_probe("version counters and views")
def _versions() -> bool:
    x = _ones(2)
    before = torch_versions.version_of(x)
    torch_versions.count_a_write(x)
    is_counted = torch_versions.version_of(x) == before + 1
    return is_counted and torch_versions.is_view(x[:1]) and not torch_versions.is_view(x)


@_probe("storage")
def _storage() -> bool:
    hollow, donor = torch_storage.hollow((2, 2), (2, 1), torch.float32, torch.device("cpu")), _ones(2, 2)
    view, storage = hollow[1], weakref.ref(torch_versions.storage_of(hollow))
    if not torch_storage.guards_hollow_tensors() or not torch_versions.owns_memory(hollow):
        return False
    shared = _ones(2)
    if not torch_storage.can_donate(donor) or (torch_storage.SWAPS_MEMORY and torch_storage.can_donate(shared[:])):
        return False
    torch_storage.fill(torch_storage.follow(storage), donor)
    return view.tolist() == [1, 1]


@_probe("a convolution's layout")
def _convolution_layout() -> bool:
    x, weight = _ones(1, 2, 2, 2, 2).contiguous(memory_format=torch.channels_last_3d), _ones(2, 2, 1, 1, 1)
    window = [1] * 3, [0] * 3, [1] * 3, False, [0] * 3, 1
    is_last = not torch.convolution(x, weight, None, *window).is_contiguous()
    return torch_versions.convolves_to_channels_last(x, weight, *window) == is_last


@_probe("tensor subclasses")
def _subclasses() -> bool:
    class Refuses(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *_: Any, **__: Any) -> Any:
            return NotImplemented

        @classmethod
        def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:
            return NotImplemented

    x = torch_versions.tensor_without_data(Refuses, (2, 3), _ones(1), False)
    with torch_versions.without_subclass_handling():
        return bool(x.shape == (2, 3))


@_probe("operators and nested arguments")
def _operators() -> bool:
    overload, tree = torch.ops.aten.relu.default, {"a": (1, [2])}
    is_found = torch_graphs.overload_with(str(torch_graphs.schema_of(overload))) is overload
    leaves, structure = torch_graphs.flatten(tree)
    is_rebuilt = leaves == [1, 2] and torch_graphs.unflatten(leaves, structure) == tree
    return is_found and is_rebuilt and torch_graphs.is_operator_packet(torch.ops.aten.relu)


@_probe("softmax's gradient")
def _softmax_gradient() -> bool:
    weights, gradient = _ones(2) / 2, _ones(2).cumsum(0)
    return bool(torch_versions.softmax_gradient(gradient, weights, -1, torch.float32).tolist() == [-0.25, 0.25])


@_probe("modules")
def _modules() -> bool:
    """No module is called, since the program's global hooks would see that."""
    return torch_versions.BEFORE_BACKWARD_HOOKS is not None
