"""A step that hands pages back to the system, so that a plan's peak is what it needs at any one time."""

import ctypes
import mmap
import sys

from voxboost.jit.builder import Builder
from voxboost.jit.routine import Routine
from voxboost.jit.values import Value
from voxboost.plan import allocation
from voxboost.plan.buffers import Buffer
from voxboost.plan.draft import Context, Launch

IS_POSSIBLE = sys.platform == "linux"
LEAST_BYTES = 8 << 20
LEAST_SLOT_BYTES = 32 << 20  # the allocator keeps a smaller one's pages for its next use


@Routine
def _release(k: Builder, page: int, start: Value, length: Value, madvise: Value, advice: Value) -> None:
    first, stop = (start + page - 1) // page * page, (start + length) // page * page
    with k.when(first < stop):
        k.call(madvise, first, stop - first, advice)


def launch(memory: Buffer) -> Launch:
    """The values in its whole huge pages are lost."""
    assert sys.platform == "linux"
    madvise = ctypes.cast(allocation.madvise, ctypes.c_void_p).value
    arguments = {"start": memory, "length": memory.nbytes, "madvise": madvise, "advice": mmap.MADV_DONTNEED}
    return Launch(_release, allocation.HUGE_PAGE, 1, 0, 0, arguments, Context())
