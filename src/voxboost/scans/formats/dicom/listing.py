"""Sorts a folder's DICOM files into scans, and what is no part of one."""

import filecmp
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from voxboost.scans.formats.dicom import geometry, headers
from voxboost.scans.formats.dicom.headers import Frame
from voxboost.scans.scan import Series

_SECTIONAL = re.compile(r"\b(CT|MR|PET|Positron)\b")  # classes whose images should say where they are
_SURVEY = re.compile(r"locali[sz]er|scout|survey|topogram|surview", re.IGNORECASE)
_MOST_SURVEY_SLICES = 9
_SERIES_TAG = 0x0020000E


class Listing(NamedTuple):
    series: dict[str, Series]  # by their identifiers
    left_out: dict[str, list[Path]]  # by what they are


class _Image(NamedTuple):
    path: Path
    frames: list[Frame]  # none if it cannot be read
    instance: str = ""
    is_sectional: bool = True
    is_called_survey: bool = False


def sort_into_series(paths: Sequence[Path]) -> Listing:
    """An unreadable slice stays in any series that it may be from, which then fails rather than being shorter."""
    images: dict[str, list[_Image]] = defaultdict(list)
    orphans: list[Path] = []  # they end before saying which series they are from
    left_out: dict[str, list[Path]] = defaultdict(list)
    for path in paths:
        identifier = None
        try:
            dataset = headers.load(path)
            if other := headers.other_object(dataset):
                left_out[other].append(path)
                continue
            identifier = (
                str(dataset.get("SeriesInstanceUID") or "") if headers.goes_past(dataset, _SERIES_TAG) else None
            )
            image = _Image(
                path,
                headers.frames_of(path, dataset),
                str(dataset.get("SOPInstanceUID", "")),
                bool(_SECTIONAL.search(headers.class_of(dataset).name)),
                bool(_SURVEY.search(str(dataset.get("SeriesDescription", "")))),
            )
        except Exception:  # reading it will say why
            image = _Image(path, [])
        if identifier is None:
            orphans.append(path)
        else:
            images[identifier].append(image)
    chosen = {name: _volume_among(members, left_out) for name, members in images.items()}
    series = {name: Series((*orphans, *files)) for name, files in sorted(chosen.items()) if files}
    if orphans and not series:
        series[""] = Series(tuple(orphans))
    return Listing(series, left_out)


def _volume_among(images: Sequence[_Image], left_out: dict[str, list[Path]]) -> tuple[Path, ...]:
    """Those files of one series that make its scan, in order if they have one."""
    images = _without_pictures(_without_copies(images, left_out), left_out)
    paths, frames = tuple(image.path for image in images), [frame for image in images for frame in image.frames]
    if not all(image.frames for image in images):
        return paths
    is_stack = all(map(geometry.is_placed, frames)) and len({str(frame.position) for frame in frames}) > 1
    if not is_stack and not any(image.is_sectional for image in images):
        left_out["pictures that form no volume, such as a report's pages"] += paths
        return ()
    if len(frames) == 1:
        left_out["single slice"] += paths
        return ()
    if not all(map(geometry.is_placed, frames)):
        return paths
    is_survey = images[0].is_called_survey and len(frames) <= _MOST_SURVEY_SLICES
    stack = [] if is_survey else geometry.main_stack(frames)
    kept = dict.fromkeys(frame.file for frame in (stack and geometry.in_order(stack)))
    left_out["localiser" if stack or is_survey else "localiser, or slices in several planes"] += [
        path for path in paths if path not in kept
    ]
    return tuple(kept)


def _without_pictures(images: Sequence[_Image], left_out: dict[str, list[Path]]) -> list[_Image]:
    """Some scanners file a dose screen, as a secondary capture, in the series that it is about."""
    shapes = {frame.shape for image in images if image.is_sectional for frame in image.frames}
    kept = []
    for image in images:
        fits = all(geometry.is_placed(frame) and frame.shape in shapes for frame in image.frames)
        if shapes and not image.is_sectional and not fits:
            left_out["picture among a scan's slices, such as a dose report"].append(image.path)
        else:
            kept.append(image)
    return kept


def _without_copies(images: Sequence[_Image], left_out: dict[str, list[Path]]) -> list[_Image]:
    firsts: dict[str, _Image] = {}
    kept = []
    for image in images:
        first = firsts.setdefault(image.instance, image)
        if image.instance and first is not image and filecmp.cmp(first.path, image.path, shallow=False):
            left_out["copy of another file"].append(image.path)
        else:
            kept.append(image)
    return kept
