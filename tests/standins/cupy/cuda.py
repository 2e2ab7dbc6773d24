"""Devices, modules and cuBLAS. The last takes raw pointers to column-major matrices, and checks its arguments."""

import atexit
import ctypes
import shutil
import sys
import tempfile
from functools import cache
from types import SimpleNamespace

import host_cuda
import ml_dtypes
import numpy as np
from cuda import pathfinder

from cupy import _gpus
from cupy._arrays import Device, alloc_pinned_memory  # noqa: F401
from cupy._real import TABLES
from cupy._streams import Event, Stream, enqueue, get_current_stream, get_elapsed_time  # noqa: F401

_calls = []
"""The library behind each product, and the dtype of its operands."""
_DTYPES = {0: "f", 1: "d", 2: "e", 4: "F", 5: "D", 14: ml_dtypes.bfloat16}


class MemoryPool:
    def malloc(self, size):
        raise NotImplementedError("the stand-in allocates with NumPy")

    def free_bytes(self):
        return 0


_allocators = [MemoryPool().malloc]


def _rounded(array, tf32):
    """TF32 keeps 10 bits of the mantissa."""
    return (np.ascontiguousarray(array).view(np.uint32) & 0xFFFFE000).view(array.dtype) if tf32 else array


def _matrix(pointer, rows, columns, leading, dtype):
    assert leading >= max(rows, 1), "CUBLAS_STATUS_INVALID_VALUE"
    memory = (ctypes.c_char * (((columns - 1) * leading + rows) * dtype.itemsize)).from_address(pointer)
    return np.ndarray((rows, columns), dtype, memory, strides=(dtype.itemsize, leading * dtype.itemsize))


def _gemm(
    handle, transa, transb, m, n, k, alpha, A, Atype, lda, strideA, B, Btype, ldb, strideB, beta, C, Ctype, ldc,
    strideC, batchCount, computeType, algo,
):  # fmt: skip
    given, dtype = np.dtype(_DTYPES[Atype]), np.dtype(_DTYPES[Ctype])
    computes = (68,) if given.itemsize == 2 else (68, 77) if dtype.char in "fF" else (70,)
    assert Atype == Btype and computeType in computes, "CUBLAS_STATUS_NOT_SUPPORTED"
    assert dtype == (np.float32 if given.itemsize == 2 else given), "CUBLAS_STATUS_NOT_SUPPORTED"
    alpha, beta = (_matrix(each, 1, 1, 1, dtype).item() for each in (alpha, beta))
    _calls.append(f"cuBLAS {given}")

    def work():
        for i in range(batchCount):
            a, b = (start + i * step * given.itemsize for start, step in ((A, strideA), (B, strideB)))
            left = _matrix(a, k, m, lda, given).T if transa else _matrix(a, m, k, lda, given)
            right = _matrix(b, n, k, ldb, given).T if transb else _matrix(b, k, n, ldb, given)
            left, right = (_rounded(each.astype(dtype, copy=False), computeType == 77) for each in (left, right))
            out = _matrix(C + i * strideC * dtype.itemsize, m, n, ldc, dtype)
            out[...] = _scaled(alpha, left @ right, beta, out)

    enqueue(work)


def _scaled(alpha, product, beta, old):
    """A beta of 0 does not read the old values."""
    product = product if alpha == 1 else alpha * product
    return product + beta * old if beta else product


def _syrk_of(dtype):
    def syrk(handle, uplo, trans, n, k, alpha, A, lda, beta, C, ldc):
        """It writes only one triangle."""
        alpha, beta = (_matrix(each, 1, 1, 1, dtype).item() for each in (alpha, beta))
        _calls.append(f"cuBLAS SYRK {dtype}")

        def work():
            matrix = _matrix(A, k, n, lda, dtype).T if trans else _matrix(A, n, k, lda, dtype)
            out = _matrix(C, n, n, ldc, dtype)
            triangle = (np.triu_indices if uplo == cublas.CUBLAS_FILL_MODE_UPPER else np.tril_indices)(n)
            out[triangle] = _scaled(alpha, matrix @ matrix.T, beta, out)[triangle]

        enqueue(work)

    return syrk


class Module:
    def load(self, code):
        self._library = host_cuda.Library(code)

    def get_function(self, name):
        return lambda grid, block, arguments: enqueue(self._library.launcher(grid, block, arguments))


def is_available():
    return True


def get_cublas_handle():
    return 0


def get_allocator():
    return _allocators[-1]


set_allocator = _allocators.append
compiler = SimpleNamespace(compile_using_nvrtc=host_cuda.compile_using_nvrtc)
nvrtc = SimpleNamespace(getVersion=lambda: (13, 0))
_syrks = {f"{prefix}syrk": _syrk_of(np.dtype(char)) for prefix, char in zip("sdcz", "fdFD", strict=True)}
cublas = SimpleNamespace(gemmStridedBatchedEx=_gemm, **_syrks, **TABLES["cublas"])
runtime = SimpleNamespace(
    getDevice=lambda: 0,
    getDeviceCount=lambda: len(_gpus.visible()),
    driverGetVersion=lambda: 13000,
    runtimeGetVersion=lambda: 13020,
    getDeviceProperties=lambda device: {"name": b"Stand-in", "totalGlobalMem": _gpus.SIZES[_gpus.visible()[device]]},
    deviceCanAccessPeer=lambda a, b: 1,
    **TABLES["runtime"],
)


@cache
def _library_named(name):
    """Of cuBLAS itself, a benchmark calls the grouped GEMM."""
    if name == "cublas":
        folder = tempfile.mkdtemp()
        atexit.register(shutil.rmtree, folder)
        host_cuda.build_for_the_host("gcc", '#include "grouped_gemm.h"', path := f"{folder}/libcublas.so")
        return SimpleNamespace(abs_path=path)
    return None if name.startswith("cutensor") else _load_library(name)


# These belong to the real `cuda` package, which NVRTC comes from, so no folder here can stand in for them.
_load_library = pathfinder.load_nvidia_dynamic_lib
pathfinder.load_nvidia_dynamic_lib = _library_named
sys.modules["cuda.core"] = SimpleNamespace(
    Device=lambda number: SimpleNamespace(name="Stand-in", uuid=f"stand-in-{_gpus.visible()[number]}")
)
