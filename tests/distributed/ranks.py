"""For `test_sharding.py`: `ranks.py FOLDER` runs every check on two, three and four ranks.

The ranks are forked, since importing torch and MONAI anew would take each longer than its checks do.
"""

import copy
import datetime
import importlib
import multiprocessing
import os
import random
import sys
import warnings

import nibabel
import numpy
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import torchscript
from support import distance
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.checkpoint import checkpoint

import voxboost
from voxboost.bench import networks
from voxboost.bench.studies import sharding_costs
from voxboost.core import recorder, torch_bindings, torch_scripts
from voxboost.distributed import halos, load, shard

MESHES = {
    2: [{"depth": 2}, {"width": 2}],
    3: [{"depth": 3}, {"height": 3}],
    4: [{"depth": 4}, {"height": 2, "width": 2}, {"batch": 2, "depth": 2}, {"depth": 2, "height": 1, "width": 2}],
}


def mesh_of(sizes):
    return init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def compare(model, x, mesh, tolerance):
    """Against one process in float64."""
    exact, whole = copy.deepcopy(model).double(), x.double().requires_grad_()
    try:
        expected = exact(whole * 1)
    except RuntimeError:  # a random geometry that does not fit
        with pytest.raises((RuntimeError, NotImplementedError)):
            shard(model, mesh)(load(x, mesh, x.dtype))
        return 0
    gradient = torch.randn(expected.shape, dtype=x.dtype)
    expected.backward(gradient.double())
    sharded, part = shard(model, mesh), load(x, mesh, x.dtype).requires_grad_()
    y = sharded(part * 1)
    y.full_tensor().backward(gradient)
    pairs = [
        (y.full_tensor(), expected),
        (part.grad.full_tensor(), whole.grad),
        *zip(model.buffers(), exact.buffers(), strict=True),
    ]
    pairs += [
        (a.grad, b.grad) for a, b in zip(sharded.parameters(), exact.parameters(), strict=True) if b.grad is not None
    ]
    with torch.no_grad():
        pairs.append((sharded.eval()(part * 1).full_tensor(), exact.eval()(whole * 1)))
    errors = [distance(mine, theirs, floor=1) for mine, theirs in pairs]
    assert max(errors) < tolerance, (model, x.shape, mesh, errors)
    return 1


def random_layer(rng, kind):
    def three(low, high):
        return [rng.randint(low, high) for _ in range(3)]

    kernel, groups = three(1, 4), rng.choice([1, 1, 2, 6])
    half = [rng.randint(0, size // 2) for size in kernel]
    if kind < 2:
        mode = rng.choice(["zeros", "zeros", "reflect", "replicate", "circular"])
        return nn.Conv3d(6, 6, kernel, three(1, 2), three(0, 2), three(1, 3), groups, padding_mode=mode)
    if kind == 2:
        stride = three(1, 3)
        return nn.ConvTranspose3d(
            6, 6, kernel, stride, half, [rng.randrange(each) for each in stride], groups, dilation=three(1, 2)
        )
    if kind == 3:
        return nn.MaxPool3d(kernel, three(1, 3), half, ceil_mode=rng.random() < 0.5)
    if kind == 4:
        return rng.choice(
            [
                nn.AvgPool3d([min(k, 3) for k in kernel], three(1, 3), half if max(kernel) < 4 else 0, True),
                nn.AdaptiveAvgPool3d(three(2, 5)),
            ]
        )
    if kind == 5:
        return rng.choice(
            [
                nn.Upsample(three(2, 25), mode="trilinear"),
                nn.Upsample(scale_factor=2),
                nn.ReplicationPad3d((0, 1, 2, 0, 1, 3)),
            ]
        )
    norm = rng.choice(
        [nn.BatchNorm3d(6), nn.InstanceNorm3d(6, affine=True, track_running_stats=True), nn.GroupNorm(2, 6)]
    )
    return nn.Sequential(
        norm, rng.choice([nn.Identity(), nn.PReLU(), nn.ELU(inplace=True), nn.GELU()]), nn.Conv3d(6, 2, 1)
    )


class Joined(nn.Conv3d):
    def forward(self, x):
        return torch.cat([super().forward(x), x[:, :1]], 1).mul_(2)


def operators(meshes):
    halos.LEAST_INTERIOR, compared = 1, 0
    for seed in range(*map(int, os.environ.get("VOXBOOST_TEST_SEEDS", "0:14").split(":"))):
        rng, mesh = random.Random(seed * 10 + dist.get_world_size()), meshes[seed % len(meshes)]
        x = torch.randn(rng.randint(1, 3), 6, *(rng.choice([3, 5, 9, 26]) for _ in range(3)))
        compared += compare(random_layer(rng, seed % 7), x, mesh, 1e-5)
    assert compared >= 8
    assert compare(Joined(6, 2, 1), torch.randn(1, 6, 5, 3, 3), meshes[0], 1e-5)  # in float32, for cat's kernel


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv3d(1, 4, 3, padding="same")
        self.gate = nn.Linear(4, 4)
        self.gain = nn.Parameter(torch.randn(16, 1, 1))

    def forward(self, x):
        first, second = (self.conv(x) * self.gain).chunk(2, 1)
        second = checkpoint(F.silu, F.instance_norm(second), use_reentrant=False)
        first = first * first.max(1, keepdim=True).values
        y = torch.cat([1 - second, first.softmax(1)], 1)
        return y * self.gate(F.adaptive_avg_pool3d(y, 1).flatten(1)).sigmoid()[..., None, None, None] + y[:, :1]


def whole_networks(meshes):
    from monai.networks import nets

    models = [
        networks.nnunet(3, (4, 6, 8, 8)),
        nets.UNet(3, 1, 2, (4, 6, 8), (2, 2), num_res_units=2, norm="batch"),
        nets.BasicUNet(features=(4,) * 6),
        nets.DynUNet(3, 1, 2, [3] * 3, [1, 2, 2], [2, 2], (4, 6, 8), res_block=True),
        nets.SegResNet(blocks_down=(1, 1, 1), blocks_up=(1, 1)),
        voxboost.accelerate(Gated()),
        nets.unet.CheckpointUNet(3, 1, 2, (4, 6, 8), (2, 2)),
    ]
    for number, model in enumerate(models):
        size = (17, 19, 33) if isinstance(model, nets.BasicUNet) else (16, 8, 24)
        assert compare(model.double(), torch.randn(2, 1, *size).double(), meshes[number % len(meshes)], 1e-9)


def refusals(meshes):
    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

    class Calls(nn.Module):
        def forward(self, x, function):
            return function(x)

    model, x = shard(Calls(), meshes[0]), load(torch.randn(1, 2, 8, 8, 8), meshes[0])
    for name, function in {
        "flatten": lambda x: x.flatten(2),
        "softmax along dimension 2": lambda x: x.softmax(2),
        "cumsum": lambda x: x.cumsum(2),
        "mean along": lambda x: x.mean(2),
        "max along dimension 2": lambda x: x.max(2, keepdim=True)[0],
        "equal": lambda x: torch.equal(x, x),
        "flip": lambda x: x.flip(2),
        "indexing": lambda x: x[:, :, 1:],
        "layer_norm": lambda x: F.layer_norm(x, x.shape[1:]),
        "cat along": lambda x: torch.cat([x, x], 2),
        "cat along dimension 6": lambda x: torch.cat([x, x], 6),
        "sum along": lambda x: x.sum((2, 3, 9)),
        "max_pool3d_with_indices": lambda x: F.max_pool3d(x, 2, return_indices=True),
        "numpy": lambda x: x.numpy(),
        "add_": lambda x: torch.zeros(x.shape).add_(x),
        "Custom": Custom.apply,
        "outside Python|TorchScript": torchscript.trace(lambda x: x.sum(2), torch.ones(1, 1, 1)),
    }.items():
        with pytest.raises((NotImplementedError, RuntimeError), match=name):
            model(x, function)

    def changed_later(x):
        x = x * 1
        activated = F.relu(normed := F.instance_norm(x))
        x.mul_(x)
        return normed + activated

    assert distance(model(x, changed_later).full_tensor(), changed_later(x.full_tensor())) < 1e-5
    with pytest.raises(NotImplementedError, match="create_graph"):
        torch.autograd.grad(model(x.requires_grad_(), F.instance_norm).to_local().sum(), x, create_graph=True)
    torch.manual_seed(dist.get_rank())
    dropped = (
        model(x, lambda x: F.dropout3d(torch.ones_like(torch.cat([x] * 9, 1))) * torch.rand(()))
        .full_tensor()
        .flatten(2)
    )
    assert (dropped == dropped[..., :1]).all() and 0 < dropped.mean() < 2
    with pytest.raises(ValueError, match="as a DTensor"):
        model(torch.ones(1, 2, 8, 8, 8), abs)
    with pytest.raises(ValueError, match="disagree on the input"):
        model(type(x).from_local(torch.ones(1, 2, 4 + dist.get_rank(), 8, 8), meshes[0], x.placements), abs)
    with pytest.raises(ValueError, match="disagree on the model"):
        shard(nn.Conv3d(1, 1 + dist.get_rank(), 1), meshes[0])


@torch.no_grad()
def exactness(meshes):
    class Marks(nn.Conv3d):
        def forward(self, x, read):
            return read(super().forward(x), x).float()

    def neighbours(y, x):
        return F.conv3d((x > 0).float(), torch.ones(16, 16, 3, 3, 3), padding=1).floor()

    x = torch.full((1, 16, 12, 12, 12), -1.0)
    x[..., 3:8, 3:8, 3:8].normal_()
    for read in (
        neighbours,
        lambda y, x: y == F.max_pool3d(y, 3, 1, 1),
        lambda y, x: (F.max_pool3d(y, 3, 1, 1) - y).sign(),
    ):
        sharded = shard(model := Marks(16, 16, 3, padding=1), meshes[0])
        if read is not neighbours:
            with pytest.warns(RuntimeWarning, match="in this one call"):
                sharded(load(x, meshes[0]), read)
        assert torch.equal(sharded(load(x, meshes[0]), read).full_tensor(), model(x, read))


def loading(meshes):
    volume, folder = torch.randn(2, 5, 3, 7), sys.argv[1]
    if dist.get_rank() == 0:
        numpy.save(f"{folder}/a.npy", volume.numpy().astype(">f4"))
        nibabel.Nifti1Image(volume.permute(1, 2, 3, 0).numpy(), numpy.eye(4)).to_filename(f"{folder}/a.nii.gz")
    dist.barrier()
    for mesh in meshes:
        for name in ("a.npy", "a.nii.gz"):
            assert torch.equal(load(f"{folder}/{name}", mesh).full_tensor(), volume[None])
    with pytest.raises(ValueError, match=r"cannot load|have a problem"):
        load(f"{folder}/{'a' if dist.get_rank() else 'missing'}.npy", meshes[0])
    for bad, cause in ((volume * 1j, "complex"), (volume.double() * 1e300, "too large"), (volume / 0, "infinite")):
        with pytest.raises(ValueError, match=f"{cause}|have a problem"):  # a rank whose part is empty only hears of it
            load(bad, meshes[0])


def costs(meshes):
    """The documented formula against what really goes to `isend`."""
    model, shape, sent, send = networks.nnunet(3, (4, 6, 8)), (1, 1, 48, 48, 16), [0], dist.batch_isend_irecv

    def counting(operations):
        sent[0] += sum(each.tensor.nbytes for each in operations if each.op is dist.isend)
        return send(operations)

    dist.batch_isend_irecv = counting
    for mesh, sizes in zip(meshes, MESHES[dist.get_world_size()], strict=True):
        if "batch" not in sizes:
            sent[0] = 0
            with torch.no_grad():
                shard(model, mesh)(load(torch.zeros(shape), mesh))
            dist.all_reduce(total := torch.tensor(sent))
            layers = sharding_costs.layers(
                copy.deepcopy(model), shape, [sizes.get(name, 1) for name in ("depth", "height", "width")]
            )
            assert total == sum(layer.halo_bytes for layer in layers) > 0


def one_dies(meshes):
    model = nn.Sequential(nn.Conv3d(1, 2, 3), nn.Conv3d(2, 2, 3))
    if dist.get_rank() == 1:
        model[0].register_forward_hook(lambda *_: os.kill(os.getpid(), 9))
    with pytest.raises(RuntimeError, match="rank 0 lost another rank"):
        shard(model, meshes[0])(load(torch.zeros(9, 9, 9), meshes[0]))


def run_rank(checks, rank, count):
    store, patience = f"file://{sys.argv[1]}/{checks[0].__name__}{count}", datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", store, patience, count, rank)
    meshes = [mesh_of(sizes) for sizes in MESHES[count]]
    for check in checks:
        torch.manual_seed(0)
        check(meshes)
    dist.destroy_process_group()


def on_an_unsupported_torch(meshes):
    torch_bindings.faults.append("something is missing")
    model = nn.Sequential(nn.Conv3d(2, 4, 3, padding=1), nn.BatchNorm3d(4), nn.ReLU())
    with pytest.warns(RuntimeWarning, match="something is missing"), recorder.recording() as steps:
        assert compare(model, torch.randn(1, 2, 8, 6, 6), meshes[0], 1e-4)
    assert not any(step.kernels for step in steps)


def statuses(checks, count):
    context = multiprocessing.get_context("fork")
    ranks = [context.Process(target=run_rank, args=(checks, rank, count), daemon=True) for rank in range(count)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join(300)
    return [rank.exitcode for rank in ranks]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch_scripts.let_monai_import()
    importlib.import_module("monai")
    torch.set_num_threads(1)  # before any work, since a pool of threads would not survive a fork
    for count in MESHES:
        assert statuses([operators, whole_networks, refusals, loading, costs], count) == [0] * count, (
            f"on {count} ranks"
        )
    assert statuses([exactness], 2) == [0, 0]
    assert statuses([on_an_unsupported_torch], 2) == [0, 0]
    assert statuses([one_dies], 2) == [0, -9]
