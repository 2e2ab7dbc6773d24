"""Factorisations stay within the plan's memory, as the operating system counts it."""

import numpy as np
import pytest
from clusters import own_cluster
from test_memory import SMALL, assert_a_second_run_keeps_within_its_peak, on_linux, roomy  # noqa: F401

import daskmap as dm


@pytest.fixture(scope="module")
def one_worker():
    with own_cluster(1, 1, **SMALL) as client:
        yield client


FACTORISATIONS = {
    "cholesky": ((1500, 1500), lambda a: [dm.linalg.cholesky(a)]),
    "solve": ((1500, 1500), lambda a: [dm.linalg.solve(a, np.ones(1500))]),
    "inv": ((1200, 1200), lambda a: [dm.linalg.inv(a)]),
    "eigh": ((1000, 1000), dm.linalg.eigh),
    "square svd": ((900, 900), dm.linalg.svd),
    "square qr": ((1200, 1200), dm.linalg.qr),
    "tall svd": ((20_000, 100), lambda a: dm.linalg.svd(a, full_matrices=False)),
    "lstsq": ((20_000, 100), lambda a: [dm.linalg.lstsq(a, np.ones(20_000)).x]),
}


def factors_of(name, dtype):
    shape, factorise = FACTORISATIONS[name]
    matrix = (dm.random(shape, seed=0) + shape[0] * dm.eye(*shape)).astype(dtype).compute()
    return factorise(dm.asarray(matrix))


@pytest.mark.slow
@on_linux
@pytest.mark.parametrize(
    ("name", "dtype"),
    [*((name, "float64") for name in FACTORISATIONS), ("tall svd", "float32"), ("solve", "complex128")],
)
def test_lapacks_workspace_is_charged_as_it_is(one_worker, name, dtype, monkeypatch):
    monkeypatch.setattr("daskmap.compiler.compile.first_algorithms", lambda *_: {})
    plan = dm.plan(*factors_of(name, dtype), client=one_worker)
    assert assert_a_second_run_keeps_within_its_peak(plan, one_worker) > 0.6 * plan.peak_bytes


@pytest.mark.slow
@on_linux
@pytest.mark.parametrize("name", [name for name in FACTORISATIONS if name not in ("inv", "square svd")])
def test_factorisations_that_span_devices_keep_within_the_plans_peak(roomy, name):  # noqa: F811
    plan = dm.plan(*factors_of(name, "float64"), client=roomy, spread=True, effort=0.05)
    assert_a_second_run_keeps_within_its_peak(plan, roomy)
