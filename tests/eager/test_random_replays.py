"""A random program that is called again, from the tape and cached plans, follows whatever has changed meanwhile."""

import contextlib
import copy
import functools
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from random_programs import CHANNELS, assert_alike, network, outcome, program, seeds, through_dlpack, vary_the_rules

import voxboost

pytestmark = pytest.mark.filterwarnings("ignore")

CALLS, THREADS = 6, 3
MODES = [torch.enable_grad, torch.enable_grad, torch.no_grad, torch.inference_mode]
CHANNELS_LAST = {2: torch.channels_last, 3: torch.channels_last_3d}


@contextlib.contextmanager
def autocast():
    # With its cache, stock would miss a write to a weight that it has cast already.
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
        yield


@contextlib.contextmanager
def idle_thread():
    is_over = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(is_over.wait)
        try:
            yield
        finally:
            is_over.set()


def through_numpy(x):
    return x.detach().numpy()


def nudged(x):
    return x.detach() * 0.9 + 0.03 * torch.rand(x.shape)


def write_in_place(model):
    with torch.no_grad():
        for each in (*model.parameters(), model.mean, model.norms[1].running_var):
            each.copy_(nudged(each))


def write_to_data(model):
    for each in model.parameters():
        each.data.copy_(nudged(each))


def assign_data(model):
    for each in model.parameters():
        each.data = nudged(each)


def step(optimiser, model, **options):
    """On made-up gradients, since Adam would magnify the rounding of real ones."""
    for each in model.parameters():
        each.grad = torch.randn_like(each)
    optimiser(model.parameters(), lr=0.02, **options).step()
    model.zero_grad()


def load(model, assign):
    state = {name: nudged(x) if x.is_floating_point() else x for name, x in model.state_dict().items()}
    model.load_state_dict(state, assign=assign)


def export_weights(model, export):
    model.exports = [export(each) for each in model.parameters() if torch.rand(()) < 0.5]


def write_to_aliases(model):
    for array in model.exports:
        array *= 0.9
    for each in getattr(model, "held", ()):
        each.copy_(nudged(each))


def hold_state(model):
    model.held = [each for each in model.state_dict().values() if each.is_floating_point()]


def drop_aliases(model):
    model.held, model.exports = [], []


def switch_training(model):
    model.train(not model.training)


def switch_batch_norm(model):
    model.norms[1].train(not model.norms[1].training)


def switch_freezing(model):
    """`outcome` differentiates by parameters, so a frozen weight becomes a buffer."""
    layer = model.convs[0]
    weight = layer.weight
    del layer.weight
    if weight.requires_grad:
        layer.register_buffer("weight", weight.detach())
    else:
        layer.weight = torch.nn.Parameter(weight)


def switch_branches(model):
    model.switches = (torch.rand(3) < 0.5).tolist()


def add_hooks(model):
    model.hooks.append(model.convs[1].register_forward_pre_hook(lambda _, inputs: inputs[0] * 0.5))
    model.hooks.append(model.norms[0].register_forward_hook(lambda _, inputs, y: model.kept.append(inputs[0])))


def remove_hooks(model):
    while model.hooks:
        model.hooks.pop().remove()


CHANGES = [
    write_in_place,
    write_to_data,
    assign_data,
    functools.partial(step, torch.optim.SGD, foreach=True),
    functools.partial(step, torch.optim.AdamW, fused=True),
    functools.partial(load, assign=False),
    functools.partial(load, assign=True),
    functools.partial(export_weights, export=through_numpy),
    functools.partial(export_weights, export=through_dlpack),
    write_to_aliases,
    write_to_aliases,
    hold_state,
    drop_aliases,
    switch_training,
    switch_batch_norm,
    switch_freezing,
    switch_branches,
    switch_branches,
    add_hooks,
    remove_hooks,
]


def random_input(rank, batch, side, is_channels_last):
    x = torch.randn(batch, CHANNELS, *[side] * (rank - 1), 8)
    # Stock's norms misread the channels-last gradient of a batch of one.
    return x.contiguous(memory_format=CHANNELS_LAST[rank]) if is_channels_last and batch > 1 else x


@pytest.mark.parametrize("seed", seeds(60))
def test_calls_with_changes_between_them(seed, monkeypatch):
    rng = random.Random(f"replay {seed}")
    rank, may_get_channels_last = 2 if seed % 3 == 0 else 3, rng.random() < 0.4
    print(source := program(rng, rank))
    vary_the_rules(seed, rng, monkeypatch)
    stock = network(source, rank, may_get_channels_last).train(rng.random() < 0.5)
    ours = voxboost.accelerate(copy.deepcopy(stock))
    options = {
        "batch": [2, 2, 3] if "layer_norm" in source else [1, 2, 2, 3],
        "side": [6, 6, 4],
        "is_channels_last": [False, may_get_channels_last],
        "mode": [*MODES, *MODES, autocast],
        "export": [None, None, through_numpy, through_dlpack],
        "company": [contextlib.nullcontext, idle_thread],
    }
    chosen, earlier = {name: rng.choice(values) for name, values in options.items()}, []
    for call in range(CALLS):
        # Most of a call stays the same, or else nothing would be replayed.
        chosen |= {name: rng.choice(options[name]) for name in rng.sample(list(options), 2)}
        changes = rng.sample(CHANGES, 2)
        print(call, chosen, changes)
        for model in (ours, stock):
            torch.manual_seed(seed * CALLS + call)
            for change in changes:
                change(model)
        x = random_input(rank, chosen["batch"], chosen["side"], chosen["is_channels_last"])
        may_convert = "layer_norm" in source or not x.is_contiguous()  # results take the input's layout
        with chosen["company"]():
            mine, theirs = (outcome(model, x, chosen["mode"], may_convert, chosen["export"]) for model in (ours, stock))
        assert_alike(mine, theirs, may_convert, 0.1 if chosen["mode"] is autocast else 2e-4)
        earlier += [(each, each.detach().clone()) for each in mine.seen]
        for buffer, exact in zip(ours.buffers(), stock.buffers(), strict=True):  # so that rounding does not add up
            buffer.data.copy_(exact)
    for tensor, as_it_was in earlier:
        assert torch.equal(tensor, as_it_was)


@pytest.mark.parametrize("seed", seeds(12))
def test_threads_that_share_weights_and_plans(seed, monkeypatch):
    rng = random.Random(f"threads {seed}")
    rank = 2 if seed % 3 == 0 else 3
    print(source := program(rng, rank, is_thread_safe=True))
    vary_the_rules(seed, rng, monkeypatch)
    stock, may_convert = network(source, rank).eval(), "layer_norm" in source
    ours, start = voxboost.accelerate(copy.deepcopy(stock)), threading.Barrier(THREADS)

    def call(x, mode):
        own = copy.copy(ours)  # with the same layers, for lists of its own
        start.wait(60)
        return outcome(own, x, mode, may_convert)

    with ThreadPoolExecutor(THREADS) as pool:
        for turn in range(3):
            inputs = [random_input(rank, 2, rng.choice([6, 6, 4]), False) for _ in range(THREADS)]
            modes = rng.choices(MODES, k=THREADS)
            for x, mode, mine in zip(inputs, modes, list(pool.map(call, inputs, modes)), strict=True):
                assert_alike(mine, outcome(stock, x, mode, may_convert), may_convert)
            for model in (ours, stock):
                torch.manual_seed(turn)
                write_in_place(model)
