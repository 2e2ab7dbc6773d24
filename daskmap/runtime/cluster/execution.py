"""Sees one run through to its end on a cluster, in as many attempts as lost workers make it take."""

import contextlib
import time
import traceback
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from distributed import Client, Future

from daskmap.compiler.executable import Arguments, CompiledPlan, Executable
from daskmap.errors import DoesNotFit, WorkerLost
from daskmap.io.tiles import TileHandles
from daskmap.lowering.graph import TaskGraph, TaskId
from daskmap.program.op import Array
from daskmap.program.program import TensorId
from daskmap.program.values import Source
from daskmap.runtime.backend import RunOptions
from daskmap.runtime.cluster.admission import reserve_memory
from daskmap.runtime.cluster.clocks import clock_offsets
from daskmap.runtime.cluster.discovery import discover
from daskmap.runtime.cluster.recovery import Attempt, ClusterState, RankToWorker, Written, replan
from daskmap.runtime.cluster.residents import find_results, locate
from daskmap.runtime.cluster.retries import (
    UNKNOWN_TASK,
    RetryPolicy,
    SuspiciousTask,
    planned_suspect,
    warn_of_lost_workers,
)
from daskmap.runtime.cluster.rpc import call_plugin, run_in_loop
from daskmap.runtime.cluster.status import WorkerStatus
from daskmap.runtime.cluster.submission import Submission
from daskmap.runtime.cluster.waiting import Interrupted, raise_any_error, wait_for_futures, wait_with_checks
from daskmap.runtime.cluster.workers.devices import Devices
from daskmap.runtime.progress import Progress
from daskmap.runtime.storage import Stores
from daskmap.runtime.trace import Measurement, measure

_REPLACEMENT_SECONDS = 30
"""How long a run that no longer fits waits for a new worker."""

Inputs = Mapping[TensorId, Source | TileHandles]
"""The tiles of each resident input, and the source of each other input."""
FindInputs = Callable[[], Inputs]
"""Gives the inputs for another attempt. Resident ones that have lost tiles are made again first."""


@dataclass(eq=False)
class ResultSlot:
    """Where a run leaves one result. The run refers to it weakly, so that dropping it frees the tiles."""

    tiling: TileHandles | None = None
    graph: TaskGraph | None = None
    """The graph whose tasks make the tiles."""

    @property
    def futures(self) -> list[Future[Any]]:
        if not self.tiling:
            return []
        return [future for copies in self.tiling.handles for future in copies]


class Execution:
    """One run of an Executable. It submits an attempt and waits. If workers are lost, it replans and tries again.

    It keeps no input, since a run may outlast the user's last reference to one.
    """

    def __init__(
        self,
        client: Client,
        executable: Executable,
        arguments: Arguments,
        options: RunOptions,
        rank_to_worker: RankToWorker,
        slots: Mapping[int, ResultSlot],
    ) -> None:
        """`slots` are by the position of their result. Tiles that they hold already are kept where they can be."""
        self.executable = executable
        self.rank_to_worker = rank_to_worker
        self.sent_bytes = 0
        self.measurement: Measurement | None = None
        self._client = client
        self._arguments = replace(arguments, inputs={})
        self._options = options
        self._slots = weakref.WeakValueDictionary(slots)
        self._stores = Stores(options)
        self._written = Written()
        self._retry_policy = RetryPolicy()
        self._kept: dict[TaskId, Future[Any]] = {}
        """The tiles that the attempt being submitted takes over, and that the next may if it fails."""
        self._submission: Submission | None = None

    def start(self, find_inputs: FindInputs, attempt: Attempt | None = None, inputs: Inputs | None = None) -> None:
        """Submit the run, and return once the client's data has been sent.

        Without a first `attempt` and its `inputs`, it plans to make whatever the slots lack.
        """
        with self._cancel_on(BaseException):
            self._submit_until_accepted(find_inputs, attempt, inputs)

    def finish(self, find_inputs: FindInputs, cancelled_by: type[BaseException] = BaseException) -> dict[Any, Array]:
        """Wait for the run, and return the tiles that go to the client, by their keys.

        An exception of another kind than `cancelled_by` leaves the run going.
        """
        with self._cancel_on(cancelled_by), Progress(self._options.progress) as progress:
            while (tiles := self._wait_or_salvage(progress)) is None:
                self._submit_until_accepted(find_inputs)
        if self._submission:
            self._submission.note_finished()
        self._close()
        return tiles

    def cancel(self) -> None:
        """Stop the run, and drop whatever it has made."""
        for slot in self._slots.values():
            slot.tiling = None
        self._withdraw()
        self._close()

    @property
    def _graph(self) -> TaskGraph:
        return self.executable.plan.graph

    @contextlib.contextmanager
    def _cancel_on(self, kind: type[BaseException]) -> Iterator[None]:
        try:
            yield
        except kind as error:
            self.cancel()
            traceback.clear_frames(error.__traceback__)  # Their variables would keep tiles alive.
            raise

    def _withdraw(self) -> None:
        if self._submission:
            self._submission.withdraw()
        self._submission = None

    def _close(self) -> None:
        self._kept = {}
        self._submission = None
        self._stores.clear()

    # Submitting

    def _submit_until_accepted(
        self, find_inputs: FindInputs, attempt: Attempt | None = None, inputs: Inputs | None = None
    ) -> None:
        """Submit the attempt, and plan another whenever workers or memory are lost before it is under way."""
        while True:
            try:
                if attempt is None or inputs is None:
                    inputs = find_inputs()
                    attempt = self._replan(inputs)
                if self._submit(attempt, inputs):
                    return
            except Interrupted:
                self._salvage()
            attempt = None

    def _submit(self, attempt: Attempt, inputs: Inputs) -> bool:
        """Submit an attempt. Return False if other runs have taken the memory that it counted on."""
        slots = dict(self._slots)
        given = {task: held.future for task, held in attempt.given.items()}
        if attempt.plan.graph is not self._graph:
            self._written.tasks.clear()
            self._stores.clear()
        if attempt.plan is not self.executable.plan:  # The Executable has its code, which a copy would make again.
            self.executable = replace(self.executable, plan=attempt.plan)
        self.rank_to_worker = attempt.rank_to_worker
        self._kept = {task: future for task, future in given.items() if task in self._graph.result_tasks}
        for slot in slots.values():
            slot.tiling = None
        sources = {tensor: each for tensor, each in inputs.items() if isinstance(each, Source)}
        arguments = replace(self._arguments, inputs=self._stores.add_to(sources, attempt.plan.streamed_program))
        code = self.executable.code_for(attempt.graph)
        submission = self._submission = Submission(self._client, attempt.devices, attempt.graph, code, arguments)
        if not reserve_memory(self._client, submission, attempt, self._options.is_budget_given):
            self._withdraw()
            return False

        to_client = attempt.plan.request.to_client
        result_tasks = {}
        wanted: set[TaskId] = set()
        for position, tiles in zip(attempt.wanted, attempt.graph.results, strict=True):
            # The client needs only one copy of each tile.
            result_tasks[position] = [copies[:1] if to_client else copies for copies in tiles.tasks]
            wanted.update(*result_tasks[position])
        futures = submission.submit(
            label=_label_of(attempt.plan),
            arguments=arguments,
            given=given,
            results=wanted,
            # What is left of a graph after a fault runs only once.
            options=self._options if attempt.graph is self._graph else replace(self._options, will_repeat=False),
            results_to_host=to_client,
            announces_tasks=self._retry_policy.has_seen_a_death,
        )
        for position, slot in slots.items():
            handles = tuple(tuple(futures[task] for task in copies) for copies in result_tasks[position])
            slot.tiling = TileHandles(self._graph.results[position].layout, handles)
            slot.graph = self._graph
        self.sent_bytes += submission.sent_bytes
        self._kept = {}
        return True

    # Waiting

    def _wait_or_salvage(self, progress: Progress) -> dict[Any, Array] | None:
        """Wait for the present attempt. If it breaks, keep what is left of it, and return None."""
        with contextlib.suppress(Interrupted):
            return self._wait(progress)
        self._salvage()
        return None

    def _wait(self, progress: Progress) -> dict[Any, Array]:
        submission = self._submission
        if not submission or submission.tasks is None:
            raise Interrupted
        tasks = submission.tasks
        monitor = submission.monitor
        to_gather = {future.key: future for future in submission.traces.values()}
        if self.executable.plan.request.to_client:
            to_gather |= {future.key: future for slot in self._slots.values() for future in slot.futures}

        async def finish() -> dict[Any, Any]:
            await wait_for_futures(tasks)
            futures = list(to_gather.values())
            return dict(zip(to_gather, await self._client.gather(futures), strict=True)) if futures else {}

        async def check() -> None:
            await raise_any_error(tasks)
            done = await monitor.tasks_done(submission.run)
            if done is not None:
                progress.show(done, monitor.tasks)
            elif any(future.status == "pending" for future in tasks):
                await monitor.check_workers()
            if any(future.status == "cancelled" for future in [*tasks, *to_gather.values()]):
                await raise_any_error(tasks)
                raise Interrupted

        progress.show(0, monitor.tasks)
        is_done = not to_gather and all(future.status == "finished" for future in tasks)
        values = {} if is_done else wait_with_checks(self._client, finish, check)
        if self._options.measured:
            traces = {device: values.pop(future.key) for device, future in submission.traces.items()}
            addresses = {device: submission.devices.addresses[device] for device in traces}
            offsets = run_in_loop(self._client, partial(clock_offsets, self._client, addresses))
            self.measurement = measure(traces, submission.graph, submission.devices.topology, offsets)
        return values

    # Recovering

    def _salvage(self) -> None:
        """Learn from the scheduler how far an interrupted attempt came. Raises if there should be no other attempt."""
        submission = self._submission
        if not submission:
            return
        written, death = call_plugin(self._client, "claim", run=submission.run)
        self._written.add(self.executable.plan, written, self._stores.outputs)
        self._submission = None
        suspects = self._suspects(submission, *death) if death else None
        self._retry_policy.add(suspects, submission.graph.task_count)

    def _suspects(
        self, submission: Submission, announced: Collection[TaskId], dask_tasks: Collection[Any]
    ) -> list[SuspiciousTask]:
        """Return the run's tasks that a dead worker may have run, with any that Dask ran for its lazy inputs."""
        chunks_written = len(self._written.chunks)
        suspects = [planned_suspect(self.executable.plan, number, chunks_written) for number in announced]
        if submission.tasks and not self._retry_policy.has_seen_a_death:
            suspects.append(UNKNOWN_TASK)
        for source in submission.left_to_dask:
            for key in dask_tasks:
                if key in source.graph:
                    suspects.append(SuspiciousTask(f"task of {source}, {key}", plan=None, key=key, role=key))
        return suspects

    def _replan(self, inputs: Inputs) -> Attempt:
        """Return an attempt on the workers now present. If it does not fit on them, wait a while for another."""
        deadline = time.monotonic() + _REPLACEMENT_SECONDS
        while True:
            devices = discover(self._client)
            lost = self._lost_workers(devices)
            warn_of_lost_workers(self._client, lost)
            state = self._cluster_state(devices, inputs)
            try:
                return replan(self.executable.plan, self.rank_to_worker, state, self._options.is_budget_given)
            except DoesNotFit as refusal:
                if not lost:
                    raise
                if time.monotonic() > deadline:
                    left = f"worker {lost[0].address} left, and none took its place in {_REPLACEMENT_SECONDS} s"
                    raise WorkerLost(f"{left}. The run does not fit on the rest: {refusal}") from None
            time.sleep(1)

    def _lost_workers(self, devices: Devices) -> list[WorkerStatus]:
        """Return the workers that had tasks in the last attempt, and are not among these devices."""
        if not self.rank_to_worker:
            return []
        busy = {self.rank_to_worker[task.device] for task in self._graph.tasks}
        return [worker for worker in busy if worker.id not in devices.ids]

    def _cluster_state(self, devices: Devices, inputs: Inputs) -> ClusterState:
        """Ask the scheduler where the resident inputs and the surviving results are."""
        residents = {tensor: each for tensor, each in inputs.items() if isinstance(each, TileHandles)}
        located = {tensor: locate(self._client, devices, tiles) for tensor, tiles in residents.items()}
        futures = self._kept | self._finished_tiles()
        wanted = sorted(self._slots)
        expected = [(future, self._graph.tasks[task].device) for task, future in futures.items()]
        found = find_results(self._client, devices, expected)
        kept = {task: held for task, held in zip(futures, found, strict=True) if held}
        return ClusterState(devices, located, kept, self._written, self._stores.outputs, wanted)

    def _finished_tiles(self) -> dict[TaskId, Future[Any]]:
        """Return the tiles of the results that the present graph has made, by their tasks."""
        finished = {}
        for position, slot in self._slots.items():
            if not slot.tiling or slot.graph is not self._graph:
                continue
            planned = self._graph.results[position]
            for tasks, futures in zip(planned.tasks, slot.tiling.handles, strict=True):
                for task, future in zip(tasks, futures, strict=False):
                    if future.status == "finished":
                        finished[task] = future
        return finished


def _label_of(plan: CompiledPlan) -> str:
    """Return the label of the step that is predicted to take longest, by which the dashboard shows the run."""
    steps = zip(plan.streamed_program.steps, plan.schedule.costs, strict=True)
    slowest = max(steps, key=lambda pair: pair[1].compute_seconds, default=None)
    return slowest[0].op.label if slowest else ""
