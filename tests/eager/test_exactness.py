"""Winograd's method and 16-bit products spoil no zero, sign, count or index that stock gives. No option is needed."""

import contextlib
import copy
import os
import random
import weakref

import pytest
import torch
import torch.nn.functional as F
from support import distance
from torch import nn
from torch.utils.checkpoint import checkpoint

import voxboost
from voxboost.core import recorder

pytestmark = pytest.mark.filterwarnings("error:voxboost")
SEEDS = range(*map(int, os.environ.get("VOXBOOST_TEST_SEEDS", "0:96").split(":")))
CHANNELS = 32


def size(rank):
    return (12, 12, 16) if rank == 3 else (24, 32)


def conv(rank):
    return getattr(F, f"conv{rank}d")


def indices_of(y):
    """Under a name that no look at a model's code can find."""
    return getattr(F, "max_" + f"pool{y.dim() - 2}d")(y, 2, None, 0, 1, False, True)[1]


def blob(rank, values, background=0.0, channels=CHANNELS):
    """An object that lines up with no tile, on a flat background."""
    x = torch.full((1, channels, *size(rank)), background)
    inside = (..., *[slice(3, 8)] * rank)
    x[inside] = values(x[inside].shape)
    return x


def methods(run):
    with recorder.recording() as steps:
        run()
    return [step.method for step in steps if step.operator == "convolution" and step.method]


def separable(rank, *lines):
    kernel = torch.tensor(lines[0])
    for axis in range(1, rank):
        kernel = kernel[..., None] * torch.tensor(lines[min(axis, len(lines) - 1)])
    return kernel


def everywhere(kernel):
    return kernel.expand(CHANNELS, CHANNELS, *kernel.shape).clone()


def on_the_diagonal(kernel):
    return everywhere(kernel) * torch.eye(CHANNELS).view(CHANNELS, CHANNELS, *[1] * kernel.dim())


def gather(rank):
    picks = torch.randint(CHANNELS * 3**rank, (CHANNELS,))
    return F.one_hot(picks, CHANNELS * 3**rank).float().view(CHANNELS, CHANNELS, *[3] * rank)


def cross(rank):
    return (sum(torch.meshgrid(*[torch.tensor([1, 0, 1])] * rank, indexing="ij")) <= 1).float()


# With these filters on small whole numbers, every order of summing gives the same bits.
EXACT_FILTERS = {
    "ones": lambda rank: everywhere(torch.ones([3] * rank)),
    "wide ones": lambda rank: everywhere(torch.ones([5] * rank)),
    "cross": lambda rank: on_the_diagonal(cross(rank)),
    "binomial": lambda rank: everywhere(separable(rank, [0.25, 0.5, 0.25])),
    "Sobel": lambda rank: everywhere(separable(rank, [-1.0, 0.0, 1.0], [1.0, 2.0, 1.0])),
    "Laplacian": lambda rank: on_the_diagonal(cross(rank) - (2 * rank + 1) * separable(rank, [0.0, 1.0, 0.0])),
    "gather": gather,
    "signs": lambda rank: torch.randn(CHANNELS, CHANNELS, *[3] * rank).sign(),
    "whole numbers": lambda rank: torch.randint(-40, 40, (CHANNELS, CHANNELS, *[3] * rank)).float(),
}
ROUNDED_FILTERS = {
    "box": lambda rank: everywhere(torch.full([3] * rank, 1 / 3**rank)),
    "Gaussian": lambda rank: on_the_diagonal(separable(rank, [0.274, 0.452, 0.274])),
    "positive": lambda rank: torch.rand(CHANNELS, CHANNELS, *[3] * rank),
    "learned": lambda rank: torch.randn(CHANNELS, CHANNELS, *[3] * rank) / 10,
}
READERS_OF_ZEROS = {
    "mask": lambda y, x: x * (y == 0),
    "dilation": lambda y, x: x + (y > 0) - (y < 0).float(),
    "sign": lambda y, x: y.sign() * (x + 1),
    "root": lambda y, x: y.abs().sqrt(),
    "logarithm": lambda y, x: (y * y).log(),
    "division": lambda y, x: (x + 1) * y / y.abs(),
    "rectifier": lambda y, x: F.relu(y),
    "unit vectors": lambda y, x: F.normalize(y, dim=1),
}
READERS_OF_COUNTS = {
    "erosion": lambda y, x: x * (y == y.max()),
    "count": lambda y, x: x + (y == 3) + y.floor(),
    "indices": lambda y, x: indices_of(y),
    "pooling": lambda y, x: getattr(F, f"max_pool{y.dim() - 2}d")(y, 2),
}


class Program(nn.Module):
    def __init__(self, weight, read, is_parameter):
        super().__init__()
        self.read, self.bias = read, None
        self.weight = nn.Parameter(weight) if is_parameter else nn.Buffer(weight)
        self.anchor = nn.Conv2d(1, 1, 1)  # by which `enable` knows a network

    def forward(self, x):
        y = conv(x.dim() - 2)(x, self.weight, self.bias, padding=self.weight.shape[-1] // 2)
        return self.read(y, x)


@contextlib.contextmanager
def enabled(**options):
    voxboost.enable(**options)
    try:
        yield
    finally:
        voxboost.disable()


def under_enable(model, x, **options):
    def run(x):
        with enabled(**options):
            return model(x)

    return run


def as_function(model, x, precision):
    rank, padding = x.dim() - 2, model.weight.shape[-1] // 2
    layer = getattr(voxboost.functional, f"conv{rank}d")
    return lambda x: model.read(layer(x, model.weight, padding=padding).contiguous(), x)


def compiled(model, x, **options):
    torch.compiler.reset()
    return torch.compile(model, backend="voxboost", options=options)


ENTRANCES = {
    "accelerate": lambda model, x, **options: voxboost.accelerate(model, **options),
    "enable": under_enable,
    "export": lambda model, x, **options: voxboost.accelerate(torch.export.export(model, (x,)), **options),
    "compile": compiled,
}


def assert_alike(ours, stock):
    """In which elements are zero, positive, negative, infinite or NaN, and otherwise to rounding."""
    for kind in (torch.isnan, torch.isinf, lambda each: each == 0):
        assert torch.equal(kind(ours), kind(stock))
    ours, stock = (each.double().nan_to_num(0, 0, 0) for each in (ours, stock))
    is_clear = stock.abs() > 1e-4 * stock.abs().max()
    assert torch.equal(ours.sign()[is_clear], stock.sign()[is_clear])
    return distance(ours, stock)


@pytest.mark.parametrize("seed", SEEDS)
def test_random_programs_with_written_down_filters(seed):
    rng, rank = random.Random(seed), 2 + seed % 2
    torch.manual_seed(seed)
    name, make = rng.choice(list({**EXACT_FILTERS, **ROUNDED_FILTERS}.items()))
    reader, read = rng.choice(
        list({**READERS_OF_ZEROS, **(READERS_OF_COUNTS if name in EXACT_FILTERS else {})}.items())
    )
    entrance = rng.choices([*ENTRANCES, "functional"], [6, 4, 1, 1, 3])[0]
    trains = rng.random() < 0.6
    precision = "half" if not trains and name != "learned" and rng.random() < 0.6 else "float32"
    print(name, reader, entrance, trains, precision)
    values = (lambda shape: torch.randint(0, 2, shape).float()) if name in EXACT_FILTERS else torch.rand
    stock, x = Program(make(rank), read, rng.random() < 0.5), blob(rank, values)
    ours = {**ENTRANCES, "functional": as_function}[entrance](own := copy.deepcopy(stock), x, precision=precision)

    def outcome(run, model):
        source = x.clone().requires_grad_(trains)
        with torch.set_grad_enabled(trains):
            y = run(source)
        if not y.requires_grad:
            return [y]
        gradient = torch.zeros_like(y)
        gradient[..., 2:5, 1:6] = 1
        sources = [source, model.weight][: 1 + model.weight.requires_grad]
        return y, *torch.autograd.grad(y, sources, gradient, materialize_grads=True)

    found, expected = outcome(ours, own), outcome(stock, stock)
    if name in EXACT_FILTERS and reader in (*READERS_OF_COUNTS, "mask", "dilation", "sign", "rectifier"):
        assert all(torch.equal(mine, theirs) for mine, theirs in zip(found, expected, strict=True))
    assert assert_alike(found[0], expected[0]) < 1e-4
    # These readers' own gradients cancel or have poles, so that any two convolutions' differ.
    is_well_conditioned = reader not in ("division", "unit vectors") and name != "learned"
    for mine, theirs in zip(found[1:], expected[1:], strict=True):
        assert torch.equal(mine.isfinite(), theirs.isfinite())
        assert not is_well_conditioned or distance(mine.nan_to_num(0, 0, 0), theirs.nan_to_num(0, 0, 0)) < 1e-4


@pytest.mark.parametrize("name", [*EXACT_FILTERS, "box", "Gaussian", "positive"])
def test_written_down_filters_are_direct_on_any_input(name):
    weight, x = {**EXACT_FILTERS, **ROUNDED_FILTERS}[name](3), torch.randn(1, CHANNELS, *size(3))
    assert methods(lambda: voxboost.functional.conv3d(x, weight, torch.randn(CHANNELS))) == ["direct"]


def test_one_box_among_learned_filters_and_a_causal_mask_count_as_written_down():
    x, mixed, causal = torch.randn(1, CHANNELS, *size(2)), *torch.randn(2, CHANNELS, CHANNELS, 3, 3)
    mixed[17] = 1 / 9
    causal.view(-1, 9)[:, 5:] = 0
    assert methods(lambda: [voxboost.functional.conv2d(x, each) for each in (mixed, causal)]) == ["direct"] * 2


def test_half_precision_keeps_the_counts_of_a_pointwise_layer():
    layer, x = nn.Conv3d(64, 64, 1, bias=False), torch.randint(0, 3000, (1, 64, 8, 8, 8)).float()
    nn.init.ones_(layer.weight)
    model = nn.Sequential(nn.MaxPool3d(1), layer, nn.MaxPool3d(1))
    with torch.no_grad():
        assert torch.equal(voxboost.accelerate(copy.deepcopy(model), precision="half")(x), model(x))


def quantised(weight):
    scales = weight.abs().amax((1, 2, 3, 4), keepdim=True) / 127
    return (weight / scales).round() * scales


def with_dead_channels(weight):
    weight[::3], weight[:, ::4] = 0, 0
    return weight


@pytest.mark.parametrize(
    "stored", [torch.clone, lambda w: w.half().float(), lambda w: w.bfloat16().float(), quantised, with_dead_channels]
)
@pytest.mark.parametrize("has_bias", [True, False])
def test_learned_layers_keep_winograd(stored, has_bias):
    layer = nn.Conv3d(CHANNELS, CHANNELS, 3, padding=1, bias=has_bias)
    layer.weight.data = stored(layer.weight.data)
    x = blob(3, torch.randn) if has_bias else torch.randn(1, CHANNELS, *size(3)).relu()
    with torch.no_grad():
        assert methods(lambda: voxboost.accelerate(layer)(x))[0].startswith("Winograd")


@torch.no_grad()
def test_a_norm_leaves_no_zeros_to_keep():
    model = nn.Sequential(nn.Conv3d(CHANNELS, CHANNELS, 3, padding=1, bias=False), nn.InstanceNorm3d(CHANNELS))
    assert methods(lambda: voxboost.accelerate(model)(blob(3, torch.randn)))[0].startswith("Winograd")


@pytest.mark.parametrize("seed", range(40))
def test_one_window_of_zeros_is_found_wherever_it_lies(seed):
    rng, is_transposed = random.Random(seed), seed % 3 == 0
    kernel, stride, dilation = rng.choice([3, 3, 4, 5]), rng.choice([1, 1, 2]), rng.choice([1, 1, 2])
    groups, padding = rng.choice([1, 1, 2]), rng.randint(0, kernel - 1)
    layer = (nn.ConvTranspose2d if is_transposed else nn.Conv2d)(
        32, 32, kernel, stride, padding, dilation=dilation, groups=groups, bias=False
    )
    x = torch.randn(2, 32, 21, 26, requires_grad=True)
    y = layer(x)
    place = rng.randrange(2), rng.randrange(32), *(rng.choice([0, n - 1, rng.randrange(n)]) for n in y.shape[2:])
    x = x.detach() * (torch.autograd.grad(y[place], x)[0] == 0)
    with torch.no_grad():
        expected = layer(x) == 0
        assert expected[place] and torch.equal(voxboost.accelerate(layer)(x) == 0, expected)


def test_a_receptive_field_is_stocks():
    stock = nn.Sequential(*(layer for _ in range(2) for layer in (nn.Conv3d(32, 32, 3, padding=1), nn.Tanh())))
    x = torch.randn(1, 32, *size(3), requires_grad=True)
    ours, theirs = (torch.autograd.grad(model(x)[0, 3, 5, 6, 7], x)[0] for model in twins(stock))
    assert assert_alike(ours, theirs) < 1e-5 and theirs.count_nonzero() == 32 * 5**3


def test_a_fixed_norm_that_shifts_nothing_keeps_zeros_in_both_passes():
    """As in a network that has just been made, on a padded image. ReLU's gradient tells a zero from a tiny number."""
    layers = [(nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 32, 3, padding=1, bias=False)) for _ in range(3)]
    models, x = twins(nn.Sequential(*sum(layers, ())).eval()), blob(2, torch.randn)
    for model in models:
        model(x).sum().backward()
    for mine, theirs in zip(*(model.parameters() for model in models), strict=True):
        assert distance(mine.grad, theirs.grad) < 1e-4


def twins(stock, **options):
    return voxboost.accelerate(copy.deepcopy(stock), **options), stock


class Learned(nn.Module):
    """Its first two convolutions lead to the reader, and the third does not."""

    def __init__(self, rank, read, between=lambda model, y: y):
        super().__init__()
        kind = getattr(nn, f"Conv{rank}d")
        self.first, self.second, self.aside = (kind(CHANNELS, CHANNELS, 3, padding=1) for _ in range(3))
        self.norm, self.read, self.between = getattr(nn, f"BatchNorm{rank}d")(CHANNELS), read, between

    def forward(self, x):
        y = self.second(F.leaky_relu(self.between(self, self.first(x)), inplace=True))
        return self.read(y), self.aside(x)


def peaks(y):
    return y == getattr(F, f"max_pool{y.dim() - 2}d")(y, 3, 1, 1)


def edges(y):
    sobel = on_the_diagonal(separable(y.dim() - 2, [-1.0, 1.0], [1.0]))
    return conv(y.dim() - 2)(y, sobel) != 0


READERS_OF_TIES = {
    "indices": indices_of,
    "peaks": peaks,
    "order": lambda y: y[..., 1:] > y[..., :-1],
    "argmax": lambda y: y[..., :2, 2:-2].flatten(2).argmax(2),
    "stable order": lambda y: y[..., 0, 2:-2].argsort(stable=True),
    "steps": lambda y: (y[..., 1:] - y[..., :-1]).sign(),
    "variation": lambda y: y.diff().square().sum(1, keepdim=True).sqrt() > 0,
    "edges": edges,
    "flattened peaks": lambda y: y.flatten().clone() == y.roll(1, -1).flatten(),
    "peaks of some channels": lambda y: peaks(y[:, [3, 1]]),
    "median": lambda y: y > y.flatten(2).median(2).values.view(1, -1, *[1] * (y.dim() - 2)),
    "max": lambda y: y[..., :2, 2:-2].flatten(2).max(2).indices,
    "direction": lambda y: (y.diff() / (torch.linalg.vector_norm(y.diff(), dim=1, keepdim=True) + 1e-6)) != 0,
}


def on_a_canvas(model, y):
    canvas = torch.zeros(y.shape)
    canvas[:, :16] = y[:, 16:]
    canvas[:, 16:] += y[:, :16] * 2
    return canvas


def scaled_by_a_tensor_that_changes(model, y):
    scale = torch.full((CHANNELS, *[1] * (y.dim() - 2)), 2.0)
    y = y * scale
    scale.zero_()
    return y


class Swish(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * x.sigmoid()


def also_into_a_parameter(model, y):
    with torch.no_grad():
        model.norm.bias.copy_(y.flatten(2).mean(2)[0])
    return y


STEPS_BETWEEN = [
    lambda model, y: Swish.apply(y),
    lambda model, y: torch.mul(y.detach(), 2, out=torch.empty(0)),
    also_into_a_parameter,
    lambda model, y: y,
    lambda model, y: model.norm(y),
    lambda model, y: getattr(F, f"dropout{y.dim() - 2}d")(y, 0.3),
    lambda model, y: torch.cat(y.chunk(2, 1)[::-1], 1).abs().mul_(0.5),
    on_a_canvas,
    scaled_by_a_tensor_that_changes,
]


def disagreements(ours, stock):
    """A few values that are nearly equal by chance swap in any two convolutions. Broken ties move thousands."""
    return int((ours != stock).sum())


@pytest.mark.parametrize("case", range(len(READERS_OF_TIES) * len(STEPS_BETWEEN)))
def test_learned_layers_keep_the_ties_that_a_model_reads(case):
    rng = random.Random(case)
    rank = rng.choice([2, 3])
    read = list(READERS_OF_TIES.values())[case % len(READERS_OF_TIES)]
    stock, x = Learned(rank, read, STEPS_BETWEEN[case // len(READERS_OF_TIES)]), blob(rank, torch.randn, -1.0)
    mode = rng.choice([torch.enable_grad, torch.no_grad, torch.inference_mode])
    ours = ENTRANCES[rng.choice(["accelerate", "enable"])](own := copy.deepcopy(stock), x)
    for call in range(2):
        outcomes = []
        for model in (ours, stock):
            torch.manual_seed(call)
            with mode(), recorder.recording() as steps:
                outcomes.append((*model(x), torch.rand(1), steps))
        (found, _, next_random, steps), (expected, _, stocks_random, _) = outcomes
        assert disagreements(found, expected) <= 2 and next_random == stocks_random
        assert any(step.operator == "ties" for step in steps) == (call == 0)
    assert sum(str(step.method).startswith("Winograd") for step in steps) == 1
    assert distance(own.norm.running_mean, stock.norm.running_mean, floor=1) < 1e-5


@pytest.mark.parametrize("entrance", ["export", "compile"])
@pytest.mark.parametrize("reader", ["peaks", "steps"])
@torch.no_grad()
def test_graphs_keep_ties_too(entrance, reader):
    stock, x = Learned(2, READERS_OF_TIES[reader]), blob(2, torch.randn, -1.0)
    ours = ENTRANCES[entrance](copy.deepcopy(stock), x)
    assert all(disagreements(ours(x)[0], stock(x)[0]) <= 2 for _ in range(2))
    assert methods(lambda: ours(x))[:2] == ["direct"] * 2


@pytest.mark.parametrize("reader", ["peaks", "indices"])
@torch.no_grad()
def test_ties_survive_a_graph_break(reader):
    def read(y):
        torch._dynamo.graph_break()
        return peaks(y) if reader == "peaks" else F.max_pool2d(y, 2, return_indices=True)[1]

    stock, x = Learned(2, read), blob(2, torch.randn, -1.0)
    ours = compiled(copy.deepcopy(stock), x)
    assert all(disagreements(ours(x)[0], stock(x)[0]) <= 2 for _ in range(2))


@pytest.mark.parametrize("precision", ["float32", "half"])
@torch.no_grad()
def test_computing_again_repeats_early_writes_and_autocast(precision):
    class Prepared(nn.Conv2d):
        def forward(self, x):
            x = F.avg_pool2d(x, 1).mul_(1.0002)
            with torch.autocast("cpu", enabled=False):
                y = super().forward(x)
            return peaks(y), y

    (ours, stock), x = twins(Prepared(32, 32, 3), precision=precision), blob(2, torch.randn, -1.0)
    with torch.autocast("cpu"):
        (found, y), (expected, stocks) = ours(x), stock(x)
    assert disagreements(found, expected) <= 2 and distance(y, stocks) < 1e-5


@torch.no_grad()
def test_the_holes_of_a_partial_convolution_with_a_bias():
    class Partial(nn.Conv2d):
        def forward(self, x):
            count = F.conv2d((x != 0).float(), torch.ones_like(self.weight), padding=1)
            return (super().forward(x) - self.bias.view(-1, 1, 1)) / (count + 1e-8)

    (ours, stock), x = twins(Partial(32, 32, 3, padding=1)), blob(2, torch.randn)
    assert all(assert_alike(ours(x), stock(x)) < 1e-5 for _ in range(2))


@torch.no_grad()
def test_a_loop_that_reads_ties_is_computed_again_only_a_few_times():
    class Unrolled(nn.Conv2d):
        def forward(self, x):
            for _ in range(12):
                x = x + super().forward(x) / 10
                marks = x.diff().sign()
            return marks

    (ours, stock), x = twins(Unrolled(32, 32, 3, padding=1, padding_mode="replicate")), blob(2, torch.randn, -1.0)
    with recorder.recording() as steps:
        found = ours(x)
    assert sum(step.operator == "ties" for step in steps) == 3
    assert not found[..., 22:, 22:].any() and not stock(x)[..., 22:, 22:].any()


@pytest.mark.parametrize(
    "read",
    [lambda y: F.max_pool2d(y, 2), lambda y: y.amax(2), lambda y: y.diff().abs()],
    ids=["pooling", "maximum", "kink"],
)
@pytest.mark.parametrize("in_checkpoint", [False, True])
def test_the_gradient_of_a_flat_input_is_shared_out_as_by_stock(read, in_checkpoint):
    class Saliency(nn.Sequential):
        def forward(self, x):
            part = lambda x: read(self[0](x))  # noqa: E731
            return checkpoint(part, x, use_reentrant=False) if in_checkpoint else part(x)

    models, x = twins(Saliency(nn.Conv2d(32, 32, 3))), blob(2, torch.randn, -1.0).requires_grad_()
    assert distance(*(torch.autograd.grad(model(x).sum(), x)[0] for model in models)) < 1e-4
    assert methods(lambda: models[0](torch.randn(x.shape, requires_grad=True)))[0].startswith("Winograd")


@torch.no_grad()
def test_ties_survive_half_precision():
    (ours, stock), x = twins(Learned(3, indices_of), precision="half"), blob(3, torch.randn, -1.0)
    assert all(disagreements(ours(x)[0], stock(x)[0]) <= 2 for _ in range(2))


def test_gradients_follow_stocks_indices_through_a_checkpoint():
    def read(y):
        return y.flatten(2).gather(2, indices_of(y).flatten(2))

    block = nn.Sequential(nn.Conv2d(32, 32, 3, padding=1), nn.ReLU())
    stock = Learned(2, read, lambda model, y: checkpoint(model.block, y, use_reentrant=False))
    stock.block, x = block, blob(2, torch.randn, -1.0).requires_grad_()
    models = twins(stock)
    for _ in range(2):
        assert distance(*(torch.autograd.grad(model(x)[0].sum(), x)[0] for model in models)) < 1e-4


def box_sides(y):
    boxes = y.view(-1, 4)[y.view(-1, 4)[:, 0].topk(500).indices]
    overlaps = (boxes[:, None, 2:] - boxes[None, :, :2]).relu().prod(2)
    return (boxes[:, 2] - boxes[:, 0]).abs().sqrt(), overlaps.min(0)


@pytest.mark.parametrize(
    "read",
    [
        lambda y: y.softmax(1)[0].argmax(0),
        lambda y: y.sigmoid() > 0.5,
        lambda y: (y - y.mean(1, keepdim=True)) / (y.var(1, keepdim=True) + 1e-6).sqrt(),
        lambda y: F.normalize(y, dim=1) + (y - y.flip(2)) / 2,
        lambda y: (y - y.flip(2)).square().mean().sqrt(),
        lambda y: y != y,
        lambda y: (y[:, 1] > y[:, 0], y == y.amax(1, keepdim=True)),
        lambda y: (y - y.flip(2)).abs() > 0.5,
        box_sides,
        lambda y: y.flatten(1).topk(5),
        lambda y: y.abs().sum(1).argmax(),
    ],
)
@torch.no_grad()
def test_readers_that_no_tie_can_reach_cost_nothing(read):
    model, x = voxboost.accelerate(Learned(3, read)), blob(3, torch.randn, -1.0)
    for _ in range(2):
        assert [each[:8] for each in methods(lambda: model(x))] == ["Winograd"] * 3


@torch.no_grad()
def test_a_reader_that_appears_in_a_later_call_gets_a_warning_and_is_exact_from_then_on():
    (ours, stock), x = twins(Learned(2, torch.tanh)), blob(2, torch.randn, -1.0)
    ours(x)
    ours.read = stock.read = peaks
    with pytest.warns(RuntimeWarning, match="a path that its earlier calls did not"):
        ours(x)
    assert disagreements(ours(x)[0], stock(x)[0]) <= 2


@torch.no_grad()
def test_a_plateau_is_looked_for_in_every_call():
    ours, stock = twins(Learned(2, READERS_OF_TIES["argmax"]))
    for x in (torch.randn(1, CHANNELS, *size(2)) * 100, blob(2, torch.randn, -1.0)):
        assert disagreements(ours(x)[0], stock(x)[0]) == 0


@torch.no_grad()
def test_a_write_that_nobody_saw_gets_a_warning_and_is_not_undone():
    def through_numpy(y):
        y.numpy()[0, 1:, 5, 5] += 0.5
        return indices_of(y[:, :1]), y

    (ours, stock), x = twins(Learned(2, through_numpy)), blob(2, torch.randn, -1.0)
    with pytest.warns(RuntimeWarning, match="in this one call"):
        assert distance(ours(x)[0][1], stock(x)[0][1]) < 1e-5
    assert disagreements(ours(x)[0][0], stock(x)[0][0]) <= 2


@torch.no_grad()
def test_a_long_loop_keeps_few_of_its_inputs(monkeypatch):
    monkeypatch.setattr("voxboost.eager.lineage._MOST_KEPT_BYTES", 300_000)
    storages = []

    class Loop(nn.Conv2d):
        def forward(self, x):
            for _ in range(10):
                storages.append(weakref.ref((noise := torch.randn(x.shape)).untyped_storage()))
                x = super().forward(x + noise).tanh().cumsum(0)
            return sum(each() is not None for each in storages)

    assert voxboost.accelerate(Loop(32, 32, 3, padding=1))(torch.randn(1, 32, *size(2))) <= 5
    assert not any(each() for each in storages)
