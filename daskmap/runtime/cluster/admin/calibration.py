"""Measures a cluster's speeds, with tasks and transfers like those of a run."""

import itertools
import math
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from distributed import Client, Future

from daskmap.errors import DaskmapError
from daskmap.kernels.arrays import namespace, synchronize
from daskmap.kernels.transfer import to_device
from daskmap.program.op import Array
from daskmap.runtime.cluster import serialize
from daskmap.runtime.cluster.discovery import discover
from daskmap.runtime.cluster.waiting import HealthMonitor, Interrupted, wait_for_futures, wait_with_checks
from daskmap.runtime.interpreter import Action, execute, place, to_host
from daskmap.topology import Calibration, Device, Link

_SECONDS = 0.4
"""A measurement grows until it takes this long, so that fixed costs are small beside it."""
_LARGEST_BYTES = 1 << 30
_REPEATS = 3
"""A time is the best of this many."""
_HOPS = 20
"""Latency is measured on a tile that goes back and forth this many times."""
_TASKS = 1000
"""The cost of a task is measured on this many that do nothing."""
_ITEMSIZE = 8
"""The measurements use float64."""

Pair = tuple[Device, Device]


def calibrate(client: Client) -> Calibration:
    """Measure the speeds of the cluster's devices, of its links and of its scheduler."""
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
        self._monitor = HealthMonitor(client, workers, _TASKS)
        self._largest = min(self._devices.free_memory({}) // 8, _LARGEST_BYTES)
        """The most bytes in one array."""

    def calibration(self) -> Calibration:
        topology = self._devices.topology
        nodes = [[int(device) for device in row if device >= 0] for row in topology.devices_by_node[:2]]
        ring = list(itertools.pairwise([*nodes[0], nodes[0][0]])) if len(nodes[0]) > 1 else []
        across = list(zip(*nodes, strict=False)) if len(nodes) > 1 else []
        and_back = across + [pair[::-1] for pair in across]
        return Calibration(
            node_sizes=topology.node_sizes,
            device_memory=topology.device_memory,
            gpu=self._devices.gpu,
            protocol=self._devices.protocol,
            flop_rate=self._slowest_rate(partial(_gemm_rate, self._largest)),
            memory_bandwidth=self._slowest_rate(partial(_memory_bandwidth, self._largest)),
            within_nodes=self._link(ring, streams=1) if ring else None,
            between_nodes=self._link(and_back, streams=len(across)) if across else None,
            client_bandwidth=self._bandwidth(self._download_seconds),
            task_seconds=_best_of(self._seconds_to_finish, self._submit_idle_tasks) / _TASKS,
        )

    def _submit(self, device: Device, action: Action, *inputs: Future[Any], threads: int | None = None) -> Future[Any]:
        gpu = self._devices.gpu
        address = self._devices.addresses[device]
        return self._client.submit(
            execute, action, "calibration", gpu, threads, len(inputs), *inputs, workers=[address], pure=False
        )

    def _wait(self, futures: list[Future[Any]]) -> list[Future[Any]]:
        wait_with_checks(self._client, partial(wait_for_futures, futures), self._monitor.check_workers)
        return futures

    def _gather(self, futures: list[Future[Any]]) -> list[Any]:
        return wait_with_checks(self._client, partial(self._client.gather, futures), self._monitor.check_workers)

    def _seconds_to_finish(self, start: Callable[[], list[Future[Any]]]) -> float:
        began = time.perf_counter()
        self._wait(start())
        return time.perf_counter() - began

    def _slowest_rate(self, rate: Action) -> float:
        """Return the least rate of any device. All work at once, since they may share cores, memory or a GPU."""
        threads = enumerate(self._devices.blas_threads)
        rates = [self._submit(device, rate, threads=count) for device, count in threads]
        return min(self._gather(rates))

    def _submit_idle_tasks(self) -> list[Future[Any]]:
        addresses = self._devices.addresses[:_TASKS]
        futures = []
        for first, address in enumerate(addresses):
            share = range(first, _TASKS, len(addresses))
            futures += self._client.map(abs, share, workers=[address], pure=False)
        return futures

    def _link(self, pairs: Sequence[Pair], streams: int) -> Link:
        """Measure the link between these pairs of devices. In each direction, `streams` of the pairs share it."""
        latency = _best_of(self._seconds_to_finish, partial(self._relay, pairs[0])) / _HOPS
        bandwidth = streams * self._bandwidth(partial(self._transfer_seconds, pairs))
        return Link(bandwidth, latency)

    def _relay(self, pair: Pair) -> list[Future[Any]]:
        """Send one element back and forth between the pair."""
        tile = self._submit(pair[0], partial(_random_tile, _ITEMSIZE))
        for hop in range(_HOPS):
            tile = self._send(tile, pair[hop % 2], pair[1 - hop % 2])
        return [tile]

    def _send(self, tile: Future[Any], source: Device, target: Device) -> Future[Any]:
        send = partial(serialize.send, self._devices.sends_from_gpus, place)
        return self._submit(target, place, self._submit(source, send, tile))

    def _transfer_seconds(self, pairs: Sequence[Pair], size: int) -> float:
        make_tile = partial(_random_tile, size)
        tiles = self._wait([self._submit(source, make_tile) for source, _ in pairs])

        def send_all() -> list[Future[Any]]:
            return [self._send(tile, *pair) for tile, pair in zip(tiles, pairs, strict=True)]

        return self._seconds_to_finish(send_all)

    def _download_seconds(self, size: int) -> float:
        tiles = self._wait([self._submit(0, to_host, self._submit(0, partial(_random_tile, size)))])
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
        return size / max(seconds - fixed, seconds / 4)


def _best_of(measure: Callable[[Any], float], argument: Any) -> float:
    return min(measure(argument) for _ in range(_REPEATS))


def _random_tile(size: int, inputs: Sequence[Array], gpu: bool) -> Array:
    """Return `size` bytes of random numbers.

    On equal values, compression would flatter a link, and a GPU's power limit would flatter its GEMM.
    """
    elements = size // _ITEMSIZE
    generator = namespace(gpu=False).random.default_rng(0)
    block = to_device(generator.random(min(elements, 1 << 17)), gpu)
    return namespace(gpu).tile(block, -(-size // block.nbytes))[:elements]


def _seconds_each(work: Callable[[], object], gpu: bool, at_least: float) -> float:
    """Return the mean time of the work, over as many repeats as fill `at_least` seconds, and one at least."""
    began = time.perf_counter()
    count = 0
    while not count or time.perf_counter() - began < at_least:
        work()
        synchronize(gpu)
        count += 1
    return (time.perf_counter() - began) / count


def _gemm_rate(largest: int, inputs: Sequence[Array], gpu: bool) -> float:
    def product(side: int) -> Callable[[], object]:
        matrix = _random_tile(_ITEMSIZE * side**2, (), gpu).reshape(side, side)
        return partial(namespace(gpu).matmul, matrix, matrix)

    side = min(256, math.isqrt(largest // _ITEMSIZE))
    product(side)()  # The first call starts the library.
    while _seconds_each(product(side), gpu, 0) < _SECONDS / 8 and _ITEMSIZE * (2 * side) ** 2 <= largest:
        side *= 2
    return 2 * side**3 / _seconds_each(product(side), gpu, 3 * _SECONDS)


def _memory_bandwidth(largest: int, inputs: Sequence[Array], gpu: bool) -> float:
    tile = _random_tile(min(largest, 1 << 28), (), gpu)
    negate = partial(namespace(gpu).negative, tile)
    negate()
    return 2 * tile.nbytes / _seconds_each(negate, gpu, _SECONDS)
