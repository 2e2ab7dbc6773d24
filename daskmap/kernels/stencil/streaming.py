"""AN5D's kernel, as CUDA C (Matsumura et al., CGO 2020).

A block of threads has one cell of a plane each, and streams along the first axis. Each plane that it loads passes
through a pipeline with a level for each time step, which gives out a plane one radius further back. So a plane is read
and written once for `degree` steps, and the block's useful part shrinks by the radius at each level.

What a level must remember of earlier planes lies in registers. The loop is unrolled until their names repeat, so values
never move. Threads see their neighbours' cells in one of two shared planes, used in turn, so a level needs one barrier.
"""

import math
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from daskmap.kernels.codegen.cuda import Source, c_type, element
from daskmap.kernels.stencil.domain import Boundary
from daskmap.kernels.stencil.pipeline import IS_UPDATED, Pipeline, pipeline_of
from daskmap.kernels.stencil.taps import GRID
from daskmap.kernels.stencil.update import Update
from daskmap.program.box import Shape
from daskmap.program.expr import FLOAT64, Expr, constant, number_of, topological_order

_FEW_WEIGHTS = 8
_FROZEN = Boundary.FIXED, Boundary.CONSTANT
_FOLDS = """
// The cell that a position is an image of, on a periodic axis and on any other. No position lies far outside,
// and a division of 64 bits would take many registers.
__device__ inline long long wrapped(long long at, long long extent) {
    while ((unsigned long long)at >= (unsigned long long)extent) at += at < 0 ? extent : -extent;
    return at;
}

__device__ inline long long mirrored(long long at, long long extent) {
    while ((unsigned long long)at >= (unsigned long long)extent) at = (at < 0 ? 0 : 2 * extent) - 1 - at;
    return at;
}
"""


@dataclass(frozen=True, slots=True)
class Variant:
    """All that a kernel's code depends on.

    Its slots are: the address and the strides of the grid, of each coefficient and of the target; for each axis, its
    extent, the range of cells that change and the range to write; the planes that a block writes; and the count of
    steps, which is at most the degree.
    """

    update: Update
    boundaries: tuple[Boundary, ...]
    value: float
    coefficients: int
    degree: int
    block: Shape
    """Threads along each axis but the first."""


@lru_cache(maxsize=256)
def source(variant: Variant) -> str:
    return str(_Generator(variant, pipeline_of(variant.update)).code)


class _Generator:
    def __init__(self, variant: Variant, pipeline: Pipeline) -> None:
        self.code = code = Source(math.prod(variant.block), resident_blocks=1)
        self._variant, self._pipeline, self._real = variant, pipeline, c_type(variant.update.dtype)
        self._radii, self._across = variant.update.radius, range(1, variant.update.rank)
        self._fields = [f"coefficient{n}" for n in range(1, variant.coefficients + 1)]
        padded = variant.update.widened(variant.block, 1)
        self._pitches = [math.prod(padded[axis:]) for axis in range(len(padded) + 1)]
        self._lines = {node: f"line{n}" for n, node in enumerate(pipeline.delays)}
        columns = dict.fromkeys((array, offset[1:]) for array, offset in variant.update.taps if array != GRID)
        self._columns = {column: f"column{n}" for n, column in enumerate(columns)}

        code.declare(_FOLDS)
        for array in ("grid", *self._fields, "target"):
            code.parameter("char*", array)
            for axis in range(variant.update.rank):
                code.parameter("long long", f"{array}_stride{axis}")
        for axis in range(variant.update.rank):
            for name in ("extent", "first_updated", "end_updated", "first_written", "end_written"):
                code.parameter("long long", f"{name}{axis}")
        code.parameter("long long", "span")
        code.parameter("long long", "steps")
        self._locate()
        self._divide_stream()
        self._declare_load()
        self._declare_level()
        self._stream()

    def _folded(self, position: str, axis: int) -> str:
        wraps = self._variant.boundaries[axis] is Boundary.PERIODIC
        return f"{'wrapped' if wraps else 'mirrored'}({position}, extent{axis})"

    def _axes(self, *boundaries: Boundary) -> list[int]:
        return [axis for axis in self._across if self._variant.boundaries[axis] in boundaries]

    def _locate(self) -> None:
        code, variant = self.code, self._variant
        code.line("// This thread's column of cells. Blocks overlap by all that their useful cells depend on.")
        code.let("unsigned", "blockIdx.x", "block")
        tests, seats, reads = [], [], []
        for axis in reversed(self._across):
            side, useful = variant.block[axis - 1], variant.update.widened(variant.block, -variant.degree)[axis - 1]
            halo, pitch = (side - useful) // 2, self._pitches[axis]
            blocks = f"(end_written{axis} - first_written{axis} + {useful - 1}) / {useful}"
            code.let("unsigned", blocks, f"blocks{axis}")
            own = code.let("int", f"threadIdx.x / {math.prod(variant.block[axis:])} % {side}", f"own{axis}")
            corner = f"first_written{axis} + block % blocks{axis} * {useful}ll - {halo}"
            at = code.let("long long", f"{corner} + {own}", f"at{axis}")
            code.let("long long", self._folded(at, axis), f"cell{axis}")
            code.line(f"block /= blocks{axis};")
            tests.append(f"{own} >= {halo} && {own} < {halo + useful} && {at} < end_written{axis}")
            seats.append(f"({own} + {self._radii[axis]}) * {pitch}")
            if axis in self._axes(Boundary.REFLECT):
                code.line("// Beyond a mirror, a thread reads its image's neighbours, and so stays equal to it.")
                image = code.let("long long", f"{own} + cell{axis} - {at}", f"image{axis}")
                own = f"({image} >= 0 && {image} < {side} ? (int){image} : {own})"
            reads.append(f"({own} + {self._radii[axis]}) * {pitch}")
        code.let("bool", " && ".join(tests), "is_written")
        if inside := [f"at{a} >= first_updated{a} && at{a} < end_updated{a}" for a in self._axes(*_FROZEN)]:
            code.let("bool", " && ".join(inside), "is_updated")
        for (array, across), name in self._columns.items():
            field, moves = self._fields[array - 1], enumerate(across, 1)
            cells = (
                (self._folded(f"cell{a} + {by}", a) if by else f"cell{a}") + f" * {field}_stride{a}" for a, by in moves
            )
            code.let("char*", " + ".join([field, *cells]), name)
        if self._pipeline.neighbours:
            code.line(f"__shared__ {self._real} planes[2][{self._pitches[0]}];")
            code.let("int", " + ".join(seats), "seat")
            code.let("int", " + ".join(reads), "centre")
        code.line(
            f"grid += {' + '.join(f'cell{a} * grid_stride{a}' for a in self._across)};",
            f"target += {' + '.join(f'(at{a} - first_written{a}) * target_stride{a}' for a in self._across)};",
        )

    def _divide_stream(self) -> None:
        code, lag = self.code, self._variant.degree * self._radii[0]
        code.line("", "// The stream is divided among blocks too. Planes count from the first that this one loads.")
        code.let("long long", "first_written0 + block * span", "start")
        code.let("long long", f"start - {lag}", "origin")
        code.let("int", f"(end_written0 - start < span ? end_written0 - start : span) + {2 * lag}", "count")
        if self._variant.boundaries[0] in _FROZEN:
            code.line("auto counted = [&](long long at) { return at < 0 ? 0 : at > count ? count : (int)at; };")
            for end in ("first", "end"):
                code.let("int", f"counted({end}_updated0 - origin)", f"{end}_plane")

    def _declare_load(self) -> None:
        code, variant = self.code, self._variant
        wraps, value = variant.boundaries[0] is Boundary.PERIODIC, constant(variant.value, variant.update.dtype)
        code.line("", "// Each call gives this thread's cell of the next plane.")
        code.let("long long", "extent0" if wraps else "2 * extent0", "period")
        code.let("long long", "wrapped(origin, period)", "phase")
        with code.block(f"auto load = [&](int plane) -> {self._real}", ";"):
            code.let("long long", "phase" if wraps else "phase < extent0 ? phase : period - 1 - phase", "cell0")
            code.line("phase = phase + 1 < period ? phase + 1 : 0;")
            cell = code.let(self._real, element("grid + cell0 * grid_stride0", variant.update.dtype), "cell")
            ghosts = ["origin + plane != cell0"] * (variant.boundaries[0] is Boundary.CONSTANT)
            if ghosts := ghosts + [f"at{axis} != cell{axis}" for axis in self._axes(Boundary.CONSTANT)]:
                cell = f"{' || '.join(ghosts)} ? {code.evaluate(value, given={})[value]} : {cell}"
            code.line(f"return {cell};")

    def _declare_level(self) -> None:
        """A level takes its registers by reference, so only the order of a call's arguments rotates."""
        code, pipeline = self.code, self._pipeline
        registers = [
            f"{c_type(node.dtype)}& {line}_{age}"
            for node, line in self._lines.items()
            for age in (0, *pipeline.delays[node])
        ]
        shared = [f"{self._real}* shared"] * bool(pipeline.neighbours)
        parameters = ", ".join([f"{self._real} incoming", "int plane", "int step", *shared, *registers])
        code.line(
            "",
            f"// One time step, in the {pipeline.form} form.",
            f"// It takes a plane, and gives the one {self._radii[0]} before it. A name with _n is n planes old.",
        )
        with code.block(f"auto level = [&]({parameters}) __attribute__((always_inline)) -> {self._real}", ";"):
            names = {pipeline.incoming: "incoming"} | self._declare_weights()
            for node, line in self._lines.items():
                names |= {pipeline.aged(node, age): f"{line}_{age}" for age in pipeline.delays[node]}
            if pipeline.neighbours:
                code.line(f"shared[seat] = {names[pipeline.shared]};", "__syncthreads();")
            tests = ["step < steps"]
            if self._axes(*_FROZEN):
                tests.append("is_updated")
            if self._variant.boundaries[0] in _FROZEN:
                tests.append(f"plane - {self._radii[0]} >= first_plane && plane - {self._radii[0]} < end_plane")
            names[IS_UPDATED] = code.let("bool", " && ".join(tests), "changes")
            names = code.evaluate(*pipeline.nodes, given=names, read=self._read)
            code.line(*(f"{line}_0 = {names[node]};" for node, line in self._lines.items()))
            code.line(f"return {names[pipeline.result]};")

    def _declare_weights(self) -> dict[Expr, str]:
        """An instruction has no room for a float64, so the compiler would keep each one in two registers."""
        constants = (
            node for node in topological_order(self._pipeline.nodes) if node.op == "constant" and node.dtype == FLOAT64
        )
        if len(weights := [node for node in constants if math.isfinite(number_of(node))]) <= _FEW_WEIGHTS:
            return {}
        listed = textwrap.fill(", ".join(str(number_of(node)) for node in weights), 116)
        self.code.declare(f"__constant__ double weights[] = {{\n{textwrap.indent(listed, '    ')}\n}};")
        self.code.line("// The offset is 0, and hides from the compiler that every plane reads the same weights.")
        self.code.let("const double*", "weights + ((plane + (step << 16)) & (int)(steps >> 32))", "weight")
        return {node: f"weight[{n}]" for n, node in enumerate(weights)}

    def _read(self, node: Expr, _: Sequence[str]) -> str:
        array, offset = node.value
        if array == GRID:
            distance = sum(by * self._pitches[axis] for axis, by in enumerate(offset) if axis)
            return f"shared[centre {'-' if distance < 0 else '+'} {abs(distance)}]"
        plane = self._folded(f"origin + plane + {offset[0]}".replace("+ -", "- "), 0)
        return element(f"{self._columns[array, offset[1:]]} + {plane} * {self._fields[array - 1]}_stride0", node.dtype)

    def _stream(self) -> None:
        code, pipeline, degree = self.code, self._pipeline, self._variant.degree
        period, lag = pipeline.period, degree * self._radii[0]
        code.line("")
        for node, line in self._lines.items():
            code.line(f"{c_type(node.dtype)} {line}[{degree}][{period}] = {{}};")
        code.line(f"{self._real} cell, next = load(0);")
        with code.block(f"for (int first = 0; first < count; first += {period})"):
            for phase in range(period):
                code.line(f"cell = next, next = load(first + {phase + 1});")
                for step in range(degree):
                    shared = [f"planes[{(phase * degree + step) % 2}]"] * bool(pipeline.neighbours)
                    registers = (
                        f"{line}[{step}][{(phase - age) % period}]"
                        for node, line in self._lines.items()
                        for age in (0, *pipeline.delays[node])
                    )
                    plane = f"first + {phase - step * self._radii[0]}".replace("+ -", "- ")
                    code.line(f"cell = level({', '.join(['cell', plane, str(step), *shared, *registers])});")
                place = f"target + (origin + first + {phase} - {lag} - first_written0) * target_stride0"
                stored = element(place, self._variant.update.dtype)
                code.line(
                    f"if (is_written && first + {phase} >= {2 * lag} && first + {phase} < count)",
                    f"    {stored} = cell;",
                )
            if pipeline.neighbours and period * degree % 2:
                code.line("__syncthreads();  // The next level takes the same shared plane as the last.")
