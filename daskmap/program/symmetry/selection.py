"""Which elements of one symmetric tensor make up another."""

from dataclasses import dataclass

import numpy as np

from daskmap.program.items import Ints
from daskmap.program.symmetry.banding import PADDING
from daskmap.program.symmetry.structure import BlockStructure
from daskmap.program.symmetry.tables import expand


@dataclass(frozen=True)
class Selection:
    """Two structures of one rank, and the source's position for each of the target's along each axis."""

    source: BlockStructure
    target: BlockStructure
    lists: tuple[bytes | None, ...]
    """The bytes of those positions, or None where they stay as they are. A position of -1 gives zeros."""

    @classmethod
    def of(
        cls, source: BlockStructure, target: BlockStructure, positions: dict[int, Ints] | None = None
    ) -> "Selection":
        """`positions` has those of the axes along which they change."""
        lists = {axis: each.astype(np.int64).tobytes() for axis, each in (positions or {}).items()}
        return cls(source, target, tuple(map(lists.get, range(source.rank))))

    def picks(self, axis: int, positions: Ints) -> Ints:
        """Return the source's positions for these of the target."""
        listed = self.lists[axis]
        return positions if listed is None else np.frombuffer(listed, np.int64)[positions]

    def target_places(self, axis: int, phases: range) -> Ints:
        """Return four rows, with the phase, the band, the slot and the position of all that these phases hold."""
        banding = self.target.bandings[axis]
        bands, slots = expand(banding.lengths)
        positions = banding.positions[phases.start : phases.stop]
        rows, columns = np.nonzero(positions != PADDING)
        return np.array([rows + phases.start, bands[columns], slots[columns], positions[rows, columns]])
