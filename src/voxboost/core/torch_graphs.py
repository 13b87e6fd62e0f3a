"""Tracers, graphs and nested arguments."""

import contextlib
import copy
import inspect
from collections.abc import Callable
from typing import Any

import torch

from voxboost.core import torch_private, torch_versions, trees
from voxboost.core.torch_bindings import faults

_Overload, _Packet = type(torch.ops.aten.relu.default), type(torch.ops.aten.relu)
_convolution = getattr(torch.ops.aten, torch_private.CONVOLUTION, None)
CONVOLUTIONS = tuple(getattr(_convolution, overload, object()) for overload in ("default", "deprecated"))
NEAREST_EXACT = torch_private.NEAREST_EXACT


def has_users_hooks(exported: torch.nn.Module) -> bool:
    """Beyond those with which `torch.export` checks a call."""
    hooks = torch_versions.forward_hooks(exported)
    return not all(str(getattr(hook, "__module__", "")).startswith("torch.export") for hook in hooks)


def flatten(tree: Any) -> tuple[list[Any], Any]:
    """The leaves of nested containers, and the structure that `unflatten` needs."""
    return torch_private.flatten(tree)


def unflatten(leaves: list[Any], structure: Any) -> Any:
    return torch_private.unflatten(leaves, structure)


def first_leaf(tree: Any) -> Any:
    return next(iter(trees.tensors_in(tree) if faults else flatten(tree)[0]), None)


def with_copied_tensors(tree: Any) -> Any:
    if faults:
        return copy.deepcopy(tree, {id(each): each.clone() for each in trees.tensors_in(tree)})
    leaves, structure = flatten(tree)
    return unflatten([each.clone() if isinstance(each, torch.Tensor) else each for each in leaves], structure)


def schema_of(target: Any) -> Any:
    """Of an operator's overload, or None for anything else."""
    return getattr(target, torch_private.SCHEMA, None) if isinstance(target, _Overload) else None


def is_operator_packet(target: Any) -> bool:
    return isinstance(target, _Packet)


def is_higher_order(target: Any) -> bool:
    return getattr(torch.ops.higher_order, target.__name__, None) is target


def overload_with(signature: str) -> Any:
    """The operator whose schema is written so, or None."""
    namespace, _, rest = signature.partition("(")[0].partition("::")
    name, _, overload = rest.partition(".")
    try:
        found = getattr(getattr(getattr(torch.ops, namespace), name), overload or "default")
    except (AttributeError, RuntimeError):
        return None
    return found if str(schema_of(found)) == signature else None


def is_compiled(module: torch.nn.Module) -> bool:
    state = vars(module)
    is_wrapper = torch_private.UNCOMPILED in state.get(torch_private.CHILDREN, ())
    return is_wrapper or state.get(torch_private.COMPILED_CALL) is not None


def is_exported(module: object) -> bool:
    """Whether this is what `ExportedProgram.module()` returns."""
    if not isinstance(module, torch.fx.GraphModule) or torch_private.INPUT_STRUCTURE not in vars(module):
        return False
    return any(hasattr(node.target, "overloadpacket") and "val" in node.meta for node in module.graph.nodes)


def exported_inputs(module: torch.fx.GraphModule, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The values of an exported module's placeholders, once its own hooks have checked the call."""
    for key, hook in getattr(module, torch_private.PRE_HOOKS).items():
        if key in getattr(module, torch_private.PRE_HOOKS_WITH_KEYWORDS):
            hook(module, args, kwargs)
    structure = getattr(module, torch_private.INPUT_STRUCTURE)
    positional, named = unflatten([None] * structure.num_leaves, structure)
    given = inspect.signature(module.forward).bind(*args, **kwargs).arguments
    ordered = list(given.values())
    return torch_private.flatten_like((ordered[: len(positional)], {name: given[name] for name in named}), structure)


def wrap_what_is_compiled_for(back_end: Callable[..., Any], wrap: Callable[..., Any]) -> None:
    """From now on, `torch.compile` with this back end gives `wrap(compiled, original, options)`."""
    context_class = torch_private.compile_context()
    if context_class is None:
        return
    stock_call = context_class.__call__

    def call(context: Any, original: Any) -> Any:
        compiled, compiler = stock_call(context, original), getattr(context, "callback", None)
        names = torch_private.INNER_COMPILERS
        while inner := next(filter(None, (getattr(compiler, name, None) for name in names)), None):
            compiler = inner
        if getattr(compiler, "compiler_fn", None) is not back_end or not inspect.isfunction(compiled):
            return compiled
        given = getattr(compiler, "kwargs", None)
        return compiled if given is None else wrap(compiled, original, given.get("options", {}))

    context_class.__call__ = call


def module_behind(function: Any) -> torch.nn.Module | None:
    """Of a bound method, or of the wrapper in which Dynamo calls a module."""
    owner = getattr(function, "__self__", None) or getattr(function, "__wrapped__", None)
    return owner if isinstance(owner, torch.nn.Module) else None


def let_dynamo_trace_jit_isinstance() -> None:
    is_instance = torch_private.script_isinstance
    rule_map, skipped = torch_private.tracing_rules()

    def traceable(obj: Any, target_type: Any) -> bool:
        return isinstance(obj, target_type) if target_type is torch.Tensor else is_instance(obj, target_type)

    if is_instance is None:
        return
    with contextlib.suppress(AttributeError, TypeError, ValueError):  # the graph then breaks
        rules = rule_map()
        if rules.get(torch.jit.isinstance) is skipped:
            del rules[torch.jit.isinstance]
        torch.compiler.substitute_in_graph(torch.jit.isinstance)(traceable)
