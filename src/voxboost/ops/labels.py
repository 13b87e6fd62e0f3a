"""From finite float32 logits, as [depth, height, width, classes], to labels on another grid."""

from collections.abc import Sequence

import torch

from voxboost.core.geometry import Samples
from voxboost.cpu import labels as kernels
from voxboost.ops import dispatch


def resample(logits: torch.Tensor, samples: Sequence[Samples]) -> torch.Tensor:
    for axis, (below, above, share) in enumerate(samples):
        first, second = (logits.index_select(axis, index.to(logits.device)) for index in (below, above))
        logits = first.lerp_(second, share.to(logits.device).view(-1, *[1] * (3 - axis)))
    return logits


def stock(logits: torch.Tensor, samples: Sequence[Samples], regions: bool) -> torch.Tensor:
    """The first largest class. For regions, the last that is positive, counting from 1; or 0."""
    planes = []
    for plane in range(len(samples[0].share)):  # one at a time, to bound the memory
        values = resample(logits, [samples[0].part(plane, plane + 1, 0), *samples[1:]])
        numbers = torch.arange(1, values.shape[-1] + 1, device=values.device)
        planes.append(((values > 0) * numbers).amax(-1) if regions else values.argmax(-1))
    return torch.cat(planes).int()


@dispatch.operator
def resampled_argmax(logits: torch.Tensor, samples: Sequence[Samples], regions: bool) -> torch.Tensor:
    return kernels.label(logits.contiguous(), samples, regions)


def label(logits: torch.Tensor, samples: Sequence[Samples], regions: bool) -> torch.Tensor:
    labels = resampled_argmax(logits, samples, regions)
    return stock(logits, samples, regions) if labels is None else labels
