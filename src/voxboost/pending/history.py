"""Autograd for placeholders. Nodes are made when an operator is called, though its value is computed later."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from voxboost.core import torch_storage, torch_versions
from voxboost.core.geometry import has_adjacent_channels, memory_order, viewed
from voxboost.cpu import layout, self_test
from voxboost.pending import aliases, computing, placeholders
from voxboost.pending.lazy import Lazy
from voxboost.pending.placeholders import Shown

# From the result's gradient, the saved tensors and which gradients are wanted, to those of the operands.
Backward = Callable[[torch.Tensor, Sequence[Any], Sequence[bool]], Sequence[torch.Tensor | None]]


class VoxboostPending(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, target: Any, make: Callable[[], Any], backward: Backward, *operands: Any) -> torch.Tensor:
        result, saved = make()
        if target is not None:
            ctx.mark_dirty(target)
        ctx.differentiate = backward
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*saved)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None) -> Any:
        wanted = torch_versions.wanted_gradients(ctx)[3:]
        if gradient is None:  # a later node took over this one's work
            return (None,) * (3 + len(wanted))
        return None, None, None, *ctx.differentiate(gradient, ctx.saved_tensors, wanted)


def needs_gradient(*operands: object) -> bool:
    return torch.is_grad_enabled() and any(getattr(each, "requires_grad", False) for each in operands)


def record(
    value: Lazy,
    shown: Shown,
    target: torch.Tensor | None = None,
    operands: Sequence[Any] = (),
    backward: Backward | None = None,
    saved: Callable[[torch.Tensor], Sequence[Any]] = lambda result: (),
) -> torch.Tensor:
    """An operator's result: a new tensor, or the placeholder `target` that the operator writes to.

    `backward` gets the result's gradient as a volume.
    """
    if backward and needs_gradient(*operands):

        def make() -> tuple[torch.Tensor, Sequence[Any]]:
            return (result := _place(value, shown, target)), saved(result)

        def differentiate(gradient: torch.Tensor, *rest: Any) -> Sequence[torch.Tensor | None]:
            return backward(viewed(gradient, 5), *rest)

        return VoxboostPending.apply(target, make, differentiate, *operands)
    if target is not None:
        torch_versions.count_a_write(target)
    return _place(value, shown, target)


def _place(value: Lazy, shown: Shown, target: torch.Tensor | None) -> torch.Tensor:
    if target is None:
        return placeholders.create(value, shown)
    cell: Any = placeholders.cell_of(target)
    cell.hold(value)
    return target


def can_overwrite(x: torch.Tensor) -> bool:
    """Whether `record` can take it as a target. Other writes are for stock to judge."""
    cell = placeholders.cell_of(x)
    return cell is not None and cell.shows_whole(x) and may_be_written(x)


def may_be_written(x: torch.Tensor) -> bool:
    if torch.is_grad_enabled():
        return not torch_versions.is_view(x) and not (x.requires_grad and x.is_leaf)
    return not x.requires_grad


def wrap(
    result: torch.Tensor, channels_first: bool, target: torch.Tensor | None = None, is_saved: bool = True
) -> torch.Tensor:
    """A placeholder for a computed volume, which nothing else may hold. Its own node may have saved it."""
    value = Lazy.of(result.detach())
    value.is_pinned = is_saved and result.requires_grad
    placeholder = record(value, Shown(channels_first), target, [result], lambda gradient, saved, wanted: [gradient])
    if (kept := torch_versions.saved_result(result)) and not torch_versions.saved_tensors_are_hooked():
        _follow_edits(kept, placeholder)
    return placeholder


def _follow_edits(kept: Any, placeholder: torch.Tensor) -> None:
    """A stock node that saved its result must see what the user later does to the placeholder."""
    alias = alias_of_result(placeholder, placeholders.value_of(placeholder).values())
    version = torch_versions.version_of(alias)

    def unpack(_: object) -> torch.Tensor:
        if torch_versions.version_of(alias) != version:
            raise RuntimeError("a variable needed for gradient computation has been modified by an inplace operation")
        return alias

    kept.register_hooks(lambda _: alias, unpack)


def alias_of(x: torch.Tensor, data: torch.Tensor | None, rank: int | None = None) -> torch.Tensor:
    """For a node to save as its operand. Unlike one of a result, it also shows any new `.data` that `x` is given."""
    alias = alias_of_result(x, data, rank)
    aliases.note(x, alias, functools.partial(viewed, rank=alias.dim()))
    return alias


def alias_of_result(x: torch.Tensor, data: torch.Tensor | None, rank: int | None = None) -> torch.Tensor:
    """It counts writes with `x` but does not keep it alive. It shows `data`, or what `x` does once that is revealed."""
    alias, like = x.detach(), x if rank is None else viewed(x.detach(), rank)
    alias.data = torch_storage.hollow_like(like) if data is None else data
    if cell := placeholders.cell_of(x):
        cell.exposure.follow(alias, like)
    return alias


class VoxboostLink(torch.autograd.Function):
    """Between a tensor and an operator of ours. Only code that cannot tell gets a gradient in our layout."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, data: torch.Tensor | None, rank: int | None) -> torch.Tensor:
        cell, like = placeholders.cell_of(x), x if rank is None else viewed(x.detach(), rank)
        ctx.exposure, ctx.rank = cell.exposure if cell else None, x.dim()
        ctx.channels_first = not has_adjacent_channels(like) if like.dim() == 5 else memory_order(x) == "first"
        ctx.set_materialize_grads(False)
        return alias_of(x, data, rank)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None) -> Any:
        if gradient is None:
            return None, None, None
        if ctx.exposure is None or ctx.exposure.is_revealed:
            if gradient.dim() == 5:
                gradient = in_layout(gradient, ctx.channels_first)
            elif ctx.channels_first:
                gradient = gradient.contiguous()
        return viewed(gradient, ctx.rank), None, None


def in_layout(gradient: torch.Tensor, channels_first: bool) -> torch.Tensor:
    if has_adjacent_channels(gradient) != channels_first:
        return gradient
    is_plain = type(gradient) is torch.Tensor and torch_versions.owns_memory(gradient)
    is_watched = torch.is_grad_enabled() or torch_versions.is_intercepted()
    if is_plain and not is_watched and self_test.has_kernels_for(gradient):
        return layout.convert(gradient, channels_first)
    return gradient.contiguous(memory_format=torch.contiguous_format if channels_first else torch.channels_last_3d)


def link(x: torch.Tensor, rank: int | None = 5) -> torch.Tensor:
    """What a node takes as its operand. It has the history of `x` and no values, and unless told, a volume's rank."""
    return VoxboostLink.apply(x, None, rank) if needs_gradient(x) else alias_of(x, None, rank)


def opened(x: torch.Tensor, is_read_later: bool = False) -> torch.Tensor:
    """The real tensor behind a placeholder, in our layout and with its history, for an operator that only reads it."""
    if not (cell := placeholders.cell_of(x)):
        return x
    data = computing.compute(cell.value) if cell.is_whole(x) else cell.view(x)
    if data is None:
        cell.reveal()
        return x
    may_be_saved = torch.is_grad_enabled() and not x.is_inference()  # by the operator's node
    cell.value.is_pinned |= may_be_saved or is_read_later
    if not may_be_saved:
        return data
    return VoxboostLink.apply(x, data, None) if x.requires_grad else alias_of(x, data)


def through_definition(
    definition: Callable[..., torch.Tensor], operands: Sequence[Any], wanted: Sequence[bool], gradient: torch.Tensor
) -> list[torch.Tensor | None]:
    """The operands' gradients, from the same function in stock operators."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast(gradient.device.type, enabled=False):
        # Aliases stop the search here, even where one operand was made from another.
        own = [_differentiable(each) if want else each for each, want in zip(operands, wanted, strict=True)]
        sources, y = [each for each, want in zip(own, wanted, strict=True) if want], definition(*own)
        found = iter(torch.autograd.grad(y, sources, gradient.to(y.dtype), create_graph=create_graph))
    return [next(found) if want else None for want in wanted]


def _differentiable(x: torch.Tensor) -> torch.Tensor:
    return x.view_as(x) if x.requires_grad else x.detach().requires_grad_()


def operand(x: torch.Tensor) -> torch.Tensor:
    """For a stock operator that meets opened tensors, and so may give any operand a gradient in our layout."""
    if placeholders.cell_of(x):
        return opened(x)
    return VoxboostLink.apply(x, x.detach(), None) if x.dim() >= 3 and needs_gradient(x) and not x.is_leaf else x


def filled(link: Any, values: torch.Tensor) -> torch.Tensor:
    return _Filled.apply(link, values) if needs_gradient(link) else values


class _Filled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, link: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        return values.detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return gradient, None
