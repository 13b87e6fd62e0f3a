"""Calls that go to stock because it is faster, as users meet them."""

import random

import pytest
import torch
from support import VIEWS, as_view, distance, is_last, only_plan, twins, volume
from torch import nn

import voxboost
from voxboost import functional
from voxboost.bench import networks
from voxboost.core import recorder
from voxboost.ops import handover

LAYERS = {
    "convolution": lambda: nn.Conv3d(4, 4, 3, padding=1),
    "reflecting": lambda: nn.Conv3d(4, 4, 3, padding=1, padding_mode="reflect"),
    "depthwise": lambda: nn.Conv3d(4, 4, 3, padding=1, groups=4),
    "transposed": lambda: nn.ConvTranspose3d(4, 4, 3, 2, 1, 1),
    "batch": lambda: nn.BatchNorm3d(4),
    "instance": lambda: nn.InstanceNorm3d(4, affine=True),
    "group": lambda: nn.GroupNorm(2, 4),
    "max": lambda: nn.MaxPool3d(3, 1, 1),
    "adaptive max": lambda: nn.AdaptiveMaxPool3d(3),
    "average": lambda: nn.AvgPool3d((1, 2, 2), 1, (0, 1, 1)),
    "adaptive average": lambda: nn.AdaptiveAvgPool3d(3),
    "nearest": lambda: nn.Upsample(scale_factor=(1, 1, 2)),
    "trilinear": lambda: nn.Upsample((3, 4, 5), mode="trilinear"),
    "activation": nn.ELU,
}


@pytest.fixture(autouse=True)
def as_shipped(monkeypatch):
    monkeypatch.setattr(handover, "ENABLED", True)


def reasons(function, *arguments):
    with recorder.recording() as records:
        function(*arguments)
    return {record.fallback for record in records if record.operator != "convert"}


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("wrap", [lambda layer: layer, nn.Sequential], ids=["alone", "in a Sequential"])
def test_a_tiny_layer_runs_on_stock_and_keeps_its_inputs_layout(name, wrap):
    ours, exact = twins(wrap(LAYERS[name]()))
    for x in (torch.randn(2, 4, 3, 4, 5), volume(2, 4, 3, 4, 5)):
        assert reasons(ours, x) == {handover.REASON}
        y = ours(x)
        assert distance(y, exact(x.double())) < 1e-6 and is_last(y) == is_last(x) != y.is_contiguous()


def test_functions_keep_their_layouts_and_take_lists():
    x, single = volume(1, 4, 3, 4, 5), torch.randn(1, 1, 3, 4, 5)
    with recorder.recording() as records:
        results = [
            functional.conv3d(x, torch.randn(6, 4, 1, 1, 1), None, [1, 1, 1]),
            functional.conv3d(single, torch.randn(6, 1, 1, 1, 1)),
            functional.conv_transpose3d(single, torch.randn(1, 6, 2, 2, 2)),
            functional.avg_pool3d(x, [2, 2, 2]),
            functional.avg_pool3d(x[0], 2)[None],
            *functional.max_pool3d(x, 2, return_indices=True),
            functional.instance_norm(x),
        ]
    assert {record.fallback for record in records} == {handover.REASON}
    assert all(is_last(y) and not y.is_contiguous() for y in results)


def test_a_small_group_norm_survives_a_large_mean():
    x = volume(1, 8, 20, 20, 20) + 100
    ours, exact = twins(nn.GroupNorm(2, 8))
    assert reasons(ours, x) == {handover.REASON} and distance(ours(x), exact(x.double())) < 2e-5


@pytest.mark.parametrize(("kind", "depth"), [(nn.Conv3d, 5), (nn.ConvTranspose3d, 3)])
def test_a_weight_gradient_that_stock_gets_wrong_stays_on_kernels(kind, depth):
    ours, exact = twins(kind(2, 3, (7, 2, 2), 2, (3, 0, 0)))
    x = volume(2, 2, depth, 4, 4)
    with torch.no_grad():
        assert reasons(ours, x) == {handover.REASON}
    assert reasons(ours, x) == {None}
    ours(x).square().sum().backward()
    exact(x.double()).square().sum().backward()
    assert distance(ours.weight.grad, exact.weight.grad) < 1e-5


@torch.no_grad()
def test_a_small_frozen_batch_norm_needs_no_conversion(monkeypatch):
    x = volume(2, 8, 6, 6, 6) + 100
    layer = nn.BatchNorm3d(8).eval()
    layer.running_mean.fill_(100)
    ours, exact = twins(layer)
    monkeypatch.setattr("voxboost.ops.conversions.quickly_as", None)
    assert is_last(ours(x)) and distance(ours(x), exact(x.double())) < 2e-5


@pytest.mark.parametrize("seed", range(150))
def test_any_mixture_of_kernels_and_stock_agrees(seed, monkeypatch):
    """Axes of size 1 have ambiguous strides, which stock's norms can misread."""
    rng = random.Random(seed)
    monkeypatch.setattr(handover, "_answers", {})
    monkeypatch.setattr(handover, "_decide", lambda *_: rng.random() < 0.6)
    names = rng.choices([name for name in LAYERS if name not in ("reflecting", "max", "adaptive max")], k=4)
    ours, exact = twins(nn.Sequential(*(LAYERS[name]() for name in names)))
    x = as_view(torch.randn(rng.randint(1, 2), 4, rng.choice([1, 3]), 4, 5), rng.choice(VIEWS[:-1])).requires_grad_()
    y, expected = ours(x), exact(x.double().contiguous())
    gradient = as_view(torch.randn(y.shape), rng.choice(VIEWS))
    found = torch.autograd.grad(y, [x, *ours.parameters()], gradient)
    wanted = torch.autograd.grad(expected, [x, *exact.parameters()], gradient.double().contiguous())
    assert distance(y, expected) < 1e-5
    assert distance(*(torch.cat([each.flatten() for each in side]) for side in (found, wanted))) < 1e-4


def test_hooks_patches_and_errors_survive_the_shortcut():
    layer, x, seen = voxboost.accelerate(nn.Conv3d(2, 2, 1)), torch.randn(1, 2, 2, 2, 2), []
    with layer.register_forward_hook(lambda *_: seen.append("hook")):
        layer(x)
        voxboost.accelerate(nn.Sequential(layer))(x)
    assert seen == ["hook", "hook"]
    with pytest.raises(RuntimeError, match="to have 2 channels"):
        layer(x[:, :1])
    layer.forward = lambda _: "patched"
    assert layer(x) == "patched"


def test_changed_options_and_half_precision_are_asked_afresh():
    layer, x = voxboost.accelerate(nn.Upsample(scale_factor=1)), volume(1, 2, 4, 4, 4)
    assert reasons(layer, x) == {handover.REASON}
    assert reasons(layer, x.bfloat16()) == {None}
    layer.scale_factor = 16
    assert reasons(layer, x) == {None}


@pytest.mark.parametrize("trains", [False, True])
def test_nnunet_keeps_all_its_layers_on_kernels(trains, monkeypatch):
    only_plan(monkeypatch)
    with torch.set_grad_enabled(trains), recorder.recording() as records:
        voxboost.accelerate(networks.nnunet())(torch.zeros(1, 1, 64, 64, 64))
    convolutions = [record.fallback for record in records if record.operator == "convolution"]
    assert convolutions == [None] * 28


def test_a_large_first_layer_stays_on_kernels(monkeypatch):
    only_plan(monkeypatch)
    x = torch.empty(2, 4, 128, 128, 128, memory_format=torch.channels_last_3d)
    assert reasons(functional.conv3d, x, torch.zeros(32, 4, 3, 3, 3), None, 1, 1) == {None}


def test_explain_gives_the_reason_but_no_advice():
    report = voxboost.explain(nn.Sequential(nn.Conv3d(2, 2, 1), nn.GroupNorm(1, 2)), torch.randn(1, 2, 2, 2, 2))
    assert str(report).count(handover.REASON) == 2


@pytest.mark.parametrize("batch, outputs", [(1, 7), (50, 1), (50, 40)])
def test_a_bilinear_layer_that_is_one_matrix_product(batch, outputs, monkeypatch):
    monkeypatch.setattr("voxboost.ops.handover.ENABLED", True)
    tensors = [
        torch.randn(shape, requires_grad=True) for shape in [(batch, 5), (batch, 6), (outputs, 5, 6), (outputs,)]
    ]
    with recorder.recording() as steps:
        y = voxboost.functional.bilinear(*tensors)
    assert [step.fallback for step in steps] == ["one matrix product is faster for this shape"]
    results = [(each, *torch.autograd.grad(each.sin().sum(), tensors)) for each in (y, torch.bilinear(*tensors))]
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("channels", [2, 8, 15])
def test_a_strided_pointwise_layer_of_few_channels_is_not_trained_by_stock(channels):
    ours, exact = twins(nn.Conv2d(channels, 16, 1, 2))
    x = torch.randn(7, channels, 16, 16).contiguous(memory_format=torch.channels_last)
    assert set(reasons(ours, x)) == {None}
    for model, given in ((ours, x), (exact, x.double())):
        model(given).sum().backward()
    assert distance(ours.weight.grad, exact.weight.grad) < 1e-5


@pytest.mark.parametrize(("width", "is_intel", "is_ours"), [(48, True, True), (128, True, False), (128, False, True)])
@torch.no_grad()
def test_wide_linear_layers_are_mkls_on_intel(width, is_intel, is_ours, monkeypatch):
    monkeypatch.setattr("voxboost.jit.machine.Machine.is_intel", is_intel)
    monkeypatch.setattr("voxboost.jit.machine.Machine.is_apple_silicon", False)
    monkeypatch.setattr(torch.backends.mkl, "is_available", lambda: True)
    ours, exact = twins(nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)))
    x = torch.randn(6000, width)
    with recorder.recording() as steps:
        assert distance(ours(x), exact(x.double())) < 1e-5
    assert any(step.kernels for step in steps) == is_ours


@pytest.mark.parametrize(("kind", "shape"), [(nn.Conv2d, (1, 3, 224, 224)), (nn.Conv3d, (1, 3, 64, 64, 64))])
def test_a_transformers_patches_are_embedded_by_stock(kind, shape):
    model = voxboost.accelerate(nn.Sequential(kind(3, 96, 8, 8), nn.Flatten(2)))
    with torch.no_grad():
        assert reasons(model, torch.randn(shape)) - {None} == {handover.REASON}
