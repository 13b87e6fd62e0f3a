"""Each name of nnU-Net's or MONAI's that we lean on, changed in turn: one warning, and the tool's own result."""

import contextlib
import functools
import importlib
import inspect
import multiprocessing.dummy
import runpy
import sys
import warnings
from types import SimpleNamespace

import monai.data.utils
import monai.inferers
import monai.utils
import nnunet_cases
import numpy
import pytest
import torch
from nnunetv2.inference import predict_from_raw_data as prediction
from nnunetv2.postprocessing import remove_connected_components as postprocessing
from support import distance
from torch import nn

import voxboost
from voxboost.core import ledger
from voxboost.integrations import monai_tiling
from voxboost.integrations.nnunet import versions
from voxboost.launch import status

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")

IMAGE = numpy.random.default_rng(0).normal(size=(1, 7, 8, 9)).astype(numpy.float32)
PREDICTOR = "inference.predict_from_raw_data:nnUNetPredictor"
LABELS = "utilities.label_handling.label_handling:LabelManager"
RESAMPLING = "preprocessing.resampling.default_resampling:"
BYPASSED = {
    PREDICTOR: """predict_single_npy_array predict_logits_from_preprocessed_data predict_sliding_window_return_logits
        _internal_predict_sliding_window_return_logits _internal_maybe_mirror_and_predict
        _internal_get_sliding_window_slicers""",
    "inference.predict_from_raw_data:": """compute_gaussian export_prediction_from_logits
        convert_predicted_logits_to_segmentation_with_correct_shape""",
    "inference.data_iterators:": "convert_labelmap_to_one_hot",
    "inference.data_iterators:PreprocessAdapterFromNpy": "generate_train_batch",
    "preprocessing.preprocessors.default_preprocessor:DefaultPreprocessor": "run_case_npy",
    RESAMPLING: "resample_data_or_seg determine_do_sep_z_and_axis get_do_separate_z get_lowres_axis",
    LABELS: """convert_logits_to_segmentation convert_probabilities_to_segmentation apply_inference_nonlin
        revert_cropping_on_probabilities""",
}
FUNCTIONS = [(place, name) for place, names in BYPASSED.items() for name in names.split()]


@pytest.fixture(autouse=True)
def afresh():
    monai_tiling.mismatch.cache_clear()
    yield
    voxboost.disable()
    monai_tiling.mismatch.cache_clear()


def owner_of(place):
    module, _, kind = place.partition(":")
    module = importlib.import_module(f"nnunetv2.{module}")
    return getattr(module, kind) if kind else module


def wrap(monkeypatch, place, name):
    own = getattr(owner_of(place), name)
    monkeypatch.setattr(owner_of(place), name, functools.wraps(own)(lambda *args, **kwargs: own(*args, **kwargs)))


def outcomes(program):
    """The program's own result or error, the same under `enable`, and our warnings from two runs of it there."""

    def attempt():
        try:
            return program()
        except Exception as error:
            return repr(error)

    expected = attempt()
    ledger._known.clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        voxboost.enable()
        found, _ = attempt(), attempt()
        voxboost.disable()
    return expected, found, [str(each.message) for each in caught if "voxboost" in str(each.message)]


def check(program, cause, may_fail=False):
    expected, found, said = outcomes(program)
    if isinstance(expected, str):
        assert may_fail and found == expected
    else:
        assert not isinstance(found, str), found
        assert distance(torch.as_tensor(found), torch.as_tensor(expected)) < 2e-3  # nnU-Net blends in float16
    assert len(said) == 1 and cause in said[0], said


def predictor():
    made = prediction.nnUNetPredictor(use_gaussian=False, device=torch.device("cpu"), allow_tqdm=False)
    nnunet_cases.initialise(made)
    return made


def predict(made=None):
    return (made or predictor()).predict_single_npy_array(IMAGE, {"spacing": [1, 1.2, 1.1]}, None, None, True)[1]


def test_the_tools_as_installed_give_no_warning():
    for program in (predict, slide, largest):
        expected, found, said = outcomes(program)
        assert distance(torch.as_tensor(found), torch.as_tensor(expected)) < 2e-3 and not said


@pytest.mark.parametrize(("place", "name"), FUNCTIONS, ids=[name for _, name in FUNCTIONS])
def test_a_changed_function_of_nnunets(place, name, monkeypatch):
    wrap(monkeypatch, place, name)
    check(predict, name)


@pytest.mark.parametrize(("place", "name"), FUNCTIONS[1:], ids=[name for _, name in FUNCTIONS[1:]])
def test_a_missing_function_of_nnunets(place, name, monkeypatch):
    monkeypatch.delattr(owner_of(place), name)
    check(predict, name, may_fail=True)


def test_changed_constants_and_helpers_of_nnunets(monkeypatch):
    with monkeypatch.context() as patch:
        function = owner_of(RESAMPLING).resample_data_or_seg_to_shape
        patch.setattr(function, "__defaults__", (*function.__defaults__[:-1], 1.1))
        check(predict, "ANISO_THRESHOLD")
    with monkeypatch.context() as patch:
        patch.setattr(owner_of(LABELS.partition(":")[0] + ":"), "softmax_helper_dim0", lambda x: (x / 2).softmax(0))
        check(predict, "inference_nonlin")

    def pad_at_the_end(image, shape, *_):
        sizes = image.shape[-len(shape) :]
        ends = [
            amount for size, side in zip(sizes[::-1], shape[::-1], strict=True) for amount in (0, max(side - size, 0))
        ]
        return nn.functional.pad(image, ends), tuple(map(slice, image.shape))

    monkeypatch.setattr(prediction, "pad_nd_image", pad_at_the_end)
    check(predict, "pad_nd_image")


@contextlib.contextmanager
def on_our_reads(notice):
    """Calls `notice` whenever our code reads an attribute of one of nnU-Net's objects."""

    def read(self, name):
        reader = sys._getframe(1)
        is_passed_on = reader.f_code.co_name == "__getattr__"  # for nnU-Net's own code
        if reader.f_globals["__name__"].startswith("voxboost.") and not (is_passed_on or name.startswith("_")):
            notice(name)
        return object.__getattribute__(self, name)

    handler = owner_of("utilities.plans_handling.plans_handler:")
    with pytest.MonkeyPatch.context() as patch:
        for kind in (prediction.nnUNetPredictor, handler.PlansManager, handler.ConfigurationManager, owner_of(LABELS)):
            patch.setattr(kind, "__getattribute__", read, raising=False)
        yield


def test_each_attribute_that_we_read_may_be_renamed():
    """Hiding a name from our code alone is what a consistent renaming in nnU-Net would do."""
    read = set()

    def program(notice):
        made = predictor()
        with on_our_reads(notice):
            return predict(made)

    assert not outcomes(functools.partial(program, read.add))[2] and len(read) > 15
    for hidden in sorted(read):

        def hide(name, hidden=hidden):
            if name == hidden:
                raise AttributeError(f"no attribute {name}")

        check(functools.partial(program, hide), hidden)


@pytest.mark.parametrize(
    ("place", "name"),
    [
        (PREDICTOR, "predict_from_data_iterator"),
        (PREDICTOR, "get_data_iterator_from_raw_npy_data"),
        ("inference.data_iterators:", "preprocess_fromnpy_save_to_queue"),
    ],
)
def test_our_reading_and_export_each_work_with_nnunets_other(place, name, monkeypatch):
    """Threads spare this test the start of nnU-Net's processes."""
    context = SimpleNamespace(get_context=lambda _: multiprocessing.dummy, TimeoutError=multiprocessing.TimeoutError)
    monkeypatch.setattr(prediction, "multiprocessing", context)
    expected = predict()
    wrap(monkeypatch, place, name)

    def in_this_process(images, earlier, properties, outputs, plans, dataset, configuration, *_):
        kind = owner_of("inference.data_iterators:PreprocessAdapterFromNpy")
        yield next(kind(images, None, properties, None, plans, dataset, configuration))

    monkeypatch.setattr(prediction, "preprocessing_iterator_fromnpy", in_this_process)
    voxboost.enable()
    with pytest.warns(RuntimeWarning, match=name) as said:
        properties = {"spacing": [1, 1.2, 1.1]}
        ((_, found),) = predictor().predict_from_list_of_npy_arrays(IMAGE, None, properties, None, 1, True, 1)
    assert distance(torch.as_tensor(found), torch.as_tensor(expected)) < 2e-3
    assert sum("voxboost" in str(each.message) for each in said) == 1


def test_a_predictor_that_cannot_be_subclassed():
    class Final(prediction.nnUNetPredictor):
        def __init_subclass__(cls):
            raise TypeError("it is final")

    def program():
        made = Final(use_gaussian=False, device=torch.device("cpu"), allow_tqdm=False)
        nnunet_cases.initialise(made)
        return predict(made)

    check(program, "it is final")


def test_an_edited_docstring_does_not_switch_us_off(tmp_path):
    source = inspect.getsource(prediction)
    edited = source.replace("WARNING: SLOW.", "Slow.").replace("dct = next(ppa)", "dct=next( ppa )  # A comment.")
    (tmp_path / "edited.py").write_text(edited)
    (tmp_path / "changed.py").write_text(edited.replace("dct['data']).cpu()", "-dct['data']).cpu()"))
    assert "# A comment." in edited and "Slow." in edited
    kinds = [runpy.run_path(str(tmp_path / name))["nnUNetPredictor"] for name in ("edited.py", "changed.py")]
    assert [versions.is_known(kind.predict_single_npy_array) for kind in kinds] == [True, False]


def largest():
    labels = (numpy.random.default_rng(0).random((9, 9, 9)) < 0.15).astype(numpy.uint8)
    return postprocessing.remove_all_but_largest_component_from_segmentation(labels, [1])


def test_other_connected_components(monkeypatch):
    name = "remove_all_but_largest_component"
    own = getattr(postprocessing, name)
    monkeypatch.setattr(postprocessing, name, functools.wraps(own)(lambda mask: own(mask, connectivity=1)))
    check(largest, name)
    monkeypatch.delattr(postprocessing, name)
    check(largest, name, may_fail=True)


@torch.no_grad()
def slide(kind=monai.inferers.SlidingWindowInferer):
    torch.manual_seed(0)
    return kind(4, overlap=0.4, mode="gaussian")(torch.randn(1, 1, 3, 9, 10), nn.Conv3d(1, 3, 3, padding=1).eval())


def replace_monais_function(monkeypatch, function):
    for module in (monai.inferers, monai.inferers.utils, monai.inferers.inferer):
        monkeypatch.setattr(module, "sliding_window_inference", function)


def edit_monais_function(monkeypatch, old, new):
    source, names = inspect.getsource(monai.inferers.sliding_window_inference), dict(vars(monai.inferers.utils))
    assert old in source
    exec("from __future__ import annotations\n" + source.replace(old, new), names)
    replace_monais_function(monkeypatch, names["sliding_window_inference"])


@pytest.mark.parametrize(
    ("module", "name"),
    [
        *((monai.data.utils, name) for name in ("dense_patch_slices", "compute_importance_map")),
        *((monai.utils, name) for name in ("fall_back_tuple", "ensure_tuple_rep", "convert_to_dst_type")),
    ],
)
@pytest.mark.parametrize("how", ["missing", "other arguments"])
def test_a_helper_of_monais_moves_or_changes(module, name, how, monkeypatch):
    """MONAI's own loop has already imported them by name."""
    if how == "missing":
        monkeypatch.delattr(module, name)
    else:
        changed = lambda: None  # noqa: E731
        changed.__qualname__ = name
        monkeypatch.setattr(module, name, changed)
    check(slide, name)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("half = diff // 2", "half = 0", "blends in a way"),
        ("roi_size, num_spatial_dims, overlap)", "roi_size, num_spatial_dims, [0.7] * 3)", "blends in a way"),
        ("sigma_scale=sigma_scale, device", "sigma_scale=sigma_scale / 2, device", "blends in a way"),
        ("cval", "fill", "no argument cval"),
        ("overlap", "overlaps", "no argument overlap"),
    ],
)
def test_monais_loop_changes(old, new, cause, monkeypatch):
    edit_monais_function(monkeypatch, old, new)
    check(slide, cause)
    ledger._known.clear()
    with pytest.warns(RuntimeWarning, match=cause):
        assert distance(slide(voxboost.SlidingWindowInferer), slide()) < 1e-5


def test_monais_function_is_gone(monkeypatch):
    monkeypatch.delattr(monai.inferers.utils, "sliding_window_inference")
    check(slide, "sliding_window_inference")


def test_an_attribute_of_monais_inferer_is_renamed():
    class Renamed(voxboost.SlidingWindowInferer):
        overlap = property(lambda self: self._overlap, lambda self, value: setattr(self, "_overlap", value))

    with pytest.warns(RuntimeWarning, match="its inferer has no overlap"):
        assert distance(slide(Renamed), slide()) < 1e-5


def test_monai_needs_no_tqdm(monkeypatch):
    monkeypatch.setitem(sys.modules, "tqdm", None)
    expected, found, said = outcomes(slide)
    assert distance(found, expected) < 1e-5 and not said


def test_a_wrong_call_raises_the_tools_own_error():
    x, network = torch.ones(1, 1, 4, 4, 4), nn.Conv3d(1, 1, 1).eval().requires_grad_(False)
    programs = [
        lambda: monai.inferers.sliding_window_inference(x),
        lambda: monai.inferers.sliding_window_inference(x, 2, 1, network, overlap=2),
        lambda: monai.inferers.sliding_window_inference(x, 2, 1, network, mode="none"),
        lambda: monai.inferers.sliding_window_inference(x, 2, 1, network, buffer_steps=1, buffer_dim=7),
        lambda: predictor().predict_single_npy_array(),
    ]
    for program in programs:
        expected, found, said = outcomes(program)
        assert "Error" in expected and found == expected and not said


def test_the_status_tells_the_truth(monkeypatch):
    stock_init = prediction.nnUNetPredictor.__init__
    told = status.of_tools()
    assert told["nnunet"].endswith(", recognised") and told["monai"].endswith(", recognised")
    assert prediction.nnUNetPredictor.__init__ is stock_init
    monkeypatch.setattr(prediction, "compute_gaussian", lambda: None)
    edit_monais_function(monkeypatch, "half = diff // 2", "half = 0")
    told = status.of_tools()
    assert "compute_gaussian is not a version" in told["nnunet"] and "blends in a way" in told["monai"]
    monkeypatch.delattr(prediction, "nnUNetPredictor")
    monkeypatch.setitem(sys.modules, "monai", None)
    told = status.of_tools()
    assert "nnUNetPredictor" in told["nnunet"] and told["monai"] == "not installed"
