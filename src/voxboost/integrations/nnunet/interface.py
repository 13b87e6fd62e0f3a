"""What each of our steps needs of nnU-Net: the code that it stands in for, and the names that it reads.

Each check runs before anything is changed, and raises `Unsupported` with the cause.
"""

import functools
import importlib
import inspect
from collections.abc import Sequence
from typing import Any

import torch

from voxboost.integrations.nnunet import plans, versions
from voxboost.integrations.nnunet.labels import Labels
from voxboost.integrations.nnunet.plans import Unsupported

PREDICTION = "nnunetv2.inference.predict_from_raw_data"
_ITERATORS = "nnunetv2.inference.data_iterators"
_RESAMPLING = "nnunetv2.preprocessing.resampling.default_resampling"
_TORCH_RESAMPLING = "nnunetv2.preprocessing.resampling.resample_torch"


def check_windows(predictor: Any) -> None:
    _require(predictor, "network device perform_everything_on_device allow_tqdm configuration_manager.patch_size")
    _require(predictor, "tile_step_size use_gaussian use_mirroring allowed_mirroring_axes")
    check_code(predictor, "predict_sliding_window_return_logits _internal_predict_sliding_window_return_logits")
    check_code(predictor, "_internal_maybe_mirror_and_predict _internal_get_sliding_window_slicers")
    prediction = importlib.import_module(PREDICTION)
    _require(prediction, "compute_steps_for_sliding_window pad_nd_image")
    check_code(prediction, "compute_gaussian")
    # It comes from another package, whose versions vary by themselves, so its behaviour is what counts.
    padded, _ = prediction.pad_nd_image(torch.ones(1, 1, device="cpu"), [4], "constant", {"value": 0}, True, None)
    if padded.tolist() != [[0, 1, 0, 0]]:
        raise Unsupported("its pad_nd_image does not centre a small scan as voxboost does")


def check_export(predictor: Any) -> None:
    check_windows(predictor)
    _require(predictor, "list_of_parameters dataset_json label_manager.inference_nonlin")
    _require(predictor, "plans_manager.plans plans_manager.transpose_forward plans_manager.transpose_backward")
    _require(predictor, "plans_manager.get_label_manager")
    _require(predictor, "configuration_manager.configuration configuration_manager.resampling_fn_probabilities")
    check_code(predictor, "predict_logits_from_preprocessed_data")
    check_code(
        importlib.import_module(PREDICTION),
        "export_prediction_from_logits convert_predicted_logits_to_segmentation_with_correct_shape",
    )
    plans.check_supported(predictor.plans_manager.plans, predictor.configuration_manager.configuration)
    check_resampling(predictor.configuration_manager, "probabilities")
    _check_labels(predictor)


def _check_labels(predictor: Any) -> None:
    own, planned = predictor.label_manager, predictor.plans_manager.get_label_manager(predictor.dataset_json)
    if type(own) is not type(planned) or vars(own) != vars(planned):
        raise Unsupported("its label manager is not the one in its plans")
    check_code(own, "convert_logits_to_segmentation convert_probabilities_to_segmentation")
    check_code(own, "apply_inference_nonlin revert_cropping_on_probabilities")
    if Labels.of(predictor.dataset_json).regions is None:
        check_code(own, "inference_nonlin")
    elif own.inference_nonlin is not torch.sigmoid:
        raise Unsupported("its regions are not sigmoids")


def check_resampling(manager: Any, kind: str) -> None:
    """A configuration's function for data or for probabilities must be the one that its plans name, as we know it."""
    function, planned = getattr(manager, f"resampling_fn_{kind}"), manager.configuration
    name = planned[f"resampling_fn_{kind}"]
    if not (
        isinstance(function, functools.partial)
        and getattr(function.func, "__name__", "") == name
        and function.keywords == planned[f"resampling_fn_{kind}_kwargs"]
    ):
        raise Unsupported("its resampling is not the one in its plans")
    if not versions.is_known(function.func):
        raise _unknown(name)
    if inspect.signature(function.func).parameters["separate_z_anisotropy_threshold"].default != plans.ANISOTROPY:
        raise Unsupported(f"its ANISO_THRESHOLD is not {plans.ANISOTROPY}")
    helpers = "resample_data_or_seg determine_do_sep_z_and_axis get_do_separate_z get_lowres_axis"
    check_code(importlib.import_module(_RESAMPLING), helpers)
    if name == "resample_torch_fornnunet":
        check_code(importlib.import_module(_TORCH_RESAMPLING), "resample_torch_simple")


def check_files(predictor: Any) -> None:
    _check_reading(predictor, "run_case", "preprocess_fromfiles_save_to_queue")


def check_arrays(predictor: Any) -> None:
    _check_reading(predictor, "run_case_npy", "preprocess_fromnpy_save_to_queue")


def check_one_array(predictor: Any) -> None:
    _check_reading(predictor, "run_case_npy", "PreprocessAdapterFromNpy.generate_train_batch")
    check_export(predictor)


def check_sequence(predictor: Any) -> None:
    """We answer the sequential method through these."""
    check_code(predictor, "predict_from_files predict_from_data_iterator")
    check_code(predictor, "_internal_get_data_iterator_from_lists_of_filenames")
    check_files(predictor)
    check_export(predictor)


def _check_reading(predictor: Any, step: str, bypassed: str) -> None:
    _require(predictor, "device verbose_preprocessing dataset_json plans_manager label_manager.foreground_labels")
    _require(predictor, f"configuration_manager.preprocessor_class.{step}")
    check_code(importlib.import_module(_ITERATORS), f"{bypassed} convert_labelmap_to_one_hot")


def _require(owner: Any, paths: str) -> None:
    for path in paths.split():
        holder = owner
        for name in path.split("."):
            if not hasattr(holder, name):
                raise Unsupported(f"it has no {name}")
            holder = getattr(holder, name)


def check_code(owner: Any, paths: str) -> None:
    """Functions of a module, or methods of an object. In a predictor of ours, they are those of its stock class."""
    for *steps, name in (path.split(".") for path in paths.split()):
        holder = _follow(owner, steps)
        kind = getattr(holder, "_voxboost_stock", type(holder))
        if not versions.is_known(getattr(holder, "__dict__", {}).get(name) or getattr(kind, name, None)):
            raise _unknown(name)


def _follow(owner: Any, steps: Sequence[str]) -> Any:
    return functools.reduce(lambda holder, step: getattr(holder, step, None), steps, owner)


def _unknown(name: str) -> Unsupported:
    return Unsupported(f"its {name} is not a version that voxboost knows")
