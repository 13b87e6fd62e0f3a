"""The machine table: what kernels need to know about a processor. Porting means adding a row."""

import functools
import os
from contextvars import ContextVar
from dataclasses import dataclass, replace

from voxboost.core.messages import KernelUnavailable
from voxboost.jit import resources

CACHE_LINE = 64
SHARED_CACHE_SHARES = 6  # weights or their gradients, which all threads share, may take this many threads' cache


@dataclass(frozen=True)
class InstructionSet:
    name: str
    lanes: int  # float32 values in a vector
    tile_rows: int  # the microkernel's register tile is tile_rows × tile_vectors
    tile_vectors: int
    block_bytes: int  # what a thread may stream through its share of the last-level cache
    level2_bytes: int
    required: tuple[str, ...]  # processor features
    baseline_cpu: str  # what to compile for when this set is forced on a wider processor
    # The intrinsic that multiplies pairs of 16-bit integers and adds each pair, where that outruns float32.
    # With VNNI, LLVM joins it to the addition that follows.
    pair_multiplier: str | None = None
    slows_on_denormals: bool = True
    prefetches_blocks: bool = True  # the next tiles, under the multiplication. It gains on AMD, and costs Intel 4%.
    uses_matrix_unit: bool = False  # AMX, for half precision
    streams_results: bool = False  # large ones are written past the caches. It costs AMD 10%.
    hoists_loads: bool = False  # LLVM would start so many steps' loads at once that a register tile spills


_MIB = 1 << 20
AVX512 = InstructionSet(
    "avx512", 16, 6, 2, 3 * _MIB, _MIB, ("avx512f", "avx512bw", "avx512dq", "avx512vl"), "skylake-avx512"
)
AVX512_VNNI = replace(
    AVX512,
    name="avx512vnni",
    required=(*AVX512.required, "avx512vnni"),
    baseline_cpu="cascadelake",
    pair_multiplier="x86.avx512.pmaddw.d.512",
)
AMX = replace(
    AVX512_VNNI,
    name="amx",
    required=(*AVX512_VNNI.required, "amx-tile", "amx-bf16"),
    baseline_cpu="sapphirerapids",
    uses_matrix_unit=True,
    prefetches_blocks=False,
    streams_results=True,
)
AVX2 = InstructionSet("avx2", 8, 6, 2, 3 * _MIB, _MIB // 2, ("avx2", "fma", "f16c"), "haswell", "x86.avx2.pmadd.wd")
SSE = InstructionSet("sse", 4, 6, 2, 2 * _MIB, _MIB // 4, ("sse4.2",), "nehalem", "x86.sse2.pmadd.wd")
NEON = InstructionSet("neon", 4, 6, 4, 3 * _MIB, _MIB, (), "generic", slows_on_denormals=False, hoists_loads=True)
_WIDEST_FIRST = {"x86_64": (AMX, AVX512_VNNI, AVX512, AVX2, SSE), "aarch64": (NEON,), "arm64": (NEON,)}


@dataclass(frozen=True)
class Machine:
    isa: InstructionSet
    triple: str
    cpu: str
    features: str = ""
    for_linker: bool = False  # its code goes into a library, and is not loaded here

    @property
    def converts_float16(self) -> bool:
        return self.isa.name != "sse"

    @property
    def has_matrix_unit(self) -> bool:
        return "+amx-bf16" in self.features

    @property
    def is_intel(self) -> bool:
        """False where an instruction set is forced, since the name is then not the processor's own."""
        return bool(self.features) and ("lake" in self.cpu or "rapids" in self.cpu)

    @property
    def is_apple_silicon(self) -> bool:
        """Under macOS, where PyTorch multiplies float32 matrices through Accelerate, and so on the matrix unit."""
        return self.triple.startswith(("arm64-apple-", "aarch64-apple-"))


@functools.cache
def host() -> Machine:
    """This processor, or with VOXBOOST_ISA any that has that instruction set, so that a cache can travel."""
    try:
        import llvmlite.binding as llvm

        features = llvm.get_host_cpu_features()
    except (ImportError, OSError) as error:
        raise KernelUnavailable(f"llvmlite does not load: {error}") from error
    except RuntimeError:  # LLVM cannot list features on some Arm systems, where NEON is a given
        features = llvm.FeatureMap()
    triple = llvm.get_process_triple()
    candidates = _WIDEST_FIRST.get(triple.split("-")[0], ())
    usable = {isa.name: isa for isa in candidates if all(features.get(name) for name in isa.required)}
    if AMX.name in usable and not resources.request_matrix_unit():
        del usable[AMX.name]
    if not usable:
        raise KernelUnavailable(f"no kernels for this processor ({triple})")
    widest = Machine(next(iter(usable.values())), triple, llvm.get_host_cpu_name(), features.flatten())
    if not (forced := os.environ.get("VOXBOOST_ISA", "").strip().lower()):
        return replace(widest, isa=replace(_with_own_caches(widest.isa), prefetches_blocks=not widest.is_intel))
    if forced not in usable:
        raise ValueError(f"VOXBOOST_ISA is {forced!r}, but this processor runs only: {', '.join(usable)}")
    return replace(widest, isa=usable[forced], cpu=usable[forced].baseline_cpu, features="")


chosen: ContextVar[Machine | None] = ContextVar("chosen", default=None)  # while a plan is made for another machine


def target() -> Machine:
    """The machine that launches are being planned for."""
    return chosen.get() or host()


def _with_own_caches(isa: InstructionSet) -> InstructionSet:
    """Within the range that blocks were tuned for. Shared data then never outgrows the last cache."""
    level2, level3 = (
        resources.cache_bytes(2) or isa.level2_bytes,
        resources.cache_bytes(3) or SHARED_CACHE_SHARES * isa.block_bytes,
    )
    share = min(max(level3 // SHARED_CACHE_SHARES, _MIB), isa.block_bytes)
    return replace(isa, level2_bytes=min(max(level2, _MIB // 4), 2 * _MIB), block_bytes=share)
