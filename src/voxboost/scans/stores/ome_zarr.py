"""OME-Zarr images, versions 0.4 and 0.5, and bare Zarr arrays."""

import functools
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pydantic
import zarr
from yaozarrs import v04, v05

from voxboost.scans.formats import names
from voxboost.scans.scan import BadScan
from voxboost.scans.stores.description import Description, Length, Selection, letters_for, named

MODELS: dict[str, Any] = {"0.4": v04, "0.5": v05}


def _opened(path: Path) -> Any:
    return zarr.open(zarr.storage.LocalStore(path, read_only=True), mode="r")


def _metadata(node: Any) -> Mapping[str, Any]:
    attributes = node.attrs.asdict()
    return attributes.get("ome", attributes)


def describe(path: Path, selection: Selection) -> Description:
    found = _describe(path, selection)
    return found._replace(name=os.path.relpath(found.files[0], path))


def _describe(path: Path, selection: Selection) -> Description:
    place = path / (selection.dataset or "").strip("/")
    if not names.has_zarr_metadata(place):
        raise BadScan(path, f"it has no array or image {selection.dataset}" if selection.dataset else "it is not Zarr")
    node = _opened(place)
    while isinstance(node, zarr.Group) and "multiscales" not in _metadata(node):
        place = _only_member(path, place, _metadata(node))
        node = _opened(place)
    if isinstance(node, zarr.Group):
        return _of_image(path, place, None, selection)
    image = next((each for each in Path(os.path.abspath(place)).parents[:2] if _has_level(each, place)), None)
    return _of_image(path, image, place, selection) if image else _of_array(place, node)


def _only_member(path: Path, group: Path, metadata: Mapping[str, Any]) -> Path:
    members = sorted(each for each in group.iterdir() if each.name != "OME" and names.has_zarr_metadata(each))
    if len(members) == 1:
        return members[0]
    if not members:
        raise BadScan(path, "it holds no image or array")
    kind = "it is a plate" if "plate" in metadata else "it holds several images"
    choices = named([each.relative_to(path).as_posix() for each in members])
    raise BadScan(path, f"{kind}: pick one with --dataset, from {choices}")


def _has_level(image: Path, array: Path) -> bool:
    if not names.has_zarr_metadata(image):
        return False
    pyramids = _metadata(_opened(image)).get("multiscales", ())
    return any(_names_level(image, each, array) for each in pyramids)


def _of_array(place: Path, array: Any) -> Description:
    given = getattr(array.metadata, "dimension_names", None)
    axes = letters_for(given or array.attrs.get("_ARRAY_DIMENSIONS") or array.attrs.get("axis_names"), array.ndim)
    opener = functools.partial(_opened, place)
    return Description(opener, array.shape, array.dtype, axes, [place], chunks=array.chunks)


def _of_image(path: Path, image: Path, level: Path | None, selection: Selection) -> Description:
    """Its finest level, unless another is given."""
    metadata = _metadata(group := _opened(image))
    if not (pyramids := metadata["multiscales"]) or not isinstance(pyramids, list):
        raise BadScan(path, "its OME metadata breaks the standard (multiscales lists no image)")
    first = next((each for each in pyramids if level and _names_level(image, each, level)), pyramids[0])
    usual = "0.5" if group.metadata.zarr_format == 3 else "0.4"
    version = str(metadata.get("version") or first.get("version") or usual)
    if version not in MODELS:
        if level and selection.axes:
            return _of_array(level, _opened(level))
        advice = "name its array and that array's axes, as in --dataset 0 --axes tczyx"
        raise BadScan(path, f"it is OME-Zarr {version}, and only 0.4 and 0.5 are read. Convert it, or {advice}")
    pyramid = _validated(path, version, first)
    dataset = next(each for each in pyramid.datasets if not level or _is_at(image / each.path, level))
    place = image / dataset.path
    if not names.has_zarr_metadata(place):
        raise BadScan(path, f"its array {dataset.path} is missing")
    described = _of_array(place, _opened(place))
    if len(pyramid.axes) != len(described.shape):
        raise BadScan(path, f"it names {len(pyramid.axes)} axes, but its array has {len(described.shape)}")
    steps = [*dataset.coordinateTransformations, *(pyramid.coordinateTransformations or ())]
    return described._replace(
        axes=_axes(pyramid.axes),
        files=[place, *(each for each in (image / "zarr.json", image / ".zattrs") if each.exists())],
        lengths=[_length(steps, number, axis.unit) for number, axis in enumerate(pyramid.axes)],
        notes=[f"of its {len(pyramids)} pyramids, the first is read"] if len(pyramids) > 1 and not level else [],
        ome_version=version,
    )


def _is_at(first: Path, second: Path) -> bool:
    return os.path.abspath(first) == os.path.abspath(second)


def _names_level(image: Path, pyramid: Mapping[str, Any], level: Path) -> bool:
    return any(_is_at(image / each["path"], level) for each in pyramid["datasets"])


def _validated(path: Path, version: str, pyramid: Mapping[str, Any]) -> Any:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of what the standard only advises
            return MODELS[version].Multiscale.model_validate(pyramid)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        fault = f"{'.'.join(map(str, first['loc']))}: {' '.join(first['msg'].split())}".removeprefix(": ")
        raise BadScan(path, f"its OME metadata breaks the standard ({fault})") from None


def _axes(axes: Any) -> str | None:
    """Those of space may have any names, and are then in the usual order."""
    space = [each.name for each in axes if each.type == "space"]
    letters = iter(letters_for(space, len(space)) or "zyx"[-len(space) :])
    kinds = {"time": "t", "channel": "c"}
    return letters_for(
        [next(letters) if each.type == "space" else kinds.get(each.type, each.name) for each in axes], len(axes)
    )


def _length(steps: Any, axis: int, unit: str | None) -> Length:
    size, origin = 1.0, 0.0
    for step in steps:
        if step.type == "scale":
            size, origin = size * step.scale[axis], origin * step.scale[axis]
        else:
            origin += step.translation[axis]
    return Length(size, unit, origin)
