"""Runs the networks of an `nnUNetPredictor` through our sliding window and export, with its settings."""

import copy
import pickle
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy
import torch
from torch import nn

from voxboost.core import files
from voxboost.core.settings import Settings
from voxboost.integrations.nnunet import plans
from voxboost.modules import entrance as modules
from voxboost.windows import blending, labelling
from voxboost.windows.ensemble import Ensemble
from voxboost.windows.probabilities import Probabilities
from voxboost.windows.tiling import Tiling


def logits(predictor: Any, volume: torch.Tensor) -> torch.Tensor:
    """Of the fold that is loaded, in float16 as nnU-Net gives them."""
    tiling, mirror = _tiling(predictor, volume), _mirror(predictor)
    device = predictor.device if predictor.perform_everything_on_device else torch.device("cpu")
    with _precision(predictor):
        ensemble = Ensemble([_network(predictor)], (len(volume), *tiling.weights.shape))
        return blending.all_logits(blending.Sweep(ensemble, tiling, mirror), volume, torch.float16, device)


class Exporter:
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
        tiling, mirror = _tiling(predictor, volume), _mirror(predictor)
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
                self._ensemble = Ensemble(networks, (len(volume), *tiling.weights.shape))
            sweep = blending.Sweep(self._ensemble, tiling, mirror, lambda *_: bar.update())
            return labelling.label(
                sweep, volume, placement, plans.Labels.of(predictor.dataset_json).regions, probabilities
            )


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
    modules.enter(network, Settings(*predictor._voxboost_options))
    return network.to(predictor.device).eval()
