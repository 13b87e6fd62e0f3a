"""The `@Kernel` decorator: from a Python description to a cached, threaded launch."""

import contextlib
import functools
import hashlib
import inspect
import os
import struct
import threading
import time
from array import array
from collections.abc import Callable, Hashable, Iterator
from pathlib import Path
from typing import Any

import torch

from voxboost.core import disk_cache, recorder, torch_versions
from voxboost.core.arithmetic import round_up
from voxboost.jit import buffers, compiler, frame, machine, threads
from voxboost.jit.builder import Builder
from voxboost.jit.machine import CACHE_LINE, Machine

_SMALLEST_SHARED_WORK = 1 << 14  # elements; below it, waking a thread costs more than it saves
_MOST_COMPILERS = 8
_LONGEST_REHEARSAL = 3.0  # seconds, after which it is mostly running operators that are not ours


class _Rehearsal(threading.local):
    order: "Callable[[Kernel, Hashable], None] | None" = None


_rehearsal = _Rehearsal()
_compiled_ahead: dict[str, bytes] = {}  # until they are loaded, since the disk cache may be read-only


def address(memory: torch.Tensor | array | None) -> int:
    return 0 if memory is None else memory.buffer_info()[0] if isinstance(memory, array) else memory.data_ptr()


_WORD_OF: dict[str, Callable[[Any], float]] = {"Pointer": address, "Table": address, "Real": float, "Value": int}


class Kernel:
    """Wraps `describe(builder, spec, *arguments)`.

    `spec` is compiled in, and its repr must identify it. The arguments are passed at run time, and
    their annotations give their kinds: Pointer (a tensor or None), Table (an int64 array), Real or Value.
    """

    def __init__(self, describe: Callable[..., None]) -> None:
        self._describe = describe
        self.name = f"{describe.__module__}.{describe.__name__}"
        self.short_name = self.name.removeprefix("voxboost.cpu.").replace("._", ".")
        parameters = list(inspect.signature(describe, eval_str=True).parameters.values())[2:]
        self._kinds = {parameter.name: parameter.annotation.__name__ for parameter in parameters}
        codes = "".join("d" if kind == "Real" else "q" for kind in self._kinds.values())
        self._frame = struct.Struct("q" * frame.HEADER + codes)
        self._words = [(name, _WORD_OF[kind]) for name, kind in self._kinds.items()]
        self._functions: dict[Hashable, compiler.Function] = {}

    def __call__(self, spec: Hashable, tasks: int, work: int, scratch_floats: int = 0, /, **arguments: Any) -> None:
        """Runs `tasks` tasks, which touch about `work` elements in all."""
        if _rehearsal.order:
            return _rehearsal.order(self, spec)
        function = self._functions.get(spec) or self._load(spec)
        count = 1 if work < 2 * _SMALLEST_SHARED_WORK else min(threads.count(), tasks, work // _SMALLEST_SHARED_WORK)
        scratch_bytes = round_up(4 * scratch_floats, CACHE_LINE)
        scratch = buffers.scratch("threads", count * scratch_bytes)
        values = [word(arguments[name]) for name, word in self._words]
        header = (0, count, tasks, self._frame.size // 8 + frame.COUNTER_STRIDE, scratch.data_ptr(), scratch_bytes)
        words = array("q", self._frame.pack(*header, *values) + bytes(8 * frame.COUNTER_STRIDE * (count + 1)))
        start = time.perf_counter()
        if torch_versions.is_profiling():
            with torch.profiler.record_function(f"voxboost::{self.short_name}"):
                threads.run(function, words.buffer_info()[0], count)
        else:
            threads.run(function, words.buffer_info()[0], count)
        if step := recorder.open_step():
            step.kernels.append((self.short_name, time.perf_counter() - start))

    def ir(self, spec: Hashable, target: Machine) -> str:
        builder = Builder(target.isa)
        arguments = [builder.argument(index, kind) for index, kind in enumerate(self._kinds.values())]
        self._describe(builder, spec, *arguments)
        return builder.finish()

    def compile(self, spec: Hashable, target: Machine) -> bytes:
        return compiler.compile_object(self.ir(spec, target), target)

    def _load(self, spec: Hashable) -> compiler.Function:
        with compiler.lock:
            if spec not in self._functions:
                key = _key(self.name, spec)
                image = _compiled_ahead.pop(key, None) or disk_cache.read(key)
                if image is None:
                    image = self.compile(spec, machine.host())
                    disk_cache.write(key, image)
                self._functions[spec] = compiler.Function(image, machine.host())
            return self._functions[spec]


@contextlib.contextmanager
def compiling_ahead() -> Iterator[None]:
    """Meanwhile this thread's kernels are not launched, but compiled side by side. It waits for them at the end."""
    from voxboost.jit.workshop import Workshop

    workshop = Workshop(machine.host(), min(threads.count(), _MOST_COMPILERS))
    ordered, deadline, is_complete = set(), time.perf_counter() + _LONGEST_REHEARSAL, False

    def order(kernel: Kernel, spec: Hashable) -> None:
        if time.perf_counter() > deadline:
            raise TimeoutError
        if (key := _key(kernel.name, spec)) not in ordered and disk_cache.read(key) is None:
            ordered.add(key)
            workshop.order(kernel.ir(spec, machine.host()), functools.partial(_keep, key))

    _rehearsal.order = order
    try:
        yield
        is_complete = True
    finally:
        _rehearsal.order = None
        workshop.close(cancel=not is_complete)


def is_new(network: str) -> bool:
    """Whether this is the first that the disk cache hears of it."""
    if is_unheard_of := disk_cache.read(key := _key(network)) is None:
        disk_cache.write(key, b"")
    return is_unheard_of


def _keep(key: str, image: bytes) -> None:
    _compiled_ahead[key] = image
    disk_cache.write(key, image)


def _key(*subject: Hashable) -> str:
    return repr((*subject, machine.host(), compiler.version(), _source_digest()))


@functools.cache
def _source_digest() -> str:
    """Changes whenever the code that writes kernels does, so an upgrade never meets a stale one."""
    package = Path(__file__).parent.parent
    files = sorted(file for layer in ("core", "jit", "cpu") for file in (package / layer).rglob("*.py"))
    if not files:  # a frozen application ships no sources to tell its versions apart
        return os.urandom(16).hex()
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
