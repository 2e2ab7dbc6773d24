"""Turns the costs of the steps that follow tiles into the tables of the cost model."""

import itertools
from collections.abc import Callable, Container, Mapping

import numpy as np

from daskmap.mapping.cost.following import FollowingCost
from daskmap.mapping.cost.launch import launch_seconds
from daskmap.mapping.cost.tables import CostTable
from daskmap.mapping.cost.traffic import Exchange, bytes_by_device, listed_traffic
from daskmap.mapping.space.grids import Floats, Grids, Sharding
from daskmap.program.program import Program, TensorId
from daskmap.program.values import Origin
from daskmap.topology import Topology


def step_table(
    program: Program,
    number: int,
    cost: FollowingCost,
    topology: Topology,
    downloaded: Container[TensorId],
    launch_share: float,
) -> CostTable:
    """Return the step's seconds, with those of sending its results to the client. `settled_memory` has its memory."""
    rates = topology.rates
    totals = cost.totals | {"client_bytes": 0.0}
    totals["overhead_seconds"] += launch_share * launch_seconds(rates, cost.devices_used)
    for tensor in program.steps[number].outputs:
        variable = program.tensors[tensor]
        if tensor in downloaded and variable.layout:
            totals["client_bytes"] += variable.nbytes
            totals["transfer_seconds"] += variable.nbytes / rates.client_bandwidth
            totals["overhead_seconds"] += len(variable.layout.holders) * rates.dispatch_seconds
    seconds = totals["compute_seconds"] + totals["transfer_seconds"] + totals["overhead_seconds"]
    is_relayed = bool(topology.host and topology.host.relays_pieces)
    arrays: dict[str, Floats] = {name: np.full(1, float(total)) for name, total in totals.items()}
    return CostTable(np.full(1, seconds), np.zeros(1), arrays, host_bytes=float(cost.in_flight_bytes * is_relayed))


def settled_memory(
    program: Program,
    costs: Mapping[int, FollowingCost],
    topology: Topology,
    lifetime: Callable[[TensorId], range],
    downloaded: Container[TensorId],
) -> list[tuple[range, CostTable]]:
    """Return what these steps and their results add to the fullest device's resident inputs, for runs of steps.

    All of that is known for each device. So one that holds less of the inputs may hold more of the rest.
    """
    resident_bytes = np.zeros(topology.devices)
    changes = np.zeros((len(program.steps) + 1, topology.devices))
    tables = []
    for tensor, variable in enumerate(program.tensors):
        if not variable.layout:
            continue
        by_device = bytes_by_device(variable, topology)
        if variable.origin is Origin.RESIDENT:
            resident_bytes += by_device
            continue
        during = lifetime(tensor)
        changes[during.start] += by_device
        changes[during.stop] -= by_device
        if tensor in downloaded:
            tables.append((during, CostTable(np.zeros(1), np.zeros(1), {}, host_bytes=float(by_device.max()))))
    for step, cost in costs.items():
        changes[step] += cost.buffer_bytes
        changes[step + 1] -= cost.buffer_bytes

    added_bytes = (resident_bytes + np.cumsum(changes[:-1], axis=0)).max(axis=1) - resident_bytes.max()
    for nbytes, run in itertools.groupby(range(len(added_bytes)), key=added_bytes.__getitem__):
        steps = list(run)
        tables.append((range(steps[0], steps[-1] + 1), CostTable(np.zeros(1), np.full(1, nbytes), {})))
    return tables


def gather_table(exchange: Exchange, holder: Grids | None, grids: Grids, topology: Topology) -> CostTable:
    """Return what `exchange_cost` does, for a step that follows tiles and reads a tensor that a mapping lays out."""
    assert isinstance(exchange.held, Sharding)
    rates = topology.rates
    layouts = grids if holder is None else holder
    devices = listed_traffic(exchange, layouts, topology, by_node=False)
    nodes = listed_traffic(exchange, layouts, topology, by_node=True)
    device_bytes = devices.busiest * exchange.itemsize
    moves = device_bytes > 0
    device_seconds = device_bytes * (1 / rates.intra_node_bandwidth + 2 / rates.memory_bandwidth)
    node_seconds = nodes.busiest * exchange.itemsize / rates.inter_node_bandwidth
    transfer_seconds = device_seconds + node_seconds + moves * rates.latency
    tiles = layouts.tile_counts(exchange.held).prod(axis=0)[:, None]
    overhead_seconds = moves * tiles * rates.message_seconds

    def shaped(column: Floats) -> Floats:
        return column[:, 0] if holder is None else np.repeat(column, len(grids), axis=1)

    totals = {
        "inter_node_bytes": nodes.total * exchange.itemsize,
        "intra_node_bytes": (devices.total - nodes.total) * exchange.itemsize,
        "transfer_seconds": transfer_seconds,
        "overhead_seconds": overhead_seconds,
    }
    seconds = shaped(transfer_seconds + overhead_seconds)
    in_flight_bytes = shaped(2 * device_bytes)
    host_bytes = in_flight_bytes if topology.host and topology.host.relays_pieces else 0.0
    return CostTable(seconds, in_flight_bytes, totals if seconds.size == 1 else {}, host_bytes)
