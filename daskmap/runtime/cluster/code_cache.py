"""Spares a repeated run the work of sending its code again."""

import weakref
from typing import Any

from distributed import Client, Future
from distributed.protocol.pickle import dumps

from daskmap.compiler.executable import DeviceCode, DeviceKernels
from daskmap.lowering.instructions import InstructionList
from daskmap.runtime.cluster.workers.device_task import PickledCode

_pickled_lists: weakref.WeakKeyDictionary[InstructionList, bytes] = weakref.WeakKeyDictionary()
"""An instruction list lasts as long as its plan is cached, whereas each `compute` brings kernels of its own."""
_on_workers: weakref.WeakKeyDictionary[DeviceKernels, tuple[str, Future[Any]]] = weakref.WeakKeyDictionary()
"""The id of the worker that keeps some code as Dask's data, and its future. Both last as long as the Executable."""


def pickle_code(code: DeviceCode) -> PickledCode:
    if code.instructions not in _pickled_lists:
        _pickled_lists[code.instructions] = dumps(code.instructions)
    return PickledCode(_pickled_lists[code.instructions], dumps(code.kernels))


def find_on_worker(client: Client, worker_id: str, code: DeviceCode) -> Future[Any] | None:
    """Return the future under which that worker has this code, if it does."""
    holder, future = _on_workers.get(code.kernels, (None, None))
    is_there = future is not None and holder == worker_id and future.client is client and future.status == "finished"
    return future if is_there else None


def remember_on_worker(worker_id: str, code: DeviceCode, future: Future[Any]) -> None:
    """Note that the worker will have the code once the future has finished."""
    _on_workers[code.kernels] = worker_id, future
