"""`voxboost segment` on a MONAI bundle, beside MONAI's own command; and on many small scans."""

import sys

import torch

from voxboost.bench import nnunet_folders as folders
from voxboost.bench import stand_ins
from voxboost.bench.studies.findings import Findings, Inputs
from voxboost.bench.studies.processes import measure, temporary_folder
from voxboost.bench.studies.scans import read_labels
from voxboost.core import torch_scripts

_SEGMENT = sys.executable, "-m", "voxboost", "segment"


def bundle(inputs: Inputs) -> Findings:
    found, scan = Findings(), inputs.file("ct/abdomen.nii.gz")
    with temporary_folder() as root:
        model, cache = stand_ins.segmentation_bundle(root / "bundle"), {"VOXBOOST_CACHE_DIR": root / "kernels"}
        command = *_SEGMENT, scan, "--model", model, "-o", root / "ours.nii.gz", "--overwrite"
        found.rows["voxboost segment, empty kernel cache"] = measure(*command, **cache)
        theirs = found.rows["monai.bundle run"] = measure(
            *(sys.executable, "-m", "monai.bundle", "run", "--config_file", model / "configs" / "inference.json"),
            *("--scan", scan, "--labels", root / "theirs"),
        )
        ours = found.rows["voxboost segment"] = measure(*command, **cache)
        equal = read_labels(root / "ours.nii.gz") == read_labels(root / "theirs" / scan.name)
    found.at_least("labels equal", float(equal.mean()), 0.999)
    found.at_least("speed-up over monai.bundle run", theirs["seconds"] / ours["seconds"], 5)
    found.at_most("peak memory, as a share of MONAI's", ours["peak GB"] / theirs["peak GB"], 0.25)
    return found


def many_scans(inputs: Inputs) -> Findings:
    found = Findings()
    with temporary_folder() as root:
        torch.manual_seed(inputs.seed)
        layers = torch.nn.Conv3d(1, 16, 3, padding=1), torch.nn.ReLU(), torch.nn.Conv3d(16, 8, 1)
        torch_scripts.script(torch.nn.Sequential(*layers).eval()).save(str(root / "model.pt"))
        for count in (1, 100, 1000):  # the first fills the kernel cache
            (scans := root / f"scans-{count}").mkdir()
            for number in range(count):
                folders.save(scans / f"{number}.nii.gz", folders.phantom((36, 50, 36), number), (1, 1, 1))
            model = "--model", root / "model.pt", "--patch", "36,50,36", "--normalise", "zscore"
            found.rows[f"{count} scans"] = measure(*_SEGMENT, scans, *model, "-o", root / f"labels-{count}")
    _, few, many = found.rows.values()
    found.at_most("time of 1,000 scans, over that of 100", many["seconds"] / few["seconds"], 10)
    found.at_most("peak memory of 1,000 scans, over that of 100", many["peak GB"] / few["peak GB"], 1.05)
    return found
