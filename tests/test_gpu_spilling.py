"""Dask-CUDA workers whose RMM pool is small, and which spill."""

import ml_dtypes
import numpy as np
import pytest
from arrays import sample
from clusters import own_cluster
from gpus import IS_STAND_IN, MARKS
from places import Place

import daskmap as dm

pytestmark = [*MARKS, pytest.mark.slow]

LIMIT = (1 if IS_STAND_IN else 256) << 20
SIDE = 128 if IS_STAND_IN else 2048
"""Of a matrix of float64 that takes an eighth of the limit."""


@pytest.fixture(scope="module")
def gpus():
    pytest.importorskip("dask_cuda")
    with own_cluster(2, 1, device_memory_limit=LIMIT) as client:
        yield Place(client=client)


def spilled(dask_worker):
    return len(dask_worker.data.device_keys) - len(dask_worker.data.device)


def test_a_plan_that_fills_its_budget_spills_nothing(gpus):
    a = sample((2 * SIDE, SIDE))
    (kept,) = dm.persist(a, **gpus.options)
    plan, run = gpus.run([(kept @ kept.T).sum(0)])
    np.testing.assert_array_equal(run.results[0], a @ a.sum(0))
    assert LIMIT / 2 < plan.peak_bytes <= LIMIT
    assert not any(gpus.client.run(spilled).values())


def test_tiles_come_back_from_a_spill_with_their_dtype(gpus):
    a = sample((SIDE, SIDE), ml_dtypes.bfloat16)
    (first,) = dm.persist(a, **gpus.options)
    dm.wait(first)
    others = []
    for number in range(20):
        others.append(dm.full((SIDE, SIDE), float(number)).persist(memory=LIMIT, **gpus.options))
        dm.wait(others[-1])
    assert all(gpus.client.run(spilled).values())
    gpus.check([first + first, others[1].max()], [a + a, np.float64(1)], memory=LIMIT)
