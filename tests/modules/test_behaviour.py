"""An accelerated model does all that it did before."""

import copy
import inspect
import io
import pickle

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
import torchscript
from monai.data import MetaTensor
from support import REAL_DATA, distance, on_kernels, twins
from torch import nn
from torch.nn.utils import parametrizations, parametrize

import voxboost
from voxboost.core import recorder


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv3d(2, 8, 3, padding=1), nn.Sequential(nn.Dropout3d(0.0), nn.BatchNorm3d(8), nn.ReLU(True))
        )
        self.head = nn.Conv3d(8, 3, 3, padding=1)

    def forward(self, x: torch.Tensor, gain: float = 1.0) -> torch.Tensor:
        return self.head(self.body(x)) * gain


class CausalConv3d(nn.Conv3d):
    def forward(self, x):
        return super().forward(F.pad(x, (1, 1, 1, 1, 2, 0)))


class StandardisedConv3d(nn.Conv3d):
    def _conv_forward(self, x, weight, bias):
        return super()._conv_forward(x, weight - weight.mean(), bias)


@pytest.fixture
def x():
    return torch.randn(2, 2, 6, 7, 8)


def assert_works(ours, exact, x):
    with on_kernels(), torch.no_grad():
        y = ours(x)
    assert y.is_contiguous() and distance(y, exact(x.double())) < 1e-5


def test_nothing_visible_changes(x):
    model = Net()

    def visible():
        tensors = [(name, tensor.data_ptr(), tensor.stride()) for name, tensor in model.state_dict().items()]
        return (tensors, repr(model), inspect.signature(model.forward), [set(vars(each)) for each in model.modules()])

    before, classes, expected = visible(), [type(each) for each in model.modules()], model(x)
    assert voxboost.accelerate(voxboost.accelerate(model)) is model
    assert visible() == before and all(map(isinstance, model.modules(), classes))
    assert voxboost.restore(model) is model
    assert [type(each) for each in model.modules()] == classes and torch.equal(model(x), expected)


def saved_and_loaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, saved_and_loaded, lambda m: pickle.loads(pickle.dumps(m, 0))]
)
def test_copies_stay_accelerated(clone, x):
    ours, exact = twins(nn.Sequential(Net(), CausalConv3d(3, 4, 3)))
    assert_works(clone(ours), exact, x)


def test_a_pickle_from_the_first_release_opens():
    stored = (
        b"cvoxboost.modules.swap\nrebuild\n(ctorch.nn.modules.activation\nSiLU\n"
        b"(dVwinograd\nI01\nsVchannels_last\nI01\nsVstrict\nI00\nstR."
    )
    assert type(pickle.loads(stored)) is type(voxboost.accelerate(nn.SiLU()))


@pytest.mark.skipif(not REAL_DATA.is_dir(), reason="the released pickles are not here")
@pytest.mark.parametrize("path", sorted((REAL_DATA.parent / "released").glob("*.pickle")), ids=lambda path: path.stem)
def test_each_releases_whole_model_opens_and_runs_on_kernels(path):
    ours = torch.load(path, weights_only=False)
    assert_works(ours, voxboost.restore(copy.deepcopy(ours)).double(), torch.randn(1, 8, 32, 32, 32))


def test_changed_weights_are_seen(x):
    ours, exact = twins(Net().eval())
    optimiser = torch.optim.AdamW(ours.parameters(), lr=0.1, fused=True)
    changes = [
        lambda: ours.head.weight.data.mul_(3),
        lambda: ours.body[1][1].running_mean.data.add_(1),
        lambda: (ours(x).sum().backward(), optimiser.step()),
        lambda: ours.load_state_dict(Net().state_dict()),
    ]
    for change in changes:
        assert_works(ours, exact, x)
        change()
        exact.load_state_dict(ours.state_dict())
    assert_works(ours, exact, x)


def test_conversions(x):
    ours, exact = twins(Net())
    assert torch.equal(ours.double()(x.double()), exact(x.double()))
    assert_works(ours.float().to(memory_format=torch.channels_last_3d), exact, x)
    assert ours.to("meta")(x.to("meta")).shape == (2, 3, 6, 7, 8)


@pytest.mark.parametrize("kind", [CausalConv3d, StandardisedConv3d])
def test_subclasses(kind, x):
    assert_works(*twins(nn.Sequential(kind(2, 4, 3), nn.GroupNorm(2, 4), nn.SiLU())), x)


@pytest.mark.parametrize("order", ["before", "after"])
def test_parametrised_weights(order, x):
    model = Net()
    exact = copy.deepcopy(model).double()
    if order == "after":
        voxboost.accelerate(model)
    for each in (model, exact):
        parametrizations.weight_norm(each.body[0])
        each.body[0].parametrizations.weight.original0.data.mul_(2)
    if order == "before":
        voxboost.accelerate(model)
    assert_works(model, exact, x)
    stock = voxboost.restore(copy.deepcopy(model))
    parametrize.remove_parametrizations(model.body[0], "weight")
    assert_works(model, exact, x)
    assert parametrize.type_before_parametrizations(stock.body[0]) is nn.Conv3d


@pytest.mark.parametrize("watched", ["", "body", "body.0", "body.1", "body.1.0", "body.1.1", "body.1.2", "head"])
def test_hooks_see_what_they_saw(watched, x):
    seen = []
    for model, given in zip(twins(Net()), (x, x.double()), strict=True):
        module = model.get_submodule(watched)
        module.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].view(2, -1).clone()))
        module.register_forward_hook(lambda _, inputs, output: seen.append(output.view(2, -1).clone()))
        with torch.no_grad():
            seen.append(model(given))
    assert len(seen) == 6
    assert max(map(distance, seen[:3], seen[3:])) < 1e-5


def test_runs_fuse_through_nested_sequences_and_idle_dropout(x):
    with recorder.recording() as records, torch.no_grad():
        voxboost.accelerate(Net().eval())(x)
    assert [record.operator for record in records] == ["convert", "convolution", "convolution", "convert"]


def test_active_dropout_still_drops(x):
    model = voxboost.accelerate(nn.Sequential(nn.Conv3d(2, 8, 3), nn.Dropout(0.5), nn.ELU()))
    assert 0.4 < (model(x) == 0).float().mean() < 0.6


def test_weights_stay_plain():
    ours, exact = twins(Net())
    assert safetensors.torch.load(safetensors.torch.save(ours.state_dict())).keys() == exact.state_dict().keys()
    assert distance(*(nn.utils.parameters_to_vector(each.parameters()) for each in (ours, exact))) == 0


def through_onnx(model, x):
    import onnxruntime

    file = io.BytesIO()
    torch.onnx.export(model, (x,), file, input_names=["x"], dynamo=False)
    session = onnxruntime.InferenceSession(file.getvalue())
    return lambda x: torch.from_numpy(session.run(None, {"x": x.numpy()})[0])


CAPTURES = {
    "trace": torchscript.trace,
    "script": lambda model, x: torchscript.script(model),
    "export": lambda model, x: torch.export.export(model, (x,)).module(),
    "compile": lambda model, x: torch.compile(model, backend="aot_eager", fullgraph=True),
    "fx": lambda model, x: torch.fx.symbolic_trace(model),
    "onnx": through_onnx,
}


@pytest.mark.parametrize("capture", CAPTURES)
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_captured_graphs_are_right_on_new_input(capture, x):
    ours, exact = twins(nn.Sequential(Net(), nn.GroupNorm(1, 3), nn.MaxPool3d(2)).eval())
    captured = CAPTURES[capture](ours, torch.zeros_like(x))
    assert distance(captured(x), exact(x.double())) < 1e-5
    assert_works(ours, exact, x)


def test_metadata_does_not_disturb_fused_layers(x):
    class Tagged(torch.Tensor):
        pass

    model = Net().eval()
    model.body[1][1].running_mean.fill_(0.5)
    ours, exact = twins(model)
    for given in (x.as_subclass(Tagged), MetaTensor(x)):
        with on_kernels(), torch.no_grad():
            y = ours(given)
        assert type(y) is type(given) and distance(y, exact(x.double())) < 1e-5


class DoubledNorm(nn.InstanceNorm3d):
    def _apply_instance_norm(self, x):
        return 2 * super()._apply_instance_norm(x)


def test_overridden_methods_still_run(x):
    ours, exact = twins(nn.Sequential(nn.Conv3d(2, 4, 3), nn.SiLU(), DoubledNorm(4), nn.SiLU()))
    for model in (ours, exact):
        model[0]._conv_forward = lambda x, weight, bias: F.conv3d(x, -weight, bias)
    assert distance(ours(x), exact(x.double())) < 1e-5


def test_lazy_layers_and_output_size(x):
    model = voxboost.accelerate(nn.Sequential(nn.Conv3d(2, 4, 3), nn.LazyBatchNorm3d(), nn.LazyConv3d(3, 1)))
    y = model(x)
    assert distance(y, voxboost.restore(copy.deepcopy(model))(x)) < 1e-5
    ours, exact = twins(nn.ConvTranspose3d(2, 3, 3, 2, 1))
    with on_kernels():
        assert distance(ours(x, output_size=[12, 13, 16]), exact(x.double(), output_size=[12, 13, 16])) < 1e-5


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match=r"torch\.nn\.Module, not OrderedDict"):
        voxboost.accelerate(Net().state_dict())
    with pytest.raises(TypeError, match="winograd must be True or False"):
        voxboost.accelerate(Net(), winograd="no")
