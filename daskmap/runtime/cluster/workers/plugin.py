"""daskmap's plugin in each worker. It keeps the mailboxes of the runs under way, and the connections to peers."""

import asyncio
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from dask.typing import Key
from distributed import Worker, WorkerPlugin

from daskmap.kernels.recycling import spare_blocks
from daskmap.lowering.graph import TaskId
from daskmap.program.op import Array
from daskmap.runtime.cluster import dask_internals
from daskmap.runtime.cluster.keys import run_of_task
from daskmap.runtime.cluster.workers.transport import Transport
from daskmap.runtime.mailbox import Mailbox

_REMEMBERED_RUNS = 4096
"""A message for one of so many runs that ended last is known to be late, and not early."""
_SPARE_SECONDS = 0.5
"""How long an idle worker keeps its spare memory for another run."""


class RunStopped(Exception):
    """The run cannot go on here, through no fault of its program."""


class DaskmapWorkerPlugin(WorkerPlugin):
    """All its methods run in the worker's event loop."""

    name = "daskmap"

    def setup(self, worker: Worker) -> None:
        self._worker = worker
        self._mailboxes: dict[str, Mailbox] = {}
        self._closed: OrderedDict[str, None] = OrderedDict()
        self._unreported: dict[str, dict[str, Any]] = {}
        self._idle_timer: asyncio.TimerHandle | None = None
        self.transport = Transport(worker, self.mailbox_of)
        dask_internals.add_handlers(worker, self.upload, self.close_run)

    def teardown(self, worker: Worker) -> None:
        for run in list(self._mailboxes):
            self.close_run(run)
        self.transport.close()

    def transition(self, key: Key, start: str, finish: str, **_: Any) -> None:
        run = run_of_task(key)
        if not run:
            return
        if finish == "executing":
            self.mailbox_of(run)
        elif finish in ("memory", "error", "cancelled", "released", "forgotten"):
            self.close_run(run)
            if report := self._unreported.pop(run, None):
                # Sent now, it shares a batch with Dask's own news of the task, and comes before that.
                dask_internals.report_to_scheduler(self._worker, "finished", run=run, **report)

    def mailbox_of(self, run: str) -> Mailbox | None:
        """Return a run's mailbox, or None if the run has ended here. The first message for it may precede its task."""
        if run not in self._mailboxes and run not in self._closed:
            self._mailboxes[run] = Mailbox()
        return self._mailboxes.get(run)

    def running_mailbox(self, run: str) -> Mailbox | None:
        """Return the mailbox of a task that has started, or None if its run has ended. Its own thread calls this."""
        return self._mailboxes.get(run)

    def upload(self, run: str, numbers: Sequence[TaskId], tiles: Sequence[Array]) -> None:
        """Take tiles that the client sends ahead of its run."""
        spare_blocks.set_limit(0)
        if mailbox := self.mailbox_of(run):
            for number, tile in zip(numbers, tiles, strict=True):
                mailbox.deliver(number, np.asarray(tile))

    def close_run(self, run: str) -> None:
        """Stop a run's task at its next instruction, and drop all that has come for it or will come."""
        self._closed[run] = None
        if len(self._closed) > _REMEMBERED_RUNS:
            self._closed.popitem(last=False)
        if mailbox := self._mailboxes.pop(run, None):
            mailbox.fail(RunStopped())
        if self._idle_timer:
            self._idle_timer.cancel()
        self._idle_timer = asyncio.get_running_loop().call_later(_SPARE_SECONDS, self._free_spare_memory)

    def _free_spare_memory(self) -> None:
        if not self._mailboxes:
            spare_blocks.set_limit(0)

    def keep(self, run: str, values: Mapping[Key, Any], tasks_done: int) -> None:
        """Hand what a task leaves to the worker, as plain data. The scheduler hears of it as the task ends."""
        if run in self._closed:
            dask_internals.report_to_scheduler(self._worker, "gave_up", run=run)
        else:
            sizes = dask_internals.store(self._worker, values)
            self._unreported[run] = {"sizes": list(sizes.items()), "tasks_done": tasks_done}
