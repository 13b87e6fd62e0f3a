"""Puts our network, sliding window and export inside an `nnUNetPredictor`. Its preprocessing stays its own."""

import copy
import copyreg
import functools
import pickle
import tempfile
import warnings
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy
import torch
from torch import nn

from voxboost.core import files
from voxboost.integrations.nnunet import plans
from voxboost.modules import entrance as modules
from voxboost.volume import blending, labelling
from voxboost.volume.ensemble import Ensemble
from voxboost.volume.probabilities import Probabilities
from voxboost.volume.segment import prepare
from voxboost.volume.windows import Tiling


def accepts(thing: object) -> bool:
    return any(
        base.__name__ == "nnUNetPredictor" and base.__module__.startswith("nnunetv2.") for base in type(thing).__mro__
    )


def enter(predictor: Any, winograd: bool, channels_last: bool) -> Any:
    predictor.__class__ = _accelerated_class(leave(predictor).__class__)
    predictor._voxboost_options = winograd, channels_last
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
        tiling, mirror = _tiling(self, input_image), _mirror(self)
        device = self.device if self.perform_everything_on_device else torch.device("cpu")
        with _precision(self):
            ensemble = prepare([_network(self)], len(input_image), tiling, len(mirror))
            return blending.all_logits(blending.Sweep(ensemble, tiling, mirror), input_image, torch.float16, device)

    def predict_from_data_iterator(
        self: Any, data_iterator: Iterable[Any], save_probabilities: bool = False, *args: Any, **kwargs: Any
    ) -> list[Any]:
        if not _is_supported(self):
            return super().predict_from_data_iterator(data_iterator, save_probabilities, *args, **kwargs)  # type: ignore[misc]
        exporter = _Exporter(self, save_probabilities)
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
        return _Exporter(self, save_or_return_probabilities)(torch.from_numpy(data), properties, output_file_truncated)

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
        if not _is_supported(self) or (
            self.device.type != "cpu" and processes > 1 < len(scans)
        ):  # a GPU outruns one thread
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


def _tiling(predictor: Any, volume: torch.Tensor) -> Tiling:
    patch = predictor.configuration_manager.patch_size
    return Tiling.even(volume.shape[1:], patch, 1 - predictor.tile_step_size, predictor.use_gaussian)


def _mirror(predictor: Any) -> Sequence[int]:
    return predictor.allowed_mirroring_axes or () if predictor.use_mirroring else ()


def _precision(predictor: Any) -> Any:
    return torch.autocast("cuda") if predictor.device.type == "cuda" else torch.autocast("cpu", enabled=False)


def _network(predictor: Any, state: Any = None) -> nn.Module:
    """A copy, which may hold another fold's weights."""
    network = copy.deepcopy(getattr(predictor.network, "_orig_mod", predictor.network))
    if state is not None:
        network.load_state_dict(state)
    modules.enter(network, *predictor._voxboost_options)
    return network.to(predictor.device)


class _Exporter:
    """From preprocessed data to what nnU-Net's export would have written or returned."""

    def __init__(self, predictor: Any, with_probabilities: bool) -> None:
        self._predictor, self._with_probabilities = predictor, with_probabilities
        self._ensemble: Ensemble | None = None

    def __call__(self, volume: torch.Tensor, properties: dict[str, Any], output: str | None) -> Any:
        probabilities = Probabilities() if self._with_probabilities else None
        labels = self._label(volume, properties, probabilities)
        labels = labels if labels.dtype == numpy.uint8 else labels.astype(numpy.uint16)
        if output is None:
            return (labels, probabilities.array) if probabilities else labels
        if probabilities:
            with files.replacing(Path(output + ".npz")) as partial:
                numpy.savez_compressed(partial, probabilities=probabilities.array)
            with files.replacing(Path(output + ".pkl")) as partial:
                partial.write_bytes(pickle.dumps(properties))
        path = Path(output + self._predictor.dataset_json["file_ending"])
        writer = self._predictor.plans_manager.image_reader_writer_class()
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=path.parent) as folder:  # a writer may add side files
            writer.write_seg(labels, str(Path(folder, path.name)), properties)
            for file in sorted(Path(folder).iterdir(), key=lambda file: file.name == path.name):
                file.replace(path.with_name(file.name))
        return None

    def _label(self, volume: torch.Tensor, properties: dict[str, Any], probabilities: Probabilities | None) -> Any:
        from tqdm import tqdm

        predictor, configuration = self._predictor, self._predictor.configuration_manager
        order = predictor.plans_manager.transpose_forward
        tiling = _tiling(predictor, volume)
        mirror = _mirror(predictor)
        spacing = [properties["spacing"][axis] for axis in order]
        placement = labelling.Placement(
            [properties["shape_before_cropping"][axis] for axis in predictor.plans_manager.transpose_backward],
            plans.transposing(order, [slice(*ends) for ends in properties["bbox_used_for_cropping"]]),
            plans.Resampling.of(configuration.configuration, "probabilities").nearest_axes(
                configuration.spacing, spacing
            ),
        )
        with _precision(predictor), tqdm(total=tiling.windows, disable=not predictor.allow_tqdm) as bar:
            if self._ensemble is None:
                networks = [_network(predictor, state) for state in predictor.list_of_parameters or [None]]
                self._ensemble = prepare(networks, len(volume), tiling, len(mirror))
            sweep = blending.Sweep(self._ensemble, tiling, mirror, lambda *_: bar.update())
            return labelling.label(
                sweep, volume, placement, plans.Labels.of(predictor.dataset_json).regions, probabilities
            )
