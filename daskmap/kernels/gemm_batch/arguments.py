"""Holds the arguments that change from one call of a batch's kernel to the next, and packs them into slots."""

import struct
from typing import Any, NamedTuple

from daskmap.kernels.arrays import address
from daskmap.program.op import Array

_SLOTS = struct.Struct("7q4d")


class Locations(NamedTuple):
    """Where the matrices of one operand lie. They have the results' dtype, and contiguous rows or columns."""

    base: int
    places: Array
    """A table on their device, with each one's offset from the base, row stride and column stride, in bytes."""
    owner: object
    """An object that keeps their memory alive."""


class Scaling(NamedTuple):
    """The other terms of `alpha · a @ b + beta · c`."""

    alpha: Any = 1
    beta: Any = 0
    c: Array | None = None
    """The matrices to add, end to end in a contiguous array of the results' dtype."""


def operand_slots(a: Locations, b: Locations, scaling: Scaling, out: Array) -> bytes:
    """Return the last slots of a kernel, which are the same on a CPU and on a GPU."""
    alpha, beta, c = scaling
    c_address = 0 if c is None else address(c)
    is_scaled = bool(c is not None or alpha != 1)
    return _SLOTS.pack(
        a.base, address(a.places), b.base, address(b.places), c_address, address(out), is_scaled,
        alpha.real, alpha.imag, beta.real, beta.imag,
    )  # fmt: skip
