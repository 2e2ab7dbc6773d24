"""C source as preprocessed tokens that know their lines."""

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
_MOST_TOKENS = 1_000_000
"""That includes and macros may produce."""
_MOST_INCLUDES = 50
_NUMBER = re.compile(r"\.|\.?\d([eEpP][+-]|[\w.])*")


class Place(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}, line {self.line}" if self.file else f"line {self.line}"

    def refusal(self, reason: str) -> FormatError:
        return FormatError(f"{self}: {reason}")


class Token(NamedTuple):
    text: str
    place: Place


def text_of(path: Path) -> str:
    with path.open("rb") as file:
        data = file.read(LIMITS["bytes of C source"] + 1)
    check_limit("bytes of C source", max(len(data), path.stat().st_size))
    if b"\0" in data:
        raise FormatError(f"{path} is not text in UTF-8 or ASCII. If it is C, save it as UTF-8.")
    return data.decode("utf-8-sig", errors="replace")


def _with_whole_numbers(tokens: Iterable[Any]) -> list[Any]:
    """pcpp cuts 1.5e-3f into seven tokens, of which `e` and `f` could be taken for macros. So does its ##."""
    joined: list[Any] = []
    for token in tokens:
        if joined and _NUMBER.fullmatch(joined[-1].value) and _NUMBER.fullmatch(joined[-1].value + token.value):
            joined[-1] = copy.copy(joined[-1])
            joined[-1].value += token.value
        else:
            joined.append(token)
    return joined


class Preprocessed(pcpp.Preprocessor):  # type: ignore[misc]
    """Headers that are not found are left out, as the system's always are: a stencil needs nothing of them."""

    def __init__(self, text: str, path: Path | None, define: Mapping[str, Any], include: Iterable[Path]) -> None:
        super().__init__()
        self.missing: list[str] = []
        self._root, self._count = str(path or "<text>"), 0
        self.rewrite_paths: list[Any] = []
        for name, value in {**_PREDEFINED, **define}.items():
            if not re.fullmatch(r"[A-Za-z_]\w*(\(.*\))?", name):
                raise ValueError(f"{name!r} is not the name of a macro")
            for line in self.group_lines(f"{name} {int(value) if isinstance(value, bool) else value}", self._root):
                self.define(line)
        for directory in include:
            self.add_path(os.fspath(directory))
        self.parse(text.removeprefix("\ufeff"), self._root)
        try:
            given = [each for each in _with_whole_numbers(iter(self.token, None)) if each.type not in self.t_WS]
            given = [each for each in given if each.value.strip()]
        except (IndexError, AttributeError, TypeError):  # How pcpp meets a directive that lacks its operand.
            raise self._last_place().refusal("this directive is malformed") from None
        self.tokens = [Token(each.value, self._place(each.source, each.lineno)) for each in given]

    def _place(self, source: str | None, line: int) -> Place:
        is_root = source in (None, os.path.abspath(self._root))
        return Place(("" if self._root == "<text>" else self._root) if is_root else str(source), line)

    def _last_place(self) -> Place:
        last = self.lastdirective
        return self._place(last.source, last.lineno) if last else self._place(None, 1)

    def _spend(self, tokens: int) -> None:
        self._count += tokens
        if self._count > _MOST_TOKENS:
            raise LimitExceeded(f"the source's macros and includes come to more than {_MOST_TOKENS:,} tokens")

    def group_lines(self, text: str, source: str) -> Iterator[list[Any]]:
        for line in super().group_lines(text.replace("\f", " "), source):
            self._spend(len(line))
            yield _with_whole_numbers(line)

    def expand_macros(self, tokens: list[Any], expanding_from: Sequence[str] = ()) -> list[Any]:
        expanded = super().expand_macros(tokens, list(expanding_from))
        self._spend(len(expanded) * bool(expanding_from) + 1)
        return expanded

    def on_error(self, file: str, line: int, message: str) -> None:
        raise self._place(file, line).refusal(message)

    def on_file_open(self, is_system_include: bool, path: str) -> io.StringIO:
        if self.include_depth > _MOST_INCLUDES:
            raise self._last_place().refusal(f"includes are nested more than {_MOST_INCLUDES} deep")
        if not os.path.isfile(path):
            raise FileNotFoundError(path)
        return io.StringIO(text_of(Path(path)))

    def on_include_not_found(self, is_malformed: bool, is_system_include: bool, directory: str, name: str) -> None:
        if is_malformed:
            raise self._last_place().refusal("this #include names no file")
        self.missing += [name] * (not is_system_include)
        raise pcpp.OutputDirective(pcpp.Action.IgnoreAndRemove)

    def on_directive_unknown(self, directive: Any, tokens: list[Any], ifpassthru: bool, preceding: list[Any]) -> Any:
        """Of the rest, only the two pragmas stay in the output."""
        words = "".join(each.value for each in tokens).strip()
        if directive.value == "error":
            self.on_error(directive.source, directive.lineno, f"#error {words}")
        return None if directive.value == "pragma" and words in ("scop", "endscop") else True
