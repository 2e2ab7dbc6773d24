"""A loop that converts a Tensor at each step does not run its earlier steps again."""

import dask.config
import numpy as np
import pytest
from arrays import assert_same, sample

import daskmap as dm
from daskmap.api import history

MATRIX = np.diag(np.arange(1.0, 9)) + 0.5


def steps_of(runs):
    return [len(compiled.executable.plan.program.steps) for _, compiled, _ in runs]


def power_iteration(matrix, vector, count, convert=float):
    norms = []
    for _ in range(count):
        vector = matrix @ vector
        norm = np.linalg.norm(vector)
        vector = vector / norm
        norms.append(convert(norm))
    return vector, norms


@pytest.mark.parametrize("convert", [float, np.asarray])
def test_each_step_takes_the_same_work(convert, runs):
    vector, norms = power_iteration(dm.asarray(MATRIX), dm.ones(8), 40, convert)
    expected_vector, expected_norms = power_iteration(MATRIX, np.ones(8), 40)
    assert max(steps_of(runs)[-20:]) <= 5
    np.testing.assert_allclose(norms, expected_norms)
    assert_same(vector.compute(), expected_vector)


def test_the_state_stays_on_the_workers(client, runs):
    matrix = dm.asarray(MATRIX).persist(client=client, spread=True)
    vector, _ = power_iteration(matrix, dm.ones(8), 12)
    assert max(steps_of(runs)[-4:]) <= 5
    assert dm.plan(vector, into="workers").client_bytes == 0
    assert_same(vector.compute(), power_iteration(MATRIX, np.ones(8), 12)[0])


def test_it_can_be_turned_off(runs):
    with dask.config.set({"daskmap.cut-history": False}):
        power_iteration(dm.asarray(MATRIX), dm.ones(8), 12)
    assert steps_of(runs)[-1] >= 2 * 12


def test_an_expression_that_does_not_grow_reads_its_input_afresh():
    array = np.zeros(4)
    squares = dm.asarray(array) ** 2
    for value in range(20):
        array[:] = value
        assert float(squares.sum() + 1) == 4 * value**2 + 1


def test_the_setting_of_a_loop_and_other_tensors_still_read_their_inputs_afresh():
    array = MATRIX.copy()
    doubled = 2 * dm.asarray(array)
    unrelated = dm.asarray(array) + 1
    power_iteration(doubled, dm.ones(8), 12)
    array[:] = 1
    assert_same(doubled.compute(), 2 * array)
    assert_same(unrelated.compute(), array + 1)


def test_all_factors_come_from_the_run_that_was_converted(runs):
    def deflate(matrix):
        for _ in range(12):
            u, s, vh = np.linalg.svd(matrix)
            float(s[0])
            matrix = np.einsum("ik,k,kj->ij", u, s + 1, vh)
        return matrix

    assert_same(deflate(dm.asarray(MATRIX)).compute(), deflate(MATRIX))
    _, last, _ = runs[-1]
    assert "svd" not in [step.op.label for step in last.executable.plan.program.steps]


def test_a_large_intermediate_is_not_kept(monkeypatch):
    monkeypatch.setattr(history, "_ALWAYS_KEPT_BYTES", 100)
    x = dm.asarray(sample((8,)))
    for _ in range(12):
        differences = x[:, None] - x
        x = x - differences.mean(axis=1) / 2
        float(x.sum())
    assert "persisted" in repr(x)
    assert "lazy" in repr(differences)
    assert len(dm.plan(differences)._summary.steps) <= 2


def test_work_that_no_conversion_asked_for_is_not_done():
    vector, _ = power_iteration(dm.asarray(MATRIX), dm.ones(8), 10)
    singular = np.linalg.inv(0 * dm.outer(vector, vector))
    power_iteration(dm.asarray(MATRIX), vector, 3)
    with pytest.raises(np.linalg.LinAlgError):
        singular.compute()
