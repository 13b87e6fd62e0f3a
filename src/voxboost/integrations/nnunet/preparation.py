"""Runs a predictor's own preprocessing, with our resampling in place of the slowest of its steps."""

from collections.abc import Sequence
from typing import Any

import numpy
import torch

from voxboost.integrations.nnunet import versions
from voxboost.integrations.nnunet.plans import Resampling, Unsupported
from voxboost.windows import resizing

Prepared = tuple[torch.Tensor, dict[str, Any]]  # the network's input, and what the export needs to know


def of_files(predictor: Any, channels: Sequence[str]) -> Prepared:
    preprocessor, *managers = _tools(predictor)
    data, _, properties = preprocessor.run_case(channels, None, *managers)
    return _as_tensor(data), properties


def of_array(predictor: Any, image: numpy.ndarray, properties: dict[str, Any]) -> Prepared:
    preprocessor, *managers = _tools(predictor)
    data, _, *returned = preprocessor.run_case_npy(image, None, properties, *managers)  # before 2.6, it only edits them
    return _as_tensor(data), returned[0] if returned else properties


def _as_tensor(data: Any) -> torch.Tensor:
    return torch.as_tensor(data).to(torch.float32, memory_format=torch.contiguous_format)


def _tools(predictor: Any) -> tuple[Any, ...]:
    configuration = predictor.configuration_manager
    kind = configuration.preprocessor_class
    is_ours_to_change = kind.__name__ == "DefaultPreprocessor" and versions.is_known(kind.run_case_npy)
    is_ours_to_change &= versions.resamples_as_planned(configuration, "data")
    if is_ours_to_change and not versions.first_unknown(predictor, type(predictor), versions.RESAMPLING):
        configuration = _QuickConfiguration(configuration)
    return kind(verbose=predictor.verbose_preprocessing), predictor.plans_manager, configuration, predictor.dataset_json


class _QuickConfiguration:
    def __init__(self, own: Any) -> None:
        self._own = own

    def __getattr__(self, name: str) -> Any:
        return getattr(self._own, name)

    def resampling_fn_data(self, data: Any, size: Sequence[int], old: Sequence[float], new: Sequence[float]) -> Any:
        how = self._splines()
        if how is None or data.shape[1:] == tuple(size):
            return self._own.resampling_fn_data(data, size, old, new)
        orders = how.order, how.separate_axis(old, new), how.separate_order
        channels = torch.from_numpy(numpy.ascontiguousarray(data, numpy.float32))
        return torch.stack([resizing.resize(each, list(map(int, size)), *orders) for each in channels]).numpy()

    def _splines(self) -> Resampling | None:
        if self._own.configuration["resampling_fn_data"] != "resample_data_or_seg_to_shape":
            return None  # its torch option is quick already
        try:
            return Resampling.of(self._own.configuration, "data")
        except Unsupported:
            return None

    def resampling_fn_seg(self, mask: Any, *_: Any) -> Any:
        """In prediction this is only the mask of non-zero voxels, which nothing reads again."""
        return mask
