"""Runs nnU-Net's architecture over a real MRI, stock and then accelerated.

The scan is the MNI152 2009 template (McConnell Brain Imaging Centre), as nilearn ships it.
"""

import itertools
import time

import torch
from dynamic_network_architectures.architectures.unet import PlainConvUNet
from nilearn.datasets import load_mni152_template
from rich.progress import track
from torch import nn

import voxboost

PATCH = 128


def untrained_nnunet() -> nn.Module:
    torch.manual_seed(0)
    return PlainConvUNet(
        1, 6, [32, 64, 128, 256, 320, 320], nn.Conv3d, 3, [1, 2, 2, 2, 2, 2], 2, 25, 2,
        conv_bias=True, norm_op=nn.InstanceNorm3d, norm_op_kwargs={"affine": True},
        nonlin=nn.LeakyReLU, nonlin_kwargs={"inplace": True},
    ).eval()  # fmt: skip


@torch.no_grad()
def segment(model: nn.Module, scan: torch.Tensor, name: str) -> tuple[torch.Tensor, float]:
    """Labels for the whole scan, patch by patch, and the seconds that they took."""
    labels, start = torch.empty(scan.shape, dtype=torch.uint8), time.perf_counter()
    corners = itertools.product(*([*range(0, size - PATCH, PATCH), size - PATCH] for size in scan.shape))
    for corner in track(list(corners), f"{name:8}"):
        window = tuple(slice(first, first + PATCH) for first in corner)
        labels[window] = model(scan[window][None, None]).max(1).indices[0]
    return labels, time.perf_counter() - start


def main() -> None:
    scan = torch.from_numpy(load_mni152_template(resolution=1).get_fdata()).float().contiguous()
    scan = (scan - scan.mean()) / scan.std()
    size = "×".join(map(str, scan.shape))
    print(f"nnU-Net over the MNI152 template, {size} voxels, on {torch.get_num_threads()} threads.")
    print("The weights are untrained: the work is real, but the labels mean nothing.")
    model = untrained_nnunet()
    expected, stock_seconds = segment(model, scan, "stock")
    model = voxboost.accelerate(model)
    labels, seconds = segment(model, scan, "voxboost")
    print(f"stock     {stock_seconds:6.1f} s")
    print(f"voxboost  {seconds:6.1f} s, {stock_seconds / seconds:.1f} times faster, compiling included")
    print(f"{(labels == expected).double().mean():.4%} of the labels agree")


if __name__ == "__main__":
    main()
