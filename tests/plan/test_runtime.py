"""The native loop, on a routine that only counts."""

import os
import signal
import sys
from array import array

import pytest
from support import python

from voxboost.jit.builder import Builder
from voxboost.jit.routine import Routine
from voxboost.jit.values import Table, Value
from voxboost.plan import threads
from voxboost.runtime import executable, team
from voxboost.runtime.executable import FIRST_GIVEN_BLOCK, NUMBERS, Executable, Instruction, Stopped
from voxboost.runtime.loop import IF_CLEAR, IF_SET


@Routine
def add_neighbour(k: Builder, factor: int, cells: Table, count: Value) -> None:
    """Each task reads what another task of the step before wrote."""
    for task in k.tasks():
        k.address(cells[1], "int64")[task] = k.address(cells[0], "int64")[(task + 1) % count] * factor + 1


def step(number, count, workers=1, factor=1, **options):
    cells = [(FIRST_GIVEN_BLOCK, 8 * count * ((number + side) % 2)) for side in (0, 1)]
    return Instruction(
        add_neighbour, factor, range(count), threads=workers, arguments=[cells, (NUMBERS, count)], **options
    )


def run(steps, count, openmp=None, flag=0):
    cells, flags = array("q", [0] * 2 * count), array("q", [flag])
    Executable(steps, openmp).run([cells.buffer_info()[0], flags.buffer_info()[0]])
    return cells


@pytest.mark.parametrize("has_openmp", [False, True])
def test_each_step_waits_for_the_last_with_far_more_threads_than_cores(has_openmp):
    crowd = 4 * os.cpu_count()
    steps = [step(number, 97, workers=(crowd, 1, 2)[number % 3]) for number in range(2000)]
    assert set(run(steps, 97, threads.openmp() if has_openmp else None)[:97]) == {2000}


def test_a_thread_that_never_comes_holds_nobody_up(monkeypatch):
    monkeypatch.setattr(team, "run", lambda function, frame, *_: function.call(frame))
    assert set(run([step(number, 50, workers=8) for number in range(10)], 50)[:50]) == {10}


@pytest.mark.parametrize("flag", [0, 1])
def test_a_flag_picks_the_steps_and_only_those_are_compiled(flag):
    rare, where = 1000 + flag, (FIRST_GIVEN_BLOCK + 1, 0)
    steps = [step(0, 3), step(1, 3, when=IF_CLEAR, flag=where), step(1, 3, factor=rare, when=IF_SET, flag=where)]
    assert run(steps, 3, flag=flag)[0] == (rare + 1 if flag else 2)
    assert (rare in add_neighbour._functions) == bool(flag)


def test_a_step_without_a_routine_stops_the_run():
    steps = [step(0, 3), Instruction(None, when=IF_SET, flag=(FIRST_GIVEN_BLOCK + 1, 0)), step(1, 3)]
    assert run(steps, 3)[0] == 2
    with pytest.raises(Stopped):
        run(steps, 3, flag=1)


def test_ctrl_c_gets_through_in_the_middle_of_one_long_launch(monkeypatch):
    long = step(0, 1000, work=100 * executable._LONGEST_STRETCH)
    assert set(run([long], 1000)[1000:]) == {1}
    cells, start = array("q", [0] * 2000), team.run
    monkeypatch.setattr(team, "run", lambda *arguments: (start(*arguments), signal.raise_signal(signal.SIGINT)))
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            Executable([long], None).run([cells.buffer_info()[0]])
    finally:
        signal.signal(signal.SIGINT, before)
    assert sum(cells) == 10


def test_short_launches_share_one_parallel_region(monkeypatch):
    regions, start = [], team.run
    monkeypatch.setattr(team, "run", lambda *arguments: (regions.append(arguments[2]), start(*arguments)))
    run([step(number, 9, workers=1 + number % 3) for number in range(300)], 9)
    assert regions == [3]


@pytest.mark.skipif(sys.platform != "linux", reason="the other systems' runs are short of time")
def test_it_imports_no_torch():
    code = "import sys; from voxboost.runtime.executable import *; Executable([], None).run([])"
    assert python("-c", f"{code}; print('torch' in sys.modules)").strip() == "False"
