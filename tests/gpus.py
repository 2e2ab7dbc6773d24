"""What the tests of the GPU path share. Without a GPU, `test_gpu_standin.py` runs them against a stand-in for CuPy."""

import numpy as np
import pytest
from arrays import sample

import daskmap as dm

cupy = pytest.importorskip("cupy")
MARKS = [pytest.mark.gpu, pytest.mark.skipif(not cupy.cuda.is_available(), reason="no CUDA device")]
IS_STAND_IN = "standins" in cupy.__file__


def program(xp, a, b):
    product = xp.einsum("ijk,kl->lji", a, b)
    return [
        product,
        xp.roll(product * 2, 1, 0).reshape(-1)[::-3],
        xp.where(product > 0, product, 1.5).max(axis=1),
        a.sum(),
        xp.where(True, product, 0.0),
    ]


def batch_of(to_device):
    a, b = [sample((n, 9 - n)) for n in range(9)], [sample((9 - n, 5)) for n in range(9)]
    first = dm.gemm_batch([*map(to_device, a)], b)
    expected = np.ravel([(x @ y).T @ x @ y for x, y in zip(a, b, strict=True)])
    return dm.gemm_batch(first, first, transpose_a=True).data, expected


def product_error(dtype, **options):
    a, b = np.random.default_rng(0).standard_normal((2, 512, 512)).astype(dtype)
    exact = a.astype(np.complex128) @ b
    return np.linalg.norm(dm.matmul(cupy.asarray(a), b).compute(**options) - exact) / np.linalg.norm(exact)


def beside_a_gpu_array(tensor):
    """The same values. In this process, a program runs on the GPU if one of its inputs is there."""
    return dm.where(cupy.asarray(np.ones((), bool)), tensor, tensor)
