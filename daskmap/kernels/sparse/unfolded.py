"""The tensor unfolded to a CSR matrix with a row for each group, for SciPy or cuSPARSE. It takes any dtype."""

import functools
import importlib
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from daskmap.kernels.arithmetic import combine
from daskmap.kernels.arrays import namespace, on_gpu
from daskmap.kernels.sparse.tile import MAX_TERM_ELEMENTS, Operand, SparseTile
from daskmap.kernels.transfer import to_device
from daskmap.kernels.transpose import as_contiguous
from daskmap.program.box import Shape
from daskmap.program.op import Array

_CUSPARSE_DTYPES = "fdFD"
"""cuSPARSE has no integers."""


def multiply(tile: SparseTile, operands: Sequence[Operand], shape: Shape) -> Array:
    """Return the product, which has that shape.

    The operands are contiguous and have one dtype, and all but the first have positions.
    """
    values, *factors = operands
    gpu = on_gpu(values.array)
    dtype = values.array.dtype
    if gpu and dtype.char not in _CUSPARSE_DTYPES:
        return to_device(_multiply_on_host(tile, operands, shape), gpu=True)

    xp = namespace(gpu)
    offsets = xp.zeros(len(tile.ends) + 1, tile.ends.dtype)
    offsets[1:] = tile.ends - tile.first_entry
    is_one_number_per_entry = values.positions is None and values.array.size == tile.entries
    if len(factors) != 1 or not is_one_number_per_entry:
        return _multiply_in_blocks(to_device(offsets, gpu=False), operands, xp.zeros(shape, dtype))
    factor, columns = factors[0]
    matrix = _csr_matrix(values.array.reshape(-1), columns, offsets, len(factor))
    product = matrix @ factor.reshape(len(factor), -1)
    return as_contiguous(product).reshape(shape)


def _csr_matrix(values: Array, columns: Array, offsets: Array, width: int) -> Any:
    """Return a CSR matrix of SciPy or of CuPy, whichever has the values."""
    library = importlib.import_module("cupyx.scipy.sparse" if on_gpu(values) else "scipy.sparse")
    return library.csr_matrix((values, columns, offsets), shape=(len(offsets) - 1, width))


def _multiply_on_host(tile: SparseTile, operands: Sequence[Operand], shape: Shape) -> Array:
    host_operands = []
    for array, positions in operands:
        host_array = to_device(array, gpu=False)
        host_positions = None if positions is None else to_device(positions, gpu=False)
        host_operands.append(Operand(host_array, host_positions))
    ends = to_device(tile.ends, gpu=False)
    host_tile = SparseTile(tile.entries, ends, rows=None, first_row=0, has_empty=True)
    return multiply(host_tile, host_operands, shape)


def _multiply_in_blocks(offsets: Array, operands: Sequence[Operand], out: Array) -> Array:
    """Add to `out` a product that is not a matrix times one factor. `offsets` lie on the host.

    The terms of a block of entries are computed in full, and a sparse matrix of ones sums those of each group.
    """
    gpu = on_gpu(out)
    xp = namespace(gpu)
    row_shape = out.shape[1:]
    # A block has at most `length` entries, and at most `length` groups.
    length = max(MAX_TERM_ELEMENTS[gpu] // math.prod(row_shape), 1)
    entries = offsets[-1]
    edges = np.union1d(np.r_[0:entries:length, entries], offsets[::length]).tolist()
    for start, stop in itertools.pairwise(edges):
        count = stop - start
        first_group = int(np.searchsorted(offsets, start, "right")) - 1
        end_group = int(np.searchsorted(offsets, stop))
        rows = (_gather_rows(each, start, stop) for each in operands)
        terms = functools.reduce(functools.partial(combine, "multiply"), rows)

        block_offsets = offsets[first_group : end_group + 1].clip(start, stop) - start
        block_offsets = to_device(block_offsets.astype(np.int32), gpu)
        ones = xp.ones(count, out.dtype)
        adder = _csr_matrix(ones, xp.arange(count, dtype=np.int32), block_offsets, count)
        sums = (adder @ terms.reshape(count, -1)).reshape(end_group - first_group, *row_shape)
        totals = out[first_group:end_group]
        combine("add", totals, sums, out=totals)
    return out


def _gather_rows(operand: Operand, start: int, stop: int) -> Array:
    """Return the operand's row for each of the entries in that range."""
    array, positions = operand
    return array[start:stop] if positions is None else array[positions[start:stop]]
