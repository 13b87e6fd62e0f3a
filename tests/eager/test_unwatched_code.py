"""Code that no torch function mode sees still gets stock's tensors, or at worst a clear error."""

import contextlib
import cProfile
import ctypes
import functools
import queue
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
import torchscript
from support import distance, on_kernels, twins
from torch import nn

import voxboost
from voxboost.core import recorder, torch_storage
from voxboost.eager import session
from voxboost.pending import computing, placeholders

pytestmark = pytest.mark.filterwarnings("ignore")


class Around(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.first = nn.Sequential(nn.Conv3d(2, 8, 3), nn.InstanceNorm3d(8), nn.ReLU())
        self.function, self.last = function, nn.Conv3d(8, 3, 1)

    def forward(self, x):
        return self.last(self.function(self.first(x)))


def roll(x: torch.Tensor) -> torch.Tensor:
    return x.view(-1).roll(3).view(x.shape)


def through_a_binding(x):
    """`to_dlpack` is C++ that reads the tensor's address and strides, as an extension does."""
    return roll(torch.from_dlpack(torch.utils.dlpack.to_dlpack(x.detach()))) + x


def in_a_pool(x):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(roll, x).result()


def with_modes_off(x):
    with torch._C.DisableTorchFunction():
        return roll(x * 2)


def by_address(x):
    y = torch.empty(x.shape, dtype=x.dtype)
    ctypes.memmove(y.data_ptr(), x.data_ptr(), x.nbytes)
    return y + x


class Custom(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        y = F.max_pool3d(x, 1).exp()
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx, gradient):
        return (gradient.view(-1) * ctx.saved_tensors[0].view(-1)).view(gradient.shape)


class Swish(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * torch.sigmoid(x)

    @staticmethod
    def backward(ctx, gradient):
        gate = torch.sigmoid(x := ctx.saved_tensors[0])
        return gradient * gate * (1 + x * (1 - gate))


class Passes(torch.autograd.Function):
    """Gives what `body` makes of its input, and passes the gradient through."""

    @staticmethod
    def forward(ctx, x, body):
        return body(x)

    @staticmethod
    def backward(ctx, gradient):
        return gradient, None


def with_its_own_gradient(x):
    with torch.enable_grad():
        y = Custom.apply(leaf := x.detach().requires_grad_())
        return torch.autograd.grad(y.sum(), leaf)[0]


def after_a_failure(x):
    with pytest.raises(ZeroDivisionError):
        Passes.apply(x, lambda _: 1 / 0)
    return with_its_own_gradient(x) + x


def in_a_transform(x):
    return torch.func.vmap(lambda sample: F.avg_pool3d(sample, 1) + x[0])(x)


def under_another_mode(x):
    with torch.device("cpu"):
        return F.max_pool3d(x, 1) + torch.ones(1)


FUNCTIONS = {
    "a binding": lambda: through_a_binding,
    "a thread": lambda: in_a_pool,
    "TorchScript": lambda: torchscript.script(roll),
    "a script module": lambda: torchscript.script(nn.Softmax(1)),
    "torch.compile": lambda: torch.compile(roll, backend="eager", fullgraph=True),
    "our back end": lambda: torch.compile(lambda x: F.gelu(x) + x, backend="voxboost", fullgraph=True),
    "modes off": lambda: with_modes_off,
    "an address": lambda: by_address,
    "a custom function": lambda: Custom.apply,
    "a custom function that C calls": lambda: functools.partial(Custom.apply),
    "a hand-written Swish": lambda: Swish.apply,
    "a function that gives its input": lambda: lambda x: roll(Passes.apply(x, lambda y: y)),
    "nested functions": lambda: lambda x: Passes.apply(x, lambda y: Swish.apply(y) + with_its_own_gradient(y)),
    "a function that fails": lambda: after_a_failure,
    "a transform": lambda: in_a_transform,
    "another mode": lambda: under_another_mode,
    "as_subclass": lambda: lambda x: roll(x.as_subclass(torch.Tensor)),
    "our own functions": lambda: lambda x: voxboost.functional.avg_pool3d(x, 3, 1, 1),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_and_gradients(name):
    (ours, exact), x = twins(Around(None)), torch.randn(2, 2, 7, 8, 9)
    ours.function = exact.function = FUNCTIONS[name]()
    results = ours(x), exact(x.double())
    with recorder.recording() as steps, torch.no_grad():
        assert distance(ours(x), results[1]) < 1e-5 and distance(*results) < 1e-5
    assert [step.fallback for step in steps if step.operator == "convolution"] == [None, None]
    slopes = (
        torch.autograd.grad(y.sin().sum(), m.first[0].weight)[0] for y, m in zip(results, (ours, exact), strict=True)
    )
    assert distance(*slopes) < 1e-4
    assert torch._C._len_torch_function_stack() == torch._C._len_torch_dispatch_stack() == 0


@torch.no_grad()
def test_a_custom_function_costs_no_conversion_in_inference():
    ours, _ = twins(Around(Swish.apply))
    with recorder.recording() as steps:
        ours(torch.randn(1, 2, 7, 18, 18))
    assert [each.to for step in steps for each in step.conversions] == ["channels-last"]


STREAM_CALLS = {
    "wait_stream": lambda stream, event: stream.wait_stream(stream),
    "record_event": lambda stream, event: stream.record_event(event),
    "wait_event": lambda stream, event: stream.wait_event(event),
    "synchronize": lambda stream, event: stream.synchronize(),
    "an event's record": lambda stream, event: event.record(stream),
    "an event's wait": lambda stream, event: event.wait(stream),
}


@pytest.mark.parametrize("name", STREAM_CALLS)
@torch.no_grad()
def test_pending_work_is_launched_before_a_stream_or_an_event_is_used(name):
    stream, event, waiting = torch.Stream("cpu"), torch.Event("cpu"), []

    def use(y):
        y.shape.numel()
        waiting.append(len(placeholders.unrevealed))
        with contextlib.suppress(RuntimeError):  # the CPU has no events
            STREAM_CALLS[name](stream, event)
        waiting.append(len(placeholders.unrevealed))
        return y

    voxboost.accelerate(Around(use))(torch.randn(1, 2, 7, 8, 9))
    assert waiting[0] > 0 and waiting[1] == 0


@torch.no_grad()
def test_pending_work_stays_on_its_stream_after_a_switch_that_no_call_shows(monkeypatch):
    default, side = SimpleNamespace(cuda_stream=0), SimpleNamespace(cuda_stream=1)
    entered, launched_on, compute = [default], [], computing.compute_all

    @contextlib.contextmanager
    def enter(stream):
        entered.append(stream)
        yield
        entered.pop()

    def on_the_side(y):
        with enter(side):
            return F.max_pool3d(y, 1)

    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: entered[-1])
    monkeypatch.setattr(torch.cuda, "default_stream", lambda: default)
    monkeypatch.setattr(torch.cuda, "stream", enter)
    monkeypatch.setattr(computing, "compute_all", lambda value: launched_on.append(entered[-1]) or compute(value))
    (ours, exact), x = twins(Around(on_the_side)), torch.randn(1, 2, 7, 8, 9)
    assert distance(ours(x), exact(x.double())) < 1e-5
    assert launched_on and side not in launched_on


@torch.no_grad()
def test_a_thread_that_is_already_waiting():
    given, taken = queue.SimpleQueue(), queue.SimpleQueue()
    threading.Thread(target=lambda: [taken.put(roll(given.get())) for _ in range(2)], daemon=True).start()
    (ours, exact), x = twins(Around(lambda y: given.put(y) or taken.get(timeout=20))), torch.randn(1, 2, 7, 8, 9)
    assert distance(ours(x), exact(x.double())) < 1e-5


def through_a_hidden_binding(x):
    hidden = functools.partial(torch.utils.dlpack.to_dlpack)  # Python does not report a call made from C
    return torch.from_dlpack(hidden(x))


def by_a_hidden_address(x):
    with torch._C.DisableTorchFunction():
        return x if x.data_ptr() else None


@pytest.mark.parametrize("read", [through_a_hidden_binding, by_a_hidden_address])
@torch.no_grad()
def test_what_escapes_every_guard_raises_and_names_the_way_out(read):
    if read is through_a_hidden_binding and not torch_storage.SWAPS_MEMORY:
        pytest.skip("older torch's DLPack export may call an operator, which a guard does see")
    model, x = voxboost.accelerate(Around(read)), torch.randn(1, 2, 7, 8, 9)
    with pytest.raises(RuntimeError, match="channels_last=False"):
        model(x)
    assert distance(voxboost.accelerate(model, channels_last=False)(x), voxboost.restore(model)(x)) < 1e-5


@torch.no_grad()
def test_under_a_python_profiler():
    (ours, exact), x = twins(Around(through_a_binding)), torch.randn(1, 2, 7, 8, 9)
    with cProfile.Profile() as profile, recorder.recording() as steps:
        y = ours(x)
    assert distance(y, exact(x.double())) < 1e-5 and steps[0].kernels and profile.getstats()


@torch.no_grad()
def test_memory_that_numpy_changes_behind_torchs_back():
    class Reuses(nn.Conv3d):
        def forward(self, x, array, weights):
            y = super().forward(x)
            array[:], weights[:] = 0, 0
            return y

    results = []
    for model, dtype in zip(twins(Reuses(1, 8, 3)), (torch.float32, torch.float64), strict=True):
        x = torch.linspace(0, 1, 512, dtype=dtype).view(1, 1, 8, 8, 8)
        results.append(model(x, x.numpy(), model.weight.numpy()))
    assert distance(*results) < 1e-5


@torch.no_grad()
def test_threads_share_a_model_that_keeps_a_result():
    is_kept, is_read = threading.Event(), []

    class Caches(nn.Conv3d):
        kept = None

        def forward(self, x):
            if self.kept is not None:
                return self.kept * 1
            self.kept = super().forward(x)
            while not is_read:  # it waits without a call that the guard would notice
                is_kept._flag = True
            return self.kept

    (ours, exact), x = twins(Caches(2, 8, 3)), torch.randn(1, 2, 7, 8, 9)
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(torch.no_grad()(ours), x)
        while not (is_kept.is_set() or first.done()):
            pass
        try:
            second = ours(x)
        finally:
            is_read.append(True)
    assert distance(second, exact(x.double())) < 1e-5 and torch.equal(first.result(), second)


@torch.no_grad()
def test_a_transformer_keeps_its_fast_path():
    class Tokens(nn.Module):
        def __init__(self):
            super().__init__()
            self.patches = nn.Conv3d(1, 16, 4, 4)
            self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 1)

        def forward(self, x):
            tokens = self.patches(x).flatten(2).transpose(1, 2)
            return self.encoder(tokens, src_key_padding_mask=torch.arange(8).expand(2, 8) > 5)

    stock, x = Tokens().eval(), torch.randn(2, 1, 8, 8, 8)
    with on_kernels():
        y = twins(stock)[0](x)
    assert not y[:, 6:].any() and distance(y, stock(x)) < 1e-5


@torch.no_grad()
def test_a_model_that_cannot_be_helped_is_not_watched_again(monkeypatch):
    monkeypatch.setattr("voxboost.ops.handover.ENABLED", True)
    watched = []
    model = voxboost.accelerate(
        Around(lambda y: watched.append(isinstance(session.state.watcher, session.Session)) or y)
    )
    for side in (4, 4, 4, 64, 64):
        model(torch.randn(1, 2, side, side, side))
    assert watched == [True, False, False, True, True]


def test_a_chain_deeper_than_pythons_stack():
    ours, exact = twins(nn.Sequential(*(nn.Sequential(nn.Conv3d(4, 4, 1), nn.ELU()) for _ in range(700))))
    x = torch.randn(1, 4, 3, 3, 3)
    with torch.no_grad():
        assert distance(ours(x), exact(x.double())) < 1e-5


@pytest.mark.parametrize("trains", [False, True])
def test_an_input_larger_than_its_result_is_read_at_once_and_not_copied(trains):
    class Narrowing(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.norm = nn.Conv3d(16, 4, 3), nn.InstanceNorm3d(4)

        def forward(self, x):
            y = self.layer(x)
            x.numpy()[...] = 0
            return self.norm(y)

    ours, exact = twins(Narrowing())
    x = torch.randn(1, 16, 8, 8, 8).contiguous(memory_format=torch.channels_last_3d)
    given, expected = x.clone(), exact(x.double())
    with torch.set_grad_enabled(trains), torch.profiler.profile(record_shapes=True) as profile:
        result = ours(given)
    assert distance(result, expected) < 1e-4
    assert not [each for each in profile.events() if each.key == "aten::clone" and each.input_shapes[0] == [*x.shape]]
