"""Tells whether the inputs of a kept value still hold the elements that it was made from."""

import sys
import weakref
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from daskmap.errors import FormatError
from daskmap.io.dask_arrays import DaskSource
from daskmap.io.generated import GeneratedSource
from daskmap.io.ranges import RangeSource
from daskmap.io.sources import ArraySource
from daskmap.io.tiles import Persisted
from daskmap.ops.indexing.constants import Constant
from daskmap.ops.sparse.product import Table
from daskmap.program.values import Source
from daskmap.runtime.select import client_holding


@dataclass(frozen=True, slots=True)
class StampedInput:
    """An input that may change, with the stamp that it had when it was read."""

    sources: tuple[Source, ...]
    """Each of them stands for the same elements."""
    stamp: Hashable


StampedInputs = Mapping[Hashable, StampedInput]


class Stamps:
    """The stamps of inputs as one run finds them. Each is taken once."""

    def __init__(self) -> None:
        self._taken: dict[Hashable, Hashable] = {}

    def can_vouch_for(self, source: Source) -> bool:
        """Return whether a change to the source would be noticed. One to what a user's code returns would not."""
        return _is_constant(source) or self._take(_key_of(source), source) is not None

    def of(self, sources: Iterable[Source]) -> StampedInputs:
        """Return those of the sources that may change, with their stamps."""
        groups: dict[Hashable, list[Source]] = {}
        for source in sources:
            if not _is_constant(source):
                groups.setdefault(_key_of(source), []).append(source)
        return {key: StampedInput(tuple(group), self._take(key, group[0])) for key, group in groups.items()}

    def match(self, inputs: StampedInputs) -> bool:
        """Return whether none of the inputs has changed."""
        return all(self._take(key, each.sources[0]) == each.stamp for key, each in inputs.items())

    def _take(self, key: Hashable, source: Source) -> Hashable:
        if key not in self._taken:
            self._taken[key] = _stamp(source)
        return self._taken[key]


def still_changeable(inputs: StampedInputs) -> StampedInputs:
    """Leave out the arrays that the user has let go of. A loop may make a new operand at each of its steps."""
    return {key: each for key, each in inputs.items() if not _is_out_of_reach(each.sources)}


def _key_of(source: Source) -> Hashable:
    return type(source).__name__, source.identity, source.dtype


def _is_constant(source: Source) -> bool:
    if isinstance(source, DaskSource):  # With a task for each chunk and no more, its futures are all that it has.
        return len(source.array.dask.layers) == 1 and client_holding(source) is not None
    return isinstance(source, Persisted | GeneratedSource | RangeSource | Constant | Table)


def _stamp(source: Source) -> Hashable:
    """Return the source's stamp, or None if nothing vouches for it."""
    if isinstance(source, DaskSource):  # Its tasks are the user's code.
        return None
    try:
        stamp = source.stamp()
    except (OSError, FormatError, ValueError):  # The run that reads it will say what is wrong.
        return None
    return None if type(stamp) is object else stamp


def _is_out_of_reach(sources: Sequence[Source]) -> bool:
    """Return whether they read NumPy's own memory, and nothing else refers to it, so that no one can write to it."""
    arrays = {}
    known_references = Counter[int]()
    for source in sources:
        if not isinstance(source, ArraySource) or type(source.array) is not np.ndarray:
            return False
        if source.array.base is not None and id(source.array) not in arrays:
            if type(source.array.base) is not np.ndarray:
                return False
            arrays[id(source.array.base)] = source.array.base
            known_references[id(source.array.base)] += 1
        arrays[id(source.array)] = source.array
        known_references[id(source.array)] += 1

    # Two more references are those of the dictionary and of the argument. A variable for the array would add a third.
    if any(sys.getrefcount(arrays[key]) != count + 2 for key, count in known_references.items()):
        return False
    if any(map(weakref.getweakrefcount, arrays.values())):
        return False
    return all(array.flags.owndata or id(array.base) in arrays for array in arrays.values())
