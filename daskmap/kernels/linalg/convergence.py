"""The kernel that ends a run whose iteration has not converged."""

from dataclasses import dataclass

import numpy as np

from daskmap.program.box import Box
from daskmap.program.op import Array


@dataclass(frozen=True, slots=True)
class CheckConverged:
    """Passes its tile on if the error is within the tolerance, which NaN is not."""

    tolerance: float
    message: str
    """It may have the field `error`."""

    def __call__(self, box: Box, tile: Array, error: Array) -> Array:
        reached = error.item()
        if not reached <= self.tolerance:
            raise np.linalg.LinAlgError(self.message.format(error=reached))
        return tile
