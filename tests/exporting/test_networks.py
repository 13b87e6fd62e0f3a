"""Whole networks, from a module and from both of torch's ONNX exporters, run from C."""

import itertools

import libraries
import onnx_files
import pytest
import torch
import zoo
from dynamic_network_architectures.architectures.unet import ResidualEncoderUNet
from libraries import error
from monai.networks import nets
from torch import nn

import voxboost
from voxboost.bench import networks
from voxboost.cli import main

pytestmark = pytest.mark.filterwarnings("ignore")


def residual_nnunet():
    layers = {"norm_op": nn.InstanceNorm3d, "norm_op_kwargs": {"affine": True}, "nonlin": nn.LeakyReLU}
    return ResidualEncoderUNet(1, 2, (8, 16), nn.Conv3d, 3, (1, 2), (1, 1), 3, (1,), True, **layers)


def meshnet():
    pairs = zip((1, 8, 8), (1, 2, 4), strict=True)
    layers = ((nn.Conv3d(inputs, 8, 3, padding=step, dilation=step), nn.ELU()) for inputs, step in pairs)
    return nn.Sequential(*itertools.chain(*layers), nn.Conv3d(8, 3, 1))


NETWORKS = {
    "nnU-Net": lambda: networks.nnunet(3, (8, 16)),
    "residual nnU-Net": residual_nnunet,
    "SegResNet": lambda: nets.SegResNet(blocks_down=(1, 1), blocks_up=(1,), num_groups=2),
    "DynUNet": lambda: nets.DynUNet(3, 1, 3, [3] * 3, [1, 2, 2], [2, 2], (8, 16, 16), res_block=True),
    "BasicUNet": lambda: nets.BasicUNet(out_channels=3, features=[8] * 6),
    "UNet": lambda: nets.UNet(3, 1, 3, (8, 16), (2,), num_res_units=2, norm="batch"),
    "MeshNet": meshnet,
}


def trained(model):
    """With norms and biases that are not the defaults."""
    for values in (*model.parameters(), *model.buffers()):
        if values.dim() == 1:
            values.data += torch.rand_like(values) / 4
    return model.eval().requires_grad_(False)


@pytest.mark.parametrize("name", NETWORKS)
def test_stocks_result_from_c(name, tmp_path, one_variant):
    model, shape = trained(NETWORKS[name]()), (1, 1, 33, 16, 18) if name == "BasicUNet" else (1, 1, 16, 16, 16)
    x, expected = (x := torch.randn(shape)), model(x)
    assert voxboost.export(model, torch.randn(shape), tmp_path / "module").has_run
    for exporter in onnx_files.EXPORTERS:
        path = onnx_files.exported(model, x, tmp_path / f"{exporter}.onnx", exporter)
        assert main(["export", str(path), "-o", str(tmp_path / exporter)]) == 0
        assert error(voxboost.accelerate(onnx_files.load(path))(x), onnx_files.by_onnx_runtime(path, x)) < 1e-4
    for source in ("module", *onnx_files.EXPORTERS):
        libraries.build(tmp_path / source)
        assert error(libraries.result_from_c(tmp_path / source, x, env={}), expected) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "AttentionUnet",
        "BasicUNetPlusPlus",
        "DenseNet",
        "HighResNet",
        "MedNeXt",
        "SegResNetDS",
        "SENet",
        "SwinUNETR",
        "UNETR",
        "VNet",
    ],
)
def test_monais_other_networks(name):
    build, *arguments = zoo.MONAI[name]
    model, (x,) = trained(build()), arguments[0]() if arguments else [zoo.scan()]
    expected = model(x)
    assert error(libraries.through_the_graph(model, x), expected[0] if isinstance(expected, list) else expected) < 1e-4
