"""NumPy's functions that overwrite an argument. Each is an assignment into it."""

from typing import Any

import numpy as np

from daskmap.api.arguments import Casting
from daskmap.api.dispatch import IMPLEMENTATIONS, implements
from daskmap.api.inputs import asarray
from daskmap.api.tensor import Tensor, TensorLike


@implements(np.copyto)
def copyto(dst: Any, src: TensorLike, casting: Casting = "same_kind", where: TensorLike = True) -> None:
    """Assign `src` to `dst` where the mask is true. If `dst` is a NumPy array, this computes."""
    is_weak = type(src) in (int, float, complex)
    given = src if is_weak else np.empty(0, asarray(src).dtype)
    np.copyto(np.empty(0, dst.dtype), given, casting)  # NumPy checks the conversion.
    if not isinstance(dst, Tensor):
        values, mask = (np.asarray(each) if isinstance(each, Tensor) else each for each in (src, where))
        np.copyto(dst, values, casting, mask)
        return
    filled = dst.copy()
    filled[...] = src
    dst[...] = filled if where is True else IMPLEMENTATIONS[np.where](where, filled, dst)


@implements(np.fill_diagonal)
def fill_diagonal(a: Tensor, val: TensorLike, wrap: bool = False) -> None:
    """Assign the values, repeated as needed, to the main diagonal. With `wrap`, that of a tall matrix starts again."""
    if a.ndim < 2 or (a.ndim > 2 and len(set(a.shape)) > 1):
        raise ValueError(f"fill_diagonal takes a matrix, or more axes of one extent, and not shape {a.shape}")
    if wrap and a.ndim == 2:
        positions = np.unravel_index(np.arange(0, a.size, a.shape[1] + 1), a.shape)
    else:
        positions = (np.arange(min(a.shape)),) * a.ndim
    values = val.ravel() if isinstance(val, Tensor) else np.ravel(val)
    if values.size:
        a[positions] = values[np.arange(len(positions[0])) % values.size]
