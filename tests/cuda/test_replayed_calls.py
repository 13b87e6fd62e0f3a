"""A repeated call replays what the first decided, unless anything that decided it has changed."""

import contextlib
import copy
import gc
import types
import weakref
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from support import distance, on_kernels
from torch import nn

import voxboost
from voxboost.core import devices, recorder
from voxboost.core.settings import Settings
from voxboost.eager import calls, tape, watching
from voxboost.ops.gpu import contest, convolution, networks, trial
from voxboost.ops.gpu.networks import Network

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's NumPy, about masked lanes


def layers():
    return nn.Sequential(
        *(nn.Conv3d(3, 4, 3, padding=1), nn.BatchNorm3d(4), nn.PReLU(), nn.MaxPool3d(2), nn.Upsample(scale_factor=2)),
        *(nn.InstanceNorm3d(4, affine=True), nn.LeakyReLU(inplace=True), nn.AvgPool3d(2), nn.ConvTranspose3d(4, 2, 2)),
    )


def block():
    return nn.Sequential(nn.Conv3d(3, 4, 1), nn.GroupNorm(2, 4), nn.ReLU())


def example(device, width=4):
    return torch.randn(2, 3, 4, 4, width, device=device)


def in_network(network, model, x, **settings):
    with torch.no_grad():
        return watching.call(model, (x,), {}, Settings(**settings), model=model, network=network)


@pytest.fixture
def decisions():
    with mock.patch.object(calls, "_bound", wraps=calls._bound) as bound:
        yield bound


@pytest.mark.parametrize("records", [False, True])
@pytest.mark.parametrize("training", [False, True])
def test_a_second_call_decides_nothing_and_reads_its_own_tensors(training, records, forced, monkeypatch):
    def step(model, x):
        with torch.set_grad_enabled(records):
            y = model(x)
        gradients = torch.autograd.grad(y.sin().sum(), [model[0].weight, model[2].weight]) if records else ()
        return [y, *gradients, *model.buffers()]

    with on_kernels():
        step(voxboost.accelerate(layers().train(training).to(forced)), example(forced))
    stock, x = layers().train(training).to(forced), example(forced)
    stock[1].running_var.uniform_(0.5, 2)
    ours = voxboost.accelerate(copy.deepcopy(stock))
    monkeypatch.setattr(calls, "_bound", None)
    monkeypatch.setattr(trial, "judge", None)
    found, expected = step(ours, x), step(stock, x)
    assert found[0].stride() == expected[0].stride()
    for mine, theirs in zip(found, expected, strict=True):
        assert distance(mine, theirs) < 1e-4


@contextlib.contextmanager
def flipped(owner, name):
    setattr(owner, name, not getattr(owner, name))
    try:
        yield
    finally:
        setattr(owner, name, not getattr(owner, name))


CHANGES = {
    "benchmark": lambda _: flipped(torch.backends.cudnn, "benchmark"),
    "deterministic": lambda _: flipped(torch.backends.cudnn, "deterministic"),
    "enabled": lambda _: flipped(torch.backends.cudnn, "enabled"),
    "TF32": lambda _: flipped(torch.backends.cudnn, "allow_tf32"),
    "matmul's TF32": lambda _: flipped(torch.backends.cuda.matmul, "allow_tf32"),
    "algorithms": lambda _: mock.patch.object(torch, "are_deterministic_algorithms_enabled", lambda: True),
    "autocast": lambda device: torch.autocast(device.type, torch.bfloat16),
    "capture": lambda _: mock.patch.object(devices, "is_capturing", lambda _: True),
}


@pytest.mark.parametrize("change", CHANGES)
def test_other_flags_decide_afresh(change, forced, decisions):
    model, x = block().to(forced), example(forced)
    in_network(Network(), model, x)
    decisions.reset_mock()
    with CHANGES[change](forced), recorder.recording() as steps:
        assert distance(in_network(Network(), model, x), model(x)) < 2e-2
    assert decisions.call_count >= 3
    assert any(step.fallback for step in steps) == (change in ("deterministic", "algorithms"))
    decisions.reset_mock()
    in_network(Network(), model, x)
    assert not decisions.called


def test_other_shapes_layouts_and_networks_decide_afresh(forced, decisions):
    model, x, settled = block().to(forced), example(forced), Network()
    settled.prefers_stock = True
    cases = [(Network(), each) for each in (x, example(forced, 5), x.contiguous(memory_format=torch.channels_last_3d))]
    cases += [(each, x) for each in (Network(in_window=True), Network(in_window=True, is_fixed=True), settled)]
    for network, given in cases:
        decisions.reset_mock()
        assert distance(in_network(network, model, given), model(given)) < 1e-5
        assert decisions.call_args_list[0].args[0] is torch.conv3d


def test_the_tape_does_not_bring_kernels_to_a_run_that_has_not_asked_for_them(forced):
    model, x = block().to(forced), example(forced)
    in_network(Network(), model, x)
    with recorder.recording() as steps:
        assert torch.equal(in_network(Network(), model, x, gpu=False), model(x))
    assert not steps


def test_a_replayed_pass_adds_up_the_same_trials(device, monkeypatch):
    def verdict(name, key, device, setting, prepare):
        return contest.Verdict(next(iter(prepare().candidates)), "", 1, 3 if "relu" in key[1] else 2)

    monkeypatch.setattr(trial, "_first_verdict", verdict)
    monkeypatch.setattr(networks, "_seconds_to_convert_a_byte", lambda _: 0)
    alike = [nn.Sequential(nn.Conv3d(4, 4, 1), nn.GroupNorm(2, 4), nn.ReLU()) for _ in range(2)]
    model = nn.Sequential(block(), *alike, nn.GroupNorm(2, 4)).to(device)
    for network in (Network(), Network()):
        in_network(network, model, example(device))
        assert [each.stocks for each in network.times.values()] == [2, 3, 2, 3, 2, 3, 2]


def test_a_replayed_convolution_without_memory_is_stocks_for_that_call(forced):
    model, x = block().to(forced), example(forced)
    in_network(Network(), model, x)
    full = mock.patch.object(convolution, "_run", side_effect=torch.OutOfMemoryError("CUDA out of memory"))
    with full as run, recorder.recording() as steps:
        assert distance(in_network(Network(), model, x), model(x)) < 1e-5
    assert run.call_count == 1 and "no memory" in steps[0].fallback
    with on_kernels():
        in_network(Network(), model, x)


class Calling(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.layer, self.body = nn.Conv3d(3, 4, 1), body

    def forward(self, x):
        return self.body(self.layer(x))


def test_the_tape_keeps_no_list_of_the_users(forced):
    weight, dilation, x = torch.randn(4, 4, 2, 2, 2, device=forced), [1, 1, 1], example(forced)
    model = Calling(lambda y: F.conv3d(y, weight, dilation=dilation)).to(forced)
    in_network(Network(), model, x)
    dilation[0], dilation = 2, [1, 1, 1]
    assert distance(in_network(Network(), model, x), model(x)) < 1e-5


@pytest.mark.parametrize("back_end", ["cpu", "cuda"])
def test_weights_may_be_another_layers_result(back_end, forced, monkeypatch):
    monkeypatch.setitem(devices.BACK_ENDS, "cpu", back_end)
    model = Calling(lambda y: F.conv3d(y + y, y, padding=1)).to(forced)
    for x in (example(forced), example(forced)):
        assert distance(in_network(Network(), model, x), model(x)) < 1e-4


def test_pooling_with_indices_and_without_a_batch(forced):
    for body in (
        lambda y: F.max_pool3d(y, 2, return_indices=True),
        lambda y: F.max_pool3d(y[0], 2, return_indices=True),
    ):
        model = Calling(body).to(forced)
        for x in (example(forced), example(forced)):
            torch.testing.assert_close(in_network(Network(), model, x), model(x))


def test_convolution_without_a_batch(forced):
    weight = torch.randn(5, 4, 2, 2, 2, device=forced)
    model = Calling(lambda y: F.conv3d(y[0], weight)).to(forced)
    for x in (example(forced), example(forced)):
        torch.testing.assert_close(in_network(Network(), model, x), model(x), check_stride=True)


@pytest.mark.parametrize("training", [False, True])
def test_the_tape_holds_no_tensor_and_no_network(training, forced):
    model, network = layers().train(training).to(forced), Network(in_window=True, is_fixed=not training)
    in_network(network, model, example(forced))
    voxboost.accelerate(model)(example(forced))
    seen, waiting = set(), list(tape.entries.items())
    assert waiting
    while waiting:
        each = waiting.pop()
        assert not isinstance(each, (torch.Tensor, torch.UntypedStorage, Network))
        if isinstance(each, types.FunctionType):
            waiting += each.__closure__ or ()
        elif id(each) not in seen and not isinstance(each, (type, types.ModuleType)):
            seen.add(id(each))
            waiting += gc.get_referents(each)
    network = weakref.ref(network)
    assert network() is None
