"""Writes a Nest as CUDA C, and chooses how threads share it.

The loops that are kept make the rows, and the reduced ones the columns. A team of threads shares the columns of a row.
A nest without reductions is one long row. A thread takes a pack of neighbouring elements in one load, and loads
several packs before it uses any, which is what keeps a GPU's memory busy.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache

from daskmap.kernels.codegen.cuda import THREADS, WARP, CudaSource, Launch, c_type, element
from daskmap.kernels.codegen.cuda_indexing import HUGE, Indexing, loop_slots
from daskmap.kernels.codegen.functions import expand
from daskmap.kernels.loops.nest import (
    ACCESSES,
    Combiner,
    Loop,
    Nest,
    RowLength,
    Stride,
    arguments_of,
    scalars_of,
    widen,
)
from daskmap.program.expr import Expr, cast, topological_order

PACK_BYTES = 16
"""The size of a thread's widest load."""

_BYTES_IN_FLIGHT = 32
"""A thread asks for this many bytes of its widest array at once."""
_MAX_PACKS = 8
_MAX_OPERATIONS = 1024
"""The most operations for all the elements that a thread takes at once. A long formula hides latency by itself."""
_ENOUGH_BLOCKS = 8192
"""This is several times what a large GPU holds, so that the last blocks to end leave little of it idle."""
_MIN_ITERATIONS = 8
"""A fold is split only so far that each thread goes through its loop along the row this many times."""
_MAX_BLOCKS = 65535
"""The most blocks along either axis of the grid. It is CUDA's limit for the second."""

_PACK = "template <class T, int N> struct __align__(sizeof(T) * N) Pack { T at[N]; };"
_SHUFFLE = """
// The value of the thread in this warp whose number differs in the bits of `distance`.
template <class T> __device__ inline T from_peer(T value, int distance) {
    unsigned words[(sizeof(T) + 3) / 4] = {};
    memcpy(words, &value, sizeof value);
    for (unsigned& word : words) word = __shfl_xor_sync(~0u, word, distance);
    memcpy(&value, words, sizeof value);
    return value;
}
"""


@dataclass(frozen=True, slots=True)
class _Sharing:
    """How the threads share a nest."""

    pack_length: int
    """The elements in a pack. They are neighbours along the innermost loop."""
    packs_at_once: int
    """The packs that a thread loads before it uses any, from different columns."""
    team_size: int
    """The threads of a block that share a row."""
    is_huge: bool
    """Whether positions need 64 bits."""


def floor_power_of_two(number: int) -> int:
    """Return the largest power of two that is at most the number, or 1 if there is none."""
    return 1 << (max(number, 1).bit_length() - 1)


def ceil_power_of_two(number: int) -> int:
    """Return the smallest power of two that is at least the number, which is positive."""
    return 1 << (number - 1).bit_length()


def prepare(nest: Nest, loops: Sequence[Loop], alignments: Sequence[int]) -> tuple[Launch, bytes]:
    """Return the launch, and the slots that describe the loops. Each array's address is a multiple of its alignment.

    A fold of few rows is split along the grid's second axis. Each part then stores to a target of its own.
    """
    pack_length, packs_at_once = _choose_packs(nest, loops, alignments)
    loops = _in_packs(loops, pack_length)
    columns = math.prod(loops[number].extent for number in _column_loops(nest))
    rows = math.prod(loop.extent for loop in loops) // columns

    if _has_reductions(nest):
        packs_at_once = min(packs_at_once, ceil_power_of_two(columns))
        team_size = _team_size(loops[-1], iterations=columns // packs_at_once)
    else:
        team_size = THREADS
    sharing = _Sharing(pack_length, packs_at_once, team_size, is_huge=max(rows, columns) >= HUGE)
    launch = Launch(_source(nest, sharing), _grid(nest, sharing, rows, columns))
    return launch, loop_slots((loop.extent, loop.strides) for loop in loops)


def _has_reductions(nest: Nest) -> bool:
    return nest.is_fold or any(nest.reduced)


def _column_loops(nest: Nest) -> list[int]:
    """Return the numbers of the loops that run along a row."""
    if not _has_reductions(nest):
        return list(range(len(nest.reduced)))
    return [number for number, is_reduced in enumerate(nest.reduced) if is_reduced]


def _choose_packs(nest: Nest, loops: Sequence[Loop], alignments: Sequence[int]) -> tuple[int, int]:
    """Return the length of a pack, and how many packs a thread loads at once."""
    itemsizes = nest.itemsizes()
    moving = [array for array in itemsizes if nest.inner_strides[array] is not Stride.ZERO]
    widest = max((itemsizes[array] for array in moving), default=8)
    max_elements = _MAX_OPERATIONS // len(topological_order(nest.stores))
    longest = _longest_pack(nest, loops, alignments)
    length = min(longest, PACK_BYTES // widest, floor_power_of_two(max_elements))
    count = min(_BYTES_IN_FLIGHT // (length * widest), _MAX_PACKS, max_elements // length)
    return length, floor_power_of_two(count)


def _longest_pack(nest: Nest, loops: Sequence[Loop], alignments: Sequence[int]) -> int:
    """Return the longest length at which every pack is whole, and starts at a multiple of its own size."""
    if Stride.ANY in nest.inner_strides or nest.has_offsets():
        return 1
    *outer, inner = loops
    length = math.gcd(PACK_BYTES, inner.extent)
    for array, itemsize in nest.itemsizes().items():
        if nest.inner_strides[array] is Stride.UNIT:
            alignment = math.gcd(alignments[array], *(loop.strides[array] for loop in outer))
            length = math.gcd(length, alignment // itemsize)
    return length


def _in_packs(loops: Sequence[Loop], pack_length: int) -> list[Loop]:
    """Return the loops with the innermost one counting packs, and not elements."""
    *outer, inner = loops
    strides = tuple(pack_length * stride for stride in inner.strides)
    return [*outer, Loop(inner.extent // pack_length, strides, inner.is_reduced)]


def _team_size(inner: Loop, iterations: int) -> int:
    """Return how many threads share a row that would take one thread so many iterations.

    A warp must read neighbouring packs, whether those belong to one row or to several.
    """
    if inner.is_reduced:
        up_to_a_warp = floor_power_of_two(min(iterations, WARP))
        return min(max(up_to_a_warp, floor_power_of_two(iterations // 4)), THREADS)
    rows_side_by_side = min(ceil_power_of_two(inner.extent), WARP)
    return min(THREADS // rows_side_by_side, floor_power_of_two(iterations // 2))


def _grid(nest: Nest, sharing: _Sharing, rows: int, columns: int) -> tuple[int, int]:
    """Return among how many blocks the rows are shared, and among how many the columns of each row are split."""
    row_blocks = -(-rows * sharing.team_size // THREADS)
    columns_at_once = sharing.team_size * sharing.packs_at_once
    if nest.is_fold:
        wanted = -(-_ENOUGH_BLOCKS // row_blocks)
        splits = min(wanted, columns // (columns_at_once * _MIN_ITERATIONS))
    elif _has_reductions(nest):
        splits = 1
    else:
        splits = -(-columns // columns_at_once)
    return min(row_blocks, _MAX_BLOCKS), min(max(splits, 1), _MAX_BLOCKS)


@lru_cache(maxsize=1024)
def _source(nest: Nest, sharing: _Sharing) -> str:
    return _Generator(nest, sharing).generate()


class _Generator:
    """Writes the kernel of one nest. Making it declares the kernel's parameters.

    In the CUDA C, `p` counts a thread's packs, `e` the elements of a pack, and `w` the thread's rows.
    """

    def __init__(self, nest: Nest, sharing: _Sharing) -> None:
        self._code = code = CudaSource()
        self._nest = nest
        self._sharing = sharing
        loop_count = len(nest.reduced)
        self._column_loops = _column_loops(nest)
        self._row_loops = [loop for loop in range(loop_count) if loop not in self._column_loops]
        self._pack_spans_rows = loop_count - 1 in self._row_loops
        """Whether a pack has an element of each of several rows. The threads of a team are then not neighbours."""
        self._rows_per_thread = sharing.pack_length if self._pack_spans_rows else 1
        self._teams_per_block = THREADS // sharing.team_size
        self._team_spacing = self._teams_per_block if self._pack_spans_rows else 1
        """How far apart in their block two consecutive threads of a team are."""

        code.declare(_PACK)
        for array in range(nest.array_count):
            code.parameter("char*", f"array{array}")
        self._indexing = Indexing(code, loop_count, nest.array_count, sharing.is_huge)
        self._inline_known_strides()
        self._known = declare_scalars(code, nest)
        """The names of the values that are computed already and stay the same along the row."""

    def _inline_known_strides(self) -> None:
        """Use literals for the innermost strides that are the same at every call of this kernel."""
        inner_strides = self._indexing.strides[-1]
        for array, itemsize in self._nest.itemsizes().items():
            if self._nest.inner_strides[array] is Stride.UNIT:
                inner_strides[array] = f"{itemsize * self._sharing.pack_length}ll"
            elif self._nest.inner_strides[array] is Stride.ZERO:
                inner_strides[array] = "0"

    def generate(self) -> str:
        nest = self._nest
        with self._for_each_row():
            if nest.is_fold:
                self._fold_row()
            elif any(nest.reduced):
                self._reduce_and_store_row()
            else:
                self._store_along_row(nest.stores)
        return str(self._code)

    @contextmanager
    def _for_each_row(self) -> Iterator[None]:
        """Open the loop over the team's rows, and define `start0`, `start1`, ... as each array's address there."""
        code = self._code
        indexing = self._indexing
        team_size = self._sharing.team_size
        teams = self._teams_per_block
        indexing.count(self._row_loops, "rows")
        indexing.count(self._column_loops, "columns")
        code.let("unsigned", f"threadIdx.x / {self._team_spacing} % {team_size}", "lane")
        team = f"threadIdx.x % {teams}" if self._pack_spans_rows else f"threadIdx.x / {team_size}"
        first = f"blockIdx.x * {teams}"
        step = f"gridDim.x * {teams}"
        with code.block(f"for ({indexing.type} first_row = {first}; first_row < rows; first_row += {step})"):
            code.line("// Teams past the last row repeat it, so as to reach each barrier, and store nothing.")
            code.let("bool", f"first_row + {team} < rows", "is_active")
            code.let(indexing.type, f"is_active ? first_row + {team} : rows - 1", "row")
            indexing.split("row", self._row_loops)
            for array in range(self._nest.array_count):
                start = indexing.add_offset(f"array{array}", array, self._row_loops)
                code.let("char*", start, f"start{array}")
            yield

    # Along a row

    def _pack_type(self, node: Expr) -> str:
        """Return the C type of an operand's or a store's pack. That has one element unless the array is contiguous."""
        length = self._sharing.pack_length if self._is_packed(node) else 1
        return f"Pack<{c_type(node.dtype)}, {length}>"

    def _is_packed(self, node: Expr) -> bool:
        return self._nest.inner_strides[node.value] is Stride.UNIT

    @contextmanager
    def _along_row(self, roots: Sequence[Expr]) -> Iterator[None]:
        """Open the loop over the thread's columns. Each iteration starts by loading the packs that the roots need."""
        columns_at_once = self._sharing.team_size * self._sharing.packs_at_once
        start = f"blockIdx.y * {columns_at_once} + lane"
        step = f"gridDim.y * {columns_at_once}"
        with self._code.block(f"for ({self._indexing.type} first = {start}; first < columns; first += {step})"):
            self._load_packs(roots)
            yield

    def _load_packs(self, roots: Sequence[Expr]) -> None:
        """Load the packs of plain operands into `in0`, `in1`, ... Put the addresses of other accesses in `at0`, ..."""
        code = self._code
        indexing = self._indexing
        packs = self._sharing.packs_at_once
        team_size = self._sharing.team_size
        accesses = [node for node in topological_order(roots, self._known) if node.op in ACCESSES]
        loads = [node for node in accesses if not node.args]
        stored_or_gathered = dict.fromkeys(node.value for node in accesses if node.args)

        def address(array: int) -> str:
            return indexing.add_offset(f"start{array}", array, self._column_loops)

        for node in loads:
            code.line(f"{self._pack_type(node)} in{node.value}[{packs}];")
        for array in stored_or_gathered:
            code.line(f"char* at{array}[{packs}];")
        code.line(f"bool is_inside[{packs}];")
        with code.unrolled("p", packs):
            code.line(f"is_inside[p] = first + p * {team_size} < columns;")
            code.let(indexing.type, f"is_inside[p] ? first + p * {team_size} : first", "column")
            indexing.split("column", self._column_loops)
            for node in loads:
                code.line(f"in{node.value}[p] = *({self._pack_type(node)}*)({address(node.value)});")
            for array in stored_or_gathered:
                code.line(f"at{array}[p] = {address(array)};")

    def _evaluate_element(self, roots: Sequence[Expr]) -> dict[Expr, str]:
        """Compute formulas at element `e` of pack `p`."""

        def read(node: Expr, offset: list[str]) -> str:
            if offset:
                return element(f"at{node.value}[p] + {offset[0]}", node.dtype)
            index = "e" if self._is_packed(node) else "0"
            return f"in{node.value}[p].at[{index}]"

        return self._code.evaluate(*roots, given=self._known, read=read)

    def _store_along_row(self, stores: Sequence[Expr]) -> None:
        code = self._code
        with self._along_row(stores), code.unrolled("p", self._sharing.packs_at_once):
            for each in stores:
                code.line(f"{self._pack_type(each)} out{each.value};")
            with code.unrolled("e", self._sharing.pack_length):
                names = self._evaluate_element(arguments_of(stores))
                for each in stores:
                    value, *offset = (names[argument] for argument in each.args)
                    code.line(f"out{each.value}.at[e] = {value};")
                    if offset:
                        code.line(f"at{each.value}[p] += {offset[0]};")
            for each in stores:
                place = f"*({self._pack_type(each)}*)at{each.value}[p]"
                code.line(f"if (is_active && is_inside[p]) {place} = out{each.value};")

    # Reductions

    def _fold_row(self) -> None:
        """Reduce the block's part of the row. The parts of a split row go to consecutive copies of the target."""
        code = self._code
        (target,) = self._nest.stores
        (reductions,) = self._nest.passes()
        totals = self._reduce(reductions)
        code.line(f"Pack<{c_type(target.dtype)}, {self._rows_per_thread}> out;")
        with code.unrolled("w", self._rows_per_thread):
            names = code.evaluate(*target.args, given=self._results(totals, row="w"))
            code.line(f"out.at[w] = {names[target.args[0]]};")
        place = f"start{target.value} + blockIdx.y * (long long)rows * sizeof out"
        code.line(f"if (is_active && !lane) *(decltype(out)*)({place}) = out;")

    def _reduce_and_store_row(self) -> None:
        """Make a pass along the row for each level of reductions, and one more for the stores."""
        code = self._code
        stores = self._nest.stores
        invariants = self._nest.row_invariants()
        element_stores = [each for each in stores if each not in invariants]
        row_stores = [each for each in stores if each in invariants]

        def hoist(roots: Sequence[Expr]) -> None:
            """Compute, once for the row, the parts of these formulas that stay the same along it."""
            nodes = [node for node in topological_order(roots, self._known) if node in invariants]
            self._known = code.evaluate(*nodes, given=self._known, read=_invariant_element)

        for reductions in self._nest.passes():
            hoist([node.args[0] for node in reductions])
            totals = self._reduce(reductions)
            self._known |= self._results(totals, row="0")
        hoist(arguments_of(stores))
        if element_stores:
            self._store_along_row(element_stores)
            code.line("__syncthreads();  // A row's one result may replace an operand that the team has read.")
        for each in row_stores:
            value, *offset = (self._known[argument] for argument in each.args)
            code.line(f"if (is_active && !lane) {_invariant_element(each, offset)} = {value};")

    def _widen(self, reduction: Expr) -> Expr:
        """Return the reduction that holds the totals. Where a thread may have very many terms, a sum is in float64."""
        is_long = self._nest.is_fold or self._nest.row_length is RowLength.LONG
        return widen(reduction, is_long)

    def _reduce(self, reductions: Sequence[Expr]) -> dict[Expr, str]:
        """Write one pass along the row, and return the name of each reduction's totals, which the whole team has.

        A widened reduction adds up each iteration's terms in its own dtype, and then adds that sum to the total.
        """
        code = self._code
        wide = {node: self._widen(node) for node in reductions}
        widened = [node for node in reductions if wide[node] is not node]
        totals = {node: self._declare_accumulators(wide[node]) for node in reductions}
        with self._along_row([node.args[0] for node in reductions]):
            partials = totals | {node: self._declare_accumulators(node) for node in widened}
            self._accumulate(partials)
            for node in widened:
                with code.unrolled("w", self._rows_per_thread):
                    total = f"{totals[node]}[w]"
                    partial = self._convert(f"{partials[node]}[w]", node, wide[node])
                    code.line(f"{total} = {self._combine(wide[node], total, partial)};")
        if self._sharing.team_size > 1:
            for node in reductions:
                with code.unrolled("w", self._rows_per_thread):
                    self._all_reduce(wide[node], f"{totals[node]}[w]")
        return totals

    def _accumulate(self, accumulators: dict[Expr, str]) -> None:
        """Merge the terms of the loaded packs into each reduction's accumulators."""
        code = self._code
        row = "e" if self._pack_spans_rows else "0"
        with code.unrolled("p", self._sharing.packs_at_once), code.unrolled("e", self._sharing.pack_length):
            names = self._evaluate_element([node.args[0] for node in accumulators])
            for node, name in accumulators.items():
                partial = f"{name}[{row}]"
                merged = self._combine(node, partial, names[node.args[0]])
                code.line(f"{partial} = is_inside[p] ? {merged} : {partial};")

    def _results(self, totals: dict[Expr, str], row: str) -> dict[Expr, str]:
        """Name each reduction's result, in its own dtype, for one of the thread's rows."""
        results = {}
        for node, name in totals.items():
            results[node] = self._convert(f"{name}[{row}]", self._widen(node), node)
        return results

    def _declare_accumulators(self, reduction: Expr) -> str:
        """Declare an array with the reduction's identity for each of the thread's rows, and return its name."""
        code = self._code
        start = Combiner.of(reduction).start
        identity = code.evaluate(start, given={})[start]
        values = ", ".join([identity] * self._rows_per_thread)
        name = code.new_name()
        code.line(f"{c_type(reduction.dtype)} {name}[] = {{{values}}};")
        return name

    def _convert(self, value: str, old: Expr, new: Expr) -> str:
        """Convert a value from the dtype of one reduction to that of another."""
        placeholder = Combiner.of(old).total
        (converted,) = expand(cast(placeholder, new.dtype))
        return self._code.evaluate(converted, given={placeholder: value})[converted]

    def _combine(self, reduction: Expr, a: str, b: str) -> str:
        """Merge two values by the reduction's operation."""
        combiner = Combiner.of(reduction)
        names = self._code.evaluate(combiner.result, given={combiner.total: a, combiner.term: b})
        return names[combiner.result]

    def _all_reduce(self, reduction: Expr, total: str) -> None:
        """Merge `total` over the team, and leave the result in each of its threads."""
        span = self._team_spacing * self._sharing.team_size
        if self._team_spacing < WARP:
            self._all_reduce_within_warp(reduction, total, span)
        if span > WARP:
            self._all_reduce_between_warps(reduction, total, span)

    def _all_reduce_within_warp(self, reduction: Expr, total: str, span: int) -> None:
        """Merge by a butterfly of shuffles. The team's threads lie within `span` consecutive ones."""
        code = self._code
        code.declare(_SHUFFLE)
        code.line("#pragma unroll")
        with code.block(f"for (int distance = {self._team_spacing}; distance < {min(span, WARP)}; distance *= 2)"):
            peer = code.let(c_type(reduction.dtype), f"from_peer({total}, distance)")
            code.line(f"{total} = {self._combine(reduction, total, peer)};")

    def _all_reduce_between_warps(self, reduction: Expr, total: str, span: int) -> None:
        """Merge through shared memory. Every thread of a team takes the warps' results in the same order."""
        code = self._code
        type_ = c_type(reduction.dtype)
        step = max(self._team_spacing, WARP)
        code.line(f"__shared__ {type_} shares[{THREADS}];")
        code.line("__syncthreads();", f"shares[threadIdx.x] = {total};", "__syncthreads();")
        code.let("int", f"threadIdx.x & ~{span - step}", "leader")
        code.line(f"{total} = shares[leader];")
        with code.unrolled("n", span // step - 1):
            share = code.let(type_, f"shares[leader + (n + 1) * {step}]")
            code.line(f"{total} = {self._combine(reduction, total, share)};")


def declare_scalars(code: CudaSource, nest: Nest) -> dict[Expr, str]:
    """Add a parameter for each of the nest's scalars, and return their names."""
    scalars = scalars_of(nest.stores)
    return {node: code.parameter(c_type(node.dtype), f"scalar{node.value}") for node in scalars}


def _invariant_element(node: Expr, offset: Sequence[str]) -> str:
    """Return the C expression for an operand or a store that does not move along the row."""
    return element(" + ".join([f"start{node.value}", *offset]), node.dtype)
