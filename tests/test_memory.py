"""The third invariant: workers stay within the plan's memory, as the operating system counts it."""

import contextlib
import gc
import os
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import dask.array as da
import numpy as np
import pytest
import zarr
from arrays import assert_same, sample
from clusters import has_spilled, own_cluster
from distributed import wait
from places import Place
from plans import plan_within
from sparse_cases import METHODS, scattered
from stencil_answers import by_numpy

import daskmap as dm
from benchmarks.programs import advised_budget

MIB = 1 << 20
UNPLANNED = 4 * MIB
"""What a worker's process may grow by beside the tiles: Dask's own state, and pages of BLAS's buffers."""
SMALL = {"memory_limit": "500 MB", "preload": ["import sys\nsys.modules.update(cupy=None, sparse=None, pandas=None)"]}
"""Where these are installed, dask.array imports them, which takes up to 200 MB of such a worker."""

on_linux = pytest.mark.skipif(not os.path.exists("/proc/self/clear_refs"), reason="reads Linux's high-water mark")


def kernel_figure(name):
    return int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10


def reset_high_water_mark():
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")
    return kernel_figure("VmRSS")


def wait_until_empty(client):
    while any(client.has_what().values()):
        gc.collect()
        time.sleep(0.05)
    time.sleep(0.2)


@contextlib.contextmanager
def process_growth(client):
    """Yields a list that gets the most by which each worker's process grew, at any instant."""
    wait_until_empty(client)
    before, grown = client.run(reset_high_water_mark), []
    yield grown
    grown += [peak - before[address] for address, peak in client.run(kernel_figure, "VmHWM").items()]


@contextlib.contextmanager
def undisturbed(client):
    """No worker is paused or restarted, and none spills."""
    workers = client.run(lambda dask_worker: dask_worker.id)
    yield
    assert client.run(lambda dask_worker: dask_worker.id) == workers
    events = [event for address in workers for _, event in client.get_events(address)]
    assert not [event for event in events if event.get("status") == "paused"]
    assert not has_spilled(client)


@pytest.fixture(scope="module")
def small():
    with own_cluster(2, 2, **SMALL) as client:
        client.run(lambda: (np.ones((2000, 2000)) @ np.ones((2000, 2000))).shape and zarr.ones(9)[...].shape)
        yield client


@pytest.fixture(scope="module")
def small_pair():
    with own_cluster(1, 2, **SMALL) as client:
        yield client


@pytest.fixture(scope="module")
def roomy():
    """Its workers have room for LLVM, and so use generated kernels."""
    with own_cluster(1, 2, **SMALL | {"memory_limit": "2 GB"}) as client:
        yield client


def assert_a_second_run_keeps_within_its_peak(plan, client):
    """The first loads LLVM and compiles. Returns the most by which a worker grew."""
    plan.run()
    with process_growth(client) as grown:
        plan.run()
    assert max(grown) <= plan.peak_bytes + UNPLANNED
    return max(grown)


def has_loaded_llvm(client):
    return any(client.run(lambda: "llvmlite" in sys.modules).values())


def pattern(slices):
    """Small whole numbers, made with no temporary as large as the result."""
    axes = np.ix_(*(np.arange(each.start, each.stop) % (3 + 2 * n) - 1.0 for n, each in enumerate(slices)))
    return sum(axes[1:], axes[0])


def mean_of_two(u):
    return (u[-1, 0] + u[0, 2]) / 2


def padded_windows(a, width):
    return np.lib.stride_tricks.sliding_window_view(np.pad(a, [(width // 2,) * 2, (0, 0)]), width, 0)


PROGRAMS = {
    "product": ([(2400, 2400)] * 2, lambda xp, a, b: a @ b.T),
    "chain": ([(1800, 1800)] * 2, lambda xp, a, b: (a @ b.T) @ (a + b)),
    "Gram": ([(16_000, 1000)], lambda xp, a: a.T @ a),
    "four-index": (
        [(56,) * 4, (56, 56)],
        lambda xp, e, c: xp.einsum("pqrs,pi,qj,rk,sl->ijkl", e, *[c] * 4, optimize=True),
    ),
    "moves": ([(3000, 3000)], lambda xp, a: xp.roll(a, 700, 0).T.reshape(1500, 6000) * 2),
    "stencil": ([(2400, 2400)], lambda xp, a: (dm.stencil if xp is dm else by_numpy)(mean_of_two, a, 6, "periodic")),
    "sliced product": ([(6000, 300)] * 2, lambda xp, a, b: (abs(a @ b.T) % 5 @ b).max(0)),
    "sum of products": ([(2000, 2000)] * 2, lambda xp, a, b: a @ b + 2 * (b @ b).T - a),
    "statistics": ([(4000, 3000)], lambda xp, a: xp.square(a - a.max(0)).sum(1)),
    "scan": ([(3000, 2000)], lambda xp, a: np.cumsum(a, 0).argmax(0)),
    "windows": ([(3000, 2000)], lambda xp, a: np.lib.stride_tricks.sliding_window_view(a, 11, 0).sum(-1)),
    "windows in a chain": ([(3000, 2000)], lambda xp, a: padded_windows(abs(a) % 5, 11).sum(-1).max(1)),
}


@pytest.mark.slow
@on_linux
@pytest.mark.parametrize("origin", ["function", "client"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_worker_processes_grow_by_no_more_than_the_plans_peak(small, name, origin):
    shapes, program = PROGRAMS[name]
    arrays = [pattern([slice(0, extent) for extent in shape]) for shape in shapes]
    made = (dm.from_function(pattern, a.shape, float) if origin == "function" else dm.asarray(a) for a in arrays)
    tensor, expected, options = program(dm, *made), program(np, *arrays), {"client": small, "spread": True}
    fastest = dm.plan(tensor, into="client", **options)
    tight, _ = plan_within(int(0.7 * fastest.peak_bytes), tensor, into="client", **options)
    for plan in (fastest, tight):
        with undisturbed(small), process_growth(small) as grown:
            run = plan.run()
        assert np.array_equal(run.results[0], expected)
        assert run.peak_bytes / 2 < max(grown) <= plan.peak_bytes + UNPLANNED
        assert run.peak_bytes <= plan.peak_bytes
    assert not has_loaded_llvm(small)


@pytest.mark.slow
@on_linux
@pytest.mark.parametrize("method", METHODS)
def test_a_chain_of_sparse_products_keeps_within_the_plans_peak(roomy, method):
    chain = dm.ttm(scattered((300, 400, 100), 1_000_000)[0], sample((100, 24)), 2, method=method)
    plan = dm.plan(dm.ttm(chain, sample((400, 8)), 1, method=method), into="client", client=roomy, spread=True)
    assert_a_second_run_keeps_within_its_peak(plan, roomy)


@pytest.mark.slow
@on_linux
@pytest.mark.parametrize("name", ["four-index", "sliced product", "sum of products", "statistics", "stencil"])
def test_generated_kernels_keep_within_the_plans_peak_too(roomy, name):
    shapes, program = PROGRAMS[name]
    tensor = program(dm, *(dm.from_function(pattern, shape, float) for shape in shapes))
    plan = dm.plan(tensor, into="client", client=roomy, spread=True)
    assert_a_second_run_keeps_within_its_peak(plan, roomy)
    assert has_loaded_llvm(roomy)


@pytest.mark.slow
def test_workers_with_no_room_for_llvm_multiply_batches_without_it(small_pair):
    place, stack = Place(client=small_pair), sample((4096, 3, 3), complex)
    place.check([dm.matmul(stack, stack), dm.gemm_batch(stack, stack).data], [stack @ stack, (stack @ stack).ravel()])
    assert not has_loaded_llvm(small_pair)


@pytest.mark.slow
@on_linux
def test_a_zarr_to_zarr_product_of_four_times_the_budget_stays_within_it(small, tmp_path):
    array, budget = pattern([slice(0, 4000)] * 2), 15 * MIB
    assert 2 * array.nbytes >= 4 * 4 * budget
    a, b = (dm.asarray(zarr.create_array(tmp_path / name, data=array, chunks=(400, 400))) for name in "ab")
    a.to_zarr(tmp_path / "warm", client=small, memory=budget)  # Zarr starts its threads.
    with undisturbed(small), process_growth(small) as grown:
        (a @ b).to_zarr(tmp_path / "c", client=small, memory=budget)
    assert max(grown) <= budget + UNPLANNED
    assert np.array_equal(zarr.open(tmp_path / "c")[...], array @ array)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("chunks", "workers"),
    [("lazy", 2), ("lazy", 4), ("persisted", 2), ("heaped on the first", 2), ("heaped on the last", 4)],
)
def test_a_product_of_thin_chunks_finishes_on_workers_of_500_mb(request, workers, chunks):
    """Left to itself, Dask now and then heaps persisted chunks on one worker."""
    client, rng = request.getfixturevalue("small" if workers == 4 else "small_pair"), da.random.default_rng(len(chunks))
    a, b = (rng.random((3000, 3000), chunks=(3000, 250)) for _ in range(2))
    probe = np.random.default_rng(0).standard_normal((3000, 4))
    expected = a.compute(scheduler="sync") @ (b.compute(scheduler="sync") @ probe)
    wait_until_empty(client)
    with undisturbed(client), client.as_current():
        if chunks != "lazy":
            first, *_, last = sorted(client.nthreads())
            heap = {"persisted": None, "heaped on the first": first, "heaped on the last": last}[chunks]
            a, b = client.persist([a, b], workers=heap)
            wait([a, b])
        assert_same(dm.matmul(a, b).compute(client=client) @ probe, expected)


@pytest.mark.slow
def test_chunks_heaped_on_one_worker_are_named_if_they_are_why_a_program_does_not_fit(cluster):
    a = da.ones((400, 400), chunks=(400, 50))
    with cluster.client.as_current():
        wait(heaped := cluster.client.persist(a, workers=[min(cluster.client.nthreads())]))
    with pytest.raises(dm.DoesNotFit, match=r"one device holds 1.22 MiB .* 312 KiB.*spread=True"):
        (dm.asarray(heaped) + 1).compute(memory="1.4 MiB", **cluster.options)
    (even,) = dm.persist(a, **cluster.options)
    cluster.check(even + 1, np.full((400, 400), 2.0), memory="1.4 MiB")


@pytest.mark.slow
def test_a_result_made_in_rounds_takes_its_memory_once(cluster):
    share = 600 * 600 * 8 // 4
    wide = dm.persist(sample((600, 600)), **cluster.options)[0]
    plan = dm.plan(wide @ wide, memory=int(2.6 * share), **cluster.options)
    assert "rounds" in str(plan)
    (kept,) = plan.run().results
    cluster.check(kept.T + 1, (sample((600, 600)) @ sample((600, 600))).T + 1)


@pytest.mark.slow
def test_the_default_budget_leaves_room_for_other_data(small):
    wait_until_empty(small)
    capacity = dm.Machine.from_client(small).device_memory
    assert 500e6 / 4 < capacity < 500e6 / 2
    a = dm.from_function(pattern, (3000, 3000), float)
    alone = dm.plan(a @ a, client=small, spread=True).peak_bytes
    others = [
        small.submit(np.ones, (capacity - 3 * alone // 4) // 8, workers=[w], pure=False) for w in small.nthreads()
    ]
    with small.as_current():
        wait(others)
    plan = dm.plan(a @ a, client=small, spread=True)
    assert plan.peak_bytes <= 3 * alone // 4
    with undisturbed(small):
        assert plan.run().peak_bytes <= plan.peak_bytes
    with pytest.raises(dm.DoesNotFit, match="Other data takes"):
        (dm.from_function(pattern, (4, 4 * alone // 5 // 8000, 1000), float) + 1).persist(client=small)


@pytest.mark.slow
def test_what_cannot_fit_is_refused_before_any_task_with_the_culprit_and_a_remedy(cluster, tmp_path):
    def noted(slices):
        (tmp_path / "ran").touch()
        return pattern(slices)

    big = dm.asarray(sample((400, 400)), name="big")
    tensor = (big @ dm.from_function(noted, (400, 2), float)).sum()
    with pytest.raises(dm.DoesNotFit, match=r"big \(400 × 400 float64\) takes.*Read it from Zarr") as refusal:
        tensor.compute(memory="100 KiB", **cluster.options)
    assert not (tmp_path / "ran").exists()
    enough = advised_budget(refusal.value)
    cluster.check(tensor, (sample((400, 400)) @ pattern([slice(0, 400), slice(0, 2)])).sum(), memory=enough)


@pytest.mark.slow
def test_runs_that_do_not_fit_together_take_turns():
    def work(value):
        x = dm.from_function(lambda slices: np.full([s.stop - s.start for s in slices], value), (2400, 2400), float)
        return (x @ (x + 1)).mean().compute(client=client, spread=True)

    with own_cluster(1, 2, memory_limit="500 MB") as client, ThreadPoolExecutor(4) as pool:
        workers = client.run(os.getpid)
        assert list(pool.map(work, [1.0, 2.0, 3.0, 4.0])) == [2400 * v * (v + 1) for v in (1, 2, 3, 4)]
        assert client.run(os.getpid) == workers
        assert not has_spilled(client)
