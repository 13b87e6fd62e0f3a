"""Private torch APIs for eager calls and autograd, each with a safe answer for versions that lack it."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch

from voxboost.core import timeline


def _private(path: str, otherwise: Callable[..., Any]) -> Callable[..., Any]:
    found: Any = torch
    for name in path.split("."):
        found = getattr(found, name, None)
    return found or otherwise


# Where we cannot tell, we assume whatever leads to the stock path.
_dispatch_modes = _private("_C._len_torch_dispatch_stack", lambda: 1)
_function_modes = _private("_C._is_torch_function_mode_enabled", lambda: True)
_function_mode_count = _private("_C._len_torch_function_stack", lambda: 2)
_func_transforms = _private("_C._are_functorch_transforms_active", lambda: True)
_saved_tensor_hooks = _private("_C._autograd._top_saved_tensors_default_hooks", lambda _: True)
_engine_will_run = _private("_C._will_engine_execute_node", lambda _: True)
is_tracing = _private("_C._is_tracing", torch.jit.is_tracing)
_has_storage = _private("_C._has_storage", lambda _: False)

NATIVE_OPERATOR_MODULES = ("torch._C._nn", "torch._C._linalg", "torch._C._fft", "torch._C._special")


def extension_path() -> str:
    """The shared library whose symbols resolve to the OpenMP runtime that torch loaded."""
    return torch._C.__file__


def is_intercepted() -> bool:
    """Whether a tracer, mode or transform needs to see stock operators."""
    return bool(
        torch.compiler.is_compiling()
        or is_tracing()
        or _dispatch_modes()
        or (_function_modes() and _function_mode_count() > timeline.watched.modes)
        or is_transformed()
    )


def is_transformed() -> bool:
    """Whether `torch.func` or forward-mode differentiation is at work."""
    return _func_transforms() or getattr(torch.autograd.forward_ad, "_current_level", 0) >= 0


def is_exporting() -> bool:
    """Whether the graph being recorded may have to run without voxboost."""
    return torch.jit.is_tracing() or getattr(torch.compiler, "is_exporting", torch.compiler.is_compiling)()


def owns_memory(tensor: torch.Tensor) -> bool:
    """False for the batched gradients of `is_grads_batched`, and for sparse tensors."""
    return bool(_has_storage(tensor))


def saved_tensor_hooks() -> Any:
    return _saved_tensor_hooks(True)


def saved_tensors_are_hooked() -> bool:
    """Whether checkpointing or offloading decides what autograd keeps."""
    return saved_tensor_hooks() is not None


def version_of(tensor: torch.Tensor) -> int:
    return tensor._version


_SHARED = vars(torch.nn.modules.module)


def has_hooks(module: torch.nn.Module) -> bool:
    own, shared = vars(module).get, _SHARED.get  # spelled out, as every layer asks on every call
    return bool(
        own("_forward_hooks", True)
        or own("_forward_pre_hooks", True)
        or own("_backward_hooks", True)
        or own("_backward_pre_hooks", True)
        or shared("_global_forward_hooks")
        or shared("_global_forward_pre_hooks")
        or shared("_global_backward_hooks")
        or shared("_global_backward_pre_hooks")
    )


def wanted_gradients(ctx: Any) -> list[bool]:
    """`ctx.needs_input_grad`, less the inputs that this particular backward pass was not asked about."""
    if is_intercepted():
        return list(ctx.needs_input_grad)
    parents = (node for node, _ in ctx.next_functions if node is not None)
    return [needed and _will_run(next(parents)) for needed in ctx.needs_input_grad]


def _will_run(node: Any) -> bool:
    try:
        return _engine_will_run(node)
    except RuntimeError:  # torch refuses to say for the very leaves that `autograd.grad` is after
        return True


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._base is not None


def mps_folds_batch_norm() -> bool:
    """Whether torch itself runs a 5D batch norm, and so an instance norm, as a 4D one on MPS."""
    return tuple(map(int, torch.__version__.split(".")[:2])) >= (2, 13)


def tensor_without_data(kind: Any, shape: Sequence[int], like: torch.Tensor, requires_grad: bool) -> Any:
    return kind._make_wrapper_subclass(kind, shape, dtype=like.dtype, device=like.device, requires_grad=requires_grad)


def without_subclass_handling() -> contextlib.AbstractContextManager[Any]:
    return torch._C.DisableTorchFunctionSubclass()
