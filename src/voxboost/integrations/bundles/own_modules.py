"""Imports a bundle's Python files privately. Nearly every bundle calls its package `scripts`."""

import builtins
import contextlib
import os
import sys
import threading
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

_lock = threading.RLock()


class OwnModules:
    """A finder for `sys.meta_path`."""

    def __init__(self, root: Path) -> None:
        self._root, self._is_visible = root, False
        self._modules: dict[str, ModuleType] = {}
        names = {path.stem for path in root.iterdir() if path.suffix == ".py" or _is_package(path)}
        self._names = names - sys.stdlib_module_names - {"monai", "numpy", "torch", "voxboost"}

    @contextlib.contextmanager
    def visible(self) -> Iterator[None]:
        """Meanwhile they hide any others of their names. The search path and working folder are put back after."""
        with _lock:
            if self._is_visible:
                yield
                return
            hidden, path, folder = self._take(), list(sys.path), os.getcwd()
            sys.modules.update(self._modules)
            sys.meta_path.insert(0, self)
            self._is_visible = True
            try:
                yield
            finally:
                self._is_visible = False
                sys.meta_path.remove(self)
                self._names |= _imported_from([each for each in sys.path if each not in path])
                self._modules = self._take()
                sys.modules.update(hidden)
                sys.path[:] = path
                os.chdir(folder)

    def _is_own(self, name: str) -> bool:
        return name.partition(".")[0] in self._names

    def _take(self) -> dict[str, ModuleType]:
        return {name: sys.modules.pop(name) for name in list(sys.modules) if self._is_own(name)}

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path or [str(self._root)]) if self._is_own(name) else None
        if spec and spec.submodule_search_locations is not None:  # or a namespace package would follow `sys.path`
            spec.submodule_search_locations = list(spec.submodule_search_locations)
        if spec and spec.origin and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(name, spec.origin, self._import)
        return spec

    def _import(self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        """The `import` statement in those files, which a function may reach long after the bundle was loaded."""
        with self.visible() if level or self._is_own(name) else contextlib.nullcontext():
            return builtins.__import__(name, globals, locals, fromlist, level)


def _is_package(path: Path) -> bool:
    """It does not look deeper, since a bundle may hold a whole data set."""
    return path.name.isidentifier() and any(any(path.glob(pattern)) for pattern in ("*.py", "*/*.py"))


def _imported_from(folders: Sequence[str]) -> set[str]:
    """The top-level modules in folders that a bundle has added to the search path."""
    specs = {name: PathFinder.find_spec(name, folders) for name in list(sys.modules) if folders and "." not in name}
    return {
        name
        for name, spec in specs.items()
        if spec and spec.origin and spec.origin == getattr(sys.modules[name], "__file__", None)
    }


class _Loader(SourceFileLoader):
    def __init__(self, name: str, path: str, importer: Any) -> None:
        super().__init__(name, path)
        self._importer = importer

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = {**vars(builtins), "__import__": self._importer}
        super().exec_module(module)

    def set_data(self, *_: Any, **__: Any) -> None:
        """Writes no bytecode into the bundle."""
