"""Writes the kernels that work through a table of `copies.py`, in LLVM IR and in CUDA C."""

from functools import cache
from typing import NamedTuple

from daskmap.kernels.codegen.cuda import THREADS, CudaSource, c_type
from daskmap.kernels.codegen.ir import Function, IRValue
from daskmap.kernels.codegen.vectors import Lanes, parts_per_element, storage_type
from daskmap.program.expr import part_dtype
from daskmap.program.op import DType

HEAD_COLUMNS = 3
"""A row has so many columns before those of its loops."""
INNER_LOOPS = 3
"""So many loops are written out. One more counts through all the others."""
_VECTOR_BYTES = (16, 32, 64)
"""The lines of blocks are short, so each block takes the widest of these vectors that its lines fill."""


class _Loop(NamedTuple):
    extent: IRValue
    source_step: IRValue
    target_step: IRValue


@cache
def llvm_source(dtype: DType, adds: bool, is_listed: bool) -> str:
    """Return the kernel for a CPU. Its last slots are the first row, and the end of the rows."""
    code = Function()
    source, target, table, offsets = (code.next_slot("ptr") for _ in range(4))
    depth = code.next_slot()
    is_float = dtype.kind in "fc"
    scale = code.next_slot("double" if is_float else "i64")
    multiply, add = ("fmul", "fadd") if is_float else ("mul", "add")

    def read_loop(row: IRValue, number: IRValue) -> _Loop:
        return _Loop(*(row.load_entry(number * 3 + (HEAD_COLUMNS + field)) for field in range(3)))

    def advance(place: IRValue, step: IRValue, trip: IRValue) -> IRValue:
        return place + (offsets.load_entry(step + trip) if is_listed else step * trip) * dtype.itemsize

    def advance_both(places: tuple[IRValue, IRValue], loop: _Loop, trip: IRValue) -> tuple[IRValue, IRValue]:
        return advance(places[0], loop.source_step, trip), advance(places[1], loop.target_step, trip)

    def read_factor(row: IRValue) -> IRValue:
        factor = row.load_entry(2)
        product = (factor.to("sitofp", "double") if is_float else factor).binary(multiply, scale)
        if product.type == storage_type(dtype):
            return product
        return product.to("fptrunc" if is_float else "trunc", storage_type(dtype))

    def new_value(places: tuple[IRValue, IRValue], factor: IRValue, lanes: Lanes) -> IRValue:
        value = lanes.load(places[0], dtype).binary(multiply, factor.broadcast(lanes.count * parts_per_element(dtype)))
        return lanes.load(places[1], dtype).binary(add, value) if adds else value

    def move_elements(start: tuple[IRValue, IRValue], line: _Loop, factor: IRValue) -> None:
        with code.loop(0, line.extent) as trip:
            places = advance_both(start, line, trip)
            places[1].store(new_value(places, factor, Lanes(code, 1)))

    def move_vectors(start: tuple[IRValue, IRValue], line: _Loop, factor: IRValue, lanes: Lanes) -> None:
        """The last vector ends with the line, and may overlap the one before. So it is read before that is stored."""
        last_offset = (line.extent - lanes.count) * dtype.itemsize
        last = new_value((start[0] + last_offset, start[1] + last_offset), factor, lanes)
        with code.loop(0, last_offset, lanes.count * dtype.itemsize) as offset:
            (start[1] + offset).store(new_value((start[0] + offset, start[1] + offset), factor, lanes))
        (start[1] + last_offset).store(last)

    def vector_length(line: _Loop) -> IRValue:
        """Return the longest of `lengths` that suits a line."""
        is_contiguous = line.source_step.compare("eq", 1).binary("and", line.target_step.compare("eq", 1))
        run = is_contiguous.select(line.extent, 1)
        length = code.integer(1)
        for longer in lengths[1:]:
            length = run.compare("sge", longer).select(longer, length)
        return length

    def start_of_trip(row: IRValue, trip: IRValue) -> tuple[IRValue, IRValue]:
        """Return where one trip of all the outer loops starts."""
        read = code.variable(source + row.load_entry(0) * dtype.itemsize)
        written = code.variable(target + row.load_entry(1) * dtype.itemsize)
        rest = code.variable(trip)
        with code.loop(0, outer_loops) as count:
            loop = read_loop(row, outer_loops - count - 1)
            places = advance_both((read.get(), written.get()), loop, rest.get().binary("urem", loop.extent))
            read.set(places[0])
            written.set(places[1])
            rest.set(rest.get().binary("udiv", loop.extent))
        return read.get(), written.get()

    lengths = [1] if is_listed else sorted({1, *(max(each // dtype.itemsize, 1) for each in _VECTOR_BYTES)})
    outer_loops = depth - INNER_LOOPS
    with code.loop(code.next_slot(), code.next_slot()) as row_number:
        row = table + row_number * (depth * 3 + HEAD_COLUMNS) * 8
        factor = read_factor(row)
        planes, lines, line = (read_loop(row, outer_loops + number) for number in range(INNER_LOOPS))
        trips = code.variable(code.integer(1))
        with code.loop(0, outer_loops) as number:
            trips.set(trips.get() * read_loop(row, number).extent)
        with code.loop(0, trips.get()) as trip:
            start = start_of_trip(row, trip)
            for length in code.cases(vector_length(line), lengths):
                with code.loop(0, planes.extent) as plane, code.loop(0, lines.extent) as line_number:
                    line_start = advance_both(advance_both(start, planes, plane), lines, line_number)
                    if length == 1:
                        move_elements(line_start, line, factor)
                    else:
                        move_vectors(line_start, line, factor, Lanes(code, length))
    return str(code)


@cache
def cuda_source(dtype: DType, adds: bool, is_listed: bool) -> str:
    """Return the kernel for a GPU. The grid has the rows along x, and the blocks that share a row along y."""
    code = CudaSource()
    number = c_type(part_dtype(dtype))
    parts = parts_per_element(dtype)
    code.parameter(f"const {number}*", "source")
    code.parameter(f"{number}*", "target")
    code.parameter("const long long*", "table")
    code.parameter("const long long*", "offsets")
    for name in ("depth", "scale", "first_row"):
        code.parameter("long long", name)
    code.let("const long long*", f"table + (first_row + blockIdx.x) * ({HEAD_COLUMNS} + 3 * depth)", "row")
    code.let("const long long*", f"row + {HEAD_COLUMNS}", "loops")
    scale = "__longlong_as_double(scale)" if dtype.kind in "fc" else "scale"
    code.let(number, f"({number})(row[2] * {scale})", "factor")
    code.let("long long", "1", "size")
    code.line("for (int loop = 0; loop < depth; ++loop) size *= loops[3 * loop];")
    with code.block(f"for (long long n = blockIdx.y * {THREADS} + threadIdx.x; n < size; n += gridDim.y * {THREADS})"):
        code.line("long long read = row[0], written = row[1], rest = n;")
        with code.block("for (const long long* loop = loops + 3 * (depth - 1); loop >= loops; loop -= 3)"):
            code.let("long long", "rest % loop[0]", "trip")
            code.line("rest /= loop[0];")
            for name, field in (("read", 1), ("written", 2)):
                offset = f"offsets[loop[{field}] + trip]" if is_listed else f"loop[{field}] * trip"
                code.line(f"{name} += {offset};")
        with code.unrolled("part", parts):
            code.line(
                f"target[{parts} * written + part] {'+=' if adds else '='} factor * source[{parts} * read + part];"
            )
    return str(code)
