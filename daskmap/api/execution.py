"""Runs expressions. The public functions wrap these, which speak of Views and not of Tensors."""

from collections.abc import Sequence
from typing import Any

from daskmap.api.options import Options, Setting, setting_for
from daskmap.api.placement import suited_to
from daskmap.api.planning import Job, Solution, solve
from daskmap.errors import DoesNotFit
from daskmap.io.tiles import Persisted
from daskmap.kernels.arrays import arranged, on_gpu
from daskmap.program.program import Program
from daskmap.program.values import Source, View, sources_of
from daskmap.runtime.backend import Delivery, Outcome
from daskmap.topology import format_bytes

_ALWAYS_FITS = 1 << 26


def compute(views: Sequence[View], like: Any, options: Options) -> list[Any]:
    values = [view.value for view in views]
    setting = setting_for(options, _runnable(sources_of(values)), to_client=True)
    delivery = Delivery(to_client=True, to_gpu=on_gpu(like))
    _check_room(views)
    built, solution = solve(Job(values), setting)
    return execute(views, built.program, solution, setting, delivery)[0]


def persist(views: Sequence[View], used_in: Sequence[View], options: Options) -> list[View]:
    values, later = [view.value for view in views], [view.value for view in used_in]
    _runnable(sources_of(values))
    setting = setting_for(options, sources_of(values + later), to_client=False)
    built, solution = solve(suited_to(values, later, setting) if later else Job(values), setting)
    return execute(views, built.program, solution, setting, Delivery(to_client=False))[0]


def to_dask(view: View, options: Options) -> Any:
    (view,) = [view] if isinstance(view.value, Persisted) else persist([view], [], options)
    assert isinstance(view.value, Persisted)
    view.value.wait()
    return arranged(view.value.to_dask(), view.axes)


def execute(
    views: Sequence[View], program: Program, solution: Solution, setting: Setting, delivery: Delivery
) -> tuple[list[Any], Outcome]:
    """Arrays if the delivery is to the client; otherwise Views of the resident results."""
    _runnable(list(program.sources.values()))
    planned, present = solution.schedule.topology, setting.backend.topology
    if planned.node_sizes != present.node_sizes:
        raise ValueError(f"the plan is for {planned}, but the cluster has {present}")
    if delivery.to_client:
        _check_room(views)
    outcome = setting.backend.run(program, solution.graph, delivery)
    pairs = zip(views, outcome.results, strict=True)
    if not delivery.to_client:
        return [View(tiles, view.axes) for view, tiles in pairs], outcome
    arrays = [arranged(array, view.axes) for view, array in pairs]
    return [array if array.ndim or delivery.to_gpu else array[()] for array in arrays], outcome


def _runnable(sources: list[Source]) -> list[Source]:
    for source in sources:
        if type(source) is Source:
            raise ValueError(
                f"{source.name or 'a symbol'}, shape {source.shape}, has no data: symbols are for plan(). "
                "Use asarray or from_function to run."
            )
    return sources


def _check_room(views: Sequence[View]) -> None:
    if (needed := sum(view.value.nbytes for view in views)) > _ALWAYS_FITS:
        import psutil

        if needed > (free := psutil.virtual_memory().available):
            raise DoesNotFit(
                f"the result takes {format_bytes(needed)}, and the client has {format_bytes(free)} free. "
                "Leave it on the workers with persist(), or write it with to_dask().to_zarr()."
            )
