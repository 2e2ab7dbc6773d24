"""What each kind of task does when it runs. This process and the workers run the same code."""

import asyncio
import concurrent.futures
import contextlib
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from daskmap.io.lazy import DaskSource
from daskmap.io.stores import Target
from daskmap.kernels.arrays import finish_work, on_gpu
from daskmap.kernels.assembly import Assembly
from daskmap.kernels.precision import InTf32
from daskmap.kernels.threads import limit_threads
from daskmap.kernels.transfer import moved
from daskmap.lowering.graph import Compute, Epilogue, Load, Pick, Store, Task
from daskmap.program.box import Box
from daskmap.program.op import Array, Divisible
from daskmap.program.program import Program, TensorId
from daskmap.program.values import Source

Action = Callable[[Sequence[Array], bool], Any]
"""Takes the task's inputs, and whether the device is a GPU."""

_MISTAKABLE = (StopIteration, asyncio.CancelledError, concurrent.futures.CancelledError)
"""On their way to the caller, these would be taken for the event loop's own."""


@dataclass(frozen=True, slots=True)
class Call:
    action: Action
    step: str
    """As errors name it."""
    outside: tuple[Hashable, ...] = ()
    """Keys of a user's Dask graph, whose values it takes in place of inputs."""


class Calls:
    def __init__(self, program: Program, sources: Mapping[TensorId, Source], tf32: bool) -> None:
        self.sources = sources
        self._kernels = [step.op.kernel for step in program.steps]
        self._is_divisible = [isinstance(kernel, Divisible) for kernel in self._kernels]
        self._tf32 = tf32
        self._labels = [step.op.label for step in program.steps]
        self._steps = [program.describe(step) for step in range(len(program.steps))]

    def name(self, task: Task) -> str:
        """A kernel is named for its step."""
        return self._labels[task.phase.step] if isinstance(task.work, Compute) else task.name

    def of(self, task: Task) -> Call:
        if task.is_given:
            return Call(place, "an upload")
        step = self._steps[task.phase.step]
        match task.work:
            case Compute(epilogue=Epilogue() as epilogue) as work:
                first, later = self._computing(work, task.phase.step), task.phase.step + 1
                return Call(partial(epilogue, first, self._kernels[later]), f"{step} or {self._steps[later]}")
            case Compute() as work:
                return Call(self._computing(work, task.phase.step), step)
            case Assembly() as work:
                return Call(work, step)
            case Load(tensor, box) if isinstance(source := self.sources[tensor], DaskSource):
                graph = source.box_graph(box)
                return Call(graph, step, graph.outside)
            case Load(tensor, box):
                return Call(partial(_read, self.sources[tensor], box), step)
            case Store(tensor, box):
                return Call(partial(_write, self.sources[tensor], box), step)
            case Pick(position):
                return Call(partial(_pick, position), step)
        return Call(_nothing, step)

    def _computing(self, work: Compute, step: int) -> Action:
        kernel: Any = self._kernels[step]
        kernel = kernel.part(work.box) if self._is_divisible[step] else kernel
        return partial(work, InTf32(kernel) if self._tf32 else kernel)


def _pick(position: int, inputs: Sequence[Any], gpu: bool) -> Array:
    return inputs[0][position]


def _nothing(inputs: Sequence[Array], gpu: bool) -> None:
    return None


def _read(source: Source, box: Box, inputs: Sequence[Array], gpu: bool) -> Array:
    return source.read_on_gpu(box) if gpu else source.read(box)


def _write(target: Source, box: Box, inputs: Sequence[Array], gpu: bool) -> None:
    assert isinstance(target, Target)
    target.write(box, inputs[0])


def place(inputs: Sequence[Array], gpu: bool) -> Array:
    return moved(inputs[0], gpu)


def to_host(inputs: Sequence[Array], gpu: bool) -> Array:
    return moved(inputs[0], gpu=False)


def perform(action: Action, step: str, gpu: bool, threads: int | None, count: int, *arguments: Any) -> Any:
    """The first `count` arguments are the action's; the rest only had to be waited for."""
    try:
        # A warning would name a tile on some worker, and would depend on the tiling.
        with _alone(threads), np.errstate(all="ignore"):
            result = action(arguments[:count], gpu)
        finish_work(gpu and (on_gpu(result) or isinstance(result, tuple)))
    except _MISTAKABLE as error:
        raise RuntimeError(f"{type(error).__name__} was raised in {step}") from error
    except Exception as error:
        error.add_note(f"daskmap: raised in {step}")
        raise
    return result


_turn = threading.RLock()


@contextlib.contextmanager
def _alone(threads: int | None) -> Iterator[None]:
    """One kernel at a time has the worker's cores and workspace. Other users of BLAS keep their setting."""
    if threads is None:
        yield
    else:
        with _turn, limit_threads(threads):
            yield
