"""NumPy's functions of dtypes. Each takes a Tensor for its dtype."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from daskmap.api.arguments import Casting
from daskmap.api.device import check_device
from daskmap.api.dispatch import implements
from daskmap.api.inputs import asarray
from daskmap.api.tensor import Tensor, TensorLike
from daskmap.api.traced_numbers import TracedNumber
from daskmap.program.expr import is_bfloat16
from daskmap.program.op import DType


def _dtype_of(given: Any) -> DType:
    """Return the dtype of an array, or the dtype that the argument names."""
    is_array = hasattr(given, "dtype") and not isinstance(given, type)
    return np.dtype(given.dtype if is_array else given)


@implements(np.astype)
def astype(x: TensorLike, dtype: DTypeLike, /, *, copy: bool = True, device: str | None = None) -> Tensor:
    """Convert the elements of `x` to `dtype`. `copy` is as for `Tensor.astype`, and `device` has no effect.

    Examples
    --------
    >>> dm.astype([1.7, -1.7], dm.int32).compute()
    array([ 1, -1], dtype=int32)
    """
    check_device(device)
    return asarray(x).astype(dtype, copy=copy)


@implements(np.result_type)
def result_type(*arrays_and_dtypes: Any) -> DType:
    """Return the dtype to which NumPy promotes `arrays_and_dtypes`. Python's numbers among them promote weakly.

    Examples
    --------
    >>> dm.result_type(dm.ones(3, dm.float32), 2.5, dm.int8)
    dtype('float32')
    """
    return np.result_type(*map(_promoted_as, arrays_and_dtypes))


def _promoted_as(given: Any) -> Any:
    if isinstance(given, TracedNumber):
        return given.sample
    return given.dtype if isinstance(given, Tensor) else given


@implements(np.can_cast)
def can_cast(from_: Any, to: DTypeLike, casting: Casting = "safe") -> bool:
    """Return whether `from_`, a dtype or an array, converts to the dtype `to` under NumPy's rule `casting`.

    Examples
    --------
    >>> dm.can_cast(dm.ones(3, dm.int32), dm.int16)
    False
    """
    return np.can_cast(_promoted_as(from_), to, casting)


def isdtype(dtype: DTypeLike, kind: Any) -> bool:
    """Return whether a dtype is of a kind, as `numpy.isdtype` does.

    Parameters
    ----------
    dtype : dtype
        The dtype to test.
    kind : str, dtype or tuple of them
        The kinds are "bool", "signed integer", "unsigned integer", "integral", "real floating", "complex floating" and
        "numeric". Of a tuple, any one will do.

    Returns
    -------
    bool

    Examples
    --------
    >>> dm.isdtype(dm.uint8, ("integral", dm.float32))
    True
    """
    if isinstance(kind, tuple):
        return any(isdtype(dtype, each) for each in kind)
    given = np.dtype(dtype)
    if not isinstance(kind, str):
        return given == kind
    return np.isdtype(np.float32 if is_bfloat16(given) else given, kind)


def finfo(type: Any, /) -> "np.finfo[Any]":
    """Return the precision and the range of a floating-point `type`, which may be given as an array.

    They are NumPy's scalars, where the array API has Python's floats.

    Examples
    --------
    >>> dm.finfo(dm.ones(3, dm.complex64)).eps
    np.float32(1.1920929e-07)
    """
    dtype = _dtype_of(type)
    if is_bfloat16(dtype):
        import ml_dtypes

        return ml_dtypes.finfo(dtype)
    return np.finfo(dtype)


def iinfo(type: Any, /) -> "np.iinfo[Any]":
    """Return the range of an integer `type`, which may be given as an array.

    Examples
    --------
    >>> dm.iinfo(dm.int8).max
    127
    """
    return np.iinfo(_dtype_of(type))
