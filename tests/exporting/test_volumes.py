"""Whole volumes from C, against `voxboost.segment` and the command."""

import random

import nibabel
import numpy
import pytest
import torch
from libraries import Function, build, error, labels_from_c, result_from_c, run
from nnunet_cases import ct_case, narrow
from support import REAL_DATA
from torch import nn

import voxboost
from voxboost.bench import nnunet_folders as folders
from voxboost.bench import stand_ins
from voxboost.cli import main
from voxboost.integrations.bundles import loading
from voxboost.integrations.nnunet import folder as nnunet_folder

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("one_variant")]

TURN = {"_target_": "Orientationd", "keys": "image", "axcodes": "SAR"}
SPACING = {"_target_": "Spacingd", "keys": "image", "pixdim": [1, 1, 2]}


def network(classes, *ending, kind=nn.Conv3d):
    """Its results depend on where a voxel lies in the window."""
    return nn.Sequential(kind(2, 4, 3, padding=1), nn.GroupNorm(1, 4), nn.ReLU(), kind(4, classes, 1), *ending)


WAYS = {
    "classes": (lambda: network(3), {}),
    "more classes than features": (lambda: network(21), {"overlap": 0.3, "mirror": [0, 2]}),
    "folds": (lambda: [network(3), network(3)], {"overlap": 0, "mirror": [1]}),
    "folds with many classes": (lambda: [network(21), network(21)], {}),
    "one class": (lambda: network(1), {"overlap": 0.75}),
    "regions of probabilities": (lambda: network(3, nn.Sigmoid()), {"regions": [300, 0, 2]}),
}


@pytest.mark.parametrize("way", WAYS)
def test_labels_are_those_of_segment(way, tmp_path):
    model, options, patch, rng = WAYS[way][0](), WAYS[way][1], (6, 5, 19), random.Random(way)
    voxboost.export(model, torch.randn(1, 2, *patch), tmp_path, **options)
    build(tmp_path)
    random_sizes = ([rng.randint(1, 3 * side) for side in patch] for _ in range(4))
    for size in [patch, (1, 1, 1), (3, 14, 20), (15, 6, 9), (7, 4, 70), *random_sizes]:
        volume = torch.randn(2, *size)
        expected = voxboost.segment(model, volume, patch, **options)
        assert (labels_from_c(tmp_path, volume, rng.randint(1, 5)) != expected).sum() <= expected.numel() // 2000
        assert size != patch or len(expected.unique()) > 1


def test_a_2d_network_goes_through_the_slices(tmp_path):
    flat, thin = network(3, kind=nn.Conv2d), network(3)
    thin[0] = nn.Conv3d(2, 4, (1, 3, 3), padding=(0, 1, 1))
    for own, other in zip(thin.parameters(), flat.parameters(), strict=True):
        own.data = other.data.view(own.shape)
    voxboost.export(flat, torch.randn(3, 2, 8, 9), tmp_path, mirror=[2])
    build(tmp_path)
    for size in (2, 20, 7), (7, 9, 12):
        volume = torch.randn(2, *size)
        assert torch.equal(
            labels_from_c(tmp_path, volume), voxboost.segment(thin, volume, (1, 8, 9), mirror=[2]).float()
        )


def test_results_that_are_not_finite_get_an_error(tmp_path):
    voxboost.export(Function(torch.sqrt), torch.ones(1, 1, 2, 2, 2), tmp_path)
    build(tmp_path)
    torch.tensor([1e3, -1e3] * 4).numpy().tofile(tmp_path / "in.raw")
    assert "NaN or infinite" in run("./example", "in.raw", "out.raw", 1, 2, 2, 2, folder=tmp_path, status=1)


def test_the_hippocampus_scans_by_the_header_alone(tmp_path):
    if not (dataset := REAL_DATA / "hippocampus").exists():
        pytest.skip("the real scans are not here")
    assert main(["export", str(dataset / "model"), "--no-mirror", "--orientation", "RAS", "-o", str(tmp_path)]) == 0
    header = (tmp_path / "model.h").read_text("utf-8")
    assert 'ORIENTATION "SAR"' in header and "SPACING {1.0, 1.0, 1.0}" in header and "subtract the mean" in header
    build(tmp_path)
    recipe, differing = nnunet_folder.load(dataset / "model", nnunet_folder.Choices()), 0
    segmenter = voxboost.Segmenter(dataset / "model", mirror=False, orientation="RAS")
    for number, path in enumerate(sorted((dataset / "imagesTs").glob("*.nii.gz"))):
        scan = torch.from_numpy(nibabel.as_closest_canonical(nibabel.load(path)).get_fdata().T.copy()).float()[None]
        volume = (scan - scan.mean()) / scan.std(correction=0)
        labels = labels_from_c(tmp_path, volume)
        assert labels.max() == 2 and (number or numpy.array_equal(labels.numpy().T, segmenter.segment(path).labels))
        differing += (labels != voxboost.segment(recipe.models, volume, recipe.patch)).sum()
    assert number == 19 and differing <= 2  # a tie may round either way


def test_an_nnunets_folds_mirrors_and_ct_normalisation(tmp_path, capsys):
    dataset = {"channel_names": {"0": "CT"}, "labels": {"background": 0, **{f"organ {i}": i for i in range(1, 40)}}}
    model = folders.write(tmp_path / "nnunet", ct_case, (2, 2, 2), dataset, folds=2, edit=narrow)
    assert main(["export", str(model), "--name", "organs", "-o", str(tmp_path)]) == 0
    assert "It matches the model within" in capsys.readouterr().out
    header, recipe = (tmp_path / "organs.h").read_text("utf-8"), nnunet_folder.load(model, nnunet_folder.Choices())
    assert "channel 0: clip to" in header and "39: organ 39" in header and "along the depth, height and width" in header
    build(tmp_path, name="organs")
    x, volume = torch.randn(1, 1, *recipe.patch), torch.randn(1, 20, 21, 30)
    assert error(result_from_c(tmp_path, x), sum(each(x) for each in recipe.models).detach() / 2) < 1e-4
    expected = voxboost.segment(recipe.models, volume, recipe.patch, mirror=(0, 1, 2))
    assert (labels_from_c(tmp_path, volume) == expected).float().mean() > 0.9995
    assert main(["export", str(model), "--shape", "1,1,16,16", "-o", str(tmp_path)]) == 1
    assert "takes an input such as 1,1," in capsys.readouterr().err


def test_a_bundles_header_lists_its_steps(tmp_path, capsys):
    bundle = stand_ins.segmentation_bundle(tmp_path / "bundle", classes=3, width=8, patch=16)
    assert main(["export", str(bundle), "-o", str(tmp_path)]) == 0
    header = (tmp_path / "model.h").read_text("utf-8")
    assert "INPUT_SHAPE {1, 1, 16, 16, 16}" in header and 'ORIENTATION "RAS"' in header and "MODEL_SPACING" in header
    assert "not as MONAI does" in capsys.readouterr().err
    assert "ScaleIntensityd(minv=-1.0, maxv=1.0" in header


@pytest.mark.parametrize(
    ("steps", "orientation", "spacing"),
    [
        ([TURN, SPACING], "SAR", [1, 1, 2]),
        ([SPACING, TURN], "SAR", None),
        ([SPACING | {"pixdim": 2}, TURN], "SAR", [2, 2, 2]),
        ([TURN, SPACING, {"_target_": "Transposed", "keys": "image", "indices": [0, 3, 2, 1]}], None, None),
    ],
)
def test_a_bundles_spacing_and_orientation_are_stated_only_if_no_later_step_changes_them(
    steps, orientation, spacing, tmp_path
):
    bundle = stand_ins.segmentation_bundle(tmp_path / "bundle", classes=3, width=8, patch=16, before=steps)
    expectation = loading.load(bundle / "configs" / "inference.json", loading.Choices()).expectation
    assert (expectation.orientation, expectation.spacing) == (orientation, spacing)
