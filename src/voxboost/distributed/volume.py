"""The tensor that a sharded model's code handles. It has the whole volume's shape, and one rank's voxels."""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from voxboost.core import operator_names, torch_versions
from voxboost.distributed.team import Team

_METADATA = {"dim", "size", "numel", "len", "ndimension", "is_floating_point", "is_complex", "hash"}
_ATTRIBUTES = {
    "shape",
    "ndim",
    "dtype",
    "device",
    "layout",
    "is_cuda",
    "is_cpu",
    "is_nested",
    "is_sparse",
    "requires_grad",
}

# By operator name. A handler takes the stock function, and then that function's arguments.
HANDLERS: dict[str, Callable[..., Any]] = {}


class Unsupported(NotImplementedError):
    def __init__(self, what: str) -> None:
        super().__init__(
            f"voxboost cannot shard {what}: on one rank's voxels it might not give the whole volume's answer"
        )


class Waiting(NamedTuple):
    """A result that the next operator may compute in its own way."""

    compute: Callable[[], torch.Tensor]
    kind: str  # "norm" or "pad"
    details: Any


class _Mode(NamedTuple):
    """Autograd's state when a result began to wait."""

    wants_gradients: bool
    hooks: Any

    @classmethod
    def now(cls) -> "_Mode":
        return cls(torch.is_grad_enabled(), torch_versions.saved_tensor_hooks())

    @contextlib.contextmanager
    def resumed(self) -> Iterator[None]:
        """A checkpoint that began later must not count this work, since it will not repeat it."""
        unhooked = torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved)
        with (
            contextlib.nullcontext() if self.hooks == _Mode.now().hooks else unhooked,
            torch.set_grad_enabled(self.wants_gradients),
        ):
            yield


class Sharded(torch.Tensor):
    """Autograd runs on `local`. An operator without a handler raises, and so never sees a shard as the whole."""

    team: Team
    winograd: bool
    content: torch.Tensor | Waiting
    is_unread = False  # a convolution made it, and no operator has had its memory since

    @staticmethod
    def make(
        content: torch.Tensor | Waiting, shape: Sequence[int], like: torch.Tensor, team: Team, winograd: bool
    ) -> "Sharded":
        volume: Sharded = torch_versions.tensor_without_data(
            Sharded, shape, like, torch.is_grad_enabled() and like.is_floating_point()
        )
        volume.team, volume.winograd, volume.content = team, winograd, content
        if isinstance(content, Waiting):
            team.pending = volume, _Mode.now()
        return volume

    def holding(self, content: torch.Tensor | Waiting, size: Sequence[int] | None = None) -> "Sharded":
        """Another volume of the same batch, and by default of the same size."""
        like = self.local if isinstance(content, Waiting) else content
        return Sharded.make(
            content, (len(self), like.shape[1], *(size or self.shape[2:])), like, self.team, self.winograd
        )

    @property
    def local(self) -> torch.Tensor:
        with torch_versions.without_subclass_handling():
            if self.grad_fn is not None:
                raise Unsupported(f"the custom autograd function {self.grad_fn.name().removesuffix('Backward')}")
        self.is_unread = False
        settle(self.team)
        if isinstance(self.content, Waiting):  # an operator took it over, but it has another reader
            self.content = self.content.compute()
        return self.content

    def take_over(self, kind: str) -> Any:
        """The details of what is waiting here, if it is of this kind. The caller then does that work."""
        if not isinstance(self.content, Waiting) or self.content.kind != kind or not self.team.pending:
            return None
        if self.team.pending[0] is not self or self.team.pending[1] != _Mode.now():
            return None
        self.team.pending = None
        self.team.taken_over.append((weakref.ref(self), _Mode.now()))
        return self.content.details

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"sharded volume {list(self.shape)}"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", repr(func))
        name = (
            func.__self__.__name__
            if name == "__get__"
            else operator_names.of_symbol(name[2:-2] if name.endswith("__") else name)
        )
        if name in _METADATA or name in _ATTRIBUTES:
            with torch_versions.without_subclass_handling():
                return func(*args, **kwargs or {})
        plain = name.removesuffix("_")
        handler = HANDLERS.get(name) or (HANDLERS["elementwise"] if operator_names.is_elementwise(plain) else None)
        if handler is None:
            raise Unsupported(name)
        return handler(func, *args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if (
            func is torch.ops.aten.detach.default
        ):  # as nested checkpoints ask of a saved input, which autograd then relinks
            return args[0].holding(args[0].local)
        raise Unsupported(f"{func}, called from outside Python")


def settle(team: Team) -> None:
    """Computes what is waiting, before anything can change its input."""
    if team.pending:
        (volume, mode), team.pending = team.pending, None
        with mode.resumed():
            volume.content = volume.content.compute()


def before_writing(team: Team) -> None:
    """Computes every result that could still be read, and whose input the write might change."""
    settle(team)
    while team.taken_over:
        reference, mode = team.taken_over.pop()
        if (volume := reference()) is not None and isinstance(volume.content, Waiting):
            team.pending = volume, mode
            settle(team)


def handles(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(handler: Callable[..., Any]) -> Callable[..., Any]:
        HANDLERS.update(dict.fromkeys(names, handler))
        return handler

    return register
