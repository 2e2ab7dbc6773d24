"""What `effort` buys. All of it is counts, never time, so the same question always gets the same answer."""

import math
from dataclasses import dataclass

NARROW = 32
"""The width of the first shortlists."""
LONG = 30
"""With more steps, their gaps add up until bounds prune little, and Z3 can prove little."""


@dataclass(frozen=True, slots=True)
class Effort:
    """A short program gets a fixed amount of each kind of work; a long one, an amount for each pair of steps."""

    scale: float
    steps: int
    pairs: int

    @property
    def is_long(self) -> bool:
        return self.steps > LONG

    def _side(self, in_all: int, each: int) -> float:
        return math.sqrt(self.scale * max(in_all / max(self.pairs, 1), each))

    @property
    def candidates(self) -> int:
        """Kept for each step. The rest leave only their floor."""
        return max(int(self.scale * (3072 if self.is_long else 8192)), 2 * NARROW)

    @property
    def widest(self) -> int:
        """Of a shortlist."""
        return max(int(self._side(1_500_000, 130_000) if self.pairs else 4096 * self.scale), NARROW)

    def widths(self, longest: int) -> list[int]:
        """The shortlists to try in turn, if no step has more than `longest` candidates that could be best."""
        if longest <= 2 * NARROW:
            return [self.widest]
        if not self.is_long:
            return [NARROW, self.widest]
        # Lists that cannot be complete gain little from their last two thirds.
        return [self.widest if longest <= 8 * self.widest else max(self.widest // 3, NARROW)]

    def exact_width(self, devices: int) -> float:
        """Of the lists that are costed on every device."""
        side = self._side(10_000_000, 30_000)
        return side / math.sqrt(devices) if self.pairs else side * side / (16 * devices)

    @property
    def elimination_cells(self) -> float:
        return self.scale * 500_000 * self.steps

    @property
    def solver_width(self) -> float:
        return self._side(12_000, 0)

    @property
    def rlimit(self) -> int:
        """Z3 keeps it in 32 bits."""
        return min(max(int(self.scale * (300_000 if self.is_long else 1_000_000)), 1), 2**32 - 1)
