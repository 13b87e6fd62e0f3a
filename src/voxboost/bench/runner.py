"""Times a workload's peers in turn, round after round, so that a busy machine slows them all alike."""

import statistics
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from voxboost.bench.worker import PeerFailed, Worker
from voxboost.bench.workloads import OURS, Workload, with_flops

_SETTLING = 0.02  # seconds for the last peer's threads to stop spinning


@dataclass
class Timing:
    rounds: list[float] = field(default_factory=list)
    repeats: list[float] = field(default_factory=list)  # each straight after its round
    first_call: float | None = None
    peak_bytes: int | None = None
    difference: float | None = None  # the largest relative L2 distance from the first peer's results
    labels_equal: float | None = None
    error: str | None = None

    @property
    def seconds(self) -> float:
        return statistics.median(self.rounds)

    @property
    def spread(self) -> float:
        return (max(self.rounds) - min(self.rounds)) / self.seconds


@dataclass
class Result:
    workload: Workload
    timings: dict[str, Timing]
    warm_first_call: float | None = None  # ours in a new process, once the kernel cache is filled

    def seconds(self, *peers: str) -> float:
        """The time of the fastest of these. Raises KeyError if one did not run."""
        if not all(self.timings[peer].rounds for peer in peers):
            raise KeyError(peers)
        return min(self.timings[peer].seconds for peer in peers)

    def speedup(self, *peers: str, of: str = OURS) -> float:
        return self.seconds(*peers) / self.seconds(of)


@dataclass
class Runner:
    threads: int
    rounds: int
    budget: float  # seconds of rounds after which a slow peer stops
    timeout: float
    only: Sequence[str] = ()

    def run(self, workloads: Iterable[Workload]) -> Iterator[Result]:
        """Layers share their workers. Each network gets new ones, and an empty kernel cache."""
        workers: dict[str, Worker] = {}
        try:
            for workload in map(with_flops, workloads):
                with tempfile.TemporaryDirectory(prefix="voxboost-") as folder:
                    result = self._measure(workload, workers, Path(folder))
                    if workload.is_network:
                        _close(workers)
                        self._measure_warm_start(result, Path(folder))
                yield result
        finally:
            _close(workers)

    def _worker(self, peer: str, workload: Workload, folder: Path) -> Worker:
        environment = {"VOXBOOST_CACHE_DIR": str(folder)} if workload.is_network else {}
        return Worker(peer, self.threads, self.timeout, environment)

    def _measure(self, workload: Workload, workers: dict[str, Worker], folder: Path) -> Result:
        timings = {peer: Timing() for peer in workload.peers if peer == OURS or not self.only or peer in self.only}

        def ask(peer: str, method: str, *arguments: object) -> Any:
            if timings[peer].error:
                return None
            time.sleep(_SETTLING)
            try:
                return workers[peer].ask(method, *arguments)
            except PeerFailed as error:
                timings[peer] = Timing(error=str(error))
                workers.pop(peer).close()
                return None

        reference = None
        for peer, timing in timings.items():
            if peer not in workers:
                workers[peer] = self._worker(peer, workload, folder)
            if answer := ask(peer, "start", workload, folder):
                timing.first_call, *results = answer
                if reference is None:
                    reference = results
                elif peer != "memory-floor":
                    _compare(timing, results, reference)
        for _ in range(self.rounds):
            for peer, timing in timings.items():
                if sum(timing.rounds + timing.repeats) < self.budget and (answer := ask(peer, "time")):
                    timing.rounds.append(answer[0])
                    timing.repeats.append(answer[1])
                    timing.peak_bytes = answer[2]
        for peer in timings:
            ask(peer, "finish")
        return Result(workload, timings)

    def _measure_warm_start(self, result: Result, folder: Path) -> None:
        if result.timings[OURS].rounds:
            worker = self._worker(OURS, result.workload, folder)
            try:
                result.warm_first_call = worker.ask("start", result.workload, folder)[0]
            finally:
                worker.close()


def _compare(timing: Timing, results: Sequence[Any], reference: Sequence[Any]) -> None:
    import numpy

    (samples, labels), (expected_samples, expected_labels) = results, reference
    pairs = zip(samples, expected_samples, strict=True)
    timing.difference = float(numpy.max([numpy.linalg.norm(a - b) / (numpy.linalg.norm(b) or 1) for a, b in pairs]))
    if labels is not None:
        timing.labels_equal = float((labels == expected_labels).mean())


def _close(workers: dict[str, Worker]) -> None:
    while workers:
        workers.popitem()[1].close()
