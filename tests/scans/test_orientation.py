"""A model that records no orientation shows it by how sure it is."""

import json
import math
import os
from pathlib import Path

import nibabel
import numpy
import pytest
import torch
from nibabel.orientations import axcodes2ornt, ornt_transform
from support import REAL_DATA
from torch import nn

import voxboost
from voxboost.cli import main
from voxboost.scans.orientation import evidence
from voxboost.scans.prediction import Predictor

pytestmark = pytest.mark.filterwarnings("ignore")
HIPPOCAMPUS = REAL_DATA / "hippocampus"


def stored_as(image, code):
    return image.as_reoriented(ornt_transform(axcodes2ornt(nibabel.aff2axcodes(image.affine)), axcodes2ornt(code)))


def ramps(slopes=(1, 2, 4)):
    """It grows at another rate along each axis, so no two orientations look alike."""
    return nibabel.Nifti1Image(numpy.tensordot(slopes, numpy.indices((10, 12, 14)), 1).astype("f4"), numpy.eye(4))


class Matcher(nn.Module):
    """It is sure only of slopes like those of `ramps` stored as PSL."""

    def forward(self, x):
        inner = x[0, 0, 3:9, 3:9, 3:9]
        slopes = torch.stack([inner.diff(dim=axis).mean() for axis in range(3)])
        logit = 0.5 + 5 * (-self.misfit(slopes - torch.tensor([-2.0, 4, -1]), slopes)).exp()
        return torch.cat([torch.zeros_like(x), torch.ones_like(x) * logit], 1)

    def misfit(self, differences, slopes):
        return differences.abs().sum()


class Symmetric(Matcher):
    def misfit(self, differences, slopes):
        return differences[:2].abs().sum() + (slopes[2].abs() - 1).abs() + 0.01 * slopes[2].relu()


def seeker(kind):
    return voxboost.Segmenter(f"{__name__}:{kind}", patch=12, orientation="auto")


@pytest.fixture
def passes(monkeypatch):
    counted, plain = [], Predictor.confidence_in
    monkeypatch.setattr(Predictor, "confidence_in", lambda *given: counted.append(1) or plain(*given))
    return counted


def test_every_way_of_storing_is_turned_right_at_a_bounded_cost(passes):
    segmenter = seeker("Matcher")
    for code in evidence.all_orientations("RAS") * 2:
        assert segmenter.segment(stored_as(ramps(), code)).orientation == "PSL"
    assert len(passes) <= 48 + 48 * (9 + 2)


def test_a_model_that_has_no_preference_is_searched_thrice_at_most(passes):
    segmenter = voxboost.Segmenter(f"{__name__}:Rounder", patch=12, orientation="auto")
    for _ in range(8):
        result = segmenter.segment(ramps())
        assert result.orientation == "RAS" and "not clearly surest" in result.notes[0]
    assert len(passes) == 3 * 48 + 3 * 8


def test_a_probe_of_a_whole_scan_is_not_run_again_for_its_labels(passes, monkeypatch):
    calls, forward, scan = [], Matcher.forward, stored_as(ramps(), "PSL").slicer[:12, :12, :12]
    expected = voxboost.Segmenter(f"{__name__}:Matcher", patch=12, orientation="stored").segment(scan)
    monkeypatch.setattr(Matcher, "forward", lambda *given: calls.append(1) or forward(*given))
    result = seeker("Matcher").segment(scan)
    assert len(calls) == len(passes) == 4 and result.confidence == expected.confidence


def test_what_other_scans_showed_holds_for_an_unclear_one():
    segmenter = seeker("Matcher")
    assert [segmenter.segment(stored_as(ramps(), code)).orientation for code in ("RAS", "LPS")] == ["PSL"] * 2
    result = segmenter.segment(stored_as(ramps((1, 1, 1)), "SAR"))
    assert result.orientation == "PSL" and "surest of other scans" in result.notes[0]


def test_a_near_tie_keeps_left_and_right():
    assert seeker("Symmetric").segment(stored_as(ramps(), "LIA")).orientation == "PSL"
    result = seeker("Symmetric").segment(ramps())
    assert result.orientation == "PSR" and "left and right swapped" in result.notes[0]
    tied = dict.fromkeys(evidence.all_orientations("LAS"), 0.3) | {"RAS": 0.12, "LAS": 0.13}
    assert evidence.verdict("LAS", tied) == ("LAS", True) and evidence.verdict("LPS", tied) == ("LAS", True)
    assert evidence.verdict("LAS", tied | {"LAS": 0.15}) == ("RAS", False)


@pytest.mark.parametrize("others", [0.3, 1e-4, math.inf])
def test_without_a_clear_winner_nothing_is_turned(others):
    entropies = dict.fromkeys(evidence.all_orientations("RAS"), others)
    assert evidence.verdict("RAS", entropies | {"LPS": others * (0.9 if others > 0.1 else 0.1)}) is None


@pytest.mark.parametrize("spoiled", [[(-1, 2, 4)] * 2, [(-2, 4, -1)], [(0, 0, 0)] * 7, [(1, 1, 1)]])
def test_spoiled_first_scans_do_not_decide_for_a_cohort(spoiled, tmp_path):
    for name, slopes in [*enumerate(spoiled), *((name, (1, 2, 4)) for name in "abc")]:
        ramps(slopes).to_filename(tmp_path / f"{name}.nii")
    seeker("Matcher").segment_files(tmp_path, tmp_path / "out")
    for name in "abc":
        record = json.loads((tmp_path / f"out/{name}.voxboost.json").read_bytes())
        assert record["orientation"] == {"stored": "RAS", "given to the model": "PSL", "basis": "evidence"}


@pytest.mark.skipif(not HIPPOCAMPUS.exists(), reason="needs a trained model")
def test_a_trained_model(passes, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("nnUNet_raw", raising=False)
    os.mkdir("in")
    scan = nibabel.load(HIPPOCAMPUS / "imagesTs/hippocampus_227_0000.nii.gz")
    command = ["segment", "in", "--model", str(HIPPOCAMPUS / "model"), "-o"]
    scan.to_filename("in/RAS.nii")
    assert main([*command, "out"]) == 0 and len(passes) <= 48 and "stored as RAS stay so" in capsys.readouterr().err
    stored_as(scan, "PIR").to_filename("in/PIR.nii")
    assert main([*command, "out"]) == 0 and "stored as PIR are turned to RAS" in capsys.readouterr().err
    right, turned = (stored_as(nibabel.load(f"out/{code}.nii.gz"), "RAS").get_fdata() for code in ("RAS", "PIR"))
    assert numpy.array_equal(right, turned)
    passes.clear()
    assert main([*command, "given", "--orientation", "LPS"]) == 0 and not passes
    assert json.loads(Path("given/PIR.voxboost.json").read_bytes())["orientation"]["given to the model"] == "LPS"


@pytest.mark.parametrize("code", ["RAS", "SLP"])
@pytest.mark.parametrize("first", ["left", "right"])
def test_labels_on_the_wrong_side_are_doubted(code, first, tmp_path):
    voxels = numpy.zeros((20, 8, 8), "f4")
    voxels[2:5], voxels[14:18] = 1, 2
    names = {1: f"kidney_{first}", 2: "LeftKidney" if first == "right" else "Kidney_R"}
    segmenter = voxboost.Segmenter(f"{__name__}:Rounder", patch=8, labels=names, orientation="RAS")
    notes = segmenter.segment(stored_as(nibabel.Nifti1Image(voxels, numpy.eye(4)), code)).notes
    assert ["named left lie on the patient's right" in note for note in notes] == [True] * (first == "right")


class Rounder(nn.Module):
    def forward(self, x):
        return torch.cat([-(x - label).abs() for label in range(3)], 1)
