"""Writes a Nest as LLVM IR. Each row takes a pass for each level of reductions, and one more for its stores."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import lru_cache, partial

from daskmap.kernels.codegen.cpu import Processor
from daskmap.kernels.codegen.functions import expand
from daskmap.kernels.codegen.ir import Function, Integer, IRValue, StackVariable
from daskmap.kernels.codegen.vectors import Lanes, parts_per_element
from daskmap.kernels.loops.nest import Combiner, Nest, RowLength, Stride, arguments_of, scalars_of, widen
from daskmap.program.expr import (
    FLOAT32,
    FLOAT64,
    REDUCTIONS,
    Expr,
    apply,
    cast,
    nodes_down_to,
    operand,
    part_dtype,
    store,
    topological_order,
)

_CHEAP_OPERATIONS = 8
"""A formula of at most this many operations is cheap: it is faster to compute again than to store and load."""
_CHEAP_ACCUMULATORS = 4
"""A reduction of a cheap formula takes this many vectors at once, which hides the latency of merging each."""
_LONG_OPERATIONS = 32
_MANY_REGISTERS = 32
"""A formula of so many operations takes two vectors at once, if the processor has so many registers."""
_MAX_SAVED_ROWS = 4
"""At most this many results of one pass are saved for later passes. Each takes a row's worth of the stack."""
_TERMS_PER_LANE = 128
"""Each lane sums this many terms before the lanes join the row's total, so that rounding does not grow with the row."""
_MIN_LANE_BYTES = 4
"""Narrower dtypes get no more lanes than a dtype of this size."""


@lru_cache(maxsize=1024)
def source(nest: Nest, target: Processor) -> str:
    """Return the LLVM IR of a nest's kernel. The target of a fold must start at the reduction's identity."""
    if nest.is_fold:
        nest = _fold_as_update(nest)
    return _Generator(nest, target).generate()


def _fold_as_update(fold: Nest) -> Nest:
    """Rewrite a fold as a nest that merges each row into the target."""
    (target,) = fold.stores
    reduction = next(node for node in topological_order([target]) if node.op in REDUCTIONS)
    # A reduced row gives one term. Any other row is merged element by element.
    term = cast(reduction if fold.reduced[-1] else reduction.args[0], target.dtype)
    merged = apply(REDUCTIONS[reduction.op], operand(target.value, target.dtype), term)
    update = store(target.value, cast(merged, target.dtype))
    return replace(fold, stores=expand(update), is_fold=False)


class _Generator:
    """Writes the kernel of one nest. Making it writes the loads of the kernel's slots."""

    def __init__(self, nest: Nest, target: Processor) -> None:
        self._code = code = Function()
        self._nest = nest
        self._registers = target.registers
        self._invariants = nest.row_invariants()
        self._one_lane = Lanes(code, 1)
        nodes = topological_order(nest.stores)
        # Terms that are widened only to be summed take two registers, so that their formula still fills one.
        widened = {node.args[0] for node in nodes if node.op == "sum" and _widens_a_float(node.args[0])}
        varying = (node for node in nodes if node not in self._invariants and node not in widened)
        itemsizes = [part_dtype(node.dtype).itemsize for node in varying]
        self._lane_count = target.vector_bytes // max([_MIN_LANE_BYTES, *itemsizes])

        self._row_starts = [code.next_slot("ptr") for _ in range(nest.array_count)]
        """For each array, the address of the current row."""
        self._outer_loops = [self._load_loop() for _ in nest.reduced[:-1]]
        self._columns, self._column_strides = self._load_loop()
        scalars = scalars_of(nest.stores)
        self._known = {node: code.next_slot(self._one_lane.type(node.dtype)) for node in scalars}
        """The values that are computed already and stay the same along the row."""
        self._saved: dict[Expr, IRValue] = {}
        """For each node that an earlier pass has saved, the buffer that holds its values along the row."""

    def _load_loop(self) -> tuple[IRValue, list[IRValue]]:
        """Load the next loop's extent, and each array's stride along it."""
        extent = self._code.next_slot()
        strides = [self._code.next_slot() for _ in range(self._nest.array_count)]
        return extent, strides

    def generate(self) -> str:
        with ExitStack() as open_loops:
            for extent, strides in self._outer_loops:
                index = open_loops.enter_context(self._code.loop(0, extent))
                starts_and_strides = zip(self._row_starts, strides, strict=True)
                self._row_starts = [start + index * stride for start, stride in starts_and_strides]
            self._write_row()
        return str(self._code)

    def _write_row(self) -> None:
        passes = self._nest.passes()
        stores = self._nest.stores
        element_stores = [each for each in stores if each not in self._invariants]
        row_stores = [each for each in stores if each in self._invariants]
        for number, reductions in enumerate(passes):
            later_terms = [node.args[0] for later in passes[number + 1 :] for node in later]
            self._reduce(reductions, needed_later=[*later_terms, *element_stores])
        self._hoist(arguments_of(stores))
        if element_stores:
            lane_count = self._lane_count * self._interleaved_vectors(element_stores)
            self._sweep(0, self._columns, lane_count, partial(self._store, element_stores))
        self._store(row_stores, self._one_lane, column=0)

    # Along a row

    def _hoist(self, roots: Sequence[Expr]) -> None:
        """Compute, once for the row, the parts of these formulas that stay the same along it."""
        needed = topological_order(roots, self._known)
        invariants = [node for node in needed if node in self._invariants]
        self._known = self._evaluate(invariants, self._one_lane, column=0)

    def _sweep(self, start: Integer, stop: IRValue, lane_count: int, visit: Callable[[Lanes, IRValue], None]) -> None:
        """Write `visit(lanes, column)` for each full vector of columns, and once more, masked, for the rest."""
        lanes = Lanes(self._code, lane_count)
        edge = stop.binary("and", -lane_count)  # This rounds down, since the count is a power of two.
        with self._code.loop(start, edge, lane_count) as column:
            visit(lanes, column)
        with self._code.if_less(edge, stop):
            visit(lanes.first(stop - edge), edge)

    def _address(self, node: Expr, offset: Sequence[IRValue], lanes: Lanes, column: Integer) -> IRValue:
        """Return where an operand or a store lies: one pointer if its lanes are contiguous, or else one for each.

        `offset` is empty, or holds the bytes by which a gather or a scatter moves each lane.
        """
        array = node.value
        start = self._row_starts[array]
        if offset and node.args[-1] in self._invariants:
            # All lanes have the same offset, so it moves the row itself.
            start += offset[0].shuffle([0]).to("bitcast", "i64")
            offset = ()
        is_contiguous = self._nest.inner_strides[array] is Stride.UNIT or lanes is self._one_lane
        if is_contiguous and not offset:
            return start + column * node.dtype.itemsize
        stride = self._column_strides[array]
        pointers = lanes.strided_pointers(start + stride * column, stride)
        return lanes.add_offsets(pointers, offset[0]) if offset else pointers

    def _evaluate(self, roots: Sequence[Expr], lanes: Lanes, column: Integer) -> dict[Expr, IRValue]:
        """Compute formulas for the lanes that start at that column."""

        def read(node: Expr, offset: list[IRValue]) -> IRValue:
            return lanes.load(self._address(node, offset, lanes, column), node.dtype)

        given = dict(self._known)
        for node, buffer in self._saved.items():
            given[node] = lanes.load(buffer + column * node.dtype.itemsize, node.dtype)
        return lanes.evaluate(*roots, given=given, read=read)

    def _store(self, stores: Sequence[Expr], lanes: Lanes, column: Integer) -> None:
        # All loads come before any store, so a target may be one of the operands.
        values = self._evaluate(arguments_of(stores), lanes, column)
        for each in stores:
            value, *offset = (values[argument] for argument in each.args)
            lanes.store(self._address(each, offset, lanes, column), value)

    # Reductions

    def _reduce(self, reductions: Sequence[Expr], needed_later: Sequence[Expr]) -> None:
        """Write one pass along the row. Its reductions are then known, and costly parts of `needed_later` are saved."""
        code = self._code
        one_lane = self._one_lane
        terms = [node.args[0] for node in reductions]
        self._hoist(terms)
        lane_count = self._lanes_for_pass(terms)
        buffers = {node: self._row_buffer(node) for node in self._worth_saving(terms, needed_later)}
        is_long = self._nest.row_length is RowLength.LONG
        wide = {node: widen(node, is_long) for node in reductions}
        totals = {node: _accumulator(wide[node], one_lane) for node in reductions}

        block_length = _TERMS_PER_LANE * lane_count
        with code.loop(0, self._columns, block_length) as start:
            partials = {node: _accumulator(node, Lanes(code, lane_count)) for node in reductions}
            stop = code.minimum(start + block_length, self._columns)
            accumulate = partial(self._accumulate, terms, partials, buffers)
            self._sweep(start, stop, lane_count, accumulate)
            for node, total in totals.items():
                block_total = _reduce_lanes(node, partials[node].get())
                block_total = one_lane.cast(block_total, node.dtype, wide[node].dtype)
                total.set(_combine(wide[node], total.get(), block_total))

        for node, total in totals.items():
            self._known[node] = one_lane.cast(total.get(), wide[node].dtype, node.dtype)
        self._saved |= buffers

    def _accumulate(
        self,
        terms: Sequence[Expr],
        partials: Mapping[Expr, StackVariable],
        buffers: Mapping[Expr, IRValue],
        lanes: Lanes,
        column: IRValue,
    ) -> None:
        """Merge one vector of terms into each reduction's partial results, and save the nodes that have buffers."""
        values = self._evaluate([*terms, *buffers], lanes, column)
        for reduction, accumulator in partials.items():
            before = accumulator.get()
            merged = _combine(reduction, before, values[reduction.args[0]])
            accumulator.set(lanes.select(lanes.mask, merged, before) if lanes.mask else merged)
        for node, buffer in buffers.items():
            lanes.store(buffer + column * node.dtype.itemsize, values[node])

    def _lanes_for_pass(self, terms: Sequence[Expr]) -> int:
        """Return how many terms of each reduction a pass takes at once."""
        operations = topological_order(terms, self._known.keys() | self._saved.keys())
        if len(operations) <= _CHEAP_OPERATIONS and self._nest.row_length is not RowLength.SHORT:
            return self._lane_count * _CHEAP_ACCUMULATORS
        return self._lane_count * self._interleaved_vectors(terms)

    def _interleaved_vectors(self, roots: Sequence[Expr]) -> int:
        """Return how many vectors a loop takes at once. In a long series, one vector waits on each result in turn."""
        operations = topological_order(roots, self._known.keys() | self._saved.keys())
        is_long = len(operations) >= _LONG_OPERATIONS and self._nest.row_length is not RowLength.SHORT
        return 2 if is_long and self._registers >= _MANY_REGISTERS else 1

    def _worth_saving(self, terms: Sequence[Expr], needed_later: Sequence[Expr]) -> list[Expr]:
        """Return the costly nodes that a pass over these terms computes and that are needed later."""
        if self._nest.row_length is RowLength.LONG:
            return []
        given = self._invariants | self._saved.keys()
        computed = set(topological_order(terms, given))
        reused = (node for node in nodes_down_to(needed_later, computed) if node in computed)
        costly = [node for node in reused if len(topological_order([node], given)) > _CHEAP_OPERATIONS]
        return costly[: _MAX_SAVED_ROWS - len(self._saved)]

    def _row_buffer(self, node: Expr) -> IRValue:
        """Return stack memory for a node's values along the longest row that this kernel may get."""
        size = self._nest.row_length.value * node.dtype.itemsize
        return self._code.buffer(f"[{size} x i8]")


def _widens_a_float(node: Expr) -> bool:
    return node.op == "cast" and node.dtype == FLOAT64 and node.args[0].dtype == FLOAT32


def _accumulator(reduction: Expr, lanes: Lanes) -> StackVariable:
    """Return a variable with the reduction's identity in each lane."""
    start = Combiner.of(reduction).start
    return lanes.code.variable(lanes.evaluate(start, given={})[start])


def _combine(reduction: Expr, a: IRValue, b: IRValue) -> IRValue:
    """Merge two vectors lane by lane, by the reduction's operation."""
    combiner = Combiner.of(reduction)
    lanes = Lanes(a.code, a.lanes // parts_per_element(reduction.dtype))
    values = lanes.evaluate(combiner.result, given={combiner.total: a, combiner.term: b})
    return values[combiner.result]


def _reduce_lanes(reduction: Expr, value: IRValue) -> IRValue:
    """Merge the two halves of a vector until one element is left."""
    while (half := value.lanes // 2) >= parts_per_element(reduction.dtype):
        low = value.shuffle(range(half))
        high = value.shuffle(range(half, 2 * half))
        value = _combine(reduction, low, high)
    return value
