"""NumPy's functions that only look at shapes and dtypes."""

import numpy as np

from daskmap.api.dispatch import implements
from daskmap.api.tensor import Tensor


@implements(np.shape)
def shape(a: Tensor) -> tuple[int, ...]:
    """Return the extent of each axis."""
    return a.shape


@implements(np.size)
def size(a: Tensor, axis: int | None = None) -> int:
    """Return the number of elements, in all or along one axis."""
    return a.size if axis is None else a.shape[axis]


@implements(np.ndim)
def ndim(a: Tensor) -> int:
    """Return the number of axes."""
    return a.ndim


@implements(np.iscomplexobj)
def iscomplexobj(x: Tensor) -> bool:
    """Return whether the dtype is complex, whatever the values."""
    return x.dtype.kind == "c"


@implements(np.isrealobj)
def isrealobj(x: Tensor) -> bool:
    """Return whether the dtype is not complex, whatever the values."""
    return x.dtype.kind != "c"
