"""Stretches of C as syntax trees, whose nodes know their lines."""

import itertools
import re
from collections.abc import Iterable, Sequence
from typing import Any

import pycparser
from pycparser import c_ast
from pycparser.c_generator import CGenerator

from daskmap.frontend.c_source import Place, Token
from daskmap.frontend.c_values import Unsupported


class Trees:
    """Parses statements, and knows where their nodes came from."""

    def __init__(self) -> None:
        self._parser = pycparser.CParser()
        self._places = [Place("", 1)]

    def place(self, node: Any) -> Place:
        return self._places[node.coord.line]

    def statements(self, tokens: Sequence[Token], types: Iterable[str]) -> list[Any]:
        """`types` are the names to take for typedefs."""
        lines, first = [], len(self._places)
        for place, group in itertools.groupby(tokens, lambda token: token.place):
            # Some of pycparser's errors have only a file's name, so that holds the number too.
            lines.append(f'\n#line {len(self._places)} "{len(self._places)}"\n{" ".join(each.text for each in group)}')
            self._places.append(place)
        head = "".join(f"typedef int {name};" for name in types)
        try:
            return self._parser.parse(f"{head} void f() {{{''.join(lines)} }}").ext[-1].body.block_items or []
        except pycparser.c_parser.ParseError as error:
            where, _, reason = str(error).partition(": ")
            number = int([first, *re.findall(r"\d+", where)[:2]][-1])
            raise self._places[min(max(number, first), len(self._places) - 1)].refusal(
                f"this is not valid C ({reason.replace('before:', 'before').lower()})"
            ) from None


def spelt(node: Any) -> str:
    return CGenerator().visit(node)


def names_in(node: Any) -> set[str]:
    return {node.name} if isinstance(node, c_ast.ID) else {name for child in node for name in names_in(child)}


def subscripted(node: Any) -> tuple[str, list[Any]]:
    subscripts: list[Any] = []
    while isinstance(node, c_ast.ArrayRef):
        node, subscripts = node.name, [node.subscript, *subscripts]
    if not isinstance(node, c_ast.ID):
        raise Unsupported(f"{spelt(node)} is not an array's name")
    return node.name, subscripts
