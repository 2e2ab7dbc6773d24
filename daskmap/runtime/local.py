"""Runs a task graph in this process. A graph for many devices runs too, each device's tasks in turn."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from daskmap.io.sources import ArraySource, DaskSource
from daskmap.io.tiles import Persisted, joined
from daskmap.kernels.arrays import moved, namespace, on_gpu, owner
from daskmap.lowering.graph import Load, Resident, TaskGraph, TaskId, Upload
from daskmap.program.box import Box, Layout, whole
from daskmap.program.op import Array
from daskmap.program.program import Program
from daskmap.program.values import Source
from daskmap.runtime import actions
from daskmap.runtime.backend import Delivery, Outcome
from daskmap.runtime.ledger import Ledger, measure
from daskmap.topology import Device, Rates, Topology, cpu_rates

_MEMORY_SHARE = 0.9


@dataclass(frozen=True, eq=False, repr=False)
class LocalTiles(Persisted):
    node_sizes: tuple[int, ...]

    def read(self, box: Box) -> Array:
        return joined(self.layout, [copies[0] for copies in self.handles], box, self.dtype, self.gpu)


def uses_gpu(sources: Sequence[Source]) -> bool:
    return any(
        (isinstance(source, ArraySource) and on_gpu(source.array))
        or (isinstance(source, DaskSource) and on_gpu(source.array._meta))
        or (isinstance(source, LocalTiles) and source.gpu)
        for source in sources
    )


@cache
def this_process(gpu: bool) -> Topology:
    import psutil

    if gpu:
        return Topology((1,), int(_MEMORY_SHARE * namespace(gpu).cuda.Device().mem_info[1]), Rates(task_seconds=3e-5))
    rates = cpu_rates(psutil.cpu_count(logical=False) or 1)
    return Topology((1,), int(_MEMORY_SHARE * psutil.virtual_memory().total), rates)


class LocalBackend:
    def __init__(self, topology: Topology, gpu: bool) -> None:
        self.topology, self._gpu = topology, gpu

    def locate(self, source: Source) -> Layout | None:
        if isinstance(source, LocalTiles) and source.node_sizes == self.topology.node_sizes:
            return source.layout
        return None

    def run(self, program: Program, graph: TaskGraph, delivery: Delivery) -> Outcome:
        values, ledgers = self._inputs(program, graph), defaultdict[Device, Ledger](Ledger)
        # Holding these keeps their identities from being given to other arrays.
        inputs = list(values.values())
        sent = sum(values[n].nbytes for n, task in enumerate(graph.tasks) if isinstance(task.work, Upload))
        foreign = {owner(array)[0] for array in inputs}
        self._execute(program, graph, values, ledgers if delivery.measured else None)

        def own(array: Array) -> Array:
            """A result must not change when an input does, nor the other way round."""
            return array.copy() if owner(array)[0] in foreign else array

        results = []
        for tensor, tiles in zip(program.results, graph.results, strict=True):
            shape, dtype = program.tensors[tensor].shape, program.tensors[tensor].dtype
            if delivery.to_client:
                firsts = [values[copies[0]] for copies in tiles.tasks]
                results.append(own(joined(tiles.layout, firsts, whole(shape), dtype, delivery.to_gpu)))
                inputs.append(results[-1])
                foreign.add(owner(results[-1])[0])
            else:
                handles = tuple(tuple(own(values[task]) for task in copies) for copies in tiles.tasks)
                results.append(
                    LocalTiles(shape, dtype, None, tiles.layout, handles, self._gpu, self.topology.node_sizes)
                )
        fetched = sum(program.tensors[tensor].nbytes for tensor in set(program.results)) * delivery.to_client
        return Outcome(results, sent + fetched, measure(ledgers, graph, self.topology) if delivery.measured else None)

    def _inputs(self, program: Program, graph: TaskGraph) -> dict[TaskId, Any]:
        """Every tile that is already there, or comes from a dask.array."""
        values, lazy = {}, {}
        for number, task in enumerate(graph.tasks):
            if isinstance(work := task.work, Resident | Upload | Load):
                source = program.sources[work.tensor]
                if isinstance(work, Resident):
                    assert isinstance(source, LocalTiles)
                    values[number] = source.handles[work.tile][0]
                elif isinstance(work, Upload):
                    values[number] = source.read(work.box)
                elif isinstance(source, DaskSource):
                    lazy[number] = source.part(work.box)
        if lazy:
            import dask

            values |= {n: moved(x, self._gpu) for n, x in dask.compute(lazy)[0].items()}
        return values

    def _execute(
        self, program: Program, graph: TaskGraph, values: dict[TaskId, Any], ledgers: dict[Device, Ledger] | None
    ) -> None:
        readers = Counter(each for task in graph.tasks for each in task.inputs)
        readers.update(task for tiles in graph.results for copies in tiles.tasks for task in copies)
        for number, task in enumerate(graph.tasks):
            arguments = [values[each] for each in task.inputs]
            action: actions.Action
            if number in values:
                action, arguments = actions.place, [values[number]]
            elif isinstance(task.work, Load):
                action = partial(actions.read, program.sources[task.work.tensor], task.work.box)
            else:
                action = actions.action_of(task, program)
            values[number] = actions.perform(action, self._gpu, None, len(arguments), *arguments)
            if ledgers is not None:
                _record(ledgers, graph, number, values)
            readers.subtract(task.inputs)
            for each in (*task.inputs, number):
                if not readers[each]:
                    del values[each]
                    if ledgers is not None:
                        for device in (task.device, graph.tasks[each].device):
                            ledgers[device].drop(each)


def _record(ledgers: dict[Device, Ledger], graph: TaskGraph, number: TaskId, values: dict[TaskId, Any]) -> None:
    task = graph.tasks[number]
    ledger = ledgers[task.device]
    if task.destination is not None or isinstance(task.work, Upload):
        # On a cluster it would not be a view of another device's array.
        values[number] = values[number].copy()
    for each in task.inputs:
        if graph.tasks[each].device != task.device and each not in ledger.received:
            ledger.received[each] = values[each].nbytes
            ledger.hold(each, values[each])
    ledger.ran.add(number)
    ledger.hold(number, values[number])
