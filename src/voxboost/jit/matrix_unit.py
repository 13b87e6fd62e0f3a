"""Intel's matrix unit, AMX: eight registers of 16 × 64 bytes, and a product of bfloat16 pairs with float32 sums."""

from voxboost.jit.builder import Builder
from voxboost.jit.values import Index, Pointer

ROWS = 16  # of a register, and the 32-bit words in each
# As 32-bit words: the first palette, then 64 bytes in each register's rows, then 16 rows in each.
_CONFIGURATION = [1, 0, 0, 0, *[0x00400040] * 4, 0, 0, 0, 0, *[0x10101010] * 2, 0, 0]


class MatrixUnit:
    """Takes the unit for this thread, until `release`. Registers are named by number."""

    def __init__(self, k: Builder) -> None:
        self._k = k
        k.assembly("ldtilecfg ($0)", k.constants(_CONFIGURATION, "int32"))

    def release(self) -> None:
        self._k.assembly("tilerelease")

    def clear(self, register: int) -> None:
        self._k.assembly(f"tilezero %tmm{register}")

    def load(self, register: int, start: Pointer, row_stride: Index, is_streamed: bool = False) -> None:
        """What `is_streamed` does not displace other data from the first cache."""
        instruction = "tileloaddt1" if is_streamed else "tileloadd"
        self._k.assembly(f"{instruction} ($0,$1), %tmm{register}", start, 4 * row_stride)

    def store(self, register: int, start: Pointer, row_stride: Index) -> None:
        self._k.assembly(f"tilestored %tmm{register}, ($0,$1)", start, 4 * row_stride)

    def add_product(self, sums: int, left: int, right: int) -> None:
        self._k.assembly(f"tdpbf16ps %tmm{right}, %tmm{left}, %tmm{sums}")
