"""Axes made of items of unequal size and cost, which are cut between items, at points of equal work.

The products of a batch are items, and so are the fibres of a sparse tensor. An operand's `ItemSpan` maps an Op's cuts
to the operand's own items, and a load step with the same cuts lays the operand out.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128

Ints = NDArray[np.int64]


def running_total(values: NDArray[Any]) -> NDArray[Any]:
    """Return the sum of the values before each one, and then the sum of them all."""
    totals = np.zeros(len(values) + 1, values.dtype)
    values.cumsum(out=totals[1:])
    return totals


def equal_cuts(totals: NDArray[Any], position: Any, parts: Any) -> Any:
    """Return the item at which part `position` of `parts` starts, given the running total of the items' work.

    Equal fractions `position / parts` give the same item.
    """
    share = np.minimum(position / parts, 1) * totals[-1]
    after = np.searchsorted(totals, share)
    before = np.maximum(after - 1, 0)
    nearer = np.where(share - totals[before] < totals[after] - share, before, after)
    return np.where(position < parts, nearer, len(totals) - 1)


class Items:
    """The items along one axis. Two compare equal if their sizes and their work are equal."""

    def __init__(self, offsets: Ints, work: NDArray[Any]) -> None:
        """`offsets` is the running total of the items' elements, and `work` that of their work."""
        self.offsets = offsets
        self.work = work
        self.digest = xxh3_128(offsets.tobytes() + work.tobytes()).intdigest()
        self._boundaries: dict[int, Ints] = {}

    def __hash__(self) -> int:
        return self.digest

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Items) and other.digest == self.digest

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def cut(self, position: Any, parts: Any) -> Any:
        """Return the element at which a part starts. Beside a very costly item, parts may be empty."""
        return self.offsets[equal_cuts(self.work, position, parts)]

    def item_at(self, element: Any) -> Any:
        """Return the first item that starts at this element."""
        return np.searchsorted(self.offsets, element)

    def largest(self, total: Callable[[Ints], NDArray[Any]], parts: Ints) -> NDArray[np.float64]:
        """Return, for each count of parts, the largest amount of some quantity in one part.

        `total(items)` gives the running total of that quantity before each of the items.
        """
        counts, which = np.unique(parts, return_inverse=True)
        for count in set(counts.tolist()) - self._boundaries.keys():
            self._boundaries[count] = equal_cuts(self.work, np.arange(count + 1), count)
        maxima = [np.diff(total(self._boundaries[count])).max() for count in counts.tolist()]
        return np.array(maxima, float)[which]

    def longest(self, parts: Ints) -> NDArray[np.float64]:
        """Return, for each count of parts, the number of elements in the longest part."""
        return self.largest(self.offsets.take, parts)

    def imbalance(self, parts: Ints) -> NDArray[np.float64]:
        """Return, for each count of parts, the work of the costliest part divided by the mean."""
        return self.largest(self.work.take, parts) * parts / max(self.work[-1], 1)
