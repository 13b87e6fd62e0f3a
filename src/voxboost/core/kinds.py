"""What a look at a model's modules can tell. It needs only torch, so looking loads none of the kernels."""

import functools
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from voxboost.core import torch_private

# Their code calls only torch's operators, takes one path for inputs of one shape, and keeps no tensor.
PLAIN_LAYERS = (
    *("torch.nn.modules.", "dynamic_network_architectures."),
    *(
        f"monai.networks.nets.{name}"
        for name in ("attentionunet", "basic_unet", "dynunet", "segresnet", "unet", "vnet")
    ),
    *(f"monai.networks.blocks.{name}" for name in ("acti_norm", "convolutions", "dynunet", "segresnet", "upsample")),
)

_VOLUME_LAYERS = (
    *(nn.Conv3d, nn.ConvTranspose3d, nn.BatchNorm3d, nn.InstanceNorm3d, nn.Bilinear),
    *(nn.MaxPool3d, nn.AdaptiveMaxPool3d, nn.AvgPool3d, nn.AdaptiveAvgPool3d),
    *(nn.Conv1d, nn.Conv2d, nn.ConvTranspose1d, nn.ConvTranspose2d),  # an image is a thin volume
)
_LAYERS_WITH_A_CONVOLUTION = 6
_UNPOOLINGS = (nn.MaxUnpool1d, nn.MaxUnpool2d, nn.MaxUnpool3d)
_NAMES_OF_INDICES = {
    "return_indices",
    *(name.format(rank) for name in ("max_unpool{}d", "max_pool{}d_with_indices") for rank in (1, 2, 3)),
}


def is_volume_layer(module: nn.Module) -> bool:
    if isinstance(module, _VOLUME_LAYERS):
        return True
    own = weights(module) if isinstance(module, torch.jit.ScriptModule) else module.parameters(recurse=False)
    return any(not nn.parameter.is_lazy(each) and each.dim() in (4, 5) for each in own)


def may_take_volumes(module: nn.Module) -> bool:
    return isinstance(module, (nn.GroupNorm, nn.Upsample, torch.jit.ScriptModule)) or is_volume_layer(module)


def is_made_of(model: nn.Module, modules: tuple[str, ...]) -> bool:
    """Whether all its layers are classes from these Python modules, with no hook and nothing in place of `forward`."""
    waiting, seen = [model], set()
    while waiting:
        if (layer := waiting.pop()) is not None and id(layer) not in seen:
            state = vars(layer)
            is_altered = "forward" in state or state[torch_private.FORWARD_HOOKS] or state[torch_private.PRE_HOOKS]
            if is_altered or state.get(torch_private.COMPILED_CALL) or not type(layer).__module__.startswith(modules):
                return False
            seen.add(id(layer))
            waiting += state[torch_private.CHILDREN].values()
    return not (torch_private.global_hooks() or torch_private.global_pre_hooks())


def light_layers(model: nn.Module) -> int:
    """About how many of its layers can gain only passes over memory, and have no dense convolution to pay for them."""
    holders = (each for each in model.modules() if any(map(is_volume_layer, each.modules())))  # the rest step out
    layers = sum(next(child.children(), None) is None for each in holders for child in each.children())
    shapes = (each.shape for each in weights(model) if not nn.parameter.is_lazy(each))
    return max(layers - _LAYERS_WITH_A_CONVOLUTION * sum(each[2:].numel() > 1 and each[1] > 1 for each in shapes), 0)


def weights(model: nn.Module) -> Iterator[torch.Tensor]:
    parameters = list(model.parameters())
    yield from parameters
    if not parameters and isinstance(model, torch.jit.ScriptModule) and hasattr(model, "inlined_graph"):
        graph: Any = model.inlined_graph  # freezing makes constants of them
        constants = graph.findAllNodes("prim::Constant")
        values = (node.output().toIValue() for node in constants if node.output().type().kind() == "TensorType")
        yield from (each for each in values if isinstance(each, torch.Tensor) and each.dim() > 1)


def name_of(model: object) -> str:
    return getattr(model, "original_name", None) or type(model).__name__  # TorchScript keeps its class's there


def index_pools(model: nn.Module) -> int:
    return sum(bool(getattr(each, "return_indices", False)) for each in model.modules())


def uses_pooling_indices(model: nn.Module) -> bool:
    """Winograd's rounding breaks ties between equal values, which moves the indices of a max pooling.

    Where this look misses it, the first call computes the pooling's input twice.
    """
    if index_pools(model) or any(isinstance(each, _UNPOOLINGS) for each in model.modules()):
        return True
    classes = {
        base for each in model.modules() for base in type(each).__mro__ if not base.__module__.startswith("torch.")
    }
    codes = (getattr(member, "__code__", None) for base in classes for member in vars(base).values())
    return any(_code_mentions_indices(code) for code in codes if isinstance(code, types.CodeType))


@functools.lru_cache(4096)
def _code_mentions_indices(code: types.CodeType) -> bool:
    return _mentions_indices((*code.co_names, *code.co_consts))


def _mentions_indices(thing: Any) -> bool:
    if isinstance(thing, types.CodeType):
        return _code_mentions_indices(thing)
    if isinstance(thing, tuple):
        return any(map(_mentions_indices, thing))
    return isinstance(thing, str) and thing in _NAMES_OF_INDICES
