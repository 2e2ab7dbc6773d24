"""What the rest of daskmap needs from a place to run."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from daskmap.io.stores import Target
from daskmap.io.tiles import Persisted
from daskmap.lowering.graph import TaskGraph
from daskmap.mapping.request import Request
from daskmap.mapping.schedule import Schedule
from daskmap.program.layout import Layout
from daskmap.program.op import Array
from daskmap.program.program import Program, Variable
from daskmap.program.streaming import streamed
from daskmap.program.values import Source
from daskmap.runtime.ledger import Measurement
from daskmap.topology import Topology


@dataclass(frozen=True, slots=True)
class Work:
    """A plan to run, with the question that it answers, so that it can be asked again of other workers."""

    whole: Program
    """Before any tensor was chosen to stay in storage."""
    request: Request
    is_budget_given: bool
    """By the user. Otherwise it follows the room that the workers have."""
    schedule: Schedule
    graph: TaskGraph

    @property
    def program(self) -> Program:
        """Whose steps the schedule maps."""
        return streamed(self.whole, self.schedule.stored)


@dataclass(frozen=True, slots=True)
class Delivery:
    to_client: bool = False
    to_gpu: bool = False
    target: Callable[[Variable], Target] | None = None
    """Makes the array in storage that the result goes to."""
    scratch: Path | None = None
    """The directory through which intermediate results may pass."""
    measured: bool = False
    progress: bool | None = False
    tf32: bool = False


@dataclass(frozen=True, slots=True)
class Outcome:
    results: Sequence[Persisted] | Sequence[Array]
    client_bytes: int
    measurement: Measurement | None


class Backend(Protocol):
    """Serves one plan: it remembers where it found each resident tensor."""

    @property
    def topology(self) -> Topology: ...

    @property
    def gpu(self) -> bool: ...

    def locate(self, source: Source) -> Layout | None: ...

    def room(self, program: Program, afresh: bool = False) -> int:
        """The memory of each device that other data leaves to this program."""
        ...

    def run(self, work: Work, delivery: Delivery) -> Outcome:
        """Tiles left on a cluster may still be in the making when this returns, unless the run is measured."""
        ...


def client_for(sources: Sequence[Source]) -> Any | None:
    """The client that holds these sources' tiles; else the current one; else None."""
    if "distributed" not in sys.modules:
        return None
    from daskmap.runtime.cluster import likely_client

    return likely_client(sources)
