"""The timeline of a measured run, whose workers each have a clock of their own."""

import contextlib
import functools
import time
import types

from arrays import sample

import daskmap as dm
from daskmap.runtime import trace

HOUR = 3600


def timeline_of_a_product(cluster):
    """Returns it with the times, by this process's clock, between which it ran."""
    plan = dm.plan(dm.matmul(sample((40, 30)), sample((30, 20))).sum(), **cluster.options)
    before = time.time()
    timeline = plan.run()._record[1].timeline
    after = time.time()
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


def test_clocks_that_agree_are_left_alone_whatever_dask_estimates(cluster):
    """Dask's estimate is off by up to half the round trip of the last heartbeat, which is long on a busy worker."""

    def misjudge(error, dask_worker):
        dask_worker.scheduler_delay = error

    with changed_on_workers(cluster.client, misjudge, functools.partial(misjudge, 0), [-HOUR, 0, HOUR, 2 * HOUR]):
        timeline, before, after = timeline_of_a_product(cluster)
    assert all(before <= busy.start <= busy.stop <= after for busy in timeline)


def test_clocks_that_disagree_are_brought_to_the_clients(cluster):
    def set_clock(error):
        """Only for daskmap. Dask's timers would stall if the whole process's clock were set back."""
        trace.time = types.SimpleNamespace(time=lambda: time.time() + error)

    def reset_clock():
        trace.time = time

    with changed_on_workers(cluster.client, set_clock, reset_clock, [-HOUR, 0, HOUR, 2 * HOUR]):
        timeline, before, after = timeline_of_a_product(cluster)
    round_trip = after - before  # At most.
    assert all(before - round_trip <= busy.start <= busy.stop <= after + round_trip for busy in timeline)
