"""Makes Tensors from arrays and files."""

import operator
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from daskmap.api.arguments import Location
from daskmap.api.driver import check_has_data
from daskmap.api.nests import flatten
from daskmap.api.sparse.tensor import SparseTensor, sparse_of
from daskmap.api.tensor import Tensor, TensorLike, view_of
from daskmap.io.opening import source_at
from daskmap.io.sparse import files
from daskmap.io.sparse.inputs import FrozenEntries
from daskmap.io.urls import check_no_storage_options, redact
from daskmap.kernels.arrays import is_sparse
from daskmap.ops.sparse.entries import Sparse
from daskmap.program.box import Shape
from daskmap.program.values import View, sources_of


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
        extents = None if shape is None else as_shape(shape)
        entries = FrozenEntries(files.read_sparse_file(name, extents, base), os.path.basename(name))
        return SparseTensor(Sparse.of(entries, ()))
    if shape is not None or base is not None:
        raise ValueError(f"shape= and base= are for .tns, .ttx and .mtx files, and {redact(name)} is none of those")
    return Tensor(View.of(source_at(path, storage_options)))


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
