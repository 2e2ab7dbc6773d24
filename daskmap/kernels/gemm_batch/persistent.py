"""The GPU's kernel for a schedule of tiles, as CUDA C.

Each block works through its group of tiles. Panels of A and B pass through two buffers in shared memory, so that
the next pair is on its way from global memory while this one is multiplied, with one barrier a step.
"""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from daskmap.kernels.codegen.cuda import REGISTERS, Source, c_function, c_type
from daskmap.kernels.gemm_batch.shapes import Transposes
from daskmap.kernels.gemm_batch.tiling import SHAPES, TileShape
from daskmap.program.op import DType

_ACROSS = 16
"""Threads of a block, side by side."""
_VECTOR_BYTES = 16
_MOST_SUM_BYTES = 256
"""Of one thread. Twice as many leave too few of its 255 registers for the rest."""
_OTHER_REGISTERS = {"f": 64, "c": 88}
"""What a thread needs beside its sums."""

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
    """Those whose sums a block of so many threads can hold."""
    most = _MOST_SUM_BYTES * threads // dtype.itemsize
    return [number for number, shape in enumerate(SHAPES) if shape.rows * shape.columns <= most]


@dataclass(frozen=True, slots=True)
class _Side:
    """A's rows or B's columns, in a tile of one shape. Its panels are stored with the summed index outermost."""

    name: str
    length: int
    depth: int
    itemsize: int
    threads: int
    """Along this side."""
    is_depth_contiguous: bool

    @property
    def pitch(self) -> int:
        """Padded against bank conflicts."""
        return self.length + _VECTOR_BYTES // self.itemsize

    @property
    def share(self) -> int:
        return self.length // self.threads

    def position(self, thread: str, n: str) -> str:
        """Of a thread's n-th element. It has them in runs that one instruction loads."""
        run = min(self.share, _VECTOR_BYTES // self.itemsize)
        return f"{n} / {run} * {run * self.threads} + {thread} * {run} + {n} % {run}"

    def panel(self, side: str, k: str, at: str) -> str:
        return f"{self.name}_panels[({side} * {self.depth} + {k}) * {self.pitch} + {at}]"


def _sides(shape: TileShape, itemsize: int, threads: int, transposes: Transposes) -> tuple[_Side, _Side]:
    depth = 16 if shape.rows <= 32 or (shape.rows + shape.columns) * itemsize <= 512 else 8
    return (
        _Side("a", shape.rows, depth, itemsize, threads // _ACROSS, not transposes[0]),
        _Side("b", shape.columns, depth, itemsize, _ACROSS, transposes[1]),
    )


@lru_cache(maxsize=256)
def source(dtype: DType, threads: int, shapes: tuple[int, ...], transposes: Transposes) -> str:
    """The largest of the shapes sets the registers and shared memory of every block."""
    code, real = Source(threads, _resident_blocks(dtype, threads, SHAPES[max(shapes)])), np.finfo(dtype).dtype
    numbers = _COMPLEX if dtype.kind == "c" else _REAL
    numbers = numbers.format(real=c_type(real), size=dtype.itemsize, fma=c_function("fma", real))
    code.declare(_DESCRIPTORS, numbers, _COPIES)
    for type_, names in [
        ("const int*", "starts"), ("const Tile*", "tiles"), ("const Product*", "products"),
        ("const char*", "a_base"), ("const Place*", "a_places"), ("const char*", "b_base"),
        ("const Place*", "b_places"), ("const char*", "c_base"), ("char*", "out_base"), ("long long", "is_scaled"),
        ("double", "alpha_re alpha_im beta_re beta_im"),
    ]:  # fmt: skip
        for name in names.split():
            code.parameter(type_, name)

    sides = {shape: _sides(SHAPES[shape], dtype.itemsize, threads, transposes) for shape in shapes}
    room = max(2 * a.depth * (a.pitch + b.pitch) for a, b in sides.values())
    code.line(
        f"__shared__ __align__({_VECTOR_BYTES}) Number panels[{room}];",
        f"const int y = threadIdx.x / {_ACROSS}, x = threadIdx.x % {_ACROSS};",
    )
    with code.block("for (int t = starts[blockIdx.x], end = starts[blockIdx.x + 1]; t < end; ++t)"):
        _read_descriptors(code, transposes)
        for shape, (a, b) in sides.items():
            with code.block(f"if (tile.shape == {shape})"):
                _tile(code, a, b)
    return str(code)


def _resident_blocks(dtype: DType, threads: int, shape: TileShape) -> int:
    """Left to choose for itself, the compiler spills a few registers to fit one block more."""
    sums = shape.rows * shape.columns * dtype.itemsize // 4 // threads
    return max(REGISTERS // (threads * (sums + _OTHER_REGISTERS[dtype.kind])), 1)


def _read_descriptors(code: Source, transposes: Transposes) -> None:
    code.line("const Tile tile = tiles[t];", "const Product product = products[tile.product];")
    code.line("const int a_length = product.m - tile.top, b_length = product.n - tile.left, terms = product.k;")
    for name, along, start in (("a", int(transposes[0]), "top"), ("b", 1 - transposes[1], "left")):
        code.line(
            f"const Place {name}_place = {name}_places[tile.product];",
            f"const long long {name}_along = {name}_place.strides[{along}], "
            f"{name}_deeper = {name}_place.strides[{1 - along}];",
            f"const char* {name} = {name}_base + {name}_place.offset + tile.{start} * {name}_along;",
        )


def _tile(code: Source, a: _Side, b: _Side) -> None:
    code.line(
        f"Number *a_panels = panels, *b_panels = panels + {2 * a.depth * a.pitch};",
        f"Number sums[{a.share}][{b.share}] = {{}};",
        "#pragma unroll 1",
    )
    with code.block(f"for (int done = 0, side = 1; done < terms + {a.depth}; done += {a.depth}, side ^= 1)"):
        code.line("finish_copies();")
        with code.block("if (done < terms)"):
            for side in (a, b):
                _fetch_panel(code, side, a.threads * b.threads)
        with code.block("if (done > 0)"):
            _multiply_panels(code, a, b)
    _store(code, a, b)


def _fetch_panel(code: Source, side: _Side, threads: int) -> None:
    """Into the buffer that is not being multiplied. Neighbouring threads take neighbours in memory."""
    x, by_depth = side.name, side.is_depth_contiguous
    fast, slow, count, stride = ("k", "i", side.depth, "along") if by_depth else ("i", "k", side.length, "deeper")
    with code.block(""):
        code.line(
            f"int thread = afresh(threadIdx.x), {fast} = thread % {count}u, {slow} = thread / {count}u;",
            f"const char* from = {x} + i * {x}_along + (done + k) * {x}_deeper;",
        )
        with code.unrolled("n", side.length * side.depth // threads):
            code.line(
                f"start_copy(&{side.panel('(side ^ 1)', 'k', 'i')}, from, i < {x}_length && done + k < terms);",
                f"{slow} += {threads // count}, from += {threads // count} * {x}_{stride};",
            )


def _multiply_panels(code: Source, a: _Side, b: _Side) -> None:
    with code.unrolled("k", a.depth), code.unrolled("i", a.share), code.unrolled("j", b.share):
        code.line(
            f"Number left = {a.panel('side', 'k', a.position('y', 'i'))};",
            f"Number right = {b.panel('side', 'k', b.position('x', 'j'))};",
            "sums[i][j] = multiply_add(left, right, sums[i][j]);",
        )


def _store(code: Source, a: _Side, b: _Side) -> None:
    code.line(
        "const Tile tile = tiles[t];",
        "const Product product = products[tile.product];",
        "const long long corner = product.offset + (tile.top * product.n + tile.left) * sizeof(Number);",
        "const Number alpha = number(alpha_re, alpha_im), beta = number(beta_re, beta_im);",
    )
    with code.unrolled("i", a.share), code.unrolled("j", b.share):
        code.line(f"int row = {a.position('y', 'i')}, column = {b.position('x', 'j')};")
        with code.block("if (row < a_length && column < b_length)"):
            code.line(
                "long long at = row * product.n + column;",
                "Number total = is_scaled ? multiply_add(alpha, sums[i][j], Number{}) : sums[i][j];",
                "if (c_base) total = multiply_add(beta, ((const Number*)(c_base + corner))[at], total);",
                "((Number*)(out_base + corner))[at] = total;",
            )
