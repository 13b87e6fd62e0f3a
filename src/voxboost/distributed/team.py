"""The ranks of a mesh: who holds which part of a volume, and how they talk."""

import contextlib
import hashlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from voxboost.core.arithmetic import ceil_div
from voxboost.core.messages import cause

_DIMENSIONS = {"batch": 0, "data": 0, "dp": 0, "depth": 2, "height": 3, "width": 4}
SPATIAL = (2, 3, 4)
Place = tuple[int, ...]  # which part a rank holds along each of a volume's five dimensions


def part_of(size: int, parts: int, index: int) -> range:
    """As DTensor cuts it: equal parts rounded up, so the last ones may be short or empty."""
    step = ceil_div(size, parts)
    return range(min(index * step, size), min((index + 1) * step, size))


@contextlib.contextmanager
def talking() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise RuntimeError(
            f"rank {dist.get_rank()} lost another rank, which died or timed out: {cause(error)}"
        ) from error


def first_order(backward: Callable[..., Any]) -> Callable[..., Any]:
    """torch's `once_differentiable` stays silent when the incoming gradient is a constant."""

    def checked(*arguments: Any) -> Any:
        if torch.is_grad_enabled():
            raise NotImplementedError("voxboost cannot shard a backward pass with create_graph=True")
        return backward(*arguments)

    return checked


class Team:
    def __init__(self, mesh: DeviceMesh) -> None:
        if not isinstance(mesh, DeviceMesh):
            raise TypeError(f"the mesh must be a DeviceMesh, not {type(mesh).__name__}")
        names = mesh.mesh_dim_names or ("depth", "height", "width")[: mesh.ndim]
        self.mesh, self.dimensions = mesh, [_DIMENSIONS.get(name, -1) for name in names]
        if len(set(self.dimensions) - {-1}) != mesh.ndim:
            raise ValueError(
                f"name the mesh's dimensions from batch, depth, height and width, not {mesh.mesh_dim_names}"
            )
        self.parts = self._spread(mesh.mesh.shape, 1)
        self.ranks = {self._spread(at, 0): int(mesh.mesh[at]) for at in itertools.product(*map(range, mesh.mesh.shape))}
        self.place = self._spread(mesh.get_coordinate() or (), 0)
        self.device = torch.empty(0, device=mesh.device_type).device
        if len(self.ranks) == dist.get_world_size():  # NCCL needs every rank in a group's first call, and halos may not
            with talking():
                dist.all_reduce(torch.zeros(1, device=self.device))
        self.reads_ties = False  # the model has been seen to, so its convolutions are direct
        self.pending: Any = None  # the one padded volume that a convolution may still take over
        self.taken_over: list[Any] = []  # weak references to those that did fuse, but may yet have other readers

    def _spread(self, values: Sequence[int], otherwise: int) -> Place:
        known = dict(zip(self.dimensions, values, strict=True))
        return tuple(known.get(dimension, otherwise) for dimension in range(5))

    def box(self, shape: Sequence[int]) -> list[range]:
        return list(map(part_of, shape, self.parts, self.place))

    def slices(self, shape: Sequence[int]) -> tuple[slice, ...]:
        return tuple(slice(part.start, part.stop) for part in self.box(shape))

    def _groups(self, dimensions: Sequence[int]) -> list[Any]:
        return [
            self.mesh.get_group(i)
            for i, each in enumerate(self.dimensions)
            if each in dimensions and self.parts[each] > 1
        ]

    def total(self, values: torch.Tensor, dimensions: Sequence[int] = range(5)) -> torch.Tensor:
        """Over the ranks that differ only along these dimensions of the volume."""
        values = values.detach().clone(memory_format=torch.contiguous_format)
        with talking():
            for group in self._groups(dimensions):
                dist.all_reduce(values, group=group)
        return values

    def from_first(self, values: torch.Tensor) -> torch.Tensor:
        values = values.detach().clone(memory_format=torch.contiguous_format)
        with talking():
            for group in self._groups(range(5)):
                dist.broadcast(values, dist.get_global_rank(group, 0), group=group)
        return values

    def agree(self, subject: str, facts: str, problem: str | None = None) -> None:
        """Raises on every rank, unless all have the same facts and none has a problem."""
        digests, own = torch.zeros(len(self.ranks), 2, dtype=torch.int64), list(self.ranks).index(self.place)
        digests[own, 0], digests[own, 1] = int(hashlib.sha256(facts.encode()).hexdigest()[:15], 16), bool(problem)
        rows = dict(zip(self.ranks.values(), self.total(digests.to(self.device)).tolist(), strict=True))
        if others := [rank for rank, (digest, _) in rows.items() if digest != digests[own, 0]]:
            raise ValueError(
                f"the ranks disagree on {subject}: rank {dist.get_rank()} has {facts[:300]}, unlike {others}"
            )
        if failed := [rank for rank, (_, has_problem) in rows.items() if has_problem]:
            raise ValueError(problem or f"ranks {failed} have a problem with {subject}")

    def exchange(
        self, outgoing: Mapping[Place, torch.Tensor], incoming: Mapping[Place, torch.Tensor]
    ) -> Callable[[], None]:
        """Starts to send and fill dense channels-last volumes. The result waits until all have arrived."""
        operations = [  # gloo takes only contiguous tensors
            dist.P2POp(function, volume.permute(0, 2, 3, 4, 1), self.ranks[place])
            for function, volumes in ((dist.irecv, incoming), (dist.isend, outgoing))
            for place, volume in volumes.items()
        ]
        with talking():
            requests = dist.batch_isend_irecv(operations) if operations else []

        def wait() -> None:
            with talking():
                while requests:
                    requests.pop().wait()
            operations.clear()  # which kept the messages alive

        return wait


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, values: torch.Tensor, team: Team, forward: Sequence[int], backward: Sequence[int]
    ) -> torch.Tensor:
        ctx.team, ctx.dimensions = team, backward
        return team.total(values, forward) if forward else values.view_as(values)

    @staticmethod
    @first_order
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return ctx.team.total(gradient, ctx.dimensions), None, None, None


def shared(values: Any, team: Team) -> Any:
    """A tensor that all ranks hold alike, such as a weight, about to meet a shard. Its gradient is everyone's sum."""
    is_differentiated = isinstance(values, torch.Tensor) and values.requires_grad and torch.is_grad_enabled()
    return _Sum.apply(values, team, (), range(5)) if is_differentiated else values


def summed(
    values: torch.Tensor, team: Team, dimensions: Sequence[int] = range(5), meets_shards: bool = False
) -> torch.Tensor:
    """The ranks' total. If it goes straight on to meet shards, its gradient is summed in the same way."""
    return _Sum.apply(values, team, dimensions, dimensions if meets_shards else ())
