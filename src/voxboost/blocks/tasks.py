"""Computes blocks on the workers, and hands each to whatever stores it."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from typing import Protocol

from voxboost.blocks import boxes, workers
from voxboost.blocks.boxes import Box
from voxboost.blocks.division import Division
from voxboost.blocks.sweeping import Finished, Job, Traits
from voxboost.blocks.workers import Report, Workers
from voxboost.core.messages import cause


class Sink(Protocol):
    def has(self, box: Box) -> bool:
        """Whether that block is stored already, as by a worker that was then lost."""

    def put(self, block: Finished) -> None: ...


@contextlib.contextmanager
def blaming(what: str) -> Iterator[None]:
    """Each library has its own errors for a damaged chunk, and none of them says where it lies."""
    try:
        yield
    except (CancelledError, ModuleNotFoundError):
        raise
    except MemoryError:
        raise ValueError(f"{what} does not fit in memory") from None
    except OSError as error:
        raise OSError(f"{what}: {error.strerror or cause(error)}") from error
    except Exception as error:
        raise ValueError(f"{what}: {cause(error)}") from error


def name_of(task: Sequence[Box]) -> str:
    return f"block {boxes.shown(task[0])}" + (f" or one of the {len(task) - 1} after it" if len(task) > 1 else "")


def traits_of(job: Job, team: Workers) -> Traits:
    return workers.result(team, job.probe, lambda share: None, "the first window")


def compute(
    job: Job, traits: Traits, blocks: Sequence[Box], sink: Sink, team: Workers, progress: Callable[[float, int], None]
) -> None:
    """`progress` gets the share that is done, and the windows in all."""
    division = Division(job, traits)
    tasks = division.tasks(blocks, team)
    windows = [sum(map(division.windows, division.runs(task))) for task in tasks]
    function, total = functools.partial(_compute, job, traits, sink), sum(windows)
    workers.results(team, function, tasks, windows, lambda share: progress(share, total), name_of)


def _compute(job: Job, traits: Traits, sink: Sink, task: Sequence[Box], report: Report) -> None:
    division = Division(job, traits)
    runs = list(division.runs([box for box in task if not sink.has(box)]))
    total, done = max(sum(map(division.windows, runs)), 1), 0

    def advance(before: int, own: int, share: float) -> None:
        report((before + own * share) / total)

    for run in runs:
        windows = division.windows(run)
        finished = job.blocks(traits, run, functools.partial(advance, done, windows))
        with contextlib.closing(finished):
            for box in run:
                with blaming(name_of([box])):
                    sink.put(next(finished))
        done += windows
