"""Reads files of weights without letting them run code."""

import pickle
import re
import zipfile
from pathlib import Path
from typing import Any

import numpy
import torch

_WRAPPERS = ("state_dict", "model_state_dict", "network_weights", "model", "net")


def state_dict(path: Path) -> dict[str, torch.Tensor]:
    """The weights, from under whichever of the usual keys they were saved."""
    state = read(path)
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
        found = re.search(r"GLOBAL (\S+)", str(error))
        why = f"it holds a {found[1]}, and loading that could run code" if found else "it is damaged or unsafe"
        raise ValueError(f"cannot load {path}: {why}") from None
    except Exception as error:
        raise ValueError(
            f"cannot load {path}: it is cut short or is not a checkpoint ({type(error).__name__})"
        ) from None


class _Array(list[Any]):
    """Stands in for a NumPy array, as nested lists. NumPy's own class could be made to follow pointers in the file."""

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, shape, dtype, is_fortran, content = state
        if dtype.kind in "biuf" and shape:  # no other kind is needed to predict
            self[:] = numpy.frombuffer(content, dtype).reshape(shape, order="F" if is_fortran else "C").tolist()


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
