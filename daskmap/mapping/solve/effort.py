"""What `effort` buys. All of it is counts, never time, so the same question always gets the same answer."""

import math
from dataclasses import dataclass, replace

from daskmap.mapping.space.candidates import MAX_GRIDS

FIRST_WIDTH = 32
"""The width of the first shortlists. The width of a list is how many candidates it has for a step."""
MAX_SHORT_STEPS = 30
"""A program of more steps is long. Their gaps add up until bounds prune little, and Z3 can prove little."""
_MAX_THOROUGH_STEPS = 150
"""At an effort of 1, a longer program gets only as much work in all as one of this length, where that can be."""
_ROUGH_DIVISOR = 8
WIDE_GAP = 0.4
"""A gap above this is worth further work on the bound."""
_NODE_GRIDS_FACTOR = 8
_MAX_RLIMIT = 2**32 - 1


@dataclass(frozen=True, slots=True)
class Effort:
    """Limits on the search. A short program gets a fixed amount of each kind of work, and a long one some per pair."""

    scale: float
    """The user's `effort`."""
    steps: int
    pairs: int
    """The number of pairs of steps whose costs depend on each other's mappings."""
    is_rough: bool = False
    """Whether the search only serves to compare programs. It then proves no bound, and does without Z3."""
    is_move: bool = False
    """Whether the search is one move of the local search. That proves no bound either."""

    def roughly(self) -> "Effort":
        return replace(self, scale=self.scale / _ROUGH_DIVISOR, is_rough=True)

    def for_node_grids(self) -> "Effort":
        return replace(self, scale=self.scale * _NODE_GRIDS_FACTOR)

    def for_moves(self) -> "Effort":
        return replace(self, is_move=True)

    @property
    def is_long(self) -> bool:
        return self.steps > MAX_SHORT_STEPS

    @property
    def seeks_proof(self) -> bool:
        """Whether the search spends work on its lower bound, beyond what finding a plan takes."""
        return not (self.is_long or self.is_rough)

    @property
    def is_very_long(self) -> bool:
        """Whether the program is too long for the stages that take several calls of the cost model for each step."""
        return self.steps > _MAX_THOROUGH_STEPS * max(self.scale, 1)

    @property
    def _scale_per_step(self) -> float:
        return self.scale * min(_MAX_THOROUGH_STEPS / max(self.steps, 1), 1) ** 2

    def _table_width(self, entries_in_all: int, least_entries_each: int = 0) -> float:
        """Return the side of a pair's square table, if all pairs share so many entries at an effort of 1."""
        shared_entries = self.scale * entries_in_all / max(self.pairs, 1)
        return math.sqrt(max(shared_entries, self._scale_per_step * least_entries_each))

    # Candidates

    @property
    def candidates(self) -> int:
        """How many candidates are kept for each step. The rest leave only their lower bound."""
        per_unit = 3072 if self.is_long else 8192
        return max(int(self.scale * per_unit), 2 * FIRST_WIDTH)

    @property
    def listed_grids(self) -> int:
        """How many grids are listed for a step. Past that, the list keeps to round counts of nodes and devices."""
        return self.candidates if self.is_very_long else MAX_GRIDS

    @property
    def grids(self) -> int:
        """How many of a step's grids are listed with their variants, if memory is ample."""
        return self.candidates if self.is_long else 16 * self.candidates

    @property
    def grids_with_rounds(self) -> int:
        """The same if memory is short. Each grid then has some thirty variants."""
        per_unit = 64 if self.is_long else 1024
        return max(int(self.scale * per_unit), FIRST_WIDTH)

    # Shortlists

    @property
    def widest(self) -> int:
        """The greatest width of a shortlist."""
        if not self.pairs:
            return max(int(4096 * self.scale), FIRST_WIDTH)
        width = self._table_width(entries_in_all=1_500_000, least_entries_each=130_000)
        return max(int(width), FIRST_WIDTH)

    def widths(self, most_viable: float) -> list[int]:
        """Return the widths of shortlist to try in turn, if no step has more candidates that could be best."""
        if self.is_move:
            return [self.move_width]
        if most_viable <= 2 * FIRST_WIDTH or self.is_very_long:
            return [self.widest]
        if self.is_rough and not self.is_long:
            return [min(2 * FIRST_WIDTH, self.widest)]
        if not self.is_long:
            return [FIRST_WIDTH, self.widest]
        if most_viable <= 8 * self.widest:
            return [self.widest]
        # Lists that cannot be complete gain little from more width. The local search makes better use of the time.
        return [FIRST_WIDTH]

    def completes_lists(self, most_viable: float, seconds: float, bound: float) -> bool:
        """Return whether the gap that those widths leave is worth lists of all the candidates that could be best."""
        is_within_reach = self.widest < most_viable <= 5 * self.widest
        return self.seeks_proof and not self.is_move and is_within_reach and (1 + WIDE_GAP) * bound < seconds < math.inf

    @property
    def bound_width(self) -> int:
        """The width of the lists that serve only to narrow a wide gap."""
        return max(int(self._table_width(entries_in_all=16_000_000)), FIRST_WIDTH)

    @property
    def bound_entries(self) -> float:
        """The most entries of one table in a bound that leaves larger tables out."""
        return min(2 * self.bound_width**2, self.scale * 3_000_000)

    def exact_width(self, devices: int) -> float:
        """Return the width of the lists that are costed on every device."""
        if self.is_move:
            return self._table_width(entries_in_all=1_000_000) / math.sqrt(devices)
        width = self._table_width(entries_in_all=10_000_000, least_entries_each=30_000)
        return width / math.sqrt(devices) if self.pairs else width * width / (16 * devices)

    @property
    def elimination_entries(self) -> float:
        """The most table entries that eliminating variables may take."""
        return self._scale_per_step * (100_000 if self.is_move else 500_000) * self.steps

    @property
    def subgradient_steps(self) -> int:
        """How often the multipliers of memory are adjusted in one relaxation."""
        return 8 if self.is_move or self.is_rough or self.is_very_long else 30

    # Local search

    @property
    def move_width(self) -> int:
        """How many candidates a step has in one move."""
        width = self._table_width(entries_in_all=600_000)
        return int(min(max(width, 8), 3 * FIRST_WIDTH))

    @property
    def moves(self) -> int:
        """The most moves that the local search makes."""
        if self.is_rough:
            return 0 if self.is_long else 2
        return self._all_moves - self.moves_with_overlap if self.is_long else self._all_moves

    @property
    def further_moves_if_borrowing(self) -> int:
        """How many moves are added if steps may borrow factors. Each such move can open the way for the next."""
        return 1 if self.is_rough else math.ceil(7 * self.scale)

    @property
    def moves_with_overlap(self) -> int:
        """How many moves follow those, in which steps may overlap."""
        return 0 if self.is_rough else min(self._all_moves // 2, 2 if self.is_long else 4)

    @property
    def least_hideable_fraction(self) -> float:
        """Those moves are made if overlap could hide so much of the plan's time."""
        return 0.15 if self.is_long else 0.05

    @property
    def _all_moves(self) -> int:
        return round(self.scale * min(1000 / max(self.steps + self.pairs, 1), 9))

    # Z3

    @property
    def solver_width(self) -> float:
        """The width of the lists that Z3 is given."""
        return self._table_width(entries_in_all=12_000)

    @property
    def rlimit(self) -> int:
        """The limit on Z3's work, which Z3 keeps in 32 bits."""
        return min(max(int(self.scale * 1_000_000), 1), _MAX_RLIMIT)

    @property
    def windows(self) -> int:
        """How many windows of steps Z3 solves again, in one search or move."""
        return 0 if self.is_rough else math.ceil(3 * self.scale)

    @property
    def joint_windows(self) -> int:
        """How many windows of a finished plan Z3 solves with their order and their streams free too."""
        return 0 if self.is_very_long else round(self.scale * (1 if self.is_long else 2))

    @property
    def joint_rlimit(self) -> int:
        """The limit on Z3's work in each of those."""
        return min(3 * self.rlimit, _MAX_RLIMIT)
