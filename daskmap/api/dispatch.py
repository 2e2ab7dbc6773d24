"""NumPy's own functions, called on Tensors: each stays lazy or says that it cannot."""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from daskmap.api import functions, linalg
from daskmap.api.arguments import refuse_out
from daskmap.api.derived import axes, elements, joining, nans, products
from daskmap.api.tensor import Tensor

_NAMES = {
    functions: "einsum tensordot transpose reshape roll where sum prod mean var std max min any all",
    axes: "take ravel expand_dims squeeze moveaxis swapaxes flip broadcast_to",
    joining: "concatenate stack vstack hstack pad",
    products: "diagonal diag trace outer dot inner vdot kron",
    elements: "clip full_like round count_nonzero isclose",
    nans: "nansum nanprod nanmean nanvar nanstd nanmax nanmin",
}
_LINALG = "norm solve inv cholesky eigh svd qr"

_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    **{getattr(np, name): getattr(module, name) for module, names in _NAMES.items() for name in names.split()},
    **{getattr(np.linalg, name): getattr(linalg, name) for name in _LINALG.split()},
    np.zeros_like: lambda a, *others, **keywords: elements.full_like(a, 0, *others, **keywords),
    np.ones_like: lambda a, *others, **keywords: elements.full_like(a, 1, *others, **keywords),
    np.allclose: lambda *arguments, **keywords: elements.isclose(*arguments, **keywords).all(),
    np.around: elements.round,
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
