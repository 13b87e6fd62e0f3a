"""Builds the network that the plans describe. Plans may name only torch's layers and nnU-Net's architectures."""

import importlib
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from voxboost.integrations.nnunet.plans import Unsupported

_ARCHITECTURES = ("PlainConvUNet", "ResidualEncoderUNet", "ResidualUNet")
_MODULE = "dynamic_network_architectures.architectures.unet"


def architecture_of(configuration: Mapping[str, Any]) -> dict[str, Any]:
    """With every name checked and respelled, since nnU-Net imports and calls whatever the plans name."""
    architecture = configuration.get("architecture") or _from_old_plans(configuration)
    package, _, name = architecture["network_class_name"].rpartition(".")
    if name not in _ARCHITECTURES or not package.startswith("dynamic_network_architectures."):
        raise Unsupported(f"the architecture {architecture['network_class_name']} is not supported")
    arguments, imported = dict(architecture["arch_kwargs"]), list(architecture["_kw_requires_import"])
    for key in {*imported, *(key for key, value in arguments.items() if isinstance(value, str))}:
        kind = arguments[key] and _layer(arguments[key])
        arguments[key] = kind and f"{kind.__module__}.{kind.__name__}"
    return {"network_class_name": f"{_MODULE}.{name}", "arch_kwargs": arguments, "_kw_requires_import": imported}


def build(
    configuration: Mapping[str, Any], trainer: str, channels: int, classes: int, state: Mapping[str, Any]
) -> nn.Module:
    """On the meta device, so that no time goes on random weights. The `state` shows only which norms it has."""
    architecture = architecture_of(configuration)
    arguments = {**architecture["arch_kwargs"], "deep_supervision": False}
    for key in architecture["_kw_requires_import"]:
        arguments[key] = arguments[key] and _layer(arguments[key])
    if "BN" in trainer and any(str(key).endswith("running_mean") for key in state):
        norm = nn.BatchNorm2d if arguments["conv_op"] is nn.Conv2d else nn.BatchNorm3d
        arguments.update(norm_op=norm, norm_op_kwargs={"eps": 1e-5, "affine": True})
    _check_patch(configuration["patch_size"], arguments)
    kind = getattr(importlib.import_module(_MODULE), architecture["network_class_name"].rpartition(".")[2])
    with torch.device("meta"):
        network: nn.Module = kind(input_channels=channels, num_classes=classes, **arguments)
    return network


def _check_patch(patch: Sequence[int], arguments: Mapping[str, Any]) -> None:
    """The decoder could not join its skip connections otherwise."""
    if arguments["conv_op"] is not getattr(nn, f"Conv{len(patch)}d"):
        raise ValueError(f"patch_size {patch} does not fit a network of {arguments['conv_op'].__name__}")
    strides = arguments["strides"]
    given = [strides] * arguments["n_stages"] if isinstance(strides, int) else strides
    stages = [[each] * len(patch) if isinstance(each, int) else each for each in given]
    if not all(len(each) == len(patch) and all(type(step) is int and step > 0 for step in each) for each in stages):
        raise ValueError(f"strides must be {len(patch)} whole numbers above 0 for each stage, not {strides}")
    total = [math.prod(steps) for steps in zip(*stages, strict=True)]
    if any(side % step for side, step in zip(patch, total, strict=True)):
        raise ValueError(f"patch_size {patch} must be a multiple of {total}, for the network's strides")
    if list(patch) == total and arguments.get("norm_op") in (nn.InstanceNorm2d, nn.InstanceNorm3d):
        raise ValueError(f"patch_size {patch} leaves the deepest stage one voxel, which cannot be normalised")


def _layer(path: str) -> type:
    kind = getattr(nn, path.rpartition(".")[2], None)
    if not path.startswith("torch.nn.") or not isinstance(kind, type) or not issubclass(kind, nn.Module):
        raise Unsupported(f"the layer {path} is not supported")
    return kind


def _from_old_plans(configuration: Mapping[str, Any]) -> dict[str, Any]:
    """Plans from before nnU-Net 2.3 describe the network in their own words."""
    name, depths = configuration["UNet_class_name"], configuration["n_conv_per_stage_encoder"]
    widths = [configuration["UNet_base_num_features"] * 2**stage for stage in range(len(depths))]
    rank = len(configuration["patch_size"])
    layers = {
        "conv_op": f"torch.nn.Conv{rank}d",
        "norm_op": f"torch.nn.InstanceNorm{rank}d",
        "nonlin": "torch.nn.LeakyReLU",
    }
    arguments = {
        "n_stages": len(depths),
        "features_per_stage": [min(width, configuration["unet_max_num_features"]) for width in widths],
        "kernel_sizes": configuration["conv_kernel_sizes"],
        "strides": configuration["pool_op_kernel_sizes"],
        "n_conv_per_stage" if name == "PlainConvUNet" else "n_blocks_per_stage": depths,
        "n_conv_per_stage_decoder": configuration["n_conv_per_stage_decoder"],
        "conv_bias": True,
        "norm_op_kwargs": {"eps": 1e-5, "affine": True},
        "nonlin_kwargs": {"inplace": True},
    }
    return {
        "network_class_name": f"{_MODULE}.{name}",
        "arch_kwargs": {**arguments, **layers},
        "_kw_requires_import": list(layers),
    }
