"""NumPy's ufuncs, and the few other functions that are one operation on each element."""

from functools import partial
from typing import Any, overload

import numpy as np

from daskmap.api.dispatch import IMPLEMENTATIONS, implements
from daskmap.api.inputs import asarray
from daskmap.api.operands import apply_elementwise
from daskmap.api.tensor import Tensor, TensorLike


def _register_ufuncs() -> None:
    """Register every ufunc of NumPy's that makes one element from one element of each operand."""
    for ufunc in vars(np).values():
        is_elementwise = isinstance(ufunc, np.ufunc) and ufunc.signature is None and ufunc.nout == 1
        if is_elementwise and ufunc is not np.conjugate:
            implements(ufunc)(partial(apply_elementwise, ufunc.__name__))


_register_ufuncs()


@implements(np.conjugate)
def _conjugate(x: TensorLike) -> Tensor:
    """Return the complex conjugate. The ufunc turns booleans into integers, unlike the method."""
    tensor = asarray(x)
    return apply_elementwise("conjugate", tensor) if tensor.dtype.kind in "bc" else tensor


@implements(np.ufunc.outer)
def _outer(ufunc: np.ufunc, a: TensorLike, b: TensorLike, /) -> Tensor:
    """Apply the ufunc to each element of `a` with each element of `b`."""
    right = asarray(b)
    left = asarray(a)[(..., *[None] * right.ndim)]
    return ufunc(left, right)


@implements(np.real)
def real(val: TensorLike) -> Tensor:
    """Return the real part of each element of `val`, as `numpy.real` does.

    Examples
    --------
    >>> dm.real([1 + 2j, 3j]).compute()
    array([1., 0.])
    """
    tensor = asarray(val)
    return apply_elementwise("real", tensor) if tensor.dtype.kind == "c" else tensor


@implements(np.imag)
def imag(val: TensorLike) -> Tensor:
    """Return the imaginary part of each element of `val`, which is 0 for a real one, as `numpy.imag` does.

    Examples
    --------
    >>> dm.imag([1 + 2j, 3]).compute()
    array([2., 0.])
    """
    return apply_elementwise("imag", asarray(val))


@overload
def where(condition: TensorLike, /) -> tuple[Tensor, ...]: ...
@overload
def where(condition: TensorLike, x: TensorLike, y: TensorLike, /) -> Tensor: ...
@implements(np.where)
def where(condition: TensorLike, x: TensorLike = None, y: TensorLike = None, /) -> Any:
    """Choose each element from one of two tensors, as `numpy.where` does.

    Parameters
    ----------
    condition : Tensor or array_like
        Where it is true the element comes from `x`, and elsewhere from `y`.
    x, y : Tensor or array_like
        The values. All three arguments broadcast against each other. Without these two, it is `nonzero`.

    Returns
    -------
    Tensor

    Examples
    --------
    >>> x = dm.asarray([-2, 3, -1])
    >>> dm.where(x > 0, x, 0).compute()
    array([0, 3, 0])
    """
    if x is None and y is None:
        return IMPLEMENTATIONS[np.nonzero](condition)
    if x is None or y is None:
        raise ValueError("where takes both x and y, or neither")
    if np.isscalar(condition):
        condition = np.asarray(condition)  # CuPy takes no scalar for the condition.
    return apply_elementwise("where", condition, x, y)


def conj(x: TensorLike, /) -> Tensor:
    """Return the complex conjugate of each element. Elements that are not complex stay as they are.

    Parameters
    ----------
    x : Tensor or array_like
        The elements.

    Returns
    -------
    Tensor

    Examples
    --------
    >>> dm.conj([1 + 2j, 3 - 4j]).compute()
    array([1.-2.j, 3.+4.j])
    """
    return asarray(x).conj()
