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

_OTHERS = "; or use daskmap.stencil"


class StencilSweep:
    """`stencil` on one NumPy or CuPy array, compiled once for its shape, dtype and device."""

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
        """`x` is an example, and is not kept. Arrays among the coefficients are, and each call reads them afresh.

        `degree` is the most steps in one pass over memory. On a GPU, `tune` times the model's five best
        configurations, and remembers the fastest for all later sweeps like this one.
        """
        x = plain_array(x, "x", _OTHERS)
        self._shape, self._dtype, self._device = x.shape, x.dtype, device_of(x)
        check_current(self._device)
        self._steps, degree = step_count(steps), degree_of(degree)
        domain, self._fields = bind_update(update, x.shape, x.dtype, boundary, value, coefficients, self._coefficient)
        self._sweep = None
        self._spares: list[Array] = []
        """Grids between passes, one for each call at a time. A CPU would fault a new one in at each call."""
        if self._steps and all(axis.updated for axis in domain.axes):
            self._sweep = Sweep(domain, whole(x.shape), len(self._fields), self._steps, on_gpu(x), degree)
            if tune and on_gpu(x):
                self._sweep.tune(x, self._typed_fields())

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_spares": []}

    @property
    def degree(self) -> int:
        return self._sweep.kernel.degree if self._sweep else 0

    def __repr__(self) -> str:
        steps = format_count(self._steps, "step")
        return f"<StencilSweep of {steps} at degree {self.degree}, shape={self._shape}, dtype={self._dtype}>"

    def __call__(self, x: Array, *, out: Array | None = None) -> Array:
        """Gives `out`, which may be `x` itself, or a new array."""
        check_current(self._device)
        self._check(x, "x")
        xp, fields = namespace_of(x), self._typed_fields()
        if out is None:
            out = aligned_empty(self._shape, self._dtype, on_gpu(x))
        else:
            self._check(out, "out")
            check_writable(out)
            x, *fields = (each.copy() if xp.may_share_memory(each, out) else each for each in (x, *fields))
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
        if plain_array(array, name, _OTHERS).shape != self._shape:
            raise ValueError(f"{name} has shape {array.shape}, and the sweep was prepared for {self._shape}")
        if (array.dtype, device_of(array)) != (self._dtype, self._device):
            raise TypeError(f"{name} must be {self._dtype}, and on the device that the sweep was prepared for")

    def _coefficient(self, given: Any) -> Array:
        if isinstance(given, list | tuple):
            return to_device(np.asarray(given), gpu=self._device is not None)
        if device_of(given := plain_array(given, "a coefficient", _OTHERS)) != self._device:
            raise TypeError("a coefficient must be on the device of x")
        return given

    def _typed_fields(self) -> list[Array]:
        return [convert(field, self._dtype) for field in self._fields]
