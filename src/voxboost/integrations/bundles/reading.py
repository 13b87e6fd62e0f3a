"""voxboost reads a bundle's scans itself, so the bundle must not ask for them to be read another way."""

from typing import Any

import numpy
import torch
from monai import data
from monai.utils import get_equivalent_dtype

from voxboost.integrations.bundles.postprocessing import stock_name

STEPS = ("LoadImaged", "EnsureChannelFirstd")
_PLAIN_OPTIONS = {
    "as_closest_canonical": False,
    "reverse_indexing": False,
    "affine_lps_to_ras": True,
    "swap_ij": True,
    "index_order": "F",
}
_SCAN_READERS = (data.NibabelReader, data.ITKReader, data.PydicomReader, data.NrrdReader)
_NOT_FOR_READERS = {"_target_", "keys", "reader", "dtype", "image_only", "ensure_channel_first", "allow_missing_keys"}


def drop_plain_reader(settings: dict[str, Any]) -> None:
    """Of a `LoadImaged` in the configuration. Merely to make an ITKReader would need ITK."""
    if str(settings.get("reader")).lower() == "itkreader" and settings.keys() <= _NOT_FOR_READERS:
        del settings["reader"]


def check(step: Any) -> None:
    if stock_name(step) == "EnsureChannelFirstd":
        _check_channels(step.adjuster.input_channel_dim)
        return
    loader = step._loader
    if get_equivalent_dtype(loader.dtype, torch.Tensor) not in (None, torch.float32, torch.float64):
        raise ValueError(f"LoadImaged with dtype {loader.dtype} is not supported")
    if not loader.auto_select and type(loader.readers[-1]) not in _SCAN_READERS:
        raise ValueError(f"LoadImaged with the reader {type(loader.readers[-1]).__name__} is not supported")
    for reader in (each for each in loader.readers if type(each) in _SCAN_READERS):
        _check_channels(reader.channel_dim)
        for name, plain in _PLAIN_OPTIONS.items():
            if getattr(reader, name, plain) != plain:
                raise ValueError(f"LoadImaged with {name} {getattr(reader, name)} is not supported")


def _check_channels(axis: float | None) -> None:
    """MONAI keeps "no_channel" as NaN."""
    if axis not in (None, -1, 3) and not numpy.isnan(axis):
        raise ValueError(f"channel_dim {axis} is not supported: channels must be along a scan's fourth axis")
