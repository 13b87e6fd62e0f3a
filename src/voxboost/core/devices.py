"""Which of our back ends a tensor belongs to, and what a GPU needs that the CPU does not."""

import contextlib
import os
import re
import threading
import time
from collections.abc import Callable, Iterator

import torch

from voxboost.core.messages import cause

# Tests point "cpu" at another back end, to run its code without its device.
BACK_ENDS = {"cpu": "cpu", "cuda": "cuda", "mps": "mps"}

# cuDNN's search skips the engines whose workspace it cannot allocate, and then says only that it has found none.
_OUT_OF_MEMORY = re.compile(
    "out of memory|_ALLOC_FAILED|_ALLOCATION_FAILED|STATUS_NOT_INITIALIZED"
    "|unable to find an engine|unable to find a valid cuDNN algorithm",
    re.IGNORECASE,
)

_counting, _searchers, _searched_before = threading.Lock(), 0, False


def back_end(tensor: torch.Tensor) -> str | None:
    return BACK_ENDS["cpu"] if tensor.is_cpu else BACK_ENDS.get(type_of(tensor))


def type_of(tensor: torch.Tensor) -> str:
    """Its device's. Making a `torch.device` takes several times as long as these flags."""
    return "cpu" if tensor.is_cpu else "cuda" if tensor.is_cuda else tensor.device.type


def is_cuda(device: torch.device) -> bool:
    return BACK_ENDS.get(device.type) == "cuda"


def is_gpu(device: torch.device) -> bool:
    return BACK_ENDS.get(device.type) != "cpu"


def is_on_gpu(tensor: torch.Tensor) -> bool:
    return back_end(tensor) != "cpu" and not tensor.is_meta


def uses_channels_last(tensor: torch.Tensor) -> bool:
    """Whether our operators may hand on a tensor on this device in another layout than stock's."""
    return back_end(tensor) in ("cpu", "cuda")


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager[object]:
    enabled = device.type != "meta" and torch.is_autocast_enabled(device.type)
    return torch.autocast(device.type, enabled=False) if enabled else contextlib.nullcontext()


def upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Without waiting for the work that is queued there. CUDA copies pageable memory aside first; MPS does not."""
    return tensor.to(device, non_blocking=device.type == "cuda" and tensor.is_cpu and not tensor.is_pinned())


def is_out_of_memory(error: BaseException) -> bool:
    """Only torch's allocator raises `OutOfMemoryError`. cuDNN, cuBLAS, Triton and MPS raise a plain `RuntimeError`."""
    is_named = isinstance(error, RuntimeError) and _OUT_OF_MEMORY.search(str(error)) is not None
    return is_named or isinstance(error, torch.OutOfMemoryError)


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def must_repeat() -> bool:
    """Whether the user has asked for GPU results that repeat. MONAI's `set_determinism` sets only cuDNN's flag."""
    return torch.backends.cudnn.deterministic or torch.are_deterministic_algorithms_enabled()


@contextlib.contextmanager
def cudnn_searching() -> Iterator[None]:
    """`cudnn.benchmark`, unless the user has asked for results that repeat. The flag is all threads'."""
    global _searchers, _searched_before
    cudnn = torch.backends.cudnn
    with _counting:
        if not _searchers:
            _searched_before = cudnn.benchmark
            cudnn.benchmark = cudnn.benchmark or not must_repeat()
        _searchers += 1
    try:
        yield
    finally:
        with _counting:
            _searchers -= 1
            if not _searchers:
                cudnn.benchmark = _searched_before


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        getattr(torch, device.type).synchronize(*[device] * (device.type != "mps"))


def seconds(run: Callable[[], object], device: torch.device, calls: int) -> float:
    """For each of several calls in a row, so that launches overlap with work as they do in a network."""
    synchronize(device)
    start = time.perf_counter()
    for _ in range(calls):
        run()
    synchronize(device)
    return (time.perf_counter() - start) / calls


def named(name: str) -> torch.device:
    """As a user gave it."""
    if name == "cuda" and "LOCAL_RANK" in os.environ:  # under `torchrun`, each rank has its own
        name = f"cuda:{os.environ['LOCAL_RANK']}"
    try:
        return torch.empty(0, device=name).device
    except Exception as error:
        raise ValueError(f"cannot use the device {name}: {cause(error)[:200]}") from None
