"""The interpreter beside TorchScript itself."""

import copy
import io
import warnings
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
import torchscript
from monai.data import MetaTensor
from monai.networks import nets
from support import distance, on_kernels, python
from torch import nn

import voxboost
from voxboost.bench import networks
from voxboost.core import recorder, torch_versions

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


def scan(depth=8):
    return torch.randn(2, 2, depth, 6, 10)


class Steered(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.doubles = nn.Conv3d(2, 8, 3), False

    def forward(self, x, extra: float = 0.0):
        y = self.conv(x)
        if self.doubles or x.shape[2] > 8:
            y = y * 2
        return {"logits": y + extra, "depth": [y.mean(2)]}


def test_it_follows_shapes_arguments_and_attributes():
    script = torchscript.script(Steered())
    ours = voxboost.accelerate(script)
    for depth, extra, doubles in [(8, 0.0, False), (9, 0.0, False), (8, 1, False), (8, 1.0, True)]:
        ours.doubles, x = doubles, scan(depth)
        with on_kernels():
            torch.testing.assert_close(ours(x, extra=extra), script(x, extra), atol=1e-5, rtol=1e-5)
    assert script.doubles


class ByInput(Steered):
    def forward(self, x):
        return self.conv(x) if bool(x.sum() > 0) else -self.conv(x)


class ByBuffer(Steered):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, x):
        self.calls.add_(1)
        return self.conv(x) * float(self.calls.item())


class ByData(Steered):
    def forward(self, x):
        y = self.conv(x)
        y.data.mul_(2)
        return y


class Loops(Steered):
    def forward(self, x):
        y, kept, turns = self.conv(x), [x[:, :1, 1:-1, 1:-1, 1:-1]], 0
        while turns < 10:
            turns += 3
            if turns % 2 == 0:
                continue
            y = F.relu(y - 0.1)
            kept.append(y)
            if len(kept) > 2:
                break
        kept += [y * (-7 // 2) + (-7 % 3)]
        kept.insert(0, kept.pop())
        kept[1] = kept[1] * 2
        return torch.cat(kept[::-1], 1)


class Aliases(Steered):
    def forward(self, x):
        y = self.conv(x)
        first, second = y[:, :4], y[:, 4:]
        holder = {"y": y}
        first.add_(second, alpha=3)
        y.view(-1)[::7] = 0
        holder["y"][:, 0] += 1
        return y.permute(0, 2, 3, 4, 1).contiguous().to(torch.float64).view(-1), list(holder.keys()), y.stride()


class Pair(NamedTuple):
    logits: torch.Tensor
    scale: float


class Resizes(Steered):
    def forward(self, x):
        y = F.interpolate(self.conv(x), size=x.shape[2:], mode="trilinear")
        y = F.interpolate(F.pad(y, [1, 0, 0, 1]), scale_factor=2.0)
        return Pair(torch.softmax(y, 1) + torch.ones(1, dtype=y.dtype, device=y.device), max(y.shape) / 4)


@pytest.mark.parametrize("kind", [ByInput, ByBuffer, ByData, Loops, Aliases, Resizes])
def test_control_flow_containers_and_side_effects_stay_on_kernels(kind):
    model = kind()
    stock, ours = torchscript.script(copy.deepcopy(model)), voxboost.accelerate(torchscript.script(model))
    for x in (scan().abs(), -scan().abs()):
        with recorder.recording() as steps:
            result = ours(x)
        assert [step.fallback for step in steps if step.operator in ("convolution", "whole model")] == [None]
        expected = stock(x)
        if kind is Aliases:
            assert result[1:] == expected[1:]
            result, expected = result[0], expected[0]
        assert getattr(result, "_fields", None) == getattr(expected, "_fields", None)
        torch.testing.assert_close(result, expected, atol=1e-5, rtol=1e-5)
    torch.testing.assert_close(ours.state_dict(), stock.state_dict())


class ByAttribute(Steered):
    def forward(self, x):
        self.doubles = not self.doubles
        return self.conv(x) * (2 if self.doubles else 1)


class ByList(Steered):
    def __init__(self):
        super().__init__()
        self.factors = [1.0]

    def forward(self, x):
        self.factors.append(2.0)
        return self.conv(x) * len(self.factors)


class Formats(Steered):
    def forward(self, x):
        return self.conv(x) * len(f"{x.size(0) / 1}")


class Sorts(Steered):
    def forward(self, x):
        sizes = [x.size(3), x.size(0)]
        sizes.sort()
        return self.conv(x) * sizes[0]


@pytest.mark.parametrize("kind", [ByAttribute, ByList, Formats, Sorts])
def test_what_only_torchscript_can_run_is_left_to_it_with_a_warning(kind):
    model = kind()
    stock, ours = torchscript.script(copy.deepcopy(model)), voxboost.accelerate(torchscript.script(model))
    for x in (scan(), scan()):
        with pytest.warns(
            RuntimeWarning, match="on PyTorch's own operators: (it changes|it formats|it uses aten::sort)"
        ):
            assert distance(ours(x), stock(x)) < 1e-6


@pytest.mark.parametrize(
    "body",
    [
        lambda conv, x: conv(x / 255.0),
        lambda conv, x: conv(x.float()) * ((x > 9) * 1.0).mean() + (x.max() + 1),
        lambda conv, x: conv(x.float())[:, :, : (x.shape[2] * 0.7).long()],
    ],
)
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_the_numbers_of_a_saved_trace_promote_nothing(body):
    class Traced(Steered):
        def forward(self, x):
            return body(self.conv, x)

    x, file = torch.randint(256, (1, 2, 90, 4, 4), dtype=torch.uint8), io.BytesIO()
    torchscript.save(torchscript.trace(Traced(), x, check_trace=False), file)
    script = torchscript.load(io.BytesIO(file.getvalue()))
    torch.testing.assert_close(voxboost.accelerate(script)(x), script(x), atol=1e-3, rtol=1e-4)


def test_errors_are_torchscripts():
    class Checks(Steered):
        def forward(self, x):
            if x.shape[2] != 8:
                raise ValueError(f"depth {x.shape[2]}")
            return self.conv(x)

    script = torchscript.script(Checks())
    ours = voxboost.accelerate(script)
    with pytest.raises(torch.jit.Error, match="ValueError: depth 9"):
        ours(scan(9))
    for arguments in [(), (scan(), 1), ("text",)]:
        with pytest.raises(RuntimeError, match="forward"):
            ours(*arguments)
    with on_kernels():
        assert type(ours(MetaTensor(scan()))) is type(script(MetaTensor(scan())))


NETWORKS = {
    "nnU-Net, traced": lambda x: torchscript.trace(networks.nnunet(3, (8, 16)).eval(), x),
    "SegResNet": lambda x: torchscript.script(nets.SegResNet(blocks_down=(1, 1), blocks_up=(1,)).eval()),
    "UNet, frozen": lambda x: torchscript.freeze(
        torchscript.script(nets.UNet(3, 1, 2, (8, 16), (2,), norm="batch").eval())
    ),
    "BasicUNet": lambda x: torchscript.script(nets.BasicUNet(features=(8,) * 6).eval()),
}


@pytest.mark.parametrize("name", NETWORKS)
@torch.no_grad()
def test_saved_networks_are_fused_as_modules_are(name):
    x, file = torch.randn(1, 1, 32, 32, 32), io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torchscript.save(NETWORKS[name](x), file)
    script = torchscript.load(io.BytesIO(file.getvalue()))
    with on_kernels() as steps:
        assert distance(voxboost.accelerate(script)(x), script(x)) < 1e-4
    assert sum(len(step.conversions) for step in steps) <= 2


@torch.no_grad()
def test_pooling_indices_keep_their_ties():
    class Indices(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = nn.Conv3d(32, 32, 3, bias=False)

        def forward(self, x):
            return F.max_pool3d(self.conv(x), 2, return_indices=True)[1]

    script, x = torchscript.script(Indices()), torch.zeros(1, 32, 18, 18, 18)
    x[:, :, 7, 7, 7] = 100
    assert torch.equal(voxboost.accelerate(script)(x), script(x))


def test_a_first_call_loads_no_tracer():
    code = """import sys, torch, torchscript, voxboost
voxboost.accelerate(torchscript.script(torch.nn.Conv3d(16, 16, 3)))(torch.ones(1, 16, 34, 34, 34))
print([name for name in ("torch._dynamo", "sympy") if name in sys.modules])"""
    allowed = ("[]", "['sympy']") if torch_versions.VERSION < (2, 13) else ("[]",)  # torch.utils.checkpoint imported it
    assert python("-c", code).strip() in allowed
