"""How sure a network is of the voxels that it labels."""

import math
from collections.abc import Iterable, Sequence

import torch

_MOST_VALUES = 1 << 23  # that are looked at in one scan


class Confidence:
    """Adds up the entropy of the foreground's probabilities, a few planes at a time."""

    def __init__(self) -> None:
        self._parts: list[torch.Tensor] = []  # they stay on the network's device, so that nothing waits for it

    def add(self, scores: torch.Tensor, is_sigmoid: bool, are_probabilities: bool = False, voxels: int = 0) -> None:
        """`scores` are [planes, rows, columns, classes], of a scan of that many `voxels` if they are only a part."""
        classes = scores.shape[-1]
        step = math.ceil(math.sqrt(max(voxels * classes, scores.numel()) / _MOST_VALUES))
        rows, columns = (slice(min(step, length) // 2, None, step) for length in scores.shape[1:3])
        # With the classes first, each sum over them is vectorised however few they are.
        values = scores[:, rows, columns].movedim(-1, 0).float().contiguous()
        if not are_probabilities:
            values = values.sigmoid() if is_sigmoid else values.softmax(0)
        if is_sigmoid:
            is_foreground, values = values.amax(0) > 0.5, torch.cat([values, 1 - values])
        else:
            is_foreground = values.amax(0) > values[0]
        entropy = -values.clamp_min(torch.finfo().tiny).log_().mul_(values).sum(0)
        self._parts.append(torch.stack([(entropy * is_foreground).sum(), is_foreground.sum()]))

    @classmethod
    def joined(cls, totals: Iterable[Sequence[float]]) -> "Confidence":
        """Of a volume, from the `totals` of its parts."""
        whole = cls()
        whole._parts = [torch.tensor(each, dtype=torch.float64) for each in totals]
        return whole

    def totals(self) -> list[float]:
        """The entropy, and the voxels that it is summed over."""
        return sum((each.cpu().double() for each in self._parts), torch.zeros(2, dtype=torch.float64)).tolist()

    @property
    def voxels(self) -> int:
        """Of the foreground, among those that were looked at."""
        return round(self.totals()[1])

    @property
    def entropy(self) -> float | None:
        """The mean, in nats. None if no foreground was seen."""
        total, count = self.totals()
        return max(total / count, 0) if count else None

    @property
    def figure(self) -> float | None:
        """From 0 to 1. It is 0.5 if each voxel is a toss between two classes."""
        return None if (entropy := self.entropy) is None else math.exp(-entropy)
