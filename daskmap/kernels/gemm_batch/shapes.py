"""The shapes of a batch of matrices, and of the products of two batches. Nothing here takes Python time per matrix."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from daskmap.errors import check_limit
from daskmap.program.items import Ints, running_total

Transposes = tuple[bool, bool]

_TRAFFIC = 4
_PER_PRODUCT = 1000
"""What an element that is read or written costs, and what a product costs before any, in multiply-adds."""


@dataclass(frozen=True, repr=False)
class Shapes:
    raw: bytes
    """Of the table. Bytes compare at the speed of memory, and remember their hash."""

    @classmethod
    def of(cls, table: Ints) -> "Shapes":
        check_limit("matrices in one batch", len(table))
        check_limit("rows or columns in a matrix of a batch", int(table.max(initial=0)))
        check_limit("elements in one tensor", int(table[:, 0].astype(float) @ table[:, 1]))
        return cls(table.astype(np.int64, copy=False).tobytes())

    def __reduce__(self) -> tuple[Any, ...]:
        return Shapes, (self.raw,)

    def __len__(self) -> int:
        return len(self.raw) // 16

    def part(self, start: int, stop: int) -> "Shapes":
        return Shapes(self.raw[16 * start : 16 * stop])

    def at(self, number: int) -> tuple[int, ...]:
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
        return int(self.offsets[-1])

    @cached_property
    def places(self) -> dict[Any, Any]:
        """Kept for `matrices.Packed`, so that all batches of these shapes share them."""
        return {}

    def expect(self, given: "Shapes", name: str, why: str) -> None:
        if given.raw == self.raw:
            return
        if len(given) != len(self):
            raise ValueError(f"{name} has {len(given)} matrices, but {why} {len(self)}")
        n = int((given.table != self.table).any(axis=1).argmax())
        raise ValueError(f"{name}[{n}] has shape {given.at(n)}, but {why} shape {self.at(n)} there")


@dataclass(frozen=True)
class Pairs:
    """The operands of a batch of products, as they are stored."""

    a: Shapes
    b: Shapes
    transposes: Transposes = (False, False)

    def __reduce__(self) -> tuple[Any, ...]:
        return Pairs, (self.a, self.b, self.transposes)

    def __len__(self) -> int:
        return len(self.a)

    def checked(self) -> "Pairs":
        if len(self.a) != len(self.b):
            raise ValueError(f"As has {len(self.a)} matrices and Bs has {len(self.b)}; they are multiplied in pairs")
        rows = self.b.table[:, int(self.transposes[1])]
        if (differs := self.k != rows).any():
            n, notes = int(differs.argmax()), [", transposed," * each for each in self.transposes]
            raise ValueError(
                f"pair {n} does not match: As[{n}] of shape {self.a.at(n)}{notes[0]} has {self.k[n]} columns, "
                f"but Bs[{n}] of shape {self.b.at(n)}{notes[1]} has {rows[n]} rows"
            )
        return self

    def part(self, start: int, stop: int) -> "Pairs":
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
        return Shapes.of(np.column_stack([self.m, self.n]))

    def descriptors(self, itemsize: int) -> Ints:
        """For each product: m, n, k, and the byte at which its result starts."""
        return np.column_stack([self.m, self.n, self.k, self.results.offsets[:-1] * itemsize])


def work(m: Any, n: Any, k: Any) -> Any:
    """The time of each product, in multiply-adds. An empty result takes none."""
    area = m * (n * 1.0)
    return (area * (k + _TRAFFIC) + _TRAFFIC * (m + n * 1.0) * k + _PER_PRODUCT) * (area > 0)
