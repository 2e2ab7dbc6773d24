"""Python's operators on a Tensor. Each calls the lazy form of a ufunc."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np

from daskmap.api.dispatch import IMPLEMENTATIONS
from daskmap.api.handles import Handle
from daskmap.api.ufunc_calls import call_ufunc


def is_labelled(x: Any) -> bool:
    """Return whether it is an xarray object that wraps a Tensor."""
    return hasattr(type(x), "dims") and isinstance(getattr(x, "data", None), Handle)


def _declines(other: Any) -> bool:
    """Return whether an operator is left to the other operand: an xarray object, or one that opts out of ufuncs."""
    return is_labelled(other) or getattr(type(other), "__array_ufunc__", True) is None


def _unary(ufunc: np.ufunc) -> Callable[[Any], Any]:
    """Return the method of a unary operator."""
    return lambda self: IMPLEMENTATIONS[ufunc](self)


def _binary(ufunc: np.ufunc) -> Callable[[Any, Any], Any]:
    """Return the method of a binary operator. Python itself refuses None and strings."""

    def method(self: Any, other: Any) -> Any:
        if other is None or isinstance(other, str) or _declines(other):
            return NotImplemented
        return IMPLEMENTATIONS[ufunc](self, other)

    return method


def _reflected(ufunc: np.ufunc) -> Callable[[Any, Any], Any]:
    """Return the method of a binary operator that has the Tensor on its right."""
    return lambda self, other: IMPLEMENTATIONS[ufunc](other, self)


def _equality(ufunc: np.ufunc) -> Callable[[Any, Any], Any]:
    """Return the method of `==` or `!=`, which take any object."""
    return lambda self, other: NotImplemented if _declines(other) else call_ufunc(ufunc, "__call__", (self, other), {})


class Operators:
    """The operators of `Tensor`. It has none that work in place, so `t += 1` rebinds only the name."""

    __slots__ = ()
    __array_priority__ = 20

    def __pow__(self, other: Any) -> Self:
        if _declines(other):
            return NotImplemented
        if type(other) is int and other == 2:
            return IMPLEMENTATIONS[np.square](self)
        return IMPLEMENTATIONS[np.power](self, other)

    def __divmod__(self, other: Any) -> tuple[Self, Self]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Self, Self]:
        return self.__rfloordiv__(other), self.__rmod__(other)

    __matmul__ = _binary(np.matmul)
    __rmatmul__ = _reflected(np.matmul)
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
    __eq__ = _equality(np.equal)
    __ne__ = _equality(np.not_equal)
