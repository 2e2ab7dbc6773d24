"""Computes, persists and writes lazy objects of any kind: dense and sparse Tensors, and Ragged batches."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self

from daskmap.api.arguments import Location
from daskmap.api.chunked import chunked_like
from daskmap.api.driver import Driver, check_fits_the_client, start_draft
from daskmap.api.history import check_views_have_data, compile_run
from daskmap.api.options import Options
from daskmap.api.outputs import IntoStorage
from daskmap.io.destinations import Destination
from daskmap.io.symmetry import Form
from daskmap.io.tiles import Persisted
from daskmap.io.zarr.drafts import Draft
from daskmap.io.zarr.options import ArrayOptions
from daskmap.kernels.arrays import is_sparse, on_gpu
from daskmap.program.values import Source, View
from daskmap.runtime.backend import MakeTarget

Unflatten = Callable[[Any], Any]
"""Rebuilds an object of the kind that was flattened, from an array of its elements or from a View of them."""


class Computable:
    """An object that keeps its elements in one dense expression, and is planned and run as that expression."""

    __slots__ = ()

    def _flatten(self) -> tuple[View, Unflatten]:
        """Return the expression of its elements, and the function that rebuilds it from their values."""
        raise NotImplementedError

    @property
    def _form(self) -> Form | None:
        """What a checkpoint must record besides its elements."""
        return None

    @property
    def _unflattened_bytes(self) -> int:
        """The memory that it takes to rebuild its value from an array of its elements."""
        return 0

    def _persist_without_a_run(self, options: Options) -> Self | None:
        """Return its persisted form, if making that takes no run."""
        return None


class FlatComputables:
    """The expressions of some objects, and the means to put their results back into those objects' forms."""

    def __init__(self, computables: Sequence[Computable]) -> None:
        flattened = [each._flatten() for each in computables]
        self.views = [view for view, _ in flattened]
        self._unflatteners = [unflatten for _, unflatten in flattened]

    def unflatten(self, results: Sequence[Any]) -> tuple[Any, ...]:
        """Return each result, an array or a View, as an object of the kind that it came from."""
        pairs = zip(self._unflatteners, results, strict=True)
        return tuple(unflatten(result) for unflatten, result in pairs)


def compute_all(computables: Sequence[Computable], like: Any, options: Options) -> tuple[Any, ...]:
    """Run the objects as one program, and bring their values to this process."""
    flat = FlatComputables(computables)
    check_views_have_data(flat.views)
    check_fits_the_client(flat.views, sum(each._unflattened_bytes for each in computables))
    driver, compiled = compile_run(flat.views, "client", options)
    outcome = driver.run(compiled, to_gpu=on_gpu(like))
    return flat.unflatten(outcome.results)


def persist_all(
    computables: Sequence[Computable], used_in: Sequence[Computable], checkpoint: Location | None, options: Options
) -> tuple[Any, ...]:
    """Run the objects as one program, and leave their tiles on the devices."""
    if checkpoint is not None and any(map(is_sparse, computables)):
        raise TypeError("a checkpoint holds only dense tensors. Persist the sparse ones without it.")
    ready = [each._persist_without_a_run(options) for each in computables]
    pending = [each for each, done in zip(computables, ready, strict=True) if done is None]
    rest = FlatComputables(pending)
    if ready and not rest.views:
        return tuple(ready)
    views = persist_views(
        rest.views, FlatComputables(used_in).views, checkpoint, options, [each._form for each in pending]
    )
    persisted = iter(rest.unflatten(views))
    return tuple(next(persisted) if done is None else done for done in ready)


def persist_views(
    views: Sequence[View],
    used_in: Sequence[View],
    checkpoint: Location | None,
    options: Options,
    forms: Sequence[Form | None] = (),
) -> Sequence[View]:
    """Run the expressions as one program, and return Views of the tiles that it leaves on the devices.

    A checkpoint needs the `forms` of the tensors whose elements they are.
    """
    check_views_have_data(views)
    draft = None
    if checkpoint is not None:
        destination = Destination.of(checkpoint)
        draft = start_draft(views, destination, options, overwrite=True, wanted=None)
    driver, compiled = compile_run(views, "workers", options, used_in)
    results: Sequence[Any] = driver.run(compiled).results
    persisted = [chunked_like(view, _keep_name(view, result)) for view, result in zip(views, results, strict=True)]
    if draft and persisted:
        _write_checkpoint(persisted, forms, draft, options)
    return persisted


def write_zarr(view: View, destination: Destination, overwrite: bool, wanted: ArrayOptions, options: Options) -> None:
    """Run the expression, and have the devices write its value as a Zarr array."""
    check_views_have_data([view])
    with start_draft([view], destination, options, overwrite, wanted) as draft:
        into = IntoStorage.of(destination, wanted.file_shape)
        write_views([view], into, [partial(draft.add_target, axes=view.axes)], options)


def write_views(views: Sequence[View], into: IntoStorage, make_targets: Sequence[MakeTarget], options: Options) -> None:
    """Run the expressions as one program, in which the devices write each to an array in storage."""
    check_views_have_data(views)
    driver, compiled = compile_run(views, into, options)
    driver.write(compiled, make_targets)


def _keep_name(original: View, persisted: View) -> View:
    """Return the persisted tensor under the name of the original, if that is an input with a name."""
    if not isinstance(original.value, Source) or not original.value.name:
        return persisted
    assert isinstance(persisted.value, Persisted)
    return View(replace(persisted.value, name=original.value.name), persisted.axes)


def _write_checkpoint(persisted: Sequence[View], forms: Sequence[Form | None], draft: Draft, options: Options) -> None:
    """Write the tensors, and have their lost tiles read from there from now on."""
    make_targets = []
    for position, (view, form) in enumerate(zip(persisted, forms, strict=True)):
        member = str(position) if len(persisted) > 1 else ""
        make_targets.append(partial(draft.add_target, axes=view.axes, member=member, form=form))
    with draft:
        write_views(persisted, IntoStorage.of(Destination(draft.location)), make_targets, options)
    for view, stored in zip(persisted, draft.final_targets(), strict=True):
        assert isinstance(view.value, Persisted)
        reader = Driver([View.of(stored)], "workers", options, related=[view])
        reader.keep_as_recovery_of(view.value)
