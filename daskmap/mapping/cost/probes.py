"""The nodes and devices at which an exchange is examined."""

from dataclasses import dataclass
from functools import lru_cache

from daskmap.topology import Topology

_FEW = 16
_SHARES = (0.09, 0.21, 0.43, 0.7, 1.0)


@dataclass(frozen=True, slots=True)
class Probes:
    nodes: tuple[int, ...]
    devices: tuple[int, ...]
    is_sample: bool
    """If so, the busiest of them may not be the busiest of all, and costs come out as lower bounds."""


@lru_cache(maxsize=1024)
def probes_for(topology: Topology, nodes: int, seats: int, exact: bool, mixed: bool) -> Probes:
    """For an exchange within the first `seats` devices of the first `nodes` nodes.

    Mappings of `mixed` sizes need a sample that is dense at the start, where the small ones lie.
    """
    members = topology.members[:nodes, :seats]
    devices = members[members >= 0]
    if exact or len(devices) <= _FEW:
        return Probes(tuple(range(nodes)), tuple(devices.tolist()), is_sample=False)

    def spread(count: int) -> list[int]:
        """So that, in any grid, some of these differ in each coordinate."""
        return sorted({*range(min(count, 3)), *(int((count - 1) * share) for share in _SHARES)})

    sizes = [min(size, seats) for size in topology.node_sizes]
    chosen = {int(members[0, seat]) for seat in (*spread(sizes[0])[::2], sizes[0] - 1)}
    chosen |= {int(members[node, (3 * n + 1) % sizes[node]]) for n, node in enumerate(spread(nodes))}
    if mixed:
        corner = [(node, seat) for node in range(min(nodes, 8)) for seat in range(min(sizes[node], 8))]
        chosen |= {int(members[node, seat]) for node, seat in corner if (node + 1) * (seat + 1) <= 8}
    return Probes(tuple(sorted({*spread(nodes), *range(min(nodes, 6 * mixed))})), tuple(sorted(chosen)), is_sample=True)
