"""What a person looks at first: a picture of the labels, and their volumes."""

import colorsys
import csv
import io
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy
from PIL import Image

from voxboost.scans.scan import Scan

_PANEL = 384  # pixels
_OPACITY = 0.45
_GOLDEN = 0.618034  # steps of this round the colour wheel keep neighbouring labels apart


class Volume(NamedTuple):
    label: int
    name: str
    voxels: int
    millilitres: float


def volumes(labels: numpy.ndarray, voxel_millilitres: float, names: Mapping[int, str]) -> list[Volume]:
    """Of every label that is named or present, apart from the background."""
    counts = numpy.zeros(max(int(labels.max()), *names, 0) + 1, numpy.int64)
    for plane in labels:
        counts += numpy.bincount(plane.ravel(), minlength=len(counts))
    listed = sorted({*names, *counts.nonzero()[0].tolist()} - {0})
    return [Volume(each, names.get(each, ""), int(counts[each]), counts[each] * voxel_millilitres) for each in listed]


def write_volumes(path: Path, rows: list[Volume]) -> None:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(Volume._fields)
    for label, name, voxels, millilitres in rows:
        is_formula = name.lstrip()[:1] in ("=", "+", "-", "@")  # to a spreadsheet
        writer.writerow([label, f"'{name}" if is_formula else name, voxels, f"{millilitres:.6g}"])
    encoding = "ascii" if text.getvalue().isascii() else "utf-8-sig"  # Excel needs the mark
    path.write_text(text.getvalue(), encoding, errors="backslashreplace", newline="")


def read_voxel_counts(path: Path) -> dict[int, int] | None:
    """Of the labels that a table lists as present. None if it is no longer such a table."""
    try:
        with open(path, encoding="utf-8-sig", errors="replace", newline="") as file:
            return {int(row["label"]): int(row["voxels"]) for row in csv.DictReader(file) if int(row["voxels"])}
    except (OSError, ValueError, TypeError, KeyError, csv.Error):
        return None


def write_preview(path: Path, scan: Scan, labels: numpy.ndarray) -> None:
    """Axial, coronal and sagittal slices through the most labelled voxels, with the patient's left on the left."""
    turn, spacing = scan.grid.turning("RAS"), scan.grid.turned("RAS").spacing[::-1]
    voxels, labels = turn(scan.voxels[0]), turn(labels)
    low, high = numpy.percentile(voxels[::4, ::4, ::4], [0.5, 99.5])
    palette = numpy.array([colorsys.hsv_to_rgb(i * _GOLDEN % 1, 0.8, 1) for i in range(256)])
    picture = Image.new("RGB", (3 * _PANEL, _PANEL))
    for axis in range(3):
        others = tuple(other for other in range(3) if other != axis)
        sparse = labels[tuple(slice(None, None, 1 if each == axis else 4) for each in range(3))]
        counts = numpy.count_nonzero(sparse, others)
        fullest = numpy.flatnonzero(counts == counts.max())
        place = (slice(None),) * axis + (fullest[len(fullest) // 2],)
        grey = numpy.clip((voxels[place] - low) / ((high - low) or 1), 0, 1)[..., None]
        colours = grey + (palette[labels[place].astype(numpy.uint8)] - grey) * _OPACITY * (labels[place] > 0)[..., None]
        height, width = (labels.shape[other] * spacing[other] for other in others)
        size = [max(round(length * _PANEL / max(height, width)), 1) for length in (width, height)]
        panel = Image.fromarray((colours[::-1] * 255).astype(numpy.uint8)).resize(
            (size[0], size[1]), Image.Resampling.NEAREST
        )
        picture.paste(panel, (axis * _PANEL + (_PANEL - size[0]) // 2, (_PANEL - size[1]) // 2))
    picture.save(path, "PNG")
