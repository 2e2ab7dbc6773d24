"""Slices move towards the inputs: the values stay NumPy's, and only what they need is read and computed."""

import gc
import math
import os
from dataclasses import replace
from unittest import mock

import dask.array as da
import h5py
import numpy as np
import pytest
import zarr
from arrays import assert_same, sample
from hypothesis import strategies as st
from paths import GOLDEN
from places import Place, assert_as_planned, slow_unless
from plans import labels_of, schedule_of, tasks_of
from programs import STEPS, for_any, machines, programs
from stencil_answers import by_numpy

import daskmap as dm
from daskmap.compiler import compile as compiler
from daskmap.compiler.compile import Computation
from daskmap.io.zarr import chunks as zarr_chunks
from daskmap.lowering.graph import Load
from daskmap.program.values import Storage
from daskmap.runtime.cluster.snapshots import Gone, Snapshot
from daskmap.transforms.pushdown import estimates

X = sample((24, 18))
Y = sample((24, 18), seed=1)
W = sample((18, 12))
CUBE = sample((12, 12, 6))
ALONE = Place()


def program_of(*tensors):
    values = [each._view.value for each in tensors]
    return Computation(values, {}).trace(1 << 30, fuses=False).program


def input_shapes(*tensors):
    program = program_of(*tensors)
    made = {tensor for step in program.steps for tensor in step.outputs}
    return sorted(variable.shape for tensor, variable in enumerate(program.tensors) if tensor not in made)


def extents_of(label, *tensors):
    return [step.op.extents for step in program_of(*tensors).steps if step.op.label == label]


def diffuse(u):
    return u[-1, 0] + u[1, 0] - u[0, -1] + u[0, 1]


def stencil(x, steps, boundary):
    return (dm.stencil if isinstance(x, dm.Tensor) else by_numpy)(diffuse, x, steps, boundary)


# Each case has an expression of the four arrays, and the shapes of what is then read of them.
CASES = {
    "integer": (lambda x, y, w, c: (x - 2 * y)[3], [(1, 18), (1, 18)]),
    "strides": (lambda x, y, w, c: (x + 1)[2:20:5, ::-4], [(4, 5)]),
    "nearly all": (lambda x, y, w, c: (x + y)[1:], [(23, 18), (23, 18)]),
    "slice of a slice": (lambda x, y, w, c: ((x * x)[::-1] + 1)[2:][::3][1:4], [(3, 18)]),
    "empty": (lambda x, y, w, c: (x @ w)[5:5], [(0, 12)]),
    "empty new axis": (lambda x, y, w, c: (x @ w)[None][:0], [(24, 12, 0)]),
    "list": (lambda x, y, w, c: (x + 1)[[9, 3, 6]], [(3, 18)]),
    "broadcast": (lambda x, y, w, c: (x * w[:, 0] + y[:, :1])[4:6, 7:10], [(2, 1), (2, 3), (3, 1)]),
    "transpose": (lambda x, y, w, c: (x.T * 2)[5], [(24, 1)]),
    "conversion": (lambda x, y, w, c: x.astype("float32")[-1], [(1, 18)]),
    "product": (lambda x, y, w, c: (x @ w)[:5, 2:4], [(5, 18), (18, 2)]),
    "diagonal": (lambda x, y, w, c: np.einsum("iij->ij", c + 1)[2:5], [(3, 3, 6)]),
    "einsum": (lambda x, y, w, c: np.einsum("ij,jk,klm->ilm", x, w, c)[3, ::5], [(1, 18), (12, 3, 6), (18, 12)]),
    "reduction": (lambda x, y, w, c: c.max(axis=1, keepdims=True)[2:4, :, 1], [(2, 12, 1)]),
    "variance": (lambda x, y, w, c: x.var(axis=1)[:2], [(2, 18)]),
    "one operand of a join": (lambda x, y, w, c: np.concatenate([x, y + 1])[30:33], [(3, 18)]),
    "across a join": (lambda x, y, w, c: np.concatenate([x, y, w.T])[28:18:-3], [(2, 18), (2, 18)]),
    "join of two dtypes": (lambda x, y, w, c: np.concatenate([x.astype("int8"), y])[1], [(1, 18)]),
    "stack": (lambda x, y, w, c: np.stack([x, y], axis=1)[:4, 1], [(4, 18)]),
    "pad": (lambda x, y, w, c: np.pad(x, 2)[:3, 5:8], [(1, 3), (2, 3)]),
    "roll": (lambda x, y, w, c: np.roll(x, (5, 2), (0, 1))[7:9], [(2, 18)]),
    "roll around the end": (lambda x, y, w, c: np.roll(x, 1, 0)[:2, :4], [(2, 4)]),
    "split axis": (lambda x, y, w, c: x.reshape(4, 6, 18)[2, 1:3, ::2], [(6, 9)]),
    "merged axes": (lambda x, y, w, c: x.reshape(-1)[20:40], [(2, 18)]),
    "other rows": (lambda x, y, w, c: x.reshape(36, 12)[4], [(2, 18)]),
    "fixed stencil": (lambda x, y, w, c: stencil(x, 3, "fixed")[:2, 8:10], [(5, 8)]),
    "reflecting stencil": (lambda x, y, w, c: stencil(x, 2, "reflect")[-1, ::-9], [(3, 12)]),
    "constant stencil": (lambda x, y, w, c: stencil(x.T, 2, "constant")[1, 10], [(5, 4)]),
    "periodic stencil": (lambda x, y, w, c: stencil(x, 2, "periodic")[10, 4:6], [(5, 6)]),
    "stencil around the end": (lambda x, y, w, c: stencil(x, 2, "periodic")[0, 5], [(24, 5)]),
}


def both_ways(name):
    expression, _ = CASES[name]
    arrays = (X, Y, W, CUBE)
    return expression(*map(dm.asarray, arrays)), expression(*arrays)


@pytest.mark.parametrize("name", CASES)
def test_a_slice_moves_through_each_kind_of_step(name):
    tensor, expected = both_ways(name)
    assert input_shapes(tensor) == CASES[name][1]
    assert_same(tensor.compute(), expected)


SPREADING = ["nearly all", "product", "einsum", "across a join", "split axis", "stencil around the end"]


@pytest.mark.parametrize("name", slow_unless(CASES, SPREADING))
def test_pushed_slices_run_as_planned_on_several_devices(place, name):
    place.check(*both_ways(name), spreads=name in SPREADING)


def test_a_stencil_cuts_its_coefficients_to_the_same_window():
    def update(u, k, row):
        return k[1, 0] * u[-1, 0] + row[0, -1] * u[0, 1]

    fields = (Y, X[0])
    boundary = ("periodic", "reflect")
    tensor = dm.stencil(update, X, 2, boundary, coefficients=fields)[:2, -3:]
    assert extents_of("stencil(2)", tensor) == [(6, 5, 2)]
    assert_same(tensor.compute(), by_numpy(update, X, 2, boundary, coefficients=fields)[:2, -3:])


@pytest.mark.slow
@pytest.mark.parametrize("boundary", ["fixed", "periodic", "constant", "reflect"])
def test_generated_kernels_give_the_cells_of_a_window(boundary):
    def average(u):
        return (u[-1, 0] + u[2, 0] + u[0, -1] + u[0, 1]) / 4

    grid = sample((1200, 1100))
    expected = by_numpy(average, grid, 30, boundary)
    for key in (np.s_[:400, -400:], np.s_[300:700, 500:900]):
        assert_same(dm.stencil(average, grid, 30, boundary)[key].compute(), expected[key])


def test_an_einsum_takes_the_path_that_suits_its_sliced_extents():
    a, b, c = dm.symbol((1000, 1000)), dm.symbol((1000, 1000)), dm.symbol((1000, 100))
    product = dm.einsum("ij,jk,kl->il", a, b, c)
    assert program_of(product).flops == 2 * 2e8
    assert program_of(product[0]).flops == 2 * (1e6 + 1e5)


def test_steps_that_promise_nothing_get_their_whole_operands():
    square = X[:18] + 20 * np.eye(18)
    x = dm.asarray(square)
    q, r = np.linalg.qr((x + 1)[:, :4])
    tensors = [dm.apply(np.cumsum, x * 2, shape=x.size, dtype=x.dtype)[5:9], (q @ r)[3], (x + 1)[dm.asarray(2)][:3]]
    expected = [np.cumsum(square * 2)[5:9], (square + 1)[3, :4], (square + 1)[2, :3]]
    ALONE.check(tensors, expected)
    assert extents_of("multiply", tensors[0]) == [(18, 18)]


# Deciding for the whole computation


def test_a_value_that_is_needed_whole_is_computed_once():
    x = dm.asarray(X)
    assert extents_of("ik,kj->ij", x @ W, (x @ W)[:5]) == [(24, 12, 18)]
    assert extents_of("exp", dm.exp(x)[0] / dm.exp(x).sum()) == [(24, 18)]


def test_overlapping_slices_share_their_bounding_box():
    y = dm.exp(dm.random((4000, 4000)))
    assert extents_of("exp", y[1:] - y[:-1]) == [(4000, 4000)]
    assert extents_of("exp", y[11:20] - y[10:19], y[15, ::2]) == [(10, 4000)]


def test_slices_far_apart_are_computed_apart():
    y = dm.exp(dm.random((40_000, 4000)))
    assert extents_of("exp", y[:10] - y[-10:]) == [(10, 4000)] * 2
    assert sorted(extents_of("exp", y[0], y[:, 0])) == [(1, 4000), (40_000, 1)]
    assert sum(rows for rows, _ in extents_of("exp", y[[3, 39_000, 7001, 20_000, 12_345]])) == 5


def test_a_loop_over_rows_does_not_repeat_the_steps_behind_them():
    x = dm.random((40_000, 4000))
    assert extents_of("exp", sum(dm.exp(x)[row] for row in range(300))) == [(300, 4000)]
    assert extents_of("exp", sum(dm.exp(x)[row] for row in range(0, 30_000, 100))) == [(300, 4000)]
    for _ in range(30):
        x = dm.exp(x)
    scattered = [x[row * row : row * row + 2] for row in range(200)]
    assert len(extents_of("exp", *scattered)) <= 30 + 512


def test_a_slice_stays_where_moving_it_would_copy_more_than_it_saves():
    x = dm.symbol((4000, 4000))
    assert extents_of("slice", x.sum(axis=1)[1:]) == [(3999,)]
    assert extents_of("slice", x.sum(axis=1)[:10]) == [(10, 4000)]
    assert extents_of("slice", (x @ dm.symbol((4000, 4000))).sum(axis=1)[:2000]) == [(2000, 4000)]


def test_a_program_that_fits_only_as_it_was_written_still_plans():
    x = dm.symbol((4000, 4000))
    tensor = (x @ dm.symbol((4000, 100)))[:2000]
    machine = dm.Machine(1, 1)
    assert labels_of(dm.plan(tensor, machine=machine))[-1] == "ik,kj->ij"
    assert labels_of(dm.plan(tensor, machine=machine, memory="140 MiB"))[-1] == "slice"


def test_a_chain_of_thousands_of_steps_needs_no_recursion():
    x = dm.asarray(X)
    for _ in range(2000):
        x = x + 1
    assert extents_of("add", x[2]) == [(1, 18)] * 2000


def test_a_program_without_slices_is_left_alone():
    values = [(dm.asarray(X) @ W + 1)._view.value]
    assert not list(Computation(values, {}).plainer_forms())


# Random programs

SLICES = st.builds(slice, st.none() | st.integers(-9, 9), st.none(), st.sampled_from([1, 1, 2, -1, 3, -2]))


def random_key(draw, shape):
    key = []
    for extent in shape:
        short = st.integers(0, extent).map(lambda start: slice(start, start + 2))
        position = st.integers(-extent, extent - 1) if extent else st.nothing()
        key.append(draw(short | position | SLICES | st.just(slice(None)) | st.slices(extent)))
    if shape and shape[0] and draw(st.integers(0, 5)) == 5:
        return (draw(st.lists(st.integers(0, shape[0] - 1), min_size=1, max_size=4)),)
    return tuple(key)


def index_step(draw, pool, tensor, array):
    key = random_key(draw, array.shape)
    return tensor[key], array[key]


@st.composite
def indexed_programs(draw, make_tensor=None):
    """Random programs that index along the way, and of whose results only slices are wanted."""
    steps = [*dict.fromkeys(STEPS), *[index_step] * 2]
    tensors, arrays = [], []
    for tensor, array in zip(*draw(programs(make_tensor=make_tensor, steps=steps)), strict=True):
        for _ in range(draw(st.sampled_from([1, 1, 2, 3]))):
            key = random_key(draw, array.shape)
            tensors.append(tensor[key])
            arrays.append(array[key])
    return tensors, arrays


def pushing_everything():
    """With no cost for steps or copies, even the slices of tiny tensors move, and each on its own."""
    return mock.patch.multiple(estimates, _COPY_COST=0, _STEP_COST=0)


@for_any(indexed_programs(), quick=50, slow=1000)
def test_random_slices_of_random_programs_give_numpys_values(program):
    tensors, arrays = program
    with pushing_everything():
        ALONE.check(tensors, arrays)
    ALONE.check(tensors, arrays)


@for_any(indexed_programs(), machines(), quick=5, slow=150)
def test_random_slices_run_as_planned_on_any_machine(program, machine):
    with pushing_everything():
        Place(machine=machine).check(*program, spreads=False, strategy="greedy")


@for_any(indexed_programs(make_tensor=lambda array: dm.asarray(array).persist()), quick=15, slow=300)
def test_random_slices_of_persisted_inputs_give_numpys_values(program):
    with pushing_everything():
        ALONE.check(*program)


# Sources

FIELD = sample((40, 64, 96))


def zarr_array(store, chunks=(4, 32, 96)):
    return zarr.create_array(store, data=FIELD, chunks=chunks)


def in_npy(path):
    np.save(path / "field.npy", np.asfortranarray(FIELD))
    return dm.load(path / "field.npy")


def in_hdf5(path, **options):
    return dm.asarray(h5py.File(path / "field.h5", "w", **options).create_dataset("t", data=FIELD, chunks=(3, 16, 16)))


SOURCES = {
    "array": lambda path: dm.asarray(FIELD),
    "function": lambda path: dm.from_function(FIELD.__getitem__, FIELD.shape, FIELD.dtype),
    "zarr": lambda path: dm.asarray(zarr_array(path / "field.zarr")),
    "zarr in memory": lambda path: dm.asarray(zarr_array({})),
    "npy": in_npy,
    "hdf5": in_hdf5,
    "hdf5 in memory": lambda path: in_hdf5(path, driver="core", backing_store=False),
    "dask.array": lambda path: dm.asarray(da.from_array(FIELD, chunks=(7, 30, 96)) + 0),
}


@pytest.mark.parametrize("kind", SOURCES)
@pytest.mark.parametrize("where", slow_unless(["alone", "cluster"], ["alone"]))
def test_each_kind_of_source_gives_only_the_box_that_is_needed(kind, where, tmp_path, request):
    place = ALONE if where == "alone" else request.getfixturevalue("cluster")
    t = SOURCES[kind](tmp_path)
    key = np.s_[5:30:7, 60:3:-2, 11:50]
    assert input_shapes((t - 1)[key]) == [(4, 29, 39)]
    place.check((t - 1)[key], (FIELD - 1)[key])


def test_a_slice_of_random_numbers_has_those_of_the_whole():
    whole = dm.random((50, 30), seed=3)
    part = (whole * 2)[7:40:3, ::-2]
    assert input_shapes(part) == [(11, 15)]
    np.testing.assert_array_equal(part.compute(), whole.compute()[7:40:3, ::-2] * 2)


def test_one_time_step_of_a_huge_zarr_array_reads_only_its_own_chunks(tmp_path, spy):
    store = zarr.create_array(tmp_path / "t.zarr", shape=(1_200_000, 64, 96), chunks=(4, 32, 96), dtype="float64")
    store[1000:1040] = FIELD
    t = dm.load(tmp_path / "t.zarr")
    decoded = spy(zarr_chunks, "_decode")
    assert t.nbytes > 50 * 2**30
    assert_same((t - 273.15)[1005].compute(), FIELD[5] - 273.15)
    assert sorted(os.path.relpath(path, tmp_path) for path, _ in decoded) == ["t.zarr/c/251/0/0", "t.zarr/c/251/1/0"]


def test_the_time_series_of_one_point_is_decoded_by_all_devices(tmp_path):
    store = zarr.create_array(tmp_path / "t.zarr", shape=(200, 2000, 2000), chunks=(1, 500, 500), dtype="float64")
    store[:3, 600, 700] = [1, 2, 3]
    plan = dm.plan((dm.load(tmp_path / "t.zarr") * 2)[:, 600, 700], into="client", machine=dm.Machine(2, 2))
    run = plan.run()
    assert sum(cost.storage_bytes for cost in schedule_of(plan).costs) == 200 * 500 * 500 * 8
    assert {task.device for task in tasks_of(plan) if isinstance(task.work, Load)} == {0, 1, 2, 3}
    assert_same(run.results[0], np.pad([2.0, 4.0, 6.0], (0, 197)))


def test_a_loop_over_time_steps_reuses_one_plan(tmp_path, spy):
    t = SOURCES["zarr"](tmp_path)
    compiler.plan_cache.clear()
    searches = spy(compiler, "best_schedule")
    for step in (0, 1, 6, 39):
        assert_same((t - step)[step].compute(), FIELD[step] - step)
    assert len(searches) == 1


def test_a_long_slice_of_a_file_streams_within_a_small_budget(tmp_path):
    t = dm.asarray(zarr_array(tmp_path / "t.zarr", chunks=(2, 16, 96)))
    ALONE.check((t * t)[3:].sum(axis=0), (FIELD * FIELD)[3:].sum(axis=0), memory=FIELD.nbytes // 4)


def test_a_lazy_dask_array_computes_only_the_chunks_that_are_needed():
    made = []

    def make(chunk, block_id=None):
        made.append(block_id)
        return chunk

    t = dm.asarray(da.from_array(X, chunks=6).map_blocks(make, meta=X[:0, :0]))
    assert_same((t + 1)[7, 13:].compute(), X[7, 13:] + 1)
    assert made == [(1, 2)]


def test_only_the_needed_rows_of_a_client_array_are_uploaded(cluster):
    run = cluster.check((dm.asarray(X) * 2)[::6], X[::6] * 2)
    assert run.client_bytes == 2 * X[::6].nbytes


def test_an_empty_slice_needs_no_device(cluster):
    run = cluster.check((dm.asarray(X) @ W)[:0], (X @ W)[:0], spreads=False)
    assert (run.devices_used, run.client_bytes) == (0, 0)


def test_a_remote_crop_has_memory_for_the_requests_that_its_misaligned_chunks_add():
    storage = Storage.chunked((10, 10), np.dtype(float), requests=32)
    assert storage.crop((range(13, 14), range(20, 60, 2))) == replace(storage, chunks=(1, 5))
    assert storage.crop((range(5, 15), range(20, 60, 3))).workspace == 4 * storage.workspace


# With the rest of the library


def test_slices_of_persisted_tensors_and_dask_arrays(cluster):
    x = dm.asarray(X).persist(**cluster.options)
    y = dm.asarray(cluster.client.persist(da.from_array(Y, chunks=5)))
    tensor = ((x + y) @ W)[3:7]
    plan, run = cluster.run([tensor])
    assert_same(run.results[0], ((X + Y) @ W)[3:7])
    assert max(step.extents for step in plan._summary.steps if step.label != "load") == (4, 18)


def test_a_slice_is_persisted_and_written(tmp_path, cluster):
    t = SOURCES["zarr"](tmp_path)
    kept = (t * 2)[9:11].persist(**cluster.options)
    (kept + t[:2])[1].to_zarr(tmp_path / "out.zarr", **cluster.options)
    assert_same(zarr.open(tmp_path / "out.zarr")[...], 2 * FIELD[10] + FIELD[1])


def test_a_tensor_that_is_laid_out_for_later_use_is_not_sliced():
    options = {"machine": dm.Machine(2, 2), "spread": True}
    x = dm.asarray(X)
    later = dm.concatenate([(x[2:] * 2) @ W, dm.asarray(Y) @ W])[:3]
    doubled, dropped = dm.persist((x * 1)[2:] * 2, Y, used_in=[later, ((x * 1)[2:] * 2)[0]], **options)
    assert_same(doubled.compute(), X[2:] * 2)
    assert_same(dropped.compute(), Y)


def test_one_result_of_a_loop_is_laid_out_for_a_slice_of_both():
    a, b = dm.fori_loop(0, 2, lambda i, state: (state[0] + (state[1] * 2)[:1], state[1] + 1), (X, Y))
    kept = a.persist(used_in=(a + b)[0], machine=dm.Machine(2, 1), spread=True)
    assert_same(kept.compute(), X + 4 * Y[:1] + 2)


def test_slices_move_within_and_behind_a_loop_but_not_through_its_state(place):
    def body(i, state):
        x, total = state
        return x + 1, total + (x @ W + Y @ dm.asarray(W))[2]

    x, total = dm.fori_loop(0, 3, body, ((dm.asarray(CUBE).reshape(48, 18) * 2)[:24], np.zeros(12)))
    first = CUBE.reshape(48, 18)[:24] * 2
    assert extents_of("ik,kj->ij", total) == [(1, 12, 18)] * 2
    place.check([x[0], total], [first[0] + 3, (3 * (first + 1 + Y) @ W)[2]])


def test_the_test_of_a_while_loop_may_be_a_slice():
    x = dm.while_loop(lambda x: (x @ W)[0, 0] < 50, lambda x: x + np.sign(W[:, 0]), X)
    expected = X
    while (expected @ W)[0, 0] < 50:
        expected = expected + np.sign(W[:, 0])
    assert_same(x.compute(), expected)


def test_slices_move_under_jit_also_when_arguments_are_placed_or_fed_back(place, runs):
    @dm.jit(**place.options)
    def step(state, x, w, unused):
        rows = dm.einsum("ij,jk,kl->il", dm.concatenate([x, unused]), w, w.T)[:2]
        return state + rows, (x + 1)[:0], dm.concatenate([x, unused])[:24]

    state = np.zeros((2, 18))
    x, w, unused = dm.persist(X, W, Y, **place.options)
    for _ in range(4):
        state, nothing, same = step(state, x, w, unused)
    program = runs[-1][1].executable.plan.program
    assert max(math.prod(each.op.extents) for each in program.steps) <= 2 * 18 * 12
    assert_same(state.compute(), 4 * (X @ W @ W.T)[:2])
    assert_same(nothing.compute(), X[:0])
    assert_same(same.compute(), X)


@pytest.mark.parametrize("kind", ["array", "function", "zarr"])
def test_jit_crops_the_arguments_of_each_call(kind, tmp_path, runs):
    @dm.jit
    def anomaly(t, offset):
        return (t - offset)[5:9:2]

    for offset, t in enumerate([SOURCES[kind](tmp_path), SOURCES[kind](tmp_path / "other")]):
        assert_same(anomaly(t, offset).compute(), FIELD[5:9:2] - offset)
        assert sorted(each.shape for each in runs[-2][1].arguments.inputs.values()) == [(), (2, 64, 96)]
    assert_same(anomaly(dm.asarray(-FIELD).persist(), 1).compute(), -FIELD[5:9:2] - 1)


@pytest.mark.parametrize("wrap", [np.asarray, lambda array: da.from_array(array, chunks=100, name=False)])
def test_recovery_finds_a_crop_again_for_as_long_as_the_user_keeps_the_array(wrap):
    array = wrap(np.arange(600.0 * 600).reshape(600, 600))
    snapshot = Snapshot.of(dm.asarray(array)._view.value.crop((range(1, 600), range(0, 600, 2))), most_bytes=0)
    gc.collect()
    assert_same(np.asarray(snapshot.source().array), np.asarray(array)[1:, ::2])
    del array
    gc.collect()
    with pytest.raises(Gone, match="no longer held"):
        snapshot.source()


def sliced_expressions(x, t):
    return (x @ W)[:5], (t - 1)[3], t[7:9]


def test_a_plan_that_release_0_2_0_saved_keeps_its_slices_where_they_were(tmp_path):
    tensors = sliced_expressions(dm.asarray(X), SOURCES["zarr"](tmp_path))
    plan = dm.Plan.from_json((GOLDEN / "plan-v2-slices.json").read_text(), *tensors)
    run = plan.run()
    assert labels_of(plan).count("slice") == 3
    assert_as_planned(plan, run)
    for actual, expected in zip(run.results, sliced_expressions(X, FIELD), strict=True):
        assert_same(actual, expected)


@pytest.mark.parametrize("on_symbols", [False, True])
def test_a_saved_plan_with_pushed_slices_runs_on_other_data(on_symbols, tmp_path):
    inputs = dm.asarray(X), SOURCES["zarr"](tmp_path)
    planned = [dm.symbol(each.shape) for each in inputs] if on_symbols else inputs
    text = dm.plan(*sliced_expressions(*planned), into="client", machine=dm.Machine(2, 2), spread=True).to_json()
    run = dm.Plan.from_json(text, *sliced_expressions(dm.asarray(Y), inputs[1])).run()
    for actual, expected in zip(run.results, sliced_expressions(Y, FIELD), strict=True):
        assert_same(actual, expected)
