"""Generates batch-reduce GEMM as CUDA C.

Each block of threads makes a square of the result, from panels of A and B that pass through shared memory. Each
thread makes `span` × `span` elements of that square.
"""

import math
from functools import lru_cache

from daskmap.kernels.brgemm.product import OperandLayout, Product
from daskmap.kernels.codegen.cuda import THREADS, CudaSource, Launch, c_function, c_type, element
from daskmap.kernels.codegen.functions import expand
from daskmap.kernels.loops.nest import scalars_of
from daskmap.program.expr import Expr, cast, operand
from daskmap.program.op import DType

_SIDE = math.isqrt(THREADS)
"""The threads along each side of a block."""
_DEPTH = 16
"""The terms of each sum that one pair of panels holds."""
_ENOUGH_BLOCKS = 128
"""This many put about one block on each multiprocessor."""


@lru_cache(maxsize=1024)
def plan_launch(product: Product) -> Launch:
    """Return the product's kernel and grid, at the largest span that leaves enough blocks to fill the GPU."""
    span = next((span for span in (4, 2) if _count_blocks(product, span) >= _ENOUGH_BLOCKS), 1)
    return Launch(source(product, span), (_count_blocks(product, span),))


def _count_blocks(product: Product, span: int) -> int:
    side = span * _SIDE
    return -(-product.m // side) * -(-product.n // side)


def source(product: Product, span: int) -> str:
    """Return the CUDA C of the product's kernel."""
    code = CudaSource()
    scalars = _declare_parameters(code, product)
    real = c_type(product.dtype)
    side = span * _SIDE
    across = -(-product.n // side)
    code.line(
        f"__shared__ {real} a_panel[{_DEPTH}][{side + 1}], b_panel[{_DEPTH}][{side}];",
        f"long long top = blockIdx.x / {across} * {side}LL, left = blockIdx.x % {across} * {side}LL;",
        f"int y = threadIdx.x / {_SIDE}, x = threadIdx.x % {_SIDE};",
        f"{real} total[{span}][{span}] = {{}};",
    )
    with code.block("for (long long number = 0; number < count; ++number)"):
        code.let("char*", _block_address("a", product.a), "a_block")
        code.let("char*", _block_address("b", product.b), "b_block")
        with code.block(f"for (long long depth = 0; depth < {product.k}; depth += {_DEPTH})"):
            _load_panels(code, product, span)
            code.line("__syncthreads();")
            _multiply_panels(code, product, span)
            code.line("__syncthreads();")
    with code.unrolled("n", span * span):
        code.line(f"long long i = top + y + n / {span} * {_SIDE}, j = left + x + n % {span} * {_SIDE};")
        with code.block(f"if (i < {product.m} && j < {product.n})"):
            total = f"total[n / {span}][n % {span}]"
            _finish_element(code, product, scalars | {product.total: total})
    return str(code)


def _declare_parameters(code: CudaSource, product: Product) -> dict[Expr, str]:
    """Declare the slots, which `Product` lists. Returns the name of each scalar."""
    code.parameter("long long", "count")
    for name, layout in (("a", product.a), ("b", product.b)):
        code.parameter("char*", name)
        code.parameter("long long*" if layout.is_listed else "long long", f"{name}_step")
    for number in range(len(product.tiles)):
        code.parameter("char*", f"tile{number}")
    scalars = scalars_of([product.store])
    return {node: code.parameter(c_type(node.dtype), f"scalar{node.value}") for node in scalars}


def _block_address(name: str, layout: OperandLayout) -> str:
    return f"{name} + {name}_step[number]" if layout.is_listed else f"{name} + {name}_step * number"


def _load_panels(code: CudaSource, product: Product, span: int) -> None:
    """Copy the next panels of A and B into shared memory, in the product's dtype and with zeros past the edges."""

    def load_panel(dtype: DType, indices: str, is_inside: str, pointer: str, target: str) -> None:
        with code.block(f"for (int n = 0; n < {span * _SIDE}; n += {_SIDE})"):
            code.line(f"long long {indices};")
            loaded = code.let(c_type(dtype), f"{is_inside} && k < {product.k} ? {element(pointer, dtype)} : 0")
            leaf = operand(0, dtype)
            (converted,) = expand(cast(leaf, product.dtype))
            names = code.evaluate(converted, given={leaf: loaded})
            code.line(f"{target} = {names[converted]};")

    a = product.a
    load_panel(
        a.dtype,
        indices="i = top + y + n, k = depth + x",
        is_inside=f"i < {product.m}",
        pointer=f"a_block + i * {a.row_stride} + k * {a.column_stride}",
        target="a_panel[x][y + n]",
    )
    b = product.b
    b_row = f"k / 2 * {b.row_stride} + k % 2 * 2" if product.is_vnni else f"k * {b.row_stride}"
    load_panel(
        b.dtype,
        indices="j = left + x + n, k = depth + y",
        is_inside=f"j < {product.n}",
        pointer=f"b_block + {b_row} + j * {b.column_stride}",
        target="b_panel[y][x + n]",
    )


def _multiply_panels(code: CudaSource, product: Product, span: int) -> None:
    with code.unrolled("k", _DEPTH), code.unrolled("n", span * span):
        factors = f"a_panel[k][y + i * {_SIDE}], b_panel[k][x + j * {_SIDE}]"
        code.line(
            f"int i = n / {span}, j = n % {span};",
            f"total[i][j] = {c_function('fma', product.dtype)}({factors}, total[i][j]);",
        )


def _finish_element(code: CudaSource, product: Product, given: dict[Expr, str]) -> None:
    """Apply the epilogue to the sum at row i and column j, and store the result."""

    def element_of(node: Expr, _: object = None) -> str:
        row_stride, column_stride = product.tiles[node.value]
        return element(f"tile{node.value} + i * {row_stride} + j * {column_stride}", node.dtype)

    (store,) = expand(product.store)
    (formula,) = store.args
    names = code.evaluate(formula, given=given, read=element_of)
    code.line(f"{element_of(store)} = {names[formula]};")
