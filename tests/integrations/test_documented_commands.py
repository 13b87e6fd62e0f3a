"""Every command in the docs, as it is written there, on small files of those names.

Other people's tools need weights that we cannot have, so one small program stands in for them all. `voxboost bench`
runs the real ones.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import h5py
import libraries
import mrcfile
import numpy
import onnx_files
import pytest
import torch
import torchscript
from nnunet_cases import ct_case, narrow
from scans.test_dicom import classic, stack
from support import ROOT, documented
from volumes import voxels, write_ome

from voxboost.bench import nnunet_folders as folders
from voxboost.bench import stand_ins
from voxboost.cli import main

pytestmark = pytest.mark.filterwarnings("ignore")

LINES = [line for page, code in documented("sh") if page != "clusters.md" for line in code.splitlines()]  # has its own
LINES += [line for _, code in documented("dockerfile") for line in re.findall(r"RUN (.*?) &&", code)]
COMMANDS = {" ".join(words): words for words in (shlex.split(line, comments=True) for line in LINES)}
TOOLS = ("TotalSegmentator", "hd-bet", "nnUNetv2_predict", "nnUNetv2_train", "deepbet-cli", "python")
STAND_IN = f"#!{sys.executable}\nimport sys\nprint('voxboost.launch.child' in sys.modules, *sys.argv[1:])"
NETS = "import torch\ndef build():\n    return torch.nn.Conv3d(1, 2, 1)"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    root, dataset = tmp_path_factory.mktemp("docs"), {"channel_names": {"0": "CT"}}
    dataset["labels"] = {"background": 0, **{f"organ {i}": i for i in range(1, 40)}}
    names = "2d", "3d_fullres"
    model = folders.write(root / "nnunet", ct_case, (2, 2, 2), dataset, folds=2, edit=narrow, configurations=names)
    (folder := root / "user").mkdir()
    shutil.copytree(model.parent, folder / "results" / "Dataset004_Phantom")
    shutil.copytree(model, folder / model.name)
    shutil.copy(model / "fold_0" / "checkpoint_final.pth", folder / model.name / "fold_0" / "checkpoint_best.pth")
    shutil.make_archive(folder / "exported_model", "zip", model)
    stand_ins.segmentation_bundle(folder / "wholeBody_ct_segmentation", classes=3, width=8, patch=16)
    for name in ("scans", "tools"):
        (folder / name).mkdir()
    for name in ("scan.nii.gz", "ct.nii.gz", "scans/first.nii.gz"):
        folders.save(folder / name, folders.phantom((16, 16, 12)), (2, 2, 2))
    classic(stack(), folder / "dicom", Modality="CT", StudyInstanceUID="2.25.2", FrameOfReferenceUID="2.25.3")
    for name in ("scan.npy", "target.npy"):
        numpy.save(folder / name, numpy.ones((8, 6, 6), numpy.float32))
    torchscript.script(layer := torch.nn.Conv3d(1, 2, 1)).save(folder / "model.pt")
    onnx_files.exported(layer, torch.ones(1, 1, 32, 32, 32), folder / "model.onnx", "torchscript")
    torch.save({"state_dict": layer.state_dict()}, folder / "last.ckpt")
    write_ome(folder / "brain.ome.zarr", voxels(8, 8, 8))
    mrcfile.write(folder / "tomogram.mrc", voxels(8, 8, 8))
    with h5py.File(folder / "cells.h5", "w") as file:
        file["raw"] = voxels(2, 8, 8, 8)
    (folder / "nets.py").write_text(NETS)
    (folder / "train.py").write_text(dict(documented("python"))["distributed.md"])
    for name in TOOLS:
        (folder / "tools" / name).write_text(STAND_IN)
        (folder / "tools" / name).chmod(0o755)
    return folder


@pytest.mark.parametrize("line", COMMANDS)
def test_command(line, files, tmp_path, monkeypatch, capfd):
    program, *arguments = COMMANDS[line]
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "user"))
    monkeypatch.setenv("nnUNet_results", "results")
    monkeypatch.setenv("PATH", f"{Path('tools').absolute()}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delitem(sys.modules, "nets", raising=False)
    libraries.with_one_variant(monkeypatch)
    if program == "make":  # which is what runs the tests
        subprocess.run(["make", "--dry-run", *arguments], cwd=ROOT, check=True)
    elif program == "pip":  # of which `make test-arm` and `make test-windows` do the like
        extras = re.fullmatch(r"install \.(?:\[(\w+)\])?", " ".join(arguments))
        assert not extras[1] or f"\n{extras[1]} = [" in (ROOT / "pyproject.toml").read_text("utf-8")
    elif program == "cc":
        assert main(["export", "model.onnx", "--shape", "1,1,32,32,32", "-o", "library"]) == 0
        numpy.ones(32**3, numpy.float32).tofile("library/in.raw")
        subprocess.run(line, shell=True, check=True, cwd="library", env={"PATH": os.defpath})
        assert Path("library/out.raw").stat().st_size == 8 * 32**3
    elif program == "torchrun":
        subprocess.run([sys.executable, "-m", "torch.distributed.run", *arguments], check=True)
    elif arguments[0] == "run":
        subprocess.run([sys.executable, "-m", program, *arguments], check=True)
        assert capfd.readouterr().out.split() == ["True", *arguments[2:]]
    else:
        assert program == "voxboost" and main(arguments) == 0
    if {"segment", "export"} & set(arguments):
        assert Path(arguments[arguments.index("-o") + 1]).exists()


def test_the_segmenters_example(files, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "user"))
    exec(dict(documented("python"))["segmenter.md"], {})
    assert Path("labels.nii.gz").exists() and Path("labels/first.nii.gz").exists()
