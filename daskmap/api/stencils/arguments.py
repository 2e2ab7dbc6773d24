"""Checks a stencil's arguments, and binds its formula to a grid and coefficients."""

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from numbers import Real
from typing import Any, TypeAlias

import numpy as np

from daskmap.errors import check_limit
from daskmap.frontend.form import Field, Form
from daskmap.frontend.stencil import Stencil
from daskmap.frontend.tracing import traced
from daskmap.kernels.stencil.domain import Boundary, Domain
from daskmap.program.box import Shape
from daskmap.program.expr import FLOAT32, FLOAT64, is_bfloat16
from daskmap.program.op import DType

Updater: TypeAlias = Callable[..., Any] | Stencil
Coefficients: TypeAlias = Sequence[Any] | Mapping[str, Any]


def step_count(given: Any, name: str = "steps", least: int = 0) -> int:
    try:
        count = operator.index(given)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {given!r}") from None
    if count < least:
        raise ValueError(f"{name} must be at least {least}, not {count}")
    check_limit("steps of one stencil", count)
    return count


def degree_of(given: Any) -> int | None:
    return None if given is None else step_count(given, "degree", least=1)


def boundaries_of(given: Any, rank: int) -> list[Boundary]:
    names, known = list(given) if isinstance(given, list | tuple) else [given] * rank, [b.value for b in Boundary]
    if len(names) != rank or not all(isinstance(name, str) and name in known for name in names):
        raise ValueError(f"boundary must be one of {', '.join(map(repr, known))}, or {rank} of them, not {given!r}")
    return list(map(Boundary, names))


def bind_update(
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
    boundaries = boundaries_of(boundary, len(shape))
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
    function: Callable[..., Any]
    if isinstance(coefficients, Mapping):
        named, function = coefficients, partial(_by_keyword, update, list(coefficients))
    else:
        named, function = {f"coefficient {n}": each for n, each in enumerate(coefficients)}, update
    formula = traced(function, rank, len(named))
    return Form(formula, tuple(map(Field, named)), tuple((r, r) for r in formula.radius)), named


def _by_keyword(update: Callable[..., Any], names: list[str], grid: Any, *others: Any) -> Any:
    return update(grid, **dict(zip(names, others, strict=True)))


def _field(field: Field, given: Any, shape: Shape, as_array: Callable[[Any], Any]) -> Any:
    """A float, or else an array or a Tensor that has the grid's axes."""
    if isinstance(given, Real | np.bool_):
        return float(given)
    array = as_array(given)
    if array.dtype.kind not in "biuf" and not is_bfloat16(array.dtype):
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
