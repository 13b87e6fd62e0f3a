"""Real networks through the back end."""

import json
from functools import partial

import pytest
import torch
from support import REAL_DATA, distance, on_kernels
from torch import nn
from zoo import MONAI, assert_same_as_stock, check_monai

import voxboost
from voxboost.bench import networks

compiled = partial(torch.compile, backend="voxboost")
pytestmark = pytest.mark.filterwarnings("ignore")
# Their graphs run in the same sessions as their modules, which `tests/modules` always covers.
SLOW_TO_TRACE = {
    *("AHNet", "SwinUNETR", "SENet", "DAF3D", "EfficientNetBN", "DiNTS", "FlexibleUNet", "UNETR", "VNet", "ResNet"),
    *("AutoencoderKL", "BasicUNetPlusPlus", "SPADEDiffusionModelUNet", "SPADENet", "SPADEAutoencoderKL"),
    *("HighResNet", "AttentionUnet", "VISTA3D", "VoxelMorph", "VQVAE", "DenseNet", "LocalNet", "ConvNeXt"),
    *("ControlNet", "NetAdapter", "MaskedAutoEncoderViT", "GlobalNet"),
}


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] if name in SLOW_TO_TRACE else []) for name in MONAI]
)
def test_monai(name, monkeypatch):
    check_monai(name, monkeypatch, compiled, "mixed")


def test_causal_video_autoencoder():
    from diffusers import AutoencoderKLCogVideoX

    class Reconstruction(nn.Module):
        def __init__(self):
            super().__init__()
            blocks = {"down_block_types": ["CogVideoXDownBlock3D"] * 2, "up_block_types": ["CogVideoXUpBlock3D"] * 2}
            self.autoencoder = AutoencoderKLCogVideoX(
                **blocks, block_out_channels=(8, 16), latent_channels=4, layers_per_block=1, norm_num_groups=2
            )

        def forward(self, video):
            return self.autoencoder(video, return_dict=False)[0]

    assert_same_as_stock(Reconstruction(), [torch.randn(1, 3, 9, 16, 16)], enter=compiled)


@pytest.mark.parametrize("name", ["nnU-Net", "SegResNet", "BasicUNet", "DynUNet", "UNet"])
def test_a_unet_converts_only_its_output(name):
    model = networks.nnunet(3, (8, 16, 32)) if name == "nnU-Net" else MONAI[name][0]()
    *inside, _ = json.loads(voxboost.explain(compiled(model.eval()), torch.randn(1, 1, 32, 32, 32)).json())["steps"]
    assert len(inside) > 10
    assert [step for step in inside if step["conversions"] or step["fallback"]] == []


@pytest.mark.skipif(not REAL_DATA.is_dir(), reason="the head scan is not here")
@torch.no_grad()
def test_pretrained_deepbet_on_a_real_head():
    script, x = networks.deepbet(), networks.head_scan(REAL_DATA)[..., ::2, ::2, ::2].contiguous()
    with on_kernels():
        ours = voxboost.accelerate(script)(x)
    stock = script(x)
    assert 0.01 < (stock[:, 1] > 0.5).double().mean() < 0.5
    assert distance(ours, stock) < 1e-4
