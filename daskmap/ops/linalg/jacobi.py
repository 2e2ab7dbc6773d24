"""One round of the block Jacobi method."""

import numpy as np

from daskmap.kernels.linalg.jacobi import RotatePairs
from daskmap.ops.linalg.steps import StepBuilder, conjugate_copies
from daskmap.program.op import Role
from daskmap.program.spans import Affine, Cyclic
from daskmap.program.values import View

_ROTATION_WORK = 6
"""The multiply-adds of a GEMM that take as long as finding a rotation, for each cube of its side."""
_ROTATION_SQUARES = 8
"""The arrays of a rotation's size that finding it takes."""


def rotate_pairs(ring: View, round_number: View) -> list[View]:
    """Return the next ring of pairs, and the coupling that each had. A ring's axes count pairs, rows and columns."""
    pairs, rows, length = ring.shape
    step = StepBuilder("rotate pairs", ring.dtype)
    pair = step.index(pairs, Role.PARALLEL)
    half = step.index(rows // 2)
    column = step.index(length)
    step.read(ring, pair, Affine(half, rows // 2), column)
    step.read(ring, Cyclic(pair, pairs - 1, pairs), half, column)
    step.read(round_number)
    copies = 2 + conjugate_copies(ring.dtype) + _ROTATION_SQUARES * rows / length
    step.write(pair, step.index(rows), column, copies=copies)
    step.write(pair, dtype=np.finfo(ring.dtype).dtype)
    return step.finish(RotatePairs(pairs), multiply_adds=pairs * rows**2 * (1.5 * length + _ROTATION_WORK * rows))
