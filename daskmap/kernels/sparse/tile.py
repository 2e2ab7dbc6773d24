"""What the sparse kernels take. Each computes, for the entries `n` of each group `g`,

    out[g, ...] = sum of the product over the operands of array[positions[n], ...]

where an operand without positions has a row for each entry, and the other axes broadcast.
"""

from dataclasses import dataclass
from typing import NamedTuple

from daskmap.program.op import Array, DType

BLOCK = 1 << 17, 1 << 22
"""Elements of terms that are spelt out at a time, on a CPU and on a GPU."""


@dataclass(frozen=True, slots=True)
class Tile:
    """Some neighbouring groups. Its tables count from the start of the whole tensor."""

    entries: int
    ends: Array
    """For each group, the entries up to its end."""
    rows: Array | None
    """For each entry, its group. Only the coordinate kernel reads it."""
    first_row: int
    has_empty: bool

    @property
    def first_entry(self) -> Array:
        """A scalar on the device of `ends`."""
        return self.ends[-1] - self.entries


class Operand(NamedTuple):
    array: Array
    positions: Array | None = None


class Form(NamedTuple):
    """What a generated kernel is compiled for. Its arrays have three axes: rows, an outer one and a contiguous one."""

    dtype: DType
    table: DType
    """Of the ends or the rows."""
    positions: tuple[DType | None, ...]
    are_wide: tuple[bool, ...]
    """Whether each operand has the last axis, or else is broadcast along it."""

    @classmethod
    def of(cls, table: Array, operands: list[Operand], out: Array) -> "Form":
        positions = tuple(None if each.positions is None else each.positions.dtype for each in operands)
        return cls(out.dtype, table.dtype, positions, tuple(each.array.shape[2] > 1 for each in operands))
