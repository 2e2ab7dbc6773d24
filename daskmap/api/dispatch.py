"""Sends NumPy's functions on Tensors to their lazy forms. A function without one raises, and never computes unasked."""

import inspect
from collections.abc import Callable
from functools import cache, wraps
from typing import Any, TypeVar, cast

import numpy as np

from daskmap.api.arguments import refuse_out
from daskmap.api.bare_operands import is_in_operation
from daskmap.api.handles import Handle

Implementation = TypeVar("Implementation", bound=Callable[..., Any])
NumpyFunction = Callable[..., Any] | tuple[np.ufunc, str]
"""A function or a ufunc of NumPy's; a method of one ufunc, such as `(np.add, "at")`; or a method of all others, such as
`np.ufunc.outer`, whose lazy form takes the ufunc first."""

IMPLEMENTATIONS: dict[NumpyFunction, Callable[..., Any]] = {}
"""The lazy form of each. `api/numpy/` and `api/linalg/` fill it as they are imported."""

_GIVE_VIEWS = frozenset({
    "array_split", "atleast_1d", "atleast_2d", "atleast_3d", "broadcast_arrays", "broadcast_to", "diagonal", "dsplit",
    "expand_dims", "flip", "fliplr", "flipud", "hsplit", "imag", "matrix_transpose", "moveaxis", "ravel", "real",
    "reshape", "rollaxis", "rot90", "sliding_window_view", "split", "squeeze", "swapaxes", "transpose", "trim_zeros",
    "unstack", "vsplit",
})  # fmt: skip
"""The functions whose results share their first argument's memory in NumPy."""
_MAY_GIVE_THE_ARGUMENT = frozenset({"asanyarray", "asarray", "ascontiguousarray", "astype", "nan_to_num"})
"""The functions that decide for themselves whether to return the very Tensor that they were given."""

_signature = cache(inspect.signature)


def implements(*numpy_functions: NumpyFunction) -> Callable[[Implementation], Implementation]:
    """Return a decorator that registers a function as the lazy form of these functions of NumPy's.

    The function's results become views or copies as NumPy's are, so it may return an argument or a slice of one.
    """
    name = getattr(numpy_functions[0], "__name__", "")

    def register(implementation: Implementation) -> Implementation:
        @wraps(implementation)
        def operation(*arguments: Any, **keywords: Any) -> Any:
            token = is_in_operation.set(True)
            try:
                result = implementation(*arguments, **keywords)
            finally:
                is_in_operation.reset(token)
            if name in _MAY_GIVE_THE_ARGUMENT:
                return result
            if _gives_views(name, arguments) and not keywords.get("copy"):
                return _as_views(result, [*arguments, *keywords.values()])
            return _as_copies(result)

        IMPLEMENTATIONS.update(dict.fromkeys(numpy_functions, operation))
        return cast(Implementation, operation)

    return register


def _as_copies(result: Any) -> Any:
    """Return the Tensor, or each one of a list or a tuple, as a Tensor of its own."""
    if type(result) in (list, tuple):
        return type(result)(map(_as_copies, result))
    return result.copy() if isinstance(result, Handle) else result


def _as_views(result: Any, arguments: list[Any]) -> Any:
    """Return the Tensor, or each one of a list or a tuple, as a view of the first Tensor among the arguments."""
    if type(result) in (list, tuple):
        return type(result)(_as_views(each, arguments) for each in result)
    tensors = [each for each in arguments if isinstance(each, Handle)]
    if not tensors or not isinstance(result, Handle) or result._parents or any(result is each for each in tensors):
        return result
    return result._as_view_of(tensors[0])


def _gives_views(name: str, arguments: tuple[Any, ...]) -> bool:
    """Return whether NumPy's function of this name gives a view. Two of them do so only for some arguments."""
    if name == "diag":
        return bool(arguments) and isinstance(arguments[0], Handle) and len(arguments[0].shape) == 2
    if name != "einsum":
        return name in _GIVE_VIEWS
    if len(arguments) != 2 or not isinstance(arguments[0], str) or not isinstance(arguments[1], Handle):
        return False
    subscripts, tensor = arguments
    stand_in = np.ones([1] * len(tensor.shape))
    try:
        return np.shares_memory(np.einsum(subscripts, stand_in), stand_in)
    except ValueError:  # daskmap takes more symbols than NumPy does.
        return False


def call_function(function: Callable[..., Any], arguments: Any, keywords: dict[str, Any]) -> Any:
    """Call the lazy form of one of NumPy's functions, for `Tensor.__array_function__`."""
    name = f"{function.__module__}.{function.__name__}"
    refuse_out(keywords.pop("out", None), function.__name__)
    return call_checked(function, name, arguments, keywords)


def call_checked(function: NumpyFunction, name: str, arguments: Any, keywords: dict[str, Any]) -> Any:
    """Call the lazy form, or raise if there is none that takes these arguments. An error calls it `name`."""
    if function not in IMPLEMENTATIONS:
        raise unsupported(name)
    try:
        _signature(IMPLEMENTATIONS[function]).bind(*arguments, **keywords)
    except TypeError as error:
        raise unsupported(f"this form of {name} ({error})") from None
    return IMPLEMENTATIONS[function](*arguments, **keywords)


def unsupported(name: str, kind: type[Exception] = TypeError) -> Exception:
    """Return the error for something that NumPy has and daskmap lacks."""
    return kind(
        f"{name} is not supported on Tensors. Call to_dask() to go on with dask.array, compute() to go on with NumPy, "
        "or run it on one device with daskmap.apply."
    )
