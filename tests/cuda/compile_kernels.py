"""Compiles every launch for a GPU that is not here, and prints what came out. It needs its own process."""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from voxboost.core.fusion import Activation
from voxboost.core.geometry import Axis, Samples
from voxboost.cuda import bilinear, labels, launching, max_pooling, normalization, resampling

TYPES = {
    "float32": "fp32",
    "float16": "fp16",
    "bfloat16": "bf16",
    "float64": "fp64",
    "int16": "i16",
    "int32": "i32",
    "int64": "i64",
}
CUOBJDUMP = Path(triton.__file__).parent / "backends" / "nvidia" / "bin" / "cuobjdump"
found = []


def compile_launch(kernel, grid, device, arguments):
    """Specialises as a launch does: on None, on 1, and on multiples of 16."""
    signature, constants, hints = {}, {}, {}
    for place, parameter in enumerate(kernel.params):
        name, value = parameter.name, arguments[parameter.name]
        if parameter.is_constexpr or value is None or (type(value) is int and value == 1):
            signature[name], constants[name] = "constexpr", value
        elif isinstance(value, float):
            signature[name] = "fp32"
        else:
            is_tensor = isinstance(value, torch.Tensor)
            signature[name] = "*" + TYPES[str(value.dtype)[6:]] if is_tensor else "i32" if value < 2**31 else "i64"
            if is_tensor or value % 16 == 0:
                hints[place,] = [["tt.divisibility", 16]]
    compiled = triton.compile(
        ASTSource(kernel, signature, constants, hints), target=GPUTarget("cuda", int(sys.argv[1]), 32)
    )
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(compiled.asm["cubin"])
        usage = subprocess.run([CUOBJDUMP, "-res-usage", file.name], capture_output=True, text=True, check=True).stdout
    offsets = re.findall(r"tt\.addptr .*, (?:tensor<[\dx]+)?(i\d+)>? loc", compiled.asm["ttir"])
    found.append(
        {
            "kernel": f"{kernel.fn.__module__.rpartition('.')[2]}.{kernel.fn.__name__}",
            "case": case,
            "stack": int(re.search(r"STACK:(\d+)", usage)[1]),
            "vectorised": bool(re.search(r"ld\.global\S*\.(v4\.b32|v2\.b64)|cp\.async\.cg.*0x10", compiled.asm["ptx"])),
            "wide": str(arguments["INDEX"]) == "int64" and "i64" in offsets,
            "atomic": bool(re.search(r"\b(atom|red)\.", compiled.asm["ptx"])),
        }
    )


def exercise(dtype, side, kind):
    def empty(*shape):
        return torch.empty(shape, dtype=dtype, device="meta")

    x, vector = empty(1, side, side, side, 32).permute(0, 4, 1, 2, 3), empty(32)
    mean, variance = normalization.statistics(x, 8)
    norm = normalization.Norm(
        mean, variance, vector, vector, 8, 1e-5, Activation(kind, 0.1, vector if kind == "prelu" else None)
    )
    normalization.backward(x, normalization.apply(x, norm, dtype), norm, frozen=False)
    for axis in (Axis(side, side // 2, 2, 2, 0, 1), Axis(side, side, 5, 1, 2, 1)):
        passes = max_pooling.passes([axis] * 3)[:2]
        y, _, taps = max_pooling.pool(x, passes, with_taps=True, with_indices=axis.stride == 1)
        max_pooling.unpool(y, passes, taps)
    resampling.resample(x, resampling.Tables.of([[[(0, 0.5), (1, 0.5)]] * side] * 3, x.device), dtype)
    labels.label(x[0].permute(1, 2, 3, 0), [Samples.between(side, side)] * 3, regions=dtype == torch.float16)
    matrix = empty(64, side * 4)
    bilinear.contract(bilinear.outer(matrix, matrix, matrix), matrix, matrix)


launching.run = compile_launch
for case, dtype, side, kind in [  # noqa: B007
    ("float32", torch.float32, 64, "gelu"),
    ("float16", torch.float16, 64, "leaky_relu"),
    ("bfloat16", torch.bfloat16, 64, "prelu"),
    ("large", torch.float16, 512, "silu"),
]:
    exercise(dtype, side, kind)
print(json.dumps(found))
