"""What each kind of task does when it runs. This process and the workers run the same code."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

from daskmap.kernels.arrays import finish_work, moved, on_gpu
from daskmap.kernels.assembly import Assembly
from daskmap.lowering.graph import Compute, Pick, Task
from daskmap.program.box import Box
from daskmap.program.op import Array
from daskmap.program.program import Program
from daskmap.program.values import Source

Action = Callable[[Sequence[Array], bool], Any]
"""Takes the task's inputs, and whether the device is a GPU."""


def action_of(task: Task, program: Program) -> Action:
    """For any task but those that load or are resident, which depend on where the data is."""
    work = task.work
    if isinstance(work, Compute):
        return partial(work, program.steps[work.step].op.kernel)
    if isinstance(work, Assembly):
        return work if task.destination is None else partial(_packed, work)
    return partial(_pick, work.position) if isinstance(work, Pick) else _nothing


def _packed(assembly: Assembly, inputs: Sequence[Array], gpu: bool) -> Array:
    """Dask would otherwise copy a strided piece in the worker's event loop, which then serves no one."""
    piece = assembly(inputs, gpu)
    return piece if piece.flags.c_contiguous or piece.flags.f_contiguous else piece.copy(order="A")


def _pick(position: int, inputs: Sequence[Any], gpu: bool) -> Array:
    return inputs[0][position]


def _nothing(inputs: Sequence[Array], gpu: bool) -> None:
    return None


def read(source: Source, box: Box, inputs: Sequence[Array], gpu: bool) -> Array:
    return moved(source.read(box), gpu)


def place(inputs: Sequence[Array], gpu: bool) -> Array:
    return moved(inputs[0], gpu)


def to_host(inputs: Sequence[Array], gpu: bool) -> Array:
    return moved(inputs[0], gpu=False)


def perform(action: Action, gpu: bool, threads: int | None, count: int, *arguments: Any) -> Any:
    """The first `count` arguments are the action's; the rest only had to be waited for."""
    # A warning would name a tile on some worker, and would depend on the tiling.
    with _blas_threads(threads), np.errstate(all="ignore"):
        result = action(arguments[:count], gpu)
    finish_work(gpu and (on_gpu(result) or isinstance(result, tuple)))
    return result


_blas_lock = threading.RLock()


@cache
def blas() -> Any:
    return ThreadpoolController().select(user_api="blas")


@contextlib.contextmanager
def _blas_threads(threads: int | None) -> Iterator[None]:
    """One kernel at a time has the worker's share of the cores. Other users of BLAS keep their setting."""
    if threads is None:
        yield
    else:
        with _blas_lock, blas().limit(limits=threads):
            yield
