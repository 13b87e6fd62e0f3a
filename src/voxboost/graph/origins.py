"""Where in the model a node came from, by what the tracer recorded."""

import os
import re
import threading
from pathlib import Path
from typing import Any

import torch
from torch.fx import Node

from voxboost.core import torch_private
from voxboost.core.recorder import Origin

_FRAME = re.compile(r'File "(.+)", line (\d+)')
_PATH_PART = re.compile(r"\w+")
_PATH_NOISE = {"L", "G", "self", torch_private.CHILDREN, "getattr", "fn", "slice", "None"}
_LIBRARIES = (f"{Path(torch.nn.__file__).parent}{os.sep}", f"{Path(__file__).parents[1]}{os.sep}")


class _Running(threading.local):
    place: Node | Origin | None = None  # of the graph's step that is running, for `explain`


running = _Running()


def enclosing_modules(node: Node) -> list[tuple[str, Any]]:
    """The path and class of each, outermost first."""
    return list((node.meta.get("nn_module_stack") or {}).values())


def origin(node: Node | Origin) -> Origin:
    if isinstance(node, Origin):
        return node
    if "origin" not in node.meta:
        path = str(next(reversed(enclosing_modules(node)), [""])[0])
        layer = ".".join(part for part in _PATH_PART.findall(path) if part not in _PATH_NOISE)
        frames = _FRAME.findall(node.meta.get("stack_trace") or "")
        file, line = next((each for each in reversed(frames) if not each[0].startswith(_LIBRARIES)), ("", 0))
        node.meta["origin"] = Origin(layer, file, int(line))
    return node.meta["origin"]
