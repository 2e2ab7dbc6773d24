"""Plans, and what running one gives."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Unpack

from daskmap.api.execution import execute
from daskmap.api.machine import Machine
from daskmap.api.options import Options, Setting, setting_for
from daskmap.api.planning import Job, Solution, build, solve
from daskmap.api.tensor import Tensor, TensorLike, view_of
from daskmap.mapping.planner import restate
from daskmap.program.program import Program
from daskmap.program.values import View, sources_of
from daskmap.report import text
from daskmap.report.summary import Summary, summarise
from daskmap.runtime.backend import Delivery
from daskmap.topology import format_bytes

if TYPE_CHECKING:
    from daskmap.report.stored import StoredPlan


@dataclass(frozen=True, repr=False)
class Run:
    """The results of a plan, and what the devices measured while they made them."""

    results: tuple[Any, ...]
    inter_node_bytes: int
    intra_node_bytes: int
    client_bytes: int
    peak_bytes: int
    """Of tiles and pieces on the fullest device. Buffers that live within one task are not seen."""
    seconds: float
    misplaced_tasks: int
    devices_used: int
    """How many ran a kernel."""

    def __repr__(self) -> str:
        return (
            f"<Run of {text.format_seconds(self.seconds)} on {self.devices_used} devices: "
            f"{format_bytes(self.inter_node_bytes)} between nodes, {format_bytes(self.intra_node_bytes)} within them>"
        )


class Plan:
    """What will run where, and what it is predicted to cost. Made by `plan` or `Plan.from_json`."""

    def __init__(
        self, summary: Summary, origin: "Solution | StoredPlan", into: str, views: Sequence[View], options: Options
    ) -> None:
        self._summary, self._origin, self._into = summary, origin, into
        self._views, self._options = views, options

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
            program, solution = _bound(self._origin, job, setting)
        delivery = Delivery(to_client=self._into == "client", measured=True)
        results, outcome = execute(self._views, program, solution, setting, delivery)
        measured = outcome.measurement
        assert measured
        return Run(
            tuple(Tensor(each) if isinstance(each, View) else each for each in results),
            measured.inter_node_bytes,
            measured.intra_node_bytes,
            outcome.client_bytes,
            measured.peak_bytes,
            time.perf_counter() - start,
            measured.misplaced_tasks,
            measured.devices_used,
        )

    def to_json(self) -> str:
        """The decisions and predictions, with no data and no code."""
        from daskmap.report import stored

        into: Any = self._into
        return stored.dumps(
            stored.StoredPlan("daskmap-plan", stored.VERSION, into, self._origin.ways, self.task_count, self._summary)
        )

    @classmethod
    def from_json(cls, text: str | bytes, *tensors: TensorLike, client: Any = None) -> "Plan":
        """A plan that `to_json` wrote. Given tensors of the structure that it was made for, it can run too."""
        from daskmap.report import stored

        loaded = stored.loads(text)
        schedule, views = loaded.plan.schedule, [view_of(tensor) for tensor in tensors]
        options = Options(client=client, machine=Machine._of(schedule.topology), memory=schedule.memory)
        if not views:
            return cls(loaded.plan, loaded, loaded.into, views, options)
        program, solution = _bound(loaded, *_job_for(views, loaded.into, options))
        loaded = replace(loaded, task_count=solution.graph.task_count)
        return cls(summarise(program, solution.schedule), loaded, loaded.into, views, options)


def plan(*tensors: TensorLike, into: str = "workers", **options: Unpack[Options]) -> Plan:
    """Map the tensors as one program, without running it. `into` is "workers" or "client"."""
    if into not in ("workers", "client"):
        raise ValueError(f"into must be 'workers' or 'client', not {into!r}")
    if not tensors:
        raise TypeError("plan() needs at least one tensor")
    views = [view_of(tensor) for tensor in tensors]
    built, solution = solve(*_job_for(views, into, options))
    return Plan(summarise(built.program, solution.schedule), solution, into, views, options)


def _job_for(views: Sequence[View], into: str, options: Options) -> tuple[Job, Setting]:
    values = [view.value for view in views]
    return Job(values), setting_for(options, sources_of(values), to_client=into == "client")


def _bound(stored: "StoredPlan", job: Job, setting: Setting) -> tuple[Program, Solution]:
    """The stored decisions, applied to these tensors and costed for where they are now."""
    choices = build(job, setting).choices
    ways = dict(zip(choices, stored.ways, strict=False))
    if len(choices) != len(stored.ways) or any(way and not 0 < way < len(c.ways) for c, way in ways.items()):
        raise ValueError("the plan was made for other tensors: their einsums of three or more operands differ")
    program = build(job, setting, ways).program
    theirs = [(step.label, step.extents, len(step.inputs)) for step in stored.plan.steps]
    ours = [(step.op.label, step.op.extents, len(step.inputs)) for step in program.steps]
    for number, (planned, given) in enumerate(zip([*theirs, None], [*ours, None], strict=False), 1):
        if planned != given:
            a, b = (f"{each[0]} over {each[1]}" if each else "missing" for each in (planned, given))
            raise ValueError(f"the plan was made for other tensors: its step {number} is {a}, and theirs is {b}")
    schedule = restate(program, stored.plan.schedule, setting.request.to_client)
    return program, Solution(program.structure(), stored.ways, schedule)
