"""Calls a user's generalised ufunc on one box of its loop dimensions."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from daskmap.kernels.apply import check_returned, name_of
from daskmap.kernels.arrays import on_gpu, permute
from daskmap.kernels.transfer import to_device
from daskmap.program.access import Axes
from daskmap.program.box import Box, shape_of
from daskmap.program.op import Array, Write


@dataclass(frozen=True, slots=True)
class Gufunc:
    """The kernel. The function is written for NumPy, so on a GPU the tiles go to the host and back."""

    operands: tuple[Axes, ...]
    """For each tile, the axes that the function sees, as `permute` takes them."""
    writes: tuple[Write, ...]
    loop_count: int
    """How many indices are loop dimensions. They come first."""

    def __call__(self, box: Box, *tiles: Array, function: Callable[..., Any]) -> Any:
        extents = shape_of(box)
        shapes = [tuple(extents[index] for index in write.axes if index is not None) for write in self.writes]
        if all(extents[: self.loop_count]):
            returned = self._call(function, tiles)
        else:
            returned = [np.empty(shape, write.dtype) for shape, write in zip(shapes, self.writes, strict=True)]
        gpu = any(map(on_gpu, tiles))
        results = []
        for array, shape, write in zip(returned, shapes, self.writes, strict=True):
            checked = check_returned(np.asarray(array), shape, write.dtype, name_of(function))
            results.append(to_device(checked, gpu))
        return results[0] if len(results) == 1 else tuple(results)

    def _call(self, function: Callable[..., Any], tiles: tuple[Array, ...]) -> Any:
        """Return a sequence of the function's results."""
        on_host = (to_device(tile, gpu=False) for tile in tiles)
        # It gets copies, since a user's function may write to its arguments, and other tasks read these tiles too.
        returned = function(*(view.copy() for view in map(permute, on_host, self.operands)))
        if len(self.writes) == 1:
            return [returned]
        if not isinstance(returned, tuple | list) or len(returned) != len(self.writes):
            raise ValueError(f"{name_of(function)} was declared to return a tuple of {len(self.writes)} arrays")
        return returned
