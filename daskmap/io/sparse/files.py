"""Reads a sparse tensor from a .tns, .ttx or .mtx file."""

import operator
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from daskmap.errors import check_limit
from daskmap.formatting import format_count
from daskmap.io.sparse.headers import MIRRORS, Header, header_of
from daskmap.io.sparse.inputs import Contents
from daskmap.io.sparse.text import Text
from daskmap.program.box import Shape
from daskmap.program.op import Array
from daskmap.program.pattern import Pattern

_SUFFIXES = (".tns", ".ttx", ".mtx")


def is_sparse_file(path: str) -> bool:
    return path.lower().removesuffix(".gz").endswith(_SUFFIXES)


def read(path: str, shape: Shape | None, base: int | Sequence[int] | None) -> Contents:
    text = Text(path)
    header = header_of(text, shape)
    check_limit("axes in one tensor", header.order)
    if shape is not None and len(shape) != header.order:
        raise ValueError(f"shape={shape} has {len(shape)} axes, and the tensor in {path} has {header.order}")
    bases = _bases(0 if header.lists_all else header.base if base is None else base, header.order)

    coords, parts = text.table(header.first, 0 if header.lists_all else header.order, header.value)
    if header.count is not None and header.count != (count := parts.shape[1]):
        line = text.line_of(header.first, header.count).number if count > header.count else None
        announced = format_count(header.count, "entry", "entries")
        raise text.refusal(line, f"its header announces {announced}, and it has {count:,}")
    coords = _every_place(header) if header.lists_all else coords
    shape = _rebased(text, header, coords, shape or header.shape, bases)
    values = _values(parts)
    if header.symmetry != "general":
        coords, values = _mirrored(text, header, coords, values, shape)
    return Contents(*Pattern.of(list(coords), values, shape))


def _bases(given: Any, order: int) -> list[int] | None:
    if given is None:
        return None
    bases = list(given) if isinstance(given, Iterable) else [given] * order
    if len(bases) != order or any(each not in (0, 1) for each in bases):
        raise ValueError(f"base must be 0 or 1, or one of those for each of the {order} axes, not {given!r}")
    return list(map(int, bases))


def _every_place(header: Header) -> Array:
    assert header.shape
    if header.symmetry != "general":
        return np.array(np.triu_indices(header.shape[0], header.symmetry == "skew-symmetric")[::-1])
    if not header.count:
        return np.empty((header.order, 0), np.int64)
    return np.array(np.unravel_index(np.arange(header.count), header.shape, order="F"))


def _rebased(text: Text, header: Header, coords: Array, shape: Shape | None, bases: list[int] | None) -> Shape:
    """Makes the coordinates count from 0. By default, an axis counts from 0 if it has a 0, as in SPLATT."""
    least = coords.min(axis=1, initial=1).tolist()
    if is_guess := bases is None:
        bases = [max(each, 0) for each in least]
    assert bases is not None
    extents = tuple(int(row.max(initial=base - 1)) + 1 - base for row, base in zip(coords, bases, strict=True))
    for axis, base in enumerate(bases):
        extent = (shape or extents)[axis]
        if least[axis] < base or extents[axis] > extent:
            is_wrong = coords[axis] < base if least[axis] < base else coords[axis] - base >= extent
            line = text.line_of(header.first, int(is_wrong.argmax()))
            bounds = f"from {base} to {extent + base - 1}" if shape else f"from {base}"
            remedy = ". If it counts from 0, give base=0." * (least[axis] == 0 < base)
            raise text.refusal(line.number, f"it has {line.fields[axis]} on axis {axis}, which runs {bounds}{remedy}")
    if is_guess and len(set(bases)) > 1:
        guess = f"{text.path} has a 0 on some axes only, so it is read with base={tuple(bases)}"
        warnings.warn(f"{guess}. Give base= to be sure.", stacklevel=4)
    coords -= np.array(bases, coords.dtype)[:, None]
    return shape or extents


def _values(parts: Array) -> Array:
    if len(parts) == 2:
        return np.ascontiguousarray(parts.T).view(np.complex128)[:, 0]
    return parts[0] if len(parts) else np.ones(parts.shape[1])


def _mirrored(text: Text, header: Header, coords: Array, values: Array, shape: Shape) -> tuple[Array, Array]:
    if shape[0] != shape[1]:
        raise ValueError(f"shape={shape} is not square, and the matrix in {text.path} is {header.symmetry}")
    is_off, is_above = operator.ne(*coords), operator.lt(*coords)
    if 0 < is_above.sum() < is_off.sum():
        listed, folded = (Pattern.of(list(each), values, shape)[0] for each in (coords, np.sort(coords, axis=0)))
        if len(folded) < len(listed):
            reason = f"a {header.symmetry} matrix lists one triangle, and this lists both. Its banner must say general."
            raise text.refusal(text.line_of(header.first, int(is_above.argmax())).number, reason)
    mirror: Any = MIRRORS[header.symmetry]
    return np.hstack([coords, coords[::-1, is_off]]), np.concatenate([values, mirror(values[is_off])])
