"""A person's work is never lost, nor a batch, and nothing is left out in silence."""

import hashlib
import io
import json
import os
import shutil
import sys
from pathlib import Path

import nibabel
import numpy
import pytest
import SimpleITK as sitk

from voxboost.core import files

pytestmark = pytest.mark.filterwarnings("ignore")

VOXELS = numpy.random.default_rng(0).integers(0, 1000, (9, 8, 7)).astype("i2")
VERSION_1_FIELDS = ("case", "method", "structures", "sources", "orientation", "notes")  # of a record


def save(name, voxels=VOXELS):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    nibabel.Nifti1Image(voxels, numpy.eye(4)).to_filename(name)
    return name


def correct_by_hand(name):
    later = os.stat(name).st_mtime + 5
    os.utime(save(name, numpy.full_like(VOXELS, 7)), (later, later))


def is_corrected(name):
    return nibabel.load(name).get_fdata().max() == 7


def digest(facts):
    return hashlib.sha256(ascii(facts).encode()).hexdigest()


def describe(*paths):
    return [(Path(path).name, os.stat(path).st_size, os.stat(path).st_mtime_ns) for path in paths]


def as_version_2(labels, scan):
    """Gives a result the receipt and the record that release 58bf6cf wrote for the fixture's command."""
    stage = [str(Path("model.pt").resolve())], describe("model.pt"), ("model.pt", [], None, [24] * 3, [])
    settings = [stage], [[], [], []], ("RAS", True, "none", 0.5), (True, "cpu", "float32")
    path = Path(labels.replace(".nii.gz", ".voxboost.json"))
    record = {name: value for name, value in json.loads(path.read_bytes()).items() if name in VERSION_1_FIELDS}
    record["method"]["settings"], record["format"], _ = digest(settings), 1, record["orientation"].pop("basis")
    path.write_bytes(content := json.dumps(record).encode())
    receipt = Path(labels).with_name(f".{digest(Path(labels).name)[:16]}.receipt")
    now = json.loads(receipt.read_bytes())
    outputs = now["outputs"] | {"record": [f"{len(content)}:{hashlib.sha256(content).hexdigest()}"]}
    state = digest((describe(scan), settings))
    receipt.write_text(json.dumps({"version": 2, "scan": now["scan"], "state": state, "outputs": outputs}))


def as_version_1(labels, scan, probabilities=False):
    """Gives a result the receipt that release 9652f37 wrote for the fixture's command."""
    options = [None, None, False, False, (24,), None, None, None, None, "model.pt", None, 0.5, None, probabilities]
    state = describe(scan), (describe("model.pt", "model.pt"), options)
    os.remove(labels.replace(".nii.gz", ".voxboost.json"))
    os.utime(labels)  # that release wrote the labels after their table and preview
    receipt = Path(labels).with_name(f".{digest(Path(labels).name)[:16]}.receipt")
    receipt.write_text(f"{digest([Path(scan).resolve().with_suffix('')])} {digest(state)}\n")


@pytest.mark.parametrize("version", [1, 2, 3])
@pytest.mark.parametrize("output", ["out", "out/a.nii.gz"])
def test_edited_labels_are_replaced_only_with_overwrite(version, output, segment):
    assert segment(save("a.nii"), "-o", "out")[0] == 0
    if version < 3:
        (as_version_1 if version == 1 else as_version_2)("out/a.nii.gz", "a.nii")
    correct_by_hand("out/a.nii.gz")
    status, said = segment("a.nii", "-o", output, "--overlap", "0")
    assert status == 1 and "was edited" in said and is_corrected("out/a.nii.gz")
    assert segment("a.nii", "-o", output, "--overwrite")[0] == 0 and not is_corrected("out/a.nii.gz")


def test_receipts_of_the_last_release_still_count(segment):
    segment(save("a.nii"), "-o", "out", "--probabilities")
    as_version_1("out/a.nii.gz", "a.nii", probabilities=True)
    assert "skipping 1 finished" in segment("a.nii", "-o", "out", "--probabilities")[1]
    status, said = segment("a.nii", "-o", "out", "--overlap", "0")
    assert status == 0 and "Wrote" in said and not os.path.exists("out/a_probabilities.nii")


def test_a_copied_result_is_not_taken_for_an_edited_one(segment):
    segment(save("a.nii"), "-o", "out")
    shutil.copytree("out", "copy", copy_function=shutil.copy)
    assert segment("a.nii", "-o", "copy", "--overlap", "0")[0] == 0


def test_labels_saved_during_the_run_survive(segment, monkeypatch):
    segment(save("a.nii"), "-o", "out")
    monkeypatch.setattr("rich.progress.Progress.update", lambda *_, **__: correct_by_hand("out/a.nii.gz"))
    assert segment("a.nii", "-o", "out", "--overlap", "0")[0] == 1 and is_corrected("out/a.nii.gz")


def test_probabilities_stay_only_while_they_belong_to_the_labels(segment):
    segment(save("a.nii"), "-o", "x.nrrd", "--probabilities")
    assert segment("a.nii", "-o", "x.nii.gz")[0] == 0 and os.path.exists("x_probabilities.nii")
    assert "removed" in segment("a.nii", "-o", "x.nrrd", "--normalise", "zscore")[1]
    assert not os.path.exists("x_probabilities.nii")
    save("x_probabilities.nii")
    assert "left as it is" in segment("a.nii", "-o", "x.nrrd")[1] and os.path.exists("x_probabilities.nii")


def test_a_changed_factory_is_not_skipped(segment, tmp_path, monkeypatch, capsys):
    from voxboost.cli import main

    monkeypatch.syspath_prepend(tmp_path)
    Path("changing_factory.py").write_text("import torch\nbuild = lambda: torch.nn.Conv3d(1, 2, 1)\n")
    command = ["segment", save("a.nii"), "--model", "changing_factory:build", "--patch", "9", "-o", "out"]
    assert main(command) == main(command) == 0 and capsys.readouterr().out.count("Wrote") == 1
    Path("changing_factory.py").write_text("import torch\nbuild = lambda: torch.nn.Conv3d(1, 3, 1)\n")
    assert main(command) == 0 and "Wrote" in capsys.readouterr().out


def test_only_the_partial_files_of_dead_runs_are_cleared(segment):
    dead = Path(save("out/.partial-0123abcd.nii"))
    with files.replacing(Path("out/other.nii")) as alive:
        assert segment(save("a.nii"), "-o", "out")[0] == 0
        assert alive.exists() and not dead.exists()


def test_each_bad_input_costs_one_line(segment, monkeypatch):
    for name in ("in/good.nii", "in/扫描.nii", "in/twin.nii", "in/twin.nii.gz", "in/taken.nii", "out/taken.nii.gz"):
        save(name)
    save(f"in/{'n' * 250}.nii")
    os.symlink("gone.nii", "in/link.nii")
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "cp1252"))
    status, said = segment("in", "missing.nii", "model.pt", "-o", "out")
    assert status == 1 and said.count("voxboost: ") == 7 and "Traceback" not in said
    assert sorted(path.name for path in Path("out").glob("*.gz")) == ["good.nii.gz", "taken.nii.gz", "扫描.nii.gz"]


def test_nothing_is_ignored_in_silence(segment):
    for name in ("in/a.nii", "in/.deeper/b.nii.gz", "in/.c.nii", "in/._a.nii"):
        save(name)
    for name in ("in/d.mnc", "in/e.hdr", "in/a.json"):
        Path(name).write_bytes(b"other")
    sitk.WriteImage(sitk.ReadImage("in/a.nii"), "in/f.nhdr", True)
    for _ in range(2):
        status, said = segment("in", "-o", "in/out", "--overlap", "0.1", "--overlap", "0")
        assert status == 0 and all(name in said for name in ("b.nii.gz", ".c.nii", "d.mnc", "e.hdr", "--overlap is"))
        assert said.count("left out") == 3 and not any(name in said for name in ("._a", "a.json", "f.raw"))


@pytest.mark.parametrize("is_edited", [False, True])
def test_a_copied_version_1_result_is_judged_by_its_table(is_edited, segment):
    segment(save("a.nii"), "-o", "out")
    as_version_1("out/a.nii.gz", "a.nii")
    if is_edited:
        correct_by_hand("out/a.nii.gz")
    for path in Path("out").iterdir():
        os.utime(path, (1e9, 1e9))
    assert segment("a.nii", "-o", "out", "--overlap", "0")[0] == is_edited == is_corrected("out/a.nii.gz")


def test_a_lost_table_or_preview_is_made_again(segment):
    segment(save("a.nii"), "-o", "out")
    table = Path("out/a.csv")
    right = table.read_text()
    for lose in (
        table.unlink,
        Path("out/a.png").unlink,
        lambda: segment("a.nii", "-o", "out/a.nrrd", "--normalise", "zscore"),
    ):
        lose()
        assert "is kept; made a." in segment("a.nii", "-o", "out")[1] and table.read_text() == right
    table.write_text("checked")
    assert "skipping 1" in segment("a.nii", "-o", "out")[1] and table.read_text() == "checked"


@pytest.mark.parametrize("ending", ["mrc", "nifti", "nrd", "seg", "jpeg", "obj", "nii.gx", "niigz", "MAH"])
def test_an_output_that_looks_like_a_file_is_not_made_a_folder(ending, segment):
    status, said = segment(save("a.nii"), "-o", f"x.{ending}")
    assert status == 1 and "labels can be" in said and not os.path.exists(f"x.{ending}")


def test_other_dotted_outputs_are_folders(segment):
    for name, is_noted in (("results.v2", False), ("results.final", True), ("results.final", False)):
        status, said = segment(save("a.nii"), "-o", name)
        assert status == 0 and os.path.isdir(name) and ("new folder" in said) == is_noted


def test_a_search_names_all_that_may_be_a_scan(segment):
    save("in/a.nii")
    save("in/out/own.nii.gz")
    os.symlink("unmounted", "in/patient")
    others = ("b.ims", "c.czi", "d.lsm", "e.v", "f.nifti")
    for name in others:
        Path("in", name).write_bytes(b"other")
    Path("in/.slice").write_bytes(bytes(128) + b"DICM")
    for _ in range(2):
        status, said = segment("in", "-o", "in/out", "--probabilities")
        assert status == 0 and all(name in said for name in (*others, "patient", ".slice", "left out out/own.nii.gz ("))


def test_options_without_effect_get_a_note(segment):
    nibabel.Nifti1Image(VOXELS, None).to_filename("a.nii")
    said = segment("a.nii", "-o", "out", "--orientation", "LPS", "--mirror", "--no-mirror")[1]
    assert "not turned to LPS" in said and "--no-mirror is given more than once" in said
