"""NumPy's functions that only look at shapes and dtypes."""

import numpy as np

from daskmap.api.dispatch import implements
from daskmap.api.inputs import asarray
from daskmap.api.tensor import TensorLike


@implements(np.shape)
def shape(a: TensorLike) -> tuple[int, ...]:
    """Return the extent of each axis."""
    return asarray(a).shape


@implements(np.size)
def size(a: TensorLike, axis: int | None = None) -> int:
    """Return the number of elements, in all or along one axis."""
    return asarray(a).size if axis is None else asarray(a).shape[axis]


@implements(np.ndim)
def ndim(a: TensorLike) -> int:
    """Return the number of axes."""
    return asarray(a).ndim


@implements(np.iscomplexobj)
def iscomplexobj(x: TensorLike) -> bool:
    """Return whether the dtype is complex, whatever the values."""
    return asarray(x).dtype.kind == "c"


@implements(np.isrealobj)
def isrealobj(x: TensorLike) -> bool:
    """Return whether the dtype is not complex, whatever the values."""
    return asarray(x).dtype.kind != "c"
