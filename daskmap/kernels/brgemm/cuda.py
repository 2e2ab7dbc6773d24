"""Batch-reduce GEMM as CUDA C. A block of threads makes a square of the result, from panels in shared memory."""

import math
from functools import lru_cache

from daskmap.kernels.brgemm.product import Factor, Product
from daskmap.kernels.codegen.cuda import THREADS, Launch, Source, c_function, c_type, element
from daskmap.kernels.codegen.functions import expanded
from daskmap.kernels.loops.nest import scalars_of
from daskmap.program.expr import Expr, cast, operand

_SIDE = math.isqrt(THREADS)
_DEPTH = 16
_ENOUGH_BLOCKS = 128
"""For about one on each multiprocessor."""


def _blocks(product: Product, span: int) -> int:
    return -(-product.m // (span * _SIDE)) * -(-product.n // (span * _SIDE))


@lru_cache(maxsize=1024)
def launch(product: Product) -> Launch:
    span = next((span for span in (4, 2) if _blocks(product, span) >= _ENOUGH_BLOCKS), 1)
    return Launch(source(product, span), (_blocks(product, span),))


def source(product: Product, span: int) -> str:
    """Each thread makes span × span elements."""
    code, side, real = Source(), span * _SIDE, c_type(product.dtype)
    code.parameter("long long", "count")
    for name, factor in (("a", product.a), ("b", product.b)):
        code.parameter("char*", name)
        code.parameter("long long*" if factor.is_listed else "long long", f"{name}_step")
    for number in range(len(product.tiles)):
        code.parameter("char*", f"tile{number}")
    scalars = {n: code.parameter(c_type(n.dtype), f"scalar{n.value}") for n in scalars_of([product.store])}

    across = -(-product.n // side)
    code.line(
        f"__shared__ {real} a_panel[{_DEPTH}][{side + 1}], b_panel[{_DEPTH}][{side}];",
        f"long long top = blockIdx.x / {across} * {side}LL, left = blockIdx.x % {across} * {side}LL;",
        f"int y = threadIdx.x / {_SIDE}, x = threadIdx.x % {_SIDE};",
        f"{real} total[{span}][{span}] = {{}};",
    )
    with code.block("for (long long number = 0; number < count; ++number)"):
        code.let("char*", _block_of("a", product.a), "a_block")
        code.let("char*", _block_of("b", product.b), "b_block")
        with code.block(f"for (long long depth = 0; depth < {product.k}; depth += {_DEPTH})"):
            _load_panels(code, product, span)
            code.line("__syncthreads();")
            _multiply_panels(code, product, span)
            code.line("__syncthreads();")
    with code.unrolled("n", span * span):
        code.line(f"long long i = top + y + n / {span} * {_SIDE}, j = left + x + n % {span} * {_SIDE};")
        with code.block(f"if (i < {product.m} && j < {product.n})"):
            _epilogue(code, product, scalars | {product.total: f"total[n / {span}][n % {span}]"})
    return str(code)


def _block_of(name: str, factor: Factor) -> str:
    return f"{name} + {name}_step[number]" if factor.is_listed else f"{name} + {name}_step * number"


def _load_panels(code: Source, product: Product, span: int) -> None:
    a, b = product.a, product.b
    b_row = f"k / 2 * {b.row_stride} + k % 2 * 2" if product.is_vnni else f"k * {b.row_stride}"
    sides = [
        (a, "a_panel[x][y + n]", "i = top + y + n, k = depth + x", f"i < {product.m}"),
        (b, "b_panel[y][x + n]", "j = left + x + n, k = depth + y", f"j < {product.n}"),
    ]
    places = [f"a_block + i * {a.row_stride} + k * {a.column_stride}", f"b_block + {b_row} + j * {b.column_stride}"]
    for (factor, target, position, is_inside), place in zip(sides, places, strict=True):
        with code.block(f"for (int n = 0; n < {span * _SIDE}; n += {_SIDE})"):
            code.line(f"long long {position};")
            leaf = operand(0, factor.dtype)
            read = code.let(c_type(leaf.dtype), f"{is_inside} && k < {product.k} ? {element(place, leaf.dtype)} : 0")
            (widened,) = expanded(cast(leaf, product.dtype))
            code.line(f"{target} = {code.evaluate(widened, given={leaf: read})[widened]};")


def _multiply_panels(code: Source, product: Product, span: int) -> None:
    with code.unrolled("k", _DEPTH), code.unrolled("n", span * span):
        factors = f"a_panel[k][y + i * {_SIDE}], b_panel[k][x + j * {_SIDE}]"
        code.line(
            f"int i = n / {span}, j = n % {span};",
            f"total[i][j] = {c_function('fma', product.dtype)}({factors}, total[i][j]);",
        )


def _epilogue(code: Source, product: Product, given: dict[Expr, str]) -> None:
    def place(node: Expr, _: object = None) -> str:
        row_stride, column_stride = product.tiles[node.value]
        return element(f"tile{node.value} + i * {row_stride} + j * {column_stride}", node.dtype)

    (store,) = expanded(product.store)
    code.line(f"{place(store)} = {code.evaluate(*store.args, given=given, read=place)[store.args[0]]};")
