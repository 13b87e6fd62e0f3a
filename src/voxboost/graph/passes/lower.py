"""Turns the calls that we have kernels for into steps."""

from typing import Any

from torch.fx import Graph, Node

from voxboost.core.fusion import Activation
from voxboost.graph import calls, facts, steps
from voxboost.graph.effects import Effects, allocates, asks_only_for_shape, is_opaque, nodes_between
from voxboost.graph.passes.editing import become

_Arguments = dict[str, Any]
_Lowered = tuple[Any, _Arguments] | None

_WINDOW = ("kernel_size", "stride", "padding")
_RESAMPLINGS = {
    "max_pool3d": (*_WINDOW, "dilation", "ceil_mode", "return_indices"),
    "avg_pool3d": (*_WINDOW, "ceil_mode", "count_include_pad", "divisor_override"),
    "adaptive_max_pool3d": ("output_size", "return_indices"),
    "adaptive_avg_pool3d": ("output_size",),
    "interpolate": ("size", "scale_factor", "mode", "align_corners", "recompute_scale_factor"),
}
_UPSAMPLINGS = {
    "upsample_nearest3d": "nearest",
    "_upsample_nearest_exact3d": "nearest-exact",
    "upsample_trilinear3d": "trilinear",
}
_CONVOLUTION = ("weight", "bias", "stride", "padding", "dilation", "groups", "transposed", "output_padding")
_NORMS = ("batch_norm", "instance_norm", "group_norm")
_ACTIVATIONS = ("relu", "leaky_relu", "prelu", "elu", "silu", "gelu")
_KNOWN = {*_RESAMPLINGS, *_UPSAMPLINGS, *calls.CONVOLUTIONS, *_NORMS, *_ACTIVATIONS, "add", "cat"}
_MOST_PARTS = 16  # of a `cat`; each adds to its kernel's code


def run(graph: Graph, inference: bool, winograd: bool) -> None:
    effects = Effects(Graph())  # of the nodes so far, as they end up
    seen: set[Node] = set()
    for node in graph.nodes:
        name = (calls.name_of(node) or "").removesuffix("_")
        arguments = calls.arguments_of(node) if name in _KNOWN and facts.is_volume(node) else None
        lowered = arguments and _lower(node, name, arguments, inference, winograd)
        if (
            arguments
            and lowered
            and (not calls.is_in_place(node) or _take_over(node, arguments["input"], seen, effects))
        ):
            become(node, lowered[0], **lowered[1])
        effects.add(node)
        seen.add(node)


def _take_over(node: Node, target: Node, seen: set[Node], effects: Effects) -> bool:
    """Makes an in-place call pure, if only `target` itself could show the change."""
    earlier = [user for user in target.users if user in seen]
    only_read = all(allocates(user) or asks_only_for_shape(user) for user in earlier)
    if not allocates(target) or not only_read or effects.is_written(target):
        return False
    if any(map(is_opaque, nodes_between(target, node))):
        return False  # such as `no_grad`, under which a change in place leaves the old gradient
    target.replace_all_uses_with(node, lambda user: user is not node and user not in seen)
    return True


def _lower(node: Node, name: str, given: _Arguments, inference: bool, winograd: bool) -> _Lowered:
    x = given["input"]
    if name == "cat":
        is_simple = isinstance(x, (list, tuple)) and 1 < len(x) <= _MOST_PARTS and all(map(facts.is_volume, x))
        return (steps.cat, {"x": x}) if inference and is_simple and given["dim"] in (1, -4) else None
    if not facts.is_volume(x):
        return None
    if name == "add":
        return _add(node, x, given) if inference else None
    if name in calls.CONVOLUTIONS:
        return steps.convolution, {**{each: given[each] for each in _CONVOLUTION}, "x": x, "winograd": winograd}
    if name in _NORMS:
        return steps.norm, {**_norm(name, given), "x": x}
    if name in _ACTIVATIONS:
        return (steps.activate, {"x": x, "activation": found}) if (found := _activation(name, given)) else None
    if name in _UPSAMPLINGS and "scale_factors" in given:
        arguments = given["output_size"], given["scale_factors"], _UPSAMPLINGS[name], given.get("align_corners"), None
        return steps.resample, {"x": x, "kind": "interpolate", "arguments": arguments}
    if name in _RESAMPLINGS and not given.get("antialias"):
        return steps.resample, {"x": x, "kind": name, "arguments": [given[each] for each in _RESAMPLINGS[name]]}
    return None


def _add(node: Node, x: Node, given: _Arguments) -> _Lowered:
    other = given["other"]
    if given["alpha"] != 1 or not facts.is_volume(other) or not (steps.is_step(x) or steps.is_step(other)):
        return None
    return (
        (steps.add, {"x": x, "other": other}) if facts.look_alike(x, node) and facts.look_alike(other, node) else None
    )


def _norm(name: str, given: _Arguments) -> _Arguments:
    shared = {"kind": name.removesuffix("_norm"), **{each: given[each] for each in ("weight", "bias", "eps")}}
    if name == "group_norm":
        return {**shared, "groups": given["num_groups"], "own_statistics": True}
    return {
        **shared,
        "running": (given["running_mean"], given["running_var"]),
        "own_statistics": given["training" if name == "batch_norm" else "use_input_stats"],
        "momentum": given["momentum"],
    }


def _activation(name: str, given: _Arguments) -> Activation | None:
    if name == "gelu":
        return {"none": Activation("gelu"), "tanh": Activation("gelu_tanh")}.get(given["approximate"])
    if name == "elu" and (given.get("scale", 1), given.get("input_scale", 1)) != (1, 1):
        return None
    return Activation(name, given.get("negative_slope") or given.get("alpha", 0.0), given.get("weight"))
