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
from typing import NamedTuple

from daskmap.kernels.codegen.cuda import CudaSource, c_type, element
from daskmap.kernels.stencil.domain import Boundary
from daskmap.kernels.stencil.pipeline import IS_UPDATED, Pipeline, delay, pipeline_of
from daskmap.kernels.stencil.taps import GRID
from daskmap.kernels.stencil.update import Update
from daskmap.program.box import Shape
from daskmap.program.expr import FLOAT64, Expr, constant, constant_value, topological_order

_MAX_INLINE_WEIGHTS = 8
"""A formula with more float64 constants than this reads them from constant memory."""
_FROZEN = (Boundary.FIXED, Boundary.CONSTANT)
"""The boundaries that have cells which keep their values."""
_FOLD_FUNCTIONS = """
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
    """The value beyond a constant boundary."""
    coefficients: int
    degree: int
    block: Shape
    """The threads of a block along each axis but the first."""


@lru_cache(maxsize=256)
def source(variant: Variant) -> str:
    """Return the CUDA C of the kernel."""
    return str(_Generator(variant, pipeline_of(variant.update)).code)


def _plus(expression: str, number: int) -> str:
    """Return C that adds the number, with a minus sign if it is negative."""
    return f"{expression} - {-number}" if number < 0 else f"{expression} + {number}"


class _AxisTerms(NamedTuple):
    """One axis's terms in the expressions that locate a thread, as C."""

    is_written: str
    """Whether the thread's cell lies in the block's useful part."""
    store_index: str
    """Where the thread stores its cell in a shared plane."""
    load_index: str
    """The place in a shared plane around which it loads its neighbours."""


class _Generator:
    """Writes the kernel from top to bottom. Axis 0 is the stream, and the axes *across* it are those of a plane."""

    def __init__(self, variant: Variant, pipeline: Pipeline) -> None:
        update = variant.update
        self.code = CudaSource(math.prod(variant.block), resident_blocks=1)
        self._variant = variant
        self._pipeline = pipeline
        self._real = c_type(update.dtype)
        self._radii = update.radius
        self._across = range(1, update.rank)
        self._lag = variant.degree * update.radius[0]
        """The planes by which the last level's result lags behind the plane that is loaded."""
        self._fields = [f"coefficient{n}" for n in range(1, variant.coefficients + 1)]
        padded = update.widen(variant.block, 1)
        self._pitches = [math.prod(padded[axis:]) for axis in range(len(padded) + 1)]
        """The stride of each axis in the shared planes. That of axis 0 is the size of a plane."""
        self._delay_lines = {node: f"line{n}" for n, node in enumerate(pipeline.delays)}
        """For each value that a level keeps, the name of its registers."""
        columns = dict.fromkeys((array, offset[1:]) for array, offset in update.taps if array != GRID)
        self._columns = {column: f"column{n}" for n, column in enumerate(columns)}
        """The name of a pointer for each coefficient, at each offset across the stream at which it is read."""

        self.code.declare(_FOLD_FUNCTIONS)
        self._declare_parameters()
        self._locate_thread()
        self._divide_stream()
        self._declare_load()
        self._declare_level()
        self._stream_planes()

    def _fold(self, position: str, axis: int) -> str:
        """Return C for the cell of which a position is an image."""
        function = "wrapped" if self._variant.boundaries[axis] is Boundary.PERIODIC else "mirrored"
        return f"{function}({position}, extent{axis})"

    def _axes_across_with(self, *boundaries: Boundary) -> list[int]:
        return [axis for axis in self._across if self._variant.boundaries[axis] in boundaries]

    def _declare_parameters(self) -> None:
        code = self.code
        axes = range(self._variant.update.rank)
        for array in ("grid", *self._fields, "target"):
            code.parameter("char*", array)
            for axis in axes:
                code.parameter("long long", f"{array}_stride{axis}")
        for axis in axes:
            for name in ("extent", "first_updated", "end_updated", "first_written", "end_written"):
                code.parameter("long long", f"{name}{axis}")
        code.parameter("long long", "span")
        code.parameter("long long", "steps")

    def _locate_thread(self) -> None:
        """Find the thread's column in the grid, the coefficients, the shared planes and the target."""
        code = self.code
        code.line("// This thread's column of cells. Blocks overlap by all that their useful cells depend on.")
        code.let("unsigned", "blockIdx.x", "block")
        terms = [self._locate_along(axis) for axis in reversed(self._across)]
        code.let("bool", " && ".join(each.is_written for each in terms), "is_written")
        if frozen := self._axes_across_with(*_FROZEN):
            tests = [f"at{axis} >= first_updated{axis} && at{axis} < end_updated{axis}" for axis in frozen]
            code.let("bool", " && ".join(tests), "is_updated")
        self._locate_coefficients()
        if self._pipeline.neighbours:
            code.line(f"__shared__ {self._real} planes[2][{self._pitches[0]}];")
            code.let("int", " + ".join(each.store_index for each in terms), "store_index")
            code.let("int", " + ".join(each.load_index for each in terms), "centre")
        in_grid = " + ".join(f"cell{axis} * grid_stride{axis}" for axis in self._across)
        in_target = " + ".join(f"(at{axis} - first_written{axis}) * target_stride{axis}" for axis in self._across)
        code.line(f"grid += {in_grid};", f"target += {in_target};")

    def _locate_along(self, axis: int) -> _AxisTerms:
        """Find the thread's position and its cell along one axis, and take that axis out of the block's number."""
        code = self.code
        variant = self._variant
        side = variant.block[axis - 1]
        useful = variant.update.widen(variant.block, -variant.degree)[axis - 1]
        halo = (side - useful) // 2

        blocks = f"(end_written{axis} - first_written{axis} + {useful - 1}) / {useful}"
        code.let("unsigned", blocks, f"blocks{axis}")
        inner_threads = math.prod(variant.block[axis:])
        thread = code.let("int", f"threadIdx.x / {inner_threads} % {side}", f"own{axis}")
        corner = f"first_written{axis} + block % blocks{axis} * {useful}ll - {halo}"
        position = code.let("long long", f"{corner} + {thread}", f"at{axis}")
        code.let("long long", self._fold(position, axis), f"cell{axis}")
        code.line(f"block /= blocks{axis};")

        centre = thread
        if variant.boundaries[axis] is Boundary.REFLECT:
            code.line("// Beyond a mirror, a thread reads its image's neighbours, and so stays equal to it.")
            image = code.let("long long", f"{thread} + cell{axis} - {position}", f"image{axis}")
            centre = f"({image} >= 0 && {image} < {side} ? (int){image} : {thread})"
        return _AxisTerms(
            is_written=f"{thread} >= {halo} && {thread} < {halo + useful} && {position} < end_written{axis}",
            store_index=f"({thread} + {self._radii[axis]}) * {self._pitches[axis]}",
            load_index=f"({centre} + {self._radii[axis]}) * {self._pitches[axis]}",
        )

    def _locate_coefficients(self) -> None:
        for (array, offset), name in self._columns.items():
            field = self._fields[array - 1]
            terms = [field]
            for axis, by in enumerate(offset, 1):
                cell = self._fold(f"cell{axis} + {by}", axis) if by else f"cell{axis}"
                terms.append(f"{cell} * {field}_stride{axis}")
            self.code.let("char*", " + ".join(terms), name)

    def _divide_stream(self) -> None:
        """Find the planes that the block loads, and those among them that change."""
        code = self.code
        code.line("", "// The stream is divided among blocks too. Planes count from the first that this one loads.")
        code.let("long long", "first_written0 + block * span", "start")
        code.let("long long", f"start - {self._lag}", "origin")
        code.let("int", f"(end_written0 - start < span ? end_written0 - start : span) + {2 * self._lag}", "count")
        if self._variant.boundaries[0] in _FROZEN:
            code.line("auto counted = [&](long long at) { return at < 0 ? 0 : at > count ? count : (int)at; };")
            for end in ("first", "end"):
                code.let("int", f"counted({end}_updated0 - origin)", f"{end}_plane")

    def _declare_load(self) -> None:
        """Define the lambda that loads the thread's cell of each plane in turn."""
        code = self.code
        variant = self._variant
        dtype = variant.update.dtype
        wraps = variant.boundaries[0] is Boundary.PERIODIC
        ghost_tests = [f"at{axis} != cell{axis}" for axis in self._axes_across_with(Boundary.CONSTANT)]
        if variant.boundaries[0] is Boundary.CONSTANT:
            ghost_tests.insert(0, "origin + plane != cell0")

        code.line("", "// Each call gives this thread's cell of the next plane.")
        code.let("long long", "extent0" if wraps else "2 * extent0", "period")
        code.let("long long", "wrapped(origin, period)", "phase")
        with code.block(f"auto load = [&](int plane) -> {self._real}", ";"):
            code.let("long long", "phase" if wraps else "phase < extent0 ? phase : period - 1 - phase", "cell0")
            code.line("phase = phase + 1 < period ? phase + 1 : 0;")
            cell = code.let(self._real, element("grid + cell0 * grid_stride0", dtype), "cell")
            if ghost_tests:
                value = constant(variant.value, dtype)
                literal = code.evaluate(value, given={})[value]
                cell = f"{' || '.join(ghost_tests)} ? {literal} : {cell}"
            code.line(f"return {cell};")

    def _declare_level(self) -> None:
        """Define the lambda that takes one time step."""
        code = self.code
        pipeline = self._pipeline
        parameters = ", ".join(self._level_parameters())
        code.line(
            "",
            f"// One time step, in the {pipeline.form} form.",
            f"// It takes a plane, and gives the one {self._radii[0]} before it. A name with _n is n planes old.",
        )
        with code.block(f"auto level = [&]({parameters}) __attribute__((always_inline)) -> {self._real}", ";"):
            names = {pipeline.incoming: "incoming"} | self._declare_weights()
            for node, line in self._delay_lines.items():
                names |= {delay(node, age): f"{line}_{age}" for age in pipeline.delays[node]}
            if pipeline.neighbours:
                code.line(f"shared[store_index] = {names[pipeline.shared]};", "__syncthreads();")
            names[IS_UPDATED] = code.let("bool", self._update_condition(), "changes")
            names = code.evaluate(*pipeline.nodes, given=names, read=self._load_tap)
            for node, line in self._delay_lines.items():
                code.line(f"{line}_0 = {names[node]};")
            code.line(f"return {names[pipeline.result]};")

    def _level_parameters(self) -> list[str]:
        """Return a level's parameters. It takes its registers by reference, so only the order of arguments rotates."""
        parameters = [f"{self._real} incoming", "int plane", "int step"]
        if self._pipeline.neighbours:
            parameters.append(f"{self._real}* shared")
        for node, line in self._delay_lines.items():
            ages = (0, *self._pipeline.delays[node])
            parameters += [f"{c_type(node.dtype)}& {line}_{age}" for age in ages]
        return parameters

    def _level_arguments(self, phase: int, step: int) -> list[str]:
        """Return the arguments of one level, in that phase of the unrolled loop."""
        pipeline = self._pipeline
        arguments = ["cell", _plus("first", phase - step * self._radii[0]), str(step)]
        if pipeline.neighbours:
            earlier_calls = phase * self._variant.degree + step
            arguments.append(f"planes[{earlier_calls % 2}]")
        for node, line in self._delay_lines.items():
            ages = (0, *pipeline.delays[node])
            arguments += [f"{line}[{step}][{(phase - age) % pipeline.period}]" for age in ages]
        return arguments

    def _update_condition(self) -> str:
        """Return C that is true if a level changes the thread's cell."""
        tests = ["step < steps"]
        if self._axes_across_with(*_FROZEN):
            tests.append("is_updated")
        if self._variant.boundaries[0] in _FROZEN:
            plane = f"plane - {self._radii[0]}"
            tests.append(f"{plane} >= first_plane && {plane} < end_plane")
        return " && ".join(tests)

    def _declare_weights(self) -> dict[Expr, str]:
        """Put the float64 constants in constant memory if they are many, and return the C for each that is there.

        An instruction cannot hold a float64, so the compiler would keep each one in two registers.
        """
        constants = [node for node in topological_order(self._pipeline.nodes) if node.op == "constant"]
        weights = [node for node in constants if node.dtype == FLOAT64 and math.isfinite(constant_value(node))]
        if len(weights) <= _MAX_INLINE_WEIGHTS:
            return {}
        listed = textwrap.fill(", ".join(str(constant_value(node)) for node in weights), width=116)
        self.code.declare(f"__constant__ double weights[] = {{\n{textwrap.indent(listed, '    ')}\n}};")
        self.code.line("// The offset is 0, and hides from the compiler that every plane reads the same weights.")
        self.code.let("const double*", "weights + ((plane + (step << 16)) & (int)(steps >> 32))", "weight")
        return {node: f"weight[{n}]" for n, node in enumerate(weights)}

    def _load_tap(self, node: Expr, _: Sequence[str]) -> str:
        """Return C that reads a neighbour from the shared plane, or a coefficient from global memory."""
        array, offset = node.value
        if array == GRID:
            distance = sum(offset[axis] * self._pitches[axis] for axis in self._across)
            return f"shared[{_plus('centre', distance)}]"
        column = self._columns[array, offset[1:]]
        plane = self._fold(_plus("origin + plane", offset[0]), axis=0)
        return element(f"{column} + {plane} * {self._fields[array - 1]}_stride0", node.dtype)

    def _stream_planes(self) -> None:
        """Write the loop over planes, unrolled until the names of the registers repeat."""
        code = self.code
        degree = self._variant.degree
        period = self._pipeline.period
        code.line("")
        for node, line in self._delay_lines.items():
            code.line(f"{c_type(node.dtype)} {line}[{degree}][{period}] = {{}};")
        code.line(f"{self._real} cell, next = load(0);")
        with code.block(f"for (int first = 0; first < count; first += {period})"):
            for phase in range(period):
                code.line(f"cell = next, next = load(first + {phase + 1});")
                for step in range(degree):
                    arguments = ", ".join(self._level_arguments(phase, step))
                    code.line(f"cell = level({arguments});")
                self._store_result(phase)
            if self._pipeline.neighbours and period * degree % 2:
                code.line("__syncthreads();  // The next level takes the same shared plane as the last.")

    def _store_result(self, phase: int) -> None:
        """Store the last level's cell, once the pipeline has filled."""
        plane = f"first + {phase}"
        place = f"target + (origin + {plane} - {self._lag} - first_written0) * target_stride0"
        self.code.line(f"if (is_written && {plane} >= {2 * self._lag} && {plane} < count)")
        self.code.line(f"    {element(place, self._variant.update.dtype)} = cell;")
