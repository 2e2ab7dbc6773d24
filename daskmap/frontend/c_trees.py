"""Parses stretches of C into pycparser's syntax trees, whose nodes can be traced to their lines."""

import itertools
import re
from collections.abc import Iterable, Sequence
from typing import Any

import pycparser
from pycparser import c_ast
from pycparser.c_generator import CGenerator

from daskmap.errors import FormatError
from daskmap.frontend.c_source import CToken, SourceLine
from daskmap.frontend.c_values import Unsupported


class StatementParser:
    """Parses statements, and knows where their nodes came from.

    Each line that pycparser is given is numbered with its index in one list of SourceLines.
    """

    def __init__(self) -> None:
        self._parser = pycparser.CParser()
        self._locations = [SourceLine("", 1)]

    def locate(self, node: Any) -> SourceLine:
        """Return the line of a node that this parser made."""
        return self._locations[node.coord.line]

    def parse(self, tokens: Sequence[CToken], type_names: Iterable[str]) -> list[Any]:
        """Return the statements that the tokens make up. `type_names` are the names to take for typedefs."""
        first_number = len(self._locations)
        body = ""
        for location, group in itertools.groupby(tokens, key=lambda token: token.location):
            number = len(self._locations)
            self._locations.append(location)
            line = " ".join(token.text for token in group)
            # Some of pycparser's errors have only a file's name, so that holds the number too.
            body += f'\n#line {number} "{number}"\n{line}'
        typedefs = "".join(f"typedef int {name};" for name in type_names)
        try:
            unit = self._parser.parse(f"{typedefs} void f() {{{body} }}")
        except pycparser.c_parser.ParseError as error:
            raise self._syntax_error(str(error), first_number) from None
        return unit.ext[-1].body.block_items or []

    def _syntax_error(self, message: str, first_number: int) -> FormatError:
        """Turn pycparser's message into an error at one of the lines from `first_number` on."""
        coordinates, _, reason = message.partition(": ")
        file_and_line = re.findall(r"\d+", coordinates)[:2]
        number = int(file_and_line[-1]) if file_and_line else first_number
        number = min(max(number, first_number), len(self._locations) - 1)
        reason = reason.replace("before:", "before").lower()
        return self._locations[number].error(f"this is not valid C ({reason})")


def unparse(node: Any) -> str:
    """Return the node as C."""
    return CGenerator().visit(node)


def names_in(node: Any) -> set[str]:
    """Return all the identifiers in an expression."""
    if isinstance(node, c_ast.ID):
        return {node.name}
    return {name for child in node for name in names_in(child)}


def split_subscripts(node: Any) -> tuple[str, list[Any]]:
    """Return the array's name and the subscripts of an element such as a[i][j], from the left."""
    subscripts: list[Any] = []
    while isinstance(node, c_ast.ArrayRef):
        subscripts.insert(0, node.subscript)
        node = node.name
    if not isinstance(node, c_ast.ID):
        raise Unsupported(f"{unparse(node)} is not an array's name")
    return node.name, subscripts
