"""How a CUDA thread finds an element from its position in a nest of loops."""

from collections.abc import Iterable, Sequence

from daskmap.kernels.codegen import slots
from daskmap.kernels.codegen.cuda import Source

HUGE = 1 << 31
"""From this many positions on, they take 64 bits."""

_DIVISION = """
// Dividing by a multiplication and a shift (Granlund and Montgomery, 1994). The number is below 2^31.
struct __align__(8) Divisor { unsigned factor, shift; };
__device__ inline unsigned quotient(unsigned number, Divisor by) {
    return (__umulhi(number, by.factor) + number) >> by.shift;
}
"""


def loop_slots(loops: Iterable[tuple[int, Sequence[int]]]) -> bytes:
    """The arguments for the parameters that `Indexing` declares, from each loop's extent and strides."""
    return slots(number for extent, strides in loops for number in (extent, _divisor(extent), *strides))


def _divisor(extent: int) -> int:
    shift = (extent - 1).bit_length()
    factor = (1 << 32) * ((1 << shift) - extent) // extent + 1
    return factor | shift << 32


class Indexing:
    """Declares the extent of each loop, and each array's stride along it, as parameters of a kernel."""

    def __init__(self, code: Source, loops: int, arrays: int, is_huge: bool) -> None:
        self.type = "unsigned long long" if is_huge else "unsigned"
        """Of a position."""
        self.strides = [[f"stride{loop}_{array}" for array in range(arrays)] for loop in range(loops)]
        """A generator may replace those that it knows by numbers."""
        self._code, self._is_huge = code, is_huge
        code.declare(_DIVISION)
        for loop, strides in enumerate(self.strides):
            code.parameter("long long", f"extent{loop}")
            code.parameter("Divisor", f"divisor{loop}")
            for stride in strides:
                code.parameter("long long", stride)

    def count(self, loops: Sequence[int], name: str) -> str:
        """Names the number of positions in these loops."""
        return self._code.let(self.type, " * ".join(f"extent{loop}" for loop in loops) or "1", name)

    def split(self, position: str, loops: Sequence[int]) -> None:
        """Names the index of each of these loops at that position. The last loop runs fastest."""
        for loop in reversed(loops[1:]):
            outer = f"{position} / extent{loop}" if self._is_huge else f"quotient({position}, divisor{loop})"
            outer = self._code.let(self.type, outer, f"outside{loop}")
            self._code.let(self.type, f"{position} - {outer} * ({self.type})extent{loop}", f"i{loop}")
            position = outer
        if loops:
            self._code.let(self.type, position, f"i{loops[0]}")

    def moved(self, start: str, array: int, loops: Sequence[int]) -> str:
        """`start`, plus the array's offset at the indices that `split` has named."""
        strides = ((loop, self.strides[loop][array]) for loop in loops)
        return " + ".join([start, *(f"i{loop} * {stride}" for loop, stride in strides if stride != "0")])
