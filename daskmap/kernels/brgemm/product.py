"""Describes what a batch-reduce GEMM kernel computes: `store(epilogue(Σ AᵢBᵢ))`."""

from dataclasses import dataclass

from daskmap.program.expr import Expr
from daskmap.program.op import DType


@dataclass(frozen=True, slots=True)
class OperandLayout:
    """How the blocks of A or of B lie in memory. Strides are in bytes, and the rows of B must be contiguous."""

    dtype: DType
    row_stride: int
    column_stride: int
    is_listed: bool = False
    """Whether a table gives each block's offset. Otherwise the blocks are a stride apart."""


@dataclass(frozen=True, slots=True)
class Product:
    """A batch-reduce GEMM, with everything that its kernel's code depends on.

    The kernel takes these slots, in order:

    - the number of blocks;
    - for A and then for B: an address, and either the stride between blocks or the address of a table of offsets;
    - the address of each tile;
    - the scalars.
    """

    m: int
    n: int
    k: int
    dtype: DType
    """The dtype in which the kernel multiplies and sums."""
    a: OperandLayout
    b: OperandLayout
    store: Expr
    """The epilogue, which stores a formula of `total`, the scalars and the other tiles."""
    tiles: tuple[tuple[int, int], ...]
    """The row and column stride of each tile that the epilogue reads or writes. A row is contiguous or broadcast."""
    is_vnni: bool = False
    """Whether each row of B interleaves two rows of bfloat16."""

    @property
    def total(self) -> Expr:
        """The leaf that stands for Σ AᵢBᵢ in the epilogue."""
        return total_leaf(self.dtype)


def total_leaf(dtype: DType) -> Expr:
    """Return the leaf that stands for Σ AᵢBᵢ in the epilogue of a product of that dtype."""
    return Expr("total", dtype)
