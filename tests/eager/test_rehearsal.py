"""Compiling ahead, each time in a new process with an empty cache."""

import pytest
from support import python

PRELUDE = """
import torch, torchscript, voxboost
from torch import nn
from voxboost.cpu import self_test
from voxboost.jit import kernel
torch.set_num_threads(2), torch.set_grad_enabled(False), self_test.failure()
waits, compile_now = [], kernel.Kernel.compile
kernel.Kernel.compile = lambda *arguments: waits.append(1) or compile_now(*arguments)
def layers():
    return nn.Sequential(nn.ReLU(inplace=True), nn.Conv3d(8, 16, 3), nn.InstanceNorm3d(16), nn.Conv3d(16, 16, 3)).eval()
x = torch.randn(1, 8, 40, 40, 40)
"""


@pytest.mark.parametrize("has_hook", [False, True])
def test_library_layers_are_compiled_ahead_unless_a_second_call_would_show(has_hook, tmp_path):
    code = f"""{PRELUDE}
model, calls = layers(), []
expected, state = model(x.clone()), torch.get_rng_state()
if {has_hook}:
    model[1].register_forward_hook(lambda *_: calls.append(1))
assert torch.allclose(voxboost.accelerate(model)(x), expected, atol=1e-4) and torch.equal(state, torch.get_rng_state())
print(bool(waits), len(calls))"""
    assert python("-c", code, VOXBOOST_CACHE_DIR=str(tmp_path)).split() == [str(has_hook), str(int(has_hook))]


def test_a_script_that_loops_on_values_is_not_rehearsed(tmp_path):
    (tmp_path / "model.py").write_text(f"""{PRELUDE}
class Doubles(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = layers()
    def forward(self, x):
        y = self.layers(x).abs()
        while not y.mean() > 9:
            y = y * 2
        return y
voxboost.accelerate(torchscript.script(Doubles()))(x)
assert waits
""")
    python(str(tmp_path / "model.py"), VOXBOOST_CACHE_DIR=str(tmp_path))


def test_torchscript_is_rehearsed_on_copies(tmp_path):
    (tmp_path / "model.py").write_text(f"""{PRELUDE}
class Counts(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.calls = layers(), torch.zeros(1)
    def forward(self, x):
        return self.layers(x.mul_(2)) + self.calls.add_(1) + torch.rand(1)
script, before = torchscript.script(Counts()), x.clone()
torch.manual_seed(0)
y = voxboost.accelerate(script)(x)
assert script.calls == 1 and not waits
script.calls.zero_(), torch.manual_seed(0)
assert torch.allclose(y, script(before), atol=1e-4) and torch.equal(x, before)
""")
    python(str(tmp_path / "model.py"), VOXBOOST_CACHE_DIR=str(tmp_path / "model.py" / "unwritable"))
