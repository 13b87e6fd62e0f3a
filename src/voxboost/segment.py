"""`segment`: a whole volume, in memory that does not grow with its length or with classes × voxels."""

import contextlib
import math
import numbers
import os
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy
import torch
from torch import nn

from voxboost.blocks import arrays, boxes, tasks, workers
from voxboost.blocks.division import Division
from voxboost.blocks.sweeping import Job
from voxboost.blocks.volumes import Framing
from voxboost.core import files, kinds
from voxboost.core.given import is_positive, listed, sizes
from voxboost.core.settings import Settings
from voxboost.graph import entrance as graphs
from voxboost.windows import ensemble, labelling, margins
from voxboost.windows.blending import Progress, Sweep
from voxboost.windows.evaluation import evaluating
from voxboost.windows.probabilities import OnDisk
from voxboost.windows.tiling import USUAL_OVERLAP, Tiling


def segment(
    model: nn.Module | torch.export.ExportedProgram | Sequence[nn.Module],
    volume: Any,
    patch: int | Sequence[int],
    *,
    overlap: float | None = None,
    mirror: Sequence[int] = (),
    size: Sequence[int] | None = None,
    regions: Sequence[int] | None = None,
    probabilities: str | os.PathLike[str] | None = None,
    progress: Progress | None = None,
    precision: str | None = None,
    as_image: bool = False,
    out: Any = None,
    block: int | Sequence[int] | None = None,
    scheduler: Any = None,
) -> Any:
    """Labels [D, H, W] for a volume, from overlapping patches blended with a Gaussian. They are a tensor, or `out`.

    Args:
        model: A network that gives logits or probabilities, or a list of them to average. It runs on its own device.
        volume: [channels, D, H, W] or [D, H, W], normalised as the model expects. It is a tensor, or anything that
            slices as NumPy does. Zarr, HDF5, Dask and memory maps are read a block at a time.
        patch: The network's input. With two sizes it is a 2D network, which gets each slice [H, W].
        overlap: The least share of a window that its neighbour covers: 0.5, or 0 for a network with valid padding.
        mirror: Axes of the volume, from 0 to 2. Every combination of them is reflected and averaged.
        size: The labels' size, if logits are to be resampled.
        regions: A label for each class. Each is painted where its sigmoid passes 0.5, over those before it.
        probabilities: A `.npy` file to which float32 [classes, D, H, W] is streamed.
        progress: Called with the windows done and the windows in all.
        precision: As for `accelerate`; on CUDA, "half" is float16 under autocast. By default it is the one that the
            model was accelerated with, or "float32".
        as_image: Give the network's own values, as float32 [channels, D, H, W], in place of labels.
        out: An array to write the result into, a block at a time.
        block: The size of those blocks, which is rounded up to whole chunks of `out`. Smaller ones take less memory.
        scheduler: A `dask.distributed.Client`, or its scheduler's address, whose workers compute the blocks.
    """
    settings = Settings().updated({} if precision is None else {"precision": precision})
    models, patch = networks_of(model, settings, "segment"), _patch(patch)
    if precision and any(ensemble.settings_of(each, settings).precision != precision for each in models):
        raise ValueError(f"the model was accelerated with another precision than {precision!r}: accelerate it again")
    check_windows(patch, USUAL_OVERLAP if overlap is None else overlap, mirror)
    check_rank(models[0], patch)
    if len(patch) == 2:
        if 0 in mirror:
            raise ValueError("a 2D network sees one slice at a time, so mirror can list only the axes 1 and 2")
        mirror = [axis - 1 for axis in mirror]
    size = None if size is None else sizes("size", size)
    regions = None if regions is None else labelling.region_labels(regions)
    if as_image and regions is not None:
        raise ValueError("regions are for labels, and not for as_image")
    networks = _Networks(models, patch, settings, bool(regions))
    needs_blocks = as_image or any(each is not None for each in (out, block, scheduler))
    if needs_blocks and probabilities is not None:
        raise ValueError("probabilities are not for out, block, scheduler or as_image: as_image gives the logits")
    if needs_blocks or (arrays.is_lazy(volume) and probabilities is None):
        source = arrays.Source(volume if hasattr(volume, "shape") else numpy.asarray(volume))
        size = size or source.shape[1:]
        framing = Framing(source, size, (0, 1, 2), boxes.whole(size))
        job = Job(workers.Resident(networks), framing, patch, overlap, mirror, regions, as_image)
        return _by_blocks(job, source, out, None if block is None else sizes("block", block), scheduler, progress)
    volume = _volume(volume)
    placement = labelling.Placement(size or volume.shape[1:])
    if probabilities is not None:
        files.check_writable(Path(probabilities))
        files.clear_partial(Path(probabilities).parent)
    with contextlib.ExitStack() as stack:
        running = stack.enter_context(networks.running(len(volume), as_image=False))
        file = None if probabilities is None else OnDisk(stack.enter_context(files.replacing(Path(probabilities))))

        def label() -> numpy.ndarray:
            tiling = Tiling.for_network(volume.shape[1:], patch, overlap, running.margin)
            return labelling.label(Sweep(running, tiling, mirror, progress), volume, placement, regions, file)

        return torch.from_numpy(margins.fitting(running, (len(volume), *patch), label))


class _Networks:
    def __init__(
        self, models: Sequence[nn.Module], patch: Sequence[int], settings: Settings, has_regions: bool
    ) -> None:
        self._models, self._patch, self._settings, self._has_regions = models, patch, settings, has_regions
        self._ensemble: ensemble.Ensemble | None = None

    @contextlib.contextmanager
    def running(self, channels: int, as_image: bool) -> Iterator[ensemble.Ensemble]:
        with evaluating([graphs.leave(each) for each in self._models]):
            self._ensemble = self._ensemble or ensemble.Ensemble(
                self._models,
                (channels, *self._patch),
                self._settings,
                may_give_probabilities=not as_image,
                has_regions=self._has_regions,
            )
            yield self._ensemble


def _warn(text: str) -> None:
    warnings.warn(f"voxboost: {text}", stacklevel=2)


def _by_blocks(
    job: Job, source: arrays.Source, out: Any, block: Sequence[int] | None, scheduler: Any, progress: Progress | None
) -> Any:
    size, target = job.framing.size, None if out is None else arrays.Target(out, job.framing.size, job.as_image)
    if target:
        target.check_apart(source)
    if scheduler is not None:
        if not target:
            raise ValueError("on a cluster, give a Zarr array as out, so that no voxels pass through this process")
        for array in (source, target):
            array.opener()  # which raises if workers cannot reach it
    with workers.connected(scheduler, _warn) as team, team.sharing(job.networks.get()) as networks:
        job = job._replace(networks=networks)
        traits = tasks.traits_of(job, team)
        if not target:
            target = arrays.Target(numpy.empty((*job.channels(traits), *size), job.dtype(traits)), size, job.as_image)
        target.check_holds(traits.classes, job.largest_label(traits))
        division = Division(job, traits)
        shape = list(map(boxes.rounded_up, block, target.chunks)) if block else division.shape(target.chunks, team)

        def advance(share: float, windows: int) -> None:
            if progress:
                progress(round(share * windows), windows)

        tasks.compute(job, traits, division.blocks(shape), target, team, advance)
    target.flush()
    return torch.from_numpy(target.array) if out is None else out


def check_windows(patch: Sequence[int], overlap: Any, mirror: Any) -> None:
    is_number = isinstance(overlap, numbers.Real)
    if not is_number or not 0 <= overlap < 1 or min(patch) * (1 - overlap) < 1 < min(patch):
        raise ValueError(f"overlap must be from 0 to just under 1, and leave a step of a voxel, not {overlap!r}")
    if not isinstance(mirror, Sequence) or not set(mirror) <= {0, 1, 2} or len(set(mirror)) < len(mirror):
        raise ValueError(f"mirror must list different axes from 0 to 2, not {mirror!r}")


def check_rank(model: nn.Module, patch: Sequence[int]) -> None:
    """A 3D convolution would take a batch of slices for one volume's channels."""
    ranks = {each.dim() - 2 for each in kinds.weights(graphs.leave(model))}
    if len(patch) == 2 and 3 in ranks and 2 not in ranks:
        raise ValueError(f"the patch must have one size or three for this 3D network, not {list(patch)}")


def networks_of(model: Any, settings: Settings, function: str) -> list[nn.Module]:
    """From what a user has given the function of this name."""
    models = list(model) if isinstance(model, (list, tuple, nn.ModuleList)) else [model]
    if not models or not all(isinstance(each, nn.Module) or graphs.accepts(each) for each in models):
        raise TypeError(f"{function} takes a torch.nn.Module or a list of them, not {type(model).__name__}")
    return [graphs.enter(each, settings) if isinstance(each, torch.export.ExportedProgram) else each for each in models]


def _volume(volume: Any) -> torch.Tensor:
    if not isinstance(volume, torch.Tensor):
        array = numpy.asarray(volume)
        if array.dtype.kind not in "biuf":
            raise TypeError(f"the volume must be a tensor or an array of real numbers, not {type(volume).__name__}")
        is_shareable = array.dtype.isnative and array.flags.writeable and min(array.strides, default=0) >= 0
        volume = torch.from_numpy(array if is_shareable else array.astype(numpy.float32, order="C"))
    if volume.dim() not in (3, 4) or volume.numel() == 0 or volume.is_complex():
        raise ValueError(f"the volume must be real and [channels, D, H, W] or [D, H, W], not {list(volume.shape)}")
    volume = volume.detach().as_subclass(torch.Tensor)
    if volume.is_floating_point() and not all(map(math.isfinite, (volume.amin(), volume.amax()))):
        raise ValueError("the volume has NaN or infinite voxels")
    return volume if volume.dim() == 4 else volume[None]


def _patch(patch: Any) -> tuple[int, ...]:
    if not 1 <= len(sides := listed(patch)) <= 3 or not all(is_positive(each, numbers.Integral) for each in sides):
        raise ValueError(f"patch must be one, two or three positive whole numbers, not {patch!r}")
    return tuple(map(int, sides * 3 if len(sides) == 1 else sides))
