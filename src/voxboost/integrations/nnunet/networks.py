"""Builds the network that the plans describe. Plans may name only torch's layers and nnU-Net's architectures."""

import importlib
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from voxboost.integrations.nnunet.plans import Unsupported

_ARCHITECTURES = ("PlainConvUNet", "ResidualEncoderUNet", "ResidualUNet")
# Words in the names of nnU-Net's trainers and of published ones, which vary only how the planned network is trained.
_VARIATIONS = re.compile(
    r"nnUNetTrainer(_|\d|k(?![a-z])|ep(ochs?)?|en(?=\d)|NoMirroring|onlyMirror|NoDA|noDummy2DDA|DA(Ext)?|Seg|Ord|warmup"
    r"|CosAnneal|Vanilla|Ada[mn]|Dice|CE|TopK|Loss|LS|noSmooth|NoDeepSupervision|(probabilistic|unbalanced)Oversampling"
    r"|BN|SkeletonRecall|MOSAIC|(Half|Quarter)LR)*",
    re.IGNORECASE,
)
# These would change a network and leave its weights fitting.
_OTHER_LAYERS = re.compile(r"(?i:relu|gelu|silu|mish|swish|groupnorm|layernorm|sigmoid|tanh|regress)|ELU|GN(?![A-Z])")


def check_trainer(name: str) -> list[str]:
    """Gives notes for the user. Whether the weights fit shows when they are loaded."""
    if _VARIATIONS.fullmatch(name):
        return []
    advice = "may have changed the network in a way that its weights do not show. If it has not, pass --any-trainer"
    if "nnUNetTrainer" not in name or _OTHER_LAYERS.search(name):
        raise Unsupported(f"the trainer {name} {advice}")
    return [f"the weights fit the planned network, which is used. But the trainer {name} is not known, and {advice}."]


def build(
    configuration: Mapping[str, Any], trainer: str, channels: int, classes: int, state: Mapping[str, Any]
) -> nn.Module:
    architecture = configuration.get("architecture") or _from_old_plans(configuration)
    package, _, name = architecture["network_class_name"].rpartition(".")
    if name not in _ARCHITECTURES or not package.startswith("dynamic_network_architectures."):
        raise Unsupported(f"the architecture {architecture['network_class_name']} is not supported")
    arguments = {**architecture["arch_kwargs"], "deep_supervision": False}
    for key in architecture["_kw_requires_import"]:
        arguments[key] = arguments[key] and _layer(arguments[key])
    if "BN" in trainer and any(key.endswith("running_mean") for key in state):
        norm = nn.BatchNorm2d if arguments["conv_op"] is nn.Conv2d else nn.BatchNorm3d
        arguments.update(norm_op=norm, norm_op_kwargs={"eps": 1e-5, "affine": True})
    kind = getattr(importlib.import_module("dynamic_network_architectures.architectures.unet"), name)
    with torch.device("meta"):  # so that no time goes on random weights
        network = kind(input_channels=channels, num_classes=classes, **arguments)
    network.load_state_dict(state, assign=True)
    return network.float().eval()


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
        "network_class_name": f"dynamic_network_architectures.architectures.unet.{name}",
        "arch_kwargs": {**arguments, **layers},
        "_kw_requires_import": list(layers),
    }
