"""Sparse inputs: other libraries' arrays, whose values are read afresh at each run, and files."""

import weakref
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from daskmap.kernels.arrays import on_gpu
from daskmap.kernels.checks import numeric_dtype
from daskmap.kernels.checksum import checksum
from daskmap.kernels.transfer import to_device
from daskmap.ops.sparse.entries import Entries, Sorted
from daskmap.ops.sparse.product import Table, TableCache
from daskmap.program.box import Box, slices_of
from daskmap.program.op import Array
from daskmap.program.pattern import Order, Pattern
from daskmap.program.values import Origin, Source, View

_PARTS = ("data", "coords", "row", "col", "indices", "indptr", "offsets")
"""The attributes in which the formats keep their arrays."""


@dataclass(frozen=True, eq=False)
class Contents:
    """A sparse tensor as it was at one time. Nothing in it ever changes."""

    pattern: Pattern
    values: Array
    _sorted: dict[Order, Array] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.values.shape[:1] != (len(self.pattern),):
            raise ValueError(f"a sparse array has {len(self.pattern)} entries, and data of shape {self.values.shape}")

    def values_by(self, order: Order) -> Array:
        if order not in self._sorted:
            _, permutation = self.pattern.transposed(order)
            self._sorted[order] = self.values if permutation is None else self.values[permutation]
        return self._sorted[order]


class Frozen(Entries):
    def __init__(self, contents: Contents, name: str | None, table_cache: TableCache | None = None) -> None:
        values = contents.values
        super().__init__(contents.pattern.extents, values.shape[1:], values.dtype, len(values))
        self.contents, self.name, self._keeper = contents, name, table_cache

    def sorted(self, order: Order) -> Sorted:
        values = Table.of(self.contents.values_by(order), self.name or "values")
        return Sorted(self.contents.pattern.transposed(order)[0], View.of(values), self._keeper)


class Referred(Entries):
    """A SciPy, pydata or CuPy array."""

    def __init__(self, array: Any, name: str | None) -> None:
        self.array, self.name, contents = array, name, _last_like(array) or contents_of(array)
        super().__init__(contents.pattern.extents, (), contents.values.dtype, len(contents.values))

    @property
    def contents(self) -> Contents:
        contents = contents_of(self.array)
        if (contents.pattern.extents, contents.values.dtype) != (self.extents, self.dtype):
            raise ValueError(f"{self.name or 'a sparse array'} has changed its shape or dtype since asarray() took it")
        return contents

    def sorted(self, order: Order) -> Sorted:
        contents = self.contents
        values = SparseValues(contents.values.shape, self.dtype, self.name or "values", self, order, [contents])
        return Sorted(contents.pattern.transposed(order)[0], View.of(values))


@dataclass(frozen=True, eq=False, repr=False)
class SparseValues(Source):
    owner: Referred
    order: Order
    latest: list[Contents]
    """One, as of the last check."""

    origin = Origin.CLIENT

    @property
    def identity(self) -> Hashable:
        return id(self.owner.array), id(self.latest[0].pattern), self.order

    @property
    def is_on_gpu(self) -> bool:
        return on_gpu(getattr(self.owner.array, "data", None))

    def check(self) -> None:
        if not (contents := self.owner.contents).pattern.matches(self.latest[0].pattern):
            raise ValueError(
                f"the nonzeros of {self.owner.name or 'a sparse array'}, shape {self.owner.extents}, have moved since "
                "this expression was built. Only their values may change. Build the expression again."
            )
        self.latest[0] = contents

    def snapshot(self) -> Source:
        return Table.of(self.latest[0].values_by(self.order), self.name or "values")

    def read(self, box: Box) -> Array:
        return self.latest[0].values_by(self.order)[slices_of(box)]


class _Stamp(NamedTuple):
    outline: Hashable
    checksum: int


_known: dict[int, tuple[_Stamp, Contents]] = {}
"""For each live array, by its id: a stamp, and its contents with all their layouts."""


def _last_like(array: Any) -> Contents | None:
    """What it last held, if it cannot have more entries now, and only they can have changed. This reads none."""
    known = _known.get(id(array))
    return known[1] if known and known[0].outline == _outline(array) and len(known[1].values) == array.nnz else None


def contents_of(array: Any) -> Contents:
    stamp, known = _stamp(array), _known.get(id(array))
    if known and known[0] == stamp:
        return known[1]
    contents = read(array)
    if known is None:
        weakref.finalize(array, _known.pop, id(array), None)
    elif known[1].pattern.matches(contents.pattern):
        contents = replace(contents, pattern=known[1].pattern, _sorted={})
    _known[id(array)] = stamp, contents
    return contents


def _coordinates(array: Any) -> Any:
    # SciPy's conversion trusts these, and would crash.
    starts = to_device(getattr(array, "indptr", ()), gpu=False)
    if len(starts) and (np.diff(starts, prepend=0, append=len(array.indices)) < 0).any():
        raise ValueError("the sparse array is damaged: its indptr does not ascend within its indices")
    return array.asformat("coo")


def _outline(array: Any) -> Hashable:
    return array.shape, array.dtype, array.nnz, str(getattr(array, "fill_value", 0))


def _stamp(array: Any) -> _Stamp:
    is_in_arrays = getattr(getattr(array, "data", None), "dtype", np.dtype(object)).kind != "O"
    held = vars(array if is_in_arrays else _coordinates(array))
    parts = (held[name] for name in _PARTS if name in held)
    arrays = (each for part in parts for each in (part if isinstance(part, tuple) else [part]))
    return _Stamp(_outline(array), checksum(arrays))


def read(array: Any) -> Contents:
    if getattr(array, "fill_value", 0) != 0:
        raise ValueError(f"the sparse array's fill_value is {array.fill_value}, and daskmap takes absent entries for 0")
    dtype, shape = numeric_dtype(array.dtype, "the sparse array"), tuple(map(int, array.shape))
    listed = _coordinates(array)
    rows = listed.coords if hasattr(listed, "coords") else (listed.row, listed.col)
    coords = [to_device(row, gpu=False) for row in rows]
    values = to_device(listed.data, gpu=False).astype(dtype, copy=False)
    for axis, (row, extent) in enumerate(zip(coords, shape, strict=True)):
        if row.shape != values.shape or (len(row) and not 0 <= row.min() <= row.max() < extent):
            raise ValueError(
                f"the sparse array is damaged: its coordinates along axis {axis} do not suit shape {shape}"
            )
    signed = [row.astype(np.int64) if row.dtype.kind == "u" else row for row in coords]
    return Contents(*Pattern.of(signed, values, shape))
