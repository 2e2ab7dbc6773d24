"""The array API's creation and linear algebra on a GPU."""

import numpy as np
import pytest
from array_api_cases import CREATION, LINEAR_ALGEBRA
from gpus import MARKS, beside_a_gpu_array, cupy
from test_array_api import assert_as_the_standard, batches_of, build

import daskmap as dm

pytestmark = MARKS


@pytest.mark.parametrize("names", list(batches_of(CREATION | LINEAR_ALGEBRA)), ids=lambda names: names[0])
def test_each_function_gives_the_standards_result(names):
    tensors, expected = build(names, 0, lambda array: dm.asarray(cupy.asarray(array)))
    results = dm.compute(*map(beside_a_gpu_array, tensors), machine=dm.Machine(1, 2), spread=True, effort=0.1)
    assert_as_the_standard(tensors, results, expected)


def test_a_range_is_exact_past_the_integers_of_float64():
    made = beside_a_gpu_array(dm.arange(2**60, 2**60 - 3000, -7)[3::2]).compute(machine=dm.Machine(1, 3), spread=True)
    np.testing.assert_array_equal(made, range(2**60, 2**60 - 3000, -7)[3::2])
