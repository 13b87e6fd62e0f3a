"""Remembers the call that wrote each tensor of a forward pass, so that stock can compute any of them again.

It keeps no intermediate tensor alive. It keeps only what came from outside, such as inputs and weights.
"""

import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from voxboost.core import operator_names, torch_graphs, torch_versions
from voxboost.core.trees import tensors_in
from voxboost.eager.blind import Arguments

# A loop inside `forward` could otherwise keep any number of calls, and all of their inputs.
_LONGEST_CHAIN = 20_000
_MOST_KEPT_BYTES = 1 << 30
_LEAST_COUNTED_BYTES = 1 << 16
_HAVE_EFFECTS = {"apply_", "map_", "map2_", "grad", "backward", "gumbel_softmax"}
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

    def on(self, storage: torch.UntypedStorage) -> torch.Tensor:
        return torch.empty(0, dtype=self.dtype, device="cpu").set_(storage, self.offset, self.shape, self.strides)


class Result:
    """The contents of one storage, as a step left them."""

    __slots__ = ("is_rounded", "nbytes", "position", "step", "view")

    def __init__(self, step: "Step", position: int, view: View, nbytes: int) -> None:
        self.step, self.position, self.view, self.nbytes = step, position, view, nbytes
        self.is_rounded = step.is_rounded and view.dtype.is_floating_point  # Winograd's rounding is in it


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

    def copy(self) -> torch.Tensor:
        x = self.tensor
        if _is_in_memory(x) and x.numel() and not torch_versions.storage_of(x).nbytes():  # as a sharded model's are
            raise Lost("the memory of one of its tensors has been freed")
        return x.clone()


class Step:
    """One call, with an `Operand` or an `Outsider` in place of each tensor."""

    def __init__(self, name: str, function: Callable[..., Any] | None) -> None:
        self.name, self.function, self.serial = name, function, next(_serials)
        self.args: Any = ()
        self.kwargs: dict[str, Any] = {}
        self.operands: list[Operand] = []
        self.targets: Sequence[torch.Tensor] = ()  # what it writes to, while it runs
        self.overwritten: Result | None = None
        self.random_state: torch.Tensor | None = None
        self.convolution: int | None = None  # its number in the pass, if it may have used Winograd's method
        self.is_rounded, self.depth = False, 0
        self.has_no_differences = False  # a reader has looked back from here already


class Lineage:
    def __init__(self) -> None:
        self._results: weakref.WeakKeyDictionary[Any, Result] = weakref.WeakKeyDictionary()  # by storage
        self._outsiders: weakref.WeakSet[Outsider] = weakref.WeakSet()
        self._large: weakref.WeakSet[Outsider] = weakref.WeakSet()  # those of them that count towards the limit

    def result_in(self, x: Any) -> Result | None:
        if type(x) is torch.nn.Parameter or not _is_in_memory(x):
            return None
        return self._results.get(torch_versions.storage_of(x))

    def begin(self, name: str, function: Any, arguments: Arguments, targets: Sequence[torch.Tensor]) -> Step:
        """Before a call, which will write to `targets`."""
        for target in targets:
            self._keep_outsiders_from(target)
        step = Step(name, function)
        step.args, step.kwargs = self._with_stand_ins(arguments, step)
        if step.is_rounded and len(targets) == 1 and self.result_in(targets[0]) is None:
            self._adopt(targets[0])
            return self.begin(name, function, arguments, targets)
        step.targets, step.overwritten = targets, self.result_in(targets[0]) if len(targets) == 1 else None
        if "dropout" in name:
            step.random_state = torch.get_rng_state()
        return step

    def end(self, step: Step, given: Sequence[torch.Tensor], returned: Any) -> None:
        """After that call, which was `given` these tensors."""
        targets, before, step.targets = step.targets, step.overwritten, ()
        if step.depth > _LONGEST_CHAIN or step.function is None:
            step.function, step.args, step.kwargs, step.operands = None, (), {}, []
            step.overwritten, step.depth = None, 0
        if before:
            self._results[torch_versions.storage_of(targets[0])] = Result(step, 0, before.view, before.nbytes)
        elif targets:
            self.forget(targets)
        else:
            for position, y in enumerate(tensors_in(returned)):
                if step.is_rounded and not y.is_floating_point():  # a choice among near ties, which must stay as it is
                    continue
                if _is_in_memory(y) and not _is_among(storage := torch_versions.storage_of(y), given):
                    self._results[storage] = Result(step, position, View.of(y), storage.nbytes())

    def forget(self, targets: Iterable[torch.Tensor]) -> None:
        """For a write that cannot be repeated."""
        for x in filter(_is_in_memory, targets):
            self._keep_outsiders_from(x)
            self._results.pop(torch_versions.storage_of(x), None)

    def _with_stand_ins(self, tree: Any, step: Step) -> Any:
        if isinstance(tree, torch.Tensor):
            return self._stand_in(tree, step)
        if isinstance(tree, (tuple, list)):
            items = [each if type(each) in _SCALARS else self._with_stand_ins(each, step) for each in tree]
            return items if isinstance(tree, list) else tuple(items)
        if isinstance(tree, dict):
            return {key: self._with_stand_ins(each, step) for key, each in tree.items()}
        return tree

    def _stand_in(self, x: torch.Tensor, step: Step) -> Operand | Outsider | None:
        if result := self.result_in(x):
            step.operands.append(operand := Operand(result, View.of(x)))
            step.is_rounded |= result.is_rounded
            step.depth = max(step.depth, result.step.depth + 1)
            return operand
        with torch_versions.without_function_modes():
            outsider = Outsider(x.detach())
        if type(x) is not torch.nn.Parameter and _is_in_memory(x) and x.nbytes >= _LEAST_COUNTED_BYTES:
            if not self._has_room_for(x):
                step.function = None
                return None
            self._large.add(outsider)
        self._outsiders.add(outsider)
        return outsider

    def _has_room_for(self, x: torch.Tensor) -> bool:
        """The first is the model's input, which its caller keeps anyway."""
        kept = {id(each): each.nbytes() for each in (torch_versions.storage_of(o.tensor) for o in self._large)}
        storage = torch_versions.storage_of(x)
        return id(storage) in kept or sum(sorted([*kept.values(), storage.nbytes()])[:-1]) <= _MOST_KEPT_BYTES

    def _keep_outsiders_from(self, target: torch.Tensor) -> None:
        """Copies those that a write to it would change."""
        if _is_in_memory(target) and self.result_in(target) is None:
            storage = torch_versions.storage_of(target)
            for outsider in self._outsiders:
                if _is_in_memory(outsider.tensor) and torch_versions.storage_of(outsider.tensor) is storage:
                    outsider.tensor = outsider.tensor.clone()

    def _adopt(self, target: torch.Tensor) -> None:
        """Makes a result of an outside tensor that is about to get rounded values, such as a canvas of zeros."""
        storage = torch_versions.storage_of(target)
        whole = View(target.dtype, 0, (storage.nbytes() // target.element_size(),), (1,))
        step = Step("clone", torch.clone if storage.nbytes() <= _MOST_KEPT_BYTES else None)
        if step.function:
            step.args = (Outsider(whole.on(storage).clone()),)
        self._results[storage] = Result(step, 0, whole, storage.nbytes())


def _is_in_memory(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and x.is_cpu and torch_versions.owns_memory(x) and not x.is_nested


def _is_among(storage: torch.UntypedStorage, tensors: Sequence[torch.Tensor]) -> bool:
    return any(torch_versions.owns_memory(x) and torch_versions.storage_of(x) is storage for x in tensors)


def ancestors(result: Result) -> list[Step]:
    """The steps that led to it, oldest first."""
    found, waiting = {result.step}, [result.step]
    while waiting:
        for earlier in _results_read_by(waiting.pop()):
            if earlier.step not in found:
                found.add(earlier.step)
                waiting.append(earlier.step)
    return sorted(found, key=lambda step: step.serial)


def _results_read_by(step: Step) -> Iterator[Result]:
    return (operand.result for operand in step.operands)


def recompute(result: Result) -> torch.UntypedStorage:
    """On stock operators, with no effect on the model or on the random state. It may raise any `RuntimeError`."""
    steps = ancestors(result)
    last_readers = {each: step for step in steps for each in _results_read_by(step)}
    needed: dict[Step, list[Result]] = {step: [] for step in steps}
    for each in (*last_readers, result):
        needed[each.step].append(each)
    storages: dict[Result, torch.UntypedStorage] = {}
    with torch.no_grad(), torch.random.fork_rng([]):
        for step in steps:
            storages.update(_repeat(step, needed[step], storages))
            for each in _results_read_by(step):
                if last_readers[each] is step:
                    storages.pop(each, None)
    return storages[result]


def values_of(stand_in: Operand | Outsider) -> torch.Tensor:
    return stand_in.copy() if isinstance(stand_in, Outsider) else stand_in.view.on(recompute(stand_in.result))


def _repeat(
    step: Step, needed: Sequence[Result], storages: dict[Result, torch.UntypedStorage]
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


def is_repeatable(name: str) -> bool:
    """A dropout is, with the random state that it began in."""
    has_effects = operator_names.is_random(name) or name in _HAVE_EFFECTS
    return not has_effects or "dropout" in name or name == "scaled_dot_product_attention"
