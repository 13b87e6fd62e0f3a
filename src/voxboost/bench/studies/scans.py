"""Whole scans from file to file, beside nnU-Net's own command."""

import os
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import nibabel
import numpy
import torch

from voxboost.bench import nnunet_folders as folders
from voxboost.bench import stand_ins
from voxboost.bench.studies.findings import Findings, Inputs
from voxboost.bench.studies.processes import measure, temporary_folder
from voxboost.core.geometry import Samples
from voxboost.ops import labels as label_operators

NNUNET_FLAGS = "-d", 1, "-c", "3d_fullres", "-f", 0, "-device", "cpu", "--disable_tta"
_NNUNET = "from nnunetv2.inference.predict_from_raw_data import predict_entry_point as main; main()"
_LONG_SCAN = (192, 192, 400)


def write_scan(root: Path, size: Sequence[int]) -> Path:
    (folder := root / "x".join(map(str, size))).mkdir()
    return folders.save(folder / "scan_0000.nii.gz", folders.phantom(size, 9), (1.5, 1.5, 1.5))


def _ours(path: Path, model: Path, device: str = "cpu") -> dict[str, float]:
    command = sys.executable, "-m", "voxboost", "segment", path, "--model", model, "--no-mirror", "--device", device
    return measure(*command, "-o", path.parent.with_suffix(".nii.gz"), "--overwrite")


def read_labels(path: Path) -> numpy.ndarray:
    return numpy.asarray(nibabel.load(path).dataobj)


def beside_nnunet(inputs: Inputs) -> Findings:
    found = Findings()
    with temporary_folder() as root, folders.environment(root):
        model, scan = stand_ins.ct_model(root), write_scan(root, (256, 256, 200))
        os.environ["VOXBOOST_CACHE_DIR"] = str(root / "kernels")
        found.rows["voxboost segment, empty kernel cache"] = _ours(scan, model)
        command = sys.executable, "-c", _NNUNET, "-i", scan.parent, "-o", root / "theirs", *NNUNET_FLAGS
        theirs = found.rows["nnUNetv2_predict"] = measure(*command)
        ours = found.rows["voxboost segment"] = _ours(scan, model)
        found.at_least("speed-up over nnUNetv2_predict", theirs["seconds"] / ours["seconds"], 10)
        found.at_most("peak memory, as a share of nnU-Net's", ours["peak GB"] / theirs["peak GB"], 1 / 3)
        labels = read_labels(scan.parent.with_suffix(".nii.gz"))
        ours["labels equal"] = float((labels == read_labels(root / "theirs" / "scan.nii.gz")).mean())
        _compare_exports(found, model, scan, labels)
    return found


def on_gpu(device: torch.device) -> Findings:
    found = Findings()
    with temporary_folder() as root, folders.environment(root):
        model, scan = stand_ins.ct_model(root), write_scan(root, (256, 256, 200))
        found.rows["voxboost segment, with its trials"] = _ours(scan, model, device.type)
        flags = [device.type if each == "cpu" else each for each in NNUNET_FLAGS]
        command = sys.executable, "-c", _NNUNET, "-i", scan.parent, "-o", root / "theirs", *flags
        theirs = found.rows["nnUNetv2_predict"] = measure(*command)
        ours = found.rows["voxboost segment"] = _ours(scan, model, device.type)
        labels = read_labels(scan.parent.with_suffix(".nii.gz"))
        ours["labels equal"] = float((labels == read_labels(root / "theirs" / "scan.nii.gz")).mean())
    found.at_least("speed-up over nnUNetv2_predict", theirs["seconds"] / ours["seconds"], 5)
    return found


@torch.no_grad()
def _compare_exports(found: Findings, model: Path, scan: Path, labels: numpy.ndarray) -> None:
    from nnunetv2.preprocessing.resampling.resample_torch import resample_torch_fornnunet

    predictor = folders.predictor(model, mirror=False, float32=True)
    managers = predictor.plans_manager, predictor.configuration_manager, predictor.dataset_json
    data, _, _ = predictor.configuration_manager.preprocessor_class(False).run_case([str(scan)], None, *managers)
    logits, size = predictor.predict_logits_from_preprocessed_data(torch.from_numpy(data)), labels.shape[::-1]

    start = time.perf_counter()
    resampled = resample_torch_fornnunet(logits, size, [3] * 3, [1.5] * 3, num_threads=torch.get_num_threads())
    expected = predictor.label_manager.convert_logits_to_segmentation(resampled).numpy()
    theirs = time.perf_counter() - start
    del resampled
    # Each side gets the logits in the layout that its own blending leaves.
    last, samples = logits.permute(1, 2, 3, 0).contiguous(), list(map(Samples.between, logits.shape[1:], size))
    for _ in range(2):  # the first call compiles
        start = time.perf_counter()
        mine = label_operators.choose(last, samples, regions=False).byte().numpy()
        ours = time.perf_counter() - start
    found.rows["resampling and argmax, nnU-Net's torch option"] = {"seconds": theirs}
    found.rows["resampling and argmax, ours"] = {"seconds": ours, "labels equal": float((mine == expected).mean())}
    found.at_least("speed-up of resampling and argmax", theirs / ours, 20)
    found.at_least("labels equal to nnU-Net's with float32 blending", float((expected == labels.T).mean()), 0.9999)


def large(inputs: Inputs) -> Findings:
    found, longer = Findings(), (*_LONG_SCAN[:2], 10 * _LONG_SCAN[2])
    with temporary_folder() as root, folders.environment(root):
        model = stand_ins.ct_model(root)
        for size in ((512, 512, 300), _LONG_SCAN, longer):
            found.rows["×".join(map(str, size))] = _ours(write_scan(root, size), model)
    wide, short, long = found.rows.values()
    found.at_most("peak GB at 512×512×300", wide["peak GB"], 6)
    found.at_most("time at ten times the length, over ten times the time", long["seconds"] / short["seconds"] / 10, 1.2)
    growth = (long["peak GB"] - short["peak GB"]) * 1e9 / (numpy.prod(longer) - numpy.prod(_LONG_SCAN))
    found.at_most("bytes for each extra voxel: 4 for the scan, 1 for its label, 1 for both resampled", float(growth), 6)
    return found


def trained(inputs: Inputs) -> Findings:
    """A small nnU-Net learns grey and white matter in the MNI152 template at 2 mm, and then labels it at 1 mm."""
    from voxboost.bench import tissues

    found, (scan, truth) = Findings(), tissues.template()
    with temporary_folder() as root, folders.environment(root):
        model = tissues.trained_model(root, scan, truth)
        (root / "in").mkdir()
        path = folders.save(root / "in" / "scan_0000.nii.gz", scan, (1, 1, 1))
        _ours(path, model)
        folders.predictor(model, mirror=False).predict_from_files_sequential([[str(path)]], [str(root / "theirs")])
        ours, theirs = read_labels(root / "in.nii.gz"), read_labels(root / "theirs.nii.gz")
    for name, labels in (("unmodified nnU-Net", theirs), ("voxboost segment", ours)):
        dice = [2 * ((labels == i) & (truth == i)).sum() / ((labels == i).sum() + (truth == i).sum()) for i in (1, 2)]
        found.rows[name] = {
            "Dice, grey": float(dice[0]),
            "Dice, white": float(dice[1]),
            "labels equal": float((labels == theirs).mean()),
        }
    return found
