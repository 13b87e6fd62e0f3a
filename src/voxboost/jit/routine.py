"""From a Python description to machine code, which is cached in memory and on disk."""

import functools
import hashlib
import inspect
import os
from collections.abc import Callable, Hashable, Iterable
from pathlib import Path

from voxboost.core import disk_cache
from voxboost.jit import compiler, frame, machine
from voxboost.jit.builder import Builder
from voxboost.jit.machine import KernelUnavailable, Machine

_MOST_COMPILERS, _LEAST_SHARED = 8, 4
_LEAST_SHARED_IR = 1 << 20  # characters; less is compiled before a helper process has started


class Routine:
    """Wraps `describe(builder, spec, *arguments)`.

    `spec` is compiled in, and its repr must identify it. The arguments are passed at run time, and
    their annotations give their kinds: Pointer, Table (int64 values), Real or Value.
    """

    def __init__(self, describe: Callable[..., None]) -> None:
        self._describe = describe
        self.name = f"{describe.__module__}.{describe.__name__}"
        self.short_name = self.name.removeprefix("voxboost.").removeprefix("cpu.").replace("._", ".")
        parameters = list(inspect.signature(describe, eval_str=True).parameters.values())[2:]
        self.kinds = {parameter.name: parameter.annotation.__name__ for parameter in parameters}
        self._functions: dict[Hashable, compiler.Function] = {}

    def function(self, spec: Hashable) -> compiler.Function:
        return self._functions.get(spec) or self._load(spec)

    def ir(self, spec: Hashable, target: Machine, symbol: str = frame.ENTRY_POINT) -> str:
        builder = Builder(target)
        arguments = [builder.argument(index, kind) for index, kind in enumerate(self.kinds.values())]
        self._describe(builder, spec, *arguments)
        return builder.finish(symbol)

    def compile(self, spec: Hashable, target: Machine) -> bytes:
        return compiler.compile_object(self.ir(spec, target), target)

    def _load(self, spec: Hashable, image: bytes | None = None) -> compiler.Function:
        with compiler.lock:
            if spec not in self._functions:
                image = image or disk_cache.read(key := _key(self, spec, machine.host()))
                if image is None:
                    image = self.compile(spec, machine.host())
                    disk_cache.write(key, image)
                self._functions[spec] = compiler.Function(image, machine.host())
            return self._functions[spec]


Specialised = tuple[Routine, Hashable]  # with its spec


def compile_together(wanted: Iterable[Specialised], threads: int) -> None:
    """Compiles and loads those that no cache has yet, side by side, if they are many."""
    unloaded = [(routine, spec) for routine, spec in dict.fromkeys(wanted) if spec not in routine._functions]
    missing = [each for each in unloaded if threads > 1 and disk_cache.read(_key(*each, machine.host())) is None]
    if len(missing) >= _LEAST_SHARED:
        for (routine, spec), image in _compiled(missing, machine.host(), frame.ENTRY_POINT, threads).items():
            routine._load(spec, image)


def object_files(wanted: Iterable[Specialised], target: Machine, symbol: str, threads: int) -> dict[Specialised, bytes]:
    """For any machine. Each defines this symbol."""
    cached = {each: disk_cache.read(_key(*each, target, symbol)) for each in wanted}
    new = _compiled([each for each, image in cached.items() if image is None], target, symbol, threads)
    if failed := [
        routine.short_name for (routine, spec), image in cached.items() if not new.get((routine, spec), image)
    ]:
        raise KernelUnavailable(f"the kernel {failed[0]} cannot be compiled for {target.triple}")
    return {each: image or new[each] for each, image in cached.items()}


def _compiled(wanted: Iterable[Specialised], target: Machine, symbol: str, threads: int) -> dict[Specialised, bytes]:
    """Side by side, and into the cache on disk. Those that fail are left out."""
    from voxboost.jit.workshop import Workshop

    workshop, ordered, is_complete = Workshop(target), 0, False
    images: dict[Specialised, bytes] = {}
    try:
        for routine, spec in wanted:
            ir = routine.ir(spec, target, symbol)
            ordered += len(ir)
            compilers = min(1 + ordered // _LEAST_SHARED_IR, threads, _MOST_COMPILERS)
            workshop.order(ir, functools.partial(images.__setitem__, (routine, spec)), compilers)
        is_complete = True
    finally:
        workshop.close(cancel=not is_complete)
    for (routine, spec), image in images.items():
        disk_cache.write(_key(routine, spec, target, symbol), image)
    return images


def _key(routine: Routine, spec: Hashable, target: Machine, symbol: str = frame.ENTRY_POINT) -> str:
    return repr((routine.name, spec, target, symbol, compiler.version(), _source_digest()))


@functools.cache
def _source_digest() -> str:
    """Changes whenever the code that writes kernels does, so an upgrade never meets a stale one."""
    package, layers = Path(__file__).parent.parent, ("core", "jit", "runtime", "plan", "cpu")
    files = sorted(file for layer in layers for file in (package / layer).rglob("*.py"))
    if not files:  # a frozen application ships no sources to tell its versions apart
        return os.urandom(16).hex()
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
