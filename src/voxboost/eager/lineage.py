"""Remembers the call that wrote each tensor of a forward pass, so that stock can compute any of them again.

It keeps alive only what no step could make again, such as inputs, weights and noise, and only up to a limit.
"""

import itertools
import math
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from voxboost.core import operator_names, torch_graphs, torch_storage, torch_versions
from voxboost.core.trees import tensors_in
from voxboost.eager.blind import Arguments
from voxboost.ops import autocast, checks

# A loop inside `forward` could otherwise keep any number of calls, and all of their inputs.
_LONGEST_CHAIN = 20_000
_MOST_KEPT_BYTES = 1 << 28  # besides the parameters and the largest tensor, which is usually the model's input
_HAVE_EFFECTS = {"apply_", "map_", "map2_", "grad", "backward"}
_DRAW_NUMBERS = ("dropout", "fractional", "gumbel", "attention")  # parts of names that aten does not tag
_LOSE_VOXELS = {"matmul", "bmm", "baddbmm", "einsum", "getitem", "index", "index_select", "gather", "topk"}
_SCALARS = {int, float, bool, str, type(None)}

_serials = itertools.count()


class Lost(RuntimeError):
    """A tensor cannot be computed again."""


class View(NamedTuple):
    """How a tensor lies in its storage."""

    dtype: torch.dtype
    offset: Any
    shape: Sequence[int]
    strides: Sequence[int]

    @classmethod
    def of(cls, x: torch.Tensor) -> "View":
        return cls(x.dtype, x.storage_offset(), x.shape, x.stride())

    @classmethod
    def of_all(cls, storage: torch.UntypedStorage, dtype: torch.dtype) -> "View":
        return cls(dtype, 0, (storage.nbytes() // dtype.itemsize,), (1,))

    def on(self, storage: torch.UntypedStorage) -> torch.Tensor:
        return torch.empty(0, dtype=self.dtype, device="cpu").set_(storage, self.offset, self.shape, self.strides)


class Result:
    """The contents of one storage, as a step left them."""

    __slots__ = ("has_voxels", "is_noisy", "nbytes", "position", "step", "view")

    def __init__(self, step: "LoggedCall", position: int, view: View, nbytes: int) -> None:
        self.step, self.position, self.view, self.nbytes = step, position, view, nbytes
        self.is_noisy = step.is_noisy and view.dtype.is_floating_point  # Winograd's rounding errors are in it
        self.has_voxels = _has_voxels(step, view.shape)


def _has_voxels(step: "LoggedCall", shape: Sequence[int]) -> bool:
    """True of a volume and its flattened copies, and false of a total, attention's scores or a detector's boxes."""
    if step.convolution is not None:
        return True
    sources = [each for each in step.operands if each.result.has_voxels]
    if step.name in _LOSE_VOXELS:  # unless it only picks or mixes channels
        return len(shape) > 3 and any(each.view.shape[-2:] == shape[-2:] for each in sources)
    is_copy = any(math.prod(each.view.shape) == math.prod(shape) for each in sources)
    return bool(sources) and (len(shape) > 2 or is_copy)


class Operand:
    """A view of an earlier result."""

    __slots__ = ("result", "view")

    def __init__(self, result: Result, view: View) -> None:
        self.result, self.view = result, view


class Outsider:
    """A tensor that no step has written."""

    __slots__ = ("__weakref__", "tensor")

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor

    def shares_memory_with(self, x: torch.Tensor) -> bool:
        return _is_in_memory(self.tensor) and _is_among(torch_versions.storage_of(self.tensor), [x])

    def copy(self) -> torch.Tensor:
        x = self.tensor
        if _is_in_memory(x) and x.numel() and not torch_versions.storage_of(x).nbytes():  # as a sharded model's are
            raise Lost("the memory of one of its tensors has been freed")
        return x.clone()


class LoggedCall:
    """One call, with an `Operand` or an `Outsider` in place of each tensor."""

    def __init__(self, name: str, function: Callable[..., Any] | None) -> None:
        self.name, self.function, self.serial = name, function, next(_serials)
        self.args: Any = ()
        self.kwargs: dict[str, Any] = {}
        self.operands: list[Operand] = []
        self.targets: Sequence[torch.Tensor] = ()  # what it writes to, while it runs
        self.overwritten: Result | None = None
        self.random_state: torch.Tensor | None = None
        self.autocast = autocast.dtype("cpu")
        self.convolution: int | None = None  # its number in the pass, if it may have used Winograd's method
        self.is_noisy, self.depth = False, 0
        self.has_no_differences = False  # a reader has looked back from here already


class Lineage:
    def __init__(self) -> None:
        self._results: weakref.WeakKeyDictionary[Any, Result] = weakref.WeakKeyDictionary()  # by storage
        self._outsiders: weakref.WeakSet[Outsider] = weakref.WeakSet()
        self._counted: weakref.WeakSet[Any] = weakref.WeakSet()  # their storages
        self._kept_bytes = self._largest_bytes = 0

    def result_in(self, x: Any) -> Result | None:
        if type(x) is torch.nn.Parameter or not _is_in_memory(x):
            return None
        return self._results.get(torch_versions.storage_of(x))

    def noisy_results(self, tensors: Sequence[torch.Tensor] | None) -> dict[Result, torch.UntypedStorage]:
        """Those in these tensors, or all that are still alive."""
        if tensors is None:
            storages = map(torch_storage.follow, self._results.keyrefs())
        else:
            storages = map(torch_versions.storage_of, filter(self.result_in, tensors))
        return {result: each for each in storages if each is not None and (result := self._results[each]).is_noisy}

    def begin(self, name: str, function: Any, arguments: Arguments, targets: Sequence[torch.Tensor]) -> LoggedCall:
        """Before a call, which will write to `targets`."""
        for target in targets:
            self._keep_outsiders_from(target)
        step = LoggedCall(name, function)
        step.args, step.kwargs = self._with_stand_ins(arguments, step)
        if step.is_noisy and len(targets) == 1 and self._adopt(targets[0]):
            step = LoggedCall(name, function)
            step.args, step.kwargs = self._with_stand_ins(arguments, step)
        step.targets, step.overwritten = targets, self.result_in(targets[0]) if len(targets) == 1 else None
        if operator_names.is_random(name) or any(part in name for part in _DRAW_NUMBERS):
            step.random_state = torch.get_rng_state()
        return step

    def end(self, step: LoggedCall, given: Sequence[torch.Tensor], returned: Any) -> None:
        """After that call, which was `given` these tensors."""
        targets, before, step.targets = step.targets, step.overwritten, ()
        if step.depth > _LONGEST_CHAIN or step.function is None:
            step.function, step.args, step.kwargs, step.operands = None, (), {}, []
            step.overwritten, step.depth = None, 0
        if before:
            storage = torch_versions.storage_of(targets[0])
            view = before.view if storage.nbytes() == before.nbytes else View.of(targets[0])  # `out` may be resized
            self._results[storage] = Result(step, 0, view, storage.nbytes())
        elif targets:
            self.forget(targets)
        else:
            for position, y in enumerate(tensors_in(returned)):
                if step.is_noisy and not y.is_floating_point():  # a choice among near ties, which must stay as it is
                    continue
                if _is_in_memory(y) and not _is_among(storage := torch_versions.storage_of(y), given):
                    self._results[storage] = Result(step, position, View.of(y), storage.nbytes())

    def forget(self, targets: Iterable[torch.Tensor]) -> None:
        """For a write that cannot be repeated."""
        for x in filter(_is_in_memory, targets):
            self._keep_outsiders_from(x)
            self._results.pop(torch_versions.storage_of(x), None)

    def _with_stand_ins(self, tree: Any, step: LoggedCall) -> Any:
        if isinstance(tree, torch.Tensor):
            return self._stand_in(tree, step)
        if isinstance(tree, (tuple, list)):
            items = [each if type(each) in _SCALARS else self._with_stand_ins(each, step) for each in tree]
            return items if isinstance(tree, list) else tuple(items)
        if isinstance(tree, dict):
            return {key: self._with_stand_ins(each, step) for key, each in tree.items()}
        return tree

    def _stand_in(self, x: torch.Tensor, step: LoggedCall) -> Operand | Outsider | None:
        if result := self.result_in(x):
            step.operands.append(operand := Operand(result, View.of(x)))
            step.is_noisy |= result.is_noisy
            step.depth = max(step.depth, result.step.depth + 1)
            return operand
        if type(x) is not torch.nn.Parameter and _is_in_memory(x) and not self._make_room(x):
            step.function = None
            return None
        self._outsiders.add(outsider := Outsider(x.detach()))
        return outsider

    def _make_room(self, x: torch.Tensor) -> bool:
        """Counts its storage, if that is within the limit."""
        if (storage := torch_versions.storage_of(x)) not in self._counted:
            total, largest = self._kept_bytes + storage.nbytes(), max(self._largest_bytes, storage.nbytes())
            if total - largest > _MOST_KEPT_BYTES:
                return False
            self._kept_bytes, self._largest_bytes = total, largest
            self._counted.add(storage)
        return True

    def _keep_outsiders_from(self, target: torch.Tensor) -> None:
        """Copies those that a write to it would change."""
        if _is_in_memory(target) and self.result_in(target) is None:
            for outsider in self._outsiders:
                if outsider.shares_memory_with(target):
                    outsider.tensor = outsider.tensor.clone()

    def _adopt(self, target: torch.Tensor) -> bool:
        """Makes a result of an outside tensor that is about to get noisy values, such as a canvas of zeros."""
        if type(target) is torch.nn.Parameter or not _is_in_memory(target) or self.result_in(target):
            return False
        storage = torch_versions.storage_of(target)
        whole = View.of_all(storage, target.dtype)
        step = LoggedCall("clone", torch.clone if storage.nbytes() <= _MOST_KEPT_BYTES else None)
        if step.function:
            step.args = (Outsider(whole.on(storage).clone()),)
        self._results[storage] = Result(step, 0, whole, storage.nbytes())
        return True


def _is_in_memory(x: Any) -> bool:
    """Whether a `View` of its storage is all there is to it."""
    return isinstance(x, torch.Tensor) and checks.is_plain(x) and not (x.is_quantized or x.is_conj())


def _is_among(storage: torch.UntypedStorage, tensors: Sequence[torch.Tensor]) -> bool:
    return any(torch_versions.has_storage(x) and torch_versions.storage_of(x) is storage for x in tensors)


def ancestors(results: Iterable[Result]) -> list[LoggedCall]:
    """The steps that led to them, oldest first."""
    found = {each.step for each in results}
    waiting = list(found)
    while waiting:
        for earlier in _results_read_by(waiting.pop()):
            if earlier.step not in found:
                found.add(earlier.step)
                waiting.append(earlier.step)
    return sorted(found, key=lambda step: step.serial)


def _results_read_by(step: LoggedCall) -> Iterator[Result]:
    return (operand.result for operand in step.operands)


def recompute(results: Collection[Result], use: Callable[[Result, torch.UntypedStorage], None]) -> None:
    """On stock operators, with no effect on the model or on the random state. It may raise any `RuntimeError`."""
    steps = ancestors(results)
    last_readers = {each: step for step in steps for each in _results_read_by(step)}
    needed: dict[LoggedCall, list[Result]] = {step: [] for step in steps}
    for each in {*last_readers, *results}:
        needed[each.step].append(each)
    storages: dict[Result, torch.UntypedStorage] = {}
    with torch.no_grad(), torch.random.fork_rng([]):
        for step in steps:
            for result, storage in _repeat(step, needed[step], storages).items():
                if result in results:
                    use(result, storage)
                if result in last_readers:
                    storages[result] = storage
            for each in _results_read_by(step):
                if last_readers[each] is step:
                    storages.pop(each, None)


def values_of(stand_in: Operand | Outsider) -> torch.Tensor:
    if isinstance(stand_in, Outsider):
        return stand_in.copy()
    found: dict[Result, torch.UntypedStorage] = {}
    recompute([stand_in.result], found.__setitem__)
    return stand_in.view.on(found[stand_in.result])


def _repeat(
    step: LoggedCall, needed: Sequence[Result], storages: dict[Result, torch.UntypedStorage]
) -> dict[Result, torch.UntypedStorage]:
    if step.function is None:
        raise Lost("too much has happened since its convolutions ran")
    own = {step.overwritten: storages[step.overwritten].clone()} if step.overwritten else {}

    def filled(leaf: Any) -> Any:
        if isinstance(leaf, Operand):
            return leaf.view.on(own[leaf.result] if leaf.result in own else storages[leaf.result])
        return leaf.copy() if isinstance(leaf, Outsider) else leaf  # a norm writes to its running statistics

    leaves, structure = torch_graphs.flatten((step.args, step.kwargs))
    args, kwargs = torch_graphs.unflatten(list(map(filled, leaves)), structure)
    if step.random_state is not None:
        torch.set_rng_state(step.random_state)
    with torch.autocast("cpu", step.autocast or torch.bfloat16, enabled=step.autocast is not None):
        returned = tensors_in(step.function(*args, **kwargs))
    if step.overwritten:
        return dict.fromkeys(needed, own[step.overwritten])
    return {each: _laid_out(returned[each.position], each) for each in needed}


def _laid_out(y: torch.Tensor, result: Result) -> torch.UntypedStorage:
    """As it was the first time, since later operands are views by their strides."""
    if View.of(y) == result.view and y.untyped_storage().nbytes() == result.nbytes:
        return y.untyped_storage()
    storage = torch.UntypedStorage(result.nbytes, device="cpu")
    result.view.on(storage).copy_(y)
    return storage


def is_repeatable(name: str, arguments: Arguments) -> bool:
    """A call that draws numbers is, from the random state that it began in, unless it has a generator of its own."""
    given = *arguments[0], *arguments[1].values()
    return name not in _HAVE_EFFECTS and not any(isinstance(each, torch.Generator) for each in given)
