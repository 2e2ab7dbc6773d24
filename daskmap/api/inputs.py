"""Makes Tensors from arrays and files."""

import operator
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from daskmap.api.arguments import Location
from daskmap.api.bare_operands import is_in_operation, watched
from daskmap.api.computable import Computable
from daskmap.api.device import check_device
from daskmap.api.dispatch import IMPLEMENTATIONS
from daskmap.api.driver import check_has_data
from daskmap.api.nests import flatten
from daskmap.api.sparse.tensor import SparseTensor, sparse_of
from daskmap.api.symmetries import Symmetry
from daskmap.api.symmetry.inputs import as_opened, declare
from daskmap.api.tensor import Tensor, TensorLike, is_labelled, view_of
from daskmap.io.opening import array_view, file_view
from daskmap.io.sparse import files
from daskmap.io.sparse.inputs import FrozenEntries
from daskmap.io.urls import check_no_storage_options, redact
from daskmap.kernels.arrays import is_sparse, on_gpu
from daskmap.ops.sparse.entries import Sparse
from daskmap.program.box import Shape
from daskmap.program.values import sources_of


def asarray(
    x: TensorLike,
    dtype: DTypeLike | None = None,
    order: str | None = None,
    *,
    name: str | None = None,
    decode: bool | None = None,
    device: Any = None,
    copy: bool | None = None,
    symmetry: Symmetry | None = None,
) -> Tensor:
    """Wrap an array as a lazy Tensor.

    The Tensor keeps a reference, and reads the array afresh at each run, so later changes to it show. `persist` freezes
    the values.

    Parameters
    ----------
    x : array_like
        A NumPy, CuPy, Dask, Zarr or h5py array, a number, or nested lists, which may hold Tensors. A sparse array of
        SciPy's, pydata sparse's or CuPy's gives a sparse Tensor, and so does a `SparseArray`, which is copied. A Tensor
        is returned as it is.
    dtype : dtype, optional
        The dtype to convert to.
    order : str, optional
        It has no effect, since the plan lays out the elements.
    name : str, optional
        What plans and errors call it.
    decode : bool, optional
        Whether to unpack a Zarr array or an HDF5 dataset, as for `load`.
    device : optional
        Only None and the `device` of a Tensor are taken, since the plan chooses the devices.
    copy : bool, optional
        If True, an array in memory is copied now, so that later changes to it do not show. If False, anything that
        needs a copy or a conversion raises `ValueError`.
    symmetry : Symmetry, optional
        The zeros and the copies among its elements, which are then not stored. A NumPy array is checked and copied
        now, and anything else is checked when it is read. A false claim raises `ValueError`, which names an element.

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
    check_device(device)
    if symmetry is not None:
        if copy is False:
            raise ValueError("a tensor cannot get a symmetry without a copy")
        converted = x.astype(dtype, copy=False) if type(x) is np.ndarray and dtype is not None else x
        return declare(asarray(converted, dtype, name=name, decode=decode), symmetry, name)
    if _is_python_data(x):
        if copy is False:
            raise ValueError(f"a {type(x).__name__} cannot become a Tensor without a copy")
        return _from_python_data(x, dtype, name)
    if copy and (isinstance(x, np.ndarray) or on_gpu(x) or (is_sparse(x) and hasattr(x, "copy"))):
        x = x.copy()
    tensor = _wrap(x, name, decode)
    if dtype is None or np.dtype(dtype) == tensor.dtype:
        return tensor.copy() if copy else tensor
    if copy is False:
        raise ValueError(f"{tensor.dtype} cannot become {np.dtype(dtype)} without a copy")
    return tensor.astype(dtype)


def _is_python_data(x: TensorLike) -> bool:
    return isinstance(x, list | tuple | range) or type(x) in (bool, int, float, complex)


def _from_python_data(x: Any, dtype: DTypeLike | None, name: str | None) -> Tensor:
    """Return the Tensor of a number or of nested lists. Lists with Tensors in them are stacked."""
    if not _holds_tensors(x):
        return Tensor(view_of(np.asarray(x, dtype), name))
    return IMPLEMENTATIONS[np.stack]([asarray(each, dtype) for each in x])


def _holds_tensors(x: Any) -> bool:
    return isinstance(x, Tensor) or (isinstance(x, list | tuple) and any(map(_holds_tensors, x)))


def _wrap(x: TensorLike, name: str | None, decode: bool | None) -> Tensor:
    if isinstance(x, Tensor):
        return x
    if is_sparse(x):
        return SparseTensor(sparse_of(x, name))
    if isinstance(x, Computable) or is_labelled(x):
        return Tensor(view_of(x))
    view = array_view(x, name, decode)
    return as_opened(watched(view, x) if is_in_operation.get() else view)


def load(
    path: Location,
    *,
    shape: Sequence[int] | None = None,
    base: int | Sequence[int] | None = None,
    storage_options: Mapping[str, Any] | None = None,
    decode: bool | None = None,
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
    decode : bool, optional
        True applies the CF attributes `scale_factor`, `add_offset`, `_FillValue` and `missing_value` of a Zarr array,
        as xarray does. False gives the stored values. None gives them too, and warns if they are packed or masked.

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
        extents = None if shape is None else as_shape(shape)
        entries = FrozenEntries(files.read_sparse_file(name, extents, base), os.path.basename(name))
        return SparseTensor(Sparse.of(entries, ()))
    if shape is not None or base is not None:
        raise ValueError(f"shape= and base= are for .tns, .ttx and .mtx files, and {redact(name)} is none of those")
    return as_opened(file_view(name, storage_options, decode))


def as_shape(given: Any) -> Shape:
    """Check a `shape` argument, which may be one integer."""
    try:
        shape = tuple(map(operator.index, given if isinstance(given, Iterable) else [given]))
    except TypeError:
        extents, _ = flatten(given)
        check_has_data(sources_of([each._view.value for each in extents if isinstance(each, Tensor)]))
        raise TypeError(f"a shape is a sequence of integers, not {given!r}") from None
    if min(shape, default=0) < 0:
        raise ValueError(f"shape {shape} has a negative extent")
    return shape
