"""Evaluates the expressions of a loop nest: subscripts to affine forms, and the update to a formula of Taps."""

import contextlib
import operator
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from pycparser import c_ast

from daskmap.errors import FormatError
from daskmap.frontend import c_values
from daskmap.frontend.c_scope import CVariable, Scope
from daskmap.frontend.c_trees import names_in, split_subscripts, unparse
from daskmap.frontend.c_values import AffineInt, CValue, IntegerCell, Unsupported
from daskmap.frontend.form import Field
from daskmap.frontend.tracing import Cell
from daskmap.kernels.stencil.taps import GRID, tap

_SAMPLED_STEPS = 16
"""The number of time steps at which the buffers' subscripts are compared."""


class Subscript(NamedTuple):
    """A loop index over space plus a constant, such as i - 1."""

    loop_index: str
    """It is "" if the subscript is a constant."""
    offset: int


def _convert_to(value: Any, variable: CVariable) -> CValue:
    """Return the value as an assignment to that variable, or a cast to that type, would leave it."""
    if variable.is_bool:
        return c_values.apply_binary("!=", value, 0)
    converted = c_values.convert(value, variable.element)
    if variable.maximum and isinstance(converted, int) and not 0 <= converted <= variable.maximum:
        raise Unsupported(f"{converted} may not fit a char or a short. Use an int.")
    return variable.integer_type.convert(converted) if isinstance(converted, int) else converted


class Evaluator:
    """Evaluates expressions in the scope of the loops, and collects the coefficients that they read.

    The reader of the loops fills in `locals` and `indices`, calls `set_target`, and then evaluates the formula.
    """

    def __init__(self, scope: Scope, missing_headers: Sequence[str]) -> None:
        self._scope = scope
        self._hint = f" These headers were not found: {', '.join(missing_headers)}." if missing_headers else ""
        self.locals: dict[str, CVariable] = {}
        """The variables that the nest itself declares."""
        self.indices: list[str] = []
        """The indices of the loops, outermost first. The first is time."""
        self.fields: dict[Field, int] = {}
        """The coefficients that have been read, each with the number of its array."""

        # These describe the element that is assigned.
        self._grid = ""
        self._axes: list[Subscript] = []
        self._sampled_times = range(0)
        self._written_buffers: list[int] = []

        self._time: int | None = None
        """The value of the time index, while a buffer's subscript is evaluated."""
        self._visible_count: int | None = None
        """The statements in sight, while the initialiser of a variable from before the loops is evaluated."""
        self._initial_values: dict[Hashable, CValue | None] = {}

    @contextlib.contextmanager
    def errors_at(self, node: Any) -> Iterator[None]:
        """Turn `Unsupported` into a `FormatError` that names the node's line."""
        try:
            yield
        except Unsupported as reason:
            raise self._scope.parser.locate(node).error(str(reason)) from None

    @contextlib.contextmanager
    def _in_scope_of(self, variable: CVariable) -> Iterator[None]:
        """Look names up as the variable's declaration does."""
        outer_count = self._visible_count
        self._visible_count = variable.visible_count
        try:
            yield
        finally:
            self._visible_count = outer_count

    @property
    def _is_in_loops(self) -> bool:
        return self._visible_count is None

    def _is_loop_index(self, name: str) -> bool:
        return self._is_in_loops and name in self.indices

    def _look_up(self, name: str) -> CVariable | None:
        if self._is_in_loops and name in self.locals:
            return self.locals[name]
        return self._scope.look_up(name, self._visible_count)

    def numeric_variable(self, name: str) -> CVariable:
        """Return the declaration of a number or of an array of numbers. Any other name is refused."""
        variable = self._look_up(name)
        if variable is None or variable.element is None:
            raise Unsupported(f"{name} is not declared with a type of numbers that is known here.{self._hint}")
        return variable

    def set_target(self, node: Any, first_time: int) -> list[Subscript]:
        """Record the element that is assigned, and return its subscripts over space."""
        self._grid, subscripts = split_subscripts(node)
        buffer, *over_space = subscripts
        self._sampled_times = range(first_time, first_time + _SAMPLED_STEPS)
        self._axes = [self._evaluate_subscript(each) for each in over_space]
        if sorted(self._axis_indices) != sorted(self.indices[1:]):
            raise Unsupported(
                f"{unparse(node)} must have a subscript for its buffer, such as [(t + 1) % 2], and then one for each "
                f"loop over space: {', '.join(self.indices[1:])}"
            )
        self._written_buffers = self._sample_over_time(buffer)
        return self._axes

    @property
    def _axis_indices(self) -> list[str]:
        """The loop index that runs along each axis of the grid."""
        return [axis.loop_index for axis in self._axes]

    def evaluate_integer(self, node: Any) -> int | AffineInt:
        """Evaluate a subscript, a bound or an extent.

        A name that has no known value stands for itself, as does a part that is not affine.
        """
        result: Any = None
        match node:
            case c_ast.ID(name=name) if self._is_loop_index(name):
                result = self._time if name == self.indices[0] else None
            case c_ast.ID(name=name):
                result = self._initial_value(name, as_integer=True)
            case c_ast.BinaryOp(op=op):
                left = self.evaluate_integer(node.left)
                right = self.evaluate_integer(node.right)
                if isinstance(left, int) and isinstance(right, int):
                    result = c_values.apply_binary(op, left, right)
                else:
                    result = c_values.apply_affine(op, left, right)
            case c_ast.UnaryOp(op="-" | "+" as op):
                operand = self.evaluate_integer(node.expr)
                apply = c_values.apply_binary if isinstance(operand, int) else c_values.apply_affine
                result = apply(op, 0, operand)
            case c_ast.UnaryOp(op="!" | "~" as op):
                operand = self.evaluate_integer(node.expr)
                if isinstance(operand, int):
                    result = int(not operand) if op == "!" else c_values.apply_binary("^", operand, -1)
            case c_ast.TernaryOp():
                condition = self.evaluate_integer(node.cond)
                if isinstance(condition, int):
                    result = self.evaluate_integer(node.iftrue if condition else node.iffalse)
            case c_ast.Cast():
                type_ = self._scope.describe(node.to_type)
                if type_.element == "int":
                    result = self._evaluate_integer_as(node.expr, type_)
            case c_ast.Constant():
                result = c_values.parse_literal(node.value, node.type)
        return result if isinstance(result, int | AffineInt) else AffineInt.symbol(unparse(node))

    def _evaluate_integer_as(self, node: Any, variable: CVariable) -> CValue:
        value = self.evaluate_integer(node)
        return _convert_to(value, variable) if isinstance(value, int) else value

    def evaluate(self, node: Any) -> CValue:
        """Evaluate a part of the formula to a constant or a Cell."""
        # The left operands are walked by a loop and not by recursion, since a sum may have a thousand terms.
        chain = []
        while isinstance(node, c_ast.BinaryOp):
            chain.append(node)
            node = node.left
        with self.errors_at(node):
            total = self._evaluate_operand(node)
        for operation in reversed(chain):
            with self.errors_at(operation):
                total = c_values.apply_binary(operation.op, total, self.evaluate(operation.right))
        return total

    def _evaluate_operand(self, node: Any) -> CValue:
        """Evaluate any expression but a binary operation."""
        match node:
            case c_ast.Constant():
                return c_values.parse_literal(node.value, node.type)
            case c_ast.ID(name=name) if self._is_loop_index(name):
                raise Unsupported(f"it computes with the loop index {name}. Put such a term in a coefficient array.")
            case c_ast.ID(name=name):
                value = self._initial_value(name, as_integer=False)
                return self._read_coefficient(name, []) if value is None else value
            case c_ast.ArrayRef():
                name, subscripts = split_subscripts(node)
                if name == self._grid:
                    return self._read_grid(node, subscripts)
                return self._read_coefficient(name, subscripts)
            case c_ast.UnaryOp(op="-" | "+" as op):
                return c_values.apply_binary("*", self.evaluate(node.expr), -1 if op == "-" else 1)
            case c_ast.UnaryOp(op="!"):
                return c_values.apply_binary("==", self.evaluate(node.expr), 0)
            case c_ast.UnaryOp(op="~"):
                return c_values.apply_binary("^", self.evaluate(node.expr), -1)
            case c_ast.TernaryOp():
                condition = self.evaluate(node.cond)
                if_true = self.evaluate(node.iftrue)
                if_false = self.evaluate(node.iffalse)
                return c_values.apply_conditional(condition, if_true, if_false)
            case c_ast.Cast():
                return _convert_to(self.evaluate(node.expr), self._scope.describe(node.to_type))
            case c_ast.FuncCall(name=c_ast.ID(name=name)):
                return c_values.call_math(name, [self.evaluate(each) for each in node.args or ()])
        raise Unsupported(f"{unparse(node)} is not supported in a stencil's formula")

    def _initial_value(self, name: str, as_integer: bool) -> CValue | None:
        """Return the value of a scalar if its initialiser settles that, and otherwise None."""
        variable = self._look_up(name)
        if variable is None or not variable.is_constant_scalar:
            return None
        key = (name, variable.visible_count, as_integer, self._time)
        if key in self._initial_values:
            return self._initial_values[key]

        self._initial_values[key] = None  # In case the initialiser refers to its own variable.
        fields_before = dict(self.fields)
        try:
            with self._in_scope_of(variable):
                if not as_integer:
                    value = self.evaluate(variable.initialiser)
                    self._initial_values[key] = _convert_to(value, variable)
                elif variable.element == "int":
                    self._initial_values[key] = self._evaluate_integer_as(variable.initialiser, variable)
        except (FormatError, Unsupported):
            if variable.is_declared_in_loops:
                raise
            # It is worked out before the loops, so the caller can supply it as a coefficient.
            self.fields = fields_before
        return self._initial_values[key]

    def _evaluate_subscript(self, node: Any) -> Subscript:
        terms = c_values.terms_of(self.evaluate_integer(node))
        offset = terms.pop("", 0)
        match list(terms.items()):
            case []:
                return Subscript("", offset)
            case [(name, 1)] if name in self.indices[1:]:
                return Subscript(name, offset)
        raise Unsupported(f"the subscript {unparse(node)} is not a loop index plus a constant.{self._hint}")

    def _sample_over_time(self, subscript: Any) -> list[int]:
        """Return the buffer that a subscript picks at each of the sampled steps."""
        values = []
        for time in self._sampled_times:
            self._time = time
            values.append(self.evaluate_integer(subscript))
        self._time = None
        buffers = [each for each in values if isinstance(each, int)]
        if len(buffers) < len(values):
            raise Unsupported(f"the buffer's subscript {unparse(subscript)} must depend on {self.indices[0]} alone")
        return buffers

    def _read_grid(self, node: Any, subscript_nodes: Sequence[Any]) -> CValue:
        """Return the tap for an element of the grid, which must lie in the buffer that the step before wrote."""
        buffer, *over_space = subscript_nodes
        subscripts = [self._evaluate_subscript(each) for each in over_space]
        if [each.loop_index for each in subscripts] != self._axis_indices:
            raise Unsupported(
                f"{unparse(node)} must have the loop indices in the order of the element that is assigned"
            )
        read_buffers = self._sample_over_time(buffer)
        if any(map(operator.eq, read_buffers, self._written_buffers)):
            raise Unsupported(f"{unparse(node)} reads the buffer that this step writes. Each cell must use old values.")
        if read_buffers[1:] != self._written_buffers[:-1]:
            raise Unsupported(f"{unparse(node)} does not read the buffer that the step before wrote")
        return Cell(tap(GRID, self._offset_from_target(subscripts)))

    def _read_coefficient(self, name: str, subscript_nodes: Sequence[Any]) -> CValue:
        """Return the value of a constant table's element, or else a tap of a coefficient that the caller supplies."""
        variable = self.numeric_variable(name)
        initialiser = variable.initialiser
        subscripts = [self._evaluate_subscript(each) for each in subscript_nodes]
        if len(subscripts) != len(variable.extents):
            raise Unsupported(f"{name} has {len(variable.extents)} subscripts, and is used with {len(subscripts)}")
        is_constant_table = isinstance(initialiser, c_ast.InitList) and variable.is_unchanged
        if is_constant_table and not any(each.loop_index for each in subscripts):
            with self._in_scope_of(variable):
                element = _table_element(name, initialiser, subscripts)
                return _convert_to(self.evaluate(element), variable)
        may_alias_grid = subscripts and initialiser and self._grid in names_in(initialiser)
        if variable.is_declared_in_loops or may_alias_grid:
            raise Unsupported(f"{name} must be a number with a value, or an array that lies apart from {self._grid}")
        if not self._is_in_loops and not variable.is_unchanged:
            raise Unsupported(f"{name} may have changed since")

        field = self._make_field(name, subscripts)
        array = self.fields.setdefault(field, len(self.fields) + 1)
        expr = tap(array, self._offset_from_target(subscripts))
        return IntegerCell(expr) if variable.element == "int" else Cell(expr)

    def _make_field(self, name: str, subscripts: Sequence[Subscript]) -> Field:
        loop_indices = [each.loop_index for each in subscripts if each.loop_index]
        axes = tuple(map(self._axis_indices.index, loop_indices))
        key = tuple(None if each.loop_index else each.offset for each in subscripts)
        if len(set(axes)) < len(axes) or any(each is not None and each < 0 for each in key):
            raise Unsupported(f"{name} has a negative subscript, or one loop index twice")
        return Field(name, key, axes)

    def _offset_from_target(self, subscripts: Sequence[Subscript]) -> list[int]:
        """Return how far an element lies from the assigned one along each axis. It is 0 along an axis that it lacks."""
        offsets = dict(subscripts)
        return [offsets.get(axis.loop_index, axis.offset) - axis.offset for axis in self._axes]


def _table_element(name: str, initialiser: Any, subscripts: Sequence[Subscript]) -> Any:
    """Return the syntax of the element that constant subscripts pick from a table's initialiser."""
    node = initialiser
    for _, position in subscripts:
        is_list = isinstance(node, c_ast.InitList)
        is_in_order = is_list and not any(isinstance(each, c_ast.NamedInitializer) for each in node)
        if not is_in_order or not 0 <= position < len(node.exprs):
            raise Unsupported(f"the table {name} needs braces that list each of its elements in order")
        node = node.exprs[position]
    return node
