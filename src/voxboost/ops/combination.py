"""Sums and concatenations of volumes, with whatever is still pending on them. These have no gradient."""

from collections.abc import Sequence

import torch

from voxboost.core.fusion import Activation, Source
from voxboost.core.geometry import has_adjacent_channels
from voxboost.cpu import sources as kernels
from voxboost.ops import dispatch, normalization
from voxboost.ops.dispatch import Declined, require


def joined_shape(sources: Sequence[Source]) -> tuple[int, ...]:
    """Checks that a kernel can read these side by side."""
    first = sources[0].volume
    for volume, _, _ in sources:
        dispatch.check_tensor(volume)
        require(volume.dim() == 5 and len(volume) == len(first) and volume.shape[2:] == first.shape[2:])
        if volume.dtype != first.dtype or volume.numel() == 0 or dispatch.needs_gradient(volume):
            raise Declined("volumes that differ in dtype, are empty or need a gradient")
    return len(first), sum(source.volume.shape[1] for source in sources), *first.shape[2:]


def _check(sources: Sequence[Source]) -> None:
    joined_shape(sources)
    if not any(has_adjacent_channels(source.volume) for source in sources):
        raise Declined("channels-first input, which stock handles without converting")


@dispatch.operator
def add(x: torch.Tensor, sources: Sequence[Source], activation: Activation, in_place: bool) -> torch.Tensor:
    """`x` is the first source's volume, which `in_place` allows to be overwritten."""
    _check(sources)
    if any(source.volume.shape != x.shape for source in sources):
        raise Declined("a sum that broadcasts")
    normalization.check_activation(activation, x.shape[1], x.dtype)
    return kernels.combine(sources, False, activation, in_place)


@dispatch.operator
def cat(x: torch.Tensor, sources: Sequence[Source]) -> torch.Tensor:
    _check(sources)
    return kernels.combine(sources, True)


def settle(source: Source) -> torch.Tensor:
    """The values of one source, which only our own norms leave pending."""
    return kernels.combine([source], False) if source.is_pending else source.volume
