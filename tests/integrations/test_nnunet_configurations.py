"""2D models, cascades and ensembles beside nnU-Net's own code, and the forms in which models are shared."""

import json
import os
import pickle
import shutil
import zipfile

import libraries
import nibabel
import numpy
import pytest
import torch
from nnunet_cases import ct_case
from support import on_kernels

import voxboost
from voxboost.bench import nnunet_folders as folders
from voxboost.cli import main
from voxboost.windows import resizing

pytestmark = pytest.mark.filterwarnings("ignore")
PREFIX = "nnUNetTrainer__nnUNetPlans__"


def with_a_cascade(plans):
    own = plans["configurations"]
    for arguments in (own[name]["architecture"]["arch_kwargs"] for name in ("2d", "3d_fullres")):
        arguments["features_per_stage"] = [8] * arguments["n_stages"]
    own["3d_fullres"]["use_mask_for_norm"] = [True]
    own["3d_lowres"] = {"inherits_from": "3d_fullres", "spacing": [3.1, 2.7, 2.9], "next_stage": "3d_cascade_fullres"}
    own["3d_cascade_fullres"] = {"inherits_from": "3d_fullres", "previous_stage": "3d_lowres"}


def stronger(trainer):
    """Fresh weights favour one class, and would hide the rest."""
    for layer in trainer.network.decoder.seg_layers:
        layer.weight.data -= layer.weight.data.mean(1, keepdim=True)


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    described = {"channel_names": {"0": "T1"}, "labels": {"background": 0, **{f"part {i}": i for i in range(1, 20)}}}
    root, names = tmp_path_factory.mktemp("all"), ("2d", "3d_lowres", "3d_cascade_fullres")
    return folders.write(
        root, ct_case, (2, 2, 2), described, folds=2, edit=with_a_cascade, train=stronger, configurations=names
    ).parent


@pytest.fixture
def segment(tmp_path, monkeypatch, dataset):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("nnUNet_results", str(dataset.parent))
    (tmp_path / "in").mkdir()
    voxels = numpy.pad(folders.phantom((37, 25, 21), 9), 2)
    voxels[:12, :9] = 0
    folders.save(tmp_path / "in" / "scan_0000.nii.gz", voxels, (1.3, -1.5, 1.7))

    def run(*flags, output="out"):
        status = main(["segment", "in", "-o", output, "--overwrite", *map(str, flags)])
        return None if status else read(f"{output}/scan.nii.gz")

    return run


def read(path):
    return numpy.array(nibabel.load(path).dataobj)


def predict(predictor, output, earlier=None):
    os.makedirs(output, exist_ok=True)
    predictor.predict_from_files_sequential("in", output, True, folder_with_segs_from_prev_stage=earlier)
    return read(f"{output}/scan.nii.gz")


def assert_same(ours, theirs):
    assert len(numpy.unique(theirs)) > 3 and (ours == theirs).mean() >= 0.9995


@pytest.mark.parametrize("mirror", [False, True])
def test_2d(mirror, segment, dataset, monkeypatch):
    monkeypatch.setattr("voxboost.windows.tiling._SLICE_BATCH_VOXELS", 2000)
    folder = dataset / f"{PREFIX}2d"
    expected = predict(folders.predictor(folder, mirror, float32=True), "theirs")
    with on_kernels():
        assert_same(segment("--model", folder, "--mirror" if mirror else "--no-mirror"), expected)
    with on_kernels():
        assert_same(predict(voxboost.accelerate(folders.predictor(folder, mirror)), "ours"), expected)
    numpy.testing.assert_allclose(
        *(numpy.load(f"{each}/scan.npz")["probabilities"] for each in ("ours", "theirs")), atol=2e-4
    )


def test_a_cascade(segment, dataset):
    low, full = (dataset / f"{PREFIX}{name}" for name in ("3d_lowres", "3d_cascade_fullres"))
    earlier = segment("--model", low, "--no-mirror", output="low")
    stock, ours = folders.predictor(full, False, float32=True), voxboost.accelerate(folders.predictor(full, False))
    stock.predict_from_files("in", "theirs", False, True, 1, 1, "low")
    expected = read("theirs/scan.nii.gz")
    assert_same(segment("--model", full, "--no-mirror"), expected)
    assert_same(predict(ours, "ours", "low"), expected)
    image, properties = stock.plans_manager.image_reader_writer_class().read_images(["in/scan_0000.nii.gz"])
    assert_same(ours.predict_single_npy_array(image, dict(properties), earlier.T[None].astype("i1")).T, expected)
    (item,) = ours.get_data_iterator_from_raw_npy_data(image, earlier.T[None].astype("i1"), properties, None, 1)
    assert len(item["data"]) == 20 and item["data"][1:].sum(0).max() == 1


def test_a_cascades_last_stage_is_exported_with_a_channel_for_each_earlier_label(
    dataset, tmp_path, monkeypatch, capsys
):
    libraries.with_one_variant(monkeypatch)
    assert main(["export", str(dataset / f"{PREFIX}3d_cascade_fullres"), "--folds", "0", "-o", str(tmp_path)]) == 0
    assert "3d_lowres too" in capsys.readouterr().err and "CHANNELS 20" in (tmp_path / "model.h").read_text("utf-8")
    assert main(["export", str(dataset), "-c", "2d", "-c", "3d_lowres", "-o", str(tmp_path)]) == 1
    assert "export each" in capsys.readouterr().err


@pytest.mark.parametrize("reader", ["SimpleITKIO", "SimpleITKIOWithReorient", "NibabelIO", "NibabelIOWithReorient"])
def test_an_ensemble_and_what_nnunet_makes_of_our_probabilities(reader, segment, dataset, tmp_path):
    from nnunetv2.ensembling.ensemble import merge_files

    dataset = shutil.copytree(dataset, tmp_path / "copy")
    for path in dataset.glob("*/plans.json"):
        plans = json.loads(path.read_text()) | {"image_reader_writer": reader}
        if "lowres" in path.parent.name:
            plans.update(transpose_forward=[2, 0, 1], transpose_backward=[1, 2, 0])
        path.write_text(json.dumps(plans))
    first, second = (dataset / f"{PREFIX}{name}" for name in ("2d", "3d_lowres"))
    predictor = folders.predictor(second, False, float32=True)
    predict(predictor, "theirs")
    segment("--model", first, "--no-mirror", "--npz", output="ours")
    tools = predictor.plans_manager.image_reader_writer_class(), predictor.label_manager
    merge_files(["ours/scan.npz", "theirs/scan.npz"], "merged", ".nii.gz", *tools)
    together = segment("--model", first, "--model", second, "--no-mirror", "--probabilities")
    assert_same(together, read("merged.nii.gz"))
    assert (read("out/scan_probabilities.nii").argmax(-1) == together).mean() > 0.9999
    assert numpy.allclose(*(nibabel.load(path).affine for path in ("merged.nii.gz", "in/scan_0000.nii.gz")), atol=1e-4)
    assert json.loads((tmp_path / "ours" / "plans.json").read_text())["image_reader_writer"] == reader


def test_an_ensemble_has_its_own_postprocessing_and_one_set_of_labels(segment, dataset, tmp_path, capsys):
    from nnunetv2.postprocessing.remove_connected_components import (
        remove_all_but_largest_component_from_segmentation as step,
    )

    dataset = shutil.copytree(dataset, tmp_path / "copy")
    flags, saved = (
        ("--model", dataset, "-c", "2d", "-c", "3d_lowres", "--no-mirror"),
        pickle.dumps(([step], [{"labels_or_regions": 3}])),
    )
    (dataset / f"{PREFIX}2d" / "postprocessing.pkl").write_bytes(saved)
    raw = segment(*flags)
    (own := dataset / "ensembles" / f"ensemble___{PREFIX}3d_lowres___{PREFIX}2d___0_1").mkdir(parents=True)
    (own / "postprocessing.pkl").write_bytes(saved)
    assert (segment(*flags) == step(raw, 3)).all() and (step(raw, 3) != raw).any()
    described = dataset / f"{PREFIX}2d" / "dataset.json"
    described.write_text(described.read_text().replace("part 1", "other"))
    assert segment(*flags) is None and "their labels differ" in capsys.readouterr().err


@pytest.mark.parametrize("size", [(9, 14, 20), (16, 4, 5)])
def test_labels_are_resized_as_in_nnunet(size):
    from batchgenerators.augmentations.utils import resize_segmentation

    labels = numpy.random.default_rng(0).integers(-1, 3, (7, 9, 11))
    ours = resizing.resize_labels(torch.from_numpy(labels), size, ()).numpy()
    assert (ours == resize_segmentation(labels, size, 1)).mean() > 0.99


def test_every_form_of_a_model(segment, dataset, capsys):
    folder, quick = dataset / f"{PREFIX}3d_cascade_fullres", "--no-mirror"
    both, one = segment("--model", folder, quick), segment("--model", folder, "--folds", "1", quick)
    assert (both != one).any() and "2 folds × 1 reflection × " in capsys.readouterr().err
    packed = shutil.make_archive("exported", "zip", dataset.parent)
    for model in (packed, dataset, "1", "001", "Phantom", dataset.name):
        assert (segment("--model", model, "-c", "3d_cascade_fullres", "--folds", 0, 1, quick) == both).all()
    for model in (folder / "fold_1", folder / "fold_1" / "checkpoint_final.pth"):
        assert (segment("--model", model, quick) == one).all()
    command = ["segment", "--model", packed, "-c", "2d", quick, "-o", "again", "--folds", "0", "1", "in"]
    assert main(command) == main(command) == 0 and "skipping 1" in capsys.readouterr().err
    for flags, cause in [
        ([packed], "exported.zip holds several models; -c can be 2d, 3d_cascade_fullres, 3d_lowres"),
        (["1", "-c", "3d_fullres"], "has no configuration 3d_fullres"),
        ([folder, "-c", "2d"], "has no configuration 2d"),
        (["7"], "has no dataset 7"),
        ([folder / "fold_1", "--folds", "0"], "is fold 1"),
        ([folder, "--window", "0", "1"], "--window is not for an nnU-Net"),
    ]:
        assert segment("--model", *flags) is None and cause in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "size", "cause"),
    [
        ("../outside/plans.json", 1, "outside its folder"),
        ("a\\..\\..\\plans.json", 1, "outside its folder"),
        ("{folder}/absolute.json", 1, "outside its folder"),
        ("a/plans.json", 101_000_000, "over the limit of 100,000,000"),
        ("notes.txt", 1, "bad.zip has no plans.json"),
    ],
)
def test_bad_archives_are_refused(name, size, cause, segment, tmp_path, capsys):
    with zipfile.ZipFile("bad.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(name.format(folder=tmp_path), bytes(size))
    assert segment("--model", "bad.zip") is None and cause in capsys.readouterr().err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["bad.zip", "in"]


def test_a_fold_without_the_checkpoint_is_named(segment, dataset, capsys):
    folder = shutil.copytree(dataset / f"{PREFIX}3d_lowres", "partial")
    os.remove("partial/fold_1/checkpoint_final.pth")
    assert segment("--model", folder, "--no-mirror") is not None
    assert "left out fold_1" in capsys.readouterr().err
