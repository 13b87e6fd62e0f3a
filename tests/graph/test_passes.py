"""Each pass alone: what it rewrites, what it must leave, and that results stay stock's."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import distance, on_kernels, volume
from torch import nn

import voxboost
from voxboost.cpu.convolution import slabs
from voxboost.graph import calls, steps
from voxboost.graph.passes import (
    channels_last,
    defer_norm,
    empty_padding,
    fold_batch_norm,
    free_cat,
    fuse_activation,
    fuse_residual,
    fuse_statistics,
    lower,
    plan_buffers,
    simplify,
)
from voxboost.graph.program import Program

lowering = partial(lower.run, inference=True, winograd=True)
activations = partial(fuse_activation.run, inference=True)
layouts = partial(channels_last.run, inference=True)


class Layers(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.a, self.b, self.wide = nn.Conv3d(5, 5, 3, padding=1), nn.Conv3d(5, 5, 3, padding=1), nn.Conv3d(10, 9, 3)
        self.batch, self.instance = nn.BatchNorm3d(5), nn.InstanceNorm3d(5, affine=True)
        for tensor in (self.batch.running_mean, self.batch.bias, self.instance.bias):
            tensor.data.normal_()
        self.body = body

    def forward(self, x):
        return self.body(self, x)


@torch.no_grad()
def rewritten(body, *passes, shape=(2, 5, 9, 10, 11), offset=0.0, tolerance=1e-5):
    """The calls that are left after these passes, once their results have been checked."""
    model, x = Layers(body).eval(), torch.randn(shape)
    model.a.bias += offset
    module = torch.export.export(model, (x.clone(),)).module()
    for each in passes:
        each(module.graph)
    given, exact = x.clone(), x.double()
    expected = copy.deepcopy(model).double()(exact)
    with on_kernels():
        results = Program(module.graph)(module, given)
    for ours, stock in zip(results, expected if isinstance(expected, tuple) else [expected], strict=True):
        assert distance(ours, stock) < tolerance
    assert distance(given, exact) < tolerance
    return [node for node in module.graph.nodes if node.op == "call_function"]


def names(nodes):
    return [calls.name_of(node) or node.target.__name__ for node in nodes]


def having(nodes, argument):
    return names(node for node in nodes if node.kwargs.get(argument))


def test_idle_dropout_and_empty_padding_go():
    def body(m, x):
        return m.b(F.pad(F.dropout(m.a(x), 0.5, training=False), [0] * 6, "replicate"))

    assert names(rewritten(body, simplify.run, lowering, empty_padding.run)) == ["convolution"] * 2


def test_a_padded_copy_that_is_changed_stays():
    def body(m, x):
        y = m.a(x)
        return y, F.pad(y, [0] * 6).mul_(2)

    assert "pad" in names(rewritten(body, lowering, empty_padding.run))


def test_lowering_takes_over_private_in_place_calls():
    def body(m, x):
        y = m.a(x)
        y += x
        y.relu_()
        return y

    assert names(rewritten(body, lowering)) == ["convolution", "add", "activate"]


def test_lowering_leaves_changes_that_a_view_or_the_caller_sees():
    def body(m, x):
        y = m.a(x)
        early = y[:, :2]
        y.relu_()
        x.relu_()
        return early

    assert names(rewritten(body, lowering)).count("relu_") == 2


def test_batch_norm_folds_unless_the_convolution_has_another_reader():
    assert names(rewritten(lambda m, x: m.batch(m.a(x)), lowering, fold_batch_norm.run)) == ["convolution"]
    shared = rewritten(lambda m, x: (y := m.a(x), m.batch(y)), lowering, fold_batch_norm.run)
    assert names(shared) == ["convolution", "norm"]


def test_a_convolution_does_not_move_past_a_change_to_its_input():
    def body(m, x):
        y = m.a(x)
        x.mul_(3)
        return m.batch(y)

    assert "norm" in names(rewritten(body, lowering, fold_batch_norm.run))


def test_residual_joins_the_later_convolution():
    nodes = rewritten(lambda m, x: m.a(x) + m.b(x), lowering, fuse_residual.run)
    assert names(nodes) == ["convolution"] * 2 and nodes[1].kwargs["residual"] is nodes[0]


def test_residual_is_not_moved_before_an_activation():
    nodes = rewritten(lambda m, x: m.a(x).relu() + x, lowering, activations, fuse_residual.run)
    assert names(nodes) == ["convolution", "add"]


@pytest.mark.parametrize("activation", [F.relu, F.elu, F.silu, F.gelu, partial(F.leaky_relu, negative_slope=-2.0)])
def test_activations_fuse_once(activation):
    def body(m, x):
        return activation(activation(m.instance(activation(m.a(x)))) + x).tanh()

    assert having(rewritten(body, lowering, activations), "activation") == ["convolution", "norm", "add"]


@pytest.mark.parametrize(("offset", "tolerance"), [(0, 1e-5), (1000, 1e-4)])
def test_statistics_come_from_the_convolution(offset, tolerance, monkeypatch):
    monkeypatch.setattr("voxboost.cpu.normalization.moments", None)
    passes = lowering, fuse_statistics.run, defer_norm.run
    nodes = rewritten(lambda m, x: m.b(m.instance(m.a(x))), *passes, offset=offset, tolerance=tolerance)
    assert having(nodes, "moments") == ["convolution", "norm"]


def test_statistics_are_not_taken_before_a_change():
    def body(m, x):
        y = m.a(x)
        y[:, 0, :3] = 7
        return m.instance(y)

    assert having(rewritten(body, lowering, fuse_statistics.run), "moments") == []


def test_norm_is_deferred_only_if_every_reader_can_apply_it():
    passes = lowering, activations, defer_norm.run
    assert having(rewritten(lambda m, x: m.b(m.instance(m.a(x)).relu()), *passes), "defer") == ["norm"]
    assert having(rewritten(lambda m, x: m.b(F.gelu(m.instance(m.a(x)))), *passes), "defer") == []
    assert having(rewritten(lambda m, x: (y := m.instance(m.a(x)), m.b(y)), *passes), "defer") == []


def test_cat_is_never_stored_if_only_convolutions_read_it(monkeypatch):
    monkeypatch.setattr("voxboost.ops.combination.cat", None)

    def body(m, x):
        return m.wide(torch.cat([m.instance(m.a(x)), x], 1))

    assert having(rewritten(body, lowering, free_cat.run, defer_norm.run), "defer") == ["norm", "cat"]


def test_cat_is_stored_if_a_part_changes_before_it_is_read():
    def body(m, x):
        joined = torch.cat([m.a(x), x], 1)
        x.zero_()
        return m.wide(joined)

    assert having(rewritten(body, lowering, free_cat.run), "defer") == []


def test_channels_last_flows_through_elementwise_calls_and_slices():
    nodes = rewritten(lambda m, x: m.b(m.a(x).sigmoid()[:, :, 1:] * 2), lowering, layouts)
    assert names(nodes).count("restore_layout") == 1 and nodes[-1].target is steps.restore_layout


def test_a_view_that_is_written_to_shares_memory_with_every_reader():
    def body(m, x):
        y = m.a(x)
        y.view(2, -1)[:, ::3].zero_()
        return m.b(y)

    assert names(rewritten(body, lowering, layouts))[:2] == ["convolution", "restore_layout"]


def test_only_the_last_reader_of_a_private_buffer_may_spend_it():
    def body(m, x):
        y = m.a(x)
        kept = m.instance(y)
        return kept, kept.relu(), F.elu(y)

    nodes = rewritten(body, lowering, plan_buffers.run)
    assert [bool(node.kwargs.get("spent")) for node in nodes] == [False, False, False, True]


@pytest.mark.parametrize("convolves", [False, True])
@torch.no_grad()
def test_an_input_that_is_pointed_at_a_result_shares_its_memory(convolves):
    class Keeper(Layers):
        def forward(self, x, kept):
            y = self.a(x.contiguous()) if convolves else x * 2
            kept.set_(y).sub_(1)
            return y.relu(), kept.clone()

    model, x = Keeper(None), volume(2, 5, 9, 10, 11)
    ours, kept = voxboost.accelerate(torch.export.export(model, (x, x.clone()))), x.clone()
    results = ours(x, kept)
    torch.testing.assert_close(results, model(x, x.clone()), atol=1e-5, rtol=1e-5)
    assert torch.equal(kept, results[1])


@pytest.mark.parametrize("poisoned", [False, True])
def test_a_spent_input_is_given_back_slab_by_slab(poisoned, monkeypatch):
    released = []

    def release(volume, start, stop):
        released.append(stop - start)
        volume.permute(0, 2, 3, 4, 1).view(-1)[start // 4 : stop // 4] = 1e9

    monkeypatch.setattr(slabs, "SLAB_BYTES", 4000)
    monkeypatch.setattr("voxboost.jit.buffers.release", release)
    model, x = Layers(lambda m, x: F.group_norm(m.b(m.instance(m.a(x))) + x, 1)).eval(), torch.randn(2, 5, 23, 8, 9)
    if poisoned:
        model.body = lambda m, x: m.b(m.a(x)) + x
        x[1, 0, 15, 4, 4] = torch.nan
    with torch.no_grad():
        ours, stock = torch.compile(model, backend="voxboost")(x), model(x)
    torch.testing.assert_close(ours, stock, atol=1e-4, rtol=1e-4, equal_nan=True)
    assert len(released) == 12 and sum(released) == x.nbytes
