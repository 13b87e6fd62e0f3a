"""The real networks: nnU-Net's, every 3D one that MONAI ships, and a pretrained MeshNet."""

import inspect
import weakref

import pytest
import torch
from dynamic_network_architectures.architectures.unet import ResidualEncoderUNet
from monai.data import MetaTensor
from monai.networks import nets
from support import REAL_DATA, distance, on_kernels, twins
from torch import nn
from zoo import MONAI, assert_same_as_stock, check_monai, scan

import voxboost
from voxboost.bench import networks

PARTS = {"HighResBlock", "ResNetBlock", "ResNetBottleneck", "PatchMerging", "PatchMergingV2", "TopologyConstruction"}
WITHOUT_3D_LAYERS = {"NaViT"}


def test_every_3d_network_of_monai_is_listed():
    listed = tuple(getattr(nets, name) for name in [*MONAI, *PARTS, *WITHOUT_3D_LAYERS, "EfficientNet"])
    classes = [kind for kind in vars(nets).values() if inspect.isclass(kind) and issubclass(kind, nn.Module)]
    spatial = [kind for kind in classes if "spatial_dims" in inspect.signature(kind.__init__).parameters]
    assert len(spatial) > 40
    assert [kind.__name__ for kind in spatial if not issubclass(kind, listed)] == []


SLOW_TO_COMPILE = "AHNet", "DiNTS", "EfficientNetBN"


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] if name in SLOW_TO_COMPILE else []) for name in MONAI]
)
@pytest.mark.filterwarnings("ignore")
def test_monai(name, monkeypatch):
    check_monai(name, monkeypatch)


def test_nnunet_is_as_near_to_float64_as_stock():
    stock, x = networks.nnunet().eval(), torch.randn(1, 1, 64, 32, 32)
    ours, exact = twins(stock)
    with torch.no_grad():
        with on_kernels() as records:
            y = ours(x)
        assert distance(y, exact(x.double())) < 1e-5
    assert not any(record.conversions for record in records)


def test_nnunet_with_residual_encoder_and_deep_supervision():
    model = ResidualEncoderUNet(
        1, 3, (8, 16, 32), nn.Conv3d, [(1, 3, 3), 3, 3], [1, (1, 2, 2), 2], 2, 3, 1, True,
        nn.InstanceNorm3d, {"affine": True}, nonlin=nn.LeakyReLU, nonlin_kwargs={"inplace": True},
        deep_supervision=True,
    )  # fmt: skip
    assert_same_as_stock(model, [scan()])


def test_monai_metadata_passes_through_the_kernels():
    stock = MONAI["UNet"][0]().eval()
    x = MetaTensor(scan()[:1], affine=torch.diag(torch.tensor([2.0, 3, 4, 1])))
    with on_kernels():
        y = twins(stock)[0](x)
    assert isinstance(y, MetaTensor) and torch.equal(y.affine, x.affine) and y.is_contiguous()
    assert distance(y, stock(x)) < 1e-5


@torch.no_grad()
def test_monai_metadata_keeps_no_tensor_alive():
    stock, seen = nn.Sequential(nn.Conv3d(1, 8, 3), nn.InstanceNorm3d(8), nn.ReLU(), nn.Conv3d(8, 2, 3)), []
    stock[1].register_forward_hook(lambda _, inputs, y: seen.append(weakref.ref(y)))
    voxboost.accelerate(stock)(MetaTensor(scan()))
    assert [each() for each in seen] == [None]


@pytest.mark.skipif(not REAL_DATA.is_dir(), reason="the pretrained MeshNet is not here")
@torch.no_grad()
def test_pretrained_meshnet_on_a_real_head():
    model, crop = (networks.meshnet(REAL_DATA), networks.head_scan(REAL_DATA)[..., 80:176, 70:166, 80:176].contiguous())
    expected = model(crop).argmax(1)
    with on_kernels():
        labels = voxboost.accelerate(model)(crop).argmax(1)
    assert len(expected.unique()) > 10
    assert (labels == expected).double().mean() >= 0.9999
