"""On real Dask workers, under Dask's default configuration."""

import itertools
import os
import pickle
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import dask
import numpy as np
import pytest
import threadpoolctl
from arrays import assert_same, sample, seq
from boxes import ones
from distributed import Client, WorkerPlugin, get_task_stream
from distributed.comm.tcp import TCP
from distributed.protocol import Serialize
from places import Place, assert_as_planned

import daskmap as dm
from daskmap.runtime.cluster import dask_internals

A, B = sample((301, 211)), sample((211, 257))


def test_the_machine_is_read_from_the_client(client, client_1x3):
    machines = [dm.Machine.from_client(each) for each in (client, client_1x3)]
    assert [(machine.nodes, machine.devices_per_node) for machine in machines] == [(2, 2), (1, 3)]
    assert dm.Machine.from_client(client, device_memory="1 MiB").device_memory == 2**20


class CountArrays(WorkerPlugin):
    """Counts the bytes of the arrays that a worker writes to each address, at Dask's own sockets."""

    name = "count-arrays"

    def setup(self, worker):
        self.sent, self.write = Counter(), TCP.write

        def write(comm, message, *arguments, **options):
            for part in itertools.chain(*(each for each in message if isinstance(each, list))):
                if isinstance(part, bytes | Serialize):
                    array = pickle.loads(part) if isinstance(part, bytes) else part.data
                    self.sent[comm.peer_address] += array.nbytes
            return self.write(comm, message, *arguments, **options)

        TCP.write = write

    def teardown(self, worker):
        TCP.write = self.write


def test_dask_sees_one_task_a_device_and_its_sockets_carry_the_planned_bytes(client):
    """Invariants 1 and 2, seen without daskmap's meter, on a first and a second run."""
    a, b = dm.persist(A, B, client=client, spread=True)
    plan = dm.plan((a @ b) @ b.T, client=client, spread=True)
    addresses = sorted(client.nthreads(), key=client.run(lambda dask_worker: dask_worker.name).get)
    for _ in range(2):
        client.register_plugin(CountArrays())
        with get_task_stream(client) as stream:
            run = plan.run()
        counts = client.run(lambda dask_worker: dask_worker.plugins[CountArrays.name].sent)
        client.unregister_worker_plugin(CountArrays.name)
        moved = {True: 0, False: 0}
        for source, sent in counts.items():
            for target, nbytes in sent.items():
                moved[addresses.index(source) // 2 != addresses.index(target) // 2] += nbytes
        assert (moved[True], moved[False]) == (plan.inter_node_bytes, plan.intra_node_bytes)
        assert plan.inter_node_bytes > 0 < plan.intra_node_bytes
        assert sorted((record["key"][2], record["worker"]) for record in stream.data) == list(enumerate(addresses))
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


def test_small_work_stays_on_one_device(client):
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


def test_a_short_program_on_one_device_gives_all_its_results_or_names_the_step_that_failed(client):
    def program(x):
        gram = x.T @ x + np.eye(4)
        return np.linalg.solve(gram, x.T), np.linalg.eigh(gram)[0], gram, x

    x = sample((9, 4))
    kept = dm.persist(*program(dm.asarray(x)), client=client)
    for made in (dm.compute(*program(dm.asarray(x)), client=client), dm.compute(*kept)):
        for actual, expected in zip(made, program(x), strict=True):
            assert_same(actual, expected)
    with pytest.raises(np.linalg.LinAlgError, match=r"(?s)Singular.*raised in step 3 \(solve\)"):
        np.linalg.solve(0 * (dm.asarray(x.T) @ x), x.T).compute(client=client)


@pytest.mark.parametrize("size", [20, 600], ids=["sent in the task", "sent ahead"])
def test_uploads_are_freed_after_their_last_use(client, size):
    def program(xp, a, b):
        return xp.outer(xp.matmul(a, b)[0], np.ones(6 * size)).T[::-1]

    arrays = sample((size, size)), sample((size, size), seed=1)
    plan = dm.plan(program(dm, *arrays), into="client", client=client)
    run = plan.run()
    assert_same(run.results[0], program(np, *arrays))
    assert_as_planned(plan, run)
    assert run.peak_bytes >= run.results[0].nbytes


def test_runs_that_start_in_opposite_orders_on_two_workers_both_end(client):
    """Each worker is busy with other Dask work while both runs arrive, and prefers another of them."""
    a = dm.asarray(A).persist(client=client, spread=True)
    dm.wait(a)
    busy = [client.submit(time.sleep, 0.3, workers=[each], pure=False) for each in client.nthreads()]
    results = []
    for parity in (0, 1):
        with dask.annotate(priority=lambda key, parity=parity: -1 - (key[2] + parity) % 2):
            results.append(((a.T @ a) @ a.T + parity).persist(client=client, spread=True))
    for parity, result in enumerate(results):
        assert_same(result.compute(), A.T @ A @ A.T + parity)
    client.gather(busy)


def test_a_users_annotations_neither_move_nor_repeat_a_devices_task(cluster):
    with dask.annotate(retries=3, allow_other_workers=True, workers=min(cluster.client.nthreads())):
        cluster.check(dm.matmul(A, B), A @ B)
        with pytest.raises(np.linalg.LinAlgError):
            dm.linalg.inv(np.zeros((3, 3))).compute(**cluster.options)


def test_a_dask_that_lacks_what_daskmap_needs_is_refused_by_name(client, monkeypatch):
    monkeypatch.setitem(dask_internals._CLIENT, "submit", ("no_such_parameter",))
    with (
        Client(client.scheduler.address, set_as_default=False) as other,
        pytest.raises(dm.DaskmapError, match=r"the client has distributed 20.*`submit` is missing or has changed"),
    ):
        dm.exp(A).compute(client=other)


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
