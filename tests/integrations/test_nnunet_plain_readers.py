"""Models that were trained on TIFF stacks or pictures, beside the real `nnUNetPredictor`."""

import json
import os
import pickle
import shutil
from pathlib import Path

import numpy
import pytest
import tifffile
import torch
from PIL import Image

from voxboost.bench import nnunet_folders as folders
from voxboost.cli import main
from voxboost.integrations.nnunet.readers import Reader
from voxboost.scans import cases, formats

pytestmark = pytest.mark.filterwarnings("ignore")

STACK = folders.phantom((13, 19, 23), 7)


def as_trained_on(source, reader, ending, **changes):
    """A copy with one fold, and logits of a trained network's size: small ones vanish in nnU-Net's float16."""
    folder = shutil.copytree(source, Path("model"), ignore=shutil.ignore_patterns("fold_1"))
    for name, own in (("plans", {"image_reader_writer": reader, **changes}), ("dataset", {"file_ending": ending})):
        (folder / f"{name}.json").write_text(json.dumps(json.loads((folder / f"{name}.json").read_text()) | own))
    checkpoint = torch.load(path := folder / "fold_0" / "checkpoint_final.pth", weights_only=False)
    for name, weights in checkpoint["network_weights"].items():
        weights *= 20 if "seg_layers" in name else 1
    torch.save(checkpoint, path)
    return folders.predictor(folder, False, float32=True)


def assert_as_nnunet(stock, scan, labels):
    files = stock.plans_manager.image_reader_writer_class()
    image, properties = files.read_images([scan])
    expected, probabilities = stock.predict_single_npy_array(image, dict(properties), None, None, True)
    found = files.read_seg(labels)[0][0]
    assert len(numpy.unique(expected)) > 1 and found.shape == expected.shape and (found == expected).mean() >= 0.999
    if (saved := Path(labels).with_suffix(".npz")).exists():
        assert numpy.abs(numpy.load(saved)["probabilities"] - probabilities).max() < 0.02
        assert pickle.loads(saved.with_suffix(".pkl").read_bytes()) == {"spacing": list(properties["spacing"])}


@pytest.fixture
def segment(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    os.mkdir("in")

    def run(*arguments):
        status = main(["segment", "--model", "model", "--no-mirror", *arguments])
        return status, " ".join("".join(capsys.readouterr()).split())

    return run


def test_stacks_with_sidecars(ct, segment):
    stock = as_trained_on(ct, "Tiff3DIO", ".tif")
    for name, voxels in (("a", STACK), ("thin", STACK[:3]), ("bad", STACK), ("bare", STACK)):
        tifffile.imwrite(f"in/{name}_0000.tif", voxels, metadata={"axes": "CYX"} if name == "thin" else {})
    for name, spacing in (("a", [3, 2, 1.6]), ("thin", [9, 2, 2]), ("bad", [3, 0, 1])):
        Path(f"in/{name}.json").write_text(json.dumps({"spacing": spacing}))
    status, said = segment("in", "-o", "out", "--npz")
    assert status == 1 and "2 of 4 scans failed" in said and "bad.json must be" in said and "pass --voxel-size" in said
    for name in ("a", "thin"):
        assert_as_nnunet(stock, f"in/{name}_0000.tif", f"out/{name}.tif")
    with tifffile.TiffFile("out/a.tif") as file:
        assert file.imagej_metadata["spacing"] == 3 and file.pages.first.resolution == pytest.approx((1 / 1.6, 1 / 2))
    assert formats.companions_of(map(Path, ["in/a_0000.tif", "in/bare_0000.tif"])) == [Path("in/a.json")]

    # The plans' unit is found from their numbers.
    assert segment("in/bare_0000.tif", "-o", "b.tif", "--voxel-size", "0.0016,0.002,0.003")[0] == 0
    assert (tifffile.imread("b.tif") == tifffile.imread("out/a.tif")).all()
    assert "unit is unknown" in segment("in/bare_0000.tif", "-o", "c.tif", "--voxel-size", "0.05")[1]


def test_a_model_that_was_trained_without_sidecars(ct, segment):
    stock = as_trained_on(ct, "Tiff3DIO", ".tif", original_median_spacing_after_transp=[1, 1, 1])
    metadata = {"axes": "ZYX", "spacing": 3, "unit": "um"}
    tifffile.imwrite("a_0000.tif", STACK, imagej=True, resolution=(2, 2), metadata=metadata)
    assert segment("a_0000.tif", "-o", "out")[0] == 0
    assert_as_nnunet(stock, "a_0000.tif", "out/a.tif")


def colours(seed, channels=3):
    return numpy.clip(folders.phantom((30, 36, channels), seed) // 4 + 128, 0, 255).astype("u1")


def narrow(plans):
    arguments = plans["configurations"]["2d"]["architecture"]["arch_kwargs"]
    arguments["features_per_stage"] = [8] * arguments["n_stages"]


def test_pictures(segment, tmp_path):
    def case(number):
        planes = colours(number).transpose(2, 0, 1)[..., None]
        return planes, planes[0] // 64

    dataset = {"channel_names": dict.fromkeys("012", "rgb_to_0_1"), "labels": {"background": 0, "a": 1, "b": 2, "c": 3}}
    source = folders.write(tmp_path / "made", case, (1, 1, 999), dataset, edit=narrow, configurations=["2d"])
    stock = as_trained_on(source, "NaturalImage2DIO", ".png")
    picture = Image.fromarray(numpy.pad(colours(9), [(2, 3), (4, 1), (0, 0)]))
    for name in ("a_0000.png", "b_0000.bmp", "c_0000.tif"):
        picture.save(f"in/{name}")
    picture.quantize().save("in/d_0000.png")
    tifffile.imwrite("in/e_0000.tif", numpy.transpose(picture, (2, 0, 1)))
    scans = sorted(os.listdir("in"))
    picture.convert("RGBA").save("in/alpha.png")
    Path("in/cut.png").write_bytes(Path("in/a_0000.png").read_bytes()[:-40])
    tifffile.imwrite("in/stack.tif", STACK)
    status, said = segment("in", "-o", "in/out", "--npz", "--masks")
    assert status == 1 and "3 of 8 scans failed" in said
    assert all(cause in said for cause in ("the scan has 4", "cut.png: it is cut short", "it has 13 slices"))
    for name in scans:
        assert_as_nnunet(stock, f"in/{name}", f"in/out/{name[0]}.png")
    labels, masks = numpy.asarray(Image.open("in/out/a.png")), list(Path("in/out/a_masks").iterdir())
    assert (sum(formats.read([each], 10**6).voxels for each in masks) == (labels > 0)).all()
    assert Image.open("in/out/a.preview.png").mode == "RGB"

    assert segment("in/a_0000.png", "-o", "in/labels.png")[0] == segment("in/d_0000.png", "-o", "in/other.tif")[0] == 0
    planned = cases.plan([Path("in")], Path("elsewhere"), 3, trained_on=".png")
    assert sorted(case.name for case in planned.cases) == ["a", "alpha", "b", "c", "cut", "d", "e", "stack"]


@pytest.mark.parametrize(
    ("reader", "voxels", "value"),
    [("Tiff3DIO", (5, 6, 7), 32000), ("NaturalImage2DIO", (6, 7), 32000), ("SimpleITKIO", (5, 6, 7), -768)],
)
def test_only_the_plain_readers_ignore_imagejs_calibration(reader, voxels, value, tmp_path):
    described = {"axes": "ZYX"[-len(voxels) :], "cf": 0, "c0": -32768.0, "c1": 1.0, "vunit": "Gray Value"}
    tifffile.imwrite(path := tmp_path / "a.tif", numpy.full(voxels, 32000, "u2"), imagej=True, metadata=described)
    assert (formats.read([path], 10**6, Reader.named(reader).reading).voxels == value).all()
