"""Measures a cluster's speeds, with tasks and transfers like those of a run."""

import itertools
import math
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from distributed import Client, Future

from daskmap.errors import DaskmapError
from daskmap.kernels.arrays import finish_work, namespace
from daskmap.kernels.transfer import to_device
from daskmap.program.op import Array
from daskmap.runtime.cluster import serialize
from daskmap.runtime.cluster.discovery import discover
from daskmap.runtime.cluster.waiting import HealthMonitor, Interrupted, wait_for_futures, wait_with_checks
from daskmap.runtime.interpreter import Action, execute, place, to_host
from daskmap.topology import Calibration, Device, Link

_SECONDS = 0.4
"""A measurement grows until it takes this long, so that fixed costs are small beside it."""
_LARGEST = 1 << 30
_REPEATS, _HOPS, _TASKS = 3, 20, 1000

Pair = tuple[Device, Device]


def calibrate(client: Client) -> Calibration:
    try:
        return _Bench(client).calibration()
    except (Interrupted, OSError):
        raise DaskmapError("a worker or the scheduler left while the cluster was being measured") from None


class _Bench:
    def __init__(self, client: Client) -> None:
        self._client, self._devices = client, discover(client)
        self._vigil = HealthMonitor(client, dict(zip(self._devices.addresses, self._devices.ids, strict=True)), _TASKS)
        self._largest = min(self._devices.free_memory({}) // 8, _LARGEST)
        """Bytes of one array."""

    def calibration(self) -> Calibration:
        topology = self._devices.topology
        nodes = [[int(device) for device in row if device >= 0] for row in topology.members[:2]]
        ring = list(itertools.pairwise([*nodes[0], nodes[0][0]])) if len(nodes[0]) > 1 else []
        across = list(zip(*nodes, strict=False)) if len(nodes) > 1 else []
        return Calibration(
            node_sizes=topology.node_sizes,
            device_memory=topology.device_memory,
            gpu=self._devices.gpu,
            protocol=self._devices.protocol,
            flop_rate=self._slowest(partial(_gemm_rate, self._largest)),
            memory_bandwidth=self._slowest(partial(_memory_bandwidth, self._largest)),
            within_nodes=self._link(ring, streams=1) if ring else None,
            between_nodes=self._link(across + [pair[::-1] for pair in across], len(across)) if across else None,
            client_bandwidth=self._bandwidth(self._download_seconds),
            task_seconds=min(self._timed(self._idle_tasks) for _ in range(_REPEATS)) / _TASKS,
        )

    def _submit(self, device: Device, action: Action, *inputs: Future[Any], threads: int | None = None) -> Future[Any]:
        arguments = action, "calibration", self._devices.gpu, threads, len(inputs), *inputs
        return self._client.submit(execute, *arguments, workers=[self._devices.addresses[device]], pure=False)

    def _finished(self, futures: list[Future[Any]]) -> list[Future[Any]]:
        wait_with_checks(self._client, partial(wait_for_futures, futures), self._vigil.check_workers)
        return futures

    def _gathered(self, futures: list[Future[Any]]) -> list[Any]:
        return wait_with_checks(self._client, partial(self._client.gather, futures), self._vigil.check_workers)

    def _timed(self, start: Callable[[], list[Future[Any]]]) -> float:
        began = time.perf_counter()
        self._finished(start())
        return time.perf_counter() - began

    def _slowest(self, rate: Action) -> float:
        """All devices work at once, since they may share cores, memory channels or a GPU."""
        threads = enumerate(self._devices.blas_threads)
        return min(self._gathered([self._submit(device, rate, threads=count) for device, count in threads]))

    def _idle_tasks(self) -> list[Future[Any]]:
        addresses = self._devices.addresses[:_TASKS]
        shares = ((address, range(n, _TASKS, len(addresses))) for n, address in enumerate(addresses))
        return [task for at, share in shares for task in self._client.map(abs, share, workers=[at], pure=False)]

    def _link(self, pairs: Sequence[Pair], streams: int) -> Link:
        """`streams` of the pairs share the link in each direction."""
        latency = min(self._timed(partial(self._relay, pairs[0])) for _ in range(_REPEATS)) / _HOPS
        return Link(streams * self._bandwidth(partial(self._transfer_seconds, pairs)), latency)

    def _relay(self, pair: Pair) -> list[Future[Any]]:
        tile = self._submit(pair[0], partial(_tile, 8))
        for hop in range(_HOPS):
            tile = self._sent(tile, pair[hop % 2], pair[1 - hop % 2])
        return [tile]

    def _sent(self, tile: Future[Any], source: Device, target: Device) -> Future[Any]:
        piece = self._submit(source, partial(serialize.send, self._devices.sends_from_gpus, place), tile)
        return self._submit(target, place, piece)

    def _transfer_seconds(self, pairs: Sequence[Pair], size: int) -> float:
        tiles = self._finished([self._submit(source, partial(_tile, size)) for source, _ in pairs])
        return self._timed(lambda: [self._sent(tile, *pair) for tile, pair in zip(tiles, pairs, strict=True)])

    def _download_seconds(self, size: int) -> float:
        tiles = self._finished([self._submit(0, to_host, self._submit(0, partial(_tile, size)))])
        began = time.perf_counter()
        self._gathered(tiles)
        return time.perf_counter() - began

    def _bandwidth(self, seconds_for: Callable[[int], float]) -> float:
        fixed, size = min(seconds_for(8) for _ in range(_REPEATS)), min(1 << 20, self._largest)
        while seconds_for(size) < _SECONDS and 4 * size <= self._largest:
            size *= 4
        seconds = min(seconds_for(size) for _ in range(_REPEATS))
        return size / max(seconds - fixed, seconds / 4)


def _tile(size: int, inputs: Sequence[Array], gpu: bool) -> Array:
    """Random, since compression flatters a link on equal values, and so does a GPU's power limit its GEMM."""
    block = to_device(namespace(gpu=False).random.default_rng(0).random(min(size // 8, 1 << 17)), gpu)
    return namespace(gpu).tile(block, -(-size // block.nbytes))[: size // 8]


def _seconds_each(work: Callable[[], object], gpu: bool, at_least: float) -> float:
    began, count = time.perf_counter(), 0
    while not count or time.perf_counter() - began < at_least:
        work()
        finish_work(gpu)
        count += 1
    return (time.perf_counter() - began) / count


def _gemm_rate(largest: int, inputs: Sequence[Array], gpu: bool) -> float:
    def product(side: int) -> Callable[[], object]:
        matrix = _tile(8 * side**2, (), gpu).reshape(side, side)
        return partial(namespace(gpu).matmul, matrix, matrix)

    side = min(256, math.isqrt(largest // 8))
    product(side)()  # The first call starts the library.
    while _seconds_each(product(side), gpu, 0) < _SECONDS / 8 and 8 * (2 * side) ** 2 <= largest:
        side *= 2
    return 2 * side**3 / _seconds_each(product(side), gpu, 3 * _SECONDS)


def _memory_bandwidth(largest: int, inputs: Sequence[Array], gpu: bool) -> float:
    tile = _tile(min(largest, 1 << 28), (), gpu)
    negate = partial(namespace(gpu).negative, tile)
    negate()
    return 2 * tile.nbytes / _seconds_each(negate, gpu, _SECONDS)
