"""A call of MONAI's `sliding_window_inference`, answered with our blending where that gives the same."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from voxboost.core import devices, ledger, torch_graphs, torch_versions
from voxboost.core.settings import Settings
from voxboost.eager import watching
from voxboost.integrations import monai_tiling
from voxboost.ops import checks
from voxboost.pending import history
from voxboost.windows import blending
from voxboost.windows.ensemble import Ensemble, NotSegmentation, SavedInTraining
from voxboost.windows.tiling import Tiling

# With any other argument that is not at its default, MONAI's own loop runs.
_FOLLOWED = {*monai_tiling.ARGUMENTS, "buffer_steps", "buffer_dim"}


def blended(given: inspect.BoundArguments, slide: Callable[..., Any], settings: Settings) -> Any:
    """For a call of MONAI's `slide`. None leaves it to that, with the predictor that `given` has afterwards."""
    if torch.compiler.is_compiling() or not watching.is_torch_supported() or torch_versions.is_intercepted():
        return None
    if reason := monai_tiling.mismatch(slide):
        ledger.warn_once(f"leaves the sliding window to MONAI: {reason}")
        return None
    for name, value in given.arguments.items():
        if name not in _FOLLOWED and value is not given.signature.parameters[name].default:
            return None
    given.apply_defaults()
    call = SimpleNamespace(**{**dict.fromkeys(_FOLLOWED), **given.arguments})
    inputs = call.inputs
    if not _is_inference(inputs, call.predictor) or (tiling := _plain_tiling(call)) is None:
        return None
    if call.sw_batch_size != 1 and len(inputs) * tiling.windows > 1:  # a network may mix the windows of a batch
        return None
    window_device, device = (
        torch.empty(0, device=each or inputs.device).device for each in (call.sw_device, call.device)
    )
    # On a GPU, buffers state how much of its memory to use. On a CPU they change nothing, unless they are refused.
    if (call.buffer_steps or 0) > 0 and (devices.is_gpu(window_device) or not -3 <= call.buffer_dim < 3):
        return None
    try:
        ensemble = Ensemble([call.predictor], (inputs.shape[1], *tiling.weights.shape), settings, inputs.dtype)
    except SavedInTraining:
        return None
    if ensemble.device != window_device:
        return None
    blends_on_host = device.type == "cpu" or device != window_device  # `device` is how users keep sums off a card
    try:
        with _progress(len(inputs) * tiling.windows, call.progress) as progress:
            sweep = blending.Sweep(ensemble, tiling, progress=progress, blends_on_host=blends_on_host)
            volumes = inputs.as_subclass(torch.Tensor)
            results = [blending.all_logits(sweep, volume, inputs.dtype, device) for volume in volumes]
    except NotSegmentation as surprise:  # several results, or one of another size
        if not ensemble.feature_count:  # it was the first window, which must not run twice
            waiting, network = [surprise.result], call.predictor
            given.arguments["predictor"] = lambda window: waiting.pop() if waiting else network(window)
        return None
    ledger.note(ledger.ACCELERATED, "MONAI's sliding window")
    logits = torch.stack(results) if len(results) > 1 else results[0][None]
    return monai_tiling.like_inputs(logits, inputs, device)


def _is_inference(inputs: Any, network: Any) -> bool:
    if not isinstance(network, nn.Module) or not isinstance(inputs, torch.Tensor) or torch_graphs.is_compiled(network):
        return False
    is_training = any(getattr(each, "training", False) for each in network.modules())  # as for Monte Carlo dropout
    return not (is_training or history.needs_gradient(inputs, *network.parameters()))


def _plain_tiling(call: Any) -> Tiling | None:
    inputs, weights = call.inputs, call.roi_weight_map
    if inputs.dim() != 5 or inputs.numel() == 0 or inputs.dtype not in checks.DTYPES or call.padding_mode != "constant":
        return None
    if any(isinstance(each, (list, tuple)) and len(each) != 3 for each in (call.roi_size, call.overlap)):
        return None
    try:
        tiling = monai_tiling.tiling_of(call, inputs.shape[2:])
        overlaps = call.overlap if isinstance(call.overlap, (list, tuple)) else [call.overlap]
        fits = weights is None or weights.shape[-3:] == tiling.weights.shape
        return tiling if fits and all(0 <= share < 1 for share in overlaps) else None
    except Exception:  # MONAI takes these arguments in a way of its own, or raises its own error
        return None


@contextlib.contextmanager
def _progress(windows: int, is_shown: bool) -> Iterator[blending.Progress | None]:
    if not is_shown:
        yield None
        return
    from tqdm import tqdm  # which MONAI too needs only then

    with tqdm(total=windows) as bar:
        yield lambda *_: bar.update()
