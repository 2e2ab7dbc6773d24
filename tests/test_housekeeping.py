"""Dropped tensors and long loops leave nothing behind on the cluster."""

import gc
import weakref

import pytest
from arrays import assert_same, sample
from boxes import count, logged, ones
from clusters import held, own_cluster
from distributed import Client
from distributed.metrics import DelayedMetricsLedger
from waiting import eventually

import daskmap as dm
from daskmap.runtime.cluster.lineage import MAX_DEPTH

A, B = sample((301, 211)), sample((211, 257))


def tiles_on_workers(client):
    """By the workers' own account, which the scheduler's may lack some of."""
    return set().union(*client.run(lambda dask_worker: set(dask_worker.data)).values())


def test_dropping_tensors_frees_their_tiles(cluster):
    before = held(cluster.client)
    kept = dm.matmul(A, B).persist(**cluster.options)
    dm.wait(kept)
    eventually(lambda: len(held(cluster.client) - before) == 4)
    (kept + 1).compute(spread=True)
    del kept
    eventually(lambda: not held(cluster.client) - before)


def test_dropping_a_tensor_that_is_still_being_made_cancels_its_run(cluster, tmp_path):
    before = held(cluster.client)
    kept = dm.from_function(logged(tmp_path, 0.1), 400_000, float).sum().persist(memory=100_000, **cluster.options)
    eventually(lambda: count(tmp_path))
    del kept
    eventually(lambda: not any(cluster.client.processing().values()) and not held(cluster.client) - before)
    assert count(tmp_path) < 32


@pytest.mark.parametrize("memory", [None, 1_000_000], ids=["whole", "streamed"])
def test_no_cycle_keeps_a_dropped_tensor_alive(cluster, memory):
    gc.disable()
    try:
        x = dm.from_function(ones, 400_001, float)
        value = weakref.ref(dm.exp(x).sum().persist(memory=memory, **cluster.options)._view.value)
        assert value() is None
    finally:
        gc.enable()


@pytest.mark.slow
def test_messages_leave_no_record_on_their_workers():
    def longest_record():
        ledgers = [each for each in gc.get_objects() if type(each) is DelayedMetricsLedger]
        return max((len(ledger.metrics) for ledger in ledgers), default=0)

    with own_cluster(1, 2) as client:  # Its connections are opened by the first of these runs.
        kept = dm.asarray(sample((600, 600))).persist(client=client, spread=True)
        plan = dm.plan(kept + kept.T, client=client, spread=True)
        for _ in range(60):
            assert plan.run().intra_node_bytes
        assert max(client.run(longest_record).values()) < 30


def test_a_persist_loop_leaves_no_trail(cluster):
    def tasks():
        gc.collect()
        return cluster.client.run_on_scheduler(lambda dask_scheduler: set(dask_scheduler.tasks))

    def known_to_workers():
        return set().union(*cluster.client.run(lambda dask_worker: set(dask_worker.state.tasks)).values())

    def spans():
        on_scheduler = cluster.client.run_on_scheduler
        return on_scheduler(lambda dask_scheduler: len(dask_scheduler.extensions["spans"].root_spans))

    before, spans_before, x = tasks() | known_to_workers(), spans(), dm.asarray(A)
    for _ in range(MAX_DEPTH + 5):
        x = (x + 1).persist(**cluster.options)
    dm.wait(x)
    eventually(lambda: len(tasks() - before) == len(known_to_workers() - before) == 4)
    assert spans() <= spans_before + 1
    assert x._view.value.result.lineage.depth == 5
    assert_same(x.compute(), A + MAX_DEPTH + 5)


@pytest.mark.slow
def test_a_long_loop_leaves_few_task_groups_and_timings(cluster):
    def groups(dask_scheduler):
        spans = dask_scheduler.extensions["spans"].spans
        ours = [spans["daskmap"], spans[dask_scheduler.task_groups["daskmap:tile"].span_id]]
        records = [dask_scheduler.computations[-1].groups, *(span.groups for span in ours)]
        # An older Dask records a graph in only one of its spans.
        records += [span.metadata["collections"] for span in ours if span.metadata]
        return max(map(len, records))

    def timings():
        return cluster.client.run(lambda dask_worker: len(dask_worker.digests_total))

    before = timings()  # Other tests have used these workers.
    x = dm.asarray(A[:8, :8])
    for _ in range(300):
        x = (x.T + x / -2).persist(**cluster.options)
    dm.wait(x)
    assert cluster.client.run_on_scheduler(groups) < 150
    assert max(count - before[worker] for worker, count in timings().items()) < 300


def test_a_result_that_is_dropped_before_it_is_made_is_freed_and_the_other_stays(cluster, tmp_path):
    before = held(cluster.client)
    slow = dm.from_function(logged(tmp_path, 0.3), 4000, float)
    dropped, kept = dm.persist(slow + 1, slow * 3, **cluster.options)
    del dropped
    eventually(lambda: count(tmp_path) == 4 and not any(cluster.client.processing().values()))
    eventually(lambda: len(held(cluster.client) - before) == len(tiles_on_workers(cluster.client) - before) == 4)
    assert kept.sum().compute() == 12000


@pytest.mark.parametrize("direct", [True, False], ids=["direct", "through the scheduler"])
def test_a_client_that_leaves_in_mid_run_leaves_nothing(client, tmp_path, direct):
    before = tiles_on_workers(client)
    large = sample((400, 400))
    with Client(client.scheduler.address, set_as_default=False, direct_to_workers=direct) as other:
        assert_same(dm.matmul(large, large).compute(client=other, spread=True), large @ large)
        slow = dm.from_function(logged(tmp_path, 0.3), large.shape, float)
        kept = ((slow @ large).T @ large).persist(client=other, spread=True)  # noqa: F841
        eventually(lambda: count(tmp_path))
    eventually(
        lambda: not any(client.run(lambda dask_worker: dask_worker.plugins["daskmap"]._mailboxes.keys() - ()).values())
    )
    eventually(lambda: not any(client.run(lambda dask_worker: len(dask_worker.active_keys)).values()))
    eventually(lambda: tiles_on_workers(client) <= before)
