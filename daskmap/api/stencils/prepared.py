"""A stencil, compiled once and called often."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from daskmap.api.stencils.arguments import Coefficients, Updater, bind_update, degree_of, step_count
from daskmap.formatting import format_count
from daskmap.kernels.arithmetic import convert
from daskmap.kernels.arrays import aligned_empty, device_of, namespace_of, on_gpu
from daskmap.kernels.checks import check_current, check_writable, plain_array
from daskmap.kernels.stencil import Sweep
from daskmap.kernels.transfer import to_device
from daskmap.program.box import whole
from daskmap.program.op import Array

_LAZY_HINT = "; or use daskmap.stencil"
"""Ends the error for an argument that is neither a NumPy nor a CuPy array."""


class StencilSweep:
    """The eager form of `daskmap.stencil`, compiled once for the shape, dtype and device of a NumPy or CuPy grid.

    C table elements at constant subscripts, such as `w[2]`, are compiled in as numbers are. What `tune` finds also
    serves lazy programs with that stencil at about that size. On a CPU, a sweep of several passes keeps one spare grid
    between its calls.

    Parameters
    ----------
    update : callable or Stencil
        The new value of a cell, as for `daskmap.stencil`.
    x : NumPy or CuPy array
        An example of the grid, which is not kept. It has one to three axes, and is float32 or float64.
    steps : int
        The number of steps in one call.
    boundary : {"fixed", "periodic", "constant", "reflect"} or a sequence of them, default "fixed"
        What lies beyond the edges, as for `daskmap.stencil`.
    value : float, default 0
        The number beyond a "constant" boundary.
    coefficients : tuple or dict, optional
        As for `daskmap.stencil`. Arrays are kept, and each call reads them afresh; numbers are compiled in.
    degree : int, optional
        The most steps in one pass over memory. By default a model picks it.
    tune : bool, default False
        On a GPU, time the model's five best configurations, and remember the fastest for all later sweeps like this.

    Examples
    --------
    >>> from daskmap.prepared import StencilSweep
    >>> x = np.array([0.0, 0.0, 4.0, 0.0, 0.0])
    >>> diffuse = StencilSweep(lambda u: (u[-1] + u[1]) / 2, x, steps=2, boundary="periodic")
    >>> diffuse(x)
    array([1., 0., 2., 0., 1.])
    """

    def __init__(
        self,
        update: Updater,
        x: Array,
        steps: int,
        boundary: str | Sequence[str] = "fixed",
        *,
        value: float = 0,
        coefficients: Coefficients = (),
        degree: int | None = None,
        tune: bool = False,
    ) -> None:
        x = plain_array(x, "x", _LAZY_HINT)
        self._shape = x.shape
        self._dtype = x.dtype
        self._device = device_of(x)
        check_current(self._device)
        self._steps = step_count(steps)
        degree = degree_of(degree)
        domain, self._fields = bind_update(update, x.shape, x.dtype, boundary, value, coefficients, self._as_array)
        self._sweep = None
        """It stays None if no cell ever changes."""
        self._spares: list[Array] = []
        """Grids for between the passes, one for each concurrent call. A new one would cost a CPU its page faults."""
        if self._steps and all(axis.updated for axis in domain.axes):
            self._sweep = Sweep(domain, whole(x.shape), len(self._fields), self._steps, on_gpu(x), degree)
            if tune and on_gpu(x):
                self._sweep.tune(x, self._convert_fields())

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_spares": []}

    @property
    def degree(self) -> int:
        """The most steps that it takes in one pass over memory, or 0 if no cell ever changes."""
        return self._sweep.kernel.degree if self._sweep else 0

    def __repr__(self) -> str:
        steps = format_count(self._steps, "step")
        return f"<StencilSweep of {steps} at degree {self.degree}, shape={self._shape}, dtype={self._dtype}>"

    def __call__(self, x: Array, *, out: Array | None = None) -> Array:
        """Take the steps on a grid.

        Parameters
        ----------
        x : NumPy or CuPy array
            A grid of the shape, dtype and device that the sweep was prepared for.
        out : NumPy or CuPy array, optional
            Where to put the result. It may be `x` itself, at the cost of a copy.

        Returns
        -------
        array
            A new one, or else `out`.

        Examples
        --------
        >>> from daskmap.prepared import StencilSweep
        >>> x = np.array([0.0, 0.0, 4.0, 0.0, 0.0])
        >>> diffuse = StencilSweep(lambda u: (u[-1] + u[1]) / 2, x, steps=2, boundary="periodic")
        >>> for _ in range(2):
        ...     x = diffuse(x, out=x)
        >>> x
        array([1.  , 0.25, 1.5 , 0.25, 1.  ])
        """
        check_current(self._device)
        self._check(x, "x")
        fields = self._convert_fields()
        if out is None:
            out = aligned_empty(self._shape, self._dtype, on_gpu(x))
        else:
            self._check(out, "out")
            check_writable(out)
            x = _copy_if_overlapping(x, out)
            fields = [_copy_if_overlapping(field, out) for field in fields]
        if not self._sweep:
            out[...] = x
        elif on_gpu(x) or self._sweep.passes == 1:
            self._sweep(x, fields, out)
        else:
            try:
                spare = self._spares.pop()
            except IndexError:
                spare = aligned_empty(self._shape, self._dtype)
            self._sweep(x, fields, out, spare)
            self._spares.append(spare)
        return out

    def _check(self, array: Array, name: str) -> None:
        """Raise unless the array has the shape, dtype and device that the sweep was prepared for."""
        if plain_array(array, name, _LAZY_HINT).shape != self._shape:
            raise ValueError(f"{name} has shape {array.shape}, and the sweep was prepared for {self._shape}")
        if array.dtype != self._dtype or device_of(array) != self._device:
            raise TypeError(f"{name} must be {self._dtype}, and on the device that the sweep was prepared for")

    def _as_array(self, coefficient: Any) -> Array:
        """Return a coefficient as an array on the grid's device. Only a list or a tuple is copied there."""
        if isinstance(coefficient, list | tuple):
            return to_device(np.asarray(coefficient), gpu=self._device is not None)
        array = plain_array(coefficient, "a coefficient", _LAZY_HINT)
        if device_of(array) != self._device:
            raise TypeError("a coefficient must be on the device of x")
        return array

    def _convert_fields(self) -> list[Array]:
        """Return the present values of the coefficient arrays, in the grid's dtype."""
        return [convert(field, self._dtype) for field in self._fields]


def _copy_if_overlapping(array: Array, out: Array) -> Array:
    return array.copy() if namespace_of(out).may_share_memory(array, out) else array
