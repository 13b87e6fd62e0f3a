"""Says how much work `voxboost segment` has before it."""

import math
from collections.abc import Iterator, Sequence

from torch import nn

from voxboost.core import kinds
from voxboost.core.messages import counted, duration
from voxboost.graph import entrance as graphs
from voxboost.plan import threads
from voxboost.scans.prediction import Stage

# From nnU-Nets and MONAI's networks on two Zen 3 cores.
_PRODUCTS_PER_SECOND = {2: 90e9, 3: 130e9}  # on one thread, by the network's rank
_SECONDS_PER_VOXEL = 1e-7  # on one thread, for all else
_SECONDS_PER_PASS = 0.02
_SCALING = 0.8  # the power of the thread count by which speed grows
_HALF_GAIN = 1.3


def lines(name: str, stages: Sequence[Stage], scans: int, device: str, precision: str) -> Iterator[str]:
    """From the first scan, since the others have not been read."""
    seconds = 0.0
    for recipe, _, tiling, _ in stages:
        counts = {"fold": len(recipe.models), "reflection": 2 ** len(recipe.mirror), "window": tiling.windows}
        passes, voxels = math.prod(counts.values()), tiling.weights.numel()
        whose = f", {recipe.title}" if len(stages) > 1 else ""
        factors = " × ".join(counted(count, noun) for noun, count in counts.items())
        yield f"Plan for {name}{whose}: {factors} = {counted(passes, 'pass')}"
        rank = len(recipe.patch)
        on_one = voxels * (
            _products_per_voxel(recipe.models[0], rank) / _PRODUCTS_PER_SECOND[rank] + _SECONDS_PER_VOXEL
        )
        seconds += passes * (
            on_one / threads.count() ** _SCALING / (_HALF_GAIN if precision == "half" else 1) + _SECONDS_PER_PASS
        )
    if device == "cpu":
        together = f", and {duration(seconds * scans)} for all {scans:,} if they are alike" if scans > 1 else ""
        yield f"Expect roughly {duration(seconds)} in the network{together}."


def _products_per_voxel(model: nn.Module, rank: int) -> float:
    """Without running it. In a U-Net, twice the channels mean half the voxels along each axis."""
    weights = [each for each in kinds.weights(graphs.leave(model)) if each.dim() == rank + 2]
    return sum(each.numel() * min(len(weights[0]) / len(each), 1) ** rank for each in weights)
