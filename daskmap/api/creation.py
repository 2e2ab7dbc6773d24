"""Makes Tensors from arrays, files, functions and constants."""

import operator
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from daskmap.api.arguments import Location
from daskmap.api.driver import check_has_data
from daskmap.api.nests import flatten
from daskmap.api.sparse.tensor import SparseTensor, sparse_of
from daskmap.api.tensor import Tensor, TensorLike, view_of
from daskmap.io.functions import FunctionSource
from daskmap.io.generated import ConstantFill, GeneratedSource, UniformFill
from daskmap.io.opening import source_at
from daskmap.io.placeholders import is_tracing
from daskmap.io.sparse import files
from daskmap.io.sparse.inputs import FrozenEntries
from daskmap.io.urls import check_no_storage_options, redact
from daskmap.kernels.arrays import is_sparse
from daskmap.kernels.checks import numeric_dtype
from daskmap.ops.apply import apply as apply_op
from daskmap.ops.sparse.entries import Sparse
from daskmap.program.box import Shape, whole
from daskmap.program.op import DType
from daskmap.program.values import Source, View, sources_of


def asarray(x: TensorLike, *, name: str | None = None) -> Tensor:
    """Wrap an array as a lazy Tensor.

    The Tensor keeps a reference, and reads the array afresh at each run, so later changes to it show. `persist` freezes
    the values.

    Parameters
    ----------
    x : array_like
        A NumPy, CuPy, Dask, Zarr or h5py array, nested lists, or a number. A sparse array of SciPy's, pydata sparse's
        or CuPy's gives a sparse Tensor, and so does a `SparseArray`, which is copied. A Tensor is returned as it is.
    name : str, optional
        What plans and errors call it.

    Returns
    -------
    Tensor

    Examples
    --------
    >>> x = np.arange(3)
    >>> total = dm.asarray(x).sum()
    >>> total.compute()
    np.int64(3)
    >>> x[0] = 10
    >>> total.compute()
    np.int64(13)
    """
    if isinstance(x, Tensor):
        return x
    return SparseTensor(sparse_of(x, name)) if is_sparse(x) else Tensor(view_of(x, name))


def load(
    path: Location,
    *,
    shape: Sequence[int] | None = None,
    base: int | Sequence[int] | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Tensor:
    """Open a .npy file, a Zarr array or a sparse file as a lazy Tensor.

    Each worker reads its own boxes of a dense array at each run, so the workers and the client must see the same path.
    A sparse file is read now, on the client.

    Parameters
    ----------
    path : str or path-like
        A .npy file; a Zarr array, which may be at a URL such as "s3://bucket/x.zarr"; or a sparse .tns, .ttx or .mtx
        file, which may be gzipped.
    shape : sequence of int, optional
        The extents of a sparse file. Without them or a header, it ends at its largest coordinates.
    base : int or sequence of int, optional
        Whether a sparse file's coordinates count from 0 or from 1, on all axes or on each. Unless the format settles
        it, an axis counts from 0 if it has a 0.
    storage_options : mapping, optional
        Passed to the fsspec file system of a URL.

    Returns
    -------
    Tensor

    Raises
    ------
    FormatError
        If the file is damaged, or of another format.

    Examples
    --------
    >>> np.save("a.npy", np.arange(6).reshape(2, 3))
    >>> dm.load("a.npy").sum(axis=1).compute()
    array([ 3, 12])
    """
    name = os.path.expanduser(os.fsdecode(path))
    if files.is_sparse_file(name):
        check_no_storage_options(name, storage_options)
        extents = None if shape is None else _as_shape(shape)
        entries = FrozenEntries(files.read_sparse_file(name, extents, base), os.path.basename(name))
        return SparseTensor(Sparse.of(entries, ()))
    if shape is not None or base is not None:
        raise ValueError(f"shape= and base= are for .tns, .ttx and .mtx files, and {redact(name)} is none of those")
    return Tensor(View.of(source_at(path, storage_options)))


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
    source = Source(_as_shape(shape), numeric_dtype(dtype, name or "the symbol"), name)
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
    extents = _as_shape(shape)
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
        return np.broadcast_to(fill_value.astype(dtype or fill_value.dtype), _as_shape(shape))  # type: ignore[return-value]
    constant = np.full((), fill_value, dtype)
    checked_dtype = numeric_dtype(constant.dtype, f"the fill value {fill_value!r}")
    return _generate(ConstantFill(constant[()]), _as_shape(shape), checked_dtype)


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
    extents = _as_shape(shape)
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
    shapes = [_as_shape(each) for each in shape] if returns_tuple else [_as_shape(shape)]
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


def _as_shape(given: Any) -> Shape:
    try:
        shape = tuple(map(operator.index, given if isinstance(given, Iterable) else [given]))
    except TypeError:
        extents, _ = flatten(given)
        check_has_data(sources_of([each._view.value for each in extents if isinstance(each, Tensor)]))
        raise TypeError(f"a shape is a sequence of integers, not {given!r}") from None
    if min(shape, default=0) < 0:
        raise ValueError(f"shape {shape} has a negative extent")
    return shape


def _check_callable(function: Any, caller: str) -> None:
    if not callable(function):
        raise TypeError(f"{caller} takes a function first, not {type(function).__name__}")
