"""The headers of sparse files: none, as in FROSTT's .tns; ParTI's and pyttb's; and Matrix Market's, as in .ttx too."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from daskmap.io.sparse.text import Line, Text, quoted
from daskmap.program.box import Shape
from daskmap.program.op import DType

_REAL = np.dtype((np.float64, (1,)))
_FIELDS = {
    "real": _REAL, "double": _REAL, "integer": np.dtype((np.int64, (1,))), "complex": np.dtype((np.float64, (2,))),
    "unsigned-integer": np.dtype((np.uint64, (1,))), "pattern": np.dtype((np.float64, (0,))),
}  # fmt: skip
MIRRORS = {"general": None, "symmetric": np.positive, "skew-symmetric": np.negative, "hermitian": np.conjugate}
_BANNER = (("matrix", "tensor", "vector"), ("coordinate", "array"), tuple(_FIELDS), tuple(MIRRORS))


@dataclass(frozen=True, slots=True)
class Header:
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


def header_of(text: Text, shape: Shape | None) -> Header:
    """A file that is empty takes its order from `shape`."""
    return _matrix_market(text, banner) if (banner := text.banner()) else _tns(text, shape)


def _tns(text: Text, shape: Shape | None) -> Header:
    lines = list(itertools.islice(text.lines(), 4))
    if not text.path.lower().removesuffix(".gz").endswith(".tns"):
        raise text.refusal(1, "it should start with a banner, such as %%MatrixMarket matrix coordinate real general")
    if not lines:
        if shape is None:
            raise text.refusal(None, "it has no entries, so its shape is unknown. Give it with shape=.")
        return Header(1, len(shape))
    first, widths = lines[0], [len(line.fields) for line in lines]
    if first.fields == ["sptensor"]:
        extents = _extents(text, lines[1:], "the count of axes", 1)
        (count,) = text.integers(_line(text, lines, 3), "the count of entries", 1)
        return Header(lines[3].number + 1, len(extents), extents, count, base=1)
    if first.fields in (["tensor"], ["matrix"], ["ktensor"]):
        raise text.refusal(first.number, f"this is pyttb's {first.fields[0]}, and only its sptensor is sparse")
    if widths[0] == 1:
        extents = _extents(text, lines, "an entry, or the count of axes", 1)
        return Header(lines[1].number + 1, len(extents), extents)
    order = int(first.fields[0][:9]) if first.fields[0].isdecimal() else 0
    if widths[:3] == [2, order, order + 1] or (widths == [2, order] and order != 2):
        extents = _extents(text, lines, "the counts of axes and of entries", 2)
        return Header(lines[1].number + 1, len(extents), extents, int(first.fields[1]))
    return Header(first.number, widths[0] - 1)


def _line(text: Text, lines: Sequence[Line], position: int) -> Line:
    if position >= len(lines):
        raise text.refusal(None, "it ends within its header")
    return lines[position]


def _extents(text: Text, lines: Sequence[Line], meaning: str, fields: int) -> Shape:
    """From a line that starts with their count, and a line of them."""
    order, *_ = text.integers(_line(text, lines, 0), meaning, fields)
    return tuple(text.integers(_line(text, lines, 1), f"the extents of {order} axes", order))


def _matrix_market(text: Text, banner: Line) -> Header:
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
    return Header(line.number + 1, order, shape, count, 1, _FIELDS[field], symmetry, lists_all)
