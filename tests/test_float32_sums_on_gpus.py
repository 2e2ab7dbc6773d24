"""The generated CUDA kernels add up single precision accurately along every axis."""

import numpy as np
import pytest
from gpus import MARKS, cupy

import daskmap as dm

pytestmark = MARKS


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_fused_sum_rounds_once(dtype, axis):
    x = (287 + np.random.default_rng(0).random((3001, 36))).astype(dtype)
    total = (dm.asarray(cupy.asarray(x)) * 2).sum(axis).compute(machine=dm.Machine(1, 2), spread=True)
    assert total.dtype == dtype
    np.testing.assert_allclose(total, (x * 2).sum(axis, np.result_type(dtype, float)), rtol=2.0**-24)
