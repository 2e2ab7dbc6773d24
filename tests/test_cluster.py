"""On real Dask workers, under Dask's default configuration."""

import os
import time

import dask
import dask.array as da
import numpy as np
import pytest
import threadpoolctl
from arrays import assert_same, sample, seq
from boxes import ones
from clusters import held, task_names
from distributed import Client, get_task_stream
from places import Place, assert_as_planned
from plans import tasks_of
from waiting import eventually

import daskmap as dm
from benchmarks.regimes import FREE

A, B = sample((301, 211)), sample((211, 257))


def test_the_machine_is_read_from_the_client(client, client_1x3):
    machines = [dm.Machine.from_client(each) for each in (client, client_1x3)]
    assert [(machine.nodes, machine.devices_per_node) for machine in machines] == [(2, 2), (1, 3)]
    assert dm.Machine.from_client(client, device_memory="1 MiB").device_memory == 2**20


def test_dasks_own_logs_agree_with_the_plan_on_first_and_second_runs(client):
    """Invariants 1 and 2, seen without daskmap's meter."""
    a, b = dm.persist(A, B, client=client, spread=True)
    plan = dm.plan((a @ b) @ b.T, client=client, spread=True)
    addresses = sorted(client.nthreads(), key=client.run(lambda dask_worker: dask_worker.name).get)
    for _ in range(2):
        client.run(lambda dask_worker: dask_worker.transfer_incoming_log.clear())
        with get_task_stream(client) as stream:
            run = plan.run()
            time.sleep(0.2)
        moved = {True: 0, False: 0}
        for address, log in client.run(lambda dask_worker: list(dask_worker.transfer_incoming_log)).items():
            for entry in log:
                crosses = addresses.index(address) // 2 != addresses.index(entry["who"]) // 2
                moved[crosses] += sum(size for key, size in entry["keys"].items() if "token" not in key[0])
        assert (moved[True], moved[False]) == (plan.inter_node_bytes, plan.intra_node_bytes)
        assert plan.inter_node_bytes > 0 < plan.intra_node_bytes
        assert len(stream.data) == plan.task_count
        for record in stream.data:
            assert record["worker"] == addresses[tasks_of(plan)[record["key"][2]].device]
        assert_as_planned(plan, run)
        assert_same(run.results[0].compute(), A @ B @ B.T)


@pytest.mark.slow
def test_bytes_are_as_planned_while_the_active_memory_manager_drops_copies(client):
    def slow_on_the_last_box(slices):
        time.sleep(5 * (slices[0].stop == 8))
        return ones(slices)

    shared = dm.asarray(seq(1, 50)).persist(client=client)
    tall = dm.from_function(slow_on_the_last_box, (8, 1), float)
    Place(client=client).check(dm.einsum("ij,jk->ik", tall, shared), np.ones((8, 1)) @ seq(1, 50))


def test_no_piece_travels_twice_however_often_dask_looks_for_copies_to_drop(cluster):
    def look_every(seconds, dask_scheduler):
        manager = dask_scheduler.extensions["amm"]
        manager.stop()
        manager.interval = seconds
        manager.start()

    tensor, array = dm.asarray(seq(3, 4, 5)) + 0, seq(3, 4, 5)
    cluster.client.run_on_scheduler(look_every, 0.002)
    try:
        for _ in range(5):
            cluster.check(
                [tensor.reshape(10, 6), tensor.T.reshape(10, 6)], [array.reshape(10, 6), array.T.reshape(10, 6)]
            )
    finally:
        cluster.client.run_on_scheduler(look_every, 2)


def test_used_in_leaves_nothing_to_gather(cluster):
    a, b = dm.asarray(A), dm.asarray(B)
    a, b = dm.persist(a, b, used_in=a @ b, **cluster.options)
    dm.wait(a, b)
    plan = dm.plan(a @ b, **cluster.options)
    assert (plan.inter_node_bytes, plan.intra_node_bytes, plan.client_bytes) == (0, 0, 0)
    assert cluster.check(a @ b, A @ B).devices_used == 4


def test_used_in_takes_computed_tensors_views_and_symbols(cluster):
    doubled = (dm.asarray(A) * 2).T
    kept = doubled.persist(used_in=[doubled.T @ dm.symbol(B.shape)], **cluster.options)
    cluster.check(kept.T @ B, 2 * A @ B)
    with pytest.raises(ValueError, match="used_in does not use tensor 0"):
        doubled.persist(used_in=dm.exp(B), **cluster.options)


def test_used_in_gives_up_copies_that_do_not_fit():
    machine = dm.Machine(2, 2, **FREE)
    a, b = dm.asarray(sample((64, 64))), dm.asarray(sample((64, 64), seed=1))
    options = {"machine": machine, "spread": True, "memory": 40_000}
    kept = dm.persist(a, b, used_in=a @ b, **options)
    assert (
        min(sum(map(len, each._view.value.tiling().handles)) / len(each._view.value.tiling().handles) for each in kept)
        == 1
    )
    Place(machine=machine).check(kept[0] @ kept[1], sample((64, 64)) @ sample((64, 64), seed=1), memory=40_000)


@pytest.mark.parametrize("chunks", [(301, 211), (100, 50), ((1, 0, 300), (200, 11))], ids=str)
@pytest.mark.parametrize("persisted", [False, True], ids=["lazy", "persisted"])
def test_dask_arrays_with_any_chunks(cluster, chunks, persisted):
    array = da.from_array(A, chunks=chunks) + 1
    run = cluster.check(dm.matmul(cluster.client.persist(array) if persisted else array, B), (A + 1) @ B)
    assert run.client_bytes == B.nbytes + 301 * 257 * 8


def test_to_dask_is_backed_by_the_tiles(cluster):
    array = dm.matmul(A, B).T[None].to_dask(**cluster.options)
    assert array.npartitions == 4
    assert_same(cluster.client.compute(array + 1).result(), (A @ B).T[None] + 1)
    assert_same(dm.sum(A).to_dask(**cluster.options).compute(scheduler=cluster.client)[()], A.sum())
    assert_same(dm.matmul(A, B).to_dask().compute(), A @ B)


def test_tiles_that_dask_has_moved_are_found_again(cluster):
    client = cluster.client
    kept = dm.asarray(A).persist(**cluster.options)
    plan = dm.plan(kept * 2, **cluster.options)
    assert plan.inter_node_bytes + plan.intra_node_bytes == 0
    (future,) = kept._view.value.tiling().handles[0]
    (home,) = client.who_has([future])[future.key]
    elsewhere = min(set(client.nthreads()) - {home})
    client.submit(len, future, workers=[elsewhere]).result()
    client.run_on_scheduler(
        lambda dask_scheduler, key: dask_scheduler.request_remove_replicas(home, [key], stimulus_id="test"),
        key=future.key,
    )
    eventually(lambda: list(client.who_has([future])[future.key]) == [elsewhere])
    run = cluster.check(kept * 2, A * 2)
    assert run.inter_node_bytes + run.intra_node_bytes > 0


def test_small_work_is_one_task_for_each_step_on_one_device(client):
    plan = dm.plan(dm.matmul(np.eye(64), seq(64, 64)), client=client)
    assert "kept on one device" in str(plan)
    assert plan.run().devices_used == 1


def test_dropping_tensors_frees_their_tiles(cluster):
    before = held(cluster.client)
    kept = dm.matmul(A, B).persist(**cluster.options)
    dm.wait(kept)
    eventually(lambda: len(held(cluster.client) - before) == 4)
    (kept + 1).compute(spread=True)
    del kept
    eventually(lambda: not held(cluster.client) - before)


def test_what_cannot_run_is_refused_before_any_task(client, client_1x3):
    with pytest.raises(ValueError, match="symbols are for plan"):
        dm.symbol((2, 2)).compute(client=client)
    with pytest.raises(ValueError, match="plan is for 3 nodes × 1 device, but the cluster has 2 nodes × 2"):
        dm.exp(A).compute(client=client, machine=dm.Machine(3, 1))
    with pytest.raises(ValueError, match="another cluster"):
        dm.asarray(A).persist(client=client).compute(client=client_1x3)
    with pytest.raises(dm.DoesNotFit, match="persist"):
        dm.from_function(np.zeros, (10**6, 10**6), float).compute(client=client)


def test_defaults_come_from_dask_config(client):
    with dask.config.set({"daskmap.spread": True}):
        assert dm.plan(dm.exp(seq(8)), client=client).run().devices_used == 4


@pytest.mark.slow
def test_workers_do_not_oversubscribe_blas(monkeypatch):
    def blas_threads(slices):
        threads = max(pool["num_threads"] for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "blas")
        return np.full(slices[0].stop - slices[0].start, threads)

    cores = len(os.sched_getaffinity(0))
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", str(cores))
    with (
        dask.config.set({"distributed.nanny.pre-spawn-environ.OPENBLAS_NUM_THREADS": cores}),
        Client(n_workers=2, threads_per_worker=4, host="127.0.0.1", dashboard_address="127.0.0.1:0") as client,
    ):
        assert set(dm.from_function(blas_threads, 2, int).compute(spread=True)) == {max(cores // 2, 1)}
        assert all(each[0] == cores for each in client.run(blas_threads, (slice(0, 1),)).values())


@pytest.mark.slow
def test_workers_that_are_threads_of_the_client_share_no_memory_with_it():
    with Client(processes=False, n_workers=2, dashboard_address="127.0.0.1:0"):
        array = np.ones((400, 400))
        kept = dm.asarray(array).persist()
        dm.wait(kept)
        array += 1
        kept.compute()[:] = 7
        assert_same(dm.matmul(kept, array).compute(spread=True), np.full((400, 400), 800.0))


@pytest.mark.parametrize("size", [60, 400], ids=["sent in the graph", "scattered"])
def test_persist_freezes_its_input_before_it_returns(place, size):
    buffer, kept = np.empty((size, size)), []
    for value in range(5):
        buffer[:] = value
        kept.append((dm.asarray(buffer) * 1).persist(**place.options))
    buffer[:] = -1
    assert [float(each.mean()) for each in kept] == [0, 1, 2, 3, 4]


def test_persist_freezes_what_a_function_returns_from_its_own_buffer():
    buffer = np.ones(4)
    kept = dm.persist(dm.from_function(lambda _: buffer, 4, float), dm.apply(lambda _: buffer, 0, shape=4, dtype=float))
    buffer[:] = 3
    assert [each.compute().tolist() for each in kept] == [[1] * 4] * 2


def test_used_in_sees_a_tensor_through_its_slices(cluster):
    x = dm.asarray(A)
    kept = x.persist(used_in=x[:9] @ x[:7].T, **cluster.options)
    cluster.check(kept[:9] @ kept[:7].T, A[:9] @ A[:7].T)


def test_fetching_resident_tiles_is_counted(cluster):
    kept = dm.asarray(A).persist(**cluster.options)
    assert cluster.check(kept, A, spreads=False).client_bytes == A.nbytes
    cluster.check([kept, kept + 1], [A, A + 1])
    assert dm.plan(kept).peak_bytes >= A.nbytes / 4


def test_cancelled_chunks_are_an_error_that_says_so(client):
    array = client.persist(da.ones(9, chunks=3) + 5)
    client.cancel(array)
    with pytest.raises(dm.DaskmapError, match="cancelled"):
        dm.sum(array).compute(client=client)


def test_a_short_program_on_one_device_is_one_task(client):
    def program(x):
        gram = x.T @ x + np.eye(4)
        return np.linalg.solve(gram, x.T), np.linalg.eigh(gram)[0], gram, x

    x = sample((9, 4))
    kept = dm.persist(*program(dm.asarray(x)), client=client)
    for made in (dm.compute(*program(dm.asarray(x)), client=client), dm.compute(*kept)):
        for actual, expected in zip(made, program(x), strict=True):
            assert_same(actual, expected)
    assert "daskmap:small program" in task_names(client)
    with pytest.raises(np.linalg.LinAlgError, match=r"(?s)Singular.*raised in step 3 \(solve\)"):
        np.linalg.solve(0 * (dm.asarray(x.T) @ x), x.T).compute(client=client)
