"""What the driver needs from a place to run: this process, or a Dask cluster."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from daskmap.compiler.executable import Arguments, Executable
from daskmap.io.tiles import Persisted
from daskmap.io.zarr.targets import Target
from daskmap.program.layout import Layout
from daskmap.program.op import Array
from daskmap.program.program import Variable
from daskmap.program.values import Source
from daskmap.runtime.trace import Measurement
from daskmap.topology import Topology

MakeTarget = Callable[[Variable], Target]
"""Makes the array in storage that a result goes to, once the plan has chosen its chunks."""


@dataclass(frozen=True, slots=True)
class RunOptions:
    """The options of a run that its plan does not depend on."""

    is_budget_given: bool = False
    """Whether the user set the memory budget. Otherwise it follows what the workers have free."""
    scratch: Path | None = None
    """The directory through which intermediate results may pass."""
    progress: bool | None = False
    tf32: bool = False
    to_gpu: bool = False
    """Whether results that come to the client are CuPy arrays."""
    make_targets: Sequence[MakeTarget] = ()
    """One for each result, if they go to storage."""
    measured: bool = False
    will_repeat: bool = False
    """Whether the same Executable is expected to run again, so that the workers should keep its code from the start."""


@dataclass(frozen=True, slots=True)
class RunResult:
    """What a backend returns from a run."""

    results: Sequence[Persisted] | Sequence[Array]
    """Arrays if the plan brings them to the client, and nothing if it stores its results."""
    client_bytes: int
    """The bytes that went between the client and the devices."""
    measurement: Measurement | None


class Backend(Protocol):
    """A snapshot of some devices and of where the inputs lie on them. One serves one call of the driver."""

    @property
    def topology(self) -> Topology: ...

    @property
    def gpu(self) -> bool: ...

    def locate(self, sources: Sequence[Source]) -> dict[Source, Layout]:
        """Return the layouts of those sources whose tiles are on the devices."""
        ...

    def free_memory(self, executable: Executable, arguments: Arguments, refresh: bool = False) -> int:
        """Return the memory of each device that other data leaves to this run. `refresh` takes a new snapshot."""
        ...

    def run(self, executable: Executable, arguments: Arguments, options: RunOptions) -> RunResult:
        """Run it. Tiles left on a cluster may still be in the making when this returns, unless the run is measured."""
        ...

    def set_recovery(self, tiles: Persisted, executable: Executable, arguments: Arguments, options: RunOptions) -> None:
        """From now on, replace lost tiles of this tensor by running the executable, whose one result equals it."""
        ...
