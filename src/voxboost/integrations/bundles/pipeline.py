"""Decides, for each scan, how far the streaming pass goes and where MONAI's own code takes over."""

import functools
import tempfile
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy
import torch
from torch import nn

from voxboost.core import torch_graphs
from voxboost.core.geometry import Samples
from voxboost.core.settings import Settings
from voxboost.integrations.bundles import tracing, windows
from voxboost.integrations.bundles.errors import blaming
from voxboost.integrations.bundles.evaluators import Evaluator
from voxboost.integrations.bundles.finishing import Finishing, are_probabilities
from voxboost.integrations.bundles.networks import Accelerated
from voxboost.integrations.bundles.numbering import Numbering
from voxboost.integrations.bundles.postprocessing import PREDICTION, Ending, Head
from voxboost.integrations.bundles.preprocessing import Preprocessing
from voxboost.scans.recipes import Inference, Prepared
from voxboost.scans.scan import Scan
from voxboost.windows import labelling
from voxboost.windows.ensemble import ready
from voxboost.windows.labelling import Placement
from voxboost.windows.probabilities import OnDisk, Probabilities


@dataclass
class Pipeline:
    path: Path  # of the config
    preprocessing: Preprocessing
    networks: Sequence[nn.Module]
    inferer: Any
    evaluator: Evaluator
    ending: Ending
    numbering: Numbering

    def __post_init__(self) -> None:
        self.windows = windows.Windows.of(self.inferer)
        self.head = self.ending.head if self._can_stream() else None
        self._runnables: dict[Settings, list[Any]] = {}
        self._inferring = threading.Lock()  # an inferer may keep state

    def _can_stream(self) -> bool:
        ending, head = self.ending, self.ending.head
        if not head or self.evaluator.kind or not windows.can_stream(self.inferer):
            return False
        if ending.gives_masks and (head.rest or not self.numbering.can_stream or not self.numbering.regions):
            return False
        inverts_ours = not head.inversion or (
            head.inversion.transform is self.preprocessing.transform
            and head.inversion.orig_keys[0] == self.preprocessing.keys[0]
        )
        return inverts_ours and len(self.preprocessing.keys) == 1

    def prepare(self, scan: Scan, orientation: str, most_voxels: int) -> Prepared:
        data, moves = self.preprocessing(scan, orientation, most_voxels)
        image = data[self.preprocessing.image_key(data)]
        finishing = Finishing(self.path, self.preprocessing, self.ending, data, scan, orientation)
        volume, before = self.windows.padded(image.as_subclass(torch.Tensor).float())
        grid = scan.grid.turned(orientation)
        prepared = Prepared(
            volume,
            Placement(scan.voxels.shape[1:]),
            self.windows.tiling(volume.shape[1:]),
            orientation=grid._replace(affine=data.get(self.preprocessing.keys[0], image).affine.numpy()).orientation,
            infer=functools.partial(self._by_monai, finishing, data),
        )
        head, moves = self.head, tracing.real_moves(moves)
        if not head or self.preprocessing.image_key(data) != self.preprocessing.keys[0]:
            return prepared
        is_nearest = not head.inversion or head.inversion.nearest_interp[0]
        picks_first = "AsDiscreted" in head.before_inversion or not head.inversion
        copies = tracing.copies_voxels(moves, is_nearest)
        copies_probabilities = copies and "Activationsd" in head.before_inversion
        if self.ending.gives_masks and tracing.crops(moves) and not (picks_first or copies_probabilities):
            return prepared  # the zeros that undo a crop would meet the threshold
        # Without an `Invertd` among the first steps, those after them, or the writer, see the network's grid.
        leaves_grid = bool(head.inversion) or not (head.rest or self._writer_resamples())
        tracks = tracing.trace(moves, grid.size, is_nearest) if leaves_grid and (copies or not picks_first) else None
        if tracks:
            mixes = not copies and "Activationsd" in head.before_inversion
            placement = _placement(scan, orientation, tracks, before, mixes)
            infer = functools.partial(self._streamed, finishing, head, volume, placement) if head.rest else None
            return prepared._replace(placement=placement, infer=infer)
        if copies or (picks_first and not self.ending.gives_masks):
            size = tuple(image.shape[1:])
            samples = [Samples.at(numpy.arange(side) + float(at)) for side, at in zip(size, before, strict=True)]
            placement = Placement(size, samples=samples)
            return prepared._replace(infer=functools.partial(self._picked_first, finishing, head, volume, placement))
        return prepared

    def _writer_resamples(self) -> bool:
        return bool(self.ending.saving and self.ending.saving.saver.meta_kwargs["resample"])

    def _label(
        self, inference: Inference, volume: torch.Tensor, placement: Placement, probabilities: Probabilities | None
    ) -> numpy.ndarray:
        return labelling.label(
            inference.sweep, volume, placement, self.numbering.regions, probabilities, inference.confidence
        )

    def _streamed(
        self, finishing: Finishing, head: Head, volume: torch.Tensor, placement: Placement, inference: Inference
    ) -> numpy.ndarray:
        """Streams to labels on the scan's grid, on which MONAI then runs the rest."""
        labels = self._label(inference, volume, placement, inference.probabilities)
        if inference.sweep.crew.rank != 0:
            return labels
        values = finishing.on_scan_grid(torch.from_numpy(finishing.view(labels)[None].astype(numpy.float32, "C")))
        return finishing.labels(finishing.run(head.rest, {PREDICTION: values}, is_inverted=True), self.numbering)

    def _picked_first(
        self, finishing: Finishing, head: Head, volume: torch.Tensor, placement: Placement, inference: Inference
    ) -> numpy.ndarray:
        """Streams to labels on the network's grid, so that MONAI inverts one channel and not one for each class."""
        with tempfile.TemporaryDirectory(prefix="voxboost-", ignore_cleanup_errors=True) as folder:
            file = Path(folder, "probabilities.npy")
            labels = self._label(inference, volume, placement, OnDisk(file) if inference.probabilities else None)
            if inference.sweep.crew.rank != 0:
                return labels
            if inference.probabilities:
                classes = len(numpy.load(file, mmap_mode="r"))
                is_sigmoid = self.ending.gives_masks or classes == 1
                finishing.keep(
                    inference.probabilities, classes, lambda n: numpy.array(numpy.load(file, "r")[n]), is_sigmoid
                )
        outputs = {PREDICTION: finishing.on_network_grid(labels[None].astype(numpy.float32))}
        result = finishing.run([*filter(None, [head.inversion]), *head.rest], outputs)
        return finishing.labels(result, None if self.ending.gives_masks else self.numbering)

    def _by_monai(self, finishing: Finishing, data: dict[str, Any], inference: Inference) -> numpy.ndarray:
        """Only the network is ours. Each rank of a crew does all the work."""
        key = self.preprocessing.image_key(data)
        outputs = self._predict(data, key, inference)
        for name in [name for name, value in outputs.items() if _is_like(value, data[key])]:
            outputs[name] = finishing.on_network_grid(outputs[name])
        self._note_scores(finishing, outputs, data[key], inference)
        return finishing.labels(finishing.run(self.ending.steps, outputs), self.numbering)

    def _predict(self, data: dict[str, Any], key: str, inference: Inference) -> dict[str, Any]:
        sweep, settings = inference.sweep, inference.settings
        total, done, reported = sweep.tiling.windows, 0, 0

        def count(windows: int, most: int = total - 1) -> None:
            nonlocal done, reported
            done += windows
            while sweep.progress and reported < min(done // len(self.networks), most):
                reported += 1
                sweep.progress(reported, total)

        with self._inferring, blaming(self.path, f"its {type(self.inferer).__name__} failed"):
            if settings not in self._runnables:
                self._runnables[settings] = [ready(network, settings) for network in self.networks]
            networks = [
                Accelerated(network, runnable, settings, sweep.ensemble.device, sweep.mirror, count)
                for network, runnable in zip(self.networks, self._runnables[settings], strict=True)
            ]
            outputs = self.evaluator.predict(data, key, self.inferer, networks)
        count(total * len(self.networks), total)
        return outputs

    def _note_scores(self, finishing: Finishing, outputs: dict[str, Any], image: Any, inference: Inference) -> None:
        """Checks the network's output, and takes the confidence and the probabilities from it."""
        scores = torch_graphs.first_leaf(outputs.get(PREDICTION, outputs))
        is_volume = _is_like(scores, image) and scores.is_floating_point()
        if inference.probabilities and not (is_volume and scores is outputs.get(PREDICTION) and self.ending.is_direct):
            raise ValueError(f"{self.path}: --probabilities is not possible, as its own steps combine or alter them")
        if not is_volume:
            return
        scores = scores.as_subclass(torch.Tensor)
        labelling.check_finite(torch.stack(scores.aminmax()), inference.settings.precision == "half")
        is_sigmoid = self.ending.activation == "sigmoid" or len(scores) == 1
        is_sigmoid = is_sigmoid or (self.ending.gives_masks and not self.ending.activation)
        is_activated = not self.ending.activation and are_probabilities(scores)
        inference.confidence.add(scores.movedim(0, -1), is_sigmoid, is_activated)
        if inference.probabilities and inference.sweep.crew.rank == 0:
            values = scores if is_activated else scores.sigmoid() if is_sigmoid else scores.softmax(0)
            finishing.keep(inference.probabilities, len(values), values.__getitem__, is_sigmoid)


def _is_like(value: Any, image: torch.Tensor) -> bool:
    return isinstance(value, torch.Tensor) and value.shape[1:] == image.shape[1:]


def _placement(
    scan: Scan, orientation: str, tracks: Sequence[tracing.Track], padding: Sequence[int], mixes_probabilities: bool
) -> Placement:
    turn = scan.grid.turning(orientation)
    box: Any = (..., *(track.box for track in tracks))

    def view(array: numpy.ndarray) -> numpy.ndarray:
        return numpy.moveaxis(turn(array), [-1 - track.axis for track in tracks], [-3, -2, -1])[box]

    samples = [Samples.at(track.positions + offset) for track, offset in zip(tracks, padding, strict=True)]
    return Placement(scan.voxels.shape[1:], view, (), samples, mixes_probabilities)
