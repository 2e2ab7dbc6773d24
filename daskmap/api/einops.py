"""Tells einops how to work on Tensors.

einops finds its backends among the subclasses of one class, and has no other hook. So if it is installed, it is
imported here, which takes milliseconds and imports no other library.
"""

from importlib.util import find_spec
from typing import Any

import numpy as np

from daskmap.api.numpy.axes import broadcast_to, expand_dims
from daskmap.api.tensor import Tensor
from daskmap.program.expr import is_inexact

if find_spec("einops"):
    from einops._backends import NumpyBackend

    class TensorBackend(NumpyBackend):
        """einops's backend for NumPy, whose functions stay lazy on Tensors."""

        framework_name = "daskmap"

        def is_appropriate_type(self, tensor: Any) -> bool:
            return isinstance(tensor, Tensor)

        def to_numpy(self, x: Tensor) -> Any:
            return np.asarray(x)

        def is_float_type(self, x: Tensor) -> bool:
            return is_inexact(x.dtype)

        def add_axes(self, x: Tensor, n_axes: int, pos2len: dict[int, int]) -> Tensor:
            """Repeat the tensor along new axes, whose extents are given by their positions."""
            expanded = expand_dims(x, tuple(pos2len))
            return broadcast_to(expanded, [pos2len.get(axis, extent) for axis, extent in enumerate(expanded.shape)])
