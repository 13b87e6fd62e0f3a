"""`voxboost.segment` from one array into another, a block at a time."""

import os
import random

import dask.array
import h5py
import numpy
import pytest
import torch
import zarr
from torch import nn
from torch.nn import functional

import voxboost
from voxboost.blocks import arrays, boxes, division, tasks, workers
from voxboost.blocks.sweeping import Job, Traits
from voxboost.blocks.volumes import Framing
from voxboost.core.settings import Settings
from voxboost.windows import blending
from voxboost.windows.ensemble import Ensemble
from voxboost.windows.tiling import Tiling

FIRST, LAST = map(int, os.environ.get("VOXBOOST_TEST_SEEDS", "0:24").split(":"))


def network(channels=1, classes=3, rank=3, padding=1):
    """Its norm makes each voxel depend on the whole window, so a window in the wrong place shows."""
    convolution, norm = (nn.Conv3d, nn.InstanceNorm3d) if rank == 3 else (nn.Conv2d, nn.InstanceNorm2d)
    layers = convolution(channels, 8, 3, padding=padding), norm(8), nn.ReLU(), convolution(8, classes, 1)
    return nn.Sequential(*layers).eval()


def noise(*shape):
    return numpy.random.default_rng(0).standard_normal(shape, numpy.float32)


@pytest.mark.parametrize("seed", range(FIRST, LAST))
def test_blocks_give_the_result_in_memory(seed):
    pick = random.Random(seed)
    torch.manual_seed(seed)
    rank, channels, classes = pick.choice([2, 3, 3]), pick.choice([1, 2]), pick.choice([1, 2, 3, 12])
    model = network(channels, classes, rank, padding=pick.choice([0, 1, 1]))
    size, patch = [pick.randint(3, 36) for _ in range(3)], [pick.randint(8, 16) for _ in range(rank)]
    options = {
        "overlap": pick.choice([None, 0, 0.25, 0.5, 0.6]),
        "mirror": pick.choice([(), (), (2,)]),
        "size": pick.choice([None, [pick.randint(2, 50) for _ in range(3)]]),
        "regions": pick.choice([None, None, [pick.randint(1, 300) for _ in range(classes)]]),
    }
    volume = noise(channels, *size)
    expected = voxboost.segment(model, volume, patch, **options).numpy()
    stored = zarr.create_array({}, data=volume, chunks=(1, *(pick.randint(5, 20) for _ in range(3))))
    out = zarr.create_array({}, shape=expected.shape, dtype="u2", chunks=[pick.randint(4, 12) for _ in range(3)])
    block = [pick.randint(8, 24) for _ in range(3)]
    assert voxboost.segment(model, stored, patch, out=out, block=block, **options) is out
    assert numpy.array_equal(out[:], expected)


@pytest.mark.parametrize("channels", [1, 3])
def test_an_image_is_the_blend_of_the_networks_values(channels):
    model, volume = network(1, channels), torch.from_numpy(noise(1, 30, 41, 27))
    sweep = blending.Sweep(Ensemble([model], (1, 12, 12, 12), Settings()), Tiling.even(volume.shape[1:], [12] * 3, 0.5))
    expected = blending.all_logits(sweep, volume, torch.float32, volume.device)
    whole = voxboost.segment(model, volume, 12, as_image=True)
    torch.testing.assert_close(whole, expected, atol=1e-6, rtol=0)  # which sweeps along another axis
    out = numpy.zeros(expected.squeeze(0).shape, numpy.float32)
    voxboost.segment(model, volume, 12, as_image=True, out=out, block=(11, 13, 9))
    assert numpy.array_equal(out, whole.squeeze(0))


class ValidUNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.bottom, self.up = nn.Conv3d(1, 4, 3), nn.Conv3d(4, 4, 5), nn.Conv3d(8, 2, 3)

    def forward(self, x):
        skip = self.down(x).relu()
        deep = functional.interpolate(self.bottom(functional.max_pool3d(skip, 2)).relu(), scale_factor=2)
        return self.up(torch.cat([skip[..., 4:-4, 4:-4, 4:-4], deep], 1))


@pytest.mark.parametrize(
    ("build", "patch", "margin", "size"),
    [
        (lambda: nn.Conv3d(1, 2, (1, 3, 5)), 10, (0, 1, 2), (13, 23, 17)),
        (lambda: nn.Conv3d(1, 2, 9), 12, (4, 4, 4), (9, 14, 6)),
        (lambda: nn.Conv3d(1, 2, (5, 3, 3)), (5, 10, 10), (2, 1, 1), (4, 11, 9)),
        (ValidUNet, 20, (6, 6, 6), (16, 24, 8)),
    ],
)
def test_valid_padding_gives_the_network_on_the_mirrored_volume(build, patch, margin, size):
    model, volume = build().eval(), noise(*size)
    with torch.no_grad():
        expected = model(torch.from_numpy(numpy.pad(volume, [(each, each) for each in margin], "reflect"))[None, None])
    image = voxboost.segment(model, volume, patch, as_image=True, block=8)
    torch.testing.assert_close(image, expected[0], atol=1e-5, rtol=0)
    assert torch.equal(voxboost.segment(model, volume, patch).long(), image.argmax(0))


@pytest.mark.parametrize("model", [nn.Conv3d(1, 2, 3, 2, 1), nn.Conv3d(1, 2, 3, (1, 4, 1), 1), nn.AvgPool3d(2)])
@pytest.mark.parametrize("options", [{}, {"as_image": True}])
def test_a_stride_is_not_taken_for_valid_padding(model, options):
    with pytest.raises(ValueError, match="a coarser grid"):
        voxboost.segment(model, noise(20, 20, 20), 16, **options)


def rounding(stride, *before):
    return nn.Sequential(*before, nn.AvgPool3d(stride), nn.Upsample(scale_factor=stride))


@pytest.mark.parametrize(
    ("model", "patch", "cause"),
    [
        (rounding(8), 20, "rounds the size down"),
        (rounding(3), 11, "rounds the size down"),
        (rounding(8, nn.Conv3d(1, 2, 3), nn.InstanceNorm3d(2)), (18, 18, 22), "rounds the size down"),
        (nn.AdaptiveAvgPool3d(1), 9, "a coarser grid"),
        (nn.AdaptiveAvgPool3d((1, None, None)), 9, "a coarser grid"),
    ],
)
def test_a_result_that_is_not_the_middle_of_its_patch_is_refused(model, patch, cause):
    with pytest.raises(ValueError, match=cause):
        voxboost.segment(model, noise(20, 20, 20), patch)


@pytest.mark.parametrize("kind", ["zarr", "dask", "memmap", "hdf5"])
def test_out_cannot_be_the_volume_by_another_name(kind, tmp_path):
    values = numpy.ones((2, 8, 8, 8), numpy.uint8)
    if kind == "memmap":
        numpy.save(tmp_path / "a.npy", values)
        volume, out = numpy.load(tmp_path / "a.npy", "r"), numpy.load(tmp_path / "a.npy", "r+")[1]
    elif kind == "hdf5":
        file = h5py.File(tmp_path / "a.h5", "w")
        volume = file["link"] = file.create_dataset("raw", data=values[0])
        out = file["link"]
    else:
        out = zarr.create_array(tmp_path / "a", data=values[0])
        volume = dask.array.from_zarr(tmp_path / "a") + 1 if kind == "dask" else zarr.open(str(tmp_path / "a"))
    with pytest.raises(ValueError, match="the volume itself"):
        voxboost.segment(network(), volume, 8, out=out)


def test_a_2d_network_gets_each_slice():
    model, volume = network(rank=2), noise(5, 12, 14)
    with torch.no_grad():
        slices = torch.from_numpy(volume)[:, None]
        expected = (model(slices) + model(slices.flip(3)).flip(3)).movedim(1, 0) / 2
    image = voxboost.segment(model, volume, (12, 14), mirror=[2], as_image=True)
    torch.testing.assert_close(image, expected, atol=1e-5, rtol=0)
    with pytest.raises(ValueError, match="only the axes 1 and 2"):
        voxboost.segment(model, volume, (12, 14), mirror=[0])


@pytest.mark.parametrize("kind", ["hdf5", "memmap", "dask", "sharded", "tensor"])
def test_every_kind_of_array(kind, tmp_path):
    model, volume = network(), (100 * noise(30, 20, 25)).astype(">i2")
    expected = voxboost.segment(model, volume, 12).numpy()
    out = numpy.zeros(volume.shape, numpy.uint8)
    if kind == "hdf5":
        file = h5py.File(tmp_path / "both.h5", "w")
        given, out = file.create_dataset("in", data=volume, chunks=(4, 9, 7)), file.create_dataset("out", data=out)
    elif kind == "memmap":
        numpy.save(tmp_path / "in.npy", volume.T[::-1])
        given = numpy.load(tmp_path / "in.npy", "r")[::-1].T
        out = numpy.lib.format.open_memmap(tmp_path / "out.npy", "w+", "u1", volume.shape)
    elif kind == "dask":
        given = dask.array.from_array(volume - 1, 9) + 1
    elif kind == "sharded":
        given = zarr.create_array(tmp_path / "in", data=volume, chunks=(4, 4, 4), shards=(8, 8, 8))
        out = zarr.create_array(tmp_path / "out", data=out, chunks=(4, 4, 4), shards=(8, 12, 8))
    else:
        given, out = torch.from_numpy(volume.astype("f8")), torch.zeros(volume.shape, dtype=torch.int64)
    voxboost.segment(model, given, 12, out=out, block=10)
    assert numpy.array_equal(numpy.load(tmp_path / "out.npy") if kind == "memmap" else out[:], expected)
    assert numpy.array_equal(voxboost.segment(model, given, 12), expected)


class Recording:
    """Zeros of any size, that note what is read and written."""

    dtype = numpy.dtype("u1")

    def __init__(self, shape, chunks=None):
        self.shape, self.chunks, self.boxes = shape, chunks, []

    def __getitem__(self, box):
        self.boxes.append(box)
        return numpy.zeros(boxes.size_of(box), self.dtype)

    def __setitem__(self, box, values):
        self.boxes.append(box)


def test_a_column_reads_each_voxel_and_runs_each_window_once():
    volume, out, calls = Recording((16, 400, 16)), Recording((16, 400, 16)), []
    voxboost.segment(network(), volume, 16, out=out, block=16, progress=lambda *counts: calls.append(counts))
    assert calls == [(done, 49) for done in range(1, 50)]
    assert sum(map(boxes.voxels, volume.boxes[1:])) == 16 * 400 * 16 and len(out.boxes) == 25
    assert max(map(boxes.voxels, volume.boxes)) == 16 * 64 * 16


class Team(workers.Here):
    is_cluster = True

    def __init__(self, count, memory=float("inf")):
        self.count, self.memory = lambda: count, lambda: memory


def divided(size, classes=2, weight_bytes=1e5, patch=64):
    framing = Framing(arrays.Source(Recording(size)), size, (0, 1, 2), boxes.whole(size))
    job = Job(None, framing, [patch] * 3, None, (), None, False)
    return job, division.Division(job, Traits((0, 0, 0), classes, classes, False, weight_bytes))


@pytest.mark.parametrize("size", [(10_000,) * 3, (100, 200_000, 3000), (3000, 100, 200_000), (50_000, 50_000, 64)])
def test_blocks_do_not_grow_with_the_volume_and_repeat_little(size):
    job, parts = divided(size)
    shape = parts.shape((64, 128, 96), workers.Here())
    assert numpy.prod(shape) <= 128 * 2**19
    assert all(side % chunk == 0 or side == end for side, chunk, end in zip(shape, (64, 128, 96), size, strict=True))
    windows = sum(map(parts.windows, parts.runs(parts.blocks(shape))))
    assert 1 <= windows / job.tiling((0, 0, 0)).windows < 1.2


def test_blocks_fit_the_workers_memory():
    _, parts = divided((5000,) * 3, classes=25, weight_bytes=124e6, patch=128)
    roomy, tight = (numpy.prod(parts.shape((128,) * 3, Team(4, memory))) for memory in (64e9, 4e9))
    assert 4 * 26 * tight < 0.35 * 4e9 < 4 * 26 * roomy < 2**34


@pytest.mark.parametrize("count", [1, 2, 7, 1000])
def test_tasks_share_the_blocks_evenly(count):
    _, parts = divided((6000, 5000, 4100))
    blocks = parts.blocks(parts.shape((64,) * 3, Team(count)))
    shares = parts.tasks(blocks, Team(count))
    assert [box for task in shares for box in task] == blocks and len(shares) % count == 0
    windows = [sum(map(parts.windows, parts.runs(task))) for task in shares]
    assert max(windows) < 1.35 * numpy.mean(windows)


def test_many_workers_get_narrower_blocks_and_not_thin_slices_of_wide_ones():
    job, parts = divided((10_000,) * 3, classes=3, weight_bytes=124e6, patch=128)
    shares = parts.tasks(parts.blocks(parts.shape((128,) * 3, Team(1000, 64e9))), Team(1000))
    assert sum(parts.windows(run) for task in shares for run in parts.runs(task)) < 1.45 * job.tiling((0, 0, 0)).windows


def test_huge_chunks_are_filled_in_parts_here_and_refused_on_a_cluster():
    _, parts = divided((9000, 8000, 8000))
    assert numpy.prod(parts.shape((1, 8000, 8000), workers.Here())) <= 64 * 2**19
    with pytest.raises(ValueError, match="too large"):
        parts.shape((1, 8000, 8000), Team(2))


def test_a_damaged_chunk_is_named_and_earlier_blocks_stay(tmp_path):
    model, volume = network(), noise(200, 12, 12)
    stored = zarr.create_array(tmp_path / "in", data=volume, chunks=(50, 12, 12))
    (tmp_path / "in/c/3/0/0").write_bytes(b"damaged")
    out = numpy.full(volume.shape, 9, numpy.uint8)
    with pytest.raises(ValueError, match=r"block \[100:120, 0:12, 0:12\]: cannot read the voxels \[128:192"):
        voxboost.segment(model, stored, 12, out=out, block=20)
    assert numpy.array_equal(out[:100], voxboost.segment(model, volume, 12)[:100]) and (out[100:] == 9).all()
    assert tasks.name_of([boxes.whole([1, 2, 3])] * 3) == "block [0:1, 0:2, 0:3] or one of the 2 after it"


SHAPE = 8, 8, 8
SAME = numpy.zeros(SHAPE, numpy.uint8)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"out": numpy.zeros((8, 8, 9), "u1")}, "the result's size"),
        ({"out": numpy.zeros((3, *SHAPE), "f4")}, "as_image=True"),
        ({"out": numpy.zeros(SHAPE, "f4")}, "as_image=True"),
        ({"out": numpy.zeros(SHAPE, "u1"), "as_image": True}, "must hold floats"),
        ({"out": numpy.zeros(SHAPE, "f4"), "as_image": True}, r"3 channels, so out must be \[3, 8, 8, 8\]"),
        ({"out": numpy.zeros(SHAPE, "u1"), "regions": [1, 2, 300]}, "up to 300"),
        ({"out": numpy.broadcast_to(0, SHAPE)}, "read-only"),
        ({"out": dask.array.zeros(SHAPE, dtype="u1")}, "Dask array"),
        ({"out": "labels.zarr"}, "must be an array"),
        ({"out": SAME[:], "volume": SAME}, "the volume itself"),
        ({"out": SAME, "probabilities": "p.npy"}, "probabilities are not for out"),
        ({"out": SAME, "volume": numpy.full(SHAPE, numpy.nan)}, "NaN"),
        ({"volume": Recording((10**7,) * 3)}, "of a real size"),
        ({"as_image": True, "regions": [1, 2, 3]}, "regions are for labels"),
        ({"block": 0}, "block must be"),
        ({"scheduler": "tcp://127.0.0.1:1"}, "give a Zarr array as out"),
        ({"scheduler": "tcp://127.0.0.1:1", "out": SAME}, "in this process's memory"),
    ],
)
def test_what_cannot_work_is_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        voxboost.segment(network(), patch=8, **{"volume": noise(*SHAPE), **options})
