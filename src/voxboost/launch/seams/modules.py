"""Hooks the call of every `torch.nn.Module`. No module changes, so nothing that is saved can name voxboost."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

from voxboost.core import kinds, ledger, torch_versions
from voxboost.core.messages import cause
from voxboost.core.settings import Settings
from voxboost.launch.seams.patching import Patch

Call = Callable[..., Any]  # takes a module, and then its arguments


def install(torch: Any, settings: Settings) -> Callable[[], None]:
    if tuple(map(int, torch.__version__.split(".")[:2])) < (2, 6):
        raise ValueError(f"it needs torch 2.6, not {torch.__version__}")
    patch = Patch(torch.nn.Module, "__call__")
    stock, is_compiling, dynamo_callback = patch.stock, torch.compiler.is_compiling, torch_versions.dynamo_callback
    router = _Router(stock, settings)

    @functools.wraps(stock)
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or dynamo_callback() or not patch.is_on:
            return stock(self, *args, **kwargs)
        return (router.calls.get(id(self)) or router.meet(self))(self, *args, **kwargs)

    torch_versions.hide_from_dynamo(call)
    ledger.note(ledger.TORCH, "imported")
    return patch.apply(call)


class _Router:
    """Decides, at a model's first call, how it and each of its parts are to be called."""

    def __init__(self, stock: Call, settings: Settings) -> None:
        self._stock, self._settings = stock, settings
        self.calls: dict[int, Call] = {}  # by each module's id
        self._careful: set[int] = set()  # those that have been part of a model that Winograd would harm
        self._has_met_volumes = False  # until then, no kernel's code is even imported

    def meet(self, model: Any) -> Call:
        try:
            chosen = self._choose(model)
        except Exception as error:  # a module can be anything, and the program must go on
            ledger.warn(f"leaves {kinds.name_of(model)} as it is: {cause(error)}")
            chosen = [(model, self._stock)]
        for module, call in chosen:
            if id(module) not in self.calls:
                weakref.finalize(module, self._forget, id(module)).atexit = False
            self.calls[id(module)] = call
        return self.calls[id(model)]

    def _choose(self, model: Any) -> list[tuple[Any, Call]]:
        parts = list(model.modules())
        self._has_met_volumes |= (has_volumes := any(map(kinds.is_volume_layer, parts)))
        if not self._has_met_volumes:
            return [(part, self._stock) for part in parts]
        from voxboost.launch.seams import entering

        if has_volumes and (kinds.uses_pooling_indices(model) or not self._careful.isdisjoint(map(id, parts))):
            self._careful.update(map(id, parts))
        direct = self._settings.minding_ties(kinds.index_pools(model))
        return [
            (part, entering.call_for(part, self._stock, direct if id(part) in self._careful else self._settings))
            for part in parts
        ]

    def _forget(self, identity: int) -> None:
        self.calls.pop(identity, None)
        self._careful.discard(identity)
