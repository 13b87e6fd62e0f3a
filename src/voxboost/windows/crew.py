"""The processes that `torchrun` started for one `voxboost segment`."""

import contextlib
import datetime
import os
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from voxboost.core.messages import cause

_PATIENCE = datetime.timedelta(days=7)  # a rank may finish long before the rest; a dead one is noticed at once


class RankLost(OSError):
    """The job cannot go on."""


class FailedElsewhere(RuntimeError):
    """Another rank has given up on this scan, and the message is its reason."""


class Crew:
    """A crew of one never talks."""

    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self.rank, self.size = rank, size

    @classmethod
    @contextlib.contextmanager
    def joined(cls) -> Iterator["Crew"]:
        if "TORCHELASTIC_RUN_ID" not in os.environ or int(os.environ.get("WORLD_SIZE", 1)) == 1:
            yield cls()
            return
        dist.init_process_group("gloo", timeout=_PATIENCE)
        try:
            yield cls(dist.get_rank(), dist.get_world_size())
        finally:
            dist.destroy_process_group()

    @contextlib.contextmanager
    def _talking(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise RankLost(f"rank {self.rank} lost another rank: {cause(error)}") from None

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            with self._talking():
                dist.all_gather_object(values, value)
        return values

    def meet(self, value: Any = None, failure: str | None = None) -> list[Any]:
        """Like `gather`, within one scan. A rank that fails comes here once more, to release the others."""
        values, failures = zip(*self.gather((value, failure)), strict=True)
        if failure is None and any(failures):
            raise FailedElsewhere(next(filter(None, failures)))
        return list(values)

    def total(self, values: torch.Tensor) -> torch.Tensor:
        """Right on the first rank only."""
        if self.size == 1:
            return values
        self.meet()
        summed = values.to("cpu", copy=True)
        with self._talking():
            dist.reduce(summed, 0)
        return summed.to(values.device)


ALONE = Crew()
