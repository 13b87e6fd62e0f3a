"""Reads files of weights without letting them run code."""

import contextlib
import math
import pickle
import re
import zipfile
from collections import OrderedDict
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy
import torch

from voxboost.core import torch_private

_WRAPPERS = ("state_dict", "model_state_dict", "network_weights", "model", "net")
_LIGHTNING = "pytorch-lightning_version"


def load_into(network: torch.nn.Module, path: Path, title: str) -> None:
    fit(network, state_dict(path, network.state_dict().keys()), path, title)
    check_weights(network, path)


def check_weights(network: torch.nn.Module, path: Path) -> None:
    """`path` is the file that they came from."""
    if fault := fault_in(network):
        raise ValueError(f"{path}: {fault}")


def fault_in(network: torch.nn.Module) -> str | None:
    """Names a weight that is not finite, which would otherwise fail each scan. Other buffers may be infinite masks."""
    running = [(name, values) for name, values in network.named_buffers() if ".running_" in f".{name}"]
    for name, values in (*network.named_parameters(), *running):
        if torch.nn.parameter.is_lazy(values) or not values.is_floating_point() or not values.numel():
            continue
        if not all(map(math.isfinite, values.detach().aminmax())):
            return f"{name} has NaN or infinite values: the file is damaged, or its training diverged"
    return None


def fit(network: torch.nn.Module, state: dict[str, Any], path: Path, title: str, is_strict: bool = True) -> None:
    """Loads a state that was read from `path`."""
    try:
        network.load_state_dict(state, is_strict)
    except RuntimeError as error:
        raise ValueError(f"{path} does not fit {title}: {' '.join(str(error).split())[:400]}") from None


def state_dict(path: Path, names: Collection[str] = (), key: str | None = None) -> dict[str, torch.Tensor]:
    """The weights, from under this key or whichever of the usual ones. `names` are those that the network has."""
    state = _of_lightning(path) or read(path)
    is_lightning = isinstance(state, dict) and _LIGHTNING in state
    if isinstance(state, dict):
        state = next((state[each] for each in (key, *_WRAPPERS) if isinstance(state.get(each), dict)), state)
    if not isinstance(state, dict) or not state:
        raise ValueError(f"{path} holds no state_dict")
    return _networks_part(path, state, names) if is_lightning and names else without_wrapper_names(state)


def _networks_part(path: Path, state: dict[str, Any], names: Collection[str]) -> dict[str, Any]:
    """A Lightning module holds its network under some attribute, beside its losses and metrics."""
    first = next(iter(names))
    prefixes = [key.removesuffix(first) for key in state if f".{key}".endswith(f".{first}")]
    prefixes = [prefix for prefix in prefixes if all(prefix + name in state for name in names)]
    if not prefixes or "" in prefixes:
        return without_wrapper_names(state)
    if len(prefixes) > 1:
        raise ValueError(f"{path} holds this network several times, as {' and '.join(prefixes)}: save the one to use")
    return {key.removeprefix(prefixes[0]): value for key, value in state.items() if key.startswith(prefixes[0])}


class _Ignored:
    """Stands in for any class among a checkpoint's settings, so that none of its code runs."""

    def __new__(cls, *_: object) -> Any:
        return OrderedDict()


def _of_lightning(path: Path) -> Any:
    """Its hyperparameters may be objects of any class. None for any other file, and `read` says what is wrong."""
    with contextlib.suppress(Exception):
        with torch.serialization.safe_globals(_numpy_objects()):
            unknown = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        with torch.serialization.safe_globals([(_Ignored, name) for name in unknown]):
            return state if unknown and _LIGHTNING in (state := read(path)) else None
    return None


def without_wrapper_names(state: dict[str, Any]) -> dict[str, Any]:
    """Data parallelism and `torch.compile` put their own name before every key."""
    for prefix in ("module.", f"{torch_private.UNCOMPILED}.", "module."):
        if all(str(key).startswith(prefix) for key in state):
            state = {key.removeprefix(prefix): value for key, value in state.items()}
    return state


def read(path: Path) -> Any:
    """Tensors and plain data only, so that the file cannot run code."""
    if not path.is_file():
        raise ValueError(f"there is no file {path}")
    try:
        if path.suffix.lower() == ".safetensors":
            from safetensors.torch import load_file

            return load_file(path)
        with torch.serialization.safe_globals(_numpy_objects()):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except ModuleNotFoundError:
        raise
    except pickle.UnpicklingError as error:
        if "not in the zipfile format" in str(error):
            raise ValueError(
                f"cannot load {path}: it is damaged, or has the format of torch before 1.6, which torch "
                f"{torch.__version__} cannot read safely. If you trust it, load it and save it again."
            ) from None
        found = re.search(r"GLOBAL (\S+)", str(error))
        why = f"it holds a {found[1]}, and loading that could run code" if found else "it is damaged or unsafe"
        raise ValueError(f"cannot load {path}: {why}") from None
    except Exception as error:
        raise ValueError(
            f"cannot load {path}: it is cut short or is not a checkpoint ({type(error).__name__})"
        ) from None


class _Array(list[Any]):
    """Stands in for a NumPy array, as nested lists. NumPy's own class could be made to follow pointers in the file."""

    dtype: Any = None

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, shape, dtype, is_fortran, content = state
        if dtype.kind in "biuf" and shape:  # no other kind is needed to predict
            self[:] = numpy.frombuffer(content, dtype).reshape(shape, order="F" if is_fortran else "C").tolist()
            self.dtype = dtype


def with_arrays(content: Any) -> Any:
    """What `read` gave, with its numeric arrays as NumPy's again."""
    if isinstance(content, _Array):
        return numpy.array(content, content.dtype)
    if isinstance(content, dict):
        content.update({key: with_arrays(value) for key, value in content.items()})  # a state_dict has attributes
    return type(content)(map(with_arrays, content)) if type(content) in (list, tuple) else content


def _new_array(*_: object) -> _Array:
    return _Array()


def _no_bytes() -> bytes:
    """The content of an empty array."""
    return b""


def _numpy_objects() -> list[Any]:
    """nnU-Net's checkpoints log their scores as these, under the names of NumPy 1 or 2."""
    makers = {"scalar": numpy.float64(0).__reduce__()[0], "_reconstruct": _new_array}
    named = [(maker, f"numpy.{core}.multiarray.{name}") for name, maker in makers.items() for core in ("core", "_core")]
    kinds = [type(numpy.dtype(code)) for code in "?bhilqBHILQefdFDSUO"]
    return [numpy.dtype, *kinds, *named, (_Array, "numpy.ndarray"), (_no_bytes, "builtins.bytes")]
