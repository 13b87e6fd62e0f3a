"""What the tracer recorded about a node: its value when stock ran, and where it came from."""

import os
import re
from pathlib import Path
from typing import Any

import torch
from torch.fx import Node

from voxboost.core import devices, torch_tracing
from voxboost.core.timeline import Origin

_FRAME = re.compile(r'File "(.+)", line (\d+)')
_PATH_PART = re.compile(r"\w+")
_PATH_NOISE = {"L", "G", "self", "_modules", "getattr", "fn", "slice", "None"}
_LIBRARIES = (f"{Path(torch.nn.__file__).parent}{os.sep}", f"{Path(__file__).parents[1]}{os.sep}")


def example(node: Any) -> Any:
    return node.meta.get("example_value", node.meta.get("val")) if isinstance(node, Node) else None


def is_tensor(node: Any) -> bool:
    return isinstance(example(node), torch.Tensor)


def is_number(node: Node) -> bool:
    """Whether the value is known to hold no tensor."""
    value = example(node)
    leaves = value if isinstance(value, (tuple, list)) else [value]
    return all(isinstance(leaf, (int, float, torch.SymInt, torch.SymFloat, torch.SymBool)) for leaf in leaves)


def is_volume(node: Any) -> bool:
    """Whether the value is a batched volume that our operators may take."""
    value = example(node)
    return is_tensor(node) and value.dim() == 5 and bool(devices.back_end(value)) and value.is_floating_point()


def look_alike(first: Node, second: Node) -> bool:
    """Whether two tensors had one dtype and shape. Steps check again when they run."""
    values = example(first), example(second)
    sizes = [[torch_tracing.example_size(size) for size in value.shape] for value in values]
    return values[0].dtype == values[1].dtype and sizes[0] == sizes[1]


def memory_order(node: Node) -> tuple[int, ...]:
    """The dimensions of stock's result, outermost first."""
    strides = [torch_tracing.example_size(stride) for stride in example(node).stride()]
    known = [0] * len(strides) if None in strides else strides
    return tuple(sorted(range(len(known)), key=lambda dimension: -(known[dimension] or 0)))


def enclosing_modules(node: Node) -> list[tuple[str, Any]]:
    """The path and class of each, outermost first."""
    return list((node.meta.get("nn_module_stack") or {}).values())


def origin(node: Node) -> Origin:
    if "origin" not in node.meta:
        path = str(next(reversed(enclosing_modules(node)), [""])[0])
        layer = ".".join(part for part in _PATH_PART.findall(path) if part not in _PATH_NOISE)
        frames = _FRAME.findall(node.meta.get("stack_trace") or "")
        file, line = next((each for each in reversed(frames) if not each[0].startswith(_LIBRARIES)), ("", 0))
        node.meta["origin"] = Origin(layer, file, int(line))
    return node.meta["origin"]
