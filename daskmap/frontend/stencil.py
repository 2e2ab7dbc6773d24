"""The public face of a stencil that was read from C."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from daskmap.formatting import format_count
from daskmap.frontend.form import Form
from daskmap.program.box import Shape
from daskmap.program.op import DType


class Stencil:
    """An update for `stencil` and `prepared.StencilSweep`. Made by `Stencil.from_c`."""

    def __init__(self, form: Form, dtype: DType) -> None:
        self._form, self._dtype = form, dtype

    @classmethod
    def from_c(
        cls,
        source: str | os.PathLike[str],
        *,
        define: Mapping[str, object] | None = None,
        include: Iterable[str | os.PathLike[str]] = (),
    ) -> "Stencil":
        """Reads the loops between `#pragma scop` and `#pragma endscop`, in a C file's text or at a `Path`.

        `define` and `include` are a compiler's -D and -I. C that is no stencil raises `FormatError`, with its line.
        """
        from daskmap.frontend import c_nest

        if not isinstance(source, str | os.PathLike):
            raise TypeError(f"from_c takes C source as a str, or a Path, not {type(source).__name__}")
        if isinstance(source, str) and "\n" not in source and Path(source).suffix[1:].isalpha():
            source = Path(source)  # No source is one line, since each pragma takes one.
        directories = [include] if isinstance(include, str | os.PathLike) else include
        given = source if isinstance(source, str) else Path(source)
        return cls(*c_nest.read(given, define or {}, map(Path, directories)))

    @property
    def ndim(self) -> int:
        return self._form.update.rank

    @property
    def radius(self) -> Shape:
        """Along each axis."""
        return self._form.update.radius

    @property
    def dtype(self) -> DType:
        """That the source declares. A sweep computes in the dtype of the grid that it is given."""
        return self._dtype

    @property
    def coefficients(self) -> tuple[str, ...]:
        """The names of the arrays and numbers that it needs, in the order in which the formula first reads them."""
        return tuple(dict.fromkeys(field.name for field in self._form.fields))

    def __repr__(self) -> str:
        points = format_count(sum(not each.array for each in self._form.update.taps), "point")
        needs = f", coefficients {', '.join(self.coefficients)}" * bool(self.coefficients)
        return f"<Stencil of {points}, {self.dtype}, radius {self.radius}, borders {self._form.margins}{needs}>"
