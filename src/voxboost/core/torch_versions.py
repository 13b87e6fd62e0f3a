"""Every use of a private torch API, each with a safe answer for versions that lack it."""

import contextlib
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.fx._pytree as fx_pytree
import torch.utils._pytree as pytree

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
_has_storage = _private("_C._has_storage", lambda _: False)

NATIVE_OPERATOR_MODULES = ("torch._C._nn", "torch._C._linalg", "torch._C._fft", "torch._C._special")


def extension_path() -> str:
    """The shared library whose symbols resolve to the OpenMP runtime that torch loaded."""
    return torch._C.__file__


def is_intercepted() -> bool:
    """Whether a tracer, mode or transform needs to see stock operators."""
    return bool(
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()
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


_HOOKS = ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")


def has_hooks(module: torch.nn.Module) -> bool:
    own, shared = vars(module), vars(torch.nn.modules.module)
    return any(own.get(f"_{kind}", True) or shared.get(f"_global_{kind}") for kind in _HOOKS)


def has_users_hooks(exported: torch.nn.Module) -> bool:
    """Beyond those with which `torch.export` checks a call."""
    hooks = [*exported._forward_pre_hooks.values(), *exported._forward_hooks.values()]
    return not all(str(getattr(hook, "__module__", "")).startswith("torch.export") for hook in hooks)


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


def flatten(tree: Any) -> tuple[list[Any], Any]:
    """The leaves of nested containers, and the structure that `unflatten` needs."""
    return pytree.tree_flatten(tree)


def unflatten(leaves: list[Any], structure: Any) -> Any:
    return pytree.tree_unflatten(leaves, structure)


def schema_of(target: Any) -> Any:
    """Of an operator's overload, or None for anything else."""
    return target._schema if isinstance(target, torch._ops.OpOverload) else None


def is_operator_packet(target: Any) -> bool:
    return isinstance(target, torch._ops.OpOverloadPacket)


def is_higher_order(target: Any) -> bool:
    return isinstance(target, torch._ops.HigherOrderOperator)


def example_size(size: int | torch.SymInt) -> int | None:
    """A symbolic size's value when it was traced. Asking `int` for it would freeze it."""
    return size if isinstance(size, int) else getattr(size.node, "hint", None)


def trace_with_fake_tensors(function: Callable[..., Any], *tensors: torch.Tensor) -> torch.fx.GraphModule:
    """Records operators before they are decomposed, without computing them."""
    from torch.fx.experimental.proxy_tensor import make_fx

    return make_fx(function, tracing_mode="fake", _allow_non_fake_inputs=True, pre_dispatch=True)(*tensors)


def is_compiled(module: torch.nn.Module) -> bool:
    return "_orig_mod" in vars(module)["_modules"] or vars(module).get("_compiled_call_impl") is not None


def is_exported(module: object) -> bool:
    """Whether this is what `ExportedProgram.module()` returns."""
    if not isinstance(module, torch.fx.GraphModule) or "_in_spec" not in vars(module):
        return False
    return any(schema_of(node.target) and "val" in node.meta for node in module.graph.nodes)


def exported_inputs(module: torch.fx.GraphModule, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The values of an exported module's placeholders, once its own hooks have checked the call."""
    for key, hook in module._forward_pre_hooks.items():
        if key in module._forward_pre_hooks_with_kwargs:
            hook(module, args, kwargs)
    structure: Any = module._in_spec
    positional, named = pytree.tree_unflatten([None] * structure.num_leaves, structure)
    given = inspect.signature(module.forward).bind(*args, **kwargs).arguments
    ordered = list(given.values())
    return fx_pytree.tree_flatten_spec((ordered[: len(positional)], {name: given[name] for name in named}), structure)


def let_dynamo_trace_jit_isinstance() -> None:
    general = _private("_jit_internal._isinstance", isinstance)

    def traceable(obj: Any, target_type: Any) -> bool:
        return isinstance(obj, target_type) if target_type is torch.Tensor else general(obj, target_type)

    with contextlib.suppress(ImportError, AttributeError, TypeError, ValueError):  # the graph then breaks, as before
        from torch._dynamo import trace_rules

        rules = trace_rules.get_torch_obj_rule_map()
        if rules.get(torch.jit.isinstance) is trace_rules.SkipFunctionVariable:
            del rules[torch.jit.isinstance]
        torch.compiler.substitute_in_graph(torch.jit.isinstance)(traceable)


def mps_folds_batch_norm() -> bool:
    """Whether torch itself runs a 5D batch norm, and so an instance norm, as a 4D one on MPS."""
    return tuple(map(int, torch.__version__.split(".")[:2])) >= (2, 13)


def tensor_without_data(kind: Any, shape: Sequence[int], like: torch.Tensor, requires_grad: bool) -> Any:
    return kind._make_wrapper_subclass(kind, shape, dtype=like.dtype, device=like.device, requires_grad=requires_grad)


def without_subclass_handling() -> contextlib.AbstractContextManager[Any]:
    return torch._C.DisableTorchFunctionSubclass()
