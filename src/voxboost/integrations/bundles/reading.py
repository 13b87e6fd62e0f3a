"""voxboost reads a bundle's scans itself, and hands them over as MONAI's `LoadImaged` would."""

from collections.abc import Sequence
from typing import Any

import numpy
import torch
from monai import data
from monai.utils import get_equivalent_dtype

from voxboost.integrations.bundles.steps import TRUTH, stock_name
from voxboost.scans import recipes
from voxboost.scans.scan import Grid, Scan

_ROUNDING = 5e-3  # voxels
_PLAIN_OPTIONS = {
    "as_closest_canonical": False,
    "reverse_indexing": False,
    "affine_lps_to_ras": True,
    "swap_ij": True,
    "index_order": "F",
}
_SCAN_READERS = (data.NibabelReader, data.ITKReader, data.PydicomReader, data.NrrdReader)
_NOT_FOR_READERS = {"_target_", "keys", "reader", "dtype", "image_only", "ensure_channel_first", "allow_missing_keys"}


def names_itk(settings: dict[str, Any]) -> bool:
    """Of a `LoadImaged` in the configuration."""
    return "itkreader" in str(settings.get("reader")).lower()


def drop_plain_reader(settings: dict[str, Any]) -> None:
    """Merely to make an ITKReader would need ITK."""
    if str(settings.get("reader")).lower() == "itkreader" and settings.keys() <= _NOT_FOR_READERS:
        del settings["reader"]


class Reading:
    def __init__(self, steps: Sequence[Any], uses_itk: bool) -> None:
        """From all the steps of the pre-processing."""
        loads = [step for step in steps if stock_name(step) == "LoadImaged"]
        self._loaders = {key: step._loader for step in loads for key in step.keys if key != TRUTH}
        if not self._loaders or steps[0] is not loads[0]:
            raise ValueError("its pre-processing must begin with LoadImaged")
        self.keys, self._uses_itk = list(self._loaders), uses_itk
        self._channel_steps = [step for step in steps if stock_name(step) == "EnsureChannelFirstd"]
        for loader in self._loaders.values():
            _check(loader)
        for step in self._channel_steps:
            _check_channels(step.adjuster.input_channel_dim)

    def __call__(self, scan: Scan, orientation: str) -> dict[str, Any]:
        """Several keys take a channel each."""
        grid = (_as_itk_rounds(scan.grid) if self._uses_itk else scan.grid).turned(orientation)
        voxels = scan.grid.turning(orientation)(scan.voxels).swapaxes(-1, -3)
        if len(self.keys) not in (1, len(voxels)):
            raise ValueError(f"the bundle takes the channels {', '.join(self.keys)}, but the scan has {len(voxels)}")
        loaded: dict[str, Any] = {}
        for key, channels in zip(self.keys, numpy.split(voxels, len(self.keys)), strict=True):
            array, channel_axis = self._arranged(key, channels)
            meta = {
                "original_affine": grid.affine.copy(),
                "spatial_shape": numpy.array(grid.size),
                "original_channel_dim": channel_axis,
                "filename_or_obj": str(scan.sources[0]) if scan.sources else "scan",
            }
            image = data.MetaTensor(recipes.as_tensor(array), meta={**meta, "affine": torch.tensor(grid.affine)})
            loaded |= {key: image, f"{key}_meta_dict": dict(image.meta)}
        return loaded

    def _arranged(self, key: str, channels: numpy.ndarray) -> tuple[numpy.ndarray, float]:
        """With the axis of its channels, which MONAI gives as NaN where there is none."""
        stated = next((step.adjuster.input_channel_dim for step in self._channel_steps if key in step.keys), None)
        if stated in (-1, 3):
            return numpy.moveaxis(channels, 0, -1), -1
        if len(channels) == 1 and (stated is not None or not self._loaders[key].ensure_channel_first):
            return channels[0], numpy.nan
        return channels, 0


def _as_itk_rounds(grid: Grid) -> Grid:
    """ITK's affine for a NIfTI header differs from nibabel's in its last digits, which decide ties and sizes."""
    if grid.header is None:
        return grid
    from voxboost.scans.formats import itk

    theirs = grid._replace(affine=itk.reading_of_header(grid).affine)
    return theirs if theirs.orientation == grid.orientation and grid.offset_of(theirs) < _ROUNDING else grid


def _check(loader: Any) -> None:
    if get_equivalent_dtype(loader.dtype, torch.Tensor) not in (None, torch.float32, torch.float64):
        raise ValueError(f"LoadImaged with dtype {loader.dtype} is not supported")
    if not loader.auto_select and type(loader.readers[-1]) not in _SCAN_READERS:
        raise ValueError(f"LoadImaged with the reader {type(loader.readers[-1]).__name__} is not supported")
    for reader in (each for each in loader.readers if type(each) in _SCAN_READERS):
        _check_channels(reader.channel_dim)
        for name, plain in _PLAIN_OPTIONS.items():
            if getattr(reader, name, plain) != plain:
                raise ValueError(f"LoadImaged with {name} {getattr(reader, name)} is not supported")


def _check_channels(axis: Any) -> None:
    """MONAI keeps "no_channel" as NaN."""
    if axis not in (None, -1, 3, "no_channel") and not numpy.isnan(axis):
        raise ValueError(f"channel_dim {axis} is not supported: channels must be along a scan's fourth axis")
