"""What `effort` buys. All of it is counts, never time, so the same question always gets the same answer."""

import math
from dataclasses import dataclass

FIRST_WIDTH = 32
"""The width of the first shortlists. The width of a list is how many candidates it has for a step."""
MAX_SHORT_STEPS = 30
"""A program of more steps is long. Their gaps add up until bounds prune little, and Z3 can prove little."""


@dataclass(frozen=True, slots=True)
class Effort:
    """Limits on the search. A short program gets a fixed amount of each kind of work, and a long one some per pair."""

    scale: float
    """The user's `effort`."""
    steps: int
    pairs: int
    """The number of pairs of steps whose costs depend on each other's mappings."""

    @property
    def is_long(self) -> bool:
        return self.steps > MAX_SHORT_STEPS

    def _table_width(self, entries_in_all: int, least_entries_each: int) -> float:
        """Return the side of a pair's square table, if all pairs share so many entries at an effort of 1."""
        entries_each = max(entries_in_all / max(self.pairs, 1), least_entries_each)
        return math.sqrt(self.scale * entries_each)

    @property
    def candidates(self) -> int:
        """How many candidates are kept for each step. The rest leave only their lower bound."""
        per_unit = 3072 if self.is_long else 8192
        return max(int(self.scale * per_unit), 2 * FIRST_WIDTH)

    @property
    def widest(self) -> int:
        """The greatest width of a shortlist."""
        if not self.pairs:
            return max(int(4096 * self.scale), FIRST_WIDTH)
        width = self._table_width(entries_in_all=1_500_000, least_entries_each=130_000)
        return max(int(width), FIRST_WIDTH)

    def widths(self, most_viable: int) -> list[int]:
        """Return the widths of shortlist to try in turn, if no step has more candidates that could be best."""
        if most_viable <= 2 * FIRST_WIDTH:
            return [self.widest]
        if not self.is_long:
            return [FIRST_WIDTH, self.widest]
        if most_viable <= 8 * self.widest:
            return [self.widest]
        # Lists that cannot be complete gain little from their last two thirds.
        return [max(self.widest // 3, FIRST_WIDTH)]

    def exact_width(self, devices: int) -> float:
        """Return the width of the lists that are costed on every device."""
        width = self._table_width(entries_in_all=10_000_000, least_entries_each=30_000)
        return width / math.sqrt(devices) if self.pairs else width * width / (16 * devices)

    @property
    def elimination_entries(self) -> float:
        """The most table entries that eliminating variables may take."""
        return self.scale * 500_000 * self.steps

    @property
    def solver_width(self) -> float:
        """The width of the lists that Z3 is given."""
        return self._table_width(entries_in_all=12_000, least_entries_each=0)

    @property
    def rlimit(self) -> int:
        """The limit on Z3's work, which Z3 keeps in 32 bits."""
        per_unit = 300_000 if self.is_long else 1_000_000
        return min(max(int(self.scale * per_unit), 1), 2**32 - 1)
