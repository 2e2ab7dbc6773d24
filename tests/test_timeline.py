"""The timeline of a measured run, whose workers each have a clock of their own."""

import contextlib
import functools
import os
import signal
import time
import types

import pytest
from arrays import assert_same, sample
from clusters import own_cluster
from places import assert_as_planned

import daskmap as dm
from daskmap.runtime import trace
from daskmap.runtime.cluster import clocks, execution

HOUR = 3600


@pytest.fixture
def plan(cluster):
    return dm.plan(dm.matmul(sample((40, 30)), sample((30, 20))).sum(), **cluster.options)


def run_for_timeline(plan):
    """Returns the timeline, and the times by this process's clock between which it ran."""
    before = time.time()
    run = plan.run()
    after = time.time()
    assert_as_planned(plan, run)
    assert run.devices_used > 1
    timeline = run._record[1].timeline
    assert {busy.activity for busy in timeline} == set(trace.Activity)
    return timeline, before, after


@contextlib.contextmanager
def changed_on_workers(client, change, restore, errors):
    try:
        for worker, error in zip(client.nthreads(), errors, strict=True):
            client.run(change, error, workers=[worker])
        yield
    finally:
        client.run(restore)


def test_clocks_that_agree_are_left_alone_whatever_dask_estimates(cluster, plan):
    """Dask's estimate is off by up to half the round trip of the last heartbeat, which is long on a busy worker."""

    def misjudge(error, dask_worker):
        dask_worker.scheduler_delay = error

    with changed_on_workers(cluster.client, misjudge, functools.partial(misjudge, 0), [-HOUR, 0, HOUR, 2 * HOUR]):
        timeline, before, after = run_for_timeline(plan)
    assert all(before <= busy.start <= busy.stop <= after for busy in timeline)


def test_clocks_that_disagree_are_brought_to_the_clients(cluster, plan, monkeypatch):
    monkeypatch.setattr(clocks, "_PATIENCE_SECONDS", 60)  # The host may be busy.

    def set_clock(error):
        """Only for daskmap. Dask's timers would stall if the whole process's clock were set back."""
        trace.time = types.SimpleNamespace(time=lambda: time.time() + error)

    def reset_clock():
        trace.time = time

    with changed_on_workers(cluster.client, set_clock, reset_clock, [-HOUR, 0, HOUR, 2 * HOUR]):
        timeline, before, after = run_for_timeline(plan)
    round_trip = after - before  # At most.
    assert all(before - round_trip <= busy.start <= busy.stop <= after + round_trip for busy in timeline)


@pytest.mark.slow
def test_a_worker_that_freezes_or_dies_after_the_run_costs_it_nothing(monkeypatch):
    a = sample((40, 40))
    signals = []

    def signal_then_ask(client, addresses):
        os.kill(victim, signals.pop())
        return clocks.clock_offsets(client, addresses)

    monkeypatch.setattr(execution, "clock_offsets", signal_then_ask)
    with own_cluster(1, 2) as client:
        plan = dm.plan(dm.matmul(a, a), client=client, spread=True, into="client")
        _, victim = client.run(os.getpid).popitem()
        for fault in (signal.SIGSTOP, signal.SIGKILL):
            signals.append(fault)
            run = plan.run()
            assert_same(run.results[0], a @ a)
            assert_as_planned(plan, run)
            assert run.devices_used == 2
            if fault == signal.SIGSTOP:
                os.kill(victim, signal.SIGCONT)
