"""Runs every kernel on copies of its arguments that touch a forbidden page, so a stray access crashes."""

import ctypes
import mmap

import torch

from voxboost.plan import allocation, releasing, threads
from voxboost.plan.buffers import Buffer
from voxboost.plan.plans import Plan
from voxboost.runtime.executable import FIRST_GIVEN_BLOCK, NUMBERS, Executable, Instruction, Stopped
from voxboost.runtime.loop import IF_SET

_PAGE = mmap.PAGESIZE
_NO_ACCESS = 0


def guarded_bytes(size, side):
    """Bytes that are all ones, which read as NaN, with a forbidden page hard against one end."""
    room = -(-size // _PAGE) * _PAGE
    memory = torch.frombuffer(mmap.mmap(-1, room + 2 * _PAGE), dtype=torch.uint8)
    for page in (0, room + _PAGE):
        address = ctypes.c_void_p(memory.data_ptr() + page)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(_PAGE), _NO_ACCESS) == 0
    start = _PAGE if side == "before" else _PAGE + room - size
    return memory[start : start + size].fill_(255)


def _joined(spans):
    """Buffers that overlap, as the rows of one table do, share a copy."""
    runs = []
    for start, stop in sorted(spans):
        if runs and start < runs[-1][1]:
            runs[-1][1] = max(runs[-1][1], stop)
        else:
            runs.append([start, stop])
    return runs


def _run_guarded(plan, launch, blocks, side):
    def start_of(buffer):
        block, offset = plan._address(buffer)
        return offset + (blocks[block - FIRST_GIVEN_BLOCK] if block else 0)

    step = plan._step(launch)
    flag = launch.context.flag
    if flag and bool(ctypes.c_int64.from_address(start_of(flag)).value) != (step.when == IF_SET):
        return False
    if launch.routine is None:
        raise Stopped
    spans = _joined((start_of(each), start_of(each) + each.end - each.offset) for each in launch.buffers())
    copies = [(start, stop, guarded_bytes(stop - start, side)) for start, stop in spans]
    for start, stop, copy in copies:
        ctypes.memmove(copy.data_ptr(), start, stop - start)

    def moved(argument, word):
        if isinstance(argument, list):
            return list(map(moved, argument, word))
        if not isinstance(argument, Buffer):
            return word
        at = start_of(argument)
        return next((NUMBERS, copy.data_ptr() + at - start) for start, stop, copy in copies[::-1] if start <= at)

    scratch = guarded_bytes(step.threads * step.scratch_bytes, side)
    arguments = list(map(moved, (launch.arguments[name] for name in launch.routine.kinds), step.arguments))
    step = Instruction(*step[:5], (NUMBERS, scratch.data_ptr()), step.scratch_bytes, arguments)
    Executable([step], threads.openmp()).run([])
    for start, stop, copy in copies:
        ctypes.memmove(start, copy.data_ptr(), stop - start)
    return True


def install(patch, side):
    link, allocate = Plan._link, allocation.allocate

    def keeping_launches(plan, launches):
        places = plan._places
        link(plan, launches)
        plan._places, plan.launches = places, launches

    def run(plan, blocks, origins):
        ctypes.memset(blocks[0], 255, plan.arena_bytes)
        plan._run_reporting(lambda number: _run_guarded(plan, plan.launches[number], blocks, side), origins)

    def poisoned(shape, strides, dtype):
        return allocate(shape, strides, dtype).fill_(float("nan") if dtype.is_floating_point else 127)

    patch.setattr(Plan, "_link", keeping_launches)
    patch.setattr(Plan, "_run", run)
    patch.setattr(releasing, "IS_POSSIBLE", False)
    patch.setattr(allocation, "allocate", poisoned)
