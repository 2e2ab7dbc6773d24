"""Gathers, scatters, assignments and masks on a GPU."""

import numpy as np
import pytest
from arrays import assert_same, seq
from gpus import MARKS, cupy

import daskmap as dm

pytestmark = MARKS

X = seq(40, 5)
ROWS = np.random.default_rng(0).integers(-40, 40, 90)


def program(x):
    assigned = x.copy()
    assigned[::3, 1:] = x[0, 1:]
    assigned[ROWS, 2] = seq(90)
    summed = x.copy()
    np.add.at(summed, ROWS % 7, x[ROWS])
    return [x[ROWS], x[ROWS, ROWS % 5], np.take_along_axis(x, ROWS.reshape(-1, 5), 0), x[x % 3 > 0], assigned, summed]


@pytest.mark.parametrize("machine", [dm.Machine(1, 1), dm.Machine(2, 2)], ids=["one device", "four"])
def test_indexing_matches_numpy(machine):
    results = dm.compute(*program(dm.asarray(cupy.asarray(X))), machine=machine, spread=True)
    for actual, expected in zip(results, program(X), strict=True):
        assert_same(actual, expected)


def test_denormals_and_signed_zeros_are_kept():
    x = np.tile(np.array([-0.0, 1e-44, 0.0, -3e-42], np.float32), 10)
    tensor = dm.asarray(cupy.asarray(x))
    totals = dm.zeros(4, "float32")
    np.add.at(totals, np.arange(40) % 4, tensor)
    picked, totals = dm.compute(tensor[cupy.asarray(ROWS[:9])], totals, machine=dm.Machine(2, 2), spread=True)
    assert picked.tobytes() == x[ROWS[:9]].tobytes()
    np.testing.assert_array_equal(totals, x.reshape(10, 4).sum(0))
