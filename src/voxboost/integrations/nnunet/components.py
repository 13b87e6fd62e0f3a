"""Connected components, as nnU-Net's post-processing defines them."""

import functools
from collections.abc import Callable
from typing import Any

import numpy

from voxboost.core.messages import cause


def largest_components(mask: numpy.ndarray) -> numpy.ndarray:
    """The part of a boolean volume that is in its largest component, or in one of those that tie. Corners connect."""
    from scipy import ndimage

    kept = numpy.zeros_like(mask)
    for box in ndimage.find_objects(mask.view(numpy.uint8)):
        components, _ = ndimage.label(mask[box], numpy.ones((3, 3, 3)))
        sizes = numpy.bincount(components[mask[box]])
        kept[box] = (sizes == sizes.max())[components]
    return kept


@functools.cache
def mismatch(own: Callable[..., Any]) -> str | None:
    """Why we cannot stand in for nnU-Net's function, if we cannot. It is tried on a tiny mask."""
    mask = numpy.zeros((2, 2, 8), bool)
    mask[0, 0, 0] = mask[1, 1, 1] = mask[0, 0, 3:5] = mask[0, 0, 7] = True  # two that tie, one only by a corner
    try:
        is_alike = numpy.array_equal(own(mask.copy()), largest_components(mask))
    except Exception as error:
        return cause(error)
    return None if is_alike else "its remove_all_but_largest_component keeps other voxels than voxboost's would"
