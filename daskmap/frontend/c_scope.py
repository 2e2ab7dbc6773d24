"""The declarations that the marked loops of a C file can see.

Only declarations of names that the loops use are parsed, each by itself. So the rest of the file may use any header's
types and any compiler's extensions.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pycparser import c_ast

from daskmap.errors import FormatError
from daskmap.frontend.c_integers import INT, IntegerType
from daskmap.frontend.c_outline import (
    count_name_uses,
    enclosing_function,
    find_marked_region,
    may_declare,
    strip_extensions,
    visible_statements,
)
from daskmap.frontend.c_source import CToken, SourceLine
from daskmap.frontend.c_trees import StatementParser

_STANDARD_TYPEDEFS = {
    "ssize_t": "long", "ptrdiff_t": "long", "bool": "_Bool", "float_t": "float", "double_t": "double",
    "int8_t": "char", "int16_t": "short", "int32_t": "int", "int64_t": "long", "intptr_t": "long",
    "uint8_t": "char", "uint16_t": "short", "uint32_t": "unsigned", "uint64_t": "unsigned long",
    "uintptr_t": "unsigned long", "size_t": "unsigned long",
}  # fmt: skip
"""They stand in for the system's headers, which are not read."""
_NARROW_MAXIMA = {"_Bool": 1, "char": 127, "short": 32767}
_KEYWORDS = {
    "char", "short", "int", "long", "float", "double", "signed", "unsigned", "void", "_Bool", "const", "static",
    "extern", "register", "volatile", "restrict", "auto", "inline", "typedef", "struct", "union", "enum", "return",
    "else", "goto", "case", "do", "sizeof",
}  # fmt: skip


@dataclass(frozen=True, slots=True)
class CVariable:
    """What a declaration says of a name. A type is described as a variable without an initialiser."""

    element: str | None
    """The type of its numbers: "float", "double" or "int". It is None for any other type."""
    extents: tuple[Any, ...] = ()
    """For each subscript, the syntax of its extent, or None."""
    initialiser: Any = None
    """The syntax of its initial value, or None."""
    is_unchanged: bool = True
    """Whether nothing can have changed it since it was initialised."""
    visible_count: int | None = None
    """How many of the Scope's statements its declaration sees. It is None within the loops, which see them all."""
    maximum: int | None = None
    """The largest value that a narrow integer is sure to hold."""
    integer_type: IntegerType = INT
    """If its numbers are integers, the type in which C computes with them."""

    @classmethod
    def of(cls, keywords: Sequence[str]) -> "CVariable":
        """Return the arithmetic type that keywords such as `unsigned short` name."""
        element = next((each for each in ("float", "double") if each in keywords), "int")
        maximum = next((_NARROW_MAXIMA[each] for each in keywords if each in _NARROW_MAXIMA), None)
        return cls(element, maximum=maximum, integer_type=IntegerType.named(keywords))

    @property
    def is_bool(self) -> bool:
        return self.maximum == _NARROW_MAXIMA["_Bool"]

    @property
    def is_constant_scalar(self) -> bool:
        return self.initialiser is not None and not self.extents and self.is_unchanged

    @property
    def is_declared_in_loops(self) -> bool:
        return self.visible_count is None


class Scope:
    """The marked statements of a file, parsed, and a look-up of the variables that are declared before them."""

    def __init__(self, tokens: Sequence[CToken], first_line: SourceLine) -> None:
        self.parser = StatementParser()
        tokens = list(strip_extensions(tokens))
        region = find_marked_region(tokens, first_line)
        self.location = tokens[region.pragma].location
        """The line of `#pragma scop`."""
        self._visible, self._global_count = visible_statements(tokens[: region.pragma])
        texts = [token.text for token in tokens]
        self._local_uses = count_name_uses(enclosing_function(texts, region.pragma))
        self._global_uses = count_name_uses(texts)

        self._typedefs = {name: CVariable.of(text.split()) for name, text in _STANDARD_TYPEDEFS.items()}
        self._mentions: defaultdict[str, list[int]] = defaultdict(list)
        """For each name, the numbers of the visible statements that have it."""
        self._declared_by: dict[int, dict[str, CVariable]] = {}
        """What each visible statement declares, once it has been parsed."""
        for number, statement in enumerate(self._visible):
            for text in {token.text for token in statement}:
                self._mentions[text].append(number)
            if statement[0].text == "typedef":
                declarations = self._parse_declarations(statement)
                self._typedefs |= {node.name: self.describe(node) for node in declarations}
        self.statements = self.parser.parse(region.tokens, self._type_names(region.tokens))

    def look_up(self, name: str, visible_count: int | None) -> CVariable | None:
        """Return the latest declaration of the name among the first so many statements, or among all.

        If a statement that cannot be parsed may hide that declaration, its value is not trusted.
        """
        may_be_hidden = False
        for number in reversed(self._mentions[name]):
            if visible_count is not None and number >= visible_count:
                continue
            statement = self._visible[number]
            is_global = number < self._global_count
            if number not in self._declared_by:
                self._declared_by[number] = dict(self._variables_in(statement, is_global))
            declared = self._declared_by[number]
            if variable := declared.get(name):
                is_unchanged = variable.is_unchanged and not may_be_hidden
                return replace(variable, visible_count=number + 1, is_unchanged=is_unchanged)
            if not is_global and not declared and may_declare(statement, name):
                may_be_hidden = True
        return None

    def describe(self, declaration: Any, is_global: bool = False) -> CVariable:
        """Return what the syntax of a declaration, a typedef or a cast's type says."""
        extents = []
        type_ = declaration.type
        while isinstance(type_, c_ast.ArrayDecl | c_ast.PtrDecl):
            extents.append(getattr(type_, "dim", None))
            type_ = type_.type
        base = self._base_type(type_)
        extents += base.extents

        name = declaration.name
        initialiser = getattr(declaration, "init", None)
        uses = self._global_uses if is_global else self._local_uses
        initialisations = 0 if initialiser is None else 1
        may_be_written = uses.changes[name] > initialisations
        may_be_passed_on = uses.fewest_subscripts.get(name, 0) < len(extents)
        is_const = "const" in getattr(type_, "quals", ())
        is_unchanged = is_const or not (may_be_written or may_be_passed_on)
        return replace(base, extents=tuple(extents), initialiser=initialiser, is_unchanged=is_unchanged)

    def _base_type(self, type_: Any) -> CVariable:
        """Return the type that is left when a declaration's arrays and pointers are taken off."""
        specifier = getattr(type_, "type", None)
        names = getattr(specifier, "names", None) or [""]
        if set(names) <= _KEYWORDS - {"void"}:
            return CVariable.of(names)
        return self._typedefs.get(names[0], CVariable(element=None))

    def _type_names(self, tokens: Sequence[CToken]) -> set[str]:
        """Return the names among these tokens that the parser must take for types."""
        texts = [token.text for token in tokens]
        names = set()
        # A name that stands right before another can only be a type's.
        for text, following in itertools.pairwise(texts):
            if text.isidentifier() and following.isidentifier() and following not in _KEYWORDS:
                names.add(text)
        return (names - _KEYWORDS) | (self._typedefs.keys() & texts)

    def _parse_declarations(self, statement: Sequence[CToken]) -> list[Any]:
        """Return the syntax of what a statement declares, which is nothing if it cannot be parsed."""
        semicolon = CToken(";", statement[-1].location)
        try:
            nodes = self.parser.parse([*statement, semicolon], self._type_names(statement))
        except FormatError:
            return []
        return [node for node in nodes if isinstance(node, c_ast.Decl | c_ast.Typedef)]

    def _variables_in(self, statement: Sequence[CToken], is_global: bool) -> Iterator[tuple[str, CVariable]]:
        for node in self._parse_declarations(statement):
            if isinstance(node.type, c_ast.Enum) and node.type.values:
                yield from _enumerators_of(node)
            elif node.name:
                yield node.name, self.describe(node, is_global)


def _enumerators_of(declaration: Any) -> Iterator[tuple[str, CVariable]]:
    """Yield the constants of an enum. One without a value of its own is the one before it, plus 1."""
    coord = declaration.coord
    one = c_ast.Constant("int", "1", coord)
    value = c_ast.Constant("int", "-1", coord)
    for enumerator in declaration.type.values.enumerators:
        value = enumerator.value or c_ast.BinaryOp("+", value, one, coord)
        yield enumerator.name, CVariable("int", initialiser=value)
