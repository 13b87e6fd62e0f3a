"""Volumes that go block by block: their speed, their memory, and a cluster's."""

import functools
import math
import statistics
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import dask.array
import distributed
import numpy
import torch
import zarr
from torch import nn

from voxboost.bench import networks
from voxboost.bench.studies.findings import Findings, Inputs
from voxboost.bench.studies.processes import measure, seconds_of, temporary_folder
from voxboost.blocks import arrays, boxes, tasks, workers
from voxboost.blocks.cluster import Cluster
from voxboost.blocks.division import Division
from voxboost.blocks.sweeping import Job, Traits
from voxboost.blocks.volumes import Framing
from voxboost.segment import segment

_CHUNKS, _PATCH, _HALO = (128, 128, 128), 128, 16
_TURNS, _EMPTY_TASKS = 2, 500


def small_network() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv3d(1, 8, 3, padding=1), nn.ReLU(), nn.Conv3d(8, 2, 1)).eval()


def _noise(path: Path, size: Sequence[int], dtype: str) -> Any:
    array, generator = (
        zarr.create_array(path, shape=tuple(size), chunks=_CHUNKS, dtype=dtype),
        numpy.random.default_rng(0),
    )
    for box in boxes.pieces(boxes.whole(size), (128, 512, 512)):
        array[box] = generator.integers(0, 64, boxes.size_of(box), numpy.uint8)
    return array


def _labels(path: Path, size: Sequence[int], chunks: Sequence[int] = _CHUNKS) -> Any:
    return zarr.create_array(path, shape=tuple(size), chunks=tuple(chunks), dtype="u1", overwrite=True)


def _under_dask(model: nn.Module, source: Any, path: Path) -> None:
    """Each block with its halo is one patch. Nothing is blended, so it runs fewer of them than the others do."""

    @torch.no_grad()
    def label(block: numpy.ndarray) -> numpy.ndarray:
        x = torch.from_numpy(block)[None, None].contiguous(memory_format=torch.channels_last_3d)
        return model(x)[0].argmax(0).byte().numpy()

    chunks = (_PATCH - 2 * _HALO,) * 3
    volume, meta = dask.array.from_zarr(source).rechunk(chunks), numpy.empty((0, 0, 0), numpy.uint8)
    labels = volume.map_overlap(label, depth=_HALO, boundary="reflect", meta=meta)
    labels.store(_labels(path, source.shape, chunks), lock=False, scheduler="synchronous")


def _repetition(job: Job, traits: Traits, size: Sequence[int]) -> float:
    """The windows that the default blocks would run for a volume of this size, over those that it has."""
    blank = arrays.Source(numpy.broadcast_to(numpy.uint8(0), size))
    job = job._replace(framing=Framing(blank, size, (0, 1, 2), boxes.whole(size)))
    division = Division(job, traits)
    blocks = division.blocks(division.shape(_CHUNKS, workers.Here()))
    return sum(map(division.windows, division.runs(blocks))) / job.tiling(traits.margin).windows


def speed(inputs: Inputs) -> Findings:
    torch.manual_seed(inputs.seed)
    found, model, size = Findings(), networks.nnunet().eval(), (192, 192, 576)
    found.method = (
        f"Ours take {_TURNS} turns after a warm-up, and the medians count. Stock runs once, in channels-last."
    )
    with temporary_folder() as root:
        source, out, made = _noise(root / "in", size, "f4"), _labels(root / "out", size), []
        volume = source[:]
        segment(model, volume[:_PATCH, :_PATCH, :_PATCH], _PATCH)
        sides = {
            "in memory": lambda: made.append(segment(model, volume, _PATCH)),
            "Zarr to Zarr": lambda: segment(model, source, _PATCH, out=out),
        }
        turns = [{name: seconds_of(side) for name, side in sides.items()} for _ in range(_TURNS)]
        seconds = {name: statistics.median(turn[name] for turn in turns) for name in sides}
        stock: Any = model
        stock = stock.to(memory_format=torch.channels_last_3d)
        seconds["stock under map_overlap"] = seconds_of(functools.partial(_under_dask, stock, source, root / "stock"))
        for name, time_taken in seconds.items():
            found.rows[name] = {"seconds": time_taken, "million voxels a second": math.prod(size) / time_taken / 1e6}
        for name, path in (("Zarr to Zarr", "out"), ("stock under map_overlap", "stock")):
            found.rows[name]["labels that differ"] = float((zarr.open_array(root / path)[:] != made[0].numpy()).mean())
    job = Job(
        workers.Resident(None), Framing(arrays.Source(volume), size, (0, 1, 2), ()), [_PATCH] * 3, None, (), None, False
    )
    for classes in (3, 25):
        traits = Traits((0, 0, 0), classes, classes, False, 4 * sum(each.numel() for each in model.parameters()))
        found.rows[f"10,000³ with {classes} classes, counted"] = {
            "windows run ÷ needed": _repetition(job, traits, [10_000] * 3)
        }
    found.at_least("speed from Zarr to Zarr over that in memory", seconds["in memory"] / seconds["Zarr to Zarr"], 0.8)
    found.at_most("share of labels that differ", found.rows["Zarr to Zarr"]["labels that differ"], 0)
    return found


def memory(inputs: Inputs) -> Findings:
    found = Findings(
        method="Whole commands from Zarr to OME-Zarr, with --normalise zscore and a network of two layers."
    )
    model = "--model", f"{__name__}:small_network", "--patch", 64, "--normalise", "zscore"
    for size in ((640, 640, 640), (1379, 1379, 1379), (640, 640, 6400)):
        with temporary_folder() as root:
            _noise(root / "in.zarr", size, "u1")
            command = sys.executable, "-m", "voxboost", "segment", root / "in.zarr", *model, "-o", root / "out.zarr"
            found.rows["×".join(map(str, size))] = measure(*command)
    peaks = [row["peak GB"] for row in found.rows.values()]
    found.at_most("largest peak over the smallest", max(peaks) / min(peaks), 1.25)
    found.at_most("largest peak in GB", max(peaks), 2)
    return found


def _nothing(task: object, report: workers.Report) -> None:
    pass


def cluster(inputs: Inputs) -> Findings:
    torch.manual_seed(inputs.seed)
    found, model, size = Findings(), networks.nnunet().eval(), (128, 128, 8192)
    found.method = "nnU-Net from Zarr to Zarr, on workers of one thread that have compiled their kernels."
    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with temporary_folder() as root:
        source, warming = _noise(root / "in", size, "f4"), _noise(root / "small", (128, 128, 256), "f4")
        for count in (1, 2):
            with distributed.LocalCluster(n_workers=count, **options) as local, distributed.Client(local) as client:
                run = functools.partial(segment, model, patch=_PATCH, scheduler=client)
                run(warming, out=_labels(root / "warm", warming.shape))
                row = {"seconds": seconds_of(functools.partial(run, source, out=_labels(root / str(count), size)))}
                empty, start = [[boxes.whole(size)]] * _EMPTY_TASKS, time.process_time()
                workers.results(
                    Cluster(client, print), _nothing, empty, [1] * len(empty), lambda _: None, tasks.name_of
                )
                row["ms of scheduler and client for a task"] = (time.process_time() - start) / len(empty) * 1e3
                found.rows[f"{count} × 1 core"] = row
        differing = float((zarr.open_array(root / "1")[:] != zarr.open_array(root / "2")[:]).mean())
    found.at_least(
        "two workers over one", found.rows["1 × 1 core"]["seconds"] / found.rows["2 × 1 core"]["seconds"], 1.8
    )
    found.at_most("share of labels that differ", differing, 0)
    return found
