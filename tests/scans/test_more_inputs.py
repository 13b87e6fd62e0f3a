"""MGH, Analyze and TIFF; trees of folders; Lightning's checkpoints and a CT window."""

import argparse
import gzip
import os
from pathlib import Path

import nibabel
import numpy
import pytest
import tifffile
import torch

from voxboost.cli import main
from voxboost.scans import formats

pytestmark = pytest.mark.filterwarnings("ignore")

VOXELS = numpy.random.default_rng(0).integers(0, 1000, (9, 8, 7)).astype("i2")
AFFINE = numpy.array([[-0.5, 0, 0, 3], [0, 0, 2, -4], [0, -0.25, 0, 5], [0, 0, 0, 1]])
MICRONS = {"PhysicalSizeX": 500, "PhysicalSizeY": 250, "PhysicalSizeZ": 2, "PhysicalSizeZUnit": "mm"}


def through(kind, name):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    kind(VOXELS, AFFINE).to_filename(name)
    return name


def stack(name="a.tif", voxels=VOXELS.T, **options):
    tifffile.imwrite(name, voxels, **options)
    return name


def packed_pair():
    Path("a.img.gz").write_bytes(gzip.compress(Path(through(nibabel.Nifti1Pair, "a.img")).read_bytes()))
    os.remove("a.img")
    return "a.hdr"


FILES = {
    "mgz": (lambda: through(nibabel.MGHImage, "a.mgz"), True),
    "mgh": (lambda: through(nibabel.MGHImage, "a.mgh"), True),
    "a NIfTI pair": (lambda: through(nibabel.Nifti1Pair, "a.hdr"), True),
    "a packed pair": (packed_pair, True),
    "SPM's Analyze": (lambda: through(nibabel.Spm2AnalyzeImage, "a.hdr"), True),
    "Analyze, by its voxels": (lambda: through(nibabel.AnalyzeImage, "a.img"), False),
    "ImageJ": (
        lambda: stack(
            imagej=True, resolution=(1 / 500, 1 / 250), metadata={"axes": "ZYX", "spacing": 2000, "unit": "\\u00B5m"}
        ),
        False,
    ),
    "OME": (lambda: stack("a.TIFF", ome=True, compression="zlib", metadata={"axes": "ZYX", **MICRONS}), False),
}


@pytest.mark.parametrize("kind", FILES)
def test_each_format_gives_the_same_labels_and_volume(kind, segment):
    write, is_placed = FILES[kind]
    status, said = segment(name := write(), "-o", "out")
    labels = nibabel.load("out/a.nii.gz")
    assert status == 0 and "taken as 1 mm" not in said and (labels.get_fdata() == (VOXELS > 500)).all()
    assert (
        labels.header.get_zooms() == pytest.approx((0.5, 0.25, 2))
        and numpy.allclose(labels.affine, AFFINE) == is_placed
    )
    largest = max(Path().glob("a.*"), key=os.path.getsize)
    largest.write_bytes(largest.read_bytes()[: os.path.getsize(largest) // 2])
    status, said = segment(name, "-o", "cut")
    assert status == 1 and "cut short" in said


def test_tiff_channels_and_what_is_missing(segment):
    both = numpy.stack([VOXELS.T, -VOXELS.T], 1)
    scan = formats.read([Path(stack(voxels=both, imagej=True, metadata={"axes": "ZCYX"}))], 10**6)
    assert (scan.voxels == both.swapaxes(0, 1)).all() and "along x, y, z" in scan.notes[0]
    assert "not a 3D scan" in segment(stack(voxels=both, imagej=True, metadata={"axes": "TCYX"}), "-o", "out")[1]
    os.remove(through(nibabel.AnalyzeImage, "b.img"))
    assert "there is no b.img" in segment("b.hdr", "-o", "out")[1]


def test_a_tree_is_mirrored(segment):
    for name in (
        "sub-1/anat/sub-1_T1w.nii.gz",
        "sub-1/anat/sub-1_T2w.nii",
        "sub-2/anat/T1w.nii",
        "derivatives/x_T1w.nii",
    ):
        through(nibabel.Nifti1Image, f"in/{name}")
    through(nibabel.MGHImage, "in/sub-2/anat/T1w.mgz")
    stack("in/screenshot.tif", VOXELS[0])
    Path("in/dataset_description.json").write_text("{}")
    for _ in range(2):
        status, said = segment("in", "-o", "in/labels", "--match", "*T1w.*", "--masks")
        assert status == 0 and all(name in said for name in ("x_T1w.nii", "T1w.mgz", "screenshot.tif"))
    written = sorted(path.as_posix() for path in Path("in/labels").rglob("*T?w.nii.gz"))
    assert written == ["in/labels/sub-1/anat/sub-1_T1w.nii.gz", "in/labels/sub-2/anat/T1w.nii.gz"]
    assert (
        "skipping 2" in said and "_masks" not in said and "that fits x" in segment("in", "-o", "o", "--match", "x")[1]
    )


class Settings(dict):
    def __reduce__(self):
        return print, ("ran",)


def test_a_lightning_checkpoint_and_a_window(segment, tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(tmp_path)
    Path("lit_factory.py").write_text("import torch\nbuild = lambda: torch.nn.Conv3d(1, 2, 1)\n")
    state = {
        "net.weight": torch.tensor([0.0, 1]).view(2, 1, 1, 1, 1),
        "net.bias": torch.tensor([0, -0.7505]),
        "loss.weight": torch.ones(2),
    }
    settings = {"a": Settings(), "b": argparse.Namespace(x=1), "c": Path("data"), "d": torch.nn.ReLU()}

    def run(state, *flags):
        torch.save({"pytorch-lightning_version": "2.5", "state_dict": state, "hyper_parameters": settings}, "last.ckpt")
        model = "--model", "lit_factory:build", "--weights", "last.ckpt", "--patch", "9"
        return main(
            ["segment", through(nibabel.Nifti1Image, "a.nii"), *model, *flags, "-o", "b.nii"]
        ), capsys.readouterr()

    status, said = run(state, "--window", "-200", "800")
    assert status == 0 and "ran" not in said.out.split() and (nibabel.load("b.nii").get_fdata() == (VOXELS > 550)).all()
    assert "several times" in run(state | {f"ema.{name}": x for name, x in state.items()})[1].err
    assert "lowest value and then" in run(state, "--window", "5", "5")[1].err
