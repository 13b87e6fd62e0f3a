"""How a kernel earns, or loses, its place."""

import copy
import json
import time
import warnings

import pytest
import torch
from support import distance, volume
from torch import nn
from torch.utils.checkpoint import checkpoint

import voxboost
from voxboost.bench import workloads
from voxboost.cli import main
from voxboost.ops.checks import Declined
from voxboost.ops.gpu import trial


def taking(seconds, function=torch.sin):
    def run(x):
        run.calls += 1
        time.sleep(seconds)
        return function(x)

    run.calls = 0
    return run


def choose(device, **candidates):
    return trial.choose("sine", (), candidates, taking(0.02), [torch.randn(9, 9, device=device, requires_grad=True)])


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
    monkeypatch.setattr(trial, "_time", lambda *_: 1)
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
    monkeypatch.setattr(trial, "is_capturing", lambda _: True)
    with pytest.raises(Declined, match="captured"):
        choose(device, candidate=candidate)
    assert candidate.calls == 0


def block():
    return nn.Sequential(
        *(nn.Conv3d(3, 6, 3, padding=1), nn.BatchNorm3d(6), nn.PReLU(), nn.MaxPool3d(2), nn.InstanceNorm3d(6)),
        *(nn.Upsample(scale_factor=2, mode="trilinear"), nn.GroupNorm(2, 6), nn.ReLU(), nn.AvgPool3d(2)),
    )


@pytest.mark.parametrize("ours_win", [True, False])
def test_real_trials_leave_no_trace_and_explain_shows_them(ours_win, device, monkeypatch):
    clock = iter(range(1, 999))  # stock is always timed last
    monkeypatch.setattr(trial, "_time", lambda *_: next(clock) ** (1 if ours_win else -1))
    stock, x = block().to(device), volume(2, 3, 4, 4, 6).to(device).requires_grad_()
    ours, state = voxboost.accelerate(copy.deepcopy(stock)), torch.get_rng_state()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "voxboost")
        for model in (ours, stock):
            checkpoint(model, x if model is ours else x.contiguous(), use_reentrant=False).square().sum().backward()
    assert torch.equal(state, torch.get_rng_state())
    # Where stock wins, its results are channels-first, so the three norms need no trial.
    assert len(trial.verdicts) >= (7 if ours_win else 4)
    assert {verdict.winner is not None for verdict in trial.verdicts.values()} == {ours_win}
    for mine, theirs in zip(
        [*ours.buffers(), ours[0].weight.grad], [*stock.buffers(), stock[0].weight.grad], strict=True
    ):
        assert distance(mine, theirs) < 1e-4
    assert ("Triton (trial: " if ours_win else "fallback: trial: 0.") in str(voxboost.explain(ours, x))


def test_triton_is_optional(device, monkeypatch):
    monkeypatch.setattr(trial, "_has_triton", lambda: False)
    stock, x = block().to(device), volume(2, 3, 4, 4, 6).to(device)
    assert distance(voxboost.accelerate(copy.deepcopy(stock))(x), stock(x.contiguous())) < 1e-4
    assert [key[0] for key in trial.verdicts] == ["convolution"]


def test_bench_writes_a_report(device, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(trial, "_time", lambda *_: 1)
    small = workloads.Workload("small", lambda: nn.Conv3d(3, 4, 3), ((1, 3, 6, 6, 6),), ())
    suites = {
        "convolution": [small],
        "convolution-backward": [small._replace(passes="backward")],
        "pooling": [small._replace(model=lambda: nn.MaxPool3d(2))],
        "norm-backward": [small._replace(model=lambda: nn.BatchNorm3d(3), passes="both")],
        "nnunet-training": [small._replace(model=lambda: nn.Conv3d(3, 2, 1), passes="training")],
    }
    monkeypatch.setattr(workloads, "suites", lambda _: suites)
    monkeypatch.setattr(torch, "compile", lambda model: model)
    monkeypatch.setattr("voxboost.cpu.self_test.failure", lambda: None)
    assert main(["bench", *suites, "--device", device.type]) == 0
    report = json.loads((tmp_path / f"voxboost-{device.type}.json").read_text())
    for suite in report["suites"].values():
        assert (
            suite["targets"] and suite["rows"]["small"]["differs"] < 1e-2 < suite["rows"]["small"]["voxboost ms"] * 1e3
        )
    assert str(tmp_path) not in json.dumps(report)
