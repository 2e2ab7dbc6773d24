"""Writes the CUDA C by which a thread finds an element from its position in a nest of loops."""

from collections.abc import Iterable, Sequence

from daskmap.kernels.codegen import slots
from daskmap.kernels.codegen.cuda import CudaSource

HUGE = 1 << 31
"""Loops with this many positions or more count them in 64 bits."""

_DIVISION = """
// Dividing by a multiplication and a shift (Granlund and Montgomery, 1994). The number is below 2^31.
struct __align__(8) Divisor { unsigned factor, shift; };
__device__ inline unsigned quotient(unsigned number, Divisor by) {
    return (__umulhi(number, by.factor) + number) >> by.shift;
}
"""


def loop_slots(loops: Iterable[tuple[int, Sequence[int]]]) -> bytes:
    """Pack the arguments for the parameters that `Indexing` declares, from each loop's extent and strides."""
    return b"".join(slots([extent, _divisor(extent), *strides]) for extent, strides in loops)


def _divisor(extent: int) -> int:
    """Return the slot that holds the `Divisor` for dividing by `extent`."""
    shift = (extent - 1).bit_length()
    factor = (1 << 32) * ((1 << shift) - extent) // extent + 1
    return factor | shift << 32


class Indexing:
    """Declares the extent of each loop, and each array's stride along it, as parameters of a kernel."""

    def __init__(self, code: CudaSource, loops: int, arrays: int, is_huge: bool) -> None:
        self.type = "unsigned long long" if is_huge else "unsigned"
        """The C type of a position."""
        self.strides = [[f"stride{loop}_{array}" for array in range(arrays)] for loop in range(loops)]
        """The name of each stride, by loop and then by array. A generator may replace those it knows by literals."""
        self._code = code
        self._is_huge = is_huge
        code.declare(_DIVISION)
        for loop, strides in enumerate(self.strides):
            code.parameter("long long", f"extent{loop}")
            code.parameter("Divisor", f"divisor{loop}")
            for stride in strides:
                code.parameter("long long", stride)

    def count(self, loops: Sequence[int], name: str) -> str:
        """Define `name` as the number of positions in these loops."""
        product = " * ".join(f"extent{loop}" for loop in loops)
        return self._code.let(self.type, product or "1", name)

    def split(self, position: str, loops: Sequence[int]) -> None:
        """Define `i0`, `i1`, ... as the index of each of these loops at that position. The last loop runs fastest."""
        for loop in reversed(loops[1:]):
            quotient = f"{position} / extent{loop}" if self._is_huge else f"quotient({position}, divisor{loop})"
            outer = self._code.let(self.type, quotient, f"outside{loop}")
            self._code.let(self.type, f"{position} - {outer} * ({self.type})extent{loop}", f"i{loop}")
            position = outer
        if loops:
            self._code.let(self.type, position, f"i{loops[0]}")

    def add_offset(self, start: str, array: int, loops: Sequence[int]) -> str:
        """Return the C expression for `start` plus the array's offset at the indices that `split` has defined."""
        terms = [start]
        for loop in loops:
            stride = self.strides[loop][array]
            if stride != "0":
                terms.append(f"i{loop} * {stride}")
        return " + ".join(terms)
