"""The inferers whose windows the streaming pass can place and blend as MONAI does."""

import inspect
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy
import torch
import torch.nn.functional as F
from monai import inferers
from monai.utils import ensure_tuple_rep, fall_back_tuple

from voxboost.integrations import monai_tiling
from voxboost.windows.tiling import Tiling

_STREAMED = inferers.SimpleInferer, inferers.SlidingWindowInferer, inferers.SlidingWindowInfererAdapt


class Windows(NamedTuple):
    """The settings of a bundle's inferer, under MONAI's names."""

    roi_size: Any = -1
    overlap: Any = 0
    mode: Any = "constant"
    sigma_scale: Any = 0.125
    padding_mode: Any = "constant"
    cval: float = 0.0

    @classmethod
    def of(cls, inferer: Any) -> "Windows":
        """For an inferer that cannot be streamed, they serve only to count its progress."""
        if not isinstance(inferer, inferers.SlidingWindowInferer):
            return cls()
        own = cls(**{name: getattr(inferer, name) for name in cls._fields if hasattr(inferer, name)})
        if type(inferer) is inferers.SliceInferer:
            return cls(numpy.insert(inferer.orig_roi_size, inferer.spatial_dim, 1).tolist(), own.overlap)
        if numpy.size(own.roi_size) in (1, 3):
            return own
        if type(inferer) in _STREAMED:
            raise ValueError(f"it takes 2D pictures: its windows are {own.roi_size}")
        return cls()

    @property
    def patch(self) -> list[int]:
        """With -1 for a whole axis."""
        return [side or -1 for side in ensure_tuple_rep(self.roi_size, 3)]

    def padded(self, volume: torch.Tensor) -> tuple[torch.Tensor, list[int]]:
        """To the patch's size, and the voxels that were put before each axis."""
        lacking = [max(side - length, 0) for side, length in zip(self.patch, volume.shape[1:], strict=True)]
        if self.padding_mode == "constant" or not any(lacking):
            return volume, [0, 0, 0]
        amounts = [amount for each in reversed(lacking) for amount in (each // 2, each - each // 2)]
        return F.pad(volume[None], amounts, str(self.padding_mode))[0], [each // 2 for each in lacking]

    def tiling(self, size: torch.Size) -> Tiling:
        given = {**self._asdict(), "roi_size": fall_back_tuple(self.patch, size), "roi_weight_map": None}
        return monai_tiling.tiling_of(SimpleNamespace(**given), size)


def can_stream(inferer: Any) -> bool:
    if type(inferer) not in _STREAMED or getattr(inferer, "with_coord", False):
        return False
    return not monai_tiling.mismatch(inspect.unwrap(inferers.sliding_window_inference))


def set_overlap(inferer: Any, overlap: float) -> None:
    if hasattr(inferer, "overlap"):
        inferer.overlap = overlap
    elif type(inferer) is not inferers.SimpleInferer:
        raise ValueError(f"--overlap cannot be given to its inferer, {type(inferer).__name__}")
