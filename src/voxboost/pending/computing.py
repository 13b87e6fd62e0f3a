"""Computes lazy values when something needs them, as one plan.

By then the model's code has dropped the tensors that it no longer uses. So it is known which values have no other
reader and need never be written, and whose memory is spent.
"""

from collections.abc import Sequence
from typing import Any

import torch

from voxboost.core import devices, ledger, recorder, torch_versions
from voxboost.cpu import self_test
from voxboost.ir import schedules
from voxboost.ir.graphs import reachable
from voxboost.ir.nodes import GIVEN, label_of, primitive
from voxboost.jit.machine import KernelUnavailable
from voxboost.pending.lazy import Lazy
from voxboost.runtime.executable import Stopped


@primitive("lost", is_only_defined=True)
def LOST(attributes: None) -> torch.Tensor:
    raise RuntimeError("voxboost was interrupted before it had computed this tensor")


def compute(target: Lazy) -> Any:
    if target.primitive is not GIVEN:
        compute_all([target])
    return target.values()


def compute_all(targets: Sequence[Lazy | None]) -> None:
    with torch_versions.without_function_modes():
        while pending := [each for each in targets if each is not None and each.primitive is not GIVEN]:
            first = pending[0]
            alike = [each for each in pending if each.device == first.device]
            if devices.is_gpu(first.device) or self_test.failure():
                _by_definitions(alike)
                continue
            try:
                _by_plan(alike)
            except KernelUnavailable as reason:
                ledger.warn_of_stock(str(reason))
                _by_definitions(alike)


def _by_plan(targets: Sequence[Lazy]) -> None:
    graph = reachable(targets)
    on_stock = [each for each in graph if each.primitive.is_only_defined]
    if not on_stock:
        on_stock = _run_plan(graph, targets)
    del graph  # so that each is freed once it has been read
    while on_stock:
        compute_all(on_stock[0].inputs)
        _by_definition(on_stock.pop(0))


def _run_plan(graph: Sequence[Lazy], targets: Sequence[Lazy]) -> list[Lazy]:
    """Or else it gives the values that must first be computed by their definitions."""
    positions: dict[Any, Any] = {value: position for position, value in enumerate(graph)}
    positions[None] = None  # an absent input, or a reader that has died
    entries = []
    for value in graph:
        is_read_outside = value.is_pinned or any(reader() not in positions for reader in value.readers)
        inputs = tuple(map(positions.__getitem__, value.inputs))
        entries.append((value.primitive, inputs, value.attributes, value.shape, value.dtype, is_read_outside))
    key = tuple(entries), tuple(map(positions.__getitem__, targets))
    plan, chosen = schedules.of(*key, may_narrow=True)
    if plan is None:
        return [graph[position] for position in chosen]
    given = [value.tensor for value in graph if value.primitive is GIVEN]
    origins = [value.origin for value in graph] if recorder.wants_every_call() else None
    try:
        try:
            results = plan(given, origins)
        except Stopped:  # float16 could not hold a result. Such a plan leaves its inputs whole.
            plan, chosen = schedules.of(*key, may_narrow=False)
            results = plan(given, origins)  # type: ignore[misc]
        for position, tensor in zip(chosen, results, strict=True):
            graph[position].settle(tensor)
    except BaseException:
        for value in graph if plan and plan.spends_inputs else ():
            if value.is_pending:
                value.become(LOST, None)
        raise
    return []


def _by_definitions(targets: Sequence[Lazy]) -> None:
    waiting = reachable(targets)[::-1]
    while waiting:
        _by_definition(waiting.pop())


def _by_definition(value: Lazy) -> None:
    if value.primitive is GIVEN:
        return
    with torch.no_grad(), devices.without_autocast(value.device), recorder.step(label_of(value), value.origin):
        result = value.primitive.definition(value.attributes, *(each and each.values() for each in value.inputs))
    value.settle(result.to(value.dtype) if isinstance(result, torch.Tensor) else result)
