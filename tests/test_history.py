"""A loop that converts a Tensor at each step does not run its earlier steps again, and no value shows that."""

import dataclasses
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import dask.array
import numpy as np
import pytest
import scipy.sparse
from arrays import assert_same, sample
from distributed import Client

import daskmap as dm
from daskmap.api import history
from daskmap.io.sources import ArraySource
from daskmap.runtime.local import LocalTiles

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


@pytest.mark.parametrize("convert", [float, np.asarray, dm.Tensor.compute])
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
    vector.persist()
    _, last, _ = runs[-1]
    assert all(source.client is client for source in last.arguments.inputs.values())
    assert_same(vector.compute(), power_iteration(MATRIX, np.ones(8), 12)[0])


def layers(array, count=10):
    """The loss after some layers, each of which was looked at."""
    h = dm.asarray(array) if isinstance(array, np.ndarray) else array
    for _ in range(count):
        h = np.tanh(h @ MATRIX / 8)
        float(h.mean())
    return h, (h**2).sum()


def expected_layers(array, count=10):
    for _ in range(count):
        array = np.tanh(array @ MATRIX / 8)
    return array


def stored(tensor, path):
    tensor.to_zarr(path / "h.zarr", overwrite=True)
    return dm.load(path / "h.zarr").compute()


RUNS = {
    "asarray": lambda tensor, path: np.asarray(tensor),
    "compute": lambda tensor, path: tensor.compute(),
    "persist": lambda tensor, path: tensor.persist().compute(),
    "persist for a use": lambda tensor, path: tensor.persist(used_in=tensor @ MATRIX).compute(),
    "to_zarr": stored,
    "mask": lambda tensor, path: tensor[tensor < 9].reshape(tensor.shape).compute(),
    "another machine": lambda tensor, path: tensor.compute(machine=dm.Machine(2, 2), spread=True),
}


@pytest.mark.parametrize("run", RUNS.values(), ids=RUNS)
def test_every_run_uses_the_state_until_an_input_changes(run, tmp_path, runs):
    array = sample((4, 8))
    h, _ = layers(array)
    runs.clear()
    assert_same(run(2 * h, tmp_path), 2 * expected_layers(array))
    assert max(steps_of(runs)) < 10
    array[:] = sample((4, 8))[::-1] - 1
    assert_same(run(2 * h, tmp_path), 2 * expected_layers(array))


def test_a_buffer_is_refilled_for_each_loss():
    array = np.ones((4, 8))
    _, loss = layers(array)
    for value in (1, 0.01, -0.02):
        array[:] = value
        assert float(loss) == pytest.approx((expected_layers(array) ** 2).sum())


def test_a_file_and_a_sparse_array_are_read_afresh(tmp_path, runs):
    np.save(tmp_path / "x.npy", np.ones((8, 8)))
    matrix = scipy.sparse.csr_array(MATRIX / 9)
    h, _ = layers(dm.asarray(matrix) @ dm.load(tmp_path / "x.npy"))
    assert steps_of(runs)[-1] < 10
    matrix.data *= -1
    assert_same(h.compute(), expected_layers(matrix @ np.ones((8, 8))))
    h, _ = layers(h)
    with open(tmp_path / "x.npy", "r+b") as file:
        np.save(file, np.eye(8))
    assert_same(h.compute(), expected_layers(matrix @ np.eye(8), 20))


@pytest.mark.parametrize("kind", ["from_function", "apply", "dask"])
def test_the_users_code_is_called_afresh(kind):
    scale = [1.0]
    if kind == "from_function":
        x = dm.from_function(lambda box: np.full((4, 8), scale[0])[box], (4, 8), dtype=float)
    elif kind == "apply":
        x = dm.apply(lambda tile: tile * scale[0], dm.ones((4, 8)), shape=(4, 8), dtype=float)
    else:
        x = dm.asarray(dask.array.ones((4, 8)).map_blocks(lambda tile: tile * scale[0]))
    h, _ = layers(x)
    scale[0] = -0.01
    assert_same(h.compute(), expected_layers(np.full((4, 8), -0.01)))


def test_an_unseeded_random_tensor_is_the_same_with_and_without_the_state():
    x = dm.random((4, 8))
    h, _ = layers(x)
    assert_same(h.compute(), expected_layers(x.compute()))
    assert_same(dm.plan(h, into="client").run().results[0], h.compute())


def test_a_traced_loop_in_each_step(runs):
    array = np.ones(4)
    x = dm.asarray(array)
    for _ in range(14):
        x = dm.fori_loop(0, 2, lambda i, state, step=x / 100: state + step, x)
        float(x.sum())
    assert max(steps_of(runs)[-4:]) <= steps_of(runs)[1]
    array[:] = 2
    assert_same(x.compute(), array * 1.02**14)


def test_only_the_operands_that_the_user_still_holds_are_stamped_and_each_once(spy):
    held = np.ones(8)
    base = np.ones((2, 8))
    x = dm.asarray(held) * dm.asarray(base[0])
    stamped = spy(ArraySource, "stamp")
    for step in range(30):
        operand = np.full(16, step)[::2]
        x = (x + operand) * held - 2 * dm.asarray(np.ones(8)) + operand
        stamped.clear()
        float(x.sum())
    assert len(stamped) == len({source.identity for (source,) in stamped}) <= 8
    base[0] = 3
    assert_same(x.compute(), np.full(8, 3.0 + 29 * 30 - 60))


def test_the_state_of_earlier_steps_is_released():
    def tiles_behind(tensor):
        return [weakref.ref(history._memos[value].tiles) for value in tensor._view.value.inputs]

    vector, _ = power_iteration(dm.asarray(MATRIX), dm.ones(8), 10)
    earlier = tiles_behind(vector)
    vector, _ = power_iteration(dm.asarray(MATRIX), vector, 3)
    latest = tiles_behind(vector)
    assert [each() for each in earlier] == [None, None]
    del vector
    gc.collect()
    assert [each() for each in latest] == [None, None]


def test_a_very_deep_expression_is_freed():
    value = first = dm.ones(2)._view.value
    model = (dm.ones(2) + 1)._view.value
    for _ in range(50_000):
        value = dataclasses.replace(model, inputs=(value,))
    first = weakref.ref(first)
    del value
    assert first() is None


def test_a_budget_that_the_state_does_not_fit_is_served_without_it(runs):
    x = dm.ones((64, 64))
    for _ in range(10):
        x = x + 1
        float(x.sum())
    assert x.sum().compute(memory="16 KiB") == 11 * 64 * 64
    _, last, _ = runs[-1]
    assert not any(isinstance(source, LocalTiles) for source in last.arguments.inputs.values())


def test_threads_keep_their_own_states(runs):
    def iterate(scale):
        return power_iteration(dm.asarray(scale * MATRIX), dm.ones(8), 24)[1]

    with ThreadPoolExecutor(3) as pool:
        for scale, norms in enumerate(pool.map(iterate, [1, 2, 3]), 1):
            np.testing.assert_allclose(norms, power_iteration(scale * MATRIX, np.ones(8), 24)[1])
    assert max(steps_of(runs)) <= 5 * 8


def test_the_state_outlives_its_client(client, runs):
    array = sample((4, 8))
    with Client(client.scheduler.address):
        h, _ = layers(array)
        assert steps_of(runs)[-1] < 10
    assert_same(h.compute(), expected_layers(array))


def test_the_state_does_not_choose_the_client(client, runs):
    x = dm.ones(8)
    for _ in range(10):
        x = x + 1
        x.sum().compute(client=client)
    assert isinstance(x.persist()._view.value, LocalTiles)
    assert_same(x.compute(), np.full(8, 11.0))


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


def test_a_large_intermediate_is_not_kept(monkeypatch, runs):
    monkeypatch.setattr(history, "_ALWAYS_KEPT_BYTES", 100)
    x = dm.asarray(sample((8,)))
    for _ in range(12):
        differences = x[:, None] - x
        x = x - differences.mean(axis=1) / 2
        float(x.sum())
    assert x._view.value in history._memos
    assert differences._view.value not in history._memos
    differences.compute()
    assert steps_of(runs)[-1] <= 2


def test_work_that_no_conversion_asked_for_is_not_done():
    vector, _ = power_iteration(dm.asarray(MATRIX), dm.ones(8), 10)
    singular = np.linalg.inv(0 * dm.outer(vector, vector))
    power_iteration(dm.asarray(MATRIX), vector, 3)
    with pytest.raises(np.linalg.LinAlgError):
        singular.compute()
