"""Runs a command so that its streams, signals and exit status are as if it had been started directly."""

import contextlib
import errno
import functools
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from voxboost.launch import inheritance

_PASSED_ON = ("SIGINT", "SIGQUIT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGALRM")
_GROUP_DELIVERY_SECONDS = 0.05  # by when a signal to the whole group has reached every member
_MOST_OPEN_FILES = 1 << 16  # the system's own limit may be "none", which macOS states as 2⁶³ − 1


def run(command: Sequence[str], environment: Mapping[str, str], if_killed: Callable[[], None]) -> int:
    """Its exit status, or minus the signal that ended it. If we are killed outright, so is it, and `if_killed` runs."""
    if sys.platform == "win32":
        return _run_in_console([shutil.which(command[0]) or command[0], *command[1:]], environment)
    numbers = {getattr(signal, name) for name in _PASSED_ON}
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)  # until we are ready to pass them on
    ignored = inheritance.ignored_signals()
    if signal.signal(signal.SIGCHLD, signal.SIG_DFL) == signal.SIG_IGN:  # which would discard the exit status
        ignored.add(signal.SIGCHLD)
    try:
        child = _start(command, environment, functools.partial(_restore_signals, ignored, mask))
    except OSError:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        raise
    with _witness(child.pid, if_killed) as if_for_us_alone:

        def pass_on(number: int, _: object) -> None:
            if number := if_for_us_alone(number):
                child.send_signal(number)

        handlers = {number: signal.signal(number, pass_on) for number in numbers}
        try:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)  # even those that the command may unblock later
            return child.wait()
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)


def _restore_signals(ignored: Iterable[int], mask: Iterable[int]) -> None:
    for number in ignored:
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _start(command: Sequence[str], environment: Mapping[str, str], prepare: Callable[[], Any]) -> subprocess.Popen[Any]:
    """The command inherits open files beyond the three streams too, as `<(…)` and `make -j` need."""
    start = functools.partial(subprocess.Popen, env=environment, close_fds=False, preexec_fn=prepare)
    try:
        return start(command)
    except OSError as error:
        if error.errno != errno.ENOEXEC:
            raise
    return start(["/bin/sh", shutil.which(command[0]) or command[0], *command[1:]])  # a script with no #! line


def _run_in_console(command: Sequence[str], environment: Mapping[str, str]) -> int:
    """Windows gives Ctrl-C to every process of a console, so we only have to outlast it."""
    child = subprocess.Popen(command, env=environment)
    while True:
        with contextlib.suppress(KeyboardInterrupt):
            return child.wait()


@contextlib.contextmanager
def _witness(child: int, if_killed: Callable[[], None]) -> Iterator[Callable[[int], int]]:
    """Ctrl-C and schedulers signal our whole group, and `kill` only us. The command must get each signal once.

    Nothing in a signal says which it was, so a third member of the group, whose signals stay blocked, is asked.
    """
    (questions, ask), (hear, answers) = os.pipe(), os.pipe()
    if not (witness := os.fork()):
        try:
            # It must not keep a reader of our output waiting.
            os.dup2(questions, 0)
            os.dup2(answers, 1)
            os.closerange(2, _MOST_OPEN_FILES)
            _answer_until_our_parent_dies()
            with contextlib.suppress(ProcessLookupError):
                os.kill(child, signal.SIGKILL)
            if_killed()
        finally:
            os._exit(0)
    os.close(answers)

    def if_for_us_alone(number: int) -> int:
        """That number, or else 0."""
        os.write(ask, bytes([number]))
        return int.from_bytes(os.read(hear, 1), "big")

    try:
        yield if_for_us_alone
    finally:
        os.kill(witness, signal.SIGKILL)
        os.waitpid(witness, 0)
        for end in (questions, ask, hear):
            os.close(end)


def _answer_until_our_parent_dies() -> None:
    while question := os.read(0, 1):
        time.sleep(_GROUP_DELIVERY_SECONDS)
        if has_arrived := question[0] in signal.sigpending():
            signal.sigwait(question)
        os.write(1, bytes(1) if has_arrived else question)


def exit_as(status: int) -> int:
    """A command that a signal ended ends us by the same signal, which is what stops a shell's loop on Ctrl-C."""
    if status >= 0 or sys.platform == "win32":
        return status
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # ours would replace the command's
    with contextlib.suppress(OSError):  # SIGKILL has no handler
        signal.signal(-status, signal.SIG_DFL)
    os.kill(os.getpid(), -status)
    return 128 - status
