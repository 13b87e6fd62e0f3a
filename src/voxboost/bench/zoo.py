"""Current networks at their published widths, built from their own packages' classes, with random weights."""

import importlib
import importlib.util
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import nn

from voxboost.bench import networks
from voxboost.core import torch_scripts


class Entry(NamedTuple):
    build: Callable[[], nn.Module]
    shape: tuple[int, ...]
    package: str


class _OneToOne(nn.Module):
    """Gives every peer one input and one result."""

    def __init__(self, network: nn.Module, call: Callable[[Any, torch.Tensor], torch.Tensor]) -> None:
        super().__init__()
        self.network, self._call = network, call

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self._call(self.network, x)


def _made(path: str, /, *args: Any, **kwargs: Any) -> nn.Module:
    torch_scripts.let_monai_import()
    module, _, name = path.rpartition(".")
    return getattr(importlib.import_module(module), name)(*args, **kwargs)


def _monai(name: str, /, *args: Any, **kwargs: Any) -> nn.Module:
    return _made(f"monai.networks.nets.{name}", *args, **kwargs)


def _without_torchvision(path: str, /, **kwargs: Any) -> nn.Module:
    """For packages that import it and never call it. It does not load beside a CPU-only torch."""
    parts = "", ".ops", ".ops.misc", ".models", ".models.feature_extraction", ".datasets", ".transforms"
    missing = () if importlib.util.find_spec("torchvision") else (*parts, ".transforms.functional")
    names = [f"torchvision{part}" for part in missing]
    sys.modules.update(dict.fromkeys(names, mock.MagicMock(FrozenBatchNorm2d=type("Frozen", (), {}))))
    try:
        return _made(path, **kwargs)
    finally:
        for name in names:  # diffusers would take the stand-in for the package
            del sys.modules[name]


def _residual_nnunet() -> nn.Module:
    return _made(
        "dynamic_network_architectures.architectures.unet.ResidualEncoderUNet",
        *(1, 6, (32, 64, 128, 256, 320, 320), nn.Conv3d, 3, [1, 2, 2, 2, 2, 2], (1, 3, 4, 6, 6, 6), 14, 1),
        conv_bias=True,
        norm_op=nn.InstanceNorm3d,
        norm_op_kwargs={"affine": True},
        nonlin=nn.LeakyReLU,
        nonlin_kwargs={"inplace": True},
    )


def _diffusion() -> nn.Module:
    sizes = {"channels": (64, 128, 256, 512), "attention_levels": (False, False, True, True), "num_head_channels": 64}
    return _OneToOne(_monai("DiffusionModelUNet", 3, 4, 4, **sizes), lambda network, x: network(x, torch.tensor([500])))


def _autoencoder() -> nn.Module:
    sizes = {"channels": (64, 128, 256), "num_res_blocks": 2, "attention_levels": (False,) * 3, "latent_channels": 4}
    return _OneToOne(_monai("AutoencoderKL", 3, **sizes), lambda network, x: network.reconstruct(x))


def _vista() -> nn.Module:
    return _OneToOne(_monai("vista3d132"), lambda network, x: network(x, class_vector=torch.tensor([[1], [2]])))


def _voxelmorph() -> nn.Module:
    return _OneToOne(_monai("VoxelMorph"), lambda network, x: network(x[:, :1], x[:, 1:])[0])


def _video_decoder(name: str) -> nn.Module:
    network: Any = _made(f"diffusers.{name}")
    network.encoder = None
    return _OneToOne(network, lambda network, x: network.decode(x).sample)


def _video_classifier(name: str) -> nn.Module:
    """A softmax of random weights is nearly constant, and would hide any error."""
    return _without_torchvision(f"pytorchvideo.models.hub.{name}", head_activation=None)


def _cube(side: int, channels: int = 1, batch: int = 1) -> tuple[int, ...]:
    return batch, channels, side, side, side


_NNUNET = "dynamic_network_architectures"
_SWIN = {"in_channels": 1, "out_channels": 14, "feature_size": 48}
_RESNET = {"spatial_dims": 3, "n_input_channels": 1}
_MEDNEXT = "monai.networks.nets.mednext.create_mednext"
_PRIMUS = {"input_channels": 1, "output_channels": 14, "patch_embed_size": (8, 8, 8), "input_shape": (96, 96, 96)}
IMAGE_NNUNET = "nnU-Net in 2D"
ZOO = {
    "SwinUNETR": Entry(partial(_monai, "SwinUNETR", **_SWIN), _cube(64), "monai"),
    "UNETR": Entry(partial(_monai, "UNETR", 1, 14, 96), _cube(96), "monai"),
    "MedNeXt-S": Entry(partial(_made, _MEDNEXT, "S", out_channels=14), _cube(80), "monai"),
    "SegResNetDS": Entry(partial(_monai, "SegResNetDS", init_filters=32, norm="instance"), _cube(64), "monai"),
    "VISTA3D": Entry(_vista, (1, 1, 48, 64, 64), "monai"),
    "AttentionUnet": Entry(
        partial(_monai, "AttentionUnet", 3, 1, 14, (32, 64, 128, 256, 512), (2, 2, 2, 2)), _cube(80), "monai"
    ),
    "DenseNet121": Entry(partial(_monai, "DenseNet121", 3, 1, 2), _cube(128, batch=2), "monai"),
    "ResNet-50": Entry(partial(_monai, "resnet50", **_RESNET), _cube(80), "monai"),
    "DiffusionModelUNet": Entry(_diffusion, _cube(32, channels=4), "monai"),
    "AutoencoderKL": Entry(_autoencoder, _cube(32), "monai"),
    "VoxelMorph": Entry(_voxelmorph, _cube(96, channels=2), "monai"),
    "ResidualEncoderUNet": Entry(_residual_nnunet, _cube(64), _NNUNET),
    IMAGE_NNUNET: Entry(partial(networks.nnunet, 14, (32, 64, 128, 256, *[512] * 4), 2), (2, 1, 512, 512), _NNUNET),
    "PrimusS": Entry(
        partial(_without_torchvision, f"{_NNUNET}.architectures.primus.PrimusS", **_PRIMUS), _cube(96), "timm"
    ),
    "Wan decoder": Entry(partial(_video_decoder, "AutoencoderKLWan"), (1, 16, 2, 8, 10), "diffusers"),
    "CogVideoX decoder": Entry(partial(_video_decoder, "AutoencoderKLCogVideoX"), (1, 16, 2, 6, 6), "diffusers"),
    "X3D-M": Entry(partial(_video_classifier, "x3d_m"), (2, 3, 16, 224, 224), "pytorchvideo"),
    "R(2+1)D-50": Entry(partial(_video_classifier, "r2plus1d_r50"), (1, 3, 16, 224, 224), "pytorchvideo"),
    "UNet3D": Entry(partial(_made, "pytorch3dunet.unet3d.model.UNet3D", 1, 2), _cube(64), "pytorch3dunet"),
}


def build(name: str) -> nn.Module:
    """A layer that starts at zero, or a batch norm with no statistics, would hide the layers before it."""
    model = ZOO[name].build()
    for parameter in model.parameters():
        if not parameter.any():
            parameter.data.normal_(std=0.05)
    torch.optim.swa_utils.update_bn([torch.randn(ZOO[name].shape)], model)
    return model


def installed() -> list[str]:
    return [name for name, entry in ZOO.items() if importlib.util.find_spec(entry.package)]
