"""The lines of a sparse tensor's file: a few of a header, then a table that Arrow or NumPy parses."""

import contextlib
import gzip
import itertools
import warnings
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TextIO

import numpy as np

from daskmap.errors import LIMITS, FormatError
from daskmap.formatting import format_count
from daskmap.program.op import Array, DType

_BATCH = 1 << 14
"""Lines that NumPy is given at once."""


class Line(NamedTuple):
    number: int
    fields: list[str]


@dataclass(frozen=True, slots=True)
class Text:
    path: str

    def refusal(self, line: int | None, reason: str) -> FormatError:
        return FormatError(f"{self.path}, line {line}: {reason}" if line else f"{self.path}: {reason}")

    @property
    def _is_gzipped(self) -> bool:
        return self.path.lower().endswith(".gz")

    @contextlib.contextmanager
    def _opened(self) -> Iterator[TextIO]:
        opener: Any = gzip.open if self._is_gzipped else open
        try:
            with opener(self.path, "rt", encoding="utf-8-sig", errors="replace") as file:
                yield file
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise self.refusal(None, f"it is not a whole gzip file ({error})") from None

    def banner(self) -> Line | None:
        """Matrix Market's, which looks like a comment."""
        for number, text in self._numbered():
            if (fields := text.lower().split()) and fields[0].lstrip("%") == "matrixmarket":
                return Line(number, fields[1:])
            if fields and fields[0][0] not in "#%":
                break
        return None

    def _numbered(self, first: int = 1) -> Iterator[tuple[int, str]]:
        most = LIMITS["characters in a line of a sparse file"]
        with self._opened() as file:
            for number, text in enumerate(iter(lambda: file.readline(most + 1), ""), 1):
                if "\0" in text:
                    raise self.refusal(number, "this is not text in UTF-8 or ASCII. If it is gzipped, name it .gz.")
                if len(text) > most:
                    raise self.refusal(number, f"it has more than {most:,} characters")
                if number >= first:
                    yield number, text

    def lines(self, first: int = 1) -> Iterator[Line]:
        """Those from that number on that are more than a comment."""
        return _split(self._numbered(first))

    def line_of(self, first: int, row: int) -> Line:
        """Of a row of the table that starts at the line `first`."""
        return next(itertools.islice(self.lines(first), row, None))

    def integers(self, line: Line, meaning: str, count: int) -> list[int]:
        """A line of the header."""
        try:
            numbers = [int(field) for field in line.fields]
        except ValueError:
            numbers = [-1]
        if not all(0 <= number < 2**63 for number in numbers) or len(numbers) != count:
            found = quoted(" ".join(line.fields))
            raise self.refusal(line.number, f"it should have {meaning}, and has {found}{_hint(line)}")
        return numbers

    def table(self, first: int, order: int, value: DType) -> tuple[Array, Array]:
        """From that line on: the coordinates, with a row for each axis; and the values, with one for each part."""
        import pyarrow

        if start := next(self.lines(first), None):
            with contextlib.suppress(pyarrow.ArrowInvalid, OSError):
                return self._regular(start, order, value)
        record, numbered = np.dtype([("coords", np.int64, (order,)), ("value", value)]), self._numbered(first)
        parts = [np.empty(0, record)]
        while batch := list(itertools.islice(numbered, _BATCH)):
            try:
                parts.append(_parsed([text for _, text in batch], record))
            except ValueError:  # A comment of the other kind, an integer written as 1.0e+00, or a line to refuse.
                parts.append(np.array([self._record(line, order, value) for line in _split(batch)], record))
        table = np.concatenate(parts)
        return np.ascontiguousarray(table["coords"].T), table["value"].T

    def _regular(self, start: Line, order: int, value: DType) -> tuple[Array, Array]:
        """As programs write it, with one space or tab between fields. Arrow reads that several times faster."""
        import pyarrow.csv

        dtypes = [np.dtype(np.int32)] * order + [value.base] * value.shape[0]
        types = {str(n): pyarrow.from_numpy_dtype(dtype) for n, dtype in enumerate(dtypes)}
        _, text = next(self._numbered(start.number))
        with pyarrow.input_stream(self.path, "gzip" if self._is_gzipped else None) as file:
            table = pyarrow.csv.read_csv(
                file,
                pyarrow.csv.ReadOptions(skip_rows=start.number - 1, column_names=list(types)),
                pyarrow.csv.ParseOptions(delimiter="\t" if "\t" in text else " ", quote_char=False),
                pyarrow.csv.ConvertOptions(column_types=types, null_values=[]),
            )
        coords, values = np.empty((order, len(table)), np.int32), np.empty((*value.shape, len(table)), value.base)
        for row, column in zip((*coords, *values), table.columns, strict=True):
            np.concatenate([np.from_dlpack(chunk) for chunk in column.chunks], out=row)
        return coords, values

    def _record(self, line: Line, order: int, value: DType) -> tuple[list[Any], Any]:
        (count,), fields = value.shape, line.fields
        if len(fields) != order + count:
            parts = ["no value", "a value", "a real and an imaginary part"][count]
            found, wanted = format_count(len(fields), "field"), f"{format_count(order, 'coordinate')} and {parts}"
            raise self.refusal(line.number, f"it has {found}, where an entry has {wanted}{_hint(line)}")
        coords = [self._number(line, field, np.dtype(np.int64), "coordinate") for field in fields[:order]]
        return coords, [self._number(line, field, value.base, "value") for field in fields[order:]]

    def _number(self, line: Line, field: str, dtype: DType, meaning: str) -> Any:
        with contextlib.suppress(ValueError, OverflowError):
            if "_" not in field and dtype.kind == "f":
                return float(field)
            if "_" not in field and float(field).is_integer():
                return dtype.type(int(field) if abs(float(field)) >= 2**53 else int(float(field)))
        kind = "a number" if dtype.kind == "f" else "an integer of 64 bits"
        raise self.refusal(line.number, f"the {meaning} {quoted(field)} is not {kind}{_hint(line)}")


def _split(numbered: Iterable[tuple[int, str]]) -> Iterator[Line]:
    for number, text in numbered:
        if fields := text.partition("#")[0].partition("%")[0].split():
            yield Line(number, fields)


def quoted(text: str) -> str:
    return repr(text if len(text) <= 60 else text[:60] + "…")


def _hint(line: Line) -> str:
    has_commas = any("," in field or ";" in field for field in line.fields)
    return ". Fields are separated by spaces or tabs, and decimals have a point." * has_commas


def _parsed(lines: Iterable[str], record: DType) -> Array:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # Of a table without rows.
        warnings.simplefilter("error", DeprecationWarning)  # Older NumPy reads 1.5 as the integer 1.
        return np.loadtxt(lines, record, ndmin=1)
