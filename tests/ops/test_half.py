"""`precision="half"`: its ways in, its accuracy, and inputs that would overflow sixteen bits."""

import copy
import pickle

import nibabel
import numpy
import pytest
import torch
import torch.nn.functional as F
import torchscript
from support import REAL_DATA, distance, on_kernels, volume
from torch import nn

import voxboost
from voxboost.bench import networks
from voxboost.bench import nnunet_folders as folders
from voxboost.cli import main
from voxboost.cpu import convolution
from voxboost.cpu.convolution import slabs
from voxboost.jit import machine

pytestmark = [
    pytest.mark.skipif(not machine.host().isa.pair_multiplier, reason="this processor gains nothing from 16 bits"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning"),
]
ON_NOISE = 2e-3  # the documented bound for random data, which is the worst for Winograd
real = pytest.mark.skipif(not REAL_DATA.is_dir(), reason="needs the trained models")


@pytest.fixture(autouse=True)
def inference_with_small_volumes_narrowed(monkeypatch):
    monkeypatch.setattr(convolution, "LEAST_NARROWED_BYTES", 0)
    with torch.no_grad():
        yield
    voxboost.disable()


def block():
    layers = nn.Conv3d(32, 32, 3, padding=1, bias=False), nn.InstanceNorm3d(32, eps=1e-30), nn.ReLU()
    return nn.Sequential(*layers, nn.Conv3d(32, 32, 3, padding=1)).eval()


def half(model):
    return voxboost.accelerate(copy.deepcopy(model), precision="half")


def paired(steps):
    return sum("16-bit" in step.method for step in steps)


ENTRANCES = {
    "accelerate": half,
    "a pickle": lambda model: pickle.loads(pickle.dumps(half(model))),
    "script": lambda model: half(torchscript.script(model)),
    "compile": lambda model: torch.compile(model, backend="voxboost", options={"precision": "half"}),
    "compile after accelerate": lambda model: torch.compile(half(model), backend="voxboost"),
    "enable": lambda model: voxboost.enable(precision="half") or model,
}


@pytest.mark.parametrize("entrance", ENTRANCES)
def test_each_entrance(entrance):
    torch.compiler.reset()
    model, x = block(), torch.randn(1, 32, 16, 16, 16)
    expected = model(x)
    with on_kernels() as steps:
        y = ENTRANCES[entrance](model)(x)
    assert paired(steps) == 2 and y.dtype == torch.float32 and 1e-5 < distance(y, expected) < ON_NOISE


def test_segment_and_its_command(tmp_path, monkeypatch):
    model, x = block(), torch.randn(32, 16, 16, 16)
    for given, options in [(model, {"precision": "half"}), (half(model), {})]:
        with on_kernels() as steps:
            labels = voxboost.segment(given, x, 16, **options)
        assert paired(steps) == 2 and (labels == model(x[None])[0].argmax(0)).float().mean() > 0.99
    with pytest.raises(ValueError, match="another precision"):
        voxboost.segment(voxboost.accelerate(model), x, 16, precision="half")
    with pytest.raises(ValueError, match="precision must be"):
        voxboost.accelerate(model, precision="float16")

    monkeypatch.chdir(tmp_path)
    torchscript.script(nn.Sequential(nn.Conv3d(1, 32, 1), block()).eval()).save("model.pt")
    folders.save(tmp_path / "scan.nii", folders.phantom((16, 16, 16)), (1, 1, 1))
    for flags, count in [([], 0), (["--precision", "half"], 2)]:  # the finished result is redone
        with on_kernels() as steps:
            assert main(["segment", "scan.nii", "--model", "model.pt", "--patch", "16", "-o", "out", *flags]) == 0
        assert paired(steps) == count


def test_training_stays_float32_and_says_so():
    model, x = block(), torch.randn(1, 32, 16, 16, 16)
    with torch.enable_grad(), pytest.warns(RuntimeWarning, match="only for inference"):
        assert distance(half(model)(x), model(x)) < 1e-5


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_multiplies_in_16_bits(dtype):
    if dtype == torch.bfloat16 and machine.host().has_matrix_unit:
        pytest.skip("that is left to PyTorch")
    layer, x = nn.Conv3d(32, 32, 3), volume(1, 32, 18, 18, 18)
    with torch.autocast("cpu", dtype), on_kernels() as steps:
        y = voxboost.accelerate(copy.deepcopy(layer))(x)
    assert paired(steps) == 1 and distance(y, layer(x)) < max(torch.finfo(dtype).eps / 2, 1e-3)


@pytest.mark.parametrize("scale", [1e-12, 1e-4, 3e3, 1e6, 1e15])
def test_no_scale_overflows_or_underflows(scale):
    model, x = block(), volume(1, 32, 16, 16, 16) * scale
    assert distance(half(model)(x), model.double()(x.double())) < ON_NOISE


def test_an_overflow_in_a_late_slab_keeps_the_early_ones(monkeypatch):
    monkeypatch.setattr(slabs, "SLAB_BYTES", 1 << 17)
    model = nn.Sequential(nn.Conv3d(32, 32, 1), nn.Conv3d(32, 32, 3, padding=1), nn.Conv3d(32, 32, 1)).eval()
    x = volume(1, 32, 32, 16, 16)
    x[0, 3, 27, 5, 5] = 1e9
    y, expected = half(model)(x), model(x)
    assert distance(y, expected) < 1e-3 and distance(y[:, :, :20], expected[:, :, :20]) < 1e-3


@pytest.mark.parametrize("value", [float("nan"), float("inf"), 3e38])
@pytest.mark.parametrize("where", ["input", "weight"])
def test_values_that_are_not_finite_land_where_stock_puts_them(value, where):
    layer, x = nn.Conv3d(32, 32, 3, padding=1), volume(1, 32, 16, 16, 16).clamp(-1, 1)
    (x if where == "input" else layer.weight)[0, 5, 1, 1, 1] = value
    assert torch.equal(half(layer)(x).isfinite(), layer(x).isfinite())


def test_the_largest_possible_sum_fits(monkeypatch):
    monkeypatch.setattr("voxboost.cpu.convolution.filters.find_written_down", lambda *_: None)  # which these are
    for inputs in (16, 32, 128, 256):
        layer, x = nn.Conv3d(inputs, 32, 3, bias=False), torch.ones(1, inputs, 18, 18, 18)
        layer.weight.fill_(1)
        with on_kernels() as steps:
            assert distance(half(layer)(x), layer(x)) < 1e-3 and paired(steps)


def test_a_channel_of_raw_ct_does_not_drown_the_others():
    layer, x = nn.Conv3d(32, 32, 3), volume(1, 32, 18, 18, 18)
    x[:, 0] *= 3000
    layer.weight[:, 0] /= 3000
    assert distance(half(layer)(x), layer(x)) < 1e-3


def trained(name):
    if name == "MeshNet":
        return networks.meshnet(REAL_DATA), networks.head_scan(REAL_DATA)[..., 96:144, 96:144, 96:144]
    scan = nibabel.load(REAL_DATA / "hippocampus" / "imagesTs" / "hippocampus_001_0000.nii.gz").get_fdata().T
    x = torch.from_numpy(numpy.float32((scan - scan.mean()) / scan.std()))
    x = F.pad(x, [edge for have, want in zip(x.shape[::-1], (40, 56, 40), strict=True) for edge in (0, want - have)])
    return folders.predictor(REAL_DATA / "hippocampus" / "model", False).network.eval(), x[None, None]


@real
@pytest.mark.parametrize("name", ["MeshNet", "hippocampus"])
def test_each_trained_layer_errs_by_under_a_thousandth(name):
    (model, x), errors = trained(name), []
    twins = {each: half(each) for each in model.modules() if isinstance(each, (nn.Conv3d, nn.ConvTranspose3d))}
    for layer in twins:
        layer.register_forward_hook(lambda layer, inputs, y: errors.append(distance(twins[layer](*inputs), y)))
    model(x)
    assert 1e-5 < max(errors) < 1e-3


def linear_in_half(layer, x):
    with on_kernels() as steps:
        return half(nn.Sequential(layer))(x), paired(steps)


@pytest.mark.parametrize("inputs", [64, 1000, 4096])
@pytest.mark.parametrize("scale", [1e-25, 1, 1e25])
def test_a_linear_layer_at_any_scale_and_with_the_largest_possible_sum(inputs, scale):
    layer, x = nn.Linear(inputs, 80, bias=False), torch.randn(50, inputs) * scale
    x[0], x[1], x[2] = layer.weight[0] * scale, 0, scale * F.one_hot(torch.tensor(3), inputs)
    (y, count), expected = linear_in_half(layer, x), layer.double()(x.double())
    assert count == 1 and max(map(distance, y, expected)) < 1e-3


@pytest.mark.parametrize("fault", ["one feature drowns the others", float("nan"), float("inf"), 3e38])
def test_a_linear_layer_returns_to_float32_where_16_bits_would_not_do(fault):
    layer, x = nn.Linear(128, 128), torch.randn(50, 128)
    if isinstance(fault, str):
        x[:, 0], layer.weight[:, 0] = x[:, 0] * 3000, layer.weight[:, 0] / 3000
    else:
        x[7, 7] = fault
    y, count = linear_in_half(layer, x)
    torch.testing.assert_close(y, layer(x), equal_nan=True)
    assert count == 0
