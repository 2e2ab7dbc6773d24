"""Reads FROSTT's and SPLATT's .tns, with or without the header of ParTI or pyttb; Matrix Market; and TACO's .ttx."""

import itertools
import math
import operator
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from daskmap.errors import check_limit
from daskmap.io.sparse import Contents
from daskmap.io.sparse_text import Line, Text, quoted
from daskmap.program.box import Shape
from daskmap.program.op import Array, DType
from daskmap.program.pattern import Pattern

_SUFFIXES = (".tns", ".ttx", ".mtx")
_REAL = np.dtype((np.float64, (1,)))
_FIELDS = {
    "real": _REAL, "double": _REAL, "integer": np.dtype((np.int64, (1,))), "complex": np.dtype((np.float64, (2,))),
    "unsigned-integer": np.dtype((np.uint64, (1,))), "pattern": np.dtype((np.float64, (0,))),
}  # fmt: skip
_MIRRORS = {"general": None, "symmetric": np.positive, "skew-symmetric": np.negative, "hermitian": np.conjugate}
_BANNER = (("matrix", "tensor", "vector"), ("coordinate", "array"), tuple(_FIELDS), tuple(_MIRRORS))


def is_sparse_file(path: str) -> bool:
    return path.lower().removesuffix(".gz").endswith(_SUFFIXES)


@dataclass(frozen=True, slots=True)
class _Header:
    first: int
    """The number of the line at which the entries start."""
    order: int
    shape: Shape | None = None
    count: int | None = None
    base: int | None = None
    value: DType = _REAL
    symmetry: str = "general"
    lists_all: bool = False
    """Whether it has a value for each place, first axis fastest, and no coordinates."""


def read(path: str, shape: Shape | None, base: int | Sequence[int] | None) -> Contents:
    text = Text(path)
    header = _matrix_market(text, banner) if (banner := text.banner()) else _tns(text, shape)
    check_limit("axes in one tensor", header.order)
    if shape is not None and len(shape) != header.order:
        raise ValueError(f"shape={shape} has {len(shape)} axes, and the tensor in {path} has {header.order}")
    bases = _bases(0 if header.lists_all else header.base if base is None else base, header.order)

    coords, parts = text.table(header.first, 0 if header.lists_all else header.order, header.value)
    if header.count is not None and header.count != (count := parts.shape[1]):
        line = text.line_of(header.first, header.count).number if count > header.count else None
        raise text.refusal(line, f"its header announces {header.count:,} entries, and it has {count:,}")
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


def _tns(text: Text, shape: Shape | None) -> _Header:
    lines = list(itertools.islice(text.lines(), 4))
    if not text.path.lower().removesuffix(".gz").endswith(".tns"):
        raise text.refusal(1, "it should start with a banner, such as %%MatrixMarket matrix coordinate real general")
    if not lines:
        if shape is None:
            raise text.refusal(None, "it has no entries, so its shape is unknown. Give it with shape=.")
        return _Header(1, len(shape))
    first, widths = lines[0], [len(line.fields) for line in lines]
    if first.fields == ["sptensor"]:
        extents = _extents(text, lines[1:], "the count of axes", 1)
        (count,) = text.integers(_line(text, lines, 3), "the count of entries", 1)
        return _Header(lines[3].number + 1, len(extents), extents, count, base=1)
    if first.fields in (["tensor"], ["matrix"], ["ktensor"]):
        raise text.refusal(first.number, f"this is pyttb's {first.fields[0]}, and only its sptensor is sparse")
    if widths[0] == 1:
        extents = _extents(text, lines, "an entry, or the count of axes", 1)
        return _Header(lines[1].number + 1, len(extents), extents)
    order = int(first.fields[0][:9]) if first.fields[0].isdecimal() else 0
    if widths[:3] == [2, order, order + 1] or (widths == [2, order] and order != 2):
        extents = _extents(text, lines, "the counts of axes and of entries", 2)
        return _Header(lines[1].number + 1, len(extents), extents, int(first.fields[1]))
    return _Header(first.number, widths[0] - 1)


def _line(text: Text, lines: Sequence[Line], position: int) -> Line:
    if position >= len(lines):
        raise text.refusal(None, "it ends within its header")
    return lines[position]


def _extents(text: Text, lines: Sequence[Line], meaning: str, fields: int) -> Shape:
    """From a line that starts with their count, and a line of them."""
    order, *_ = text.integers(_line(text, lines, 0), meaning, fields)
    return tuple(text.integers(_line(text, lines, 1), f"the extents of {order} axes", order))


def _matrix_market(text: Text, banner: Line) -> _Header:
    for word, known in itertools.zip_longest(banner.fields[:4], _BANNER, fillvalue=""):
        if word not in known:
            raise text.refusal(banner.number, f"the banner has {quoted(word)} where one of {', '.join(known)} belongs")
    kind, layout, field, symmetry = banner.fields[:4]
    line, lists_all = _line(text, list(itertools.islice(text.lines(), 1)), 0), layout == "array"
    order = {"matrix": 2, "vector": 1}.get(kind, max(len(line.fields) - (not lists_all), 1))
    meaning = f"{order} extents{' and the count of entries' * (not lists_all)}"
    numbers = text.integers(line, meaning, order + (not lists_all))
    shape, count = tuple(numbers[:order]), math.prod(numbers) if lists_all else numbers[-1]
    if lists_all and field == "pattern":
        raise text.refusal(banner.number, "an array needs values, so it cannot be a pattern")
    if (field, symmetry) == ("unsigned-integer", "skew-symmetric"):
        raise text.refusal(banner.number, "a skew-symmetric matrix needs values with a sign")
    if symmetry != "general":
        if shape != (shape[0], shape[0]):
            raise text.refusal(line.number, f"only a square matrix can be {symmetry}, and this has shape {shape}")
        count = (count + shape[0] * (-1 if symmetry == "skew-symmetric" else 1)) // 2 if lists_all else count
    return _Header(line.number + 1, order, shape, count, 1, _FIELDS[field], symmetry, lists_all)


def _every_place(header: _Header) -> Array:
    assert header.shape
    if header.symmetry != "general":
        return np.array(np.triu_indices(header.shape[0], header.symmetry == "skew-symmetric")[::-1])
    if not header.count:
        return np.empty((header.order, 0), np.int64)
    return np.array(np.unravel_index(np.arange(header.count), header.shape, order="F"))


def _rebased(text: Text, header: _Header, coords: Array, shape: Shape | None, bases: list[int] | None) -> Shape:
    """Makes the coordinates count from 0. By default, an axis counts from 0 if it has a 0, as in SPLATT."""
    least = coords.min(axis=1, initial=1).tolist()
    if is_guess := bases is None:
        bases = [max(each, 0) for each in least]
    assert bases is not None
    extents = tuple(int(row.max(initial=base - 1)) + 1 - base for row, base in zip(coords, bases, strict=True))
    for axis, base in enumerate(bases):
        if least[axis] < base or (shape and extents[axis] > shape[axis]):
            is_wrong = coords[axis] < base if least[axis] < base or not shape else coords[axis] - base >= shape[axis]
            line = text.line_of(header.first, int(is_wrong.argmax()))
            bounds = f"from {base} to {shape[axis] + base - 1}" if shape else f"from {base}"
            remedy = ". If it counts from 0, give base=0." * (least[axis] == 0 < base)
            raise text.refusal(line.number, f"it has {line.fields[axis]} on axis {axis}, which runs {bounds}{remedy}")
    if is_guess and len(set(bases)) > 1:
        message = (
            f"{text.path} has a 0 on some axes only, so it is read with base={tuple(bases)}. Give base= to be sure."
        )
        warnings.warn(message, stacklevel=4)
    coords -= np.array(bases, coords.dtype)[:, None]
    return shape or extents


def _values(parts: Array) -> Array:
    if len(parts) == 2:
        return np.ascontiguousarray(parts.T).view(np.complex128)[:, 0]
    return parts[0] if len(parts) else np.ones(parts.shape[1])


def _mirrored(text: Text, header: _Header, coords: Array, values: Array, shape: Shape) -> tuple[Array, Array]:
    if shape[0] != shape[1]:
        raise ValueError(f"shape={shape} is not square, and the matrix in {text.path} is {header.symmetry}")
    is_off, is_above = operator.ne(*coords), operator.lt(*coords)
    if 0 < is_above.sum() < is_off.sum():
        listed, folded = (Pattern.of(list(each), values, shape)[0] for each in (coords, np.sort(coords, axis=0)))
        if len(folded) < len(listed):
            reason = f"a {header.symmetry} matrix lists one triangle, and this lists both. Its banner must say general."
            raise text.refusal(text.line_of(header.first, int(is_above.argmax())).number, reason)
    mirror: Any = _MIRRORS[header.symmetry]
    return np.hstack([coords, coords[::-1, is_off]]), np.concatenate([values, mirror(values[is_off])])
