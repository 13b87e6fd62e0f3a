"""The real networks: nnU-Net's, every 3D one that MONAI ships, and a pretrained MeshNet."""

import copy
import inspect
from types import SimpleNamespace

import pytest
import torch
from dynamic_network_architectures.architectures.unet import ResidualEncoderUNet
from monai.data import MetaTensor
from monai.networks import nets
from support import REAL_DATA, distance, on_kernels, twins
from torch import nn

import voxboost
from voxboost.bench import networks
from voxboost.core import trace

CUBE, SMALL = (32, 32, 32), (16, 16, 16)
LEVELS = {"channels": (8, 16), "strides": (2, 2)}
DIFFUSION = {"num_res_blocks": 1, "channels": (8, 16), "attention_levels": (False, True), "norm_num_groups": 4}
TRANSFORMER = {"hidden_size": 48, "mlp_dim": 48, "num_heads": 4}


def scan(side=32, channels=1):
    return torch.randn(2, channels, side, side, side)


def steps():
    return torch.tensor([3, 7])


def searched_network():
    space = nets.TopologyInstance(num_blocks=2, num_depths=3, channel_mul=0.25)
    return nets.DiNTS(space, 1, 2)


# For each class: how to build a small one, and its arguments where they are not one 32³ scan.
MONAI = {
    "AHNet": (lambda: nets.AHNet((1, 1, 1, 1), psp_block_num=2), lambda: [torch.randn(1, 1, 64, 64, 32)]),
    "AttentionUnet": (lambda: nets.AttentionUnet(3, 1, 2, (8, 16, 32), (2, 2)),),
    "AutoEncoder": (lambda: nets.AutoEncoder(3, 1, 1, **LEVELS),),
    "AutoencoderKL": (lambda: nets.AutoencoderKL(3, **DIFFUSION), lambda: [scan(16)]),
    "BasicUNet": (lambda: nets.BasicUNet(features=(8, 8, 16, 16, 32, 8)),),
    "BasicUNetPlusPlus": (lambda: nets.BasicUNetPlusPlus(features=(8, 8, 16, 16, 32, 8)),),
    "Classifier": (lambda: nets.Classifier((1, *CUBE), 3, **LEVELS),),
    "ControlNet": (
        lambda: nets.ControlNet(3, 1, **DIFFUSION, conditioning_embedding_num_channels=(8,)),
        lambda: [scan(16), steps(), scan(16)],
    ),
    "ConvNeXt": (lambda: nets.ConvNeXt(3, 1, 2, (1, 1, 1, 1), (8, 8, 16, 16)),),
    "Critic": (lambda: nets.Critic((1, *CUBE), **LEVELS),),
    "DAF3D": (lambda: nets.DAF3D(1, 1), lambda: [torch.randn(1, 1, 8, 32, 32)]),
    "DenseNet": (lambda: nets.DenseNet(3, 1, 2, 16, 8, (2, 2)),),
    "DiNTS": (searched_network,),
    "DiffusionModelUNet": (lambda: nets.DiffusionModelUNet(3, 1, 1, **DIFFUSION), lambda: [scan(16), steps()]),
    "Discriminator": (lambda: nets.Discriminator((1, *CUBE), **LEVELS),),
    "DynUNet": (lambda: nets.DynUNet(3, 1, 2, [3] * 3, [1, 2, 2], [2, 2], (8, 16, 32), res_block=True),),
    "EfficientNetBN": (lambda: nets.EfficientNetBN("efficientnet-b0", False, spatial_dims=3, in_channels=1),),
    "FlexibleUNet": (lambda: nets.FlexibleUNet(1, 2, "resnet10", spatial_dims=3, decoder_channels=(16, 16, 8, 8, 8)),),
    "Generator": (lambda: nets.Generator((8,), (8, 4, 4, 4), **LEVELS), lambda: [torch.randn(2, 8)]),
    "GlobalNet": (lambda: nets.GlobalNet(SMALL, 3, 1, 8, 2), lambda: [scan(16)]),
    "HighResNet": (nets.HighResNet, lambda: [scan(16)]),
    "LocalNet": (lambda: nets.LocalNet(3, 1, 8, (0, 1, 2)),),
    "MaskedAutoEncoderViT": (
        lambda: nets.MaskedAutoEncoderViT(1, CUBE, 8, num_layers=1, decoder_num_layers=1, **TRANSFORMER),
    ),
    "MedNeXt": (
        lambda: nets.MedNeXt(init_filters=8, blocks_down=(1, 1), blocks_up=(1, 1), blocks_bottleneck=1),
        lambda: [scan(16)],
    ),
    "MultiScalePatchDiscriminator": (lambda: nets.MultiScalePatchDiscriminator(2, 1, 3, 8, 1, minimum_size_im=32),),
    "NetAdapter": (
        lambda: nets.NetAdapter(nets.resnet10(n_input_channels=1, widen_factor=0.125), 3, dim=3, pool=None),
    ),
    "PatchDiscriminator": (lambda: nets.PatchDiscriminator(3, 8, 1, num_layers_d=2),),
    "RegUNet": (lambda: nets.RegUNet(3, 1, 8, 2),),
    "Regressor": (lambda: nets.Regressor((1, *CUBE), (3,), **LEVELS),),
    "ResNet": (lambda: nets.resnet50(n_input_channels=1, widen_factor=0.125),),
    "SENet": (lambda: nets.SENet(3, 1, "se_resnetxt_bottleneck", (1, 1, 1, 1), 32, 16, inplanes=64),),
    "SPADEAutoencoderKL": (
        lambda: nets.SPADEAutoencoderKL(3, 2, **DIFFUSION, spade_intermediate_channels=8),
        lambda: [scan(16), scan(16, 2)],
    ),
    "SPADEDiffusionModelUNet": (
        lambda: nets.SPADEDiffusionModelUNet(3, 1, 1, 2, **DIFFUSION, spade_intermediate_channels=8),
        lambda: [scan(16), steps(), scan(16, 2)],
    ),
    "SPADENet": (
        lambda: nets.SPADENet(3, 1, 1, 2, SMALL, [8, 16], 4, spade_intermediate_channels=8),
        lambda: [scan(16, 2), scan(16)],
    ),
    "SegResNet": (lambda: nets.SegResNet(blocks_down=(1, 1, 1), blocks_up=(1, 1)),),
    "SegResNetDS": (lambda: nets.SegResNetDS(init_filters=8, blocks_down=(1, 1, 1)),),
    "SegResNetDS2": (lambda: nets.SegResNetDS2(init_filters=8, blocks_down=(1, 1, 1)),),
    "SegResNetVAE": (lambda: nets.SegResNetVAE(CUBE, blocks_down=(1, 1, 1), blocks_up=(1, 1)),),
    "SwinUNETR": (lambda: nets.SwinUNETR(1, 2, feature_size=12), lambda: [torch.randn(1, 1, 64, 32, 32)]),
    "UNETR": (lambda: nets.UNETR(1, 2, CUBE, feature_size=8, **TRANSFORMER),),
    "UNet": (lambda: nets.UNet(3, 1, 2, (8, 16, 32), (2, 2), num_res_units=2, norm="batch"),),
    "VISTA3D": (
        lambda: nets.vista3d132(encoder_embed_dim=8),
        lambda: [scan()[:1], None, None, None, torch.tensor([[1], [2]])],
    ),
    "VNet": (nets.VNet, lambda: [torch.randn(1, 1, 16, 16, 32)]),
    "VQVAE": (lambda: nets.VQVAE(3, 1, 1, (8, 8, 16), 1, (8, 8, 16)),),
    "VarAutoEncoder": (lambda: nets.VarAutoEncoder(3, (1, *CUBE), 1, 4, **LEVELS),),
    "ViT": (lambda: nets.ViT(1, CUBE, 8, num_layers=1, **TRANSFORMER),),
    "ViTAutoEnc": (lambda: nets.ViTAutoEnc(1, CUBE, 16, num_layers=1, **TRANSFORMER),),
    "VoxelMorph": (nets.VoxelMorph, lambda: [scan(), scan()]),
    "VoxelMorphUNet": (lambda: nets.VoxelMorphUNet(3, 2, 8, (8, 8, 8, 8), (8, 8)), lambda: [scan(16, 2)]),
}
PARTS = {"HighResBlock", "ResNetBlock", "ResNetBottleneck", "PatchMerging", "PatchMergingV2", "TopologyConstruction"}
WITHOUT_3D_LAYERS = {"NaViT"}


def test_every_3d_network_of_monai_is_listed():
    listed = tuple(getattr(nets, name) for name in [*MONAI, *PARTS, *WITHOUT_3D_LAYERS, "EfficientNet"])
    classes = [kind for kind in vars(nets).values() if inspect.isclass(kind) and issubclass(kind, nn.Module)]
    spatial = [kind for kind in classes if "spatial_dims" in inspect.signature(kind.__init__).parameters]
    assert len(spatial) > 40
    assert [kind.__name__ for kind in spatial if not issubclass(kind, listed)] == []


def tensors(result):
    if isinstance(result, (tuple, list)):
        return [tensor for item in result for tensor in tensors(item)]
    return [result] if torch.is_tensor(result) and result.is_floating_point() else []


def assert_same_as_stock(model, arguments, differentiable=True):
    """Some networks do not run in float64, so stock float32 is the reference."""
    for parameter in model.eval().parameters():
        if not parameter.any():  # a layer that starts at zero would hide all that comes before it
            parameter.data.normal_(std=0.05)
    ours = voxboost.accelerate(copy.deepcopy(model))

    def run(network):
        torch.manual_seed(1)
        return tensors(network(*arguments))

    expected = run(model)
    with trace.recording() as records, torch.no_grad():
        inferred = run(ours)
    convolutions = [record.fallback for record in records if record.operator == "convolution"]
    assert convolutions and not any(convolutions)
    trained = run(ours)
    for mine, again, theirs in zip(inferred, trained, expected, strict=True):
        assert distance(mine, theirs) < 2e-4 and distance(again, theirs) < 2e-4
        assert mine.is_contiguous() or not theirs.is_contiguous()
    if not differentiable:
        return

    def gradients(network, results):
        sum(result.sin().mean() for result in results if result.requires_grad).backward()
        return torch.cat([p.grad.flatten() for p in network.parameters() if p.grad is not None])

    stock = gradients(model, expected)
    if (error := distance(gradients(ours, trained), stock)) > 1e-4:
        # Activations near zero flip, so see how far stock's own gradients move with its last bits.
        nudged = copy.deepcopy(model)
        nudged.zero_grad()
        for parameter in nudged.parameters():
            parameter.data.mul_(1 + 2e-6 * torch.randn_like(parameter))
        assert error < max(5e-3, 3 * distance(gradients(nudged, run(nudged)), stock))


class NamedOutputs(nn.ModuleDict):
    """Stands in for the one helper that DAF3D takes from torchvision."""

    def __init__(self, model, return_layers):
        children = list(model.named_children())
        super().__init__(children[: max(i for i, (name, _) in enumerate(children) if name in return_layers) + 1])
        self.names = return_layers

    def forward(self, x):
        every = {name: (x := layer(x)) for name, layer in self.items()}
        return {new: every[old] for old, new in self.names.items()}


@pytest.mark.parametrize("name", MONAI)
@pytest.mark.filterwarnings("ignore")
def test_monai(name, monkeypatch):
    helpers = SimpleNamespace(_utils=SimpleNamespace(IntermediateLayerGetter=NamedOutputs))
    monkeypatch.setattr("monai.networks.blocks.backbone_fpn_utils.torchvision_models", helpers)
    # `randn_like` fills in memory order, and stock's own layout after attention varies with its thread count.
    monkeypatch.setattr(torch, "randn_like", lambda like: torch.randn(like.shape))
    build, *arguments = MONAI[name]
    # In evaluation mode, VarAutoEncoder overwrites a tensor that its own backward pass needs.
    assert_same_as_stock(build(), arguments[0]() if arguments else [scan()], name != "VarAutoEncoder")


def test_nnunet_is_as_near_to_float64_as_stock():
    stock, x = networks.nnunet().eval(), torch.randn(1, 1, 64, 32, 32)
    ours, exact = twins(stock)
    with torch.no_grad():
        with on_kernels() as records:
            y = ours(x)
        assert distance(y, exact(x.double())) < 1e-5
    assert [record.operator for record in records].count("convert") == 1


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


@pytest.mark.skipif(not REAL_DATA.is_dir(), reason="the pretrained MeshNet is not here")
@torch.no_grad()
def test_pretrained_meshnet_on_a_real_head():
    model, crop = (networks.meshnet(REAL_DATA), networks.head_scan(REAL_DATA)[..., 80:176, 70:166, 80:176].contiguous())
    expected = model(crop).argmax(1)
    with on_kernels():
        labels = voxboost.accelerate(model)(crop).argmax(1)
    assert len(expected.unique()) > 10
    assert (labels == expected).double().mean() >= 0.9999
