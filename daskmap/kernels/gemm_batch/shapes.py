"""Describes the shapes of a batch of matrices, and of the products of two batches, with no Python loop over them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from daskmap.errors import check_limit
from daskmap.program.items import Ints, running_total

Transposes = tuple[bool, bool]
"""Whether the matrices of A, and those of B, are transposed before they are multiplied."""

_ELEMENT_COST = 4
"""What it costs to read or write an element, in multiply-adds."""
_PRODUCT_COST = 1000
"""What a product costs whatever its size, in multiply-adds."""
_SHAPE_BYTES = 2 * 8


@dataclass(frozen=True, repr=False)
class Shapes:
    """The shape of each matrix of a batch."""

    raw: bytes
    """The contents of `table`. Bytes compare at the speed of memory, and remember their hash."""

    @classmethod
    def of(cls, table: Ints) -> "Shapes":
        """Return the shapes in a table with two columns. Raises `LimitExceeded` if the batch is too large."""
        check_limit("matrices in one batch", len(table))
        check_limit("rows or columns in a matrix of a batch", int(table.max(initial=0)))
        check_limit("elements in one tensor", int(table[:, 0].astype(float) @ table[:, 1]))
        return cls(table.astype(np.int64, copy=False).tobytes())

    def __reduce__(self) -> tuple[Any, ...]:
        return Shapes, (self.raw,)

    def __len__(self) -> int:
        return len(self.raw) // _SHAPE_BYTES

    def part(self, start: int, stop: int) -> "Shapes":
        """Return the shapes of the matrices from `start` up to `stop`."""
        return Shapes(self.raw[_SHAPE_BYTES * start : _SHAPE_BYTES * stop])

    def at(self, number: int) -> tuple[int, ...]:
        """Return the shape of one matrix."""
        return tuple(self.table[number].tolist())

    @cached_property
    def table(self) -> Ints:
        """The rows and columns of each matrix."""
        return np.frombuffer(self.raw, np.int64).reshape(-1, 2)

    @cached_property
    def offsets(self) -> Ints:
        """Where each matrix starts, and the last ends, if they lie end to end."""
        return running_total(self.table[:, 0] * self.table[:, 1])

    @cached_property
    def size(self) -> int:
        """The elements of all the matrices together."""
        return int(self.offsets[-1])

    @cached_property
    def places(self) -> dict[Any, Any]:
        """A cache of the tables that `PackedMatrices` gives to kernels, shared by all batches of these shapes."""
        return {}

    def expect(self, given: "Shapes", name: str, why: str) -> None:
        """Raise unless the operand `name` has these shapes. The message reads "..., but {why} shape (2, 3) there"."""
        if given.raw == self.raw:
            return
        if len(given) != len(self):
            raise ValueError(f"{name} has {len(given)} matrices, but {why} {len(self)}")
        differs = (given.table != self.table).any(axis=1)
        first = int(differs.argmax())
        raise ValueError(f"{name}[{first}] has shape {given.at(first)}, but {why} shape {self.at(first)} there")


@dataclass(frozen=True)
class Pairs:
    """The shapes of a batch's operands, as they are stored. After any transposes, a product is m × k by k × n."""

    a: Shapes
    b: Shapes
    transposes: Transposes = (False, False)

    def __reduce__(self) -> tuple[Any, ...]:
        return Pairs, (self.a, self.b, self.transposes)

    def __len__(self) -> int:
        return len(self.a)

    def validate(self) -> "Pairs":
        """Raise unless the matrices of each pair can be multiplied. Returns these pairs."""
        if len(self.a) != len(self.b):
            raise ValueError(f"As has {len(self.a)} matrices and Bs has {len(self.b)}; they are multiplied in pairs")
        b_rows = self.b.table[:, int(self.transposes[1])]
        differs = self.k != b_rows
        if differs.any():
            i = int(differs.argmax())
            a_note, b_note = (", transposed," if is_transposed else "" for is_transposed in self.transposes)
            raise ValueError(
                f"pair {i} does not match: As[{i}] of shape {self.a.at(i)}{a_note} has {self.k[i]} columns, "
                f"but Bs[{i}] of shape {self.b.at(i)}{b_note} has {b_rows[i]} rows"
            )
        return self

    def part(self, start: int, stop: int) -> "Pairs":
        """Return the pairs from `start` up to `stop`."""
        return Pairs(self.a.part(start, stop), self.b.part(start, stop), self.transposes)

    @property
    def m(self) -> Ints:
        return self.a.table[:, int(self.transposes[0])]

    @property
    def n(self) -> Ints:
        return self.b.table[:, 1 - self.transposes[1]]

    @property
    def k(self) -> Ints:
        return self.a.table[:, 1 - self.transposes[0]]

    @cached_property
    def results(self) -> Shapes:
        """The shapes of the products."""
        return Shapes.of(np.column_stack([self.m, self.n]))

    def descriptors(self, itemsize: int) -> Ints:
        """Return a table with a row for each product: m, n, k, and the byte at which its result starts."""
        return np.column_stack([self.m, self.n, self.k, self.results.offsets[:-1] * itemsize])


def estimate_work(m: Any, n: Any, k: Any) -> Any:
    """Return the time that each product takes, in multiply-adds. An empty result takes none."""
    n = n * 1.0  # Integers could overflow.
    area = m * n
    per_result_element = k + _ELEMENT_COST
    reading = _ELEMENT_COST * (m + n) * k
    return (area * per_result_element + reading + _PRODUCT_COST) * (area > 0)
