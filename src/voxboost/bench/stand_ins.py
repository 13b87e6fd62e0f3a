"""Models with random weights, in the shapes and the places of those that published tools download."""

import json
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy
import torch

from voxboost.bench import nnunet_folders as folders
from voxboost.core import torch_scripts

TOTAL_CLASSES = 118
_FAST_TASK = {"Dataset297_TotalSegmentator_total_3mm_1559subj": TOTAL_CLASSES}
_FULL_TASK = {
    "Dataset291_TotalSegmentator_part1_organs_1559subj": 25,
    "Dataset292_TotalSegmentator_part2_vertebrae_1532subj": 27,
    "Dataset293_TotalSegmentator_part3_cardiac_1559subj": 19,
    "Dataset294_TotalSegmentator_part4_muscles_1559subj": 24,
    "Dataset295_TotalSegmentator_part5_ribs_1559subj": 27,
}


def ct_model(root: Path, patch: Sequence[int] = (128, 112, 112), spacing: float = 3) -> Path:
    """By default it has the geometry of TotalSegmentator's fast task."""

    def case(number: int) -> tuple[list[numpy.ndarray], numpy.ndarray]:
        voxels = folders.phantom(patch, number)
        return [voxels], numpy.digitize(voxels, numpy.linspace(-500, 500, TOTAL_CLASSES - 1))

    return folders.write(root, case, [spacing] * 3, {"channel_names": {"0": "CT"}, "labels": _labels(TOTAL_CLASSES)})


def _labels(classes: int) -> dict[str, int]:
    return {"background": 0, **{f"organ {number}": number for number in range(1, classes)}}


def totalsegmentator_home(root: Path, is_fast: bool) -> Path:
    """With these folders it downloads nothing, and with this configuration it sends nothing."""
    model, home = ct_model(root) if is_fast else ct_model(root, (128, 128, 128), 1.5), root / "home"
    trainer = "nnUNetTrainer_4000epochs_NoMirroring" if is_fast else "nnUNetTrainerNoMirroring"
    for name, classes in (_FAST_TASK if is_fast else _FULL_TASK).items():
        _copy_with_classes(model, home / "nnunet" / "results" / name / f"{trainer}__nnUNetPlans__3d_fullres", classes)
    settings = {"totalseg_id": "none", "send_usage_stats": False, "statistics_disclaimer_shown": True}
    _write_json(home / "config.json", {**settings, "prediction_counter": 0})
    return home


def _copy_with_classes(model: Path, target: Path, classes: int) -> None:
    shutil.copytree(model, target)
    dataset = json.loads((model / "dataset.json").read_bytes())
    _write_json(target / "dataset.json", {**dataset, "labels": _labels(classes)})
    checkpoint = torch.load(path := target / "fold_0" / "checkpoint_final.pth", weights_only=False)
    weights = checkpoint["network_weights"]
    weights.update({name: value[:classes].clone() for name, value in weights.items() if "seg_layers" in name})
    torch.save(checkpoint, path)


def hd_bet_home(root: Path, model: Path) -> Path:
    """A home folder in which `hd-bet` finds this model, and so downloads nothing."""
    target = root / "home" / "hd-bet_params" / "release_2.0.0"
    shutil.copytree(model, target)
    (target / "fold_0").rename(target / "fold_all")
    return root / "home"


def monai_bundle(root: Path, timed_line: str) -> Path:
    """The configuration of a SegResNet with 25 classes. It takes `--scan` and `--labels`, and prints its time."""
    network = {"_target_": "SegResNet", "init_filters": 32, "out_channels": 25}
    reading = [
        {"_target_": "LoadImage", "ensure_channel_first": True},
        {"_target_": "ScaleIntensityRange", "a_min": -1000, "a_max": 1000, "b_min": -1, "b_max": 1, "clip": True},
    ]
    configuration = {
        "imports": ["$import time", "$import torch"],
        "network": network,
        "reading": {"_target_": "Compose", "transforms": reading},
        "inferer": {"_target_": "SlidingWindowInferer", "roi_size": [96] * 3, "overlap": 0.25, "mode": "gaussian"},
        "saver": {"_target_": "SaveImage", "output_dir": "@labels", "separate_folder": False, "resample": False},
        "volume": "$@reading(@scan)[None]",
        "timed": "$(time.perf_counter(), @inferer(@volume, @network.eval()), time.perf_counter())",
        "initialize": ["$torch.manual_seed(0)", "$torch.set_grad_enabled(False)"],
        "run": ["$@saver(@timed[1][0].argmax(0, keepdim=True))", f"$print({timed_line!r}, @timed[2] - @timed[0])"],
    }
    return _write_json(root / "inference.json", configuration)


def segmentation_bundle(root: Path, classes: int = 105, width: int = 32, patch: int = 96, **changes: Any) -> Path:
    """By default it is shaped like MONAI's whole-body CT bundle. `monai.bundle run` takes `--scan` and `--labels`."""
    torch_scripts.let_monai_import()
    from monai.networks.nets import SegResNet

    def step(name: str, key: str, **arguments: Any) -> dict[str, Any]:
        return {"_target_": name, "keys": key, **arguments}

    before = changes.pop("before", None) or [
        step("Orientationd", "image", axcodes="RAS"),
        step("Spacingd", "image", pixdim=[1.5] * 3, mode="bilinear"),
        # No NormalizeIntensityd: MONAI 1.6.2 would undo it on the labels, and leave none to compare.
        step("ScaleIntensityd", "image", minv=-1.0, maxv=1.0),
    ]
    after = changes.pop("after", None) or [
        step("Activationsd", "pred", softmax=True),
        step("AsDiscreted", "pred", argmax=True),
        step("Invertd", "pred", transform="@preprocessing", orig_keys="image", nearest_interp=True),
    ]
    reading = [step("LoadImaged", "image"), step("EnsureChannelFirstd", "image")]
    saving = step("SaveImaged", "pred", output_dir="@labels", output_postfix="", separate_folder=False)
    network: dict[str, Any] = {"out_channels": classes, "init_filters": width}
    windows = {"roi_size": [patch] * 3, "overlap": 0.25, "padding_mode": "replicate", "mode": "gaussian"}
    parts = {"network": "@network", "inferer": "@inferer", "postprocessing": "@postprocessing"}
    configuration = {
        **{"bundle_root": str(root), "scan": "", "labels": "", "device": "$torch.device('cpu')"},
        "network": {"_target_": "SegResNet", **network},
        "preprocessing": {"_target_": "Compose", "transforms": [*reading, *before]},
        "dataset": {"_target_": "Dataset", "data": [{"image": "@scan"}], "transform": "@preprocessing"},
        "dataloader": {"_target_": "DataLoader", "dataset": "@dataset"},
        "inferer": {"_target_": "SlidingWindowInferer", **windows},
        "postprocessing": {"_target_": "Compose", "transforms": [*after, saving]},
        "evaluator": {
            "_target_": "SupervisedEvaluator",
            "device": "@device",
            "val_data_loader": "@dataloader",
            **parts,
        },
        "loader": {
            "_target_": "CheckpointLoader",
            "load_path": "$@bundle_root + '/models/model.pt'",
            "load_dict": {"model": "@network"},
        },
        "run": ["$@loader(@evaluator)", "$@evaluator.run()"],
    }
    for name in ("configs", "models"):
        (root / name).mkdir(parents=True)
    torch.manual_seed(0)
    torch.save(SegResNet(**network).state_dict(), root / "models" / "model.pt")
    names = {str(label): name for name, label in _labels(classes).items()}
    _write_json(
        root / "configs" / "metadata.json", {"network_data_format": {"outputs": {"pred": {"channel_def": names}}}}
    )
    _write_json(root / "configs" / "inference.json", configuration | changes)
    return root


def _write_json(path: Path, content: Mapping[str, Any]) -> Path:
    path.write_text(json.dumps(content), encoding="utf-8")
    return path
