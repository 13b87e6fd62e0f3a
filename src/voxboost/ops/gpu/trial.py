"""A kernel earns its place on the user's device: at first use it is compared with stock, and both are timed."""

import contextlib
import functools
import hashlib
import importlib.metadata
import importlib.util
import json
import threading
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from voxboost.core import devices, disk_cache, recorder
from voxboost.core.messages import cause
from voxboost.ops import autocast
from voxboost.ops.checks import Declined
from voxboost.pending import history

Run = Callable[..., Any]  # of the operands. It changes no state, and gives a tensor or a tuple that starts with one.
Operands = Sequence[torch.Tensor | None]
_Results = tuple[Sequence[torch.Tensor], Sequence[torch.Tensor]]  # outputs and gradients

_TOLERANCES = {torch.float32: 5e-3, torch.float16: 2e-2, torch.bfloat16: 5e-2}  # float32 may be TensorFloat-32
_UNEQUAL_INTEGERS = 1e-3  # labels at a near tie
_ROUNDS, _CALLS = 3, 3


class Verdict(NamedTuple):
    winner: str | None  # None for stock
    reason: str


verdicts: dict[Hashable, Verdict] = {}
_warned: set[str] = set()
_trying = threading.Lock()


def choose(name: str, details: Hashable, candidates: Mapping[str, Run], stock: Run, operands: Operands) -> Run:
    """The candidate to run. Calls whose operands are within a factor of two in size share a verdict."""
    device = next(each.device for each in operands if each is not None)
    sizes = tuple(
        each is not None and (each.dtype, each.numel().bit_length(), history.needs_gradient(each)) for each in operands
    )
    key = name, details, sizes, autocast.dtype(device.type), device
    if torch.are_deterministic_algorithms_enabled():
        raise Declined("in deterministic mode, no timing may decide what runs")
    if key not in verdicts:
        if is_capturing(device):
            raise Declined("no trial can run while a CUDA graph is captured")
        with _trying, _without_cast_cache():
            try:
                verdicts[key] = _decide(name, _cache_entry(key[:-1], device), candidates, stock, operands)
            except torch.OutOfMemoryError:
                verdicts[key] = Verdict(None, "there was no memory for a trial")
    winner, reason = verdicts[key]
    if winner is None or winner not in candidates:
        raise Declined(reason)
    if step := recorder.open_step():
        step.method = f"{winner} ({reason})"
    return candidates[winner]


def triton(run: Run) -> dict[str, Run]:
    """As the only candidate, if Triton is installed."""
    if not _has_triton():
        raise Declined("Triton is not installed")
    return {"Triton": run}


@functools.cache
def _has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


@contextlib.contextmanager
def _without_cast_cache() -> Iterator[None]:
    """Autocast would keep every run's operands alive."""
    before = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(before)


def _cache_entry(key: Hashable, device: torch.device) -> str:
    return repr((key, torch.cuda.get_device_name(device) if device.type == "cuda" else device.type, _versions()))


@functools.cache
def _versions() -> tuple[Any, ...]:
    package = Path(__file__).parents[2]
    sources = b"".join(
        file.read_bytes() for folder in ("cuda", "ops/gpu") for file in sorted((package / folder).glob("*.py"))
    )
    tritons = [each.version for each in importlib.metadata.distributions(name="triton")]
    return (
        str(torch.__version__),
        torch.version.cuda,
        torch.backends.cudnn.version(),
        tritons,
        hashlib.sha256(sources).hexdigest(),
    )


def _decide(name: str, entry: str, candidates: Mapping[str, Run], stock: Run, operands: Operands) -> Verdict:
    if found := disk_cache.read(entry):
        stored = Verdict(*json.loads(found))
        # What built in another process may not build in this one.
        failure = _failure(name, stored.winner, candidates[stored.winner], operands) if stored.winner else None
        return Verdict(None, failure) if failure else stored
    expected = _expected(stock, operands)
    failures = {label: _failure(name, label, candidate, operands, expected) for label, candidate in candidates.items()}
    del expected
    if not (times := {label: _time(candidates[label], operands) for label, failure in failures.items() if not failure}):
        return Verdict(None, str(failures.popitem()[1]))
    best, stocks = min(times, key=times.__getitem__), _time(stock, operands)
    verdict = Verdict(best if times[best] < stocks else None, f"trial: {stocks / times[best]:.2f}× stock's speed")
    if len(times) == len(candidates):  # a failure may be this process's alone
        disk_cache.write(entry, json.dumps(verdict).encode())
    return verdict


def _expected(stock: Run, operands: Operands) -> _Results:
    try:
        expected = _results(stock, operands)
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, ValueError) as error:
        raise Declined("arguments that stock rejects") from error
    if not all(each.isfinite().all() for group in expected for each in group):
        raise Declined("values that are not finite would prove nothing in a trial")
    return expected


def _failure(name: str, label: str, candidate: Run, operands: Operands, expected: _Results = ((), ())) -> str | None:
    """Warns once for each operator. A candidate may give more outputs than stock does."""
    try:
        if all(all(map(_agrees, *pair)) for pair in zip(_results(candidate, operands), expected, strict=True)):
            return None
        failure = "disagreed with PyTorch"
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        failure = f"failed to build or run ({cause(error)[:200]})"
    if name not in _warned:
        _warned.add(name)
        warnings.warn(f"voxboost is not using its {label} {name}: it {failure}", RuntimeWarning, stacklevel=2)
    return f"our kernel {failure}"


def _results(run: Run, operands: Operands) -> _Results:
    """The outputs, and the gradients that this call needs. The caller's graph and checkpoints see none of it."""
    own = [each if each is None else each.detach().requires_grad_(history.needs_gradient(each)) for each in operands]
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved):
        result = run(*own)
    outputs = [result] if isinstance(result, torch.Tensor) else list(result)
    if not outputs[0].requires_grad:
        return outputs, []
    sources = [each for each in own if each is not None and each.requires_grad]
    return [each.detach() for each in outputs], torch.autograd.grad(outputs[0], sources, _gradient_for(outputs[0]))


def _gradient_for(y: torch.Tensor) -> torch.Tensor:
    """Made without random state, and small enough that float16 can hold its sums over a volume."""
    waves = [
        torch.arange(size, device=y.device, dtype=torch.float32).add(axis + 1).square().sin()
        for axis, size in enumerate(y.shape)
    ]
    *outer, last = (wave.view(-1, *[1] * (y.dim() - 1 - axis)) for axis, wave in enumerate(waves))
    return torch.add(
        sum(outer, torch.zeros_like(last[:1])).to(y.dtype), last.to(y.dtype), out=torch.empty_like(y.detach())
    ).mul_(2**-10)


def _agrees(ours: torch.Tensor, theirs: torch.Tensor) -> bool:
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        return False
    if not ours.is_floating_point():
        return bool((ours != theirs).sum() <= _UNEQUAL_INTEGERS * ours.numel())
    error, scale = (torch.linalg.vector_norm(each, dtype=torch.float32) for each in (ours - theirs, theirs))
    return bool(error <= _TOLERANCES[autocast.dtype(ours.device.type) or ours.dtype] * scale)


def _time(run: Run, operands: Operands) -> float:
    device = next(each.device for each in operands if each is not None)
    return min(devices.seconds(lambda: _results(run, operands), device, _CALLS) for _ in range(_ROUNDS))
