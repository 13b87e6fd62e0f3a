"""Replaces values that have Winograd's noise by stock's. They differ so little that autograd is not told."""

import torch

from voxboost.core import recorder
from voxboost.core.geometry import dense_strides
from voxboost.eager import lineage
from voxboost.eager.lineage import Lost, Result, View
from voxboost.pending import computing, placeholders

# By how much of the largest value the noise may move any one. A write that nobody saw would differ by more.
_TOLERANCE, _HALF_TOLERANCE = 3e-4, 5e-2
_LEAST_SCALE = 0.1  # differences of equal values may be nothing but noise


def with_stocks_values(storages: dict[Result, torch.UntypedStorage], is_half: bool) -> None:
    """Raises a `RuntimeError` where it cannot, and leaves that storage as it is."""
    tolerance = _HALF_TOLERANCE if is_half else _TOLERANCE
    with placeholders.current.holdings.lock, recorder.step("ties"):
        recorder.note_fallback("computed again, to keep equal values equal; later calls use direct convolution")
        lineage.recompute(storages, lambda result, exact: _overwrite(storages[result], result, exact, tolerance))


def _overwrite(storage: torch.UntypedStorage, result: Result, exact: torch.UntypedStorage, tolerance: float) -> None:
    cell = placeholders.cell_in(storage)
    with torch.inference_mode(bool(cell and cell.is_inference)), torch.no_grad():
        if cell:
            ours = computing.compute(cell.value)
            view = View(ours.dtype, 0, ours.shape, dense_strides(ours.shape, cell.channels_first))
        else:
            view = View.of_all(storage, result.view.dtype)
            ours = view.on(storage)
        if storage.nbytes() != exact.nbytes() or not _are_near(ours, view.on(exact), tolerance):
            raise Lost("something that voxboost cannot watch has changed one of its tensors")
        ours.data.copy_(view.on(exact))


def _are_near(ours: torch.Tensor, exact: torch.Tensor, tolerance: float) -> bool:
    ours, exact = (each.float().nan_to_num(0, 0, 0) for each in (ours, exact))
    return not ours.numel() or bool((ours - exact).abs().max() <= tolerance * exact.abs().max().clamp_min(_LEAST_SCALE))
