"""NumPy's functions that make a tensor like another."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from daskmap.api.creation import full
from daskmap.api.device import check_device
from daskmap.api.dispatch import implements
from daskmap.api.inputs import asarray
from daskmap.api.numpy.axes import broadcast_to
from daskmap.api.symmetry.tensor import SymmetricTensor, with_form
from daskmap.api.tensor import Tensor, TensorLike, chunked_tensor, view_of


@implements(np.full_like)
def full_like(
    a: TensorLike,
    fill_value: Any,
    dtype: DTypeLike | None = None,
    order: str = "K",
    subok: bool = True,
    shape: Any = None,
    *,
    device: str | None = None,
) -> Tensor:
    """Make a Tensor of one value with the shape and the dtype of another, as `numpy.full_like` does.

    Parameters
    ----------
    a : Tensor or array_like
        The model, whose elements are never computed.
    fill_value : scalar, Tensor or array_like
        The value. An array is broadcast.
    dtype, shape : optional
        They replace those of `a`.
    order, subok, device : optional
        They have no effect, since the plan decides where and how the tiles lie.

    Returns
    -------
    Tensor

    Examples
    --------
    >>> dm.full_like(dm.arange(3), 7).compute()
    array([7, 7, 7])
    """
    check_device(device)
    model = asarray(a)
    shape = model.shape if shape is None else shape
    dtype = model.dtype if dtype is None else dtype
    if np.isscalar(fill_value):
        filled = full(shape, fill_value, dtype)
    else:
        filled = broadcast_to(asarray(fill_value).astype(dtype), shape)
    return chunked_tensor(view_of(filled)) if hasattr(model, "chunks") else filled


@implements(np.zeros_like)
def zeros_like(
    a: TensorLike,
    dtype: DTypeLike | None = None,
    order: str = "K",
    subok: bool = True,
    shape: Any = None,
    *,
    device: str | None = None,
) -> Tensor:
    """Make zeros like `a`, with its symmetry. `dtype`, `order`, `subok`, `shape` and `device` are as for `full_like`.

    Examples
    --------
    >>> dm.zeros_like(dm.arange(3)).compute()
    array([0, 0, 0])
    """
    if isinstance(a, SymmetricTensor) and shape is None:
        stored = full(a._form.structure.stored_shape, 0, a.dtype if dtype is None else dtype, device=device)
        return with_form(a._form, view_of(stored), a._declared)
    return full_like(a, 0, dtype, shape=shape, device=device)


@implements(np.ones_like)
def ones_like(
    a: TensorLike,
    dtype: DTypeLike | None = None,
    order: str = "K",
    subok: bool = True,
    shape: Any = None,
    *,
    device: str | None = None,
) -> Tensor:
    """Make ones like `a`. `dtype`, `order`, `subok`, `shape` and `device` are as for `full_like`.

    Examples
    --------
    >>> dm.ones_like(dm.arange(3), dtype=dm.float64).compute()
    array([1., 1., 1.])
    """
    return full_like(a, 1, dtype, shape=shape, device=device)


@implements(np.empty_like)
def empty_like(
    prototype: TensorLike,
    dtype: DTypeLike | None = None,
    order: str = "K",
    subok: bool = True,
    shape: Any = None,
    *,
    device: str | None = None,
) -> Tensor:
    """Make a Tensor like `prototype` to assign into. It holds zeros.

    `dtype`, `order`, `subok`, `shape` and `device` are as for `full_like`.

    Examples
    --------
    >>> dm.empty_like(dm.arange(3))
    <daskmap.Tensor shape=(3,) dtype=int64, lazy>
    """
    return zeros_like(prototype, dtype, shape=shape, device=device)


@implements(np.copy)
def copy(a: TensorLike, order: str = "K", subok: bool = False) -> Tensor:
    """Return a Tensor of the same elements, which assignments to `a` leave alone."""
    return asarray(a)
