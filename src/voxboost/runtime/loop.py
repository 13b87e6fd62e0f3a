"""The native loop, and the words that it reads.

One thread leads. It walks the steps, writes each one's frame, offers seats to the others and runs the kernel itself.
It then waits only for those that took a seat, so a thread that the system has paused holds nobody up.
"""

from collections.abc import Iterator
from typing import Any

from voxboost.jit import frame
from voxboost.jit.builder import Builder
from voxboost.jit.flow import Variable
from voxboost.jit.routine import Routine
from voxboost.jit.values import Index, Pointer, Table, Value

# A step begins with these words, of which FUNCTION is a position in a table of addresses.
# Then come a block and an offset for each word of its frame.
LENGTH, FUNCTION, WHEN, FLAG_BLOCK, FLAG_OFFSET = range(5)
HEADER = 5
ALWAYS, IF_SET, IF_CLEAR = range(3)

# The workspace, which the threads share. Words that different threads write are a cache line apart.
SEATS, FINISHED, IS_OVER = (line * frame.COUNTER_STRIDE for line in range(3))
POSITION, LAUNCHES, KERNEL = range(3 * frame.COUNTER_STRIDE, 3 * frame.COUNTER_STRIDE + 3)
FRAME = 4 * frame.COUNTER_STRIDE

_SPINS, _YIELDS = 1000, 1000  # tens of microseconds, and then about a millisecond, before a waiting thread sleeps


def workspace_bytes(frame_words: Any, threads: Any) -> Any:
    """For frames of up to that many words. The numbers may be known only at run time."""
    return 8 * (FRAME + frame_words + frame.COUNTER_STRIDE * (threads + 1))


@Routine
def replay(
    k: Builder,
    spec: None,
    steps: Table,
    stop: Value,
    functions: Table,
    blocks: Table,
    workspace: Value,
    threads: Value,
    yielding: Value,
    sleeping: Value,
) -> None:
    """From the step at the workspace's POSITION to `stop`. A step whose function's address is 0 ends it there instead.

    No step takes more than `threads` threads.
    """
    shared = k.address(workspace, "int64")
    own_frame, frame_address = shared + FRAME, workspace + 8 * FRAME

    def waiting(word: Pointer, expected: Index) -> Iterator[Variable]:
        """Loops until the word has the expected value. A body that finds work resets the count of idle rounds."""
        rounds, is_done = k.variable(0), k.variable(0)
        for _ in k.until(is_done, 1):
            yield rounds
            is_done.value = word.acquire().equals(expected).choose(1, 0)
            rounds.value = (is_done.value > 0).choose(0, rounds.value + 1)
            k.relax()
            with k.when(rounds.value > _SPINS):
                k.call((rounds.value > _SPINS + _YIELDS).choose(sleeping, yielding), 1)

    def launch(step: Pointer, function: Value) -> None:
        for word in k.range((step[LENGTH] - HEADER) // 2):
            own_frame[word] = blocks[step[HEADER + 2 * word]] + step[HEADER + 2 * word + 1]
        own_frame[frame.THREADS] = own_frame[frame.THREADS].minimum(threads)
        helpers = own_frame[frame.THREADS] - 1
        for thread in k.range(helpers + 1):
            own_frame[own_frame[frame.COUNTERS] + thread * frame.COUNTER_STRIDE] = 0
        shared[KERNEL], shared[LAUNCHES] = function, shared[LAUNCHES] + 1
        with k.when(helpers > 0):
            (shared + FINISHED).update("xchg", 0)
            (shared + SEATS).update("xchg", helpers)
        k.call(function, frame_address)
        with k.when(helpers > 0):
            untaken = (shared + SEATS).update("xchg", 0).maximum(0)
            for _ in waiting(shared + FINISHED, helpers - untaken):
                pass

    with k.when(k.thread.equals(0)):
        position = k.variable(shared[POSITION])
        shared[POSITION] = stop
        for current in k.until(position, stop):
            step = steps + current
            position.value = current + step[LENGTH]
            is_set = ~k.address(blocks[step[FLAG_BLOCK]] + step[FLAG_OFFSET], "int64")[0].equals(0)
            with k.when(~step[WHEN].equals(is_set.choose(IF_CLEAR, IF_SET))):
                function = functions[step[FUNCTION]]
                with k.when(function.equals(0)):
                    shared[POSITION], position.value = current, stop
                with k.when(~function.equals(0)):
                    launch(step, function)
        (shared + IS_OVER).update("xchg", 1)
    with k.when(k.thread > 0):
        for idle_rounds in waiting(shared + IS_OVER, 1):
            with k.when((shared + SEATS).acquire() > 0), k.when((shared + SEATS).update("add", -1) > 0):
                k.call(shared[KERNEL], frame_address)
                (shared + FINISHED).update("add", 1)
                idle_rounds.value = 0
