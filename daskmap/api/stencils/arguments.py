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
from daskmap.frontend.tracing import trace_update
from daskmap.kernels.stencil.domain import Boundary, Domain
from daskmap.program.box import Shape
from daskmap.program.expr import FLOAT32, FLOAT64, is_bfloat16
from daskmap.program.op import DType

Updater: TypeAlias = Callable[..., Any] | Stencil
"""A stencil's update as the user gives it: a function of relative indices, or what was read from C."""
Coefficients: TypeAlias = Sequence[Any] | Mapping[str, Any]
"""The arrays and numbers that an update reads beside the grid, in order or by name."""


def step_count(given: Any, name: str = "steps", least: int = 0) -> int:
    """Check an argument that counts steps, and return it as an int."""
    try:
        count = operator.index(given)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {given!r}") from None
    if count < least:
        raise ValueError(f"{name} must be at least {least}, not {count}")
    check_limit("steps of one stencil", count)
    return count


def degree_of(given: Any) -> int | None:
    """Check a `degree` argument: the most steps in one pass over memory, or None to leave that to the model."""
    return None if given is None else step_count(given, "degree", least=1)


def boundaries_of(given: Any, rank: int) -> list[Boundary]:
    """Return the boundary of each of `rank` axes, given one name for all axes or one for each."""
    names = list(given) if isinstance(given, list | tuple) else [given] * rank
    known = [boundary.value for boundary in Boundary]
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
    """Check a stencil's arguments, and return its Domain and the arrays that it reads beside the grid.

    `as_array` converts a coefficient to an array or a Tensor. Those that are returned have the grid's axes.
    Coefficients that are numbers become constants of the Domain's formula instead.
    """
    if dtype not in (FLOAT32, FLOAT64):
        raise TypeError(f"a stencil's grid is float32 or float64, not {dtype}. Convert it with astype.")
    if not 1 <= len(shape) <= 3:
        raise ValueError(f"a stencil's grid has 1 to 3 axes, and x has shape {shape}")
    if not isinstance(value, Real):
        raise TypeError(f"value must be a real number, not {type(value).__name__}")
    boundaries = boundaries_of(boundary, len(shape))
    form, by_name = _form_of(update, len(shape), coefficients)
    fields = [_bind_field(field, by_name[field.name], shape, as_array) for field in form.fields]
    domain = form.make_domain(shape, dtype, boundaries, float(value), fields)
    return domain, [each for each in fields if not isinstance(each, float)]


def _form_of(update: Updater, rank: int, coefficients: Coefficients) -> tuple[Form, Mapping[str, Any]]:
    """Return the update's formula, and the coefficients by the names that it has for them."""
    if not isinstance(coefficients, list | tuple | Mapping):
        raise TypeError(f"coefficients must be a tuple, such as (k,), not {type(coefficients).__name__}")
    if isinstance(update, Stencil):
        if update.ndim != rank:
            raise ValueError(f"the stencil has {update.ndim} axes, and x has {rank}")
        return update._form, _match_coefficients(update.coefficients, coefficients)
    if not callable(update):
        hint = ". Read C with Stencil.from_c" if isinstance(update, str) else ""
        raise TypeError(f"update must be a function or a Stencil, not {type(update).__name__}{hint}")
    return _trace_update(update, rank, coefficients)


def _match_coefficients(names: Sequence[str], coefficients: Coefficients) -> Mapping[str, Any]:
    """Return the coefficients by name, after checking that they are just those that the C source reads."""
    if isinstance(coefficients, Mapping):
        by_name = coefficients
        given = str(list(coefficients))
    else:
        by_name = dict(zip(names, coefficients, strict=False))
        given = str(len(coefficients))
    if len(coefficients) != len(names) or set(by_name) != set(names):
        raise ValueError(f"the stencil takes the coefficients {list(names)}, and was given {given}")
    return by_name


def _trace_update(update: Callable[..., Any], rank: int, coefficients: Coefficients) -> tuple[Form, Mapping[str, Any]]:
    """Call a Python update on stand-ins, and return its formula and the coefficients by name."""
    if isinstance(coefficients, Mapping):
        by_name = coefficients
        update = partial(_call_by_keyword, update, list(coefficients))
    else:
        by_name = {f"coefficient {position}": each for position, each in enumerate(coefficients)}
    formula = trace_update(update, rank, len(by_name))
    fields = tuple(map(Field, by_name))
    margins = tuple((radius, radius) for radius in formula.radius)
    return Form(formula, fields, margins), by_name


def _call_by_keyword(update: Callable[..., Any], names: list[str], grid: Any, *coefficients: Any) -> Any:
    return update(grid, **dict(zip(names, coefficients, strict=True)))


def _bind_field(field: Field, given: Any, shape: Shape, as_array: Callable[[Any], Any]) -> Any:
    """Return what the field reads of a coefficient: a float, or else an array or a Tensor that has the grid's axes."""
    if isinstance(given, Real | np.bool_):
        return float(given)
    array = as_array(given)
    if array.dtype.kind not in "biuf" and not is_bfloat16(array.dtype):
        raise TypeError(f"{field.name} must be real, not {array.dtype}")

    axes: Sequence[int]
    key: tuple[int | None, ...]
    if field.axes is None:  # It broadcasts as in NumPy, so it runs along the last axes of the grid.
        axes = range(max(len(shape) - array.ndim, 0), len(shape))
        key = (None,) * len(axes)
        hint = " A table of weights needs no passing: the function can close over it."
    else:
        axes = field.axes
        key = field.key
        hint = ""
    if not _suits_the_grid(array.shape, key, [shape[axis] for axis in axes]):
        raise ValueError(f"{field} does not suit a grid of shape {shape}: it has shape {array.shape}.{hint}")

    is_one_element = bool(key) and not axes
    if is_one_element and isinstance(given, np.ndarray | list | tuple):
        return float(np.asarray(given)[key])
    subscripts = [slice(None) if subscript is None else subscript for subscript in key]
    in_grid_order = array[(*subscripts, ...)].transpose(np.argsort(axes).tolist())
    return in_grid_order[tuple(slice(None) if axis in axes else None for axis in range(len(shape)))]


def _suits_the_grid(shape: Shape, key: tuple[int | None, ...], grid_extents: Sequence[int]) -> bool:
    """Return whether an array has each constant subscript of the key, and its other axes broadcast to these extents."""
    if len(shape) != len(key):
        return False
    free_extents = []
    for extent, subscript in zip(shape, key, strict=True):
        if subscript is None:
            free_extents.append(extent)
        elif subscript >= extent:
            return False
    return all(extent in (1, wanted) for extent, wanted in zip(free_extents, grid_extents, strict=True))
