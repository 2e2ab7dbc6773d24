"""A .npy file as a source.

It may be in C or Fortran order, and in either byte order.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from tokenize import TokenError
from typing import Any, Literal

import numpy as np

from daskmap.errors import FormatError
from daskmap.io.files import FileSource, Reader
from daskmap.kernels.checks import numeric_dtype
from daskmap.program.box import Shape, Slices, grow_block
from daskmap.program.op import Array
from daskmap.program.values import Source


@dataclass(frozen=True, eq=False, repr=False)
class NpySource(FileSource):
    """A .npy file, which is read through memory maps."""

    fortran_order: bool

    @property
    def _block_shape(self) -> Shape:
        """The shape of a block that is contiguous in the file."""
        if self.fortran_order:
            return grow_block(self.chunks, self.shape[::-1], self._block_elements)[::-1]
        return super()._block_shape

    def _allocate(self, shape: Shape) -> Array:
        return np.empty(shape, self.dtype, "F" if self.fortran_order else "C")

    @contextlib.contextmanager
    def _open_reader(self) -> Iterator[Reader]:
        array = self._require_unchanged(_map_file(self.path))
        order: Literal["C", "F"] = "F" if np.isfortran(array) else "C"
        with open(self.path, "rb") as file:
            # Pages count as the worker's memory while they are mapped, so each block has a map of its own.
            def read(slices: Slices) -> Array:
                return np.memmap(file, array.dtype, "r", array.offset, array.shape, order)[slices]

            yield read


def _map_file(path: str) -> Any:
    try:
        return np.lib.format.open_memmap(path, "r")
    except (SyntaxError, TokenError, TypeError, LookupError, OverflowError, RecursionError):
        # NumPy lets these through from its parser of the header, and from the map itself.
        raise FormatError(f"{path} is not a whole .npy file of numbers: its header is damaged") from None
    except ValueError as error:
        cause = "it is shorter than its header says" if "greater than file size" in str(error) else error
        raise FormatError(f"{path} is not a whole .npy file of numbers: {cause}") from None


def npy_source(path: str) -> Source:
    """Return the source for a .npy file. This reads only its header."""
    array = _map_file(path)
    dtype = numeric_dtype(array.dtype, path)
    chunks = (1,) * array.ndim
    fortran_order = bool(np.isfortran(array))
    return NpySource(array.shape, dtype, Path(path).name, path, chunks, fortran_order)
