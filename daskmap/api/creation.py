"""Makes Tensors from functions, constants and ranges, and without data."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from daskmap.api.device import check_device
from daskmap.api.dispatch import implements
from daskmap.api.inputs import as_shape, asarray
from daskmap.api.operands import apply_elementwise
from daskmap.api.symmetries import Symmetry
from daskmap.api.symmetry.inputs import from_source, make_stored
from daskmap.api.tensor import Tensor, TensorLike, view_of
from daskmap.io.functions import FunctionSource
from daskmap.io.generated import ConstantFill, GeneratedSource, UniformFill
from daskmap.io.placeholders import is_tracing
from daskmap.io.ranges import RangeSource
from daskmap.kernels.arrays import namespace
from daskmap.kernels.checks import numeric_dtype
from daskmap.ops.apply import apply as apply_op
from daskmap.program.box import Shape, whole
from daskmap.program.expr import working_dtype
from daskmap.program.op import DType
from daskmap.program.values import Source, View

_DLPACK_CUDA_DEVICES = (2, 13)
"""The codes that DLPack has for a GPU's own memory, and for managed memory."""


def symbol(
    shape: int | Sequence[int],
    dtype: DTypeLike = "float64",
    *,
    name: str | None = None,
    symmetry: Symmetry | None = None,
) -> Tensor:
    """Make a Tensor without data, for `plan`.

    A plan counts it as spread over the devices, without copies. Running an expression of it raises `ValueError`.

    Parameters
    ----------
    shape : int or sequence of int
        Its extents.
    dtype : dtype, default float64
        The type of its elements.
    name : str, optional
        What plans and errors call it.
    symmetry : Symmetry, optional
        The zeros and the copies among its elements.

    Returns
    -------
    Tensor

    Examples
    --------
    >>> a = dm.symbol((65536, 65536), name="A")
    >>> plan = dm.plan(dm.exp(a), machine=dm.Machine(nodes=2, devices_per_node=4))
    >>> plan.inter_node_bytes
    0
    """
    checked_dtype = numeric_dtype(dtype, name or "the symbol")
    return make_stored(symmetry, as_shape(shape), lambda stored: Tensor(View.of(Source(stored, checked_dtype, name))))


def from_function(
    f: Callable[[tuple[slice, ...]], Any],
    shape: int | Sequence[int],
    dtype: DTypeLike,
    *,
    symmetry: Symmetry | None = None,
) -> Tensor:
    """Make a Tensor whose boxes the workers build by calling a function.

    Parameters
    ----------
    f : callable
        `f(slices)` returns the elements within a box, which is a tuple of one slice for each axis. The slices have no
        steps. The plan chooses the boxes. An element may be asked for again, and must then have the same value.
    shape : int or sequence of int
        The extents of the whole tensor.
    dtype : dtype
        The type of its elements.
    symmetry : Symmetry, optional
        The zeros and the copies among its elements. `f` is asked only for the others, so this is taken on trust.

    Returns
    -------
    Tensor

    Examples
    --------
    >>> def times_table(slices):
    ...     rows, columns = np.ogrid[slices]
    ...     return rows * columns
    >>> dm.from_function(times_table, (3, 4), int).compute()
    array([[0, 0, 0, 0],
           [0, 1, 2, 3],
           [0, 2, 4, 6]])
    """
    extents = as_shape(shape)
    _check_callable(f, "from_function")
    source = FunctionSource(extents, numeric_dtype(dtype, "from_function"), None, f, whole(extents))
    return from_source(source, symmetry)


@implements(np.full)
def full(
    shape: int | Sequence[int],
    fill_value: Any,
    dtype: DTypeLike | None = None,
    order: str = "C",
    *,
    device: str | None = None,
) -> Tensor:
    """Make a Tensor of one repeated number, on the workers, as `numpy.full` does.

    Parameters
    ----------
    shape : int or sequence of int
        Its extents.
    fill_value : scalar
        The number. Unlike NumPy's, it cannot be an array.
    dtype : dtype, optional
        The type of its elements. By default, that of `fill_value`.
    order, device : str, optional
        They have no effect, since the plan decides where and how the tiles lie.

    Returns
    -------
    Tensor

    Examples
    --------
    >>> dm.full((2, 3), 7.5).sum().compute()
    np.float64(45.0)
    """
    check_device(device)
    if np.ndim(fill_value):
        raise ValueError(f"full takes one number, and fill_value has shape {np.shape(fill_value)}. Use broadcast_to.")
    if isinstance(fill_value, Tensor) and is_tracing():
        return np.broadcast_to(fill_value.astype(dtype or fill_value.dtype), as_shape(shape))  # type: ignore[return-value]
    constant = np.full((), fill_value, dtype)
    checked_dtype = numeric_dtype(constant.dtype, f"the fill value {fill_value!r}")
    return _generate(ConstantFill(constant[()]), as_shape(shape), checked_dtype)


@implements(np.zeros)
def zeros(
    shape: int | Sequence[int],
    dtype: DTypeLike | None = "float64",
    order: str = "C",
    *,
    device: str | None = None,
    symmetry: Symmetry | None = None,
) -> Tensor:
    """Make a Tensor of zeros, on the workers.

    Parameters
    ----------
    shape : int or sequence of int
        Its extents.
    dtype : dtype, default float64
        The type of its elements.
    order, device : str, optional
        They have no effect, since the plan decides where and how the tiles lie.
    symmetry : Symmetry, optional
        The symmetry to give it, as the first state of a loop needs.

    Returns
    -------
    Tensor

    Examples
    --------
    >>> dm.zeros(3, "int32").compute()
    array([0, 0, 0], dtype=int32)
    """
    return make_stored(symmetry, as_shape(shape), lambda stored: full(stored, 0, np.dtype(dtype), device=device))


@implements(np.ones)
def ones(
    shape: int | Sequence[int], dtype: DTypeLike | None = "float64", order: str = "C", *, device: str | None = None
) -> Tensor:
    """Make a Tensor of ones, on the workers.

    Parameters
    ----------
    shape : int or sequence of int
        Its extents.
    dtype : dtype, default float64
        The type of its elements.
    order, device : str, optional
        They have no effect, since the plan decides where and how the tiles lie.

    Returns
    -------
    Tensor

    Examples
    --------
    >>> dm.ones((2, 3)).sum(axis=1).compute()
    array([3., 3.])
    """
    return full(shape, 1, np.dtype(dtype), device=device)


@implements(np.empty)
def empty(
    shape: int | Sequence[int], dtype: DTypeLike | None = "float64", order: str = "C", *, device: str | None = None
) -> Tensor:
    """Make a Tensor to assign into. It holds zeros, and `shape`, `dtype`, `order` and `device` are as for `zeros`.

    Examples
    --------
    >>> dm.empty((2, 3), "int32")
    <daskmap.Tensor shape=(2, 3) dtype=int32, lazy>
    """
    return zeros(shape, dtype, device=device)


@implements(np.arange)
def arange(
    start: Any = 0, stop: Any = None, step: Any = 1, dtype: DTypeLike | None = None, *, device: str | None = None
) -> Tensor:
    """Make a vector of evenly spaced numbers, on the workers, as `numpy.arange` does.

    Parameters
    ----------
    start, stop : real number
        The first number, and the bound that the numbers stop short of. If only one is given, it is `stop`.
    step : real number, default 1
        The distance between neighbours.
    dtype : dtype, optional
        The type of its elements. By default int64 if the three arguments are integers, and otherwise float64.
    device : str, optional
        It has no effect, since the plan decides where the tiles lie.

    Returns
    -------
    Tensor

    Examples
    --------
    >>> dm.arange(2, 11, 3).compute()
    array([2, 5, 8])
    >>> dm.arange(10**12)[-1].compute()
    np.int64(999999999999)
    """
    check_device(device)
    if stop is None:
        start, stop = 0, start
    start, stop, step = map(_real_number, (start, stop, 1 if step is None else step))
    if step == 0:
        raise ZeroDivisionError("arange: the step is 0")
    are_integers = all(isinstance(each, int) for each in (start, stop, step))
    count = -((start - stop) // step) if are_integers else math.ceil((stop - start) / step)
    count = max(count, 0)
    if dtype is None:
        dtype = np.result_type(np.int64, *map(np.asarray, (start, stop, step)))
    target = numeric_dtype(dtype, "arange")
    if target.kind == "b" and count > 2:
        raise TypeError(f"arange: there are only 2 booleans, and this range has {count} numbers")

    # As in NumPy, the first two numbers are converted to the dtype, and their distance gives the rest.
    leading = np.array([start, start + step][:count], target)
    if count <= 2:
        return asarray(leading)
    if target.kind in "iu":
        first, second = leading.tolist()
        return Tensor(View.of(RangeSource.of(count, first, second - first))).astype(target)
    first, second = leading.astype(working_dtype(target))
    positions = Tensor(View.of(RangeSource.of(count))).astype(first.dtype)
    return apply_elementwise("where", positions == 1, second, first + positions * (second - first)).astype(target)


def _real_number(given: Any) -> int | float:
    """Return an argument of `arange` as a Python number."""
    number = given.item() if isinstance(given, Tensor | np.ndarray | np.generic) else given
    if not isinstance(number, int | float):
        raise TypeError(f"arange takes real numbers, not {given!r}")
    if not math.isfinite(number):
        raise ValueError(f"arange takes finite numbers, not {given!r}")
    return number


implements(np.asarray, np.asanyarray)(asarray)  # NumPy sends these here only if they are given `like=tensor`.


@implements(np.array)
def _array(x: TensorLike, /, dtype: DTypeLike | None = None, *, copy: bool | None = True) -> Tensor:
    """Return the array as a Tensor, which by default has a copy of it."""
    return asarray(x, dtype, copy=copy)


def from_dlpack(x: Any, /, *, device: str | None = None, copy: bool | None = None) -> Tensor:
    """Wrap the array of another library as a Tensor, through DLPack.

    Parameters
    ----------
    x : object with `__dlpack__`
        An array in the host's memory, or on a GPU if CuPy is installed.
    device : str, optional
        It has no effect, since the plan decides where the tiles lie.
    copy : bool, optional
        Unless it is True, the Tensor reads the array's memory afresh at each run.

    Returns
    -------
    Tensor

    Examples
    --------
    >>> dm.from_dlpack(np.arange(3)).compute()
    array([0, 1, 2])
    """
    check_device(device)
    if isinstance(x, Tensor):
        return x.copy()
    device_type, _ = x.__dlpack_device__()
    array = namespace(gpu=device_type in _DLPACK_CUDA_DEVICES).from_dlpack(x)
    return asarray(array.copy() if copy else array)


def random(shape: int | Sequence[int], dtype: DTypeLike = "float64", *, seed: Any = None) -> Tensor:
    """Make a Tensor of uniform random numbers in [0, 1), on the workers.

    They equal `numpy.random.default_rng(seed).random(shape, dtype)`, at any tiling, on CPUs and on GPUs.

    Parameters
    ----------
    shape : int or sequence of int
        Its extents.
    dtype : {float64, float32}, default float64
        The type of its elements.
    seed : int, sequence of int or numpy.random.SeedSequence, optional
        By default a fresh seed is drawn now, so the Tensor still has the same values at every run.

    Returns
    -------
    Tensor

    Examples
    --------
    >>> x = dm.random((2, 3), seed=0).compute()
    >>> np.array_equal(x, np.random.default_rng(0).random((2, 3)))
    True
    """
    real_dtype = np.dtype(dtype)
    if real_dtype not in (np.float32, np.float64):
        raise TypeError(f"random makes float32 or float64, not {real_dtype}")
    sequence = seed if isinstance(seed, np.random.SeedSequence) else np.random.SeedSequence(seed)
    extents = as_shape(shape)
    return _generate(UniformFill(extents, real_dtype, sequence), extents, real_dtype)


def apply(f: Callable[..., Any], *tensors: TensorLike, shape: Any, dtype: Any) -> Any:
    """Call a function on whole tensors, on one device, as a step of the program.

    It is the way to use what daskmap lacks, on tensors that are small enough for one device.

    Parameters
    ----------
    f : callable
        `f(*arrays)` returns an array, or a tuple of arrays. It is given copies, which are CuPy arrays on a GPU. It may
        be called again after a fault, and must then give the same values.
    *tensors : Tensor or array_like
        The arguments of `f`.
    shape : tuple
        The shape of the result, or a tuple with the shape of each result.
    dtype : dtype or tuple of dtypes
        The type of all the results, or of each.

    Returns
    -------
    Tensor or tuple of Tensors
        A tuple if several shapes or dtypes were given.

    Examples
    --------
    >>> x = dm.asarray([3, 1, 2])
    >>> dm.apply(np.sort, x, shape=(3,), dtype=int).compute()
    array([1, 2, 3])
    >>> fractions, wholes = dm.apply(np.modf, x / 2, shape=((3,), (3,)), dtype=float)
    >>> wholes.compute()
    array([1., 0., 1.])
    """
    has_shapes = isinstance(shape, list | tuple) and any(isinstance(each, Iterable) for each in shape)
    has_dtypes = isinstance(dtype, list | tuple)
    returns_tuple = has_shapes or has_dtypes
    shapes = [as_shape(each) for each in shape] if returns_tuple else [as_shape(shape)]
    dtypes = dtype if has_dtypes else [dtype] * len(shapes)
    if len(dtypes) != len(shapes) or not shapes:
        raise ValueError(f"apply: {len(shapes)} shapes were given, and {len(dtypes)} dtypes")
    dtypes = [numeric_dtype(each, "apply's result") for each in dtypes]
    declared = list(zip(shapes, dtypes, strict=True))
    _check_callable(f, "apply")
    views = apply_op(f, [view_of(tensor) for tensor in tensors], declared, returns_tuple)
    return tuple(map(Tensor, views)) if returns_tuple else Tensor(views[0])


def _generate(function: ConstantFill | UniformFill, shape: Shape, dtype: DType) -> Tensor:
    """Return a Tensor whose boxes one of daskmap's own functions makes."""
    return Tensor(View.of(GeneratedSource(shape, dtype, None, function, whole(shape))))


def _check_callable(function: Any, caller: str) -> None:
    if not callable(function):
        raise TypeError(f"{caller} takes a function first, not {type(function).__name__}")
