"""The table of operators, once every file of `ops/` has entered its own."""

import importlib
import pkgutil
from collections.abc import Sequence
from typing import Any

from voxboost import ops
from voxboost.ops.attention import PRODUCTS
from voxboost.ops.images import LIFTERS
from voxboost.ops.operator import BINDERS, OPERATORS, Call
from voxboost.ops.tokens import LINEARS

for _module in pkgutil.iter_modules(ops.__path__):
    importlib.import_module(f"voxboost.ops.{_module.name}")

__all__ = ["BINDERS", "OPERATORS", "bound", "knows"]


def knows(function: Any) -> bool:
    return function in BINDERS or function in LIFTERS or function in PRODUCTS or function in LINEARS


def bound(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Call | None:
    """A stock call as one of an operator, if one covers it."""
    try:
        return BINDERS[function](*args, **kwargs) if function in BINDERS else None
    except TypeError:  # stock will say what is wrong, or it takes a form that we do not
        return None
