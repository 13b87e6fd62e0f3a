"""`enable` and `disable`, for modules, TorchScript and MONAI."""

import copy
import gc
import io
import pickle
import weakref
from unittest import mock

import monai.inferers
import numpy
import pytest
import torch
import torch.nn.functional as F
import torchscript
from monai.data import MetaTensor
from monai.inferers import SlidingWindowInferer, SlidingWindowInfererAdapt
from support import distance, last, on_kernels, python
from torch import nn
from torch.utils.checkpoint import checkpoint

import voxboost
from voxboost.bench import networks
from voxboost.core import recorder
from voxboost.windows import blending

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


@pytest.fixture(autouse=True)
def disabled_afterwards():
    yield
    voxboost.disable()


def convolutions(steps):
    return sum(step.operator == "convolution" and not step.fallback for step in steps)


def block():
    return nn.Sequential(nn.Conv3d(2, 8, 3, padding=1), nn.BatchNorm3d(8), nn.ReLU(), nn.Conv3d(8, 12, 1))


def test_models_train_on_kernels_and_are_saved_plain():
    model, x = networks.nnunet(3, (8, 16)), torch.randn(2, 1, 8, 8, 8)
    stock, stock_call = copy.deepcopy(model), nn.Module.__call__
    (expected := stock(x)).square().sum().backward()
    voxboost.enable()
    with on_kernels():
        (y := model(x)).square().sum().backward()
    assert distance(y, expected) < 1e-5 and type(model) is type(stock) and b"voxboost" not in pickle.dumps(model)
    for ours, theirs in zip(model.parameters(), stock.parameters(), strict=True):
        assert ours.dim() == 1 or distance(ours.grad, theirs.grad) < 1e-4
    voxboost.disable()
    with recorder.recording() as steps:
        model(x)
    assert not steps and nn.Module.__call__ is stock_call


@pytest.mark.parametrize("layer", [nn.Conv3d(2, 8, 3), nn.InstanceNorm3d(2), block()])
@pytest.mark.parametrize("arrange", [torch.Tensor.contiguous, last])
def test_results_have_stocks_strides(layer, arrange):
    expected = layer(x := arrange(torch.randn(2, 2, 6, 6, 6)))
    voxboost.enable()
    assert (y := layer(x)).stride() == expected.stride() and distance(y, expected) < 1e-5


@pytest.mark.parametrize("prepare", [torchscript.script, lambda model: torchscript.freeze(torchscript.script(model))])
def test_torchscript_is_accelerated_saved_plain_and_freed(prepare):
    script, x = prepare(block().eval()), torch.randn(1, 2, 6, 6, 6)
    expected = script(x)
    voxboost.enable()
    with on_kernels() as steps:
        assert distance(script(x), expected) < 1e-5
        assert distance(nn.Sequential(script, nn.Identity())(x), expected) < 1e-5
    torchscript.save(script, file := io.BytesIO())
    assert convolutions(steps) == 4 and b"voxboost" not in file.getvalue()
    assert distance(copy.deepcopy(script)(x), expected) < 1e-5
    alive = weakref.ref(script)
    del script, steps
    gc.collect(), gc.collect()
    assert alive() is None


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints_and_slices_of_a_model(reentrant):
    class Checkpointed(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = block()

        def forward(self, x):
            return self.layers[3](checkpoint(lambda x: self.layers[:3](x), x, use_reentrant=reentrant))

    model, x = Checkpointed(), torch.randn(2, 2, 6, 6, 6, requires_grad=True)
    stock = copy.deepcopy(model)
    stock(x).square().sum().backward()
    voxboost.enable()
    with on_kernels() as steps:
        model(x).square().sum().backward()
    assert convolutions(steps) == 3 and distance(model.layers[0].weight.grad, stock.layers[0].weight.grad) < 1e-4
    torch.testing.assert_close(model.state_dict(), stock.state_dict())


@torch.no_grad()
def test_options_and_pooling_indices_keep_exact_zeros():
    class Indices(nn.Sequential):
        def forward(self, x):
            return F.max_pool3d(nn.Sequential(*self)(x), 2, return_indices=True)[1]

    layer, x = nn.Conv3d(32, 32, 3, bias=False), torch.zeros(1, 32, 18, 18, 18)
    x[:, :, 7, 7, 7] = 100
    zeros, indices = layer(x) == 0, Indices(layer)(x)

    def is_direct(model):
        with on_kernels() as steps:
            model(torch.randn(x.shape))
        (method,) = (step.method for step in steps if step.operator == "convolution")
        return method.startswith("direct")

    voxboost.enable()
    assert not layer(x)[zeros].any() and not is_direct(layer)
    assert is_direct(voxboost.accelerate(nn.Sequential(copy.deepcopy(layer)), winograd=False))
    assert torch.equal(Indices(layer)(x), indices)
    voxboost.enable(winograd=False)
    assert is_direct(layer)
    with pytest.raises(TypeError, match="winograd must be"):
        voxboost.enable(winograd="no")


@torch.no_grad()
def test_compilers_and_tracers_see_a_stock_model():
    model, x, graphs = block().eval(), torch.randn(1, 2, 6, 6, 6), []
    expected = model(x)

    def count(graph, _):
        graphs.append(len(graph.graph.nodes))
        return graph.forward

    torch.compiler.reset()
    torch.compile(model, backend=count, fullgraph=True)(x)
    torch.compiler.reset()
    voxboost.enable()
    made = [
        torch.compile(model, backend=count, fullgraph=True),
        torch.compile(model, backend="voxboost"),
        torchscript.trace(model, x),
        torch.fx.symbolic_trace(model),
        torch.export.export(model, (x,)).module(),
    ]
    assert all(distance(each(x), expected) < 1e-5 for each in made) and graphs[1:] == graphs[:1]


@torch.no_grad()
def test_a_transformer_keeps_its_fast_path():
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = nn.Conv3d(2, 8, 2, 2)
            self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, batch_first=True), 1)

        def forward(self, x):
            return self.encoder(self.embed(x).flatten(2).mT, src_key_padding_mask=(torch.arange(8) > 5)[None])

    model, x = Mixed().eval(), torch.randn(1, 2, 4, 4, 4)
    expected = model(x)
    voxboost.enable()
    assert distance(model(x), expected) < 1e-5


SLIDES = {
    "function": lambda x, model: monai.inferers.sliding_window_inference(x, (8, 8, 8), 1, model, 0.5, "gaussian"),
    "inferer": lambda x, model: SlidingWindowInferer((8, 8, -1), cval=3.0)(x, model),
    "adaptive": lambda x, model: SlidingWindowInfererAdapt((8, 16, 8))(x, model),
    "batches": lambda x, model: SlidingWindowInferer(8, 3)(x, model),
    "reflected": lambda x, model: SlidingWindowInferer(12, padding_mode="reflect")(x, model),
    "a function": lambda x, model: SlidingWindowInferer(8)(x, lambda x, shift: model(x) + shift, 2),
    "processed": lambda x, model: monai.inferers.sliding_window_inference(
        x, 8, 1, model, process_fn=lambda ys, _, weights: ((ys[0] * 2,), weights)
    ),
}


@pytest.mark.parametrize("name", SLIDES)
@torch.no_grad()
def test_monais_sliding_window(name, monkeypatch):
    monkeypatch.setattr(blending, "all_logits", blend := mock.Mock(wraps=blending.all_logits))
    model, x = block().eval(), MetaTensor(torch.randn(1, 2, 13, 10, 9), affine=2 * torch.eye(4))
    expected, stock_function = SLIDES[name](x, model), monai.inferers.sliding_window_inference
    voxboost.enable()
    with on_kernels():
        y = SLIDES[name](x, model)
    assert distance(y, expected) < 1e-5 and torch.equal(y.affine, expected.affine)
    assert blend.called == (name in ("function", "inferer", "adaptive"))
    voxboost.disable()
    assert monai.inferers.inferer.sliding_window_inference is stock_function


@torch.no_grad()
def test_no_window_runs_twice_when_monai_takes_over():
    class Samples(nn.Conv3d):
        def forward(self, x):
            return super().forward(x), torch.rand(x.shape)

    model, x, results = Samples(2, 8, 1).eval(), torch.randn(1, 2, 12, 8, 8), []
    for kind, switch in [
        (SlidingWindowInferer, voxboost.disable),
        (voxboost.SlidingWindowInferer, voxboost.disable),
        (SlidingWindowInferer, voxboost.enable),
    ]:
        switch(), torch.manual_seed(0)
        results.append(kind(8)(x, model))
    torch.testing.assert_close(results[1:], [results[0]] * 2)


def test_it_may_come_before_the_imports_and_leaves_no_trace_in_them():
    code = """import sys, voxboost
voxboost.enable()
assert "torch" not in sys.modules
import torch
print("voxboost" in repr([torch.__loader__, torch.__spec__]))
y = torch.nn.Conv3d(32, 32, 3)(torch.ones(1, 32, 34, 34, 34))
print(y.grad_fn.name())
import voxboost.accelerate, voxboost.explain.report
print(voxboost.accelerate.__name__, voxboost.explain.__name__)"""
    has_trace, node, *functions = python("-c", code).split()
    assert has_trace == "False" and "Voxboost" in node and functions == ["accelerate", "explain"]


@pytest.mark.parametrize("wrap", [lambda part: part, torchscript.script])
@pytest.mark.parametrize(("enabled", "asked"), [("half", "float32"), ("half", None), ("float32", "half")])
def test_segment_keeps_its_own_precision(enabled, asked, wrap, tmp_path):
    def probabilities(precision):
        voxboost.segment(model, volume, 16, probabilities=tmp_path / "p.npy", precision=precision)
        return torch.from_numpy(numpy.load(tmp_path / "p.npy"))

    inner = nn.Sequential(nn.Conv3d(32, 32, 3, padding=1), nn.ReLU(), nn.Conv3d(32, 32, 3, padding=1), nn.ReLU())
    layers = (
        nn.Conv3d(1, 32, 3, padding=1),
        nn.ReLU(),
        nn.Conv3d(32, 32, 3, padding=1),
        wrap(inner),
        nn.Conv3d(32, 3, 1),
    )
    model, volume = nn.Sequential(*layers), 100 * torch.randn(16, 16, 16)
    exact = probabilities("float32")
    voxboost.enable(precision=enabled)
    assert (distance(probabilities(asked), exact) > 1e-5) == (asked == "half")
