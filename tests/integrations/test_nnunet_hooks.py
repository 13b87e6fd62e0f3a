"""What `enable` does to nnU-Net, and what it leaves to the code of tools that change nnU-Net."""

import inspect

import numpy
import pytest
import torch
from nnunet_cases import initialise
from nnunetv2.inference import predict_from_raw_data as prediction
from nnunetv2.postprocessing import remove_connected_components as postprocessing
from support import REAL_DATA, on_kernels

import voxboost
from voxboost.bench import nnunet_folders as folders
from voxboost.core import recorder, syntax
from voxboost.integrations.nnunet import preparation, versions
from voxboost.integrations.nnunet.predictor import mismatches

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "error:voxboost")

PROPERTIES = {"spacing": [1.3, 1.5, 1.7]}


@pytest.fixture(autouse=True)
def disabled_afterwards():
    yield
    voxboost.disable()


@pytest.fixture
def image():
    return folders.phantom((27, 22, 51), 9)[None].astype(numpy.float32)


def exported_by_us(steps):
    return any(step.operator == "resampled_argmax" for step in steps)


def test_the_installed_nnunet_is_known(ct):
    predictor = folders.predictor(ct, False)
    assert mismatches(predictor) == [None] * 6 and preparation.mismatch(predictor) is None


def test_new_predictors_are_accelerated_until_disable(ct, image, monkeypatch):
    expected = folders.predictor(ct, True, float32=True).predict_single_npy_array(image, dict(PROPERTIES))
    signature = inspect.signature(prediction.nnUNetPredictor.predict_from_data_iterator)
    voxboost.enable()
    ours = folders.predictor(ct, True)
    weights = [{name: value.clone() for name, value in fold.items()} for fold in ours.list_of_parameters]
    monkeypatch.setattr("multiprocessing.get_context", None)  # no worker may start
    with on_kernels() as steps:
        results = ours.predict_from_list_of_npy_arrays([image, image], None, [PROPERTIES] * 2, None)
    assert exported_by_us(steps) and [(each == expected).mean() >= 0.9999 for each in results] == [True, True]
    assert inspect.signature(type(ours).predict_from_data_iterator) == signature
    torch.testing.assert_close(ours.list_of_parameters, weights, rtol=0, atol=0)
    voxboost.disable()
    assert type(ours) is type(folders.predictor(ct, False)) is prediction.nnUNetPredictor


@pytest.mark.parametrize("how", ["enable", "accelerate"])
@pytest.mark.parametrize("where", ["subclass", "class", "instance"])
def test_a_tools_own_step_is_never_bypassed(ct, image, how, where, monkeypatch):
    name = "_internal_maybe_mirror_and_predict"

    def negated(self, x):
        return -self.network(x)

    def make():
        predictor = folders.predictor(ct, False)
        if where == "instance":
            setattr(predictor, name, negated.__get__(predictor))
        return predictor

    if where == "subclass":
        monkeypatch.setattr(
            prediction, "nnUNetPredictor", type("Theirs", (prediction.nnUNetPredictor,), {name: negated})
        )
        monkeypatch.setattr(prediction.nnUNetPredictor, "__init__", prediction.nnUNetPredictor.__init__)
    elif where == "class":
        monkeypatch.setattr(prediction.nnUNetPredictor, name, negated)
    expected = make().predict_single_npy_array(image, dict(PROPERTIES))
    ours = voxboost.accelerate(make()) if how == "accelerate" else voxboost.enable() or make()
    with pytest.warns(RuntimeWarning, match=f"its {name} is not a version"), recorder.recording() as steps:
        labels = ours.predict_single_npy_array(image, dict(PROPERTIES))
    assert (labels == expected).mean() > 0.995 and not exported_by_us(steps)
    assert any(step.kernels for step in steps) and "voxboost" not in str(type(ours.network).__mro__)
    voxboost.disable()


def test_an_unknown_option_goes_to_the_tools_own_code(ct, image, monkeypatch):
    def predict_from_data_iterator(
        self, data_iterator, save_probabilities=False, num_processes_segmentation_export=1, cropped=False
    ):
        return ["theirs"]

    monkeypatch.setattr(prediction.nnUNetPredictor, "predict_from_data_iterator", predict_from_data_iterator)
    digest = syntax.digest(inspect.getsource(predict_from_data_iterator))
    monkeypatch.setitem(versions._KNOWN, "predict_from_data_iterator", digest)
    ours = voxboost.accelerate(folders.predictor(ct, False))
    assert ours.predict_from_data_iterator([], False, 1, False) == []
    with pytest.warns(RuntimeWarning, match="does not know the option cropped"):
        assert ours.predict_from_data_iterator([], False, 1, True) == ["theirs"]


def test_a_changed_label_manager_is_followed_and_side_effects_are_nnunets(ct, image):
    stock, ours = folders.predictor(ct, False), voxboost.accelerate(folders.predictor(ct, False))
    for predictor in (stock, ours):
        predictor.predict_single_npy_array(image, properties := dict(PROPERTIES))
        assert "bbox_used_for_cropping" in properties
        predictor.label_manager.inference_nonlin = lambda x: torch.softmax(x / 3, 0)
    torch.testing.assert_close(ours.network.state_dict(), stock.network.state_dict())
    with pytest.warns(RuntimeWarning, match="label manager"):
        results = [
            each.predict_single_npy_array(image, dict(PROPERTIES), None, None, True)[1] for each in (ours, stock)
        ]
    assert numpy.abs(results[0] - results[1]).mean() < 1e-4


def test_a_failed_write_is_raised_after_the_other_scans(ct, image, tmp_path):
    ours, small = voxboost.accelerate(folders.predictor(ct, False)), image[:, :9, :9, :9]
    properties = {
        **PROPERTIES,
        "sitk_stuff": {"spacing": (1, 1, 1), "origin": (0, 0, 0), "direction": numpy.eye(3).ravel()},
    }
    outputs = [str(tmp_path / name) for name in ("absent/case", "b", "c")]
    with pytest.raises(FileNotFoundError):
        ours.predict_from_list_of_npy_arrays([small] * 3, None, [properties] * 3, outputs)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["b.nii.gz", "c.nii.gz"]


def spoiled(image, fault):
    image = image[:, :12, :12, :12].copy()
    image[numpy.s_[:, 3, 3, 3] if fault in ("nan", "inf") else ...] = float(fault)
    return image


@pytest.mark.parametrize(
    ("fault", "said"), [("nan", "NaN or infinite voxels"), ("inf", "NaN or infinite"), ("0", "alike"), ("7", "alike")]
)
def test_a_bad_scan_gets_nnunets_result_and_a_warning(image, fault, said):
    stock, ours = (prediction.nnUNetPredictor(device=torch.device("cpu"), allow_tqdm=False) for _ in range(2))
    for predictor in (stock, voxboost.accelerate(ours)):
        initialise(predictor, folds=2)
        predictor.use_mirroring = False
    scans = [spoiled(image, fault), image[:, :12, :12, :12]]
    labels, probabilities = stock.predict_single_npy_array(scans[0], dict(PROPERTIES), None, None, True)
    with pytest.warns(RuntimeWarning) as caught:
        bad, sound = ours.predict_from_list_of_npy_arrays(scans, None, [PROPERTIES] * 2, None, 1, True)
        alone = ours.predict_single_npy_array(scans[0], dict(PROPERTIES))
    assert len({str(each.message) for each in caught if said in str(each.message)}) == 2
    assert (alone == bad[0]).all() and (sound[0] == ours.predict_single_npy_array(scans[1], dict(PROPERTIES))).all()
    if fault in ("nan", "inf"):
        numpy.testing.assert_equal(bad, (labels, probabilities))
    else:  # nnU-Net's float16 weights underflow in the corners
        numpy.testing.assert_allclose(*(each[:, 2:-2, 2:-2, 2:-2] for each in (bad[1], probabilities)), atol=1e-3)


def test_a_nan_scan_does_not_end_a_batch_of_files(ct, image, tmp_path):
    (tmp_path / "in").mkdir()
    for name, voxels in zip("abc", (spoiled(image, "inf"), spoiled(image, "nan"), image[:, :9]), strict=True):
        folders.save(tmp_path / "in" / f"{name}_0000.nii.gz", voxels[0], (2, 2, 2))
    ours = voxboost.accelerate(folders.predictor(ct, False))
    ours.plans_manager.plans["image_reader_writer"] = "NibabelIO"  # SimpleITK reads them as 0
    with pytest.warns(RuntimeWarning, match="meaningless") as caught:
        ours.predict_from_files(str(tmp_path / "in"), str(tmp_path / "out"), save_probabilities=True)
    (warning,) = (str(each.message) for each in caught if "voxboost" in str(each.message))  # CT clips an infinity
    assert str(tmp_path / "out" / "b") in warning
    assert [len(list((tmp_path / "out").glob(f"?.{ending}"))) for ending in ("nii.gz", "npz", "pkl")] == [3, 3, 3]


def test_nan_logits_are_never_silent():
    ours = voxboost.accelerate(prediction.nnUNetPredictor(device=torch.device("cpu"), allow_tqdm=False))
    initialise(ours)
    with pytest.warns(RuntimeWarning, match="NaN or infinite voxels"):
        assert ours.predict_logits_from_preprocessed_data(torch.full((1, 8, 8, 8), torch.nan)).isnan().all()
    ours.list_of_parameters[0]["2.bias"][0] = torch.nan
    with pytest.warns(RuntimeWarning, match="the network gave NaN"):
        ours.predict_single_npy_array(numpy.arange(512.0).reshape(1, 8, 8, 8), {"spacing": [1, 1, 1]})


@pytest.mark.skipif(not REAL_DATA.is_dir(), reason="needs the trained model")
def test_trained_weights_give_the_same_files(tmp_path):
    scans = [[str(path)] for path in sorted((REAL_DATA / "hippocampus" / "imagesTs").iterdir())[:2]]
    outputs = [tmp_path / "stock", tmp_path / "ours"]
    for output in outputs:
        output.mkdir()
        predictor = folders.predictor(REAL_DATA / "hippocampus" / "model", False)
        assert predictor.predict_from_files_sequential(scans, str(output), True) == []
        voxboost.enable()
    names = [sorted(path.name for path in output.iterdir()) for output in outputs]
    assert names[0] == names[1]
    for name in (name for name in names[0] if name.endswith(".npz")):
        theirs, ours = (numpy.load(output / name)["probabilities"] for output in outputs)
        assert (ours.argmax(0) == theirs.argmax(0)).mean() >= 0.9995


@pytest.mark.parametrize("share", [0, 0.02, 0.2])
def test_connected_components_keep_the_same_voxels(share):
    labels = (numpy.random.default_rng(0).random((20, 21, 22)) < share).astype(numpy.uint8) * 2
    expected = postprocessing.remove_all_but_largest_component_from_segmentation(labels, [2])
    voxboost.enable()
    assert postprocessing.remove_all_but_largest_component.__module__.startswith("voxboost")
    assert numpy.array_equal(postprocessing.remove_all_but_largest_component_from_segmentation(labels, [2]), expected)
