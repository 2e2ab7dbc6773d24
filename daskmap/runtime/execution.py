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

from daskmap.errors import DoesNotFit, WorkerLost
from daskmap.io.tiles import Tiling
from daskmap.lowering.graph import Store, TaskGraph, TaskId, Token
from daskmap.program.op import Array
from daskmap.program.program import TensorId
from daskmap.program.values import Source
from daskmap.runtime.actions import Calls
from daskmap.runtime.admission import admitted
from daskmap.runtime.backend import Delivery, Work
from daskmap.runtime.contact import answer, call, tell
from daskmap.runtime.discovery import discover
from daskmap.runtime.faults import Strikes, Suspect, planned_suspect, warn_of
from daskmap.runtime.keys import run_of
from daskmap.runtime.ledger import Measurement
from daskmap.runtime.meter import Metering
from daskmap.runtime.progress import Progress
from daskmap.runtime.recovery import Arrangement, Seating, Situation, Written, rearranged
from daskmap.runtime.residents import find, locate
from daskmap.runtime.storage import Stores
from daskmap.runtime.submission import Submission
from daskmap.runtime.waiting import Interrupted, raise_any_error, settled, watched

_REPLACEMENT_SECONDS = 30
"""For which a run that no longer fits waits for a new worker."""

Inputs = Mapping[TensorId, Source | Tiling]
"""The tiles of each resident input, and the source of each other."""


@dataclass(eq=False)
class Slot:
    """Where a run leaves one result. The run refers to it weakly, so that dropping it frees the tiles."""

    tiling: Tiling | None = None
    graph: TaskGraph | None = None
    """Whose tasks make the tiles."""

    @property
    def futures(self) -> list[Future[Any]]:
        return [future for copies in self.tiling.handles for future in copies] if self.tiling else []


class Execution:
    def __init__(
        self,
        client: Client,
        work: Work,
        seating: Seating,
        delivery: Delivery,
        inputs: Callable[[], Inputs],
        slots: Mapping[int, Slot],
    ) -> None:
        """`slots` are by the position of their result. Tiles that they hold already are kept where they can be."""
        self.work, self.seating = replace(work, whole=replace(work.whole, sources={})), seating
        self.sent_bytes = 0
        self.measurement: Measurement | None = None
        self.inputs, self._client, self._delivery = inputs, client, delivery
        self._slots = weakref.WeakValueDictionary(slots)
        self._stores, self._written, self._strikes = Stores(delivery), Written(), Strikes()
        self._kept: dict[TaskId, Future[Any]] = {}
        self._loose_ends: list[Future[Any]] = []
        self._submission: Submission | None = None
        self._metering: Metering | None = None

    def start(self, planned: Arrangement | None = None, inputs: Inputs | None = None) -> None:
        """Returns once the client's data has been sent. Without a plan, it makes whatever the slots lack."""
        with self._ended_by(BaseException):
            self._submit_until_taken(planned, inputs)

    def finish(self, stopped_by: type[BaseException] = BaseException) -> dict[Any, Array]:
        """Gives the tiles by their keys, if they go to the client. Other exceptions leave the run going."""
        with self._ended_by(stopped_by), Progress(self._delivery.progress) as progress:
            while (tiles := self._wait_or_salvage(progress)) is None:
                self._submit_until_taken(None, None)
        self._close()
        return tiles

    def cancel(self) -> None:
        for slot in self._slots.values():
            slot.tiling = None
        self._close()

    @contextlib.contextmanager
    def _ended_by(self, kind: type[BaseException]) -> Iterator[None]:
        try:
            yield
        except kind as error:
            self.cancel()
            traceback.clear_frames(error.__traceback__)  # Their variables would keep tiles alive.
            raise

    def _close(self) -> None:
        self._kept, self._loose_ends = {}, []
        if self._submission:
            tell(self._client, "withdraw", run=self._submission.run)
        if self._metering:
            self._metering.close()
        self._submission = self._metering = None
        self._stores.clear()

    # Submitting

    def _submit_until_taken(self, planned: Arrangement | None, inputs: Inputs | None) -> None:
        while True:
            try:
                if not planned or inputs is None:
                    inputs = self.inputs()
                    planned = self._rearranged(inputs)
                if self._submit(planned, inputs):
                    return
            except Interrupted:
                self._salvage()
            planned = None

    def _rearranged(self, inputs: Inputs) -> Arrangement:
        deadline = time.monotonic() + _REPLACEMENT_SECONDS
        while True:
            devices = discover(self._client)
            busy = {self.seating[task.device] for task in self.work.graph.tasks} if self.seating else set()
            warn_of(self._client, lost := [worker for worker in busy if worker.id not in devices.ids])
            tiled = {tensor: each for tensor, each in inputs.items() if isinstance(each, Tiling)}
            located = {tensor: locate(self._client, devices, each) for tensor, each in tiled.items()}
            futures, wanted = self._kept | self._finished_tiles(), sorted(self._slots)
            found = find(self._client, devices, [(f, self._reader_of(task)) for task, f in futures.items()])
            kept = {task: held for task, held in zip(futures, found, strict=True) if held}
            try:
                now = Situation(devices, located, kept, self._written, self._stores.output, wanted)
                return rearranged(self.work, self.seating, now)
            except DoesNotFit as refusal:
                if not lost:
                    raise
                if time.monotonic() > deadline:
                    left = f"worker {lost[0].address} left, and none took its place in {_REPLACEMENT_SECONDS} s"
                    raise WorkerLost(f"{left}. The run does not fit on the rest: {refusal}") from None
            time.sleep(1)

    def _reader_of(self, number: TaskId) -> int:
        task = self.work.graph.tasks[number]
        return task.device if task.destination is None else task.destination

    def _finished_tiles(self) -> dict[TaskId, Future[Any]]:
        graph = self.work.graph
        return {
            task: future
            for position, slot in self._slots.items()
            if slot.tiling and slot.graph is graph
            for tasks, futures in zip(graph.results[position].tasks, slot.tiling.handles, strict=True)
            for task, future in zip(tasks, futures, strict=False)
            if future.status == "finished"
        }

    def _submit(self, planned: Arrangement, inputs: Inputs) -> bool:
        """False if other runs have taken the memory that the plan counted on."""
        client, graph, slots = self._client, planned.graph, dict(sorted(self._slots.items()))
        given = {task: held.future for task, held in planned.given.items()}
        if planned.work.graph is not self.work.graph:
            self._written.tasks.clear()
            self._stores.clear()
        self.work = replace(planned.work, whole=replace(planned.work.whole, sources={}))
        self.seating, self._kept = planned.seating, given
        for slot in slots.values():
            slot.tiling = None
        self._submission = submission = Submission(client, planned.devices, graph, given)
        if not admitted(client, submission, planned):
            tell(client, "withdraw", run=submission.run)
            return False

        sources = {tensor: each for tensor, each in inputs.items() if isinstance(each, Source)}
        program = replace(self.work.program, sources=sources)
        copies = slice(1 if self._delivery.to_client else None)
        results = {
            p: [each[copies] for each in tiles.tasks] for p, tiles in zip(planned.wanted, graph.results, strict=True)
        }
        wanted = dict.fromkeys(task for tiles in results.values() for each in tiles for task in each)
        places = self._stores.sources(program)
        given = given | submission.upload(places)
        if self._delivery.measured:
            self._metering = Metering(client, submission)
            self._metering.start()
        calls = Calls(program, places, self._delivery.tf32)
        futures = submission.submit(calls, given, wanted, self._delivery.to_client, planned.bundles)
        for position, slot in slots.items():
            handles = tuple(tuple(futures[task] for task in each) for each in results[position])
            slot.tiling, slot.graph = Tiling(self.work.graph.results[position].layout, handles), self.work.graph
        self.sent_bytes += submission.sent_bytes
        self._kept, self._loose_ends = {}, [futures[task] for task in graph.loose_ends]
        return True

    # Waiting

    def _wait_or_salvage(self, progress: Progress) -> dict[Any, Array] | None:
        with contextlib.suppress(Interrupted):
            return self._wait(progress)
        self._salvage()
        return None

    def _wait(self, progress: Progress) -> dict[Any, Array]:
        if not (submission := self._submission) or not submission.is_submitted:
            raise Interrupted
        results = list({future.key: future for slot in self._slots.values() for future in slot.futures}.values())
        futures = results + self._loose_ends

        async def check() -> None:
            await raise_any_error(futures)
            if (done := await submission.vigil.tasks_done(submission.run)) is not None:
                progress.show(done, submission.vigil.tasks)
            elif any(future.status in ("pending", "lost") for future in futures):
                await submission.vigil.workers_are_well()
            if any(future.status == "cancelled" for future in futures):
                raise Interrupted

        progress.show(0, submission.vigil.tasks)
        must_settle = self._metering or not self._delivery.to_client
        if must_settle and any(future.status != "finished" for future in futures):
            watched(self._client, partial(settled, futures), check)
        tiles = watched(self._client, partial(self._client.gather, results), check) if self._delivery.to_client else []
        if self._metering:
            self.measurement = self._metering.read()
        return {future.key: tile for future, tile in zip(results, tiles, strict=False)}

    def _salvage(self) -> None:
        if not (submission := self._submission):
            return
        survivors, written, running = call(self._client, partial(self._claim, submission.run))
        tasks = self.work.graph.tasks
        for future in survivors:
            number = future.key[2] if run_of(future.key) == submission.run else submission.given_keys.get(future.key)
            if number is not None and number < len(tasks) and not isinstance(tasks[number].work, Token | Store):
                self._kept[number] = future
        self._written.add(self.work.graph, written, self._stores.output)
        if self._metering:
            self._metering.close()
        self._submission, self._metering, self._loose_ends = None, None, []
        ours = [key[2] for key in running if run_of(key) == submission.run and key[2] < len(tasks)]
        suspects = [planned_suspect(self.work, number, len(self._written.chunks)) for number in ours]
        for source in submission.left_to_dask:
            suspects += [Suspect(f"task of {source}, {key}", None, key) for key in running if key in source.graph]
        self._strikes.add(suspects, submission.graph.task_count)

    async def _claim(self, run: str) -> tuple[list[Future[Any]], list[TaskId], list[Any]]:
        keys, written, running = await answer(self._client, "claim", run=run, client=self._client.id)
        return [Future(key, self._client, state="memory") for key in keys], written, running  # type: ignore[arg-type]
