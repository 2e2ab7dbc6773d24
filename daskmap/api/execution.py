"""Runs expressions. The public functions wrap these, which speak of Views and not of Tensors."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from daskmap.api.options import Options, Setting, setting_for
from daskmap.api.placement import suited_to
from daskmap.api.planning import Job, Solution, solve
from daskmap.api.room import check_room
from daskmap.io.destinations import Destination
from daskmap.io.drafts import Draft, check_storable
from daskmap.io.tiles import Persisted
from daskmap.kernels.arrays import arranged, on_gpu
from daskmap.program.expr import is_extended
from daskmap.program.op import store_op
from daskmap.program.program import Program
from daskmap.program.values import Source, View, result, sources_of
from daskmap.runtime.backend import Outcome, Work, client_for
from daskmap.runtime.storage import stop_uploads_everywhere

Location = str | os.PathLike[str]


def compute(views: Sequence[View], like: Any, options: Options) -> list[Any]:
    values = [view.value for view in views]
    _check_room(views)
    setting = setting_for(options, _runnable(sources_of(values)), to_client=True)
    built, solution = solve(Job(values), setting)
    return execute(views, built.program, solution, setting, to_gpu=on_gpu(like))[0]


def needs_no_plan(view: View) -> bool:
    """Whether a result of arrays in this process would be made right here, with nothing configured to respect."""
    import dask.config

    _check_room([view])
    return client_for([]) is None and not dask.config.get("daskmap", None)


def persist(
    views: Sequence[View], used_in: Sequence[View], checkpoint: Location | None, options: Options
) -> list[View]:
    values, later = [view.value for view in views], [view.value for view in used_in]
    _runnable(sources_of(values))
    draft = None
    if checkpoint is not None:
        draft = start_draft(views, Destination.of(checkpoint), options, overwrite=True, is_checkpoint=True)
    setting = setting_for(options, sources_of(values + later), to_client=False)
    built, solution = suited_to(values, later, setting) if later else solve(Job(values), setting)
    persisted: list[View] = execute(views, built.program, solution, setting)[0]
    if draft and persisted:
        _checkpoint(persisted, draft, options)
    return persisted


def _checkpoint(views: Sequence[View], draft: Draft, options: Options) -> None:
    with draft:
        for position, view in enumerate(views):
            _write(view, draft, str(position) if len(views) > 1 else "", options)
    for view, stored in zip(views, draft.finished(), strict=True):
        assert isinstance(view.value, Persisted)
        setting = setting_for(options, [view.value], to_client=False)
        # The tiles that this would replace take no room by the time that it runs.
        built, solution = solve(Job([stored]), replace(setting, is_budget_given=True))
        view.value.recover_by(_work(built.program, solution, setting), setting.delivery)


def to_dask(view: View, options: Options) -> Any:
    (view,) = [view] if isinstance(view.value, Persisted) else persist([view], [], None, options)
    assert isinstance(view.value, Persisted)
    return arranged(view.value.to_dask(), view.axes)


def to_zarr(
    view: View, path: Location, overwrite: bool, storage_options: Mapping[str, Any] | None, options: Options
) -> None:
    _runnable(sources_of([view.value]))
    with start_draft([view], Destination.of(path, storage_options), options, overwrite) as draft:
        _write(view, draft, "", options)


def start_draft(
    views: Sequence[View], destination: Destination, options: Options, overwrite: bool, is_checkpoint: bool = False
) -> Draft:
    """Check that the views can be written to the destination, and return the draft of their store."""
    for view in views:
        check_storable(view.dtype)
    client = options.get("client") or client_for(sources_of([view.value for view in views]))
    if client is not None and destination.is_in_memory:
        raise ValueError(f"{destination} is in the client's memory, where the workers cannot write")
    return destination.draft(overwrite, partial(stop_uploads_everywhere, client), is_checkpoint)


def storing(view: View, destination: Destination, options: Options) -> tuple[Job, Setting]:
    check_storable(view.dtype)
    stored = result(store_op(view.value.shape, view.dtype), view.value).value
    setting = setting_for(options, sources_of([stored]), to_client=False, beside=destination.directory)
    request = replace(setting.request, is_output_remote=destination.is_remote)
    return Job([stored]), replace(setting, request=request)


def _write(view: View, draft: Draft, member: str, options: Options) -> None:
    job, setting = storing(view, Destination(draft.location), options)
    built, solution = solve(job, setting)
    execute([], built.program, solution, setting, target=partial(draft.target, axes=view.axes, member=member))


def execute(
    views: Sequence[View], program: Program, solution: Solution, setting: Setting, **details: Any
) -> tuple[list[Any], Outcome]:
    """Arrays if the delivery is to the client; otherwise Views of the resident results. `details` are a Delivery's."""
    for source in _runnable(list(program.sources.values())):
        source.check()
    planned, present = solution.schedule.topology, setting.backend.topology
    if planned.node_sizes != present.node_sizes:
        raise ValueError(f"the plan is for {planned}, but the cluster has {present}")
    if setting.backend.gpu and (extended := next((t for t in program.tensors if is_extended(t.dtype)), None)):
        raise TypeError(
            f"GPUs have no extended precision, and {extended} needs it. Convert the inputs with NumPy first."
        )
    delivery = replace(setting.delivery, **details)
    if delivery.to_client:
        _check_room(views)
    outcome = setting.backend.run(_work(program, solution, setting), delivery)
    pairs = zip(views, outcome.results, strict=True)
    if not delivery.to_client:
        return [View(tiles, view.axes) for view, tiles in pairs], outcome
    arrays = [arranged(array, view.axes) for view, array in pairs]
    return [array if array.ndim or delivery.to_gpu else array[()] for array in arrays], outcome


def _work(program: Program, solution: Solution, setting: Setting) -> Work:
    return Work(program, solution.request, setting.is_budget_given, solution.schedule, solution.graph)


def _runnable(sources: list[Source]) -> list[Source]:
    for source in sources:
        if type(source) is Source:
            raise ValueError(
                f"{source.name or 'a symbol'}, shape {source.shape}, has no data: symbols are for plan(). "
                "Use asarray or from_function to run."
            )
    return sources


def _check_room(views: Sequence[View]) -> None:
    remedy = "Leave it on the workers with persist(), or write it with to_zarr()."
    check_room(sum(view.value.nbytes for view in views), remedy)
