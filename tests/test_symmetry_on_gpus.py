"""Symmetric tensors on a GPU."""

import numpy as np
import pytest
from gpus import MARKS, cupy
from places import Place
from symmetry_cases import RandomProgram, check_program, in_miniature, random_array
from test_symmetry_linalg import check_factorisations

import daskmap as dm

pytestmark = MARKS


@pytest.mark.parametrize("seed", range(6))
def test_random_programs_match_numpy(seed):
    with in_miniature():
        check_program(Place(machine=dm.Machine(1, 2)), RandomProgram(seed, length=3, wrap=cupy.asarray))


@pytest.mark.parametrize("dtype", ["float32", "complex128", "int64"])
def test_a_product_stays_on_the_gpu(dtype):
    charges = np.arange(40) % 3
    symmetry = dm.Symmetry([charges, charges], [1, -1], permutations=[((1, 0), -1)])
    array = random_array(np.random.default_rng(0), (40, 40), symmetry, dtype)
    x = dm.asarray(cupy.asarray(array), symmetry=symmetry)
    square, total = dm.compute(x @ x, (x * x).sum(), like=cupy.empty(0))
    np.testing.assert_array_equal(square.get(), array @ array)
    assert total.item() == (array * array).sum()


def test_factors_are_numpys():
    check_factorisations(Place(), 2, cupy.asarray)
