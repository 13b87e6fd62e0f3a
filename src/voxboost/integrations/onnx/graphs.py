"""The module that runs an ONNX graph."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from voxboost.core.messages import cause
from voxboost.core.recorder import Origin
from voxboost.graph.origins import running
from voxboost.integrations.onnx.operators import Operator


class Step(NamedTuple):
    kind: str
    name: str
    run: Operator  # which has its attributes
    inputs: Sequence[str]  # "" is one that is absent
    outputs: Sequence[str]


class Graph:
    """It drops each value after its last use, so that a session can fuse."""

    def __init__(self, steps: Sequence[Step], outputs: Sequence[str]) -> None:
        self.steps, self.outputs = steps, outputs
        last_uses = {name: number for number, step in enumerate(steps) for name in (*step.inputs, *step.outputs)}
        self._dead: list[list[str]] = [[] for _ in steps]
        for name in last_uses.keys() - {"", *outputs}:
            self._dead[last_uses[name]].append(name)

    def __call__(self, values: dict[str, Any]) -> tuple[Any, ...]:
        outer = running.place
        try:
            for step, dead in zip(self.steps, self._dead, strict=True):
                running.place = Origin(step.name)
                values.update(_results(step, [values[name] if name else None for name in step.inputs]))
                for name in dead:
                    del values[name]
        finally:
            running.place = outer
        return tuple(values[name] for name in self.outputs)


def _results(step: Step, inputs: list[Any]) -> dict[str, Any]:
    device = next((x.device for x in inputs if x is not None and not x.is_cpu), None)
    if device:  # what has been worked out from shapes is on the CPU
        inputs = [x.to(device) if x is not None and x.is_floating_point() else x for x in inputs]
    try:
        result = step.run(*inputs)
        return dict(zip(step.outputs, result if isinstance(result, tuple) else (result,), strict=True))
    except (RuntimeError, ValueError, TypeError, LookupError, ArithmeticError, AttributeError) as error:
        raise RuntimeError(f"its {step.kind} node {step.name} fails: {cause(error)}") from error


class Input(NamedTuple):
    name: str
    dtype: torch.dtype
    shape: Sequence[int | None] | None  # None is a size, or a rank, that the file leaves open

    def checked(self, x: Any) -> torch.Tensor:
        wanted = self.shape if self.shape is not None else [None] * x.dim()
        if len(wanted) != x.dim() or any(size not in (None, own) for size, own in zip(wanted, x.shape, strict=True)):
            raise RuntimeError(f"it was exported for an input of {self.shown}, not {list(x.shape)}")
        if x.dtype != self.dtype and not (x.is_floating_point() and self.dtype.is_floating_point):
            raise RuntimeError(f"it takes {self.dtype}, not {x.dtype}")
        return x

    @property
    def shown(self) -> str:
        return f"[{', '.join(str(size or 'any') for size in self.shape or ())}]"


class OnnxModel(nn.Module):
    """Its floating-point constants are its parameters. The others are sizes and indices, and stay on the CPU."""

    def __init__(
        self, graph: Graph, inputs: Sequence[Input], constants: Mapping[str, torch.Tensor], files: Sequence[Path]
    ) -> None:
        super().__init__()
        self.graph, self.inputs, self.files = graph, inputs, files
        self._weight_names = [name for name, values in constants.items() if values.is_floating_point()]
        self._others = {name: values for name, values in constants.items() if not values.is_floating_point()}
        for number, name in enumerate(self._weight_names):
            self.register_parameter(f"weight_{number}", nn.Parameter(constants[name], requires_grad=False))

    def forward(self, *given: torch.Tensor) -> Any:
        if len(given) != len(self.inputs):
            raise RuntimeError(f"it takes the inputs {', '.join(each.name for each in self.inputs)}, not {len(given)}")
        values = {**self._others, **dict(zip(self._weight_names, self.parameters(), strict=True))}
        values |= {own.name: own.checked(x) for own, x in zip(self.inputs, given, strict=True)}
        results = self.graph(values)
        return results[0] if len(results) == 1 else results
