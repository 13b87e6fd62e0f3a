"""Puts our network, sliding window and export inside an `nnUNetPredictor`. Its preprocessing stays its own."""

import copyreg
import functools
import warnings
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy
import torch

from voxboost.core.settings import Settings
from voxboost.integrations.nnunet import inference, plans


def accepts(thing: object) -> bool:
    return any(
        base.__name__ == "nnUNetPredictor" and base.__module__.startswith("nnunetv2.") for base in type(thing).__mro__
    )


def enter(predictor: Any, settings: Settings) -> Any:
    predictor.__class__ = _accelerated_class(leave(predictor).__class__)
    predictor._voxboost_options = tuple(settings)  # a pickle keeps it, and must not name our classes
    return predictor


def leave(predictor: Any) -> Any:
    if isinstance(predictor, _Accelerated):
        predictor.__class__ = type(predictor).__bases__[1]
    return predictor


@functools.cache
def _accelerated_class(stock: type) -> type:
    return type(stock.__name__, (_Accelerated, stock), {"__module__": stock.__module__})


class _Accelerated:
    """It reads the predictor's attributes on every call, so it may be entered before it is initialised."""

    def __reduce__(self) -> Any:
        """A pickle holds the stock predictor, and so never depends on our private names."""
        return copyreg._reconstructor, (type(self).__bases__[1], object, None), vars(self)  # type: ignore[attr-defined]

    def predict_sliding_window_return_logits(self: Any, input_image: torch.Tensor) -> torch.Tensor:
        if len(self.configuration_manager.patch_size) != 3 or input_image.dim() != 4:
            return super().predict_sliding_window_return_logits(input_image)  # type: ignore[misc]
        return inference.logits(self, input_image)

    def predict_from_data_iterator(
        self: Any, data_iterator: Iterable[Any], save_probabilities: bool = False, *args: Any, **kwargs: Any
    ) -> list[Any]:
        if not _is_supported(self):
            return super().predict_from_data_iterator(data_iterator, save_probabilities, *args, **kwargs)  # type: ignore[misc]
        exporter = inference.Exporter(self, save_probabilities)
        results = [exporter(_loaded(item["data"]), item["data_properties"], item["ofile"]) for item in data_iterator]
        getattr(data_iterator, "_finish", lambda: None)()
        return results

    def predict_single_npy_array(
        self: Any,
        input_image: numpy.ndarray,
        image_properties: dict[str, Any],
        segmentation_previous_stage: numpy.ndarray | None = None,
        output_file_truncated: str | None = None,
        save_or_return_probabilities: bool = False,
    ) -> Any:
        if segmentation_previous_stage is not None or not _is_supported(self):
            rest = segmentation_previous_stage, output_file_truncated, save_or_return_probabilities
            return super().predict_single_npy_array(input_image, image_properties, *rest)  # type: ignore[misc]
        data, _, properties = _preprocessor(self).run_case_npy(
            input_image, None, dict(image_properties), *_managers(self)
        )
        return inference.Exporter(self, save_or_return_probabilities)(
            torch.from_numpy(data), properties, output_file_truncated
        )

    def predict_from_files_sequential(
        self: Any,
        list_of_lists_or_source_folder: Any,
        output_folder_or_list_of_truncated_output_files: Any,
        save_probabilities: bool = False,
        overwrite: bool = True,
        folder_with_segs_from_prev_stage: str | None = None,
    ) -> Any:
        arguments = (
            list_of_lists_or_source_folder,
            output_folder_or_list_of_truncated_output_files,
            save_probabilities,
            overwrite,
        )
        run = self.predict_from_files if _is_supported(self) else super().predict_from_files_sequential  # type: ignore[misc]
        return run(*arguments, folder_with_segs_from_prev_stage=folder_with_segs_from_prev_stage)

    def _internal_get_data_iterator_from_lists_of_filenames(
        self: Any, scans: Sequence[Sequence[str]], earlier: Any, outputs: Sequence[str] | None, processes: int
    ) -> Iterator[Any]:
        wants_workers = self.device.type != "cpu" and processes > 1 and len(scans) > 1  # a GPU outruns one thread
        if not _is_supported(self) or wants_workers:
            return super()._internal_get_data_iterator_from_lists_of_filenames(scans, earlier, outputs, processes)  # type: ignore[misc]
        return _read_ahead(self, scans, outputs or [None] * len(scans))


def _is_supported(predictor: Any) -> bool:
    try:
        plans.check_supported(predictor.plans_manager.plans, predictor.configuration_manager.configuration)
    except plans.Unsupported as reason:
        warnings.warn(f"voxboost leaves the export to nnU-Net: {reason}", RuntimeWarning, stacklevel=3)
        return False
    return True


def _managers(predictor: Any) -> tuple[Any, ...]:
    return predictor.plans_manager, predictor.configuration_manager, predictor.dataset_json


def _preprocessor(predictor: Any) -> Any:
    return predictor.configuration_manager.preprocessor_class(verbose=predictor.verbose_preprocessing)


def _read_ahead(predictor: Any, scans: Sequence[Sequence[str]], outputs: Sequence[str | None]) -> Iterator[Any]:
    """On a thread, since each of nnU-Net's worker processes takes longer to start than a scan does to read."""
    with ThreadPoolExecutor(1) as reader:
        read: Any = functools.partial(reader.submit, _preprocessor(predictor).run_case)
        upcoming = [read(scan, None, *_managers(predictor)) for scan in scans[:1]]
        for position, output in enumerate(outputs):
            upcoming += [read(scan, None, *_managers(predictor)) for scan in scans[position + 1 : position + 2]]
            data, _, properties = upcoming.pop(0).result()
            yield {"data": torch.from_numpy(data), "data_properties": properties, "ofile": output}


def _loaded(data: torch.Tensor | str) -> torch.Tensor:
    if not isinstance(data, str):
        return data
    array = numpy.load(data)
    Path(data).unlink()  # nnU-Net's workers hand large arrays over in files, for the reader to delete
    return torch.from_numpy(array)
