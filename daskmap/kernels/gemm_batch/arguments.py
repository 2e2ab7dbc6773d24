"""What changes from one call of a batch's kernel to the next."""

import struct
from typing import Any, NamedTuple

from daskmap.kernels.arrays import address
from daskmap.program.op import Array

_SLOTS = struct.Struct("7q4d")


class Located(NamedTuple):
    """Matrices in the results' dtype. Each has contiguous rows or contiguous columns."""

    base: int
    places: Array
    """On their device: for each, its offset from the base and its two strides, in bytes."""
    owner: object
    """Keeps them alive."""


class Scaling(NamedTuple):
    alpha: Any = 1
    beta: Any = 0
    c: Array | None = None
    """Flat and contiguous, in the results' dtype."""


def operand_slots(a: Located, b: Located, scaling: Scaling, out: Array) -> bytes:
    alpha, beta, c = scaling
    return _SLOTS.pack(
        a.base, address(a.places), b.base, address(b.places), 0 if c is None else address(c), address(out),
        bool(c is not None or alpha != 1), alpha.real, alpha.imag, beta.real, beta.imag,
    )  # fmt: skip
