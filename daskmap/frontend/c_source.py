"""Preprocesses C source into tokens that know their lines."""

import copy
import io
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pcpp

from daskmap.errors import LIMITS, FormatError, LimitExceeded, check_limit

_PREDEFINED = {
    "M_PI": "3.14159265358979323846", "M_E": "2.7182818284590452354", "M_SQRT2": "1.41421356237309504880",
    "FLT_EPSILON": "0x1p-23f", "DBL_EPSILON": "0x1p-52", "true": 1, "false": 0, "__STDC__": 1,
    "__STDC_VERSION__": "201710L",
}  # fmt: skip
_MAX_TOKENS = 1_000_000
"""The most tokens that includes and macros may produce."""
_MAX_INCLUDE_DEPTH = 50
_NO_FILE = "<text>"
"""What pcpp is told to call a source that was given as text."""
_MACRO_NAME = re.compile(r"[A-Za-z_]\w*(\(.*\))?")
_NUMBER = re.compile(r"\.|\.?\d([eEpP][+-]|[\w.])*")
"""A preprocessing number, or the point with which one may start."""


class SourceLine(NamedTuple):
    """A line of a file. The file's name is empty for a source that was given as text."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}, line {self.line}" if self.file else f"line {self.line}"

    def error(self, reason: str) -> FormatError:
        """Return an error that names this line, for the caller to raise."""
        return FormatError(f"{self}: {reason}")


class CToken(NamedTuple):
    """A token after preprocessing, with the line that it came from."""

    text: str
    location: SourceLine


def read_source(path: Path) -> str:
    """Return the text of a C file. One that is too large or is not text is refused."""
    with path.open("rb") as file:
        data = file.read(LIMITS["bytes of C source"] + 1)
    check_limit("bytes of C source", max(len(data), path.stat().st_size))
    if b"\0" in data:
        raise FormatError(f"{path} is not text in UTF-8 or ASCII. If it is C, save it as UTF-8.")
    return data.decode("utf-8-sig", errors="replace")


def _join_numbers(tokens: Iterable[Any]) -> list[Any]:
    """Return pcpp's tokens with each number as one.

    pcpp cuts 1.5e-3f into seven tokens, of which `e` and `f` could be taken for macros. Its ## leaves pieces too.
    """
    joined: list[Any] = []
    for token in tokens:
        follows_number = joined and _NUMBER.fullmatch(joined[-1].value)
        if follows_number and _NUMBER.fullmatch(joined[-1].value + token.value):
            joined[-1] = copy.copy(joined[-1])
            joined[-1].value += token.value
        else:
            joined.append(token)
    return joined


class PreprocessedSource(pcpp.Preprocessor):  # type: ignore[misc]
    """Runs the preprocessor on a source, and holds the resulting `tokens`. Its public methods override pcpp's.

    Headers that are not found are left out, as the system's always are: a stencil needs nothing of them.
    """

    def __init__(self, text: str, path: Path | None, define: Mapping[str, Any], include: Iterable[Path]) -> None:
        super().__init__()
        self.missing_headers: list[str] = []
        """The headers in quotes that were not found."""
        self.rewrite_paths: list[Any] = []
        self._main_file = str(path or _NO_FILE)
        self._token_count = 0
        for name, value in {**_PREDEFINED, **define}.items():
            self._define_macro(name, value)
        for directory in include:
            self.add_path(os.fspath(directory))
        self.parse(text.removeprefix("\ufeff"), self._main_file)
        try:
            output = _join_numbers(iter(self.token, None))
            output = [each for each in output if each.type not in self.t_WS and each.value.strip()]
        except (IndexError, AttributeError, TypeError):  # pcpp raises these for a directive that lacks its operand.
            raise self._last_directive().error("this directive is malformed") from None
        self.tokens = [CToken(each.value, self._locate(each.source, each.lineno)) for each in output]

    def _define_macro(self, name: str, value: Any) -> None:
        if not _MACRO_NAME.fullmatch(name):
            raise ValueError(f"{name!r} is not the name of a macro")
        if isinstance(value, bool):
            value = int(value)
        for line in self.group_lines(f"{name} {value}", self._main_file):
            self.define(line)

    def _locate(self, file: str | None, line: int) -> SourceLine:
        """Return that line of one of pcpp's files. The main file is named as the user gave it."""
        if file not in (None, os.path.abspath(self._main_file)):
            return SourceLine(str(file), line)
        return SourceLine("" if self._main_file == _NO_FILE else self._main_file, line)

    def _last_directive(self) -> SourceLine:
        last = self.lastdirective
        return self._locate(last.source, last.lineno) if last else self._locate(None, 1)

    def _count_tokens(self, count: int) -> None:
        self._token_count += count
        if self._token_count > _MAX_TOKENS:
            raise LimitExceeded(f"the source's macros and includes come to more than {_MAX_TOKENS:,} tokens")

    def group_lines(self, text: str, source: str) -> Iterator[list[Any]]:
        for line in super().group_lines(text.replace("\f", " "), source):
            self._count_tokens(len(line))
            yield _join_numbers(line)

    def expand_macros(self, tokens: list[Any], expanding_from: Sequence[str] = ()) -> list[Any]:
        expanded = super().expand_macros(tokens, list(expanding_from))
        produced = len(expanded) if expanding_from else 0
        self._count_tokens(produced + 1)
        return expanded

    def on_error(self, file: str, line: int, message: str) -> None:
        raise self._locate(file, line).error(message)

    def on_file_open(self, is_system_include: bool, path: str) -> io.StringIO:
        if self.include_depth > _MAX_INCLUDE_DEPTH:
            raise self._last_directive().error(f"includes are nested more than {_MAX_INCLUDE_DEPTH} deep")
        if not os.path.isfile(path):
            raise FileNotFoundError(path)
        return io.StringIO(read_source(Path(path)))

    def on_include_not_found(self, is_malformed: bool, is_system_include: bool, directory: str, name: str) -> None:
        if is_malformed:
            raise self._last_directive().error("this #include names no file")
        if not is_system_include:
            self.missing_headers.append(name)
        raise pcpp.OutputDirective(pcpp.Action.IgnoreAndRemove)

    def on_directive_unknown(self, directive: Any, tokens: list[Any], ifpassthru: bool, preceding: list[Any]) -> Any:
        """Raise for an #error. Keep the two pragmas in the output by returning None, and drop the rest by True."""
        words = "".join(each.value for each in tokens).strip()
        if directive.value == "error":
            self.on_error(directive.source, directive.lineno, f"#error {words}")
        is_marker = directive.value == "pragma" and words in ("scop", "endscop")
        return None if is_marker else True
