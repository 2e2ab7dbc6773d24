"""CuPy's solvers, which by default ignore cuSOLVER's status."""

import threading

import numpy as np

from cupy import _streams
from cupy._arrays import _unwrap, _wrap
from cupy._real import NAMES

_state = threading.local()
"""What `cupyx.errstate` has set, for each thread."""


def __getattr__(name):
    if name not in NAMES["linalg"]:
        raise AttributeError(f"module 'cupy.linalg' has no attribute {name!r}")

    def solver(*arrays, **options):
        arrays = _unwrap(arrays)
        if name == "solve" and arrays[1].ndim > 1 and arrays[0].shape[:-1] != arrays[1].shape[:-1]:
            raise ValueError("a must have (..., M, M) shape and b must have (..., M, K) for multidimensional b")
        _streams.get_current_stream().synchronize()
        try:
            return _wrap(getattr(np.linalg, name)(*arrays, **options))
        except np.linalg.LinAlgError:
            if getattr(_state, "linalg", "ignore") == "raise":
                raise
            return _wrap(np.full(arrays[-1].shape, np.nan))

    return solver
