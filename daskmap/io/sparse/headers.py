"""Reads the header of a sparse tensor's file.

A .tns file has none, as in FROSTT, or else ParTI's or pyttb's. A .mtx or .ttx file has Matrix Market's.

ParTI's is a line with the number of axes, and optionally of entries, and then a line of extents. pyttb's starts with
`sptensor`.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from daskmap.io.sparse.text import Line, TextFile, quote
from daskmap.program.box import Shape
from daskmap.program.op import DType

_REAL = np.dtype((np.float64, (1,)))
_VALUE_DTYPES = {
    "real": _REAL,
    "double": _REAL,
    "integer": np.dtype((np.int64, (1,))),
    "complex": np.dtype((np.float64, (2,))),
    "unsigned-integer": np.dtype((np.uint64, (1,))),
    "pattern": np.dtype((np.float64, (0,))),
}
"""The dtype of each of Matrix Market's fields. Its shape is the count of numbers that make one value."""
MIRRORS = {"general": None, "symmetric": np.positive, "skew-symmetric": np.negative, "hermitian": np.conjugate}
"""For each symmetry, the function that gives the value across the diagonal."""
_BANNER_WORDS = (("matrix", "tensor", "vector"), ("coordinate", "array"), tuple(_VALUE_DTYPES), tuple(MIRRORS))
"""The words that may stand in each of a banner's four places."""
_MAX_TNS_HEADER_LINES = 4
_MAX_ORDER_DIGITS = 9


@dataclass(frozen=True, slots=True)
class Header:
    """What a file says of its tensor ahead of the entries. What it does not say is None."""

    first_line: int
    """The number of the line at which the entries start."""
    order: int
    """The count of axes."""
    shape: Shape | None = None
    count: int | None = None
    """The count of entries that the file lists."""
    base: int | None = None
    """The number from which coordinates count."""
    value_dtype: DType = _REAL
    symmetry: str = "general"
    is_dense: bool = False
    """Whether the file has a value for each place, first axis fastest, and no coordinates."""


def read_header(file: TextFile, shape: Shape | None) -> Header:
    """Return the file's header. A file that is empty takes its order from `shape`."""
    if banner := file.banner():
        return _read_matrix_market(file, banner)
    return _read_tns(file, shape)


def _read_tns(file: TextFile, shape: Shape | None) -> Header:
    """Tell the kinds of .tns file apart by their first lines."""
    lines = list(itertools.islice(file.lines(), _MAX_TNS_HEADER_LINES))
    if not file.path.lower().removesuffix(".gz").endswith(".tns"):
        raise file.error(1, "it should start with a banner, such as %%MatrixMarket matrix coordinate real general")
    if not lines:
        if shape is None:
            raise file.error(None, "it has no entries, so its shape is unknown. Give it with shape=.")
        return Header(first_line=1, order=len(shape))

    first = lines[0]
    if first.fields == ["sptensor"]:
        extents = _parse_extents(file, lines[1:], "the count of axes", width=1)
        count_line = _require_line(file, lines, 3)
        (count,) = file.parse_integers(count_line, "the count of entries", 1)
        return Header(count_line.number + 1, len(extents), extents, count, base=1)
    if first.fields in (["tensor"], ["matrix"], ["ktensor"]):
        raise file.error(first.number, f"this is pyttb's {first.fields[0]}, and only its sptensor is sparse")
    if len(first.fields) == 1:
        extents = _parse_extents(file, lines, "an entry, or the count of axes", width=1)
        return Header(lines[1].number + 1, len(extents), extents)
    if _starts_with_two_counts(lines):
        extents = _parse_extents(file, lines, "the counts of axes and of entries", width=2)
        return Header(lines[1].number + 1, len(extents), extents, count=int(first.fields[1]))
    return Header(first.number, order=len(first.fields) - 1)


def _starts_with_two_counts(lines: Sequence[Line]) -> bool:
    """Return whether the first line has the counts of axes and of entries, and is not an entry of a vector."""
    field = lines[0].fields[0]
    order = int(field[:_MAX_ORDER_DIGITS]) if field.isdecimal() else 0
    widths = [len(line.fields) for line in lines]
    return widths[:3] == [2, order, order + 1] or (widths == [2, order] and order != 2)


def _require_line(file: TextFile, lines: Sequence[Line], position: int) -> Line:
    if position >= len(lines):
        raise file.error(None, "it ends within its header")
    return lines[position]


def _parse_extents(file: TextFile, lines: Sequence[Line], meaning: str, width: int) -> Shape:
    """Return the extents on the second line. The first has `width` integers, and starts with the count of axes."""
    order, *_ = file.parse_integers(_require_line(file, lines, 0), meaning, width)
    extents_line = _require_line(file, lines, 1)
    return tuple(file.parse_integers(extents_line, f"the extents of {order} axes", order))


def _read_matrix_market(file: TextFile, banner: Line) -> Header:
    words = banner.fields[: len(_BANNER_WORDS)]
    for word, known in itertools.zip_longest(words, _BANNER_WORDS, fillvalue=""):
        if word not in known:
            raise file.error(banner.number, f"the banner has {quote(word)} where one of {', '.join(known)} belongs")
    kind, layout, field, symmetry = words
    is_dense = layout == "array"
    size_line = _require_line(file, list(itertools.islice(file.lines(), 1)), 0)
    shape, count = _parse_size_line(file, size_line, kind, is_dense)
    if is_dense and field == "pattern":
        raise file.error(banner.number, "an array needs values, so it cannot be a pattern")
    if field == "unsigned-integer" and symmetry == "skew-symmetric":
        raise file.error(banner.number, "a skew-symmetric matrix needs values with a sign")
    if symmetry != "general":
        if shape != (shape[0], shape[0]):
            raise file.error(size_line.number, f"only a square matrix can be {symmetry}, and this has shape {shape}")
        if is_dense:
            # It lists one triangle, and the diagonal too unless that must be zero.
            diagonal = 0 if symmetry == "skew-symmetric" else shape[0]
            count = (count - shape[0]) // 2 + diagonal
    return Header(
        first_line=size_line.number + 1,
        order=len(shape),
        shape=shape,
        count=count,
        base=1,
        value_dtype=_VALUE_DTYPES[field],
        symmetry=symmetry,
        is_dense=is_dense,
    )


def _parse_size_line(file: TextFile, line: Line, kind: str, is_dense: bool) -> tuple[Shape, int]:
    """Return the shape and the count of entries. A dense array's line has only the shape."""
    extent_fields = len(line.fields) if is_dense else len(line.fields) - 1
    order = {"matrix": 2, "vector": 1}.get(kind, max(extent_fields, 1))
    if is_dense:
        extents = file.parse_integers(line, f"{order} extents", order)
        return tuple(extents), math.prod(extents)
    *extents, count = file.parse_integers(line, f"{order} extents and the count of entries", order + 1)
    return tuple(extents), count
