"""How a kernel earns, or loses, its place."""

import contextlib
import copy
import itertools
import operator
import sys
import time
import warnings

import pytest
import torch
from support import distance, is_last, volume
from torch import nn
from torch.utils.checkpoint import checkpoint

import voxboost
from voxboost.core import devices, recorder
from voxboost.ops import handover
from voxboost.ops.checks import Declined
from voxboost.ops.gpu import contest, convolution, networks, trial
from voxboost.ops.gpu.contest import Contest


def taking(seconds, function=torch.sin):
    def run(x):
        run.calls += 1
        time.sleep(seconds)
        return function(x)

    run.calls = 0
    return run


def choose(device, stock=None, **candidates):
    operands = [torch.randn(9, 9, device=device, requires_grad=True)]
    return candidates[
        trial.choose("sine", (), operands, None, lambda: Contest(candidates, stock or taking(0.02), operands))
    ]


def test_the_fastest_right_candidate_wins_and_is_remembered_on_disk(device):
    fast, slow = taking(0), taking(0.01)
    assert choose(device, slow=slow, fast=fast) is fast
    calls = fast.calls
    trial.verdicts.clear()
    assert choose(device, slow=slow, fast=fast) is fast and fast.calls == calls + 1  # to see that it still builds
    trial.verdicts.clear()
    with pytest.warns(RuntimeWarning, match="failed to build"), pytest.raises(Declined):
        choose(device, slow=slow, fast=lambda x: 1 / 0)


def test_instance_norm_at_batch_one_is_judged_against_a_right_gradient(device, monkeypatch):
    monkeypatch.setattr(contest, "_time", lambda *_: 1)
    voxboost.functional.instance_norm(volume(1, 4, 4, 4, 4).to(device).requires_grad_())
    assert [verdict.reason[:5] for verdict in trial.verdicts.values()] == ["trial"]


def test_a_slow_candidate_loses_quietly(device):
    with warnings.catch_warnings(), pytest.raises(Declined, match=r"trial: 0\.\d+× stock"):
        warnings.simplefilter("error")
        choose(device, slow=taking(0.06))


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (torch.cos, "disagreed"),
        (lambda x: x.sin().detach() + x - x.detach(), "disagreed"),  # only in its gradient
        (lambda x: x.sin() * torch.nan, "disagreed"),
        (lambda x: 1 / 0, "failed to build or run .division by zero"),
    ],
)
def test_a_wrong_candidate_warns_once(function, cause, device):
    with pytest.warns(RuntimeWarning, match=cause) as caught:
        for _ in range(2):
            trial.verdicts.clear()
            with pytest.raises(Declined, match=cause):
                choose(device, wrong=taking(0, function))
    assert len(caught) == 1


def test_no_trial_in_deterministic_mode_or_during_capture(device, monkeypatch):
    candidate = taking(0)
    with monkeypatch.context() as patch, pytest.raises(Declined, match="deterministic"):
        patch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
        choose(device, candidate=candidate)
    monkeypatch.setattr(devices, "is_capturing", lambda _: True)
    with pytest.raises(Declined, match="captured"):
        choose(device, candidate=candidate)
    assert candidate.calls == 0


def test_cudnns_own_deterministic_flag_also_keeps_timings_out(device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    monkeypatch.setattr(contest, "_time", None)
    stock, x = block().to(device).eval(), torch.randn(1, 3, 4, 4, 4, device=device)
    ours = voxboost.accelerate(copy.deepcopy(stock))
    with torch.no_grad():
        assert torch.equal(ours(x), stock(x)) and torch.equal(ours(x), stock(x)) and not trial.verdicts


@pytest.mark.parametrize("failing_run", [1, 2, 3, 4])  # the check, the warm-up, the timing and the call itself
@pytest.mark.parametrize(
    "message",
    [
        "FIND was unable to find an engine to execute this computation",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
    ],
)
def test_a_candidate_that_cudnn_has_no_memory_for_leaves_the_call_to_stock(failing_run, message, device, monkeypatch):
    runs, real = itertools.count(1), convolution._run

    def run(*arguments):
        if next(runs) == failing_run:
            raise RuntimeError(message)
        return real(*arguments)

    monkeypatch.setattr(convolution, "_run", run)
    monkeypatch.setattr(contest, "_time", lambda attempt: (attempt(), attempt()) and 2 - is_ours(attempt))
    x, weight = torch.randn(1, 8, 6, 6, 6, device=device), torch.randn(8, 8, 3, 3, 3, device=device)
    with warnings.catch_warnings(), recorder.recording() as steps:
        warnings.simplefilter("error")
        assert torch.equal(voxboost.functional.conv3d(x, weight), torch.conv3d(x, weight))
    assert "no memory" in steps[0].fallback


def test_any_error_while_timing_leaves_the_call_to_stock(device, monkeypatch):
    def fail(_):
        raise RuntimeError("cuDNN error: CUDNN_STATUS_EXECUTION_FAILED")

    monkeypatch.setattr(contest, "_time", fail)
    with pytest.raises(Declined, match="its trial failed: cuDNN error"):
        choose(device, candidate=taking(0))


def test_data_parallels_replicas_remember_that_stock_is_faster(device, monkeypatch):
    monkeypatch.setattr(trial, "_first_verdict", lambda *_: contest.Verdict(convolution.LAST, "slower", 5, 1))
    runs, real = [], convolution._run
    monkeypatch.setattr(convolution, "_run", lambda *arguments: runs.append(None) or real(*arguments))
    model = voxboost.accelerate(nn.Sequential(nn.Conv3d(8, 8, 3), nn.ReLU())).to(device)
    for _ in range(3):
        model._replicate_for_data_parallel()(torch.randn(1, 8, 6, 6, 6, device=device))
    assert len(runs) == 1


def test_a_declined_trial_is_remembered(device):
    stock, candidate = taking(0, lambda x: x / 0), taking(0)
    for _ in range(3):
        with pytest.raises(Declined, match="not finite"):
            choose(device, stock, candidate=candidate)
    assert (stock.calls, candidate.calls) == (1, 0)


@pytest.mark.parametrize(("seconds", "wins"), [(0.97, False), (0.9, True)])
def test_a_verdict_needs_a_margin(seconds, wins, device, monkeypatch):
    stock = taking(0)
    monkeypatch.setattr(contest, "_time", lambda attempt: 1 if attempt._run is stock else seconds)
    with contextlib.nullcontext() if wins else pytest.raises(Declined, match=r"1\.03× stock"):
        choose(device, stock, candidate=taking(0))


@pytest.mark.parametrize("flag", ["cudnn.benchmark", "cudnn.allow_tf32", "cuda.matmul.allow_tf32"])
def test_each_flag_has_its_own_verdict(flag, device, monkeypatch):
    choose(device, candidate=taking(0))
    path, _, name = flag.rpartition(".")
    owner = operator.attrgetter(path)(torch.backends)
    setattr(owner, name, not getattr(owner, name))
    try:
        choose(device, candidate=taking(0))
    finally:
        setattr(owner, name, not getattr(owner, name))
    assert len(trial.verdicts) == 2


def test_the_test_gradient_is_made_once_and_suits_float16(device, monkeypatch):
    made, noise_like = [], contest._noise_like
    monkeypatch.setattr(contest, "_noise_like", lambda y: made.append(y) or noise_like(y))
    choose(device, candidate=taking(0))
    assert len(made) == 1
    gradient = noise_like(torch.empty(2, 2, 128, 128, 128, dtype=torch.float16, device=device))
    for_weight = (gradient.float() * 3000).sum((0, 2, 3, 4))  # as from a CT that nobody has normalised
    assert for_weight.half().isfinite().all() and gradient.count_nonzero() > 0.999 * gradient.numel()


def test_a_trial_does_not_depend_on_the_first_values(device, monkeypatch):
    monkeypatch.setattr(contest, "_time", lambda *_: 1)
    for value in (3.7, torch.nan):
        trial.verdicts.clear()
        voxboost.functional.instance_norm(volume(1, 4, 4, 4, 4).to(device).fill_(value), eps=1e-9)
        assert [verdict.reason[:5] for verdict in trial.verdicts.values()] == ["trial"]
    with pytest.warns(RuntimeWarning, match="disagreed"), pytest.raises(Declined):
        zeros = [torch.zeros(9, 9, device=device)]
        trial.choose("zero", (), zeros, None, lambda: Contest({"wrong": torch.neg}, torch.sin, zeros))


def test_a_verdict_on_the_network_does_not_split_a_checkpoint(forced, monkeypatch):
    monkeypatch.setattr(networks.Network, "end", lambda _: True)
    stock, x = block()[:3].to(forced), torch.randn(2, 3, 4, 4, 4, device=forced)
    ours = voxboost.accelerate(copy.deepcopy(stock))
    for model in (ours, stock):
        (checkpoint(model, x, use_reentrant=False).square().sum() + model(x).square().sum()).backward()
    assert distance(ours[0].weight.grad, stock[0].weight.grad) < 1e-3


def test_a_missing_compiler_is_named(device, monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.warns(RuntimeWarning, match="needs a C compiler"), pytest.raises(Declined):
        choose(device, Triton=lambda x: 1 / 0)


def test_small_calls_go_to_stock_without_a_trial(device, monkeypatch):
    monkeypatch.setattr("voxboost.ops.handover.ENABLED", True)
    x = volume(2, 8, 8, 8, 8).to(device)
    with recorder.recording() as steps:
        voxboost.functional.max_pool3d(x, 2)
        voxboost.functional.group_norm(x, 2)
        voxboost.functional.conv3d(x, x[:, :, :3, :3, :3])
    assert [step.fallback for step in steps] == [handover.REASON] * 3 and not trial.verdicts


def is_ours(attempt):
    return "converted" in getattr(attempt._run, "__name__", "")


def clock(monkeypatch, seconds):
    """`seconds` gets whether a run is stock's own, and whether its input and its result are channels-last."""

    def timed(attempt):
        return seconds(not is_ours(attempt), is_last(attempt._operands[0]), is_last(attempt()[0][0]))

    monkeypatch.setattr(contest, "_time", timed)


def test_a_lone_layer_pays_for_going_back_to_its_inputs_layout(device, monkeypatch):
    seen = set()
    clock(monkeypatch, lambda *run: seen.add(run) or 1)
    voxboost.functional.conv3d(torch.randn(1, 4, 5, 5, 5, device=device), torch.randn(4, 4, 3, 3, 3, device=device))
    assert seen == {(True, False, False), (False, False, False)}


def test_deep_layers_may_move_their_volumes_in_place_of_their_weights(device, monkeypatch):
    times = iter([2, 1, 3])  # channels-last, channels-first, and stock
    monkeypatch.setattr(contest, "_time", lambda _: next(times))
    x, weight = volume(1, 8, 3, 3, 3).to(device), torch.randn(8, 8, 3, 3, 3, device=device)
    voxboost.functional.conv3d(x, weight, padding=1)
    monkeypatch.setattr("voxboost.cuda.cudnn.parameters", None)
    y = voxboost.functional.conv3d(x, weight, padding=1)
    assert is_last(y) and distance(y, torch.conv3d(x, weight, padding=1)) < 1e-5


def block():
    return nn.Sequential(
        *(nn.Conv3d(3, 6, 3, padding=1), nn.BatchNorm3d(6), nn.PReLU(), nn.MaxPool3d(2), nn.InstanceNorm3d(6)),
        *(nn.Upsample(scale_factor=2, mode="trilinear"), nn.GroupNorm(2, 6), nn.ReLU(), nn.AvgPool3d(2)),
    )


@pytest.mark.parametrize(("first_layer", "keeps_ours"), [(3, True), (30, False)])
def test_a_network_keeps_one_layout(first_layer, keeps_ours, device, monkeypatch):
    """Its first layer loses either way. The six after it each take half as long as stock's channels-first."""
    stocks_layouts, ours_then_stocks_with_conversion = set(), itertools.cycle([0.5, 2])

    def seconds(is_stock, is_input_last, is_result_last):
        if is_stock:
            stocks_layouts.add(is_input_last)
        if is_stock or not is_input_last:
            return 1 if is_stock else first_layer
        return next(ours_then_stocks_with_conversion)

    clock(monkeypatch, seconds)
    stock, x = block().to(device).eval(), torch.randn(2, 3, 4, 4, 6, device=device)
    ours, layouts = voxboost.accelerate(copy.deepcopy(stock)), []
    monkeypatch.setattr(
        networks.Network, "begin", lambda self, begin=networks.Network.begin: layouts.append(begin(self))
    )
    with torch.no_grad():
        for _ in range(3):
            assert distance(ours(x), stock(x)) < 1e-4
    assert stocks_layouts == {False} and len(layouts) == (3 if keeps_ours else 1)
    assert (networks.STOCK_IS_FASTER in str(voxboost.explain(ours, x))) != keeps_ours


@pytest.mark.parametrize(
    ("stocks_block", "trains", "keeps_ours"),
    [(0.55e-3, False, False), (0.7e-3, False, True), (1.7e-3, True, False), (2.0e-3, True, True)],
)
def test_the_host_is_charged_for_each_block(stocks_block, trains, keeps_ours, device, monkeypatch):
    def verdict(name, key, device, setting, prepare):
        return contest.Verdict(next(iter(prepare().candidates)), "", 1e-6, stocks_block / 2)

    monkeypatch.setattr(trial, "_first_verdict", verdict)
    monkeypatch.setattr(networks, "_seconds_to_convert_a_byte", lambda _: 0)
    model = nn.Sequential(nn.Conv3d(4, 4, 3), nn.InstanceNorm3d(4), nn.LeakyReLU()).to(device)
    with torch.set_grad_enabled(trains), recorder.recording() as steps:
        voxboost.accelerate(model)(torch.randn(1, 4, 5, 5, 5, device=device))
    assert any(step.fallback == networks.STOCK_IS_FASTER for step in steps) != keeps_ours


@pytest.mark.parametrize("ours_win", [True, False])
@pytest.mark.parametrize("in_checkpoint", [True, False])
def test_real_trials_leave_no_trace_and_explain_shows_them(ours_win, in_checkpoint, device, monkeypatch):
    ticks = iter(range(2, 999))  # stock is always timed last
    monkeypatch.setattr(contest, "_time", lambda *_: 2.0 ** (next(ticks) * (1 if ours_win else -1)))
    stock, x = block().to(device), volume(2, 3, 4, 4, 6).to(device).requires_grad_()
    ours, state = voxboost.accelerate(copy.deepcopy(stock)), torch.get_rng_state()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "voxboost")
        for model, given in ((ours, x), (stock, x.contiguous())) * 2:
            y = checkpoint(model, given, use_reentrant=False) if in_checkpoint else model(given)
            y.square().sum().backward()
    assert torch.equal(state, torch.get_rng_state())
    # Where stock wins, its results are channels-first, so the three norms may need no trial.
    assert len(trial.verdicts) >= (7 if ours_win else 4)
    assert {verdict.winner is not None for key, verdict in trial.verdicts.items() if key[0] != "convolution"} == {
        ours_win
    }
    for mine, theirs in zip(
        [*ours.buffers(), ours[0].weight.grad], [*stock.buffers(), stock[0].weight.grad], strict=True
    ):
        assert distance(mine, theirs) < 1e-4
    assert ("Triton (trial: " if ours_win else "fallback: trial: 0.") in str(voxboost.explain(ours, x))


def test_triton_is_optional(device, monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    stock, x = block().to(device), volume(2, 3, 4, 4, 6).to(device)
    assert distance(voxboost.accelerate(copy.deepcopy(stock))(x), stock(x.contiguous())) < 1e-4
    assert {each.reason for key, each in trial.verdicts.items() if key[0] != "convolution"} == {
        "Triton is not installed"
    }


@torch.no_grad()
def test_a_new_path_on_a_gpu_gives_no_warning_about_winograd(forced):
    class Compared(nn.Sequential):
        def forward(self, x):
            y = super().forward(x)
            return y == y.flip(2) if self.compares else y

    model = voxboost.accelerate(Compared(nn.Conv3d(8, 8, 3)).to(forced))
    x = torch.randn(1, 8, 6, 6, 6, device=forced)
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        for model.compares in (False, True):
            assert model(x).is_floating_point() != model.compares
