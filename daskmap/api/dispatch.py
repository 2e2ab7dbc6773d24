"""Sends NumPy's functions on Tensors to their lazy forms. A function without one raises, and never computes unasked."""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import numpy as np

from daskmap.api.arguments import refuse_out

Implementation = TypeVar("Implementation", bound=Callable[..., Any])

IMPLEMENTATIONS: dict[Callable[..., Any], Callable[..., Any]] = {}
"""The lazy form of each NumPy function and ufunc. `api/numpy/` and `api/linalg.py` fill it as they are imported."""

_signature = cache(inspect.signature)


def implements(*numpy_functions: Callable[..., Any]) -> Callable[[Implementation], Implementation]:
    """Return a decorator that registers a function as the lazy form of these functions of NumPy's."""

    def register(implementation: Implementation) -> Implementation:
        IMPLEMENTATIONS.update(dict.fromkeys(numpy_functions, implementation))
        return implementation

    return register


def call_function(function: Callable[..., Any], arguments: Any, keywords: dict[str, Any]) -> Any:
    """Call the lazy form of one of NumPy's functions, for `Tensor.__array_function__`."""
    name = f"{function.__module__}.{function.__name__}"
    if function not in IMPLEMENTATIONS:
        raise _unsupported(name)
    refuse_out(keywords.pop("out", None), function.__name__)
    try:
        _signature(IMPLEMENTATIONS[function]).bind(*arguments, **keywords)
    except TypeError as error:
        raise _unsupported(f"this form of {name} ({error})") from None
    return IMPLEMENTATIONS[function](*arguments, **keywords)


def call_ufunc(ufunc: np.ufunc, method: str, inputs: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """Call the lazy form of a ufunc, for `Tensor.__array_ufunc__`."""
    name = ufunc.__name__
    refuse_out(keywords.get("out"), name)
    if method != "__call__":
        raise _unsupported(f"{name}.{method}")
    if keywords:
        raise _unsupported(f"{name} with {next(iter(keywords))}=")
    if ufunc not in IMPLEMENTATIONS:
        raise _unsupported(name)
    return IMPLEMENTATIONS[ufunc](*inputs)


def _unsupported(name: str) -> TypeError:
    return TypeError(f"{name} is not supported on Tensors. Use daskmap.apply, or compute() the Tensor first.")
