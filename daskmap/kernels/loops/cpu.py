"""A nest as LLVM IR. Each row takes a pass for each level of reductions, and one more for its stores."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import lru_cache

from daskmap.kernels.codegen.cpu import Processor
from daskmap.kernels.codegen.functions import expanded
from daskmap.kernels.codegen.ir import Function, Integer, Value, Variable
from daskmap.kernels.codegen.vectors import Lanes, width_of
from daskmap.kernels.loops.nest import Combiner, Length, Nest, Step, scalars_of, widened
from daskmap.program.expr import REDUCTIONS, Expr, apply, cast, down_to, operand, part_dtype, store, topological_order

_CHEAP = 8
"""Operations that are sooner repeated than their result is stored, and whose latency needs several accumulators."""
_KEPT_ROWS = 4
"""Of results that a later pass needs. They lie on the stack."""
_TERMS = 128
"""That each lane sums before the lanes join the row's total, so that rounding does not grow with the row."""


@lru_cache(maxsize=1024)
def source(nest: Nest, target: Processor) -> str:
    return str(_Generator(_accumulating(nest) if nest.is_fold else nest, target).code)


def _accumulating(fold: Nest) -> Nest:
    """Each row is merged into the target, which starts at the reduction's identity."""
    (target,) = fold.stores
    reduction = next(node for node in topological_order([target]) if node.op in REDUCTIONS)
    term = cast(reduction if fold.reduced[-1] else reduction.args[0], target.dtype)
    merged = apply(REDUCTIONS[reduction.op], operand(target.value, target.dtype), term)
    return replace(fold, stores=expanded(store(target.value, cast(merged, target.dtype))), is_fold=False)


class _Generator:
    def __init__(self, nest: Nest, target: Processor) -> None:
        self.code = code = Function()
        self._nest, self._per_row, self._single = nest, nest.per_row(), Lanes(code, 1)
        moving = (node for node in topological_order(nest.stores) if node not in self._per_row)
        self._lanes = target.vector_bytes // max([4, *(part_dtype(node.dtype).itemsize for node in moving)])
        self._kept: dict[Expr, Value] = {}
        """Where the row's values lie, for each node that an earlier pass has saved."""

        self._rows = [code.next_slot("ptr") for _ in nest.steps]
        *outer, (self._columns, self._strides) = (
            (code.next_slot(), [code.next_slot() for _ in nest.steps]) for _ in nest.reduced
        )
        self._known = {node: code.next_slot(self._single.type(node.dtype)) for node in scalars_of(nest.stores)}
        with ExitStack() as loops:
            for extent, strides in outer:
                index = loops.enter_context(code.loop(0, extent))
                self._rows = [row + index * stride for row, stride in zip(self._rows, strides, strict=True)]
            self._row()

    def _row(self) -> None:
        passes, stores = self._nest.passes(), self._nest.stores
        moving = [each for each in stores if each not in self._per_row]
        for number, reductions in enumerate(passes):
            later = [*(node.args[0] for each in passes[number + 1 :] for node in each), *moving]
            self._reduce(reductions, later)
        self._hoist([argument for each in stores for argument in each.args])
        if moving:
            self._sweep(0, self._columns, self._lanes, lambda lanes, column: self._store(moving, lanes, column))
        self._store([each for each in stores if each in self._per_row], self._single, 0)

    def _hoist(self, roots: Sequence[Expr]) -> None:
        """Computes what these need once for the row."""
        steady = [node for node in topological_order(roots, self._known) if node in self._per_row]
        self._known = self._evaluate(steady, self._single, 0)

    def _sweep(self, start: Integer, stop: Value, count: int, visit: Callable[[Lanes, Value], None]) -> None:
        lanes, edge = Lanes(self.code, count), stop.binary("and", -count)
        with self.code.loop(start, edge, count) as column:
            visit(lanes, column)
        with self.code.if_less(edge, stop):
            visit(lanes.first(stop - edge), edge)

    def _place(self, node: Expr, offset: Sequence[Value], lanes: Lanes, column: Integer) -> Value:
        """Of an operand or a store: one pointer if the lanes' elements are neighbours, or else one for each."""
        row, stride, step = self._rows[node.value], self._strides[node.value], self._nest.steps[node.value]
        if offset and node.args[-1] in self._per_row:
            row, offset = row + offset[0].shuffled([0]).to("bitcast", "i64"), ()
        if not offset and (step is Step.UNIT or lanes is self._single):
            return row + column * node.dtype.itemsize
        pointers = lanes.strided(row + stride * column, stride)
        return lanes.displaced(pointers, *offset) if offset else pointers

    def _evaluate(self, roots: Sequence[Expr], lanes: Lanes, column: Integer) -> dict[Expr, Value]:
        def read(node: Expr, offset: list[Value]) -> Value:
            return lanes.load(self._place(node, offset, lanes, column), node.dtype)

        kept = {n: lanes.load(row + column * n.dtype.itemsize, n.dtype) for n, row in self._kept.items()}
        return lanes.evaluate(*roots, given=self._known | kept, read=read)

    def _store(self, stores: Sequence[Expr], lanes: Lanes, column: Integer) -> None:
        # All loads come before any store, so a target may be one of the operands.
        values = self._evaluate([argument for each in stores for argument in each.args], lanes, column)
        for each in stores:
            value, *offset = (values[argument] for argument in each.args)
            lanes.store(self._place(each, offset, lanes, column), value)

    def _worth_keeping(self, terms: Sequence[Expr], later: Sequence[Expr]) -> list[Expr]:
        if self._nest.length is Length.LONG:
            return []
        given = self._per_row | self._kept.keys()
        made = set(topological_order(terms, given))
        costly = (
            node for node in down_to(later, made) if node in made and len(topological_order([node], given)) > _CHEAP
        )
        return list(costly)[: _KEPT_ROWS - len(self._kept)]

    def _reduce(self, reductions: Sequence[Expr], later: Sequence[Expr]) -> None:
        code, terms = self.code, [node.args[0] for node in reductions]
        self._hoist(terms)
        is_cheap = len(topological_order(terms, self._known.keys() | self._kept.keys())) <= _CHEAP
        count = self._lanes * (4 if is_cheap and self._nest.length is not Length.SHORT else 1)
        kept = {
            n: code.buffer(f"[{self._nest.length.value * n.dtype.itemsize} x i8]")
            for n in self._worth_keeping(terms, later)
        }

        def accumulate(lanes: Lanes, column: Value) -> None:
            values = self._evaluate([*terms, *kept], lanes, column)
            for node, partial in partials.items():
                merged = _combined(node, before := partial.get(), values[node.args[0]])
                partial.set(lanes.select(lanes.mask, merged, before) if lanes.mask else merged)
            for node, row in kept.items():
                lanes.store(row + column * node.dtype.itemsize, values[node])

        is_long = self._nest.length is Length.LONG
        wide = {node: widened(node, is_long) for node in reductions}
        totals = {node: _accumulator(wide[node], self._single) for node in reductions}
        with code.loop(0, self._columns, _TERMS * count) as start:
            partials = {node: _accumulator(node, Lanes(code, count)) for node in reductions}
            self._sweep(start, code.least(start + _TERMS * count, self._columns), count, accumulate)
            for node, total in totals.items():
                block = self._single.cast(_across(node, partials[node].get()), node.dtype, wide[node].dtype)
                total.set(_combined(wide[node], total.get(), block))
        self._known |= {n: self._single.cast(total.get(), wide[n].dtype, n.dtype) for n, total in totals.items()}
        self._kept |= kept


def _accumulator(reduction: Expr, lanes: Lanes) -> Variable:
    start = Combiner.of(reduction).start
    return lanes.code.variable(lanes.evaluate(start, given={})[start])


def _combined(reduction: Expr, a: Value, b: Value) -> Value:
    total, term, result, _ = Combiner.of(reduction)
    return Lanes(a.code, a.lanes // width_of(reduction.dtype)).evaluate(result, given={total: a, term: b})[result]


def _across(reduction: Expr, value: Value) -> Value:
    while (half := value.lanes // 2) >= width_of(reduction.dtype):
        value = _combined(reduction, value.shuffled(range(half)), value.shuffled(range(half, 2 * half)))
    return value
