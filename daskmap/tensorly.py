"""A backend for TensorLy: `tensorly.set_backend(daskmap.tensorly.backend)`.

TensorLy's loops branch on their factors and write into them. So whatever reduces a Tensor to something small is
computed at once, as one program, and the factors are NumPy's. What is as large as the tensor stays lazy.

Without this backend, `parafac(cube, 4, init="random", tol=0)` stays lazy throughout, and builds a single program.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

import numpy as np
from tensorly.backend.numpy_backend import NumpyBackend

from daskmap.api.compute import compute
from daskmap.api.tensor import Tensor

__all__ = ["backend"]

_PRODUCTS = ("einsum", "dot", "matmul", "tensordot", "sum", "mean", "max", "min", "norm")
_FACTORISATIONS = ("svd", "qr", "eigh", "solve")


class _Backend(NumpyBackend, backend_name="daskmap"):  # type: ignore[misc,call-arg]
    """TensorLy's NumPy backend, extended to Tensors.

    A product or a reduction is computed at once if its result is smaller than its largest Tensor, and a factorisation
    always is. Everything else stays lazy. TensorLy's "einsum" algebra gives the mapper whole contractions.

    Examples
    --------
    >>> import tensorly
    >>> from daskmap.tensorly import backend
    >>> cube = dm.ones((4, 3, 2))
    >>> with tensorly.backend_context(backend):
    ...     print(tensorly.sum(cube, axis=(0, 1)))
    ...     print(tensorly.unfold(cube, 0))
    [12. 12.]
    <daskmap.Tensor shape=(4, 6) dtype=float64, lazy>
    """

    @staticmethod
    def tensor(data: Any, dtype: Any = None, **context: Any) -> Any:
        """Convert `data` to `dtype`. A Tensor stays lazy, and anything else becomes NumPy's. `context` is ignored.

        Examples
        --------
        >>> from daskmap.tensorly import backend
        >>> backend.tensor(dm.ones(3), "float32")
        <daskmap.Tensor shape=(3,) dtype=float32, lazy>
        """
        if isinstance(data, Tensor):
            return data.astype(dtype or data.dtype)
        return np.array(data, dtype)

    @staticmethod
    def einsum(*operands: Any) -> Any:
        """Contract the `operands` as `numpy.einsum` does, in an optimised order.

        Examples
        --------
        >>> from daskmap.tensorly import backend
        >>> backend.einsum("ijk,j->k", dm.ones((4, 3, 2)), np.ones(3))
        array([12., 12.])
        """
        return np.einsum(*operands, optimize=True)

    @staticmethod
    def is_tensor(tensor: Any) -> bool:
        """Return whether `tensor` is a Tensor or a NumPy array.

        Examples
        --------
        >>> from daskmap.tensorly import backend
        >>> backend.is_tensor(dm.ones(3)), backend.is_tensor([1, 2, 3])
        (True, False)
        """
        return isinstance(tensor, np.ndarray | Tensor)

    @staticmethod
    def to_numpy(tensor: Any) -> Any:
        """Return `tensor` as a new NumPy array, computing it if it is lazy.

        Examples
        --------
        >>> from daskmap.tensorly import backend
        >>> backend.to_numpy(dm.ones(3))
        array([1., 1., 1.])
        """
        return np.array(tensor)


def _make_eager(function: Callable[..., Any], at_any_size: bool) -> Callable[..., Any]:
    """Wrap a function so that it computes a lazy result: always, or only if that is smaller than an operand."""

    @wraps(function)
    def eager(*arguments: Any, **keywords: Any) -> Any:
        result = function(*arguments, **keywords)
        if isinstance(result, tuple) and isinstance(result[0], Tensor):
            return compute(*result)
        if not isinstance(result, Tensor):
            return result
        largest = max((each.size for each in arguments if isinstance(each, Tensor)), default=0)
        return result.compute() if at_any_size or result.size < largest else result

    return eager


backend = _Backend()
for _name in _PRODUCTS + _FACTORISATIONS:
    _eager = _make_eager(getattr(backend, _name), at_any_size=_name in _FACTORISATIONS)
    setattr(backend, _name, _eager)
