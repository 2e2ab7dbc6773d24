"""What each kind of task does when it runs. This process and the workers run the same code."""

import asyncio
import concurrent.futures
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from daskmap.compiler.executable import Arguments, DeviceCode, StepKernel
from daskmap.io.dask_arrays import BoxGraph, DaskSource
from daskmap.io.zarr.targets import Target
from daskmap.kernels.arithmetic import combine, convert
from daskmap.kernels.arrays import allocation_of, namespace
from daskmap.kernels.assembly import Assembly, OverwritingKernel
from daskmap.kernels.precision import InTf32
from daskmap.kernels.transfer import to_device
from daskmap.lowering.graph import Compute, Load, Merge, Pick, Store, Task, TaskId, Trim, Upload
from daskmap.lowering.instructions import InstructionList, Run, Start
from daskmap.program.box import Box
from daskmap.program.op import Array, Combine, DType, KernelAndArguments, OpKernel
from daskmap.program.program import TensorId
from daskmap.program.values import Source

Action = Callable[[Sequence[Any], bool], Any]
"""Takes a task's inputs and whether the device is a GPU, and gives the task's result."""
Fetch = Callable[[Sequence[Hashable]], Sequence[Any]]
"""Gives the values of some keys of a user's Dask graph."""

_CONTROL_FLOW_ERRORS = (StopIteration, asyncio.CancelledError, concurrent.futures.CancelledError)
"""On their way to the caller, these exceptions would be mistaken for signals of the event loop."""
_VIEW_SLACK_BYTES = 4096


@dataclass(frozen=True, slots=True)
class DeviceArguments:
    """What one device needs of a run's Arguments, apart from tiles."""

    scalars: Mapping[TensorId, tuple[np.generic, ...]]
    functions: Mapping[TensorId, Callable[..., Any]]
    loads_and_stores: Mapping[TaskId, Action]
    tf32: bool

    @classmethod
    def of(cls, instructions: InstructionList, arguments: Arguments, tf32: bool) -> "DeviceArguments":
        """The arguments' inputs include the arrays in storage that the run writes."""
        actions: dict[TaskId, Action] = {}
        for each in instructions.instructions:
            if isinstance(each, Run | Start) and isinstance(work := each.task.work, Load | Store):
                source = arguments.inputs[work.tensor]
                if isinstance(source, DaskSource):
                    actions[each.number] = source.box_graph(work.box)
                else:
                    actions[each.number] = partial(_load if isinstance(work, Load) else _store, source, work.box)
        return cls(arguments.scalars, arguments.functions, actions, tf32)


class TaskRunner:
    """Runs single tasks of one device, with the slots of their kernels filled from the arguments."""

    def __init__(
        self, code: DeviceCode, arguments: DeviceArguments, gpu: bool, fetch: Fetch, check_stopped: Callable[[], None]
    ) -> None:
        """`check_stopped` raises if the run is over. A kernel that may take very long calls it now and then."""
        self._check_stopped = check_stopped
        self._kernels = code.kernels.by_task
        self._step_names = code.instructions.step_names
        self._arguments = arguments
        self._gpu = gpu
        self._fetch = fetch
        self._actions: dict[TaskId, Action] = {}

    def run(self, number: TaskId, task: Task, inputs: Sequence[Any], is_repeated: bool = False) -> Any:
        """Return the task's result. An exception gets a note that names the step.

        A task that `is_repeated` is bound to its kernel only once.
        """
        try:
            action = self._actions.get(number) or self._bind(number, task)
            if is_repeated:
                self._actions[number] = action
            return action(inputs, self._gpu)
        except _CONTROL_FLOW_ERRORS as error:
            raise RuntimeError(f"{type(error).__name__} was raised in {self._step_name(task)}") from error
        except Exception as error:
            error.add_note(f"daskmap: raised in {self._step_name(task)}")
            raise

    def _bind(self, number: TaskId, task: Task) -> Action:
        match work := task.work:
            case Compute():
                kernel, *formula = map(self._fill_slots, self._kernels[number])
                if formula:
                    return partial(_compute_with_epilogue, work, kernel, formula[0])
                if isinstance(kernel, OverwritingKernel) and len(work.operands[0].parts) > 1:
                    return partial(_compute, work, kernel.overwrite)
                return partial(_compute, work, kernel)
            case Assembly():
                return partial(_assemble, work)
            case Trim():
                return partial(_trim, work.tile)
            case Merge():
                return partial(_merge, work)
            case Pick():
                return partial(_pick, work.position)
            case Upload():
                return place
            case Load() | Store():
                action = self._arguments.loads_and_stores[number]
                if isinstance(action, BoxGraph) and action.outside:
                    return partial(_with_shared_keys, action, self._fetch)
                return action
        return _do_nothing

    def _fill_slots(self, step: StepKernel) -> OpKernel:
        kernel: OpKernel
        if step.inner:
            kernel = partial(
                step.kernel, inner=list(map(self._with_arguments, step.inner)), check_stopped=self._check_stopped
            )
        else:
            kernel = self._with_arguments(step).bind()
        return InTf32(kernel) if self._arguments.tf32 else kernel

    def _with_arguments(self, step: StepKernel) -> KernelAndArguments:
        arguments = self._arguments
        return KernelAndArguments(step.kernel, arguments.scalars.get(step.slot, ()), arguments.functions.get(step.slot))

    def _step_name(self, task: Task) -> str:
        if isinstance(task.work, Upload):
            return "an upload"
        step = task.phase.step
        has_epilogue = isinstance(task.work, Compute) and task.work.epilogue is not None
        return " or ".join(self._step_names[step : step + 1 + has_epilogue])


def place(inputs: Sequence[Array], gpu: bool) -> Array:
    """Move the one input onto the device."""
    return to_device(inputs[0], gpu)


def _do_nothing(inputs: Sequence[Any], gpu: bool) -> None:
    return None


def _pick(position: int, inputs: Sequence[Any], gpu: bool) -> Array:
    return inputs[0][position]


def _with_shared_keys(graph: BoxGraph, fetch: Fetch, inputs: Sequence[Any], gpu: bool) -> Array:
    return graph(fetch(graph.outside), gpu)


def _assemble(assembly: Assembly, inputs: Sequence[Array], gpu: bool) -> Array:
    """Put a tile together. Most often it is all of one input, which then takes no work."""
    parts = assembly.parts
    if not gpu and len(parts) == 1 and len(parts[0].pieces) == 1:
        array = inputs[parts[0].pieces[0].argument]
        if type(array) is np.ndarray and array.shape == assembly.shape and array.dtype == assembly.dtype:
            return array
    return assembly(inputs, gpu)


def _trim(assembly: Assembly, inputs: Sequence[Array], gpu: bool) -> Array:
    return _without_slack(_assemble(assembly, inputs, gpu))


def _compute(work: Compute, kernel: OpKernel, inputs: Sequence[Any], gpu: bool) -> Array | tuple[Array, ...]:
    """Put the operands together, call the kernel, and merge what it gives with what the earlier rounds gave."""
    is_single = len(work.dtypes) == 1
    made = kernel(work.box, *[_assemble(operand, inputs, gpu) for operand in work.operands])
    if is_single and not work.combine:
        return _without_slack(convert(namespace(gpu).asarray(made), work.dtypes[0]))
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
    if type(tile) is np.ndarray and tile.base is None:
        return tile
    return tile.copy() if allocation_of(tile)[1] > tile.nbytes + _VIEW_SLACK_BYTES else tile


def _load(source: Source, box: Box, inputs: Sequence[Array], gpu: bool) -> Array:
    return source.read_on_gpu(box) if gpu else source.read(box)


def _store(target: Source, box: Box, inputs: Sequence[Array], gpu: bool) -> None:
    assert isinstance(target, Target)
    target.write(box, inputs[0])
