"""One small case for each kernel, against float64. An emulator is too slow for the property tests."""

import copy
import sys

import libraries
import pytest
import torch
import torch.nn.functional as F
from forced_convolutions import Layer, forced
from support import HALF_PRECISION_KERNELS, check, distance, on_kernels, plan_for_threads, volume
from torch import nn

from voxboost.core.geometry import Samples
from voxboost.core.settings import Settings
from voxboost.eager import watching
from voxboost.jit import machine
from voxboost.ops import labels
from voxboost.plan.kernel import Kernel


def watched(function, *operands, precisions=("float32",)):
    """Inference."""
    with torch.no_grad():
        expected = function(*(copy.deepcopy(each).double() for each in operands))
        for precision in precisions:
            with on_kernels():
                y = watching.call(function, operands, {}, Settings(precision=precision))
            assert distance(y, expected) < (1e-5 if precision == "float32" else 2e-3)


def convolutions():
    check("conv3d", volume(1, 17, 6, 7, 9), torch.randn(19, 17, 3, 3, 3), torch.randn(19), 1, 1, gradient_view="first")
    check("conv_transpose3d", volume(1, 9, 3, 3, 4), torch.randn(9, 5, 2, 2, 2), None, 2)
    check("conv3d", volume(1, 6, 5, 6, 7), torch.randn(6, 1, 3, 3, 3), None, 1, 1, 1, 6)
    watched(lambda x, weight: F.conv3d(x, weight, stride=2), torch.randn(1, 1, 7, 7, 128), torch.randn(2, 1, 3, 3, 3))


def convolutions_that_larger_layers_choose():
    on_matrix_unit = ["matrix unit"] if machine.host().isa.uses_matrix_unit else []
    for kernel in ("narrow", "taps", "planewise", *on_matrix_unit):
        inputs, outputs = (2, 3) if kernel == "narrow" else (17, 9)
        layer = Layer((inputs,), outputs, (3, 2, 7), is_pending=True, measures=True)
        with forced(kernel):
            layer.check(kernel)
            if kernel == "planewise":
                layer.check_weight_gradient()


def both_precisions():
    both = "float32", "half"
    watched(F.conv3d, volume(1, 32, 10, 10, 10), torch.randn(32, 32, 3, 3, 3), precisions=both)
    watched(lambda x, layer: layer(x), torch.randn(50, 64), nn.Linear(64, 65), precisions=both)
    for dtype in (torch.bfloat16, torch.float16):
        x, rounding = volume(1, 9, 4, 5, 6).to(dtype), torch.finfo(dtype).eps
        check("conv3d", x, torch.randn(8, 9, 3, 3, 3).to(dtype), tolerance=rounding)


def a_deep_layer_on_many_threads():
    with pytest.MonkeyPatch.context() as patch:
        plan_for_threads(patch, 64)
        watched(
            lambda x, weight: F.conv3d(x, weight, padding=1), volume(1, 192, 4, 4, 4), torch.randn(160, 192, 3, 3, 3)
        )


def layers_without_weights():
    x = volume(2, 6, 5, 6, 7)
    check("group_norm", x, 2, torch.randn(6), torch.randn(6))
    check("max_pool3d", x, 3, 2)
    check("interpolate", x, scale_factor=2, mode="trilinear")
    logits, samples = torch.randn(2, 3, 3, 21), [Samples.between(2, 3), *[Samples.between(3, 5)] * 2]
    assert torch.equal(labels.choose(logits, samples, False), labels.label.definition(logits, samples, False))


def warping():
    operands = volume(1, 3, 4, 4, 4).requires_grad_(), (torch.rand(1, 3, 4, 5, 3) * 2 - 1).requires_grad_()
    ours = watching.call(F.grid_sample, operands, {"align_corners": True}, Settings())
    expected = F.grid_sample(*(each.double() for each in operands), align_corners=True)
    gradients = (torch.autograd.grad(y.square().sum(), operands) for y in (ours, expected))
    assert distance(ours, expected) < 1e-5 and max(map(distance, *gradients)) < 1e-5


def bilinear():
    check("bilinear", torch.randn(9, 20), torch.randn(9, 17), torch.randn(18, 20, 17))


def fusions():
    wide = nn.Sequential(nn.Conv3d(16, 32, 1), nn.GELU(), nn.Conv3d(32, 16, 1), nn.InstanceNorm3d(16))
    watched(lambda x, layers: F.silu(layers(x) + x), volume(1, 16, 4, 4, 4), wide)
    watched(
        lambda x, layer: (y := layer(x)) * y.mean(1, keepdim=True).sigmoid(), volume(1, 8, 3, 4, 5), nn.Conv3d(8, 8, 1)
    )
    watched(lambda x, head: head(x).softmax(1), volume(1, 8, 3, 4, 5), nn.Conv3d(8, 9, 1))
    watched(lambda x, head: head(x), torch.randn(1, 8, 2, 16, 16), nn.Conv3d(8, 3, 1))
    watched(lambda q, k, v: (q @ k.mT).softmax(-1) @ v, *torch.randn(3, 2, 20, 8))


def arrays_of_any_rank():
    """Only exports use these."""
    function = libraries.Function(lambda x: (x.flip(1).tanh() @ x.mT).amax(2))
    x = torch.randn(2, 7, 19)
    assert distance(libraries.through_the_graph(function, x), function(x.double())) < 1e-5


def test_every_kernel_runs_and_is_right(monkeypatch):
    launched, launch = set(), Kernel.__call__
    monkeypatch.setattr(
        Kernel, "__call__", lambda own, *args, **kwargs: launched.add(own) or launch(own, *args, **kwargs)
    )
    for case in (
        convolutions,
        convolutions_that_larger_layers_choose,
        both_precisions,
        a_deep_layer_on_many_threads,
        layers_without_weights,
        warping,
        bilinear,
        fusions,
        arrays_of_any_rank,
    ):
        case()
    modules = [module for name, module in sys.modules.items() if name.startswith("voxboost.cpu")]
    kernels = {value for module in modules for value in vars(module).values() if isinstance(value, Kernel)}
    unused = set() if machine.host().isa.pair_multiplier else HALF_PRECISION_KERNELS
    assert sorted(each.name for each in kernels - launched - unused) == []
