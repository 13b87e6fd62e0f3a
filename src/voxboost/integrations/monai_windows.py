"""A call of MONAI's `sliding_window_inference`, answered with our blending where that gives the same."""

import inspect
from types import SimpleNamespace
from typing import Any

import torch
from monai.data.utils import compute_importance_map, dense_patch_slices
from monai.utils import convert_to_dst_type, ensure_tuple, ensure_tuple_rep, fall_back_tuple
from torch import nn
from tqdm import tqdm

from voxboost.core import devices, ledger, torch_graphs, torch_versions
from voxboost.core.settings import Settings
from voxboost.ops import checks
from voxboost.pending import history
from voxboost.windows import blending
from voxboost.windows.ensemble import Ensemble, NotSegmentation, SavedInTraining
from voxboost.windows.tiling import Tiling, centred

# With any other argument that is not at its default, MONAI's own loop runs.
_FOLLOWED = {
    *("inputs", "roi_size", "sw_batch_size", "predictor", "overlap", "mode", "sigma_scale", "padding_mode", "cval"),
    *("sw_device", "device", "progress", "roi_weight_map", "buffer_steps", "buffer_dim"),
}


def blended(given: inspect.BoundArguments, settings: Settings) -> Any:
    """None for a call that is left to MONAI, which must then get the predictor that `given` has afterwards."""
    for name, value in given.arguments.items():
        if name not in _FOLLOWED and value is not given.signature.parameters[name].default:
            return None
    given.apply_defaults()
    call = SimpleNamespace(**{**dict.fromkeys(_FOLLOWED), **given.arguments})
    inputs = call.inputs
    if not _is_inference(inputs, call.predictor) or not _is_plain(call):
        return None
    tiling = tiling_of(call, inputs.shape[2:])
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
        with tqdm(total=len(inputs) * tiling.windows, disable=not call.progress) as bar:
            sweep = blending.Sweep(ensemble, tiling, progress=lambda *_: bar.update(), blends_on_host=blends_on_host)
            volumes = inputs.as_subclass(torch.Tensor)
            results = [blending.all_logits(sweep, volume, inputs.dtype, device) for volume in volumes]
    except NotSegmentation as surprise:  # several results, or one of another size
        if not ensemble.feature_count:  # it was the first window, which must not run twice
            waiting, network = [surprise.result], call.predictor
            given.arguments["predictor"] = lambda window: waiting.pop() if waiting else network(window)
        return None
    ledger.note(ledger.ACCELERATED, "MONAI's sliding window")
    logits = torch.stack(results) if len(results) > 1 else results[0][None]
    return convert_to_dst_type(logits, inputs, device=device)[0]


def _is_inference(inputs: Any, network: Any) -> bool:
    if not isinstance(network, nn.Module) or not isinstance(inputs, torch.Tensor) or torch_graphs.is_compiled(network):
        return False
    is_training = any(getattr(each, "training", False) for each in network.modules())  # as for Monte Carlo dropout
    return not (is_training or history.needs_gradient(inputs, *network.parameters()) or torch_versions.is_intercepted())


def _is_plain(call: Any) -> bool:
    inputs, weights = call.inputs, call.roi_weight_map
    if inputs.dim() != 5 or inputs.numel() == 0 or inputs.dtype not in checks.DTYPES:
        return False
    if any(isinstance(each, (list, tuple)) and len(each) != 3 for each in (call.roi_size, call.overlap)):
        return False
    fits = weights is None or weights.shape[-3:] == fall_back_tuple(call.roi_size, inputs.shape[2:])
    return fits and call.padding_mode == "constant" and all(0 <= share < 1 for share in ensure_tuple(call.overlap))


def tiling_of(call: Any, size: torch.Size) -> Tiling:
    """`call` has the arguments of `sliding_window_inference`."""
    patch = fall_back_tuple(call.roi_size, size)
    overlaps = ensure_tuple_rep(call.overlap, 3)
    steps = [max(int(side * (1 - share)), 1) for side, share in zip(patch, overlaps, strict=True)]
    starts = [
        [window.start for (window,) in dense_patch_slices([length], [side], [step])]
        if length > side
        else [centred(length, side)]
        for length, side, step in zip(size, patch, steps, strict=True)
    ]
    weights = call.roi_weight_map
    weights = compute_importance_map(patch, call.mode, call.sigma_scale) if weights is None else weights
    return Tiling([list(map(int, each)) for each in starts], weights.reshape(patch).float(), call.cval)
