"""A stand-in for MONAI's `SlidingWindowInferer`."""

from typing import Any

import torch
from monai import inferers
from monai.data.utils import compute_importance_map, dense_patch_slices
from monai.utils import convert_to_dst_type, ensure_tuple_rep, fall_back_tuple
from torch import nn
from tqdm import tqdm

from voxboost.core import torch_versions
from voxboost.core.settings import Settings
from voxboost.eager import watching
from voxboost.ops import checks
from voxboost.pending import history
from voxboost.windows import blending
from voxboost.windows.ensemble import Ensemble, NotSegmentation, ready, settings_of
from voxboost.windows.tiling import Tiling, centred


class SlidingWindowInferer(inferers.SlidingWindowInferer):
    """MONAI's arguments, windows and results. It accelerates the network, and leaves unusual calls to MONAI's loop."""

    def __call__(self, inputs: torch.Tensor, network: Any, *args: Any, **kwargs: Any) -> Any:
        if args or kwargs or not self._is_plain(inputs, network):
            return self._in_monais_loop(inputs, network, *args, **kwargs)
        tiling = self._tiling(inputs.shape[2:])
        if self.sw_batch_size > 1 and len(inputs) * tiling.windows > 1:  # a network may mix the windows of a batch
            result = self._in_monais_loop(inputs, network)
            return result.contiguous() if isinstance(result, torch.Tensor) else result
        ensemble = Ensemble([network], (inputs.shape[1], *tiling.weights.shape), only_logits=True)
        is_large = self.cpu_thresh is not None and inputs.shape[2:].numel() > self.cpu_thresh
        device = self.device or ("cpu" if is_large else inputs.device)
        try:
            with tqdm(total=len(inputs) * tiling.windows, disable=not self.progress) as bar:
                sweep = blending.Sweep(ensemble, tiling, progress=lambda *_: bar.update())
                volumes = inputs.as_subclass(torch.Tensor)
                results = [blending.all_logits(sweep, volume, inputs.dtype, torch.device(device)) for volume in volumes]
        except NotSegmentation:  # several results, or one of another size
            return self._in_monais_loop(inputs, network)
        logits = torch.stack(results) if len(results) > 1 else results[0][None]
        return convert_to_dst_type(logits, inputs, device=device)[0]

    def _in_monais_loop(self, inputs: Any, network: Any, *args: Any, **kwargs: Any) -> Any:
        runnable, owner = ready(network), getattr(network, "__self__", network)
        settings = settings_of(owner) if isinstance(owner, nn.Module) else Settings()
        return super().__call__(inputs, lambda *a, **k: watching.call(runnable, a, k, settings), *args, **kwargs)

    def _is_plain(self, inputs: Any, network: Any) -> bool:
        if not isinstance(network, nn.Module) or not isinstance(inputs, torch.Tensor) or self.with_coord:
            return False
        is_training = any(
            getattr(module, "training", False) for module in network.modules()
        )  # as for Monte Carlo dropout
        is_inference = not is_training and not history.needs_gradient(inputs, *network.parameters())
        is_volume = inputs.dim() == 5 and inputs.numel() > 0 and inputs.dtype in checks.DTYPES
        is_valid = all(0 <= share < 1 for share in ensure_tuple_rep(self.overlap, 3)) if is_volume else False
        return is_inference and is_valid and self.padding_mode == "constant" and not torch_versions.is_intercepted()

    def _tiling(self, size: torch.Size) -> Tiling:
        patch = fall_back_tuple(self.roi_size, size)
        steps = [
            max(int(side * (1 - share)), 1)
            for side, share in zip(patch, ensure_tuple_rep(self.overlap, 3), strict=True)
        ]
        starts = [
            [window.start for (window,) in dense_patch_slices([length], [side], [step])]
            if length > side
            else [centred(length, side)]
            for length, side, step in zip(size, patch, steps, strict=True)
        ]
        weights = self.roi_weight_map
        weights = compute_importance_map(patch, self.mode, self.sigma_scale) if weights is None else weights
        return Tiling([list(map(int, each)) for each in starts], weights.reshape(patch).float(), self.cval)
