"""Norms on MPS, folded to four dimensions. Everything else there is stock's."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from voxboost.core import torch_versions
from voxboost.core.fusion import IDENTITY, Activation
from voxboost.mps import folding
from voxboost.ops.dispatch import Declined, require


def _run(
    norm: Callable[..., torch.Tensor], x: torch.Tensor, arguments: tuple[Any, ...], activation: Activation
) -> torch.Tensor:
    if not folding.foldable(x):
        raise Declined("its depth and height do not merge without a copy")
    if norm is not F.group_norm and torch_versions.mps_folds_batch_norm():
        raise Declined("this torch folds the norm itself")
    return activation.stock(folding.folded(lambda flat: norm(flat, *arguments), x))


def batch_norm(x: torch.Tensor, *arguments: Any) -> torch.Tensor:
    return _run(F.batch_norm, x, arguments[:7], (*arguments, IDENTITY)[7])


def instance_norm(x: torch.Tensor, *arguments: Any) -> torch.Tensor:
    require(arguments[9:] in ((), (None,), (x.shape[1],)))  # the channels that a module expects
    return _run(F.instance_norm, x, arguments[:7], (*arguments, IDENTITY)[7])


def group_norm(x: torch.Tensor, *arguments: Any) -> torch.Tensor:
    return _run(F.group_norm, x, arguments[:4], (*arguments, IDENTITY)[4])
