"""Notices a bare NumPy operand that changes between the building of an expression and its run.

A program reads its arrays when it runs. That is the point of `asarray`, but a trap in `y = t @ w; w *= 2`.
"""

from collections.abc import Hashable, Iterable
from contextvars import ContextVar
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from daskmap.errors import warn_user
from daskmap.io.sources import ArraySource
from daskmap.kernels.checksum import checksum
from daskmap.program.values import Source, View

MAX_CHECKED_BYTES = 8 << 20
"""Every bit of an array of up to this size is checked. A larger one is sampled."""
SAMPLES = 1 << 14

is_in_operation = ContextVar("whether one of NumPy's functions is being built", default=False)
"""While it is true, a call of `asarray` is daskmap's own, and its array is still a bare operand."""


def watched(view: View, given: Any) -> View:
    """Return the input that was made of a bare operand, with a fingerprint if it refers to the user's NumPy array."""
    source = view.value
    if not isinstance(given, np.ndarray) or not isinstance(source, ArraySource):
        return view
    if isinstance(given, np.memmap) and given.nbytes > MAX_CHECKED_BYTES:  # Each sample would be a read from disk.
        return view
    return View(replace(source, fingerprint=_fingerprint(source.array)), view.axes)


def warn_of_changes(sources: Iterable[Source]) -> None:
    """Warn, once, if any bare operand among the sources has changed."""
    fingerprints: dict[Hashable, int] = {}
    for source in sources:
        if not isinstance(source, ArraySource) or source.fingerprint is None:
            continue
        if source.identity not in fingerprints:
            fingerprints[source.identity] = _fingerprint(source.array)
        if fingerprints[source.identity] != source.fingerprint:
            warn_user(
                f"a NumPy operand of shape {source.shape} has changed since the expression was built, and the program "
                "reads its present values. To use the earlier ones, pass a copy(), or write x = x * 2 for x *= 2. "
                "If the present ones are meant, wrap the array in daskmap.asarray."
            )
            return


def _fingerprint(array: NDArray[Any]) -> int:
    """Return a checksum of all the elements, or of a Latin hypercube sample of them.

    The sample is spread evenly along every axis, so it meets each row and each column unless there are very many.
    """
    if array.nbytes > MAX_CHECKED_BYTES:
        positions = tuple(
            _shuffled_ranks(axis) * (extent - 1) // (SAMPLES - 1) for axis, extent in enumerate(array.shape)
        )
        return checksum([array[positions]])
    return checksum([array.T if array.flags.f_contiguous else array])


@cache
def _shuffled_ranks(axis: int) -> NDArray[np.int64]:
    """Return the numbers below `SAMPLES`, in a fixed order for this axis. Along the first axis they ascend."""
    return np.random.default_rng(axis).permutation(SAMPLES) if axis else np.arange(SAMPLES)
