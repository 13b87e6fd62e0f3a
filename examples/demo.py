"""Segments a brain from file to file with nnU-Net's own command: plain, and then under `voxboost run`.

Nothing is downloaded, so it first trains a small nnU-Net. The scan is the MNI152 template, from the McConnell Brain
Imaging Centre, as the nilearn package ships it.
"""

import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy

from voxboost.bench import nnunet_folders as folders
from voxboost.bench import tissues
from voxboost.bench.studies.processes import measure, temporary_folder
from voxboost.bench.studies.scans import read_labels

PROGRAMS = Path(sys.executable).parent
PREDICT = "nnUNetv2_predict_from_modelfolder"


def draw(scan: numpy.ndarray, results: dict[str, numpy.ndarray], path: Path) -> None:
    figure, rows = plt.subplots(len(results), 3, figsize=(9, 3.2 * len(results)), layout="constrained")
    for (title, labels), row in zip(results.items(), rows, strict=True):
        row[1].set_title(title)
        for axis, panel in enumerate(row):
            image, found = (each.take(scan.shape[axis] * 9 // 20, axis).T for each in (scan, labels))
            panel.imshow(image, cmap="gray", origin="lower")
            panel.imshow(numpy.ma.masked_equal(found, 0), cmap="cool", alpha=0.35, origin="lower")
            panel.set_axis_off()
    figure.savefig(path, dpi=110)


def main() -> None:
    scan, truth = tissues.template()
    with temporary_folder() as root:
        print("Training a small nnU-Net to find grey and white matter...", flush=True)
        model = tissues.trained_model(root, scan, truth)
        (root / "scans").mkdir()
        folders.save(root / "scans" / "brain_0000.nii.gz", scan, (1, 1, 1))
        inputs = "-i", root / "scans"
        predict = PROGRAMS / PREDICT, "-m", model, "-f", 0, "-device", "cpu", *inputs
        commands = {
            "nnU-Net": predict,
            "voxboost run": (PROGRAMS / "voxboost", "run", *predict),
            "voxboost segment": (PROGRAMS / "voxboost", "segment", root / "scans", "--model", model),
        }
        results: dict[str, numpy.ndarray] = {}
        for name, command in commands.items():
            seconds = measure(*command, "-o", root / name)["seconds"]
            labels = results[f"{name}, {seconds:.1f} s"] = read_labels(root / name / "brain.nii.gz")
            equal = (labels == next(iter(results.values()))).mean()
            print(f"{name:18}{seconds:5.1f} s, with {equal:.3%} of labels equal to nnU-Net's", flush=True)
    draw(scan, results, Path("demo.png"))
    print("The picture is demo.png.")


if __name__ == "__main__":
    main()
