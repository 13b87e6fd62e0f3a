"""Norms on MPS, folded to four dimensions. Everything else there is stock's."""

import torch

from voxboost.core import torch_versions
from voxboost.mps import folding
from voxboost.ops import norms
from voxboost.ops.checks import Declined
from voxboost.ops.operator import Call, How


@norms.batch_norm.kernel("mps")
@norms.instance_norm.kernel("mps")
@norms.group_norm.kernel("mps")
def _normalize(call: Call, how: How) -> torch.Tensor:
    if not folding.foldable(call.input):
        raise Declined("its depth and height do not merge without a copy")
    if call.operator is not norms.group_norm and torch_versions.mps_folds_batch_norm():
        raise Declined("this torch folds the norm itself")
    return folding.folded(lambda flat: call.operator.definition(flat, *call[1:]), call.input)
