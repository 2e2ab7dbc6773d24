"""Reading and assigning by any key, against NumPy."""

import itertools
import random
from functools import partial

import dask
import numpy as np
import pytest
import zarr
from arrays import assert_same, sample, seq
from chain_programs import forced_chains, random_chain
from hypothesis import strategies as st
from places import Place, assert_as_planned
from plans import labels_of, plan_within
from programs import DTYPES, for_any, machines

import daskmap as dm

SPREAD = Place(machine=dm.Machine(2, 2))
EXTENTS = st.sampled_from([5, 4, 7, 3, 2, 6, 9, 1, 1, 0])


def made_by_workers(array):
    return dm.from_function(array.__getitem__, array.shape, array.dtype)


@st.composite
def operands(draw, shape, dtype):
    """A Tensor, perhaps a transposed one, and its array. No two elements are equal, if the dtype allows."""
    array = np.asarray(seq(*shape) * draw(st.sampled_from([1, -1]))).astype(int).astype(dtype)
    order = draw(st.permutations(range(len(shape))))
    make = draw(st.sampled_from([made_by_workers, dm.asarray]))
    return make(array.transpose(order).copy()).transpose(np.argsort(order).tolist()).copy(), array


@st.composite
def keys(draw, shape, kinds=("positions", "slice", "mask", "integer", "new", "ellipsis")):
    """A valid key for a Tensor, and the same for an array."""
    rng = np.random.default_rng(draw(st.integers(0, 99)))
    points = tuple(draw(st.lists(st.sampled_from([6, 3, 11, 1, 2, 0]), min_size=1, max_size=2)))
    entries = []
    axis = 0
    has_mask = False
    while axis < len(shape) and (not entries or draw(st.integers(0, 5))):
        kind = draw(st.sampled_from(kinds))
        extent = shape[axis]
        used = 1
        if kind == "positions" and extent:
            own = tuple(draw(st.sampled_from([n, n, 1])) for n in points[draw(st.sampled_from([0, 0, 1, 2])) :])
            entries.append(rng.integers(-extent, extent, own, dtype=draw(st.sampled_from(["int64", "int8"]))))
        elif kind == "mask" and not has_mask and not any(np.ndim(each) for each in entries):
            used = draw(st.integers(0, len(shape) - axis))
            entries.append(np.asarray(rng.random(shape[axis : axis + used]) < draw(st.sampled_from([0.6, 0.1, 1]))))
            points = (int(entries[-1].sum()),)
            has_mask = True
        elif kind == "integer" and extent:
            entries.append(draw(st.integers(-extent, extent - 1)))
        elif kind == "new":
            entries.append(None)
            used = 0
        elif kind == "ellipsis" and not any(each is ... for each in entries):
            entries.append(...)
            used = draw(st.integers(0, len(shape) - axis))
        else:
            entries.append(draw(st.slices(extent) | st.just(slice(None))))
        axis += used
    if any(each is ... for each in entries):
        entries += [slice(None)] * (len(shape) - axis)
    lazy = [dm.asarray(each) if isinstance(each, np.ndarray) and draw(st.booleans()) else each for each in entries]
    return tuple(lazy), tuple(entries)


def check_anywhere(draw, tensor, expected):
    """Check the tensor on a random machine, perhaps under a tight budget, and perhaps just a slice of it."""
    if draw(st.booleans()):
        _, part = draw(keys(expected.shape, ("slice", "integer")))
        tensor, expected = tensor[part], expected[part]
    place = Place(machine=draw(machines()))
    budget = None
    if draw(st.booleans()):
        peak = dm.plan(tensor, into="client", **place.options).peak_bytes
        _, budget = plan_within(max(peak // 2, 1), tensor, into="client", **place.options)
    place.check(tensor, expected, spreads=False, memory=budget)


SHAPES = st.lists(EXTENTS, min_size=1, max_size=4).map(tuple)


@for_any(st.data(), SHAPES, DTYPES, quick=10, slow=70)
def test_any_key_reads_as_in_numpy(data, shape, dtype):
    tensor, array = data.draw(operands(shape, dtype))
    lazy_key, key = data.draw(keys(shape))
    check_anywhere(data.draw, tensor[lazy_key], np.asarray(array[key]))


@for_any(st.data(), SHAPES, DTYPES, quick=6, slow=30)
def test_any_keys_assign_as_in_numpy(data, shape, dtype):
    tensor, array = data.draw(operands(shape, dtype))
    for _ in range(data.draw(st.integers(1, 3))):
        lazy_key, key = data.draw(keys(shape) | keys(shape, ("slice", "integer", "new")))
        target = np.shape(array[key])
        extents = [data.draw(st.sampled_from([n, n, 1])) for n in target[data.draw(st.sampled_from([0, 0, 1, 9])) :]]
        lazy_value, value = data.draw(operands(tuple(extents), data.draw(st.sampled_from([dtype, "int32"]))))
        array = array.copy()
        if dtype != "bool" and data.draw(st.integers(0, 3)) == 0:
            ufunc = data.draw(st.sampled_from([np.add, np.maximum, np.minimum, np.subtract]))
            ufunc.at(array, key, np.broadcast_to(value.astype(dtype), target).copy())
            ufunc.at(tensor, lazy_key, lazy_value.astype(dtype))
        else:
            array[key] = value
            tensor[lazy_key] = lazy_value
    check_anywhere(data.draw, tensor, array)


A, CUBE = seq(400, 6), seq(2, 3, 4)
ORDER = np.random.default_rng(0).permutation(400)


def test_lists_of_any_length_and_number(place):
    wide, square = seq(2, 1500), seq(30, 30)
    cases = [
        (A, ORDER),
        (wide, np.s_[:, np.arange(1500)[::-1]]),
        (square, np.tril_indices(30)),
        (square, np.ix_([4, 1, 1, -2], range(29, 3, -3))),
        (square, square % 7 < 3),
    ]
    place.check([dm.asarray(array)[key] for array, key in cases], [array[key] for array, key in cases])


def test_an_integer_beside_a_list(place):
    place.check(dm.asarray(CUBE)[1, :, [3, 0]], np.array([[16.0, 20, 24], [13, 17, 21]]))


@pytest.mark.parametrize(
    "key", [np.s_[:, 0, ..., [1, 2]], np.s_[:, [0], None, [1, 2]], np.s_[:, True, 1], [], np.s_[[9], []]], ids=str
)
def test_the_corners_of_numpy_s_rules(key):
    assert_same(dm.asarray(CUBE)[key].compute(), CUBE[key])


@pytest.mark.parametrize("dtype", ["float32", "float16", "complex128"])
def test_a_gather_across_tiles_keeps_every_bit(dtype):
    x = np.tile(np.array([-0.0, np.nan, 0.0, -np.inf, np.finfo(dtype).smallest_subnormal], dtype), 80)
    plan, run = SPREAD.run([dm.asarray(x)[dm.asarray(ORDER[: 3 * 7])]])
    assert plan.intra_node_bytes + plan.inter_node_bytes
    assert run.results[0].tobytes() == x[ORDER[: 3 * 7]].tobytes()


@pytest.mark.parametrize(
    ("key", "message"),
    [
        (np.s_[None, :, [0, 3]], "index 3 is out of bounds for axis 1 with size 3"),
        (np.array([2**64 - 1], np.uint64), "index 18446744073709551615 is out of bounds"),
        (np.s_[[0, 1], [0, 1, 2]], r"broadcast together with shapes \(2,\) \(3,\)"),
        (np.ones((2, 4), bool), "along axis 1; size of axis is 3"),
        ([0.5], "this one is of float64"),
        (dm.ones(2), "this one is of float64"),
        (np.s_[0, np.ones((3, 4), bool), 0], "too many indices"),
    ],
)
def test_a_bad_key_is_refused_at_the_call(key, message):
    tensor = dm.asarray(CUBE).copy()
    with pytest.raises(IndexError, match=message):
        tensor[key]
    with pytest.raises(IndexError, match=message):
        tensor[key] = 0


def test_a_value_that_does_not_broadcast_is_refused():
    for key in (0, [0, 1], CUBE > 5):
        with pytest.raises(ValueError, match=r"could not broadcast a value of shape \(5,\)"):
            dm.zeros(CUBE.shape)[key] = np.ones(5)


def test_a_tensor_of_positions_is_checked_when_it_runs(cluster):
    picked = dm.asarray(A)[:, dm.asarray([0, 2, -7])]
    with pytest.raises(IndexError, match="index -7 is out of bounds for axis 1 with size 6"):
        picked.compute(**cluster.options)


def test_positions_are_copied_and_need_no_new_plan():
    order = ORDER.copy()
    shuffled = dm.asarray(A)[order]
    text = dm.plan(shuffled, into="client", **SPREAD.options).to_json()
    order[:] = np.roll(order, 7)
    assert_same(shuffled.compute(), A[ORDER])
    assert_same(dm.Plan.from_json(text, dm.asarray(A)[order]).run().results[0], A[order])


def test_a_plan_with_a_slice_for_each_run_still_loads():
    """Release 0.2.0 made these steps of a list."""
    tensor = dm.asarray(A).T
    columns = np.arange(0, 400, 20)
    slices = dm.concatenate([tensor[:, column : column + 1] for column in columns], axis=1)
    text = dm.plan(slices.sum(0), into="client", **SPREAD.options).to_json()
    assert_same(dm.Plan.from_json(text, tensor[:, columns].sum(0)).run().results[0], A[columns].sum(1))


def test_a_few_rows_of_a_huge_store_read_only_their_chunks(tmp_path):
    store = zarr.create_array(tmp_path / "a.zarr", shape=(10**7, 6), chunks=(1000, 6), dtype=float)
    rows = np.random.default_rng(0).integers(0, 10**7, 9)
    store.oindex[rows] = A[:9]
    for chunk in set(range(0, 10**4, 50)) - set((rows // 1000).tolist()):
        damaged = tmp_path / "a.zarr" / "c" / str(chunk)
        damaged.mkdir()
        (damaged / "0").write_bytes(b"This chunk cannot be decoded.")
    assert_same((dm.load(tmp_path / "a.zarr") + 1)[rows].compute(), A[:9] + 1)


def test_a_slice_passes_through_a_gather():
    asked = []

    def noted(slices):
        asked.append(slices[1])
        return A[slices]

    assert_same(dm.from_function(noted, A.shape, float)[ORDER][5:9, 2].compute(), A[ORDER][5:9, 2])
    assert asked == [slice(2, 3)]


@pytest.mark.slow
def test_anomalies_by_group_stream_from_zarr_to_zarr(cluster, tmp_path):
    x = sample((360, 32, 64), "float32")
    months = np.arange(360) // 5 % 12
    zarr.create_array(tmp_path / "x.zarr", data=x, chunks=(10, 16, 64))
    field = dm.load(tmp_path / "x.zarr")
    totals = dm.zeros((12, 32, 64), "float32")
    np.add.at(totals, months, field)
    anomalies = field - (totals / 30)[months]
    plan = dm.plan(anomalies, into=tmp_path / "y.zarr", memory=x.nbytes // 6, **cluster.options)
    assert_as_planned(plan, plan.run())
    means = np.stack([x[months == month].mean(0) for month in range(12)])
    assert_same(zarr.open_array(tmp_path / "y.zarr")[:], x - means[months])


@pytest.mark.parametrize("seed", range(4))
def test_gathers_and_scatters_run_in_any_blocks_of_a_chain(seed):
    def program(x):
        totals = np.zeros_like(x)
        np.add.at(totals, ORDER[:30] % 5, 2 * (x + 1)[ORDER[:30] % 9])
        return totals

    with forced_chains(partial(random_chain, random=random.Random(seed))):
        plan, run = Place().run([program(dm.asarray(A[:9]))])
    assert "chain" in labels_of(plan)
    assert_same(run.results[0], program(A[:9]))


def test_gathers_and_assignments_run_under_jit_and_in_loops():
    @dm.jit
    def step(x, order):
        x = x[order][ORDER].copy()
        x[x > 900] = -1
        x[order[:3], 1:] = 7
        return x

    def fill_row(i, x):
        x = x.copy()
        x[i] = x[i - 1] + 1
        return x

    for order in (ORDER, ORDER[::-1]):
        assert_same(step(A, order).compute(), step.__wrapped__(A, order))
    filled = dm.fori_loop(1, 5, fill_row, dm.zeros((5, 4)))
    SPREAD.check(filled, np.arange(5.0).repeat(4).reshape(5, 4))


def test_assignments_on_workers(place):
    def assign(x):
        x[::3, ::-2] = -1
        x[ORDER[:50] % 20, 1:] = seq(50, 5)
        x[x > 2000] = 0.5
        x[7] += 2
        return x

    place.check(assign(dm.asarray(A).copy()), assign(A.copy()))


def test_a_loop_over_rows_does_not_copy_the_tensor_for_each():
    tensor = dm.zeros((200, 6))
    for row in range(200):
        tensor[row] = A[row]
    plan, run = Place().run([tensor])
    assert_same(run.results[0], A[:200])
    written = sum(np.prod(step.extents) for step in plan._summary.steps if step.label == "assign")
    assert written <= 3 * tensor.size


def test_blocks_are_assigned_in_one_step():
    tensor = dm.zeros((8, 8))
    expected = np.zeros((8, 8))
    for rows, columns in itertools.product([slice(3), slice(3, 8)], repeat=2):
        tensor[rows, columns] = expected[rows, columns] = seq(8, 8)[rows, columns]
    plan, run = SPREAD.run([tensor])
    assert_same(run.results[0], expected)
    assert labels_of(plan).count("assign") == 1


def test_a_recurrence_over_rows():
    tensor = dm.ones((30, 6))
    for row in reversed(range(29)):
        tensor[row] = tensor[row + 1] + A[row]
    assert_same(tensor.compute(), 1 + np.vstack([A[28::-1].cumsum(0)[::-1], np.zeros(6)]))


def test_a_tensor_mask_on_workers(place):
    tensor = made_by_workers(A)
    mask = tensor % 7 < 2
    place.check([tensor[mask], tensor[mask[:, 0], 1:]], [A[A % 7 < 2], A[A[:, 0] % 7 < 2, 1:]])


def test_a_mask_of_more_elements_than_a_device_holds():
    x = np.random.default_rng(0).random((300, 400))
    tensor = made_by_workers(x)
    with dask.config.set({"daskmap.memory": x.nbytes // 4}):
        selected = tensor[tensor > 0.9]
    SPREAD.check(selected, x[x > 0.9], memory=x.size * 9 // 10)


@pytest.mark.slow
def test_a_mask_of_more_elements_than_all_devices_hold_passes_through_scratch(tmp_path):
    def numbers(slices):
        return np.arange(slices[0].start, slices[0].stop)

    tensor = dm.from_function(numbers, 20_000_000, int)
    with dask.config.set({"daskmap.memory": "9 MiB", "daskmap.scratch": str(tmp_path)}):
        selected = tensor[tensor % 1000 == 7]
        Place(machine=dm.Machine(1, 2)).check(selected, np.arange(7, len(tensor), 1000))


def test_a_large_numpy_mask_is_not_sent_as_positions():
    x = sample((1024, 1024), "int8")
    plan, run = SPREAD.run([made_by_workers(x)[x > 0].sum()])
    assert run.results[0] == x[x > 0].sum()
    assert plan.client_bytes < 1.1 * x.size


def test_a_mask_that_changes_after_its_count_raises():
    x = A.copy()
    tensor = dm.asarray(x)
    selected = tensor[tensor > 2000]
    x[0, 0] = 5000
    with pytest.raises(ValueError, match="other true elements than when they were counted"):
        selected.compute()


def test_a_shape_cannot_depend_on_traced_values_or_symbols():
    with pytest.raises(TypeError, match="shape of this result depends on the values"):
        dm.jit(lambda x: x[x > 0])(A)
    with pytest.raises(ValueError, match="shape of this result depends on the values"):
        np.nonzero(dm.symbol(5))
