"""A stand-in for CuPy on the host, so that the GPU path runs where there is no GPU.

Like CuPy, it refuses to mix its arrays with NumPy's, or to convert them unasked. Its cuBLAS takes raw
pointers to column-major matrices, and checks the leading dimensions as cuBLAS does. Importing it also
supplies cuSPARSE, cuTENSOR, `cuda.core`, and an RMM that has a pool. CUDA source goes to `host_cuda`.
"""

import ctypes
import os
import sys
import timeit
from types import SimpleNamespace

import host_cuda
import numpy as np
from cuda import pathfinder

calls = []
"""The library behind each product."""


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
    device = SimpleNamespace(id=0)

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


for _name in ("len", "getitem", "setitem", "add", "iadd", "sub", "mul", "truediv", "matmul"):
    setattr(ndarray, f"__{_name}__", _lifted(getattr(np.ndarray, f"__{_name}__")))


def asarray(value, dtype=None):
    return value if isinstance(value, ndarray) else ndarray(np.array(value, dtype))


def where(condition, x, y):
    return _lifted(np.where)(ndarray(condition._host), x, y)  # The condition must be an array.


def fuse(kernel_name):
    assert kernel_name.isidentifier()
    return lambda function: function


def _generator(seed):
    rng = np.random.default_rng(seed)
    return SimpleNamespace(random=_lifted(rng.random), standard_normal=_lifted(rng.standard_normal))


def _benchmark(func, args=(), *, n_repeat, n_warmup):
    return SimpleNamespace(gpu_times=np.array([[timeit.timeit(lambda: func(*args), number=1)]]))


def __getattr__(name):
    if name.startswith("_") or not callable(getattr(np, name, None)):
        raise AttributeError(name)
    return _lifted(getattr(np, name))


def _rounded(array, tf32):
    """TF32 keeps 10 bits of the mantissa."""
    return (np.ascontiguousarray(array).view(np.uint32) & 0xFFFFE000).view(array.dtype) if tf32 else array


def _gemm(
    handle, transa, transb, m, n, k, alpha, A, Atype, lda, strideA, B, Btype, ldb, strideB, beta, C, Ctype, ldc,
    strideC, batchCount, computeType, algo,
):  # fmt: skip
    dtype = np.dtype({0: "f", 1: "d", 4: "F", 5: "D"}[Ctype])
    assert Atype == Btype == Ctype and computeType in ((68, 77) if dtype.char in "fF" else (70,)), "NOT_SUPPORTED"

    def matrix(pointer, rows, columns, leading):
        assert leading >= max(rows, 1), "CUBLAS_STATUS_INVALID_VALUE"
        memory = (ctypes.c_char * (((columns - 1) * leading + rows) * dtype.itemsize)).from_address(pointer)
        return np.ndarray((rows, columns), dtype, memory, strides=(dtype.itemsize, leading * dtype.itemsize))

    calls.append("cuBLAS")
    assert (matrix(alpha, 1, 1, 1).item(), matrix(beta, 1, 1, 1).item()) == (1, 0)
    for i in range(batchCount):
        a, b, c = (start + i * step * dtype.itemsize for start, step in ((A, strideA), (B, strideB), (C, strideC)))
        left = matrix(a, k, m, lda).T if transa else matrix(a, m, k, lda)
        right = matrix(b, n, k, ldb).T if transb else matrix(b, k, n, ldb)
        matrix(c, m, n, ldc)[...] = _rounded(left, computeType == 77) @ _rounded(right, computeType == 77)


def _contraction(alpha, A, mode_A, B, mode_B, beta, C, mode_C, *, compute_desc=0, ws_pref):
    calls.append("cuTENSOR")
    assert (alpha, beta) == (1, 0) and A.dtype == B.dtype == C.dtype and min(A.strides + B.strides) > 0
    a, b = (_rounded(each._host, compute_desc == 4096) for each in (A, B))
    C._host[...] = np.einsum(a, mode_A, b, mode_B, mode_C)
    return C


class _Csr:
    def __init__(self, arrays, shape):
        import scipy.sparse

        assert arrays[0].dtype.char in "fdFD", "Only bool, float32, float64, complex64 and complex128 are supported"
        self._host = scipy.sparse.csr_matrix(_unwrap(arrays), shape=shape)
        self.data, self.indices, self.indptr = arrays
        self.shape, self.dtype, self.ndim = shape, self.data.dtype, 2

    @property
    def nnz(self):
        return self._host.nnz

    def __matmul__(self, other):
        calls.append("cuSPARSE")
        return ndarray(np.asfortranarray(self._host @ _unwrap(other)))

    def asformat(self, format):
        made = self._host.asformat(format)
        return SimpleNamespace(row=_wrap(made.row), col=_wrap(made.col), data=_wrap(made.data))


def _device(number):
    return SimpleNamespace(name="Stand-in", uuid=f"stand-in-{(os.environ.get('CUDA_VISIBLE_DEVICES') or '0')[0]}")


random = SimpleNamespace(default_rng=_generator)
cuda = SimpleNamespace(
    is_available=lambda: True,
    Device=lambda id=0: SimpleNamespace(
        id=id, compute_capability="stand-in", mem_info=(2**31, 2**31),
        attributes={
            "MultiProcessorCount": 2, "MaxThreadsPerMultiProcessor": 2048, "ClockRate": 1_980_000,
            "MemoryClockRate": 40_000, "GlobalMemoryBusWidth": 5120, "SingleToDoublePrecisionPerfRatio": 2,
            "MaxSharedMemoryPerMultiprocessor": 228 << 10,
        },
    ),
    Module=host_cuda.Module,
    compiler=SimpleNamespace(compile_using_nvrtc=host_cuda.compile_using_nvrtc),
    nvrtc=SimpleNamespace(getVersion=lambda: (13, 0)),
    get_current_stream=lambda: SimpleNamespace(synchronize=lambda: None),
    get_cublas_handle=lambda: 0,
    set_allocator=lambda allocator: setattr(cuda, "get_allocator", lambda: allocator),
    runtime=SimpleNamespace(
        getDeviceCount=lambda: 2, driverGetVersion=lambda: 13000, runtimeGetVersion=lambda: 13020,
        getDeviceProperties=lambda device: {"name": b"Stand-in"},
        deviceCanAccessPeer=lambda a, b: 1, CUDA_R_32F=0, CUDA_R_64F=1, CUDA_C_32F=4, CUDA_C_64F=5,
    ),
    cublas=SimpleNamespace(
        gemmStridedBatchedEx=_gemm, CUBLAS_OP_N=0, CUBLAS_OP_T=1, CUBLAS_GEMM_DEFAULT=-1, CUBLAS_COMPUTE_32F=68,
        CUBLAS_COMPUTE_64F=70, CUBLAS_COMPUTE_32F_FAST_TF32=77,
    ),
)  # fmt: skip
_load_library = pathfinder.load_nvidia_dynamic_lib
pathfinder.load_nvidia_dynamic_lib = lambda name: None if name.startswith("cutensor") else _load_library(name)
sys.modules |= {
    "cuda.core": SimpleNamespace(Device=_device),
    "cupy_backends.cuda.libs": SimpleNamespace(cutensor=SimpleNamespace(COMPUTE_DESC_TF32=4096, WORKSPACE_MIN=1)),
    "rmm": SimpleNamespace(
        __spec__=__spec__, mr=SimpleNamespace(get_current_device_resource=object, CudaMemoryResource=None)
    ),
    "rmm.allocators.cupy": SimpleNamespace(rmm_cupy_allocator=SimpleNamespace(__name__="rmm_cupy_allocator")),
    "cupyx": SimpleNamespace(),
    "cupyx.profiler": SimpleNamespace(benchmark=_benchmark),
    "cupyx.scipy.sparse": SimpleNamespace(__spec__=__spec__, csr_matrix=_Csr),
    "cupyx.cutensor": SimpleNamespace(contraction=_contraction),
}
