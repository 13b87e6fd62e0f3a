"""Later calls replay what the first decided, and a session watches no more closely than it must."""

import collections
import ctypes
import os
import random
import signal
import sys
import threading
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchscript
from support import distance, on_kernels, twins
from torch import nn

import voxboost
from voxboost.core import recorder
from voxboost.eager import calls, session, tape
from voxboost.jit import compiler
from voxboost.pending import placeholders
from voxboost.plan import plans

pytestmark = pytest.mark.filterwarnings("ignore")


class Net(nn.Module):
    def __init__(self, body=lambda m, x: m.last(m.block(x)), rank=3):
        super().__init__()
        conv, norm = (nn.Conv3d, nn.BatchNorm3d) if rank == 3 else (nn.Conv2d, nn.BatchNorm2d)
        self.block = nn.Sequential(conv(8, 8, 3, padding=1), norm(8), nn.ReLU(inplace=True))
        self.last, self.body = conv(8, 8, 3, padding=1), body

    def forward(self, x):
        return self.body(self, x)


def example(rank=3):
    return torch.randn(2, 8, *[6] * (rank - 1), 8)


@pytest.mark.parametrize("rank", [2, 3])
@pytest.mark.parametrize("trains", [False, True])
def test_a_second_call_decides_nothing_and_plans_nothing(trains, rank, monkeypatch):
    def step(model, x):
        with torch.set_grad_enabled(trains):
            y = model(x)
        return [y, *(torch.autograd.grad(y.sin().sum(), model.block[0].weight) if trains else ())]

    ours, exact = twins(Net(rank=rank).train(trains))
    step(ours, example(rank))
    monkeypatch.setattr(calls, "_decided", lambda *_: pytest.fail("it decided afresh"))
    monkeypatch.setattr(plans.Plan, "__init__", lambda *_: pytest.fail("it planned afresh"))
    for model in (ours, exact):
        model.block[0].weight.data.mul_(-2)
    x = example(rank)
    for mine, stock in zip(step(ours, x), step(exact, x.double()), strict=True):
        assert distance(mine, stock) < 1e-4


@torch.no_grad()
def test_a_whole_network_is_one_plan():
    def body(m, x):
        skip = m.block(x)
        low = F.interpolate(m.last(F.max_pool3d(skip, 2)), scale_factor=2.0, mode="trilinear")
        return F.group_norm(torch.cat([skip, low], 1), 2).softmax(1)

    (ours, exact), x = twins(Net(body).eval()), example()
    with on_kernels() as steps:
        assert distance(ours(x), exact(x.double())) < 1e-5
    assert len({step.plan for step in steps[1:]}) == 1  # the first copies the input
    assert [step.fused for step in steps if step.operator == "softmax"] == [["input's norm"]]


@pytest.mark.parametrize("channels", [8, 17, 40])
@torch.no_grad()
def test_softmax_treats_extreme_values_as_stock_does(channels):
    x = torch.randn(2, channels, 2, 3, 50) * 30
    x[0, 3, 0, 0, :4] = torch.tensor([torch.nan, torch.inf, -torch.inf, 3e38])
    x[1, :, 1, 1, 1] = -torch.inf
    ours = voxboost.accelerate(Net(lambda m, x: F.softmax(F.avg_pool3d(x, 1), dim=1)))
    with on_kernels() as steps:
        y = ours(x.contiguous(memory_format=torch.channels_last_3d))
    assert "softmax" in [step.operator for step in steps]
    torch.testing.assert_close(y, x.softmax(1), equal_nan=True)


@torch.no_grad()
def test_the_tape_tells_one_tensor_given_twice_from_two():
    def body(m, x):
        y, z = m.last(x), m.last(-x)
        return torch.cat([y + y, y + z], 1)

    (ours, exact), x = twins(Net(body)), example()
    assert distance(ours(x), exact(x.double())) < 1e-5


CHANGING = {
    "a padding's value": lambda m, x: m.last(F.pad(m.block(x), [1] * 6, value=x.min().clamp(max=0))),
    "a computed weight": lambda m, x: F.conv3d(m.block(x), m.last(x).repeat(4, 1, 1, 1, 1)[..., :3, :3, :3]),
    "its own weight": lambda m, x: F.conv3d(y := m.last(x), y),
    "computed slopes": lambda m, x: F.prelu(m.last(x), m.block(x)[0, :, 0, 0, 0]),
    "an element": lambda m, x: (y := m.last(x)) * float(y[0, 0, 0, 0, 0]),
}


@pytest.mark.parametrize("name", CHANGING)
@torch.no_grad()
def test_what_comes_from_a_tensors_values_is_read_in_every_call(name):
    ours, exact = twins(Net(CHANGING[name]).eval())
    for x in (example().abs(), example(), example()):
        assert distance(ours(x), exact(x.double())) < 1e-5


@torch.no_grad()
def test_a_subclass_survives_the_conversion_to_the_inputs_layout():
    ours = voxboost.accelerate(Net(lambda m, x: F.instance_norm(m.last(x))))
    y = ours(example().contiguous(memory_format=torch.channels_last_3d).as_subclass(Tagged))
    assert type(y) is Tagged and y.is_contiguous(memory_format=torch.channels_last_3d)


@torch.no_grad()
def test_the_tape_is_bounded(monkeypatch):
    monkeypatch.setattr(tape, "_MOST_ENTRIES", 10)
    ours = voxboost.accelerate(Net().eval())
    for batch in range(1, 9):
        ours(torch.randn(batch, 8, 6, 6, 8))
        assert 0 < len(tape.entries) <= 10


LENDERS = {
    "NumPy": lambda x: x.detach().numpy(),
    "DLPack": lambda x: np.from_dlpack(x.detach()),
    "an address": lambda x: np.ctypeslib.as_array((ctypes.c_byte * x.nbytes).from_address(x.data_ptr())),
    "a capsule": lambda x: torch.from_dlpack(torch.utils.dlpack.to_dlpack(x.data)).numpy(),
}


@pytest.mark.parametrize("lender", LENDERS)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last_3d])
@torch.no_grad()
def test_memory_that_others_can_write_is_not_read_late(lender, layout):
    def body(m, x):
        y = m.last(m.block(x))
        for each in m.arrays:
            each[...] = 0 if each.dtype == np.int8 else 1
        return y

    results, given = [], example().contiguous(memory_format=layout)
    for model, x in zip(twins(Net(body).eval()), (given.clone(), given.double()), strict=True):
        model.arrays = []
        model(x)
        model.arrays = [LENDERS[lender](each) for each in (x, *model.parameters(), model.block[1].running_var)]
        results.append(model(x))
    assert distance(*results) < 1e-5


@torch.no_grad()
def test_a_live_state_dict_changes_no_bit():
    ours, x = voxboost.accelerate(Net().eval()), example()
    alone, aliases = ours(x), ours.state_dict()
    assert aliases and torch.equal(ours(x), alone)


@torch.no_grad()
def test_a_loop_over_frames_keeps_few_inputs_waiting(monkeypatch):
    monkeypatch.setattr(placeholders, "MOST_WAITING_BYTES", 3 * example().nbytes)
    thin, waiting = torch.randn(1, 8, 3, 3, 3), []

    def body(m, x):
        results = []
        for frame in range(30):
            results.append(F.conv3d(torch.tanh(m.last(x + frame)), thin.to(x.dtype)))
            waiting.append(sum(cell.value.is_pending for cell in placeholders.current.holdings.alive()))
        return torch.stack(results)

    (ours, exact), x = twins(Net(body)), example()
    assert distance(ours(x), exact(x.double())) < 1e-5 and 1 < max(waiting) <= 5


@pytest.mark.parametrize("rank", [2, 3])
@pytest.mark.parametrize("activation", [nn.ReLU(inplace=True), nn.LeakyReLU(0.1, inplace=True), nn.SiLU()])
def test_an_activation_with_gradients_on_converts_nothing(activation, rank):
    ours, exact = twins(Net(lambda m, x: m.last(activation(m.last(activation(m.last(x))))), rank))
    x = example(rank)
    with recorder.recording() as steps:
        results = ours(x), exact(x.double())
    assert len([each for step in steps for each in step.conversions]) == 2
    slopes = (torch.autograd.grad(y.sin().sum(), m.last.weight)[0] for y, m in zip(results, (ours, exact), strict=True))
    assert distance(*slopes) < 1e-4


@torch.no_grad()
def test_the_hook_steps_back_from_plain_python_and_returns():
    hooked = []

    def body(m, x):
        y = m.block(x)
        hooked.append(sys.getprofile() is not None)
        sorted(range(2 * session._PATIENCE_IF_WAITING), key=lambda number: -number)
        hooked.append(sys.getprofile() is not None)
        y = m.last(y)
        hooked.append(sys.getprofile() is not None)
        return torch.from_dlpack(torch.utils.dlpack.to_dlpack(y))

    (ours, exact), x = twins(Net(body).eval()), example()
    assert distance(ours(x), exact(x.double())) < 1e-5 and hooked[:3] == [True, False, True]


class Tagged(torch.Tensor):
    pass


READERS = {
    "a subclass's constructor": lambda y: Tagged(y).as_subclass(torch.Tensor),
    "a subclass from a list": lambda y: y * float(Tagged([1.0, 2.0]).sum()),
    "a deque": lambda y: y * torch.tensor(collections.deque([y[0, 0, 0, 0, 0]])),
}


@pytest.mark.parametrize("name", READERS)
@torch.no_grad()
def test_constructors_get_stocks_values(name):
    stock, x = Net(lambda m, x: READERS[name](m.block(x))).eval(), example()
    assert distance(twins(stock)[0](x), stock(x)) < 1e-5


@pytest.fixture
def monitor():
    """A thread that sums whatever is put in its list. Nothing that the guard could notice wakes it."""
    given, found, is_over = [], [], threading.Event()

    def poll():
        while not is_over.wait(0.001):
            if given:
                try:
                    found.append(given.pop().sum())
                except RuntimeError as error:
                    found.append(error)

    thread = threading.Thread(target=poll)
    thread.start()
    yield given, found
    is_over.set()
    thread.join()


@torch.no_grad()
def test_a_thread_that_polls_gets_stocks_values(monitor):
    given, found = monitor

    def body(m, x):
        given.append((y := m.block(x))[:, 1:])
        while not found:
            pass
        return m.last(y) * found.pop()

    (ours, exact), x = twins(Net(body).eval()), example()
    assert type(y := ours(x)) is torch.Tensor and distance(y, exact(x.double())) < 1e-5


@pytest.mark.parametrize("asks_in_a_function", [False, True])
@torch.no_grad()
def test_code_that_asks_for_a_class_gets_stocks_answer_beside_another_thread(asks_in_a_function, monitor):
    def is_plain(y):
        return type(y) is torch.Tensor

    bodies = lambda m, x: type(m.block(x)) is torch.Tensor, lambda m, x: is_plain(m.block(x))
    assert voxboost.accelerate(Net(bodies[asks_in_a_function]))(example()) is True


@pytest.mark.skipif(sys.platform != "linux", reason="needs an interval timer")
@pytest.mark.parametrize("trains", [False, True])
def test_ctrl_c_at_any_moment_leaves_torch_as_it_was(trains):
    (ours, exact), x, rng = twins(Net().eval()), example(), random.Random(0)
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with torch.set_grad_enabled(trains):
            ours(x)
            for _ in range(150):
                with pytest.raises(KeyboardInterrupt):
                    signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-4, 3e-3), 1)
                    while True:
                        ours(x)
                signal.setitimer(signal.ITIMER_REAL, 0)
                assert torch.is_grad_enabled() == trains and not torch.overrides.has_torch_function((x,))
                assert sys.getprofile() is None and session.state.watcher is None
            assert distance(ours(x), exact(x.double())) < 1e-5
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)


@torch.no_grad()
def test_no_tensor_of_a_call_stays_on_the_tape():
    ours, x = voxboost.accelerate(Net().eval()), example()
    references = weakref.ref(x), weakref.ref(ours.last.weight), weakref.ref(ours(x))
    del ours, x
    assert tape.entries and not any(reference() is not None for reference in references)


class Tripled(torch.Tensor):
    """It stands for three times what it stores, which only the dispatcher is told."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return function(*(each.stored * 3 if type(each) is cls else each for each in args), **kwargs or {})


@pytest.mark.parametrize("position", range(3))
@pytest.mark.parametrize("kind", ["subclass", "subclass without memory", "zeros without memory"])
@torch.no_grad()
def test_a_tensor_whose_values_are_not_at_its_address_is_not_replayed(kind, position):
    operands = [example(), torch.randn(8, 8, 3, 3, 3), torch.randn(8)]
    model = voxboost.accelerate(Net(lambda m, x: F.conv3d(*operands).relu()))
    model(example()), model(example())
    stored = operands[position]
    operands[position] = {
        "subclass": lambda: torch.Tensor._make_subclass(Tripled, stored),
        "subclass without memory": lambda: torch.Tensor._make_wrapper_subclass(Tripled, stored.shape),
        "zeros without memory": lambda: torch._efficientzerotensor(stored.shape),
    }[kind]()
    operands[position].stored = stored
    assert torch.allclose(model(example()), F.conv3d(*operands).relu(), atol=1e-4)


LATER_USES = {
    "written to": lambda y: y.mul_(2),
    "spent": lambda y: F.adaptive_avg_pool3d(y.relu(), 1),
    "read by stock": lambda y: y.relu().amax(1),
    "revealed": lambda y: y.roll(1, 2),
}


@pytest.mark.parametrize("use", LATER_USES)
@pytest.mark.parametrize("is_traced", [False, True])
@pytest.mark.parametrize("is_grad_enabled", [False, True])
def test_a_linear_layer_that_waits_keeps_its_input(is_grad_enabled, is_traced, use):
    def body(m, x):
        y = m.wide(x)
        return m.mlp(y.movedim(1, -1)), LATER_USES[use](y)

    stock, x = Net(body).eval(), example()
    stock.wide, stock.mlp = nn.Conv3d(8, 32, 3), nn.Sequential(nn.Linear(32, 128), nn.GELU(), nn.Linear(128, 32))
    expected = stock.requires_grad_(False)(x)
    ours = voxboost.accelerate(torchscript.trace(stock, x) if is_traced else stock)
    for _ in range(2):
        with torch.set_grad_enabled(is_grad_enabled):
            assert max(map(distance, ours(x), expected)) < 1e-5


@torch.no_grad()
def test_a_waiting_linear_layer_may_make_a_convolutions_weight():
    stock, x = Net(lambda m, x: F.conv3d(x, m.maker(m.codes).view(16, 8, 3, 3, 3))), example()
    stock.maker, stock.codes = nn.Linear(16, 216), torch.randn(16, 16)
    expected, ours = stock(x), voxboost.accelerate(stock)
    assert max(distance(ours(x), expected) for _ in range(3)) < 1e-5


@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
@torch.no_grad()
def test_a_model_may_fork_while_its_kernels_are_yet_to_be_loaded(monkeypatch):
    def body(m, x):
        y = m.block(x)
        assert placeholders.unrevealed
        if not (child := os.fork()):
            os._exit(0)
        os.waitpid(child, 0)
        return y

    def plan(*args, original=plans.Plan.__init__):
        was_locked.append(compiler.lock.locked())
        assert not was_locked[-1], "it would wait for the lock that the fork holds"
        original(*args)

    was_locked = []
    monkeypatch.setattr(plans.Plan, "__init__", plan)
    (ours, exact), x = twins(Net(body).eval()), example()
    assert distance(ours(x), exact.block(x.double())) < 1e-5 and set(was_locked) == {False}
