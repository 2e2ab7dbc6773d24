"""Plans are kept by their structure, and hold no data."""

import gc
import weakref

import numpy as np
from arrays import seq

import daskmap as dm


def test_plans_are_cached_by_structure_and_not_by_data_or_scalars():
    def solution(array, scale, **options):
        return dm.plan(dm.matmul(array, array) * scale, **{"machine": dm.Machine(2, 2), "spread": True} | options)

    first, second = solution(seq(4, 4), 2.0), solution(np.eye(4), 3.0)
    assert first._compiled is second._compiled
    np.testing.assert_array_equal(second.run().results[0].compute(), 3 * np.eye(4))
    for other in (
        solution(np.eye(5), 2.0),
        solution(np.eye(4), 2j),
        solution(np.eye(4), 2.0, machine=dm.Machine(4, 1)),
    ):
        assert other._compiled is not first._compiled


def test_the_cache_keeps_no_data_alive():
    array = seq(3, 7)
    alive = weakref.ref(array)
    dm.apply(array.__add__, array, shape=(3, 7), dtype=float).compute()
    del array
    gc.collect()
    assert alive() is None
