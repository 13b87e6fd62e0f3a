"""Against `monai.bundle.run`, on bundles written as the model zoo's are."""

import json
import shutil

import monai
import nibabel
import numpy
import pytest
import torch
from support import on_kernels

from voxboost.bench import nnunet_folders as folders
from voxboost.bench import stand_ins
from voxboost.cli import main

pytestmark = pytest.mark.filterwarnings("ignore")

# Oblique, in another order than RAS.
AFFINE = numpy.array([[0, -0.37, 2.1, 5], [-1.27, 0, 0, 9], [0, 1.08, 0.72, -3], [0, 0, 0, 1]])
AFFINE[:3, 2] = numpy.cross(AFFINE[:3, 0], AFFINE[:3, 1]) * 1.43


def image(name, **arguments):
    return {"_target_": name, "keys": "image", **arguments}


def pred(name, **arguments):
    return {"_target_": name, "keys": "pred", **arguments}


def read_with(**options):
    steps = [image("LoadImaged", ensure_channel_first=True, **options), TURN, SCALE]
    return {"preprocessing": {"_target_": "Compose", "transforms": steps}}


TURN, SCALE = (
    image("Orientationd", axcodes="LPS"),
    image("ScaleIntensityRanged", a_min=-300, a_max=300, b_min=0, b_max=1, clip=True),
)
SPACING, CROP = image("Spacingd", pixdim=[1.7, 0.9, 1.3]), image("CropForegroundd", source_key="image")
SOFTMAX, ARGMAX = pred("Activationsd", softmax=True), pred("AsDiscreted", argmax=True)
SIGMOID, THRESHOLD = pred("Activationsd", sigmoid=True), pred("AsDiscreted", threshold=0.5)
LINEAR = pred("Invertd", transform="@preprocessing", orig_keys="image", nearest_interp=False)
WAYS = {
    "labels by the nearest voxel": {},
    "probabilities interpolated": {"before": [TURN, SPACING, SCALE], "after": [SOFTMAX, LINEAR, ARGMAX]},
    "logits interpolated": {"before": [SPACING, TURN, SCALE], "after": [LINEAR, SOFTMAX, ARGMAX]},
    "cropped after resampling": {"before": [TURN, SPACING, SCALE, CROP], "after": [SOFTMAX, LINEAR, ARGMAX]},
    "cropped first, and padded": {"before": [SCALE, CROP, TURN, SPACING, image("DivisiblePadd", k=24)]},
    "aligned corners": {"before": [SPACING | {"align_corners": True}, SCALE], "after": [SOFTMAX, LINEAR, ARGMAX]},
    "smaller than the patch": {"patch": 32},
    "one sigmoid": {"classes": 1, "before": [TURN, SPACING, SCALE], "after": [SIGMOID, LINEAR, THRESHOLD]},
    "no windows": {"before": [SCALE, image("DivisiblePadd", k=8)], "inferer": {"_target_": "SimpleInferer"}},
}


@pytest.fixture
def segment(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    voxels = numpy.pad(folders.phantom((23, 27, 14), 3), [(3, 2), (0, 4), (2, 1)], constant_values=-1000)
    nibabel.Nifti1Image(voxels, AFFINE).to_filename("scan.nii.gz")

    def run(model, *flags):
        status = main(["segment", "scan.nii.gz", "--model", str(model), "-o", "ours.nii.gz", *flags])
        return status, capsys.readouterr().err

    return run


def small(root, **changes):
    return stand_ins.segmentation_bundle(root / "bundle", **{"classes": 12, "width": 8, "patch": 16, **changes})


def read(path):
    return nibabel.load(path).get_fdata()


@pytest.mark.parametrize("way", WAYS)
def test_labels_are_the_bundles_own(way, segment, tmp_path):
    bundle = small(tmp_path, **WAYS[way])
    monai.bundle.run(config_file=str(bundle / "configs" / "inference.json"), scan="scan.nii.gz", labels="theirs")
    with on_kernels():
        status, said = segment(bundle)
    expected = read("theirs/scan.nii.gz")
    assert status == 0 and "can run code" in said, said
    assert 0.02 < (expected == expected.flat[9000]).mean() < 0.98
    assert (read("ours.nii.gz") == expected).mean() >= 0.9995


def test_a_normalization_is_not_undone_on_the_labels(segment, tmp_path):
    bundle = small(tmp_path, before=[TURN, SPACING, image("NormalizeIntensityd", subtrahend=8, divisor=256)])
    monai.bundle.run(config_file=str(bundle / "configs" / "inference.json"), scan="scan.nii.gz", labels="theirs")
    expected = read("theirs/scan.nii.gz")
    if expected.max() >= 256:  # MONAI 1.6.2 does undo it
        expected = (expected - 8) / 256
    assert segment(bundle)[0] == 0 and len(numpy.unique(expected)) > 3
    assert (read("ours.nii.gz") == expected).mean() >= 0.9995


def test_a_zip_with_yaml_and_its_own_script(segment, tmp_path):
    segment(bundle := small(tmp_path))
    expected, configuration = read("ours.nii.gz"), bundle / "configs" / "inference.json"
    (bundle / "own_networks.py").write_text("from monai.networks.nets import SegResNet as Net")
    configuration.with_suffix(".yaml").write_text(configuration.read_text().replace("SegResNet", "own_networks.Net"))
    configuration.unlink()
    torch.save({"model": torch.load(bundle / "models" / "model.pt"), "epoch": 3}, bundle / "models" / "model.pt")
    assert segment(shutil.make_archive("packed", "zip", tmp_path, "bundle"))[0] == 0
    assert (read("ours.nii.gz") == expected).all() and "organ 11" in (tmp_path / "ours.csv").read_text()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"after": [SIGMOID, THRESHOLD]}, "--regions"),
        ({"before": [image("Spacingd", pixdim=[1e-3] * 3)]}, "over the limit"),
        ({"inferer": {"_target_": "SliceInferer", "roi_size": [16, 16]}}, "SliceInferer"),
        (read_with(reader="NibabelReader", as_closest_canonical=True), "as_closest_canonical"),
        (read_with(as_closest_canonical=True), "as_closest_canonical"),
        (read_with(affine_lps_to_ras=False), "affine_lps_to_ras"),
        (read_with(channel_dim=0), "channel_dim"),
        (read_with(dtype="uint8"), "dtype"),
        (read_with(reader="NumpyReader"), "NumpyReader"),
        ({"before": [image("EnsureChannelFirstd", channel_dim=2)]}, "channel_dim"),
        ({"network": {"_target_": "NoSuchNet"}}, "NoSuchNet"),
        ({"network": {"_target_": "SegResNet"}}, "does not fit its network"),
    ],
)
def test_what_cannot_be_followed_is_refused_by_name(changes, cause, segment, tmp_path):
    status, said = segment(small(tmp_path, **changes))
    assert status == 1 and cause in said and not (tmp_path / "ours.nii.gz").exists()


def test_last_steps_may_be_left_out_and_sigmoids_given_labels(segment, tmp_path):
    bundle = small(tmp_path, classes=3, after=[SIGMOID, THRESHOLD, pred("FillHolesd")])
    status, said = segment(bundle, "--no-postprocessing", "--regions", "4,5,9")
    assert status == 0 and "left out the bundle's FillHolesd" in said
    assert {9} <= set(numpy.unique(read("ours.nii.gz"))) <= {0, 4, 5, 9}
    assert json.loads((tmp_path / "ours.voxboost.json").read_text())["method"]["regions"] == [4, 5, 9]


def test_itk_is_not_needed_and_the_record_has_the_bundles_orientation(segment, tmp_path):
    bundle = small(tmp_path, **read_with(reader="ITKReader"))
    assert segment(bundle)[0] == 0
    assert json.loads((tmp_path / "ours.voxboost.json").read_text())["orientation"]["given to the model"] == "LPS"
    status, said = segment(bundle, "--orientation", "RAS")
    assert status == 1 and "its Orientationd turns" in said


def test_a_sigmoid_for_the_background(segment, tmp_path):
    bundle = small(tmp_path, classes=2, after=[SIGMOID, THRESHOLD])
    assert "give each a label" in segment(bundle, "--regions", "7")[1]
    assert segment(bundle)[0] == 0 and "1,organ 1," in (tmp_path / "ours.csv").read_text()
    assert segment(bundle, "--regions", "0,7")[0] == 0 and "7,organ 1," in (tmp_path / "ours.csv").read_text()
