"""The lazy Tensor."""

import math
from collections.abc import Callable, Iterator, Mapping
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
from daskmap.kernels.arrays import is_sparse, permute
from daskmap.kernels.checks import numeric_dtype
from daskmap.ops import indexing, movement, reduction
from daskmap.ops.elementwise import astype
from daskmap.ops.reduction import Axis
from daskmap.program.op import DType
from daskmap.program.values import View

TensorLike: TypeAlias = Any
"""A Tensor, or anything that `asarray` takes."""


def is_labelled(x: Any) -> bool:
    """Whether it is xarray's, and wraps a Tensor."""
    return hasattr(type(x), "dims") and isinstance(getattr(x, "data", None), Tensor)


def _has_tensors(x: Any) -> bool:
    return isinstance(x, Tensor) or (isinstance(x, list | tuple) and any(map(_has_tensors, x)))


def view_of(x: TensorLike, name: str | None = None) -> View:
    x = x.data if is_labelled(x) else x
    if isinstance(x, Tensor):
        return x._view
    if is_sparse(x):
        raise densify_error(x.shape)
    if isinstance(x, Computable):
        raise TypeError(f"a {type(x).__name__} is not a tensor; its elements are, as its .data")
    if _has_tensors(x):
        raise TypeError("a list of Tensors is not a tensor; pass them as separate arguments, or stack() them")
    return View.of(source_for(x, name))


def computables_in(given: Any) -> list[Computable]:
    """Return the lazy objects in None, in one tensor, or in a list or a tuple of tensors."""
    if given is None:
        return []
    listed = given if isinstance(given, list | tuple) else [given]
    return [
        each if isinstance(each, Computable) else Tensor(view_of(each))
        for each in listed
        if not _is_foreign_sparse(each)
    ]


def wrap_result(result: Any) -> Any:
    """Return a Tensor for a View, and an array as it is."""
    return Tensor(result) if isinstance(result, View) else result


def _is_foreign_sparse(x: Any) -> bool:
    """Such an array is no expression, and has no tiles to wait for."""
    return is_sparse(x) and not isinstance(x, Computable)


def _unary(ufunc: np.ufunc) -> Callable[["Tensor"], "Tensor"]:
    return lambda self: IMPLEMENTATIONS[ufunc](self)


def _binary(ufunc: np.ufunc) -> Callable[["Tensor", TensorLike], "Tensor"]:
    def method(self: "Tensor", other: TensorLike) -> "Tensor":
        declines = other is None or isinstance(other, str) or is_labelled(other)
        return NotImplemented if declines else IMPLEMENTATIONS[ufunc](self, other)

    return method


def _reflected(ufunc: np.ufunc) -> Callable[["Tensor", TensorLike], "Tensor"]:
    return lambda self, other: IMPLEMENTATIONS[ufunc](other, self)


def _method(function: Any) -> Callable[..., "Tensor"]:
    return lambda self, *arguments, **keywords: function(self, *arguments, **keywords)


class Tensor(Computable):
    """An immutable, lazy array. Made by `asarray`, `from_function` or `symbol`, or by operating on others."""

    __slots__ = ("__weakref__", "_view")
    __array_priority__ = 20
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, view: View) -> None:
        if not isinstance(view, View):
            raise TypeError("make a Tensor with daskmap.asarray")
        self._view = view

    @property
    def shape(self) -> tuple[int, ...]:
        return self._view.shape

    @property
    def dtype(self) -> DType:
        return self._view.dtype

    @property
    def ndim(self) -> int:
        return len(self._view.axes)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self._view.value.nbytes

    @property
    def itemsize(self) -> int:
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
        state = "persisted" if isinstance(self._view.value, Persisted) else "lazy"
        return f"<daskmap.Tensor{f' {name!r}' if name else ''} shape={self.shape} dtype={self.dtype}, {state}>"

    def _repr_html_(self) -> str:
        from daskmap.report.html.views import of_tensor

        return of_tensor(self._view)

    # Running

    def _flatten(self) -> tuple[View, Unflatten]:
        return self._view, wrap_result

    def compute(self, *, like: Any = None, **options: Unpack[Options]) -> Any:
        """The value: a NumPy array, a scalar or a SparseArray. It is on the GPU if `like` is a CuPy array."""
        return compute_all([self], like, options)[0]

    def persist(
        self, *, used_in: Any = None, checkpoint: Location | None = None, **options: Unpack[Options]
    ) -> "Tensor":
        """See `daskmap.persist`."""
        return persist_all([self], computables_in(used_in), checkpoint, options)[0]

    def to_dask(self, **options: Unpack[Options]) -> Any:
        """A dask.array whose chunks are this tensor's tiles, which are persisted first if need be."""
        view = self._view
        if not isinstance(view.value, Persisted):
            (view,) = persist_views([view], [], None, options)
        assert isinstance(view.value, Persisted)
        return permute(view.value.to_dask(), view.axes)

    def to_zarr(
        self,
        path: Location,
        overwrite: bool = False,
        *,
        storage_options: Mapping[str, Any] | None = None,
        **options: Unpack[Options],
    ) -> None:
        """Have the workers write the value as a Zarr array, which opens at `path` only once it is whole.

        `path` may be a URL such as "s3://bucket/x.zarr". `storage_options` then go to its fsspec file system.
        `overwrite=True` replaces a Zarr array, and nothing else.
        """
        write_zarr(self._view, Destination.of(path, storage_options), overwrite, options)

    def todense(self) -> "Tensor":
        """This Tensor, unless it is sparse."""
        return self

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("a Tensor cannot become a NumPy array without a copy")
        return np.asarray(self.compute(), dtype)

    def _scalar(self, kind: str) -> Any:
        if self.size != 1:
            error = ValueError if kind == "bool" else TypeError
            raise error(f"only a Tensor of one element converts to {kind}; this one has shape {self.shape}")
        return self.todense().reshape(()).compute()

    def __bool__(self) -> bool:
        return bool(self._scalar("bool"))

    def __int__(self) -> int:
        return int(self._scalar("int"))

    def __float__(self) -> float:
        return float(self._scalar("float"))

    def item(self) -> Any:
        return self._scalar("a number").item()

    def __format__(self, specification: str) -> str:
        return format(self.item(), specification) if specification else str(self)

    def __round__(self, digits: int | None = None) -> Any:
        return round(self.item(), digits)

    def __complex__(self) -> complex:
        return complex(self._scalar("complex"))

    # NumPy's hooks, so that its functions stay lazy or refuse, and never compute unasked

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
        return NotImplemented if any(map(is_labelled, inputs)) else call_ufunc(ufunc, method, inputs, keywords)

    def __array_function__(self, function: Any, types: Any, arguments: Any, keywords: Any) -> Any:
        return call_function(function, arguments, keywords)

    # Shape

    @property
    def T(self) -> "Tensor":
        return self.transpose()

    @property
    def mT(self) -> "Tensor":
        return self.swapaxes(-1, -2)

    def transpose(self, *axes: Any) -> "Tensor":
        return Tensor(movement.transpose(self._view, unpack_varargs(axes) if axes else None))

    def reshape(self, *shape: Any, order: str = "C") -> "Tensor":
        wanted = unpack_varargs(shape)
        if order == "F":
            return self.T.reshape(np.atleast_1d(wanted)[::-1].tolist()).T
        if order != "C":
            raise ValueError(f"reshape: order must be 'C' or 'F', not {order!r}")
        return Tensor(movement.reshape(self._view, wanted))

    def astype(self, dtype: DTypeLike, *, copy: bool = True) -> "Tensor":
        return Tensor(astype(self._view, numeric_dtype(dtype, "the result of astype")))

    copy, dot, trace, diagonal, clip = map(_method, (np.copy, np.dot, np.trace, np.diagonal, np.clip))
    ravel, flatten, squeeze, swapaxes = map(_method, (np.ravel, np.ravel, np.squeeze, np.swapaxes))

    round, take, conjugate = map(_method, (np.round, np.take, np.conjugate))

    def __getitem__(self, key: Any) -> "Tensor":
        return Tensor(indexing.getitem(self._view, key))

    def __setitem__(self, key: Any, value: Any) -> None:
        raise TypeError("Tensors are immutable. Build the new value instead, with where() for example.")

    # Reductions

    def _reduce(self, method: str, axis: Axis, out: None, keepdims: bool, dtype: DTypeLike | None = None) -> "Tensor":
        refuse_out(out, method)
        return Tensor(reduction.reduce(method, self._view, axis, keepdims, optional_dtype(dtype)))

    def sum(
        self, axis: Axis = None, dtype: DTypeLike | None = None, out: None = None, keepdims: bool = False
    ) -> "Tensor":
        return self._reduce("sum", axis, out, keepdims, dtype)

    def prod(
        self, axis: Axis = None, dtype: DTypeLike | None = None, out: None = None, keepdims: bool = False
    ) -> "Tensor":
        return self._reduce("prod", axis, out, keepdims, dtype)

    def max(self, axis: Axis = None, out: None = None, keepdims: bool = False) -> "Tensor":
        return self._reduce("max", axis, out, keepdims)

    def min(self, axis: Axis = None, out: None = None, keepdims: bool = False) -> "Tensor":
        return self._reduce("min", axis, out, keepdims)

    def any(self, axis: Axis = None, out: None = None, keepdims: bool = False) -> "Tensor":
        return self._reduce("any", axis, out, keepdims)

    def all(self, axis: Axis = None, out: None = None, keepdims: bool = False) -> "Tensor":
        return self._reduce("all", axis, out, keepdims)

    def mean(
        self, axis: Axis = None, dtype: DTypeLike | None = None, out: None = None, keepdims: bool = False
    ) -> "Tensor":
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
        refuse_out(out, "var")
        return Tensor(reduction.variance(self._view, axis, keepdims, ddof, optional_dtype(dtype), root=False))

    def std(
        self,
        axis: Axis = None,
        dtype: DTypeLike | None = None,
        out: None = None,
        ddof: float = 0,
        keepdims: bool = False,
    ) -> "Tensor":
        refuse_out(out, "std")
        return Tensor(reduction.variance(self._view, axis, keepdims, ddof, optional_dtype(dtype), root=True))

    # Arithmetic

    @property
    def real(self) -> "Tensor":
        return IMPLEMENTATIONS[np.real](self)

    @property
    def imag(self) -> "Tensor":
        return IMPLEMENTATIONS[np.imag](self)

    def conj(self) -> "Tensor":
        return IMPLEMENTATIONS[np.conjugate](self) if self.dtype.kind == "c" else self

    def __matmul__(self, other: TensorLike) -> "Tensor":
        return self.__array_ufunc__(np.matmul, "__call__", self, other)

    def __rmatmul__(self, other: TensorLike) -> "Tensor":
        return self.__array_ufunc__(np.matmul, "__call__", other, self)

    def __pow__(self, other: TensorLike) -> "Tensor":
        return (
            IMPLEMENTATIONS[np.square](self)
            if type(other) is int and other == 2
            else IMPLEMENTATIONS[np.power](self, other)
        )

    def __divmod__(self, other: TensorLike) -> tuple["Tensor", "Tensor"]:
        return self // other, self % other

    __neg__, __pos__ = _unary(np.negative), _unary(np.positive)
    __abs__, __invert__ = _unary(np.absolute), _unary(np.invert)
    __add__, __radd__ = _binary(np.add), _reflected(np.add)
    __sub__, __rsub__ = _binary(np.subtract), _reflected(np.subtract)
    __mul__, __rmul__ = _binary(np.multiply), _reflected(np.multiply)
    __truediv__, __rtruediv__ = _binary(np.divide), _reflected(np.divide)
    __floordiv__, __rfloordiv__ = _binary(np.floor_divide), _reflected(np.floor_divide)
    __mod__, __rmod__ = _binary(np.remainder), _reflected(np.remainder)
    __rpow__ = _reflected(np.power)
    __and__, __rand__ = _binary(np.bitwise_and), _reflected(np.bitwise_and)
    __or__, __ror__ = _binary(np.bitwise_or), _reflected(np.bitwise_or)
    __xor__, __rxor__ = _binary(np.bitwise_xor), _reflected(np.bitwise_xor)
    __lshift__, __rlshift__ = _binary(np.left_shift), _reflected(np.left_shift)
    __rshift__, __rrshift__ = _binary(np.right_shift), _reflected(np.right_shift)
    __lt__, __le__ = _binary(np.less), _binary(np.less_equal)
    __gt__, __ge__ = _binary(np.greater), _binary(np.greater_equal)
    __eq__, __ne__ = _binary(np.equal), _binary(np.not_equal)  # type: ignore[assignment]
