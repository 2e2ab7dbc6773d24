"""NumPy's own functions, called on Tensors: each stays lazy or says that it cannot."""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from daskmap.api import derived, functions, linalg
from daskmap.api.tensor import Tensor, refuse_out

_SHARED = "einsum tensordot transpose reshape roll where sum prod mean var std max min any all"
_DERIVED = """
    concatenate stack vstack hstack ravel expand_dims squeeze moveaxis swapaxes flip broadcast_to diagonal diag trace
    pad take outer dot inner vdot kron clip round count_nonzero full_like isclose
    nansum nanprod nanmean nanvar nanstd nanmax nanmin
"""
_LINALG = "norm solve inv cholesky eigh svd qr"
_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    **{getattr(np, name): getattr(functions, name) for name in _SHARED.split()},
    **{getattr(np, name): getattr(derived, name) for name in _DERIVED.split()},
    **{getattr(np.linalg, name): getattr(linalg, name) for name in _LINALG.split()},
    np.zeros_like: lambda a, *others, **keywords: derived.full_like(a, 0, *others, **keywords),
    np.ones_like: lambda a, *others, **keywords: derived.full_like(a, 1, *others, **keywords),
    np.allclose: lambda *arguments, **keywords: derived.isclose(*arguments, **keywords).all(),
    np.around: derived.round,
    np.copy: lambda a, order="K", subok=False: a,
    np.astype: lambda x, dtype, copy=True: x.astype(dtype),
    np.iscomplexobj: lambda x: x.dtype.kind == "c",
    np.isrealobj: lambda x: x.dtype.kind != "c",
    np.amax: functions.max,
    np.amin: functions.min,
    np.real: lambda val: val.real,
    np.imag: lambda val: val.imag,
    np.shape: lambda a: a.shape,
    np.size: lambda a, axis=None: a.size if axis is None else a.shape[axis],
    np.ndim: lambda a: a.ndim,
    np.result_type: lambda *each: np.result_type(*(x.dtype if isinstance(x, Tensor) else x for x in each)),
}


_signature = cache(inspect.signature)


def _unsupported(name: str) -> TypeError:
    return TypeError(f"{name} is not supported on Tensors. Use daskmap.apply, or compute() the Tensor first.")


def call_function(function: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
    if function not in _FUNCTIONS:
        raise _unsupported(f"{function.__module__}.{function.__name__}")
    refuse_out(keywords.pop("out", None), function.__name__)
    try:
        _signature(_FUNCTIONS[function]).bind(*arguments, **keywords)
    except TypeError as error:
        raise _unsupported(f"this form of {function.__module__}.{function.__name__} ({error})") from None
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
    if ufunc is np.conjugate and inputs[0].dtype.kind != "b":
        return functions.conj(*inputs)
    if getattr(np, name, None) is not ufunc or ufunc.signature or ufunc.nout > 1:
        raise _unsupported(name)
    return functions.ufunc(name)(*inputs)
