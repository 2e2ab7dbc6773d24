"""Reads AN5D's input: a loop over time around loops over space, around one assignment."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pycparser import c_ast

from daskmap.errors import LIMITS, LimitExceeded, check_limit
from daskmap.frontend.c_expressions import Evaluator, Subscript
from daskmap.frontend.c_scope import Scope
from daskmap.frontend.c_source import PreprocessedSource, SourceLine, read_source
from daskmap.frontend.c_trees import names_in, split_subscripts, unparse
from daskmap.frontend.c_values import AffineInt, Unsupported, add, subtract, terms_of
from daskmap.frontend.form import Form
from daskmap.frontend.tracing import to_real
from daskmap.kernels.stencil.taps import GRID
from daskmap.kernels.stencil.update import make_update
from daskmap.program.expr import FLOAT32, FLOAT64
from daskmap.program.op import DType

_FLIPPED = {"<": ">", "<=": ">=", ">": "<", ">=": "<=", "!=": "!="}
"""The comparisons that a loop's test may have, each with the one that holds when its sides are swapped."""


class _Loop(NamedTuple):
    node: Any
    start: int | AffineInt
    """The least value of its index."""
    stop: int | AffineInt
    """The greatest value of its index, plus one."""
    ascends: bool


def read_stencil(source: str | Path, define: Mapping[str, Any], include: Iterable[Path]) -> tuple[Form, DType]:
    """Return the stencil in a C file's text or at a path, and the type with which its grid is declared."""
    path = source if isinstance(source, Path) else None
    text = read_source(source) if isinstance(source, Path) else source
    check_limit("bytes of C source", len(text))
    try:
        with np.errstate(all="ignore"):
            preprocessed = PreprocessedSource(text, path, define, include)
            scope = Scope(preprocessed.tokens, first_line=SourceLine(str(path or ""), 1))
            evaluator = Evaluator(scope, preprocessed.missing_headers)
            return _NestReader(scope, evaluator).read()
    except RecursionError:
        raise LimitExceeded("the source nests too deeply: about 100 levels of brackets or macros are read") from None


class _NestReader:
    """Walks down the marked loops, checks that they are a stencil, and has its formula evaluated."""

    def __init__(self, scope: Scope, evaluator: Evaluator) -> None:
        self._scope = scope
        self._evaluator = evaluator
        self._loops: dict[str, _Loop] = {}
        """The loops by their indices, outermost first."""

    def read(self) -> tuple[Form, DType]:
        """Return the stencil that the loops compute, and the dtype that the source declares for its grid."""
        evaluator = self._evaluator
        assignment = self._find_assignment()
        time = self._loops[evaluator.indices[0]]
        with evaluator.errors_at(time.node):
            if not time.ascends:
                raise Unsupported("the loop over time must count upwards")

        first_time = time.start if isinstance(time.start, int) else 0
        with evaluator.errors_at(assignment):
            axes = evaluator.set_target(assignment.lvalue, first_time)
            name, _ = split_subscripts(assignment.lvalue)
            grid = evaluator.numeric_variable(name)
            if grid.element == "int" or len(grid.extents) != 1 + len(axes):
                raise Unsupported(f"{name} must be declared as float or double, with {1 + len(axes)} subscripts")
            formula = to_real(evaluator.evaluate(assignment.rvalue))
            update = make_update(formula, rank=len(axes))

        margins = []
        for axis, (subscript, extent) in enumerate(zip(axes, grid.extents[1:], strict=True)):
            offsets = [0, *(tap.offset[axis] for tap in update.taps if tap.array == GRID)]
            reach_back = -min(offsets)
            reach_ahead = max(offsets)
            with evaluator.errors_at(self._loops[subscript.loop_index].node):
                margins.append(self._margins(subscript, extent, reach_back, reach_ahead))
        dtype = FLOAT32 if grid.element == "float" else FLOAT64
        return Form(update, tuple(evaluator.fields), tuple(margins)), dtype

    def _find_assignment(self) -> Any:
        """Enter each of the loops, and return the assignment within them."""
        node = self._only_statement(self._scope.statements, self._scope.location)
        while isinstance(node, c_ast.For):
            with self._evaluator.errors_at(node):
                self._enter_loop(node)
            node = self._only_statement([node.stmt], self._scope.parser.locate(node))
        with self._evaluator.errors_at(node):
            is_assignment = isinstance(node, c_ast.Assignment) and node.op == "="
            if not is_assignment or not isinstance(node.lvalue, c_ast.ArrayRef):
                raise Unsupported(
                    "a stencil's loops hold one assignment with = to an array's element, and this is none"
                )
            depth = len(self._loops)
            if not 2 <= depth <= 4:
                raise Unsupported(f"a stencil has a loop over time and 1 to 3 over space; this is in {depth}")
        return node

    def _only_statement(self, statements: list[Any], location: SourceLine) -> Any:
        """Record the leading declarations, and return the one statement after them, from within any braces."""
        others: list[Any] = []
        for node in statements:
            if isinstance(node, c_ast.Decl) and not others:
                self._declare_local(node)
            elif not isinstance(node, c_ast.EmptyStatement):
                others.append(node)
        if len(others) > 1:
            raise self._scope.parser.locate(others[1]).error(
                "this is a second statement. A stencil is one nest of loops around one assignment, which goes from "
                "one buffer to the other, as in A[(t + 1) % 2][i] = A[t % 2][i - 1]."
            )
        if not others:
            raise location.error("no statement follows")
        (statement,) = others
        if isinstance(statement, c_ast.Compound):
            return self._only_statement(statement.block_items or [], location)
        return statement

    def _declare_local(self, declaration: Any) -> None:
        name = declaration.name
        variables = self._evaluator.locals
        if name in variables or name in self._loops:
            raise self._scope.parser.locate(declaration).error(f"{name} is declared twice in the loops")
        initialisers = [each.initialiser for each in variables.values() if each.initialiser]
        if any(name in names_in(each) for each in initialisers):
            raise self._scope.parser.locate(declaration).error(f"{name} hides a name that the loops have used")
        variables[name] = replace(self._scope.describe(declaration), is_unchanged=True)

    def _enter_loop(self, loop: Any) -> None:
        """Record the index of a `for` loop, and the range of values that it takes."""
        index, first_node = _loop_initialisation(loop)
        if index in self._loops:
            raise Unsupported(f"two loops have the index {index}")
        outer_indices = set(self._evaluator.indices)
        self._evaluator.indices.append(index)
        step = self._loop_step(loop.next, index)
        ascends = step > 0
        comparison, bound = self._loop_bound(loop.cond, index)
        first = self._evaluator.evaluate_integer(first_node)

        if comparison not in (("<", "<=", "!=") if ascends else (">", ">=", "!=")):
            test = unparse(loop.cond)
            raise Unsupported(f"the loop's test, {test}, does not bound {index} in the direction of its step")
        names = names_in(first_node) | names_in(loop.cond)
        if names & outer_indices or terms_of(bound).keys() & {*outer_indices, index}:
            raise Unsupported("the loop's bounds depend on a loop index, and a stencil covers a box")
        last = bound if comparison in ("<=", ">=") else subtract(bound, step)
        least, greatest = (first, last) if ascends else (last, first)
        self._loops[index] = _Loop(loop, start=least, stop=add(greatest, 1), ascends=ascends)

    def _loop_step(self, increment: Any, index: str) -> int:
        """Return what the last clause of a `for` adds to the index, which must be 1 or -1."""
        step: int | AffineInt | None = None
        match increment:
            case c_ast.UnaryOp(op="p++" | "++", expr=c_ast.ID(name=name)) if name == index:
                step = 1
            case c_ast.UnaryOp(op="p--" | "--", expr=c_ast.ID(name=name)) if name == index:
                step = -1
            case c_ast.Assignment(op="+=" | "-=" as op, lvalue=c_ast.ID(name=name)) if name == index:
                amount = self._evaluator.evaluate_integer(increment.rvalue)
                step = amount if op == "+=" else subtract(0, amount)
            case c_ast.Assignment(op="=", lvalue=c_ast.ID(name=name)) if name == index:
                next_value = self._evaluator.evaluate_integer(increment.rvalue)
                step = subtract(next_value, AffineInt.symbol(index))
        if not isinstance(step, int) or abs(step) != 1:
            raise Unsupported(f"the loop must step {index} by 1")
        return step

    def _loop_bound(self, test: Any, index: str) -> tuple[str, int | AffineInt]:
        """Return the operator and the right side of a loop's test, rearranged to have the index alone on the left."""
        if not isinstance(test, c_ast.BinaryOp) or test.op not in _FLIPPED:
            raise Unsupported(f"the loop must compare {index} with a bound")
        left = self._evaluator.evaluate_integer(test.left)
        right = self._evaluator.evaluate_integer(test.right)
        comparison = test.op
        difference = subtract(left, right)
        if terms_of(difference)[index] < 0:
            comparison = _FLIPPED[comparison]
            difference = subtract(right, left)
        return comparison, subtract(AffineInt.symbol(index), difference)

    def _margins(self, subscript: Subscript, extent: Any, reach_back: int, reach_ahead: int) -> tuple[int, int]:
        """Return how many cells the loops leave alone at each end of an axis, given how far the formula reads.

        `subscript` is the assigned element's along that axis, and `extent` is the syntax of its extent, or None.
        """
        index = subscript.loop_index
        loop = self._loops[index]
        if not isinstance(loop.start, int):
            raise Unsupported(f"{index} must start at a constant, which is the depth of the fixed border")
        before = loop.start + subscript.offset
        stop = add(loop.stop, subscript.offset)
        size = None if extent is None else self._evaluator.evaluate_integer(extent)
        after = None if size is None else subtract(size, stop)
        if not isinstance(after, int):
            if isinstance(size, AffineInt) or not _is_simple_bound(stop):
                declared = "" if extent is None else f", which is declared as {unparse(extent)}"
                raise Unsupported(f"the loop over {index} must stop a constant short of the array's extent{declared}")
            # The bound names the extent, as in n - 1, or else the count of inner cells.
            shortfall = -terms_of(stop)[""]
            names_extent = isinstance(stop, AffineInt) and shortfall >= reach_ahead
            after = shortfall if names_extent else max(before, reach_ahead)

        if before < reach_back or after < reach_ahead:
            raise Unsupported(
                f"the loop over {index} reads outside the array: it leaves {before} cells before it and {after} after, "
                f"and the formula reaches {reach_back} back and {reach_ahead} ahead"
            )
        deepest = max(before, after)
        if deepest > LIMITS["cells in a stencil's radius"]:
            raise Unsupported(f"the loop over {index} leaves {deepest} cells at one end, too many for a border")
        return before, after


def _loop_initialisation(loop: Any) -> tuple[str, Any]:
    """Return the index of a `for` loop, and the syntax of its first value."""
    match loop.init:
        case c_ast.DeclList(decls=[c_ast.Decl(name=index, init=first)]) if first is not None:
            return index, first
        case c_ast.Assignment(op="=", lvalue=c_ast.ID(name=index), rvalue=first):
            return index, first
    raise Unsupported("a loop must start by setting its one index")


def _is_simple_bound(bound: int | AffineInt) -> bool:
    """Return whether the bound is a constant, or one variable plus a constant."""
    match [(name, factor) for name, factor in terms_of(bound).items() if name]:
        case []:
            return True
        case [(name, 1)]:
            return name.isidentifier()
    return False
