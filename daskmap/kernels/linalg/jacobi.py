"""One round of the block Jacobi method, which makes the rows of each pair of blocks orthogonal.

The matrix is scaled to a norm of about 1. The *coupling* of two rows is their inner product over the larger of their
norms: that is how much the matrix must change for them to be orthogonal.
"""

import math
from dataclasses import dataclass

import numpy as np

from daskmap.kernels.arithmetic import combine
from daskmap.kernels.arrays import namespace_of, on_gpu
from daskmap.kernels.linalg import tiles
from daskmap.kernels.linalg.whole import Lapack
from daskmap.kernels.transfer import to_device
from daskmap.kernels.transpose import contiguous_copy, copy
from daskmap.program.box import Box
from daskmap.program.op import Array, DType

_GRAM_LOSS = 8
"""The Gram matrix gives the rotation if its rounding leaves couplings of at most so many times the precision."""
_LEAST_COUPLING = 8
"""The same for a pair that needs no rotation. One that has just had one is at about half of this."""
_PATIENT_SWEEPS = 20


def _negligible_coupling(dtype: DType, sweep: int) -> float:
    """Return the coupling below which a pair is left as it is. It grows if rounding keeps the method from ending."""
    late_sweeps = max(sweep - _PATIENT_SWEEPS, 0)
    return _LEAST_COUPLING * float(np.finfo(dtype).eps) * (1 + late_sweeps / 4)


@dataclass(frozen=True, slots=True)
class RotatePairs:
    """Pairs each block with the one that follows it on a ring, and rotates each pair.

    It also gives each pair's largest coupling, over that which is negligible.

    The blocks stand in a line, and each round pairs other neighbours, as in odd-even transposition sort. A pair comes
    out sorted by the norms of its rows, against the order in which the last sweep left them. So a sweep reverses the
    line, and each block meets each other one. At each round the line also moves one place along the ring.
    """

    pairs: int

    def __call__(self, box: Box, firsts: Array, seconds: Array, round_number: Array) -> tuple[Array, Array]:
        sweep, round_in_sweep = divmod(int(round_number.item()), 2 * self.pairs)
        joins_the_ends = self.pairs - 1 - round_in_sweep // 2 if round_in_sweep % 2 == 0 else None
        _, height, length = firsts.shape
        rotated = tiles.empty((len(firsts), 2 * height, length), firsts)
        pair = tiles.empty(rotated.shape[1:], firsts)
        couplings = np.zeros(len(firsts), np.finfo(firsts.dtype).dtype)
        negligible = _negligible_coupling(firsts.dtype, sweep)
        for position, number in enumerate(box[0]):
            if number == joins_the_ends:
                _stack(firsts[position], seconds[position], rotated[position])
            else:
                _stack(firsts[position], seconds[position], pair)
                couplings[position] = _rotate(pair, rotated[position], negligible, ascends=sweep % 2 == 0) / negligible
        return rotated, to_device(couplings, on_gpu(firsts))


def _stack(first: Array, second: Array, pair: Array) -> None:
    copy(first, pair[: len(first)])
    copy(second, pair[len(first) :])


def _rotate(pair: Array, rotated: Array, negligible: float, ascends: bool) -> float:
    """Write the pair with orthogonal rows, and return the largest coupling that it had."""
    gram = tiles.gram(pair)
    sizes = abs(to_device(gram, gpu=False))
    norms = np.sqrt(sizes.diagonal())
    np.fill_diagonal(sizes, 0)
    coupling = float((sizes / np.maximum.outer(norms, norms).clip(negligible)).max())
    if coupling <= negligible or math.isnan(coupling):
        _stack(pair[len(pair) // 2 :], pair[: len(pair) // 2], rotated)
        return coupling
    if norms.max() ** 2 <= _GRAM_LOSS * norms[norms > negligible].min(initial=math.inf):
        _, ascending = Lapack("eigh")(gram)
    else:
        _, triangle = tiles.factor_reflectors(tiles.column_major_copy(tiles.adjoint(pair)))
        descending, _, _ = Lapack("svd")(tiles.adjoint(triangle))
        ascending = descending[:, ::-1]
    rotation = _nearer_unitary(contiguous_copy(ascending if ascends else ascending[:, ::-1]))
    tiles.multiply(tiles.adjoint(rotation), pair, rotated)
    return coupling


def _nearer_unitary(rotation: Array) -> Array:
    """Take a step of Newton and Schulz. LAPACK's small loss of orthogonality would add up over the rounds."""
    xp = namespace_of(rotation)
    shortfall = xp.eye(len(rotation), dtype=rotation.dtype)
    tiles.subtract_product(shortfall, tiles.adjoint(rotation), rotation)
    correction = tiles.product(rotation, shortfall / 2)
    return combine("add", rotation, correction)
