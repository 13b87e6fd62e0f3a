"""Resampling with argmax, on CUDA."""

import functools

import torch

from voxboost import cuda
from voxboost.core.geometry import Samples
from voxboost.ops import labels
from voxboost.ops.gpu import trial
from voxboost.ops.gpu.contest import Contest
from voxboost.ops.operator import Call, How

_TRIED_PLANES = 4  # stock takes a plane at a time, so more would only lengthen the trial


@labels.label.kernel("cuda")
def _label(call: Call, how: How) -> torch.Tensor:
    logits, samples, regions = call

    def ours(logits: torch.Tensor, samples: list[Samples]) -> torch.Tensor:
        return cuda.kernels("labels").label(logits.contiguous(), samples, regions)

    def prepare() -> Contest:
        few = [samples[0].part(0, _TRIED_PLANES, 0), *samples[1:]]
        stock = functools.partial(labels.label.definition, samples=few, regions=regions)
        return Contest(trial.triton(functools.partial(ours, samples=few)), stock, [logits])

    trial.choose("labelling", (logits.shape[-1], regions), [logits[0]], None, prepare)
    return ours(logits, samples)
