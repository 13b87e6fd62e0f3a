"""Connected components, as nnU-Net's post-processing defines them."""

import numpy


def largest_components(mask: numpy.ndarray) -> numpy.ndarray:
    """The part of a boolean volume that is in its largest component, or in one of those that tie. Corners connect."""
    from scipy import ndimage

    kept = numpy.zeros_like(mask)
    for box in ndimage.find_objects(mask.view(numpy.uint8)):
        components, _ = ndimage.label(mask[box], numpy.ones((3, 3, 3)))
        sizes = numpy.bincount(components[mask[box]])
        kept[box] = (sizes == sizes.max())[components]
    return kept
