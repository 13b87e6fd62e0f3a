"""Triton kernels over dense channels-last volumes, and cuDNN's operands.

None uses atomics, so all are deterministic. Half precision is float32 from load to store.
"""

import functools
import importlib
from typing import Any


@functools.cache
def kernels(family: str) -> Any:
    """One of this package's modules. Triton is optional, so none is imported until a trial has asked for it."""
    return importlib.import_module(f"{__name__}.{family}")
