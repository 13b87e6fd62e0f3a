"""These tests use a GPU if there is one. If not, CPU tensors take the CUDA path, through Triton's interpreter."""

import pytest
import torch

from voxboost.core import devices
from voxboost.ops.gpu import contest, trial
from voxboost.windows import replay


class RerunningCamera:
    """Like a graph, it reads and fills the same tensors each time."""

    def __init__(self, device):
        pass

    def capture(self, run):
        result = run()
        result[1].fill_(torch.nan)  # a capture computes nothing
        return lambda: result[1].copy_(run()[1]), result


@pytest.fixture
def device(monkeypatch, tmp_path):
    pytest.importorskip("triton")
    monkeypatch.setenv("VOXBOOST_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(trial, "verdicts", {})
    monkeypatch.setattr(contest, "_warned", set())
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    if torch.cuda.is_available():
        return torch.device("cuda")
    monkeypatch.setitem(devices.BACK_ENDS, "cpu", "cuda")
    monkeypatch.setattr(replay, "Camera", RerunningCamera)
    return torch.device("cpu")


@pytest.fixture
def forced(device, monkeypatch):
    """The device, where every kernel runs without a trial."""
    from voxboost.bench.studies.absent_gpu import first_candidate

    monkeypatch.setattr(trial, "_first_verdict", first_candidate)
    return device


@pytest.fixture
def make_predictor(forced, monkeypatch):
    """Makes an `nnUNetPredictor` for the device without any files. Its patch is 8³, or 8² with a `rank` of 2."""
    prediction = pytest.importorskip("nnunetv2.inference.predict_from_raw_data")
    import nnunet_cases

    monkeypatch.setattr(torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)  # which a predictor sets

    def make(folds=1, rank=3):
        # nnU-Net's Gaussian underflows in float16 at a volume's corners, where its logits are then no reference.
        predictor = prediction.nnUNetPredictor(use_gaussian=False, use_mirroring=False, device=forced, allow_tqdm=False)
        nnunet_cases.initialise(predictor, folds, rank)
        return predictor

    return make
