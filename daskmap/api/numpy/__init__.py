"""Lazy forms of NumPy's functions. Importing one of these modules registers its functions."""

from collections.abc import Callable
from typing import Any

import numpy as np

from daskmap.api.dispatch import IMPLEMENTATIONS


def lazy_form_of(name: str) -> Callable[..., Any]:
    """Return the lazy form of NumPy's function of this name. It gives `daskmap` the names beyond its `__all__`."""
    function = vars(np).get(name)
    if callable(function) and function in IMPLEMENTATIONS:
        return IMPLEMENTATIONS[function]
    raise AttributeError(f"module 'daskmap' has no attribute {name!r}")
