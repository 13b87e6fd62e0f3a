"""Loads a model that is named on the command line."""

import copy
import importlib
import os
import re
import sys
import warnings
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import nn

from voxboost.core import torch_graphs, torch_scripts
from voxboost.core.messages import cause
from voxboost.integrations import checkpoints
from voxboost.integrations.onnx.graphs import OnnxModel
from voxboost.scans.origins import describe

_FACTORY = re.compile(r"[\w.]+:[A-Za-z_][\w.]*")
# For each factory's module, the user's own modules that its model came from, with their files as they were then.
_imported: dict[str, dict[str, tuple[Path, object]]] = {}


def load(name: str, weights: Path | None = None) -> nn.Module:
    """A TorchScript, `.pt2` or `.onnx` file, or `module:factory`, in evaluation mode."""
    path = Path(name)
    if path.is_file():
        if weights:
            raise ValueError(f"--weights goes with module:factory, but {path} holds its own")
        if path.suffix.lower() == ".onnx":
            from voxboost.integrations.onnx import reading

            return reading.load(path)
        model = _load_file(path)
        checkpoints.check_weights(model, path)
        return model
    if not _FACTORY.fullmatch(name):
        if path.suffix.lower() == ".onnx":
            raise ValueError(f"there is no file {name}")
        raise ValueError(f"{name} is neither a model file nor module:factory")
    model = _build(name)
    if weights:
        checkpoints.load_into(model, weights, name)
    return model.eval()


def files_of(name: str, model: nn.Module) -> list[Path]:
    """The files that `load` read, or the source of the factory and of the model's own classes."""
    if Path(name).is_file():
        return list(model.files) if isinstance(model, OnnxModel) else [Path(name)]
    modules = {name.partition(":")[0], *(type(each).__module__ for each in model.modules())}
    sources = (getattr(sys.modules.get(each), "__file__", None) for each in modules if not each.startswith("torch."))
    return sorted(map(Path, filter(None, sources)))


def _entries(path: Path) -> set[str]:
    with zipfile.ZipFile(path) as archive:
        return {Path(entry).name for entry in archive.namelist()}


def holds_network(path: Path) -> bool:
    marks = {"constants.pkl", "archive_format", "serialized_exported_program.json"}
    return zipfile.is_zipfile(path) and not marks.isdisjoint(_entries(path))


def _load_file(path: Path) -> nn.Module:
    try:
        is_script = "constants.pkl" in _entries(path)
    except zipfile.BadZipFile:
        raise ValueError(
            f"{path} is cut short, or is not TorchScript, an exported program or a file named .onnx"
        ) from None
    if not holds_network(path):
        raise ValueError(f"{path} holds weights but no network: pass module:factory, and this file as --weights")
    try:
        with open(path, "rb") as file, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return torch_scripts.load(file).eval() if is_script else torch.export.load(file).module()
    except Exception as error:
        raise ValueError(f"cannot load {path}: {cause(error)}") from None


def input_shapes(model: nn.Module) -> list[list[int | None]]:
    """Of each input, the sizes that its file fixes. There are none for a model that does not say."""
    if isinstance(model, OnnxModel):
        return [[None] * 5 if each.shape is None else list(each.shape) for each in model.inputs]
    if not isinstance(model, torch.fx.GraphModule) or not torch_graphs.is_exported(model):
        return []
    shapes = [getattr(node.meta.get("val"), "shape", ()) for node in model.graph.find_nodes(op="placeholder")]
    return [[size if isinstance(size, int) else None for size in shape] for shape in shapes]


def input_shape(model: nn.Module, name: str, rank: int) -> list[int | None]:
    """Of [N, C, D, H, W] or [N, C, H, W], the sizes that an export fixed. The `rank` counts if nothing else says."""
    sizes, *others = shapes = input_shapes(model) or [[None] * (2 + rank)]
    if others or len(sizes) not in (4, 5) or sizes[0] not in ((1, None) if len(sizes) == 5 else (None,)):
        shown = str(shapes).replace("None", "any")
        raise ValueError(f"{name} must take one input [1, C, D, H, W] or [any, C, H, W], but was exported for {shown}")
    return sizes


def _build(name: str) -> nn.Module:
    module, _, attribute = name.partition(":")
    if sys.path[:1] != [os.getcwd()]:  # as `python -m` has it
        sys.path.insert(0, os.getcwd())
    torch_scripts.let_monai_import()
    try:
        _forget_stale_modules(module)
        factory: Any = importlib.import_module(module)
        for part in attribute.split("."):
            factory = getattr(factory, part)
        model = copy.deepcopy(factory) if isinstance(factory, nn.Module) else factory()  # it may get other weights
    except Exception as error:
        raise ValueError(f"cannot build {name}: {type(error).__name__}: {cause(error)}") from None
    if not isinstance(model, nn.Module):
        raise ValueError(f"{name} gave {type(model).__name__}, not a torch.nn.Module")
    used = {each: _file_of(each) for each in (module, *(type(part).__module__ for part in model.modules()))}
    own = {each: path for each, path in used.items() if path and _is_the_users(path)}
    _imported[module] = {each: (path, describe([path])) for each, path in own.items()}
    return model


def _file_of(module: str) -> Path | None:
    path = getattr(sys.modules.get(module), "__file__", None)
    return Path(path) if path else None


def _is_the_users(path: Path) -> bool:
    return path.is_relative_to(os.getcwd()) and "site-packages" not in path.parts


def _forget_stale_modules(wanted: str) -> None:
    """Python would go on with the code that it first imported, after an edit or a move to another project's folder."""
    used, here = _imported.get(wanted, {}), Path(*wanted.split("."))
    is_edited = any(describe([path]) != state for path, state in used.values())
    has_moved = wanted in used and not _is_the_users(used[wanted][0])
    if is_edited or (has_moved and (here.is_dir() or here.with_suffix(".py").is_file())):
        package = {name for name in sys.modules if name.partition(".")[0] == wanted.partition(".")[0]}
        for name in {*used, *(package if wanted in used else ())} - {"__main__"}:
            sys.modules.pop(name, None)
        importlib.invalidate_caches()
