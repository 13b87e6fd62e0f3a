"""Loads a model that is named on the command line."""

import importlib
import os
import pickle
import re
import sys
import warnings
import zipfile
from pathlib import Path
from typing import Any

import numpy
import torch
from torch import nn

from voxboost.core import torch_tracing
from voxboost.core.messages import cause

_FACTORY = re.compile(r"[\w.]+:[A-Za-z_][\w.]*")
_WRAPPERS = ("state_dict", "model_state_dict", "network_weights", "model", "net")


def load(name: str, weights: Path | None = None) -> nn.Module:
    """A TorchScript or `.pt2` file, or `module:factory`, in evaluation mode."""
    path = Path(name).expanduser()
    if path.is_file():
        if weights:
            raise ValueError(f"--weights goes with module:factory, but {path} holds its own")
        return _load_file(path)
    if not _FACTORY.fullmatch(name):
        raise ValueError(f"{name} is neither a model file nor module:factory")
    model = _build(name)
    if weights:
        try:
            model.load_state_dict(_state_dict(weights))
        except RuntimeError as error:
            raise ValueError(f"{weights} does not fit {name}: {' '.join(str(error).split())[:400]}") from None
    return model.eval()


def _load_file(path: Path) -> nn.Module:
    try:
        with zipfile.ZipFile(path) as archive:
            entries = {Path(entry).name for entry in archive.namelist()}
    except zipfile.BadZipFile:
        raise ValueError(f"{path} is cut short, or is neither TorchScript nor an exported program") from None
    is_script = "constants.pkl" in entries
    if not is_script and entries.isdisjoint({"archive_format", "serialized_exported_program.json"}):
        raise ValueError(f"{path} holds weights but no network: pass module:factory, and this file as --weights")
    try:
        with open(path, "rb") as file, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return torch.jit.load(file, map_location="cpu").eval() if is_script else torch.export.load(file).module()
    except Exception as error:
        raise ValueError(f"cannot load {path}: {cause(error)}") from None


def input_shape(model: nn.Module, name: str) -> list[int | None]:
    """Of [N, C, D, H, W], the sizes that an export fixed."""
    if not isinstance(model, torch.fx.GraphModule) or not torch_tracing.is_exported(model):
        return [None] * 5
    shapes = [getattr(node.meta.get("val"), "shape", ()) for node in model.graph.find_nodes(op="placeholder")]
    sizes = [size if isinstance(size, int) else None for shape in shapes for size in shape]
    if len(shapes) != 1 or len(sizes) != 5 or sizes[0] not in (1, None):
        raise ValueError(f"{name} must take one input [1, C, D, H, W], but was exported for {list(map(list, shapes))}")
    return sizes


def _build(name: str) -> nn.Module:
    module, _, attribute = name.partition(":")
    if os.getcwd() not in sys.path:  # as `python -m` has it
        sys.path.insert(0, os.getcwd())
    try:
        factory: Any = importlib.import_module(module)
        for part in attribute.split("."):
            factory = getattr(factory, part)
        model = factory if isinstance(factory, nn.Module) else factory()
    except Exception as error:
        raise ValueError(f"cannot build {name}: {type(error).__name__}: {cause(error)}") from None
    if not isinstance(model, nn.Module):
        raise ValueError(f"{name} gave {type(model).__name__}, not a torch.nn.Module")
    return model


def _state_dict(path: Path) -> dict[str, torch.Tensor]:
    state = read_checkpoint(path)
    if isinstance(state, dict):
        state = next((state[key] for key in _WRAPPERS if isinstance(state.get(key), dict)), state)
    if not isinstance(state, dict) or not state:
        raise ValueError(f"{path} holds no state_dict")
    return without_wrapper_names(state)


def without_wrapper_names(state: dict[str, Any]) -> dict[str, Any]:
    """Data parallelism and `torch.compile` put their own name before every key."""
    for prefix in ("module.", "_orig_mod.", "module."):
        if all(str(key).startswith(prefix) for key in state):
            state = {key.removeprefix(prefix): value for key, value in state.items()}
    return state


def read_checkpoint(path: Path) -> Any:
    """Tensors and plain data only, so that the file cannot run code."""
    if not path.is_file():
        raise ValueError(f"there is no file {path}")
    try:
        if path.suffix.lower() == ".safetensors":
            from safetensors.torch import load_file

            return load_file(path)
        with torch.serialization.safe_globals(_numpy_scalars()):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except ModuleNotFoundError:
        raise
    except pickle.UnpicklingError as error:
        found = re.search(r"GLOBAL (\S+)", str(error))
        why = f"it holds a {found[1]}, and loading that could run code" if found else "it is damaged or unsafe"
        raise ValueError(f"cannot load {path}: {why}") from None
    except Exception as error:
        raise ValueError(
            f"cannot load {path}: it is cut short or is not a checkpoint ({type(error).__name__})"
        ) from None


def _numpy_scalars() -> list[Any]:
    """nnU-Net's checkpoints log their scores as these, under the names of NumPy 1 or 2."""
    scalar = numpy.float64(0).__reduce__()[0]
    kinds = [type(numpy.dtype(code)) for code in "?bhilqBHILQefd"]
    return [numpy.dtype, *kinds, *((scalar, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core"))]
