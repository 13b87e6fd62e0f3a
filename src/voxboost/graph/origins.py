"""Where in the model a step comes from, by what a tracer recorded or by Python's stack."""

import contextlib
import os
import re
import sys
import threading
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

import torch
from torch.fx import Node

from voxboost.core import torch_private
from voxboost.core.recorder import Origin

_FRAME = re.compile(r'File "(.+)", line (\d+)')
_PATH_PART = re.compile(r"\w+")
_PATH_NOISE = {"L", "G", "self", torch_private.CHILDREN, "getattr", "fn", "slice", "None"}
_LIBRARIES = (f"{Path(torch.nn.__file__).parent}{os.sep}", f"{Path(__file__).parents[1]}{os.sep}")
# With the separator, since torchvision and torchio lie beside torch and hold models.
_NOT_MODELS = (f"{Path(torch.__file__).parent}{os.sep}", _LIBRARIES[1], contextlib.__file__)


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


def names_in(model: torch.nn.Module) -> dict[int, str]:
    """Of its layers, by their ids."""
    return {id(module): name.replace(f"{torch_private.UNCOMPILED}.", "") for name, module in model.named_modules()}


def locate(names: dict[int, str], caller: CodeType) -> Origin:
    """The innermost layer that is running, and the innermost line of the model's own code, below its caller's."""
    if step := running.place:
        return origin(step)
    layer, place = None, None
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code is not caller and (layer is None or place is None):
        code = frame.f_code
        if layer is None and code.co_varnames[:1] == ("self",):
            layer = names.get(id(frame.f_locals.get("self")))
        if place is None and not code.co_filename.startswith(_NOT_MODELS):
            place = code.co_filename, frame.f_lineno
        frame = frame.f_back
    return Origin(layer or "", *(place or ("", 0)))
