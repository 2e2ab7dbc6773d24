"""Plans, and what running one gives."""

import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Unpack

from daskmap.api.arguments import Location
from daskmap.api.computable import FlatComputables
from daskmap.api.compute import as_computable
from daskmap.api.driver import Driver, start_draft
from daskmap.api.machine import Machine
from daskmap.api.options import Options
from daskmap.api.tensor import Tensor, TensorLike, view_of
from daskmap.compiler.executable import CompiledPlan
from daskmap.compiler.summary import Summary, summarise
from daskmap.formatting import format_bytes, format_count, format_seconds
from daskmap.io.destinations import Destination
from daskmap.io.opening import written_source_at
from daskmap.io.urls import redact
from daskmap.kernels.arrays import is_sparse
from daskmap.mapping.schedule import Schedule
from daskmap.program.values import View
from daskmap.report import text
from daskmap.runtime.trace import Measurement

if TYPE_CHECKING:
    from daskmap.compiler.saved_plans import SavedPlan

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

        title = f"Run on {format_count(self.devices_used, 'device')}" if self.devices_used else "Run without kernels"
        return self._record and of_run(title, *self._record, self.seconds, self.client_bytes)

    def __repr__(self) -> str:
        return (
            f"<Run of {format_seconds(self.seconds)} on {format_count(self.devices_used, 'device')}: "
            f"{format_bytes(self.inter_node_bytes)} between nodes, {format_bytes(self.intra_node_bytes)} within them>"
        )


class Plan:
    """What will run where, and what it is predicted to cost. Made by `plan` or `Plan.from_json`."""

    def __init__(
        self,
        into: str,
        tensors: FlatComputables,
        options: Options,
        compiled: CompiledPlan | None,
        saved: "SavedPlan | None" = None,
    ) -> None:
        """A plan that was read back has its `saved` form, and is `compiled` only if it was given tensors."""
        self._into = into
        self._tensors = tensors
        self._options = options
        self._compiled = compiled
        self._saved = saved
        if compiled:
            self._summary: Summary = summarise(compiled.streamed_program, compiled.schedule)
        else:
            assert saved
            self._summary = saved.plan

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
        if self._compiled:
            return self._compiled.graph.task_count
        assert self._saved
        return self._saved.task_count

    def __repr__(self) -> str:
        return text.table(self._summary)

    def _repr_html_(self) -> str:
        from daskmap.report.html.views import of_plan

        return of_plan(self._summary, self._compiled)

    def run(self) -> Run:
        """Run the plan and wait for it. If resident tiles or workers have changed since, it is made anew."""
        views = self._tensors.views
        if not views:
            raise ValueError("this plan has no tensors to run on. Give them to Plan.from_json(text, *tensors).")
        start = time.perf_counter()
        driver = _driver_for(views, self._into, self._options)
        compiled = driver.restore(self._saved) if self._saved else driver.compile()
        if self._into in _PLACES:
            outcome = driver.run(compiled, measured=True)
            results: Sequence[Any] = outcome.results
        else:
            with start_draft(views, Destination.of(self._into), self._options, overwrite=False) as draft:
                outcome = driver.write(compiled, draft, measured=True)
            results = [View.of(written_source_at(self._into))]
        measured = outcome.measurement
        assert measured
        return Run(
            results=self._tensors.unflatten(results),
            inter_node_bytes=measured.inter_node_bytes,
            intra_node_bytes=measured.intra_node_bytes,
            client_bytes=outcome.client_bytes,
            peak_bytes=measured.peak_bytes,
            seconds=time.perf_counter() - start,
            misplaced_tasks=measured.misplaced_tasks,
            devices_used=measured.devices_used,
            _record=(compiled.executable.plan.schedule, measured),
        )

    def to_json(self) -> str:
        """The decisions and predictions, with no data and no code."""
        from daskmap.compiler import saved_plans

        if self._compiled:
            paths, is_fused = self._compiled.paths, self._compiled.is_fused
        else:
            assert self._saved
            paths, is_fused = self._saved.ways, self._saved.is_fused
        return saved_plans.dumps(self._summary, redact(self._into), paths, self.task_count, is_fused)

    @classmethod
    def from_json(cls, text: str | bytes, *tensors: TensorLike, client: Any = None) -> "Plan":
        """A plan that `to_json` wrote. Given tensors of the structure that it was made for, it can run too."""
        from daskmap.compiler import saved_plans

        saved = saved_plans.loads(text)
        schedule = saved.plan.schedule
        flat = FlatComputables([as_computable(each) for each in tensors])
        options = Options(client=client, machine=Machine._of(schedule.topology), memory=schedule.memory)
        compiled = _driver_for(flat.views, saved.into, options).restore(saved).executable.plan if tensors else None
        return cls(saved.into, flat, options, compiled, saved)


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
    flat = FlatComputables([as_computable(each) for each in tensors])
    compiled = _driver_for(flat.views, str(into), options).compile()
    return Plan(str(into), flat, options, compiled.executable.plan)


def _driver_for(views: Sequence[View], into: str, options: Options) -> Driver:
    if into in _PLACES:
        return Driver(views, "client" if into == "client" else "workers", options)
    if len(views) != 1:
        raise ValueError(f"a plan into a path writes one tensor, and {len(views)} were given")
    return Driver(views, Destination.of(into), options)
