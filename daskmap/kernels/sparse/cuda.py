"""The hierarchical and the coordinate kernel, as CUDA. A team of neighbouring threads shares the elements of a row.

Neither uses atomics, so a result repeats bit for bit.
"""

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
    launch = Launch(source(Form.of(table, operands, out), is_coordinate, team), (-(-teams * team // THREADS),))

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
    for is_carrying in (0, 1):
        launch(slots([*numbers, tile.first_row, address(carries), is_carrying]))


@lru_cache(maxsize=256)
def source(form: Form, is_coordinate: bool, team: int) -> str:
    return str(_Generator(form, is_coordinate, team).code)


class _Generator:
    def __init__(self, form: Form, is_coordinate: bool, team: int) -> None:
        self.code = code = Source()
        self._form, self._real = form, c_type(form.dtype)
        self._declare("rows" if is_coordinate else "ends")
        code.let("long long", f"(long long)blockIdx.x * {THREADS // team} + threadIdx.x / {team}", "team")
        code.line("if (team >= teams) return;")
        with code.block(f"for (long long at = threadIdx.x % {team}; at < width; at += {team})"):
            code.let("long long", "width == inner ? 0 : at / inner", "outer")
            code.let("long long", f"(at - outer * inner) * {form.dtype.itemsize}", "column")
            code.let(self._real, "0", "total")
            (self._by_entries if is_coordinate else self._by_groups)()

    def _declare(self, table: str) -> None:
        parameters = [("long long", "teams"), ("long long", "entries"), (self._pointer(self._form.table), table)]
        parameters += [("long long", "width"), ("long long", "inner"), ("char*", "out")]
        parameters += [("long long", "out_row"), ("long long", "out_outer")]
        for n, index in enumerate(self._form.positions):
            parameters += [("const char* __restrict__", f"x{n}"), ("long long", f"row{n}"), ("long long", f"outer{n}")]
            parameters += [] if index is None else [(self._pointer(index), f"positions{n}")]
        for each in parameters:
            self.code.parameter(*each)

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

    def _by_groups(self) -> None:
        code = self.code
        code.let("long long", "ends[teams - 1] - entries", "base")
        code.let("long long", "ends[team] - base", "stop")
        code.line("#pragma unroll 4")
        with code.block("for (long long entry = team ? ends[team - 1] - base : 0; entry < stop; ++entry)"):
            self._add_entry()
        code.line(f"{self._result('team')} = total;")

    def _by_entries(self) -> None:
        """A group that began in an earlier run leaves a carry. A second launch adds those, in order."""
        code = self.code
        for each in (("long long", "first_row"), (f"{self._real}*", "carries"), ("long long", "is_carrying")):
            code.parameter(*each)
        code.let("long long", f"team * {RUN}", "start")
        code.let("long long", f"start + {RUN} < entries ? start + {RUN} : entries", "stop")
        code.let("long long", "rows[start]", "row")
        code.let("bool", "team && rows[start - 1] == row", "goes_on")
        with code.block("if (is_carrying)"):
            code.line(f"if (!goes_on || (team > 1 && rows[start - {RUN + 1}] == row)) return;")
            with code.block(f"for (long long run = team; run < teams && rows[run * {RUN}] == row; ++run)"):
                code.line("total += carries[run * width + at];")
            code.line(f"{self._result('(row - first_row)')} += total;", "continue;")
        with code.block("for (long long entry = start; entry < stop; ++entry)"):
            self._add_entry()
            code.let("long long", "entry + 1 < stop ? rows[entry + 1] : -1", "next")
            code.line("if (next == row) continue;", "if (goes_on) carries[team * width + at] = total;")
            code.line(f"else {self._result('(row - first_row)')} = total;", "total = 0, row = next, goes_on = false;")
