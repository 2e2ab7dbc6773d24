"""What the mapper is asked for."""

import math
from dataclasses import dataclass

from daskmap.mapping.schedule import StepMapping
from daskmap.program.box import Shape
from daskmap.program.program import TensorId
from daskmap.topology import Topology

STRATEGIES = ("two-level", "flat", "greedy")


@dataclass(frozen=True, slots=True)
class Request:
    """Everything besides the program on which a Schedule depends."""

    topology: Topology
    memory: int
    """The budget of each device, in bytes."""
    strategy: str = "two-level"
    spread: bool = False
    """Whether each step must use as many devices as its extents allow."""
    effort: float = 1.0
    to_client: bool = False
    """Whether the results go to the client."""
    pins: tuple[tuple[TensorId, StepMapping], ...] = ()
    """Tensors, each with the mapping that the step which lays it out must take."""
    may_spill: bool = False
    """Whether there is a place in storage for intermediate results."""
    chunks: tuple[Shape | None, ...] = ()
    """The chunks of each stored result, where they are settled already. It is empty if none are."""
    is_output_remote: bool = False
    """Whether the stored results go to a URL, with many requests in flight."""
    host_cap: float = math.inf
    """The most bytes that one tensor or one exchange may take on a GPU's host."""
