"""Runs the networks of an `nnUNetPredictor` through our sliding window and export, with its settings."""

import contextlib
import copy
import functools
import pickle
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy
import torch
from torch import nn

from voxboost.core import devices, files, ledger, torch_graphs, torch_private
from voxboost.core.messages import cause
from voxboost.integrations.nnunet import fallback, interface, plans
from voxboost.integrations.nnunet.labels import Labels
from voxboost.windows import blending, kept_replays, labelling
from voxboost.windows.ensemble import Ensemble
from voxboost.windows.folds import Folds
from voxboost.windows.probabilities import OnDisk, Probabilities
from voxboost.windows.tiling import Tiling, centred

_LIKENESS = ("shape", "dtype", "device")


class Labelled(NamedTuple):
    labels: numpy.ndarray
    probabilities: Any  # as `Probabilities`, if they are wanted
    scratch: contextlib.ExitStack  # removes the file that holds them


def logits(predictor: Any, volume: torch.Tensor) -> torch.Tensor:
    """Of the fold that is loaded, in float16 as nnU-Net gives them."""
    device = predictor.device if predictor.perform_everything_on_device else torch.device("cpu")
    with _sweeping(predictor, [_network(predictor)], None, volume) as sweep:
        result = blending.all_logits(sweep, volume, torch.float16, device)
    ledger.note(ledger.ACCELERATED, "nnU-Net's sliding window")
    if not fallback.is_finite(volume):
        fallback.warn(None, volume.shape, "the scan has NaN or infinite voxels")
    elif not fallback.is_finite(result):
        fallback.warn(None, volume.shape, "the network gave NaN or infinite logits")
    return result


class Exporter:
    """From preprocessed data to what nnU-Net's export would have written or returned."""

    def __init__(self, predictor: Any, with_probabilities: bool) -> None:
        self._predictor, self._with_probabilities = predictor, with_probabilities

    @functools.cached_property
    def _twins(self) -> list[nn.Module]:
        """A network for each fold, loaded once for all scans."""
        states, network = self._predictor.list_of_parameters or [], _network(self._predictor)
        twins = [_twin(network, state) for state in states[:-1]]
        if states:  # nnU-Net too leaves the last one loaded
            network.load_state_dict(states[-1])
        return [*twins, network]

    def _members(self) -> tuple[list[nn.Module], Folds | None]:
        """As in nnU-Net, a GPU holds one fold at a time, and a compiled network serves them all."""
        predictor, states = self._predictor, self._predictor.list_of_parameters
        if states and (devices.is_gpu(predictor.device) or torch_graphs.is_compiled(predictor.network)):
            network = _network(predictor)
            return [network], Folds(getattr(network, torch_private.UNCOMPILED, network), states)
        return self._twins, None

    def predict(
        self, volume: torch.Tensor, properties: dict[str, Any], output: str | None, is_compact: bool
    ) -> Callable[[], Any]:
        """Gives the step that writes or returns the result, which another thread may run.

        A cascade's volume `is_compact` if its last channel is the earlier stage's labels.
        """
        try:
            if not fallback.is_finite(volume):
                raise ValueError("it has NaN or infinite voxels")
            labelled = self._label(volume, properties, output, is_compact)
        except ValueError as error:
            reason = cause(error)
        else:
            if fallback.is_blank(volume[:-1] if is_compact else volume):
                fallback.warn(output, volume.shape, "all voxels of the scan are alike")
            return functools.partial(self._finish, labelled, properties, output)
        if is_compact:
            volume = blending.one_hot(volume, Labels.of(self._predictor.dataset_json).foreground)
        result = fallback.by_nnunet(self._predictor, volume, properties, output, self._with_probabilities, reason)
        return lambda: result

    @torch.inference_mode()
    def _label(
        self, volume: torch.Tensor, properties: dict[str, Any], output: str | None, is_compact: bool
    ) -> Labelled:
        predictor, configuration = self._predictor, self._predictor.configuration_manager
        order = predictor.plans_manager.transpose_forward
        spacing = [properties["spacing"][axis] for axis in order]
        placement = labelling.Placement(
            [properties["shape_before_cropping"][axis] for axis in predictor.plans_manager.transpose_backward],
            plans.transposing(order, [slice(*ends) for ends in properties["bbox_used_for_cropping"]]),
            plans.Resampling.of(configuration.configuration, "probabilities").nearest_axes(
                plans.target_spacing(configuration.configuration, spacing), spacing
            ),
        )
        known = Labels.of(predictor.dataset_json)
        probabilities = Probabilities() if self._with_probabilities else None
        with contextlib.ExitStack() as scratch, _sweeping(predictor, *self._members(), volume) as sweep:
            if probabilities and output is not None:
                probabilities = OnDisk(scratch.enter_context(files.scratch_beside(Path(output))))
            sweep = sweep._replace(earlier_labels=known.foreground if is_compact else ())
            labels = labelling.label(sweep, volume, placement, known.regions, probabilities)
            ledger.note(ledger.ACCELERATED, "nnU-Net's sliding window and export")
            labels = labels if labels.dtype == numpy.uint8 else labels.astype(numpy.uint16)
            return Labelled(labels, probabilities, scratch.pop_all())

    def _finish(self, labelled: Labelled, properties: dict[str, Any], output: str | None) -> Any:
        labels, probabilities, scratch = labelled
        if output is None:
            return (labels, probabilities.array) if probabilities else labels
        if probabilities:
            with scratch, files.replacing(Path(output + ".npz")) as partial:
                probabilities.write_npz(partial)
            with files.replacing(Path(output + ".pkl")) as partial:
                partial.write_bytes(pickle.dumps(properties))
        path = Path(output + self._predictor.dataset_json["file_ending"])
        writer = self._predictor.plans_manager.image_reader_writer_class()
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=path.parent) as folder:  # a writer may add side files
            writer.write_seg(labels, str(Path(folder, path.name)), properties)
            for file in sorted(Path(folder).iterdir(), key=lambda file: file.name == path.name):
                file.replace(path.with_name(file.name))
        return None


@contextlib.contextmanager
def _sweeping(
    predictor: Any, networks: Sequence[nn.Module], folds: Folds | None, volume: torch.Tensor
) -> Iterator[blending.Sweep]:
    from tqdm import tqdm

    tiling = _tiling(predictor, volume)
    mirror = predictor.allowed_mirroring_axes or () if predictor.use_mirroring else ()
    precision = torch.autocast("cuda") if predictor.device.type == "cuda" else contextlib.nullcontext()
    shape, settings = (len(volume), *predictor.configuration_manager.patch_size), predictor._voxboost_settings
    kept = kept_replays.borrowed(predictor, networks, (shape, tiling.weights.shape, settings))
    with precision, kept as replays, tqdm(total=tiling.windows, disable=not predictor.allow_tqdm) as bar:
        ensemble = Ensemble(networks, shape, settings, folds=folds, replays=replays)
        yield blending.Sweep(
            ensemble, tiling, mirror, lambda *_: bar.update(), blends_on_host=not predictor.perform_everything_on_device
        )


def _tiling(predictor: Any, volume: torch.Tensor) -> Tiling:
    """The windows lie where nnU-Net's own function puts them."""
    patch = predictor.configuration_manager.patch_size
    size = volume.shape[-len(patch) :]
    place = sys.modules[interface.PREDICTION].compute_steps_for_sliding_window
    steps = place(list(map(max, size, patch)), patch, predictor.tile_step_size)
    starts = [
        each if length > side else [centred(length, side)]
        for each, length, side in zip(steps, size, patch, strict=True)
    ]
    tiling = Tiling.even(volume.shape[1:], patch, 0, predictor.use_gaussian)
    return tiling._replace(starts=[tiling.starts[0], *starts][-3:])


def _network(predictor: Any) -> nn.Module:
    network: nn.Module = predictor.network
    return network.to(predictor.device).eval()


def _twin(network: nn.Module, state: Mapping[str, torch.Tensor]) -> nn.Module:
    """With another fold's weights. It uses the checkpoint's own tensors wherever they fit, and so takes no memory."""
    overwritten = {each.data_ptr() for each in network.parameters()}
    shared = {
        id(own): nn.Parameter(state[name], requires_grad=False)
        for name, own in network.named_parameters()
        if name in state
        and state[name].data_ptr() not in overwritten
        and all(getattr(own, each) == getattr(state[name], each) for each in _LIKENESS)
    }
    twin = copy.deepcopy(network, shared)
    twin.load_state_dict(state)
    return twin
