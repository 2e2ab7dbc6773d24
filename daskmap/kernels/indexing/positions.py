"""Finds where in a tile some arrays of positions point. Gathers and scatters both start with this."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from daskmap.kernels.arrays import namespace_of, permute
from daskmap.program.access import Axes, axes_with
from daskmap.program.box import Box, Shape
from daskmap.program.op import Array, DType

POSITION = np.dtype("int64")


@dataclass(frozen=True, slots=True)
class Lookup:
    """An axis that is addressed by an array of positions."""

    index: int
    """The Op's index along the addressed axis."""
    extent: int
    axes: Axes
    """The Op's index along each axis of the positions' tile."""
    named_axis: int
    """What an error calls the addressed axis."""


@dataclass(frozen=True, slots=True)
class Points:
    """Where each point of a box lies in the indexed tile. A *point* is one element of the positions, once broadcast."""

    indices: Axes
    """The Op's index along each axis of the points. The first is None, so that there is always an axis."""
    shape: Shape
    coordinates: dict[int, Array]
    """For each index of the tile that varies with the point, its position there, counted from the tile's start."""
    is_inside: Array | None
    """Which points lie within the tile, or None if they all do. The coordinates of the others are clipped to it."""
    free: tuple[int, ...]
    """The tile's other indices, all along which each point reads or writes."""


def locate(box: Box, lookups: Sequence[Lookup], tiles: Sequence[Array], indexed: Axes) -> Points:
    """Return where these tiles of positions point, in a tile that has the `indexed` indices. The box is not empty."""
    xp = namespace_of(*tiles)
    varying = sorted({index for lookup in lookups for index in lookup.axes if index is not None})
    indices = (None, *varying)
    coordinates = {}
    is_inside = None
    for lookup, tile in zip(lookups, tiles, strict=True):
        positions = permute(tile, (None, *axes_with(varying, lookup.axes)))
        positions = _counted_from_zero(positions, lookup)
        held = box[lookup.index]
        if len(held) < lookup.extent:
            positions = positions - held.start
            is_held = (positions >= 0) & (positions < len(held))
            is_inside = is_held if is_inside is None else is_inside & is_held
            positions *= is_held
        coordinates[lookup.index] = positions
    for index in varying:
        if index in indexed:
            coordinates[index] = permute(xp.arange(len(box[index])), axes_with(indices, [index]))
    shape = (1, *(len(box[index]) for index in varying))
    free = tuple(index for index in indexed if index is not None and index not in coordinates)
    return Points(indices, shape, coordinates, is_inside, free)


def _counted_from_zero(positions: Array, lookup: Lookup) -> Array:
    least = positions.min().item()
    check_bounds(least, positions.max().item(), lookup.extent, lookup.named_axis)
    positions = positions.astype(POSITION, copy=False)
    return positions + (positions < 0) * lookup.extent if least < 0 else positions


def check_bounds(least: int, greatest: int, extent: int, axis: int) -> None:
    """Raise NumPy's error unless these two positions lie within an axis. Negative ones count from its end."""
    for position in (greatest, least):
        if not -extent <= position < extent:
            raise IndexError(f"index {position} is out of bounds for axis {axis} with size {extent}")


def neutral_element(ufunc: str, dtype: DType) -> np.generic:
    """Return the number that changes no other when this ufunc merges the two."""
    if ufunc == "add":
        # This zero is negative, since `-0.0 + 0.0` would lose its sign.
        return dtype.type(complex(-0.0, -0.0) if dtype.kind == "c" else -0.0)
    if (identity := getattr(np, ufunc).identity) is not None:
        return dtype.type(np.array(identity).astype(dtype))
    wants_least = ufunc in ("maximum", "fmax")
    if dtype.kind == "b":
        return dtype.type(not wants_least)
    if dtype.kind in "iu":
        return dtype.type(np.iinfo(dtype).min if wants_least else np.iinfo(dtype).max)
    extreme = {"maximum": -np.inf, "minimum": np.inf}.get(ufunc, np.nan)
    return dtype.type(complex(extreme, extreme) if dtype.kind == "c" else extreme)
