"""The declarations that the marked loops of a C file can see.

Only declarations of names that the loops use are parsed, each by itself. So the rest of the file may use any header's
types and any compiler's extensions.
"""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pycparser import c_ast

from daskmap.errors import FormatError
from daskmap.frontend.c_outline import (
    function_around,
    marked_region,
    may_declare,
    name_uses,
    visible_statements,
    without_extensions,
)
from daskmap.frontend.c_source import Place, Token
from daskmap.frontend.c_trees import Trees

_STANDARD = {
    "size_t": "long", "ssize_t": "long", "ptrdiff_t": "long", "bool": "_Bool", "float_t": "float", "double_t": "double",
    **{
        f"{sign}int{bits}_t": type_ for sign in ("", "u")
        for bits, type_ in {8: "char", 16: "short", 32: "int", 64: "long", "ptr": "long"}.items()
    },
}  # fmt: skip
_NARROW = {"_Bool": 1, "char": 127, "short": 32767}
_KEYWORDS = {
    "char", "short", "int", "long", "float", "double", "signed", "unsigned", "void", "_Bool", "const", "static",
    "extern", "register", "volatile", "restrict", "auto", "inline", "typedef", "struct", "union", "enum", "return",
    "else", "goto", "case", "do", "sizeof",
}  # fmt: skip


@dataclass(frozen=True, slots=True)
class Variable:
    element: str | None
    """"float", "double" or "int"; None for any other type."""
    extents: tuple[Any, ...]
    """For each subscript, the syntax of its extent, or None."""
    value: Any
    """The syntax of its initialiser, or None."""
    is_steady: bool = True
    """Whether nothing can have changed it since."""
    horizon: int | None = None
    """How many statements its declaration sees. None within the loops, where it sees all."""
    most: int | None = None
    """That a narrow integer is sure to hold. 1 marks a bool."""

    @classmethod
    def of(cls, keywords: Sequence[str]) -> "Variable":
        element = next((each for each in ("float", "double") if each in keywords), "int")
        return cls(element, (), None, most=next((_NARROW[each] for each in keywords if each in _NARROW), None))


class Scope:
    def __init__(self, tokens: Sequence[Token], start: Place) -> None:
        self.trees, tokens = Trees(), list(without_extensions(tokens))
        first, last = marked_region(tokens, start)
        self.place = tokens[first].place
        self._visible, self._globals = visible_statements(tokens[:first])
        texts = [token.text for token in tokens]
        self._uses = name_uses(function_around(texts, first)), name_uses(texts)
        """Of a local name, and of a global one."""
        self._typedefs = {name: Variable.of([type_]) for name, type_ in _STANDARD.items()}
        self._mentions: defaultdict[str, dict[int, None]] = defaultdict(dict)
        self._known: dict[int, dict[str, Variable]] = {}
        for number, statement in enumerate(self._visible):
            for token in statement:
                self._mentions[token.text][number] = None
            if statement[0].text == "typedef":
                self._typedefs |= {each.name: self.variable_of(each) for each in self._parsed(statement)}
        self.statements = self.trees.statements(region := tokens[first + 3 : last], self._types(region))

    def _types(self, tokens: Sequence[Token]) -> set[str]:
        """A name that stands right before another can only be a type's."""
        texts = [token.text for token in tokens]
        pairs = (
            a for a, b in itertools.pairwise(texts) if a.isidentifier() and b.isidentifier() and b not in _KEYWORDS
        )
        return (set(pairs) - _KEYWORDS) | (self._typedefs.keys() & texts)

    def _parsed(self, statement: Sequence[Token]) -> list[Any]:
        with contextlib.suppress(FormatError):
            nodes = self.trees.statements([*statement, Token(";", statement[-1].place)], self._types(statement))
            return [node for node in nodes if isinstance(node, c_ast.Decl | c_ast.Typedef)]
        return []

    def variable(self, name: str, horizon: int | None) -> Variable | None:
        """If a statement that cannot be parsed may hide the declaration, its value is not trusted."""
        may_be_hidden = False
        for number in (n for n in reversed(self._mentions[name]) if horizon is None or n < horizon):
            statement, is_global = self._visible[number], number < self._globals
            if number not in self._known:
                self._known[number] = dict(self._declared(statement, is_global))
            if found := self._known[number].get(name):
                return replace(found, horizon=number + 1, is_steady=found.is_steady and not may_be_hidden)
            may_be_hidden |= not (is_global or self._known[number]) and may_declare(statement, name)
        return None

    def _declared(self, statement: Sequence[Token], is_global: bool) -> Iterator[tuple[str, Variable]]:
        for node in self._parsed(statement):
            if isinstance(node.type, c_ast.Enum) and node.type.values:
                value = c_ast.Constant("int", "-1", node.coord)
                for each in node.type.values.enumerators:
                    value = each.value or c_ast.BinaryOp("+", value, c_ast.Constant("int", "1", node.coord), node.coord)
                    yield each.name, Variable("int", (), value)
            elif node.name:
                yield node.name, self.variable_of(node, is_global)

    def variable_of(self, declaration: Any, is_global: bool = False) -> Variable:
        extents, type_ = [], declaration.type
        while isinstance(type_, c_ast.ArrayDecl | c_ast.PtrDecl):
            extents.append(getattr(type_, "dim", None))
            type_ = type_.type
        names = getattr(getattr(type_, "type", None), "names", None) or [""]
        base = self._typedefs.get(names[0], Variable(None, (), None))
        if set(names) <= _KEYWORDS - {"void"}:
            base = Variable.of(names)
        name, value, extents = declaration.name, getattr(declaration, "init", None), [*extents, *base.extents]
        changes, fewest = self._uses[is_global]
        is_left_alone = changes[name] <= (value is not None) and fewest.get(name, 0) >= len(extents)
        is_steady = is_left_alone or "const" in getattr(type_, "quals", ())
        return replace(base, extents=tuple(extents), value=value, is_steady=is_steady)
