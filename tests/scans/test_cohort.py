"""Names travel with the labels, and a folder of results can be judged at a glance."""

import csv
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import nibabel
import numpy
import pydicom
import pytest
import SimpleITK as sitk
from PIL import Image
from support import REAL_DATA

import voxboost
from voxboost.scans.structures import colour_of
from voxboost.segmenter import loading

pytestmark = pytest.mark.filterwarnings("ignore")
NAME = '=<img src=x onerror="alert(1)">/Lébér\n肝'


@pytest.fixture
def named(monkeypatch):
    """The fixture's model gets this name for its label, and one for a label that it never gives."""
    plain = loading.recipe_of

    def with_names(*arguments):
        recipe = plain(*arguments)
        recipe.names = {0: "background", 1: NAME, 2: "absent"}
        return recipe

    monkeypatch.setattr(loading, "recipe_of", with_names)


def save(name, depth=4, value=900):
    """A bright box on the patient's left."""
    voxels = numpy.zeros((20, 16, 18), "i2")
    voxels[2:7, 5:11, 1 : 1 + depth] = value
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    nibabel.Nifti1Image(voxels, numpy.diag([2, 2, 2.5, 1])).to_filename(name)
    return name


def table(path="out/voxboost-cohort.csv"):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_slicer_and_itk_snap_get_names_and_colours(segment, named):
    assert segment(save("a.nii"), "-o", "a.seg.nrrd")[0] == 0
    image = sitk.ReadImage("a.seg.nrrd")
    assert sitk.GetArrayFromImage(image).sum() == 120 and image.GetMetaData("Segment0_LabelValue") == "1"
    assert image.GetMetaData("Segment0_Name") == NAME.replace("\n", "\\n") and not image.HasMetaDataKey("Segment1_ID")
    assert [round(255 * float(each)) for each in image.GetMetaData("Segment0_Color").split()] == list(colour_of(1))
    lines = Path("a.seg.labels.txt").read_text("utf-8").splitlines()
    assert len(lines) == 4 and all(re.fullmatch(r'(\d+ ){7}"[^"]+"', line) for line in lines[1:])
    assert list(table("a.seg.csv")[0]) == ["label", "name", "voxels", "millilitres"]


def test_masks_follow_the_labels_and_edits_are_kept(segment, named):
    assert segment(save("a.nii"), "-o", "out", "--masks")[0] == 0
    (mask,) = Path("out/a_masks").iterdir()
    assert mask.name.startswith("1_img_src") and nibabel.load(mask).get_fdata().sum() == 120
    assert "skipping 1" in segment("a.nii", "-o", "out", "--masks")[1]
    assert "removed out/a_masks" in segment("a.nii", "-o", "out", "--overlap", "0")[1] and not mask.parent.exists()
    segment("a.nii", "-o", "out", "--masks")
    edited = Path(save(str(mask))).read_bytes()
    assert "was edited" in segment("a.nii", "-o", "out", "--masks", "--overlap", "0")[1] and mask.read_bytes() == edited
    (notes := mask.with_name("notes.txt")).touch()
    assert segment("a.nii", "-o", "out", "--masks", "--overwrite")[0] == 1 and notes.exists()


def test_the_preview_has_outlines_with_the_left_on_the_left(segment, named):
    segment(save("a.nii"), "-o", "out")
    picture = numpy.asarray(Image.open("out/a.png"))
    axial = picture[24:248, :224]
    rows, columns = (axial == colour_of(1)).all(-1).nonzero()
    assert columns.max() < 112 and (axial[int(rows.mean()), int(columns.mean()) + 10] == 255).all()
    assert (picture[250:] == colour_of(1)).all(-1).any() and not (picture == colour_of(2)).all(-1).any()


@pytest.fixture
def cohort(segment, named):
    for number, depth in enumerate((4, 5, 4, 15, 5)):
        save(f"in/sub-{number}/anat/{'@<b>x' if depth == 15 else 'T1w'}.nii", depth, 600 + number)
    Path("in/<i>cut.nii").write_bytes(b"")
    status, said = segment("in", "-o", "out")
    assert status == 1 and re.search(
        r"Plan for sub-0/anat/T1w: 1 fold × 1 reflection × 1 window.*\nExpect roughly", said
    )
    assert "(2 of 6): window 1 of 1" in said and re.search(r"Segmented 5 scans in \d", said)


def test_the_table_and_the_record(cohort, segment):
    rows = [row for row in table() if row["label"] == "1"]
    assert [(float(row["millilitres"]), float(row["mean_intensity"])) for row in rows] == [
        (1.2, 600), (1.5, 601), (1.2, 602), (4.5, 603), (1.5, 604),
    ]  # fmt: skip
    assert rows[0]["case"] == "sub-0/anat/T1w" and rows[0]["name"] == f"'{NAME}"
    record = json.loads(Path("out/sub-0/anat/T1w.voxboost.json").read_bytes())
    assert record["method"]["voxboost"] == voxboost.__version__ and record["orientation"]["stored"] == "RAS"
    segment(save("=later.nii"), "-o", "out")
    assert table()[0]["case"] == "'=later" and len(table()) == 12
    segment("=later.nii", "-o", "out", "--overlap", "0")  # which is no longer comparable
    assert len(table()) == 2
    Path("out/voxboost-cohort.csv").write_text("my own columns")
    assert (
        "was edited" in segment("in", "-o", "out")[1]
        and Path("out/voxboost-cohort.csv").read_text() == "my own columns"
    )


def test_the_page_in_a_browser(cohort):
    browser = shutil.which("chromium") or shutil.which("chromium-browser") or pytest.skip("needs Chromium")
    from playwright.sync_api import sync_playwright

    address = Path(shutil.move("out/voxboost-cohort.html", "alone.html")).absolute().as_uri()
    with sync_playwright() as playwright:
        page, requests = playwright.chromium.launch(executable_path=browser).new_page(), []
        page.on("request", lambda request: requests.append(request.url))
        page.goto(address)
        assert page.locator("h1").inner_text() == "5 scans, 1 doubtful, 1 failure"
        assert page.locator("article h3").first.inner_text() == "sub-3/anat/@<b>x"
        assert "<i>cut.nii: it is empty" in page.locator("#failures").inner_text()
        assert "<img src=x" in page.locator("article p").first.inner_text()
        page.wait_for_function("document.images[0].naturalWidth > 1000")
        assert page.locator("img").count() == 5 and page.locator("script, b").count() == 0
        assert [each for each in requests if not each.startswith("data:")] == [address]


def test_the_least_sure_scans_lead_the_page(segment):
    for name, value in {"a": 504, "b": 505, "c": 501, "d": 504, "e": 0, "f": 505, "g": 504}.items():
        save(f"in/{name}.nii", value=value)
    segment("in", "-o", "out")
    articles = re.findall(
        r"<article( class=.doubtful.)?><h3>(\w)</h3><p[^>]*>(.*?)<", Path("out/voxboost-cohort.html").read_text()
    )
    assert "".join(name for _, name, _ in articles) == "ecadgbf" and [bool(each[0]) for each in articles] == [
        1,
        1,
        *[0] * 5,
    ]
    assert "nothing was labelled" in articles[0][2] and "far less sure" in articles[1][2]
    chance = 1 / (1 + numpy.exp([-1, 1]))
    confidences = {row["case"]: row["confidence"] for row in table()}
    assert float(confidences["c"]) == pytest.approx((chance**chance).prod(), abs=1e-3) and confidences["e"] == ""


def errors_in(path):
    said = subprocess.run(["dciodvfy", path], capture_output=True, text=True, errors="replace").stderr
    return {line for line in said.splitlines() if line.startswith("Error")}


@pytest.mark.skipif(not REAL_DATA.exists() or not shutil.which("dciodvfy"), reason="needs a real CT and dicom3tools")
def test_dicom_seg_of_a_real_series_is_valid(segment, named):
    source = REAL_DATA / "ct" / "dicom"
    status, said = segment(source, "-o", "seg.dcm", "--patch", "20,256,256")
    assert status == 0 and "PatientID" in said and errors_in("seg.dcm") <= errors_in(source / "01.dcm")
    assert pydicom.dcmread("seg.dcm").SegmentSequence[0].SegmentLabel == NAME.replace("\n", "/n")


def test_dicom_seg_needs_dicom(segment):
    status, said = segment(save("a.nii"), "-o", "out", "--format", "dcm")
    assert status == 1 and "must refer to DICOM" in said and not os.listdir("out")
    assert "does not fit the name" in segment("a.nii", "-o", "a.mha", "--format", "dcm")[1]


def test_labels_that_cannot_be_written_leave_the_earlier_result_whole(segment, monkeypatch):
    segment(save("a.nii"), "-o", "out")
    before = {path: path.read_bytes() for path in Path("out").iterdir()}
    monkeypatch.setattr("voxboost.scans.formats.write_labels", lambda *_: 1 / 0)
    assert segment(save("a.nii", depth=9), "-o", "out")[0] == 1
    assert {path: path.read_bytes() for path in Path("out").iterdir()} == before


def test_the_table_lists_the_results_that_are_there(segment):
    segment(*map(save, ("one/a.nii", "one/b.nii", "one/c.nii")), "-o", "out")
    os.remove("out/c.nii.gz")
    assert segment(save("two/a.nii", depth=9), "-o", "out")[0] == 1
    assert [(row["case"], row["voxels"]) for row in table()] == [("a", "120"), ("b", "120")]
