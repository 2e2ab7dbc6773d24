"""Takes the key of `x[key]` apart, by NumPy's rules."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from daskmap.kernels.arrays import on_gpu
from daskmap.kernels.indexing.positions import check_bounds
from daskmap.kernels.transfer import to_device
from daskmap.ops.indexing.slices import BasicEntry
from daskmap.program.box import Shape
from daskmap.program.op import Array
from daskmap.program.values import View


@dataclass(frozen=True, slots=True)
class Selector:
    """An array in a key: the positions along one axis, or a mask of as many axes as it has."""

    array: Array | View
    axis: int
    """Its first axis, once the key's basic entries have been applied."""
    named_axis: int
    """That axis as the user numbers it."""

    @property
    def is_mask(self) -> bool:
        return self.array.dtype.kind == "b"


@dataclass(frozen=True, slots=True)
class Key:
    """A key, as basic entries that are applied first, and the arrays that then select from some axes."""

    basic: tuple[BasicEntry, ...]
    """It has an entry for each axis and for each new one. That of a selector's axis is a whole slice."""
    selectors: tuple[Selector, ...]
    place: int
    """How many of the result's axes come before those of the selectors."""


def parse_key(key: Any, shape: Shape) -> Key:
    """Check a key against a tensor's shape, all but the values of its arrays."""
    entries = [_check_entry(entry) for entry in (key if isinstance(key, tuple) else (key,))]
    ellipses = sum(entry is ... for entry in entries)
    if ellipses > 1:
        raise IndexError("an index can only have a single ellipsis ('...')")
    used = sum(map(_axes_used, entries))
    if used > len(shape):
        raise IndexError(f"too many indices: the tensor has {len(shape)} axes, but {used} were indexed")

    basic: list[BasicEntry] = []
    selectors = []
    axis = rank = 0  # The axes so far: of the tensor, and of what the basic entries make of it.
    places = {}
    for number, entry in enumerate(entries if ellipses else [*entries, ...]):
        added: list[BasicEntry]
        if isinstance(entry, int):
            check_bounds(entry, entry, shape[axis], axis)
            added = [entry]
            places[number] = rank
        elif isinstance(entry, np.ndarray | View):
            selector, added = _selector(entry, shape, axis, rank)
            selectors.append(selector)
            places[number] = rank
        else:
            added = [slice(None)] * (len(shape) - used) if entry is ... else [entry]
        basic += added
        axis += sum(each is not None for each in added)
        rank += sum(not isinstance(each, int) for each in added)
    # Where arrays and integers stand side by side, their axes stay there. Otherwise they come first.
    are_adjacent = bool(places) and max(places) - min(places) + 1 == len(places)
    return Key(tuple(basic), tuple(selectors), places[min(places)] if are_adjacent else 0)


def _check_entry(entry: Any) -> Any:
    """Return one entry of a key, with an integer as an `int`, and a sequence as a NumPy array."""
    if entry is None or entry is ... or isinstance(entry, slice):
        return entry
    if not isinstance(entry, View):
        if hasattr(entry, "__index__") and not hasattr(entry, "shape") and not isinstance(entry, bool):
            return operator.index(entry)
        is_sequence = isinstance(entry, Sequence)
        entry = to_device(entry, gpu=False) if on_gpu(entry) else np.asarray(entry)
        if is_sequence and not entry.size and entry.dtype.kind == "f":
            entry = entry.astype(int)
        if not entry.ndim and entry.dtype.kind in "iu":
            return int(entry)
    if entry.dtype.kind not in "biu":
        raise IndexError(
            "only integers, slices, None, '...' and arrays of integers or booleans are valid indices, "
            f"and this one is of {entry.dtype}"
        )
    return entry


def _axes_used(entry: Any) -> int:
    if entry is None or entry is ...:
        return 0
    is_mask = isinstance(entry, np.ndarray | View) and entry.dtype.kind == "b"
    return len(entry.shape) if is_mask else 1


def _selector(array: Array | View, shape: Shape, axis: int, rank: int) -> tuple[Selector, list[BasicEntry]]:
    """Return the selector of an array that stands at this axis, and the basic entries that go with it."""
    if array.dtype.kind != "b":
        return Selector(array, rank, axis), [slice(None)]
    if not array.shape:  # It is a mask of one new axis.
        return Selector(array.select([None]) if isinstance(array, View) else array[None], rank, axis), [None]
    for number, extent in enumerate(array.shape, axis):
        if extent != shape[number]:
            raise IndexError(
                f"boolean index did not match indexed array along axis {number}; "
                f"size of axis is {shape[number]} but size of corresponding boolean axis is {extent}"
            )
    return Selector(array, rank, axis), [slice(None)] * len(array.shape)
