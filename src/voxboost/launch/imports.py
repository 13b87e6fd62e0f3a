"""Calls a function right after a module is imported, and so before anything can take a name from it."""

from __future__ import annotations

import sys

TYPE_CHECKING = False  # `typing` would slow the start of every process in a run
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import ModuleType
    from typing import Any


class Watcher:
    """A finder that finds nothing itself."""

    def __init__(self, names: tuple[str, ...], notify: Callable[[str, ModuleType], None]) -> None:
        self._names, self._notify = names, notify
        self._finding: set[str] = set()  # another finder may ask all the others, as we do

    def start(self) -> None:
        sys.meta_path.insert(0, self)
        for name in self._names:
            if module := sys.modules.get(name):
                self._notify(name, module)

    def stop(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in self._names or name in self._finding:
            return None
        self._finding.add(name)
        try:
            finders = [each for each in sys.meta_path if hasattr(each, "find_spec")]
            spec: Any = next(filter(None, (each.find_spec(name, path, target) for each in finders)), None)
        finally:
            self._finding.discard(name)
        if spec and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec.loader, self._notify)
        return spec


class _Loader:
    def __init__(self, own: Any, notify: Callable[[str, ModuleType], None]) -> None:
        self._own, self._notify = own, notify

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_own"), name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._own  # the module keeps no trace of us
        self._own.exec_module(module)
        self._notify(module.__spec__.name, module)
