"""The sliding window on CUDA, against the same window on the CPU."""

import copy
import gc
import itertools
import weakref
from types import SimpleNamespace

import numpy
import pytest
import torch
from support import distance
from torch import nn

import voxboost
from voxboost.core import devices
from voxboost.cuda import cudnn
from voxboost.ops import labels
from voxboost.ops.gpu import contest, networks
from voxboost.windows import blending, ensemble, replay, slab, transfers

pytestmark = [pytest.mark.filterwarnings("ignore::RuntimeWarning"), pytest.mark.filterwarnings("error:voxboost")]
OPTIONS = {"patch": 4, "mirror": [1], "size": (7, 5, 9)}


def network(*layers):
    return nn.Sequential(nn.Conv3d(1, 4, 3, padding=1), *layers, nn.LeakyReLU(), nn.Conv3d(4, 11, 1))


@pytest.fixture(autouse=True)
def small_scans_are_replayed(monkeypatch):
    monkeypatch.setattr(replay, "LEAST_REPLAYS", 3)


@pytest.fixture
def scan():
    return torch.randn(4, 4, 10)


@pytest.fixture
def compare(forced, scan, tmp_path):
    """Its `sabotage` begins once the expected results are known."""

    def run(models, tolerance=1e-5, sabotage=lambda: None, **options):
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(devices.BACK_ENDS, "cpu", "cpu")
            expected = voxboost.segment(copy.deepcopy(models), scan, probabilities=tmp_path / "cpu.npy", **OPTIONS)
        sabotage()
        on_device = [model.to(forced) for model in models]
        found = voxboost.segment(on_device, scan, probabilities=tmp_path / "gpu.npy", **OPTIONS, **options)
        error = distance(*(torch.from_numpy(numpy.load(tmp_path / name)) for name in ("gpu.npy", "cpu.npy")))
        assert error < tolerance and (found == expected).float().mean() > 0.99 and len(expected.unique()) > 1
        return error

    return run


def counting(monkeypatch, owner, name):
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: calls.append(args) or function(*args))
    return calls


def test_folds_are_replayed_with_their_weights_prepared_once_and_their_heads_left_out(compare, monkeypatch):
    replays, prepared = counting(monkeypatch, replay._Graph, "__call__"), counting(monkeypatch, cudnn, "parameters")
    added = counting(monkeypatch, slab.OpenSlab, "add")
    compare([network(nn.InstanceNorm3d(4, affine=True)), network(nn.Upsample(scale_factor=2), nn.AvgPool3d(2))])
    passes, warm_ups, checks = 4 * 2, 2, 1
    assert len(replays) == 2 * (passes - warm_ups + checks) and len(prepared) == 2
    assert {call[0].sums.shape[-1] for call in added} == {8}


def test_half_is_float16_with_cudnns_search_on(compare):
    model, seen = network(), set()
    model[1].register_forward_pre_hook(lambda _, given: seen.add((given[0].dtype, torch.backends.cudnn.benchmark)))
    assert compare([model], 5e-3, seen.clear, precision="half") > 1e-6
    assert seen == {(torch.float16, True)} and not torch.backends.cudnn.benchmark


def test_code_that_may_depend_on_its_input_is_not_replayed(compare, monkeypatch):
    class Fickle(nn.Module):
        def forward(self, x):
            return x * 2 if x.mean() > 0 else x

    monkeypatch.setattr(replay, "Camera", None)
    compare([network(Fickle())])


def test_a_few_passes_are_not_worth_a_capture(forced, monkeypatch):
    monkeypatch.setattr(replay, "Camera", None)
    assert voxboost.segment(network().to(forced), torch.randn(4, 4, 8), 4).shape == (4, 4, 8)


def test_nothing_is_kept_on_the_device_afterwards(forced, scan, monkeypatch):
    made, kept = [], networks.Network.kept
    monkeypatch.setattr(networks.Network, "kept", lambda own, *rest: made.append(weakref.ref(own)) or kept(own, *rest))
    gc.disable()
    try:
        voxboost.segment(network().to(forced), scan, 4)
        assert made and not any(each() for each in made)
    finally:
        gc.enable()


def test_a_pending_layer_may_run_out_of_memory(compare, monkeypatch):
    from voxboost.cuda.launching import Volume

    with pytest.warns(RuntimeWarning, match="run out of the GPU's memory"):
        compare([network(nn.InstanceNorm3d(4))], sabotage=running_out(monkeypatch, Volume, "beside", {1}))


def test_a_wrong_replay_is_noticed(compare, monkeypatch):
    monkeypatch.setattr(replay.Camera, "capture", lambda _, run: (lambda: None, run()))
    with pytest.warns(RuntimeWarning, match="without a CUDA graph: its replay gave another result"):
        compare([network()])


def test_a_network_that_is_faster_in_stocks_layout_still_has_its_head_left_out(compare, monkeypatch):
    monkeypatch.setattr(
        "voxboost.ops.gpu.trial._first_verdict", lambda *_: contest.Verdict("cuDNN channels-last", "", 2, 1)
    )
    added, converted = counting(monkeypatch, slab.OpenSlab, "add"), counting(monkeypatch, cudnn, "channels_last")
    compare([network()])
    assert {call[0].sums.shape[-1] for call in added} == {4} and len(converted) == 2  # in the first pass


CUDNN_IS_FULL = "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"
CUBLAS_IS_FULL = "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"


def running_out(monkeypatch, owner, name, at, message=None):
    function, numbers = getattr(owner, name), itertools.count(1)

    def failing(*args):
        if next(numbers) in at:
            raise RuntimeError(message) if message else torch.OutOfMemoryError("CUDA out of memory")
        return function(*args)

    return lambda: monkeypatch.setattr(owner, name, failing)


@pytest.mark.parametrize(
    ("owner", "name", "at", "moves"),
    [
        (blending, "OpenSlab", {1}, 0),
        (slab.OpenSlab, "make_room", {1}, 1),
        (ensemble.Ensemble, "features", {4}, 1),
        (ensemble.Ensemble, "features", {4, 5}, 1),  # the second frees the graph
        (ensemble.Ensemble, "logits", {1}, 0),
        (labels, "choose", {1}, 0),
        (labels, "resample", {1}, 0),
    ],
)
@pytest.mark.parametrize("message", [None, CUDNN_IS_FULL, CUBLAS_IS_FULL], ids=["torch", "cuDNN", "cuBLAS"])
def test_a_full_device_leaves_the_blending_to_the_host(owner, name, at, moves, message, compare, monkeypatch):
    moved = counting(monkeypatch, slab.OpenSlab, "move_to_host")
    with pytest.warns(RuntimeWarning, match="run out of the GPU's memory"):
        compare([network()], sabotage=running_out(monkeypatch, owner, name, at, message))
    assert len(moved) == moves


def test_a_capture_that_runs_out_of_memory_is_given_up_quietly(compare, monkeypatch):
    replays = counting(monkeypatch, replay._Graph, "__call__")
    compare([network()], sabotage=running_out(monkeypatch, replay.Camera, "capture", {1}, CUDNN_IS_FULL))
    assert not replays


@pytest.mark.parametrize(
    ("owner", "name"), [(blending, "OpenSlab"), (ensemble.Ensemble, "features"), (ensemble.Ensemble, "logits")]
)
def test_another_error_is_not_taken_for_a_lack_of_memory(owner, name, compare, monkeypatch):
    with pytest.raises(RuntimeError, match="BAD_PARAM"):
        compare([network()], sabotage=running_out(monkeypatch, owner, name, {1}, "CUDNN_STATUS_BAD_PARAM"))


def test_a_network_that_cannot_fit_says_so(compare, monkeypatch):
    with pytest.warns(RuntimeWarning), pytest.raises(torch.OutOfMemoryError):
        compare([network()], sabotage=running_out(monkeypatch, ensemble.Ensemble, "features", range(99)))


def test_the_host_does_not_wait_for_results_as_it_goes(compare, forced, scan, monkeypatch):
    waits, waits_by_window, model = [], [], network().to(forced)
    late = SimpleNamespace(query=lambda: False, synchronize=lambda: waits.append(None))
    compare([network()], sabotage=lambda: monkeypatch.setattr(transfers, "marker", lambda _: late))
    waits.clear()
    voxboost.segment(model, scan, 4, progress=lambda *_: waits_by_window.append(len(waits)))
    assert waits_by_window == [0] * 4 and waits
    model[0].bias.data.fill_(torch.inf)
    with pytest.raises(ValueError, match="NaN or infinite logits"):
        voxboost.segment(model, scan, 4, regions=range(11))
