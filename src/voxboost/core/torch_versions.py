"""Every use of a private torch API, each with a safe answer for versions that lack it."""

from collections.abc import Callable
from typing import Any

import torch


def _private(path: str, otherwise: Callable[..., Any]) -> Callable[..., Any]:
    found: Any = torch
    for name in path.split("."):
        found = getattr(found, name, None)
    return found or otherwise


# Where we cannot tell, we assume whatever leads to the stock path.
_dispatch_modes = _private("_C._len_torch_dispatch_stack", lambda: 1)
_function_modes = _private("_C._is_torch_function_mode_enabled", lambda: True)
_func_transforms = _private("_C._are_functorch_transforms_active", lambda: True)
_saved_tensor_hooks = _private("_C._autograd._top_saved_tensors_default_hooks", lambda _: True)
_engine_will_run = _private("_C._will_engine_execute_node", lambda _: True)
_has_storage = _private("_C._has_storage", lambda _: False)


def extension_path() -> str:
    """The shared library whose symbols resolve to the OpenMP runtime that torch loaded."""
    return torch._C.__file__


def is_intercepted() -> bool:
    """Whether a tracer, mode or transform needs to see stock operators."""
    return bool(
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        or _dispatch_modes()
        or _function_modes()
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


def saved_tensors_are_hooked() -> bool:
    """Whether checkpointing or offloading decides what autograd keeps."""
    return _saved_tensor_hooks(True) is not None


def version_of(tensor: torch.Tensor) -> int:
    return tensor._version


_HOOKS = ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")


def has_hooks(module: torch.nn.Module) -> bool:
    own, shared = vars(module), vars(torch.nn.modules.module)
    return any(own.get(f"_{kind}", True) or shared.get(f"_global_{kind}") for kind in _HOOKS)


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
