"""Lazy forms of NumPy's functions. Importing one of these modules registers its functions."""

from types import SimpleNamespace
from typing import Any

import numpy as np

from daskmap.api.dispatch import IMPLEMENTATIONS, unsupported


def lazy_form_of(name: str) -> Any:
    """Return the lazy form of NumPy's function of this name. It gives `daskmap` the names beyond its `__all__`."""
    if name == "lib":  # xarray looks for sliding windows where NumPy has them.
        windows = IMPLEMENTATIONS[np.lib.stride_tricks.sliding_window_view]
        return SimpleNamespace(stride_tricks=SimpleNamespace(sliding_window_view=windows))
    function = vars(np).get(name)
    if callable(function) and function in IMPLEMENTATIONS:
        return IMPLEMENTATIONS[function]
    if callable(function) and not isinstance(function, type):
        raise unsupported(f"numpy.{name}", AttributeError)
    raise AttributeError(f"module 'daskmap' has no attribute {name!r}")
