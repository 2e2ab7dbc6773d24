"""The errors that daskmap raises, and the limits past which it refuses work."""

LIMITS = {
    "operations in one program": 10_000,
    "indices in one operation": 128,
    "axes in one tensor": 64,
    "elements along one axis": 2**44,
    "elements in one tensor": 2**62,
    "elements in one tile": 2**40,
    "operations in one equation": 1_000,
    "operations in one stencil": 20_000,
    "cells in a stencil's radius": 64,
    "steps of one stencil": 2**40,
    "bytes of C source": 2**20,
    "runs of neighbours in a list of indices": 256,
    "matrices in one batch": 2**24,
    "rows or columns in a matrix of a batch": 2**30,
    "operations on one sparse tensor": 200,
    "characters in a line of a sparse file": 2**20,
    "devices": 16_384,
    "kernels in one run": 1_000_000,
}


class DaskmapError(Exception):
    """Base of daskmap's own errors. Bad shapes and subscripts raise `ValueError`, as in NumPy."""


class DoesNotFit(DaskmapError):
    """No plan stays within the memory of the devices, or the result is too large for the client."""

    def __init__(self, message: str, needed: int = 0, suggests_scratch: bool = False) -> None:
        super().__init__(message)
        self._needed = needed
        """A budget for each device that would do, if one is known."""
        self._suggests_scratch = suggests_scratch


class WorkerLost(DaskmapError):
    """What left the cluster with a worker cannot be made again, or a task keeps killing workers."""


class FormatError(DaskmapError):
    """Stored data is not in the format that it should be."""


class LimitExceeded(DaskmapError):
    """A program or machine is past one of the stated limits."""


def check_limit(what: str, count: int, remedy: str = "") -> None:
    if count > LIMITS[what]:
        raise LimitExceeded(f"{count:,} {what}; the limit is {LIMITS[what]:,}. {remedy}".rstrip())
