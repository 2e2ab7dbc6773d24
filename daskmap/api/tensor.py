"""The lazy Tensor, and the conversion of other arrays into expressions."""

import math
import operator
import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, TypeAlias, Unpack

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.typing import DTypeLike, NDArray

from daskmap.api.arguments import Casting, Location, densify_error, optional_dtype, refuse_out, unpack_varargs
from daskmap.api.bare_operands import watched
from daskmap.api.chunked import as_chunked, chunked_like, is_chunked
from daskmap.api.computable import Computable, Unflatten, compute_all, persist_all, persist_views, write_zarr
from daskmap.api.data_shapes import compute_for_shape
from daskmap.api.device import DEVICE, check_device
from daskmap.api.dispatch import IMPLEMENTATIONS, call_function, unsupported
from daskmap.api.history import recent_sources, track
from daskmap.api.methods import Methods
from daskmap.api.operators import Operators, is_labelled
from daskmap.api.options import Options
from daskmap.api.symmetries import Symmetry
from daskmap.api.ufunc_calls import call_ufunc
from daskmap.api.xarray_writer import goes_to_chunk_manager
from daskmap.io.destinations import Destination
from daskmap.io.opening import array_view, source_for
from daskmap.io.placeholders import Placeholder
from daskmap.io.tiles import Persisted
from daskmap.io.zarr.options import ArrayOptions
from daskmap.kernels.arrays import is_sparse, permute
from daskmap.kernels.checks import numeric_dtype
from daskmap.ops import indexing, movement, reduction
from daskmap.ops.elementwise import astype
from daskmap.ops.reduction import Axis
from daskmap.program.box import whole
from daskmap.program.op import DType
from daskmap.program.values import Value, View, sources_of
from daskmap.runtime.local import LocalTiles

TensorLike: TypeAlias = Any
"""A Tensor, or anything that `asarray` takes."""

API_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12", "2025.12")
"""The versions of the array API standard that `__array_namespace__` takes."""
_DLPACK_CPU = (1, 0)
_NDARRAY_MEMBERS = frozenset(name for name in dir(np.ndarray) if not name.startswith("_"))


def _has_tensors(x: Any) -> bool:
    """Return whether it is a Tensor, or nested lists or tuples with one."""
    return isinstance(x, Tensor) or (isinstance(x, list | tuple) and any(map(_has_tensors, x)))


def view_of(x: TensorLike, name: str | None = None) -> View:
    """Return the expression of a dense tensor. Any other array becomes an input of this name.

    A run warns if a NumPy array has changed meanwhile.
    """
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
    return watched(array_view(x, name, decode=None), x)


def _index_entry(entry: Any) -> Any:
    """Return one entry of an index, with a Tensor as its expression."""
    if isinstance(entry, slice):
        return slice(*map(_slice_bound, (entry.start, entry.stop, entry.step)))
    entry = _stacked(entry)
    return view_of(entry) if isinstance(entry, Tensor) else entry


def _stacked(nest: Any) -> Any:
    """Return nested lists with Tensors in them as one Tensor, and anything else as it is."""
    is_nest = isinstance(nest, list | tuple) and _has_tensors(nest)
    return IMPLEMENTATIONS[np.stack](list(map(_stacked, nest))) if is_nest else nest


def _slice_bound(bound: Any) -> Any:
    """Return one bound of a slice. A Tensor is computed, since the shape depends on it."""
    if not isinstance(bound, Tensor):
        return bound
    if any(isinstance(source, Placeholder) for source in recent_sources([bound._view.value])):
        raise IndexError(
            "a slice cannot have a traced Tensor as a bound, since shapes are fixed before a run. "
            "Reshape the axis into blocks, and pick one with blocks[i]. "
            "Under jit, name an argument that sets a bound in static_argnames."
        )
    return operator.index(bound)


def _is_basic(entry: Any) -> bool:
    """Return whether NumPy gives a view for this entry of an index. A 0-d Tensor stands for an integer."""
    if isinstance(entry, Tensor):
        return not entry.ndim and entry.dtype.kind in "iu"
    return entry is None or entry is ... or (isinstance(entry, slice | int | np.integer) and type(entry) is not bool)


def _assigned_view(value: TensorLike, dtype: DType) -> View:
    """Return the expression of a value that is assigned into a tensor of this dtype.

    NumPy converts and copies an array or a number now, so a loop may fill one buffer again and again.
    """
    is_plain = isinstance(value, np.generic | int | float | complex | list | tuple) or type(value) is np.ndarray
    if is_plain and not _has_tensors(value):
        return View.of(source_for(np.array(value, dtype), None))
    value = _stacked(value)
    return astype(view_of(value.todense() if isinstance(value, Tensor) else value), dtype)


def _one_chunk(shape: Sequence[int]) -> tuple[tuple[int, ...], ...]:
    return tuple((extent,) for extent in shape)


def chunked_tensor(view: View) -> "Tensor":
    """Return a Tensor that xarray takes to be chunked, as it does all that are made from it."""
    return Tensor(as_chunked(view))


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


class Tensor(Methods, Operators):
    """A lazy array. Made by `asarray`, `load`, `random` and their like, or by operating on others.

    Operators, methods and NumPy's functions only record their operations. The plan chooses the tiles when `compute`,
    `persist`, `to_zarr` or `to_dask` runs it. Values and dtypes are NumPy's at any tiling.

    It is indexed as a NumPy array is. `t[index] = v` and `t[index] += v` give this Tensor a new expression, and those
    built from it earlier keep the old values. A slice or a transpose of another Tensor refuses assignment, since its
    parent would not change. `t += 1` rebinds only the name.

    A NumPy function that daskmap lacks raises `TypeError`. These compute unasked: a conversion such as `float(t)`,
    `bool(t)`, `round(t)`, `t.item()`, `f"{t:.3f}"`, `x in t`, a slice's bound, `np.from_dlpack(t)` or `np.asarray(t)`,
    which `np.sum([t, u])` and `array.dot(t)` call too; `array += t`; a result whose shape depends on the data; and
    `svd` and `eigh` of a symmetric Tensor. Nothing else does.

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

    # Without `chunks` in the class, even a static look-up tells which Tensors have them, as xarray's protocols need.
    __slots__ = ("__dict__", "_view")
    chunks: tuple[tuple[int, ...], ...]
    """Only a Tensor that descends from xarray's chunk manager has them. They have no effect on the plan."""
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, view: View) -> None:
        if not isinstance(view, View):
            raise TypeError("make a Tensor with daskmap.asarray")
        super().__init__()
        self._set_view(view)
        track(self)

    def _set_view(self, view: View) -> None:
        self._view = view
        if is_chunked(view.value):
            vars(self).setdefault("chunks", _one_chunk(view.shape))

    def _held_values(self) -> list[Value]:
        return [self._view.value]

    if not TYPE_CHECKING:  # A type checker would take any name for an attribute.

        def __getattr__(self, name: str) -> Any:
            if name == "chunks" and goes_to_chunk_manager(self, sys._getframe(1)):
                return _one_chunk(self.shape)
            if name in _NDARRAY_MEMBERS and not hasattr(type(self), name):
                raise unsupported(f"ndarray.{name}", AttributeError)
            return object.__getattribute__(self, name)  # It raises the usual error.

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
    def symmetry(self) -> Symmetry | None:
        """The `Symmetry` that was declared for it, or inferred from its operands. It is None for a dense Tensor."""
        return None

    @property
    def itemsize(self) -> int:
        """The bytes of one element."""
        return self.dtype.itemsize

    def _refuse_flat(self, *value: Any) -> None:
        raise AttributeError("a Tensor has no flat. Read through ravel(), and assign with t[...] = v or numpy.put.")

    flat = property(_refuse_flat, _refuse_flat, doc="It only raises, or `t.flat = 0` would pass and change nothing.")

    @property
    def device(self) -> str:
        """The device of the array API. It is always "auto", since the plan chooses where the work is done."""
        return DEVICE

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("a 0-d Tensor has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator["Tensor"]:
        return (self[position] for position in range(len(self)))

    def __contains__(self, value: TensorLike) -> bool:
        return bool((self == value).any())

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
        """Run the expression, and have the workers write its value as a Zarr 3 array, or Zarr 2 in such a group.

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
        """Return a sparse or a symmetric Tensor as a dense one, which is lazy too. A dense Tensor gives its `copy`.

        Examples
        --------
        >>> import scipy.sparse
        >>> identity = dm.asarray(scipy.sparse.eye_array(2))
        >>> (identity.todense() + 1).compute()
        array([[2., 1.],
               [1., 2.]])
        """
        return self.copy()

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
        # array-api-compat, and its copies in SciPy and scikit-learn, take an array to be lazy only if this raises.
        if sys._getframe(1).f_code.co_name == "is_lazy_array":
            raise TypeError("a Tensor is lazy")
        return bool(self._compute_scalar("bool"))

    def __int__(self) -> int:
        return int(self._compute_scalar("int"))

    def __float__(self) -> float:
        return float(self._compute_scalar("float"))

    def __index__(self) -> int:
        if self.ndim or self.dtype.kind not in "iu":
            raise TypeError(f"only a 0-d integer Tensor is an index; this one is {self.dtype} of shape {self.shape}")
        return int(self)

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

    def tolist(self) -> Any:
        """Compute the Tensor, and return its elements as nested lists of Python numbers.

        Examples
        --------
        >>> (dm.ones((2, 1)) + 1).tolist()
        [[2.0], [2.0]]
        """
        return np.asarray(self).tolist()

    def __format__(self, specification: str) -> str:
        return format(self.item(), specification) if specification else str(self)

    def __round__(self, digits: int | None = None) -> Any:
        return round(self.item(), digits)

    # NumPy's hooks, so that its functions stay lazy or refuse, and never compute unasked

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
        if any(map(is_labelled, (*inputs, *keywords.get("out", ())))):
            return NotImplemented
        return call_ufunc(ufunc, method, inputs, keywords)

    def __array_function__(self, function: Any, types: Any, arguments: Any, keywords: Any) -> Any:
        return call_function(function, arguments, keywords)

    # The array API, and xarray

    def __array_namespace__(self, /, *, api_version: str | None = None) -> Any:
        if api_version is not None and api_version not in API_VERSIONS:
            raise ValueError(f"daskmap has the array API {API_VERSIONS[0]} to {API_VERSIONS[-1]}, not {api_version!r}")
        return sys.modules["daskmap"]

    def __dlpack__(self, /, *, stream: Any = None, copy: bool | None = None, **keywords: Any) -> Any:
        if copy is False:
            raise BufferError("a Tensor has no buffer to share: it must be computed, which copies it")
        return np.array(self.compute(), copy=copy).__dlpack__(stream=stream, **keywords)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CPU

    def to_device(self, device: Any, /, *, stream: Any = None) -> Self:
        """Return this Tensor, as the array API asks. `device` must be "auto" or "cpu", and `stream` None.

        Examples
        --------
        >>> x = dm.ones(3)
        >>> x.to_device(x.device) is x
        True
        """
        check_device(device)
        if stream is not None:
            raise ValueError("to_device takes no stream, since the plan chooses where work runs")
        return self

    def rechunk(self, chunks: Any = "auto", **keywords: Any) -> "Tensor":
        """Return a copy that reports these `chunks`, which xarray gives to a store. Other `keywords` are ignored.

        xarray then takes it to be a chunked array, and so all that is made from it, which reports one chunk. It has no
        effect on the plan.

        Examples
        --------
        >>> dm.ones((4, 6)).rechunk({1: 4}).chunks
        ((4,), (4, 2))
        """
        from dask.array.core import normalize_chunks

        rechunked = chunked_tensor(self._view)
        if isinstance(chunks, Mapping):
            current = vars(self).get("chunks", rechunked.chunks)
            by_axis = {normalize_axis_index(axis, self.ndim): each for axis, each in chunks.items()}
            chunks = tuple(own if by_axis.get(axis) is None else by_axis[axis] for axis, own in enumerate(current))
        rechunked.chunks = normalize_chunks(chunks, self.shape, dtype=self.dtype)
        return rechunked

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
        return Tensor(movement.transpose(self._view, order))._as_view_of(self)

    def reshape(self, *shape: Any, order: str = "C", copy: bool | None = None) -> "Tensor":
        """Change the shape, as `daskmap.reshape` does with this `order`. The `shape` may be one tuple or integers.

        The result is a view of this Tensor, and so refuses assignment, unless `copy` is true.

        Examples
        --------
        >>> dm.asarray(np.arange(6)).reshape(2, -1).compute()
        array([[0, 1, 2],
               [3, 4, 5]])
        """
        wanted = unpack_varargs(shape)
        if order == "F":
            reversed_shape = np.atleast_1d(wanted)[::-1].tolist()
            return self.T.reshape(reversed_shape, copy=copy).T
        if order != "C":
            raise ValueError(f"reshape: order must be 'C' or 'F', not {order!r}")
        reshaped = self._reshape(wanted)
        return reshaped if copy else reshaped._as_view_of(self)

    def _reshape(self, shape: Any) -> "Tensor":
        return Tensor(movement.reshape(self._view, shape))

    def copy(self, order: str = "K", subok: bool = False) -> Self:
        """Return a Tensor of the same values, which may be assigned into on its own. It copies no data.

        `order` and `subok` have no effect. It still reads its input arrays at each run: `persist` freezes the values.

        Examples
        --------
        >>> x = dm.ones(4)
        >>> y = x[:2].copy()
        >>> y[0] = 7
        >>> dm.compute(x, y)
        (array([1., 1., 1., 1.]), array([7., 1.]))
        """
        return type(self)(self._view)

    def __copy__(self) -> Self:
        return self.copy()

    def __deepcopy__(self, memo: Any) -> Self:
        return self.copy()

    def __reduce__(self) -> tuple[Any, ...]:
        return chunked_tensor if is_chunked(self._view.value) else Tensor, (self._view,)

    def __dask_tokenize__(self) -> Any:
        from dask.tokenize import normalize_token

        _, expression = self.__reduce__()
        # A client that cannot pickle a task hides the reason behind an error of its own, but first it asks for this.
        if any(frame.f_globals.get("__name__") == "distributed.client" for frame, _ in traceback.walk_stack(None)):
            for source in sources_of([self._flatten()[0].value]):
                if isinstance(source, Persisted) and not isinstance(source, LocalTiles):
                    source.__reduce__()
        return normalize_token(expression)

    # Indexing and assignment

    def __getitem__(self, key: Any) -> "Tensor":
        entries = key if isinstance(key, tuple) else (key,)
        picked = self._index(tuple(map(_index_entry, entries)))
        is_element = not picked.ndim and not any(entry is ... for entry in entries)  # NumPy gives a scalar.
        return picked._as_view_of(self) if all(map(_is_basic, entries)) and not is_element else picked

    def _index(self, entries: tuple[Any, ...]) -> "Tensor":
        return Tensor(indexing.getitem(self._view, entries, compute_for_shape))

    def __setitem__(self, key: Any, value: TensorLike) -> None:
        self._check_assignable()
        entries = key if isinstance(key, tuple) else (key,)
        index = tuple(map(_index_entry, entries))
        assigned = indexing.setitem(self._view, index, _assigned_view(value, self.dtype), compute_for_shape)
        self._set_view(chunked_like(self._view, assigned))

    def fill(self, value: TensorLike) -> None:
        """Set every element to `value`, as `t[...] = value` does.

        Examples
        --------
        >>> x = dm.zeros(3)
        >>> x.fill(2)
        >>> x.compute()
        array([2., 2., 2.])
        """
        if np.ndim(value):
            raise ValueError(f"fill takes one number, not an array of shape {np.shape(value)}")
        self[...] = value

    def sort(self, axis: int = -1, kind: str | None = None, order: None = None, *, stable: bool | None = None) -> None:
        """Assign this Tensor its sorted elements. `axis`, `kind`, `order` and `stable` are as for `numpy.sort`.

        Examples
        --------
        >>> x = dm.asarray([3, 1, 2])
        >>> x.sort()
        >>> x.compute()
        array([1, 2, 3])
        """
        self._check_assignable()
        in_order = IMPLEMENTATIONS[np.sort](self, axis=operator.index(axis), kind=kind, order=order, stable=stable)
        self._set_view(in_order._view)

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

    # Arithmetic

    def astype(
        self, dtype: DTypeLike, order: str = "K", casting: Casting = "unsafe", subok: bool = True, copy: bool = True
    ) -> "Tensor":
        """Convert the elements to `dtype`. If they have it, and `copy` is false, return this very Tensor.

        `casting` is NumPy's rule for which conversions are allowed. `order` and `subok` have no effect.

        Examples
        --------
        >>> dm.asarray([1.7, -1.7]).astype("int32").compute()
        array([ 1, -1], dtype=int32)
        """
        target = numeric_dtype(dtype, "the result of astype")
        if not np.can_cast(self.dtype, target, casting):
            raise TypeError(f"astype cannot convert {self.dtype} to {target} by the rule {casting!r}")
        return self if target == self.dtype and not copy else self._convert(target)

    def _convert(self, dtype: DType) -> "Tensor":
        return Tensor(astype(self._view, dtype))
