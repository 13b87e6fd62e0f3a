"""Recognises the code that we stand in for. Forks, subclasses and later versions may compute something else.

A digest is of a function's syntax tree. These are from nnU-Net 2.5.1 to 2.8.1, and from TotalSegmentator 2.15 to 2.18,
which replaces some of the functions. To add a version, read how each function has changed, and then add its
`syntax.digest`.
"""

import functools
import inspect
from collections.abc import Callable
from types import CodeType
from typing import Any

from voxboost.core import syntax

_KNOWN = {
    "_internal_get_data_iterator_from_lists_of_filenames": "ec22491910",
    "_internal_get_sliding_window_slicers": "84f430477f",
    "_internal_maybe_mirror_and_predict": "a7b6609e80 ce48105b8d",
    "_internal_predict_sliding_window_return_logits": "12353bb0cc b6f53e25bb 45a20053bf cdfbbb64f1",
    "apply_inference_nonlin": "bb4a77a71b",
    "compute_gaussian": "1d30800757 fe179727bc",
    "convert_labelmap_to_one_hot": "96cd68eeed bb5d0ca61b 9bdfb0afb5",
    "convert_logits_to_segmentation": "5dbabd858f b87934c53f",
    "convert_predicted_logits_to_segmentation_with_correct_shape": "80f5dd103d 8f74dc13a2 9d4c84ba4a",
    "convert_probabilities_to_segmentation": "5bd1ff3da7 88c61d4499",
    "determine_do_sep_z_and_axis": "6da0170f72",
    "export_prediction_from_logits": "66409521fc 0a12760a58 c540675d03",
    "generate_train_batch": "a2bd4f1425 42a3cc2712",
    "get_data_iterator_from_raw_npy_data": "b41414bfb2",
    "get_do_separate_z": "196618f35b",
    "get_lowres_axis": "b150fb8b26",
    "predict_from_data_iterator": "163c9f8ef5 a1998084b2 bbb0db1341 6fc92ac1eb ff35846832",
    "predict_from_files": "23613f68e4 2ad266b6a0 2bcfbbb07c",
    "predict_from_files_sequential": "93ca0a7196 b25537ce8d 375a8c9fac 8daf4b3e74",
    "predict_logits_from_preprocessed_data": "08cba987c9 ba5543f33e",
    "predict_single_npy_array": "85c82c4612 39728cc502",
    "predict_sliding_window_return_logits": "7afd41c4e8 ccd987b903",
    "preprocess_fromfiles_save_to_queue": "7e1dc394ab",
    "preprocess_fromnpy_save_to_queue": "c3c09a3fcf 0b017817d7",
    "resample_data_or_seg": "96d914f39d",
    "resample_data_or_seg_to_shape": "eff0e61468",
    "resample_torch_fornnunet": "9a67d079b9 cc88273974",
    "resample_torch_simple": "f28d24f197 3e3c98ed54",
    "revert_cropping_on_probabilities": "2792607409 affd0e84d6",
    "run_case_npy": "e81c511113 35a3390efd",
    "softmax_helper_dim0": "d8dde4e43b",
}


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
def _digest_of(code: CodeType) -> str | None:
    try:
        return syntax.digest(inspect.getsource(code))
    except (OSError, SyntaxError):  # a frozen application has no sources, and a lambda's lines may not parse alone
        return None
