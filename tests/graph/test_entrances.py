"""`torch.compile`, `torch.export` and TorchScript, as users meet them."""

import copy
import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
import torchscript
from functorch.compile import make_boxed_func
from monai.data import MetaTensor
from support import distance, on_kernels, python
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.utils.checkpoint import checkpoint

import voxboost
from voxboost.bench import networks
from voxboost.core import recorder

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Conv3d(2, 8, 3, padding=1), nn.BatchNorm3d(8), nn.ReLU(inplace=True))
        self.down, self.up = nn.Conv3d(8, 12, 3, padding=1), nn.ConvTranspose3d(12, 8, 2, 2)
        self.last = nn.Conv3d(16, 3, 3, padding=1)

    def forward(self, x):
        skip = self.first(x)
        deep = F.leaky_relu(F.instance_norm(self.down(F.max_pool3d(skip, 2))))
        return self.last(torch.cat([self.up(deep), skip], 1))


def scan(depth=8, batch=2):
    return torch.randn(batch, 2, depth, 6, 10)


def reloaded(saved, kind):
    file = io.BytesIO()
    kind.save(saved, file)
    return kind.load(io.BytesIO(file.getvalue()))


def exported(model):
    depth = 2 * torch.export.Dim("half", min=2, max=64)
    return reloaded(torch.export.export(model, (scan(),), dynamic_shapes=({2: depth},)), torch.export)


ENTRANCES = {
    "compile": lambda model: torch.compile(model, backend="voxboost", fullgraph=True),
    "dynamic": lambda model: torch.compile(model, backend="voxboost", dynamic=True),
    "both": lambda model: torch.compile(voxboost.accelerate(model), backend="voxboost", fullgraph=True),
    "script": lambda model: voxboost.accelerate(reloaded(torchscript.script(model), torchscript)),
    "trace": lambda model: voxboost.accelerate(torchscript.trace(model, scan())),
    "export": lambda model: voxboost.accelerate(exported(model)),
    "exported module": lambda model: voxboost.accelerate(exported(model).module()),
}


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("entrance", ENTRANCES)
def test_inference_and_training_at_changing_sizes(entrance):
    stock = UNet().eval()
    ours = ENTRANCES[entrance](copy.deepcopy(stock))
    for depth in (8, 12, 4):
        x = scan(depth)
        with torch.no_grad(), on_kernels() as records:
            y = ours(x)
        assert distance(y, stock(x)) < 1e-5 and y.is_contiguous()
        assert [record.operator for record in records if record.operator in ("cat", "batch_norm")] == []
    with on_kernels():
        ours(x).square().sum().backward()
    stock(x).square().sum().backward()
    for (name, mine), theirs in zip(ours.named_parameters(), stock.parameters(), strict=True):
        assert name.endswith("down.bias") or distance(mine.grad, theirs.grad) < 1e-4


@pytest.mark.parametrize("entrance", ["compile", "script", "export"])
@torch.no_grad()
def test_new_weights_autocast_and_threads(entrance):
    stock, x = UNet().eval(), scan()
    ours = ENTRANCES[entrance](UNet().eval())
    ours(x)
    getattr(ours, "_orig_mod", ours).load_state_dict(stock.state_dict())
    with ThreadPoolExecutor(3) as pool:
        assert all(distance(y, stock(x)) < 1e-5 for y in pool.map(torch.no_grad()(ours), [x] * 6))
    with torch.autocast("cpu"):
        y = ours(x)
    assert y.dtype == torch.bfloat16 and distance(y, stock(x)) < 2e-2
    assert distance(ours.double()(x.double()), stock(x)) < 1e-5


@pytest.mark.parametrize("entrance", ["compile", "script"])
def test_training_mode_updates_statistics_once(entrance):
    stock, x = UNet(), scan()
    ours = ENTRANCES[entrance](copy.deepcopy(stock))
    for training, gradients in [(True, True), (True, False), (False, False), (True, True)]:
        with torch.set_grad_enabled(gradients):
            assert distance(ours.train(training)(x), stock.train(training)(x)) < 1e-5
    for mine, theirs in zip(ours.buffers(), stock.buffers(), strict=True):
        assert distance(mine, theirs) < 1e-5


def test_back_end_is_found_without_importing_voxboost_or_a_compiler():
    code = """import sys, torch
model = torch.compile(torch.nn.Conv3d(32, 32, 3), backend="voxboost")
y = model(torch.ones(1, 32, 34, 34, 34))
print(y.grad_fn.name())"""
    assert "Voxboost" in python("-c", code, PATH="", CXX="missing")


def test_graph_breaks_checkpoints_and_modes():
    class Broken(UNet):
        def forward(self, x):
            y = checkpoint(self.first, x, use_reentrant=False)
            torch._dynamo.graph_break()
            with torch.no_grad():
                gate = self.down(y)[:, :8].sigmoid()
            if y.sum() > 0:
                y = y.view(2, -1).flip(1).view(y.shape)
            return self.last(torch.cat([y, gate], 1))

    stock, x = Broken().eval(), scan()
    ours = copy.deepcopy(stock)
    with on_kernels() as records:
        torch.compile(ours, backend="voxboost")(x).square().sum().backward()
    stock(x).square().sum().backward()
    assert [record.operator for record in records].count("convolution") == 4  # one is recomputed
    assert distance(ours.first[0].weight.grad, stock.first[0].weight.grad) < 1e-4


@pytest.mark.parametrize("entrance", ["compile", "export"])
def test_forward_that_turns_gradients_off(entrance):
    class Frozen(UNet):
        @torch.no_grad()
        def forward(self, x):
            return super().forward(x)

    stock, x = Frozen().eval(), scan()
    ours = (
        ENTRANCES[entrance](stock) if entrance == "compile" else voxboost.accelerate(torch.export.export(stock, (x,)))
    )
    with on_kernels() as records:
        assert distance(ours(x), stock(x)) < 1e-5
    assert "batch_norm" not in [record.operator for record in records]


def test_stock_instance_norm_upstream_gets_a_channels_first_gradient():
    def after(x, weight):
        return F.conv3d(x, weight, padding=1) * x

    x, weight = torch.randn(1, 8, 6, 6, 6, requires_grad=True), torch.randn(8, 8, 3, 3, 3)
    ours, stock = (
        torch.autograd.grad(F.conv3d(run(F.instance_norm(x), weight), weight).square().sum(), x)[0]
        for run in (torch.compile(after, backend="voxboost"), after)
    )
    assert distance(ours, stock) < 1e-4


@torch.no_grad()
def test_options_and_pooling_indices_keep_exact_zeros():
    convolution, x = nn.Conv3d(32, 32, 3, bias=False), torch.zeros(1, 32, 18, 18, 18)
    x[:, :, 7, 7, 7] = 100
    zeros = convolution(x) == 0

    def is_direct(compiled):
        assert compiled(x)[zeros].eq(0).all()
        with on_kernels() as steps:
            compiled(torch.randn(x.shape))
        (method,) = (step.method for step in steps if step.operator == "convolution")
        return method.startswith("direct")

    assert not is_direct(torch.compile(convolution, backend="voxboost"))
    direct = voxboost.accelerate(nn.Sequential(copy.deepcopy(convolution)), winograd=False)
    for model, options in [(convolution, {"winograd": False}), (direct, None)]:
        assert is_direct(torch.compile(lambda x, model=model: model(x), backend="voxboost", options=options))

    def indices(x):
        return F.max_pool3d(convolution(x), 2, return_indices=True)[1]

    assert torch.equal(torch.compile(indices, backend="voxboost")(x), indices(x))
    with pytest.raises(Exception, match="no option 'winogard'"):
        torch.compile(indices, backend="voxboost", options={"winogard": False})(x)


def test_bilinear_and_metadata():
    layer, x = nn.Bilinear(20, 20, 30), torch.randn(50, 20)
    with on_kernels():
        assert distance(torch.compile(lambda x: layer(x, x), backend="voxboost")(x), layer(x, x)) < 1e-5
    stock, x = UNet().eval(), MetaTensor(scan(batch=1))
    with torch.no_grad():
        for ours in (
            torch.compile(stock, backend="voxboost"),
            voxboost.accelerate(torch.export.export(stock, (x.as_tensor(),))),
        ):
            assert isinstance(y := ours(x), MetaTensor) and distance(y, stock(x)) < 1e-5


@pytest.mark.parametrize("entrance", ["script", "export"])
def test_stand_in_keeps_names_copies_and_restores(entrance):
    stock = UNet().eval()
    ours, x = ENTRANCES[entrance](stock), scan()
    assert sorted(ours.state_dict()) == sorted(stock.state_dict())
    assert sorted(nn.Sequential(ours).eval().state_dict()) == sorted(nn.Sequential(stock).state_dict())
    twin = copy.deepcopy(ours)
    ours.last.bias.data += 1
    with on_kernels():
        assert distance(twin(x=x) + 1, ours(x)) < 1e-5
    with recorder.recording() as records:
        assert distance(voxboost.restore(voxboost.accelerate(ours))(x), twin(x) + 1) < 1e-5
    assert [record.operator for record in records].count("convolution") == 4
    with pytest.raises((RuntimeError, AssertionError)):
        ours(x[:, :1])


@torch.no_grad()
def test_other_compilers_and_export_get_one_graph_of_stock_operators():
    """Inductor is handed such a graph. Running it would spend half a minute on PyTorch's own C++."""
    stock, x = networks.nnunet(3, (8, 16)).eval(), torch.randn(1, 1, 8, 8, 8)
    ours, graphs = voxboost.accelerate(copy.deepcopy(stock)), []

    def record(module, _):
        graphs.append([node.target for node in module.graph.nodes if node.op == "call_function"])
        return make_boxed_func(module.forward)

    for model in (ours, stock):
        y = torch.compile(model, backend=aot_autograd(fw_compiler=record), fullgraph=True)(x)
        assert distance(y, stock(x)) < 1e-5
    mine, theirs = graphs
    assert mine == theirs
    assert distance(torch.export.export(ours, (x,), strict=True).module()(x), stock(x)) < 1e-5


def without_gradient(convolve, x):
    y = convolve(x)
    with torch.no_grad():
        y.relu_()
    return y * 2


@pytest.mark.parametrize(
    "body",
    [
        without_gradient,
        lambda convolve, x: F.pad(convolve(x)[..., 1:-1], (0, 0)).view(1, -1) * 2,
        lambda convolve, x: (convolve(x) * 2).squeeze_(0).view(-1),
        lambda convolve, x: convolve(x).transpose_(1, 2).transpose(1, 2).view(-1),
    ],
)
def test_awkward_code_keeps_its_values_and_gradients(body):
    layer, x = nn.Conv3d(2, 8, 3), scan(batch=1)
    ours, stock = (run(layer, x) for run in (torch.compile(body, backend="voxboost"), body))
    assert distance(ours, stock) < 1e-5
    assert distance(*(torch.autograd.grad(y.sum(), layer.weight)[0] for y in (ours, stock))) < 1e-5


def test_hooks_on_an_exported_module_still_run():
    module = exported(UNet().eval()).module()
    module.register_forward_hook(lambda module, inputs, y: y * 0)
    assert not voxboost.accelerate(module)(scan()).any()


def test_a_pickled_stand_in_is_the_original():
    ours = ENTRANCES["export"](UNet().eval())
    maker, arguments = ours.__reduce__()
    assert maker(*arguments) is voxboost.restore(ours) and b"voxboost" not in pickle.dumps(maker)
