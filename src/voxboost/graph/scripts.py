"""What TorchScript's own graph says about whether a trace of it would stay true."""

from collections.abc import Iterator
from typing import Any

STEERED = "it branches on a tensor's values"
_CHANGES_ITSELF = "it changes its own attributes"
_OBSTACLES = {
    "prim::SetAttr": _CHANGES_ITSELF,
    "prim::Print": "it prints",
    "prim::PythonOp": "it calls Python",
    "prim::CallMethod": "it calls a method that TorchScript cannot inline",
    "prim::ModuleContainerIndex": "it picks a submodule while it runs",
    "prim::fork": "it forks",
    "prim::ConstantMKLDNNTensor": "it is optimised for oneDNN",
    "prim::data": "it uses a tensor's .data",
}
_TO_NUMBERS = ("item", "Bool", "Int", "Float", "IntImplicit", "FloatImplicit", "ScalarImplicit", "is_nonzero", "equal")
_EDITS = (
    "append",
    "extend",
    "insert",
    "pop",
    "clear",
    "remove",
    "reverse",
    "sort",
    "update",
    "setdefault",
    "_set_item",
    "Delete",
)


def obstacle(graph: Any) -> str | None:
    if found := next((why for kind, why in _OBSTACLES.items() if graph.findNode(kind)), None):
        return found
    for kind in ("prim::tolist", *(f"aten::{name}" for name in _TO_NUMBERS)):
        if not all(_is_made_of_numbers(value) for node in graph.findAllNodes(kind) for value in node.inputs()):
            return STEERED
    if any(map(_writes_to_a_constant, _all_nodes(graph))):
        return _CHANGES_ITSELF
    edited = [next(node.inputs()) for name in _EDITS for node in graph.findAllNodes(f"aten::{name}")]
    holds_container = any(_is_container(node.output()) for node in graph.findAllNodes("prim::GetAttr"))
    is_own = all(
        value.node().kind() in ("prim::ListConstruct", "prim::DictConstruct") for value in filter(_is_container, edited)
    )
    return _CHANGES_ITSELF if holds_container and not is_own else None


def _all_nodes(block: Any) -> Iterator[Any]:
    for node in block.nodes():
        yield node
        for inner in node.blocks():
            yield from _all_nodes(inner)


def _writes_to_a_constant(node: Any) -> bool:
    """`torch.jit.trace` makes one of a tensor that is not a buffer, and all copies of the module share it."""
    if "(a!)" not in node.schema() or not node.inputsSize():
        return False
    maker = node.inputsAt(0).node()
    while "Tensor(a" in maker.schema():  # a view
        maker = maker.inputsAt(0).node()
    return bool(maker.kind() == "prim::Constant")


def _is_container(value: Any) -> bool:
    return value.type().kind() in ("ListType", "DictType")


def _is_made_of_numbers(value: Any) -> bool:
    """A traced model does its arithmetic on sizes in tensors, and that is harmless."""
    node = value.node()
    if value.type().kind() != "TensorType" or node.kind() in ("prim::NumToTensor", "prim::Constant"):
        return True
    return node.kind().startswith("aten::") and all(
        not _is_container(each) and _is_made_of_numbers(each) for each in node.inputs()
    )


def attribute_paths(graph: Any) -> Iterator[str]:
    """Of all that the graph reads from its module, apart from submodules."""
    module = next(graph.inputs())
    for node in graph.findAllNodes("prim::GetAttr"):
        if any(use.user.kind() != "prim::GetAttr" for use in node.output().uses()):
            path = [node.s("name")]
            while node.input().node().kind() == "prim::GetAttr":
                node = node.input().node()
                path.append(node.s("name"))
            if node.input().unique() == module.unique():
                yield ".".join(reversed(path))
