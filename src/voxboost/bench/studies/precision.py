"""Half precision beside float32 and OpenVINO's int8: a trained network's labels, and the time of a scan's windows."""

import os
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import nibabel
import numpy
import torch
import torch.nn.functional as F
from torch import nn

from voxboost.bench import networks, peers
from voxboost.bench import nnunet_folders as folders
from voxboost.bench.studies.findings import Findings, Inputs
from voxboost.bench.studies.processes import temporary_folder
from voxboost.segment import segment

_PATCH = (40, 56, 40)  # of the hippocampus model
_ROUNDS = 3


class _Foreign(nn.Module):
    def __init__(self, function: Callable[..., torch.Tensor]) -> None:
        super().__init__()
        self._function = function

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self._function(x.contiguous()).clone()


def _read(path: Path) -> torch.Tensor:
    return torch.from_numpy(numpy.asarray(nibabel.load(path).dataobj, numpy.float32).T.copy())


def _normalised(folder: Path) -> list[torch.Tensor]:
    return [(x - x.mean()) / x.std() for x in map(_read, sorted(folder.glob("*.nii.gz")))]


def _as_patch(x: torch.Tensor) -> torch.Tensor:
    amounts = [edge for have, want in zip(x.shape[::-1], _PATCH[::-1], strict=True) for edge in (0, want - have)]
    return F.pad(x, amounts)[None, None]


def _dice(labels: list[torch.Tensor], truths: list[torch.Tensor]) -> float:
    pairs = [(x == label, y == label) for x, y in zip(labels, truths, strict=True) for label in (1, 2)]
    return statistics.mean(float(2 * (x & y).sum() / (x.sum() + y.sum())) for x, y in pairs)


def _compare_labels(found: Findings, dataset: Path) -> None:
    network = folders.predictor(dataset / "model", mirror=False).network.eval()
    scans, truths = _normalised(dataset / "imagesTs"), list(map(_read, sorted((dataset / "labelsTs").glob("*.nii.gz"))))
    calibration = list(map(_as_patch, _normalised(dataset / "imagesTr")))
    os.environ.update(peers.NO_NNCF_TELEMETRY)
    with temporary_folder() as root:
        int8 = _Foreign(peers.openvino_function(peers.onnx_file(network, calibration[:1], root), "f32", calibration))
    labels = {name: [segment(network, x, _PATCH, precision=name) for x in scans] for name in ("float32", "half")}
    labels["OpenVINO int8"] = [segment(int8, x, _PATCH) for x in scans]
    joined = {name: torch.cat([x.flatten() for x in each]) for name, each in labels.items()}
    for name, each in labels.items():
        equal = float((joined[name] == joined["float32"]).double().mean())
        found.rows[name] = {"Dice": _dice(each, truths), "labels equal": equal}
    exact, half, quantised = found.rows.values()
    found.at_most("half's change of Dice", abs(half["Dice"] - exact["Dice"]), 0.001)
    found.at_least("half's share of labels equal", half["labels equal"], max(0.9999, quantised["labels equal"]))


def _time_windows(found: Findings) -> None:
    """Four windows of the 118-class nnU-Net."""
    network, scan = networks.nnunet(118, (32, 64, 128, 256, 320)), torch.randn(168, 168, 128)
    seconds: dict[str, list[float]] = {"float32": [], "half": []}
    for _ in range(1 + _ROUNDS):  # the first compiles
        for name, times in seconds.items():
            start = time.perf_counter()
            segment(network, scan, (112, 112, 128), precision=name)
            times.append(time.perf_counter() - start)
    medians = {name: statistics.median(times[1:]) for name, times in seconds.items()}
    for name, median in medians.items():
        found.rows[name]["seconds for a scan's windows"] = median
    found.at_least("speed-up of half over float32", medians["float32"] / medians["half"], 1.4)


def run(inputs: Inputs) -> Findings:
    found = Findings()
    _compare_labels(found, inputs.file("hippocampus"))
    _time_windows(found)
    return found
