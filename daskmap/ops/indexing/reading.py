"""`x[key]`, for any key that NumPy takes."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from daskmap.kernels.indexing.positions import POSITION, check_bounds
from daskmap.ops.indexing.addresses import Address, address_of_positions
from daskmap.ops.indexing.constants import constant
from daskmap.ops.indexing.gather import gather
from daskmap.ops.indexing.keys import Key, Selector, parse_key
from daskmap.ops.indexing.lists import narrow, take_known
from daskmap.ops.indexing.masks import Fetch, TrueElements, compress, find_known_true, find_true
from daskmap.ops.indexing.slices import basic_index
from daskmap.program.box import Shape
from daskmap.program.op import Array
from daskmap.program.values import View

_LARGE_MASK = 1 << 20
"""From this size on, a NumPy mask goes to the devices as it is, unless its positions would take less memory."""


def getitem(view: View, key: Any, fetch: Fetch | None = None) -> View:
    """Return `view[key]`. Tensors in the key are Views, and `fetch` is needed only if one of them is a mask."""
    parsed = parse_key(key, view.shape)
    if parsed.selectors and not any(each.array.shape for each in parsed.selectors):
        return _index_by_scalars(view, parsed)
    view = basic_index(view, parsed.basic)
    if not parsed.selectors:
        return view
    first, *others = parsed.selectors
    if not others and first.is_mask and (found := _true_elements(first.array, fetch)):
        return _move_axis(compress(view, found, first.axis), first.axis, parsed.place)

    selectors = positions_of(parsed, view.shape, fetch)
    first, *others = selectors
    if not others and isinstance(first.array, np.ndarray) and first.array.ndim == 1:
        return _move_axis(take_known(view, first.array, first.axis), first.axis, parsed.place)
    if isinstance(first.array, np.ndarray) and all(all(each.array.shape) for each in selectors):
        view, renumbered = narrow(view, first.array, first.axis)
        first = replace(first, array=renumbered)
    return gather(view, address_of(view.shape, [first, *others], parsed.place))


def _true_elements(mask: Array | View, fetch: Fetch | None) -> TrueElements | None:
    """Return a mask's true elements, or None for a NumPy mask that is better given as its positions."""
    if isinstance(mask, View):
        assert fetch
        return find_true(mask, fetch)
    if mask.size < _LARGE_MASK or np.count_nonzero(mask) * POSITION.itemsize < mask.size:
        return None
    return find_known_true(mask)


def _index_by_scalars(view: View, key: Key) -> View:
    """Index by 0-d tensors first, and by the rest afterwards. So `x[i, 1:]` in a loop slices only a row."""
    selectors = [replace(each, axis=each.named_axis) for each in key.selectors]
    picked = gather(view, address_of(view.shape, selectors, place=0))
    entry_numbers = [number for number, entry in enumerate(key.basic) if entry is not None]
    used = {entry_numbers[each.axis] for each in selectors}
    return basic_index(picked, [entry for number, entry in enumerate(key.basic) if number not in used])


def _move_axis(view: View, axis: int, place: int) -> View:
    order = [each for each in range(len(view.shape)) if each != axis]
    order.insert(place, axis)
    return view.select(order)


def positions_of(key: Key, shape: Shape, fetch: Fetch | None) -> list[Selector]:
    """Return the key's selectors with positions in place of masks, for a tensor of this shape after the basic entries.

    Positions that are known are checked, copied, and counted from 0.
    """
    selectors = []
    for each in key.selectors:
        arrays: Sequence[Array | View]
        if not each.is_mask:
            arrays = [each.array]
        elif isinstance(each.array, View):
            assert fetch
            arrays = find_true(each.array, fetch).coordinates
        else:
            arrays = each.array.nonzero()
        selectors += [Selector(array, each.axis + n, each.named_axis + n) for n, array in enumerate(arrays)]
    if not all(math.prod(each.array.shape) for each in selectors):
        return selectors  # They broadcast to nothing, and NumPy then checks none of them.
    for number, each in enumerate(selectors):
        if isinstance(each.array, np.ndarray):
            selectors[number] = replace(each, array=checked_positions(each.array, shape[each.axis], each.named_axis))
    return selectors


def checked_positions(positions: Array, extent: int, axis: int) -> Array:
    """Return a copy of the positions, counted from 0. Raises if one lies outside an axis of this extent."""
    if positions.size:
        check_bounds(positions.min().item(), positions.max().item(), extent, axis)
    checked = positions.astype(POSITION, order="C")
    checked[checked < 0] += extent
    return checked


def address_of(shape: Shape, selectors: Sequence[Selector], place: int) -> Address:
    """Return the address of these positions, in a tensor of this shape."""
    positions = {each.axis: each.array if isinstance(each.array, View) else constant(each.array) for each in selectors}
    named_axes = {each.axis: each.named_axis for each in selectors}
    return replace(address_of_positions(shape, positions, place), named_axes=named_axes)
