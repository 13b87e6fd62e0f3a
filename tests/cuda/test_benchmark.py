import json
import signal
import sys

import pytest
import torch
from torch import nn

from voxboost.bench import workloads
from voxboost.bench.studies import gpus
from voxboost.cli import main
from voxboost.ops.gpu import contest


@pytest.fixture
def small_suites(device, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(contest, "_time", lambda *_: 1)
    small = workloads.Workload("small", lambda: nn.Conv3d(3, 4, 3), ((1, 3, 6, 6, 6),), ())
    suites = {
        "convolution": [small, small._replace(name="second")],
        "convolution-backward": [small._replace(passes="backward")],
        "pooling": [small._replace(model=lambda: nn.MaxPool3d(2))],
        "norm-backward": [small._replace(model=lambda: nn.BatchNorm3d(3), passes="both")],
        "nnunet-training": [small._replace(model=lambda: nn.Conv3d(3, 2, 1), passes="training")],
    }
    monkeypatch.setattr(workloads, "suites", lambda _: suites)
    monkeypatch.setattr(gpus, "SUITES", dict.fromkeys([*suites, gpus.SCAN], 1))
    monkeypatch.setattr(gpus, "_LEAST_STREAMED_BYTES", 0)
    monkeypatch.setattr(torch, "compile", lambda model: model)
    for name in ("rich", "llvmlite", "platformdirs", "psutil", "nibabel", "voxboost.bench.studies.scans"):
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.delattr("voxboost.bench.studies.scans", raising=False)
    monkeypatch.setattr("voxboost.cpu.self_test.failure", lambda: "llvmlite does not load")
    monkeypatch.delenv("VOXBOOST_CACHE_DIR")
    return suites


def report(device):
    with open(f"voxboost-{device.type}.json", encoding="utf-8") as file:
        return json.load(file)


def test_it_writes_a_report_with_no_other_package(small_suites, device, tmp_path):
    assert main(["bench", "--device", device.type, "--rounds", "1"]) == 0
    suites = report(device)["suites"]
    for name in small_suites:
        row = suites[name]["rows"]["small"]
        assert suites[name]["targets"] and row["differs"] < 1e-2 < row["voxboost ms"] * 1e3
    assert len(set(suites["nnunet-training"]["rows"]["small"]["voxboost losses"].split())) > 1
    assert "not installed" in suites["scan"]["rows"]["scan"]["skipped"]
    assert str(tmp_path) not in json.dumps(report(device)) and not torch.backends.cudnn.benchmark


def test_it_says_what_it_had_no_time_for_and_saves_after_each_suite(small_suites, device, monkeypatch):
    monkeypatch.setattr(gpus, "_HURRIED_SECONDS", 0)
    small_suites["pooling"][0] = small_suites["pooling"][0]._replace(model=lambda: signal.raise_signal(signal.SIGINT))
    assert main(["bench", "--device", device.type, "--rounds", "1"]) == 130
    suites = report(device)["suites"]
    assert list(suites) == ["convolution", "convolution-backward"]
    assert "no time" in suites["convolution"]["rows"]["second"]["skipped"]


def test_it_refuses_options_that_it_would_ignore(device, capsys):
    assert main(["bench", "--device", device.type, "--peer", "stock"]) == 1
    assert "--peer is not for a GPU" in capsys.readouterr().err
