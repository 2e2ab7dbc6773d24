"""The lazy Tensor."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias, Unpack

import numpy as np
from numpy.typing import DTypeLike, NDArray

from daskmap.api import execution
from daskmap.api.arguments import optional_dtype, refuse_out, unpacked
from daskmap.api.execution import Location
from daskmap.api.options import Options
from daskmap.api.sparse_arrays import densifying
from daskmap.api.wrapper import Wrapper
from daskmap.frontend.tracing import Cell, Cells, called
from daskmap.io.opening import source_for
from daskmap.io.sparse import is_sparse
from daskmap.io.tiles import Persisted
from daskmap.kernels.checks import numeric_dtype
from daskmap.kernels.formula import Scalar
from daskmap.ops import indexing, movement, reduction
from daskmap.ops.elementwise import astype, elementwise
from daskmap.ops.reduction import Axis
from daskmap.program.expr import is_bfloat16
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
        raise densifying(x.shape)
    if isinstance(x, Wrapper):
        raise TypeError(f"a {type(x).__name__} is not a tensor; its elements are, as its .data")
    if _has_tensors(x):
        raise TypeError("a list of Tensors is not a tensor; pass them as separate arguments, or stack() them")
    return View.of(source_for(x, name))


def _is_number(x: Any) -> bool:
    is_numpys = isinstance(x, np.generic) and (x.dtype.kind in "biufc" or is_bfloat16(x.dtype))
    return is_numpys or isinstance(x, int | float | complex)


def mapped(function: str, *arguments: TensorLike) -> "Tensor":
    """Scalars stay constants, so that Python's promote as weakly as they do in NumPy."""
    if any(isinstance(each, Cell | Cells) for each in arguments):
        return called(getattr(np, function).__name__, arguments)  # Within a stencil's update.
    if any(map(is_sparse, arguments)):
        from daskmap.api import sparse

        return sparse.mapped(function, arguments)
    if all(isinstance(each, Scalar) for each in arguments):
        return Tensor(view_of(getattr(np, function)(*arguments)))
    operands = (x if _is_number(x) else view_of(x) for x in arguments)
    return Tensor(elementwise(function, *operands))


def _unary(function: str) -> Callable[["Tensor"], "Tensor"]:
    return lambda self: mapped(function, self)


def _binary(function: str) -> Callable[["Tensor", TensorLike], "Tensor"]:
    def method(self: "Tensor", other: TensorLike) -> "Tensor":
        declines = other is None or isinstance(other, str) or is_labelled(other)
        return NotImplemented if declines else mapped(function, self, other)

    return method


def _reflected(function: str) -> Callable[["Tensor", TensorLike], "Tensor"]:
    return lambda self, other: mapped(function, other, self)


def _method(function: Any) -> Callable[..., "Tensor"]:
    return lambda self, *arguments, **keywords: function(self, *arguments, **keywords)


class Tensor:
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

    def compute(self, *, like: Any = None, **options: Unpack[Options]) -> Any:
        """The value: a NumPy array, a scalar or a SparseArray. It is on the GPU if `like` is a CuPy array."""
        from daskmap.api.running import compute

        return compute(self, like=like, **options)[0]

    def persist(
        self, *, used_in: Any = None, checkpoint: Location | None = None, **options: Unpack[Options]
    ) -> "Tensor":
        """See `daskmap.persist`."""
        from daskmap.api.running import persist

        return persist(self, used_in=used_in, checkpoint=checkpoint, **options)[0]

    def to_dask(self, **options: Unpack[Options]) -> Any:
        """A dask.array whose chunks are this tensor's tiles, which are persisted first if need be."""
        return execution.to_dask(self._view, options)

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
        execution.to_zarr(self._view, path, overwrite, storage_options, options)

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
        from daskmap.api.dispatch import call_ufunc

        return NotImplemented if any(map(is_labelled, inputs)) else call_ufunc(ufunc, method, inputs, keywords)

    def __array_function__(self, function: Any, types: Any, arguments: Any, keywords: Any) -> Any:
        from daskmap.api.dispatch import call_function

        return call_function(function, arguments, keywords)

    # Shape

    @property
    def T(self) -> "Tensor":
        return self.transpose()

    @property
    def mT(self) -> "Tensor":
        return self.swapaxes(-1, -2)

    def transpose(self, *axes: Any) -> "Tensor":
        return Tensor(movement.transpose(self._view, unpacked(axes) if axes else None))

    def reshape(self, *shape: Any, order: str = "C") -> "Tensor":
        wanted = unpacked(shape)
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
        return mapped("real", self) if self.dtype.kind == "c" else self

    @property
    def imag(self) -> "Tensor":
        return mapped("imag", self)

    def conj(self) -> "Tensor":
        return mapped("conjugate", self) if self.dtype.kind == "c" else self

    def __matmul__(self, other: TensorLike) -> "Tensor":
        return self.__array_ufunc__(np.matmul, "__call__", self, other)

    def __rmatmul__(self, other: TensorLike) -> "Tensor":
        return self.__array_ufunc__(np.matmul, "__call__", other, self)

    def __pow__(self, other: TensorLike) -> "Tensor":
        return mapped("square", self) if type(other) is int and other == 2 else mapped("power", self, other)

    def __divmod__(self, other: TensorLike) -> tuple["Tensor", "Tensor"]:
        return self // other, self % other

    __neg__, __pos__ = _unary("negative"), _unary("positive")
    __abs__, __invert__ = _unary("absolute"), _unary("invert")
    __add__, __radd__ = _binary("add"), _reflected("add")
    __sub__, __rsub__ = _binary("subtract"), _reflected("subtract")
    __mul__, __rmul__ = _binary("multiply"), _reflected("multiply")
    __truediv__, __rtruediv__ = _binary("divide"), _reflected("divide")
    __floordiv__, __rfloordiv__ = _binary("floor_divide"), _reflected("floor_divide")
    __mod__, __rmod__ = _binary("remainder"), _reflected("remainder")
    __rpow__ = _reflected("power")
    __and__, __rand__ = _binary("bitwise_and"), _reflected("bitwise_and")
    __or__, __ror__ = _binary("bitwise_or"), _reflected("bitwise_or")
    __xor__, __rxor__ = _binary("bitwise_xor"), _reflected("bitwise_xor")
    __lshift__, __rlshift__ = _binary("left_shift"), _reflected("left_shift")
    __rshift__, __rrshift__ = _binary("right_shift"), _reflected("right_shift")
    __lt__, __le__ = _binary("less"), _binary("less_equal")
    __gt__, __ge__ = _binary("greater"), _binary("greater_equal")
    __eq__, __ne__ = _binary("equal"), _binary("not_equal")  # type: ignore[assignment]
