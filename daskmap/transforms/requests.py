"""Shares out a device's memory to the requests that it has in flight to remote storage."""

from dataclasses import replace

from daskmap.program.program import Program, Variable
from daskmap.program.values import Storage

_MAX_BYTES = 256 << 20
_BUDGET_SHARE = 1 / 4
"""The requests beyond the first take no more than either of these."""


def fit_requests(storage: Storage, budget: int) -> Storage:
    """Return the storage with as many of its requests as suit a device with this budget."""
    if storage.requests == 1:
        return storage
    further = int(min(_MAX_BYTES, _BUDGET_SHARE * budget)) // storage.workspace
    return replace(storage, requests=min(storage.requests, 1 + further))


def limit_requests(program: Program, budget: int) -> Program:
    """Fit the requests of each input to the budget. A budget of 0 leaves one at a time, which takes least memory."""

    def limit(variable: Variable) -> Variable:
        if variable.storage is None or variable.storage.requests == 1:
            return variable
        return replace(variable, storage=fit_requests(variable.storage, budget))

    return replace(program, tensors=tuple(map(limit, program.tensors)))
