"""Lays alike terms side by side, and tells whether a loop over them would do much that they do not."""

import math
from collections.abc import Sequence
from typing import cast

from daskmap.compiler.rolling.likeness import is_numpy_array, spans_of, written_operands
from daskmap.program.op import Primitive
from daskmap.program.values import OpResult, Source, Value
from daskmap.program.walk import post_order

Column = tuple[Value, ...]
"""The values that stand at one place in each of the terms."""

_MAX_WASTE = 4
"""A loop may do so many times the work of its terms, and index a tensor of so many times what they take from it."""
_SMALL_BYTES = 1 << 26
"""So much may be copied on the client, and an input of this size is taken to be held and not streamed."""


def operand_columns(column: Column) -> list[Column]:
    """Return the columns of its operands. One that is a single value is not taken apart."""
    if len(set(column)) == 1:
        return []
    return list(zip(*map(written_operands, column), strict=True))


def is_wasteful(terms: Column) -> bool:
    """Return whether a loop over these terms would compute, read or copy far more than they do as they are written."""
    columns: set[Column] = set()
    for column, _ in post_order(terms, operand_columns, columns):
        columns.add(column)
    computed = [
        cast(Sequence[OpResult], each) for each in columns if isinstance(each[0], OpResult) and len(set(each)) > 1
    ]

    # A value that several terms share is made again at each of their trips.
    work_in_a_loop = sum(_work_of(column[0]) * len(column) for column in computed)
    work_as_written = sum(_work_of(column[0]) * len(set(column)) for column in computed)
    return (
        work_in_a_loop > _MAX_WASTE * work_as_written
        or any(_indexes_too_much(column) for column in computed if column[0].op.primitive is Primitive.SLICE)
        or sum(map(_stacked_bytes, columns)) > _SMALL_BYTES
    )


def _work_of(value: OpResult) -> float:
    return max(value.op.total_flops, value.op.points)


def _indexes_too_much(slices: Sequence[OpResult]) -> bool:
    """Return whether the slices, as they are written, need far less than the loop would hold or read for them."""
    starts = {tuple(span.start for span in spans_of(each)) for each in slices}
    if len(starts) == 1:
        return False
    sliced = slices[0].inputs[0]
    if isinstance(sliced, Source) and sliced.storage and sliced.nbytes > _SMALL_BYTES:
        return True  # If it streams, all of it is read at each trip.
    return math.prod(sliced.shape) > _MAX_WASTE * len(starts) * math.prod(slices[0].shape)


def _stacked_bytes(column: Column) -> int:
    identities = {each.identity for each in column if is_numpy_array(each)}
    return len(identities) * column[0].nbytes if len(identities) > 1 else 0
