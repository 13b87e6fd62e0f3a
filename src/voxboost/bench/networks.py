"""The benchmark networks, built from their own packages' classes."""

import importlib.metadata
import itertools
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

from voxboost.core import torch_scripts


def nnunet(classes: int = 25, features: tuple[int, ...] = (32, 64, 128, 256, 320, 320), rank: int = 3) -> nn.Module:
    from dynamic_network_architectures.architectures.unet import PlainConvUNet

    return PlainConvUNet(
        input_channels=1,
        n_stages=len(features),
        features_per_stage=features,
        conv_op=nn.Conv3d if rank == 3 else nn.Conv2d,
        kernel_sizes=3,
        strides=[1] + [2] * (len(features) - 1),
        n_conv_per_stage=2,
        num_classes=classes,
        n_conv_per_stage_decoder=2,
        conv_bias=True,
        norm_op=nn.InstanceNorm3d if rank == 3 else nn.InstanceNorm2d,
        norm_op_kwargs={"affine": True},
        nonlin=nn.LeakyReLU,
        nonlin_kwargs={"inplace": True},
    )


class FunctionalUNet(nn.Module):
    """As research code is often written: only the convolutions are modules."""

    def __init__(self, widths: tuple[int, ...] = (32, 64, 128, 256), classes: int = 14) -> None:
        super().__init__()

        def pair(inputs: int, outputs: int) -> nn.ModuleList:
            return nn.ModuleList(nn.Conv3d(channels, outputs, 3, padding=1) for channels in (inputs, outputs))

        self.down = nn.ModuleList(map(pair, (1, *widths), widths))
        self.up = nn.ModuleList(pair(deep + skip, skip) for deep, skip in itertools.pairwise(widths[::-1]))
        self.head = nn.Conv3d(widths[0], classes, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        skips = []
        for level, (first, second) in enumerate(self.down):  # type: ignore[misc]
            x = F.relu(F.instance_norm(first(F.max_pool3d(x, 2) if level else x)))  # type: ignore[has-type]
            skips.append(x := F.relu(x + F.instance_norm(second(x))))  # type: ignore[has-type]
        skips.pop()
        for convolutions in self.up:
            x = torch.cat([skips.pop(), F.interpolate(x, scale_factor=2.0, mode="trilinear")], 1)
            for convolution in convolutions:  # type: ignore[attr-defined]
                x = F.relu(F.instance_norm(convolution(x)))
        return self.head(x)


def monai_network(name: str) -> nn.Module:
    torch_scripts.let_monai_import()
    from monai.networks import nets

    if name == "SegResNet":
        return nets.SegResNet(init_filters=32, out_channels=25)
    if name == "BasicUNet":
        return nets.BasicUNet(out_channels=14)
    if name == "DynUNet":
        return nets.DynUNet(3, 1, 14, [3] * 5, [1, 2, 2, 2, 2], [2] * 4, res_block=True)
    return nets.UNet(3, 1, 2, (16, 32, 64, 128, 256), (2, 2, 2, 2), num_res_units=2, norm="batch")


def meshnet(folder: Path) -> nn.Module:
    """Brainchop's pretrained network for 18 brain structures."""
    from safetensors.torch import load_file

    layers: list[nn.Module] = []
    for index, dilation in enumerate((1, 2, 4, 8, 16, 8, 4, 2, 1)):
        layers += [nn.Conv3d(30 if index else 1, 30, 3, padding=dilation, dilation=dilation), nn.ELU()]
    model = nn.Sequential(*layers, nn.Conv3d(30, 18, 1))
    model.load_state_dict(load_file(folder / "meshnet18.safetensors"))
    return model


def head_scan(folder: Path) -> torch.Tensor:
    import nibabel
    import numpy

    scan = numpy.asarray(nibabel.load(folder / "head_t1.nii.gz").dataobj, dtype=numpy.float32)
    return torch.from_numpy(scan / numpy.percentile(scan, 95)).float().contiguous()[None, None]


def deepbet(name: str = "model") -> nn.Module:
    """The pretrained brain extraction network in the `deepbet` package, which is TorchScript."""
    try:
        path = importlib.metadata.distribution("deepbet").locate_file(f"data/models/{name}.pt")
    except importlib.metadata.PackageNotFoundError:
        raise ValueError("this needs deepbet's model: pip install --no-deps deepbet") from None
    with open(str(path), "rb") as file:
        return torch_scripts.load(file).eval()


def normalised_head_scan(folder: Path) -> torch.Tensor:
    """With the mean and the spread that deepbet was trained on."""
    scan = head_scan(folder)
    scan = scan.clamp(max=float(scan.flatten()[::8].quantile(0.995)))
    return (scan - scan.mean()) / scan.std() * 0.226 + 0.449
