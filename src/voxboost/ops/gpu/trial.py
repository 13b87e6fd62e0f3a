"""A kernel earns its place on the user's device. This remembers the verdicts, which `contest.py` reaches."""

import functools
import hashlib
import importlib.metadata
import importlib.util
import json
import threading
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

import torch

from voxboost.core import devices, disk_cache, recorder, torch_versions
from voxboost.core.messages import cause
from voxboost.ops import autocast
from voxboost.ops.checks import Declined
from voxboost.ops.gpu import networks
from voxboost.ops.gpu.contest import TRITON, Contest, Operands, Run, Setting, Verdict
from voxboost.ops.gpu.networks import Place, Times

verdicts: dict[Hashable, Verdict] = {}
_trying = threading.Lock()


def choose(
    name: str, details: Hashable, operands: Operands, place: Place | None, prepare: Callable[[], Contest]
) -> str:
    """The name of the candidate to run now, for a call that is not on the tape."""
    return note(judge(name, details, operands, place, prepare), place)


def judge(
    name: str, details: Hashable, operands: Operands, place: Place | None, prepare: Callable[[], Contest]
) -> Verdict:
    """Calls whose operands are within a factor of two in size share a verdict.

    Only the operands' dtypes and sizes are read. `prepare` is called if there is no verdict yet.
    """
    if devices.must_repeat():
        raise Declined("in deterministic mode, no timing may decide what runs")
    if place and place.prefers_stock:
        raise Declined(networks.STOCK_IS_FASTER)
    x: Any = operands[0]
    records = torch.is_grad_enabled()
    sizes = [
        each is not None and (each.dtype, each.numel().bit_length(), records and each.requires_grad)
        for each in operands
    ]
    setting = Setting.ALONE if place is None else Setting.FOR_FIRST if place.is_channels_first else Setting.FOR_LAST
    flags = autocast.dtype(devices.type_of(x)), torch_versions.cuda_flags()
    key = name, details, *sizes, setting, flags, x.get_device()
    if (verdict := verdicts.get(key)) is None:
        verdict = verdicts[key] = _first_verdict(name, key[:-1], x.device, setting, prepare)
    return verdict


def note(verdict: Verdict, place: Place | None, number: int | None = None) -> str:
    """Adds its times to the network's, and reports it. Gives the winner, or raises `Declined` if that is stock."""
    if place and verdict.stocks:
        networks.current().count(Times(verdict.ours, verdict.stocks), place.device, number)
    if verdict.winner is None:
        raise Declined(verdict.reason)
    if step := recorder.open_step():
        step.method = f"{verdict.winner} ({verdict.reason})"
    return verdict.winner


def won(verdict: Verdict, place: Place | None) -> Verdict:
    """For a decision, whose runs must each `note` it. Raises `Declined` if stock is to run."""
    if verdict.winner is None:
        note(verdict, place)
    return verdict


def triton(run: Run) -> dict[str, Run]:
    """As the only candidate, if Triton is installed."""
    if importlib.util.find_spec("triton") is None:
        raise Declined("Triton is not installed")
    return {TRITON: run}


def _first_verdict(
    name: str, key: Hashable, device: torch.device, setting: Setting, prepare: Callable[[], Contest]
) -> Verdict:
    if devices.is_capturing(device):  # which is no verdict, since a later call may have one
        raise Declined("no trial can run while a CUDA graph is captured")
    entry = repr((key, torch.cuda.get_device_name(device) if device.type == "cuda" else device.type, _versions()))
    try:
        with _trying, autocast.without_cast_cache():
            return _decide(name, entry, prepare().on_noise(), setting)
    except Declined as reason:
        return Verdict(None, str(reason))
    except RuntimeError as error:  # if the fault is the call's own, stock will raise it again
        is_full = devices.is_out_of_memory(error)
        return Verdict(None, "there was no memory for a trial" if is_full else f"its trial failed: {cause(error)}")


def _decide(name: str, entry: str, contest: Contest, setting: Setting) -> Verdict:
    if found := disk_cache.read(entry):
        stored = Verdict(*json.loads(found))
        # What built in another process may not build in this one.
        failure = contest.failure(name, stored.winner) if stored.winner else None
        return Verdict(None, failure) if failure else stored
    verdict, have_all_run = contest.hold(name, setting)
    if have_all_run:  # a failure may be this process's alone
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
