"""Runs that are killed, that fail, or that meet earlier results."""

import errno
import fcntl
import itertools
import os
import shutil
import sys
from pathlib import Path

import numpy
import pytest
import tifffile
import torch
import zarr
from volumes import lines, network, result, voxels, write_ome

import voxboost
from voxboost.scans.large import pyramid

pytestmark = pytest.mark.filterwarnings("ignore")
VOXELS = voxels(64, 16, 32)
COMMAND = "in.zarr", "-o", "out.zarr", "--block", "16"  # 2 columns of 4 blocks, with 7 × 2 windows each


@pytest.fixture
def expected(segment):
    write_ome("in.zarr", VOXELS, chunks=32)
    return voxboost.segment(network(), VOXELS, 16).numpy()


def in_child(work):
    """Gives whether it was killed."""
    if not (child := os.fork()):
        try:
            torch.set_num_threads(1)  # its parent's threads are gone
            work()
        finally:
            os._exit(0)
    return os.waitpid(child, 0)[1] != 0


def finished_blocks():
    return sorted(Path().glob("out.zarr.unfinished/*/done/block-*"))


@pytest.mark.parametrize(("window", "done", "left"), [(1, 0, 29), (7, 1, 26), (14, 3, 18), (17, 4, 14), (29, 7, 4)])
def test_after_a_kill_only_the_missing_blocks_are_done(window, done, left, segment, expected):
    Path(f"die-{window}").touch()
    assert in_child(lambda: segment(*COMMAND, model="Logged"))
    assert len(finished_blocks()) == done and not [each for each in os.listdir() if each.endswith(("out.zarr", ".csv"))]
    assert not any("ome" in zarr.open(each).attrs for each in Path().glob("out.zarr.unfinished/*/arrays"))
    status, text = segment(*COMMAND, model="Logged")
    assert status == 0 and (f"of which {done} are done" in text) == bool(done)
    assert len(lines("windows.txt")) == window + left and numpy.array_equal(result(), expected)
    assert not os.path.exists("out.zarr.unfinished")


@pytest.mark.parametrize(("output", "is_replacing"), [("out.zarr", False), ("out.zarr", True), ("out.tif", False)])
def test_a_kill_at_any_change_to_the_disk_loses_nothing(output, is_replacing, segment, monkeypatch):
    monkeypatch.setattr(pyramid, "_COARSEST", 16)
    write_ome("in.zarr", VOXELS[:20, :8, :8], scale=(1, 1, 1), chunks=32)
    command = "in.zarr", "--block", "16", "--normalise", "zscore", *["--overwrite"] * is_replacing
    read = result if output.endswith("zarr") else tifffile.imread
    for model in ("other", "build"):
        os.mkdir(model)
        assert segment(*command, "-o", f"{model}/{output}", model=model)[0] == 0
    new, old = read(f"build/{output}"), read(f"other/{output}")

    def die_at(moment):
        changes = itertools.count()
        sys.addaudithook(
            lambda event, _: event in ("os.rename", "os.rmdir") and next(changes) == moment and os._exit(9)
        )
        segment(*command, "-o", f"{moment}/{output}")

    for moment in itertools.count():
        shutil.copytree("other", str(moment)) if is_replacing else os.mkdir(str(moment))
        was_killed, path = in_child(lambda moment=moment: die_at(moment)), f"{moment}/{output}"
        assert not os.path.exists(path) or any(numpy.array_equal(read(path), each) for each in (new, old))
        status, text = segment(*command, "-o", path)
        assert status == 0 and numpy.array_equal(read(path), new), text
        assert sorted(os.listdir(str(moment))) == sorted(os.listdir("build"))
        assert Path(f"{moment}/out.csv").read_bytes() == Path("build/out.csv").read_bytes()
        if not was_killed:
            break
    assert moment > 15


def test_a_finished_result_is_never_replaced_unasked(segment, expected):
    assert segment(*COMMAND, model="Logged")[0] == 0
    status, text = segment(*COMMAND[:3], model="Logged")
    assert status == 0 and "kept out.zarr" in text and len(lines("windows.txt")) == 29
    for options, model in (([], "other"), (["--mirror"], "Logged"), (["--as-image"], "Logged")):
        status, text = segment(*COMMAND, *options, model=model)
        assert status == 1 and "from another scan, model or options" in text
    zarr.open("in.zarr/s0")[0, 0, 0] = 7
    assert segment(*COMMAND, model="Logged")[0] == 1 and numpy.array_equal(result(), expected)
    assert segment(*COMMAND, "--overwrite", model="other")[0] == 0
    assert result().max() == 1 and not os.path.exists("voxboost-earlier")
    zarr.open("out.zarr/0")[0] = 9  # as a brush would
    assert "kept out.zarr" in segment(*COMMAND, model="other")[1]
    assert "is kept as voxboost-earlier" in segment(*COMMAND, "--overwrite")[1]
    assert result("voxboost-earlier/1/out.zarr").max() == 9 > result().max()


@pytest.mark.parametrize("name", ["out.zarr/notes", "out.csv", "out.zarr.unfinished/notes"])
def test_other_peoples_files_stay(name, segment, expected):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text("mine")
    assert segment(*COMMAND)[0] == 1 and Path(name).read_text() == "mine"


def test_a_damaged_chunk_is_named_and_other_work_is_not_mixed_in(segment):
    write_ome("in.zarr", voxels(160, 16, 16), chunks=32)
    Path("in.zarr/s0/c/4/0/0").write_bytes(b"damaged")
    status, text = segment(*COMMAND)
    assert (
        status == 1 and "block [112:128, 0:16, 0:16]: cannot read the voxels [128:160, 0:16, 0:16] of in.zarr" in text
    )
    assert "The work so far is in out.zarr.unfinished" in text and len(finished_blocks()) == 7
    assert "unfinished work from another scan, model or options" in segment(*COMMAND, model="other")[1]
    assert len(finished_blocks()) == 7
    zarr.open("in.zarr/s0")[128:] = voxels(160, 16, 16)[128:]
    status, text = segment(*COMMAND)
    assert status == 0 and "of which 7 are done" in text
    assert numpy.array_equal(result(), voxboost.segment(network(), voxels(160, 16, 16), 16))


@pytest.mark.parametrize(
    ("changed", "options", "kept"),
    [
        (numpy.s_[:0], [], 4),
        (numpy.s_[3, 3, 20], [], 0),  # in another column's block, but in this one's windows
        (numpy.s_[3, 3, 30], [], 4),
        (numpy.s_[3, 3, 30], ["--normalise", "zscore"], 0),
    ],
)
def test_blocks_are_kept_only_if_what_they_read_is_unchanged(changed, options, kept, segment, expected):
    Path("die-17").touch()
    assert in_child(lambda: segment(*COMMAND, *options, model="Logged")) and len(finished_blocks()) == 4
    values = VOXELS.copy()
    values[changed] = 5000
    shutil.rmtree("in.zarr")
    write_ome("in.zarr", values, chunks=32)
    status, text = segment(*COMMAND, *options, model="Logged")
    assert status == 0 and (f"of which {kept} are done" in text if kept else "are done" not in text)
    assert segment("in.zarr", "-o", "afresh.zarr", *options)[0] == 0
    assert numpy.array_equal(result(), result("afresh.zarr"))


@pytest.mark.parametrize(
    ("lost", "kept"), [("arrays/0/c/1/0/0", 3), ("done/block-0-0-0.npz", 3), ("arrays/0/zarr.json", 0)]
)
def test_work_that_has_gone_from_the_disk_is_done_again(lost, kept, segment, expected):
    Path("die-17").touch()
    assert in_child(lambda: segment(*COMMAND, model="Logged"))
    (path,) = Path().glob(f"out.zarr.unfinished/*/{lost}")
    path.write_bytes(b"") if lost.endswith("npz") else path.unlink()
    status, text = segment(*COMMAND, model="Logged")
    assert status == 0 and (f"of which {kept} are" in text) == bool(kept) and numpy.array_equal(result(), expected)


def test_weights_that_a_factory_reads_are_not_mixed(segment):
    write_ome("in.zarr", voxels(160, 16, 16), chunks=32)
    Path("in.zarr/s0/c/4/0/0").write_bytes(b"damaged")
    for shift, cause in (("0", "cannot read"), ("1", "unfinished work from another")):
        Path("shift.txt").write_text(shift)
        assert cause in segment(*COMMAND, model="from_a_file")[1]


def test_another_array_of_the_same_store_is_other_work(segment):
    group = zarr.create_group("in.zarr")
    group["first"], group["second"] = VOXELS, VOXELS[::-1]
    Path("die-17").touch()
    assert in_child(lambda: segment(*COMMAND, "--dataset", "first", model="Logged"))
    assert "unfinished work from another" in segment(*COMMAND, "--dataset", "second", model="Logged")[1]
    assert len(finished_blocks()) == 4


def test_overwriting_destroys_neither_an_input_nor_another_file(segment, expected):
    Path("out.csv").write_text("mine")
    assert segment(*COMMAND, "--overwrite")[0] == 0 and Path("voxboost-earlier/1/out.csv").read_text() == "mine"
    assert "holds an input" in segment("out.zarr/0", "-o", "out.zarr", "--overwrite")[1]
    assert numpy.array_equal(result(), expected)
    shutil.rmtree("out.zarr")
    os.mkdir("out.zarr")
    assert "is damaged" in segment(*COMMAND)[1]


def test_a_full_disk_is_named_and_the_run_goes_on_later(segment, expected, monkeypatch):
    write = pyramid.Pyramid.write

    def filling(self, level, box, values):
        if box[2].start:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(self, level, box, values)

    with monkeypatch.context() as patches:
        patches.setattr(pyramid.Pyramid, "write", filling)
        status, text = segment(*COMMAND)
    assert status == 1 and "block [0:16, 0:16, 16:32]: No space left on device" in text
    assert "of which 4 are done" in segment(*COMMAND)[1] and numpy.array_equal(result(), expected)


def test_two_runs_do_not_write_one_result(segment, expected):
    os.mkdir("out.zarr.unfinished")
    with open("out.zarr.unfinished/lock", "wb") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert "another run is writing out.zarr" in segment(*COMMAND)[1]
