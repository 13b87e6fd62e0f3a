"""Stores each block with its measurements, and describes the whole result from those."""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy
import torch

from voxboost.blocks import boxes
from voxboost.blocks.boxes import Box
from voxboost.blocks.sweeping import Finished, checksum
from voxboost.blocks.volumes import Volume
from voxboost.blocks.workers import Report
from voxboost.scans import previews, structures
from voxboost.scans.formats import voxel_sizes
from voxboost.scans.large.journal import Journal, step_of
from voxboost.scans.large.pyramid import Pyramid
from voxboost.scans.scan import Scan
from voxboost.scans.stores.stored import Stored
from voxboost.scans.structures import Structure
from voxboost.windows.confidence import Confidence

_PIECE = (128, 256, 256)  # of the scan, that is read at once


class Measured(NamedTuple):
    structures: list[Structure]
    confidence: float | None
    missing: int  # voxels of the scan that were NaN or infinite
    thumbnail: numpy.ndarray  # its first channel, on the pyramid's coarsest grid

    def notes(self) -> Iterator[str]:
        if self.missing:
            yield f"{self.missing:,} voxels are NaN or infinite, and were read as 0"
        if self.thumbnail.min() == self.thumbnail.max():
            yield f"every voxel that was sampled is {self.thumbnail.min():g}, so its chunks may be missing"


class Keeper(NamedTuple):
    """A `Sink` of blocks."""

    journal: Journal
    pyramid: Pyramid
    scan: Stored

    def has(self, box: Box) -> bool:
        return self.journal.has(step_of("block", box))

    def put(self, block: Finished) -> None:
        self.journal.check_wanted()
        written = self.pyramid.write(0, block.box, block.values)
        inputs = [[*(end for part in box for end in (part.start, part.stop)), crc] for box, crc in block.inputs]
        facts = self._facts(block)
        self.journal.save(
            step_of("block", block.box), written, confidence=block.confidence.totals(), inputs=inputs, **facts
        )

    def drop_if_outdated(self, volume: Volume, box: Box, report: Report) -> None:
        """After the scan's files have changed, as by mending a chunk. `volume` is what the network would now get."""
        self.journal.check_wanted()
        if not self.has(box):
            return
        facts = self.journal.load(step := step_of("block", box))
        read = [(volume, tuple(map(slice, row[0:6:2], row[1:6:2])), row[6]) for row in facts["inputs"].tolist()]
        read += [
            (self.scan, *pair) for pair in zip(boxes.pieces(box, _PIECE), facts["checksums"].tolist(), strict=True)
        ]
        if any(checksum(source.read(part)) != crc for source, part, crc in read):
            self.journal.drop(step)

    def _facts(self, block: Finished) -> dict[str, Any]:
        length = 1 if self.pyramid.channels else int(block.values.max()) + 1
        totals, missing, checksums = numpy.zeros((1 + self.scan.shape[0], length)), 0, []
        places = self.pyramid.sampled(block.box)
        thumbnail = numpy.empty(list(map(len, places)), numpy.float32)
        for piece in boxes.pieces(block.box, _PIECE):
            voxels, count = self.scan.read_counting(piece)
            missing += count
            checksums.append(checksum(torch.from_numpy(voxels)))
            if not self.pyramid.channels:
                structures.add_up(totals, block.values[boxes.within(block.box, piece)], voxels)
            own = self.pyramid.sampled(piece)
            sampled = voxels[0][numpy.ix_(*(each - part.start for each, part in zip(own, piece, strict=True)))]
            thumbnail[numpy.ix_(*map(numpy.searchsorted, places, own))] = sampled
        return {"totals": totals, "missing": missing, "thumbnail": thumbnail, "checksums": checksums}

    def measured(self, blocks: Sequence[Box], names: Mapping[int, str]) -> Measured:
        places = self.pyramid.sampled(boxes.whole(self.pyramid.size))
        thumbnail = numpy.empty(list(map(len, places)), numpy.float32)
        totals, confidences, missing = numpy.zeros((1 + self.scan.shape[0], max([0, *names]) + 1)), [], 0
        for box in blocks:
            facts = self.journal.load(step_of("block", box))
            length = facts["totals"].shape[1]
            totals = numpy.pad(totals, [(0, 0), (0, max(length - totals.shape[1], 0))])
            totals[:, :length] += facts["totals"]
            thumbnail[numpy.ix_(*map(numpy.searchsorted, places, self.pyramid.sampled(box)))] = facts["thumbnail"]
            confidences.append(facts["confidence"].tolist())
            missing += int(facts["missing"])
        if missing == math.prod(self.scan.shape):
            raise ValueError(f"all {missing:,} voxels are NaN or infinite")
        found = [] if self.pyramid.channels else structures.from_totals(totals, self.scan.grid, names)
        return Measured(found, Confidence.joined(confidences).figure, missing, thumbnail)

    def write_preview(self, path: Path, name: str, measured: Measured) -> None:
        """An image shows its own first channel."""
        coarsest, order = self.pyramid.array(len(self.pyramid.factors) - 1), self.scan.to_zyx
        if self.pyramid.channels:
            grey, labels = coarsest[0], numpy.zeros(coarsest.shape[1:], numpy.uint8)
        else:
            grey, labels = measured.thumbnail, coarsest[:]
        grey, labels = grey.transpose(order), labels.transpose(order)
        factors = [self.pyramid.factors[-1][axis] for axis in order[::-1]]
        grid = voxel_sizes.unplaced(labels.shape[::-1], list(numpy.multiply(self.scan.grid.spacing, factors)))
        previews.write(path, name, Scan(grey[None], grid), labels, measured.structures)
