"""What the sparse kernels take. Each computes, for the entries `n` of each group `g`,

    out[g, ...] = sum of the product over the operands of array[positions[n], ...]

where an operand without positions has a row for each entry, and the other axes broadcast.
"""

from dataclasses import dataclass
from typing import NamedTuple

from daskmap.program.op import Array, DType

MAX_TERM_ELEMENTS = (1 << 17, 1 << 22)
"""How many elements of terms are held in memory at a time before they are summed, on a CPU and on a GPU."""


@dataclass(frozen=True, slots=True)
class SparseTile:
    """Some neighbouring groups of entries. The numbers in its tables count from the start of the whole tensor."""

    entries: int
    """The number of entries in these groups."""
    ends: Array
    """For each group, the entries up to its end."""
    rows: Array | None
    """For each entry, its group. Only the coordinate kernel reads it."""
    first_row: int
    """The number of its first group."""
    has_empty: bool
    """Whether a group may have no entries."""

    @property
    def first_entry(self) -> Array:
        """The number of its first entry, as a scalar on the device of `ends`."""
        return self.ends[-1] - self.entries


class Operand(NamedTuple):
    """One factor of a sparse product."""

    array: Array
    positions: Array | None = None
    """The row that each entry picks. Without them, the array has a row for each entry."""

    def slice_entries(self, start: int, stop: int) -> "Operand":
        """Return the operand for that range of the entries, without a copy."""
        if self.positions is None:
            return Operand(self.array[start:stop])
        return Operand(self.array, self.positions[start:stop])


class SparseSignature(NamedTuple):
    """What a generated kernel is compiled for. Its arrays have three axes: rows, an outer one and a contiguous one."""

    dtype: DType
    table: DType
    """The dtype of the table that it reads: the ends or the rows."""
    positions: tuple[DType | None, ...]
    """The dtype of each operand's positions, if it has any."""
    are_wide: tuple[bool, ...]
    """Whether each operand has the last axis, or else is broadcast along it."""

    @classmethod
    def of(cls, table: Array, operands: list[Operand], out: Array) -> "SparseSignature":
        positions = tuple(None if each.positions is None else each.positions.dtype for each in operands)
        are_wide = tuple(each.array.shape[2] > 1 for each in operands)
        return cls(out.dtype, table.dtype, positions, are_wide)
