"""Stencils: as a step of a program, and as an eager kernel."""

import operator
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any, TypeAlias

import numpy as np

from daskmap.api.creation import asarray
from daskmap.api.tensor import Tensor, TensorLike, view_of
from daskmap.errors import check_limit
from daskmap.frontend.form import Field, Form
from daskmap.frontend.stencil import Stencil
from daskmap.frontend.tracing import traced
from daskmap.kernels.arrays import aligned_empty, check_current, device_of, moved, namespace_of, on_gpu
from daskmap.kernels.stencil import Sweep, standalone
from daskmap.kernels.stencil.domain import Boundary, Domain
from daskmap.ops import stencil as ops
from daskmap.program.box import Shape, whole
from daskmap.program.expr import FLOAT32, FLOAT64
from daskmap.program.op import Array, DType

Updater: TypeAlias = Callable[..., Any] | Stencil
Coefficients: TypeAlias = Sequence[Any] | Mapping[str, Any]


def stencil(
    update: Updater,
    x: TensorLike,
    steps: int,
    boundary: str | Sequence[str] = "fixed",
    *,
    value: float = 0,
    coefficients: Coefficients = (),
) -> Tensor:
    """The grid `x` after so many steps, in each of which every cell takes the value of `update` on the old cells.

    `update` is a `Stencil`, or a function of relative indices such as `lambda u: (u[-1, 0] + u[1, 0]) / 2`, which takes
    each of the read-only `coefficients` after the grid. `boundary`, for all axes or for each, is "fixed" (the outer
    cells keep their values), "periodic", "constant" (`value` lies beyond the edge) or "reflect" (b a | a b).
    """
    grid, steps = view_of(x), _count(steps, "steps", least=0)
    domain, fields = _bound(update, grid.shape, grid.dtype, boundary, value, coefficients, asarray)
    return Tensor(ops.stencil(domain, grid, [view_of(field.astype(grid.dtype)) for field in fields], steps))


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
        self._shape, self._dtype, self._device = _array(x, "x").shape, x.dtype, device_of(x)
        check_current(self._device)
        self._steps, degree = _count(steps, "steps", least=0), degree if degree is None else _count(degree, "degree", 1)
        domain, self._fields = _bound(update, x.shape, x.dtype, boundary, value, coefficients, self._coefficient)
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
        return (
            f"<StencilSweep of {self._steps} steps at degree {self.degree}, shape={self._shape}, dtype={self._dtype}>"
        )

    def __call__(self, x: Array, *, out: Array | None = None) -> Array:
        """Gives `out`, which may be `x` itself, or a new array."""
        check_current(self._device)
        self._check(x, "x")
        xp, fields = namespace_of(x), self._typed_fields()
        if out is None:
            out = aligned_empty(self._shape, self._dtype, on_gpu(x))
        else:
            self._check(out, "out")
            if not on_gpu(out) and not out.flags.writeable:
                raise ValueError("out is read-only")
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
        if _array(array, name).shape != self._shape:
            raise ValueError(f"{name} has shape {array.shape}, and the sweep was prepared for {self._shape}")
        if (array.dtype, device_of(array)) != (self._dtype, self._device):
            raise TypeError(f"{name} must be {self._dtype}, and on the device that the sweep was prepared for")

    def _coefficient(self, given: Any) -> Array:
        if isinstance(given, list | tuple):
            return moved(np.asarray(given), gpu=self._device is not None)
        if device_of(_array(given, "a coefficient")) != self._device:
            raise TypeError("a coefficient must be on the device of x")
        return given

    def _typed_fields(self) -> list[Array]:
        return [field.astype(self._dtype, copy=False) for field in self._fields]


def cuda_program(update: Stencil, boundary: str | Sequence[str], value: float, degree: int | None) -> str:
    """In the configuration that the model ranks first on an H100, at the size of AN5D's benchmarks."""
    form, shape = update._form, {1: (2**28,), 2: (16384,) * 2, 3: (512,) * 3}[update.ndim]
    domain = form.domain(shape, update.dtype, _boundaries(boundary, update.ndim), value, form.fields)
    degree = degree if degree is None else _count(degree, "degree", least=1)
    return standalone.program(domain, {str(field): field.axes or () for field in form.fields}, degree)


def _array(given: Any, name: str) -> Array:
    if isinstance(given, np.ma.MaskedArray) or not (isinstance(given, np.ndarray) or on_gpu(given)):
        raise TypeError(f"{name} must be a NumPy or CuPy array, not {type(given).__name__}; or use daskmap.stencil")
    return given


def _count(given: Any, name: str, least: int) -> int:
    try:
        count = operator.index(given)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {given!r}") from None
    if count < least:
        raise ValueError(f"{name} must be at least {least}, not {count}")
    check_limit("steps of one stencil", count)
    return count


def _boundaries(given: Any, rank: int) -> list[Boundary]:
    names, known = list(given) if isinstance(given, list | tuple) else [given] * rank, [b.value for b in Boundary]
    if len(names) != rank or not all(isinstance(name, str) and name in known for name in names):
        raise ValueError(f"boundary must be one of {', '.join(map(repr, known))}, or {rank} of them, not {given!r}")
    return list(map(Boundary, names))


def _bound(
    update: Updater,
    shape: Shape,
    dtype: DType,
    boundary: Any,
    value: Any,
    coefficients: Coefficients,
    as_array: Callable[[Any], Any],
) -> tuple[Domain, list[Any]]:
    """Also gives the fields that are not numbers, with the grid's axes."""
    if dtype not in (FLOAT32, FLOAT64):
        raise TypeError(f"a stencil's grid is float32 or float64, not {dtype}. Convert it with astype.")
    if not 1 <= len(shape) <= 3:
        raise ValueError(f"a stencil's grid has 1 to 3 axes, and x has shape {shape}")
    if not isinstance(value, Real):
        raise TypeError(f"value must be a real number, not {type(value).__name__}")
    boundaries = _boundaries(boundary, len(shape))
    form, named = _form(update, len(shape), coefficients)
    fields = [_field(field, named[field.name], shape, as_array) for field in form.fields]
    domain = form.domain(shape, dtype, boundaries, float(value), fields)
    return domain, [each for each in fields if not isinstance(each, float)]


def _form(update: Updater, rank: int, coefficients: Coefficients) -> tuple[Form, Mapping[str, Any]]:
    if not isinstance(coefficients, list | tuple | Mapping):
        raise TypeError(f"coefficients must be a tuple, such as (k,), not {type(coefficients).__name__}")
    if isinstance(update, Stencil):
        names = update.coefficients
        if update.ndim != rank:
            raise ValueError(f"the stencil has {update.ndim} axes, and x has {rank}")
        named = coefficients if isinstance(coefficients, Mapping) else dict(zip(names, coefficients, strict=False))
        if len(coefficients) != len(names) or set(named) != set(names):
            given = list(coefficients) if isinstance(coefficients, Mapping) else len(coefficients)
            raise ValueError(f"the stencil takes the coefficients {list(names)}, and was given {given}")
        return update._form, named
    if not callable(update):
        hint = ". Read C with Stencil.from_c" * isinstance(update, str)
        raise TypeError(f"update must be a function or a Stencil, not {type(update).__name__}{hint}")
    if isinstance(coefficients, Mapping):
        named, function = (
            coefficients,
            lambda grid, *others: update(grid, **dict(zip(coefficients, others, strict=True))),
        )
    else:
        named, function = {f"coefficient {n}": each for n, each in enumerate(coefficients)}, update
    formula = traced(function, rank, len(named))
    return Form(formula, tuple(map(Field, named)), tuple((r, r) for r in formula.radius)), named


def _field(field: Field, given: Any, shape: Shape, as_array: Callable[[Any], Any]) -> Any:
    """A float, or else an array or a Tensor that has the grid's axes."""
    if isinstance(given, Real | np.bool_):
        return float(given)
    array = as_array(given)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{field.name} must be real, not {array.dtype}")
    axes = range(len(shape))[max(len(shape) - array.ndim, 0) :] if field.axes is None else field.axes
    key = (None,) * len(axes) if field.axes is None else field.key
    extents = [extent for extent, at in zip(array.shape, key, strict=False) if at is None]
    if (
        array.ndim != len(key)
        or any(at is not None and at >= extent for extent, at in zip(array.shape, key, strict=True))
        or any(extent not in (1, shape[axis]) for extent, axis in zip(extents, axes, strict=True))
    ):
        hint = " A table of weights needs no passing: the function can close over it." * (field.axes is None)
        raise ValueError(f"{field} does not suit a grid of shape {shape}: it has shape {array.shape}.{hint}")
    if key and not axes and isinstance(given, np.ndarray | list | tuple):
        return float(np.asarray(given)[key])
    ordered = array[(*(slice(None) if at is None else at for at in key), ...)].transpose(np.argsort(axes).tolist())
    return ordered[tuple(slice(None) if axis in axes else None for axis in range(len(shape)))]
