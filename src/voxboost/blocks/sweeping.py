"""Computes a run of neighbouring blocks in one sweep of the window."""

import contextlib
import math
import zlib
from collections.abc import Generator, Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy
import torch

from voxboost.blocks import boxes
from voxboost.blocks.boxes import Box
from voxboost.blocks.volumes import Framing, Volume
from voxboost.blocks.workers import Report, Resident
from voxboost.core.geometry import Samples
from voxboost.ops import labels as label_operators
from voxboost.windows import blending, labelling, margins
from voxboost.windows.blending import Sweep
from voxboost.windows.confidence import Confidence
from voxboost.windows.ensemble import Ensemble
from voxboost.windows.tiling import Tiling

READ_PLANES = 64  # at once. Chunks are usually a multiple of it, or a fraction.


class Networks(Protocol):
    def running(self, channels: int, as_image: bool) -> contextlib.AbstractContextManager[Ensemble]: ...


class Traits(NamedTuple):
    """What the first window shows of the networks."""

    margin: Sequence[int]
    classes: int
    features: int  # that are blended for each voxel
    gives_probabilities: bool
    weight_bytes: int


class Finished(NamedTuple):
    box: Box
    values: numpy.ndarray  # labels [D, H, W], or an image [channels, D, H, W]
    confidence: Confidence
    inputs: Sequence[tuple[Box, int]] = ()  # parts of the network's volume that cover all it read, with their checksums


class Job(NamedTuple):
    networks: Resident[Networks]
    framing: Framing
    patch: Sequence[int]
    overlap: float | None
    mirror: Sequence[int]
    regions: Sequence[int] | None
    as_image: bool
    keeps_records: bool = False  # of each block's confidence and inputs

    def tiling(self, margin: Sequence[int]) -> Tiling:
        return Tiling.for_network(self.framing.volume.shape[1:], self.patch, self.overlap, margin)

    def largest_label(self, traits: Traits) -> int:
        return labelling.largest_label(self.regions, traits.classes)

    def dtype(self, traits: Traits) -> numpy.dtype:
        return numpy.dtype(numpy.float32) if self.as_image else labelling.type_for(self.largest_label(traits))

    def channels(self, traits: Traits) -> tuple[int, ...]:
        """The result's axes before those of space."""
        return (traits.classes,) if self.as_image else ()

    def probe(self, _: Report) -> Traits:
        """Runs the first window."""
        volume = self.framing.volume
        with self.networks.get().running(volume.shape[0], self.as_image) as ensemble:

            def first_voxel() -> torch.Tensor:
                sweep = Sweep(ensemble, self.tiling(ensemble.margin))
                return next(blending.finished_planes(sweep, _Windows(volume), 0, boxes.whole((1, 1, 1))))

            classes = margins.fitting(ensemble, (volume.shape[0], *self.patch), first_voxel).shape[-1]
            labelling.checked_regions(self.regions, classes)
            features, are_probabilities = ensemble.feature_count, ensemble.gives_probabilities
            return Traits(ensemble.margin, classes, features, are_probabilities, ensemble.weight_bytes)

    def blocks(self, traits: Traits, run: Sequence[Box], report: Report) -> Generator[Finished, None, None]:
        """The run's blocks follow each other along the axis of the sweep."""
        framing, tiling = self.framing, self.tiling(traits.margin)
        axis, records = tiling.longest_axis(framing.volume.shape[1:]), _Records()
        order = blending.axis_first(axis)
        computed = boxes.shared(framing.turned(boxes.around(run)), framing.crop)
        with self.networks.get().running(framing.volume.shape[0], self.as_image) as ensemble:
            ensemble.margin = traits.margin
            ensemble.assume(traits.gives_probabilities)
            sweep = Sweep(ensemble, tiling, self.mirror, lambda done, total: report(done / total))
            planes = self._planes(sweep, axis, computed, records) if computed else iter(())

            def finished(box: Box) -> Finished:
                values = numpy.zeros((*self.channels(traits), *boxes.size_of(box)), self.dtype(traits))
                if not (part := boxes.shared(framing.turned(box), framing.crop)):
                    return Finished(box, values, Confidence())
                own = boxes.within(framing.turned(box), part)
                view = numpy.moveaxis(values, [framing.order[each] - 3 for each in order], [0, 1, 2])
                for plane in view[tuple(own[each] for each in order)]:
                    plane[:] = next(planes)
                return Finished(box, values, *records.take(self._reach(tiling, self._sampling(part)[1])))

            yield from map(finished, run)

    def _planes(self, sweep: Sweep, axis: int, box: Box, records: "_Records") -> Iterator[numpy.ndarray]:
        """Of the result, across the network's `axis`."""
        volume, ensemble = self.framing.volume, sweep.ensemble
        samples, region = self._sampling(box)

        def checked(logits: torch.Tensor) -> torch.Tensor:
            labelling.check_range(sweep, torch.stack(logits.aminmax()))
            if self.keeps_records and not self.as_image:
                labelling.weigh(sweep, logits, self.regions, math.prod(volume.shape[1:]), records.confidence)
            return logits

        rows = _Rows(volume, axis, self._reach(sweep.tiling, region), records if self.keeps_records else None)
        chunks = map(checked, blending.finished_planes(sweep, rows, axis, region))
        ordered = [samples[each] for each in blending.axis_first(axis)]
        for _, scores, own in labelling.resampling_steps(chunks, ordered, self.as_image):
            if self.as_image:
                yield from label_operators.resample(scores, own).cpu().numpy()
            else:
                regions = labelling.checked_regions(self.regions, scores.shape[-1])
                threshold = 0.5 if regions and ensemble.gives_probabilities else 0
                yield from labelling.painted(labelling.chosen(scores, own, regions, threshold).cpu(), regions)

    def _sampling(self, box: Box) -> tuple[list[Samples], Box]:
        """How a box of the turned result is resampled, and from which region of the network's grid."""
        framing, samples, region = self.framing, [], []
        for axis, part in enumerate(boxes.within(framing.crop, box)):
            lengths = framing.volume.shape[1 + axis], boxes.size_of(framing.crop)[axis]
            all_samples = Samples.between(*lengths, nearest=axis in framing.nearest_axes)
            region.append(slice(int(all_samples.below[part.start]), int(all_samples.above[part.stop - 1]) + 1))
            samples.append(all_samples.part(part.start, part.stop, region[-1].start))
        return samples, tuple(region)

    def _reach(self, tiling: Tiling, region: Box) -> Box:
        """The voxels that a region's windows read."""
        box, size = [], self.framing.volume.shape[1:]
        for axis, (part, side, margin) in enumerate(zip(region, tiling.weights.shape, tiling.margin, strict=True)):
            starts = tiling.reaching(axis, part)
            first, end, length = starts[0] - margin, starts[-1] + side + margin, size[axis]
            if any(tiling.margin):  # what lies beyond a face is read from as far within it
                first, end = min(first, 2 * length - 1 - end), max(end, 1 - first)
            box.append(slice(max(first, 0), min(end, length)))
        return tuple(box)


def checksum(voxels: torch.Tensor) -> int:
    return zlib.crc32(voxels.contiguous().numpy().data)


class _Records:
    """What is gathered for the block that is being filled."""

    def __init__(self) -> None:
        self.confidence, self.inputs = Confidence(), list[tuple[Box, int]]()

    def take(self, reach: Box) -> tuple[Confidence, list[tuple[Box, int]]]:
        """For a block whose windows read that box. No later one reads further back."""
        confidence, self.confidence = self.confidence, Confidence()
        own = [each for each in self.inputs if boxes.shared(each[0], reach)]
        self.inputs = self.inputs[self.inputs.index(own[0]) :] if own else self.inputs
        return confidence, own


class _Windows:
    """Reads each window on its own."""

    def __init__(self, volume: Volume) -> None:
        self._volume, self.shape = volume, volume.shape

    def __getitem__(self, index: Sequence[slice]) -> torch.Tensor:
        return self._volume.read(tuple(index[1:]))


class _Rows:
    """Holds the planes of a box that the current row of windows lies in, so that each is read once."""

    def __init__(self, volume: Volume, axis: int, box: Box, records: _Records | None) -> None:
        self._volume, self._axis, self._box, self._records, self.shape = volume, axis, box, records, volume.shape
        self._held: dict[int, tuple[Box, torch.Tensor]] = {}

    def __getitem__(self, index: Sequence[slice]) -> torch.Tensor:
        wanted, axis = tuple(index[1:]), self._axis
        numbers = range(wanted[axis].start // READ_PLANES, (wanted[axis].stop - 1) // READ_PLANES + 1)
        self._held = {number: each for number, each in self._held.items() if number in numbers}
        parts = []
        for number in numbers:
            if number not in self._held:
                self._held[number] = self._read(number)
            box, voxels = self._held[number]
            parts.append(voxels[(slice(None), *boxes.within(box, boxes.shared(box, wanted) or wanted))])
        return torch.cat(parts, 1 + axis) if len(parts) > 1 else parts[0]

    def _read(self, number: int) -> tuple[Box, torch.Tensor]:
        axis, along = self._axis, self._box[self._axis]
        planes = slice(max(number * READ_PLANES, along.start), min((number + 1) * READ_PLANES, along.stop))
        box = (*self._box[:axis], planes, *self._box[axis + 1 :])
        voxels = self._volume.read(box).contiguous()
        if self._records:
            self._records.inputs.append((box, checksum(voxels)))
        return box, voxels
