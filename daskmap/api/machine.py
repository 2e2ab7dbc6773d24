"""Describes the machines that programs are planned for."""

import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields, replace
from typing import TYPE_CHECKING, Any

from daskmap.api.arguments import node_sizes_of, parse_size
from daskmap.formatting import format_bytes
from daskmap.topology import Rates, Topology

if TYPE_CHECKING:
    from daskmap.runtime.cluster.backend import Client


@dataclass(frozen=True, init=False, repr=False)
class Machine:
    """The nodes and devices to plan for, and their speeds.

    Give it as `machine=` to `plan`, to study a cluster that is not at hand. `Machine.from_client` describes one that
    is, and `Machine.load` one that was measured.

    Parameters
    ----------
    nodes : int
        The number of hosts.
    devices_per_node : int or sequence of int
        The workers in every node, or in each.
    device_memory : int or str, default "80 GiB"
        What a plan may use of each device, in bytes or as text.
    **rates : float
        Any of those below, in bytes, flops and seconds. The defaults are nominal figures for a cluster of H100 nodes.

    Other Parameters
    ----------------
    flop_rate : float, default 50e12
        The speed of a float64 GEMM on one device.
    half_precision_speedup : float, default 14
        How many times faster a product is in half precision.
    memory_bandwidth : float, default 2.5e12
        The bandwidth of a device's own memory.
    intra_node_bandwidth : float, default 300e9
        The bandwidth into one device from the others of its node, and out of it at the same time.
    inter_node_bandwidth : float, default 100e9
        The bandwidth into one node, and out of it at the same time. Its devices share it.
    client_bandwidth : float, default 1e9
        The bandwidth between the client and the cluster.
    storage_bandwidth : float, default 2e9
        The bandwidth between one device and its files, decoding included.
    host_bandwidth : float, default 10e9
        The bandwidth into a device for a tile that your code makes, as under `from_function`.
    copy_bandwidth : float, default 2.5e12
        The rate of transfers that would keep a device's own cores busy. Only what a slower link or slower storage takes
        beyond that can overlap with kernels, so a very low figure turns overlap off.
    cache_bytes : float, default 2**25
        The part of a device's cache that the blocks of a chain of steps may count on.
    latency : float, default 3e-4
        The time of one message between two devices, however small.
    task_seconds : float, default 2e-5
        The time that a device takes to interpret one task of the plan.
    start_seconds : float, default 5e-3
        The time that any run takes to get from the client to the devices and back.
    dispatch_seconds : float, default 3e-4
        The time that Dask's scheduler takes for each device of a run, and for each tile to or from the client.

    Examples
    --------
    >>> fast = dm.Machine(nodes=2, devices_per_node=2)
    >>> slow = dm.Machine(nodes=2, devices_per_node=2, flop_rate=1e12)
    >>> a = dm.symbol((20000, 20000))
    >>> dm.plan(a @ a, machine=slow).seconds > dm.plan(a @ a, machine=fast).seconds
    True
    """

    _topology: Topology

    def __init__(
        self, nodes: int, devices_per_node: int | Sequence[int], device_memory: int | str = "80 GiB", **rates: float
    ) -> None:
        node_sizes = node_sizes_of(nodes, devices_per_node)
        memory = parse_size(device_memory, "device_memory")
        object.__setattr__(self, "_topology", Topology(node_sizes, memory, _parse_rates(rates)))

    @classmethod
    def from_client(cls, client: "Client", **figures: Any) -> "Machine":
        """Describe a running cluster, with each of its workers as a device.

        The speeds are those of the file that `daskmap.calibration` names in Dask's configuration, or else nominal ones.
        Those of CPU workers are in `daskmap.topology.cpu_rates`, and the links of GPU workers depend on the transport.

        Parameters
        ----------
        client : dask.distributed.Client
            The cluster's client.
        **figures
            Any of the constructor's arguments, in place of what was found.

        Returns
        -------
        Machine

        Examples
        --------
        >>> with dm.local_cluster(nodes=1, devices_per_node=2) as client:
        ...     larger = dm.Machine.from_client(client, nodes=16)
        >>> larger.nodes, larger.devices_per_node
        (16, 2)
        """
        from daskmap.runtime.cluster.backend import ClusterBackend

        backend = ClusterBackend(client)
        return cls._of(apply_calibration(backend.topology, backend.gpu), **figures)

    @classmethod
    def load(cls, path: str | os.PathLike[str], **figures: Any) -> "Machine":
        """Read the sizes and the measured speeds that the command `daskmap calibrate` saved.

        Parameters
        ----------
        path : str or path-like
            The calibration's JSON file.
        **figures
            Any of the constructor's arguments, `nodes` too, in place of what was saved.

        Returns
        -------
        Machine

        Raises
        ------
        FormatError
            If the file is no calibration, or is of a later version.

        Examples
        --------
        With the calibration of two nodes of four GPUs in "machine.json":

        >>> machine = dm.Machine.load("machine.json", nodes=32)
        >>> machine.nodes, machine.devices_per_node
        (32, 4)
        """
        from daskmap.report.calibration import load_calibration

        return cls._of(load_calibration(path).topology, **figures)

    @classmethod
    def _of(cls, topology: Topology, **figures: Any) -> "Machine":
        """Return the Machine of a topology. The figures replace any of the constructor's arguments."""
        sizes = topology.node_sizes
        is_resized = figures.get("nodes", len(sizes)) != len(sizes)
        if is_resized and not topology.is_uniform and "devices_per_node" not in figures:
            raise ValueError(f"the machine has {topology}, so nodes= needs devices_per_node= too")
        defaults: dict[str, Any] = {
            "nodes": len(sizes),
            "devices_per_node": sizes[0] if topology.is_uniform else sizes,
            "device_memory": topology.device_memory,
            **asdict(topology.rates),
        }
        machine = cls(**defaults | figures)
        object.__setattr__(machine, "_topology", replace(machine._topology, host=topology.host))
        return machine

    @property
    def nodes(self) -> int:
        """The number of hosts."""
        return len(self._topology.node_sizes)

    @property
    def devices_per_node(self) -> int | tuple[int, ...]:
        """The number of devices in every node, or a tuple with that of each if they differ."""
        sizes = self._topology.node_sizes
        return sizes[0] if self._topology.is_uniform else sizes

    @property
    def device_memory(self) -> int:
        """The bytes that a plan may use of each device."""
        return self._topology.device_memory

    def _repr_html_(self) -> str:
        from daskmap.report.html.views import render_machine

        return render_machine(self._topology)

    def __repr__(self) -> str:
        rates = ", ".join(f"{name}={value:.3g}" for name, value in asdict(self._topology.rates).items())
        return (
            f"Machine(nodes={self.nodes}, devices_per_node={self.devices_per_node}, "
            f"device_memory={format_bytes(self.device_memory)!r}, {rates})"
        )


def apply_calibration(topology: Topology, gpu: bool) -> Topology:
    """Return a cluster's topology with the speeds of the calibration that Dask's configuration names, if any."""
    import dask.config

    path = dask.config.get("daskmap.calibration", None)
    if not path:
        return topology
    from daskmap.report.calibration import load_calibration

    calibration = load_calibration(path)
    if calibration.gpu != gpu:
        measured = "GPU" if calibration.gpu else "CPU"
        present = "GPU" if gpu else "CPU"
        raise ValueError(
            f"daskmap.calibration is {path}, which is of {measured} workers, but these are {present} workers"
        )
    return replace(topology, rates=calibration.topology.rates)


def _parse_rates(given: dict[str, Any]) -> Rates:
    """Return the given rates, with the nominal ones for the rest."""
    names = [field.name for field in fields(Rates)]
    if unknown := given.keys() - set(names):
        raise TypeError(f"Machine has no figure {unknown.pop()!r}; it has device_memory, {', '.join(names)}")
    return Rates(**{name: float(value) for name, value in given.items()})
