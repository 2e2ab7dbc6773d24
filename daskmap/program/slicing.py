"""What the cost model knows of a *chain*: an Op whose kernel runs several inner steps, one block of its box at a time.

The tensors between those steps exist only as blocks. A chain's first indices are *sliced*, and its others are whole.
"""

from dataclasses import dataclass

from daskmap.program.box import Shape


@dataclass(frozen=True, slots=True)
class Amount:
    """Flops or bytes that are spread evenly along some sliced indices, and that each block along the others repeats."""

    indices: tuple[int, ...]
    total: float


Amounts = tuple[Amount, ...]


@dataclass(frozen=True, slots=True)
class Slicing:
    """The blocks of a chain, and all the work and memory that depend on their lengths."""

    block: Shape
    """For each sliced index, the most that one block takes of it."""
    inner_steps: int
    """How many kernels each block calls."""
    flops: Amounts
    half_precision_flops: Amounts
    counted_flops: Amounts
    """These three are as the inner Ops' `flops` and `counted_flops` have them."""
    outer_bytes: Amounts
    """What the inner steps read of the chain's operands, write of its results, and move by their `bytes_per_flop`."""
    inner_bytes: Amounts
    """What they write and read of the tensors between them."""
    buffers: tuple[Amounts, ...]
    """For each buffer, the tensors whose blocks take turns in it."""
    workspaces: tuple[Amounts, ...]
    """For each inner step, the temporaries of its kernel."""
    mirrored: tuple[int, int] | None
    """The two indices, if a product is computed for only half of the blocks along them. Its flops are halved."""
    halo: Shape = ()
    """For each sliced index, how much longer the inner steps' windows make each block. It is empty if none do."""
    has_costly_calls: bool = False
    """Whether a kernel is costly to start. Blocks are then few and large, and touching their memory first counts."""
