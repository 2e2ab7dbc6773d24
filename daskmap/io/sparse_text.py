"""The lines of a sparse tensor's file: a few of a header, then a table that NumPy parses."""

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
from daskmap.program.op import Array, DType

_BATCH = 1 << 14
"""Lines that are tried at once, in search of a malformed one."""


class Line(NamedTuple):
    number: int
    fields: list[str]


@dataclass(frozen=True, slots=True)
class Text:
    path: str

    def refusal(self, line: int | None, reason: str) -> FormatError:
        return FormatError(f"{self.path}, line {line}: {reason}" if line else f"{self.path}: {reason}")

    @contextlib.contextmanager
    def _opened(self) -> Iterator[TextIO]:
        opener: Any = gzip.open if self.path.lower().endswith(".gz") else open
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

    def _numbered(self) -> Iterator[tuple[int, str]]:
        most = LIMITS["characters in a line of a sparse file"]
        with self._opened() as file:
            for number, text in enumerate(iter(lambda: file.readline(most + 1), ""), 1):
                if "\0" in text:
                    raise self.refusal(number, "this is not text in UTF-8 or ASCII. If it is gzipped, name it .gz.")
                if len(text) > most:
                    raise self.refusal(number, f"it has more than {most:,} characters")
                yield number, text

    def lines(self, first: int = 1) -> Iterator[Line]:
        """Those from that number on that are more than a comment."""
        for number, text in itertools.islice(self._numbered(), first - 1, None):
            if fields := text.partition("#")[0].partition("%")[0].split():
                yield Line(number, fields)

    def line_of(self, first: int, row: int) -> Line:
        """Of a row of the table that starts at the line `first`."""
        return next(itertools.islice(self.lines(first), row, None))

    def integers(self, line: Line, meaning: str, count: int | None = None) -> list[int]:
        """A line of the header."""
        try:
            numbers = [int(field) for field in line.fields]
        except ValueError:
            numbers = [-1]
        if not all(0 <= number < 2**63 for number in numbers) or count not in (None, len(numbers)):
            raise self.refusal(line.number, f"it should have {meaning}, and has {quoted(' '.join(line.fields))}")
        return numbers

    def table(self, first: int, order: int, value: DType, comment: str) -> Array:
        """A record of "coords" and "value" for each line from that number on."""
        record = np.dtype([("coords", np.int64, (order,)), ("value", value)])
        with contextlib.suppress(ValueError), self._opened() as file:
            return _parsed(file, record, skiprows=first - 1, comments=comment)
        # Slowly: for a comment of the other kind, an integer written as 1.0e+00, or the line to refuse.
        lines, parts = self.lines(first), [np.empty(0, record)]
        while batch := list(itertools.islice(lines, _BATCH)):
            try:
                parts.append(_parsed((" ".join(line.fields) for line in batch), record))
            except ValueError:
                parts.append(np.array([self._record(line, order, value) for line in batch], record))
        return np.concatenate(parts)

    def _record(self, line: Line, order: int, value: DType) -> tuple[list[Any], Any]:
        (count,), fields = value.shape, line.fields
        if len(fields) != order + count:
            wanted = f"{order} coordinates and {['no value', 'a value', 'a real and an imaginary part'][count]}"
            raise self.refusal(line.number, f"it has {len(fields)} fields, where an entry has {wanted}{hint(line)}")
        coords = [self._number(line, field, np.dtype(np.int64), "coordinate") for field in fields[:order]]
        return coords, [self._number(line, field, value.base, "value") for field in fields[order:]]

    def _number(self, line: Line, field: str, dtype: DType, meaning: str) -> Any:
        with contextlib.suppress(ValueError, OverflowError):
            if "_" not in field and dtype.kind == "f":
                return float(field)
            if "_" not in field and float(field).is_integer():
                return dtype.type(int(field) if abs(float(field)) >= 2**53 else int(float(field)))
        kind = "a number" if dtype.kind == "f" else "an integer of 64 bits"
        raise self.refusal(line.number, f"the {meaning} {quoted(field)} is not {kind}{hint(line)}")


def quoted(text: str) -> str:
    return repr(text if len(text) <= 60 else text[:60] + "…")


def hint(line: Line) -> str:
    has_commas = any("," in field or ";" in field for field in line.fields)
    return ". Fields are separated by spaces or tabs, and decimals have a point." * has_commas


def _parsed(lines: Iterable[str], record: DType, **options: Any) -> Array:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # Of a table without rows.
        warnings.simplefilter("error", DeprecationWarning)  # Older NumPy reads 1.5 as the integer 1.
        return np.loadtxt(lines, record, ndmin=1, **options)
