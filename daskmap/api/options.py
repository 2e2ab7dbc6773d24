"""The options that every function which plans or runs takes."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any, TypedDict

from daskmap.api.arguments import parse_size
from daskmap.api.machine import Machine, calibrated
from daskmap.io.urls import is_url
from daskmap.kernels.precision import PRECISIONS
from daskmap.mapping.request import STRATEGIES, Request
from daskmap.program.values import Source
from daskmap.runtime.backend import Backend, Delivery, client_for
from daskmap.runtime.local import LocalBackend, this_process


class Options(TypedDict, total=False):
    client: Any
    machine: Machine | None
    memory: int | str | None
    strategy: str
    spread: bool
    effort: float
    precision: str
    progress: bool | None


_DEFAULTS = {
    "memory": None,
    "strategy": "two-level",
    "spread": False,
    "effort": 1.0,
    "precision": "full",
    "progress": None,
}


@dataclass(frozen=True, slots=True)
class Setting:
    backend: Backend
    request: Request
    is_budget_given: bool
    delivery: Delivery


def setting_for(options: Options, sources: Sequence[Source], to_client: bool, beside: Path | None = None) -> Setting:
    """Intermediate results may pass through the configured scratch directory, or else one `beside` the output."""
    import dask.config

    for name in options.keys() - Options.__optional_keys__:
        raise TypeError(f"unknown option {name!r}; the options are {', '.join(Options.__annotations__)}")
    given: dict[str, Any] = dict(options)
    chosen = {name: given.get(name, dask.config.get(f"daskmap.{name}", value)) for name, value in _DEFAULTS.items()}
    machine, client = options.get("machine"), options.get("client")
    if machine is not None and not isinstance(machine, Machine):
        raise TypeError(f"machine= takes a daskmap.Machine, not {type(machine).__name__}")
    for name, known in (("strategy", STRATEGIES), ("precision", PRECISIONS)):
        if chosen[name] not in known:
            raise ValueError(f"{name} must be one of {', '.join(map(repr, known))}, not {chosen[name]!r}")
    if not isinstance(effort := chosen["effort"], Real) or not 0 < float(effort) < math.inf:
        raise ValueError(f"effort must be a positive number, not {effort!r}")
    if chosen["progress"] not in (None, True, False):
        raise ValueError(f"progress must be True, False or None, not {chosen['progress']!r}")
    named = dask.config.get("daskmap.scratch", None)
    if named and is_url(str(named)):
        raise ValueError("daskmap.scratch must be a directory that all workers share, not a URL")
    scratch = Path(os.path.abspath(os.path.expanduser(named))) if named else beside
    memory = None if chosen["memory"] is None else parse_size(chosen["memory"], "memory")

    backend: Backend
    if (client := client_for(sources) if client is None else client) is None:
        gpu = any(source.is_on_gpu for source in sources)
        topology = machine._topology if machine else this_process(gpu)
        backend = LocalBackend(topology, gpu)
    else:
        from daskmap.runtime.cluster import ClusterBackend

        backend = ClusterBackend(client, sources)
        topology = machine._topology if machine else calibrated(backend.topology, backend.gpu)
    search = chosen["strategy"], bool(chosen["spread"]), float(effort)
    request = Request(topology, memory or topology.device_memory, *search, to_client, may_spill=scratch is not None)
    delivery = Delivery(to_client, scratch=scratch, progress=chosen["progress"], tf32=chosen["precision"] == "tf32")
    return Setting(backend, request, bool(memory or machine), delivery)
