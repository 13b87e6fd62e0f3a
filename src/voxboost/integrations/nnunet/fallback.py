"""Scans that have no meaningful labels. They get nnU-Net's own result and a warning, and their batch goes on."""

import copy
import itertools
import math
import sys
from collections.abc import Sequence
from typing import Any

import torch

from voxboost.core import ledger
from voxboost.integrations.nnunet import interface

_warnings = itertools.count(1)


def is_finite(values: torch.Tensor) -> bool:
    return not values.numel() or all(map(math.isfinite, (values.amin(), values.amax())))


def is_blank(channels: torch.Tensor) -> bool:
    return all(channel.amin() == channel.amax() for channel in channels)


def warn(output: str | None, shape: Sequence[int], fault: str) -> None:
    """Images without a name are numbered, since a warning that repeats an earlier one is not shown."""
    scan = output or f"an image of shape {tuple(shape)} (bad image {next(_warnings)})"
    ledger.warn(f"warns that the result for {scan} is meaningless: {fault}")


def by_nnunet(
    predictor: Any,
    volume: torch.Tensor,
    properties: dict[str, Any],
    output: str | None,
    with_probabilities: bool,
    reason: str,
) -> Any:
    """What nnU-Net returns or writes for a preprocessed volume, which our own steps refuse for this reason."""
    stock, prediction = copy.copy(predictor), sys.modules[interface.PREDICTION]  # a copy is of the stock class
    logits = stock.predict_logits_from_preprocessed_data(volume).cpu()
    if not is_finite(volume):
        warn(output, volume.shape, "the scan has NaN or infinite voxels")
    elif not is_finite(logits):
        warn(output, volume.shape, "the network gave NaN")
    else:
        ledger.warn(f"leaves {output or 'an image'} to nnU-Net: {reason}")
    plans, configuration = stock.plans_manager, stock.configuration_manager
    if output is None:
        return prediction.convert_predicted_logits_to_segmentation_with_correct_shape(
            logits, plans, configuration, stock.label_manager, properties, with_probabilities
        )
    prediction.export_prediction_from_logits(
        logits, properties, configuration, plans, stock.dataset_json, output, with_probabilities
    )
    return None
