"""The outline of a C file, from its tokens alone: where the marked loops are, and what stands around them."""

import itertools
from collections import Counter
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import NamedTuple

from daskmap.frontend.c_source import CToken, SourceLine

_EXTENSION_KEYWORDS = {"__restrict", "__restrict__", "__extension__"}
_ANNOTATIONS = {"__attribute__", "__declspec", "_Alignas", "alignas", "_Pragma"}
"""These extensions have an argument in brackets."""
_CONTROL = {"if", "else", "for", "while", "do", "switch", "case", "default", "return", "goto"}
_ASSIGNMENTS = {"=", "+=", "-=", "*=", "/=", "%=", "&=", "|=", "^=", "<<=", ">>=", "++", "--"}
_CHANGING_PREFIXES = {"++", "--", "&"}
_BEFORE_A_LIST = {"=", "enum", "struct", "union"}
_IN_A_TYPE = {"*", "&", "&&", ":", "::", "<", ">", ">>", ")", "]", "}"}
_AFTER_A_DECLARED_NAME = {";", "=", ",", "(", "["}
_PRAGMA_TOKENS = 3


def _depth_change(text: str, opening: Container[str], closing: Container[str]) -> int:
    """Return 1 for one of the opening brackets, -1 for one of the closing ones, and 0 for any other token."""
    return (text in opening) - (text in closing)


def strip_extensions(tokens: Sequence[CToken]) -> Iterator[CToken]:
    """Yield the tokens without the compilers' extensions that change no value."""
    stream = iter(tokens)
    for token in stream:
        if token.text in _ANNOTATIONS:
            _skip_brackets(stream)
        elif token.text not in _EXTENSION_KEYWORDS:
            yield token


def _skip_brackets(stream: Iterator[CToken]) -> None:
    """Consume the next token, and if that opens a round bracket, all up to its close."""
    depth = 0
    for token in stream:
        depth += _depth_change(token.text, {"("}, {")"})
        if depth <= 0:
            return


class MarkedRegion(NamedTuple):
    """The loops between `#pragma scop` and `#pragma endscop`."""

    pragma: int
    """The position of the first pragma's first token."""
    tokens: Sequence[CToken]


def find_marked_region(tokens: Sequence[CToken], first_line: SourceLine) -> MarkedRegion:
    """Return the file's one marked region. If it has neither that nor a loop, the error names `first_line`."""
    texts = [token.text for token in tokens]
    opens = _find_pragmas(texts, "scop")
    closes = _find_pragmas(texts, "endscop")
    if not opens:
        first_loop = next((token.location for token in tokens if token.text == "for"), first_line)
        raise first_loop.error(
            "there is no #pragma scop. Put it before the loop over time, and #pragma endscop after it."
        )
    if len(opens) > 1:
        raise tokens[opens[1]].location.error("this is a second #pragma scop, and a file can hold one stencil")
    pragma = opens[0]
    if not closes or closes[0] < pragma:
        raise tokens[pragma].location.error("no #pragma endscop follows this #pragma scop")
    return MarkedRegion(pragma, tokens[pragma + _PRAGMA_TOKENS : closes[0]])


def _find_pragmas(texts: list[str], word: str) -> list[int]:
    hashes = [n for n, text in enumerate(texts) if text == "#"]
    return [n for n in hashes if texts[n : n + _PRAGMA_TOKENS] == ["#", "pragma", word]]


def enclosing_function(texts: Sequence[str], position: int) -> Sequence[str]:
    """Return the tokens within the outermost braces around that position."""
    depths = list(itertools.accumulate(_depth_change(text, {"{"}, {"}"}) for text in texts))
    start = next((n for n in range(position, 0, -1) if depths[n] <= 0), 0)
    stop = next((n for n in range(position, len(texts)) if depths[n] <= 0), None)
    return texts[start:stop]


def visible_statements(tokens: Sequence[CToken]) -> tuple[list[list[CToken]], int]:
    """Return the statements and parameters of the blocks that are still open after these tokens, in order.

    The second result is how many of them, from the first, are global.
    """
    open_blocks: list[list[list[CToken]]] = [[]]
    statement: list[CToken] = []
    depth = 0  # Of round brackets and the braces of lists, within the statement.
    for token in tokens:
        if token.text == "{" and not depth and not _is_head_of_list(statement):
            open_blocks.append(_split_parameters(statement))
        elif token.text == "}" and not depth:
            if len(open_blocks) > 1:
                open_blocks.pop()
        elif token.text == ";" and not depth:
            if statement:
                open_blocks[-1].append(statement)
        else:
            depth = max(depth + _depth_change(token.text, {"(", "{"}, {")", "}"}), 0)
            statement.append(token)
            continue
        statement = []
    return list(itertools.chain(*open_blocks)), len(open_blocks[0])


def _is_head_of_list(statement: list[CToken]) -> bool:
    """Return whether a brace after these tokens opens an initialiser or a type's members, and not a block."""
    return any(token.text in _BEFORE_A_LIST for token in statement[:2] + statement[-2:])


def _split_parameters(head: Sequence[CToken]) -> list[list[CToken]]:
    """Return a function's parameters, or the clauses of a `for`, given what stands before the body."""
    parts: list[list[CToken]] = [[]]
    depth = 0
    for token in head:
        if token.text == ")":
            depth -= 1
        if depth == 1 and token.text in (",", ";"):
            parts.append([])
        elif depth:
            parts[-1].append(token)
        if token.text == "(":
            depth += 1
    return [part for part in parts if part]


def may_declare(statement: Sequence[CToken], name: str) -> bool:
    """Return whether the name stands where a declaration has it: after a type, and in no brackets or initialiser."""
    texts = [token.text for token in statement]
    if texts[0] in (*_CONTROL, "(", "*"):
        return False
    depth = 0
    in_initialiser = False
    for position, (text, following) in enumerate(itertools.pairwise([*texts, ";"])):
        depth += _depth_change(text, {"(", "[", "{"}, {")", "]", "}"})
        if not depth and text in ("=", ","):
            in_initialiser = text == "="
        elif not (depth or in_initialiser):
            if text == name and position:
                return following.isidentifier() or following in _AFTER_A_DECLARED_NAME
            if not (text.isidentifier() or text.isdigit() or text in _IN_A_TYPE):
                break
    return False


class NameUses(NamedTuple):
    """What a stretch of C may do to each name in it."""

    changes: Counter[str]
    """How often the name or an element of it is initialised, is assigned, or has its address taken."""
    fewest_subscripts: dict[str, int]
    """The fewest subscripts in any use of the name. With too few, it may be passed to a function that writes to it."""


def count_name_uses(texts: Sequence[str]) -> NameUses:
    """Return how the names among these tokens are used."""
    subscript_ends = _match_square_brackets(texts)
    uses = NameUses(Counter(), {})
    for position, name in enumerate(texts):
        start, end, subscripts = _extent_of_use(texts, position, subscript_ends)
        is_assigned = end < len(texts) and texts[end] in _ASSIGNMENTS
        if is_assigned or texts[start - 1] in _CHANGING_PREFIXES:
            uses.changes[name] += 1
        uses.fewest_subscripts[name] = min(uses.fewest_subscripts.get(name, subscripts), subscripts)
    return uses


def _match_square_brackets(texts: Sequence[str]) -> dict[int, int]:
    """Return, for the position of each [, the position after its ]."""
    unclosed = []
    ends = {}
    for position, text in enumerate(texts):
        if text == "[":
            unclosed.append(position)
        elif text == "]" and unclosed:
            ends[unclosed.pop()] = position + 1
    return ends


def _extent_of_use(texts: Sequence[str], position: int, subscript_ends: Mapping[int, int]) -> tuple[int, int, int]:
    """Return the start and the end of a name with its subscripts, and the number of those."""
    start = position
    end = position + 1
    subscripts = 0
    while texts[position].isidentifier() and end < len(texts):
        if end in subscript_ends:
            end = subscript_ends[end]
            subscripts += 1
        elif texts[start - 1] == "(" and texts[end] == ")":  # Macros wrap their arguments, as in (w)[1].
            start -= 1
            end += 1
        else:
            break
    return start, end, subscripts
