"""The errors and warnings that daskmap gives, and the limits past which it refuses work."""

import inspect
import warnings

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
    "trips of one loop": 2**40,
    "bytes of C source": 2**20,
    "matrices in one batch": 2**24,
    "rows or columns in a matrix of a batch": 2**30,
    "operations on one sparse tensor": 200,
    "characters in a line of a sparse file": 2**20,
    "permutations in one symmetry": 5040,
    "blocks in one symmetric tensor": 2**22,
    "devices": 16_384,
    "kernels in one run": 1_000_000,
}


class DaskmapError(Exception):
    """The base of daskmap's own errors.

    It is itself raised for a lost scheduler, and for a cluster that gets no workers or lacks the client's daskmap.
    Bad shapes and subscripts raise `ValueError`, as in NumPy.

    Examples
    --------
    >>> try:
    ...     dm.Plan.from_json("{}")
    ... except dm.DaskmapError as error:
    ...     print(type(error).__name__)
    FormatError
    """


class DoesNotFit(DaskmapError):
    """No plan stays within the memory of the devices, or the result is too large for the client.

    Planning raises it before any task runs. The message names the step, the largest tensor, and a budget that would do.

    Examples
    --------
    >>> a = dm.symbol((4000, 4000))
    >>> dm.plan(a @ a, machine=dm.Machine(1, 1), memory="20 MiB")
    Traceback (most recent call last):
    daskmap.errors.DoesNotFit: step 1 (ik,kj->ij) needs ... the budget is 20.0 MiB...
    """

    def __init__(self, message: str, needed: int = 0, suggests_scratch: bool = False) -> None:
        super().__init__(message)
        self._needed = needed
        """A budget for each device that would do, or 0 if none is known."""
        self._suggests_scratch = suggests_scratch


class WorkerLost(DaskmapError):
    """Tiles that left the cluster with a worker cannot be made again, or a task keeps killing workers.

    Most losses raise nothing: daskmap makes the tiles again from their lineage. It cannot if an input has changed
    since, or if the lineage has grown too long and was cut. A checkpoint guards against both.

    Examples
    --------
    >>> x = dm.ones(3).persist(checkpoint="state.zarr")
    >>> try:
    ...     total = x.sum().compute()
    ... except dm.WorkerLost:
    ...     total = dm.load("state.zarr").sum().compute()
    >>> total
    np.float64(3.0)
    """


class FormatError(DaskmapError):
    """A file, a saved plan or a calibration is damaged, of another format, or of a later version.

    It is also raised for C source that is not a stencil.

    Examples
    --------
    >>> dm.Plan.from_json('{"format": "something else"}')
    Traceback (most recent call last):
    daskmap.errors.FormatError: not a daskmap plan...
    """


class LimitExceeded(DaskmapError):
    """A program or a machine is past one of the limits on sizes, which `daskmap.errors.LIMITS` lists.

    Examples
    --------
    >>> dm.Machine(nodes=4096, devices_per_node=8)
    Traceback (most recent call last):
    daskmap.errors.LimitExceeded: 32,768 devices; the limit is 16,384.
    """


def check_limit(what: str, count: int, remedy: str = "") -> None:
    """Raise `LimitExceeded` if the count is past `LIMITS[what]`. The message ends with the remedy."""
    if count > LIMITS[what]:
        raise LimitExceeded(f"{count:,} {what}; the limit is {LIMITS[what]:,}. {remedy}".rstrip())


def warn_user(message: str) -> None:
    """Give a `UserWarning` at the line of the first caller outside daskmap."""
    frame = inspect.currentframe()
    level = 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] == "daskmap":
        frame = frame.f_back
        level += 1
    warnings.warn(message, UserWarning, stacklevel=level)
