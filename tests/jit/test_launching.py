import gc
import itertools
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import check, distance, on_kernels, python, thread_count, twins, volume
from torch import nn

import voxboost
from voxboost import functional
from voxboost.core import ledger
from voxboost.cpu import convolution, self_test
from voxboost.jit import compiler, machine
from voxboost.plan import threads
from voxboost.plan.kernel import Kernel
from voxboost.runtime import team


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere torch may not export its runtime")
def test_torchs_own_threads_are_used_and_counted_on_every_call(monkeypatch):
    start, counts = threads.openmp(), []
    monkeypatch.setattr(threads, "openmp", lambda: lambda *arguments: (counts.append(arguments[2]), start(*arguments)))
    x = volume(1, 16, 32, 32, 32)
    assert self_test.failure() is None
    counts.clear()
    for count in (3, 1, 5):
        with thread_count(count):
            functional.max_pool3d(x, 2)
    assert counts == [3, 5]


def test_own_thread_pool(monkeypatch):
    monkeypatch.setattr(threads, "openmp", lambda: None)
    with thread_count(4):
        check("conv3d", volume(1, 16, 20, 20, 20), torch.randn(16, 16, 3, 3, 3))
    assert team._own_pool.cache_info().currsize == 1


def test_several_python_threads_share_a_model():
    ours, exact = twins(nn.Sequential(nn.Conv3d(3, 20, 3), nn.InstanceNorm3d(20), nn.ELU(), nn.Conv3d(20, 20, 3)))
    inputs = [torch.randn(1, 3, 12 + i % 5, 14, 16) for i in range(24)]
    with ThreadPoolExecutor(6) as pool:
        outputs = list(pool.map(torch.no_grad()(ours), inputs))
    for x, y in zip(inputs, outputs, strict=True):
        assert y.is_contiguous() and distance(y, exact(x.double())) < 1e-5


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_loader_worker():
    ours, exact = twins(nn.Conv3d(8, 8, 3).requires_grad_(False))
    x = volume(1, 8, 24, 24, 24)
    ours(x)
    loader = torch.utils.data.DataLoader(
        [0], num_workers=1, collate_fn=lambda _: ours(x), multiprocessing_context="fork", timeout=60
    )
    assert distance(next(iter(loader)), exact(x.double())) < 1e-5


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_a_forked_child_runs_serially_whatever_torch_says():
    code = (
        "import os, torch; from voxboost.plan import threads; torch.set_num_threads(4)\n"
        "if os.fork() == 0: print(threads.count(), flush=True); os._exit(0)\n"
        "os.wait(); print(threads.count())"
    )
    assert python("-c", code).split() == ["1", "4"]


def test_a_thousand_new_sizes_compile_nothing_and_hold_no_more_memory(monkeypatch):
    model = nn.Sequential(
        *(nn.Conv3d(1, 8, 3, padding=1), nn.InstanceNorm3d(8), nn.LeakyReLU(), nn.Conv3d(8, 8, 3, padding=1)),
        *(nn.MaxPool3d(3, 2, 1), nn.AvgPool3d(1), nn.ConvTranspose3d(8, 8, 2, 2), nn.Conv3d(8, 2, 1)),
    )
    ours = voxboost.accelerate(model)
    sizes = list(itertools.product(range(31, 43), repeat=3))
    random.Random(0).shuffle(sizes)

    def run(sizes):
        for size in sizes:
            with torch.no_grad(), on_kernels():
                ours(torch.ones(1, 1, *size))
        gc.collect()

    # Entries differ in size, so what two large caches hold would vary by more than a leak.
    monkeypatch.setattr("voxboost.eager.tape._MOST_ENTRIES", 64)
    monkeypatch.setattr("voxboost.plan.cache._MOST_LAUNCHES", 200)
    run([(64, 48, 40)])
    monkeypatch.setattr(Kernel, "_load", lambda *_: pytest.fail("a new kernel was needed"))
    run(sizes[:1000])  # which fills the bounded caches of plans
    blocks = sys.getallocatedblocks()
    run(sizes[1000:])
    assert sys.getallocatedblocks() - blocks < len(sizes[1000:])


def test_new_sizes_compile_nothing_for_training(monkeypatch):
    ours = voxboost.accelerate(nn.Sequential(nn.Conv3d(16, 16, 3, padding=1), nn.Conv3d(16, 16, 3, 2, 1)))
    ours(volume(1, 16, 40, 40, 40).requires_grad_()).sum().backward()
    monkeypatch.setattr(Kernel, "_load", lambda *_: pytest.fail("a new kernel was needed"))
    for shape in [(2, 16, 33, 44, 52), (1, 16, 32, 32, 32), (1, 16, 35, 97, 33), (1, 16, 23, 24, 31)]:
        ours(volume(*shape).requires_grad_()).sum().backward()


@pytest.fixture
def fresh_self_test():
    for cached in (self_test.failure, ledger.warn_of_stock):
        cached.cache_clear()
    yield
    self_test.failure.cache_clear()


def wrong_answers(x, weight, geometry, *_, **__):
    return torch.ones(geometry.output_shape)


def unavailable(*_, **__):
    raise machine.KernelUnavailable("no executable memory")


@pytest.mark.parametrize(("broken", "reason"), [(wrong_answers, "wrong by"), (unavailable, "no executable memory")])
def test_a_failed_self_test_warns_once_and_uses_stock(broken, reason, monkeypatch, fresh_self_test):
    monkeypatch.setattr(convolution, "convolve", broken)
    ours, exact = twins(nn.Conv3d(2, 2, 3))
    x = torch.randn(1, 2, 5, 5, 5)
    with pytest.warns(RuntimeWarning, match=reason) as warnings:
        assert distance(ours(x), exact(x.double())) < 1e-6
        ours(x)
    assert len(warnings) == 1


def test_a_kernel_that_fails_to_build_uses_stock(monkeypatch):
    assert self_test.failure() is None
    monkeypatch.setattr(compiler, "Function", unavailable)
    x = volume(1, 97, 2, 2, 2)
    ledger.warn_of_stock.cache_clear()
    with pytest.warns(RuntimeWarning, match="no executable memory"):
        assert torch.equal(functional.max_pool3d(x, 2), x.amax((2, 3, 4), keepdim=True))
    layers = nn.Conv3d(97, 41, 3, padding=1), nn.GroupNorm(1, 41), nn.ELU(), nn.ConvTranspose3d(41, 43, 3, 2, 1, 1)
    ours, exact = twins(
        nn.Sequential(*layers, nn.Conv3d(43, 47, 3, 2, 1, padding_mode="reflect"), nn.BatchNorm3d(47)).eval()
    )
    with torch.no_grad():
        assert distance(ours(x), exact(x.double())) < 1e-5


def test_the_self_test_leaves_random_state_alone(fresh_self_test):
    before = torch.get_rng_state()
    assert self_test.failure() is None
    assert torch.equal(torch.get_rng_state(), before)


def test_an_unknown_instruction_set_is_named(monkeypatch):
    monkeypatch.setenv("VOXBOOST_ISA", "mmx")
    with pytest.raises(ValueError, match="VOXBOOST_ISA is 'mmx'"):
        machine.host.__wrapped__()


def test_importing_loads_nothing_heavy():
    code = "import sys, torch; before = set(sys.modules); import voxboost.functional; print(*set(sys.modules) - before)"
    loaded = python("-c", code).split()
    assert "voxboost.functional" in loaded
    assert not [name for name in loaded if name.startswith(("llvmlite", "torch._dynamo", "sympy", "rich"))]
