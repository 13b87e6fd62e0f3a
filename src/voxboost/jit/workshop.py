"""Compiles many kernels at once. llvmlite lets one thread into LLVM at a time, so the others each drive a process."""

import contextlib
import pickle
import queue
import subprocess
import sys
import threading
from collections.abc import Callable
from pathlib import Path

from voxboost.jit import compiler
from voxboost.jit.machine import KernelUnavailable, Machine

Compile = Callable[[str], bytes | None]  # from IR to an object file. A failure shows again when the kernel is needed.

_SERVE = "import sys; sys.path[:] = sys.argv[1:]; from voxboost.jit.workshop import serve; serve()"


class Workshop:
    """Takes orders until it is closed. Compilers start only as orders come."""

    def __init__(self, target: Machine) -> None:
        # In an application that embeds Python, the executable is that application.
        is_python = Path(sys.executable or "").name.lower().startswith("python") and not hasattr(sys, "frozen")
        self._target, self._has_helpers = target, is_python
        self._orders: queue.SimpleQueue[tuple[str, Callable[[bytes], None]] | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._is_cancelled = False

    def order(self, ir: str, deliver: Callable[[bytes], None], compilers: int) -> None:
        """`compilers` is how many may be at work from now on."""
        self._orders.put((ir, deliver))
        if len(self._threads) < (compilers if self._has_helpers else 1):
            work = self._work_through_a_process if self._threads else self._work_here
            self._threads.append(threading.Thread(target=work, name="voxboost-compiler"))
            self._threads[-1].start()

    def close(self, cancel: bool) -> None:
        for _ in self._threads:
            self._orders.put(None)
        try:
            self._is_cancelled = cancel
            for thread in self._threads:
                thread.join()
        finally:
            self._is_cancelled = True  # by Ctrl-C

    def _work(self, compile_one: Compile) -> None:
        while (order := self._orders.get()) and not self._is_cancelled:
            if image := compile_one(order[0]):
                order[1](image)

    def _work_here(self) -> None:
        self._work(lambda ir: _compiled(ir, self._target))

    def _work_through_a_process(self) -> None:
        command = [sys.executable, "-I", "-S", "-c", _SERVE, *map(str, sys.path)]
        pipe, quiet, no_window = subprocess.PIPE, subprocess.DEVNULL, getattr(subprocess, "CREATE_NO_WINDOW", 0)
        with (
            contextlib.suppress(OSError, EOFError, pickle.UnpicklingError),
            subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=quiet, creationflags=no_window) as helper,
        ):

            def compile_one(ir: str) -> bytes | None:
                assert helper.stdin and helper.stdout
                helper.stdin.write(pickle.dumps((ir, self._target)))
                helper.stdin.flush()
                return pickle.load(helper.stdout)

            try:
                self._work(compile_one)
            finally:
                helper.kill()  # a fork of ours may hold its input open


def serve() -> None:
    """A helper's whole life. It never imports torch."""
    with contextlib.suppress(EOFError):
        while True:
            sys.stdout.buffer.write(pickle.dumps(_compiled(*pickle.load(sys.stdin.buffer))))
            sys.stdout.buffer.flush()


def _compiled(ir: str, target: Machine) -> bytes | None:
    try:
        with compiler.lock:
            return compiler.compile_object(ir, target)
    except KernelUnavailable:
        return None
