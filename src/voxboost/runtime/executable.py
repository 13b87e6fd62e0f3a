"""Steps as the words that the native loop reads. They hold no address of a run, so many threads may share them."""

from array import array
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

from voxboost.core.arithmetic import ceil_div
from voxboost.jit import frame
from voxboost.jit.routine import Routine, compile_together
from voxboost.runtime import loop, team

# Blocks of memory are numbered. The first has address 0, so its offsets are plain numbers. A run brings the rest.
NUMBERS, WORKSPACE, FIRST_GIVEN_BLOCK = range(3)
Address = tuple[int, int]  # a block and an offset in bytes

# The work of one thread, in about as many cycles, after which the loop returns so that Python can handle Ctrl-C.
_LONGEST_STRETCH = 1 << 27
_LEAST_TASKS_PER_THREAD = 4  # in each part of a launch that is longer


class Instruction(NamedTuple):
    routine: Routine | None  # without one, a run that reaches this step stops
    spec: Hashable = None
    tasks: range = range(1)
    work: int = 0
    threads: int = 1
    scratch: Address = (NUMBERS, 0)
    scratch_bytes: int = 0  # for each thread
    arguments: Sequence[Address | list[Address]] = ()  # a list is passed as a table
    when: int = loop.ALWAYS
    flag: Address = (WORKSPACE, 8 * loop.KERNEL)  # an int64, which `when` tests


class _Stretch(NamedTuple):
    start: int
    stop: int
    threads: int


class Stopped(Exception):
    """The run has reached a step without a routine."""


class Executable:
    def __init__(self, steps: Sequence[Instruction], openmp: team.OpenMP | None) -> None:
        """Compiles the steps' routines, but for those that wait for a flag, which most runs never set."""
        usual = [(step.routine, step.spec) for step in steps if step.routine and step.when != loop.IF_SET]
        self._threads = max((step.threads for step in steps), default=1)
        compile_together([(loop.replay, None), *usual], self._threads)
        self._loop, self._openmp, self._words = loop.replay.function(None), openmp, array("q")
        self._functions = array("q")  # their addresses, or 0 until they are compiled
        self._numbers: dict[tuple[Routine | None, Hashable], int] = {}  # their positions there
        self._by_step: list[list[_Stretch]] = []
        self._stretches: list[_Stretch] = []
        frame_words = work = 0
        for step in steps:
            self._by_step.append([])
            for part in _parts(step):
                start = len(self._words)
                frame_words = max(frame_words, self._append(part))
                stretch, own_work = _Stretch(start, len(self._words), part.threads), part.work // part.threads
                self._by_step[-1].append(stretch)
                work += own_work
                if self._stretches and work <= _LONGEST_STRETCH:
                    before = self._stretches.pop()
                    stretch = _Stretch(before.start, stretch.stop, max(before.threads, stretch.threads))
                else:
                    work = own_work
                self._stretches.append(stretch)
        self._workspace = bytes(loop.workspace_bytes(frame_words, self._threads))

    def _append(self, step: Instruction) -> int:
        """Gives the length of its frame."""
        key = step.routine, step.spec
        if key not in self._numbers:
            self._numbers[key] = len(self._functions)
            self._functions.append(0)
        if step.routine and step.when != loop.IF_SET:
            self._functions[self._numbers[key]] = step.routine.function(step.spec).address
        words = encoded(step, self._numbers[key])
        self._words.extend(words)
        return frame_length(words)

    def run(self, addresses: Sequence[int]) -> None:
        """`addresses` are those of the given blocks."""
        run = self._runner(addresses)
        for stretch in self._stretches:
            run(stretch)

    def stepper(self, addresses: Sequence[int]) -> Callable[[int], bool]:
        """For a run that is timed: a function that takes one step, and tells whether its flag let it launch."""
        run = self._runner(addresses)
        return lambda step: sum(map(run, self._by_step[step])) > 0

    def _runner(self, addresses: Sequence[int]) -> Callable[[_Stretch], int]:
        workspace = array("q", self._workspace)
        blocks = array("q", [0, workspace.buffer_info()[0], *addresses])

        def run(stretch: _Stretch) -> int:
            workspace[loop.POSITION], workspace[loop.LAUNCHES] = stretch.start, 0
            while True:
                workspace[loop.IS_OVER] = 0
                steps, functions, bases = (each.buffer_info()[0] for each in (self._words, self._functions, blocks))
                arguments = steps, stretch.stop, functions, bases, blocks[WORKSPACE], stretch.threads
                words = array("q", [*[0] * frame.HEADER, *arguments, *team.pauses()])
                team.run(self._loop, words.buffer_info()[0], stretch.threads, self._openmp)
                if (position := workspace[loop.POSITION]) == stretch.stop:
                    return workspace[loop.LAUNCHES]
                number = self._words[position + loop.FUNCTION]
                routine, spec = list(self._numbers)[number]
                if routine is None:
                    raise Stopped
                self._functions[number] = routine.function(spec).address

        return run


def encoded(step: Instruction, function: int) -> list[int]:
    """Its words. `function` is its routine's position in the table of functions."""
    words: list[Address] = []
    tables: list[Address] = []
    for argument in step.arguments:
        if isinstance(argument, list):
            words.append((WORKSPACE, 8 * (loop.FRAME + frame.HEADER + len(step.arguments) + len(tables))))
            tables += argument
        else:
            words.append(argument)
    length = frame.HEADER + len(words) + len(tables)
    numbers = 0, step.threads, step.tasks.start, len(step.tasks), length + frame.COUNTER_STRIDE
    header = [*((NUMBERS, each) for each in numbers), step.scratch, (NUMBERS, step.scratch_bytes)]
    frame_words = [number for address in (*header, *words, *tables) for number in address]
    return [loop.HEADER + len(frame_words), function, step.when, *step.flag, *frame_words]


def frame_length(words: Sequence[int]) -> int:
    """Of an `encoded` step."""
    return (len(words) - loop.HEADER) // 2


def _parts(step: Instruction) -> Iterator[Instruction]:
    """A long launch as several, each with a run of its tasks."""
    tasks, wanted = len(step.tasks), ceil_div(step.work, step.threads * _LONGEST_STRETCH)
    count = max(min(wanted, tasks // (_LEAST_TASKS_PER_THREAD * step.threads)), 1)
    for part in range(count):
        own = step.tasks[tasks * part // count : tasks * (part + 1) // count]
        yield step if count == 1 else step._replace(tasks=own, work=step.work // count)
