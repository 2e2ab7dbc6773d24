"""A nest as CUDA C.

The loops that are kept make the rows, and the reduced ones the columns. A team of threads shares the columns of a row.
A nest without reductions is one long row. A thread takes a pack of neighbouring elements in one load, and loads
several packs before it uses any, which is what keeps a GPU's memory busy.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache

from daskmap.kernels.codegen.cuda import THREADS, WARP, Launch, Source, c_type, element
from daskmap.kernels.codegen.cuda_indexing import HUGE, Indexing, loop_slots
from daskmap.kernels.codegen.functions import expanded
from daskmap.kernels.loops.nest import Combiner, Length, Loop, Nest, Step, scalars_of, widened
from daskmap.program.expr import Expr, cast, topological_order

PACK_BYTES = 16
"""The widest load of a thread."""

_BYTES_IN_FLIGHT = 32
"""That a thread asks of its widest array at once."""
_MOST_PACKS = 8
_MOST_OPERATIONS = 1024
"""For all the elements that a thread takes at once. A longer formula hides the memory's latency by itself."""
_ENOUGH_BLOCKS = 8192
"""Several times what a large GPU holds, so that the last to end leave little of it idle."""
_LEAST_TURNS = 8
"""Through the loop along a row, for each thread of a fold that is split."""
_MOST_BLOCKS = 65535
"""Along either axis of the grid. It is CUDA's limit for the second."""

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
class Sharing:
    """How the threads share a nest."""

    pack: int
    """Elements along the innermost loop."""
    packs: int
    """That a thread loads at once, from different columns."""
    team: int
    is_huge: bool


def _are_columns(nest: Nest) -> list[bool]:
    """For each loop, whether it runs along a row."""
    return list(nest.reduced) if nest.is_fold or any(nest.reduced) else [True] * len(nest.reduced)


def floor_power_of_two(number: int) -> int:
    return 1 << max(number, 1).bit_length() - 1


def ceil_power_of_two(number: int) -> int:
    return 1 << (number - 1).bit_length()


def prepare(nest: Nest, loops: Sequence[Loop], alignments: Sequence[int]) -> tuple[Launch, bytes]:
    """The launch, and the slots that describe the loops. Each array's address is a multiple of its alignment.

    A fold of few rows is split along the grid's second axis. Each part then stores to a target of its own.
    """
    operations = len(topological_order(nest.stores))
    widest = max((size for array, size in nest.itemsizes().items() if nest.steps[array] is not Step.NONE), default=8)
    pack = min(_longest_pack(nest, loops, alignments), PACK_BYTES // widest)
    pack = min(pack, floor_power_of_two(_MOST_OPERATIONS // operations))
    *outer, inner = loops
    loops = [*outer, Loop(inner.extent // pack, tuple(pack * stride for stride in inner.strides), inner.is_reduced)]

    are_columns = _are_columns(nest)
    columns = math.prod(loop.extent for loop, is_column in zip(loops, are_columns, strict=True) if is_column)
    rows = math.prod(loop.extent for loop in loops) // columns
    packs = min(_BYTES_IN_FLIGHT // (pack * widest), _MOST_PACKS, _MOST_OPERATIONS // (operations * pack))
    packs = floor_power_of_two(packs)
    if not any(nest.reduced) and not nest.is_fold:
        team, splits = THREADS, -(-columns // (THREADS * packs))
    else:
        packs = min(packs, ceil_power_of_two(columns))
        team = _team(loops[-1], columns // packs)
        blocks = -(-rows * team // THREADS)
        splits = min(-(-_ENOUGH_BLOCKS // blocks), columns // (team * packs * _LEAST_TURNS)) if nest.is_fold else 1
    grid = min(-(-rows * team // THREADS), _MOST_BLOCKS), min(max(splits, 1), _MOST_BLOCKS)
    sharing = Sharing(pack, packs, team, is_huge=max(rows, columns) >= HUGE)
    return Launch(source(nest, sharing), grid), loop_slots((loop.extent, loop.strides) for loop in loops)


def _longest_pack(nest: Nest, loops: Sequence[Loop], alignments: Sequence[int]) -> int:
    """Every pack must be whole, and start at a multiple of its own size."""
    if Step.ANY in nest.steps or nest.has_offsets():
        return 1
    *outer, inner = loops
    lengths = [
        math.gcd(alignments[array], *(loop.strides[array] for loop in outer)) // itemsize
        for array, itemsize in nest.itemsizes().items()
        if nest.steps[array] is Step.UNIT
    ]
    return math.gcd(PACK_BYTES, inner.extent, *lengths)


def _team(inner: Loop, turns: int) -> int:
    """For a row that one thread would take in so many turns. A warp reads neighbouring packs either way."""
    if inner.is_reduced:
        return min(max(floor_power_of_two(min(turns, WARP)), floor_power_of_two(turns // 4)), THREADS)
    side_by_side = min(ceil_power_of_two(inner.extent), WARP)
    return min(THREADS // side_by_side, floor_power_of_two(turns // 2))


@lru_cache(maxsize=1024)
def source(nest: Nest, sharing: Sharing) -> str:
    return str(_Generator(nest, sharing).code)


class _Generator:
    def __init__(self, nest: Nest, sharing: Sharing) -> None:
        self.code = code = Source()
        self._nest, self._sharing = nest, sharing
        are_columns = _are_columns(nest)
        self._row_loops = [loop for loop, is_column in enumerate(are_columns) if not is_column]
        self._column_loops = [loop for loop, is_column in enumerate(are_columns) if is_column]
        self._packs_rows = not are_columns[-1]
        """Whether a pack has an element of each of several rows. The threads of a team are then not neighbours."""
        rows_at_once = THREADS // sharing.team
        self._spacing = rows_at_once if self._packs_rows else 1

        code.declare(_PACK)
        arrays = [code.parameter("char*", f"array{array}") for array in range(len(nest.steps))]
        self._indexing = indexing = Indexing(code, len(nest.reduced), len(arrays), sharing.is_huge)
        for array, itemsize in nest.itemsizes().items():
            if nest.steps[array] is not Step.ANY:
                indexing.strides[-1][array] = f"{itemsize * sharing.pack}ll" if nest.steps[array] is Step.UNIT else "0"
        self._known = {n: code.parameter(c_type(n.dtype), f"scalar{n.value}") for n in scalars_of(nest.stores)}

        indexing.count(self._row_loops, "rows")
        indexing.count(self._column_loops, "columns")
        code.let("unsigned", f"threadIdx.x / {self._spacing} % {sharing.team}", "lane")
        own_row = f"threadIdx.x % {rows_at_once}" if self._packs_rows else f"threadIdx.x / {sharing.team}"
        first, step = f"blockIdx.x * {rows_at_once}", f"gridDim.x * {rows_at_once}"
        with code.block(f"for ({indexing.type} first_row = {first}; first_row < rows; first_row += {step})"):
            code.line("// Teams past the last row repeat it, so as to reach each barrier, and store nothing.")
            code.let("bool", f"first_row + {own_row} < rows", "is_active")
            code.let(indexing.type, f"is_active ? first_row + {own_row} : rows - 1", "row")
            indexing.split("row", self._row_loops)
            for number, start in enumerate(arrays):
                code.let("char*", indexing.moved(start, number, self._row_loops), f"start{number}")
            if nest.is_fold:
                self._fold()
            elif any(nest.reduced):
                self._row_with_reductions()
            else:
                self._store_along_row(nest.stores)

    # Along a row

    def _pack_type(self, node: Expr) -> str:
        """Of an operand or a store. An array that does not move along the innermost loop has one element a pack."""
        return f"Pack<{c_type(node.dtype)}, {self._sharing.pack if self._is_packed(node) else 1}>"

    def _is_packed(self, node: Expr) -> bool:
        return self._nest.steps[node.value] is Step.UNIT

    @contextmanager
    def _along_row(self, roots: Sequence[Expr]) -> Iterator[None]:
        """Each turn starts by loading the operands' packs, and by finding the places of all else."""
        code, indexing, sharing = self.code, self._indexing, self._sharing
        accesses = [node for node in topological_order(roots, self._known) if node.op in ("operand", "store")]
        loads = [node for node in accesses if not node.args]
        others = dict.fromkeys(node.value for node in accesses if node.args)
        turn = sharing.team * sharing.packs
        start, step = f"blockIdx.y * {turn} + lane", f"gridDim.y * {turn}"
        with code.block(f"for ({indexing.type} first = {start}; first < columns; first += {step})"):
            code.line(*(f"{self._pack_type(node)} in{node.value}[{sharing.packs}];" for node in loads))
            code.line(*(f"char* at{array}[{sharing.packs}];" for array in others), f"bool is_inside[{sharing.packs}];")
            with code.unrolled("p", sharing.packs):
                code.line(f"is_inside[p] = first + p * {sharing.team} < columns;")
                column = code.let(indexing.type, f"is_inside[p] ? first + p * {sharing.team} : first", "column")
                indexing.split(column, self._column_loops)
                for node in loads:
                    place = indexing.moved(f"start{node.value}", node.value, self._column_loops)
                    code.line(f"in{node.value}[p] = *({self._pack_type(node)}*)({place});")
                for array in others:
                    code.line(f"at{array}[p] = {indexing.moved(f'start{array}', array, self._column_loops)};")
            yield

    def _evaluate_element(self, roots: Sequence[Expr]) -> dict[Expr, str]:
        """At element `e` of pack `p`."""

        def read(node: Expr, offset: list[str]) -> str:
            if offset:
                return element(f"at{node.value}[p] + {offset[0]}", node.dtype)
            return f"in{node.value}[p].at[{'e' if self._is_packed(node) else 0}]"

        return self.code.evaluate(*roots, given=self._known, read=read)

    def _store_along_row(self, stores: Sequence[Expr]) -> None:
        code = self.code
        with self._along_row(stores), code.unrolled("p", self._sharing.packs):
            code.line(*(f"{self._pack_type(each)} out{each.value};" for each in stores))
            with code.unrolled("e", self._sharing.pack):
                names = self._evaluate_element([argument for each in stores for argument in each.args])
                for each in stores:
                    value, *offset = (names[argument] for argument in each.args)
                    code.line(f"out{each.value}.at[e] = {value};")
                    code.line(*(f"at{each.value}[p] += {by};" for by in offset))
            for each in stores:
                place = f"*({self._pack_type(each)}*)at{each.value}[p]"
                code.line(f"if (is_active && is_inside[p]) {place} = out{each.value};")

    # Reductions

    def _fold(self) -> None:
        code, (target,) = self.code, self._nest.stores
        (reductions,) = self._nest.passes()
        totals, width = self._reduce(reductions), self._width
        code.line(f"Pack<{c_type(target.dtype)}, {width}> out;")
        with code.unrolled("w", width):
            code.line(f"out.at[w] = {code.evaluate(*target.args, given=totals('w'))[target.args[0]]};")
        place = f"start{target.value} + blockIdx.y * (long long)rows * sizeof out"
        code.line(f"if (is_active && !lane) *(decltype(out)*)({place}) = out;")

    def _row_with_reductions(self) -> None:
        code, nest = self.code, self._nest
        per_row = nest.per_row()

        def hoist(roots: Sequence[Expr]) -> None:
            """Computes once what stays the same along the row."""
            steady = [node for node in topological_order(roots, self._known) if node in per_row]
            self._known = code.evaluate(*steady, given=self._known, read=_place_in_row)

        for reductions in nest.passes():
            hoist([node.args[0] for node in reductions])
            self._known |= self._reduce(reductions)("0")
        hoist([argument for each in nest.stores for argument in each.args])
        if moving := [each for each in nest.stores if each not in per_row]:
            self._store_along_row(moving)
            code.line("__syncthreads();  // A row's one result may replace an operand that the team has read.")
        for each in (each for each in nest.stores if each in per_row):
            value, *offset = (self._known[argument] for argument in each.args)
            code.line(f"if (is_active && !lane) {_place_in_row(each, offset)} = {value};")

    @property
    def _width(self) -> int:
        """The rows of a thread."""
        return self._sharing.pack if self._packs_rows else 1

    def _reduce(self, reductions: Sequence[Expr]) -> Callable[[str], dict[Expr, str]]:
        """Gives a function that names the results, for one of the thread's rows.

        Where a thread may have very many terms, it adds up each turn's sum in double precision.
        """
        code = self.code
        wide = {node: widened(node, self._nest.is_fold or self._nest.length is Length.LONG) for node in reductions}
        totals = {node: self._accumulators(wide[node]) for node in reductions}
        terms = [node.args[0] for node in reductions]
        with self._along_row(terms):
            partials = {node: totals[node] if wide[node] is node else self._accumulators(node) for node in reductions}
            with code.unrolled("p", self._sharing.packs), code.unrolled("e", self._sharing.pack):
                names = self._evaluate_element(terms)
                for node in reductions:
                    partial = f"{partials[node]}[{'e' if self._packs_rows else 0}]"
                    merged = self._combined(node, partial, names[node.args[0]])
                    code.line(f"{partial} = is_inside[p] ? {merged} : {partial};")
            for node in (node for node in reductions if wide[node] is not node):
                with code.unrolled("w", self._width):
                    total, partial = f"{totals[node]}[w]", self._converted(f"{partials[node]}[w]", node, wide[node])
                    code.line(f"{total} = {self._combined(wide[node], total, partial)};")
        for node in reductions if self._sharing.team > 1 else ():
            with code.unrolled("w", self._width):
                self._across_team(wide[node], f"{totals[node]}[w]")
        return lambda row: {node: self._converted(f"{totals[node]}[{row}]", wide[node], node) for node in reductions}

    def _accumulators(self, reduction: Expr) -> str:
        """One for each of the thread's rows."""
        code, start = self.code, Combiner.of(reduction).start
        values = ", ".join([code.evaluate(start, given={})[start]] * self._width)
        name = code.new_name()
        code.line(f"{c_type(reduction.dtype)} {name}[] = {{{values}}};")
        return name

    def _converted(self, value: str, old: Expr, new: Expr) -> str:
        """From the dtype of one reduction to that of another."""
        given = Combiner.of(old).total
        (made,) = expanded(cast(given, new.dtype))
        return self.code.evaluate(made, given={given: value})[made]

    def _combined(self, reduction: Expr, a: str, b: str) -> str:
        total, term, result, _ = Combiner.of(reduction)
        return self.code.evaluate(result, given={total: a, term: b})[result]

    def _across_team(self, reduction: Expr, total: str) -> None:
        """Leaves the whole in each thread: by shuffles within a warp, and through shared memory between warps."""
        code, type_ = self.code, c_type(reduction.dtype)
        reach = self._spacing * self._sharing.team
        if self._spacing < WARP:
            code.declare(_SHUFFLE)
            code.line("#pragma unroll")
            with code.block(f"for (int distance = {self._spacing}; distance < {min(reach, WARP)}; distance *= 2)"):
                peer = code.let(type_, f"from_peer({total}, distance)")
                code.line(f"{total} = {self._combined(reduction, total, peer)};")
        if reach > WARP:
            step = max(self._spacing, WARP)
            code.line(f"__shared__ {type_} shares[{THREADS}];")
            code.line("__syncthreads();", f"shares[threadIdx.x] = {total};", "__syncthreads();")
            code.let("int", f"threadIdx.x & ~{reach - step}", "leader")
            code.line(f"{total} = shares[leader];")
            with code.unrolled("n", reach // step - 1):
                share = code.let(type_, f"shares[leader + (n + 1) * {step}]")
                code.line(f"{total} = {self._combined(reduction, total, share)};")


def _place_in_row(node: Expr, offset: Sequence[str]) -> str:
    """Of an operand or a store that does not move along the row."""
    return element(" + ".join([f"start{node.value}", *offset]), node.dtype)
