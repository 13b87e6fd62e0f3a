"""Networks whose logits are averaged, each made ready for patches of one shape."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.fx import GraphModule, Node

from voxboost.core import torch_tracing, torch_versions
from voxboost.graph import calls
from voxboost.graph import entrance as graphs
from voxboost.graph import head as heads
from voxboost.graph.optimiser import Settings
from voxboost.graph.tracing import Traces, Untraceable
from voxboost.modules import entrance as modules
from voxboost.modules import swap

LEAST_TRACED_VOXELS = 1 << 22  # with less work than this, tracing costs more than it saves


class Ensemble:
    """Gives features to blend, from which `logits` makes logits.

    A final 1×1×1 convolution is linear, so its inputs are blended where they are fewer than the classes.
    """

    def __init__(
        self, models: Sequence[nn.Module], shape: Sequence[int], traced: bool, only_logits: bool = False
    ) -> None:
        """The models are in evaluation mode. With `only_logits`, a model must give nothing else."""
        self._only_logits = only_logits
        first = next((each for each in models[0].parameters() if each.is_floating_point()), torch.empty(0))
        self.device, self._dtype, self._models = first.device, first.dtype, models
        self._head: heads.Head | None = None
        self._members: list[Callable[[torch.Tensor], Any]] = list(models)
        example = torch.empty(1, *shape, dtype=self._dtype, device=self.device)
        with torch.no_grad(), contextlib.suppress(Untraceable):
            if traced and self.device.type == "cpu":
                self._optimise([_trace(model, example, only_logits) for model in models])

    def _optimise(self, traces: Sequence[GraphModule]) -> None:
        found = [head for head in map(heads.find, traces) if head]
        has_heads = len(found) == len(traces) and len({len(head.bias) for head in found}) == 1
        if has_heads and sum(head.weight.shape[1] for head in found) < len(found[0].bias):
            weight, bias = torch.cat([head.weight for head in found], 1), torch.stack([head.bias for head in found])
            self._head = heads.Head(weight / len(found), bias.mean(0))
        self._members = [
            heads.first_result(graph, _settings(model), headless=self._head is not None)
            for graph, model in zip(traces, self._models, strict=True)
        ]

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Untraced models are accelerated for this long."""
        borrowed = [member for member in self._members if isinstance(member, nn.Module) and not _is_entered(member)]
        try:
            for model in borrowed:
                modules.enter(model, winograd=True, channels_last=True)
            with torch.no_grad():
                yield
        finally:
            for model in borrowed:
                modules.leave(model)

    def features(self, patch: torch.Tensor, mirror: Sequence[int]) -> Iterator[tuple[int, float, torch.Tensor]]:
        """For each member and reflection of the patch: its first feature, its share, and [D, H, W, features]."""
        reflections = [axes for count in range(len(mirror) + 1) for axes in itertools.combinations(mirror, count)]
        share, first = 1 / (len(reflections) * (1 if self._head else len(self._members))), 0
        for member in self._members:
            for axes in reflections:
                # A copy even when nothing is reflected, since a model may overwrite its input.
                x = patch.flip([axis + 1 for axis in axes]).to(self.device, self._dtype).contiguous()
                y = _first_volume(member(x[None]), x.shape, self._only_logits)[0].permute(1, 2, 3, 0)
                count = y.shape[-1]
                yield first, share, y.flip(axes) if axes else y
                del y  # before the next pass needs the memory
            first += count if self._head else 0

    def feature_count(self, first_count: int) -> int:
        return self._head.weight.shape[1] if self._head else first_count

    def logits(self, features: torch.Tensor) -> torch.Tensor:
        if self._head is None:
            return features
        with torch.autocast(self.device.type, enabled=False):
            return nn.functional.linear(features, *self._head)


def _trace(model: nn.Module, example: torch.Tensor, only_logits: bool) -> GraphModule:
    model = graphs.leave(model)
    if any(torch_tracing.is_compiled(each) for each in model.modules() if not isinstance(each, torch.jit.ScriptModule)):
        raise Untraceable("it is compiled")
    if not graphs.accepts(model) and any(map(torch_versions.has_hooks, model.modules())):
        raise Untraceable("its hooks must run for every patch")
    if not graphs.accepts(model) and not all(map(_keeps_no_state, model.modules())):
        raise Untraceable("its code may keep what it is given")
    traced, structure = Traces(model, Settings()).record((example,), {})
    if not structure.num_leaves or (only_logits and not structure.is_leaf()):
        raise Untraceable("its result is not logits")
    if graphs.accepts(model) and any(map(_is_training, traced.graph.nodes)):
        raise ValueError("the model was saved in training mode, so its labels would be unreliable: call .eval() first")
    return traced


def _keeps_no_state(module: nn.Module) -> bool:
    is_known = type(module).__module__.startswith(("torch.nn.modules.", "dynamic_network_architectures."))
    return is_known and "forward" not in vars(module) and not isinstance(module, nn.modules.lazy.LazyModuleMixin)


def _is_training(node: Node) -> bool:
    name = calls.name_of(node) or ""
    given = (calls.arguments_of(node) if "dropout" in name or name == "batch_norm" else None) or {}
    return bool(given.get("train") and given["p"]) or bool(given.get("training") and given.get("running_mean"))


def _settings(model: nn.Module) -> Settings:
    return model.settings if isinstance(model, graphs.OptimisedModule) else Settings(modules.uses_winograd(model))


def _is_entered(model: nn.Module) -> bool:
    if graphs.accepts(model):
        return True
    return any(isinstance(each, swap.Accelerated) or torch_tracing.is_compiled(each) for each in model.modules())


def _first_volume(result: Any, shape: Sequence[int], alone: bool) -> torch.Tensor:
    """Deep supervision puts the finest result first."""
    y = result if alone else next(iter(torch_tracing.flatten(result)[0]), None)
    if not isinstance(y, torch.Tensor) or y.dim() != 5 or y.shape[2:] != shape[1:] or len(y) != 1:
        found = list(y.shape) if isinstance(y, torch.Tensor) else type(y).__name__
        raise NotSegmentation(f"the model must give logits [1, classes, {str(list(shape[1:]))[1:]}, but gave {found}")
    return y.as_subclass(torch.Tensor)


class NotSegmentation(ValueError):
    """The model's result is not a value for each voxel."""
