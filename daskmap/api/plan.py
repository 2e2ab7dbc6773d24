"""Plans, and what running one gives."""

import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Unpack, cast

from daskmap.api.execution import Location, execute, start_draft, storing
from daskmap.api.machine import Machine
from daskmap.api.opened import Opened
from daskmap.api.options import Options, Setting, setting_for
from daskmap.api.planning import Job, Solution, solve
from daskmap.api.restoring import restored
from daskmap.api.tensor import Tensor, TensorLike, view_of
from daskmap.errors import DoesNotFit
from daskmap.io.destinations import Destination
from daskmap.io.opening import written_source_at
from daskmap.io.sparse import is_sparse
from daskmap.io.urls import redact
from daskmap.mapping.schedule import Schedule
from daskmap.program.program import Program
from daskmap.program.values import View, sources_of
from daskmap.report import text
from daskmap.report.summary import Summary, summarise
from daskmap.runtime.ledger import Measurement
from daskmap.words import counted, format_bytes, format_seconds

if TYPE_CHECKING:
    from daskmap.report.stored import StoredPlan

_PLACES = ("workers", "client")


@dataclass(frozen=True, repr=False)
class Run:
    """The results of a plan, and what the devices measured while they made them."""

    results: tuple[Any, ...]
    """Arrays on the client, resident Tensors, or a Tensor over the store that was written."""
    inter_node_bytes: int
    intra_node_bytes: int
    client_bytes: int
    peak_bytes: int
    """Of tiles and pieces on the fullest device. Buffers that live within one task are not seen."""
    seconds: float
    misplaced_tasks: int
    devices_used: int
    """How many ran a kernel."""
    _record: tuple[Schedule, Measurement] | None = field(default=None, compare=False)

    def _repr_html_(self) -> str | None:
        from daskmap.report.html.views import of_run

        title = f"Run on {counted(self.devices_used, 'device')}" if self.devices_used else "Run without kernels"
        return self._record and of_run(title, *self._record, self.seconds, self.client_bytes)

    def __repr__(self) -> str:
        return (
            f"<Run of {format_seconds(self.seconds)} on {counted(self.devices_used, 'device')}: "
            f"{format_bytes(self.inter_node_bytes)} between nodes, {format_bytes(self.intra_node_bytes)} within them>"
        )


class Plan:
    """What will run where, and what it is predicted to cost. Made by `plan` or `Plan.from_json`."""

    def __init__(
        self, summary: Summary, origin: "Solution | StoredPlan", into: str, given: Opened, options: Options
    ) -> None:
        self._summary, self._origin, self._into = summary, origin, into
        self._given, self._options = given, options
        self._views = given.views

    @property
    def inter_node_bytes(self) -> int:
        return self._summary.schedule.inter_node_bytes

    @property
    def intra_node_bytes(self) -> int:
        return self._summary.schedule.intra_node_bytes

    @property
    def client_bytes(self) -> int:
        return self._summary.schedule.client_bytes

    @property
    def peak_bytes(self) -> int:
        """On the fullest device, at its fullest step."""
        return self._summary.schedule.peak_bytes

    @property
    def seconds(self) -> float:
        """Predicted."""
        return self._summary.schedule.seconds

    @property
    def optimal(self) -> bool:
        """Whether it is proven that no other candidate mapping of these steps is predicted to be faster."""
        return self.gap == 0

    @property
    def gap(self) -> float:
        """No candidate mapping of these steps is predicted to take less than `seconds / (1 + gap)`."""
        return self._summary.schedule.gap

    @property
    def task_count(self) -> int:
        """Asking for it builds the task graph, which planning does not."""
        return self._origin.graph.task_count if isinstance(self._origin, Solution) else self._origin.task_count

    def __repr__(self) -> str:
        return text.table(self._summary)

    def _repr_html_(self) -> str:
        from daskmap.report.html.views import of_plan

        solution = self._origin if isinstance(self._origin, Solution) else None
        if solution is None and self._views:
            _, solution = _restore(cast("StoredPlan", self._origin), *_job_for(self._views, self._into, self._options))
        return of_plan(self._summary, solution.steps if solution else None, lambda: cast(Solution, solution).graph)

    def run(self) -> Run:
        """Run the plan and wait for it. If resident tiles or workers have changed since, it is made anew."""
        if not self._views:
            raise ValueError("this plan has no tensors to run on. Give them to Plan.from_json(text, *tensors).")
        start = time.perf_counter()
        job, setting = _job_for(self._views, self._into, self._options)
        if isinstance(self._origin, Solution):
            built, solution = solve(job, setting)
            program = built.program
        else:
            program, solution = _restore(self._origin, job, setting)
        if self._into in _PLACES:
            results, outcome = execute(self._views, program, solution, setting, measured=True)
        else:
            with start_draft(self._views, Destination.of(self._into), self._options, overwrite=False) as draft:
                target = partial(draft.target, axes=self._views[0].axes)
                _, outcome = execute([], program, solution, setting, measured=True, target=target)
            results = [View.of(written_source_at(self._into))]
        measured = outcome.measurement
        assert measured
        return Run(
            self._given.closed(results),
            measured.inter_node_bytes,
            measured.intra_node_bytes,
            outcome.client_bytes,
            measured.peak_bytes,
            time.perf_counter() - start,
            measured.misplaced_tasks,
            measured.devices_used,
            (solution.schedule, measured),
        )

    def to_json(self) -> str:
        """The decisions and predictions, with no data and no code."""
        from daskmap.report import stored

        fields = redact(self._into), self._origin.ways, self.task_count, self._summary, self._origin.is_fused
        return stored.dumps(stored.StoredPlan("daskmap-plan", stored.VERSION, *fields))

    @classmethod
    def from_json(cls, text: str | bytes, *tensors: TensorLike, client: Any = None) -> "Plan":
        """A plan that `to_json` wrote. Given tensors of the structure that it was made for, it can run too."""
        from daskmap.report import stored

        loaded = stored.loads(text)
        schedule, given = loaded.plan.schedule, Opened(tensors)
        options = Options(client=client, machine=Machine._of(schedule.topology), memory=schedule.memory)
        if not tensors:
            return cls(loaded.plan, loaded, loaded.into, given, options)
        _, solution = _restore(loaded, *_job_for(given.views, loaded.into, options))
        loaded = replace(loaded, task_count=solution.graph.task_count)
        return cls(summarise(solution.steps, solution.schedule), loaded, loaded.into, given, options)


def plan(*tensors: TensorLike, into: Location = "workers", **options: Unpack[Options]) -> Plan:
    """Map the tensors as one program, without running it. `into` is "workers", "client", or a Zarr path or URL."""
    if into not in _PLACES:
        # A bare word is more likely a slip than a path.
        if not (isinstance(into, os.PathLike) or (isinstance(into, str) and set(into) & {".", "/", os.sep})):
            raise ValueError(f"into must be 'workers', 'client' or a path such as 'result.zarr', not {into!r}")
        into = Destination.of(into).location
        tensors = tuple(Tensor(view_of(each)) if is_sparse(each) else each for each in tensors)
    if not tensors:
        raise TypeError("plan() needs at least one tensor")
    given = Opened(tensors)
    _, solution = solve(*_job_for(given.views, str(into), options))
    return Plan(summarise(solution.steps, solution.schedule), solution, str(into), given, options)


def _restore(stored: "StoredPlan", job: Job, setting: Setting) -> tuple[Program, Solution]:
    try:
        return restored(stored, job, setting)
    except DoesNotFit:
        # A plan made for local files, or by an earlier version, has left no room for remote requests in flight.
        # The stored budget still holds. This one decides only how many requests there are.
        one_request = replace(setting, request=replace(setting.request, memory=0))
        program, solution = restored(stored, job, one_request)
        return program, replace(solution, request=setting.request)


def _job_for(views: Sequence[View], into: str, options: Options) -> tuple[Job, Setting]:
    if into not in _PLACES:
        if len(views) != 1:
            raise ValueError(f"a plan into a path writes one tensor, and {len(views)} were given")
        return storing(views[0], Destination.of(into), options)
    values = [view.value for view in views]
    return Job(values), setting_for(options, sources_of(values), to_client=into == "client")
