"""Sparse tensor times dense factors, after Ahmad, Cecka, Garland and Hall (TACO 2024). `tile.py` has the contract.

All three kernels keep only the fibres that are not empty, and `choice.py` picks among them.

- Hierarchical: walks the fibres of the sorted tensor, with the other axes as one nested row index, and writes each row
  once. On a GPU, a team of threads takes each fibre.
- Coordinate: walks the nonzeros without branching; each carries the number of its fibre.
- Unfolded: a CSR matrix for SciPy or cuSPARSE. It also takes the other dtypes, and small products in a lazy program.

The first two are generated for float32 and float64. On a CPU they use as many threads as BLAS is allowed.
"""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from daskmap.kernels.arrays import aligned_empty, namespace, on_gpu
from daskmap.kernels.codegen.cpu import can_generate
from daskmap.kernels.sparse import cpu, cuda, unfolded
from daskmap.kernels.sparse.choice import GENERATED_DTYPES, Method
from daskmap.kernels.sparse.tile import Operand, SparseTile
from daskmap.kernels.transpose import as_contiguous, copy
from daskmap.program.box import Shape
from daskmap.program.op import Array, DType


def multiply(
    method: Method, tile: SparseTile, operands: Sequence[Operand], dtype: DType, out: Array | None = None
) -> Array:
    """Return, for each group of the tile, the sum over its entries of the product of the operands' rows.

    The operands have equal ranks. `out` is contiguous, and overlaps none of them. The tables are not checked.
    """
    gpu = on_gpu(tile.ends)
    row_shape = np.broadcast_shapes(*(each.array.shape[1:] for each in operands))
    shape = (len(tile.ends), *row_shape)
    operands = [each._replace(array=as_contiguous(each.array, dtype)) for each in operands]
    if not (tile.entries and all(shape)):
        result = namespace(gpu).zeros(shape, dtype)
    elif method is Method.UNFOLDED or dtype.char not in GENERATED_DTYPES or not can_generate(gpu):
        result = unfolded.multiply(tile, operands, shape)
    else:
        if out is None:
            out = aligned_empty(shape, dtype, gpu)
        _run_generated(tile, operands, out, is_coordinate=method is Method.COORDINATE)
        return out
    if out is None:
        return result
    copy(result, out)
    return out


def _run_generated(tile: SparseTile, operands: Sequence[Operand], out: Array, is_coordinate: bool) -> None:
    """Call a generated kernel. It takes two dense axes, so it is called for each position along any others."""
    kernel = cuda.multiply if on_gpu(tile.ends) else cpu.multiply
    out_shape, *operand_shapes = _merge_axes([out.shape, *(each.array.shape for each in operands)])
    out = out.reshape(out_shape)
    shaped = zip(operands, operand_shapes, strict=True)
    operands = [Operand(array.reshape(shape), positions) for (array, positions), shape in shaped]
    for index in np.ndindex(out.shape[1:-2]):
        parts = [Operand(_select(array, index), positions) for array, positions in operands]
        kernel(tile, parts, _select(out, index), is_coordinate)


def _merge_axes(shapes: Sequence[Shape]) -> list[Shape]:
    """Merge neighbouring dense axes along which the same arrays are broadcast. The first shape is the result's.

    Each new shape has the rows and two axes at least.
    """
    # Each axis is given by its extent in each of the arrays.
    _, *dense_axes = zip(*shapes, strict=True)
    long_axes = [extents for extents in dense_axes if extents[0] > 1]
    merged = []
    for _, run in itertools.groupby(long_axes, key=lambda extents: [n > 1 for n in extents]):
        merged.append([math.prod(extents) for extents in zip(*run, strict=True)])
    filler = [1] * (2 - len(merged))
    return [(shape[0], *filler, *(extents[n] for extents in merged)) for n, shape in enumerate(shapes)]


def _select(array: Array, index: Shape) -> Array:
    """Return all rows, at that index along the first dense axes. An axis of extent 1 is broadcast."""
    key = [n % extent for n, extent in zip(index, array.shape[1:], strict=False)]
    return array[(slice(None), *key)]
