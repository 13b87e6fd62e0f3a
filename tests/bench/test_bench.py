from functools import partial

import pytest
from torch import nn

from voxboost.bench import targets
from voxboost.bench.runner import Result, Runner, Timing
from voxboost.bench.workloads import OURS, Workload
from voxboost.cli import main


def result(stock, channels_last, ours):
    timings = {"stock": Timing([stock]), "stock-channels-last": Timing([channels_last]), OURS: Timing([ours])}
    return Result(Workload("", nn.Identity, (), ()), timings)


def test_targets_use_the_best_layout_and_can_be_missed():
    mean, least = targets.verdicts("pooling", [result(16, 20, 2), result(3, 1, 2)])
    assert (mean.reached, mean.met) == (pytest.approx(2), mean.reached >= 2)
    assert (least.reached, least.met) == (pytest.approx(0.5, rel=1e-4), False)
    assert list(targets.verdicts("pooling", [result(10e-6, 12e-6, 29e-6)]))[1].met


def test_exported_peers_agree_and_a_failing_peer_is_reported():
    peers = ("stock", "onnxruntime", "openvino", OURS)
    network = Workload("small", partial(nn.Conv3d, 1, 8, 3), ((1, 1, 16, 16, 16),), peers, is_network=True)
    broken = Workload("broken", partial(nn.Conv3d, 2, 8, 3), ((1, 1, 4, 4, 4),), (OURS,))
    good, bad = Runner(threads=2, rounds=1, budget=1, timeout=120).run([network, broken])
    assert all(good.timings[peer].difference < 1e-5 for peer in peers[1:])
    assert good.workload.flops == 2 * 8 * 27 * 14**3 and good.warm_first_call > 0
    assert "expected input" in bad.timings[OURS].error


@pytest.mark.parametrize("option", [["--match", "ResNet"], ["--peer", "stock"]])
def test_a_study_refuses_the_options_that_it_would_ignore(option, capsys):
    assert main(["bench", "host", *option]) != 0
    assert "takes no --match or --peer" in capsys.readouterr().err
