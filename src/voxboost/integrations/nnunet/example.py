"""Initialises a predictor without any files, so that the installed nnU-Net can be checked."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn


def initialise(
    predictor: Any, network: nn.Module, states: Sequence[Mapping[str, Any]], patch: Sequence[int], classes: int
) -> None:
    """With nnU-Net's default plans for one channel of MRI at 1 mm."""
    from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

    configuration: dict[str, Any] = {
        "preprocessor_name": "DefaultPreprocessor",
        "patch_size": list(patch),
        "spacing": [1.0] * len(patch),
        "normalization_schemes": ["ZScoreNormalization"],
        "use_mask_for_norm": [False],
        "architecture": {},
    }
    for kind, order in [("data", 3), ("seg", 1), ("probabilities", 1)]:
        configuration[f"resampling_fn_{kind}"] = "resample_data_or_seg_to_shape"
        options = {"is_seg": kind == "seg", "order": order, "order_z": 0, "force_separate_z": None}
        configuration[f"resampling_fn_{kind}_kwargs"] = options
    plans = PlansManager(
        {
            "transpose_forward": [0, 1, 2],
            "transpose_backward": [0, 1, 2],
            "image_reader_writer": "NibabelIO",
            "label_manager": "LabelManager",
            "foreground_intensity_properties_per_channel": {"0": {}},
            "configurations": {"example": configuration},
        }
    )
    labels = {"background": 0, **{f"organ {label}": label for label in range(1, classes)}}
    dataset = {"channel_names": {"0": "MRI"}, "labels": labels, "file_ending": ".nii.gz"}
    predictor.manual_initialization(network, plans, plans.get_configuration("example"), states, dataset, "", (0, 1))
