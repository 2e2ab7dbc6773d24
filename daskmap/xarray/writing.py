"""Writes the Tensors of a Dataset into the arrays that xarray has made for them, as one program.

A new variable's chunks come from its `encoding`; or else from a `chunk()` just before the write, unless it is packed;
or else from the plan, which comes too late under `compute=False`. A region may cut through chunks, since each chunk
still has one writer, but xarray allows that only with `mode="a"` or `safe_chunks=False`.

A netCDF file has one writer, so its values pass through scratch arrays beside it. So do those of Zarr variables that
the write also reads. A destination with no directory needs `daskmap.scratch`, or results that fit the client. A Tensor
that is wrapped by hand goes to Zarr in the chunks of its `encoding` or else Zarr's, and to netCDF in a run of its own.
"""

import contextlib
import uuid
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from daskmap.api.chunked import is_chunked
from daskmap.api.computable import compute_all, write_views
from daskmap.api.driver import check_fits_the_client, client_for
from daskmap.api.options import Options, read_options
from daskmap.api.outputs import IntoStorage
from daskmap.api.tensor import Tensor, view_of
from daskmap.errors import DoesNotFit
from daskmap.io.files import FileSource
from daskmap.io.libraries import is_instance
from daskmap.io.remote.uploads import new_draft_id
from daskmap.io.zarr.chunks import file_shape
from daskmap.io.zarr.targets import LocalTarget, Target, remove_directory
from daskmap.kernels.arrays import permute
from daskmap.kernels.checks import numeric_dtype
from daskmap.ops.elementwise import astype
from daskmap.program.access import Axes
from daskmap.program.box import Box, Shape, compose, grow_block, relative_slices, slices_of, whole
from daskmap.program.op import copy_op
from daskmap.program.program import Variable
from daskmap.program.values import Source, View, result, sources_of
from daskmap.runtime.backend import MakeTarget
from daskmap.runtime.select import stop_uploads_everywhere
from daskmap.runtime.within_tasks import client_of_this_task
from daskmap.xarray.destinations import Destination, find_destination

_TEMPLATE_CHUNK_BYTES = 1 << 23
"""The size of the chunks that are settled before there is a plan."""


class Assignment(NamedTuple):
    """A Tensor, and the box of one of xarray's arrays that it goes to."""

    tensor: Tensor
    array: Any
    region: Box


def store(
    tensors: Sequence[Tensor], arrays: Sequence[Any], regions: Sequence[Any], compute: bool, options: Options
) -> Any:
    """Write each Tensor to its region, which is None or a tuple of slices. Without `compute`, return a Delayed."""
    destination = find_destination(arrays)
    assignments = list(map(_assign, tensors, arrays, regions))
    with _undo_on_failure(destination):
        _check_inputs_remain(assignments, destination)
    if all(map(_is_written_as_an_array, assignments)):
        with _undo_on_failure(destination):
            for tensor, array, region in assignments:
                array[slices_of(region) or ...] = tensor.compute(**options)
        return None
    if compute:
        return _write(assignments, destination, options)
    import dask

    # The store may be a template that other calls fill in, so its chunks cannot wait.
    assignments = [_settle_chunks(each, destination) for each in assignments]
    return dask.delayed(partial(_write_in_a_task, assignments, destination, options), name="daskmap-store")()


def _assign(tensor: Tensor, array: Any, slices: Any) -> Assignment:
    if not slices:  # An unlimited dimension of netCDF has no extent yet.
        return Assignment(tensor, array, whole(tensor.shape))
    return Assignment(
        tensor, array, tuple(range(extent)[each] for extent, each in zip(array.shape, slices, strict=True))
    )


def _inputs_of(assignments: Sequence[Assignment]) -> Sequence[Source]:
    return list(sources_of([view_of(each.tensor).value for each in assignments]))


def _check_inputs_remain(assignments: Sequence[Assignment], destination: Destination) -> None:
    """Raise if the program reads what xarray has just deleted. It would get fill values, and write those."""
    sources = _inputs_of(assignments)
    lost = [each.path for each in sources if isinstance(each, FileSource) and destination.has_emptied(each.path)]
    for array in (each.array for each in assignments):
        if _can_workers_write(array) and destination.has_made(array) and _is_read_by(array, sources):
            lost.append(array.basename)
    if lost:
        raise ValueError(
            f"the Dataset reads {lost[0]}, which xarray has just emptied to make room for it. "
            'To replace variables with values that are computed from them, use mode="a".'
        )


def _is_written_as_an_array(assignment: Assignment) -> bool:
    """Return whether it is a Tensor that is wrapped by hand, and can go to netCDF at once through the client.

    Unlike scratch arrays, that needs no directory that the workers share.
    """
    if is_chunked(view_of(assignment.tensor).value) or is_instance(assignment.array, "zarr", "Array"):
        return False
    try:
        check_fits_the_client([view_of(assignment.tensor)])
    except DoesNotFit:
        return False
    return True


def _write_in_a_task(assignments: Sequence[Assignment], destination: Destination, options: Options) -> None:
    with client_of_this_task() as client:
        _write(assignments, destination, {"client": client, **options})


def _write(assignments: Sequence[Assignment], destination: Destination, options: Options) -> None:
    with _undo_on_failure(destination):
        directory = read_options(options).scratch or destination.directory
        is_shared = all(_can_workers_write(each.array) for each in assignments)
        if is_shared and not _overwrites_an_input(assignments):
            _write_on_workers(assignments, destination, options)
        elif directory:
            _write_through_scratch(assignments, directory, options)
        else:
            values = compute_all([each.tensor for each in assignments], None, options)
            for (_, array, region), value in zip(assignments, values, strict=True):
                array[slices_of(region)] = value


@contextlib.contextmanager
def _undo_on_failure(destination: Destination) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        try:
            error.add_note(destination.undo())
        except Exception as further_error:
            error.add_note(f"The unfinished write could not be taken back: {further_error}")
        raise


# Zarr, which the workers write


def _can_workers_write(array: Any) -> bool:
    if not is_instance(array, "zarr", "Array"):
        return False
    from daskmap.io.regions import is_shared

    return is_shared(array)


def _is_read_by(array: Any, sources: Sequence[Source]) -> bool:
    from daskmap.io.regions import is_read_by

    return is_read_by(array, sources)


def _overwrites_an_input(assignments: Sequence[Assignment]) -> bool:
    """Return whether the program reads an array that it writes. Its chunks must then wait for the end of the run."""
    sources = _inputs_of(assignments)
    return any(_is_read_by(each.array, sources) for each in assignments)


def _write_on_workers(assignments: Sequence[Assignment], destination: Destination, options: Options) -> None:
    from daskmap.io.regions import RegionTarget, root_directory, split_at_first_chunks

    draft_id = new_draft_id()

    def make_target(variable: Variable, axes: Axes, array: Any, region: Box) -> Target:
        if destination.leaves_chunks_open(array):
            assert variable.storage
            chunks = tuple(1 if axis is None else variable.storage.chunks[axis] for axis in axes)
            array = _with_chunks(array, chunks, destination)
        return RegionTarget.create(variable, axes, array, region, draft_id)

    views = []
    chunks: list[Shape | None] = []
    make_targets: list[MakeTarget] = []
    for tensor, array, region in assignments:
        for part in split_at_first_chunks(region, file_shape(array)):
            view = _view_to_store(tensor if part == region else tensor[relative_slices(part, region)], array)
            views.append(view)
            chunks.append(None if destination.leaves_chunks_open(array) else file_shape(array))
            make_targets.append(partial(make_target, axes=view.axes, array=array, region=part))
    root = root_directory(assignments[0].array)
    into = IntoStorage(root.parent if root else None, is_remote=root is None, chunks=chunks)
    try:
        write_views(views, into, make_targets, options)
    except BaseException:
        if into.is_remote:
            stop_uploads_everywhere(client_for(views, options), draft_id)
        raise


def _view_to_store(tensor: Tensor, array: Any) -> View:
    """Return the expression that goes into the array."""
    view = astype(view_of(tensor), numeric_dtype(array.dtype, array.basename))
    if not array.filters:
        return view
    # A filter may round the values. Other steps must not read them back, so the array gets a copy of its own.
    value = view.value
    copy = copy_op(value.shape, View.of(value).axes, value.dtype)
    return View(result(copy, value).value, view.axes)


def _settle_chunks(assignment: Assignment, destination: Destination) -> Assignment:
    array = assignment.array
    if not destination.leaves_chunks_open(array):
        return assignment
    block = grow_block((1,) * array.ndim, array.shape, _TEMPLATE_CHUNK_BYTES // array.dtype.itemsize)
    return assignment._replace(array=_with_chunks(array, block, destination))


def _with_chunks(array: Any, chunks: Shape, destination: Destination) -> Any:
    """Give other chunks to a Zarr array of which none is written yet, and return it."""
    if chunks == array.chunks:
        return array
    metadata = array.metadata.to_dict()
    if array.metadata.zarr_format == 2:
        metadata["chunks"] = chunks
    else:
        metadata["chunk_grid"] = {"name": "regular", "configuration": {"chunk_shape": chunks}}
    # Updating the attributes saves all the metadata.
    rechunked = type(array).from_dict(array.store_path, metadata).update_attributes({})
    destination.refresh()
    return rechunked


# netCDF, which has one writer, and Zarr arrays that are inputs too


def _write_through_scratch(assignments: Sequence[Assignment], directory: Path, options: Options) -> None:
    """Have the workers write scratch arrays, and copy those from this process, a block at a time."""
    scratch = directory / f".daskmap-scratch-{uuid.uuid4().hex[:12]}"
    targets: dict[int, Target] = {}

    def make_target(position: int, variable: Variable) -> Target:
        targets[position] = LocalTarget.create(scratch / str(position), variable, compressors=None)
        return targets[position]

    views = [view_of(each.tensor) for each in assignments]
    make_targets = [partial(make_target, position) for position in range(len(views))]
    scratch.mkdir(parents=True)
    try:
        write_views(views, IntoStorage(scratch), make_targets, options)
        for position, (view, assignment) in enumerate(zip(views, assignments, strict=True)):
            _copy(targets[position], view.axes, assignment)
    finally:
        remove_directory(scratch)


def _copy(staged: Target, axes: Axes, assignment: Assignment) -> None:
    for block, elements in staged.read_blocks(whole(staged.shape)):
        box = tuple(range(1) if axis is None else block[axis] for axis in axes)
        slices = slices_of(compose(assignment.region, box))
        assignment.array[slices or ...] = permute(elements, axes)
