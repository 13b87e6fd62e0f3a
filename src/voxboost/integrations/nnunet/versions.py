"""Recognises the code that we stand in for. Forks, subclasses and later versions may compute something else.

A digest is of a function's source. These are from nnU-Net 2.5.1 to 2.8.1, and from TotalSegmentator 2.15 to 2.18, which
replaces some of the functions. To add a version, read how each function has changed, and then add its `digest`.
"""

import functools
import hashlib
import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any

PREDICTION = "nnunetv2.inference.predict_from_raw_data"
_ITERATORS = "nnunetv2.inference.data_iterators"
_RESAMPLING = "nnunetv2.preprocessing.resampling.default_resampling"

# What each of our parts does the work of: methods of the predictor, and then functions with their modules.
WINDOWS = (
    "predict_sliding_window_return_logits",
    "_internal_predict_sliding_window_return_logits",
    "_internal_maybe_mirror_and_predict",
    "_internal_get_sliding_window_slicers",
    f"{PREDICTION}:compute_gaussian",
)
FILES = (f"{_ITERATORS}:preprocess_fromfiles_save_to_queue",)
ARRAYS = (f"{_ITERATORS}:preprocess_fromnpy_save_to_queue",)
RESAMPLING = f"{_RESAMPLING}:resample_data_or_seg_to_shape", f"{_RESAMPLING}:resample_data_or_seg"
EXPORT = (
    *WINDOWS,
    *RESAMPLING,
    "predict_logits_from_preprocessed_data",
    f"{PREDICTION}:export_prediction_from_logits",
    f"{PREDICTION}:convert_predicted_logits_to_segmentation_with_correct_shape",
)
# We answer the sequential method through these.
SEQUENCE = (
    *EXPORT,
    "predict_from_files",
    "predict_from_data_iterator",
    "_internal_get_data_iterator_from_lists_of_filenames",
)

_KNOWN = {
    "_internal_get_data_iterator_from_lists_of_filenames": "314e963625",
    "_internal_get_sliding_window_slicers": "9b85adf574 8400cf0fcc",
    "_internal_maybe_mirror_and_predict": "0095526264 19bc19a43f",
    "_internal_predict_sliding_window_return_logits": "61f94d0d3e 40f2f24506 ec7c0ae88f 82c0919748",
    "compute_gaussian": "da0ddcf0b8 b9ee5539cb",
    "convert_predicted_logits_to_segmentation_with_correct_shape": "b307f3f4ea 0f5eca8056 afe0970ccd",
    "export_prediction_from_logits": "75a5287086 23ac5f8689 64018f5e96",
    "get_data_iterator_from_raw_npy_data": "cc23c53ffe",
    "predict_from_data_iterator": "9d553de3b5 f63a4071e7 d715c6186c ba60abe43b 01db952abc",
    "predict_from_files": "4b0d2d7f70 8fae657252 b90cc01f42",
    "predict_from_files_sequential": "c9d8e02102 ca944311c8 ddb49f23d6 9faa2ca909",
    "predict_logits_from_preprocessed_data": "3fa65d09bb 460207c0a7 2e97f2bc6f",
    "predict_single_npy_array": "77bafe37f7 6324ba62b2",
    "predict_sliding_window_return_logits": "25e4aa96d0 7a43dd49f9",
    "preprocess_fromfiles_save_to_queue": "3d38d306c5",
    "preprocess_fromnpy_save_to_queue": "a4fc0c0a1a 7462d60a2c",
    "resample_data_or_seg": "fc89691893",
    "resample_data_or_seg_to_shape": "80f75476ba",
    "run_case_npy": "b571bf3585 205738948a",
}


def first_unknown(predictor: Any, stock_class: type, names: Sequence[str]) -> str | None:
    for name in names:
        module, _, function = name.rpartition(":")
        owner = sys.modules.get(module) if module else stock_class
        if not is_known(vars(predictor).get(name) or getattr(owner, function, None)):
            return function
    return None


def resamples_as_planned(manager: Any, kind: str) -> bool:
    """Whether a configuration's function for data or for probabilities is still the one that its plans name."""
    function, planned = getattr(manager, f"resampling_fn_{kind}"), manager.configuration
    return (
        isinstance(function, functools.partial)
        and getattr(function.func, "__name__", "") == planned[f"resampling_fn_{kind}"]
        and function.keywords == planned[f"resampling_fn_{kind}_kwargs"]
    )


def is_known(function: Any) -> bool:
    """Through torch's and Python's own decorators, but through no other wrapper."""
    while hasattr(function, "__wrapped__") and _is_from_library(function):
        function = function.__wrapped__
    return inspect.isfunction(function) and _digest_of(function.__code__) in _KNOWN.get(function.__name__, "").split()


def _is_from_library(wrapper: Callable[..., Any]) -> bool:
    return hasattr(wrapper, "cache_clear") or getattr(wrapper, "__globals__", {}).get("__name__", "").startswith(
        "torch."
    )


@functools.cache
def _digest_of(code: Any) -> str | None:
    try:
        return digest(inspect.getsource(code))
    except OSError:  # a frozen application has no sources
        return None


def digest(source: str) -> str:
    """Comments and blank lines do not count."""
    lines = (line.rstrip() for line in source.splitlines())
    kept = "\n".join(line for line in lines if line and not line.lstrip().startswith("#"))
    return hashlib.sha256(kept.encode()).hexdigest()[:10]
