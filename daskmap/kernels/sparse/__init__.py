"""Sparse tensor times dense factors, after Ahmad, Cecka, Garland and Hall (TACO 2024). `tile.py` has the contract."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from daskmap.kernels.arrays import aligned_empty, namespace, on_gpu
from daskmap.kernels.codegen.cpu import is_affordable
from daskmap.kernels.sparse import cpu, cuda, unfolded
from daskmap.kernels.sparse.choice import GENERATED, Method
from daskmap.kernels.sparse.tile import Operand, Tile
from daskmap.kernels.transpose import as_contiguous, copy
from daskmap.program.box import Shape
from daskmap.program.op import Array, DType


def multiply(method: Method, tile: Tile, operands: Sequence[Operand], dtype: DType, out: Array | None = None) -> Array:
    """The operands have equal ranks. `out` is contiguous, and lies apart from them. Tables are trusted."""
    gpu = on_gpu(tile.ends)
    xp, shape = namespace(gpu), (len(tile.ends), *np.broadcast_shapes(*(each.array.shape[1:] for each in operands)))
    operands = [each._replace(array=as_contiguous(each.array, dtype)) for each in operands]
    if not (tile.entries and all(shape)):
        made = xp.zeros(shape, dtype)
    elif method is Method.UNFOLDED or dtype.char not in GENERATED or not is_affordable(gpu):
        made = unfolded.multiply(tile, operands, shape)
    else:
        out = aligned_empty(shape, dtype, gpu) if out is None else out
        merged = _merged([out.shape, *(each.array.shape for each in operands)])
        result, *arrays = (x.reshape(to) for x, to in zip((out, *(x for x, _ in operands)), merged, strict=True))
        for at in np.ndindex(result.shape[1:-2]):
            parts = [Operand(_at(array, at), each.positions) for array, each in zip(arrays, operands, strict=True)]
            (cuda if gpu else cpu).multiply(tile, parts, _at(result, at), method is Method.COORDINATE)
        return out
    if out is not None:
        copy(made, out)
    return made if out is None else out


def _merged(shapes: Sequence[Shape]) -> list[Shape]:
    """Neighbouring axes that the same arrays have become one. Two at least follow the rows."""
    columns = [column for column in list(zip(*shapes, strict=True))[1:] if column[0] > 1]
    runs = (list(run) for _, run in itertools.groupby(columns, lambda column: [n > 1 for n in column]))
    products = [[math.prod(extents) for extents in zip(*run, strict=True)] for run in runs]
    return [(shape[0], *[1] * (2 - len(products)), *(each[n] for each in products)) for n, shape in enumerate(shapes)]


def _at(array: Array, leading: Shape) -> Array:
    return array[(slice(None), *(n % extent for n, extent in zip(leading, array.shape[1:], strict=False)))]
