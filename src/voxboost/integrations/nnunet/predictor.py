"""Puts our network, sliding window and export inside an `nnUNetPredictor`. What we do not know stays its own."""

import contextlib
import copyreg
import functools
import inspect
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

import numpy
import torch

from voxboost.core import devices, ledger, torch_graphs
from voxboost.core.messages import cause
from voxboost.core.settings import Settings
from voxboost.eager import watching
from voxboost.integrations.arguments import bound_arguments
from voxboost.integrations.nnunet import inference, interface, plans, preparation
from voxboost.modules import entrance as modules
from voxboost.windows import kept_replays


def accepts(thing: object) -> bool:
    return any(
        base.__name__ == "nnUNetPredictor" and base.__module__.startswith("nnunetv2.") for base in type(thing).__mro__
    )


def enter(predictor: Any, settings: Settings) -> Any:
    predictor.__class__ = _accelerated_class(leave(predictor).__class__, settings)
    return predictor


def leave(predictor: Any) -> Any:
    if isinstance(predictor, _Accelerated):
        predictor.__class__ = _stock_class(predictor)
        kept_replays.release(predictor)
    return predictor


@functools.cache
def _accelerated_class(stock: type, settings: Settings) -> type:
    namespace = {"__module__": stock.__module__, "_voxboost_stock": stock, "_voxboost_settings": settings}
    return type(stock.__name__, (_Accelerated, stock), namespace)


def _stock_class(predictor: Any) -> Any:
    return predictor._voxboost_stock


def mismatches(predictor: Any) -> list[str | None]:
    """For each of its methods that we replace, why it would run its own, or None."""
    replacements = {name: each for name, each in vars(_Accelerated).items() if isinstance(each, _Replacement)}
    return [each.mismatch(predictor) for name, each in replacements.items() if hasattr(predictor, name)]


class _Replacement:
    """Ours for one of the predictor's methods, under that one's signature, which tools look at.

    Ours takes the predictor and then the arguments that it knows, by their names. If it is given any other, or if
    `check` raises, the predictor's own method runs.
    """

    def __init__(self, ours: Callable[..., Any], check: Callable[[Any], None]) -> None:
        self._ours, self._check = ours, check
        self._known = list(inspect.signature(ours).parameters)[1:]

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, predictor: Any, owner: Any) -> Any:
        stock = getattr(owner._voxboost_stock, self._name, None)
        if stock is None:
            raise AttributeError(f"{owner.__name__!r} object has no attribute {self._name!r}")

        @functools.wraps(stock)
        def method(predictor: Any, /, *args: Any, **kwargs: Any) -> Any:
            given = bound_arguments(stock, (predictor, *args), kwargs)
            if given is None or (not predictor._voxboost_settings.gpu and _is_on_gpu(predictor)):
                return stock(predictor, *args, **kwargs)
            if not watching.is_torch_supported():
                return stock(predictor, *args, **kwargs)
            if not (reason := self.mismatch(predictor)):
                try:
                    return self._ours(predictor, *self._arguments(given))
                except plans.Unsupported as refusal:
                    reason = str(refusal)
            ledger.warn_once(f"leaves some steps to nnU-Net: {reason}")
            with _network_accelerated(predictor):
                return stock(predictor, *args, **kwargs)

        return method if predictor is None else method.__get__(predictor)

    def mismatch(self, predictor: Any) -> str | None:
        try:
            interface.check_code(predictor, self._name)
            self._check(predictor)
        except Exception as error:  # in a version that we have not seen, any name may be gone or be something else
            return cause(error) if isinstance(error, plans.Unsupported) else f"{type(error).__name__}: {cause(error)}"
        return None

    def _arguments(self, given: inspect.BoundArguments) -> list[Any]:
        for name, value in list(given.arguments.items())[1:]:
            if name not in self._known and value != given.signature.parameters[name].default:
                raise plans.Unsupported(f"voxboost does not know the option {name}")
        given.apply_defaults()
        return [given.arguments[name] for name in self._known]


def _is_on_gpu(predictor: Any) -> bool:
    device = getattr(predictor, "device", None)
    return isinstance(device, torch.device) and devices.is_gpu(device)


def _network_accelerated(predictor: Any) -> contextlib.AbstractContextManager[None]:
    network = getattr(predictor, "network", None)
    if not isinstance(network, torch.nn.Module) or torch_graphs.is_compiled(network):
        return contextlib.nullcontext()
    return modules.entered_for_now(network, predictor._voxboost_settings)


def _logits(predictor: Any, input_image: torch.Tensor) -> torch.Tensor:
    if not isinstance(input_image, torch.Tensor) or input_image.dim() != 4:
        raise plans.Unsupported("the image is not a tensor of four axes")
    return inference.logits(predictor, input_image)


def _from_iterator(
    predictor: Any, data_iterator: Iterable[Any], save_probabilities: bool, num_processes_segmentation_export: int
) -> list[Any]:
    """One thread compresses a result while the next is computed, in place of the export processes."""
    exporter, results = inference.Exporter(predictor, save_probabilities), []
    with ThreadPoolExecutor(1) as writer:
        for item in data_iterator:
            volume, properties, output = _volume_of(item), item["data_properties"], item["ofile"]
            name = f"image of shape {volume.shape}" if output is None else os.path.basename(output)
            print(f"\nPredicting {name}:")  # as nnU-Net does, since programs follow its progress by these lines
            results.append(writer.submit(exporter.predict(volume, properties, output, is_compact="compact" in item)))
            wait(results[-2:-1])  # as in nnU-Net, a failed write is raised only after the other scans
            print(f"done with {name}")
    getattr(data_iterator, "_finish", lambda: None)()
    return [each.result() for each in results]


def _from_array(
    predictor: Any,
    input_image: numpy.ndarray,
    image_properties: dict[str, Any],
    segmentation_previous_stage: numpy.ndarray | None,
    output_file_truncated: str | None,
    save_or_return_probabilities: bool,
) -> Any:
    exporter = inference.Exporter(predictor, save_or_return_probabilities)
    item = preparation.of_array(predictor, input_image, segmentation_previous_stage, image_properties)
    return exporter.predict(_volume_of(item), item["data_properties"], output_file_truncated, "compact" in item)()


def _in_sequence(
    predictor: Any,
    list_of_lists_or_source_folder: Any,
    output_folder_or_list_of_truncated_output_files: Any,
    save_probabilities: bool,
    overwrite: bool,
    folder_with_segs_from_prev_stage: str | None,
) -> Any:
    outputs = output_folder_or_list_of_truncated_output_files
    if isinstance(outputs, list):  # only this method of nnU-Net's takes names without a folder
        outputs = [os.path.join(os.curdir, each) for each in outputs]
    results = predictor.predict_from_files(
        *(list_of_lists_or_source_folder, outputs, save_probabilities, overwrite),
        num_processes_preprocessing=1,
        folder_with_segs_from_prev_stage=folder_with_segs_from_prev_stage,
    )
    return results and [each for each in results if each is not None]


def _read_files(
    predictor: Any,
    input_list_of_lists: Sequence[Sequence[str]],
    seg_from_prev_stage_files: Sequence[str | None] | None,
    output_filenames_truncated: Sequence[str] | None,
    num_processes: int,
) -> Iterator[Any]:
    scans, earlier, outputs = input_list_of_lists, seg_from_prev_stage_files, output_filenames_truncated
    wants_workers = predictor.device.type != "cpu" and num_processes > 1 and len(scans) > 1  # a GPU outruns one thread
    if wants_workers:
        stock = _stock_class(predictor)._internal_get_data_iterator_from_lists_of_filenames
        return stock(predictor, scans, earlier, outputs, num_processes)
    pairs = list(zip(scans, earlier or [None] * len(scans), strict=True))
    return _read_ahead(lambda pair: preparation.of_files(predictor, *pair), pairs, outputs)


def _read_arrays(
    predictor: Any,
    image_or_list_of_images: Any,
    segs_from_prev_stage_or_list_of_segs_from_prev_stage: Any,
    properties_or_list_of_properties: Any,
    truncated_ofname: Any,
    num_processes: int,
) -> Iterator[Any]:
    images, earlier = _listed(image_or_list_of_images), segs_from_prev_stage_or_list_of_segs_from_prev_stage
    earlier = [None] * len(images) if earlier is None else _listed(earlier)
    scans = list(zip(images, earlier, _listed(properties_or_list_of_properties), strict=False))
    outputs = truncated_ofname and _listed(truncated_ofname)
    return _read_ahead(lambda scan: preparation.of_array(predictor, scan[0], scan[1], dict(scan[2])), scans, outputs)


def _listed(one_or_list: Any) -> list[Any]:
    return list(one_or_list) if isinstance(one_or_list, (list, tuple)) else [one_or_list]


def _read_ahead(prepare: Callable[[Any], Any], scans: Sequence[Any], outputs: Sequence[str] | None) -> Iterator[Any]:
    """On a thread, since each of nnU-Net's worker processes takes longer to start than a scan does to read."""
    with ThreadPoolExecutor(1) as reader:
        upcoming = [reader.submit(prepare, scan) for scan in scans[:1]]
        for position in range(len(scans)):
            upcoming += [reader.submit(prepare, scan) for scan in scans[position + 1 : position + 2]]
            item = upcoming.pop(0).result()
            item["ofile"] = outputs[position] if outputs else None
            yield item


def _volume_of(item: dict[str, Any]) -> torch.Tensor:
    data = item["compact" if "compact" in item else "data"]
    if not isinstance(data, str):
        return data
    array = numpy.load(data)
    Path(data).unlink()  # nnU-Net's workers hand large arrays over in files, for the reader to delete
    return torch.from_numpy(array)


class _Accelerated:
    """It reads the predictor's attributes on every call, so it may be entered before it is initialised."""

    predict_sliding_window_return_logits = _Replacement(_logits, interface.check_windows)
    predict_from_data_iterator = _Replacement(_from_iterator, interface.check_export)
    predict_single_npy_array = _Replacement(_from_array, interface.check_one_array)
    predict_from_files_sequential = _Replacement(_in_sequence, interface.check_sequence)
    _internal_get_data_iterator_from_lists_of_filenames = _Replacement(_read_files, interface.check_files)
    get_data_iterator_from_raw_npy_data = _Replacement(_read_arrays, interface.check_arrays)

    def __reduce__(self) -> Any:
        """A pickle holds the stock predictor, and so never depends on our private names."""
        return copyreg._reconstructor, (_stock_class(self), object, None), vars(self)  # type: ignore[attr-defined]
