"""Runs a task graph in this process. A graph for many devices runs too, each device's tasks in turn."""

import time
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from daskmap.io.lazy import DaskSource
from daskmap.io.tiles import Persisted, Tiling, joined
from daskmap.kernels.arrays import namespace, owner
from daskmap.lowering.graph import Resident, TaskGraph, TaskId, Upload
from daskmap.program.box import Box, whole
from daskmap.program.layout import Layout
from daskmap.program.lifetimes import last_uses
from daskmap.program.op import Array
from daskmap.program.program import Program
from daskmap.program.values import Source
from daskmap.runtime.actions import Calls, perform
from daskmap.runtime.backend import Delivery, Outcome, Work
from daskmap.runtime.free_memory import ALWAYS_FREE, gpu_memory, host_memory
from daskmap.runtime.ledger import Ledger, measure
from daskmap.runtime.progress import Progress
from daskmap.runtime.storage import Stores
from daskmap.topology import Device, Rates, Topology, cpu_rates

_MEMORY_SHARE = 0.9


@dataclass(frozen=True, eq=False, repr=False)
class LocalTiles(Persisted):
    tiles: Tiling
    node_sizes: tuple[int, ...]

    @property
    def client_bytes(self) -> int:
        return self.nbytes

    def tiling(self) -> Tiling:
        return self.tiles

    def placement(self) -> tuple[Layout, Topology]:
        return self.tiles.layout, Topology(self.node_sizes, 0, Rates())

    def read(self, box: Box) -> Array:
        return joined(self.tiles.layout, [copies[0] for copies in self.tiles.handles], box, self.dtype, self.gpu)


def this_process(gpu: bool) -> Topology:
    return _topology(namespace(gpu).cuda.runtime.getDevice() if gpu else None)


@cache
def _topology(gpu: int | None) -> Topology:
    """Of the GPU with that number, which is the current one, or of the host."""
    import psutil

    if gpu is not None:
        return Topology((1,), int(_MEMORY_SHARE * gpu_memory().total), Rates(latency=0, task_seconds=3e-5))
    rates = replace(cpu_rates(psutil.cpu_count(logical=False) or 1), latency=0)
    return Topology((1,), int(_MEMORY_SHARE * host_memory().total), rates)


class LocalBackend:
    def __init__(self, topology: Topology, gpu: bool) -> None:
        self.topology, self.gpu = topology, gpu

    def locate(self, source: Source) -> Layout | None:
        if isinstance(source, LocalTiles) and source.node_sizes == self.topology.node_sizes:
            return source.tiles.layout
        return None

    def room(self, program: Program, afresh: bool = False) -> int:
        """The inputs that lie in this memory already count as the program's own."""
        capacity = self.topology.device_memory
        if sum(variable.nbytes for variable in program.tensors) <= ALWAYS_FREE:
            return capacity
        own = sum(each.nbytes for each in program.sources.values() if each.client_bytes and each.is_on_gpu == self.gpu)
        return min(capacity, own + int(_MEMORY_SHARE * (gpu_memory() if self.gpu else host_memory()).free))

    def run(self, work: Work, delivery: Delivery) -> Outcome:
        program, graph, stores = work.program, work.graph, Stores(delivery)
        values, ledgers = _given(program, graph), defaultdict[Device, Ledger](Ledger)
        # Holding these keeps their identities from being given to other arrays.
        inputs = list(values.values())
        sent = sum(values[n].nbytes for n, task in enumerate(graph.tasks) if isinstance(task.work, Upload))
        foreign = {owner(array)[0] for array in inputs}
        try:
            with Progress(delivery.progress) as progress:
                calls = Calls(program, stores.sources(program), delivery.tf32)
                meter = ledgers if delivery.measured else None
                self._execute(graph, calls, values, _outside(program), meter, progress)
        finally:
            stores.clear()

        def own(array: Array) -> Array:
            """A result must not change when an input does, nor the other way round."""
            return array.copy() if owner(array)[0] in foreign else array

        results = []
        for tensor, tiles in zip(program.results, graph.results, strict=not delivery.target):
            shape, dtype = program.tensors[tensor].shape, program.tensors[tensor].dtype
            if delivery.to_client:
                firsts = [values[copies[0]] for copies in tiles.tasks]
                results.append(own(joined(tiles.layout, firsts, whole(shape), dtype, delivery.to_gpu)))
                inputs.append(results[-1])
                foreign.add(owner(results[-1])[0])
            else:
                tiling = Tiling(tiles.layout, tuple(tuple(own(values[t]) for t in copies) for copies in tiles.tasks))
                results.append(LocalTiles(shape, dtype, None, self.gpu, tiling, self.topology.node_sizes))
        fetched = sum(program.tensors[tensor].nbytes for tensor in set(program.results)) * delivery.to_client
        return Outcome(results, sent + fetched, measure(ledgers, graph, self.topology) if delivery.measured else None)

    def _execute(
        self,
        graph: TaskGraph,
        calls: Calls,
        values: dict[TaskId, Any],
        outside: dict[Hashable, Any],
        ledgers: dict[Device, Ledger] | None,
        progress: Progress,
    ) -> None:
        spent = last_uses([(*task.inputs, number) for number, task in enumerate(graph.tasks)], graph.result_tasks)
        for number, task in enumerate(graph.tasks):
            progress.show(number, len(graph.tasks))
            call = calls.of(task)
            arguments = [values[each] for each in ((number,) if task.is_given else task.inputs)]
            arguments += [outside[key] for key in call.outside]
            start = time.perf_counter()
            values[number] = perform(call.action, call.step, self.gpu, None, len(arguments), *arguments)
            if ledgers is not None:
                ledgers[task.device].times[number] = start, time.perf_counter()
                _record(ledgers, graph, number, values)
            for each in spent[number]:
                del values[each]
                if ledgers is not None:
                    for device in (task.device, graph.tasks[each].device):
                        ledgers[device].drop(each)


def _given(program: Program, graph: TaskGraph) -> dict[TaskId, Any]:
    values = {}
    for number, task in enumerate(graph.tasks):
        if isinstance(work := task.work, Upload):
            values[number] = program.sources[work.tensor].read(work.box)
        elif isinstance(work, Resident):
            source = program.sources[work.tensor]
            assert isinstance(source, LocalTiles)
            values[number] = source.tiles.handles[work.tile][0]
    return values


def _outside(program: Program) -> dict[Hashable, Any]:
    """What the boxes of lazy dask.arrays share."""
    values: dict[Hashable, Any] = {}
    for source in program.sources.values():
        if isinstance(source, DaskSource) and (keys := list(source.outside)):
            from dask.threaded import get

            values.update(zip(keys, get(source.graph, keys), strict=True))  # type: ignore[arg-type]
    return values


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
