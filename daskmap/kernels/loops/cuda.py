"""A nest as CUDA C. The loops that are kept make the rows, and a team of threads shares the reduced ones of a row."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial

from daskmap.kernels.codegen.cuda import THREADS, Launch, Source, c_type, element
from daskmap.kernels.loops.nest import Combiner, Length, Loop, Nest, scalars_of, widened
from daskmap.program.expr import Expr, ordered

_WARP = 32
_ENOUGH_THREADS = 1 << 18
"""To keep the memory of a large GPU busy."""
_LEAST_TERMS = 16
"""For each thread of a fold that is split."""


def _team(nest: Nest) -> int:
    """Neighbouring threads read neighbouring elements, be they of one row or of several."""
    return 1 if not nest.reduced[-1] else _WARP if nest.length is Length.SHORT else THREADS


def launch(nest: Nest, loops: Sequence[Loop]) -> Launch:
    """A fold of few rows is split along the grid's second axis. Each part then stores to a target of its own."""
    rows, columns = (math.prod(loop.extent for loop in loops if loop.is_reduced == each) for each in (False, True))
    threads = rows * _team(nest)
    splits = min(_ENOUGH_THREADS // threads, columns // (_LEAST_TERMS * _team(nest)), 4096) if nest.is_fold else 1
    blocks = min(-(-threads // THREADS), 1 << 16)
    return Launch(source(nest, is_huge=max(rows, columns) >= 2**31), (blocks, max(splits, 1)))


@lru_cache(maxsize=1024)
def source(nest: Nest, is_huge: bool) -> str:
    return str(_Generator(nest, "unsigned long long" if is_huge else "unsigned").code)


def _place(pointer: str, node: Expr, offset: Sequence[str]) -> str:
    """Of an operand or a store."""
    return element(" + ".join([f"{pointer}{node.value}", *offset]), node.dtype)


class _Generator:
    def __init__(self, nest: Nest, index: str) -> None:
        self.code = code = Source()
        self._nest, self._index, self._team = nest, index, _team(nest)
        arrays = range(len(nest.steps))
        for array in arrays:
            code.parameter("char*", f"array{array}")
        for loop in range(len(nest.reduced)):
            code.parameter("long long", f"extent{loop}")
            for array in arrays:
                code.parameter("long long", f"stride{loop}_{array}")
        self._known = {n: code.parameter(c_type(n.dtype), f"scalar{n.value}") for n in scalars_of(nest.stores)}

        for name, is_reduced in (("rows", False), ("columns", True)):
            code.let(index, " * ".join(f"extent{loop}" for loop in self._loops(is_reduced)) or "1", name)
        code.let(index, f"threadIdx.x % {self._team}", "lane")
        at_once = THREADS // self._team
        with code.block(f"for ({index} first = blockIdx.x * {at_once}; first < rows; first += gridDim.x * {at_once})"):
            code.line("// Teams past the last row repeat it, so as to reach each barrier, and store nothing.")
            code.let("bool", f"first + threadIdx.x / {self._team} < rows", "is_active")
            code.let(index, f"is_active ? first + threadIdx.x / {self._team} : rows - 1", "row")
            self._advance("row", "array", "start", is_reduced=False)
            self._row()

    def _loops(self, is_reduced: bool) -> list[int]:
        return [loop for loop, each in enumerate(self._nest.reduced) if each == is_reduced]

    def _advance(self, position: str, old: str, new: str, is_reduced: bool) -> None:
        """Names a pointer into each array, at this position among the kept loops or the reduced ones."""
        loops = self._loops(is_reduced)
        for loop in reversed(loops):
            extent = f"({self._index})extent{loop}"
            self.code.let(self._index, position if loop == loops[0] else f"{position} % {extent}", f"i{loop}")
            position = f"{position} / {extent}"
        for array in range(len(self._nest.steps)):
            steps = (f"i{loop} * stride{loop}_{array}" for loop in loops)
            self.code.let("char*", " + ".join([f"{old}{array}", *steps]), f"{new}{array}")

    @contextmanager
    def _along_row(self) -> Iterator[None]:
        first, step = f"blockIdx.y * {self._team} + lane", f"gridDim.y * {self._team}"
        with self.code.block(f"for ({self._index} column = {first}; column < columns; column += {step})"):
            self._advance("column", "start", "at", is_reduced=True)
            yield

    def _row(self) -> None:
        code, nest = self.code, self._nest
        per_row = nest.per_row() if any(nest.reduced) else set(ordered(nest.stores))
        for reductions in nest.passes():
            if not nest.is_fold:
                self._hoist([node.args[0] for node in reductions], per_row)
            self._reduce(reductions)
        self._hoist([argument for each in nest.stores for argument in each.args], per_row)
        if nest.is_fold:
            (target,) = nest.stores
            code.line(f"start{target.value} += blockIdx.y * (long long)rows * {target.dtype.itemsize};")
        elif moving := [each for each in nest.stores if each not in per_row]:
            with self._along_row():
                self._store(moving, "at", "is_active")
            if self._team > 1:
                code.line("__syncthreads();  // A row's one result may replace an operand that the team has read.")
        self._store([each for each in nest.stores if nest.is_fold or each in per_row], "start", "is_active && !lane")

    def _evaluate(self, roots: Sequence[Expr], pointer: str) -> dict[Expr, str]:
        return self.code.evaluate(*roots, given=self._known, read=partial(_place, pointer))

    def _hoist(self, roots: Sequence[Expr], per_row: set[Expr]) -> None:
        self._known = self._evaluate([node for node in ordered(roots, self._known) if node in per_row], "start")

    def _store(self, stores: Sequence[Expr], pointer: str, condition: str) -> None:
        names = self._evaluate([argument for each in stores for argument in each.args], pointer)
        for each in stores:
            value, *offset = (names[argument] for argument in each.args)
            self.code.line(f"if ({condition}) {_place(pointer, each, offset)} = {value};")

    def _combined(self, reduction: Expr, a: str, b: str) -> str:
        total, term, result, _ = Combiner.of(reduction)
        return self.code.evaluate(result, given={total: a, term: b})[result]

    def _reduce(self, reductions: Sequence[Expr]) -> None:
        """Where a thread may have very many terms, it sums them in float64."""
        code, totals = self.code, {}
        is_long = self._nest.is_fold or self._nest.length is Length.LONG
        wide = {node: widened(node, is_long) for node in reductions}
        for node in reductions:
            start = Combiner.of(wide[node]).start
            totals[node] = code.let(c_type(start.dtype), code.evaluate(start, given={})[start])
        with self._along_row():
            names = self._evaluate([node.args[0] for node in reductions], "at")
            for node, total in totals.items():
                code.line(f"{total} = {self._combined(wide[node], total, names[node.args[0]])};")
        if self._team > 1:
            for node, total in totals.items():
                self._across_team(wide[node], total)
        self._known |= {n: code.let(c_type(n.dtype), total) if is_long else total for n, total in totals.items()}

    def _across_team(self, reduction: Expr, total: str) -> None:
        code, own = self.code, f"{total}_of[threadIdx.x]"
        code.line(f"__shared__ {c_type(reduction.dtype)} {total}_of[{THREADS}];", f"{own} = {total};")
        with code.block(f"for (unsigned half = {self._team // 2}; half; half /= 2)"):
            code.line("__syncthreads();")
            with code.block("if (lane < half)"):
                code.line(f"{own} = {self._combined(reduction, own, f'{total}_of[threadIdx.x + half]')};")
        code.line("__syncthreads();", f"{total} = {total}_of[threadIdx.x - lane];", "__syncthreads();")
