"""On Apple silicon, pure products of matrices are stock's. The machine is faked, so this tests only the rule."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from support import distance, twins, volume
from torch import nn

from voxboost.core import recorder
from voxboost.eager import tape
from voxboost.jit import machine
from voxboost.ops import handover


class Attending(nn.Module):
    def __init__(self, is_written_out):
        super().__init__()
        self.is_written_out = is_written_out

    def forward(self, x):
        return (x @ x.mT * 0.1).softmax(-1) @ x if self.is_written_out else F.scaled_dot_product_attention(x, x, x)


class Paired(nn.Bilinear):
    def forward(self, x):
        return super().forward(x, x)


PRODUCTS = {
    "linear": (lambda: nn.Sequential(nn.Linear(128, 256), nn.GELU()), lambda: torch.randn(2048, 128)),
    "attention": (lambda: Attending(False), lambda: torch.randn(1, 2, 512, 16)),
    "attention written out": (lambda: Attending(True), lambda: torch.randn(1, 2, 512, 16)),
    "bilinear": (lambda: Paired(32, 32, 16), lambda: torch.randn(64, 32)),
    "pointwise": (lambda: nn.Sequential(nn.Conv3d(64, 64, 1)), lambda: torch.randn(1, 64, 32, 32, 32)),
}
OTHERS = {
    "3×3×3": (lambda: nn.Sequential(nn.Conv3d(32, 32, 3)), lambda: torch.randn(1, 32, 32, 32, 32)),
    "pointwise, channels-last": (lambda: nn.Sequential(nn.Conv3d(64, 64, 1)), lambda: volume(1, 64, 32, 32, 32)),
}


@torch.no_grad()
def multiplies_on_a_kernel(case, is_apple, monkeypatch):
    monkeypatch.setattr(handover, "ENABLED", True)
    monkeypatch.setattr(handover, "_answers", {})
    tape.entries.clear()
    monkeypatch.setattr(machine.Machine, "is_apple_silicon", is_apple)
    monkeypatch.setattr(machine.Machine, "is_intel", False)
    (ours, exact), x = twins(case[0]()), case[1]()
    with recorder.recording() as steps:
        assert distance(ours(x), exact(x.double())) < 1e-5
    return any(step.kernels for step in steps if step.operator not in ("convert", "activate"))


@pytest.mark.parametrize("name", [*PRODUCTS, *OTHERS])
def test_only_pure_products_change_hands(name, monkeypatch):
    case = {**PRODUCTS, **OTHERS}[name]
    assert multiplies_on_a_kernel(case, False, monkeypatch)
    assert multiplies_on_a_kernel(case, True, monkeypatch) == (name in OTHERS)


@pytest.mark.parametrize(
    ("triple", "expected"),
    [
        ("arm64-apple-darwin24.1.0", True),
        ("aarch64-apple-darwin23.0.0", True),
        ("x86_64-apple-darwin23.0.0", False),
        ("aarch64-unknown-linux-gnu", False),  # a container on a Mac has no Accelerate
    ],
)
def test_it_is_known_by_its_triple(triple, expected):
    assert dataclasses.replace(machine.host(), triple=triple).is_apple_silicon == expected
