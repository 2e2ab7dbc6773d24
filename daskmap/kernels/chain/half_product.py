"""The kernel that makes half of a symmetric product. That half and its transpose add up to the whole."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import cast

from daskmap.kernels.arrays import aligned_empty, on_gpu
from daskmap.kernels.chain.blocks import is_computed, part_of
from daskmap.kernels.contraction import Contract
from daskmap.kernels.formula import fill
from daskmap.program.box import Box, blocks
from daskmap.program.op import Array, KernelAndArguments


@dataclass(frozen=True, slots=True)
class HalfProduct:
    """Cuts two indices into square cells. Of two mirror images it makes one, and leaves zeros in the other."""

    pair: tuple[int, int]
    side: int

    def __call__(
        self, box: Box, *tiles: Array, inner: Sequence[KernelAndArguments], check_stopped: Callable[[], None]
    ) -> Array:
        product = cast(Contract, inner[0].kernel)
        starts = [axis.start for axis in box]
        half = aligned_empty([len(box[index]) for index in product.output], product.dtype, on_gpu(tiles[0]))
        one, other = self.pair
        cell = list(box)
        for (rows,), (columns,) in itertools.product(*(blocks((box[index],), (self.side,)) for index in self.pair)):
            check_stopped()
            cell[one] = rows
            cell[other] = columns
            row = rows.start // self.side
            column = columns.start // self.side
            target = part_of(half, product.output, cell, starts)
            if row == column or is_computed(row, column):
                operands = [
                    part_of(tile, axes, cell, starts) for tile, axes in zip(tiles, product.operands, strict=True)
                ]
                factor = product.dtype.type(0.5 if row == column else 1)
                product.add_into(target, factor, tuple(cell), *operands, overwrites=True)
            else:
                fill(target, 0)
        return half
