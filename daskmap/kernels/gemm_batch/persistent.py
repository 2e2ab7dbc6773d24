"""Generates the GPU's kernel for a schedule of tiles, as CUDA C.

Each block works through its group of tiles. Panels of A and B pass through two buffers in shared memory, so that
the next pair is on its way from global memory while this one is multiplied, with one barrier a step.

From Ampere on, those copies are asynchronous. The kernel uses no tensor cores.
"""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from daskmap.kernels.codegen.cuda import REGISTERS, CudaSource, c_function, c_type
from daskmap.kernels.gemm_batch.shapes import Transposes
from daskmap.kernels.gemm_batch.tiling import SHAPES, TileShape
from daskmap.program.op import DType

_ACROSS = 16
"""How many threads of a block lie side by side, along the columns of a tile."""
_VECTOR_BYTES = 16
"""The most that one instruction loads."""
_REGISTER_BYTES = 4
_MAX_SUM_BYTES = 256
"""The most bytes of sums that a thread holds. Twice as many leave too few of its 255 registers for the rest."""
_OTHER_REGISTERS = {"f": 64, "c": 88}
"""The registers that a thread needs beside its sums, for real and for complex numbers."""

_PARAMETERS = {
    "starts": "const int*",
    "tiles": "const Tile*",
    "products": "const Product*",
    "a_base": "const char*",
    "a_places": "const Place*",
    "b_base": "const char*",
    "b_places": "const Place*",
    "c_base": "const char*",
    "out_base": "char*",
    "is_scaled": "long long",
    "alpha_re": "double",
    "alpha_im": "double",
    "beta_re": "double",
    "beta_im": "double",
}
"""The kernel's slots, in order, with their types."""

_DESCRIPTORS = """
struct __align__(16) Tile { int product, top, left, shape; };
struct __align__(16) Product { long long m, n, k, offset; };
struct Place { long long offset, strides[2]; };
"""
_REAL = """
typedef {real} Number;
__device__ inline Number number(double re, double) {{ return re; }}
__device__ inline Number multiply_add(Number a, Number b, Number c) {{ return {fma}(a, b, c); }}
"""
_COMPLEX = """
struct __align__({size}) Number {{ {real} re, im; }};
__device__ inline Number number(double re, double im) {{ return {{({real})re, ({real})im}}; }}
__device__ inline Number multiply_add(Number a, Number b, Number c) {{
    return {{{fma}(a.re, b.re, {fma}(-a.im, b.im, c.re)), {fma}(a.re, b.im, {fma}(a.im, b.re, c.im))}};
}}
"""
_COPIES = """
// From Ampere on, a copy bypasses the registers and ends later. Outside the matrix it writes zero, and reads nothing.
__device__ inline void start_copy(Number* to, const char* from, bool is_inside) {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" :: "r"((unsigned)__cvta_generic_to_shared(to)),
        "l"(from), "n"(sizeof(Number)), "r"(is_inside ? (int)sizeof(Number) : 0));
#else
    *to = is_inside ? *(const Number*)from : Number{};
#endif
}
// Hides a value from the compiler, which would work out all that follows from it in advance, and run out of registers.
__device__ inline int afresh(int value) {
    asm volatile("" : "+r"(value));
    return value;
}
__device__ inline void finish_copies() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_all;" ::: "memory");
#endif
    __syncthreads();
}
"""


def shapes_for(dtype: DType, threads: int) -> list[int]:
    """Return the numbers of the shapes of tile whose sums a block of that many threads can hold in registers."""
    max_elements = _MAX_SUM_BYTES * threads // dtype.itemsize
    return [number for number, shape in enumerate(SHAPES) if shape.rows * shape.columns <= max_elements]


@dataclass(frozen=True, slots=True)
class _Side:
    """A's rows or B's columns, in a tile of one shape. Its panels are stored with the summed index outermost."""

    name: str
    length: int
    depth: int
    """The terms of each sum that one panel holds."""
    itemsize: int
    threads: int
    """How many threads lie along this side."""
    is_depth_contiguous: bool
    """Whether, in global memory, the summed index is the innermost."""

    @property
    def pitch(self) -> int:
        """The elements from one term of a panel to the next, with padding against bank conflicts."""
        return self.length + _VECTOR_BYTES // self.itemsize

    @property
    def per_thread(self) -> int:
        return self.length // self.threads

    def position(self, thread: str, n: str) -> str:
        """Return the position along this side of a thread's n-th element. They lie in runs that one load takes."""
        run = min(self.per_thread, _VECTOR_BYTES // self.itemsize)
        return f"{n} / {run} * {run * self.threads} + {thread} * {run} + {n} % {run}"

    def element(self, buffer: str, k: str, position: str) -> str:
        """Return an element of the panel in buffer 0 or 1."""
        return f"{self.name}_panels[({buffer} * {self.depth} + {k}) * {self.pitch} + {position}]"


def _make_sides(shape: TileShape, itemsize: int, threads: int, transposes: Transposes) -> tuple[_Side, _Side]:
    # Large tiles take shallower panels, to save shared memory.
    bytes_per_term = (shape.rows + shape.columns) * itemsize
    depth = 16 if shape.rows <= 32 or bytes_per_term <= 512 else 8
    a = _Side("a", shape.rows, depth, itemsize, threads // _ACROSS, is_depth_contiguous=not transposes[0])
    b = _Side("b", shape.columns, depth, itemsize, _ACROSS, is_depth_contiguous=transposes[1])
    return a, b


@lru_cache(maxsize=256)
def source(dtype: DType, threads: int, shapes: tuple[int, ...], transposes: Transposes) -> str:
    """Return the CUDA C for tiles of these shapes. The largest sets the registers and shared memory of every block."""
    code = CudaSource(threads, _resident_blocks(dtype, threads, SHAPES[max(shapes)]))
    code.declare(_DESCRIPTORS, _number_type(dtype), _COPIES)
    for name, type_ in _PARAMETERS.items():
        code.parameter(type_, name)

    sides = {shape: _make_sides(SHAPES[shape], dtype.itemsize, threads, transposes) for shape in shapes}
    shared_elements = max(2 * a.depth * (a.pitch + b.pitch) for a, b in sides.values())
    code.line(
        f"__shared__ __align__({_VECTOR_BYTES}) Number panels[{shared_elements}];",
        f"const int y = threadIdx.x / {_ACROSS}, x = threadIdx.x % {_ACROSS};",
    )
    with code.block("for (int t = starts[blockIdx.x], end = starts[blockIdx.x + 1]; t < end; ++t)"):
        _read_descriptors(code, transposes)
        for shape, (a, b) in sides.items():
            with code.block(f"if (tile.shape == {shape})"):
                _multiply_tile(code, a, b)
    return str(code)


def _number_type(dtype: DType) -> str:
    """Return the declarations of `Number` and its arithmetic."""
    real = np.finfo(dtype).dtype
    template = _COMPLEX if dtype.kind == "c" else _REAL
    return template.format(real=c_type(real), size=dtype.itemsize, fma=c_function("fma", real))


def _resident_blocks(dtype: DType, threads: int, shape: TileShape) -> int:
    """Return how many blocks fit the registers of a multiprocessor.

    Left to choose for itself, the compiler spills a few registers to fit one block more.
    """
    sum_registers = shape.rows * shape.columns * dtype.itemsize // _REGISTER_BYTES // threads
    thread_registers = sum_registers + _OTHER_REGISTERS[dtype.kind]
    return max(REGISTERS // (threads * thread_registers), 1)


def _read_descriptors(code: CudaSource, transposes: Transposes) -> None:
    """Find tile t's extents, where its operands start, and their strides along its sides and along the sums."""
    code.line(
        "const Tile tile = tiles[t];",
        "const Product product = products[tile.product];",
        "const int a_length = product.m - tile.top, b_length = product.n - tile.left, terms = product.k;",
    )
    a_free_axis = 1 if transposes[0] else 0
    b_free_axis = 0 if transposes[1] else 1
    for name, free_axis, start in (("a", a_free_axis, "top"), ("b", b_free_axis, "left")):
        code.line(
            f"const Place {name}_place = {name}_places[tile.product];",
            f"const long long {name}_along = {name}_place.strides[{free_axis}], "
            f"{name}_deeper = {name}_place.strides[{1 - free_axis}];",
            f"const char* {name} = {name}_base + {name}_place.offset + tile.{start} * {name}_along;",
        )


def _multiply_tile(code: CudaSource, a: _Side, b: _Side) -> None:
    """Make one tile. Each step fetches a pair of panels, and multiplies the pair that the step before fetched."""
    code.line(
        f"Number *a_panels = panels, *b_panels = panels + {2 * a.depth * a.pitch};",
        f"Number sums[{a.per_thread}][{b.per_thread}] = {{}};",
        "#pragma unroll 1",
    )
    with code.block(f"for (int done = 0, side = 1; done < terms + {a.depth}; done += {a.depth}, side ^= 1)"):
        code.line("finish_copies();")
        with code.block("if (done < terms)"):
            for side in (a, b):
                _fetch_panel(code, side, a.threads * b.threads)
        with code.block("if (done > 0)"):
            _multiply_panels(code, a, b)
    _store_tile(code, a, b)


def _fetch_panel(code: CudaSource, side: _Side, threads: int) -> None:
    """Start to copy a panel into the buffer that is idle. Neighbouring threads take neighbours in memory."""
    name = side.name
    if side.is_depth_contiguous:
        inner = "k"
        outer = "i"
        inner_extent = side.depth
        outer_stride = f"{name}_along"
    else:
        inner = "i"
        outer = "k"
        inner_extent = side.length
        outer_stride = f"{name}_deeper"
    outer_step = threads // inner_extent
    target = side.element("(side ^ 1)", "k", "i")
    with code.block(""):
        code.line(
            f"int thread = afresh(threadIdx.x), {inner} = thread % {inner_extent}u, "
            f"{outer} = thread / {inner_extent}u;",
            f"const char* from = {name} + i * {name}_along + (done + k) * {name}_deeper;",
        )
        with code.unrolled("n", side.length * side.depth // threads):
            code.line(
                f"start_copy(&{target}, from, i < {name}_length && done + k < terms);",
                f"{outer} += {outer_step}, from += {outer_step} * {outer_stride};",
            )


def _multiply_panels(code: CudaSource, a: _Side, b: _Side) -> None:
    with code.unrolled("k", a.depth), code.unrolled("i", a.per_thread), code.unrolled("j", b.per_thread):
        code.line(
            f"Number left = {a.element('side', 'k', a.position('y', 'i'))};",
            f"Number right = {b.element('side', 'k', b.position('x', 'j'))};",
            "sums[i][j] = multiply_add(left, right, sums[i][j]);",
        )


def _store_tile(code: CudaSource, a: _Side, b: _Side) -> None:
    """Store alpha times the sums, plus beta times C if there is one."""
    code.line(
        "const Tile tile = tiles[t];",
        "const Product product = products[tile.product];",
        "const long long corner = product.offset + (tile.top * product.n + tile.left) * sizeof(Number);",
        "const Number alpha = number(alpha_re, alpha_im), beta = number(beta_re, beta_im);",
    )
    with code.unrolled("i", a.per_thread), code.unrolled("j", b.per_thread):
        code.line(f"int row = {a.position('y', 'i')}, column = {b.position('x', 'j')};")
        with code.block("if (row < a_length && column < b_length)"):
            code.line(
                "long long at = row * product.n + column;",
                "Number total = is_scaled ? multiply_add(alpha, sums[i][j], Number{}) : sums[i][j];",
                "if (c_base) total = multiply_add(beta, ((const Number*)(c_base + corner))[at], total);",
                "((Number*)(out_base + corner))[at] = total;",
            )
