"""For a torch on which voxboost cannot even be imported. It uses as little of torch as it can."""

from collections.abc import Callable
from typing import Any

import torch

from voxboost.core import ledger
from voxboost.core.messages import cause

_errors: list[str] = []


def failure(error: Exception) -> str:
    """Names the first error. Later attempts stumble over what that one left behind."""
    _errors.append(f"{type(error).__name__}: {cause(error)}")
    return f"it cannot be imported with torch {torch.__version__} ({_errors[0]})"


def stand_in(error: Exception) -> Callable[..., Any]:
    """Takes the place of `accelerate` or `restore`, whose import raised this error."""
    reason = failure(error)

    def leave_on_stock(model: Any, **_: Any) -> Any:
        ledger.warn_of_stock(reason)
        return model.module() if type(model).__name__ == "ExportedProgram" else model

    return leave_on_stock
