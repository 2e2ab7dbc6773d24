"""Supplies the functions that autoray, and so quimb and cotengra, calls on a Tensor.

autoray looks for a backend's functions in the module of its name, but first rewrites the prefix "dask" to "dask.array".
So these modules go by "dask.arraymap". That needs no import of autoray, and works whichever is imported first.
"""

import sys
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np

from daskmap.api.inputs import asarray
from daskmap.api.linalg.factorisations import svd
from daskmap.api.tensor import Tensor, TensorLike


class _Backend(ModuleType):
    """One of NumPy's modules, whose functions stay lazy on a Tensor or refuse, with some of them replaced."""

    def __init__(self, name: str, numpy_module: ModuleType, **replacements: Any) -> None:
        super().__init__(name)
        self._numpy_module = numpy_module
        vars(self).update(replacements)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._numpy_module, name)


def _complex_of(real: TensorLike, imaginary: TensorLike) -> Tensor:
    return asarray(real) + 1j * asarray(imaginary)


_BACKENDS = (
    _Backend("dask.arraymap", np, array=asarray, asarray=asarray, complex=_complex_of),
    _Backend("dask.arraymap.fft", np.fft),
    # Unlike NumPy's, autoray's SVD is the reduced one by default.
    _Backend("dask.arraymap.linalg", np.linalg, svd=partial(svd, full_matrices=False)),
)
sys.modules.update({backend.__name__: backend for backend in _BACKENDS})
