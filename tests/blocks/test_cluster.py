"""A Dask cluster of two worker processes, on loopback."""

import contextlib
import json
import os
import shlex
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import dask.array
import dask_jobqueue
import distributed
import h5py
import nibabel
import numpy
import pytest
import torchscript
import zarr
from support import documented
from volumes import lines, network, result, voxels, write_ome

import voxboost
from voxboost.cli import main

pytestmark = pytest.mark.filterwarnings("ignore")
VOXELS = voxels(64, 16, 32)
COMMAND = "in.zarr", "-o", "out.zarr", "--block", "16"


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    options = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": tmp_path_factory.mktemp("dask")}
    with (
        dask.config.set({"distributed.scheduler.allowed-failures": 1}),
        distributed.LocalCluster(n_workers=2, threads_per_worker=2, **options) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture
def spread(segment, client):
    client.wait_for_workers(2)
    write_ome("in.zarr", VOXELS, chunks=32)
    return lambda *arguments, **options: segment(*arguments, "--scheduler", client.scheduler.address, **options)


@pytest.fixture
def expected():
    return voxboost.segment(network(), VOXELS, 16).numpy()


def test_the_command_on_a_cluster(spread, segment, client):
    status, text = spread(*COMMAND, "--normalise", "zscore", model="Logged")
    assert status == 0, text
    windows, loads = lines("windows.txt"), [int(each) for (each,) in lines("loads.txt")]
    assert sorted(loads) == sorted([os.getpid(), *client.run(os.getpid).values()])
    assert {(int(pid), int(threads)) for pid, threads in windows} == {(pid, 2) for pid in loads[1:]}
    assert len(windows) == 1 + 28
    assert segment("in.zarr", "-o", "here.zarr", "--normalise", "zscore")[0] == 0
    assert numpy.array_equal(result(), result("here.zarr"))
    assert Path("out.csv").read_bytes() == Path("here.csv").read_bytes()
    assert not [
        name
        for names in client.run(lambda dask_worker: list(dask_worker.plugins)).values()
        for name in names
        if "voxboost" in name
    ]


@pytest.mark.parametrize("kind", ["zarr", "hdf5", "memmap", "dask"])
def test_arrays_on_a_cluster(kind, spread, client, expected):
    given = zarr.open("in.zarr/s0", mode="r")
    if kind == "hdf5":
        given = h5py.File("in.h5", "w").create_dataset("raw", data=VOXELS)
    elif kind == "memmap":
        numpy.save("in.npy", numpy.stack([0 * VOXELS, VOXELS])[:, ::-1].T)
        given = numpy.load("in.npy", "r").T[1, ::-1]
    elif kind == "dask":
        given = dask.array.from_zarr(given) * 1
    out, calls = zarr.create_array("out", shape=VOXELS.shape, dtype="u1", chunks=(5, 8, 8), shards=(10, 8, 24)), []
    options = {"block": 7} if kind == "zarr" else {}
    voxboost.segment(network(), given, 16, out=out, scheduler=client, progress=lambda *a: calls.append(a), **options)
    assert numpy.array_equal(out[:], expected) and calls[-1][0] == calls[-1][1]


def test_a_worker_that_lacks_the_store_does_not_read_zeros(spread, client):
    given, out = zarr.open("in.zarr/s0", mode="r"), zarr.create_array("out", shape=VOXELS.shape, dtype="u1")
    shutil.rmtree("in.zarr")
    with pytest.raises((ValueError, OSError), match="a worker cannot open the volume"):
        voxboost.segment(network(), given, 16, out=out, scheduler=client.scheduler.address)


def test_what_workers_cannot_share_is_refused_and_left_whole(spread, client, expected):
    out = zarr.create_array("out", shape=VOXELS.shape, dtype="u1")
    store = zarr.storage.ZipStore("in.zip", mode="w")
    zipped = zarr.create_array(store, data=VOXELS)
    store.close()
    assert numpy.array_equal(voxboost.segment(network(), zipped, 16, out=out, scheduler=client)[:], expected)
    dataset = h5py.File("in.h5", "w").create_dataset("raw", data=VOXELS)
    for volume, target, cause in (
        (zarr.open("in.zarr/s0"), zipped, "side by side"),
        (dask.array.from_array(dataset), out, "over HDF5"),
        (client.persist(dask.array.from_zarr("in.zarr/s0")), out, "persisted"),
    ):
        with pytest.raises(ValueError, match=cause):
            voxboost.segment(network(), volume, 16, out=target, scheduler=client)
    assert numpy.array_equal(zarr.open(zarr.storage.ZipStore("in.zip"), mode="r")[:], VOXELS)


def test_workers_have_the_commands_own_weights(spread, segment):
    for shift in "01":
        Path("shift.txt").write_text(shift)
        assert spread(*COMMAND, "--overwrite", model="from_a_file")[0] == 0
    assert numpy.array_equal(result(), voxboost.segment(network("from_a_file"), VOXELS, 16))
    assert "a worker's copy of the model differs" in spread(*COMMAND, "--overwrite", model="unseeded")[1]


def test_a_cohort_of_ordinary_scans(spread, segment):
    os.mkdir("scans")
    for number in range(4):
        nibabel.save(nibabel.Nifti1Image(voxels(20, 20 + number, 20), numpy.eye(4)), f"scans/{number}.nii")
    Path("scans/bad.nii").write_text("bad")
    status, text = spread("scans", "-o", "there", model="Logged")
    assert status == 1 and "1 of 5 scans failed" in text and "scans/bad.nii" in text
    assert str(os.getpid()) not in {pid for pid, _ in lines("windows.txt")} and len(lines("loads.txt")) == 3
    assert "skipping 4 finished" in segment("scans", "-o", "there", model="Logged")[1]
    segment("scans", "-o", "here", model="Logged")
    for name in ("voxboost-cohort.csv", "3.csv"):
        assert Path("there", name).read_bytes() == Path("here", name).read_bytes()
    assert json.loads(Path("there/3.voxboost.json").read_text())["sources"] == ["scans/3.nii"]


@pytest.mark.parametrize("window", [1, 12, 28])
def test_a_lost_worker_costs_only_its_unfinished_blocks(window, spread, expected):
    Path(f"die-{window}").touch()
    status, text = spread(*COMMAND, model="Logged")
    assert status == 0 and numpy.array_equal(result(), expected), text
    # A block needs at most three rows of two windows.
    assert 1 + 28 < len(lines("windows.txt")) <= 1 + 28 + 6


def test_a_block_that_keeps_killing_workers_is_named(spread):
    Path("die-always").touch()
    status, text = spread(*COMMAND, model="Logged")
    assert status == 1 and "2 workers died on block [0:16, 0:16, " in text and not os.path.exists("out.zarr")


def test_a_scheduler_that_is_not_there(segment, monkeypatch):
    monkeypatch.setattr("voxboost.blocks.cluster._CONNECTING_SECONDS", 0.2)
    write_ome("in.zarr", VOXELS)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        status, text = segment(*COMMAND, "--scheduler", f"tcp://127.0.0.1:{unused.getsockname()[1]}")
    assert status == 1 and "cannot reach a Dask scheduler" in text
    assert "no scheduler file absent.json" in segment(*COMMAND, "--scheduler", "absent.json")[1]
    Path("empty.json").write_text("[]")
    assert "holds no address" in segment(*COMMAND, "--scheduler", "empty.json")[1]


def test_the_manuals_cluster(segment):
    """As it is written there, but on loopback and on free ports."""
    *servers, command = (
        shlex.split(line, comments=True) for line in dict(documented("sh"))["clusters.md"].splitlines()
    )
    write_ome("brain.ome.zarr", VOXELS)
    torchscript.script(network()).save("model.pt")
    private = "--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"
    with contextlib.ExitStack() as stack:
        for words, more in zip(servers, (["--port", "0"], []), strict=True):
            server = stack.enter_context(subprocess.Popen([sys.executable, "-m", *words[:-1], *private, *more]))
            stack.callback(server.terminate)
        assert main(command[1:]) == 0
    assert numpy.array_equal(result("spread.ome.zarr"), voxboost.segment(network(), VOXELS, 96))


def test_the_manuals_jobs(segment, client, monkeypatch):
    """With this cluster in place of the jobs that SLURM would start."""
    scripts = []

    @contextlib.contextmanager
    def on_this_cluster(**options):
        scripts.append(dask_jobqueue.slurm.SLURMJob("tcp://127.0.0.1:1", **options).job_script())
        monkeypatch.setattr(client.cluster, "scale", lambda jobs: None)
        yield client.cluster

    monkeypatch.setattr(dask_jobqueue, "SLURMCluster", on_this_cluster)
    write_ome("brain.ome.zarr", VOXELS)
    torchscript.script(network()).save("model.pt")
    exec(dict(documented("python"))["clusters.md"], scope := {})
    assert scope["report"].written == [Path("labels.ome.zarr")] and "--nthreads 8" in scripts[0]
