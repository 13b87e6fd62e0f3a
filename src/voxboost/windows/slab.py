"""The planes that windows may still add to."""

from collections.abc import Iterator, Sequence

import torch

from voxboost.plan import allocation

Box = Sequence[slice]


class OpenSlab:
    """Weighted sums for a fixed number of planes, in a ring. A failed allocation leaves it as it was."""

    def __init__(self, size: Sequence[int], bell: torch.Tensor, planes: int) -> None:
        """`bell` has each voxel's weight in a patch. The slab starts on its device."""
        self._bell, self._weights = bell, bell.new_zeros(min(planes, size[0]), *size[1:])
        self.sums = bell.new_zeros(*self._weights.shape, 0)

    def move_to_host(self) -> None:
        self._bell, self._weights, self.sums = (each.cpu() for each in (self._bell, self._weights, self.sums))

    def make_room(self, features: int) -> None:
        if features > (known := self.sums.shape[-1]):
            before, self.sums = self.sums, allocation.beside(self.sums, (*self._weights.shape, features)).zero_()
            self.sums[..., :known] = before

    def _runs(self, start: int, stop: int, longest: int) -> Iterator[tuple[slice, slice]]:
        """Neighbouring planes, counted in the ring and from `start`."""
        at, planes = start, len(self.sums)
        while at < stop:
            length = min(stop - at, planes - at % planes, longest)
            yield slice(at % planes, at % planes + length), slice(at - start, at - start + length)
            at += length

    def add(self, target: Box, inside: Box, first: int, values: torch.Tensor, share: float) -> None:
        """The part `inside` of a patch's values goes to `target`, from the feature `first` on."""
        values, weights = values[tuple(inside)].to(self.sums.device), self._bell[tuple(inside)]
        for ring, own in self._runs(target[0].start, target[0].stop, len(self.sums)):
            sums = self.sums[ring, target[1], target[2], first : first + values.shape[-1]]
            sums.addcmul_(values[own], weights[own, :, :, None], value=share)

    def add_weights(self, target: Box, inside: Box) -> None:
        weights = self._bell[tuple(inside)]
        for ring, own in self._runs(target[0].start, target[0].stop, len(self.sums)):
            self._weights[ring, target[1], target[2]].add_(weights[own])

    def take(self, start: int, stop: int, at_once: int) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """The sums and the weights of these planes, whose places are then free."""
        for ring, _ in self._runs(start, stop, at_once):
            yield self.sums[ring], self._weights[ring, :, :, None]
            self.sums[ring].zero_()
            self._weights[ring].zero_()
