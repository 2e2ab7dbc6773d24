"""A backend for TensorLy: `tensorly.set_backend(daskmap.tensorly.backend)`.

TensorLy's loops branch on their factors and write into them. So whatever reduces a Tensor to something small is
computed at once, as one program, and the factors are NumPy's. What is as large as the tensor stays lazy.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from tensorly.backend.numpy_backend import NumpyBackend

from daskmap.api.compute import compute
from daskmap.api.tensor import Tensor

__all__ = ["backend"]

_PRODUCTS = ("einsum", "dot", "matmul", "tensordot", "sum", "mean", "max", "min", "norm")
_FACTORISATIONS = ("svd", "qr", "eigh", "solve")


class _Backend(NumpyBackend, backend_name="daskmap"):  # type: ignore[misc,call-arg]
    @staticmethod
    def tensor(data: Any, dtype: Any = None, **context: Any) -> Any:
        return data.astype(dtype or data.dtype) if isinstance(data, Tensor) else np.array(data, dtype)

    @staticmethod
    def einsum(*operands: Any) -> Any:
        return np.einsum(*operands, optimize=True)

    @staticmethod
    def is_tensor(tensor: Any) -> bool:
        return isinstance(tensor, np.ndarray | Tensor)

    @staticmethod
    def to_numpy(tensor: Any) -> Any:
        return np.array(tensor)


def _settling(function: Callable[..., Any], at_any_size: bool) -> Callable[..., Any]:
    def settled(*arguments: Any, **keywords: Any) -> Any:
        made = function(*arguments, **keywords)
        if isinstance(made, tuple) and isinstance(made[0], Tensor):
            return compute(*made)
        sizes = (each.size for each in arguments if isinstance(each, Tensor))
        is_due = isinstance(made, Tensor) and (at_any_size or made.size < max(sizes, default=0))
        return made.compute() if is_due else made

    return settled


backend = _Backend()
for _name in _PRODUCTS + _FACTORISATIONS:
    setattr(backend, _name, _settling(getattr(backend, _name), _name in _FACTORISATIONS))
