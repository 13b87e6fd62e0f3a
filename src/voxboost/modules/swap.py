"""Makes the accelerated class of any module class, and swaps it in and out.

Only `__class__` changes, so parameters, buffers, hooks and `state_dict` keys stay as they are.
"""

import copy
import copyreg
import functools
import types
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple, SupportsIndex

from torch import nn
from torch.nn.utils import parametrize

from voxboost.core import torch_private
from voxboost.core.settings import Settings
from voxboost.eager import memory
from voxboost.modules import forwards


class Options(NamedTuple):
    """Pickled models store these by name, so fields may be added but never renamed."""

    winograd: bool = True
    channels_last: bool = True
    is_watched: bool = True  # if not, the module steps out of the session around it
    precision: str = "float32"
    index_pools: int = 0
    gpu: bool = True

    @property
    def settings(self) -> Settings:
        return Settings(self.winograd, self.channels_last, self.precision, self.index_pools, self.gpu)


class Accelerated(nn.Module):
    """The first base of every class that we make."""

    _voxboost_stock: ClassVar[type[nn.Module]]
    _voxboost_options: ClassVar[Options]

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


def rebuild(stock: type, options: Mapping[str, Any]) -> nn.Module:
    """Pickles name this function, so it must keep its name, its module and its signature.

    Older ones also store `strict` and `recomputes`, which a session finds out for itself.
    """
    accelerated = _accelerated_class(
        stock, Options(**{name: options[name] for name in options.keys() & Options._fields})
    )
    return accelerated.__new__(accelerated)


def install(module: nn.Module, options: Options) -> None:
    uninstall(module)
    _set_class(module, _accelerated_class(parametrize.type_before_parametrizations(module), options))


def uninstall(module: nn.Module) -> None:
    if isinstance(module, Accelerated):
        _set_class(module, module._voxboost_stock)
        memory.forget(module)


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
    children = vars(twin)[torch_private.CHILDREN] = copy.copy(getattr(module, torch_private.CHILDREN))
    for name, child in list(children.items()):
        children[name] = child if child is None else _stock_twin(child)
    return twin


@functools.cache
def _accelerated_class(stock: Any, options: Options) -> type[nn.Module]:
    namespace = {
        "__module__": stock.__module__,
        "__qualname__": stock.__qualname__,
        "__doc__": stock.__doc__,
        "_voxboost_stock": stock,
        "_voxboost_options": options,
    }
    if forwards.has_forward(stock):
        namespace["forward"] = (
            forwards.watched(stock, options.settings) if options.is_watched else forwards.unwatched(stock)
        )
    return types.new_class(stock.__name__, (Accelerated, stock), exec_body=lambda body: body.update(namespace))
