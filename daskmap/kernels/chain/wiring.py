"""How a chain's inner steps pass blocks to each other, as plain data. Indices are the chain's sliced ones."""

import math
from dataclasses import dataclass

from daskmap.program.access import Axes
from daskmap.program.box import Shape
from daskmap.program.op import Combine, DType
from daskmap.program.spans import Window


@dataclass(frozen=True, slots=True)
class BlockTensor:
    """An operand of the chain, or a tensor that an inner step makes."""

    shape: Shape
    dtype: DType
    indices: Axes
    """The sliced index along each axis. A block has all of the other axes."""
    order: Shape
    """Its axes as they lie in memory, outermost first."""
    maker: int | None
    buffer: int | None

    def shape_in(self, lengths: Shape) -> Shape:
        """Return the shape of its part of a block with these lengths."""
        axes = zip(self.shape, self.indices, strict=True)
        return tuple([extent if index is None else lengths[index] for extent, index in axes])


@dataclass(frozen=True, slots=True)
class InnerCall:
    """The call of an inner step's kernel."""

    extents: Shape
    indices: Axes
    """The sliced index that each of the step's own indices is. A block has all of the others."""
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    dtypes: tuple[DType, ...]
    """For each output, its dtype until it is merged."""
    takes_target: bool
    """Whether the kernel writes into an array that it is given: a buffer, a result, or a sum."""
    terms: tuple[int, ...]
    """The reads whose makers add them straight into this step's result."""
    weighted: int | None
    """For a product with a vector, the read of a formula that is evaluated as it is summed."""
    is_absorbed: bool
    """Whether it makes one of these two kinds of read, and so runs only when its reader does."""


@dataclass(frozen=True, slots=True)
class Mirror:
    """A product that is symmetric in two sliced indices. Each block that is computed serves as its mirror image too."""

    position: int
    pair: tuple[int, int]
    transpose: Shape
    """Turns the product's block into its mirror image."""
    reads: tuple[int, ...]
    """For each read of the Op, the one that has the same tensor with the pair swapped."""


@dataclass(frozen=True, slots=True)
class Halos:
    """How far the windows of a chain's inner steps reach beyond a block."""

    reaches: tuple[Window, ...]
    """For each sliced index, what a block is widened to."""
    windows: tuple[tuple[Window | None, ...], ...]
    """For each read of the Op, what a widened block reads along each axis. None stands for all of it."""


@dataclass(frozen=True, slots=True)
class Wiring:
    """All that a chain's kernel needs, apart from the kernels of its inner steps."""

    block: Shape
    is_reduced: tuple[bool, ...]
    """For each sliced index, whether the results are partial ones, and whole along it."""
    tensors: tuple[BlockTensor, ...]
    calls: tuple[InnerCall, ...]
    operands: tuple[tuple[int, int], ...]
    """Each tensor that comes from outside, with the read of the Op that has it."""
    reads: tuple[Axes, ...]
    """For each read of the Op, the sliced index along each axis."""
    results: tuple[int, ...]
    combine: Combine
    mirror: Mirror | None
    halos: Halos | None = None

    def bytes_in_own_arrays(self, lengths: Shape) -> int:
        """Return what a block of these lengths gets from kernels that make arrays of their own."""
        made = (self.tensors[tensor] for call in self.calls if not call.takes_target for tensor in call.outputs)
        return sum(math.prod(tensor.shape_in(lengths)) * tensor.dtype.itemsize for tensor in made)

    @property
    def starts_from_zeros(self) -> bool:
        """Whether a box may leave parts of a result unwritten, so that every block adds to it."""
        along = {index for result in self.results for index in self.tensors[result].indices}
        return self.mirror is not None or any(self.is_reduced[index] for index in along if index is not None)
