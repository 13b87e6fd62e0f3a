"""`segment`, the inferer and TorchScript's tracer leave no mark on the model that they are given."""

import copy
import functools
import threading
from concurrent.futures import ThreadPoolExecutor

import monai
import pytest
import torch
import torchscript
from torch import nn

import voxboost

pytestmark = pytest.mark.filterwarnings("ignore")


@functools.cache
def ramp(length):
    return torch.linspace(0, 1, length)


def test_caches_hold_real_tensors_and_state_moves_once_a_window():
    class Remembers(nn.Conv3d):
        table, calls = None, 0

        def forward(self, x):
            self.table, self.calls = ramp(x.shape[-1]) * 2 if self.table is None else self.table, self.calls + 1
            return super().forward(x + self.table)

    model = Remembers(1, 3, 1)
    voxboost.segment(model, torch.randn(192, 192, 128), (96, 192, 128), overlap=0)
    assert type(model.table) is type(ramp(128)) is torch.Tensor and model.calls == 2


class Averages(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.gain, self.plain = nn.Conv3d(2, 4, 1), nn.Parameter(torch.ones(4)), torch.ones(4)
        self.register_buffer("average", torch.ones(4))

    def forward(self, x):
        for state in (self.average, self.gain.detach(), self.plain[:2]):
            state.mul_(0.5)
        return self.conv(x) * (self.average + self.gain + self.plain).view(4, 1, 1, 1)


@pytest.mark.parametrize(
    "record", [lambda model, x: torchscript.script(model), functools.partial(torchscript.trace, check_trace=False)]
)
@torch.no_grad()
def test_torchscript_state_is_updated_as_often_as_stock_does(record):
    original, x = Averages().eval(), torch.randn(1, 2, 8, 8, 8)
    stock, ours = (record(copy.deepcopy(original), x) for _ in range(2))
    fast = voxboost.accelerate(ours)
    for side in (8, 6, 8):
        torch.testing.assert_close(fast(x[..., :side]), stock(x[..., :side]))
    assert torch.equal(voxboost.segment(ours, x[0], 8), stock(x)[0].argmax(0).byte())
    assert torch.equal(ours.average, stock.average) and torch.equal(ours.gain, stock.gain)


@pytest.mark.parametrize("freeze", [torchscript.freeze, torchscript.optimize_for_inference])
@torch.no_grad()
def test_frozen_torchscript(freeze):
    model, x = (
        nn.Sequential(nn.Conv3d(2, 8, 1), nn.BatchNorm3d(8), nn.Conv3d(8, 3, 1)).eval(),
        torch.randn(1, 2, 8, 8, 8),
    )
    frozen = freeze(torchscript.script(model))
    torch.testing.assert_close(voxboost.accelerate(frozen).eval()(x), model(x))
    torch.testing.assert_close(voxboost.SlidingWindowInferer(8)(x, frozen), model(x))
    assert torch.equal(voxboost.segment(frozen, x[0], 8), model(x)[0].argmax(0).byte())


@pytest.mark.parametrize("save", [torchscript.trace, lambda model, x: torch.export.export(model, (x,))])
def test_a_model_that_was_saved_in_training_is_refused(save):
    saved = save(nn.Sequential(nn.Conv3d(1, 3, 1), nn.BatchNorm3d(3)), torch.randn(1, 1, 8, 8, 8))
    with pytest.raises(ValueError, match="saved in training mode"):
        voxboost.segment(saved, torch.randn(8, 8, 8), 8)


def test_a_frozen_model_keeps_its_dtype():
    model, x = nn.Conv3d(1, 3, 1).double().eval(), torch.randn(1, 8, 8, 8)
    assert torch.equal(
        voxboost.segment(torchscript.freeze(torchscript.script(model)), x, 8), model(x.double()).argmax(0).byte()
    )


def test_the_models_own_eval_is_called_and_undone():
    class Noisy(nn.Sequential):
        noise = 1.0

        def train(self, mode=True):
            self.noise = float(mode)
            return super().train(mode)

        def forward(self, x):
            return super().forward(x + self.noise * torch.randn(x.shape))

    exported = torch.export.export(nn.ReLU(), (torch.ones(1, 1, 8, 8, 8),)).module()
    assert torch.equal(*(voxboost.segment(Noisy(exported), torch.ones(8, 8, 8), 8) for _ in range(2)))
    model, volume = nn.Sequential(Noisy(nn.Conv3d(1, 4, 1), nn.BatchNorm3d(4).eval())), torch.randn(8, 8, 8)
    labels = voxboost.segment(model, volume, 8)
    assert [each.training for each in model.modules()] == [True, True, True, False] and model[0].noise == 1
    assert torch.equal(labels, voxboost.segment(model.eval(), volume, 8))


@pytest.mark.parametrize("shares", ["the model", "a part"])
def test_threads_share_a_model(shares):
    shared, volume = nn.Sequential(nn.Conv3d(1, 8, 3, padding=1), nn.BatchNorm3d(8)), torch.randn(24, 8, 8) * 3 + 2
    models = [shared] * 2 if shares == "the model" else [nn.Sequential(shared) for _ in range(2)]
    expected, second_has_begun = voxboost.segment(shared, volume, 8), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(voxboost.segment, models[0], volume, 8, progress=lambda *_: second_has_begun.wait(60))
        second = voxboost.segment(models[1], volume, 8, progress=lambda *_: (second_has_begun.set(), first.result()))
    assert torch.equal(first.result(), expected) and torch.equal(second, expected)
    assert shared[1].num_batches_tracked == 0 and all(each.training for model in models for each in model.modules())


@torch.no_grad()
def test_the_inferer_batches_windows_as_monai_does():
    class Centres(nn.Conv3d):
        def forward(self, x):
            return super().forward(x - x.mean())

    model, x = Centres(1, 3, 3, padding=1).eval(), torch.randn(2, 1, 12, 10, 15) + torch.arange(15)
    ours, theirs = (
        package(8, 4)(x, model) for package in (voxboost.SlidingWindowInferer, monai.inferers.SlidingWindowInferer)
    )
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)
