"""A stand-in for CuPy on the host, so that the GPU path runs where there is no GPU.

Like CuPy, it refuses to mix its arrays with NumPy's, or to convert them unasked. Its cuBLAS takes raw
pointers to column-major matrices, and checks the leading dimensions as cuBLAS does.
"""

import ctypes
from types import SimpleNamespace

import numpy as np

gemm_calls = []


def _unwrap(value):
    if isinstance(value, np.ndarray):
        raise TypeError("Unsupported type <class 'numpy.ndarray'>")
    if isinstance(value, list | tuple):
        return type(value)(map(_unwrap, value))
    return value._host if isinstance(value, ndarray) else value


def _wrap(value):
    return ndarray(np.asarray(value)) if isinstance(value, np.ndarray | np.generic) else value


def _lifted(function):
    return lambda *args, **kwargs: _wrap(function(*_unwrap(args), **{k: _unwrap(v) for k, v in kwargs.items()}))


class ndarray:
    __module__ = "host_cupy"  # Dask then pickles it, and does not reach for its CUDA serialisers.
    __array_ufunc__ = None

    def __init__(self, host):
        self._host = host

    def __getattr__(self, name):
        if name.startswith("_") or name == "ctypes":
            raise AttributeError(name)
        value = getattr(self._host, name)
        return _lifted(value) if callable(value) else _wrap(value)

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Please use `.get()`")

    def __reduce__(self):
        return asarray, (self._host,)

    def get(self, order="C"):
        return self._host.copy(order=order)

    @property
    def data(self):
        root = self._host
        while isinstance(root.base, np.ndarray):
            root = root.base
        return SimpleNamespace(ptr=self._host.ctypes.data, mem=SimpleNamespace(ptr=root.ctypes.data, size=root.nbytes))


for _name in ("__getitem__", "__setitem__", "__mul__", "__iadd__"):
    setattr(ndarray, _name, _lifted(getattr(np.ndarray, _name)))


def asarray(value, dtype=None):
    return value if isinstance(value, ndarray) else ndarray(np.array(value, dtype))


def __getattr__(name):
    if name.startswith("_") or not callable(getattr(np, name, None)):
        raise AttributeError(name)
    return _lifted(getattr(np, name))


def _gemm(dtype):
    size = np.dtype(dtype).itemsize

    def matrix(pointer, rows, columns, leading):
        assert leading >= max(rows, 1), "CUBLAS_STATUS_INVALID_VALUE"
        memory = (ctypes.c_char * (((columns - 1) * leading + rows) * size)).from_address(pointer)
        return np.ndarray((rows, columns), dtype, memory, strides=(size, leading * size))

    def gemm(handle, transa, transb, m, n, k, alpha, a, lda, stride_a, b, ldb, stride_b, beta, c, ldc, stride_c, count):
        gemm_calls.append(SimpleNamespace(a=a, b=b, count=count))
        assert (matrix(alpha, 1, 1, 1).item(), matrix(beta, 1, 1, 1).item()) == (1, 0)
        for i in range(count):
            at_a, at_b = a + i * stride_a * size, b + i * stride_b * size
            left = matrix(at_a, k, m, lda).T if transa else matrix(at_a, m, k, lda)
            right = matrix(at_b, n, k, ldb).T if transb else matrix(at_b, k, n, ldb)
            matrix(c + i * stride_c * size, m, n, ldc)[...] = left @ right

    return gemm


cuda = SimpleNamespace(
    is_available=lambda: True,
    runtime=SimpleNamespace(getDeviceCount=lambda: 2),
    Device=lambda: SimpleNamespace(mem_info=(2**31, 2**31)),
    get_current_stream=lambda: SimpleNamespace(synchronize=lambda: None),
    get_cublas_handle=lambda: 0,
    cublas=SimpleNamespace(
        CUBLAS_OP_N=0,
        CUBLAS_OP_T=1,
        **{f"{prefix}gemmStridedBatched": _gemm(dtype) for prefix, dtype in zip("sdcz", "fdFD", strict=True)},
    ),
)
