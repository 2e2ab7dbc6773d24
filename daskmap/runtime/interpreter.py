"""The interpreter: what each task of a graph does when it runs. This process and the workers run the same code."""

import asyncio
import concurrent.futures
import contextlib
import threading
import time
from collections.abc import Callable, Container, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from daskmap.compiler.executable import Arguments, Executable
from daskmap.io.dask_arrays import DaskSource
from daskmap.io.zarr.targets import Target
from daskmap.kernels.arithmetic import combine, convert
from daskmap.kernels.arrays import allocation_of, namespace, on_gpu, synchronize
from daskmap.kernels.assembly import Assembly
from daskmap.kernels.precision import InTf32
from daskmap.kernels.threads import limit_threads
from daskmap.kernels.transfer import to_device
from daskmap.lowering.graph import Compute, Epilogue, Load, Merge, Pick, Store, Task, TaskId
from daskmap.program.box import Box
from daskmap.program.lifetimes import last_uses
from daskmap.program.op import Array, Combine, Divisible, DType, OpKernel
from daskmap.program.values import Source

Action = Callable[[Sequence[Any], bool], Any]
"""Takes a task's inputs and whether the device is a GPU, and gives the task's result."""
Observer = Callable[[TaskId, float, Sequence[TaskId]], None]
"""Is called as each task ends, with its number, when it began, and which results are dropped next."""

_CONTROL_FLOW_ERRORS = (StopIteration, asyncio.CancelledError, concurrent.futures.CancelledError)
"""On their way to the caller, these exceptions would be mistaken for signals of the event loop."""
_VIEW_SLACK_BYTES = 4096
_one_kernel_at_a_time = threading.RLock()


@dataclass(frozen=True, slots=True)
class Instruction:
    """A task with its kernel and its scalars bound, ready to be sent to any process."""

    number: TaskId
    action: Action
    inputs: tuple[TaskId, ...]
    step: str
    """What an error calls the step."""
    outside: tuple[Hashable, ...] = ()
    """Keys of a user's Dask graph, whose values it takes after its inputs."""


class Binder:
    """Turns the tasks of an Executable into instructions, by filling its slots from the Arguments."""

    def __init__(self, executable: Executable, arguments: Arguments, tf32: bool) -> None:
        """The arguments' inputs include the arrays in storage that the run writes."""
        self.sources = arguments.inputs
        self._executable = executable
        self._arguments = arguments
        self._tf32 = tf32
        self._program = executable.plan.streamed_program
        self._step_names = [self._program.describe(step) for step in range(len(self._program.steps))]
        self._divisible = {tensor for tensor, kernel in executable.kernels.items() if isinstance(kernel, Divisible)}

    def name(self, task: Task) -> str:
        """Return what the dashboard calls a task. A kernel is named for its step."""
        if isinstance(task.work, Compute):
            return self._program.steps[task.phase.step].op.label
        return task.name

    def bind(self, number: TaskId, task: Task) -> Instruction:
        """Return the task's instruction. That of a given task moves its value onto the device."""
        if task.is_given:
            return Instruction(number, place, (number,), "an upload")
        step = task.phase.step
        step_name = self._step_names[step]
        outside: tuple[Hashable, ...] = ()
        action: Action
        match task.work:
            case Compute(box=box, epilogue=Epilogue() as epilogue) as work:
                formula = self._kernel(step + 1, epilogue.work.box)
                action = partial(_compute_with_epilogue, work, self._kernel(step, box), formula)
                step_name += f" or {self._step_names[step + 1]}"
            case Compute(box=box) as work:
                action = partial(_compute, work, self._kernel(step, box))
            case Assembly() as work:
                action = work
            case Merge() as work:
                action = partial(_merge, work)
            case Pick(position):
                action = partial(_pick, position)
            case Load(tensor, box):
                source = self.sources[tensor]
                if isinstance(source, DaskSource):
                    action = graph = source.box_graph(box)
                    outside = graph.outside
                else:
                    action = partial(_load, source, box)
            case Store(tensor, box):
                action = partial(_store, self.sources[tensor], box)
            case _:
                action = _nothing
        return Instruction(number, action, task.inputs, step_name, outside)

    def _kernel(self, step: int, box: Box) -> OpKernel:
        """Return a step's kernel for one box, with its scalars and its function bound."""
        slot = self._program.steps[step].outputs[0]
        kernel: Any = self._executable.kernels[slot]
        if slot in self._divisible:
            kernel = kernel.part(box)
        if slot in self._arguments.scalars:
            kernel = partial(kernel, scalars=self._arguments.scalars[slot])
        if slot in self._arguments.functions:
            kernel = partial(kernel, function=self._arguments.functions[slot])
        return InTf32(kernel) if self._tf32 else kernel


# Running instructions


def execute(action: Action, step: str, gpu: bool, threads: int | None, count: int, *arguments: Any) -> Any:
    """Run one action on the first `count` arguments. The others only had to be waited for.

    With a number of `threads`, it has the process's cores and workspace to itself meanwhile.
    """
    try:
        # A warning would name a tile on some worker, and would depend on the tiling.
        with _reserve_cores(threads), np.errstate(all="ignore"):
            result = action(arguments[:count], gpu)
        synchronize(gpu and (on_gpu(result) or isinstance(result, tuple)))
    except _CONTROL_FLOW_ERRORS as error:
        raise RuntimeError(f"{type(error).__name__} was raised in {step}") from error
    except Exception as error:
        error.add_note(f"daskmap: raised in {step}")
        raise
    return result


def execute_in_order(
    instructions: Sequence[Instruction],
    values: dict[TaskId, Any],
    kept: Container[TaskId],
    gpu: bool,
    threads: int | None = None,
    outside: Mapping[Hashable, Any] | None = None,
    observer: Observer | None = None,
) -> None:
    """Run instructions one after another. Each result stays in `values` until its last use, or if it is `kept`."""
    drops = last_uses([(*each.inputs, each.number) for each in instructions], kept)
    for instruction, dropped in zip(instructions, drops, strict=True):
        inputs = [values[number] for number in instruction.inputs]
        if outside:
            inputs += [outside[key] for key in instruction.outside]
        start = time.perf_counter()
        values[instruction.number] = execute(instruction.action, instruction.step, gpu, threads, len(inputs), *inputs)
        if observer:
            observer(instruction.number, start, dropped)
        for number in dropped:
            del values[number]


@contextlib.contextmanager
def _reserve_cores(threads: int | None) -> Iterator[None]:
    """Run one kernel at a time, on so many threads. Other users of BLAS keep their number of threads afterwards."""
    if threads is None:
        yield
    else:
        with _one_kernel_at_a_time, limit_threads(threads):
            yield


# Actions


def place(inputs: Sequence[Array], gpu: bool) -> Array:
    """Move the one input onto the device."""
    return to_device(inputs[0], gpu)


def to_host(inputs: Sequence[Array], gpu: bool) -> Array:
    """Move the one input to the host."""
    return to_device(inputs[0], gpu=False)


def _compute(work: Compute, kernel: OpKernel, inputs: Sequence[Any], gpu: bool) -> Array | tuple[Array, ...]:
    """Put the operands together, call the kernel, and merge what it gives with what the earlier rounds gave."""
    is_single = len(work.dtypes) == 1
    made = kernel(work.box, *(operand(inputs, gpu) for operand in work.operands))
    tiles = _as_tiles((made,) if is_single else made, work.dtypes, gpu)
    if work.combine:
        earlier = (inputs[-1],) if is_single else inputs[-1]
        tiles = _accumulate(work.combine, earlier, tiles, [*inputs[:-1], *earlier], gpu)
    tiles = tuple(map(_without_slack, tiles))
    return tiles[0] if is_single else tiles


def _compute_with_epilogue(
    work: Compute, product: OpKernel, formula: OpKernel, inputs: Sequence[Any], gpu: bool
) -> Array:
    epilogue = work.epilogue
    assert epilogue
    tile = _compute(work, product, inputs[: epilogue.product_inputs], gpu)
    return _compute(epilogue.work, partial(formula, donated=epilogue.read), [*inputs, tile], gpu)


def _accumulate(
    how: Combine, earlier: tuple[Array, ...], tiles: tuple[Array, ...], inputs: Sequence[Array], gpu: bool
) -> tuple[Array, ...]:
    """Merge new tiles with earlier totals. A tile may be overwritten if no input or other tile shares its memory."""
    if not isinstance(how.merge, str):
        return _as_tiles(how.merge(earlier, tiles), [tile.dtype for tile in tiles], gpu)
    blocks = [allocation_of(array)[0] for array in (*inputs, *tiles)]
    totals = []
    for total, tile in zip(earlier, tiles, strict=True):
        may_overwrite = blocks.count(allocation_of(tile)[0]) == 1
        totals.append(combine(how.merge, total, tile, out=tile if may_overwrite else None))
    return tuple(totals)


def _merge(work: Merge, inputs: Sequence[Array], gpu: bool) -> tuple[Array, ...]:
    total, *others = (tuple(piece(inputs, gpu) for piece in term) for term in work.terms)
    for other in others:
        total = _accumulate(work.combine, total, other, inputs, gpu)
    return tuple(map(_without_slack, total))


def _as_tiles(arrays: Sequence[Any], dtypes: Sequence[DType], gpu: bool) -> tuple[Array, ...]:
    if len(arrays) != len(dtypes):
        raise ValueError(f"the Op has {len(dtypes)} writes, but {len(arrays)} arrays were returned")
    xp = namespace(gpu)
    return tuple(convert(xp.asarray(array), dtype) for array, dtype in zip(arrays, dtypes, strict=True))


def _without_slack(tile: Array) -> Array:
    """Return the tile, copied if it is a view of a much larger array, which it would keep alive."""
    return tile.copy() if allocation_of(tile)[1] > tile.nbytes + _VIEW_SLACK_BYTES else tile


def _pick(position: int, inputs: Sequence[Any], gpu: bool) -> Array:
    return inputs[0][position]


def _load(source: Source, box: Box, inputs: Sequence[Array], gpu: bool) -> Array:
    return source.read_on_gpu(box) if gpu else source.read(box)


def _store(target: Source, box: Box, inputs: Sequence[Array], gpu: bool) -> None:
    assert isinstance(target, Target)
    target.write(box, inputs[0])


def _nothing(inputs: Sequence[Array], gpu: bool) -> None:
    return None
