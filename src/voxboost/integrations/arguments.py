"""Names the arguments of a call that was meant for another package's function."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any


def bound_arguments(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> inspect.BoundArguments | None:
    """None if they do not fit, so that the function can be left to say so in its own words."""
    try:
        return inspect.signature(function).bind(*args, **kwargs)
    except (TypeError, ValueError):
        return None
