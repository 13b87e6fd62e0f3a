"""Runs a predictor's own preprocessing, with our resampling in place of the slowest of its steps."""

from collections.abc import Sequence
from typing import Any

import numpy
import torch

from voxboost.core import ledger
from voxboost.core.messages import cause
from voxboost.integrations.nnunet import interface
from voxboost.integrations.nnunet.plans import Resampling, Unsupported
from voxboost.windows import blending, resizing


class Item(dict[str, Any]):
    """What nnU-Net's iterators give for a scan.

    A cascade's "data" has a channel for each label, so it is made only if asked for. "compact" has one for them all.
    """

    def __missing__(self, key: str) -> torch.Tensor:
        if key != "data":
            raise KeyError(key)
        return blending.one_hot(self["compact"], self["foreground"])


def of_files(predictor: Any, channels: Sequence[str], earlier: str | None) -> Item:
    preprocessor, *managers = _tools(predictor, earlier)
    data, labels, properties = preprocessor.run_case(channels, earlier, *managers)
    return _item(predictor, data, None if earlier is None else labels, properties)


def of_array(predictor: Any, image: numpy.ndarray, earlier: numpy.ndarray | None, properties: dict[str, Any]) -> Item:
    preprocessor, *managers = _tools(predictor, earlier)
    data, labels, *returned = preprocessor.run_case_npy(image, earlier, properties, *managers)
    properties = returned[0] if returned else properties  # before 2.6, it only edits them
    return _item(predictor, data, None if earlier is None else labels, properties)


def _item(predictor: Any, data: Any, labels: Any, properties: dict[str, Any]) -> Item:
    if labels is None:
        return Item(data=_as_tensor(data), data_properties=properties)
    compact = torch.cat([_as_tensor(data), _as_tensor(labels[:1])])
    return Item(compact=compact, foreground=predictor.label_manager.foreground_labels, data_properties=properties)


def _as_tensor(data: Any) -> torch.Tensor:
    return torch.as_tensor(data).to(torch.float32, memory_format=torch.contiguous_format)


def _tools(predictor: Any, earlier: object) -> tuple[Any, ...]:
    configuration = predictor.configuration_manager
    preprocessor = configuration.preprocessor_class(verbose=predictor.verbose_preprocessing)
    if reason := mismatch(predictor):
        ledger.warn_once(f"leaves some steps to nnU-Net: {reason}")
    else:
        configuration = _QuickConfiguration(configuration, has_labels=earlier is not None)
    return preprocessor, predictor.plans_manager, configuration, predictor.dataset_json


def mismatch(predictor: Any) -> str | None:
    """Why its preprocessing must keep its own resampling, or None."""
    kind = predictor.configuration_manager.preprocessor_class
    if kind.__name__ != "DefaultPreprocessor":
        return f"its preprocessor is {kind.__name__}"
    try:
        interface.check_code(kind, "run_case_npy")
        interface.check_resampling(predictor.configuration_manager, "data")
    except Exception as error:  # as for the predictor's methods
        return cause(error)
    return None


class _QuickConfiguration:
    def __init__(self, own: Any, has_labels: bool) -> None:
        self._own, self._has_labels = own, has_labels

    def __getattr__(self, name: str) -> Any:
        return getattr(self._own, name)

    def resampling_fn_data(self, data: Any, size: Sequence[int], old: Sequence[float], new: Sequence[float]) -> Any:
        how = self._splines()
        # SciPy spreads a NaN in its own way.
        if how is None or data.shape[1:] == tuple(size) or not numpy.isfinite([data.min(), data.max()]).all():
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

    def resampling_fn_seg(self, labels: Any, *rest: Any) -> Any:
        """Outside a cascade this is only the mask of non-zero voxels, which nothing reads again."""
        return self._own.resampling_fn_seg(labels, *rest) if self._has_labels else labels
