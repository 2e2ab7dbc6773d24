"""This process as a place to run. A plan for many devices runs too, with the devices taking turns."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from daskmap.compiler.executable import Arguments, Executable
from daskmap.io.dask_arrays import DaskSource
from daskmap.io.tiles import Persisted, TileHandles, join_tiles
from daskmap.kernels.arrays import allocation_of, namespace
from daskmap.lowering.graph import Resident, TaskGraph, TaskId, Upload
from daskmap.program.box import Box, whole
from daskmap.program.layout import Layout
from daskmap.program.op import Array
from daskmap.program.program import TensorId
from daskmap.program.values import Source
from daskmap.runtime.backend import RunOptions, RunResult
from daskmap.runtime.free_memory import ALWAYS_FREE, gpu_memory, host_memory
from daskmap.runtime.local_devices import LocalDevices
from daskmap.runtime.progress import Progress
from daskmap.runtime.storage import Stores
from daskmap.runtime.trace import measure
from daskmap.topology import Rates, Topology, cpu_rates

_MEMORY_SHARE = 0.9
"""A plan may take this share of the process's memory, on the host or on its GPU."""
_GPU_TASK_SECONDS = 3e-5


@dataclass(frozen=True, eq=False, repr=False)
class LocalTiles(Persisted):
    """A persisted tensor whose tiles are in this process."""

    tiles: TileHandles
    node_sizes: tuple[int, ...]

    @property
    def client_bytes(self) -> int:
        return self.nbytes

    def wait_for_tiles(self) -> TileHandles:
        return self.tiles

    def placement(self) -> tuple[Layout, Topology]:
        return self.tiles.layout, Topology(self.node_sizes, 0, Rates())

    def read(self, box: Box) -> Array:
        arrays = [copies[0] for copies in self.tiles.handles]
        return join_tiles(self.tiles.layout, arrays, box, self.dtype, self.gpu)


def this_process(gpu: bool) -> Topology:
    """Return the machine of one device that this process is: its current GPU, or its host."""
    return _topology(namespace(gpu).cuda.runtime.getDevice() if gpu else None)


@cache
def _topology(gpu: int | None) -> Topology:
    """Return the machine of the host, or of the current GPU. That GPU's number serves as the key of the cache."""
    import psutil

    if gpu is not None:
        rates = Rates(task_seconds=_GPU_TASK_SECONDS)
        memory = gpu_memory()
    else:
        rates = cpu_rates(psutil.cpu_count(logical=False) or 1)
        memory = host_memory()
    without_dask = replace(rates, latency=0, start_seconds=0, dispatch_seconds=0)
    return Topology((1,), int(_MEMORY_SHARE * memory.total), without_dask)


class LocalBackend:
    """This process as a `Backend`."""

    def __init__(self, topology: Topology, gpu: bool) -> None:
        self.topology = topology
        self.gpu = gpu

    def locate(self, sources: Sequence[Source]) -> dict[Source, Layout]:
        return {
            source: source.tiles.layout
            for source in sources
            if isinstance(source, LocalTiles) and source.node_sizes == self.topology.node_sizes
        }

    def free_memory(self, executable: Executable, arguments: Arguments, refresh: bool = False) -> int:
        """Return the memory that the run may take. That includes what its inputs take of this memory already."""
        capacity = self.topology.device_memory
        if executable.plan.program.nbytes <= ALWAYS_FREE:
            return capacity
        inputs = arguments.inputs.values()
        held = (source for source in inputs if source.client_bytes and source.is_on_gpu == self.gpu)
        input_bytes = sum(source.nbytes for source in held)
        memory = gpu_memory() if self.gpu else host_memory()
        return min(capacity, input_bytes + int(_MEMORY_SHARE * memory.free))

    def run(self, executable: Executable, arguments: Arguments, options: RunOptions) -> RunResult:
        """Run the plan's instruction lists, and join the results' tiles if the client wants arrays."""
        plan = executable.plan
        graph = plan.graph
        values = _given_values(graph, arguments.inputs)
        uploads = (number for number in values if isinstance(graph.tasks[number].work, Upload))
        client_bytes = sum(values[number].nbytes for number in uploads)
        guard = _AliasGuard(values.values())
        stores = Stores(options)
        try:
            with Progress(options.progress) as progress:
                sources = stores.add_to(arguments.inputs, plan.streamed_program)
                devices = LocalDevices(executable, self.gpu, options, _shared_dask_values(arguments.inputs))
                values |= devices.run(replace(arguments, inputs=sources), values, progress)
        finally:
            stores.clear()

        program = plan.streamed_program
        results = []
        for tensor, tiles in zip(program.results, graph.results, strict=not options.make_targets):
            shape = program.tensors[tensor].shape
            dtype = program.tensors[tensor].dtype
            if plan.request.to_client:
                firsts = [values[copies[0]] for copies in tiles.tasks]
                joined = join_tiles(tiles.layout, firsts, whole(shape), dtype, options.to_gpu)
                results.append(guard.copy_if_shared(joined))
                guard.add(results[-1])
            else:
                arrays = []
                for copies in tiles.tasks:
                    arrays.append(tuple(guard.copy_if_shared(values[task]) for task in copies))
                handles = TileHandles(tiles.layout, tuple(arrays))
                results.append(LocalTiles(shape, dtype, None, self.gpu, handles, self.topology.node_sizes))
        if plan.request.to_client:
            client_bytes += sum(program.tensors[tensor].nbytes for tensor in set(program.results))
        measurement = measure(devices.traces, graph, self.topology, clock_offsets={}) if options.measured else None
        return RunResult(results, client_bytes, measurement)

    def set_recovery(self, tiles: Persisted, executable: Executable, arguments: Arguments, options: RunOptions) -> None:
        """Do nothing, since tiles in this process are never lost."""


class _AliasGuard:
    """Keeps results apart from inputs and from each other, so that changing one array changes no other."""

    def __init__(self, inputs: Iterable[Array]) -> None:
        self._arrays = {allocation_of(array)[0]: array for array in inputs}
        """The arrays, by the address of their memory. Holding them keeps an address from being used again."""

    def add(self, array: Array) -> None:
        self._arrays[allocation_of(array)[0]] = array

    def copy_if_shared(self, array: Array) -> Array:
        return array.copy() if allocation_of(array)[0] in self._arrays else array


def _given_values(graph: TaskGraph, inputs: Mapping[TensorId, Source]) -> dict[TaskId, Any]:
    """Return the tiles that are there when the run starts."""
    values = {}
    for number, task in enumerate(graph.tasks):
        if isinstance(task.work, Upload):
            values[number] = inputs[task.work.tensor].read(task.work.box)
        elif isinstance(task.work, Resident):
            source = inputs[task.work.tensor]
            assert isinstance(source, LocalTiles)
            values[number] = source.tiles.handles[task.work.tile][0]
    return values


def _shared_dask_values(inputs: Mapping[TensorId, Source]) -> dict[Hashable, Any]:
    """Compute the keys of lazy dask.arrays that several of their boxes need."""
    values: dict[Hashable, Any] = {}
    for source in inputs.values():
        if isinstance(source, DaskSource) and source.outside:
            from dask.threaded import get

            keys = list(source.outside)
            values.update(zip(keys, get(source.graph, keys), strict=True))  # type: ignore[arg-type]
    return values
