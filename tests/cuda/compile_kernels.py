"""Compiles every launch for a GPU that is not here, and prints what came out. It needs its own process."""

import functools
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import triton
from triton.runtime.jit import JITFunction

from voxboost.bench.studies import absent_gpu
from voxboost.core.geometry import Axis, Samples
from voxboost.cuda import bilinear, labels, max_pooling, normalization, resampling

CUOBJDUMP = Path(triton.__file__).parent / "backends" / "nvidia" / "bin" / "cuobjdump"
compiled, launches, through_triton = {}, [], JITFunction.run


def run(self, *args, **kwargs):
    kernel = through_triton(self, *args, **kwargs)
    compiled[f"{self.fn.__module__.rpartition('.')[2]}.{self.fn.__name__}", kernel.hash] = kernel, str(args[-1])
    return kernel


def note_launch(x, y, z, stream, binary, *arguments):
    numbers = [(each.dtype, each.shape) if torch.is_tensor(each) else each for each in arguments[4:]]
    launches.append((x, y, z, binary, numbers))


def describe(name, kernel, index):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(kernel.asm["cubin"])
        usage = subprocess.run([CUOBJDUMP, "-res-usage", file.name], capture_output=True, text=True, check=True).stdout
    offsets = re.findall(r"tt\.addptr .*, (?:tensor<[\dx]+)?(i\d+)>? loc", kernel.asm["ttir"])
    return {
        "kernel": name,
        "stack": int(re.search(r"STACK:(\d+)", usage)[1]),
        "vectorised": bool(re.search(r"ld\.global\S*\.(v4\.b32|v2\.b64)|cp\.async\.cg.*0x10", kernel.asm["ptx"])),
        "wide": index == "int64" and "i64" in offsets,
        "atomic": bool(re.search(r"\b(atom|red)\.", kernel.asm["ptx"])),
    }


def exercise(dtype, side, kind):
    def empty(*shape):
        return torch.empty(shape, dtype=dtype, device="meta")

    x, vector = empty(1, side, side, side, 32).permute(0, 4, 1, 2, 3), empty(32)
    norm, slopes = normalization.plan(x.shape, 8, 1e-5, kind, 0.1), vector if kind == "prelu" else None
    coefficients, wanted = (*norm.statistics(x), vector, vector, slopes), [True, True, True, kind == "prelu"]
    norm.backward(x, norm.apply(x, coefficients, dtype), coefficients, wanted, frozen=dtype == torch.bfloat16)
    whole = Axis(side, side, 1, 1, 0, 1)
    for axes in ((Axis(side, side // 2, 2, 2, 0, 1),) * 3, (whole, *[Axis(side, side, 5, 1, 2, 1)] * 2)):
        pooling = max_pooling.plan(1, 32, axes)
        y, _, taps = pooling.pool(x, with_taps=True, with_indices=axes[0] is whole)
        pooling.unpool(y, taps)
    resampling.resample(x, resampling.Tables.of([[[(0, 0.5), (1, 0.5)]] * side] * 3, x.device), dtype)
    labels.label(x[0].permute(1, 2, 3, 0), [Samples.between(side, side)] * 3, regions=dtype == torch.float16)
    matrix = empty(64, side * 4)
    bilinear.contract(bilinear.outer(matrix, matrix, matrix), matrix, matrix)


def launched(work):
    """What reached the driver, and the kernels that Triton itself was asked for."""
    launches.clear()
    compiled.clear()
    work()
    return list(launches), dict(compiled)


def check_unaligned_tensors_get_their_own_kernel():
    pooling, memory = max_pooling.plan(1, 32, (Axis(4, 2, 2, 2, 0, 1),) * 3), torch.empty(2049)
    binaries = []
    for start in (0, 1, 0, 1):
        x = memory[start : start + 2048].view(1, 4, 4, 4, 32).permute(0, 4, 1, 2, 3)
        binaries.append(launched(functools.partial(pooling.pool, x, False, False))[0][0][3])
    assert binaries[:2] == binaries[2:] and binaries[0] != binaries[1]


absent_gpu.install(int(sys.argv[1]), note_launch)
JITFunction.run, found = run, []
for case, *arguments in [
    ("float32", torch.float32, 64, "gelu"),
    ("float16", torch.float16, 64, "leaky_relu"),
    ("bfloat16", torch.bfloat16, 64, "prelu"),
    ("large", torch.float16, 512, "silu"),
]:
    first, kernels = launched(functools.partial(exercise, *arguments))
    assert launched(functools.partial(exercise, *arguments)) == (first, {}), "a direct launch must equal Triton's own"
    found += [{"case": case, **describe(name, *kernel)} for (name, _), kernel in kernels.items()]
check_unaligned_tensors_get_their_own_kernel()
print(json.dumps(found))
