"""Machines to plan for."""

import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields, replace
from typing import TYPE_CHECKING, Any

from daskmap.api.arguments import node_sizes_of, parse_size
from daskmap.formatting import format_bytes
from daskmap.topology import Rates, Topology

if TYPE_CHECKING:
    from daskmap.runtime.cluster.backend import Client


def _with_rates(rates: Rates, given: dict[str, Any]) -> Rates:
    names = [field.name for field in fields(Rates)]
    for name in given.keys() - set(names):
        raise TypeError(f"Machine has no figure {name!r}; it has device_memory, {', '.join(names)}")
    return replace(rates, **{name: float(value) for name, value in given.items()})


def apply_calibration(found: Topology, gpu: bool) -> Topology:
    """A cluster's topology, with the speeds from the calibration that Dask's configuration names, if any."""
    import dask.config

    if not (path := dask.config.get("daskmap.calibration", None)):
        return found
    from daskmap.report.calibration import load

    if (calibration := load(path)).gpu != gpu:
        theirs, ours = ("CPU", "GPU") if gpu else ("GPU", "CPU")
        raise ValueError(f"daskmap.calibration is {path}, which is of {theirs} workers, but these are {ours} workers")
    return replace(found, rates=calibration.topology.rates)


@dataclass(frozen=True, init=False, repr=False)
class Machine:
    """The nodes and devices to plan for, and their speeds.

    `device_memory` is what a plan may use of each device. The `rates` are, in bytes, flops and seconds:
    `flop_rate`, `memory_bandwidth`, `intra_node_bandwidth`, `inter_node_bandwidth`, `client_bandwidth`,
    `storage_bandwidth`, `host_bandwidth`, `latency`, `task_seconds` and `half_precision_speedup`. They default to
    nominal figures for a cluster of H100 nodes.
    """

    _topology: Topology

    def __init__(
        self, nodes: int, devices_per_node: int | Sequence[int], device_memory: int | str = "80 GiB", **rates: float
    ) -> None:
        sizes, memory = node_sizes_of(nodes, devices_per_node), parse_size(device_memory, "device_memory")
        object.__setattr__(self, "_topology", Topology(sizes, memory, _with_rates(Rates(), rates)))

    @classmethod
    def from_client(cls, client: "Client", **figures: Any) -> "Machine":
        """The cluster's workers as devices. Speeds come from `figures`, else `daskmap.calibration`, or are nominal."""
        from daskmap.runtime.cluster.backend import ClusterBackend

        backend = ClusterBackend(client)
        return cls._of(apply_calibration(backend.topology, backend.gpu), **figures)

    @classmethod
    def load(cls, path: str | os.PathLike[str], **figures: Any) -> "Machine":
        """What `daskmap calibrate` saved. `figures` replace any of the constructor's arguments, `nodes` too."""
        from daskmap.report.calibration import load

        return cls._of(load(path).topology, **figures)

    @classmethod
    def _of(cls, topology: Topology, **figures: Any) -> "Machine":
        sizes = topology.node_sizes
        is_resized = figures.get("nodes", len(sizes)) != len(sizes)
        if is_resized and not topology.is_uniform and "devices_per_node" not in figures:
            raise ValueError(f"the machine has {topology}, so nodes= needs devices_per_node= too")
        own: dict[str, Any] = {"nodes": len(sizes), "devices_per_node": sizes[0] if topology.is_uniform else sizes}
        own |= {"device_memory": topology.device_memory, **asdict(topology.rates)}
        machine = cls(**own | figures)
        object.__setattr__(machine, "_topology", replace(machine._topology, host=topology.host))
        return machine

    @property
    def nodes(self) -> int:
        return len(self._topology.node_sizes)

    @property
    def devices_per_node(self) -> int | tuple[int, ...]:
        """A tuple if the nodes are unequal."""
        return self._topology.node_sizes[0] if self._topology.is_uniform else self._topology.node_sizes

    @property
    def device_memory(self) -> int:
        return self._topology.device_memory

    def _repr_html_(self) -> str:
        from daskmap.report.html.views import of_machine

        return of_machine(self._topology)

    def __repr__(self) -> str:
        rates = ", ".join(f"{name}={value:.3g}" for name, value in asdict(self._topology.rates).items())
        return (
            f"Machine(nodes={self.nodes}, devices_per_node={self.devices_per_node}, "
            f"device_memory={format_bytes(self.device_memory)!r}, {rates})"
        )
