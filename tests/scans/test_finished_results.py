"""A finished result is never replaced unasked, and what describes it stays true."""

import csv
import json
import os
import shutil
from pathlib import Path

import nibabel
import numpy
import pytest
import SimpleITK as sitk
import torch
import torchscript
from scans.test_dicom import classic, stack
from scans.test_results import VOXELS, as_version_1, as_version_2, save

pytestmark = pytest.mark.filterwarnings("ignore")
EARLIER = {1: as_version_1, 2: as_version_2}
FOUND = int((VOXELS > 500).sum())


def voxels_in(table, case=None):
    with open(table, encoding="utf-8-sig", newline="") as file:
        return {int(row["label"]): int(row["voxels"]) for row in csv.DictReader(file) if row.get("case") == case}


@pytest.mark.parametrize("version", [1, 2, 3])
@pytest.mark.parametrize("output", ["out", "out/a.nii.gz"])
def test_nothing_but_a_users_change_redoes_a_scan(version, output, segment, monkeypatch):
    segment(save("a.nii"), "-o", "out")
    if version in EARLIER:
        EARLIER[version]("out/a.nii.gz", "a.nii")
    table, preview = (Path(f"out/a.{ending}").read_bytes() for ending in ("csv", "png"))
    monkeypatch.setattr("voxboost.__version__", "9.0")
    monkeypatch.setattr("voxboost.scans.prediction.Predictor.label", lambda *_, **__: pytest.fail("it was redone"))
    for lost in ("a.csv", "a.png", "a.voxboost.json"):
        Path("out", lost).unlink(missing_ok=True)
        status, said = segment("a.nii", "-o", output, "--overlap", "0.5")
        assert status == 0 and "kept a." in said and "today's" not in said
    assert (table, preview) == tuple(Path(f"out/a.{ending}").read_bytes() for ending in ("csv", "png"))
    Path("names.txt").write_text("1 bone")
    assert segment("a.nii", "-o", output, "--masks", "--labels", "names.txt")[0] == 0
    assert (
        nibabel.load("out/a_masks/1_bone.nii.gz").get_fdata().sum() == FOUND and "bone" in Path("out/a.csv").read_text()
    )
    assert "made" not in segment("a.nii", "-o", output, "--masks", "--labels", "names.txt")[1]


def test_a_changed_default_is_named_and_not_applied(segment, monkeypatch):
    segment(save("a.nii"), "-o", "out")
    monkeypatch.setattr("voxboost.segmenter.method.USUAL_OVERLAP", 0.25)
    said = segment("a.nii", "-o", "out")[1]
    assert "Wrote" not in said and "kept a, though today's version would take 0.25 for the overlap" in said


def test_a_copy_of_the_scan_or_the_model_is_no_change(segment):
    segment(save("in/a.nii"), "-o", "out")
    shutil.copytree("in", "moved", copy_function=shutil.copy)
    os.utime("model.pt", (0, 0))
    assert "skipping 1" in segment("moved", "-o", "out")[1]
    save("moved/a.nii", VOXELS[::-1])
    assert "Wrote" in segment("moved", "-o", "out")[1] and not os.path.exists("out/voxboost-earlier")


@pytest.mark.parametrize("version", [1, 2])
def test_a_second_sigmoid_is_named_and_its_labels_are_kept_aside(version, segment):
    layer = torch.nn.Conv3d(1, 1, 1)
    layer.weight.data[:], layer.bias.data[:] = 1, -500.5
    torchscript.script(torch.nn.Sequential(layer, torch.nn.Sigmoid()).eval()).save("model.pt")
    with pytest.MonkeyPatch.context() as as_it_was:
        as_it_was.setattr("voxboost.windows.ensemble.Ensemble.gives_probabilities", False)
        segment(save("in/a.nii"), "-o", "out")
    EARLIER[version]("out/a.nii.gz", "in/a.nii")
    old = Path("out/a.nii.gz").read_bytes()
    assert "would give the model's probabilities no second sigmoid" in segment("in", "-o", "out")[1]
    assert Path("out/a.nii.gz").read_bytes() == old
    assert "is kept as out/voxboost-earlier/1/a.nii.gz" in segment("in", "-o", "out", "--overlap", "0")[1]
    assert Path("out/voxboost-earlier/1/a.nii.gz").read_bytes() == old and voxels_in("out/a.csv") == {1: FOUND}


def test_edits_and_strangers_are_kept_aside(segment):
    stranger = Path(save("labels.nii", VOXELS % 3)).read_bytes()
    assert segment(save("a.nii"), "-o", "labels.nii")[0] == 0
    edit = Path(save("labels.nii", VOXELS % 2)).read_bytes()
    for _ in range(2):
        assert segment("a.nii", "-o", "labels.nii", "--overwrite")[0] == 0
    assert [path.read_bytes() for path in sorted(Path().glob("voxboost-earlier/*/*.nii"))] == [stranger, edit]
    assert "voxboost-earlier" not in segment(".", "-o", "out")[1]


def turned_and_cropped(labels, name):
    image = sitk.RegionOfInterest(sitk.ReadImage(save("whole.nii", labels)), (4, 4, 4), (1, 1, 1))
    sitk.WriteImage(sitk.DICOMOrient(image, "SLP"), name)


@pytest.mark.parametrize("version", [1, 2, 3])
@pytest.mark.parametrize("write", [lambda labels, name: save(name, labels.astype("f4")), turned_and_cropped])
@pytest.mark.parametrize("is_given", [True, False])
def test_tables_describe_edited_labels(version, write, is_given, segment):
    segment(*(save(f"in/{name}.nii") for name in "abc"), "-o", "out", "--masks")
    if version in EARLIER:
        EARLIER[version]("out/a.nii.gz", "in/a.nii")
    edited = numpy.zeros_like(VOXELS)
    edited[2:4, 2:5, 2], edited[3, 3, 3] = 1, 7
    write(edited, "out/a.nii.gz")
    os.utime("out/a.nii.gz", (2e9, 2e9))
    preview = Path("out/a.png").read_bytes()
    assert segment("in" if is_given else "in/b.nii", "-o", "out")[0] == 0
    is_listed = is_given or version > 1  # without a record, nothing says that it is comparable
    assert voxels_in("out/voxboost-cohort.csv", "a") == ({1: 6, 7: 1} if is_listed else {})
    assert ("labels were edited" in Path("out/voxboost-cohort.html").read_text()) == is_listed
    if is_given:
        record = json.loads(Path("out/a.voxboost.json").read_bytes())
        assert record["edited"] and record["structures"][1]["means"] == [VOXELS[3, 3, 3]]
        assert voxels_in("out/a.csv") == {1: 6, 7: 1} and Path("out/a.png").read_bytes() != preview
        assert version == 1 or sorted(os.listdir("out/a_masks")) == ["1.nii.gz", "7.nii.gz"]
        assert "was edited" in segment("in/a.nii", "-o", "out", "--overlap", "0")[1]


@pytest.mark.parametrize(
    ("labels", "cause"),
    [(VOXELS / 7, "no labels"), (numpy.ones((30, 2, 2)), "scan's grid")],
)
def test_labels_that_cannot_be_measured_are_kept_but_not_listed(labels, cause, segment):
    segment(save("in/a.nii"), save("in/b.nii"), "-o", "out")
    edit = Path(save("out/a.nii.gz", labels)).read_bytes()
    status, said = segment("in", "-o", "out")
    assert status == 1 and cause in said and Path("out/a.nii.gz").read_bytes() == edit
    assert not voxels_in("out/voxboost-cohort.csv", "a") and voxels_in("out/voxboost-cohort.csv", "b")


def test_labels_that_were_moved_are_not_measured(segment):
    segment(save("a.nii"), "-o", "out")
    nibabel.Nifti1Image(VOXELS % 2, numpy.diag([2, 2, 2, 1])).to_filename("out/a.nii.gz")
    status, said = segment("a.nii", "-o", "out")
    assert status == 1 and "its place or voxel size differs" in said


def test_the_cohort_follows_labels_and_names_whatever_the_records_say(segment):
    segment(save("in/a.nii"), save("in/b.nii"), "-o", "out")
    record = Path("out/a.voxboost.json")
    record.write_text(record.read_text().replace('"notes": []', '"notes": ["checked"]'))
    save("out/a.nii.gz", numpy.ones_like(VOXELS))
    Path("names.txt").write_text("1 bone")
    for _ in range(2):
        assert "a.voxboost.json was edited" in segment("in/a.nii", "-o", "out", "--labels", "names.txt")[1]
        assert voxels_in("out/voxboost-cohort.csv", "a") == {1: VOXELS.size}
        assert Path("out/voxboost-cohort.csv").read_text().count("bone") == 2


def test_segments_that_slicer_renamed_keep_their_new_names(segment):
    segment(save("a.nii"), "-o", "a.seg.nrrd")
    labels = Path("a.seg.nrrd")
    labels.write_bytes(labels.read_bytes().replace(b"Name:=label 1", b"Name:=tumour"))
    assert "made a.seg.csv" in segment("a.nii", "-o", labels)[1] and "1,tumour" in Path("a.seg.csv").read_text()
    assert "made" not in segment("a.nii", "-o", labels)[1]


def test_a_tilted_dicom_seg_is_read_back_for_its_masks(segment):
    classic(stack(tilt=0.3), Path("dicom"), Modality="CT", StudyInstanceUID="2.25.2", FrameOfReferenceUID="2.25.3")
    segment("dicom", "-o", "plain.nii.gz")
    segment("dicom", "-o", "seg.dcm")
    status, said = segment("dicom", "-o", "seg.dcm", "--masks")
    mask, labels = (sitk.GetArrayFromImage(sitk.ReadImage(name)) for name in ("seg_masks/1.nrrd", "plain.nrrd"))
    assert status == 0 and "Wrote" not in said and labels.any() and numpy.array_equal(mask, labels)


def test_a_voxel_size_redoes_only_the_scans_that_lack_one(segment):
    header = "NRRD0004\ntype: short\ndimension: 3\nsizes: 9 8 7\nendian: little\nencoding: raw\n\n"
    Path(save("in/a.nii")).with_name("b.nrrd").write_bytes(header.encode() + VOXELS.tobytes())
    status, said = segment("in", "-o", "out", "--spacing", "1")
    assert status == 1 and "b.nrrd: it does not state its voxel size" in said
    for size, written in (("1", 1), ("1", 0), ("2", 1)):
        status, said = segment("in", "-o", "out", "--spacing", "1", "--voxel-size", size)
        assert status == 0 and said.count("Wrote") == said.count("Wrote out/b") == written
