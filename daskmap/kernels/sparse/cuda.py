"""The hierarchical and the coordinate kernel, as CUDA. A team of neighbouring threads shares the elements of a row.

Neither uses atomics, so a result repeats bit for bit.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache

from daskmap.kernels.arrays import address, namespace
from daskmap.kernels.codegen import slots
from daskmap.kernels.codegen.cuda import THREADS, Launch, Source, c_function, c_type, element
from daskmap.kernels.sparse.tile import Form, Operand, Tile
from daskmap.program.op import Array, DType

RUN = 32
"""Entries that a team of the coordinate kernel takes."""


def multiply(tile: Tile, operands: list[Operand], out: Array, is_coordinate: bool) -> None:
    table, (_, outer, inner) = tile.rows if is_coordinate else tile.ends, out.shape
    team = min(1 << (outer * inner - 1).bit_length(), THREADS)
    teams = -(-tile.entries // RUN) if is_coordinate else len(out)
    form = Form.of(table, operands, out)
    launch = Launch(source(form, is_coordinate, team), (-(-teams * team // THREADS),))

    numbers = [teams, tile.entries, address(table), outer * inner, inner, address(out), *out.strides[:2]]
    for array, positions in operands:
        numbers += address(array), array.strides[0], array.strides[1] * (array.shape[1] > 1)
        numbers += [] if positions is None else [address(positions)]
    if not is_coordinate:
        launch(slots(numbers))
        return
    if tile.has_empty:
        out[...] = 0
    carries = namespace(gpu=True).empty((teams, outer * inner), out.dtype)
    launch(slots([*numbers, tile.first_row, address(carries)]))

    # The carries are entries in their turn, each of the row at which its run began. So a long group takes few levels.
    carrying, span = carry_source(out.dtype, form.table, team), RUN
    while (entries := teams) > 1:
        teams, terms = -(-entries // RUN), carries
        carries = namespace(gpu=True).empty((teams, outer * inner), out.dtype)
        level = [teams, entries, *numbers[2:8], address(terms), span, tile.first_row, address(carries)]
        Launch(carrying, (-(-teams * team // THREADS),))(slots(level))
        span *= RUN


@lru_cache(maxsize=256)
def source(form: Form, is_coordinate: bool, team: int) -> str:
    generator = _Generator(form, "rows" if is_coordinate else "ends")
    with generator.each_column(team):
        if is_coordinate:
            generator.by_entries()
        else:
            generator.by_groups()
    return str(generator.code)


@lru_cache(maxsize=256)
def carry_source(dtype: DType, table: DType, team: int) -> str:
    generator = _Generator(Form(dtype, table, (), ()), "rows")
    with generator.each_column(team):
        generator.by_carries()
    return str(generator.code)


class _Generator:
    def __init__(self, form: Form, table: str) -> None:
        self.code = Source()
        self._form, self._real = form, c_type(form.dtype)
        parameters = [("long long", "teams"), ("long long", "entries"), (self._pointer(form.table), table)]
        parameters += [("long long", "width"), ("long long", "inner"), ("char*", "out")]
        parameters += [("long long", "out_row"), ("long long", "out_outer")]
        for n, index in enumerate(form.positions):
            parameters += [("const char* __restrict__", f"x{n}"), ("long long", f"row{n}"), ("long long", f"outer{n}")]
            parameters += [] if index is None else [(self._pointer(index), f"positions{n}")]
        for each in parameters:
            self.code.parameter(*each)

    @contextmanager
    def each_column(self, team: int) -> Iterator[None]:
        code = self.code
        code.let("long long", f"(long long)blockIdx.x * {THREADS // team} + threadIdx.x / {team}", "team")
        code.line("if (team >= teams) return;")
        with code.block(f"for (long long at = threadIdx.x % {team}; at < width; at += {team})"):
            code.let("long long", "width == inner ? 0 : at / inner", "outer")
            code.let("long long", f"(at - outer * inner) * {self._form.dtype.itemsize}", "column")
            code.let(self._real, "0", "total")
            yield

    @staticmethod
    def _pointer(dtype: DType) -> str:
        return f"const {c_type(dtype)}* __restrict__"

    def _result(self, row: str) -> str:
        return element(f"out + {row} * out_row + outer * out_outer + column", self._form.dtype)

    def _add_entry(self) -> None:
        names = []
        for n, (index, is_wide) in enumerate(zip(self._form.positions, self._form.are_wide, strict=True)):
            row = "entry" if index is None else f"positions{n}[entry]"
            place = f"x{n} + {row} * row{n} + outer * outer{n}{' + column' * is_wide}"
            names.append(self.code.let(self._real, f"*(const {self._real}*)({place})"))
        fused = f"{c_function('fma', self._form.dtype)}({' * '.join(names[:-1])}, {names[-1]}, total)"
        self.code.line(f"total = {fused};" if names[1:] else f"total += {names[0]};")

    def by_groups(self) -> None:
        code = self.code
        code.let("long long", "ends[teams - 1] - entries", "base")
        code.let("long long", "ends[team] - base", "stop")
        code.line("#pragma unroll 4")
        with code.block("for (long long entry = team ? ends[team - 1] - base : 0; entry < stop; ++entry)"):
            self._add_entry()
        code.line(f"{self._result('team')} = total;")

    def by_entries(self) -> None:
        self._sum_run("", self._add_entry, f"{self._result('(row - first_row)')} = total;")

    def by_carries(self) -> None:
        code = self.code
        code.parameter(self._pointer(self._form.dtype), "terms")
        code.parameter("long long", "span")
        add_to_row = f"if (total != 0) {self._result('(row - first_row)')} += total;"
        self._sum_run(" * span", lambda: code.line("total += terms[entry * width + at];"), add_to_row)

    def _sum_run(self, scale: str, add_entry: Callable[[], None], finish_row: str) -> None:
        """A group that began in an earlier run leaves its sum as this run's carry, which is otherwise zero."""
        code = self.code
        code.parameter("long long", "first_row")
        code.parameter(f"{self._real}*", "carries")
        code.let("long long", f"team * {RUN}", "start")
        code.let("long long", f"start + {RUN} < entries ? start + {RUN} : entries", "stop")
        code.let("long long", f"rows[start{scale}]", "row")
        code.let("bool", f"team && rows[(start - 1){scale}] == row", "goes_on")
        code.let(self._real, "0", "carry")
        code.line("#pragma unroll 4")
        with code.block("for (long long entry = start; entry < stop; ++entry)"):
            add_entry()
            code.let("long long", f"entry + 1 < stop ? rows[(entry + 1){scale}] : -1", "next")
            code.line("if (next == row) continue;", "if (goes_on) carry = total;", f"else {finish_row}")
            code.line("total = 0, row = next, goes_on = false;")
        code.line("carries[team * width + at] = carry;")
