"""Other instruction sets, other systems, and kernels that must stay inside their buffers."""

import contextlib
import platform
import re
import signal
import struct
import subprocess
import sys
from pathlib import Path

import altered_machine
import libraries
import llvmlite.binding as llvm
import pytest
import torch
from forced_convolutions import Layer, forced
from support import HALF_PRECISION_KERNELS, only_plan, python, twins, volume
from torch import nn

from voxboost import functional
from voxboost.bench.studies import neon
from voxboost.core.geometry import Samples
from voxboost.core.settings import Settings
from voxboost.cpu import labels, layout
from voxboost.cpu.convolution import planewise, tile_products
from voxboost.eager import watching
from voxboost.jit import compiler, machine, matrix_unit, symbols
from voxboost.jit.builder import Builder
from voxboost.jit.machine import KernelUnavailable, Machine
from voxboost.jit.values import Pointer
from voxboost.plan import buffers, releasing
from voxboost.plan.kernel import Kernel
from voxboost.runtime import loop

PROPERTIES, BOXES, DEEP, FINISHING = (
    str(Path(__file__).parents[1] / "ops" / f"test_{name}.py")
    for name in ("properties", "boxes", "deep_layers", "finishing")
)
IS_X86 = platform.machine() in ("x86_64", "AMD64")
on_x86 = pytest.mark.skipif(not IS_X86, reason="needs an x86 processor")
HAS_AVX512 = machine.host().isa.lanes == machine.AVX512.lanes
with_avx512 = pytest.mark.skipif(not HAS_AVX512, reason="the first runs cover AVX2, if this processor has it")
without_avx512 = pytest.mark.skipif(HAS_AVX512, reason="the first runs cover these tiles")
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="guard pages use mprotect")

TARGETS = {
    "Arm Linux": Machine(machine.NEON, "aarch64-unknown-linux-gnu", "generic"),
    "Apple silicon": Machine(machine.NEON, "arm64-apple-darwin23.0.0", "apple-m1"),
    "Windows": Machine(machine.AVX2, "x86_64-pc-windows-msvc", "haswell"),
    "Windows with AVX-512": Machine(machine.AVX512, "x86_64-pc-windows-msvc", "skylake-avx512"),
    "Zen 4": Machine(machine.AVX512_VNNI, "x86_64-unknown-linux-gnu", "znver4"),
}
if IS_X86:  # elsewhere, llvmlite cannot load the parser that this target's inline assembly needs
    TARGETS["Sapphire Rapids"] = Machine(machine.AMX, "x86_64-unknown-linux-gnu", "sapphirerapids")


@on_linux
@pytest.mark.parametrize(
    ("options", "isa", "seeds"),
    [
        (["--guard=after"], "", "100:104"),
        (["--guard=before"], "", "108:111"),
        pytest.param(["--guard=after"], "avx2", "114:117", marks=with_avx512),
        pytest.param(["--guard=after"], "sse", "118:120", marks=on_x86),
        pytest.param(["--guard=after", "--tiles-of=AVX512"], "", "124:126", marks=without_avx512),
        (["--guard=after", "--tiles-of=NEON"], "", "128:130"),
    ],
)
def test_properties_hold_between_guard_pages(options, isa, seeds):
    assert " passed" in python("-m", "pytest", "-qx", *options, PROPERTIES, VOXBOOST_ISA=isa, VOXBOOST_TEST_SEEDS=seeds)


@on_linux
@pytest.mark.parametrize(
    "options",
    [
        ["--guard=after", BOXES, DEEP, FINISHING],
        ["--guard=before", BOXES, DEEP, "-k", "tiles or sizes or padding or stem or upsampling"],
    ],
    ids=["after", "before"],
)
def test_boxes_and_runs_of_tiles_stay_between_guard_pages(options):
    assert " passed" in python("-m", "pytest", "-qx", *options)


@on_linux
@pytest.mark.parametrize(("side", "offset"), [("after", 100), ("before", -1)])
def test_guard_pages_catch_a_stray_read(side, offset):
    address = f"guard_pages.guarded_bytes(100, {side!r})"
    code = f"import ctypes, guard_pages; kept = {address}; ctypes.string_at(kept.data_ptr() + {offset}, 1)"
    done = subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[1], capture_output=True)
    assert done.returncode == -signal.SIGSEGV


def exercise_every_kernel():
    functional.conv3d(torch.zeros(1, 1, 16, 16, 128), torch.zeros(2, 1, 3, 3, 3), stride=2)
    model = nn.Sequential(
        *(nn.Conv3d(3, 30, 3, padding=1), nn.InstanceNorm3d(30), nn.GELU()),
        *(nn.Conv3d(30, 30, 7, padding=3, groups=30), nn.PReLU(), nn.MaxPool3d(3, 2, 1)),
        *(nn.Conv3d(30, 320, 1), nn.ELU(), nn.Conv3d(320, 320, 3, padding=1), nn.SiLU()),
        *(nn.ConvTranspose3d(320, 5, 2, 2), nn.Upsample(scale_factor=2, mode="trilinear")),
    )
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        ours, _ = twins(model if dtype == torch.float32 else model[:6])
        x = volume(1, 3, 16, 16, 16).to(dtype)
        ours.to(dtype)(x).sum().backward()
        for outputs in (1, 20):
            tensors = [
                torch.randn(shape, dtype=dtype, requires_grad=True) for shape in [(9, 20), (9, 20), (outputs, 20, 20)]
            ]
            functional.bilinear(*tensors).sum().backward()
        with torch.no_grad():
            layout.convert(layout.convert(ours(x), True), False)
            exercise_fused_steps(volume(2, 20, 16, 16, 16).to(dtype))


@torch.no_grad()
def exercise_inference_kernels():
    def layers(x, weight):
        y = torch.conv3d(nn.functional.gelu(torch.conv3d(x, weight)), weight)
        tokens = (y * y.mean(1, keepdim=True).sqrt().sigmoid()).flatten(2).mT[..., :8]
        return torch.conv3d(y, weight).movedim(1, -1) * 1, (tokens @ tokens.mT).softmax(-1) @ tokens, y.softmax(1)

    for precision in ("float32", "half"):
        operands = volume(1, 64, 4, 4, 4), torch.ones(64, 64, 1, 1, 1)
        watching.call(layers, operands, {}, Settings(precision=precision))
    watching.call(torch.conv3d, (torch.ones(1, 8, 2, 16, 16), torch.ones(3, 8, 1, 1, 1)), {}, Settings())


def exercise_fused_steps(x):
    def block(x, weight):
        pending = nn.functional.leaky_relu(nn.functional.instance_norm(x), 0.1)
        y = nn.functional.instance_norm(nn.functional.conv3d(torch.cat([pending, x], 1), weight, padding=1) + x)
        return nn.functional.gelu(y + x)

    weight = torch.randn(20, 40, 3, 3, 3, dtype=x.dtype)
    watching.call(block, (x, weight), {}, Settings())
    with torch.enable_grad():
        watching.call(block, (x, weight.requires_grad_()), {}, Settings()).sum().backward()
    labels.label(torch.zeros(2, 2, 2, 21), [Samples.between(2, 3)] * 3, regions=x.dtype == torch.float16)


def exercise_kernels_of_larger_layers():
    on_matrix_unit = ["matrix unit"] if machine.host().isa.uses_matrix_unit else []
    for kernel in ("narrow", "taps", "planewise", *on_matrix_unit):
        layer = Layer((2 if kernel == "narrow" else 17,), 32, is_pending=True, has_residual=True, measures=True)
        with forced(kernel):
            layer.weight_gradient(layer.run(half=True))


def plan_for(monkeypatch, target):
    """With its real instructions, whatever this run emulates."""
    monkeypatch.setattr(machine, "host", lambda: target)
    monkeypatch.setattr(tile_products, "MatrixUnit", matrix_unit.MatrixUnit)


@pytest.mark.parametrize("name", TARGETS)
def test_every_kernel_compiles_without_unresolved_symbols(name, monkeypatch):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    launched = only_plan(monkeypatch)
    plan_for(monkeypatch, TARGETS[name])
    with fresh_plans():
        exercise_every_kernel()
        exercise_inference_kernels()
        exercise_kernels_of_larger_layers()
        libraries.through_the_graph(libraries.Function(lambda x: (x.flip(1).exp() @ x.mT).sum(2)), torch.ones(2, 3, 4))
        warped = [torch.zeros(shape, requires_grad=True) for shape in [(1, 2, 4, 4, 4), (1, 4, 4, 4, 3)]]
        watching.call(nn.functional.grid_sample, warped, {"align_corners": True}, Settings()).sum().backward()
        with torch.no_grad():
            watching.call(
                torch.conv3d, (volume(1, 40, 18, 18, 10), torch.randn(32, 40, 3, 3, 3)), {}, Settings(precision="half")
            )
        monkeypatch.setattr("voxboost.plan.threads.count", lambda: 64)
        functional.conv3d(
            volume(1, 256, 10, 10, 10), torch.randn(256, 256, 3, 3, 3, requires_grad=True)
        ).sum().backward()
    unused = set() if TARGETS[name].isa.pair_multiplier else HALF_PRECISION_KERNELS
    assert {kernel.name for kernel, _ in launched} == {kernel.name for kernel in set(all_kernels()) - unused}
    for kernel, spec in [*launched, (loop.replay, None), releasing.launch(buffers.empty((1,)))[:2]]:
        assert symbols.unresolved(kernel.compile(spec, TARGETS[name])) == []


def all_kernels():
    modules = [module for name, module in sys.modules.items() if name.startswith("voxboost.cpu")]
    return [value for module in modules for value in vars(module).values() if isinstance(value, Kernel)]


@contextlib.contextmanager
def fresh_plans():
    altered_machine.forget_plans()
    try:
        yield
    finally:
        altered_machine.forget_plans()


@Kernel
def _use_the_matrix_unit(k: Builder, spec: None, memory: Pointer) -> None:
    unit = matrix_unit.MatrixUnit(k)
    unit.add_product(sums=1, left=4, right=7)
    unit.release()


@on_x86
def test_the_matrix_unit_gets_its_operands_in_order():
    """Intel's manual writes the sums, the left factor and then the right one. This syntax is the reverse."""
    target = TARGETS["Sapphire Rapids"]
    assembly = compiler.assembly(_use_the_matrix_unit.ir(None, target), target)
    assert re.findall(r"tdpbf16ps\s+(.*)", assembly) == ["%tmm7, %tmm4, %tmm1"]
    # By the manual's encoding: ModRM holds the sums and the left factor, and VEX the complement of the right one.
    encoded = bytes([0xC4, 0xE2, (~7 & 15) << 3 | 0b10, 0x5C, 0b11 << 6 | 1 << 3 | 4])
    assert encoded in _use_the_matrix_unit.compile(None, target)


@on_x86
def test_the_matrix_unit_is_configured_with_eight_whole_registers():
    """As the manual lays it out: the palette, 15 zeros, each register's bytes in a row, and each one's rows."""
    configuration = struct.pack("<B15x8H16x8B8x", 1, *[64] * 8, *[16] * 8)
    assert configuration in _use_the_matrix_unit.compile(None, TARGETS["Sapphire Rapids"])


@on_x86
def test_a_box_is_multiplied_on_the_matrix_unit_and_streamed(monkeypatch):
    launched, target = only_plan(monkeypatch), TARGETS["Sapphire Rapids"]
    plan_for(monkeypatch, target)
    with forced("matrix unit"):
        Layer((16,), 32).run(half=True)
    (spec,) = (spec for kernel, spec in launched if kernel is planewise.convolve)
    assembly = compiler.assembly(planewise.convolve.ir(spec, target), target)
    products = re.findall(r"tdpbf16ps\s+%tmm(\d), %tmm(\d), %tmm(\d)", assembly)
    assert set(map("".join, products)) == {"640", "741", "652", "753"}
    assert set(re.findall(r"tileloaddt1\s.*%tmm(\d)", assembly)) == {"6", "7"}  # the weights
    assert all(name in assembly for name in ("ldtilecfg", "tilerelease", "vmovnt", "sfence"))


@pytest.mark.parametrize("name", TARGETS)
def test_code_with_an_unresolved_symbol_is_refused(name):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    ir = "declare void @helper()\ndefine void @kernel(ptr %frame) {\ncall void @helper()\nret void\n}"
    with pytest.raises(KernelUnavailable, match="helper"):
        compiler.compile_object(ir, TARGETS[name])


def test_no_inner_loop_of_an_arm_kernel_spills():
    (kernels,) = neon.loops_for(["neoverse-n1"]).values()
    assert {"convolution.dense.convolve", "convolution.dense_gradient.accumulate", "bilinear.contract"} <= set(kernels)
    assert [name for name, loops in kernels.items() if any(loop.spills for loop in loops)] == []
    assert neon.Loop(["str\tq0, [sp, #16]", "stp\tq0, q1, [sp]", "str\tq0, [x9]"]).spills == 2
    assert [neon.Loop(["stur\tq0, [x29, #-16]", *more]).spills for more in ([], ["add\tx29, x29, #16"])] == [1, 0]
