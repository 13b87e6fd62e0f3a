"""Reads an ONNX file, and refuses at once whatever we could not run."""

import functools
import inspect
from collections.abc import Iterator, Sequence
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy
import onnx
import torch
from google.protobuf.message import DecodeError
from onnx import external_data_helper, helper, inliner, numpy_helper

from voxboost.core.messages import cause
from voxboost.integrations.onnx import group_norms, operators
from voxboost.integrations.onnx.graphs import Graph, Input, OnnxModel, Step

_STANDARD_DOMAINS = "", "ai.onnx"
_LARGEST_FILE = 2**31  # that protobuf can hold
_MOST_NAMED = 8


def load(path: Path) -> OnnxModel:
    try:
        if path.stat().st_size > _LARGEST_FILE:
            raise DecodeError
        return converted(onnx.load_model_from_string(path.read_bytes()), path)
    except (DecodeError, UnicodeError):
        raise ValueError(f"{path} is damaged or cut short, or is not an ONNX model") from None
    except (ValueError, TypeError, RuntimeError, onnx.checker.ValidationError) as error:
        raise ValueError(f"cannot load {path}: {cause(error)}") from None


def converted(model: onnx.ModelProto, path: Path) -> OnnxModel:
    """`path` is its file's, beside which any external data lies."""
    opset = next((each.version for each in model.opset_import if each.domain in _STANDARD_DOMAINS), None)
    if not model.graph.output or not model.opset_import:
        raise DecodeError
    graph = (inliner.inline_local_functions(model) if model.functions else model).graph
    _check_operators(graph)
    if not opset or opset < operators.OLDEST_OPSET:
        raise ValueError(f"its opset is {opset}, and the oldest that is supported is {operators.OLDEST_OPSET}")
    reader, stored = _Reader(path, opset), {each.name for each in graph.initializer}
    inputs = [_input(each) for each in graph.input if each.name not in stored]
    body = reader.graph(graph, {each.name for each in inputs})
    for step in body.steps:
        for name in step.inputs[1:] if "Conv" in step.kind or "Normalization" in step.kind else ():
            if name in reader.constants and not reader.constants[name].isfinite().all():
                raise ValueError(f"{name} has NaN or infinite values: the file is damaged, or its training diverged")
    return OnnxModel(body, inputs, reader.constants, list(reader.files)).eval()


def _all_nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from _all_nodes(attribute.g)


def _name_of(node: onnx.NodeProto) -> str:
    return str(node.name or next(iter(node.output), ""))


def _check_operators(graph: onnx.GraphProto) -> None:
    unknown: dict[str, str] = {}  # with the first node that has each
    for node in _all_nodes(graph):
        kind = node.op_type if node.domain in _STANDARD_DOMAINS else f"{node.domain}.{node.op_type}"
        if kind not in operators.NAMES:
            unknown.setdefault(kind, _name_of(node))
    if unknown:
        listed = ", ".join(f"{kind} (in the node {name})" for kind, name in list(unknown.items())[:_MOST_NAMED])
        raise ValueError(f"voxboost does not support the ONNX operator{'s' * (len(unknown) > 1)} {listed}")


def _input(value: onnx.ValueInfoProto) -> Input:
    if not value.type.HasField("tensor_type"):
        raise ValueError(f"its input {value.name} is not a tensor")
    kind = value.type.tensor_type
    shape = [size.dim_value if size.dim_value > 0 else None for size in kind.shape.dim]
    return Input(value.name, operators.dtype_of(kind.elem_type), shape if kind.HasField("shape") else None)


def _choose(branches: Sequence[Graph], names: Sequence[str], condition: torch.Tensor, *values: Any) -> tuple[Any, ...]:
    return branches[0 if condition else 1](dict(zip(names, values, strict=True)))


class _Reader:
    def __init__(self, path: Path, opset: int) -> None:
        self.constants: dict[str, torch.Tensor] = {}
        self.files, self._folder, self._opset = {path: None}, path.parent, opset

    def graph(self, graph: onnx.GraphProto, outer: set[str]) -> Graph:
        """`outer` are the names of the values that exist before it runs."""
        if graph.sparse_initializer:
            raise ValueError("sparse weights are not supported")
        self.constants |= {each.name: self._tensor(each) for each in graph.initializer}
        known, steps = {"", *outer, *(each.name for each in graph.initializer)}, []
        for node in graph.node:
            if missing := [name for name in node.input if name not in known]:
                raise ValueError(f"its node {_name_of(node)} reads {missing[0]}, which no earlier node gives")
            if node.op_type == "Constant":
                self._add_constant(node)
            else:
                steps.append(self._branching(node, known) if node.op_type == "If" else self._step(node))
            known.update(node.output)
        outputs = [each.name for each in graph.output]
        if missing := [name for name in outputs if not name or name not in known]:
            raise ValueError(f"no node gives its output {missing[0]}")
        needed, kept = set(outputs), list[Step]()
        for step in reversed(steps):
            if not needed.isdisjoint(filter(None, step.outputs)):
                kept.append(self._with_needed_outputs(step, needed))
                needed.update(step.inputs)
        return Graph(group_norms.joined(kept[::-1], outputs), outputs)

    @staticmethod
    def _with_needed_outputs(step: Step, needed: set[str]) -> Step:
        """Our other operators leave out the optional ones, such as a pooling's indices."""
        if step.kind in ("Split", "If"):
            return step
        if not needed.isdisjoint(filter(None, step.outputs[1:])):
            raise ValueError(f"only the first output of {step.kind} is supported, but others of {step.name} are read")
        return step._replace(outputs=step.outputs[:1])

    def _attributes(self, node: onnx.NodeProto) -> dict[str, Any]:
        def plain(value: Any) -> Any:
            if isinstance(value, onnx.TensorProto):
                return self._tensor(value)
            return value.decode() if isinstance(value, bytes) else value

        return {each.name: plain(helper.get_attribute_value(each)) for each in node.attribute}

    def _add_constant(self, node: onnx.NodeProto) -> None:
        (name,), ((kind, value),) = node.output, self._attributes(node).items()
        if kind not in ("value", "value_float", "value_floats", "value_int", "value_ints"):
            raise ValueError(f"the {kind} of its constant {name} is not supported")
        dtype = None if kind == "value" else torch.float32 if "float" in kind else torch.int64
        self.constants[name] = torch.as_tensor(value, dtype=dtype)

    def _step(self, node: onnx.NodeProto) -> Step:
        operator, attributes = operators.named(node.op_type, self._opset), self._attributes(node)
        if node.op_type == "Split":
            attributes.setdefault("num_outputs", len(node.output))
        try:
            inspect.signature(operator).bind(*node.input, **attributes)
        except TypeError as error:
            raise ValueError(
                f"its {node.op_type} node {_name_of(node)} has a form that is not supported: {error}"
            ) from None
        if node.op_type == "BatchNormalization" and len(list(filter(None, node.output))) > 1:
            raise ValueError(f"its norm {_name_of(node)} was exported in training mode: call .eval() first")
        run = functools.partial(operator, **attributes)
        return Step(node.op_type, _name_of(node), run, list(node.input), list(node.output))

    def _branching(self, node: onnx.NodeProto, known: set[str]) -> Step:
        """The values that its branches take from outside become its inputs."""
        attributes = self._attributes(node)
        branches = [
            self.graph(attributes.get(name, onnx.GraphProto()), known) for name in ("then_branch", "else_branch")
        ]
        steps = [step for branch in branches for step in branch.steps]
        read = {
            name for each in (*(step.inputs for step in steps), *(own.outputs for own in branches)) for name in each
        }
        names = sorted(read - {""} - {name for step in steps for name in step.outputs})
        run = functools.partial(_choose, branches, names)
        return Step("If", _name_of(node), run, [*node.input, *names], list(node.output))

    def _tensor(self, tensor: onnx.TensorProto) -> torch.Tensor:
        dtype = operators.dtype_of(tensor.data_type)
        if external_data_helper.uses_external_data(tensor):
            self._check_location(tensor)
        try:
            values = numpy_helper.to_array(tensor, str(self._folder))
        except ValueError as error:
            raise ValueError(f"the values of {tensor.name} are damaged or cut short: {cause(error)}") from None
        return torch.from_numpy(values.astype(numpy.float32) if dtype == torch.bfloat16 else values.copy()).to(dtype)

    def _check_location(self, tensor: onnx.TensorProto) -> None:
        location = next((each.value for each in tensor.external_data if each.key == "location"), "")
        path = self._folder / location
        if PureWindowsPath(location).anchor or not path.resolve().is_relative_to(self._folder.resolve()):
            raise ValueError(f"its external data {location} lies outside the model's folder, so it is not read")
        if not path.is_file():
            raise ValueError(f"its external data {path} is missing: keep that file beside the model")
        self.files[path] = None
