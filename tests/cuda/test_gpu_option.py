"""`enable` and `voxboost run` leave GPU calls to PyTorch unless they are asked."""

import subprocess
import sys

import pytest
import torch
import torchscript
from support import distance
from torch import nn

import voxboost
from voxboost.core import devices, recorder

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning", "error:voxboost")
LINE = "voxboost leaves GPU calls to PyTorch; pass {} to accelerate them too"


@pytest.fixture(autouse=True)
def without_gradients_and_disabled_afterwards():
    with torch.no_grad():
        yield
    voxboost.disable()


def block():
    return nn.Sequential(nn.Conv3d(2, 4, 3, padding=1), nn.ReLU(), nn.Conv3d(4, 6, 1)).eval()


def lines(capsys):
    return [line for line in capsys.readouterr().err.splitlines() if "voxboost" in line]


class Uploading(nn.Conv3d):
    def forward(self, x):
        return super().forward(torch.from_numpy(x).to(self.weight.device))


@pytest.mark.parametrize("kind", ["module", "script", "uploading"])
def test_a_model_is_left_alone_and_that_is_said_once(kind, forced, capsys):
    model, x = block().to(forced), torch.randn(1, 2, 4, 4, 4, device=forced)
    if kind == "script":
        model = torchscript.script(model)
    elif kind == "uploading":
        model, x = Uploading(2, 4, 1).to(forced), x.cpu().numpy()
    expected = model(x)
    voxboost.enable()
    assert not lines(capsys)
    with recorder.recording() as steps:
        assert torch.equal(model(x), expected) and torch.equal(model(x), expected)
    assert not steps and lines(capsys) == [LINE.format("gpu=True")]


@pytest.mark.parametrize("is_in_window", [False, True])
def test_a_model_that_reaches_for_the_gpu_only_in_its_forward(is_in_window, forced, capsys, monkeypatch):
    class Offloading(nn.Conv3d):
        def forward(self, x):
            with monkeypatch.context() as patch:
                patch.setitem(devices.BACK_ENDS, forced.type, "cuda")
                return torch.conv3d(x.to(forced), self.weight.to(forced)).cpu()

    monkeypatch.setitem(devices.BACK_ENDS, "cpu", "cpu")
    model, x = Offloading(2, 4, 1), torch.randn(1, 2, 4, 4, 4)
    expected, inferers = model(x), pytest.importorskip("monai.inferers") if is_in_window else None
    voxboost.enable()
    with recorder.recording() as steps:
        found = inferers.sliding_window_inference(x, 4, 1, model.eval()) if is_in_window else model(x)
    assert distance(found, expected) < 1e-6
    assert not any(step.operator == "convolution" for step in steps) and lines(capsys) == [LINE.format("gpu=True")]


@pytest.mark.parametrize("how", ["gpu=True", "accelerate", "segment"])
def test_what_is_asked_for_is_accelerated_without_a_word(how, forced, capsys):
    model, x = block().to(forced), torch.randn(1, 2, 4, 4, 4, device=forced)
    expected = model(x)
    voxboost.enable(gpu=how == "gpu=True")
    with recorder.recording() as steps:
        if how == "segment":
            assert (voxboost.segment(model, x[0], 4) == expected[0].argmax(0).cpu()).float().mean() > 0.95
        else:
            assert distance((voxboost.accelerate(model) if how == "accelerate" else model)(x), expected) < 1e-5
    assert any(step.operator == "convolution" and not step.fallback for step in steps) and not lines(capsys)


def test_the_option_is_checked():
    with pytest.raises(TypeError, match="gpu must be True or False"):
        voxboost.enable(gpu="no")


@pytest.mark.parametrize("gpu", [False, True])
@pytest.mark.parametrize("inputs_on_host", [False, True])
def test_monai_keeps_its_own_loop(gpu, inputs_on_host, forced, capsys, monkeypatch):
    inferers = pytest.importorskip("monai.inferers")
    from voxboost.windows import blending

    model, x = block().to(forced), torch.randn(1, 2, 4, 4, 6, device="cpu" if inputs_on_host else forced)
    inferer, blends, blend = inferers.SlidingWindowInferer(4, sw_device=forced), [], blending.all_logits
    monkeypatch.setattr(blending, "all_logits", lambda *given: blends.append(1) or blend(*given))
    expected = inferer(x, model)
    voxboost.enable(gpu=gpu)
    with recorder.recording() as steps:
        assert distance(inferer(x, model), expected) < 1e-5
    assert bool(blends) == bool(steps) == gpu and len(lines(capsys)) == (not gpu)


@pytest.mark.parametrize("how", ["enable", "gpu=True", "accelerate"])
def test_nnunet_keeps_its_own_loop(how, make_predictor, capsys):
    image = torch.randn(1, 8, 8, 12)
    expected = make_predictor().predict_logits_from_preprocessed_data(image)
    voxboost.enable(gpu=how == "gpu=True")
    predictor = voxboost.accelerate(make_predictor()) if how == "accelerate" else make_predictor()
    with recorder.recording() as steps:
        assert distance(predictor.predict_logits_from_preprocessed_data(image), expected) < 1e-2
    assert bool(steps) == (how != "enable") and len(lines(capsys)) == (how == "enable")


TOOL = """
import subprocess, sys, torch
from voxboost.core import devices, recorder
from voxboost.eager import watching
assert watching.is_torch_supported()  # before the CPU poses as a GPU
device = "cuda" if torch.cuda.is_available() else "cpu"
devices.BACK_ENDS[device] = "cuda"
with recorder.recording() as steps, torch.no_grad():
    torch.nn.Conv3d(2, 2, 1).to(device)(torch.ones(1, 2, 4, 4, 4, device=device))
print(bool(steps), flush=True)
if len(sys.argv) == 1:
    subprocess.run([sys.executable, __file__, "child"], check=True)
"""


@pytest.mark.parametrize("gpu", [False, True])
def test_a_run_and_its_children_say_it_once(gpu, device, tmp_path):
    (tool := tmp_path / "tool.py").write_text(TOOL)
    command = [sys.executable, "-m", "voxboost", "run", *["--gpu"] * gpu, sys.executable, tool]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.stdout.split() == [str(gpu)] * 2, done.stderr
    *said, closing = [line for line in done.stderr.splitlines() if line.startswith("voxboost")]
    assert said == [LINE.format("--gpu")] * (not gpu)
    assert (closing == "voxboost: accelerated nothing. A model ran on a GPU.") == (not gpu)
