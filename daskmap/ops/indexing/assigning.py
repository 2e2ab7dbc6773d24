"""`x[key] = value` and `ufunc.at`, for any key that NumPy takes. Both return the new tensor.

Assigning at positions takes a gather and a `where` over all of the tensor, and 8 bytes for each position of the indexed
axes.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from daskmap.ops.elementwise import astype, elementwise
from daskmap.ops.indexing.addresses import with_axes_around
from daskmap.ops.indexing.constants import constant
from daskmap.ops.indexing.keys import Key, Selector, parse_key
from daskmap.ops.indexing.masks import Fetch
from daskmap.ops.indexing.patches import Patch, overwrite
from daskmap.ops.indexing.reading import address_of, positions_of
from daskmap.ops.indexing.scatter import assign, scatter
from daskmap.ops.indexing.slices import BasicEntry, basic_index
from daskmap.program.access import axes_with
from daskmap.program.box import Shape, progression
from daskmap.program.values import View


def setitem(view: View, key: Any, value: View, fetch: Fetch | None = None) -> View:
    """Return the view as it is after `view[key] = value`. The key and `fetch` are as for `getitem`."""
    parsed = parse_key(key, view.shape)
    value = astype(value, view.dtype)
    if parsed.selectors:
        value = _assign_to_selected(basic_index(view, parsed.basic), parsed, value, fetch)
    return _assign_to_slice(view, parsed.basic, value)


def apply_at(ufunc: str, view: View, key: Any, value: View, fetch: Fetch | None = None) -> View:
    """Return the view as it is after `ufunc.at(view, key, value)`. The ufunc is `subtract`, or one that can scatter."""
    parsed = parse_key(key, view.shape)
    part = basic_index(view, parsed.basic)
    _, working_dtype, result_dtype = getattr(np, ufunc).resolve_dtypes((view.dtype, value.dtype, None))
    value = astype(value, working_dtype)
    if ufunc == "subtract":
        ufunc = "add"
        value = elementwise("negative", value)

    def applied(operand: View) -> View:
        return astype(elementwise(ufunc, part, aligned(operand, part.shape)), view.dtype)

    if not parsed.selectors:
        return _assign_to_slice(view, parsed.basic, applied(value))
    address = address_of(part.shape, positions_of(parsed, part.shape, fetch), parsed.place)
    value = aligned(value, address.shape)
    if not all(address.shape):
        return view
    updated = applied(scatter(ufunc, value, address, part.shape))
    # Even a neutral element changes a number that passes through another kind of dtype, or a complex infinity.
    if result_dtype.kind != view.dtype.kind or (ufunc == "multiply" and result_dtype.kind == "c"):
        true = constant(np.ones([1] * len(address.shape), bool))
        updated = elementwise("where", scatter("logical_or", true, address, part.shape), updated, part)
    return _assign_to_slice(view, parsed.basic, updated)


def aligned(value: View, shape: Shape) -> View:
    """Return the value with the rank of this shape. Raises unless it broadcasts to the shape."""
    surplus = len(value.shape) - len(shape)
    result = value.select([axis if axis >= 0 else None for axis in range(surplus, len(value.shape))])
    drops_elements = any(extent != 1 for extent in value.shape[: max(surplus, 0)])
    if drops_elements or any(extent not in (1, wanted) for extent, wanted in zip(result.shape, shape, strict=True)):
        raise ValueError(f"could not broadcast a value of shape {value.shape} into shape {shape}")
    return result


def _assign_to_selected(view: View, key: Key, value: View, fetch: Fetch | None) -> View:
    """Return the view with the value where the key's selectors point. Its basic entries have been applied."""
    first, *others = key.selectors
    if first.is_mask and not others:
        masked = _assign_under_mask(view, first, key.place, value)
        if masked:
            return masked
    address = address_of(view.shape, positions_of(key, view.shape, fetch), key.place)
    return assign(view, address, aligned(value, address.shape))


def _assign_under_mask(view: View, mask: Selector, place: int, value: View) -> View | None:
    """Return the view with the value wherever a mask is true, or None if the value varies along the mask."""
    rank = len(view.shape)
    kept = [axis for axis in range(rank) if not mask.axis <= axis < mask.axis + len(mask.array.shape)]
    from_the_end = place - len(kept) - 1
    if len(value.shape) >= -from_the_end and value.shape[from_the_end] != 1:
        return None
    axes: list[int | None] = list(kept)
    axes.insert(place, None)
    value = aligned(value, tuple(1 if axis is None else view.shape[axis] for axis in axes))
    value = value.select(axes_with(range(rank), axes))
    condition = mask.array if isinstance(mask.array, View) else constant(mask.array.copy())
    return elementwise("where", with_axes_around(condition, mask.axis, rank), value, view)


def _assign_to_slice(view: View, entries: Sequence[BasicEntry], value: View) -> View:
    """Return the view with the value in the slice that these basic entries take."""
    extents = iter(view.shape)
    region = []
    value_axes: list[int | None] = []
    taken: list[range] = []  # What the slice takes along each of its own axes.
    for entry in entries:
        if entry is None:
            taken.append(range(1))
            continue
        selected = range(next(extents))[entry]
        if isinstance(selected, int):
            region.append(range(selected, selected + 1))
            value_axes.append(None)
        else:
            forwards = selected if selected.step > 0 else selected[::-1]
            region.append(progression(forwards.start, len(forwards), forwards.step))
            value_axes.append(len(taken))
            taken.append(selected)
    value = aligned(value, tuple(map(len, taken)))
    ascending = basic_index(value, [slice(None, None, -1 if each.step < 0 else 1) for each in taken])
    return overwrite(view, Patch(tuple(region), ascending.select(value_axes)))
