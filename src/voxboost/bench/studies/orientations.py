"""A trained model that records no orientation, on scans that are stored in every one."""

import statistics
import sys
from pathlib import Path
from typing import Any

import nibabel
import numpy
from nibabel import orientations

from voxboost.bench.studies.findings import Findings, Inputs
from voxboost.bench.studies.processes import measure, temporary_folder
from voxboost.scans.orientation.evidence import all_orientations
from voxboost.segmenter.api import Segmenter

_SCANS_IN_EACH = 3
_PAIRS = 6


def by_evidence(inputs: Inputs) -> Findings:
    found, data = Findings(), inputs.file("hippocampus")
    scans = sorted((data / "imagesTs").glob("*.nii.gz"))
    with temporary_folder() as root:
        command = sys.executable, "-m", "voxboost", "segment", data / "imagesTs", "--model", data / "model"
        runs = {"given": ("--orientation", "RAS"), "by evidence": ()}
        seconds: dict[str, list[float]] = {name: [] for name in runs}
        for pair in range(_PAIRS):
            for name in sorted(runs, reverse=bool(pair % 2)):
                seconds[name].append(measure(*command, *runs[name], "-o", root / name, "--overwrite")["seconds"])
        true = {path.name: _dice(path, data) for path in (root / "given").glob("*.nii.gz")}
        gaps = [abs(_dice(root / "by evidence" / name, data) - dice) for name, dice in true.items()]
        for number, code in enumerate(all_orientations("RAS")):
            (folder := root / code).mkdir()
            for place in range(number * _SCANS_IN_EACH, (number + 1) * _SCANS_IN_EACH):
                scan = scans[place % len(scans)]
                _stored_as(nibabel.load(scan), code).to_filename(folder / scan.name)
            report = Segmenter(data / "model").segment_files(folder, root / f"{code}-labels")
            gaps += [abs(_dice(path, data) - true[path.name]) for path in report.written] + [1] * len(report.failures)
    found.rows = {f"{len(scans)} scans, {name}": {"seconds": statistics.median(own)} for name, own in seconds.items()}
    ratios = [sought / given for given, sought in zip(*seconds.values(), strict=True)]
    found.at_most("time by evidence, over that with the orientation given", statistics.median(ratios), 1.1)
    found.at_most("the largest change of a scan's Dice, in 48 orientations", max(gaps), 0.01)
    return found


def _stored_as(image: Any, code: str) -> Any:
    own, wanted = orientations.io_orientation(image.affine), orientations.axcodes2ornt(code)
    return image.as_reoriented(orientations.ornt_transform(own, wanted))


def _dice(path: Path, data: Path) -> float:
    ours, truth = (_stored_as(nibabel.load(each), "RAS").get_fdata() for each in (path, data / "labelsTs" / path.name))
    return float(2 * numpy.count_nonzero((ours == truth) & (truth > 0)) / ((ours > 0).sum() + (truth > 0).sum()))
