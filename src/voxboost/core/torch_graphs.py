"""Private torch APIs for tracers, graphs and nested arguments."""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.fx._pytree as fx_pytree
import torch.utils._pytree as pytree

_INNER_COMPILERS = ("_torchdynamo_orig_backend", "_torchdynamo_orig_callable")  # by the version of torch


def has_users_hooks(exported: torch.nn.Module) -> bool:
    """Beyond those with which `torch.export` checks a call."""
    hooks = [*exported._forward_pre_hooks.values(), *exported._forward_hooks.values()]
    return not all(str(getattr(hook, "__module__", "")).startswith("torch.export") for hook in hooks)


def flatten(tree: Any) -> tuple[list[Any], Any]:
    """The leaves of nested containers, and the structure that `unflatten` needs."""
    return pytree.tree_flatten(tree)


def unflatten(leaves: list[Any], structure: Any) -> Any:
    return pytree.tree_unflatten(leaves, structure)


def with_copied_tensors(tree: Any) -> Any:
    return pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.clone(), tree)


def schema_of(target: Any) -> Any:
    """Of an operator's overload, or None for anything else."""
    return target._schema if isinstance(target, torch._ops.OpOverload) else None


def is_operator_packet(target: Any) -> bool:
    return isinstance(target, torch._ops.OpOverloadPacket)


def is_higher_order(target: Any) -> bool:
    return isinstance(target, torch._ops.HigherOrderOperator)


def overload_with(signature: str) -> Any:
    """The operator whose schema is written so, or None."""
    namespace, _, rest = signature.partition("(")[0].partition("::")
    name, _, overload = rest.partition(".")
    try:
        found = getattr(getattr(getattr(torch.ops, namespace), name), overload or "default")
    except (AttributeError, RuntimeError):
        return None
    return found if schema_of(found) and str(found._schema) == signature else None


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


def wrap_what_is_compiled_for(back_end: Callable[..., Any], wrap: Callable[..., Any]) -> None:
    """From now on, `torch.compile` with this back end gives `wrap(compiled, original, options)`."""
    from torch._dynamo.eval_frame import OptimizeContext

    stock_call = OptimizeContext.__call__

    def call(context: Any, original: Any) -> Any:
        compiled, compiler = stock_call(context, original), context.callback
        while inner := next(filter(None, (getattr(compiler, name, None) for name in _INNER_COMPILERS)), None):
            compiler = inner
        if getattr(compiler, "compiler_fn", None) is not back_end or not inspect.isfunction(compiled):
            return compiled
        return wrap(compiled, original, compiler.kwargs.get("options", {}))

    OptimizeContext.__call__ = call  # type: ignore[method-assign, assignment]


def module_behind(function: Any) -> torch.nn.Module | None:
    """Of a bound method, or of the wrapper in which Dynamo calls a module."""
    owner = getattr(function, "__self__", None) or getattr(function, "__wrapped__", None)
    return owner if isinstance(owner, torch.nn.Module) else None


def let_dynamo_trace_jit_isinstance() -> None:
    def traceable(obj: Any, target_type: Any) -> bool:
        return (
            isinstance(obj, target_type)
            if target_type is torch.Tensor
            else torch._jit_internal._isinstance(obj, target_type)
        )

    with contextlib.suppress(ImportError, AttributeError, TypeError, ValueError):  # the graph then breaks
        from torch._dynamo import trace_rules

        rules = trace_rules.get_torch_obj_rule_map()
        if rules.get(torch.jit.isinstance) is trace_rules.SkipFunctionVariable:
            del rules[torch.jit.isinstance]
        torch.compiler.substitute_in_graph(torch.jit.isinstance)(traceable)
