"""Reads a sparse tensor from a .tns, .ttx or .mtx file.

Values are float64, unless a Matrix Market banner says integer or complex. Its symmetries are expanded. Coordinates in
Matrix Market and `sptensor` files count from 1. In other files each axis's base is guessed, with a warning if they
differ.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from daskmap.errors import check_limit, warn_user
from daskmap.formatting import format_count
from daskmap.io.sparse.headers import MIRRORS, Header, read_header
from daskmap.io.sparse.inputs import SparseContents
from daskmap.io.sparse.text import TextFile
from daskmap.program.box import Shape
from daskmap.program.op import Array
from daskmap.program.pattern import Pattern

_SUFFIXES = (".tns", ".ttx", ".mtx")


def is_sparse_file(path: str) -> bool:
    """Return whether the path has the suffix of a sparse format, perhaps followed by .gz."""
    return path.lower().removesuffix(".gz").endswith(_SUFFIXES)


def read_sparse_file(path: str, shape: Shape | None, base: int | Sequence[int] | None) -> SparseContents:
    """Return the tensor in a file. `shape` and `base` override what its header says, or what would be guessed."""
    file = TextFile(path)
    header = read_header(file, shape)
    check_limit("axes in one tensor", header.order)
    if shape is not None and len(shape) != header.order:
        raise ValueError(f"shape={shape} has {len(shape)} axes, and the tensor in {path} has {header.order}")
    if header.is_dense:
        base = 0
    elif base is None:
        base = header.base
    bases = None if base is None else _base_of_each_axis(base, header.order)

    coords, value_parts = _read_entries(file, header)
    shape = _rebase(file, header, coords, shape or header.shape, bases)
    values = _join_value_parts(value_parts)
    if header.symmetry != "general":
        coords, values = _add_other_triangle(file, header, coords, values, shape)
    return SparseContents(*Pattern.of(list(coords), values, shape))


def _base_of_each_axis(given: Any, order: int) -> list[int]:
    bases = list(given) if isinstance(given, Iterable) else [given] * order
    if len(bases) != order or any(each not in (0, 1) for each in bases):
        raise ValueError(f"base must be 0 or 1, or one of those for each of the {order} axes, not {given!r}")
    return list(map(int, bases))


def _read_entries(file: TextFile, header: Header) -> tuple[Array, Array]:
    """Return the coordinates and the values' parts, if there are as many entries as the header says."""
    coordinate_fields = 0 if header.is_dense else header.order
    coords, value_parts = file.read_table(header.first_line, coordinate_fields, header.value_dtype)
    count = value_parts.shape[1]
    if header.count is not None and header.count != count:
        first_extra = None
        if count > header.count:
            first_extra = file.line_of_row(header.first_line, header.count).number
        announced = format_count(header.count, "entry", "entries")
        raise file.error(first_extra, f"its header announces {announced}, and it has {count:,}")
    if header.is_dense:
        coords = _dense_coordinates(header)
    return coords, value_parts


def _dense_coordinates(header: Header) -> Array:
    """Return the coordinates of a dense array's values, in the order in which its file lists them."""
    assert header.shape
    if header.symmetry != "general":
        first_diagonal = 1 if header.symmetry == "skew-symmetric" else 0
        return np.array(np.triu_indices(header.shape[0], first_diagonal)[::-1])
    if not header.count:
        return np.empty((header.order, 0), np.int64)
    return np.array(np.unravel_index(np.arange(header.count), header.shape, order="F"))


def _rebase(file: TextFile, header: Header, coords: Array, shape: Shape | None, bases: list[int] | None) -> Shape:
    """Make the coordinates count from 0, in place. Return the shape, which by default just holds them.

    Without `bases`, an axis is taken to count from 0 if it has a 0, as in SPLATT.
    """
    least = coords.min(axis=1, initial=1).tolist()
    is_guess = bases is None
    if bases is None:
        bases = [max(each, 0) for each in least]
    extents = []
    for axis, (row, base) in enumerate(zip(coords, bases, strict=True)):
        needed = int(row.max(initial=base - 1)) + 1 - base
        extent = shape[axis] if shape else needed
        is_too_low = least[axis] < base
        if is_too_low or needed > extent:
            is_wrong = row < base if is_too_low else row - base >= extent
            line = file.line_of_row(header.first_line, int(is_wrong.argmax()))
            bounds = f"from {base} to {extent + base - 1}" if shape else f"from {base}"
            remedy = ". If it counts from 0, give base=0." if least[axis] == 0 < base else ""
            raise file.error(line.number, f"it has {line.fields[axis]} on axis {axis}, which runs {bounds}{remedy}")
        extents.append(extent)
    if is_guess and len(set(bases)) > 1:
        guess = f"{file.path} has a 0 on some axes only, so it is read with base={tuple(bases)}"
        warn_user(f"{guess}. Give base= to be sure.")
    coords -= np.array(bases, coords.dtype)[:, None]
    return tuple(extents)


def _join_value_parts(parts: Array) -> Array:
    """Return complex values from two rows, real ones from one row, and ones from none."""
    if len(parts) == 2:
        return np.ascontiguousarray(parts.T).view(np.complex128)[:, 0]
    return parts[0] if len(parts) else np.ones(parts.shape[1])


def _add_other_triangle(
    file: TextFile, header: Header, coords: Array, values: Array, shape: Shape
) -> tuple[Array, Array]:
    """Return the entries of a matrix with a symmetry, followed by their images across the diagonal."""
    if shape[0] != shape[1]:
        raise ValueError(f"shape={shape} is not square, and the matrix in {file.path} is {header.symmetry}")
    rows, columns = coords
    is_off_diagonal = rows != columns
    is_above = rows < columns
    uses_both_triangles = 0 < is_above.sum() < is_off_diagonal.sum()
    if uses_both_triangles and _has_mirrored_pair(coords, values, shape):
        line = file.line_of_row(header.first_line, int(is_above.argmax()))
        reason = f"a {header.symmetry} matrix lists one triangle, and this lists both. Its banner must say general."
        raise file.error(line.number, reason)
    mirror: Any = MIRRORS[header.symmetry]
    all_coords = np.hstack([coords, coords[::-1, is_off_diagonal]])
    all_values = np.concatenate([values, mirror(values[is_off_diagonal])])
    return all_coords, all_values


def _has_mirrored_pair(coords: Array, values: Array, shape: Shape) -> bool:
    """Return whether there are entries at both (i, j) and (j, i), for some i and j that differ."""
    listed = Pattern.of(list(coords), values, shape)[0]
    folded = Pattern.of(list(np.sort(coords, axis=0)), values, shape)[0]
    return len(folded) < len(listed)
