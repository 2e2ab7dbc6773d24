"""The hierarchical and the coordinate kernel, as CUDA. A team of neighbouring threads shares the elements of a row.

Neither uses atomics, so a result repeats bit for bit. In the coordinate kernel, a team takes a run of entries. If a
group began in an earlier run, the team leaves its part of the sum as a *carry*, which later launches add to the result.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache

from daskmap.kernels.arrays import address, namespace
from daskmap.kernels.codegen import slots
from daskmap.kernels.codegen.cuda import THREADS, CudaSource, Launch, c_function, c_type, element
from daskmap.kernels.sparse.tile import Operand, SparseSignature, SparseTile
from daskmap.program.op import Array, DType

RUN_LENGTH = 32
"""The number of entries that a team of the coordinate kernel takes."""


def multiply(tile: SparseTile, operands: list[Operand], out: Array, is_coordinate: bool) -> None:
    """Write the product to `out`, with the coordinate kernel or else the hierarchical one. Arrays have three axes."""
    table = tile.rows if is_coordinate else tile.ends
    _, outer, inner = out.shape
    width = outer * inner
    team_size = min(1 << (width - 1).bit_length(), THREADS)
    teams = -(-tile.entries // RUN_LENGTH) if is_coordinate else len(out)
    signature = SparseSignature.of(table, operands, out)
    kernel_source = source(signature, is_coordinate, team_size)

    common_arguments = [address(table), width, inner, address(out), *out.strides[:2]]
    arguments = [teams, tile.entries, *common_arguments]
    for array, positions in operands:
        outer_stride = array.strides[1] if array.shape[1] > 1 else 0
        arguments += (address(array), array.strides[0], outer_stride)
        if positions is not None:
            arguments.append(address(positions))
    if not is_coordinate:
        _launch(kernel_source, teams, team_size, arguments)
        return

    if tile.has_empty:
        out[...] = 0
    carries = namespace(gpu=True).empty((teams, width), out.dtype)
    _launch(kernel_source, teams, team_size, [*arguments, tile.first_row, address(carries)])

    # The carries are entries in their turn, each of the row at which its run began. So a long group takes few levels.
    carry_kernel_source = carry_source(out.dtype, signature.table, team_size)
    entries_per_term = RUN_LENGTH
    while len(carries) > 1:
        terms = carries
        teams = -(-len(terms) // RUN_LENGTH)
        carries = namespace(gpu=True).empty((teams, width), out.dtype)
        arguments = [teams, len(terms), *common_arguments]
        arguments += (address(terms), entries_per_term, tile.first_row, address(carries))
        _launch(carry_kernel_source, teams, team_size, arguments)
        entries_per_term *= RUN_LENGTH


def _launch(kernel_source: str, teams: int, team_size: int, arguments: list[int]) -> None:
    blocks = -(-teams * team_size // THREADS)
    Launch(kernel_source, (blocks,))(slots(arguments))


@lru_cache(maxsize=256)
def source(signature: SparseSignature, is_coordinate: bool, team_size: int) -> str:
    """Return the CUDA C of the coordinate kernel, or else of the hierarchical one."""
    generator = _Generator(signature, table_name="rows" if is_coordinate else "ends")
    with generator.each_column(team_size):
        if is_coordinate:
            generator.sum_entries()
        else:
            generator.sum_group()
    return str(generator.code)


@lru_cache(maxsize=256)
def carry_source(dtype: DType, table: DType, team_size: int) -> str:
    """Return the CUDA C of the kernel that adds one level of carries to the result."""
    signature = SparseSignature(dtype, table, positions=(), are_wide=())
    generator = _Generator(signature, table_name="rows")
    with generator.each_column(team_size):
        generator.sum_carries()
    return str(generator.code)


def _const_pointer(dtype: DType) -> str:
    return f"const {c_type(dtype)}* __restrict__"


class _Generator:
    """Writes one of the three kernels: the parameters that all have, then a loop over columns around a sum."""

    def __init__(self, signature: SparseSignature, table_name: str) -> None:
        self.code = code = CudaSource()
        self._signature = signature
        self._real = c_type(signature.dtype)
        code.parameter("long long", "teams")
        code.parameter("long long", "entries")
        code.parameter(_const_pointer(signature.table), table_name)
        code.parameter("long long", "width")
        code.parameter("long long", "inner")
        code.parameter("char*", "out")
        code.parameter("long long", "out_row")
        code.parameter("long long", "out_outer")
        for n, index_dtype in enumerate(signature.positions):
            code.parameter("const char* __restrict__", f"x{n}")
            code.parameter("long long", f"row{n}")
            code.parameter("long long", f"outer{n}")
            if index_dtype is not None:
                code.parameter(_const_pointer(index_dtype), f"positions{n}")

    @contextmanager
    def each_column(self, team_size: int) -> Iterator[None]:
        """Loop over the elements of a row that this thread of its team computes, each with a `total` of zero."""
        code = self.code
        code.let("long long", f"(long long)blockIdx.x * {THREADS // team_size} + threadIdx.x / {team_size}", "team")
        code.line("if (team >= teams) return;")
        with code.block(f"for (long long at = threadIdx.x % {team_size}; at < width; at += {team_size})"):
            code.let("long long", "width == inner ? 0 : at / inner", "outer")
            code.let("long long", f"(at - outer * inner) * {self._signature.dtype.itemsize}", "column")
            code.let(self._real, "0", "total")
            yield

    def sum_group(self) -> None:
        """Write the body of the hierarchical kernel, in which each team sums one group."""
        code = self.code
        code.let("long long", "ends[teams - 1] - entries", "base")
        code.let("long long", "ends[team] - base", "stop")
        code.line("#pragma unroll 4")
        with code.block("for (long long entry = team ? ends[team - 1] - base : 0; entry < stop; ++entry)"):
            self._add_entry()
        code.line(f"{self._result_element('team')} = total;")

    def sum_entries(self) -> None:
        """Write the body of the coordinate kernel, in which each team sums a run of entries."""
        result = self._result_element("(row - first_row)")
        self._sum_run(self._add_entry, finish_row=f"{result} = total;")

    def sum_carries(self) -> None:
        """Write the body of a kernel whose entries are carries, each of which stands for `span` of the tensor's."""
        code = self.code
        code.parameter(_const_pointer(self._signature.dtype), "terms")
        code.parameter("long long", "span")

        def add_carry() -> None:
            code.line("total += terms[entry * width + at];")

        result = self._result_element("(row - first_row)")
        # Unrolled, a team of one thread spills registers.
        self._sum_run(add_carry, finish_row=f"if (total != 0) {result} += total;", scale=" * span", unroll=1)

    def _result_element(self, row: str) -> str:
        return element(f"out + {row} * out_row + outer * out_outer + column", self._signature.dtype)

    def _add_entry(self) -> None:
        """Add to the total the product of the elements that the entry picks."""
        signature = self._signature
        factors = []
        for n, index_dtype in enumerate(signature.positions):
            row = "entry" if index_dtype is None else f"positions{n}[entry]"
            place = f"x{n} + {row} * row{n} + outer * outer{n}"
            if signature.are_wide[n]:
                place += " + column"
            factors.append(self.code.let(self._real, f"*(const {self._real}*)({place})"))
        *others, last = factors
        if others:
            fma = c_function("fma", signature.dtype)
            self.code.line(f"total = {fma}({' * '.join(others)}, {last}, total);")
        else:
            self.code.line(f"total += {last};")

    def _sum_run(self, add_entry: Callable[[], None], finish_row: str, scale: str = "", unroll: int = 4) -> None:
        """Sum a team's run of entries, and end each group with the statement `finish_row`.

        A group that began in an earlier run leaves its sum as this run's carry, which is otherwise zero. `scale` is
        the C that follows an entry's number to make it an index into `rows`.
        """
        code = self.code
        code.parameter("long long", "first_row")
        code.parameter(f"{self._real}*", "carries")
        code.let("long long", f"team * {RUN_LENGTH}", "start")
        code.let("long long", f"start + {RUN_LENGTH} < entries ? start + {RUN_LENGTH} : entries", "stop")
        code.let("long long", f"rows[start{scale}]", "row")
        code.let("bool", f"team && rows[(start - 1){scale}] == row", "goes_on")
        code.let(self._real, "0", "carry")
        code.line(f"#pragma unroll {unroll}")
        with code.block("for (long long entry = start; entry < stop; ++entry)"):
            add_entry()
            code.let("long long", f"entry + 1 < stop ? rows[(entry + 1){scale}] : -1", "next")
            code.line("if (next == row) continue;")
            code.line("if (goes_on) carry = total;")
            code.line(f"else {finish_row}")
            code.line("total = 0, row = next, goes_on = false;")
        code.line("carries[team * width + at] = carry;")
