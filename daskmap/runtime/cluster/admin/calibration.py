"""Measures a cluster's speeds, with tasks and transfers like those of a run."""

import itertools
import math
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from distributed import Client, Future

from daskmap.compiler.executable import Arguments
from daskmap.errors import DaskmapError
from daskmap.kernels.arrays import namespace, synchronize
from daskmap.kernels.threads import limit_threads
from daskmap.kernels.transfer import to_device
from daskmap.program.op import Array
from daskmap.runtime.backend import RunOptions
from daskmap.runtime.cluster.admin import probes
from daskmap.runtime.cluster.admin.probes import Pair, Probe
from daskmap.runtime.cluster.discovery import discover
from daskmap.runtime.cluster.submission import Submission
from daskmap.runtime.cluster.waiting import HealthMonitor, Interrupted, wait_for_futures, wait_with_checks
from daskmap.topology import Calibration, Device, Link

_SECONDS = 0.4
"""A measurement grows until it takes this long, so that fixed costs are small beside it."""
_LARGEST_BYTES = 1 << 30
_CPU_PIECE_BYTES = 6 << 20
"""CPU workers' links are measured on pieces of a usual size. Far larger ones take fewer page faults for each byte."""
_REPEATS = 3
"""A time is the best of this many."""
_HOPS = 400
"""Latency is measured on one element that goes back and forth this many times."""
_TASKS = 10_000
"""The cost of a task is measured on this many kernels of one element."""
_DASK_TASKS = 500
"""What a device costs the scheduler is measured on this many empty tasks of Dask's."""
_STARTS = 25
"""The time of a start is the median of this many. The best would leave out Dask's batching of its messages."""
_ITEMSIZE = probes.DTYPE.itemsize
_NO_ARGUMENTS = Arguments({}, {}, {})


def calibrate(client: Client) -> Calibration:
    """Measure the speeds of the cluster's devices and of its links."""
    try:
        return _Bench(client).calibration()
    except (Interrupted, OSError):
        raise DaskmapError("a worker or the scheduler left while the cluster was being measured") from None


class _Bench:
    """Runs the measurements on one cluster."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._devices = discover(client)
        workers = dict(zip(self._devices.addresses, self._devices.ids, strict=True))
        self._monitor = HealthMonitor(client, workers)
        self._largest = min(self._devices.free_memory({}) // 8, _LARGEST_BYTES)
        """The most bytes in one array."""

    def calibration(self) -> Calibration:
        topology = self._devices.topology
        nodes = [[int(device) for device in row if device >= 0] for row in topology.devices_by_node[:2]]
        ring = list(itertools.pairwise([*nodes[0], nodes[0][0]])) if len(nodes[0]) > 1 else []
        across = list(zip(*nodes, strict=False)) if len(nodes) > 1 else []
        and_back = across + [pair[::-1] for pair in across]
        # A shared host's speed drifts, so the devices are measured before, among and after the rest.
        speeds = [self._device_speeds()]
        dispatch_seconds = _best_of(self._dask_tasks_seconds, _DASK_TASKS) / _DASK_TASKS
        shortest_run = probes.tiny_kernels(1)
        launch_seconds = statistics.median(self._run_seconds(shortest_run) for _ in range(_STARTS))
        within_nodes = self._link(ring, streams=1) if ring else None
        between_nodes = self._link(and_back, streams=len(across)) if across else None
        speeds.append(self._device_speeds())
        client_bandwidth = self._bandwidth(self._download_seconds)
        task_seconds = self._seconds_of_one(probes.tiny_kernels, _TASKS)
        speeds.append(self._device_speeds())
        flop_rate, memory_bandwidth = map(statistics.median, zip(*speeds, strict=True))
        return Calibration(
            node_sizes=topology.node_sizes,
            device_memory=topology.device_memory,
            gpu=self._devices.gpu,
            protocol=self._devices.protocol,
            flop_rate=flop_rate,
            memory_bandwidth=memory_bandwidth,
            within_nodes=within_nodes,
            between_nodes=between_nodes,
            client_bandwidth=client_bandwidth,
            task_seconds=task_seconds,
            start_seconds=_without(dispatch_seconds, launch_seconds),
            dispatch_seconds=dispatch_seconds,
        )

    def _device_speeds(self) -> tuple[float, float]:
        """Return the flop rate and the memory bandwidth of the slowest device."""
        flop_rate = self._slowest_rate(partial(_gemm_rate, self._largest))
        return flop_rate, self._slowest_rate(partial(_memory_bandwidth, self._largest))

    def _submit(self, device: Device, function: Callable[..., Any], *arguments: Any) -> Future[Any]:
        return self._client.submit(function, *arguments, workers=[self._devices.addresses[device]], pure=False)

    def _wait(self, futures: list[Future[Any]]) -> list[Future[Any]]:
        wait_with_checks(self._client, partial(wait_for_futures, futures), self._monitor.check_workers)
        return futures

    def _gather(self, futures: list[Future[Any]]) -> list[Any]:
        return wait_with_checks(self._client, partial(self._client.gather, futures), self._monitor.check_workers)

    def _slowest_rate(self, rate: Callable[[bool], float]) -> float:
        """Return the least rate of any device. All work at once, since they may share cores, memory or a GPU."""
        threads = enumerate(self._devices.blas_threads)
        rates = [self._submit(device, _on_threads, count, rate, self._devices.gpu) for device, count in threads]
        return min(self._gather(rates))

    def _dask_tasks_seconds(self, count: int) -> float:
        """Return the time of so many empty tasks, pinned to the workers in equal shares."""
        addresses = self._devices.addresses[:count]
        began = time.perf_counter()
        futures = []
        for first, address in enumerate(addresses):
            futures += self._client.map(abs, range(first, count, len(addresses)), workers=[address], pure=False)
        self._wait(futures)
        return time.perf_counter() - began

    def _link(self, pairs: Sequence[Pair], streams: int) -> Link:
        """Measure the link between these pairs of devices. In each direction, `streams` of the pairs share it."""
        latency = self._seconds_of_one(partial(probes.relay, pairs[0]), _HOPS)
        piece_bytes = _LARGEST_BYTES if self._devices.gpu else _CPU_PIECE_BYTES

        def exchange_seconds(size: int) -> float:
            return self._run_seconds(probes.exchange(pairs, size, piece_bytes), size)

        return Link(streams * self._bandwidth(exchange_seconds), latency)

    def _seconds_of_one(self, make_probe: Callable[[int], Probe], count: int) -> float:
        """Return the time of one of the probe's `count` hops or tasks, without that of starting a run."""
        fixed = _best_of(self._run_seconds, make_probe(1))
        seconds = _best_of(self._run_seconds, make_probe(count))
        return _without(fixed, seconds) / count

    def _run_seconds(self, probe: Probe, size: int = _ITEMSIZE) -> float:
        """Return the time of a run of the probe, on tiles of `size` bytes. The workers keep its code for the next."""
        starters = [device for device, code in probe.code.items() if code.instructions.given]
        tiles = {device: self._submit(device, _random_tile, size, self._devices.gpu) for device in starters}
        self._wait(list(tiles.values()))
        began = time.perf_counter()
        submission = Submission(self._client, self._devices, probe.graph, probe.code, _NO_ARGUMENTS)
        submission.submit("calibration", _NO_ARGUMENTS, given=tiles, results=(), options=RunOptions(will_repeat=True))
        self._wait(submission.tasks or [])
        return time.perf_counter() - began

    def _download_seconds(self, size: int) -> float:
        tiles = self._wait([self._submit(0, _random_tile, size, False)])
        began = time.perf_counter()
        self._gather(tiles)
        return time.perf_counter() - began

    def _bandwidth(self, seconds_for: Callable[[int], float]) -> float:
        """Return the bytes a second of a transfer, less its fixed cost, given its time as a function of its size."""
        fixed = _best_of(seconds_for, _ITEMSIZE)
        size = min(1 << 20, self._largest)
        while seconds_for(size) < _SECONDS and 4 * size <= self._largest:
            size *= 4
        seconds = _best_of(seconds_for, size)
        return size / _without(fixed, seconds)


def _without(fixed: float, seconds: float) -> float:
    """Return the time less its fixed cost, which noise must not make vanish."""
    return max(seconds - fixed, seconds / 4)


def _on_threads(count: int, rate: Callable[[bool], float], gpu: bool) -> float:
    with limit_threads(count):
        return rate(gpu)


def _best_of(measure: Callable[[Any], float], argument: Any) -> float:
    return min(measure(argument) for _ in range(_REPEATS))


def _random_tile(size: int, gpu: bool) -> Array:
    """Return `size` bytes of random numbers.

    On equal values, compression would flatter a link, and a GPU's power limit would flatter its GEMM.
    """
    elements = size // _ITEMSIZE
    generator = namespace(gpu=False).random.default_rng(0)
    block = to_device(generator.random(min(elements, 1 << 17)), gpu)
    tile = namespace(gpu).tile(block, -(-size // block.nbytes))[:elements]
    synchronize(gpu)
    return tile


def _seconds_each(work: Callable[[], object], gpu: bool, at_least: float) -> float:
    """Return the median time of the work, over as many repeats as fill `at_least` seconds, and one at least."""
    times: list[float] = []
    total_seconds = 0.0
    while not times or total_seconds < at_least:
        began = time.perf_counter()
        work()
        synchronize(gpu)
        times.append(time.perf_counter() - began)
        total_seconds += times[-1]
    return statistics.median(times)


def _gemm_rate(largest: int, gpu: bool) -> float:
    def product(side: int) -> Callable[[], object]:
        matrix = _random_tile(_ITEMSIZE * side**2, gpu).reshape(side, side)
        # The cost of new memory for a result belongs to the memory's bandwidth.
        return partial(namespace(gpu).matmul, matrix, matrix, out=matrix.copy())

    side = min(256, math.isqrt(largest // _ITEMSIZE))
    product(side)()  # The first call starts the library.
    while _seconds_each(product(side), gpu, 0) < _SECONDS / 8 and _ITEMSIZE * (2 * side) ** 2 <= largest:
        side *= 2
    return 2 * side**3 / _seconds_each(product(side), gpu, 2 * _SECONDS)


def _memory_bandwidth(largest: int, gpu: bool) -> float:
    tile = _random_tile(min(largest, 1 << (28 if gpu else 26)), gpu)
    negate = partial(namespace(gpu).negative, tile)
    negate()
    return 2 * tile.nbytes / _seconds_each(negate, gpu, _SECONDS)
