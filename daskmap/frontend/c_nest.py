"""Reads AN5D's input: a loop over time around loops over space, around one assignment."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pycparser import c_ast

from daskmap.errors import LIMITS, LimitExceeded, check_limit
from daskmap.frontend import c_values
from daskmap.frontend.c_expressions import Evaluator
from daskmap.frontend.c_scope import Scope
from daskmap.frontend.c_source import Place, Preprocessed, text_of
from daskmap.frontend.c_trees import names_in, spelt, subscripted
from daskmap.frontend.c_values import Affine, Unsupported
from daskmap.frontend.form import Form
from daskmap.frontend.tracing import real
from daskmap.kernels.stencil.update import Update
from daskmap.program.expr import FLOAT32, FLOAT64
from daskmap.program.op import DType

_FLIPPED = {"<": ">", "<=": ">=", ">": "<", ">=": "<=", "!=": "!="}


class _Loop(NamedTuple):
    node: Any
    start: Any
    stop: Any
    """The least index, and the greatest plus one."""
    ascends: bool


def read(source: str | Path, define: Mapping[str, Any], include: Iterable[Path]) -> tuple[Form, DType]:
    """Also gives the type that the grid is declared with."""
    path, text = (source, text_of(source)) if isinstance(source, Path) else (None, source)
    check_limit("bytes of C source", len(text))
    try:
        with np.errstate(all="ignore"):
            preprocessed = Preprocessed(text, path, define, include)
            scope = Scope(preprocessed.tokens, Place(str(path or ""), 1))
            return _Nest(scope, Evaluator(scope, preprocessed.missing)).read()
    except RecursionError:
        raise LimitExceeded("the source nests too deeply: about 100 levels of brackets or macros are read") from None


class _Nest:
    def __init__(self, scope: Scope, evaluator: Evaluator) -> None:
        self._scope, self._evaluator = scope, evaluator
        self._loops: dict[str, _Loop] = {}

    def read(self) -> tuple[Form, DType]:
        evaluator, node = self._evaluator, self._only(self._scope.statements, self._scope.place)
        while isinstance(node, c_ast.For):
            with evaluator.at(node):
                self._enter(node)
            node = self._only([node.stmt], self._scope.trees.place(node))
        with evaluator.at(node):
            if not (isinstance(node, c_ast.Assignment) and node.op == "=" and isinstance(node.lvalue, c_ast.ArrayRef)):
                raise Unsupported(
                    "a stencil's loops hold one assignment with = to an array's element, and this is none"
                )
            if not 2 <= len(self._loops) <= 4:
                raise Unsupported(
                    f"a stencil has a loop over time and 1 to 3 over space; this is in {len(self._loops)}"
                )
        time = self._loops[evaluator.indices[0]]
        with evaluator.at(time.node):
            if not time.ascends:
                raise Unsupported("the loop over time must count upwards")
        with evaluator.at(node):
            axes = evaluator.target(node.lvalue, time.start if isinstance(time.start, int) else 0)
            grid = evaluator.variable(name := subscripted(node.lvalue)[0])
            if grid.element == "int" or len(grid.extents) != 1 + len(axes):
                raise Unsupported(f"{name} must be declared as float or double, with {1 + len(axes)} subscripts")
            update = Update.checked(real(evaluator.value(node.rvalue)), len(axes))
        margins = []
        for axis, ((index, offset), extent) in enumerate(zip(axes, grid.extents[1:], strict=True)):
            reach = [each.offset[axis] for each in update.taps if not each.array]
            with evaluator.at(self._loops[index].node):
                margins.append(self._margins(index, offset, extent, -min([0, *reach]), max([0, *reach])))
        return Form(update, tuple(evaluator.fields), tuple(margins)), FLOAT32 if grid.element == "float" else FLOAT64

    def _only(self, statements: list[Any], place: Place) -> Any:
        """The one statement among these that is not the declaration of a named value."""
        found: list[Any] = []
        for node in statements:
            if isinstance(node, c_ast.Decl) and not found:
                if node.name in self._evaluator.locals or node.name in self._loops:
                    raise self._scope.trees.place(node).refusal(f"{node.name} is declared twice in the loops")
                if any(each.value and node.name in names_in(each.value) for each in self._evaluator.locals.values()):
                    raise self._scope.trees.place(node).refusal(f"{node.name} hides a name that the loops have used")
                self._evaluator.locals[node.name] = replace(self._scope.variable_of(node), is_steady=True)
            elif not isinstance(node, c_ast.EmptyStatement):
                found.append(node)
        if len(found) > 1:
            raise self._scope.trees.place(found[1]).refusal(
                "this is a second statement. A stencil is one nest of loops around one assignment, which goes from "
                "one buffer to the other, as in A[(t + 1) % 2][i] = A[t % 2][i - 1]."
            )
        if not found:
            raise place.refusal("no statement follows")
        return self._only(found[0].block_items or [], place) if isinstance(found[0], c_ast.Compound) else found[0]

    def _enter(self, loop: Any) -> None:
        match loop.init:
            case c_ast.DeclList(decls=[c_ast.Decl(name=index, init=first)]) if first is not None:
                pass
            case c_ast.Assignment(op="=", lvalue=c_ast.ID(name=index), rvalue=first):
                pass
            case _:
                raise Unsupported("a loop must start by setting its one index")
        if index in self._loops:
            raise Unsupported(f"two loops have the index {index}")
        outer = set(self._evaluator.indices)
        self._evaluator.indices.append(index)
        integer, own, test = self._evaluator.integer, Affine.symbol(index), loop.cond
        match loop.next:
            case c_ast.UnaryOp(op="p++" | "++" | "p--" | "--" as op, expr=c_ast.ID(name=name)) if name == index:
                step: Any = 1 if "+" in op else -1
            case c_ast.Assignment(op="+=" | "-=" | "=" as op, lvalue=c_ast.ID(name=name)) if name == index:
                given = integer(loop.next.rvalue)
                step = c_values.affine("-", given, own) if op == "=" else c_values.affine(op[0], 0, given)
            case _:
                step = None
        if step not in (1, -1):
            raise Unsupported(f"the loop must step {index} by 1")
        if not isinstance(test, c_ast.BinaryOp) or test.op not in _FLIPPED:
            raise Unsupported(f"the loop must compare {index} with a bound")
        op, excess = test.op, c_values.affine("-", integer(test.left), integer(test.right))
        if c_values.terms_of(excess or 0)[index] < 0:
            op, excess = _FLIPPED[op], c_values.affine("-", 0, excess or 0)
        start, bound = integer(first), c_values.affine("-", own, excess or 0)
        if op not in (("<", "<=", "!=") if step > 0 else (">", ">=", "!=")):
            raise Unsupported(f"the loop's test, {spelt(test)}, does not bound {index} in the direction of its step")
        names = names_in(first) | names_in(test)
        if (names & outer) or {*outer, index} & {name for name, _ in getattr(bound, "terms", ())}:
            raise Unsupported("the loop's bounds depend on a loop index, and a stencil covers a box")
        last = c_values.affine("-", bound or 0, 0 if op[1:] == "=" and op != "!=" else step)
        least, greatest = (start, last) if step > 0 else (last, start)
        self._loops[index] = _Loop(loop, least, c_values.affine("+", greatest or 0, 1), step > 0)

    def _margins(self, index: str, offset: int, extent: Any, below: int, above: int) -> tuple[int, int]:
        """The cells that the loop leaves alone at each end, given how far the formula reads."""
        loop = self._loops[index]
        if not isinstance(loop.start, int):
            raise Unsupported(f"{index} must start at a constant, which is the depth of the fixed border")
        first, stop = loop.start + offset, c_values.affine("+", loop.stop, offset) or 0
        size = None if extent is None else self._evaluator.integer(extent)
        last = None if size is None else c_values.affine("-", size, stop)
        if not isinstance(last, int):  # The bound names the extent, as in n - 1, or else the count of inner cells.
            terms = [(name.isidentifier(), factor) for name, factor in c_values.terms_of(stop).items() if name]
            if isinstance(size, Affine) or terms not in ([], [(True, 1)]):
                declared = "" if extent is None else f", which is declared as {spelt(extent)}"
                raise Unsupported(f"the loop over {index} must stop a constant short of the array's extent{declared}")
            short = -c_values.terms_of(stop)[""]
            last = short if isinstance(stop, Affine) and short >= above else max(first, above)
        if first < below or last < above:
            raise Unsupported(
                f"the loop over {index} reads outside the array: it leaves {first} cells before it and {last} after, "
                f"and the formula reaches {below} back and {above} ahead"
            )
        if max(first, last) > LIMITS["cells in a stencil's radius"]:
            raise Unsupported(
                f"the loop over {index} leaves {max(first, last)} cells at one end, too many for a border"
            )
        return first, last
