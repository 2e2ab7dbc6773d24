"""NumPy's ufuncs, and the few other functions that are one operation on each element."""

from functools import partial

import numpy as np

from daskmap.api.arguments import refuse_out
from daskmap.api.dispatch import implements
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
def _conjugate(x: Tensor) -> Tensor:
    """Return the complex conjugate. The ufunc turns booleans into integers, unlike the method."""
    return apply_elementwise("conjugate", x) if x.dtype.kind in "bc" else x


@implements(np.real)
def real(val: Tensor) -> Tensor:
    """Return the real part of each element."""
    return apply_elementwise("real", val) if val.dtype.kind == "c" else val


@implements(np.imag)
def imag(val: Tensor) -> Tensor:
    """Return the imaginary part of each element, which is 0 for a real one."""
    return apply_elementwise("imag", val)


@implements(np.where)
def where(condition: TensorLike, x: TensorLike, y: TensorLike, /) -> Tensor:
    """Choose each element from one of two tensors, as `numpy.where` does in its form with three arguments.

    Parameters
    ----------
    condition : Tensor or array_like
        Where it is true the element comes from `x`, and elsewhere from `y`.
    x, y : Tensor or array_like
        The values. All three arguments broadcast against each other.

    Returns
    -------
    Tensor

    Examples
    --------
    >>> x = dm.asarray([-2, 3, -1])
    >>> dm.where(x > 0, x, 0).compute()
    array([0, 3, 0])
    """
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


def abs(x: TensorLike, /, *, out: None = None) -> Tensor:
    """Return the absolute value of each element, as `numpy.abs` does. That of a complex number is real.

    Parameters
    ----------
    x : Tensor or array_like
        The elements.
    out : None
        Only None is taken, since the result is lazy.

    Returns
    -------
    Tensor

    Examples
    --------
    >>> dm.abs([-2, 3 + 4j]).compute()
    array([2., 5.])
    """
    refuse_out(out, "abs")
    return apply_elementwise("abs", x)


def sign(x: TensorLike, /, *, out: None = None) -> Tensor:
    """Return -1, 0 or 1 by the sign of each element, as `numpy.sign` does.

    Parameters
    ----------
    x : Tensor or array_like
        The elements. A complex one is divided by its modulus.
    out : None
        Only None is taken, since the result is lazy.

    Returns
    -------
    Tensor

    Examples
    --------
    >>> dm.sign([-5, 0, 3]).compute()
    array([-1,  0,  1])
    """
    refuse_out(out, "sign")
    return apply_elementwise("sign", x)


def square(x: TensorLike, /, *, out: None = None) -> Tensor:
    """Return the square of each element, as `numpy.square` does.

    Parameters
    ----------
    x : Tensor or array_like
        The elements.
    out : None
        Only None is taken, since the result is lazy.

    Returns
    -------
    Tensor

    Examples
    --------
    >>> dm.square([1, -2, 3]).compute()
    array([1, 4, 9])
    """
    refuse_out(out, "square")
    return apply_elementwise("square", x)


def sqrt(x: TensorLike, /, *, out: None = None) -> Tensor:
    """Return the square root of each element, as `numpy.sqrt` does.

    Parameters
    ----------
    x : Tensor or array_like
        The elements. A negative real one gives NaN, without a warning.
    out : None
        Only None is taken, since the result is lazy.

    Returns
    -------
    Tensor

    Examples
    --------
    >>> dm.sqrt([4, 9, -1]).compute()
    array([ 2.,  3., nan])
    """
    refuse_out(out, "sqrt")
    return apply_elementwise("sqrt", x)


def exp(x: TensorLike, /, *, out: None = None) -> Tensor:
    """Return the exponential of each element, as `numpy.exp` does.

    Parameters
    ----------
    x : Tensor or array_like
        The exponents.
    out : None
        Only None is taken, since the result is lazy.

    Returns
    -------
    Tensor

    Examples
    --------
    >>> weights = dm.exp([0, np.log(3)])
    >>> (weights / weights.sum()).compute()
    array([0.25, 0.75])
    """
    refuse_out(out, "exp")
    return apply_elementwise("exp", x)


def log(x: TensorLike, /, *, out: None = None) -> Tensor:
    """Return the natural logarithm of each element, as `numpy.log` does.

    Parameters
    ----------
    x : Tensor or array_like
        The elements. 0 gives -inf and a negative real one gives NaN, without a warning.
    out : None
        Only None is taken, since the result is lazy.

    Returns
    -------
    Tensor

    Examples
    --------
    >>> dm.log([1, np.e, 0]).compute()
    array([  0.,   1., -inf])
    """
    refuse_out(out, "log")
    return apply_elementwise("log", x)


def sin(x: TensorLike, /, *, out: None = None) -> Tensor:
    """Return the sine of each element, as `numpy.sin` does.

    Parameters
    ----------
    x : Tensor or array_like
        The angles, in radians.
    out : None
        Only None is taken, since the result is lazy.

    Returns
    -------
    Tensor

    Examples
    --------
    >>> dm.sin([0, np.pi / 2]).compute()
    array([0., 1.])
    """
    refuse_out(out, "sin")
    return apply_elementwise("sin", x)


def cos(x: TensorLike, /, *, out: None = None) -> Tensor:
    """Return the cosine of each element, as `numpy.cos` does.

    Parameters
    ----------
    x : Tensor or array_like
        The angles, in radians.
    out : None
        Only None is taken, since the result is lazy.

    Returns
    -------
    Tensor

    Examples
    --------
    >>> dm.cos([0, np.pi]).compute()
    array([ 1., -1.])
    """
    refuse_out(out, "cos")
    return apply_elementwise("cos", x)


def tanh(x: TensorLike, /, *, out: None = None) -> Tensor:
    """Return the hyperbolic tangent of each element, as `numpy.tanh` does.

    Parameters
    ----------
    x : Tensor or array_like
        The elements.
    out : None
        Only None is taken, since the result is lazy.

    Returns
    -------
    Tensor

    Examples
    --------
    >>> dm.tanh([-100, 0, 100]).compute()
    array([-1.,  0.,  1.])
    """
    refuse_out(out, "tanh")
    return apply_elementwise("tanh", x)


def maximum(x1: TensorLike, x2: TensorLike, /, *, out: None = None) -> Tensor:
    """Return the larger of each pair of elements, or NaN if either is NaN, as `numpy.maximum` does.

    Parameters
    ----------
    x1, x2 : Tensor or array_like
        The elements to compare, which broadcast against each other.
    out : None
        Only None is taken, since the result is lazy.

    Returns
    -------
    Tensor

    Examples
    --------
    >>> dm.maximum([-2, 3, -1], 0).compute()
    array([0, 3, 0])
    """
    refuse_out(out, "maximum")
    return apply_elementwise("maximum", x1, x2)


def minimum(x1: TensorLike, x2: TensorLike, /, *, out: None = None) -> Tensor:
    """Return the smaller of each pair of elements, or NaN if either is NaN, as `numpy.minimum` does.

    Parameters
    ----------
    x1, x2 : Tensor or array_like
        The elements to compare, which broadcast against each other.
    out : None
        Only None is taken, since the result is lazy.

    Returns
    -------
    Tensor

    Examples
    --------
    >>> dm.minimum([1, 5, 3], [4, 2, 6]).compute()
    array([1, 2, 3])
    """
    refuse_out(out, "minimum")
    return apply_elementwise("minimum", x1, x2)
