"""A nest without reductions as CUDA C, where an operand's contiguous axis is not the target's, as in a transpose.

A block of threads takes a tile. It reads such operands down the tile into shared memory, and then computes and writes
across it, so that both walk through neighbouring addresses. Each side of a tile may span several short loops.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from daskmap.kernels.codegen.cuda import THREADS, Launch, Source, c_type, element
from daskmap.kernels.codegen.cuda_indexing import HUGE, Indexing, loop_slots
from daskmap.kernels.loops.cuda import ceil_power_of_two, floor_power_of_two
from daskmap.kernels.loops.nest import Loop, Nest, Step, scalars_of
from daskmap.program.expr import Expr, topological_order

_TILE_BYTES = 16 << 10
"""Of all the operands that pass through shared memory, and of the widest array."""
_LARGEST_TILE = 4096
"""Elements."""
_LONG_SIDE = 512
"""A side takes in further loops until it is this long, so that few tiles hang over its end."""
_MOST_OPERATIONS = 256
"""A longer formula takes more time than its scattered reads do."""


@dataclass(frozen=True, slots=True)
class Tiling:
    """The loops are the outer ones, then those that run down a tile, then those that run across it."""

    outer: int
    down: int
    across: int
    height: int
    width: int
    turned: tuple[int, ...]
    """The arrays that are read down."""
    is_huge: bool


def prepare(nest: Nest, loops: Sequence[Loop]) -> tuple[Launch, bytes] | None:
    """The launch and the slots that describe the loops, or None if tiles would gain nothing."""
    if (
        nest.is_fold
        or any(nest.reduced)
        or nest.has_offsets()
        or len(topological_order(nest.stores)) > _MOST_OPERATIONS
    ):
        return None
    itemsizes, targets = nest.itemsizes(), {each.value for each in nest.stores}
    fastest = {array: _by_stride(loops, array)[0] for array in itemsizes if nest.steps[array] is Step.ANY}
    crosswise = [array for array, loop in fastest.items() if loop != len(loops) - 1 and array not in targets]
    if not crosswise:
        return None
    turned = tuple(array for array in crosswise if fastest[array] == fastest[crosswise[0]])
    down, across = _sides(loops, _by_stride(loops, turned[0]))
    rows, columns = (math.prod(loops[each].extent for each in side) for side in (down, across))

    element_bytes = max(sum(itemsizes[array] for array in turned), *itemsizes.values())
    area = min(floor_power_of_two(_TILE_BYTES // element_bytes), _LARGEST_TILE)
    height = min(ceil_power_of_two(rows), floor_power_of_two(math.isqrt(area)))
    width = min(ceil_power_of_two(columns), area // height, THREADS)
    height = min(ceil_power_of_two(rows), area // width, THREADS)
    if height * width < THREADS:
        return None

    outer = [loop for loop in range(len(loops)) if loop not in down + across]
    tiles = math.prod(loops[each].extent for each in outer) * -(-rows // height) * -(-columns // width)
    tiling = Tiling(len(outer), len(down), len(across), height, width, turned, max(tiles, rows, columns) >= HUGE)
    launch = Launch(source(nest, tiling), (min(tiles, 1 << 20),))
    return launch, loop_slots((loops[each].extent, loops[each].strides) for each in outer + down + across)


def _by_stride(loops: Sequence[Loop], array: int) -> list[int]:
    """The loops along which the array moves, with the shortest stride first."""
    moving = (number for number, loop in enumerate(loops) if loop.strides[array])
    return sorted(moving, key=lambda number: abs(loops[number].strides[array]))


def _sides(loops: Sequence[Loop], operands_order: Sequence[int]) -> tuple[list[int], list[int]]:
    """The loops down a tile and across it, outermost first. Each side grows in the order of its own array's memory."""
    orders = operands_order, range(len(loops))[::-1]
    sides: list[list[int]] = [[order[0]] for order in orders]

    def length(side: int) -> int:
        return math.prod(loops[each].extent for each in sides[side])

    def following(side: int) -> list[int]:
        """The side's next loop, unless it is long enough or the other side has that loop."""
        candidates = orders[side][len(sides[side]) :][:1] if length(side) < _LONG_SIDE else []
        return [each for each in candidates if each not in sides[1 - side]]

    while growing := [side for side in (0, 1) if following(side)]:
        side = min(growing, key=length)
        sides[side] += following(side)
    return sides[0][::-1], sides[1][::-1]


@lru_cache(maxsize=1024)
def source(nest: Nest, tiling: Tiling) -> str:
    return str(_Generator(nest, tiling).code)


class _Generator:
    def __init__(self, nest: Nest, tiling: Tiling) -> None:
        self.code = code = Source()
        self._nest, self._tiling = nest, tiling
        self._arrays = range(len(nest.steps))
        self._share = tiling.height * tiling.width // THREADS
        """The elements of a tile that one thread takes."""
        operands = [node for node in topological_order(nest.stores) if node.op == "operand"]
        turned = [node for node in operands if node.value in tiling.turned]
        straight = [node for node in operands if node.value not in tiling.turned]

        for array in self._arrays:
            code.parameter("char*", f"array{array}")
        self._indexing = Indexing(code, tiling.outer + tiling.down + tiling.across, len(self._arrays), tiling.is_huge)
        scalars = {n: code.parameter(c_type(n.dtype), f"scalar{n.value}") for n in scalars_of(nest.stores)}
        for node in turned:
            shape = f"[{tiling.width}][{tiling.height} + 1]"
            code.line(f"__shared__ {c_type(node.dtype)} tile{node.value}{shape};  // Padded against bank conflicts.")
        with code.block(self._each_tile()):
            self._locate()
            self._load(turned, straight)
            self._store(turned, straight, scalars)

    def _loops(self) -> tuple[range, range, range]:
        tiling = self._tiling
        first_across = tiling.outer + tiling.down
        return range(tiling.outer), range(tiling.outer, first_across), range(first_across, first_across + tiling.across)

    def _each_tile(self) -> str:
        code, indexing, tiling = self.code, self._indexing, self._tiling
        code.line(f"__shared__ long long row_offsets[{len(self._arrays)}][{tiling.height}];")
        code.line(f"__shared__ long long column_offsets[{len(self._arrays)}][{tiling.width}];")
        for loops, name in zip(self._loops(), ("planes", "rows", "columns"), strict=True):
            indexing.count(loops, name)
        code.let(indexing.type, f"(rows + {tiling.height - 1}) / {tiling.height}", "tiles_down")
        code.let(indexing.type, f"(columns + {tiling.width - 1}) / {tiling.width}", "tiles_across")
        return f"for ({indexing.type} tile = blockIdx.x; tile < planes * tiles_down * tiles_across; tile += gridDim.x)"

    def _locate(self) -> None:
        code, indexing, tiling = self.code, self._indexing, self._tiling
        outer, down, across = self._loops()
        indexing.split(code.let(indexing.type, "tile / tiles_across / tiles_down", "plane"), outer)
        for array in self._arrays:
            code.let("char*", indexing.moved(f"array{array}", array, outer), f"start{array}")
        code.line("// Past an edge, a tile repeats the last row or column, and stores the same values there again.")
        for name, loops, side, number in (
            ("row", down, tiling.height, "tile / tiles_across % tiles_down"),
            ("column", across, tiling.width, "tile % tiles_across"),
        ):
            with code.block(f"if (threadIdx.x < {side})"):
                code.let(indexing.type, f"{number} * {side} + threadIdx.x", "wanted")
                indexing.split(code.let(indexing.type, f"wanted < {name}s ? wanted : {name}s - 1", name), loops)
                for array in self._arrays:
                    code.line(f"{name}_offsets[{array}][threadIdx.x] = {indexing.moved('0', array, loops)};")
        code.line("__syncthreads();")

    def _position(self, is_down: bool) -> None:
        """Names the row and the column of the thread's n-th element. Neighbouring threads lie down or across."""
        fast, slow = ("row", "column") if is_down else ("column", "row")
        side = self._tiling.height if is_down else self._tiling.width
        self.code.line(f"int {fast} = threadIdx.x % {side}, {slow} = threadIdx.x / {side} + n * {THREADS // side};")

    @staticmethod
    def _place(node: Expr) -> str:
        array = node.value
        return element(f"start{array} + row_offsets[{array}][row] + column_offsets[{array}][column]", node.dtype)

    def _load(self, turned: Sequence[Expr], straight: Sequence[Expr]) -> None:
        """All loads start before any is used. They also come before any store, so a target may be an operand."""
        code = self.code
        code.line(*(f"{c_type(node.dtype)} in{node.value}[{self._share}];" for node in (*turned, *straight)))
        for nodes, is_down in ((turned, True), (straight, False)):
            if nodes:
                with code.unrolled("n", self._share):
                    self._position(is_down)
                    code.line(*(f"in{node.value}[n] = {self._place(node)};" for node in nodes))
        with code.unrolled("n", self._share):
            self._position(is_down=True)
            code.line(*(f"tile{node.value}[column][row] = in{node.value}[n];" for node in turned))
        code.line("__syncthreads();")

    def _store(self, turned: Sequence[Expr], straight: Sequence[Expr], scalars: dict[Expr, str]) -> None:
        code, stores = self.code, self._nest.stores
        given = scalars | {node: f"tile{node.value}[column][row]" for node in turned}
        given |= {node: f"in{node.value}[n]" for node in straight}
        with code.unrolled("n", self._share):
            self._position(is_down=False)
            names = code.evaluate(*(each.args[0] for each in stores), given=given)
            code.line(*(f"{self._place(each)} = {names[each.args[0]]};" for each in stores))
        code.line("__syncthreads();")
