"""When the values of a sequence of steps are live."""

import itertools
from collections.abc import Container, Hashable, Iterable, Sequence
from functools import reduce
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

Key = TypeVar("Key", bound=Hashable)


def last_uses(steps: Sequence[Iterable[Key]], kept: Container[Key] = ()) -> list[list[Key]]:
    """Given the values that each step reads or makes, return those that can be dropped after each step."""
    last_step = {key: number for number, keys in enumerate(steps) for key in keys}
    dropped: list[list[Key]] = [[] for _ in steps]
    for key, number in last_step.items():
        if key not in kept:
            dropped[number].append(key)
    return dropped


def overlap_in_time(first: range, second: range) -> bool:
    """Return whether two ranges of steps have one in common."""
    return first.start < second.stop and second.start < first.stop


def totals_by_step(amounts: Iterable[tuple[range, float]], steps: int) -> NDArray[np.float64]:
    """Return the total that is held at each step, given amounts that are each held during a range of steps."""
    changes = [0.0] * (steps + 1)
    for during, amount in amounts:
        changes[during.start] += amount
        changes[during.stop] -= amount
    return np.cumsum(changes[:-1])


def peak_with(totals: NDArray[Any], amounts: Sequence[tuple[range, Any]]) -> Any:
    """Return the peak of the `totals` plus these further amounts, over the steps that the amounts span.

    Each amount is an array of alternatives, and so is the peak.
    """
    ends = sorted({end for during, _ in amounts for end in (during.start, during.stop)})
    peaks = (
        totals[start:stop].max() + sum(amount for during, amount in amounts if start in during)
        for start, stop in itertools.pairwise(ends)
    )
    return reduce(np.maximum, peaks, -np.inf)
