"""Supplies the functions that autoray, and so quimb and cotengra, calls on a Tensor.

autoray looks for a backend's functions in the module of its name, but first rewrites the prefix "dask" to "dask.array".
So this module also goes by "dask.arraymap". That needs no import of autoray, and works whichever is imported first.
"""

import sys
from typing import Any

import numpy as np

from daskmap.api import inputs, linalg

sys.modules["dask.arraymap"] = sys.modules[__name__]
sys.modules["dask.arraymap.linalg"] = linalg


def __getattr__(name: str) -> Any:
    """Return NumPy's function of this name, which on a Tensor stays lazy or refuses."""
    if name.startswith("_"):
        raise AttributeError(name)
    if name in ("array", "asarray"):
        return inputs.asarray
    return getattr(np, name)
