"""What a batch-reduce GEMM kernel computes: `store(epilogue(Σ AᵢBᵢ))`."""

from dataclasses import dataclass

from daskmap.program.expr import Expr
from daskmap.program.op import DType

STACK_ROWS = 8
"""The fewest in a product of a stack."""


@dataclass(frozen=True, slots=True)
class Factor:
    dtype: DType
    row_stride: int
    column_stride: int
    """Strides are in bytes. B's columns are contiguous."""
    is_listed: bool = False
    """Whether a table gives each block's offset. Otherwise the blocks are a stride apart."""


@dataclass(frozen=True, slots=True)
class Product:
    """All that the kernel's code depends on.

    Its slots are the number of blocks; for A and for B, an address, and a stride or the address of a table; the
    address of each tile; and the scalars. A stack adds m, k, A's two strides, and its table's address and length.
    """

    m: int
    n: int
    k: int
    dtype: DType
    """In which it multiplies and sums."""
    a: Factor
    b: Factor
    store: Expr
    """Of a formula of `total`, scalars and the other tiles."""
    tiles: tuple[tuple[int, int], ...]
    """The row and column stride of each tile that the epilogue reads or writes. A row is contiguous or broadcast."""
    is_vnni: bool = False
    """Whether each row of B interleaves two rows of bfloat16."""
    is_stack: bool = False
    """Whether it makes many products, each at the offsets from A, B and the one tile in a row of a table.

    Its slots override m, k and A's strides, so that one kernel serves all tiles of a width. It is for CPUs only.
    """

    @property
    def total(self) -> Expr:
        return total(self.dtype)


def total(dtype: DType) -> Expr:
    return Expr("total", dtype)
