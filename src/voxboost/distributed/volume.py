"""The tensor that a sharded model's code handles. It has the whole volume's shape, and one rank's voxels."""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from voxboost.core import operator_names, torch_versions
from voxboost.distributed.team import Team
from voxboost.ops.checks import Declined
from voxboost.ops.operator import Call, Operator
from voxboost.ops.table import bound
from voxboost.pending import borrowing, placeholders

_METADATA = {
    *("dim", "size", "numel", "len", "ndimension", "is_floating_point", "is_complex", "hash", "shape", "ndim"),
    *("dtype", "device", "layout", "is_cuda", "is_cpu", "is_nested", "is_sparse", "requires_grad"),
}

RULES: dict[Operator, Callable[[Call], Any]] = {}  # for the operators of the table
# By name, for the other calls. A handler takes the stock function, and then that function's arguments.
HANDLERS: dict[str, Callable[..., Any]] = {}


class Unsupported(NotImplementedError):
    def __init__(self, what: str) -> None:
        super().__init__(
            f"voxboost cannot shard {what}: on one rank's voxels it might not give the whole volume's answer"
        )


class Waiting(NamedTuple):
    """A padded volume, which a convolution can read from its source. Unlike a pending value, it needs other ranks."""

    compute: Callable[[], torch.Tensor]
    source: "Sharded"
    before: Sequence[int]
    mode: str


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
    content: torch.Tensor | Waiting  # which may be a placeholder
    hooks: Any  # for saved tensors, when it was made
    is_difference = False  # of two volumes, so that their ties are its zeros

    @staticmethod
    def make(
        content: torch.Tensor | Waiting, shape: Sequence[int], like: torch.Tensor, team: Team, winograd: bool
    ) -> "Sharded":
        volume: Sharded = torch_versions.tensor_without_data(
            Sharded, shape, like, torch.is_grad_enabled() and like.is_floating_point()
        )
        volume.team, volume.winograd, volume.content = team, winograd, content
        volume.hooks = torch_versions.saved_tensor_hooks()
        if isinstance(content, Waiting):
            team.pending = volume, _Mode.now()
        return volume

    def holding(self, content: torch.Tensor | Waiting, size: Sequence[int] | None = None) -> "Sharded":
        """Another volume of the same batch, and by default of the same size."""
        like = self.held if isinstance(content, Waiting) else content
        return Sharded.make(
            content, (len(self), like.shape[1], *(size or self.shape[2:])), like, self.team, self.winograd
        )

    @property
    def local(self) -> torch.Tensor:
        placeholders.reveal([self.held])
        return self.held

    @property
    def held(self) -> torch.Tensor:
        """`local`, for operators that can take a placeholder."""
        with torch_versions.without_subclass_handling():
            if self.grad_fn is not None:
                raise Unsupported(f"the custom autograd function {self.grad_fn.name().removesuffix('Backward')}")
        settle(self.team)
        if isinstance(self.content, Waiting):  # an operator took it over, but it has another reader
            self.content = self.content.compute()
        if self.hooks != torch_versions.saved_tensor_hooks():  # a checkpoint's two runs must find it in one state
            placeholders.reveal([self.content])
        return self.content

    def take_over_padding(self) -> Waiting | None:
        """If that is what waits here. The caller then does that work."""
        if not isinstance(self.content, Waiting) or not self.team.pending:
            return None
        if self.team.pending[0] is not self or self.team.pending[1] != _Mode.now():
            return None
        self.team.pending = None
        self.team.taken_over.append((weakref.ref(self), _Mode.now()))
        return self.content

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
        if name in _METADATA:
            with torch_versions.without_subclass_handling():
                return func(*args, **kwargs or {})
        if (call := _call_with_rule(func, args, kwargs or {})) is not None:
            try:
                return RULES[call.operator](call)
            except Declined as reason:
                raise Unsupported(f"this {name} ({reason})") from None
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


def _call_with_rule(function: Any, args: Any, kwargs: dict[str, Any]) -> Call | None:
    with torch_versions.without_subclass_handling():  # a binder may ask for the strides of the whole
        call = bound(function, args, kwargs)
    return call if call is not None and call.operator in RULES else None


def settle(team: Team) -> None:
    """Computes what is waiting, before anything can change its input."""
    if team.pending:
        (volume, mode), team.pending = team.pending, None
        with mode.resumed():
            volume.content = volume.content.compute()


def before_writing(team: Team) -> None:
    """Computes every result that could still be read, and whose input the write might change."""
    settle(team)
    borrowing.stop()
    while team.taken_over:
        reference, mode = team.taken_over.pop()
        if (volume := reference()) is not None and isinstance(volume.content, Waiting):
            team.pending = volume, mode
            settle(team)


def rule_for(*operators: Operator) -> Callable[[Callable[[Call], Any]], Callable[[Call], Any]]:
    def register(rule: Callable[[Call], Any]) -> Callable[[Call], Any]:
        RULES.update(dict.fromkeys(operators, rule))
        return rule

    return register


def handles(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(handler: Callable[..., Any]) -> Callable[..., Any]:
        HANDLERS.update(dict.fromkeys(names, handler))
        return handler

    return register
