"""PyTorch's own sample and error inputs, through our operators. `pytest -s` counts those that reach kernels."""

import copy
from collections import Counter

import pytest
import torch
from support import last
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db

import voxboost
from voxboost import functional
from voxboost.core import recorder
from voxboost.core.settings import Settings
from voxboost.eager import watching

pytestmark = pytest.mark.filterwarnings("ignore")
OPERATORS = [info for info in op_db if info.name.removeprefix("nn.functional.") in functional.__all__]
OPERATORS = [info for info in OPERATORS if info.variant_test_name not in ("bicubic", "inter-area", "without_cudnn")]
WATCHED = ("nn.functional.grid_sample", "nn.functional.linear", "nn.functional.scaled_dot_product_attention")
RANKED = (
    "Conv",
    "ConvTranspose",
    "BatchNorm",
    "InstanceNorm",
    "MaxPool",
    "AdaptiveMaxPool",
    "AvgPool",
    "AdaptiveAvgPool",
)
LAYERS = ("GroupNorm", "Bilinear", *(f"{name}{rank}d" for name in RANKED for rank in (1, 2, 3)))
MODULES = [info for info in module_db if info.module_cls.__name__ in LAYERS]
MOST_SAMPLES = 60  # max pooling has thousands; these are spread over them


def spread(samples):
    samples = list(samples)
    return samples[:: len(samples) // MOST_SAMPLES + 1]


def converted(value, convert):
    return convert(value.detach().clone()).requires_grad_(value.requires_grad) if torch.is_tensor(value) else value


def as_volume(x):
    """Few of the norms' samples are volumes, but any with channels can be made one."""
    return x.reshape(*x.shape, *[1] * (5 - x.dim())) if 2 <= x.dim() < 5 else x


def in_fast_layout(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1) if x.dim() == 4 else last(x) if x.dim() == 5 else x


def after_a_layer(function):
    """An image's norms and upsampling have kernels only for what one of our layers gave."""

    def both(x, *args, **kwargs):
        if x.dim() in (3, 4) and x.numel():
            convolve, ones = (torch.conv1d, torch.conv2d)[x.dim() - 3], torch.ones(x.shape[1], *[1] * (x.dim() - 1))
            x = convolve(x.contiguous(), ones, groups=x.shape[1])
        return function(x, *args, **kwargs)

    wrapped = lambda *args, **kwargs: watching.call(both, args, kwargs, Settings())  # noqa: E731
    wrapped.parameters, wrapped.is_after_a_layer = getattr(function, "parameters", list), True
    return wrapped


def outcome(function, args, kwargs, convert, parameters=()):
    """The results and the gradients."""
    args, kwargs = (
        [converted(each, convert) for each in args],
        {key: converted(each, convert) for key, each in kwargs.items()},
    )
    results = function(*args, **kwargs)
    results = list(results) if isinstance(results, tuple) else [results]
    sources = [each for each in (*args, *kwargs.values(), *parameters) if torch.is_tensor(each) and each.requires_grad]
    gradient = torch.arange(results[0].numel()).sin().view(results[0].shape).to(results[0].dtype)
    gradients = torch.autograd.grad(results[0], sources, gradient, allow_unused=True) if sources else []
    return [each.double() for each in (*results, *gradients) if each is not None]


def compare(ours, stock, args, kwargs, counts):
    def parameters(function):
        return list(getattr(function, "parameters", list)())

    expected = outcome(stock, args, kwargs, torch.Tensor.double, parameters(stock))
    with recorder.recording() as records:
        found = outcome(ours, args, kwargs, in_fast_layout, parameters(ours))
    for mine, theirs in zip(found, expected, strict=True):
        scale = float(theirs.detach().nan_to_num(0, 0, 0).abs().max()) if theirs.numel() else 0
        torch.testing.assert_close(mine, theirs, atol=1e-4 * max(scale, 1), rtol=1e-4, equal_nan=True)
    if getattr(ours, "is_after_a_layer", False):
        records = [each for each in records if each.operator not in ("convolution", "convert")]
    counts["kernel" if records and not records[0].fallback else "stock"] += 1


@pytest.mark.parametrize("info", OPERATORS, ids=lambda info: info.full_name)
def test_operator_samples(info):
    ours, counts = getattr(functional, info.name.rpartition(".")[2]), Counter()
    for sample in spread(info.sample_inputs("cpu", torch.float32, requires_grad=True)):
        x = as_volume(sample.input) if info.name.endswith("norm") else sample.input
        is_flat = info.name.endswith("interpolate") and x.dim() < 5
        compare(after_a_layer(info.op) if is_flat else ours, info.op, (x, *sample.args), sample.kwargs, counts)
    for error in info.error_inputs("cpu") if info.error_inputs_func else ():
        with pytest.raises(error.error_type, match=error.error_regex):
            ours(error.sample_input.input, *error.sample_input.args, **error.sample_input.kwargs)
        counts["errors"] += 1
    print(info.full_name, dict(counts))
    assert counts["kernel"]


@pytest.mark.parametrize("info", [info for info in op_db if info.name in WATCHED], ids=lambda info: info.name)
def test_samples_of_operators_that_only_models_reach(info):
    """The samples of linear layers and attention are too small for a kernel, so each is also tried tiled."""
    stock, counts = getattr(torch.nn.functional, info.name.rpartition(".")[2]), Counter()

    def ours(*args, **kwargs):
        return watching.call(stock, args, kwargs, Settings())

    def tiled(x):
        return x.tile(*[16] * min(x.dim(), 2)) / 8 if torch.is_tensor(x) else x

    is_warp = stock is torch.nn.functional.grid_sample
    for sample in info.sample_inputs("cpu", torch.float32, requires_grad=is_warp):
        if not sample.kwargs.get("dropout_p"):
            for resize in [lambda x: x] if is_warp else [lambda x: x, tiled]:
                args, kwargs = (sample.input, *sample.args), sample.kwargs
                compare(ours, stock, list(map(resize, args)), {key: resize(x) for key, x in kwargs.items()}, counts)
    print(info.name, dict(counts))
    assert counts["kernel"]


@pytest.mark.parametrize("info", MODULES, ids=lambda info: info.name)
@pytest.mark.parametrize("training", [True, False])
def test_module_samples(info, training):
    counts = Counter()
    for sample in info.module_inputs_func(info, "cpu", torch.float32, True, training):
        layer = info.module_cls(*sample.constructor_input.args, **sample.constructor_input.kwargs).train(training)
        args = sample.forward_input.args
        args = (as_volume(args[0]),) if info.module_cls is torch.nn.GroupNorm else args
        exact = copy.deepcopy(layer).double()
        ours = after_a_layer(layer) if info.name.endswith(("Norm1d", "Norm2d")) else voxboost.accelerate(layer)
        compare(ours, exact, args, sample.forward_input.kwargs, counts)
    print(info.name, dict(counts))
    assert counts["kernel"]
