"""Writes CUDA C for a Nest in which an operand's contiguous axis is not the target's, as in a transpose.

A block of threads takes a tile. It reads such operands down the tile into shared memory, and then computes and writes
across it, so that both walk through neighbouring addresses. Each side of a tile may span several short loops.
The nest must have no reductions.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import lru_cache

from daskmap.kernels.codegen.cuda import THREADS, CudaSource, Launch, c_type, element
from daskmap.kernels.codegen.cuda_indexing import HUGE, Indexing, loop_slots
from daskmap.kernels.loops.cuda import ceil_power_of_two, declare_scalars, floor_power_of_two
from daskmap.kernels.loops.nest import Loop, Nest, Stride
from daskmap.program.expr import Expr, topological_order

_TILE_BYTES = 16 << 10
"""The most bytes in a tile, both of all the operands that pass through shared memory and of the widest array."""
_MAX_TILE_ELEMENTS = 4096
_LONG_SIDE = 512
"""A side takes in further loops until it is this long, so that few tiles hang over its end."""
_MAX_OPERATIONS = 256
"""A longer formula takes more time than its scattered reads do, so tiles would not speed it up."""
_MAX_BLOCKS = 1 << 20
"""If there are more tiles than this, each block takes several."""


@dataclass(frozen=True, slots=True)
class _Tiling:
    """How a nest is cut into tiles. Its loops are the outer ones, then those down a tile, then those across it."""

    outer_loops: int
    down_loops: int
    across_loops: int
    height: int
    width: int
    transposed: tuple[int, ...]
    """The arrays that are read down the tile, into shared memory."""
    is_huge: bool
    """Whether positions need 64 bits."""


def prepare(nest: Nest, loops: Sequence[Loop]) -> tuple[Launch, bytes] | None:
    """Return the launch and the slots that describe the loops, or None if tiles would gain nothing."""
    if nest.is_fold or any(nest.reduced) or nest.has_offsets():
        return None
    if len(topological_order(nest.stores)) > _MAX_OPERATIONS:
        return None
    itemsizes = nest.itemsizes()
    transposed = _transposed_operands(nest, loops, itemsizes)
    if not transposed:
        return None
    down, across = _choose_sides(loops, _by_stride(loops, transposed[0]))
    rows = _positions(loops, down)
    columns = _positions(loops, across)
    shared_bytes = sum(itemsizes[array] for array in transposed)
    height, width = _tile_shape(rows, columns, element_bytes=max(shared_bytes, *itemsizes.values()))
    if height * width < THREADS:
        return None

    outer = [loop for loop in range(len(loops)) if loop not in down + across]
    tiles_down = -(-rows // height)
    tiles_across = -(-columns // width)
    tiles = _positions(loops, outer) * tiles_down * tiles_across
    tiling = _Tiling(
        outer_loops=len(outer),
        down_loops=len(down),
        across_loops=len(across),
        height=height,
        width=width,
        transposed=transposed,
        is_huge=max(tiles, rows, columns) >= HUGE,
    )
    launch = Launch(_source(nest, tiling), grid=(min(tiles, _MAX_BLOCKS),))
    reordered = [loops[number] for number in outer + down + across]
    return launch, loop_slots((loop.extent, loop.strides) for loop in reordered)


def _positions(loops: Sequence[Loop], numbers: Sequence[int]) -> int:
    """Return the product of the extents of the loops with these numbers."""
    return math.prod(loops[number].extent for number in numbers)


def _by_stride(loops: Sequence[Loop], array: int) -> list[int]:
    """Return the loops along which the array moves, with the shortest stride first."""
    moving = (number for number, loop in enumerate(loops) if loop.strides[array])
    return sorted(moving, key=lambda number: abs(loops[number].strides[array]))


def _transposed_operands(nest: Nest, loops: Sequence[Loop], arrays: Iterable[int]) -> tuple[int, ...]:
    """Return the operands, among these arrays, whose shortest stride is not along the innermost loop.

    A tile has only one direction down, so any that differ in that loop from the first are left out.
    """
    targets = {each.value for each in nest.stores}
    operands = [array for array in arrays if array not in targets]
    strided = [array for array in operands if nest.inner_strides[array] is Stride.ANY]
    fastest_loop = {array: _by_stride(loops, array)[0] for array in strided}
    candidates = [array for array in strided if fastest_loop[array] != len(loops) - 1]
    return tuple(array for array in candidates if fastest_loop[array] == fastest_loop[candidates[0]])


def _choose_sides(loops: Sequence[Loop], operand_order: Sequence[int]) -> tuple[list[int], list[int]]:
    """Return the loops down a tile and those across it, outermost first.

    Each side takes in loops as they lie in its own array, innermost first, and the shorter side has the first choice.
    """
    target_order = range(len(loops))[::-1]
    down = [operand_order[0]]
    across = [target_order[0]]

    def can_grow(side: list[int], order: Sequence[int]) -> bool:
        if len(side) == len(order) or _positions(loops, side) >= _LONG_SIDE:
            return False
        return order[len(side)] not in down + across

    sides = [(down, operand_order), (across, target_order)]
    while growing := [(side, order) for side, order in sides if can_grow(side, order)]:
        side, order = min(growing, key=lambda pair: _positions(loops, pair[0]))
        side.append(order[len(side)])
    return down[::-1], across[::-1]


def _tile_shape(rows: int, columns: int, element_bytes: int) -> tuple[int, int]:
    """Return a tile's height and width. It is near square, unless one side is short and leaves more to the other."""
    area = min(floor_power_of_two(_TILE_BYTES // element_bytes), _MAX_TILE_ELEMENTS)
    height = min(ceil_power_of_two(rows), floor_power_of_two(math.isqrt(area)))
    width = min(ceil_power_of_two(columns), area // height, THREADS)
    height = min(ceil_power_of_two(rows), area // width, THREADS)
    return height, width


@lru_cache(maxsize=1024)
def _source(nest: Nest, tiling: _Tiling) -> str:
    return _Generator(nest, tiling).generate()


class _Generator:
    """Writes the kernel of one nest. Making it declares the kernel's parameters."""

    def __init__(self, nest: Nest, tiling: _Tiling) -> None:
        self._code = code = CudaSource()
        self._nest = nest
        self._tiling = tiling
        self._arrays = range(nest.array_count)
        self._elements_per_thread = tiling.height * tiling.width // THREADS

        operands = [node for node in topological_order(nest.stores) if node.op == "operand"]
        self._transposed = [node for node in operands if node.value in tiling.transposed]
        self._straight = [node for node in operands if node.value not in tiling.transposed]

        first_across = tiling.outer_loops + tiling.down_loops
        loop_count = first_across + tiling.across_loops
        self._outer_loops = range(tiling.outer_loops)
        self._down_loops = range(tiling.outer_loops, first_across)
        self._across_loops = range(first_across, loop_count)

        for array in self._arrays:
            code.parameter("char*", f"array{array}")
        self._indexing = Indexing(code, loop_count, nest.array_count, tiling.is_huge)
        self._scalars = declare_scalars(code, nest)

    def generate(self) -> str:
        self._declare_shared_memory()
        with self._for_each_tile():
            self._locate_tile()
            self._load_tile()
            self._store_tile()
        return str(self._code)

    def _declare_shared_memory(self) -> None:
        code = self._code
        tiling = self._tiling
        shape = f"[{tiling.width}][{tiling.height} + 1]"
        for node in self._transposed:
            code.line(f"__shared__ {c_type(node.dtype)} tile{node.value}{shape};  // Padded against bank conflicts.")
        code.line(f"__shared__ long long row_offsets[{len(self._arrays)}][{tiling.height}];")
        code.line(f"__shared__ long long column_offsets[{len(self._arrays)}][{tiling.width}];")

    def _for_each_tile(self) -> AbstractContextManager[None]:
        """Open the loop over the block's tiles. A plane is one position in the outer loops."""
        code = self._code
        indexing = self._indexing
        tiling = self._tiling
        indexing.count(self._outer_loops, "planes")
        indexing.count(self._down_loops, "rows")
        indexing.count(self._across_loops, "columns")
        code.let(indexing.type, f"(rows + {tiling.height - 1}) / {tiling.height}", "tiles_down")
        code.let(indexing.type, f"(columns + {tiling.width - 1}) / {tiling.width}", "tiles_across")
        tiles = "planes * tiles_down * tiles_across"
        return code.block(f"for ({indexing.type} tile = blockIdx.x; tile < {tiles}; tile += gridDim.x)")

    def _locate_tile(self) -> None:
        """Find each array's address in the tile's plane, and its offset at each of the tile's rows and columns."""
        code = self._code
        indexing = self._indexing
        code.let(indexing.type, "tile / tiles_across / tiles_down", "plane")
        indexing.split("plane", self._outer_loops)
        for array in self._arrays:
            start = indexing.add_offset(f"array{array}", array, self._outer_loops)
            code.let("char*", start, f"start{array}")
        code.line("// Past an edge, a tile repeats the last row or column, and stores the same values there again.")
        self._fill_offsets("row", self._down_loops, self._tiling.height, "tile / tiles_across % tiles_down")
        self._fill_offsets("column", self._across_loops, self._tiling.width, "tile % tiles_across")
        code.line("__syncthreads();")

    def _fill_offsets(self, name: str, loops: range, length: int, tile_index: str) -> None:
        """Fill the table of offsets along one side of the tile, with a thread for each row or column."""
        code = self._code
        indexing = self._indexing
        with code.block(f"if (threadIdx.x < {length})"):
            code.let(indexing.type, f"{tile_index} * {length} + threadIdx.x", "wanted")
            code.let(indexing.type, f"wanted < {name}s ? wanted : {name}s - 1", name)
            indexing.split(name, loops)
            for array in self._arrays:
                offset = indexing.add_offset("0", array, loops)
                code.line(f"{name}_offsets[{array}][threadIdx.x] = {offset};")

    @contextmanager
    def _for_each_element(self, is_down: bool) -> Iterator[None]:
        """Open the loop over the thread's elements, at `row` and `column`. Neighbouring threads lie down or across."""
        fast, slow = ("row", "column") if is_down else ("column", "row")
        side = self._tiling.height if is_down else self._tiling.width
        step = THREADS // side
        with self._code.unrolled("n", self._elements_per_thread):
            self._code.line(f"int {fast} = threadIdx.x % {side}, {slow} = threadIdx.x / {side} + n * {step};")
            yield

    def _load_tile(self) -> None:
        """Load every operand into registers, and then move the transposed ones to shared memory.

        All loads start before any is used. They also come before any store, so a target may be an operand.
        """
        code = self._code
        for node in self._transposed + self._straight:
            code.line(f"{c_type(node.dtype)} in{node.value}[{self._elements_per_thread}];")
        self._load_operands(self._transposed, is_down=True)
        if self._straight:
            self._load_operands(self._straight, is_down=False)
        with self._for_each_element(is_down=True):
            for node in self._transposed:
                code.line(f"tile{node.value}[column][row] = in{node.value}[n];")
        code.line("__syncthreads();")

    def _load_operands(self, operands: Sequence[Expr], is_down: bool) -> None:
        with self._for_each_element(is_down):
            for node in operands:
                self._code.line(f"in{node.value}[n] = {_global_element(node)};")

    def _store_tile(self) -> None:
        code = self._code
        stores = self._nest.stores
        in_shared_memory = {node: f"tile{node.value}[column][row]" for node in self._transposed}
        in_registers = {node: f"in{node.value}[n]" for node in self._straight}
        given = self._scalars | in_shared_memory | in_registers
        with self._for_each_element(is_down=False):
            names = code.evaluate(*(each.args[0] for each in stores), given=given)
            for each in stores:
                code.line(f"{_global_element(each)} = {names[each.args[0]]};")
        code.line("__syncthreads();")


def _global_element(node: Expr) -> str:
    """Return the C expression for an operand or a store in global memory, at the tile's `row` and `column`."""
    array = node.value
    return element(f"start{array} + row_offsets[{array}][row] + column_offsets[{array}][column]", node.dtype)
