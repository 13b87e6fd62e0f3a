"""What is timed. A workload is a recipe, so that each peer's process can build the same model and input."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from voxboost.bench import networks, zoo

OURS, COMPILED, ONE_THREAD = "voxboost", "voxboost-compiled", "voxboost-compiled-one-thread"
HALF, INT8 = "voxboost-half", "openvino-int8"
LAYOUTS = ("stock", "stock-channels-last")
EINSUMS = ("einsum-first", "einsum-second", "einsum-outer")  # by what meets the weight first
_LAYER_PEERS = (*LAYOUTS, OURS)
RIVALS = (*LAYOUTS, "stock-huge-pages", "inductor", "onnxruntime", "openvino")
SCRIPT_RIVALS = (*LAYOUTS, "stock-huge-pages", "torchscript-optimised", "onnxruntime", "openvino")
_NETWORK_PEERS = (*RIVALS, INT8, OURS, HALF, COMPILED)

# Input channels, size, output channels, kernel and stride of nnU-Net's layers at batch 2.
CONVOLUTIONS = [
    (1024, 8, 512, 3, 1), (128, 32, 128, 3, 1), (128, 32, 256, 2, 2), (128, 32, 256, 3, 2), (128, 64, 64, 3, 1),
    (256, 16, 256, 3, 1), (256, 16, 512, 2, 2), (256, 16, 512, 3, 2), (256, 32, 128, 3, 1), (32, 128, 32, 3, 1),
    (32, 128, 4, 1, 1), (32, 128, 64, 2, 2), (32, 128, 64, 3, 2), (4, 128, 32, 3, 1), (512, 16, 256, 3, 1),
    (512, 4, 512, 3, 1), (512, 8, 512, 2, 2), (512, 8, 512, 3, 1), (512, 8, 512, 3, 2), (64, 128, 32, 3, 1),
    (64, 64, 128, 2, 2), (64, 64, 128, 3, 2), (64, 64, 64, 3, 1),
]  # fmt: skip
# Batch, the two inputs' features, and the output's.
BILINEAR = [
    (50, 100, 200, 300), (50, 300, 100, 200), (1, 100, 200, 300), (4096, 128, 128, 64), (4096, 500, 500, 1),
    (256, 64, 64, 1024),
]  # fmt: skip


class Workload(NamedTuple):
    name: str
    model: Callable[[], nn.Module]
    shapes: tuple[tuple[int, ...], ...]  # of the inputs
    peers: tuple[str, ...]  # results are compared with the first one's
    passes: str = "forward"  # or "backward", "both", "twice" (double backward), "training" (with an optimiser)
    flops: float = 0  # of the direct algorithm
    is_network: bool = False
    is_in_zoo: bool = False
    autocast: bool = False
    scan: Callable[[], torch.Tensor] | None = None  # a real input, whose labels are compared as well
    tags: tuple[str, ...] = ()


@functools.lru_cache(1)
def inputs(shapes: tuple[tuple[int, ...], ...], channels_last: bool) -> list[torch.Tensor]:
    return [noise(shape, channels_last, seed) for seed, shape in enumerate(shapes)]


def noise(shape: tuple[int, ...], channels_last: bool, seed: int) -> torch.Tensor:
    """The same values in either layout."""
    generator = torch.Generator().manual_seed(seed)
    if len(shape) != 5:
        return torch.randn(shape, generator=generator)
    volume = torch.empty(shape, memory_format=torch.channels_last_3d if channels_last else torch.contiguous_format)
    for sample in volume:
        sample.copy_(torch.randn(shape[1:], generator=generator))
    return volume


def with_flops(workload: Workload) -> Workload:
    """Counts a network's arithmetic, by running it on tensors that have no data."""
    if not workload.is_network:
        return workload
    model, training = workload.model(), workload.passes == "training"
    device = "cpu" if isinstance(model, torch.jit.ScriptModule) else "meta"  # TorchScript cannot move there
    with FlopCounterMode(display=False) as counter, torch.set_grad_enabled(training or device == "meta"):
        y = model.to(device)(*(torch.zeros(shape, device=device) for shape in workload.shapes))
        if training:
            y.sum().backward()
    return workload._replace(flops=counter.get_total_flops())


def _convolutions(passes: str) -> Iterator[Workload]:
    for channels, size, outputs, kernel, stride in CONVOLUTIONS:
        flops = 4 * channels * outputs * (kernel * size // stride) ** 3 * (2 if passes == "backward" else 1)
        yield Workload(
            f"{channels}→{outputs} at {size}³, kernel {kernel}, stride {stride}",
            partial(nn.Conv3d, channels, outputs, kernel, stride, (kernel - 1) // 2),
            ((2, channels, size, size, size),),
            (*_LAYER_PEERS, "voxboost-channels-first") if passes == "forward" else _LAYER_PEERS,
            passes,
            flops,
            tags=("large",) if (kernel, stride) == (3, 1) and channels >= 32 and size >= 16 else (),
        )


def _depthwise() -> Iterator[Workload]:
    for kernel in (3, 5, 7):
        model, shape = partial(nn.Conv3d, 32, 32, kernel, padding=kernel // 2, groups=32), (1, 32, 64, 64, 64)
        yield Workload(f"kernel {kernel}", model, (shape,), _LAYER_PEERS, "both", 6 * math.prod(shape) * kernel**3)


def _poolings(passes: str) -> Iterator[Workload]:
    grid = itertools.product((64, 16), (256, 64, 3), (32, 16, 4), (4, 2), (4, 2, 1))
    for batch, channels, side, kernel, stride in [*grid, *itertools.product([16], [64], [32], (5, 7), (1, 2))]:
        name, shape = (f"{batch}×{channels}×{side}³, kernel {kernel}, stride {stride}", (batch, channels, *[side] * 3))
        yield Workload(name, partial(nn.MaxPool3d, kernel, stride), (shape,), _LAYER_PEERS, passes)


def _norm(kind: str, channels: int, activated: bool) -> nn.Module:
    norms = {
        "batch": nn.BatchNorm3d,
        "instance": partial(nn.InstanceNorm3d, affine=True),
        "group": partial(nn.GroupNorm, 8),
    }
    norm = norms[kind](channels)  # type: ignore[operator]
    return nn.Sequential(norm, nn.LeakyReLU(inplace=True)) if activated else norm


def _norms(passes: str) -> Iterator[Workload]:
    forward = passes == "forward"
    for shape, kind in itertools.product([(4, 64, 64, 64, 64), (1, 32, 128, 128, 128)], ["batch", "instance", "group"]):
        name, peers = (f"{kind}, {shape[0]}×{shape[1]}×{shape[2]}³", (*_LAYER_PEERS, *["memory-floor"] * forward))
        tags = ("batch of 4",) if shape[0] == 4 else ()
        yield Workload(name, partial(_norm, kind, shape[1], forward), (shape,), peers, passes, tags=tags)


def _bilinear(passes: str, products: int) -> Iterator[Workload]:
    for batch, first, second, outputs in BILINEAR:
        model, shapes = partial(nn.Bilinear, first, second, outputs), ((batch, first), (batch, second))
        flops = 2 * products * batch * first * second * outputs
        yield Workload(f"{batch}×{first}×{second}→{outputs}", model, shapes, ("stock", *EINSUMS, OURS), passes, flops)


def _network(name: str, model: Callable[[], nn.Module], batch: int, side: int) -> Workload:
    return Workload(name, model, ((batch, 1, side, side, side),), _NETWORK_PEERS, is_network=True)


def _zoo_member(name: str) -> Workload:
    """They share their workers, and count no arithmetic, since several cannot run without data."""
    peers = "stock", "openvino", OURS
    return Workload(name, partial(zoo.build, name), (zoo.ZOO[name].shape,), peers, is_in_zoo=True, tags=(name,))


def suites(real_data: Path) -> dict[str, list[Workload]]:
    nnunet = _network("nnU-Net, 128³", networks.nnunet, 1, 128)
    training = _network("nnU-Net, 2×96³", networks.nnunet, 2, 96)._replace(passes="training", peers=_LAYER_PEERS)
    meshnet = _network("MeshNet, 256³", partial(networks.meshnet, real_data), 1, 256)
    batches = {"SegResNet": 1, "BasicUNet": 1, "DynUNet": 1, "UNet": 4}
    return {
        "convolution": list(_convolutions("forward")),
        "convolution-backward": list(_convolutions("backward")),
        "depthwise": list(_depthwise()),
        "pooling": list(_poolings("forward")),
        "pooling-backward": list(_poolings("both")),
        "norm": list(_norms("forward")),
        "norm-backward": list(_norms("both")),
        "bilinear": list(_bilinear("forward", 1)),
        "bilinear-backward": list(_bilinear("both", 3)),
        "bilinear-double-backward": list(_bilinear("twice", 6)),
        "nnunet": [nnunet._replace(peers=(*_NETWORK_PEERS, ONE_THREAD))],
        "nnunet-training": [training],
        "nnunet-bfloat16": [
            nnunet._replace(autocast=True, peers=("stock-float32", "stock", "openvino", OURS, "voxboost-float32"))
        ],
        "monai": [_network(name, partial(networks.monai_network, name), batch, 96) for name, batch in batches.items()],
        "zoo": list(map(_zoo_member, zoo.installed())),
        "zoo-training": [_zoo_member(zoo.IMAGE_NNUNET)._replace(passes="training", peers=("stock", OURS))],
        "functional": [_network("U-Net of functions, 96³", networks.FunctionalUNet, 1, 96)],
        "meshnet": [meshnet._replace(scan=partial(networks.head_scan, real_data))],
        # `torch.compile` cannot enter TorchScript.
        "deepbet": [
            _network("deepbet, 256³", networks.deepbet, 1, 256)._replace(
                peers=(*SCRIPT_RIVALS, OURS), scan=partial(networks.normalised_head_scan, real_data)
            )
        ],
    }
