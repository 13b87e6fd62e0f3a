"""nnU-Net's models on stores, beside the same voxels as NIfTI."""

import json
import pickle
import random
import shutil
from pathlib import Path

import nibabel
import numpy
import pytest
import torch
from nnunet_cases import narrow
from nnunetv2.postprocessing.remove_connected_components import remove_all_but_largest_component_from_segmentation
from volumes import result, write_ome

from voxboost.bench import nnunet_folders as folders
from voxboost.blocks import arrays, boxes, statistics, volumes
from voxboost.windows import resizing

pytestmark = pytest.mark.filterwarnings("ignore")
VOXELS = numpy.pad(folders.phantom((30, 21, 17), 3), [(2, 11), (0, 3), (4, 1)])  # [i, j, k], with a border to crop
VOXELS[10:13, 8:11, 9] = 0


def case(number):
    voxels = folders.phantom((24, 20, 16), number)
    return [voxels], numpy.digitize(voxels, [-100, 100])


@pytest.fixture(scope="module")
def planned(tmp_path_factory):
    dataset = {"channel_names": {"0": "CT"}, "labels": {"background": 0, "one": 1, "two": 2}}
    root = tmp_path_factory.mktemp("planned")
    return folders.write(
        root, case, (2, 2, 2), dataset, folds=2, edit=narrow, configurations=("2d", "3d_fullres")
    ).parent


def edited(planned, configuration="3d_fullres", order=(0, 1, 2), **changes):
    folder = shutil.copytree(next(planned.glob(f"*{configuration}")), "./model")
    plans = json.loads(Path(folder, "plans.json").read_text())
    plans["configurations"][configuration] |= changes
    plans |= {"transpose_forward": order, "transpose_backward": numpy.argsort(order).tolist()}
    Path(folder, "plans.json").write_text(json.dumps(plans))
    return folder


def both(segment, model, spacing, *options):
    """Gives what the run on the store printed."""
    write_ome("in.zarr", VOXELS.T, scale=spacing[::-1], unit="millimeter")
    folders.save(Path("in.nii"), VOXELS, spacing)
    assert segment("in.nii", "-o", "whole.nii", "--orientation", "stored", "--no-mirror", model=model)[0] == 0
    status, text = segment("in.zarr", "-o", "out.zarr", "--no-mirror", *options, model=model)
    expected = numpy.asarray(nibabel.load("whole.nii").dataobj).T
    assert status == 0 and len(numpy.unique(expected)) > 1, text
    assert numpy.array_equal(result(), expected) and Path("out.csv").read_text() == Path("whole.csv").read_text()
    return text


@pytest.mark.parametrize(
    ("spacing", "changes"),
    [
        ((2, 2, 2), {}),
        ((1.5, 3, 2.5), {"normalization_schemes": ["ZScoreNormalization"], "order": (2, 0, 1)}),
        ((1.25, 1.5, 6), {"normalization_schemes": ["RescaleTo01Normalization"], "order": (1, 0, 2)}),
        ((1.5, 3, 7), {"configuration": "2d"}),
    ],
)
def test_cropping_normalising_and_resampling_go_by_blocks(spacing, changes, planned, segment, monkeypatch):
    monkeypatch.setattr(statistics, "PART", (9, 11, 20))
    assert "36 blocks" in both(segment, edited(planned, **changes), spacing, "--block", "8,8,11")


def test_a_mask_with_holes_needs_the_whole_scan(planned, segment):
    model = edited(planned, normalization_schemes=["ZScoreNormalization"], use_mask_for_norm=[True])
    assert "read whole, since the model normalises within a mask" in both(segment, model, (2, 2, 3))


def test_the_largest_component_needs_the_whole_scan(planned, segment, monkeypatch):
    model, steps = edited(planned), [remove_all_but_largest_component_from_segmentation]
    Path(model, "postprocessing.pkl").write_bytes(pickle.dumps((steps, [{"labels_or_regions": [1, 2]}])))
    assert "read whole" in both(segment, model, (2, 2, 2))
    status, text = segment("in.zarr", "-o", "other.zarr", "--block", "16", model=model)
    assert status == 1 and "unless you pass --no-postprocessing" in text


@pytest.mark.parametrize("seed", range(12))
def test_a_box_of_a_resized_volume(seed, monkeypatch):
    monkeypatch.setattr(volumes, "_MOST_READ", 60_000)
    pick = random.Random(seed)
    before, size = ([pick.choice([1, 7, 40, 150]) + pick.randrange(9) for _ in range(3)] for _ in range(2))
    orders, whole = (pick.choice([0, 1, 3, 3]), pick.choice([None, 0, 2]), pick.choice([0, 1])), torch.randn(before)
    source = arrays.Source(whole)
    extremes = statistics.summarise(source, orders[1] or 0, boxes.whole(before), lambda _: None).extremes(0, orders[1])
    resized = volumes.Resized(source, resizing.Resizing(before, size, *orders), extremes[None])
    box = tuple(slice(*sorted(pick.sample(range(length + 1), 2))) for length in size)
    torch.testing.assert_close(resized.read(box)[0], resizing.resize(whole, size, *orders)[box], atol=1e-6, rtol=0)
