"""Real processes, on loopback."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import nibabel
import numpy
import pytest
import torch
import torchscript
from support import python
from torch import nn

from voxboost.bench.nnunet_folders import phantom, save
from voxboost.cli import main

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
PATHS = [*map(str, Path(__file__).parents[:2]), *filter(None, [os.environ.get("PYTHONPATH")])]
LOOPBACK = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": os.pathsep.join(PATHS)}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def run_ranks(count, folder, *arguments, **variables):
    """Each rank's exit status and what it printed."""
    shared = {**os.environ, **LOOPBACK, "MASTER_PORT": free_port(), "WORLD_SIZE": str(count), **variables}
    logs = [folder / f"rank{rank}.log" for rank in range(count)]
    processes = []
    try:
        for rank, log in enumerate(logs):
            with open(log, "w") as file:
                command = [sys.executable, *map(str, arguments)]
                processes.append(subprocess.Popen(command, env={**shared, "RANK": str(rank)}, stdout=file, stderr=file))
        return [(process.wait(400), log.read_text("utf-8")) for process, log in zip(processes, logs, strict=True)]
    finally:
        for process in processes:
            process.kill()


def test_ranks_give_one_processes_answer_and_notice_a_death(tmp_path):
    python(Path(__file__).with_name("ranks.py"), tmp_path, **LOOPBACK)


class Dying(nn.Conv3d):
    def forward(self, x):
        if os.environ["RANK"] == "1" and type(x) is torch.Tensor:
            os.kill(os.getpid(), 9)
        return super().forward(x) * x.sum().sign().item()  # which cannot be traced


def dying():
    return Dying(1, 3, 1)


@pytest.fixture
def arguments(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in").mkdir()
    for seed, name in enumerate("abc"):
        save(Path(f"in/{name}.nii"), phantom((20, 30, 9), seed), (1, 1, 1))
    torchscript.script(nn.Sequential(nn.Conv3d(1, 4, 3, padding=1), nn.InstanceNorm3d(4), nn.Conv3d(4, 9, 1))).save(
        "model.pt"
    )
    return ["segment", "--model", "model.pt", "--patch", "12", "--probabilities"]


@pytest.mark.parametrize(
    ("inputs", "ranks"), [(["in"], 2), (["in/a.nii", "in/b.nii"], 3)], ids=["by scan", "by window"]
)
@pytest.mark.filterwarnings("ignore")
def test_segment_under_torchrun(inputs, ranks, arguments):
    os.truncate("in/a.nii", 999)
    assert main([*arguments, *inputs, "-o", "alone"]) == 1
    torchrun = [
        "-m",
        "torch.distributed.run",
        f"--nproc-per-node={ranks}",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    ]
    command = [sys.executable, *torchrun, "-m", "voxboost", *arguments, *inputs, "-o", "together"]
    done = subprocess.run(command, env={**os.environ, **LOOPBACK}, capture_output=True, encoding="utf-8", timeout=400)
    assert done.returncode == 1 and done.stderr.count("in/a.nii: it is cut short") == 1, done.stderr
    assert sorted(os.listdir("together")) == sorted(os.listdir("alone")) and done.stdout.count("Wrote together/b") == 1
    for name in ("b.nii.gz", "b_probabilities.nii"):
        ours, alone = (nibabel.load(f"{folder}/{name}").get_fdata() for folder in ("together", "alone"))
        assert numpy.isclose(ours, alone, atol=1e-5).mean() > 0.9995


@pytest.mark.filterwarnings("ignore")
def test_segment_leaves_nothing_when_a_rank_is_killed(arguments, tmp_path):
    command = "-m", "voxboost", "segment", "--model", "test_sharding:dying", *arguments[3:], "in/a.nii", "-o", "out"
    (status, log), _ = run_ranks(2, tmp_path, *command, TORCHELASTIC_RUN_ID="test")
    assert status == 1 and "lost another rank" in log and "Traceback" not in log
    assert os.listdir("out") == []
