"""One peer, in a process of its own so that its memory, threads and allocator are its alone."""

import contextlib
import gc
import multiprocessing
import os
import re
import signal
import time
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

from voxboost.bench import workloads
from voxboost.bench.peers import PEERS, Setting
from voxboost.bench.workloads import Workload

_SAMPLES = 100_000
_SHORTEST_ROUND = 0.05  # seconds; a quicker call is repeated


class PeerFailed(RuntimeError):
    pass


class Worker:
    """The parent's handle. `ask` calls a method of `_Session` in the other process."""

    def __init__(self, peer: str, threads: int, timeout: float, environment: Mapping[str, str]) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, other_end = context.Pipe()
        self._timeout = timeout
        self._process = context.Process(target=_serve, args=(other_end, peer, threads))
        original = dict(os.environ)
        os.environ.update({**dict(PEERS[peer].environment), **environment})
        try:
            self._process.start()
        finally:
            os.environ.clear()
            os.environ.update(original)
        other_end.close()

    def ask(self, method: str, *arguments: object) -> Any:
        try:
            self._pipe.send((method, arguments))
            if not self._pipe.poll(self._timeout):
                raise PeerFailed(f"no answer in {self._timeout:g} s")
            failed, answer = self._pipe.recv()
        except (EOFError, OSError):
            raise PeerFailed("its process died, perhaps for lack of memory") from None
        if failed:
            raise PeerFailed(answer)
        return answer

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        self._pipe.close()


def _serve(pipe: Connection, peer: str, threads: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent deals with Ctrl-C
    torch.set_num_threads(threads)
    session = _Session(peer)
    with contextlib.suppress(EOFError):
        while True:
            method, arguments = pipe.recv()
            try:
                pipe.send((False, getattr(session, method)(*arguments)))
            except Exception as error:
                pipe.send((True, f"{type(error).__name__}: {error}".splitlines()[0]))


class _Session:
    def __init__(self, peer: str) -> None:
        self._peer = PEERS[peer]

    def start(self, workload: Workload, folder: Path) -> tuple[float, list[Any], Any]:
        """Sets up and calls once. Gives that call's seconds, samples of its results, and its labels."""
        torch.manual_seed(0)
        model = workload.model().train(workload.passes == "training" or not (workload.is_network or workload.is_in_zoo))
        channels_last = self._peer.channels_last and not workload.is_in_zoo
        inputs = [workload.scan()] if workload.scan else workloads.inputs(workload.shapes, channels_last)
        self._baseline = memory("VmRSS")
        forward = self._peer.prepare(Setting(workload, model, inputs, folder))
        if workload.autocast:
            forward = torch.autocast("cpu", torch.bfloat16)(forward)
        self._step = _step(workload, forward, list(model.parameters()), inputs, channels_last)
        seconds, results = self._step()
        samples = [_sample(result) for result in results]
        labels = results[0].max(1).indices.byte().numpy() if workload.scan else None
        return seconds, samples, labels

    def time(self) -> tuple[float, float, int | None]:
        """Seconds for a call after waiting and for one straight after it, and the most bytes held beyond the input.

        A virtual machine may take back the memory that a waiting process has freed, which only the first pays for.
        """
        reset_peak_memory()
        after_waiting, again = self._mean_seconds(), self._mean_seconds()
        peak = memory("VmHWM")
        held = None if peak is None or self._baseline is None else max(peak - self._baseline, 0)
        return after_waiting, again, held

    def _mean_seconds(self) -> float:
        times = [self._step()[0]]
        while sum(times) < _SHORTEST_ROUND:
            times.append(self._step()[0])
        return sum(times) / len(times)

    def finish(self) -> None:
        del self._step
        gc.collect(0)


def _step(
    workload: Workload,
    forward: Callable[..., torch.Tensor],
    parameters: Sequence[torch.Tensor],
    inputs: Sequence[torch.Tensor],
    channels_last: bool,
) -> Callable[[], tuple[float, Sequence[torch.Tensor]]]:
    """A function that does the work once, and gives its seconds and results."""
    passes, clock = workload.passes, time.perf_counter

    @torch.no_grad()
    def infer() -> tuple[float, Sequence[torch.Tensor]]:
        start = clock()
        y = forward(*inputs)
        return clock() - start, [y]

    if passes == "forward":
        return infer
    if passes == "training":
        labels = torch.randint(2, inputs[0][:, 0].shape)
        optimiser = torch.optim.SGD(parameters, lr=0.01, momentum=0.99, nesterov=True)

        def train() -> tuple[float, Sequence[torch.Tensor]]:
            start = clock()
            optimiser.zero_grad()
            loss = F.cross_entropy(forward(*inputs), labels)
            loss.backward()
            optimiser.step()
            return clock() - start, [
                loss.detach()[None],
                torch.cat([p.grad.flatten()[:1000] for p in parameters if p.grad is not None]),
            ]

        return train
    sources = [x.detach().requires_grad_() for x in inputs]
    kept = forward(*sources)
    gradient = workloads.noise(kept.shape, channels_last, seed=99)
    graph = [kept] if passes == "backward" else []

    def differentiate() -> tuple[float, Sequence[torch.Tensor]]:
        start = clock()
        y = graph[0] if graph else forward(*sources)
        if passes == "twice":  # as in a gradient penalty
            slopes = torch.autograd.grad(y, sources, gradient, create_graph=True)
            gradients = torch.autograd.grad(slopes, [*sources, parameters[0]], inputs)
            return clock() - start, [*slopes, *gradients]
        gradients = torch.autograd.grad(y, [*sources, *parameters], gradient, retain_graph=bool(graph))
        return clock() - start, [y, *gradients]

    return differentiate


def _sample(tensor: torch.Tensor) -> Any:
    generator = torch.Generator().manual_seed(0)
    count = min(tensor.numel(), _SAMPLES)
    picks = tuple(torch.randint(size, (count,), generator=generator) for size in tensor.shape)
    return tensor.detach()[picks].double().numpy()


def memory(field: str) -> int | None:
    """Linux only."""
    with contextlib.suppress(OSError):
        if found := re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text()):
            return int(found[1]) * 1024
    return None


def reset_peak_memory() -> None:
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")
