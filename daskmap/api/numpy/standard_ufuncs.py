"""The ufuncs that the array API standard names, as public functions.

Each row of the table has a name, what the function returns, and the arguments and the result of an example.
"""

from typing import Any, Protocol

import numpy as np

from daskmap.api.arguments import refuse_out
from daskmap.api.operands import apply_elementwise
from daskmap.api.tensor import Tensor, TensorLike


class UnaryFunction(Protocol):
    """A function of each element of one tensor."""

    def __call__(self, x: TensorLike, /, *, out: None = None) -> Tensor: ...


class BinaryFunction(Protocol):
    """A function of each pair of elements of two tensors."""

    def __call__(self, x1: TensorLike, x2: TensorLike, /, *, out: None = None) -> Tensor: ...


_DOCSTRING = """Return {returns}, as `numpy.{name}` does.

Parameters
----------
{parameters} : Tensor or array_like
    {operands}
out : None
    Only None is taken, since the result is lazy.

Returns
-------
Tensor

Examples
--------
>>> dm.{name}({arguments}).compute()
array({result})
"""


def _unary(name: str, returns: str, arguments: str, result: str) -> UnaryFunction:
    operation = _operation_of(name)

    def function(x: TensorLike, /, *, out: None = None) -> Tensor:
        refuse_out(out, name)
        return apply_elementwise(operation, x)

    operands = "The elements."
    _document(function, name, returns=returns, parameters="x", operands=operands, arguments=arguments, result=result)
    return function


def _binary(name: str, returns: str, arguments: str, result: str) -> BinaryFunction:
    operation = _operation_of(name)

    def function(x1: TensorLike, x2: TensorLike, /, *, out: None = None) -> Tensor:
        refuse_out(out, name)
        return apply_elementwise(operation, x1, x2)

    _document(
        function,
        name,
        returns=f"{returns} for each pair of elements",
        parameters="x1, x2",
        operands="The elements, which broadcast against each other.",
        arguments=arguments,
        result=result,
    )
    return function


def _operation_of(name: str) -> str:
    """Return what formulas call the ufunc: NumPy's own name for it, but "abs" as saved plans have it."""
    return name if name == "abs" else getattr(np, name).__name__


def _document(function: Any, name: str, **fields: str) -> None:
    """Give the function its docstring, and the name by which `help` shows it and pickle finds it."""
    function.__name__ = function.__qualname__ = name
    function.__doc__ = _DOCSTRING.format(name=name, **fields)


abs = _unary("abs", "the absolute value of each element", "[-2, 3 + 4j]", "[2., 5.]")
acos = _unary("acos", "the inverse cosine of each element", "[1, 0]", "[0.        , 1.57079633]")
acosh = _unary("acosh", "the inverse hyperbolic cosine of each element", "[1, 2]", "[0.       , 1.3169579]")
asin = _unary("asin", "the inverse sine of each element", "[0, 1]", "[0.        , 1.57079633]")
asinh = _unary("asinh", "the inverse hyperbolic sine of each element", "[0, 1]", "[0.        , 0.88137359]")
atan = _unary("atan", "the inverse tangent of each element", "[0, 1]", "[0.        , 0.78539816]")
atanh = _unary("atanh", "the inverse hyperbolic tangent of each element", "[0, 0.5]", "[0.        , 0.54930614]")
bitwise_invert = _unary("bitwise_invert", "the bitwise NOT of each element", "[0, 5]", "[-1, -6]")
ceil = _unary("ceil", "the ceiling of each element", "[-1.5, 1.5]", "[-1.,  2.]")
cos = _unary("cos", "the cosine of each element", "[0, np.pi]", "[ 1., -1.]")
cosh = _unary("cosh", "the hyperbolic cosine of each element", "[0, 1]", "[1.        , 1.54308063]")
exp = _unary("exp", "the exponential of each element", "[0, 1]", "[1.        , 2.71828183]")
expm1 = _unary("expm1", "the exponential less 1 of each element", "[0, 1e-20]", "[0.e+00, 1.e-20]")
floor = _unary("floor", "the floor of each element", "[-1.5, 1.5]", "[-2.,  1.]")
isfinite = _unary("isfinite", "whether each element is finite", "[1, np.inf]", "[ True, False]")
isinf = _unary("isinf", "whether each element is infinite", "[1, np.inf]", "[False,  True]")
isnan = _unary("isnan", "whether each element is NaN", "[1, np.nan]", "[False,  True]")
log = _unary("log", "the natural logarithm of each element", "[1, np.e, 0]", "[  0.,   1., -inf]")
log1p = _unary("log1p", "the natural logarithm of 1 plus each element", "[0, 1e-20]", "[0.e+00, 1.e-20]")
log2 = _unary("log2", "the logarithm to base 2 of each element", "[1, 8]", "[0., 3.]")
log10 = _unary("log10", "the logarithm to base 10 of each element", "[1, 1000]", "[0., 3.]")
logical_not = _unary("logical_not", "the logical NOT of each element", "[True, False]", "[False,  True]")
negative = _unary("negative", "the negative of each element", "[1, -2]", "[-1,  2]")
positive = _unary("positive", "a copy of each element", "[1, -2]", "[ 1, -2]")
reciprocal = _unary("reciprocal", "the reciprocal of each element", "[2.0, 4.0]", "[0.5 , 0.25]")
sign = _unary("sign", "the sign of each element", "[-5, 0, 3]", "[-1,  0,  1]")
signbit = _unary("signbit", "whether each element has its sign bit set", "[-0.0, 0.0]", "[ True, False]")
sin = _unary("sin", "the sine of each element", "[0, np.pi / 2]", "[0., 1.]")
sinh = _unary("sinh", "the hyperbolic sine of each element", "[0, 1]", "[0.        , 1.17520119]")
sqrt = _unary("sqrt", "the square root of each element", "[4, 9, -1]", "[ 2.,  3., nan]")
square = _unary("square", "the square of each element", "[1, -2, 3]", "[1, 4, 9]")
tan = _unary("tan", "the tangent of each element", "[0, np.pi / 4]", "[0., 1.]")
tanh = _unary("tanh", "the hyperbolic tangent of each element", "[-100, 0, 100]", "[-1.,  0.,  1.]")
trunc = _unary("trunc", "the whole part of each element", "[-1.5, 1.5]", "[-1.,  1.]")

add = _binary("add", "`x1 + x2`", "[1, 2], 10", "[11, 12]")
atan2 = _binary("atan2", "the angle of the point `(x2, x1)`", "[0, 1], -1", "[3.14159265, 2.35619449]")
bitwise_and = _binary("bitwise_and", "`x1 & x2`", "[5, 6], 3", "[1, 2]")
bitwise_left_shift = _binary("bitwise_left_shift", "`x1 << x2`", "[1, 3], 2", "[ 4, 12]")
bitwise_or = _binary("bitwise_or", "`x1 | x2`", "[4, 5], 2", "[6, 7]")
bitwise_right_shift = _binary("bitwise_right_shift", "`x1 >> x2`", "[4, 13], 2", "[1, 3]")
bitwise_xor = _binary("bitwise_xor", "`x1 ^ x2`", "[5, 6], 3", "[6, 5]")
copysign = _binary("copysign", "`x1` with the sign of `x2`", "2, [-1, 1]", "[-2.,  2.]")
divide = _binary("divide", "`x1 / x2`", "[1, 3], 2", "[0.5, 1.5]")
equal = _binary("equal", "`x1 == x2`", "[1, 2], 2", "[False,  True]")
floor_divide = _binary("floor_divide", "`x1 // x2`", "[7, -7], 2", "[ 3, -4]")
greater = _binary("greater", "`x1 > x2`", "[2, 3], 2", "[False,  True]")
greater_equal = _binary("greater_equal", "`x1 >= x2`", "[1, 2], 2", "[False,  True]")
hypot = _binary("hypot", "`sqrt(x1**2 + x2**2)`", "[3, 5], [4, 12]", "[ 5., 13.]")
less = _binary("less", "`x1 < x2`", "[1, 2], 2", "[ True, False]")
less_equal = _binary("less_equal", "`x1 <= x2`", "[2, 3], 2", "[ True, False]")
logaddexp = _binary("logaddexp", "`log(exp(x1) + exp(x2))`", "[0, 1000], 0", "[6.93147181e-01, 1.00000000e+03]")
logical_and = _binary("logical_and", "the logical AND", "[True, False], True", "[ True, False]")
logical_or = _binary("logical_or", "the logical OR", "[True, False], False", "[ True, False]")
logical_xor = _binary("logical_xor", "the logical XOR", "[True, False], True", "[False,  True]")
maximum = _binary("maximum", "the larger, or NaN if either is NaN,", "[-2, 3], 0", "[0, 3]")
minimum = _binary("minimum", "the smaller, or NaN if either is NaN,", "[-2, 3], 0", "[-2,  0]")
multiply = _binary("multiply", "`x1 * x2`", "[1, 2], 10", "[10, 20]")
nextafter = _binary("nextafter", "the float after `x1` towards `x2`", "0.0, [1, -1]", "[ 5.e-324, -5.e-324]")
not_equal = _binary("not_equal", "`x1 != x2`", "[1, 2], 2", "[ True, False]")
pow = _binary("pow", "`x1 ** x2`", "2, [3, 4]", "[ 8, 16]")
remainder = _binary("remainder", "`x1 % x2`", "[7, -7], 3", "[1, 2]")
subtract = _binary("subtract", "`x1 - x2`", "[5, 7], 2", "[3, 5]")
