import contextlib
import copy
import os
import runpy
from pathlib import Path

import pytest
import torch
import torchscript
from support import distance, last, on_kernels, python, twins
from torch import nn
from torch.utils.checkpoint import checkpoint, checkpoint_sequential, set_checkpoint_early_stop
from torch.utils.flop_counter import FlopCounterMode

import voxboost
from voxboost.bench import networks
from voxboost.core import recorder
from voxboost.ops import handover


def blocks(count=3):
    layers = [
        nn.Sequential(nn.Conv3d(8, 8, 3, padding=1), nn.InstanceNorm3d(8, affine=True), nn.SiLU()) for _ in range(count)
    ]
    return nn.Sequential(*layers, nn.Conv3d(8, 2, 1))


def gradients(model):
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters() if parameter.grad is not None])


def test_a_block_keeps_one_activation():
    def activations_kept(model):
        y = model(torch.randn(1, 8, 12, 12, 12))
        pending, addresses = [y.grad_fn], set()
        while pending:
            node = pending.pop()
            saved = [each for each in getattr(node, "saved_tensors", ()) if each is not None]
            addresses |= {each.data_ptr() for each in saved if each.untyped_storage().nbytes() >= 4 * 8 * 12**3}
            pending += [parent for parent, _ in node.next_functions if parent is not None]
        return len(addresses)

    assert [activations_kept(voxboost.accelerate(blocks(count))) for count in (2, 5)] == [1 + 2, 1 + 5]


def test_training_writes_no_norm_and_no_cat():
    model = voxboost.accelerate(networks.nnunet(3, (8, 16, 32)))
    with on_kernels() as steps:
        model(torch.randn(2, 1, 16, 16, 16)).square().mean().backward()
    launched = [name for step in steps for name, _ in step.kernels]
    assert not {"normalization.apply", "normalization.moments", "sources.combine"} & set(launched)
    assert sum("cat" in step.fused for step in steps) == 2


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(reentrant):
    ours, exact = twins(blocks())
    x = torch.randn(2, 8, 6, 7, 8, requires_grad=True)
    checkpoint_sequential(ours, 3, x, use_reentrant=reentrant).square().sum().backward()
    exact(x.double()).square().sum().backward()
    assert distance(gradients(ours), gradients(exact)) < 1e-5


class Checkpointed(nn.Module):
    def __init__(self, channels, reentrant):
        super().__init__()
        self.first, self.norm, self.second = nn.Conv3d(channels, 8, 3), nn.InstanceNorm3d(8), nn.Conv3d(8, 2, 3)
        self.reentrant = reentrant

    def block(self, x):
        return self.second(nn.functional.dropout(self.norm(self.first(x))))

    def forward(self, x):
        return checkpoint(self.block, x, use_reentrant=self.reentrant)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(
    ("channels", "layout"), [(1, torch.Tensor.contiguous), (3, torch.Tensor.contiguous), (3, last)]
)
def test_checkpointing_a_method_replays_its_dropout(channels, layout, reentrant):
    stock, x = Checkpointed(channels, reentrant), torch.randn(2, channels, 7, 8, 9)
    ours, _ = twins(stock)
    for model, given in ((ours, layout(x)), (stock, layout(x))):
        torch.manual_seed(1)
        model(given.detach().requires_grad_()).square().sum().backward()
    assert distance(gradients(ours), gradients(stock)) < 1e-5


def test_a_gradient_penalty_trains_as_stock_does():
    def losses(model, x):
        optimiser = torch.optim.SGD(model.parameters(), lr=1e-4)
        for _ in range(5):
            optimiser.zero_grad()
            (slope,) = torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)
            loss = (slope.flatten(1).norm(dim=1) - 1).square().mean()
            loss.backward()
            optimiser.step()
            yield loss.item()

    ours, exact = twins(blocks(2))
    x = torch.randn(2, 8, 6, 6, 6)
    expected = list(losses(exact, x.double()))
    assert list(losses(ours, x)) == pytest.approx(expected, rel=1e-4)
    assert expected[-1] < 0.9 * expected[0]


def test_a_training_step_repeats_bit_for_bit():
    model, x = voxboost.accelerate(networks.nnunet(3, (8, 16, 32))), torch.randn(2, 1, 32, 32, 32)
    runs = []
    for _ in range(3):
        model.zero_grad()
        with on_kernels():
            model(x).square().mean().backward()
        runs.append(gradients(model))
    assert torch.equal(runs[0], runs[1]) and torch.equal(runs[0], runs[2])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_gives_stocks_dtypes_and_no_larger_error(dtype):
    layers = [
        *(
            nn.Conv3d(8, 8, 3, padding=1),
            nn.BatchNorm3d(8),
            nn.PReLU(),
            nn.ConvTranspose3d(8, 8, 2, 2),
            nn.MaxPool3d(2),
        ),
        *(nn.Conv3d(8, 8, 1), nn.GroupNorm(2, 8), nn.Upsample(scale_factor=2), nn.AvgPool3d(2), nn.PReLU()),
        *(nn.InstanceNorm3d(8), nn.AdaptiveMaxPool3d(4), nn.Conv3d(8, 8, 1), nn.AdaptiveAvgPool3d(3)),
    ]
    stock, x = nn.Sequential(*layers), torch.randn(2, 8, 6, 6, 6)
    ours, exact = twins(stock)
    with torch.autocast("cpu", dtype):
        assert [ours[:n](x).dtype for n in range(1, 15)] == [stock[:n](x).dtype for n in range(1, 15)]
    stock = blocks()
    ours, exact = twins(stock)
    with torch.autocast("cpu", dtype), on_kernels():
        mine, theirs = ours(x), stock(x)
    expected = exact(x.double())
    for y in (mine, theirs, expected):
        y.float().square().mean().backward()
    assert distance(mine, expected) <= distance(theirs, expected)
    assert distance(gradients(ours), gradients(exact)) <= 1.2 * distance(gradients(stock), gradients(exact))


def one_rank(rank, store):
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    torch.manual_seed(0)
    handover.ENABLED = False
    model, x = blocks(2), torch.randn(2, 8, 6, 6, 6)
    whole = copy.deepcopy(model).double()
    whole(x.double()).square().mean().backward()
    parallel = nn.parallel.DistributedDataParallel(voxboost.accelerate(model))
    with on_kernels():
        parallel(x[rank : rank + 1]).square().mean().backward()
    os.write(1, f"{distance(gradients(model), gradients(whole))} ".encode())
    torch.distributed.destroy_process_group()


def test_distributed_data_parallel(tmp_path):
    distances = python(__file__, str(tmp_path / "store"), GLOO_SOCKET_IFNAME="lo").split()
    assert len(distances) == 2 and max(map(float, distances)) < 1e-5


def test_the_tissue_example_learns_as_stock_does():
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "train_tissue.py"))
    stock, ours = example["compare"](steps=25, patch=16, resolution=3).values()
    assert ours.losses[:5] == pytest.approx(stock.losses[:5], rel=1e-3)
    assert sum(ours.losses[-5:]) == pytest.approx(sum(stock.losses[-5:]), rel=0.03)
    assert sum(ours.losses[-5:]) < 0.7 * sum(ours.losses[:5])
    assert ours.dice == pytest.approx(stock.dice, abs=0.03)


class DoesNothing(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return function(*args, **(kwargs or {}))


class Squared(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Bilinear(8, 8, 3)

    def forward(self, x):
        return self.layer(x, x)


PARTS = {
    "modules": blocks,
    "TorchScript": lambda: torchscript.script(blocks()),
    "an export": lambda: torch.export.export(blocks(), (torch.randn(2, 8, 6, 7, 8),)).module(),
    "a bilinear layer": Squared,
}


@pytest.mark.parametrize("part", PARTS)
@pytest.mark.parametrize("mode", [DoesNothing, lambda: torch.device("cpu"), lambda: FlopCounterMode(display=False)])
def test_a_checkpoint_whose_first_run_alone_is_under_a_mode(part, mode):
    def gradient(model, mode):
        with mode(), set_checkpoint_early_stop(part != "TorchScript"):  # which stock cannot stop early
            y = checkpoint(model, leaf := x.detach().requires_grad_(), use_reentrant=False)
        y.square().sum().backward()
        return leaf.grad

    model, x = PARTS[part](), torch.randn(2, 8, 6, 7, 8)
    expected = gradient(model, contextlib.nullcontext)
    ours = voxboost.accelerate(model)
    assert distance(gradient(ours, mode), expected) < 1e-4
    with recorder.recording() as steps:
        assert distance(gradient(ours, contextlib.nullcontext), expected) < 1e-4
    assert any(not step.fallback for step in steps)


if __name__ == "__main__":
    import sys

    torch.multiprocessing.spawn(one_rank, (sys.argv[1],), nprocs=2)
