"""On real Dask workers, under Dask's default configuration."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import dask
import numpy as np
import pytest
import threadpoolctl
from arrays import assert_same, sample, seq
from boxes import ones
from clusters import task_names
from distributed import Client, get_task_stream
from places import Place, assert_as_planned
from plans import tasks_of

import daskmap as dm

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

    def reshaped(x):
        return [x.reshape(10, 6), x.T.reshape(10, 6)]

    tensor, array = dm.asarray(seq(3, 4, 5)) + 0, seq(3, 4, 5)
    cluster.client.run_on_scheduler(look_every, 0.002)
    try:
        for _ in range(5):
            cluster.check(reshaped(tensor), reshaped(array))
    finally:
        cluster.client.run_on_scheduler(look_every, 2)


def test_small_work_is_one_task_for_each_step_on_one_device(client):
    plan = dm.plan(dm.matmul(np.eye(64), seq(64, 64)), client=client)
    assert "kept on one device" in str(plan)
    assert plan.run().devices_used == 1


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


def dask_tasks_of(run, client):
    with get_task_stream(client) as stream:
        made = run()
    return made, {each["key"][0] for each in stream.data}


@pytest.mark.parametrize(("size", "is_one_task"), [(20, True), (600, False)], ids=["inline", "uploads would overstay"])
def test_a_measured_run_takes_the_path_of_compute_and_keeps_to_its_peak(client, size, is_one_task):
    def program(xp, a, b):
        return xp.outer(xp.matmul(a, b)[0], np.ones(6 * size)).T[::-1]

    arrays = sample((size, size)), sample((size, size), seed=1)
    tensor = program(dm, *arrays)
    _, names = dask_tasks_of(partial(tensor.compute, client=client), client)
    plan = dm.plan(tensor, into="client", client=client)
    run, measured_names = dask_tasks_of(plan.run, client)
    assert ("daskmap:small program" in names) == ("daskmap:small program" in measured_names) == is_one_task
    assert_same(run.results[0], program(np, *arrays))
    assert_as_planned(plan, run)
    assert run.peak_bytes >= run.results[0].nbytes


def test_threads_and_clients_share_a_cluster(client):
    def work(each, seed):
        a = sample((120, 120), seed=seed)
        kept = dm.matmul(a, a).persist(client=each, spread=True)
        assert_same((kept @ a).compute(spread=True), a @ a @ a)

    with (
        dask.config.set(scheduler="threads"),
        Client(client.scheduler.address, set_as_default=False) as other,
        ThreadPoolExecutor(4) as pool,
    ):
        assert len(list(pool.map(work, [client, other] * 4, range(8)))) == 8
        assert dask.config.get("scheduler") == "threads"


def test_dasks_own_scheduler_is_left_alone_during_a_run(client):
    seen = set()
    with dask.config.set(scheduler="threads"), ThreadPoolExecutor(1) as pool:
        run = pool.submit(dm.matmul(sample((90, 90)), sample((90, 90))).compute, client=client, spread=True)
        while not run.done():
            seen.add(dask.config.get("scheduler"))
            time.sleep(0.001)
    assert run.result().shape == (90, 90) and seen == {"threads"}
