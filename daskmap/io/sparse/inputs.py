"""Sparse inputs: other libraries' arrays, whose values are read afresh at each run, and files.

Coordinates are sorted once for each order of axes, and kept as long as the array lives. The array is checksummed when
an expression is built and when it is run, and sorted again if it has changed. A `SparseArray` is copied.
"""

import weakref
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from daskmap.kernels.arrays import on_gpu
from daskmap.kernels.checks import numeric_dtype
from daskmap.kernels.checksum import checksum
from daskmap.kernels.transfer import to_device
from daskmap.ops.sparse.entries import Entries, SortedEntries
from daskmap.ops.sparse.product import Table, TableCache
from daskmap.program.box import Box, slices_of
from daskmap.program.op import Array
from daskmap.program.pattern import Order, Pattern
from daskmap.program.values import Origin, Source, View

_ARRAY_ATTRIBUTES = ("data", "coords", "row", "col", "indices", "indptr", "offsets")
"""The attributes in which the formats keep their arrays."""


@dataclass(frozen=True, eq=False)
class SparseContents:
    """A sparse tensor as it was at one time. Nothing in it ever changes."""

    pattern: Pattern
    values: Array
    _sorted: dict[Order, Array] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.values.shape[:1] != (len(self.pattern),):
            raise ValueError(f"a sparse array has {len(self.pattern)} entries, and data of shape {self.values.shape}")

    def values_by(self, order: Order) -> Array:
        """Return the values, with the entries sorted by the axes in `order`."""
        if order not in self._sorted:
            _, permutation = self.pattern.transpose(order)
            self._sorted[order] = self.values if permutation is None else self.values[permutation]
        return self._sorted[order]


class FrozenEntries(Entries):
    """Entries that can no longer change, such as those that were read from a file."""

    def __init__(self, contents: SparseContents, name: str | None, table_cache: TableCache | None = None) -> None:
        values = contents.values
        super().__init__(contents.pattern.extents, values.shape[1:], values.dtype, len(values))
        self.contents = contents
        self.name = name
        self._table_cache = table_cache

    def sort(self, order: Order) -> SortedEntries:
        values = Table.of(self.contents.values_by(order), self.name or "values")
        pattern, _ = self.contents.pattern.transpose(order)
        return SortedEntries(pattern, View.of(values), self._table_cache)


class ReferencedEntries(Entries):
    """The entries of a SciPy, pydata or CuPy array, which the user may still change."""

    def __init__(self, array: Any, name: str | None) -> None:
        self.array = array
        self.name = name
        contents = _last_contents_if_alike(array) or _current_contents(array)
        super().__init__(contents.pattern.extents, (), contents.values.dtype, len(contents.values))

    @property
    def contents(self) -> SparseContents:
        contents = _current_contents(self.array)
        if (contents.pattern.extents, contents.values.dtype) != (self.extents, self.dtype):
            raise ValueError(f"{self.name or 'a sparse array'} has changed its shape or dtype since asarray() took it")
        return contents

    def sort(self, order: Order) -> SortedEntries:
        contents = self.contents
        name = self.name or "values"
        values = SparseValues(contents.values.shape, self.dtype, name, self, order, [contents])
        pattern, _ = contents.pattern.transpose(order)
        return SortedEntries(pattern, View.of(values))


@dataclass(frozen=True, eq=False, repr=False)
class SparseValues(Source):
    """The values of another library's sparse array, in one order. They are read afresh at each run."""

    owner: ReferencedEntries
    order: Order
    latest: list[SparseContents]
    """A list of one item: the array's contents at the last check."""

    origin = Origin.CLIENT

    @property
    def identity(self) -> Hashable:
        return id(self.owner.array), id(self.latest[0].pattern), self.order

    @property
    def is_on_gpu(self) -> bool:
        return on_gpu(getattr(self.owner.array, "data", None))

    def check(self) -> None:
        contents = self.owner.contents
        if not contents.pattern.matches(self.latest[0].pattern):
            raise ValueError(
                f"the nonzeros of {self.owner.name or 'a sparse array'}, shape {self.owner.extents}, have moved since "
                "this expression was built. Only their values may change. Build the expression again."
            )
        self.latest[0] = contents

    def snapshot(self) -> Source:
        return Table.of(self.latest[0].values_by(self.order), self.name or "values")

    def stamp(self) -> Hashable:
        self.check()
        return checksum([self.latest[0].values])

    def read(self, box: Box) -> Array:
        return self.latest[0].values_by(self.order)[slices_of(box)]


class _Stamp(NamedTuple):
    """It stays equal as long as a sparse array does not change."""

    outline: Hashable
    checksum: int


class _CachedContents(NamedTuple):
    stamp: _Stamp
    contents: SparseContents


_contents_cache: dict[int, _CachedContents] = {}
"""The last contents of each live array, by its id. They keep the orders in which they have been sorted."""


def _last_contents_if_alike(array: Any) -> SparseContents | None:
    """Return what the array last held, if its shape, dtype and count of entries are the same. This reads no entry."""
    cached = _contents_cache.get(id(array))
    if not cached or cached.stamp.outline != _outline(array):
        return None
    # If duplicates were summed last time, the same `nnz` could now stand for more entries.
    return cached.contents if len(cached.contents.values) == array.nnz else None


def _current_contents(array: Any) -> SparseContents:
    """Return what the array holds now. It is converted again only if it has changed."""
    stamp = _stamp(array)
    cached = _contents_cache.get(id(array))
    if cached and cached.stamp == stamp:
        return cached.contents
    contents = _read_contents(array)
    if cached is None:
        weakref.finalize(array, _contents_cache.pop, id(array), None)
    elif cached.contents.pattern.matches(contents.pattern):
        contents = replace(contents, pattern=cached.contents.pattern, _sorted={})
    _contents_cache[id(array)] = _CachedContents(stamp, contents)
    return contents


def _to_coo(array: Any) -> Any:
    # SciPy's conversion trusts indptr, and would crash on a damaged one.
    starts = to_device(getattr(array, "indptr", ()), gpu=False)
    if len(starts) and (np.diff(starts, prepend=0, append=len(array.indices)) < 0).any():
        raise ValueError("the sparse array is damaged: its indptr does not ascend within its indices")
    return array.asformat("coo")


def _outline(array: Any) -> Hashable:
    """Return what can be known of the array without reading its entries."""
    return array.shape, array.dtype, array.nnz, str(getattr(array, "fill_value", 0))


def _stamp(array: Any) -> _Stamp:
    # The LIL and DOK formats keep their entries in Python objects, of which no checksum can be taken.
    data_dtype = getattr(getattr(array, "data", None), "dtype", np.dtype(object))
    attributes = vars(_to_coo(array) if data_dtype.kind == "O" else array)
    arrays: list[Array] = []
    for name in _ARRAY_ATTRIBUTES:
        held = attributes.get(name, ())
        arrays += held if isinstance(held, tuple) else [held]
    return _Stamp(_outline(array), checksum(arrays))


def _read_contents(array: Any) -> SparseContents:
    if getattr(array, "fill_value", 0) != 0:
        raise ValueError(f"the sparse array's fill_value is {array.fill_value}, and daskmap takes absent entries for 0")
    dtype = numeric_dtype(array.dtype, "the sparse array")
    shape = tuple(map(int, array.shape))
    coo = _to_coo(array)
    rows = coo.coords if hasattr(coo, "coords") else (coo.row, coo.col)
    coords = [to_device(row, gpu=False) for row in rows]
    values = to_device(coo.data, gpu=False).astype(dtype, copy=False)
    for axis, (row, extent) in enumerate(zip(coords, shape, strict=True)):
        if row.shape != values.shape or (len(row) and not 0 <= row.min() <= row.max() < extent):
            raise ValueError(
                f"the sparse array is damaged: its coordinates along axis {axis} do not suit shape {shape}"
            )
    signed = [row.astype(np.int64) if row.dtype.kind == "u" else row for row in coords]
    return SparseContents(*Pattern.of(signed, values, shape))
