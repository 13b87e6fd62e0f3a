"""TorchScript, whose functions torch 2.16 keeps only under private names."""

import warnings
from collections.abc import Callable
from typing import IO, Any

import torch

from voxboost.core import torch_private

_LOAD = getattr(torch.jit, "load", torch_private.load_script)
_SCRIPT = getattr(torch.jit, "script", torch_private.script)
_OPTIMISE = getattr(torch.jit, "optimize_for_inference", None)


def load(file: IO[bytes]) -> Any:
    """The module in a TorchScript file, on the CPU."""
    return _call(_LOAD, "open", file, map_location="cpu")


def script(model: torch.nn.Module) -> Any:
    return _call(_SCRIPT, "compile", model)


def optimise_for_inference(model: torch.nn.Module) -> Any:
    return _call(_OPTIMISE, "optimise", model)


def let_monai_import() -> None:
    """MONAI 1.6 marks classes with `torch.jit.interface`, which torch 2.16 lacks. Only for our own commands.

    The mark matters only to the script compiler, which is not public there either.
    """
    vars(torch.jit).setdefault("interface", lambda kind: kind)


def _call(function: Callable[..., Any] | None, verb: str, *args: Any, **kwargs: Any) -> Any:
    if function is None:
        raise ValueError(f"torch {torch.__version__} cannot {verb} TorchScript: use torch.export, or an older torch")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that TorchScript is deprecated
        return function(*args, **kwargs)
