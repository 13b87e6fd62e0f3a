"""From finite float32 logits, as [depth, height, width, classes], to labels on another grid."""

import math
from collections.abc import Sequence

import torch

from voxboost.core import devices
from voxboost.core.geometry import Samples
from voxboost.cpu import labels as kernels
from voxboost.ops.operator import Call, How, operator


def resample(logits: torch.Tensor, samples: Sequence[Samples]) -> torch.Tensor:
    for axis, (below, above, share) in enumerate(samples):
        first, second = (logits.index_select(axis, devices.upload(index, logits.device)) for index in (below, above))
        logits = first.lerp_(second, devices.upload(share, logits.device).view(-1, *[1] * (3 - axis)))
    return logits


@operator("resampled_argmax", ranks=(4,), is_public=False, gpu_work=lambda call: math.inf)
def label(logits: torch.Tensor, samples: Sequence[Samples], regions: bool) -> torch.Tensor:
    """The first largest class. For regions, the last that is positive, counting from 1; or 0."""
    planes = []
    for plane in range(len(samples[0].share)):  # one at a time, to bound the memory
        values = resample(logits, [samples[0].part(plane, plane + 1, 0), *samples[1:]])
        numbers = torch.arange(1, values.shape[-1] + 1, device=values.device)
        planes.append(((values > 0) * numbers).amax(-1) if regions else values.argmax(-1))
    return torch.cat(planes).int()


@label.kernel("cpu")
def _label(call: Call, how: How) -> torch.Tensor:
    return kernels.label(call.logits.contiguous(), call.samples, call.regions)


def choose(logits: torch.Tensor, samples: Sequence[Samples], regions: bool) -> torch.Tensor:
    """`label`, whose input is no volume and so has no layout to keep."""
    return label.run(label.bind(logits, samples, regions), How()).result
