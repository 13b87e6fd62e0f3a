"""Makes the accelerated class of any module class, and swaps it in and out.

Only `__class__` changes, so parameters, buffers, hooks and `state_dict` keys stay as they are.
"""

import copy
import copyreg
import functools
import types
from collections.abc import Mapping
from typing import Any, ClassVar, SupportsIndex

import torch
from torch import nn
from torch.nn.utils import parametrize

from voxboost.core import torch_versions
from voxboost.modules import boundary, layers
from voxboost.modules.options import Options
from voxboost.modules.sequential import COMPUTING_METHODS, Sequential, is_transparent

_REPLACEMENTS: dict[type, type] = {
    next(base for base in ours.__bases__ if base.__module__.startswith("torch.")): ours
    for ours in (*layers.LAYERS, Sequential)
}


class Accelerated(nn.Module):
    """The first base of every class that we make."""

    _voxboost_stock: ClassVar[type[nn.Module]]
    _voxboost_options: ClassVar[Options]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return super().__call__(*args, **kwargs)
        layer: Any = self
        leaves = not boundary.inside_tolerant_module()
        is_simple = len(args) == 1 and not kwargs and is_transparent(self)
        if is_simple and (y := layer._voxboost_shortcut(args[0], leaves)) is not None:
            return y
        if leaves:
            return super().__call__(*args, **kwargs)
        return boundary.call_with_hooks(self, super().__call__, args, kwargs)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        reduced: Any = super().__reduce_ex__(max(int(protocol), 2))
        maker, _, *state = reduced
        if maker is not copyreg.__newobj__:  # type: ignore[attr-defined]
            return reduced
        return rebuild, (self._voxboost_stock, self._voxboost_options._asdict()), *state

    def __prepare_scriptable__(self) -> nn.Module:
        """TorchScript compiles source code, so it gets a stock twin that shares our parameters."""
        twin = _stock_twin(self)
        return getattr(twin, "__prepare_scriptable__", lambda: twin)()


def rebuild(stock: type, options: Mapping[str, bool]) -> nn.Module:
    """Pickles name this function, so it must keep its name, its module and its signature."""
    accelerated = _accelerated_class(stock, Options(**options))
    return accelerated.__new__(accelerated)


def replaced_base(module: nn.Module) -> type | None:
    """The stock class whose work we take over in this module."""
    return _replaced_base(type(module))


def _replaced_base(kind: type) -> type | None:
    base = next((base for base in kind.__mro__ if base in _REPLACEMENTS), None)
    bypassed = "_apply_instance_norm"  # which our instance norm would never call
    return base if getattr(kind, bypassed, None) is getattr(base, bypassed, None) else None


def install(module: nn.Module, options: Options) -> None:
    uninstall(module)
    _set_class(module, _accelerated_class(parametrize.type_before_parametrizations(module), options))


def uninstall(module: nn.Module) -> None:
    if isinstance(module, Accelerated):
        _set_class(module, module._voxboost_stock)


def _set_class(module: nn.Module, kind: type[nn.Module]) -> None:
    if parametrize.is_parametrized(module):  # torch needs its own subclass to stay on top
        kind = type(type(module).__name__, (kind,), dict(vars(type(module))))
    module.__class__ = kind


def _stock_twin(module: nn.Module) -> nn.Module:
    if not any(isinstance(each, Accelerated) for each in module.modules()):
        return module
    twin = object.__new__(type(module))
    vars(twin).update(vars(module))
    uninstall(twin)
    twin._modules = copy.copy(module._modules)
    for name, child in module._modules.items():
        twin._modules[name] = child if child is None else _stock_twin(child)
    return twin


@functools.cache
def _accelerated_class(stock: Any, options: Options) -> type[nn.Module]:
    base = _replaced_base(stock)
    bases = (stock,) if base is None else (_REPLACEMENTS[base],) if stock is base else (stock, _REPLACEMENTS[base])
    changed = _overrides(stock, base)
    namespace = {
        "__module__": stock.__module__,
        "__qualname__": stock.__qualname__,
        "__doc__": stock.__doc__,
        "_voxboost_stock": stock,
        "_voxboost_options": options,
        "_voxboost_is_plain": base is not None and not changed and not options.strict,
    }
    kind: Any = types.new_class(stock.__name__, (Accelerated, *bases), exec_body=lambda body: body.update(namespace))
    if options.channels_last and has_forward(stock) and (base in (None, nn.Sequential) or changed):
        kind.forward = _bounded(kind, stock, options)
    return kind


def _overrides(kind: type, base: type | None) -> bool:
    """Whether a subclass changes how `base` computes."""
    return any(getattr(kind, name, None) is not getattr(base, name, None) for name in COMPUTING_METHODS)


def has_forward(kind: Any) -> bool:
    return kind.forward is not nn.Module.forward


def _has_unguarded_hooks(module: nn.Module) -> bool:
    """Whether a hook watches a stock child, such as a sigmoid, which cannot convert for it."""
    for child in module._modules.values():
        if child is None:
            continue
        if not has_forward(type(child)):
            if _has_unguarded_hooks(child):
                return True
        elif not isinstance(child, Accelerated) and torch_versions.has_hooks(child):
            return True
    return False


def _bounded(kind: Any, stock: type[nn.Module], options: Options) -> Any:
    inner = kind.forward
    watches_children = not kind._voxboost_is_plain  # a plain Sequential minds its children's hooks itself

    @functools.wraps(stock.forward)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if torch_versions.is_intercepted():
            return inner(self, *args, **kwargs)
        strict = options.strict or (watches_children and _has_unguarded_hooks(self))
        return boundary.cross(functools.partial(inner, self), strict, args, kwargs, options.recomputes)

    return forward
