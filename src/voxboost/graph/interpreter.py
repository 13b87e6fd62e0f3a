"""Walks a TorchScript graph in Python, and drops each value after its last use so that a session can fuse."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from voxboost.core.recorder import Origin
from voxboost.graph import script_operators
from voxboost.graph.origins import running
from voxboost.graph.script_operators import Unsupported

Values = dict[int, Any]  # by each value's number in the graph


class _Step(NamedTuple):
    run: Callable[[Values], Sequence[Any]]
    outputs: Sequence[int]
    dead: Sequence[int]  # what nothing reads after this step
    origin: Origin


class _Block(NamedTuple):
    inputs: Sequence[int]
    steps: Sequence[_Step]
    outputs: Sequence[int]
    dead: Sequence[int]  # at its end

    def run(self, values: Values) -> list[Any]:
        for step in self.steps:
            running.place = step.origin
            values.update(zip(step.outputs, step.run(values), strict=True))
            for number in step.dead:
                values.pop(number, None)
        results = [values[number] for number in self.outputs]
        for number in self.dead:
            values.pop(number, None)
        return results


class Interpreter:
    """Raises `Unsupported` for a graph with anything in it that only TorchScript can run."""

    def __init__(self, graph: Any) -> None:
        self.constants: Values = {}
        self._paths = {next(graph.inputs()).unique(): ""}  # of the module's attributes and submodules
        self._read: dict[int, str] = {}  # those attributes that operators take
        self._layer = ""
        for node in (nodes := list(all_nodes(graph))):
            if node.kind() == "prim::Constant":
                self.constants[node.output().unique()] = script_operators.constant(node)
            elif node.kind() == "prim::GetAttr":
                self._note_attribute(node)
        self._main = self._block(graph, set())
        script_operators.check_edits(nodes)

    @property
    def attribute_paths(self) -> list[str]:
        return list(self._read.values())

    def __call__(self, inputs: Sequence[Any], attributes: Sequence[Any], constants: Values) -> Any:
        values, outer = {**constants, **dict(zip(self._read, attributes, strict=True))}, running.place
        values.update(zip(self._main.inputs[1:], inputs, strict=True))
        try:
            (result,) = self._main.run(values)
        except (LookupError, ValueError, TypeError, ArithmeticError) as error:  # TorchScript has only the one kind
            raise RuntimeError(f"{type(error).__name__}: {error}") from error
        finally:
            running.place = outer
        return result

    def _note_attribute(self, node: Any) -> None:
        if (owner := self._paths.get(node.input().unique())) is None:
            raise Unsupported("it reads an object that is not one of its modules")
        path = self._paths[node.output().unique()] = f"{owner}.{node.s('name')}".removeprefix(".")
        if any(use.user.kind() != "prim::GetAttr" for use in node.output().uses()):
            self._read[node.output().unique()] = path

    def _block(self, block: Any, inherited: set[int]) -> _Block:
        """`inherited` are values from outside that nothing reads after this block."""
        nodes = [node for node in block.nodes() if node.kind() not in ("prim::Constant", "prim::GetAttr")]
        inputs, outputs = _numbers(block.inputs()), _numbers(block.outputs())
        own = inherited.union(inputs, *(_numbers(node.outputs()) for node in nodes))
        last = {number: place for place, node in enumerate(nodes) for number in _touched(node)}
        last.update(dict.fromkeys(outputs, len(nodes)))
        dead: list[list[int]] = [[] for _ in range(len(nodes) + 1)]
        for number in own:
            dead[last.get(number, 0)].append(number)
        return _Block(inputs, list(map(self._step, nodes, dead)), outputs, dead[-1])

    def _step(self, node: Any, dead: list[int]) -> _Step:
        inputs = _numbers(node.inputs())
        run: Callable[[Values], Sequence[Any]]
        if node.kind() == "prim::If":
            if_true, if_false = (self._block(each, set(dead)) for each in node.blocks())
            run = functools.partial(_branch, inputs[0], if_true, if_false)
        elif node.kind() == "prim::Loop":
            run = functools.partial(_loop, inputs, self._block(next(node.blocks()), set()))
        else:
            run = functools.partial(_apply, script_operators.function(node), inputs)
        # A saved graph has no names, so each step is named after the owner of the last tensor that was read.
        for value in node.inputs():
            if value.unique() in self._read and "Tensor" in str(value.type()):
                self._layer = self._read[value.unique()].rpartition(".")[0]
        return _Step(run, _numbers(node.outputs()), dead, Origin(self._layer))


def _apply(function: script_operators.Function, inputs: Sequence[int], values: Values) -> Sequence[Any]:
    return function(*map(values.__getitem__, inputs))


def _branch(condition: int, if_true: _Block, if_false: _Block, values: Values) -> list[Any]:
    return (if_true if values[condition] else if_false).run(values)


def _loop(inputs: Sequence[int], body: _Block, values: Values) -> list[Any]:
    most_turns, goes_on, *carried = map(values.__getitem__, inputs)
    for turn in range(most_turns):
        if not goes_on:
            break
        values.update(zip(body.inputs, (turn, *carried), strict=True))
        del carried
        goes_on, *carried = body.run(values)
    return carried


def all_nodes(block: Any) -> Iterator[Any]:
    for node in block.nodes():
        yield node
        for inner in node.blocks():
            yield from all_nodes(inner)


def _numbers(values: Any) -> list[int]:
    return [value.unique() for value in values]


def _touched(node: Any) -> Iterator[int]:
    """All that a node reads or makes, with what its blocks do."""
    yield from _numbers((*node.inputs(), *node.outputs()))
    for block in node.blocks():
        yield from _numbers(block.outputs())
        for inner in block.nodes():
            yield from _touched(inner)
