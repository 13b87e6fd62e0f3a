"""How a node keeps an operand: as sources that are saved anyway, from which one cheap pass gives it again."""

from collections.abc import Sequence
from typing import Any

import torch

from voxboost.core import torch_versions
from voxboost.core.fusion import Source
from voxboost.core.geometry import viewed
from voxboost.cpu import sources as combinations
from voxboost.ir import reading
from voxboost.pending import computing, history, placeholders
from voxboost.pending.lazy import Lazy
from voxboost.pending.placeholders import Exposure


class Kept:
    def __init__(self, link: torch.Tensor, exposure: Exposure, sources: Sequence[Source]) -> None:
        self.exposure = exposure
        self._activations = [source.activation._replace(slopes=None) for source in sources]
        self._link = link if torch_versions.saved_tensors_are_hooked() else None  # hooks would copy it for nothing
        parts = [part for source in sources for part in (source.volume, source.affine, source.activation.slopes)]
        self._tensors = [link if self._link is None else None, *parts]

    @classmethod
    def of(cls, x: torch.Tensor, link: torch.Tensor, value: Lazy | None, in_parts: bool = False) -> "Kept":
        """`value` is that of `x`. `in_parts`, a pending norm or concatenation is not written for it."""
        if not (value and (cell := placeholders.cell_of(x))):
            return cls(link, Exposure(), [Source(history.alias_of(x, viewed(x.detach(), 5), 5))])
        parts = reading.parts_of(value, reading.MOST_PARTS) if in_parts else [value]
        is_norm = [in_parts and each.primitive.is_norm and each.primitive.lower is not None for each in parts]
        inputs = [each.inputs if defers else [each] for each, defers in zip(parts, is_norm, strict=True)]
        if in_parts and any(each[0].is_outside for each in inputs):  # which may change, where stock would not mind
            return cls.of(x, link, value)
        for each in inputs:
            each[0].is_pinned = True
        attributes = [each.attributes for each in parts]  # a norm may be computed along with another part
        computing.compute_all([each for own in inputs for each in own])
        return cls(link, cell.exposure, list(map(_source, attributes, inputs)))

    def tensors(self) -> list[Any]:
        """For the node to save, once. Autograd then decides how long they live."""
        tensors, self._tensors = self._tensors, []
        return tensors

    def sources(self, saved: Sequence[Any]) -> list[Source]:
        if self.exposure.is_revealed and saved[0] is not None:
            return [Source(saved[0].detach())]
        parts = zip(saved[1::3], saved[2::3], saved[3::3], self._activations, strict=True)
        return [Source(volume, affine, kind._replace(slopes=slopes)) for volume, affine, slopes, kind in parts]

    def tensor(self, saved: Sequence[Any]) -> torch.Tensor:
        """With its history, if this backward pass is itself differentiated."""
        sources = self.sources(saved)
        is_written = len(sources) == 1 and not sources[0].is_pending
        with torch.no_grad(), torch_versions.without_dispatch_modes():
            x = sources[0].volume if is_written else combinations.combine(sources, joined=True)
        link = self._link if saved[0] is None else saved[0]
        return history.filled(link, x)


def _source(attributes: Any, inputs: Sequence[Any]) -> Source:
    if len(inputs) == 1:
        return Source(inputs[0].values())
    x, known, weight, bias, slopes = (each and each.values() for each in inputs)
    return reading.source(attributes, x, known, weight, bias, None if slopes is None else slopes.clone())
