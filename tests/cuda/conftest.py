"""These tests use a GPU if there is one. If not, CPU tensors take the CUDA path, through Triton's interpreter."""

import pytest
import torch

from voxboost.core import devices
from voxboost.ops.gpu import trial


@pytest.fixture
def device(monkeypatch, tmp_path):
    pytest.importorskip("triton")
    monkeypatch.setenv("VOXBOOST_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(trial, "verdicts", {})
    monkeypatch.setattr(trial, "_warned", set())
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    if torch.cuda.is_available():
        return torch.device("cuda")
    monkeypatch.setitem(devices.BACK_ENDS, "cpu", "cuda")
    return torch.device("cpu")


@pytest.fixture
def forced(device, monkeypatch):
    """The device, where every kernel runs without a trial."""
    monkeypatch.setattr(trial, "choose", lambda name, details, candidates, *_: next(iter(candidates.values())))
    return device
