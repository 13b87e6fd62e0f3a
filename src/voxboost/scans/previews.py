"""A picture of a scan's labels: outlines on several slices, with a legend."""

import unicodedata
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy
from PIL import Image, ImageDraw, ImageFont

from voxboost.core.messages import printable
from voxboost.scans.scan import Scan
from voxboost.scans.structures import Structure, colour_of

_PANEL, _LINE, _MARGIN = 224, 18, 6  # pixels
_LEGEND_COLUMNS, _MOST_IN_LEGEND = 6, 132
# Each panel's axis in a RAS array [k, j, i], and the share of the labelled voxels that lie before its slice.
_SLICES = (0, 0.1), (0, 0.35), (0, 0.65), (0, 0.9), (1, 0.5), (2, 0.5)
_SIDES = ("LR", "LR", "PA")  # at a panel's left and right, by its axis
_SAMPLED = 1 << 18  # voxels


def write(path: Path, name: str, scan: Scan, labels: numpy.ndarray, structures: Sequence[Structure]) -> None:
    """Four axial slices, a coronal and a sagittal one, with the patient's left on the left."""
    turn, spacing = scan.grid.turning("RAS"), scan.grid.turned("RAS").spacing[::-1]
    voxels, labels = turn(scan.voxels[0]), turn(labels)
    if scan.grid.is_picture:  # whose rows count downwards
        voxels, labels = voxels[:, ::-1], labels[:, ::-1]
    step = max(round((labels.size / _SAMPLED) ** (1 / 3)), 1)
    low, high = numpy.percentile(voxels[::step, ::step, ::step], [0.5, 99.5])
    entries, font = [each for each in structures if each.voxels], ImageFont.load_default(_LINE - 5)
    rows = -(-min(len(entries), _MOST_IN_LEGEND + 1) // _LEGEND_COLUMNS)
    picture = Image.new("RGB", (len(_SLICES) * _PANEL, _PANEL + (1 + rows) * _LINE + 3 * _MARGIN))
    pen, top = ImageDraw.Draw(picture), _LINE + _MARGIN
    remark = "" if scan.grid.is_oriented else "   (its file does not say which side is which)"
    pen.text((_MARGIN, _MARGIN), _drawable(printable(name)) + remark, "white", font)
    counts = [_counts(labels, axis, step) for axis in range(3)]
    for number, (axis, share) in enumerate(_SLICES[:1] if scan.grid.is_picture else _SLICES):
        place = (slice(None),) * axis + (int(numpy.searchsorted(counts[axis], share * counts[axis][-1])),)
        grey = numpy.clip((voxels[place] - low) / ((high - low) or 1), 0, 1)
        panel = _panel(grey[::-1], labels[place][::-1], [spacing[other] for other in range(3) if other != axis])
        picture.paste(panel, (number * _PANEL + (_PANEL - panel.width) // 2, top + (_PANEL - panel.height) // 2))
        for side, x in zip(_SIDES[axis] * scan.grid.is_oriented, (2 * _MARGIN, _PANEL - 2 * _MARGIN), strict=False):
            pen.text((number * _PANEL + x, top + _PANEL // 2), side, "white", font, "mm", stroke_width=2, stroke_fill=0)
    _draw_legend(pen, entries, top + _PANEL + _MARGIN, picture.width // _LEGEND_COLUMNS, font)
    picture.save(path, "PNG", compress_level=1, compress_type=zlib.Z_RLE)  # the quickest, for a cohort of small scans


def _drawable(text: str) -> str:
    """Pillow's own font has little more than ASCII."""
    bare = "".join(each for each in unicodedata.normalize("NFKD", text) if not unicodedata.combining(each))
    return bare.encode("ascii", "backslashreplace").decode()


def _counts(labels: numpy.ndarray, axis: int, step: int) -> numpy.ndarray:
    """Of the labelled voxels up to each slice; or of the slices, if there are none."""
    for each in (step, 1):
        sparse = labels[tuple(slice(None, None, 1 if other == axis else each) for other in range(3))]
        counts = numpy.array([numpy.count_nonzero(plane) for plane in numpy.moveaxis(sparse, axis, 0)])
        if counts.any():
            return counts.cumsum()
    return numpy.arange(1, len(counts) + 1)


def _panel(grey: numpy.ndarray, labels: numpy.ndarray, spacing: Sequence[float]) -> Image.Image:
    lengths = numpy.multiply(labels.shape, spacing)
    height, width = (max(round(length * (_PANEL - 2) / lengths.max()), 1) for length in lengths)
    image = Image.fromarray((grey * 255).astype(numpy.uint8)).resize((width, height), Image.Resampling.BILINEAR)
    shown = numpy.array(Image.fromarray(labels.astype(numpy.int32)).resize((width, height), Image.Resampling.NEAREST))
    around = numpy.pad(shown, 1)
    neighbours = around[:-2, 1:-1], around[2:, 1:-1], around[1:-1, :-2], around[1:-1, 2:]
    is_outline = (shown != 0) & (numpy.stack(neighbours) != shown).any(0)
    present, which = numpy.unique(shown[is_outline], return_inverse=True)
    colours = numpy.array(image.convert("RGB"))
    colours[is_outline] = numpy.array(list(map(colour_of, present.tolist()))).reshape(-1, 3)[which]
    return Image.fromarray(colours)


def _draw_legend(pen: Any, entries: Sequence[Structure], top: int, width: int, font: Any) -> None:
    for number, entry in enumerate(entries[: _MOST_IN_LEGEND + 1]):
        x, y = _MARGIN + number % _LEGEND_COLUMNS * width, top + number // _LEGEND_COLUMNS * _LINE
        if number == _MOST_IN_LEGEND:
            pen.text((x, y), f"and {len(entries) - number} more", "white", font)
            continue
        text = _drawable(entry.title)[:60]
        while font.getlength(text) > width - _LINE - _MARGIN:
            text = text[:-2] + "…"
        pen.rectangle((x, y + 3, x + _LINE - 7, y + _LINE - 4), entry.colour)
        pen.text((x + _LINE, y), text, "white", font)
