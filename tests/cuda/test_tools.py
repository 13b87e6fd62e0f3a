"""nnU-Net's predictor and MONAI's sliding window on CUDA: what stays on the device, and for how long."""

import gc
import itertools
import weakref

import numpy
import pytest
import torch
from support import distance
from torch import nn

import voxboost
from voxboost.windows import blending, ensemble, kept_replays, replay, slab

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning", "error:voxboost")
HALF = 5e-3  # nnU-Net blends in float16


@pytest.fixture(autouse=True)
def small_scans_are_replayed(monkeypatch):
    monkeypatch.setattr(replay, "LEAST_REPLAYS", 1)
    monkeypatch.setattr(kept_replays, "_kept", None)


def counting(monkeypatch, owner, name):
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: calls.append(None) or function(*args))
    return calls


@pytest.fixture
def captures(forced, monkeypatch):
    return counting(monkeypatch, replay.Camera, "capture")


@pytest.fixture
def replays(monkeypatch):
    return counting(monkeypatch, replay._Graph, "__call__")


def probabilities(predictor, shape=(8, 8, 20)):
    image = numpy.random.default_rng(0).normal(size=(1, *shape)).astype(numpy.float32)
    return torch.as_tensor(predictor.predict_single_npy_array(image, {"spacing": [1, 1, 1]}, None, None, True)[1])


@pytest.mark.parametrize(("rank", "shape", "planes"), [(3, (24, 8, 12), 8), (3, (24, 8, 12), 16), (2, (5, 8, 12), 2)])
def test_folds_take_turns_in_one_network_and_one_graph(rank, shape, planes, make_predictor, captures, monkeypatch):
    monkeypatch.setattr(blending, "_TURN_PLANES", planes)
    monkeypatch.setattr("voxboost.windows.tiling._SLICE_BATCH_VOXELS", 1)
    stock, ours = make_predictor(3, rank), voxboost.accelerate(make_predictor(3, rank))
    stock.use_mirroring = ours.use_mirroring = True
    stock.allowed_mirroring_axes = ours.allowed_mirroring_axes = (1,)
    networks, run = set(), ensemble.watching.call
    monkeypatch.setattr(ensemble.watching, "call", lambda *a, **k: networks.add(k["model"]) or run(*a, **k))
    expected = probabilities(stock, shape)
    for _ in range(2):
        assert distance(probabilities(ours, shape), expected) < HALF
    assert networks == {ours.network} and len(captures) == 1
    torch.testing.assert_close(ours.network.state_dict(), stock.network.state_dict(), rtol=0, atol=0)


def test_a_fold_that_is_the_networks_own_state_is_not_lost(make_predictor):
    stock, ours = make_predictor(2), voxboost.accelerate(make_predictor(2))
    ours.network.to(ours.device).load_state_dict(ours.list_of_parameters[1])
    ours.list_of_parameters[1] = ours.network.state_dict()
    assert distance(probabilities(ours), probabilities(stock)) < HALF


def scale_through_data(network):
    network[0].weight.data.mul_(1.008)  # too little for the check of a replay to notice
    network[0].bias.data.mul_(1.008)


def replace_data(network):
    network[0].weight.data = network[0].weight.data * 1.008


def replace_parameter(network):
    network[0].weight = nn.Parameter(network[0].weight * 1.008)


CHANGES = {
    "in place": (scale_through_data, 1),
    "the head": (lambda network: network[2].weight.data.neg_(), 1),
    "other memory": (replace_data, 2),
    "another parameter": (replace_parameter, 2),
    "an attribute": (lambda network: setattr(network[1], "negative_slope", 0.02), 2),
    "another layer": (lambda network: network.__setitem__(1, nn.ReLU()), 2),
    "a hook": (lambda network: network[1].register_forward_hook(lambda _, __, y: y * 1.008), 1),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_kept_graph_follows_changes_between_scans(name, make_predictor, captures, replays):
    change, expected_captures = CHANGES[name]
    predictor, image = voxboost.accelerate(make_predictor()), torch.randn(1, 8, 8, 24)
    before = predictor.predict_sliding_window_return_logits(image)
    change(predictor.network)
    replays.clear()
    found = predictor.predict_sliding_window_return_logits(image)
    assert len(captures) == expected_captures and (len(replays) > 2) == (name != "a hook")
    kept_replays.release(predictor)
    afresh = predictor.predict_sliding_window_return_logits(image)
    assert distance(found, afresh) < distance(before, afresh) / 10


def test_a_kept_graph_is_checked_for_each_scan(make_predictor, captures, monkeypatch):
    stock, ours = make_predictor(), voxboost.accelerate(make_predictor())
    probabilities(ours)
    graphs = kept_replays._kept.replays._graphs
    graphs.update({key: graph._replace(replay=lambda: None) for key, graph in graphs.items()})
    assert distance(probabilities(ours), probabilities(stock)) < HALF and len(captures) == 2


@pytest.mark.parametrize("end", ["deleted", "restored", "another predictor"])
def test_a_kept_graph_is_freed(end, make_predictor):
    predictor = voxboost.accelerate(make_predictor())
    probabilities(predictor)
    kept = weakref.ref(kept_replays._kept.replays)
    if end == "deleted":
        del predictor
    elif end == "restored":
        voxboost.restore(predictor)
    else:
        probabilities(voxboost.accelerate(make_predictor()))
    gc.collect()
    assert kept() is None


@pytest.mark.parametrize("in_place", [False, True])
def test_a_compiled_network_stays_compiled(in_place, make_predictor, captures):
    compiled, calls = [], []

    def backend(graph, _):
        compiled.append(graph)
        return lambda *inputs: calls.append(None) or graph.forward(*inputs)

    class Network(nn.Sequential):
        def forward(self, x):  # Dynamo would skip torch's own
            return self[2](self[1](self[0](x)))

    torch.compiler.reset()
    stock, ours = make_predictor(2), voxboost.accelerate(make_predictor(2))
    ours.network = Network(*ours.network)
    if in_place:
        ours.network.compile(backend=backend)
    else:
        ours.network = torch.compile(ours.network, backend=backend)
    assert distance(probabilities(ours), probabilities(stock)) < HALF
    assert len(compiled) == 1 and len(calls) == 2 * 4 and not captures


@pytest.fixture
def slide(forced):
    """Gives our result and MONAI's."""
    inferers = pytest.importorskip("monai.inferers")
    model = nn.Sequential(nn.Conv3d(1, 4, 3, padding=1), nn.ReLU(), nn.Conv3d(4, 6, 1)).eval().to(forced)

    @torch.no_grad()
    def run(inputs_device, **options):
        x, kinds = torch.randn(1, 1, 4, 6, 10, device=inputs_device), (voxboost, inferers)
        return [each.SlidingWindowInferer(4, **options)(x, model) for each in kinds]

    return run


def test_monais_device_keeps_the_sums_off_the_card(slide, forced, monkeypatch):
    seen, add = [], blending._Workspace.add_window

    def noting(work, *rest):
        seen.append((work._is_on_device, work.slab.sums.device.type, work._volume.device.type))
        add(work, *rest)

    monkeypatch.setattr(blending._Workspace, "add_window", noting)
    cases = [("cpu", {"sw_device": forced}), (forced, {"device": "cpu"}), (forced, {"cpu_thresh": 10})]
    for inputs_device, options in cases:
        found, expected = slide(inputs_device, **options)
        assert found.is_cpu and distance(found, expected) < 1e-5
        assert set(seen) == {(False, "cpu", torch.device(inputs_device).type)}
        seen.clear()
    found, expected = slide(forced)
    assert found.device == expected.device and distance(found, expected) < 1e-5
    assert {place for _, place, _ in seen} == {forced.type}


@pytest.mark.parametrize(("steps", "axis"), list(itertools.product([1, 2], [0, -1])))
def test_monais_buffers_are_its_own(steps, axis, slide, forced, monkeypatch):
    added = counting(monkeypatch, slab.OpenSlab, "add")
    found, expected = slide("cpu", sw_device=forced, device="cpu", buffer_steps=steps, buffer_dim=axis)
    assert distance(found, expected) < 1e-5 and not added
