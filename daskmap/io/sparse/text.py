"""The lines of a sparse tensor's file: a few of a header, then a table that Arrow or NumPy parses.

Comments start with # or %. Tabs, blank lines, Windows line ends and a byte-order mark change nothing. A malformed line
raises `FormatError`, with the file, the line and the cause.
"""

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

_BATCH_LINES = 1 << 14
"""NumPy parses this many lines at once."""
_SCANNED_BYTES = 1 << 20
_MAX_QUOTED_CHARACTERS = 60
_EXACT_IN_FLOAT64 = 2**53
"""A float64 holds every integer below this."""
_VALUE_DESCRIPTIONS = ("no value", "a value", "a real and an imaginary part")
"""What an entry has after its coordinates, by the count of those fields."""


class Line(NamedTuple):
    """A line's number, from 1, and its fields without any comment."""

    number: int
    fields: list[str]


@dataclass(frozen=True, slots=True)
class TextFile:
    """A file of text, perhaps gzipped. Each method reads it afresh from the start."""

    path: str

    def error(self, line: int | None, reason: str) -> FormatError:
        """Return an error that names the file, and the line if one is at fault."""
        place = f"{self.path}, line {line}" if line else self.path
        return FormatError(f"{place}: {reason}")

    def banner(self) -> Line | None:
        """Return Matrix Market's banner, which looks like a comment, without its first word."""
        for number, text in self._numbered_lines():
            fields = text.lower().split()
            if fields and fields[0].lstrip("%") == "matrixmarket":
                return Line(number, fields[1:])
            if fields and fields[0][0] not in "#%":
                break
        return None

    def lines(self, first: int = 1) -> Iterator[Line]:
        """Yield the lines from number `first` on, except those that are blank or only a comment."""
        return _split_lines(self._numbered_lines(first))

    def line_of_row(self, first: int, row: int) -> Line:
        """Return the line that holds a row of the table which starts at line `first`."""
        return next(itertools.islice(self.lines(first), row, None))

    def parse_integers(self, line: Line, meaning: str, count: int) -> list[int]:
        """Return the `count` non-negative integers on a line of the header. An error calls them `meaning`."""
        with contextlib.suppress(ValueError):
            numbers = [int(field) for field in line.fields]
            if len(numbers) == count and all(0 <= number < 2**63 for number in numbers):
                return numbers
        found = quote(" ".join(line.fields))
        raise self.error(line.number, f"it should have {meaning}, and has {found}{_comma_hint(line)}")

    def read_table(self, first: int, order: int, value_dtype: DType) -> tuple[Array, Array]:
        """Return the coordinates and the values of the entries from line `first` on.

        The coordinates have a row for each axis. The values have one for each of their parts: none, one or two.
        """
        import pyarrow

        if start := next(self.lines(first), None):
            with contextlib.suppress(pyarrow.ArrowInvalid, OSError):
                if not self._may_have_hexadecimal(start.number):
                    return self._read_with_arrow(start, order, value_dtype)
        return self._read_with_numpy(first, order, value_dtype)

    @property
    def _is_gzipped(self) -> bool:
        return self.path.lower().endswith(".gz")

    @contextlib.contextmanager
    def _open(self) -> Iterator[TextIO]:
        opener: Any = gzip.open if self._is_gzipped else open
        try:
            with opener(self.path, "rt", encoding="utf-8-sig", errors="replace") as file:
                yield file
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise self.error(None, f"it is not a whole gzip file ({error})") from None

    def _numbered_lines(self, first: int = 1) -> Iterator[tuple[int, str]]:
        most = LIMITS["characters in a line of a sparse file"]
        with self._open() as file:
            for number, text in enumerate(iter(lambda: file.readline(most + 1), ""), 1):
                if "\0" in text:
                    raise self.error(number, "this is not text in UTF-8 or ASCII. If it is gzipped, name it .gz.")
                if len(text) > most:
                    raise self.error(number, f"it has more than {most:,} characters")
                if number >= first:
                    yield number, text

    def _open_bytes(self) -> Any:
        import pyarrow

        return pyarrow.input_stream(self.path, "gzip" if self._is_gzipped else None)

    def _may_have_hexadecimal(self, first: int) -> bool:
        """Return whether there is an x from line `first` on. Arrow takes 0xFFFFFFFF for a number, and makes it -1."""
        header = itertools.islice(self._numbered_lines(), first - 1)
        in_header = sum(text.count("x") + text.count("X") for _, text in header)
        with self._open_bytes() as file:
            blocks = iter(lambda: file.read(_SCANNED_BYTES), b"")
            in_file = sum(block.count(letter) for block in blocks for letter in (b"x", b"X") if letter in block)
        return in_file > in_header

    def _read_with_arrow(self, start: Line, order: int, value_dtype: DType) -> tuple[Array, Array]:
        """Read a table as programs write it, with one space or tab between fields. Arrow is several times faster."""
        import pyarrow.csv

        (value_parts,) = value_dtype.shape
        dtypes = [np.dtype(np.int32)] * order + [value_dtype.base] * value_parts
        types = {str(n): pyarrow.from_numpy_dtype(dtype) for n, dtype in enumerate(dtypes)}
        _, text = next(self._numbered_lines(start.number))
        with self._open_bytes() as file:
            table = pyarrow.csv.read_csv(
                file,
                pyarrow.csv.ReadOptions(skip_rows=start.number - 1, column_names=list(types)),
                pyarrow.csv.ParseOptions(delimiter="\t" if "\t" in text else " ", quote_char=False),
                pyarrow.csv.ConvertOptions(column_types=types, null_values=[]),
            )
        coords = np.empty((order, len(table)), np.int32)
        values = np.empty((value_parts, len(table)), value_dtype.base)
        for row, column in zip((*coords, *values), table.columns, strict=True):
            np.concatenate([np.from_dlpack(chunk) for chunk in column.chunks], out=row)
        return coords, values

    def _read_with_numpy(self, first: int, order: int, value_dtype: DType) -> tuple[Array, Array]:
        """Read any table, in batches. One that NumPy cannot parse is taken line by line."""
        record = np.dtype([("coords", np.int64, (order,)), ("value", value_dtype)])
        numbered = self._numbered_lines(first)
        parts = [np.empty(0, record)]
        while batch := list(itertools.islice(numbered, _BATCH_LINES)):
            try:
                parts.append(_parse_batch([text for _, text in batch], record))
            except ValueError:  # A comment after %, an integer written as 1.0e+00, or a line to refuse.
                entries = [self._parse_entry(line, order, value_dtype) for line in _split_lines(batch)]
                parts.append(np.array(entries, record))
        table = np.concatenate(parts)
        return np.ascontiguousarray(table["coords"].T), table["value"].T

    def _parse_entry(self, line: Line, order: int, value_dtype: DType) -> tuple[list[Any], list[Any]]:
        (value_parts,) = value_dtype.shape
        fields = line.fields
        if len(fields) != order + value_parts:
            found = format_count(len(fields), "field")
            wanted = f"{format_count(order, 'coordinate')} and {_VALUE_DESCRIPTIONS[value_parts]}"
            raise self.error(line.number, f"it has {found}, where an entry has {wanted}{_comma_hint(line)}")
        int64 = np.dtype(np.int64)
        coords = [self._parse_number(line, each, int64, "coordinate") for each in fields[:order]]
        value = [self._parse_number(line, each, value_dtype.base, "value") for each in fields[order:]]
        return coords, value

    def _parse_number(self, line: Line, field: str, dtype: DType, meaning: str) -> Any:
        if "_" not in field:  # Python would read 1_000 as a number.
            with contextlib.suppress(ValueError, OverflowError):
                number = float(field)
                if dtype.kind == "f":
                    return number
                if number.is_integer():
                    is_exact = abs(number) < _EXACT_IN_FLOAT64
                    return dtype.type(int(number) if is_exact else int(field))
        kind = "a number" if dtype.kind == "f" else "an integer of 64 bits"
        raise self.error(line.number, f"the {meaning} {quote(field)} is not {kind}{_comma_hint(line)}")


def quote(text: str) -> str:
    """Return the text in quotes, cut short enough for an error message."""
    if len(text) > _MAX_QUOTED_CHARACTERS:
        text = text[:_MAX_QUOTED_CHARACTERS] + "…"
    return repr(text)


def _split_lines(numbered: Iterable[tuple[int, str]]) -> Iterator[Line]:
    for number, text in numbered:
        if fields := text.partition("#")[0].partition("%")[0].split():
            yield Line(number, fields)


def _comma_hint(line: Line) -> str:
    if any("," in field or ";" in field for field in line.fields):
        return ". Fields are separated by spaces or tabs, and decimals have a point."
    return ""


def _parse_batch(lines: Iterable[str], record: DType) -> Array:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # NumPy warns of a table without rows.
        warnings.simplefilter("error", DeprecationWarning)  # Older NumPy reads 1.5 as the integer 1.
        return np.loadtxt(lines, record, ndmin=1)
