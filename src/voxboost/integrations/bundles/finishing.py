"""Runs MONAI's own post-processing, and takes its result to integer labels on the scan's grid."""

import contextlib
import copy
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy
import torch
from monai import transforms
from monai.data import ImageWriter, MetaTensor
from monai.utils import get_equivalent_dtype

from voxboost.integrations.bundles import sampling, tracing
from voxboost.integrations.bundles.errors import blaming
from voxboost.integrations.bundles.numbering import Numbering
from voxboost.integrations.bundles.postprocessing import PREDICTION, Ending, is_inversion
from voxboost.integrations.bundles.preprocessing import Preprocessing
from voxboost.integrations.bundles.steps import stock_name
from voxboost.scans.scan import Scan
from voxboost.windows.probabilities import Probabilities

_SAME_PLACE = 1e-2  # voxels


class Finishing:
    """For one scan."""

    def __init__(
        self,
        path: Path,
        preprocessing: Preprocessing,
        ending: Ending,
        data: dict[str, Any],
        scan: Scan,
        orientation: str,
    ) -> None:
        """`path` is the config's, and `data` is what the pre-processing gave."""
        self._path, self._preprocessing, self._ending, self._data = path, preprocessing, ending, data
        self._shape, self._grid = scan.voxels.shape[1:], scan.grid.turned(orientation)
        self._turn, self._image = scan.grid.turning(orientation), data[preprocessing.image_key(data)]

    def view(self, array: numpy.ndarray) -> numpy.ndarray:
        """Of an array on the scan's grid, with the axes that MONAI gives the scan."""
        return self._turn(array).swapaxes(-1, -3)

    def on_network_grid(self, values: Any) -> MetaTensor:
        operations = copy.copy(self._image.applied_operations)
        values = torch.as_tensor(values).as_subclass(torch.Tensor)
        return MetaTensor(values, meta=copy.deepcopy(self._image.meta), applied_operations=operations)

    def on_scan_grid(self, values: torch.Tensor) -> MetaTensor:
        return MetaTensor(values, meta={**self._image.meta, "affine": torch.tensor(self._grid.affine)})

    def run(self, steps: Sequence[Any], outputs: dict[str, Any], is_inverted: bool = False) -> torch.Tensor:
        """Gives [channels, i, j, k] on the scan's grid."""
        data, key = {**self._data, **outputs}, self._ending.key
        outputs.clear()  # so that each step frees its input
        for step in steps:
            data, is_inverted = self._apply(step, data), is_inverted or is_inversion(step, key)
        with blaming(self._path, "its post-processing gives no volume"):
            result = data[key] if isinstance(data[key], torch.Tensor) else torch.as_tensor(data[key])
            result = result.reshape(-1, *result.shape[-3:]) if result.dim() != 4 else result
            if result.dim() != 4:
                raise ValueError(f"its shape is {list(result.shape)}")
        return self._returned(result, is_inverted).as_subclass(torch.Tensor)

    def _apply(self, step: Any, data: dict[str, Any]) -> dict[str, Any]:
        undone = self._preprocessing.invertible_steps
        inverts_ours = stock_name(step) == "Invertd" and step.transform is self._preprocessing.transform
        if inverts_ours and not undone and not any(step.post_func):
            return data  # MONAI would only warn
        is_plain = inverts_ours and all(stock_name(each) in tracing.KNOWN_STEPS for each in undone)
        with (
            self._preprocessing.lock,
            blaming(self._path, f"its post-processing {type(step).__name__} failed"),
            sampling.InSlabs() if is_plain else contextlib.nullcontext(),
        ):
            return transforms.apply_transform(step, data, lazy=False)

    def _returned(self, result: Any, is_inverted: bool) -> torch.Tensor:
        """To the scan's grid, if the bundle leaves that to its writer or to its user."""
        saver, grid = self._ending.saving and self._ending.saving.saver, self._grid
        if self._offset(result) < _SAME_PLACE:
            return result
        if isinstance(result, MetaTensor) and saver and saver.meta_kwargs["resample"]:
            options = {name: saver.meta_kwargs[name] for name in ("mode", "padding_mode", "dtype")}
            array = result.as_tensor().movedim(0, -1)
            moved, _ = ImageWriter.resample_if_needed(array, result.affine, grid.affine, grid.size, **options)
            return torch.as_tensor(moved).movedim(-1, 0)
        if not is_inverted and result.shape[1:] == self._image.shape[1:]:
            key = self._preprocessing.keys[0]
            inversion = transforms.Invertd(PREDICTION, self._preprocessing.transform, key, nearest_interp=True)
            result = self._apply(inversion, {**self._data, PREDICTION: self.on_network_grid(result)})[PREDICTION]
            is_inverted = True
        # A step that went through NumPy has lost the affine, but one that states another grid is believed.
        has_affine = isinstance(result, MetaTensor) and not numpy.array_equal(result.affine, numpy.eye(4))
        if result.shape[1:] != grid.size or (is_inverted and has_affine and self._offset(result) > 1):
            raise ValueError(f"{self._path}: its post-processing does not bring the labels back to the scan's grid")
        return result

    def _offset(self, result: torch.Tensor) -> float:
        """A bound on how many voxels it lies from the scan's grid."""
        if not isinstance(result, MetaTensor) or result.shape[1:] != self._grid.size or result.affine.shape != (4, 4):
            return numpy.inf
        change = numpy.linalg.solve(self._grid.affine, result.affine.numpy()) - numpy.eye(4)
        return float((numpy.abs(change) @ [*self._grid.size, 1]).max())

    def labels(self, result: torch.Tensor, numbering: Numbering | None) -> numpy.ndarray:
        """On the scan's grid. Without a `numbering`, the result is already one channel of labels."""
        values = self._chosen(result, numbering) if numbering else result[0].numpy()
        if values.dtype.kind == "f":
            saver = self._ending.saving and self._ending.saving.saver
            written = get_equivalent_dtype(saver.init_kwargs["output_dtype"], numpy.ndarray) if saver else None
            truncates = written is not None and numpy.dtype(written).kind in "iu"  # as MONAI's writer would
            values = values if truncates else numpy.rint(values, out=values)
        lowest, highest = values.min(), values.max()
        if not 0 <= lowest <= highest < 2**31:
            raise ValueError(f"{self._path}: it gives values from {lowest} to {highest}, which are not labels")
        labels = numpy.empty(self._shape, "uint8" if highest < 2**8 else "int16" if highest < 2**15 else "int32")
        self.view(labels)[...] = values
        return labels

    def _chosen(self, result: torch.Tensor, numbering: Numbering) -> numpy.ndarray:
        ending = self._ending
        if ending.gives_masks and (numbering.regions or len(result) > 1):
            return numbering.painted((result > 0.5).numpy())
        if len(result) > 1:
            if not ending.pick and not result.frac().any() and result.max() == 1 and (result.sum(0) > 1).any():
                raise ValueError(f"{self._path}: it gives masks that overlap, which one volume of labels cannot hold")
            return result.float().max(0).indices.numpy()
        if ending.pick or not result.is_floating_point() or not result.frac().any():
            return result[0].numpy()
        return (result[0] > (0.5 if are_probabilities(result) else 0)).numpy()

    def keep(self, probabilities: Probabilities, classes: int, channel: Callable[[int], Any], is_sigmoid: bool) -> None:
        """Takes each `channel` from the network's grid to the scan's, as the bundle takes its own result."""
        inversion = self._ending.inversion
        for number in range(classes):
            is_background = number == 0 and not is_sigmoid  # which is certain wherever a crop is undone
            values = torch.as_tensor(channel(number))[None]
            outputs = {self._ending.key: self.on_network_grid(1 - values if is_background else values.clone())}
            values = self.run([inversion] if inversion else [], outputs)[0]
            with probabilities.open(classes, self._shape, not is_sigmoid) as array:
                self.view(array)[number] = (1 - values if is_background else values).numpy()


def are_probabilities(scores: torch.Tensor) -> bool:
    """Blending may round one to just over 1."""
    lowest, highest = scores.aminmax()
    return bool(lowest >= 0 and highest <= 1.001)
