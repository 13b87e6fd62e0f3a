"""The metadata that makes a finished pyramid an OME-Zarr image."""

import json
from collections.abc import Sequence
from typing import Any

import zarr

from voxboost.core import files
from voxboost.core.messages import printable
from voxboost.scans.formats import units
from voxboost.scans.large.pyramid import Pyramid
from voxboost.scans.stores import ome_zarr
from voxboost.scans.stores.stored import Stored
from voxboost.scans.structures import Structure

_UNITS = {units.millimetres_in(name): name for name in ("millimeter", "micrometer", "nanometer", "angstrom")}


def version_for(scan: Stored) -> str:
    return scan.description.ome_version or "0.5"


def write(pyramid: Pyramid, scan: Stored, name: str, structures: Sequence[Structure]) -> None:
    version = version_for(scan)
    image = ome_zarr.MODELS[version].Image.model_validate({"multiscales": [_multiscale(pyramid, scan, name)]})
    metadata = image.model_dump(mode="json", by_alias=True, exclude_none=True)
    if not pyramid.channels:
        metadata["image-label"] = {"version": version, **_labels(structures)}
        _write_for_neuroglancer(pyramid, structures)
    group = zarr.open_group(zarr.storage.LocalStore(pyramid.folder), mode="r+")
    group.attrs.put(metadata if version == "0.4" else {"ome": metadata})


def _multiscale(pyramid: Pyramid, scan: Stored, name: str) -> dict[str, Any]:
    axes: list[dict[str, Any]] = [{"name": "c", "type": "channel"}] * len(pyramid.channels)
    for letter, length in zip(scan.letters, scan.lengths, strict=True):
        millimetres = units.millimetres_in(units.normalised(length.unit or ""))
        unit = _UNITS.get(millimetres, length.unit) if millimetres else length.unit
        axes.append({"name": letter, "type": "space", "unit": unit})
    datasets = []
    for level, factors in enumerate(pyramid.factors):
        pairs = list(zip(scan.lengths, factors, strict=True))
        scale = [1.0] * len(pyramid.channels) + [each.size * factor for each, factor in pairs]
        shift = [0.0] * len(pyramid.channels) + [each.origin + each.size * (factor - 1) / 2 for each, factor in pairs]
        steps = [{"type": "scale", "scale": scale}, {"type": "translation", "translation": shift}]
        datasets.append({"path": str(level), "coordinateTransformations": steps})
    return {"name": printable(name), "axes": axes, "datasets": datasets, "type": "mean" if pyramid.channels else "mode"}


def _labels(structures: Sequence[Structure]) -> dict[str, Any]:
    """The library's own classes would drop the names, and write numbers that ome-zarr-py refuses."""
    colours = [{"label-value": each.label, "rgba": [*each.colour, 255]} for each in structures]
    names = [{"label-value": each.label, "name": each.title} for each in structures]
    return {"colors": colours, "properties": names} if structures else {}


def _write_for_neuroglancer(pyramid: Pyramid, structures: Sequence[Structure]) -> None:
    """It reads no names from OME's metadata, but takes these as a layer's second source."""
    names = {"id": "label", "type": "label", "values": [each.title for each in structures]}
    listed = {"ids": [str(each.label) for each in structures], "properties": [names]}
    (folder := pyramid.folder / "segment_properties").mkdir(exist_ok=True)
    files.write_text(folder / "info", json.dumps({"@type": "neuroglancer_segment_properties", "inline": listed}))
