"""NumPy's own functions, called on Tensors: each stays lazy or says that it cannot."""

from collections.abc import Callable
from typing import Any

import numpy as np

from daskmap.api import functions
from daskmap.api.tensor import Tensor, refuse_out

_SHARED = "einsum tensordot transpose reshape roll where sum prod mean var std max min any all"
_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    **{getattr(np, name): getattr(functions, name) for name in _SHARED.split()},
    np.amax: functions.max,
    np.amin: functions.min,
    np.real: lambda val: val.real,
    np.imag: lambda val: val.imag,
    np.shape: lambda a: a.shape,
    np.size: lambda a: a.size,
    np.ndim: lambda a: a.ndim,
    np.result_type: lambda *each: np.result_type(*(x.dtype if isinstance(x, Tensor) else x for x in each)),
}


def _unsupported(name: str) -> TypeError:
    return TypeError(f"{name} is not supported on Tensors. Use daskmap.apply, or compute() the Tensor first.")


def call_function(function: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
    if function not in _FUNCTIONS:
        raise _unsupported(f"{function.__module__}.{function.__name__}")
    return _FUNCTIONS[function](*arguments, **keywords)


def call_ufunc(ufunc: np.ufunc, method: str, inputs: tuple[Any, ...], keywords: dict[str, Any]) -> Tensor:
    name = ufunc.__name__
    refuse_out(keywords.get("out"), name)
    if method != "__call__":
        raise _unsupported(f"{name}.{method}")
    if keywords:
        raise _unsupported(f"{name} with {next(iter(keywords))}=")
    if ufunc is np.matmul:
        return functions.matmul(*inputs)
    if getattr(np, name, None) is not ufunc or ufunc.signature or ufunc.nout > 1:
        raise _unsupported(name)
    return functions.ufunc(name)(*inputs)
