"""Sums in single precision are accurate along every axis, whatever the plan."""

import numpy as np
import pytest
from paths import GOLDEN
from places import assert_as_planned
from plans import schedule_of

import daskmap as dm
from daskmap.kernels import formula

VALUE = np.float32(287.3)
ULP = np.spacing(VALUE)


def noise(shape, dtype="float32"):
    real, imaginary = 287 + np.random.default_rng(0).random((2, *shape))
    return (real + 1j * imaginary if np.dtype(dtype).kind == "c" else real).astype(dtype)


def assert_rounded_once(actual, exact, roundings=1):
    assert actual.dtype.char in "fF"
    np.testing.assert_allclose(actual, exact, rtol=roundings * 2.0**-24 * 1.01)


def test_copies_of_one_number_have_it_as_their_mean_and_no_spread(place):
    x = dm.full((100_000, 64), VALUE)
    _, run = place.run([x.mean(0), x.std(0), np.nanmean(x, 0), np.nanstd(x, 0)])
    for result, expected in zip(run.results, [VALUE, 0, VALUE, 0], strict=True):
        assert result.dtype == np.float32
        assert (result == expected).all()


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
@pytest.mark.parametrize("is_generated", [False, True])
def test_numpys_kernels_and_generated_ones_round_once(dtype, is_generated, monkeypatch):
    monkeypatch.setattr(formula, "MIN_GENERATED_SIZE", 1 if is_generated else 1 << 40)
    x = noise((301, 19, 45), dtype)
    wide = np.result_type(dtype, float)
    for axis in (0, 2, (0, 2), None):
        plain, fused = dm.compute(dm.sum(x, axis), (dm.asarray(x) * 2 + 1).sum(axis))
        assert_rounded_once(plain, x.sum(axis, wide))
        assert_rounded_once(fused, (x * 2 + 1).sum(axis, wide))


def test_many_rounds_round_once():
    total = dm.full((40_000, 64), VALUE).sum(0)
    plan = dm.plan(total, machine=dm.Machine(2, 2), spread=True, memory="40 KiB")
    run = plan.run()
    assert_as_planned(plan, run)
    assert (run.results[0] == np.float32(40_000 * float(VALUE))).all()


def test_the_blocks_of_a_chain_round_once():
    column = dm.asarray(np.full((20_000, 1), VALUE))
    total = abs(column @ dm.ones((1, 200), "float32")).sum(0)
    plan = dm.plan(total, memory="400 KiB")
    assert schedule_of(plan).chains
    assert (plan.run().results[0] == np.float32(20_000 * float(VALUE))).all()


def test_an_einsum_that_only_sums_is_accurate():
    x = noise((20_000, 4))
    assert_rounded_once(dm.einsum("ij->j", x).compute(), x.sum(0, float))


def test_a_released_plan_without_room_for_wider_sums_still_runs():
    x = noise((20, 4000))
    plan = dm.Plan.from_json((GOLDEN / "plan-v2-float32-sum.json").read_text(), dm.sum(x, 0))
    run = plan.run()
    assert_as_planned(plan, run)
    assert_rounded_once(run.results[0], x.sum(0, float), roundings=20)
