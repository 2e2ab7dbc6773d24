"""Batches of unequal products as steps of a program."""

import pickle

import dask.array as da
import numpy as np
import pytest
from arrays import assert_same, sample
from batch_cases import assert_all_same, operands
from hypothesis import given, settings
from hypothesis import strategies as st
from places import TILINGS, assert_as_planned
from plans import labels_of, schedule_of, tasks_of

import daskmap as dm
from daskmap.io.sources import ListSource
from daskmap.kernels.gemm_batch.matrices import ListedMatrices
from daskmap.lowering.graph import Compute

SIZES = np.random.default_rng(0).integers(0, 24, (60, 3)).tolist()


def check(place, ragged, expected, **options):
    return place.check(ragged.data, dm.Ragged.pack(expected).data, **options)


def kernels_of(plan):
    return [task for task in tasks_of(plan) if isinstance(task.work, Compute)]


def test_each_device_has_one_task_and_its_operands_go_straight_to_it(place):
    a, b, c, products = operands(SIZES, "complex128", (True, False))
    result = dm.gemm_batch(a, dm.Ragged.pack(b), c, alpha=2j, beta=-1, transpose_a=True)
    expected = [2j * product - addend for product, addend in zip(products, c, strict=True)]
    run = check(place, result, expected)
    assert run.inter_node_bytes == run.intra_node_bytes == 0
    assert len(kernels_of(dm.plan(result, **place.options))) == run.devices_used
    assert_all_same(result.compute(**place.options), expected)


def test_results_stay_resident_and_feed_the_next_batch(place):
    a, b, _, products = operands(SIZES)
    kept = dm.gemm_batch(a, b).persist(**place.options)
    dm.wait(kept)
    rectified = dm.Ragged(dm.maximum(kept.data, 0), kept.shapes)
    run = check(place, dm.gemm_batch(kept, rectified, transpose_b=True), [x @ x.clip(0).T for x in products])
    assert run.client_bytes == sum(8 * len(x) ** 2 for x in products)
    matrix, part, total = dm.compute(kept[7], kept[3:9], kept.data.sum(), **place.options)
    assert_all_same([matrix, *part], [products[7], *products[3:9]])
    assert total == sum(x.sum() for x in products)


@pytest.mark.slow
@settings(max_examples=40)
@given(
    st.lists(st.tuples(*[st.integers(0, 3) | st.integers(0, 40)] * 4), min_size=1, max_size=9),
    st.sampled_from(TILINGS),
    st.sampled_from(["two-level", "flat", "greedy"]),
)
def test_any_chain_of_batches_moves_its_planned_bytes_within_its_planned_memory(sizes, machine, strategy):
    a, b, c, products = operands([size[:3] for size in sizes])
    d = [sample((n, p)) for _, n, _, p in sizes]
    result = dm.gemm_batch(dm.gemm_batch(a, b, c, beta=2), d)
    plan = dm.plan(result, into="client", machine=dm.Machine(*machine), spread=True, strategy=strategy)
    run = plan.run()
    assert_all_same(run.results[0], [(x + 2 * y) @ z for x, y, z in zip(products, c, d, strict=True)])
    assert_as_planned(plan, run)
    assert run.peak_bytes <= plan.peak_bytes + 2 * 64  # Each result is aligned to a cache line.


def test_the_batch_is_cut_at_equal_work_over_nodes_and_then_devices():
    sides = np.sort(np.random.default_rng(0).integers(8, 400, 100_000))
    a = dm.Ragged(dm.symbol(int((sides**2).sum())), np.column_stack([sides, sides]))
    plan = dm.plan(result := dm.gemm_batch(a, a), machine=dm.Machine(4, 8), spread=True)
    tasks, ends = sorted(kernels_of(plan), key=lambda task: task.device), np.cumsum(sides**2)
    flops = np.array([(sides[(ends > t.work.box[0].start) & (ends <= t.work.box[0].stop)] ** 3).sum() for t in tasks])
    assert [task.device for task in tasks] == list(range(32)) and flops.max() < 1.05 * flops.mean()
    assert len(tasks[0].work.box[0]) > 2 * len(tasks[-1].work.box[0])
    assert plan.inter_node_bytes == plan.intra_node_bytes == 0

    whole = result.data._view.value.op.kernel
    assert len(pickle.dumps(whole.part(tasks[-1].work.box))) < len(pickle.dumps(whole)) / 50


def test_operands_placed_by_used_in_do_not_move(cluster):
    a, b, _, products = operands(sorted(SIZES))
    a, b = dm.Ragged.pack(a), dm.Ragged.pack(b)
    a, b = dm.persist(a, b, used_in=dm.gemm_batch(a, b), **cluster.options)
    run = check(cluster, dm.gemm_batch(a, b), products)
    assert run.inter_node_bytes == run.intra_node_bytes == 0


def test_a_batch_streams_from_files_within_a_budget_and_goes_to_zarr(tiling, tmp_path):
    a, b, _, products = operands([(4 + n % 5, 3, 200 + n) for n in range(120)])
    stored = []
    for name, ragged in zip("ab", map(dm.Ragged.pack, (a, b)), strict=True):
        np.save(tmp_path / name, ragged.data)
        stored.append(dm.Ragged(dm.load(tmp_path / f"{name}.npy"), ragged.shapes))
    result, plan = dm.gemm_batch(*stored), dm.plan(dm.gemm_batch(*stored), memory="300 kB", **tiling.options)
    assert schedule_of(plan).stored and plan.run().peak_bytes <= 300_000
    result.data.to_zarr(tmp_path / "c.zarr", **tiling.options)
    assert_all_same(dm.Ragged(dm.load(tmp_path / "c.zarr"), result.shapes).compute(), products)


def test_lists_may_hold_tensors_and_any_arrays(place):
    a, b, _, products = operands([(3, 4, 5), (1, 1, 1), (2, 6, 0), (7, 1, 3), (2, 2, 2)])
    lazy = [dm.asarray(a[0].T).T, dm.asarray(a[1][0, 0])[None, None], a[2], da.from_array(a[3]), a[4].astype("int8")]
    check(place, dm.gemm_batch(lazy, [x.tolist() if x.size else x for x in b]), products)


def test_arrays_of_three_axes_are_batches(tiling):
    a, b = sample((9, 3, 4)), sample((9, 5, 4))
    check(tiling, dm.gemm_batch(dm.asarray(a) + 1, b.transpose(0, 2, 1)), list((a + 1) @ b.mT))


def test_lists_are_read_afresh_and_the_plan_is_kept():
    a, b, _, products = operands(SIZES)
    result, machine = dm.gemm_batch(a, b), dm.Machine(2, 2)
    frozen = result.persist(machine=machine, spread=True)
    for each in a:
        each *= 2
    assert_all_same(result.compute(), [2 * x for x in products])
    assert_all_same(frozen.compute(), products)
    plans = [dm.plan(dm.gemm_batch(a, b, alpha=alpha), machine=machine, spread=True) for alpha in (2.0, 3.0)]
    assert plans[0]._compiled is plans[1]._compiled
    run = dm.Plan.from_json(plans[0].to_json(), result).run()
    assert_all_same(run.results[0].compute(), [2 * x for x in products])
    assert labels_of(plans[0])[-1] == "gemm_batch(60)"


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4)), min_size=1), st.slices(40))
def test_any_box_of_a_list_is_read(shapes, part):
    matrices = tuple(sample(shape, seed=n) for n, shape in enumerate(shapes))
    flat = np.concatenate(matrices, axis=None)
    axis = range(flat.size)[part.start : part.stop : abs(part.step or 1)]
    assert_same(
        ListSource(flat.shape, flat.dtype, None, ListedMatrices.of(matrices, "")).read((axis,)), flat[list(axis)]
    )


def test_results_that_cannot_fit_are_refused_with_advice_that_works(tmp_path):
    np.save(tmp_path / "a.npy", np.ones(600 * 1600))
    a = dm.Ragged(dm.load(tmp_path / "a.npy"), np.full((600, 2), 40))
    with pytest.raises(dm.DoesNotFit, match="Multiply it in slices"):
        dm.gemm_batch(a, a).data.to_zarr(tmp_path / "c.zarr", memory="8 MiB")
    dm.gemm_batch(a[:100], a[:100]).data.to_zarr(tmp_path / "c.zarr", memory="8 MiB")
    assert (dm.load(tmp_path / "c.zarr").compute() == 40).all()


@pytest.mark.parametrize("options", [{}, {"spread": False}], ids=["directly", "by a plan"])
@pytest.mark.parametrize("dtype", ["int16", "float32", "complex128"])
def test_a_lazy_batch_reads_its_lists_when_it_is_computed_and_can_be_copied(dtype, options):
    a, b, c, _ = operands([(3, 4, 5), (6, 0, 2), (2, 2, 0), (9, 8, 7)], dtype)
    lazy = dm.gemm_batch(a, b, c, alpha=2, beta=-1)
    before, copied = [2 * x @ y - z for x, y, z in zip(a, b, c, strict=True)], pickle.loads(pickle.dumps(lazy))
    a[0][...] = 0
    assert_all_same(lazy.compute(**options), [-c[0], *before[1:]])
    assert_all_same(copied.compute(**options), before)


def test_a_ragged_is_a_sequence_of_views():
    last = sample((5, 7))
    ragged = dm.Ragged.pack([[[1, 2]], np.empty((0, 3)), last])
    assert ragged.shapes.tolist() == [[1, 2], [0, 3], [5, 7]] and len(ragged[2:1]) == 0
    ragged[-1][0, 0] = 99
    assert ragged.data[2] == ragged[1:][1][0, 0] == 99 != last[0, 0]
