"""NumPy's ufuncs, and the few other functions that are one operation on each element."""

from collections.abc import Callable
from functools import partial

import numpy as np

from daskmap.api.arguments import refuse_out
from daskmap.api.creation import asarray
from daskmap.api.dispatch import implements
from daskmap.api.operands import apply_elementwise
from daskmap.api.tensor import Tensor, TensorLike
from daskmap.formatting import format_count


def _register_ufuncs() -> None:
    """Register every ufunc of NumPy's that makes one element from one element of each operand."""
    for ufunc in vars(np).values():
        if isinstance(ufunc, np.ufunc) and ufunc.signature is None and ufunc.nout == 1 and ufunc is not np.conjugate:
            implements(ufunc)(partial(apply_elementwise, ufunc.__name__))


_register_ufuncs()


@implements(np.conjugate)
def _conjugate(x: Tensor) -> Tensor:
    """The ufunc turns booleans into integers, unlike the method."""
    return apply_elementwise("conjugate", x) if x.dtype.kind in "bc" else x


@implements(np.real)
def real(val: Tensor) -> Tensor:
    return apply_elementwise("real", val) if val.dtype.kind == "c" else val


@implements(np.imag)
def imag(val: Tensor) -> Tensor:
    return apply_elementwise("imag", val)


@implements(np.where)
def where(condition: TensorLike, x: TensorLike, y: TensorLike, /) -> Tensor:
    """`numpy.where`, in its form with three arguments."""
    # CuPy takes no scalar for the condition.
    return apply_elementwise("where", np.asarray(condition) if np.isscalar(condition) else condition, x, y)


def conj(x: TensorLike, /) -> Tensor:
    """`numpy.conj`."""
    return asarray(x).conj()


def _public_ufunc(name: str) -> Callable[..., Tensor]:
    """Return the function that daskmap exports under this name, which is lazy on any array."""

    def function(*arguments: TensorLike, out: None = None) -> Tensor:
        refuse_out(out, name)
        count = getattr(np, name).nin
        if len(arguments) != count:
            raise TypeError(f"{name} takes {format_count(count, 'argument')}, but {len(arguments)} were given")
        return apply_elementwise(name, *arguments)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"`numpy.{name}`."
    return function


abs = _public_ufunc("abs")
sign = _public_ufunc("sign")
square = _public_ufunc("square")
sqrt = _public_ufunc("sqrt")
exp = _public_ufunc("exp")
log = _public_ufunc("log")
sin = _public_ufunc("sin")
cos = _public_ufunc("cos")
tanh = _public_ufunc("tanh")
maximum = _public_ufunc("maximum")
minimum = _public_ufunc("minimum")
