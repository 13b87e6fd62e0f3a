"""What a model expects of its input, in words."""

from collections.abc import Sequence
from typing import NamedTuple

NORMALISATIONS = {
    "none": "none",
    "zscore": "subtract the mean, and divide by the standard deviation",
    "zscore-nonzero": "subtract the mean of the non-zero voxels from those, and divide them by their deviation",
    "minmax": "scale the lowest value to 0 and the highest to 1",
}


class Expectation(NamedTuple):
    """How a model wants its volumes, for someone who is to prepare them without voxboost."""

    axes: Sequence[int] = (0, 1, 2)  # a file's x, y or z, for each of the volume's
    orientation: str | None = None  # of that file
    spacing: Sequence[float | None] | None = None  # along the volume's axes. None keeps the scan's.
    unit: str = "mm"
    steps: Sequence[str] = ()  # sentences on normalisation and the like
