"""CUDA's current stream. A pending value must be computed on the one on which it was asked for."""

import contextlib
from typing import Any

import torch


def current() -> torch.cuda.Stream | None:
    """None for the default stream, and until CUDA is in use."""
    if not torch.cuda.is_initialized():
        return None
    stream = torch.cuda.current_stream()
    return stream if stream.cuda_stream else None


def using(stream: torch.cuda.Stream | None) -> contextlib.AbstractContextManager[Any]:
    """Makes what `current` once gave the current stream again."""
    if current() == stream:
        return contextlib.nullcontext()
    return torch.cuda.stream(torch.cuda.default_stream() if stream is None else stream)
