"""Running several Tensors as one program."""

from typing import Any, Unpack

from daskmap.api import execution
from daskmap.api.execution import Location
from daskmap.api.opened import Opened, lazily, views_of
from daskmap.api.options import Options
from daskmap.api.tensor import TensorLike
from daskmap.api.wrapper import Wrapper
from daskmap.io.sparse import is_sparse
from daskmap.io.tiles import Persisted
from daskmap.program.values import sources_of


def compute(*tensors: TensorLike, like: Any = None, **options: Unpack[Options]) -> tuple[Any, ...]:
    """The values, as NumPy arrays or scalars; as CuPy arrays if `like` is one. A sparse one is a SparseArray."""
    given = Opened(tensors)
    return given.closed(execution.compute(given.views, like, options))


def persist(
    *tensors: TensorLike, used_in: Any = None, checkpoint: Location | None = None, **options: Unpack[Options]
) -> tuple[Any, ...]:
    """Start computing, and return Tensors whose tiles stay on the workers.

    `used_in` is an expression of these tensors, or a list of some, that will be run later. The tiles then lie
    as it needs them, with copies where memory allows.

    With `checkpoint`, it waits, and also writes the values to that path or URL as Zarr, in place of an earlier
    checkpoint. Lost tiles are then read from there. Several tensors are members "0", "1", ... of a group.
    """
    if checkpoint is not None and any(map(is_sparse, tensors)):
        raise TypeError("a checkpoint holds only dense tensors. Persist the sparse ones without it.")
    tensors = tuple(map(lazily, tensors))
    kept = [each._kept(options) if isinstance(each, Wrapper) else None for each in tensors]
    rest = Opened([each for each, done in zip(tensors, kept, strict=True) if done is None])
    views = execution.persist(rest.views, views_of(used_in), checkpoint, options) if rest.views or not kept else []
    made = iter(rest.closed(views))
    return tuple(next(made) if done is None else done for done in kept)


def wait(*tensors: TensorLike) -> None:
    """Block until the persisted tiles of these tensors are there. Raises what went wrong in making them."""
    sources = sources_of([view.value for each in tensors for view in views_of(each)])
    persisted = [source for source in sources if isinstance(source, Persisted)]
    try:
        for source in persisted:
            source.tiling()
    except KeyboardInterrupt:
        for source in persisted:
            source.abandon()
        raise
