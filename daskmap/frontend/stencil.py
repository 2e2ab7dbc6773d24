"""The public face of a stencil that was read from C."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from daskmap.formatting import format_count
from daskmap.frontend.form import Form
from daskmap.kernels.stencil.taps import GRID
from daskmap.program.box import Shape
from daskmap.program.op import DType


class Stencil:
    """A stencil's update that was read from C, for `daskmap.stencil` and `daskmap.prepared.StencilSweep`.

    Make one with `Stencil.from_c`, and not by calling the class. An update in Python needs no Stencil: pass the
    function itself.

    Parameters
    ----------
    form : Form
        The formula, coefficients and borders that `from_c` found.
    dtype : numpy.dtype
        The type with which the source declares the grid.

    Examples
    --------
    >>> average = dm.Stencil.from_c('''
    ... void sweep(int steps, int n, double A[2][n]) {
    ... #pragma scop
    ...     for (int t = 0; t < steps; t++)
    ...         for (int i = 1; i < n - 1; i++)
    ...             A[(t+1)%2][i] = (A[t%2][i-1] + A[t%2][i+1]) / 2;
    ... #pragma endscop
    ... }''')
    >>> average
    <Stencil of 2 points, float64, radius (1,), borders ((1, 1),)>
    >>> dm.stencil(average, np.array([0.0, 0.0, 8.0, 0.0, 0.0]), steps=1).compute()
    array([0., 4., 0., 4., 0.])
    """

    def __init__(self, form: Form, dtype: DType) -> None:
        self._form = form
        self._dtype = dtype

    @classmethod
    def from_c(
        cls,
        source: str | os.PathLike[str],
        *,
        define: Mapping[str, object] | None = None,
        include: Iterable[str | os.PathLike[str]] = (),
    ) -> "Stencil":
        """Read the loops between `#pragma scop` and `#pragma endscop` in a C file.

        They are a loop over time, around one to three loops over space, around one assignment from one buffer to
        the other. The arrays and numbers whose values the source does not settle become `coefficients`.

        - The loops may have any names, and those over space any order and direction. Declarations such as
          `int now = t % 2;` may stand among them. Both buffers are assumed to start with the same border.
        - The formula may use arithmetic, comparisons, `&& || ! ?:`, casts, `sqrt`, `fabs`, `exp`, `log`, `tanh`,
          `rint`, `pow`, `fmax` and `fmin`. Constants fold by C's rules, so `1/4` is 0. All else is computed in the
          grid's dtype, whatever the source declares.
        - A variable, or a table's element at constant subscripts, is a constant if it has an initialiser and nothing
          can change or shadow it. Pass a coefficient with the axes that it has in the source; those that a loop indexes
          must have the grid's extents.
        - The depth of a fixed border comes from the loops' bounds and the array's declaration. If that gives no extent,
          or only a literal, `n` is read as the extent in `i < n - 1`, and as the count of inner cells in `i <= n`.
        - Of the rest of the file, only the declarations that the loops use are parsed. No compiler's predefined macros
          are set. C++'s `double w{1};` is not seen as a declaration: write `double w = 1;`.

        Parameters
        ----------
        source : str or os.PathLike
            The text of a whole C file, or its path. A string of one line with a suffix, such as "heat.c", is a path.
        define : mapping of str to object, optional
            Macros and their values, as with a compiler's -D.
        include : iterable of str or os.PathLike, optional
            Directories in which to look for headers, as with a compiler's -I. Headers that are not found are skipped.

        Returns
        -------
        Stencil
            The update. The grid's extents and the count of steps are given later, with the grid.

        Raises
        ------
        FormatError
            If the C is not such a stencil. The message gives the line and the reason.
        LimitExceeded
            If the source or the formula is too large, or nests too deeply.

        Examples
        --------
        >>> source = '''
        ... void sweep(int steps, int n, REAL A[2][n], REAL rate) {
        ... #pragma scop
        ...     for (int t = 0; t < steps; t++)
        ...         for (int i = 1; i < n - 1; i++)
        ...             A[(t+1)%2][i] = A[t%2][i] + rate * (A[t%2][i-1] - 2 * A[t%2][i] + A[t%2][i+1]);
        ... #pragma endscop
        ... }'''
        >>> heat = dm.Stencil.from_c(source, define={"REAL": "float"})
        >>> heat.ndim, heat.radius, heat.dtype, heat.coefficients
        (1, (1,), dtype('float32'), ('rate',))
        >>> x = np.array([0.0, 0.0, 8.0, 0.0, 0.0])
        >>> dm.stencil(heat, x, steps=1, coefficients={"rate": 0.25}).compute()
        array([0., 2., 4., 2., 0.])
        """
        from daskmap.frontend import c_nest  # It imports the preprocessor and the parser, which are slow to load.

        if not isinstance(source, str | os.PathLike):
            raise TypeError(f"from_c takes C source as a str, or a Path, not {type(source).__name__}")
        text_or_path = source if isinstance(source, str) and not _is_file_name(source) else Path(source)
        directories = [include] if isinstance(include, str | os.PathLike) else include
        form, dtype = c_nest.read_stencil(text_or_path, define or {}, map(Path, directories))
        return cls(form, dtype)

    @property
    def ndim(self) -> int:
        """The number of the grid's axes."""
        return self._form.update.rank

    @property
    def radius(self) -> Shape:
        """The largest offset at which the formula reads, along each axis."""
        return self._form.update.radius

    @property
    def dtype(self) -> DType:
        """The type with which the source declares the grid. A sweep computes in the dtype of the grid that it gets."""
        return self._dtype

    @property
    def coefficients(self) -> tuple[str, ...]:
        """The names of the arrays and numbers that it needs, in the order in which the formula first reads them."""
        return tuple(dict.fromkeys(field.name for field in self._form.fields))

    def __repr__(self) -> str:
        grid_taps = sum(tap.array == GRID for tap in self._form.update.taps)
        points = format_count(grid_taps, "point")
        needs = f", coefficients {', '.join(self.coefficients)}" if self.coefficients else ""
        return f"<Stencil of {points}, {self.dtype}, radius {self.radius}, borders {self._form.margins}{needs}>"


def _is_file_name(source: str) -> bool:
    # No source is one line, since each pragma takes one.
    return "\n" not in source and Path(source).suffix[1:].isalpha()
