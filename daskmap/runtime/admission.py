"""Lets the runs of several threads or clients take turns with the workers' memory."""

import time
from collections import Counter

from distributed import Client

from daskmap.program.box import volume
from daskmap.runtime.contact import ask
from daskmap.runtime.recovery import Arrangement
from daskmap.runtime.submission import Submission
from daskmap.runtime.survey import Survey
from daskmap.runtime.waiting import Interrupted

_TRIFLE = 64
"""A run that needs less than this part of a device's memory does not ask, which saves it a round trip."""


def admitted(client: Client, submission: Submission, planned: Arrangement) -> bool:
    """Waits until the runs under way leave room. False if what they left behind has shrunk the budget."""
    devices, work = planned.devices, planned.work
    capacity, need = devices.topology.device_memory, planned.peak_bytes - work.schedule.resident_bytes
    if need * _TRIFLE <= capacity:
        return True
    promised = Counter[str]()
    for position, tiles in zip(planned.wanted, planned.graph.results, strict=True):
        itemsize = work.whole.tensors[work.whole.results[position]].dtype.itemsize
        for box, copies in zip(tiles.layout.tiles(), tiles.tasks, strict=True):
            for task in copies:
                promised[devices.addresses[planned.graph.tasks[task].device]] += volume(box) * itemsize
    workers, pause = submission.vigil.workers, 0.01
    claim = {"workers": workers, "need": need, "promised": dict(promised), "capacity": capacity}
    while not (reply := ask(client, "admit", run=submission.run, client=client.id, **claim)):
        time.sleep(pause := min(2 * pause, 0.2))
    if not (survey := Survey.of(reply)).has_all(workers.values()):
        raise Interrupted
    return work.is_budget_given or planned.peak_bytes <= devices.updated(survey).room(planned.own)
