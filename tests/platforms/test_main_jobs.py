"""The main jobs, briefly. `make test-arm` and `make test-windows` run this folder under emulation."""

import json
import subprocess
import sys
from pathlib import Path

import libraries
import nibabel
import numpy
import pytest
import torch
import torchscript
from support import distance, on_kernels, twins
from torch import nn
from torch.utils.checkpoint import checkpoint

import voxboost
from voxboost.cli import main
from voxboost.cpu import self_test
from voxboost.integrations import checkpoints
from voxboost.scans import formats
from voxboost.scans.formats import itk

pytestmark = pytest.mark.filterwarnings("error:voxboost")


class UNet(nn.Module):
    def __init__(self):
        super().__init__()

        def block(inputs, outputs, stride=1):
            layers = nn.Conv3d(inputs, outputs, 3, stride, 1), nn.InstanceNorm3d(outputs, affine=True)
            return nn.Sequential(*layers, nn.LeakyReLU(inplace=True))

        self.top, self.down, self.up = block(1, 16), block(16, 16, 2), nn.ConvTranspose3d(16, 16, 2, 2)
        self.last, self.head = block(32, 16), nn.Conv3d(16, 3, 1)

    def forward(self, x):
        skip = self.top(x)
        return self.head(self.last(torch.cat([self.up(self.down(skip)), skip], 1)))


def test_the_self_test_passes():
    assert self_test.failure() is None


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-5), ("half", 3e-3)])
@torch.no_grad()
def test_inference(precision, tolerance):
    (ours, exact), x = twins(UNet().eval(), precision=precision), torch.randn(1, 1, 8, 8, 12)
    with on_kernels():
        y = ours(x)
    assert y.is_contiguous() and distance(y, exact(x.double())) < tolerance


@pytest.mark.parametrize(
    "call", [lambda model, x: model(x), lambda model, x: checkpoint(model, x, use_reentrant=False)]
)
def test_training(call):
    (ours, exact), x = twins(UNet()), torch.randn(1, 1, 8, 8, 12)
    with on_kernels():
        call(ours, x).square().mean().backward()
    exact(x.double()).square().mean().backward()
    for mine, theirs in zip(ours.parameters(), exact.parameters(), strict=True):
        assert distance(mine.grad, theirs.grad, floor=1e-2) < 1e-4


def test_training_keeps_one_volume_for_each_layer():
    y = voxboost.accelerate(UNet())(torch.randn(1, 1, 8, 8, 12))
    pending, kept = [y.grad_fn], set()
    while pending:
        node = pending.pop()
        saved = [each for each in getattr(node, "saved_tensors", ()) if each is not None]
        kept |= {each.data_ptr() for each in saved if each.untyped_storage().nbytes() == 4 * 16 * 8 * 8 * 12}
        pending += [parent for parent, _ in node.next_functions if parent is not None]
    assert len(kept) == 3  # of `top`, `up` and `last`


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Like a user's own, whose temporary files lie in it too. Its model gives label 1 to values over 500."""
    (folder := tmp_path / "Müller 李").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(folder))
    threshold = nn.Conv3d(1, 2, 1)
    threshold.weight.data, threshold.bias.data = torch.tensor([0.0, 1]).view(2, 1, 1, 1, 1), torch.tensor([0.0, -500])
    with open(folder / "model.pt", "wb") as file:
        torchscript.save(torchscript.script(threshold), file)
    return folder


@pytest.mark.parametrize("ending", [".nii.gz", ".nrrd", ".mha"])
def test_segment_from_file_to_file(ending, folder):
    voxels = numpy.zeros((12, 10, 9), numpy.int16)
    voxels[2:9, 3:5, 1:4] = 800
    nibabel.Nifti1Image(voxels, numpy.diag([2.0, 1, 3, 1])).to_filename(folder / "original.nii")
    original = formats.read([folder / "original.nii"], voxels.size)
    (scans := folder / "scans").mkdir()
    if ending == ".nii.gz":
        nibabel.load(folder / "original.nii").to_filename(scans / "Müller.nii.gz")
    else:
        itk.write(scans / f"Müller{ending}", voxels.T, original.grid)
    arguments = scans, "--model", folder / "model.pt", "--patch", 8, "--probabilities", "--masks", "-o", folder / "out"
    for _ in range(2):  # the second replaces every file
        assert main(["segment", *map(str, arguments), "--overwrite"]) == 0
    labels = formats.read([folder / "out" / f"Müller{ending}"], voxels.size)
    assert numpy.array_equal(labels.voxels, original.voxels > 500)
    assert numpy.allclose(labels.grid.affine, original.grid.affine) and not list(folder.rglob(".partial-*"))


def test_itk_reads_a_header_in_such_a_temporary_folder(folder):
    image = nibabel.Nifti1Image(numpy.zeros((4, 4, 4), numpy.uint8), numpy.diag([2.0, 2, 2, 1]))
    image.set_qform(numpy.diag([3.0, 3, 3, 1]), code=1)
    image.to_filename(folder / "two grids.nii")
    grid = formats.read_grid(folder / "two grids.nii")
    assert itk.reading_of(grid) is not grid


def test_a_checkpoint_opens_in_such_a_folder(folder):
    with open(folder / "weights.pth", "wb") as file:
        torch.save({"weight": torch.ones(3)}, file)
    assert checkpoints.read(folder / "weights.pth")["weight"].tolist() == [1, 1, 1]


CHILD = """import torch
torch.manual_seed(0)
model, x = torch.nn.Conv3d(16, 16, 3), torch.randn(1, 16, 12, 12, 12)
from voxboost.ops import handover
handover.ENABLED = False
with torch.no_grad():
    expected = torch.conv3d(x.double(), model.weight.double(), model.bias.double())
    assert (model(x) - expected).norm() < 1e-5 * expected.norm()
raise SystemExit(3)
"""


def test_run_reaches_a_child_process(folder):
    Path(folder, "child.py").write_text(CHILD, "utf-8")
    parent = "import subprocess, sys; sys.exit(subprocess.call([sys.executable, 'child.py']))"
    command = sys.executable, "-m", "voxboost", "run", "--report", "report.json", sys.executable, "-c", parent
    done = subprocess.run(command, cwd=folder, stdin=subprocess.PIPE, capture_output=True)
    assert done.returncode == 3, done.stderr.decode(errors="replace")
    operators = json.loads((folder / "report.json").read_bytes())["totals"]
    assert ("convolution", "voxboost") in [(each["operator"], each["runs_on"]) for each in operators]


def test_export_runs_the_library_that_it_has_made(tmp_path, monkeypatch):
    libraries.with_one_variant(monkeypatch)
    made = voxboost.export(nn.Sequential(nn.Conv3d(1, 3, 1), nn.Sigmoid()), torch.randn(1, 1, 8, 8, 8), tmp_path)
    assert made.has_run and made.error < 1e-5 and made.archive.exists()
