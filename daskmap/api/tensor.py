"""The lazy Tensor, and the conversion of other arrays into expressions."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias, Unpack

import numpy as np
from numpy.typing import DTypeLike, NDArray

from daskmap.api.arguments import Location, densify_error, optional_dtype, refuse_out, unpack_varargs
from daskmap.api.computable import Computable, Unflatten, compute_all, persist_all, persist_views, write_zarr
from daskmap.api.dispatch import IMPLEMENTATIONS, call_function, call_ufunc
from daskmap.api.options import Options
from daskmap.io.destinations import Destination
from daskmap.io.opening import source_for
from daskmap.io.tiles import Persisted
from daskmap.io.zarr.options import ArrayOptions
from daskmap.kernels.arrays import is_sparse, permute
from daskmap.kernels.checks import numeric_dtype
from daskmap.ops import indexing, movement, reduction
from daskmap.ops.elementwise import astype
from daskmap.ops.reduction import Axis
from daskmap.program.box import whole
from daskmap.program.op import DType
from daskmap.program.values import View
from daskmap.runtime.local import LocalTiles

TensorLike: TypeAlias = Any
"""A Tensor, or anything that `asarray` takes."""


def is_labelled(x: Any) -> bool:
    """Return whether it is an xarray object that wraps a Tensor."""
    return hasattr(type(x), "dims") and isinstance(getattr(x, "data", None), Tensor)


def _has_tensors(x: Any) -> bool:
    """Return whether it is a Tensor, or nested lists or tuples with one."""
    return isinstance(x, Tensor) or (isinstance(x, list | tuple) and any(map(_has_tensors, x)))


def view_of(x: TensorLike, name: str | None = None) -> View:
    """Return the expression of a dense tensor. Any other array becomes an input of this name."""
    if is_labelled(x):
        x = x.data
    if isinstance(x, Tensor):
        return x._view
    if is_sparse(x):
        raise densify_error(x.shape)
    if isinstance(x, Computable):
        raise TypeError(f"a {type(x).__name__} is not a tensor; its elements are, as its .data")
    if _has_tensors(x):
        raise TypeError("a list of Tensors is not a tensor; pass them as separate arguments, or stack() them")
    return View.of(source_for(x, name))


def _index_entry(entry: Any) -> Any:
    """Return one entry of an index, with a Tensor as its expression."""
    if isinstance(entry, slice) and _has_tensors((entry.start, entry.stop, entry.step)):
        raise IndexError(
            "a slice cannot have a Tensor as a bound, since shapes are fixed before a run. "
            "Reshape the axis into blocks, and pick one with blocks[i]. "
            "Under jit, name an argument that sets a bound in static_argnames."
        )
    return view_of(entry) if isinstance(entry, Tensor) else entry


def computables_in(given: Any) -> list[Computable]:
    """Return the lazy objects in None, in one tensor, or in a list or a tuple of tensors."""
    if given is None:
        return []
    listed = given if isinstance(given, list | tuple) else [given]
    computables = []
    for each in listed:
        if isinstance(each, Computable):
            computables.append(each)
        elif not is_sparse(each):  # A sparse array is no expression, and has no tiles to wait for.
            computables.append(Tensor(view_of(each)))
    return computables


def wrap_result(result: Any) -> Any:
    """Return a Tensor for a View, and an array as it is."""
    return Tensor(result) if isinstance(result, View) else result


def _unary(ufunc: np.ufunc) -> Callable[["Tensor"], "Tensor"]:
    """Return the method of a unary operator."""
    return lambda self: IMPLEMENTATIONS[ufunc](self)


def _binary(ufunc: np.ufunc) -> Callable[["Tensor", TensorLike], "Tensor"]:
    """Return the method of a binary operator. It leaves None, strings and xarray's objects to their own methods."""

    def method(self: "Tensor", other: TensorLike) -> "Tensor":
        declines = other is None or isinstance(other, str) or is_labelled(other)
        return NotImplemented if declines else IMPLEMENTATIONS[ufunc](self, other)

    return method


def _reflected(ufunc: np.ufunc) -> Callable[["Tensor", TensorLike], "Tensor"]:
    """Return the method of a binary operator that has the Tensor on its right."""
    return lambda self, other: IMPLEMENTATIONS[ufunc](other, self)


class Tensor(Computable):
    """An immutable, lazy array. Made by `asarray`, `load`, `random` and their like, or by operating on others.

    Operators, methods and NumPy's functions only record their operations. A Tensor has no chunks: the plan chooses its
    tiles when `compute`, `persist`, `to_zarr` or `to_dask` runs it. Values and dtypes are NumPy's at any tiling.

    It is indexed by slices, integers, 0-d integer Tensors, None and `...`, or by one list of integers. There is no item
    assignment, and no `out=`. A NumPy function that daskmap lacks raises `TypeError`. Only a conversion computes
    unasked, such as `float(t)`, `bool(t)`, `t.item()`, `x in t` or `np.asarray(t)`.

    A sparse Tensor also has `sparse_axes`, `data` and `nnz`, and computes to a `SparseArray`.

    Examples
    --------
    >>> a = dm.asarray([[1.0, 2.0], [3.0, 4.0]])
    >>> y = np.sqrt(a @ a.T - 2)[1]
    >>> y
    <daskmap.Tensor shape=(2,) dtype=float64, lazy>
    >>> y[0].compute()
    np.float64(3.0)
    """

    __slots__ = ("__weakref__", "_view")
    __array_priority__ = 20
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, view: View) -> None:
        if not isinstance(view, View):
            raise TypeError("make a Tensor with daskmap.asarray")
        self._view = view

    @property
    def shape(self) -> tuple[int, ...]:
        """The extent of each axis."""
        return self._view.shape

    @property
    def dtype(self) -> DType:
        """The NumPy type of the elements."""
        return self._view.dtype

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self._view.axes)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The bytes that the elements take once they are computed."""
        return self._view.value.nbytes

    @property
    def itemsize(self) -> int:
        """The bytes of one element."""
        return self.dtype.itemsize

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("a 0-d Tensor has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator["Tensor"]:
        return (self[position] for position in range(len(self)))

    def __contains__(self, value: TensorLike) -> bool:
        return bool((self == value).any())

    def __deepcopy__(self, memo: Any) -> "Tensor":
        return self

    def __repr__(self) -> str:
        name = getattr(self._view.value, "name", None)
        label = f" {name!r}" if name else ""
        state = "persisted" if isinstance(self._view.value, Persisted) else "lazy"
        return f"<daskmap.Tensor{label} shape={self.shape} dtype={self.dtype}, {state}>"

    def _repr_html_(self) -> str:
        from daskmap.report.html.views import render_tensor

        return render_tensor(self._view)

    # Running

    def _flatten(self) -> tuple[View, Unflatten]:
        return self._view, wrap_result

    def compute(self, *, like: Any = None, **options: Unpack[Options]) -> Any:
        """Run the expression, and return its value.

        Parameters
        ----------
        like : array, optional
            If it is a CuPy array, so is the result.
        **options
            `client`, `machine`, `memory`, `spread`, `strategy`, `effort`, `precision` and `progress`, as for
            `daskmap.compute`, which also runs several tensors as one program.

        Returns
        -------
        array, scalar or SparseArray
            A scalar for a dense Tensor without axes, and a `SparseArray` for a sparse Tensor.

        Examples
        --------
        >>> (dm.ones((2, 3)) @ dm.ones(3)).compute(memory="100 MiB")
        array([3., 3.])
        """
        return compute_all([self], like, options)[0]

    def persist(
        self, *, used_in: Any = None, checkpoint: Location | None = None, **options: Unpack[Options]
    ) -> "Tensor":
        """Start computing, and return a Tensor whose tiles stay on the workers.

        `used_in`, `checkpoint` and the `options` are as for `daskmap.persist`.

        Examples
        --------
        >>> x = dm.ones(3)
        >>> for _ in range(4):
        ...     x = (2 * x).persist()  # Each iteration starts from the tiles of the last.
        >>> x.compute()
        array([16., 16., 16.])
        """
        return persist_all([self], computables_in(used_in), checkpoint, options)[0]

    def to_dask(self, **options: Unpack[Options]) -> Any:
        """Return a dask.array whose chunks are this tensor's tiles, which are persisted first if need be.

        From GPU workers, a client without a GPU gets NumPy chunks. Lost chunks are not recovered.

        Parameters
        ----------
        **options
            As for `daskmap.compute`.

        Returns
        -------
        dask.array.Array

        Examples
        --------
        >>> dm.ones(4).to_dask().cumsum(axis=0).compute()
        array([1., 2., 3., 4.])
        """
        view = self._view
        if not isinstance(view.value, Persisted):
            (view,) = persist_views([view], used_in=[], checkpoint=None, options=options)
        assert isinstance(view.value, Persisted)
        return permute(view.value.to_dask(), view.axes)

    def to_zarr(
        self,
        path: Location,
        overwrite: bool = False,
        *,
        chunks: Sequence[int] | None = None,
        shards: Sequence[int] | None = None,
        dimension_names: Sequence[str | None] | None = None,
        storage_options: Mapping[str, Any] | None = None,
        **options: Unpack[Options],
    ) -> None:
        """Run the expression, and have the workers write its value as a Zarr 3 array.

        The array opens only once it is whole. It need not fit the memory of the cluster.

        Parameters
        ----------
        path : str or path-like
            A path that the workers and the client share, or a URL such as "s3://bucket/x.zarr".
        overwrite : bool, default False
            Whether to replace a Zarr array that is there, which the expression may read. Nothing else is ever replaced.
        chunks : sequence of int, optional
            The shape of a chunk. By default daskmap picks one that suits the plan.
        shards : sequence of int, optional
            The shape of a shard, which is one file of whole chunks.
        dimension_names : sequence of str, optional
            A name for each axis, as xarray needs. An array that is replaced passes on its own.
        storage_options : mapping, optional
            Passed to the fsspec file system of a URL.
        **options
            As for `daskmap.compute`.

        Examples
        --------
        >>> dm.ones(3).to_zarr("x.zarr")
        >>> (dm.load("x.zarr") + 1).to_zarr("x.zarr", overwrite=True)
        >>> dm.load("x.zarr").compute()
        array([2., 2., 2.])
        """
        wanted = ArrayOptions.of(self.shape, chunks, shards, dimension_names)
        write_zarr(self._view, Destination.of(path, storage_options), overwrite, wanted, options)

    def todense(self) -> "Tensor":
        """Return a sparse Tensor as a dense one, which is lazy too. A dense Tensor is returned as it is.

        Examples
        --------
        >>> import scipy.sparse
        >>> identity = dm.asarray(scipy.sparse.eye_array(2))
        >>> (identity.todense() + 1).compute()
        array([[2., 1.],
               [1., 2.]])
        """
        return self

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("a Tensor cannot become a NumPy array without a copy")
        return np.asarray(self.compute(), dtype)

    def _compute_scalar(self, kind: str) -> Any:
        """Compute the only element. An error says that the conversion was to `kind`."""
        if self.size != 1:
            error = ValueError if kind == "bool" else TypeError
            raise error(f"only a Tensor of one element converts to {kind}; this one has shape {self.shape}")
        dense = self.todense()
        value = dense._view.value
        if isinstance(value, LocalTiles) and not value.gpu:  # It takes no run, and a loop may ask at each step.
            return value.read(whole(value.shape)).flat[0]
        return dense.reshape(()).compute()

    def __bool__(self) -> bool:
        return bool(self._compute_scalar("bool"))

    def __int__(self) -> int:
        return int(self._compute_scalar("int"))

    def __float__(self) -> float:
        return float(self._compute_scalar("float"))

    def __complex__(self) -> complex:
        return complex(self._compute_scalar("complex"))

    def item(self) -> Any:
        """Compute a Tensor of one element, and return that as a Python number.

        Examples
        --------
        >>> dm.ones((2, 3)).sum().item()
        6.0
        """
        return self._compute_scalar("a number").item()

    def __format__(self, specification: str) -> str:
        return format(self.item(), specification) if specification else str(self)

    def __round__(self, digits: int | None = None) -> Any:
        return round(self.item(), digits)

    # NumPy's hooks, so that its functions stay lazy or refuse, and never compute unasked

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
        if any(map(is_labelled, inputs)):
            return NotImplemented
        return call_ufunc(ufunc, method, inputs, keywords)

    def __array_function__(self, function: Any, types: Any, arguments: Any, keywords: Any) -> Any:
        return call_function(function, arguments, keywords)

    # Shape

    @property
    def T(self) -> "Tensor":
        """The tensor with its axes in reverse order."""
        return self.transpose()

    @property
    def mT(self) -> "Tensor":
        """The tensor with its last two axes swapped, which transposes each matrix of a stack."""
        return self.swapaxes(-1, -2)

    def transpose(self, *axes: Any) -> "Tensor":
        """Reorder the axes, as `daskmap.transpose` does. The `axes` may be one tuple or separate integers.

        Examples
        --------
        >>> dm.ones((2, 3, 4)).transpose(2, 0, 1).shape
        (4, 2, 3)
        """
        order = unpack_varargs(axes) if axes else None
        return Tensor(movement.transpose(self._view, order))

    def reshape(self, *shape: Any, order: str = "C") -> "Tensor":
        """Change the shape, as `daskmap.reshape` does with this `order`. The `shape` may be one tuple or integers.

        Examples
        --------
        >>> dm.asarray(np.arange(6)).reshape(2, -1).compute()
        array([[0, 1, 2],
               [3, 4, 5]])
        """
        wanted = unpack_varargs(shape)
        if order == "F":
            reversed_shape = np.atleast_1d(wanted)[::-1].tolist()
            return self.T.reshape(reversed_shape).T
        if order != "C":
            raise ValueError(f"reshape: order must be 'C' or 'F', not {order!r}")
        return Tensor(movement.reshape(self._view, wanted))

    def ravel(self, order: str = "C") -> "Tensor":
        """Return the elements along one axis: row by row if `order` is "C", and column by column if it is "F".

        Examples
        --------
        >>> dm.asarray([[1, 2], [3, 4]]).ravel("F").compute()
        array([1, 3, 2, 4])
        """
        return IMPLEMENTATIONS[np.ravel](self, order)

    def flatten(self, order: str = "C") -> "Tensor":
        """Return the elements along one axis, in this `order`. For an immutable array it is the same as `ravel`.

        Examples
        --------
        >>> dm.asarray([[1, 2], [3, 4]]).flatten().compute()
        array([1, 2, 3, 4])
        """
        return self.ravel(order)

    def squeeze(self, axis: Axis = None) -> "Tensor":
        """Drop the axes of extent 1: all of them, or those that `axis` names.

        Examples
        --------
        >>> dm.ones((1, 3, 1)).squeeze(axis=0).shape
        (3, 1)
        """
        return IMPLEMENTATIONS[np.squeeze](self, axis)

    def swapaxes(self, axis1: int, axis2: int) -> "Tensor":
        """Exchange the axes `axis1` and `axis2`. It moves no data.

        Examples
        --------
        >>> dm.ones((2, 3, 4)).swapaxes(0, 2).shape
        (4, 3, 2)
        """
        return IMPLEMENTATIONS[np.swapaxes](self, axis1, axis2)

    def copy(self, order: str = "K", subok: bool = False) -> "Tensor":
        """Return this Tensor, which never changes and so is its own copy. `order` and `subok` have no effect.

        It still reads its input arrays at each run. `persist` freezes the values.

        Examples
        --------
        >>> x = dm.ones(3)
        >>> x.copy() is x
        True
        """
        return self

    # Indexing

    def diagonal(self, offset: int = 0, axis1: int = 0, axis2: int = 1) -> "Tensor":
        """Return a diagonal. `offset`, `axis1` and `axis2` are as for `daskmap.diagonal`.

        Examples
        --------
        >>> dm.asarray([[1, 2], [3, 4]]).diagonal().compute()
        array([1, 4])
        """
        return IMPLEMENTATIONS[np.diagonal](self, offset, axis1, axis2)

    def take(self, indices: Any, axis: int | None = None, out: None = None) -> "Tensor":
        """Pick elements along an axis, as `numpy.take` does.

        Parameters
        ----------
        indices : int or list of int
            The positions. A list may have at most 256 runs of neighbours.
        axis : int, optional
            The axis to pick along. By default the tensor is flattened first.
        out : None
            Only None is taken, since the result is lazy.

        Returns
        -------
        Tensor

        Examples
        --------
        >>> dm.asarray([[1, 2, 3], [4, 5, 6]]).take([2, 0], axis=1).compute()
        array([[3, 1],
               [6, 4]])
        """
        refuse_out(out, "take")
        return IMPLEMENTATIONS[np.take](self, indices, axis)

    def __getitem__(self, key: Any) -> "Tensor":
        entries = key if isinstance(key, tuple) else (key,)
        return Tensor(indexing.getitem(self._view, tuple(map(_index_entry, entries))))

    def __setitem__(self, key: Any, value: Any) -> None:
        raise TypeError("Tensors are immutable. Build the new value instead, with where() for example.")

    # Reductions

    def _reduce(self, method: str, axis: Axis, out: None, keepdims: bool, dtype: DTypeLike | None = None) -> "Tensor":
        refuse_out(out, method)
        return Tensor(reduction.reduce(method, self._view, axis, keepdims, optional_dtype(dtype)))

    def sum(
        self, axis: Axis = None, dtype: DTypeLike | None = None, out: None = None, keepdims: bool = False
    ) -> "Tensor":
        """Sum the elements. `axis`, `dtype`, `out` and `keepdims` are as for `daskmap.sum`.

        Examples
        --------
        >>> dm.asarray([[1, 2], [3, 4]]).sum(axis=0).compute()
        array([4, 6])
        """
        return self._reduce("sum", axis, out, keepdims, dtype)

    def prod(
        self, axis: Axis = None, dtype: DTypeLike | None = None, out: None = None, keepdims: bool = False
    ) -> "Tensor":
        """Multiply the elements. `axis`, `dtype`, `out` and `keepdims` are as for `daskmap.prod`.

        Examples
        --------
        >>> dm.asarray([[1, 2], [3, 4]]).prod(axis=1).compute()
        array([ 2, 12])
        """
        return self._reduce("prod", axis, out, keepdims, dtype)

    def max(self, axis: Axis = None, out: None = None, keepdims: bool = False) -> "Tensor":
        """Return the largest elements. `axis`, `out` and `keepdims` are as for `daskmap.max`.

        Examples
        --------
        >>> dm.asarray([[1, 5], [3, 4]]).max(axis=0).compute()
        array([3, 5])
        """
        return self._reduce("max", axis, out, keepdims)

    def min(self, axis: Axis = None, out: None = None, keepdims: bool = False) -> "Tensor":
        """Return the smallest elements. `axis`, `out` and `keepdims` are as for `daskmap.min`.

        Examples
        --------
        >>> dm.asarray([[1, 5], [3, 4]]).min(axis=0).compute()
        array([1, 4])
        """
        return self._reduce("min", axis, out, keepdims)

    def any(self, axis: Axis = None, out: None = None, keepdims: bool = False) -> "Tensor":
        """Test whether any element is true. `axis`, `out` and `keepdims` are as for `daskmap.any`.

        Examples
        --------
        >>> (dm.asarray([1, -2, 3]) < 0).any().compute()
        np.True_
        """
        return self._reduce("any", axis, out, keepdims)

    def all(self, axis: Axis = None, out: None = None, keepdims: bool = False) -> "Tensor":
        """Test whether every element is true. `axis`, `out` and `keepdims` are as for `daskmap.all`.

        Examples
        --------
        >>> (dm.asarray([1, -2, 3]) > 0).all().compute()
        np.False_
        """
        return self._reduce("all", axis, out, keepdims)

    def mean(
        self, axis: Axis = None, dtype: DTypeLike | None = None, out: None = None, keepdims: bool = False
    ) -> "Tensor":
        """Average the elements. `axis`, `dtype`, `out` and `keepdims` are as for `daskmap.mean`.

        Examples
        --------
        >>> dm.asarray([[1, 2], [3, 4]]).mean(axis=0).compute()
        array([2., 3.])
        """
        refuse_out(out, "mean")
        return Tensor(reduction.mean(self._view, axis, keepdims, optional_dtype(dtype)))

    def var(
        self,
        axis: Axis = None,
        dtype: DTypeLike | None = None,
        out: None = None,
        ddof: float = 0,
        keepdims: bool = False,
    ) -> "Tensor":
        """Return the variance. `axis`, `dtype`, `out`, `ddof` and `keepdims` are as for `daskmap.var`.

        Examples
        --------
        >>> dm.asarray([1, 3, 5]).var(ddof=1).compute()
        np.float64(4.0)
        """
        refuse_out(out, "var")
        target = optional_dtype(dtype)
        return Tensor(reduction.variance(self._view, axis, keepdims, ddof, target, root=False))

    def std(
        self,
        axis: Axis = None,
        dtype: DTypeLike | None = None,
        out: None = None,
        ddof: float = 0,
        keepdims: bool = False,
    ) -> "Tensor":
        """Return the standard deviation. `axis`, `dtype`, `out`, `ddof` and `keepdims` are as for `daskmap.std`.

        Examples
        --------
        >>> dm.asarray([1, 3, 5]).std(ddof=1).compute()
        np.float64(2.0)
        """
        refuse_out(out, "std")
        target = optional_dtype(dtype)
        return Tensor(reduction.variance(self._view, axis, keepdims, ddof, target, root=True))

    def trace(
        self, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: DTypeLike | None = None, out: None = None
    ) -> "Tensor":
        """Sum a diagonal. `offset`, `axis1`, `axis2`, `dtype` and `out` are as for `daskmap.trace`.

        Examples
        --------
        >>> dm.asarray([[1, 2], [3, 4]]).trace().compute()
        np.int64(5)
        """
        refuse_out(out, "trace")
        return IMPLEMENTATIONS[np.trace](self, offset, axis1, axis2, dtype)

    # Arithmetic

    def astype(self, dtype: DTypeLike, *, copy: bool = True) -> "Tensor":
        """Convert the elements to `dtype`. A Tensor never changes, so `copy` has no effect.

        Examples
        --------
        >>> dm.asarray([1.7, -1.7]).astype("int32").compute()
        array([ 1, -1], dtype=int32)
        """
        return Tensor(astype(self._view, numeric_dtype(dtype, "the result of astype")))

    def clip(
        self,
        a_min: TensorLike = None,
        a_max: TensorLike = None,
        out: None = None,
        *,
        min: TensorLike = None,
        max: TensorLike = None,
    ) -> "Tensor":
        """Limit the elements to an interval, as `numpy.clip` does.

        Parameters
        ----------
        a_min, a_max : Tensor or array_like, optional
            The lower and the upper bound, which broadcast against the tensor. Either may be left out.
        out : None
            Only None is taken, since the result is lazy.
        min, max : Tensor or array_like, optional
            Other names for the two bounds.

        Returns
        -------
        Tensor

        Examples
        --------
        >>> dm.asarray([-2, 3, 9]).clip(0, 5).compute()
        array([0, 3, 5])
        """
        refuse_out(out, "clip")
        return IMPLEMENTATIONS[np.clip](self, a_min, a_max, min=min, max=max)

    def round(self, decimals: int = 0, out: None = None) -> "Tensor":
        """Round to so many `decimals`, and halves to even, as `numpy.round` does. `out` must be None.

        Examples
        --------
        >>> dm.asarray([0.5, 1.5, 2.26]).round().compute()
        array([0., 2., 2.])
        """
        refuse_out(out, "round")
        return IMPLEMENTATIONS[np.round](self, decimals)

    @property
    def real(self) -> "Tensor":
        """The real part of each element."""
        return IMPLEMENTATIONS[np.real](self)

    @property
    def imag(self) -> "Tensor":
        """The imaginary part of each element, which is 0 for a real one."""
        return IMPLEMENTATIONS[np.imag](self)

    def conj(self) -> "Tensor":
        """Return the complex conjugate. A Tensor that is not complex is returned as it is.

        Examples
        --------
        >>> dm.asarray([1 + 2j]).conj().compute()
        array([1.-2.j])
        """
        return IMPLEMENTATIONS[np.conjugate](self) if self.dtype.kind == "c" else self

    def conjugate(self, out: None = None) -> "Tensor":
        """Return the complex conjugate, as the ufunc `numpy.conjugate` does. `out` must be None.

        Examples
        --------
        >>> dm.asarray([1 + 2j]).conjugate().compute()
        array([1.-2.j])
        """
        refuse_out(out, "conjugate")
        return IMPLEMENTATIONS[np.conjugate](self)

    def dot(self, b: TensorLike, out: None = None) -> "Tensor":
        """Return the product with `b`, as `numpy.dot` does. `out` must be None.

        It sums over the last axis of this tensor, and the last but one of `b`, or its only one.

        Examples
        --------
        >>> dm.asarray([[1, 2], [3, 4]]).dot([1, 10]).compute()
        array([21, 43])
        """
        return IMPLEMENTATIONS[np.dot](self, b, out)

    def __matmul__(self, other: TensorLike) -> "Tensor":
        return self.__array_ufunc__(np.matmul, "__call__", self, other)

    def __rmatmul__(self, other: TensorLike) -> "Tensor":
        return self.__array_ufunc__(np.matmul, "__call__", other, self)

    def __pow__(self, other: TensorLike) -> "Tensor":
        if type(other) is int and other == 2:
            return IMPLEMENTATIONS[np.square](self)
        return IMPLEMENTATIONS[np.power](self, other)

    def __divmod__(self, other: TensorLike) -> tuple["Tensor", "Tensor"]:
        return self // other, self % other

    __neg__ = _unary(np.negative)
    __pos__ = _unary(np.positive)
    __abs__ = _unary(np.absolute)
    __invert__ = _unary(np.invert)
    __add__ = _binary(np.add)
    __radd__ = _reflected(np.add)
    __sub__ = _binary(np.subtract)
    __rsub__ = _reflected(np.subtract)
    __mul__ = _binary(np.multiply)
    __rmul__ = _reflected(np.multiply)
    __truediv__ = _binary(np.divide)
    __rtruediv__ = _reflected(np.divide)
    __floordiv__ = _binary(np.floor_divide)
    __rfloordiv__ = _reflected(np.floor_divide)
    __mod__ = _binary(np.remainder)
    __rmod__ = _reflected(np.remainder)
    __rpow__ = _reflected(np.power)
    __and__ = _binary(np.bitwise_and)
    __rand__ = _reflected(np.bitwise_and)
    __or__ = _binary(np.bitwise_or)
    __ror__ = _reflected(np.bitwise_or)
    __xor__ = _binary(np.bitwise_xor)
    __rxor__ = _reflected(np.bitwise_xor)
    __lshift__ = _binary(np.left_shift)
    __rlshift__ = _reflected(np.left_shift)
    __rshift__ = _binary(np.right_shift)
    __rrshift__ = _reflected(np.right_shift)
    __lt__ = _binary(np.less)
    __le__ = _binary(np.less_equal)
    __gt__ = _binary(np.greater)
    __ge__ = _binary(np.greater_equal)
    __eq__ = _binary(np.equal)  # type: ignore[assignment]
    __ne__ = _binary(np.not_equal)  # type: ignore[assignment]
