"""A function of `numpy.linalg`, or of CuPy's."""

from dataclasses import dataclass
from typing import Any

from daskmap.kernels.arrays import namespace_of
from daskmap.program.op import Array


@dataclass(frozen=True, slots=True)
class Lapack:
    name: str
    options: tuple[tuple[str, Any], ...]

    @property
    def __name__(self) -> str:
        return self.name

    def __call__(self, *arrays: Array) -> Any:
        return getattr(namespace_of(*arrays).linalg, self.name)(*arrays, **dict(self.options))
