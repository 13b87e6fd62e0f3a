"""Each rule of fusion, through every entrance: what it joins, what it must leave, and that results stay stock's."""

import copy
import operator
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import distance, on_kernels
from torch import nn

import voxboost
from voxboost.cpu.convolution import slabs

pytestmark = pytest.mark.filterwarnings("ignore")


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


ENTRANCES = {
    "accelerate": lambda model, x: voxboost.accelerate(model),
    "compile": lambda model, x: torch.compiler.reset() or torch.compile(model, backend="voxboost"),
    "export": lambda model, x: voxboost.accelerate(torch.export.export(model, (x.clone(),))),
}


@pytest.fixture(params=ENTRANCES)
def steps_of(request):
    @torch.no_grad()
    def run(body, offset=0.0, tolerance=1e-5):
        """What wrote a volume, with what it fused, once the results have been checked."""
        model, x = Layers(body).eval(), torch.randn(2, 5, 9, 10, 11)
        model.a.bias += offset
        exact = x.double()
        ours, expected = ENTRANCES[request.param](copy.deepcopy(model), x), model.double()(exact)
        with on_kernels() as steps:
            results = ours(x)
        for mine, stock in zip(results, expected, strict=True):
            assert distance(mine, stock) < tolerance and distance(x, exact) < tolerance
        writing = [step for step in steps if step.operator != "convert" and step.method != "in its reader"]
        return [(step.operator, *(name for name in step.fused if name != "bias")) for step in writing]

    return run


CONVOLUTION = ("convolution",)
READS_NORM = ("convolution", "input's norm", "input's relu")
MEASURES = ("convolution", "norm statistics")


def test_idle_dropout_empty_padding_and_copies_cost_nothing(steps_of):
    def body(m, x):
        return m.b(F.pad(F.dropout(m.a(x), 0.5, training=False), [0] * 6, "replicate").clone())

    assert steps_of(body) == [CONVOLUTION] * 2


@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate", "circular"])
def test_a_convolution_takes_over_padding(mode, steps_of):
    assert steps_of(lambda m, x: F.conv3d(F.pad(m.a(x), [1, 2, 0, 1, 2, 0], mode), m.b.weight)) == [CONVOLUTION] * 2


def test_a_whole_residual_block_is_one_kernel(steps_of):
    def body(m, x):
        y = m.batch(m.a(x))
        y += x
        return y.relu_()

    assert steps_of(body) == [("convolution", "batch norm", "residual add", "relu")]


def test_nothing_is_folded_into_a_convolution_that_has_another_reader(steps_of):
    assert steps_of(lambda m, x: (y := m.a(x), m.batch(y))) == [CONVOLUTION, ("batch_norm",)]


def test_a_residual_is_not_moved_before_an_activation(steps_of):
    assert steps_of(lambda m, x: m.a(x).relu() + x) == [("convolution", "relu"), ("add",)]


def test_a_convolution_reads_its_input_as_it_was(steps_of):
    def body(m, x):
        y = m.a(x)
        x.mul_(3)
        return m.batch(y)

    assert steps_of(body) == [("convolution", "batch norm")]


@pytest.mark.parametrize("activation", [F.relu, F.elu, F.silu, F.gelu, partial(F.leaky_relu, negative_slope=-2.0)])
def test_every_activation_fuses(activation, steps_of):
    steps = steps_of(lambda m, x: activation(activation(m.instance(activation(m.a(x)))) + x))
    assert [(step[0], len(step)) for step in steps] == [("convolution", 3), ("add", 4)]


@pytest.mark.parametrize(("offset", "tolerance"), [(0, 1e-5), (1000, 1e-4)])
def test_a_norm_between_convolutions_is_never_written(offset, tolerance, steps_of):
    assert steps_of(lambda m, x: m.b(m.instance(m.a(x)).relu()), offset, tolerance) == [MEASURES, READS_NORM]


def test_a_costly_activation_is_written_once(steps_of):
    assert steps_of(lambda m, x: m.b(F.gelu(m.instance(m.a(x))))) == [MEASURES, ("instance_norm", "gelu"), CONVOLUTION]


def test_cat_is_read_where_its_parts_lie_even_if_one_changes(steps_of):
    def body(m, x):
        joined = torch.cat([m.instance(m.a(x)).relu(), x], 1)
        x.zero_()
        return m.wide(joined)

    assert steps_of(body) == [MEASURES, (*READS_NORM, "cat")]


def test_a_result_that_dies_is_never_computed(steps_of):
    assert steps_of(lambda m, x: (m.a(x), m.b(x))[1]) == [CONVOLUTION]


@torch.no_grad()
def test_slices_and_elementwise_calls_need_no_conversion():
    model = voxboost.accelerate(Layers(lambda m, x: m.b(m.a(x).sigmoid()[:, :, 1:] * 2)))
    with on_kernels() as steps:
        model(torch.randn(2, 5, 20, 30, 40))
    assert [step.operator for step in steps] == ["convert", "convolution", "element-wise", "convolution", "convert"]


@pytest.mark.parametrize("poisoned", [False, True])
@pytest.mark.parametrize("entrance", ["accelerate", "compile"])
@torch.no_grad()
def test_a_result_lies_over_its_spent_input(entrance, poisoned, monkeypatch):
    monkeypatch.setattr(slabs, "SLAB_BYTES", 40_000)
    monkeypatch.setattr("voxboost.plan.placement._LEAST_SHARED_BYTES", 0)
    model, x = Layers(lambda m, x: m.a(m.b(m.instance(m.a(x)))) + x).eval(), torch.randn(2, 5, 230, 16, 18)
    if poisoned:
        model.body = lambda m, x: m.a(m.b(m.a(x))) + x
        x[1, 0, 150, 4, 4] = torch.nan
    ours = ENTRANCES[entrance](copy.deepcopy(model), x)
    with on_kernels() as steps:
        torch.testing.assert_close(ours(x), model(x), atol=1e-4, rtol=1e-4, equal_nan=True)
    assert steps[0].plan.arena_bytes < 2.9 * x.nbytes  # the two copies of the input, and little more


def every_order_of_operands(model, x):
    y, other = model.a(x).sigmoid() + 1, model.b(x).sigmoid() + 1
    pairs = (y, other), (y, 2), (2, y), (y, 0.5), (y.mean(1, keepdim=True), other)
    symbols = operator.add, operator.sub, operator.mul, operator.truediv, operator.pow
    results = [symbol(*pair) for symbol in symbols for pair in pairs]
    for function in (torch.sub, torch.rsub):
        results += [function(y, other), function(y, 2), function(y, other, alpha=3)]
    return [*results, torch.div(y * 8, 0.001, rounding_mode="floor"), (y * 2).movedim(1, -1).exp()]


def test_formulas_keep_the_order_of_their_operands(steps_of):
    steps_of(every_order_of_operands, tolerance=2e-5)


@pytest.mark.parametrize("trains", [False, True])
def test_what_follows_a_permute_is_no_view(trains):
    model = voxboost.accelerate(Layers(lambda model, x: (model.a(x).movedim(1, -1) * 2).tanh().detach_()))
    with torch.set_grad_enabled(trains):
        assert not model(torch.randn(2, 5, 9, 10, 11))._is_view()
