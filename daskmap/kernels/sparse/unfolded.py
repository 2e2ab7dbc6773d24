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
from daskmap.kernels.sparse.tile import BLOCK, Operand, Tile
from daskmap.kernels.transfer import to_device
from daskmap.kernels.transpose import as_contiguous
from daskmap.program.box import Shape
from daskmap.program.op import Array


def _matrix(values: Array, columns: Array, offsets: Array, width: int) -> Any:
    library = importlib.import_module("cupyx.scipy.sparse" if on_gpu(values) else "scipy.sparse")
    return library.csr_matrix((values, columns, offsets), shape=(len(offsets) - 1, width))


def multiply(tile: Tile, operands: Sequence[Operand], shape: Shape) -> Array:
    values, *factors = operands
    gpu, dtype = on_gpu(values.array), values.array.dtype
    if gpu and dtype.char not in "fdFD":  # cuSPARSE has no integers.
        there = [Operand(*(each if each is None else to_device(each, gpu=False) for each in pair)) for pair in operands]
        return to_device(
            multiply(Tile(tile.entries, to_device(tile.ends, gpu=False), None, 0, True), there, shape), gpu=True
        )
    xp = namespace(gpu)
    offsets = xp.zeros(len(tile.ends) + 1, tile.ends.dtype)
    offsets[1:] = tile.ends - tile.first_entry
    if len(factors) != 1 or values.positions is not None or values.array.size != tile.entries:
        return _in_blocks(to_device(offsets, gpu=False), operands, xp.zeros(shape, dtype))
    ((factor, columns),) = factors
    product = _matrix(values.array.reshape(-1), columns, offsets, len(factor)) @ factor.reshape(len(factor), -1)
    return as_contiguous(product).reshape(shape)


def _in_blocks(offsets: Array, operands: Sequence[Operand], out: Array) -> Array:
    """Any other product: its terms are spelt out, and a matrix of ones sums them."""
    gpu = on_gpu(out)
    xp, length = namespace(gpu), max(BLOCK[gpu] // math.prod(out.shape[1:]), 1)
    edges = np.union1d(np.r_[0 : offsets[-1] : length, offsets[-1]], offsets[::length]).tolist()
    for start, stop in itertools.pairwise(edges):
        first, last = int(np.searchsorted(offsets, start, "right")) - 1, int(np.searchsorted(offsets, stop))
        rows = (array[start:stop] if at is None else array[at[start:stop]] for array, at in operands)
        terms, count = functools.reduce(functools.partial(combine, "multiply"), rows), stop - start
        own = to_device((offsets[first : last + 1].clip(start, stop) - start).astype(np.int32), gpu)
        adder = _matrix(xp.ones(count, out.dtype), xp.arange(count, dtype=np.int32), own, count)
        sums = (adder @ terms.reshape(count, -1)).reshape(last - first, *out.shape[1:])
        combine("add", out[first:last], sums, out=out[first:last])
    return out
