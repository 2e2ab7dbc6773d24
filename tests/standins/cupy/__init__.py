"""A stand-in for CuPy on the host, so that the GPU path runs where there is no GPU.

It computes with NumPy, but behaves as CuPy does wherever the two differ in what daskmap calls:

- It has only the names, the ufuncs' dtypes and the constants of the real wheel, which `names.json` lists.
- It refuses NumPy's arrays as operands, and does not convert its own unasked.
- Work waits on its stream, and new memory holds NaN, so a missing synchronisation gives a wrong value.
- It flushes float32 denormals, and has CuPy's formulas for `//`, `%`, `fmod` and integer powers.
- Its sorts take only `kind="stable"`, and its search takes all complex NaNs for equal.
- Its solvers fail silently, and its product of integers has CUDA's limit on the grid.
- `asarray` pins host memory for the whole array.

CUDA source goes to `host_cuda`. The folders beside this one stand in for the other libraries.
"""

from functools import cache
from types import SimpleNamespace

import numpy as np

from cupy import cuda, fft, linalg  # noqa: F401
from cupy._arrays import asarray, deferred, empty, ndarray  # noqa: F401
from cupy._real import NAMES, TABLES

__version__ = TABLES["version"]

_MAX_INTEGER_ROWS = 65535 * 128


def _floor_divide(a, b):
    return np.floor(a / b) if np.result_type(a, b).kind == "f" else np.floor_divide(a, b)


def _fmod(a, b):
    return np.fmod(np.float64(a), np.float64(b)).astype(np.result_type(a, b))


def _power(a, b):
    return np.power(a, b) if np.result_type(a, b).kind in "fc" else np.power(a, np.maximum(b, 0)) * (b >= 0)


def _matmul(a, b):
    if np.result_type(a, b).kind in "biu" and a.ndim > 1 and a.shape[-2] > _MAX_INTEGER_ROWS:
        raise RuntimeError("CUDA_ERROR_INVALID_VALUE: invalid argument")
    return np.matmul(a, b)


def _where(condition, x, y):
    return np.where(condition.astype(bool), x, y)  # The condition must be an array.


def _with_stable_kind(function):
    def stable(a, axis=-1, kind=None):
        if kind not in (None, "stable"):
            raise ValueError("kind can only be None or 'stable'")
        return function(a, axis, stable=True)

    return stable


def _searchsorted(a, v, side="left"):
    if not isinstance(v, np.ndarray):
        raise NotImplementedError("v must be an array")
    return np.where(v == v, np.searchsorted(a, v, side), len(a) if side == "right" else np.count_nonzero(a == a))


_FORMULAS = {
    "argsort": _with_stable_kind(np.argsort),
    "sort": _with_stable_kind(np.sort),
    "searchsorted": _searchsorted,
    "floor_divide": _floor_divide,
    **dict.fromkeys(("remainder", "mod"), lambda a, b: a - _floor_divide(a, b) * b),
    "fmod": _fmod,
    "power": _power,
    "matmul": _matmul,
    "where": _where,
}


def _with_loops(function, name):
    loops = [loop.partition("->")[0] for loop in TABLES["loops"][name].split()]

    def checked(*arguments):
        dtypes = [each.dtype for each in arguments if isinstance(each, np.ndarray)]
        if any(each.kind == "c" for each in dtypes) and not any("D" in loop for loop in loops):
            raise TypeError(f"Wrong type ({dtypes}) of arguments for cupy_{name}")
        return function(*arguments)

    return checked


@cache
def __getattr__(name):
    if name not in NAMES["cupy"]:
        raise AttributeError(f"module 'cupy' has no attribute {name!r}")
    if isinstance(function := _FORMULAS.get(name) or getattr(np, name), type) or not callable(function):
        return function
    return deferred(_with_loops(function, name) if name in TABLES["loops"] else function, name)


def asnumpy(array):
    return array.get() if isinstance(array, ndarray) else np.asarray(array)


def fuse(kernel_name):
    assert kernel_name.isidentifier()
    return lambda function: function


def _generator(seed):
    rng = np.random.default_rng(seed)
    draws = {name: getattr(rng, name) for name in ("random", "standard_normal")}
    return SimpleNamespace(**{name: lambda *given, draw=draw: ndarray(draw(*given)) for name, draw in draws.items()})


random = SimpleNamespace(default_rng=_generator)
