"""Lets the runs of several threads or clients take turns with the workers' memory."""

import time
from collections import Counter

from distributed import Client

from daskmap.program.box import volume
from daskmap.runtime.cluster.recovery import Attempt
from daskmap.runtime.cluster.rpc import call_plugin
from daskmap.runtime.cluster.status import ClusterStatus
from daskmap.runtime.cluster.submission import Submission
from daskmap.runtime.cluster.waiting import Interrupted

_SMALL_RUN_DIVISOR = 64
"""A run that needs at most a device's memory divided by this reserves none, which can save it a round trip."""


def reserve_memory(client: Client, submission: Submission, attempt: Attempt, is_budget_given: bool) -> bool:
    """Wait until the runs under way leave enough memory. Return False if their results have shrunk the budget."""
    capacity = attempt.devices.topology.device_memory
    need = attempt.peak_bytes - attempt.plan.schedule.resident_bytes
    is_small = need * _SMALL_RUN_DIVISOR <= capacity
    if is_small and not submission.prepares_inputs:
        return True
    workers = submission.monitor.workers
    claim = {"need": 0, "promised": {}} if is_small else {"need": need, "promised": _result_bytes(attempt)}
    claim |= {"run": submission.run, "client": client.id, "addresses": list(workers), "capacity": capacity}
    pause = 0.01
    while not (reply := call_plugin(client, "admit", **claim)):
        pause = min(2 * pause, 0.2)
        time.sleep(pause)
    status = ClusterStatus.of(reply)
    if not status.has_all(workers.values()):
        raise Interrupted
    if is_small or is_budget_given:
        return True
    return attempt.peak_bytes <= attempt.devices.with_status(status).free_memory(attempt.run_bytes)


def _result_bytes(attempt: Attempt) -> dict[str, int]:
    """Return what the run will leave on each worker, by its address."""
    program = attempt.plan.program
    left = Counter[str]()
    for position, tiles in zip(attempt.wanted, attempt.graph.results, strict=True):
        itemsize = program.tensors[program.results[position]].dtype.itemsize
        for box, copies in zip(tiles.layout.tiles(), tiles.tasks, strict=True):
            for task in copies:
                left[attempt.devices.addresses[attempt.graph.tasks[task].device]] += volume(box) * itemsize
    return dict(left)
