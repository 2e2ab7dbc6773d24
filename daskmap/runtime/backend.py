"""What the rest of daskmap needs from a place to run."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from daskmap.io.tiles import Persisted
from daskmap.lowering.graph import TaskGraph
from daskmap.program.box import Layout
from daskmap.program.op import Array
from daskmap.program.program import Program
from daskmap.program.values import Source
from daskmap.runtime.ledger import Measurement
from daskmap.topology import Topology


@dataclass(frozen=True, slots=True)
class Outcome:
    results: list[Persisted] | list[Array]
    client_bytes: int
    measurement: Measurement | None


@dataclass(frozen=True, slots=True)
class Delivery:
    to_client: bool
    to_gpu: bool = False
    measured: bool = False


class Backend(Protocol):
    """Serves one plan: it remembers where it found each resident tensor."""

    @property
    def topology(self) -> Topology: ...

    def locate(self, source: Source) -> Layout | None: ...

    def run(self, program: Program, graph: TaskGraph, delivery: Delivery) -> Outcome:
        """Tiles left on a cluster may still be in the making when this returns, unless the run is measured."""
        ...


def client_for(sources: Sequence[Source]) -> Any | None:
    """The client that holds these sources' tiles; else the current one; else None."""
    if "distributed" not in sys.modules:
        return None
    from daskmap.runtime.cluster import likely_client

    return likely_client(sources)
