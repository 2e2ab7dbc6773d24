"""Plans programs without running them, and measures the run of a plan."""

import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, Unpack

from daskmap.api.arguments import Location
from daskmap.api.computable import FlatComputables
from daskmap.api.compute import as_computable
from daskmap.api.driver import Driver, start_draft
from daskmap.api.machine import Machine
from daskmap.api.options import Options
from daskmap.api.outputs import IntoStorage
from daskmap.api.tensor import Tensor, TensorLike, view_of
from daskmap.compiler.executable import CompiledPlan
from daskmap.compiler.summary import Summary, summarise
from daskmap.formatting import format_bytes, format_count, format_seconds
from daskmap.io.destinations import Destination
from daskmap.io.opening import written_source_at
from daskmap.io.urls import redact
from daskmap.io.zarr.options import ArrayOptions
from daskmap.kernels.arrays import is_sparse
from daskmap.mapping.schedule import Schedule
from daskmap.program.values import View
from daskmap.report import text
from daskmap.runtime.trace import Measurement

if TYPE_CHECKING:
    from daskmap.compiler.saved_plans import SavedPlan

_IN_MEMORY = ("workers", "client")
"""The values of `into` that are not the location of a store."""


@dataclass(frozen=True, repr=False)
class Run:
    """The results of `Plan.run`, and what the devices measured while they made them.

    In a notebook it shows the predicted figures beside the measured ones, and a timeline for each device.

    Attributes
    ----------
    results : tuple
        Persisted Tensors, arrays on the client, or a Tensor over the store that was written, as the plan's `into` says.
    inter_node_bytes : int
        The bytes that moved between nodes.
    intra_node_bytes : int
        The bytes that moved between the devices of a node, over all nodes.
    client_bytes : int
        The bytes that moved between the client and the devices.
    peak_bytes : int
        The most bytes of tiles and pieces that one device held. Buffers that live within one task are not seen.
    seconds : float
        The time that the whole call took.
    misplaced_tasks : int
        The number of tasks that did not run on the device that the plan gave them.
    devices_used : int
        The number of devices that ran a kernel.

    Examples
    --------
    >>> a = dm.ones((8, 8))
    >>> plan = dm.plan(a @ a, machine=dm.Machine(2, 2), spread=True)
    >>> run = plan.run()
    >>> run.devices_used
    4
    >>> run.inter_node_bytes == plan.inter_node_bytes
    True
    """

    results: tuple[Any, ...]
    inter_node_bytes: int
    intra_node_bytes: int
    client_bytes: int
    peak_bytes: int
    seconds: float
    misplaced_tasks: int
    devices_used: int
    _record: tuple[Schedule, Measurement] | None = field(default=None, compare=False)

    def _repr_html_(self) -> str | None:
        from daskmap.report.html.views import render_run

        if self._record is None:
            return None
        schedule, measurement = self._record
        title = f"Run on {format_count(self.devices_used, 'device')}" if self.devices_used else "Run without kernels"
        return render_run(title, schedule, measurement, self.seconds, self.client_bytes)

    def __repr__(self) -> str:
        return (
            f"<Run of {format_seconds(self.seconds)} on {format_count(self.devices_used, 'device')}: "
            f"{format_bytes(self.inter_node_bytes)} between nodes, {format_bytes(self.intra_node_bytes)} within them>"
        )


class Plan:
    """What will run where, and what it is predicted to cost. Made by `plan` or `Plan.from_json`.

    It prints as a table of the steps, with the parts into which each index is cut across nodes and across the devices
    of a node. In a notebook it also draws the tiles, the traffic and the memory.

    A step has the index letters of the einsums around it, and an input shows its `name`, which `persist` keeps. A `*`
    after an input means that the step reuses the copies that an earlier step gathered. "proved optimal by Z3" means
    that the bounds alone had left a gap. A note names Z3 if that chose the order or what streams, even if a later
    search, which the title names, then found faster mappings.

    Examples
    --------
    >>> a, b = dm.symbol((4096, 4096), name="A"), dm.symbol((4096, 4096), name="B")
    >>> plan = dm.plan(a @ b, machine=dm.Machine(nodes=2, devices_per_node=2), spread=True)
    >>> print(plan)
    Plan for 2 nodes × 2 devices, 80.0 GiB each: two-level, ...
       1  t1 = ik,kj->ij [A, B] ...
    >>> plan.optimal
    True
    """

    def __init__(
        self,
        into: str,
        tensors: FlatComputables,
        options: Options,
        compiled: CompiledPlan | None,
        saved: "SavedPlan | None" = None,
    ) -> None:
        # A plan that was read back has its `saved` form, and is `compiled` only if it was given tensors.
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
        """The exact number of bytes that will move between nodes."""
        return self._summary.schedule.inter_node_bytes

    @property
    def intra_node_bytes(self) -> int:
        """The exact number of bytes that will move between the devices of a node, over all nodes."""
        return self._summary.schedule.intra_node_bytes

    @property
    def client_bytes(self) -> int:
        """The exact number of bytes that will move between the client and the devices."""
        return self._summary.schedule.client_bytes

    @property
    def peak_bytes(self) -> int:
        """An upper bound on the bytes of tiles and buffers that the fullest device holds, resident inputs included."""
        return self._summary.schedule.peak_bytes

    @property
    def seconds(self) -> float:
        """The time that the cost model predicts for a run."""
        return self._summary.schedule.seconds

    @property
    def flops(self) -> float | None:
        """The arithmetic operations that the kernels will do, after symmetry and with any recomputation.

        A multiply-add counts as 2, or as 8 if it is complex, and any other function of an element as 1. It is None for
        a plan that release 0.2.0 saved, if that is read back without its tensors. A loop with a test counts its guessed
        trips, a stencil's halos are left out, and factorisations are estimates.

        Examples
        --------
        >>> a, b = dm.symbol((100, 200)), dm.symbol((200, 300))
        >>> dm.plan(a @ b).flops
        12000000.0
        """
        return self._summary.flops

    @property
    def optimal(self) -> bool:
        """Whether it is proven that no other candidate mapping of these steps is predicted to be faster.

        The proof is to one part in a million. It does not cover other orders of contractions or steps, other chains,
        other tensors in storage, or what other mappings would gain by overlap.
        """
        return self.gap == 0

    @property
    def gap(self) -> float:
        """How far from optimal it may be, before overlap.

        Without overlap, no candidate mapping is predicted to take less than `seconds / (1 + gap)`. If steps follow
        tiles, a heuristic shares out their boxes, and the gap is to a run in which nothing moves.
        """
        return self._summary.schedule.gap

    @property
    def task_count(self) -> int:
        """The number of tasks in a run. Asking for it builds the task graph, which planning does not."""
        if self._compiled:
            return self._compiled.graph.task_count
        assert self._saved
        return self._saved.task_count

    def __repr__(self) -> str:
        return text.format_plan(self._summary)

    def _repr_html_(self) -> str:
        from daskmap.report.html.views import render_plan

        return render_plan(self._summary, self._compiled)

    def run(self) -> Run:
        """Run the plan, wait for it, and measure it.

        If the resident tiles or the workers have changed since it was made, the program is planned anew.

        Returns
        -------
        Run
            The results, and what the devices measured.

        Raises
        ------
        ValueError
            If an input is a symbol, if the plan was read back without tensors, or if it is for another cluster.

        Examples
        --------
        >>> dm.plan(dm.ones((2, 3)).sum(axis=0), into="client").run().results
        (array([2., 2., 2.]),)
        """
        views = self._tensors.views
        if not views:
            raise ValueError("this plan has no tensors to run on. Give them to Plan.from_json(text, *tensors).")
        start = time.perf_counter()
        driver = _driver_for(views, self._into, self._options)
        compiled = driver.restore(self._saved) if self._saved else driver.compile()
        if self._into in _IN_MEMORY:
            outcome = driver.run(compiled, measured=True)
            results: Sequence[Any] = outcome.results
        else:
            destination = Destination.of(self._into)
            with start_draft(views, destination, self._options, overwrite=False, wanted=ArrayOptions()) as draft:
                make_target = partial(draft.add_target, axes=views[0].axes)
                outcome = driver.write(compiled, [make_target], measured=True)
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
        """Return the plan's decisions and predictions as JSON, with no data and no code.

        Returns
        -------
        str
            Text that `Plan.from_json` reads.

        Examples
        --------
        >>> import json
        >>> saved = json.loads(dm.plan(dm.symbol(100).sum()).to_json())
        >>> saved["format"], saved["into"]
        ('daskmap-plan', 'workers')
        """
        from daskmap.compiler import saved_plans

        if self._compiled:
            paths = self._compiled.paths
            is_fused = self._compiled.is_fused
        else:
            assert self._saved
            paths = self._saved.ways
            is_fused = self._saved.is_fused
        return saved_plans.dumps(self._summary, redact(self._into), paths, self.task_count, is_fused)

    @classmethod
    def from_json(cls, text: str | bytes, *tensors: TensorLike, client: Any = None) -> "Plan":
        """Read a plan that `to_json` wrote.

        A step that overlapped does so again, unless the present layouts leave it no room. One that followed tiles keeps
        its boxes and their devices. Slices stay where the plan had them, so a plan that read only a box of an input
        cannot take a persisted input there. In a long sum, the same scalars and indices must vary.

        Parameters
        ----------
        text : str or bytes
            The JSON.
        *tensors : Tensor, Ragged or array_like
            Expressions with the steps and extents that the plan was made for. It can then run on them without a search,
            and its costs are those for where their inputs lie. Without them it can only be read.
        client : dask.distributed.Client, optional
            The cluster to run on, as for `daskmap.compute`.

        Returns
        -------
        Plan

        Raises
        ------
        FormatError
            If the text is no plan, is damaged, or is of a later version.

        Examples
        --------
        >>> text = dm.plan(dm.symbol((2, 3)).sum(axis=0), into="client").to_json()
        >>> dm.Plan.from_json(text, dm.ones((2, 3)).sum(axis=0)).run().results
        (array([2., 2., 2.]),)
        """
        from daskmap.compiler import saved_plans

        saved = saved_plans.loads(text)
        schedule = saved.plan.schedule
        flat = FlatComputables([as_computable(each) for each in tensors])
        machine = Machine._of(schedule.topology)
        options = Options(client=client, machine=machine, memory=schedule.memory)
        compiled = None
        if tensors:
            driver = _driver_for(flat.views, saved.into, options)
            compiled = driver.restore(saved).executable.plan
        return cls(saved.into, flat, options, compiled, saved)


def plan(*tensors: TensorLike, into: Location = "workers", **options: Unpack[Options]) -> Plan:
    """Map the tensors onto the devices as one program, without running it.

    It needs only shapes and dtypes, so with `symbol` and `machine=` it needs neither data nor a cluster.

    Parameters
    ----------
    *tensors : Tensor, Ragged or array_like
        The expressions to plan.
    into : str or path-like, default "workers"
        Where the results go: "workers", as with `persist`; "client", as with `compute`; or the path or URL of a Zarr
        array, for one tensor.
    **options
        As for `compute`.

    Returns
    -------
    Plan
        The plan, to print, save or run.

    Raises
    ------
    DoesNotFit
        If no plan stays within the memory of the devices.

    Examples
    --------
    >>> a = dm.symbol((1000, 1000))
    >>> plan = dm.plan(a @ a, into="client", machine=dm.Machine(2, 4), spread=True)
    >>> plan.client_bytes
    8000000
    """
    if into not in _IN_MEMORY:
        if not _is_path(into):
            raise ValueError(f"into must be 'workers', 'client' or a path such as 'result.zarr', not {into!r}")
        into = Destination.of(into).location
        tensors = tuple(Tensor(view_of(each)) if is_sparse(each) else each for each in tensors)
    if not tensors:
        raise TypeError("plan() needs at least one tensor")
    flat = FlatComputables([as_computable(each) for each in tensors])
    compiled = _driver_for(flat.views, str(into), options).compile()
    return Plan(str(into), flat, options, compiled.executable.plan)


def _is_path(into: object) -> bool:
    """Return whether it is a path or a URL. A bare word is more likely a slip than a path."""
    if isinstance(into, str):
        return any(mark in into for mark in (".", "/", os.sep))
    return isinstance(into, os.PathLike)


def _driver_for(views: Sequence[View], into: str, options: Options) -> Driver:
    if into in _IN_MEMORY:
        return Driver(views, "client" if into == "client" else "workers", options)
    if len(views) != 1:
        raise ValueError(f"a plan into a path writes one tensor, and {len(views)} were given")
    return Driver(views, IntoStorage.of(Destination.of(into)), options)
