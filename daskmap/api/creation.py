"""Makes Tensors from functions and constants, and without data."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from daskmap.api.inputs import as_shape
from daskmap.api.tensor import Tensor, TensorLike, view_of
from daskmap.io.functions import FunctionSource
from daskmap.io.generated import ConstantFill, GeneratedSource, UniformFill
from daskmap.io.placeholders import is_tracing
from daskmap.kernels.checks import numeric_dtype
from daskmap.ops.apply import apply as apply_op
from daskmap.program.box import Shape, whole
from daskmap.program.op import DType
from daskmap.program.values import Source, View


def symbol(shape: int | Sequence[int], dtype: DTypeLike = "float64", *, name: str | None = None) -> Tensor:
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
    source = Source(as_shape(shape), numeric_dtype(dtype, name or "the symbol"), name)
    return Tensor(View.of(source))


def from_function(f: Callable[[tuple[slice, ...]], Any], shape: int | Sequence[int], dtype: DTypeLike) -> Tensor:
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
    return Tensor(View.of(source))


def full(shape: int | Sequence[int], fill_value: Any, dtype: DTypeLike | None = None) -> Tensor:
    """Make a Tensor of one repeated number, on the workers, as `numpy.full` does.

    Parameters
    ----------
    shape : int or sequence of int
        Its extents.
    fill_value : scalar
        The number. Unlike NumPy's, it cannot be an array.
    dtype : dtype, optional
        The type of its elements. By default, that of `fill_value`.

    Returns
    -------
    Tensor

    Examples
    --------
    >>> dm.full((2, 3), 7.5).sum().compute()
    np.float64(45.0)
    """
    if np.ndim(fill_value):
        raise ValueError(f"full takes one number, and fill_value has shape {np.shape(fill_value)}. Use broadcast_to.")
    if isinstance(fill_value, Tensor) and is_tracing():
        return np.broadcast_to(fill_value.astype(dtype or fill_value.dtype), as_shape(shape))  # type: ignore[return-value]
    constant = np.full((), fill_value, dtype)
    checked_dtype = numeric_dtype(constant.dtype, f"the fill value {fill_value!r}")
    return _generate(ConstantFill(constant[()]), as_shape(shape), checked_dtype)


def zeros(shape: int | Sequence[int], dtype: DTypeLike = "float64") -> Tensor:
    """Make a Tensor of zeros, on the workers.

    Parameters
    ----------
    shape : int or sequence of int
        Its extents.
    dtype : dtype, default float64
        The type of its elements.

    Returns
    -------
    Tensor

    Examples
    --------
    >>> dm.zeros(3, "int32").compute()
    array([0, 0, 0], dtype=int32)
    """
    return full(shape, 0, np.dtype(dtype))


def ones(shape: int | Sequence[int], dtype: DTypeLike = "float64") -> Tensor:
    """Make a Tensor of ones, on the workers.

    Parameters
    ----------
    shape : int or sequence of int
        Its extents.
    dtype : dtype, default float64
        The type of its elements.

    Returns
    -------
    Tensor

    Examples
    --------
    >>> dm.ones((2, 3)).sum(axis=1).compute()
    array([3., 3.])
    """
    return full(shape, 1, np.dtype(dtype))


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
