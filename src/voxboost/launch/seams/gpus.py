"""Tells which calls are a GPU's. In other people's programs, those are left to PyTorch unless the user opts in."""

import itertools
from typing import Any

import torch
from torch import nn

from voxboost.core import devices, kinds
from voxboost.core.trees import tensors_in

_HAS_MPS = torch.backends.mps.is_available()


def names_gpu(device: Any) -> bool:
    """Takes anything, since MONAI has not yet checked it."""
    return isinstance(device, (str, int, torch.device)) and devices.is_gpu(torch.device(device))


def is_gpu_call(module: nn.Module, arguments: Any) -> bool:
    """The weights count too, since a model may move its own input."""
    if not (_HAS_MPS or torch.cuda.is_initialized() or devices.BACK_ENDS["cpu"] != "cpu"):
        return False
    return any(map(devices.is_on_gpu, itertools.chain(tensors_in(arguments), kinds.weights(module))))
