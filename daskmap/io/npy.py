"""A .npy file as a source."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from daskmap.errors import FormatError
from daskmap.io.files import FileSource, Reader
from daskmap.kernels.checks import numeric_dtype
from daskmap.program.box import Shape, grow_block
from daskmap.program.op import Array
from daskmap.program.values import Source


@dataclass(frozen=True, eq=False, repr=False)
class NpySource(FileSource):
    fortran_order: bool

    @property
    def _block(self) -> Shape:
        """One stretch of the file."""
        if self.fortran_order:
            return grow_block(self.chunks, self.shape[::-1], self._block_elements)[::-1]
        return super()._block

    def _empty(self, shape: Shape) -> Array:
        return np.empty(shape, self.dtype, "F" if self.fortran_order else "C")

    @contextlib.contextmanager
    def _reader(self) -> Iterator[Reader]:
        first = self._unchanged(_mapped(self.path))
        layout = first.dtype, "r", first.offset, first.shape, "F" if np.isfortran(first) else "C"
        # Pages count as the worker's memory while they are mapped, so each block has a map of its own.
        with open(self.path, "rb") as file:
            yield lambda slices: np.memmap(file, *layout)[slices]  # type: ignore[call-overload]


def _mapped(path: str) -> Any:
    try:
        return np.lib.format.open_memmap(path, "r")
    except ValueError as error:
        cause = "it is shorter than its header says" if "greater than file size" in str(error) else error
        raise FormatError(f"{path} is not a whole .npy file of numbers: {cause}") from None


def npy_source(path: str) -> Source:
    array = _mapped(path)
    dtype = numeric_dtype(array.dtype, path)
    return NpySource(array.shape, dtype, Path(path).name, path, (1,) * array.ndim, bool(np.isfortran(array)))
