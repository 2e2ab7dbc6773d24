"""Making Tensors."""

import operator
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from daskmap.api.arguments import Location
from daskmap.api.sparse.tensor import SparseTensor, sparse_of
from daskmap.api.tensor import Tensor, TensorLike, view_of
from daskmap.io.functions import FunctionSource
from daskmap.io.generated import ConstantFill, GeneratedSource, Uniform
from daskmap.io.opening import source_at
from daskmap.io.sparse import files
from daskmap.io.sparse.inputs import Frozen
from daskmap.io.urls import check_no_storage_options, redact
from daskmap.kernels.arrays import is_sparse
from daskmap.kernels.checks import numeric_dtype
from daskmap.ops.apply import apply as apply_op
from daskmap.ops.sparse.entries import Sparse
from daskmap.program.box import Shape
from daskmap.program.op import DType
from daskmap.program.values import Source, View


def _shape(given: Any) -> Shape:
    try:
        shape = tuple(map(operator.index, given if isinstance(given, Iterable) else [given]))
    except TypeError:
        raise TypeError(f"a shape is a sequence of integers, not {given!r}") from None
    if min(shape, default=0) < 0:
        raise ValueError(f"shape {shape} has a negative extent")
    return shape


def _function(f: Any, caller: str) -> Callable[..., Any]:
    if not callable(f):
        raise TypeError(f"{caller} takes a function first, not {type(f).__name__}")
    return f


def asarray(x: TensorLike, *, name: str | None = None) -> Tensor:
    """A lazy Tensor over a NumPy, CuPy, Dask, Zarr, h5py or sparse array, which is read afresh at each run."""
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
    """A lazy Tensor over a .npy file or a Zarr array, of which each worker reads its own boxes.

    A Zarr array may be at a URL such as "s3://bucket/x.zarr". `storage_options` then go to its fsspec file system.

    Or a sparse one from a .tns, .ttx or .mtx file, perhaps gzipped, which is read now. `shape` then gives its extents,
    and `base` says whether its coordinates count from 0 or from 1, on all axes or on each.
    """
    if files.is_sparse_file(name := os.path.expanduser(os.fsdecode(path))):
        check_no_storage_options(name, storage_options)
        contents = files.read(name, None if shape is None else _shape(shape), base)
        return SparseTensor(Sparse.of(Frozen(contents, os.path.basename(name)), ()))
    if shape is not None or base is not None:
        raise ValueError(f"shape= and base= are for .tns, .ttx and .mtx files, and {redact(name)} is none of those")
    return Tensor(View.of(source_at(path, storage_options)))


def symbol(shape: int | Sequence[int], dtype: DTypeLike = "float64", *, name: str | None = None) -> Tensor:
    """A Tensor without data, for `plan`. It counts as spread over the devices, without copies."""
    return Tensor(View.of(Source(_shape(shape), numeric_dtype(dtype, name or "the symbol"), name)))


def from_function(f: Callable[[tuple[slice, ...]], Any], shape: int | Sequence[int], dtype: DTypeLike) -> Tensor:
    """A Tensor whose boxes the workers build: `f(slices)` returns the elements within one slice for each axis."""
    extents, function = _shape(shape), _function(f, "from_function")
    source = FunctionSource(extents, numeric_dtype(dtype, "from_function"), None, function, (0,) * len(extents))
    return Tensor(View.of(source))


def _generated(function: ConstantFill | Uniform, shape: Shape, dtype: DType) -> Tensor:
    return Tensor(View.of(GeneratedSource(shape, dtype, None, function, (0,) * len(shape))))


def full(shape: int | Sequence[int], fill_value: Any, dtype: DTypeLike | None = None) -> Tensor:
    """`numpy.full` of one number, made on the workers.

    >>> full((2, 3), 7.5).sum().compute()
    np.float64(45.0)
    """
    if np.ndim(fill_value):
        raise ValueError(f"full takes one number, and fill_value has shape {np.shape(fill_value)}. Use broadcast_to.")
    constant = np.full((), fill_value, dtype)
    checked_dtype = numeric_dtype(constant.dtype, f"the fill value {fill_value!r}")
    return _generated(ConstantFill(constant[()]), _shape(shape), checked_dtype)


def zeros(shape: int | Sequence[int], dtype: DTypeLike = "float64") -> Tensor:
    """`numpy.zeros`, made on the workers."""
    return full(shape, 0, np.dtype(dtype))


def ones(shape: int | Sequence[int], dtype: DTypeLike = "float64") -> Tensor:
    """`numpy.ones`, made on the workers."""
    return full(shape, 1, np.dtype(dtype))


def random(shape: int | Sequence[int], dtype: DTypeLike = "float64", *, seed: Any = None) -> Tensor:
    """`numpy.random.default_rng(seed).random(shape, dtype)`, made on the workers. It is the same at every run."""
    if (real := np.dtype(dtype)) not in (np.float32, np.float64):
        raise TypeError(f"random makes float32 or float64, not {real}")
    sequence = seed if isinstance(seed, np.random.SeedSequence) else np.random.SeedSequence(seed)
    return _generated(Uniform(extents := _shape(shape), real, sequence), extents, real)


def apply(f: Callable[..., Any], *tensors: TensorLike, shape: Any, dtype: Any) -> Any:
    """`f(*arrays)` on whole tensors, on one device, as a step of the program.

    With a tuple of shapes, `f` returns a tuple of arrays, and this a tuple of Tensors. `dtype` is then one for
    all of them, or a tuple too.
    """
    several = isinstance(shape, list | tuple) and any(isinstance(each, Iterable) for each in shape)
    several = several or isinstance(dtype, list | tuple)
    shapes = [_shape(each) for each in (shape if several else [shape])]
    dtypes = dtype if isinstance(dtype, list | tuple) else [dtype] * len(shapes)
    if len(dtypes) != len(shapes) or not shapes:
        raise ValueError(f"apply: {len(shapes)} shapes were given, and {len(dtypes)} dtypes")
    declared = [(extents, numeric_dtype(each, "apply's result")) for extents, each in zip(shapes, dtypes, strict=True)]
    views = apply_op(_function(f, "apply"), [view_of(tensor) for tensor in tensors], declared, several)
    return tuple(map(Tensor, views)) if several else Tensor(views[0])
