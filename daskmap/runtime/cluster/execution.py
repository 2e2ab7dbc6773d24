"""Sees one run through to its end on a cluster, in as many attempts as lost workers make it take."""

import contextlib
import time
import traceback
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from distributed import Client, Future

from daskmap.compiler.executable import Arguments, Executable
from daskmap.errors import DoesNotFit, WorkerLost
from daskmap.io.tiles import TileHandles
from daskmap.lowering.graph import Store, TaskGraph, TaskId, Token
from daskmap.program.op import Array
from daskmap.program.program import TensorId
from daskmap.program.values import Source
from daskmap.runtime.backend import RunOptions
from daskmap.runtime.cluster.discovery import discover
from daskmap.runtime.cluster.keys import run_of
from daskmap.runtime.cluster.recovery import Attempt, ClusterState, RankToWorker, Written, replan
from daskmap.runtime.cluster.residents import find_results, locate
from daskmap.runtime.cluster.retries import RetryPolicy, SuspiciousTask, planned_suspect, warn_of_lost_workers
from daskmap.runtime.cluster.rpc import call_plugin_async, notify_plugin, run_in_loop
from daskmap.runtime.cluster.status import WorkerStatus
from daskmap.runtime.cluster.submit.admission import reserve_memory
from daskmap.runtime.cluster.submit.profiler import Profiler
from daskmap.runtime.cluster.submit.submission import Submission
from daskmap.runtime.cluster.waiting import Interrupted, raise_any_error, wait_for_futures, wait_with_checks
from daskmap.runtime.cluster.workers.devices import Devices
from daskmap.runtime.interpreter import Binder
from daskmap.runtime.progress import Progress
from daskmap.runtime.storage import Stores
from daskmap.runtime.trace import Measurement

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
        """The results of tasks that the next attempt may use."""
        self._sinks: list[Future[Any]] = []
        self._submission: Submission | None = None
        self._profiler: Profiler | None = None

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
        self._close()
        return tiles

    def cancel(self) -> None:
        """Stop the run, and drop whatever it has made."""
        for slot in self._slots.values():
            slot.tiling = None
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

    def _close(self) -> None:
        self._kept = {}
        if self._submission:
            notify_plugin(self._client, "withdraw", run=self._submission.run)
        self._forget_submission()
        self._stores.clear()

    def _forget_submission(self) -> None:
        self._sinks = []
        if self._profiler:
            self._profiler.close()
        self._submission = None
        self._profiler = None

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
        self.executable = replace(self.executable, plan=attempt.plan)
        self.rank_to_worker = attempt.rank_to_worker
        self._kept = given
        for slot in slots.values():
            slot.tiling = None
        submission = self._submission = Submission(self._client, attempt.devices, attempt.graph, given)
        if not reserve_memory(self._client, submission, attempt, self._options.is_budget_given):
            notify_plugin(self._client, "withdraw", run=submission.run)
            return False

        sources = {tensor: each for tensor, each in inputs.items() if isinstance(each, Source)}
        sources = self._stores.add_to(sources, attempt.plan.streamed_program)
        given = given | submission.upload(sources)
        if self._options.measured:
            self._profiler = Profiler(self._client, submission)
            self._profiler.start()

        to_client = attempt.plan.request.to_client
        result_tasks = {}
        wanted: dict[TaskId, None] = {}
        for position, tiles in zip(attempt.wanted, attempt.graph.results, strict=True):
            # The client needs only one copy of each tile.
            result_tasks[position] = [copies[:1] if to_client else copies for copies in tiles.tasks]
            wanted |= dict.fromkeys(task for copies in result_tasks[position] for task in copies)
        arguments = replace(self._arguments, inputs=sources)
        binder = Binder(self.executable, arguments, self._options.tf32)
        futures = submission.submit(binder, given, wanted, to_client, attempt.bundles)
        for position, slot in slots.items():
            handles = tuple(tuple(futures[task] for task in copies) for copies in result_tasks[position])
            slot.tiling = TileHandles(self._graph.results[position].layout, handles)
            slot.graph = self._graph
        self.sent_bytes += submission.sent_bytes
        self._kept = {}
        self._sinks = [futures[task] for task in attempt.graph.sinks]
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
        if not submission or not submission.is_submitted:
            raise Interrupted
        by_key = {future.key: future for slot in self._slots.values() for future in slot.futures}
        results = list(by_key.values())
        futures = results + self._sinks
        monitor = submission.monitor

        async def check() -> None:
            await raise_any_error(futures)
            done = await monitor.tasks_done(submission.run)
            if done is not None:
                progress.show(done, monitor.tasks)
            elif any(future.status in ("pending", "lost") for future in futures):
                await monitor.check_workers()
            if any(future.status == "cancelled" for future in futures):
                raise Interrupted

        progress.show(0, monitor.tasks)
        to_client = self.executable.plan.request.to_client
        waits_for_all = self._profiler or not to_client
        if waits_for_all and any(future.status != "finished" for future in futures):
            wait_with_checks(self._client, partial(wait_for_futures, futures), check)
        tiles = []
        if to_client:
            tiles = wait_with_checks(self._client, partial(self._client.gather, results), check)
        if self._profiler:
            self.measurement = self._profiler.read()
        return {future.key: tile for future, tile in zip(results, tiles, strict=False)}

    # Recovering

    def _salvage(self) -> None:
        """Claim what is left of a broken attempt from the scheduler. Raises if there should be no other attempt."""
        submission = self._submission
        if not submission:
            return
        survivors, written, running = run_in_loop(self._client, partial(self._claim, submission.run))
        tasks = self._graph.tasks
        for future in survivors:
            key = future.key
            number = key[2] if run_of(key) == submission.run else submission.given_keys.get(key)
            if number is None or number >= len(tasks):
                continue
            if not isinstance(tasks[number].work, Token | Store):
                self._kept[number] = future
        self._written.add(self._graph, written, self._stores.output)
        self._forget_submission()
        self._retry_policy.add(self._suspects(submission, running), submission.graph.task_count)

    def _suspects(self, submission: Submission, running: list[Any]) -> list[SuspiciousTask]:
        """Return the run's tasks among those that a dead worker had, with any that Dask ran for its lazy inputs."""
        chunks_written = len(self._written.chunks)
        suspects = []
        for key in running:
            if run_of(key) == submission.run and key[2] < len(self._graph.tasks):
                suspects.append(planned_suspect(self.executable.plan, key[2], chunks_written))
        for source in submission.left_to_dask:
            for key in running:
                if key in source.graph:
                    suspects.append(SuspiciousTask(f"task of {source}, {key}", plan=None, key=key, role=key))
        return suspects

    async def _claim(self, run: str) -> tuple[list[Future[Any]], list[TaskId], list[Any]]:
        keys, written, running = await call_plugin_async(self._client, "claim", run=run, client=self._client.id)
        return [Future(key, self._client, state="memory") for key in keys], written, running  # type: ignore[arg-type]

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
        expected = [(future, self._reader_of(task)) for task, future in futures.items()]
        found = find_results(self._client, devices, expected)
        kept = {task: held for task, held in zip(futures, found, strict=True) if held}
        return ClusterState(devices, located, kept, self._written, self._stores.output, wanted)

    def _reader_of(self, number: TaskId) -> int:
        task = self._graph.tasks[number]
        return task.device if task.destination is None else task.destination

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
