"""The tables in which the parts of the cost model give their figures."""

from dataclasses import dataclass

import numpy as np

from daskmap.mapping.space.grids import Floats
from daskmap.program.items import Ints


@dataclass(frozen=True, slots=True)
class Background:
    """What a gather or a stream could do in the background, while the step's kernels run."""

    seconds: Floats
    """The part of its time in which the device only waits for a link or for storage."""
    batches: Ints
    """In how many of the step's rounds it moves anything."""
    batch_bytes: Floats
    """The memory that one more batch takes."""


@dataclass(frozen=True, slots=True)
class CostTable:
    """A part of a step's cost, for each mapping of that step, or for each pair of mappings of two steps."""

    seconds: Floats
    memory: Floats
    """The bytes that it takes on the fullest device."""
    totals: dict[str, Floats]
    """What it adds to each field of `StepCost`. An exchange gives these only in tables of one entry."""
    host_bytes: Floats | float = 0.0
    """The bytes that pass through the memory of a GPU's host meanwhile."""
    background: Background | None = None
    """None if nothing of it can overlap. An exchange gives this only in tables that have memory."""

    def repeat(self, count: int) -> "CostTable":
        """Return a table of one entry as that of so many mappings, all of which cost the same."""
        totals = {name: np.repeat(total, count) for name, total in self.totals.items()}
        return CostTable(np.repeat(self.seconds, count), np.repeat(self.memory, count), totals, self.host_bytes)
