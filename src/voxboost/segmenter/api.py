"""`Segmenter`."""

import hashlib
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from voxboost.blocks import workers
from voxboost.core.given import lengths, sizes
from voxboost.scans import batch, cases, results
from voxboost.scans.cases import Case
from voxboost.scans.formats import images, names
from voxboost.scans.large.routing import Routing, Wishes
from voxboost.scans.origins import Inputs, digest
from voxboost.scans.pipeline import as_given
from voxboost.scans.scan import Scan
from voxboost.scans.stores.description import Selection
from voxboost.segmenter import loading, runs
from voxboost.segmenter.loaded import Loaded
from voxboost.segmenter.options import Options
from voxboost.segmenter.segmentation import Segmentation
from voxboost.windows.blending import Progress
from voxboost.windows.crew import ALONE, Crew
from voxboost.windows.probabilities import Probabilities

PathLike = str | os.PathLike[str]
Lengths = float | Sequence[float]
_ENDINGS = {"zarr": names.ZARR[0]}  # by the format, where they differ


def _warn(text: str) -> None:
    warnings.warn(f"voxboost: {text}", stacklevel=4)


class Segmenter:
    """Loads any model that `voxboost segment` takes, once, and then segments scans with it. Threads may share it.

    The options are the command's. A list of nnU-Net's models is an ensemble, and `labels` may also be a dict from
    numbers to names. `warn` gets each note that the command would print; by default they are Python's warnings.
    """

    def __init__(
        self,
        model: PathLike | int | Sequence[PathLike | int],
        *,
        configuration: str | Sequence[str] | None = None,
        folds: int | str | Sequence[int | str] | None = None,
        checkpoint: str | None = None,
        any_trainer: bool = False,
        postprocessing: bool = True,
        patch: int | Sequence[int] | None = None,
        weights: PathLike | None = None,
        spacing: Lengths | None = None,
        window: Sequence[float] | None = None,
        normalise: str | None = None,
        model_axes: str | None = None,
        regions: Sequence[int] | None = None,
        labels: PathLike | Mapping[int, str] | None = None,
        mirror: bool | None = None,
        overlap: float | None = None,
        orientation: str | None = None,
        device: str | torch.device = "cpu",
        precision: str | None = None,
        max_voxels: int | None = None,
        warn: Callable[[str], None] = _warn,
    ) -> None:
        options = Options.checked(model, {name: value for name, value in locals().items() if name in Options._fields})
        self._loaded, self._warn = Loaded(options, warn), warn
        self._method, self._pipeline, self._maker = self._loaded.method, self._loaded.pipeline, self._loaded.maker
        recipe = self._method.recipe
        self._channels = recipe.channels or loading.likely_channels(recipe)
        for text in dict.fromkeys(text for stage in recipe.stages() for text in stage.notes):
            warn(text)

    @property
    def names(self) -> dict[int, str]:
        """Of the model's labels, by their numbers."""
        return {label: name for label, name in self._method.recipe.names.items() if label}

    def close(self) -> None:
        """Removes what was unpacked from a zip. That also happens when the object is dropped, or Python exits."""
        self._loaded.remove_unpacked()

    def segment(
        self,
        scan: Any,
        *,
        voxel_size: Lengths | None = None,
        probabilities: bool = False,
        progress: Progress | None = None,
    ) -> Segmentation:
        """Labels one scan, and writes nothing.

        Args:
            scan: A file, a folder of DICOM, a nibabel or SimpleITK image, a MetaTensor, or an array [i, j, k] or
                [channels, i, j, k]. A list gives one for each channel.
            voxel_size: In millimetres along i, j and k, for a scan that does not state it.
            probabilities: Keep them too, for which all classes × voxels are held in memory.
            progress: Called with the windows done and the windows in all.
        """
        pipeline, size = self._pipeline, _voxel_size(voxel_size)
        if paths := _paths(scan):
            case = cases.only_case([path.absolute() for path in paths], self._channels, pipeline.recipe.trained_on)
            if any(map(names.store_endings, case.files)):
                raise ValueError(f"{case.title} goes block by block, from file to file: give it to segment_files")
            inputs = results.inputs_of(case, size)
            read = pipeline.read(case, size)
        else:
            read = images.read(scan, pipeline.predictor.most_voxels, pipeline.recipe.reading, size)
            case, inputs = Case("the image", []), Inputs([], _digest_of(read))
        try:
            pipeline.check(case, len(read.voxels), read.grid)
            choice = pipeline.chooser.choose(read)
            members, kept = (
                pipeline.predictor.prepare(read, choice.orientation),
                Probabilities() if probabilities else None,
            )
            made = pipeline.predictor.label(members, progress or (lambda done, total: None), kept)
        except (ValueError, RuntimeError) as error:  # as the network refuses what does not fit it
            raise ValueError(batch.failure(case, error).error) from error
        labelled = pipeline.finish(case, read, as_given(choice, members), *made)
        image, making = None if paths else scan, (self._method, self._maker)
        result = Segmentation(labelled, kept.array if kept else None, image, (case, inputs), making, self._warn)
        for text in result.notes:
            self._warn(text)
        return result

    def segment_files(
        self,
        inputs: PathLike | Sequence[PathLike] | Iterator[PathLike],
        output: PathLike,
        *,
        match: str | None = None,
        format: str | None = None,
        voxel_size: Lengths | None = None,
        masks: bool = False,
        probabilities: bool = False,
        npz: bool = False,
        overwrite: bool = False,
        dataset: str | None = None,
        axes: str | None = None,
        channels: int | Sequence[int] | None = None,
        time: int | None = None,
        as_image: bool = False,
        block: int | Sequence[int] | None = None,
        scheduler: Any = None,
        _watcher: runs.Watcher | None = None,
        _crew: Crew = ALONE,
    ) -> runs.Report:
        """Does all that the command does, for files and folders of scans. A scan that fails is listed in the report."""
        method, watcher, target = self._method, _watcher or runs.Watcher(self._warn), Path(output)
        inputs = list(inputs) if isinstance(inputs, Iterator) else inputs
        paths, ending, is_named = (
            _paths(inputs),
            format and _ENDINGS.get(format, f".{format}"),
            cases.is_one_file(Path(output)),
        )
        if not paths:
            raise TypeError(f"inputs must be one or more paths, not {type(inputs).__name__}")
        if ending and ending not in (known := (*names.LABELS, names.SLICER, names.ZARR[0], names.MRC[0])):
            raise ValueError(f"labels can be {', '.join(known)}, and not {ending}")
        if ending and is_named and not target.name.lower().endswith(f".{format}"):
            raise ValueError(f"--format {format} does not fit the name {target}")
        if match and not any(path.is_dir() and not names.store_endings(path) for path in paths):
            raise ValueError("--match is for the scans in a folder")
        if npz and not method.recipe.for_nnunet:
            raise ValueError("--npz is only for an nnU-Net results folder")
        extras = results.extras_for(probabilities=probabilities, npz=npz, masks=masks)
        request = results.Request(self._maker, extras, overwrite, is_named, _voxel_size(voxel_size))
        if as_image and (method.options.regions or method.options.labels):
            raise ValueError("--regions and --labels are for labels, and not for --as-image")
        if scheduler is not None and _crew.size > 1:
            raise ValueError("--scheduler is not for use under torchrun")
        selection = Selection.checked(dataset, axes, channels, time)
        wishes = Wishes(selection, bool(as_image), None if block is None else sizes("block", block))
        routing = Routing(method.recipe, wishes, extras, method.options.max_voxels, overwrite)
        trained_on = method.recipe.trained_on
        plan = cases.plan(paths, target, self._channels, method.files, ending, match, trained_on, routing.ending_for)
        plan, large = routing.sorted_out(plan)
        if large and _crew.size > 1:
            raise ValueError(f"{large[0].title} goes block by block, which --scheduler spreads and torchrun does not")
        for text in (*plan.notes, *plan.failures) if _crew.rank == 0 else ():
            watcher.warn(text)
        if not plan.cases and not large:
            return runs.Report([], [], plan.failures, [])
        with workers.connected(scheduler, watcher.warn) as team:
            return runs.Run(self._loaded, request, plan, watcher, _crew, team).into(target, large, wishes)


def _voxel_size(given: Lengths | None) -> Sequence[float] | None:
    return None if given is None else lengths("voxel_size", given)


def _paths(given: Any) -> list[Path]:
    """None of them, unless all are paths."""
    listed = given if isinstance(given, (list, tuple)) else [given]
    return list(map(Path, listed)) if all(isinstance(each, (str, os.PathLike)) for each in listed) else []


def _digest_of(scan: Scan) -> str:
    return digest((hashlib.sha256(scan.voxels.data).hexdigest(), scan.grid.size, scan.grid.affine.tolist()))
