"""Evaluates the expressions of a loop nest: subscripts to affine forms, and the update to a formula of Taps."""

import contextlib
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from pycparser import c_ast

from daskmap.errors import FormatError
from daskmap.frontend import c_values
from daskmap.frontend.c_scope import Scope, Variable
from daskmap.frontend.c_trees import names_in, spelt, subscripted
from daskmap.frontend.c_values import Affine, Count, Unsupported, Value
from daskmap.frontend.form import Field
from daskmap.frontend.tracing import Cell
from daskmap.kernels.stencil.taps import GRID, tap

_SAMPLES = 16
"""Steps of time at which the buffers' subscripts are compared."""


def _stored(value: Any, variable: Variable) -> Value:
    """As by an assignment to it, or a cast to its type."""
    if variable.most == 1:
        return c_values.binary("!=", value, 0)
    made = c_values.converted(value, variable.element)
    if variable.most and isinstance(made, int) and not 0 <= made <= variable.most:
        raise Unsupported(f"{made} may not fit a char or a short. Use an int.")
    return made


class Evaluator:
    def __init__(self, scope: Scope, missing: Sequence[str]) -> None:
        self._scope = scope
        self._hint = f" These headers were not found: {', '.join(missing)}." * bool(missing)
        self.locals: dict[str, Variable] = {}
        """What the nest itself declares."""
        self.indices: list[str] = []
        """Of its loops, outermost first."""
        self.fields: dict[Field, int] = {}
        self._times: range = range(0)
        self._now: int | None = None
        self._grid, self._buffers, self._axes = "", list[int](), list[tuple[str, int]]()
        self._horizon: int | None = None
        """Set while it evaluates the initialiser of a variable from before the loops."""
        self._known: dict[Hashable, Value | None] = {}

    @contextlib.contextmanager
    def at(self, node: Any) -> Iterator[None]:
        try:
            yield
        except Unsupported as reason:
            raise self._scope.trees.place(node).refusal(str(reason)) from None

    @contextlib.contextmanager
    def _declaring(self, variable: Variable) -> Iterator[None]:
        before, self._horizon = self._horizon, variable.horizon
        try:
            yield
        finally:
            self._horizon = before

    def _is_index(self, name: str) -> bool:
        return self._horizon is None and name in self.indices

    def _found(self, name: str) -> Variable | None:
        return (self.locals.get(name) if self._horizon is None else None) or self._scope.variable(name, self._horizon)

    def variable(self, name: str) -> Variable:
        if (variable := self._found(name)) is None or variable.element is None:
            raise Unsupported(f"{name} is not declared with a type of numbers that is known here.{self._hint}")
        return variable

    def target(self, node: Any, first_time: int) -> list[tuple[str, int]]:
        """Takes in the element that is assigned. Gives the loop index and the offset of each of its axes."""
        self._grid, (buffer, *subscripts) = subscripted(node)
        self._times = range(first_time, first_time + _SAMPLES)
        self._axes = [self._offset(each) for each in subscripts]
        if sorted(index for index, _ in self._axes) != sorted(self.indices[1:]):
            raise Unsupported(
                f"{spelt(node)} must have a subscript for its buffer, such as [(t + 1) % 2], and then one for each "
                f"loop over space: {', '.join(self.indices[1:])}"
            )
        self._buffers = self._over_time(buffer)
        return self._axes

    def integer(self, node: Any) -> int | Affine:
        """A name that has no known value stands for itself, as does a part that is not affine."""
        match node:
            case c_ast.ID(name=name) if self._is_index(name):
                return self._now if name == self.indices[0] and self._now is not None else Affine.symbol(name)
            case c_ast.ID(name=name):
                return found if isinstance(found := self._initial(name, True), int | Affine) else Affine.symbol(name)
            case c_ast.BinaryOp(op=op):
                a, b = self.integer(node.left), self.integer(node.right)
                are_known = isinstance(a, int) and isinstance(b, int)
                made = c_values.binary(op, a, b) if are_known else c_values.affine(op, a, b)
            case c_ast.UnaryOp(op="-" | "+" as op):
                made = c_values.affine(op, 0, self.integer(node.expr))
            case c_ast.UnaryOp(op="!" | "~" as op) if isinstance(inner := self.integer(node.expr), int):
                made = int(not inner) if op == "!" else ~inner
            case c_ast.TernaryOp() if isinstance(inner := self.integer(node.cond), int):
                made = self.integer(node.iftrue if inner else node.iffalse)
            case c_ast.Cast() if (type_ := self._scope.variable_of(node.to_type)).element == "int":
                made = self._as_integer(node.expr, type_)
            case c_ast.Constant():
                made = c_values.literal(node.value, node.type)
            case _:
                made = None
        return made if isinstance(made, int | Affine) else Affine.symbol(spelt(node))

    def _as_integer(self, node: Any, variable: Variable) -> Any:
        return _stored(found, variable) if isinstance(found := self.integer(node), int) else found

    def value(self, node: Any) -> Any:
        links = []
        while isinstance(node, c_ast.BinaryOp):  # Not recursion: a sum may have a thousand terms.
            links.append(node)
            node = node.left
        with self.at(node):
            total = self._operand(node)
        for link in reversed(links):
            with self.at(link):
                total = c_values.binary(link.op, total, self.value(link.right))
        return total

    def _operand(self, node: Any) -> Value:
        match node:
            case c_ast.Constant():
                return c_values.literal(node.value, node.type)
            case c_ast.ID(name=name) if self._is_index(name):
                raise Unsupported(f"it computes with the loop index {name}. Put such a term in a coefficient array.")
            case c_ast.ID(name=name):
                return self._field(name, []) if (found := self._initial(name, False)) is None else found
            case c_ast.ArrayRef():
                name, subscripts = subscripted(node)
                return self._cell(node, subscripts) if name == self._grid else self._field(name, subscripts)
            case c_ast.UnaryOp(op="-" | "+" as op):
                return c_values.binary("*", self.value(node.expr), -1 if op == "-" else 1)
            case c_ast.UnaryOp(op="!"):
                return c_values.binary("==", self.value(node.expr), 0)
            case c_ast.TernaryOp():
                return c_values.chosen(*map(self.value, (node.cond, node.iftrue, node.iffalse)))
            case c_ast.Cast():
                return _stored(self.value(node.expr), self._scope.variable_of(node.to_type))
            case c_ast.FuncCall(name=c_ast.ID(name=name)):
                return c_values.called(name, [self.value(each) for each in node.args or ()])
        raise Unsupported(f"{spelt(node)} is not supported in a stencil's formula")

    def _initial(self, name: str, as_integer: bool) -> Value | None:
        """The value of a scalar whose initialiser settles it."""
        if not (variable := self._found(name)) or variable.value is None or variable.extents or not variable.is_steady:
            return None
        if (key := (name, variable.horizon, as_integer, self._now)) not in self._known:
            self._known[key], fields = None, dict(self.fields)  # In case it refers to itself.
            try:
                with self._declaring(variable):
                    if not as_integer:
                        self._known[key] = _stored(self.value(variable.value), variable)
                    elif variable.element == "int":
                        self._known[key] = self._as_integer(variable.value, variable)
            except (FormatError, Unsupported):
                if variable.horizon is None:
                    raise
                self.fields = fields  # It is worked out before the loops, so the caller can supply it.
        return self._known[key]

    def _offset(self, subscript: Any) -> tuple[str, int]:
        """A loop index over space, or else "", and the constant that is added to it."""
        terms = c_values.terms_of(self.integer(subscript))
        offset, ((index, factor), *others) = terms.pop("", 0), terms.items() or [("", 1)]
        if others or factor != 1 or index not in ("", *self.indices[1:]):
            raise Unsupported(f"the subscript {spelt(subscript)} is not a loop index plus a constant.{self._hint}")
        return index, offset

    def _over_time(self, subscript: Any) -> list[int]:
        values = []
        for time in self._times:
            self._now = time
            values.append(self.integer(subscript))
        self._now = None
        if not all(isinstance(each, int) for each in values):
            raise Unsupported(f"the buffer's subscript {spelt(subscript)} must depend on {self.indices[0]} alone")
        return values  # type: ignore[return-value]

    def _cell(self, node: Any, subscripts: Sequence[Any]) -> Value:
        offsets = [self._offset(each) for each in subscripts[1:]]
        if [index for index, _ in offsets] != [index for index, _ in self._axes]:
            raise Unsupported(f"{spelt(node)} must have the loop indices in the order of the element that is assigned")
        read = self._over_time(subscripts[0])
        if any(a == b for a, b in zip(read, self._buffers, strict=True)):
            raise Unsupported(f"{spelt(node)} reads the buffer that this step writes. Each cell must use old values.")
        if read[1:] != self._buffers[:-1]:
            raise Unsupported(f"{spelt(node)} does not read the buffer that the step before wrote")
        return Cell(tap(GRID, (by - own for (_, by), (_, own) in zip(offsets, self._axes, strict=True))))

    def _field(self, name: str, subscripts: Sequence[Any]) -> Value:
        variable, entries = self.variable(name), [self._offset(each) for each in subscripts]
        if len(entries) != len(variable.extents):
            raise Unsupported(f"{name} has {len(variable.extents)} subscripts, and is used with {len(entries)}")
        if isinstance(variable.value, c_ast.InitList) and variable.is_steady and not any(dict(entries).keys()):
            with self._declaring(variable):
                return _stored(self._listed(name, variable, entries), variable)
        if variable.horizon is None or (entries and variable.value and self._grid in names_in(variable.value)):
            raise Unsupported(f"{name} must be a number with a value, or an array that lies apart from {self._grid}")
        if self._horizon is not None and not variable.is_steady:
            raise Unsupported(f"{name} may have changed since")
        order = [index for index, _ in self._axes]
        axes = tuple(order.index(index) for index, _ in entries if index)
        if len(set(axes)) < len(axes) or any(at < 0 for index, at in entries if not index):
            raise Unsupported(f"{name} has a negative subscript, or one loop index twice")
        field = Field(name, tuple(None if index else at for index, at in entries), axes)
        offsets = dict(entries)
        offset = (offsets[index] - own if index in offsets else 0 for index, own in self._axes)
        expr = tap(self.fields.setdefault(field, len(self.fields) + 1), offset)
        return Count(expr) if variable.element == "int" else Cell(expr)

    def _listed(self, name: str, variable: Variable, entries: Sequence[tuple[str, int]]) -> Value:
        """An element of a constant table."""
        node = variable.value
        for _, at in entries:
            is_plain = isinstance(node, c_ast.InitList) and not any(isinstance(e, c_ast.NamedInitializer) for e in node)
            if not is_plain or not 0 <= at < len(node.exprs):
                raise Unsupported(f"the table {name} needs braces that list each of its elements in order")
            node = node.exprs[at]
        return self.value(node)
