"""`Segmenter` gives what the command gives, for files and for images in memory."""

import json
import os
import shutil
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nibabel
import numpy
import pytest
import SimpleITK as sitk
import torch
import torchscript
from nnunet_cases import ct_case, narrow
from torch import nn

import voxboost
from voxboost.bench import nnunet_folders as folders
from voxboost.cli import main

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """A model, scans of three sizes, and the command's results."""
    root = tmp_path_factory.mktemp("study")
    dataset = {"channel_names": {"0": "CT"}, "labels": {"background": 0, "liver": 1, "spleen": 2, "aorta": 3}}
    model = folders.write(root / "nnunet", ct_case, (2, 2, 2), dataset, folds=2, edit=narrow)
    (root / "in").mkdir()
    for name, size in {"a": (20, 24, 18), "b": (30, 17, 21), "c": (16, 16, 33)}.items():
        nibabel.Nifti1Image(folders.phantom(size), numpy.diag([-2.5, -2, 1.5, 1])).to_filename(root / f"in/{name}.nii")
    options = ["--model", str(model), "--orientation", "RAS", "--no-mirror", "--probabilities", "--npz", "--masks"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("voxboost.ops.handover.ENABLED", False)  # as in each test, so that they round alike
        assert main(["segment", str(root / "in"), "-o", str(root / "out"), *options]) == 0
    return root, model, options


@pytest.fixture(scope="module")
def segmenter(study):
    return voxboost.Segmenter(study[1], orientation="RAS", mirror=False)


@pytest.fixture
def threshold(tmp_path, monkeypatch):
    """A model.pt that gives label 1 to values over 500."""
    monkeypatch.chdir(tmp_path)
    layer = nn.Conv3d(1, 1, 1)
    layer.weight.data[:], layer.bias.data[:] = 1, -500
    torchscript.script(layer).save("model.pt")


def by_the_command(study, name):
    return numpy.asarray(nibabel.load(study[0] / f"out/{name}.nii.gz").dataobj)


@pytest.mark.parametrize("load", [str, nibabel.load, sitk.ReadImage])
def test_a_path_or_an_image_gives_the_commands_labels(load, study, segmenter):
    result = segmenter.segment(load(study[0] / "in/a.nii"))
    expected, record = by_the_command(study, "a"), json.loads((study[0] / "out/a.voxboost.json").read_bytes())
    assert len(numpy.unique(expected)) > 1 and numpy.array_equal(result.labels, expected)
    assert result.names == segmenter.names == {1: "liver", 2: "spleen", 3: "aorta"} and result.orientation == "RAS"
    assert result.volumes == pytest.approx({label: (expected == label).sum() * 0.0075 for label in (1, 2, 3)})
    assert result.confidence == pytest.approx(record["confidence"], abs=2e-4)
    image = result.image()
    if load is sitk.ReadImage:
        assert numpy.array_equal(sitk.GetArrayFromImage(image).T, expected) and image.GetSpacing() == (2.5, 2, 1.5)
    else:
        assert numpy.array_equal(image.dataobj, expected) and numpy.array_equal(image.affine, result.affine)


def test_a_later_scan_loads_and_compiles_nothing(study, tmp_path, monkeypatch):
    archive = shutil.make_archive(tmp_path / "model", "zip", study[1])
    segmenter = voxboost.Segmenter(archive, orientation="RAS", mirror=False)
    segmenter.segment(study[0] / "in/a.nii")
    os.remove(archive)
    for target in ("torch.load", "llvmlite.binding.parse_assembly", "llvmlite.binding.ObjectFileRef.from_data"):
        monkeypatch.setattr(target, lambda *_, **__: pytest.fail("it loaded or compiled something"))
    assert numpy.array_equal(segmenter.segment(study[0] / "in/b.nii").labels, by_the_command(study, "b"))


def test_threads_may_share_it(study, segmenter):
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda name: segmenter.segment(study[0] / f"in/{name}.nii"), "abc" * 3))
    for name, result in zip("abc" * 3, results, strict=True):
        assert numpy.array_equal(result.labels, by_the_command(study, name))


def test_it_saves_what_the_command_saves(study, segmenter, tmp_path, capsys):
    root, _, options = study
    segmenter.segment(root / "in/b.nii", probabilities=True).save(tmp_path / "b.nii.gz", masks=True, npz=True)
    for path in (each.relative_to(root / "out") for each in (root / "out").rglob("*") if each.is_file()):
        if path.parts[0].startswith("b") and path.suffix != ".npz":  # which holds the time
            assert (tmp_path / path).read_bytes() == (root / "out" / path).read_bytes(), path
    with zipfile.ZipFile(tmp_path / "b.npz") as ours, zipfile.ZipFile(root / "out/b.npz") as theirs:
        assert ours.read("probabilities.npy") == theirs.read("probabilities.npy")
    assert main(["segment", str(root / "in/b.nii"), "-o", str(tmp_path / "b.nii.gz"), *options]) == 0
    assert "skipping 1" in capsys.readouterr().err


def test_saving_spares_inputs_and_edits(study, segmenter, tmp_path):
    scan = shutil.copy(study[0] / "in/a.nii", tmp_path)
    result = segmenter.segment(scan)
    for each in (result, segmenter.segment(nibabel.load(scan))):
        with pytest.raises(ValueError, match="is an input"):
            each.save(scan)
    segmenter.segment(nibabel.load(scan)).save(labels := tmp_path / "labels.nii")
    nibabel.Nifti1Image(numpy.ones((2, 2, 2)), numpy.eye(4)).to_filename(labels)
    with pytest.raises(ValueError, match="was edited"):
        result.save(labels)
    with pytest.raises(ValueError, match="read-only"):
        result.labels[0] = 1


def test_the_callers_autocast_changes_nothing(study, segmenter):
    with torch.autocast("cpu"):
        assert numpy.array_equal(segmenter.segment(study[0] / "in/a.nii").labels, by_the_command(study, "a"))


def test_a_factory_runs_as_its_file_now_is(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.path", list(sys.path))

    def build(folder, label):
        (tmp_path / folder).mkdir(exist_ok=True)
        monkeypatch.chdir(tmp_path / folder)
        code = f"import torch\nnet = torch.nn.Conv3d(1, 20, 1)\nnet.bias.data[{label}] = 99\n"
        Path("edited_net.py").write_text(code)
        return voxboost.Segmenter("edited_net:net", patch=4)

    segmenters = build("one", 1), build("one", 12), build("two", 3)
    assert [each.segment(numpy.ones((4, 4, 4))).labels.max() for each in segmenters] == [1, 12, 3]


def test_a_folder_gives_a_report(study, segmenter, tmp_path):
    inputs = [study[0] / "in", tmp_path / "missing.nii"]
    with pytest.warns(UserWarning, match="missing.nii"):
        first = segmenter.segment_files(inputs, tmp_path / "out")
    assert [path.name for path in first.written] == ["a.nii.gz", "b.nii.gz", "c.nii.gz"] and len(first.failures) == 1
    assert segmenter.segment_files(inputs, tmp_path / "out") == first._replace(written=[], kept=first.written)


def test_an_array_needs_a_voxel_size_only_if_the_model_does(segmenter, threshold):
    voxels = folders.phantom((20, 24, 18))
    with pytest.raises(ValueError, match="does not state its voxel size"):
        segmenter.segment(voxels)
    assert segmenter.segment(voxels, voxel_size=2).labels.shape == voxels.shape
    tensor = torch.tensor(voxels) * 4 + 1  # so that no voxel lies on the model's threshold
    result = voxboost.Segmenter("model.pt", patch=24, labels={1: "bone"}).segment(tensor)
    assert torch.equal(result.image().bool(), tensor > 500) and result.volumes == {1: None}
    result.save("labels.nii")
    assert Path("labels.csv").read_text().splitlines()[1] == f"1,bone,{result.labels.sum()},"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"patch": (4, 4)}, "one size or three"),
        ({"patch": 2.5}, "whole number"),
        ({"overlap": 1}, "from 0 to 0.9"),
        ({"spacing": float("nan")}, "positive lengths"),
        ({"mirror": (0, 1)}, "True or False"),
        ({"orientation": "RAR"}, "three directions"),
        ({"folds": 0}, "only for an nnU-Net"),
        ({"precision": "int8"}, "precision must"),
        ({"labels": {"one": "liver"}}, "whole number"),
        ({"device": "abacus"}, "cannot use the device"),
    ],
)
def test_bad_options_are_named(options, cause, threshold):
    with pytest.raises((ValueError, TypeError), match=cause):
        voxboost.Segmenter("model.pt", **{"patch": 8, **options})
