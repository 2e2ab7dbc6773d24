"""What autoray, and so quimb and cotengra, calls on a Tensor.

It looks for a backend's functions in the module of its name, but first rewrites the prefix "dask" to "dask.array".
So this module goes by the name that results. That needs no import of autoray, and works whichever is imported first.
"""

import sys
from typing import Any

import numpy as np

from daskmap.api import creation, linalg

sys.modules["dask.arraymap"], sys.modules["dask.arraymap.linalg"] = sys.modules[__name__], linalg


def __getattr__(name: str) -> Any:
    """NumPy's own functions stay lazy on a Tensor, or refuse."""
    if name.startswith("_"):
        raise AttributeError(name)
    if name in ("array", "asarray"):
        return creation.asarray
    return getattr(np, name)
