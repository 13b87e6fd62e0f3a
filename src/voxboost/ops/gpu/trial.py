"""A kernel earns its place on the user's device: at first use it is compared with stock, and both are timed."""

import functools
import hashlib
import importlib.metadata
import importlib.util
import json
import threading
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from voxboost.core import devices, disk_cache, timeline
from voxboost.core.messages import cause
from voxboost.ops import dispatch
from voxboost.ops.dispatch import Declined

Run = Callable[..., Any]  # of the operands. It changes no state, and gives a tensor or a tuple that starts with one.
Operands = Sequence[torch.Tensor | None]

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
        each is not None and (each.dtype, each.numel().bit_length(), dispatch.needs_gradient(each)) for each in operands
    )
    key = name, details, sizes, dispatch.autocast_dtype(device.type), device
    if torch.are_deterministic_algorithms_enabled():
        raise Declined("in deterministic mode, no timing may decide what runs")
    if key not in verdicts:
        if is_capturing(device):
            raise Declined("no trial can run while a CUDA graph is captured")
        with _trying:
            verdicts[key] = _stored(key[:-1], device, lambda: _hold(name, candidates, stock, operands))
    winner, reason = verdicts[key]
    if winner is None or winner not in candidates:
        raise Declined(reason)
    if step := timeline.open_step():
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


def _stored(key: Hashable, device: torch.device, hold: Callable[[], tuple[Verdict, bool]]) -> Verdict:
    entry = repr((key, torch.cuda.get_device_name(device) if device.type == "cuda" else device.type, _versions()))
    if found := disk_cache.read(entry):
        return Verdict(*json.loads(found))
    verdict, is_lasting = hold()
    if is_lasting:
        disk_cache.write(entry, json.dumps(verdict).encode())
    return verdict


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


def _hold(name: str, candidates: Mapping[str, Run], stock: Run, operands: Operands) -> tuple[Verdict, bool]:
    """The verdict, and whether it is worth keeping for other processes."""
    try:
        expected = _results(stock, operands)
    except torch.OutOfMemoryError:
        return Verdict(None, "there was no memory for a trial"), False
    except (RuntimeError, ValueError) as error:
        raise Declined("arguments that stock rejects") from error
    if not all(each.isfinite().all() for group in expected for each in group):
        raise Declined("values that are not finite would prove nothing in a trial")
    times, failure = {}, None
    for label, candidate in candidates.items():
        try:
            results = _results(candidate, operands)  # it may give more outputs than stock does
            if all(map(_agrees, results[0], expected[0])) and all(map(_agrees, results[1], expected[1])):
                del results
                times[label] = _time(candidate, operands)
                continue
            failure = "disagreed with PyTorch"
        except torch.OutOfMemoryError:
            return Verdict(None, "there was no memory for a trial"), False
        except Exception as error:
            failure = f"failed to build or run ({cause(error)[:200]})"
        if name not in _warned:
            _warned.add(name)
            warnings.warn(f"voxboost is not using its {label} {name}: it {failure}", RuntimeWarning, stacklevel=2)
    if not times:
        return Verdict(None, f"our kernel {failure}"), False
    del expected
    best, stocks = min(times, key=times.__getitem__), _time(stock, operands)
    return Verdict(
        best if times[best] < stocks else None, f"trial: {stocks / times[best]:.2f}× stock's speed"
    ), failure is None


def _results(run: Run, operands: Operands) -> tuple[Sequence[torch.Tensor], Sequence[torch.Tensor]]:
    """The outputs, and the gradients that this call needs. The caller's graph and checkpoints see none of it."""
    own = [each if each is None else each.detach().requires_grad_(dispatch.needs_gradient(each)) for each in operands]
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
    return bool(error <= _TOLERANCES[dispatch.autocast_dtype(ours.device.type) or ours.dtype] * scale)


def _time(run: Run, operands: Operands) -> float:
    device = next(each.device for each in operands if each is not None)
    return min(devices.seconds(lambda: _results(run, operands), device, _CALLS) for _ in range(_ROUNDS))
