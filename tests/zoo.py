"""Every 3D network that MONAI ships, small, and a comparison of any entrance with stock."""

import copy
import zlib
from types import SimpleNamespace

import torch
from monai.networks import nets
from support import distance
from torch import nn
from torch.overrides import TorchFunctionMode

import voxboost
from voxboost.core import recorder
from voxboost.ops import handover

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


# At these sizes the shipped rule rightly leaves many of their layers to stock, or for the last group, all of them.
SMALL_NETWORKS = {
    *("AutoEncoder", "AutoencoderKL", "Classifier", "ControlNet", "Critic", "DAF3D", "DiNTS"),
    *("DiffusionModelUNet", "Discriminator", "GlobalNet", "MultiScalePatchDiscriminator", "UNet"),
    *("Regressor", "ResNet", "SPADEAutoencoderKL", "SPADEDiffusionModelUNet", "VQVAE", "VarAutoEncoder"),
    *("VISTA3D", "VoxelMorphUNet"),
}
TINY_NETWORKS = {
    *("ConvNeXt", "DenseNet", "EfficientNetBN", "MaskedAutoEncoderViT", "MedNeXt", "PatchDiscriminator", "SPADENet"),
    *("ViT", "ViTAutoEnc"),
}


def tensors(result):
    if isinstance(result, (tuple, list)):
        return [tensor for item in result for tensor in tensors(item)]
    return [result] if torch.is_tensor(result) and result.is_floating_point() else []


def assert_same_as_stock(model, arguments, differentiable=True, enter=voxboost.accelerate, least_share=0.999):
    """Some networks do not run in float64, so stock float32 is the reference.

    `least_share` is of the 3D convolutions' multiplications, as stock's own run counts them, that must reach kernels.
    """
    for parameter in model.eval().parameters():
        if not parameter.any():  # a layer that starts at zero would hide all that comes before it
            parameter.data.normal_(std=0.05)
    ours = enter(copy.deepcopy(model))

    def run(network):
        torch.manual_seed(1)
        return tensors(network(*arguments))

    with CountsProducts() as stock_run:
        expected = run(model)
    with recorder.recording() as steps, torch.no_grad():
        inferred = run(ours)
    convolutions = [step for step in steps if step.operator == "convolution"]
    assert {step.fallback for step in convolutions} <= {None, handover.REASON}
    share = sum(step.products for step in convolutions if not step.fallback) / stock_run.products
    assert share >= least_share
    trained = run(ours)
    for mine, again, theirs in zip(inferred, trained, expected, strict=True):
        assert distance(mine, theirs) < 2e-4 and distance(again, theirs) < 2e-4
        assert mine.is_contiguous() or not theirs.is_contiguous()
    if differentiable:
        assert_same_gradients(gradients(ours, trained), gradients(model, expected), model, run)


class CountsProducts(TorchFunctionMode):
    products = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function in (torch.conv3d, torch.conv_transpose3d):
            volume = result if function is torch.conv3d else args[0]
            self.products += volume.numel() // volume.shape[1] * args[1].numel()
        return result


def gradients(network, results):
    sum(result.sin().mean() for result in results if result.requires_grad).backward()
    return {
        name.replace("_orig_mod.", ""): each.grad for name, each in network.named_parameters() if each.grad is not None
    }


def assert_same_gradients(ours, stock, model, run):
    """Each parameter's. A bias before a norm has a true gradient of zero, so there is a floor."""
    assert ours.keys() == stock.keys()
    floor = 1e-3 * max(float(each.norm()) for each in stock.values())
    errors = {name: distance(ours[name], stock[name], floor) for name in stock}
    if max(errors.values()) > 1e-3:
        # Activations near zero flip, so see how far stock's own gradients move with its last bits.
        nudged = copy.deepcopy(model)
        nudged.zero_grad()
        for parameter in nudged.parameters():
            parameter.data.mul_(1 + 2e-6 * torch.randn_like(parameter))
        moved = gradients(nudged, run(nudged))
        noise = max(distance(moved[name], stock[name], floor) for name in stock)
        assert not {name: error for name, error in errors.items() if error > max(2e-2, 3 * noise)}


class NamedOutputs(nn.ModuleDict):
    """Stands in for the one helper that DAF3D takes from torchvision."""

    def __init__(self, model, return_layers):
        children = list(model.named_children())
        super().__init__(children[: max(i for i, (name, _) in enumerate(children) if name in return_layers) + 1])
        self.names = return_layers

    def forward(self, x):
        every = {name: (x := layer(x)) for name, layer in self.items()}
        return {new: every[old] for old, new in self.names.items()}


def check_monai(name, monkeypatch, enter=voxboost.accelerate, rule="shipped"):
    """`rule` decides what is handed to stock: the shipped one, or "mixed", under which any layer may go either way."""
    helpers = SimpleNamespace(_utils=SimpleNamespace(IntermediateLayerGetter=NamedOutputs))
    monkeypatch.setattr("monai.networks.blocks.backbone_fpn_utils.torchvision_models", helpers)
    # `randn_like` fills in memory order, and stock's own layout after attention varies with its thread count.
    monkeypatch.setattr(torch, "randn_like", lambda like: torch.randn(like.shape))
    monkeypatch.setattr(handover, "ENABLED", name not in TINY_NETWORKS)
    monkeypatch.setattr(handover, "_answers", {})
    if rule == "mixed":
        monkeypatch.setattr(handover, "_decide", lambda _, x, *__: zlib.crc32(bytes(str(x.shape), "ascii")) % 2 == 1)
    build, *arguments = MONAI[name]
    share = 1e-9 if rule == "mixed" else 0.999 if name in TINY_NETWORKS else 0.15 if name in SMALL_NETWORKS else 0.8
    # In evaluation mode, VarAutoEncoder overwrites a tensor that its own backward pass needs.
    assert_same_as_stock(build(), arguments[0]() if arguments else [scan()], name != "VarAutoEncoder", enter, share)
