"""Which Tensors xarray takes to be chunked arrays.

xarray treats any array that has `chunks` as it treats a dask.array: `compute()` loads it, `apply_ufunc` wants `dask=`,
and it may not share a Dataset with a dask.array. A Tensor that is wrapped by hand needs none of that. So a Tensor has
`chunks` only if its value descends from one that the chunk manager has marked.
"""

import weakref
from collections.abc import Sequence
from dataclasses import replace

from daskmap.io.placeholders import Placeholder
from daskmap.program.values import Excerpt, Value, View, operands_of
from daskmap.program.walk import post_order

_is_chunked: weakref.WeakKeyDictionary[Value, bool] = weakref.WeakKeyDictionary()
"""The answers so far, so that each value is visited once. It stays empty until a value is marked."""


def is_chunked(root: Value) -> bool:
    """Return whether the value is marked, or is made from one that is."""
    if not _is_chunked:
        return False
    for value, parents in post_order(root, _parents_of, _is_chunked):
        _is_chunked[value] = any(_is_chunked[each] for each in parents)
    return _is_chunked[root]


def mark_chunked(value: Value) -> None:
    """Mark a new value, from which nothing has been made yet."""
    _is_chunked[value] = True


def as_chunked(view: View) -> View:
    """Return an equal expression that is chunked. The given one stays as it is."""
    if is_chunked(view.value):
        return view
    # A trace knows its placeholders by identity.
    value = view.value if isinstance(view.value, Placeholder) else replace(view.value)
    mark_chunked(value)
    return View(value, view.axes)


def chunked_like(original: View, view: View) -> View:
    """Return an expression that stands for the original, and is chunked if that is."""
    return as_chunked(view) if is_chunked(original.value) else view


def _parents_of(value: Value) -> Sequence[Value]:
    return (value.source,) if isinstance(value, Excerpt) else operands_of(value)
