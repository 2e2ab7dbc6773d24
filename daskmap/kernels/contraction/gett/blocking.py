"""Chooses the cache blocks of a product, and how each operand is packed.

The blocks of terms depend only on the product, so each sum is rounded alike whatever the number of threads.
"""

from typing import NamedTuple

from daskmap.kernels.arrays import CACHE_LINE
from daskmap.kernels.contraction.gett.indices import SPLIT, Axes, Product, extent_of, merge
from daskmap.kernels.contraction.gett.microkernel import RegisterBlock
from daskmap.kernels.contraction.gett.nest import Blocking
from daskmap.kernels.contraction.gett.packing import Contiguity

TERM_BYTES = 2048
"""The most bytes of one row or column in a block. A strip of rows then fits in the first cache."""
COLUMN_BLOCK_VECTORS = 8192
"""The size of a packed block of columns, which stays in the second cache: 512 KiB with AVX-512, half with AVX2."""
ROW_BLOCK_BYTES = 3 << 19
"""The size of a packed block of rows. All the columns are packed again for each."""
CHUNK_BYTES = 1 << 14
"""So much of A is packed at a time, and used while it is in the first cache."""
CHUNK_RUN_BYTES = 256
"""If A is contiguous along its rows, a chunk has enough of them to read this much at each place."""
MAX_IN_PLACE_BLOCKS = 3
"""If the columns fill at most so many register blocks, A is read too few times to repay packing it."""
MAX_TABLE = 4096
"""The most rows or columns of a block, which bounds the tables of offsets."""


class Packing(NamedTuple):
    """How an operand is read. `step` is that of `Contiguity`."""

    contiguity: Contiguity
    step: int = 1


def choose_packing(lanes: Axes, terms: Axes, tensor: int) -> Packing:
    """Return how to pack a tensor. `lanes` are its rows or its columns."""
    lanes = merge(lanes, [tensor])
    terms = merge(terms, [tensor])
    if lanes and lanes[0].strides[tensor] == 1:
        return Packing(Contiguity.LANES)
    if terms and terms[0].strides[tensor] == 1:
        return Packing(Contiguity.TERMS)
    if _is_second_contiguous(terms, tensor):
        return Packing(Contiguity.SPACED_TERMS, step=terms[0].extent)
    if _is_second_contiguous(lanes, tensor) and lanes[0].extent == SPLIT:
        return Packing(Contiguity.STRIPS, step=SPLIT)
    return Packing(Contiguity.NONE)


def _is_second_contiguous(axes: Axes, tensor: int) -> bool:
    """Return whether the tensor is contiguous along the second axis, and a block goes some way along that."""
    return len(axes) > 1 and axes[1].strides[tensor] == 1 and axes[0].extent < 2 * SPLIT


def choose_blocking(product: Product, block: RegisterBlock, itemsize: int, a: Packing, b: Packing) -> Blocking:
    """Return blocks that fit the caches, and cut each side into parts as even as can be."""
    all_rows = extent_of(product.rows)
    all_columns = extent_of(product.columns)
    all_terms = extent_of(product.terms)
    terms = min(_even_part(all_terms, TERM_BYTES // itemsize, multiple=SPLIT), all_terms)
    row_bytes = terms * itemsize

    max_columns = min(max(COLUMN_BLOCK_VECTORS // terms, 1) * block.lanes, MAX_TABLE)
    columns = _even_part(all_columns, max_columns, multiple=block.columns)
    packs_rows = all_columns > MAX_IN_PLACE_BLOCKS * block.columns
    keeps_rows = packs_rows and columns < all_columns

    chunk_rows = min(CHUNK_BYTES // row_bytes, MAX_TABLE)
    if a.contiguity is Contiguity.LANES:
        chunk_rows = max(chunk_rows, CHUNK_RUN_BYTES // itemsize)
    chunk_rows = _even_part(all_rows, max(chunk_rows, 1), multiple=block.rows)
    max_rows = min(ROW_BLOCK_BYTES // row_bytes, MAX_TABLE) if keeps_rows else MAX_TABLE
    rows = _even_part(all_rows, max(max_rows, 1), multiple=chunk_rows)

    # The extra line keeps the strips from falling on the same sets of the cache.
    return Blocking(
        rows=rows,
        columns=columns,
        terms=terms,
        chunk_rows=chunk_rows,
        packs_rows=int(packs_rows),
        keeps_rows=int(keeps_rows),
        a_step=a.step,
        b_step=b.step,
        a_strip_bytes=block.rows * row_bytes + CACHE_LINE,
        b_strip_bytes=block.lanes * row_bytes + CACHE_LINE,
    )


def _even_part(extent: int, max_size: int, multiple: int) -> int:
    """Return the size of even parts of at most `max_size`, rounded up to a multiple."""
    parts = -(-extent // max_size)
    size = -(-extent // parts)
    return -(-size // multiple) * multiple
