"""Running several Tensors as one program."""

from typing import Any, Unpack

from daskmap.api.arguments import Location
from daskmap.api.computable import Computable, FlatComputables, compute_all, persist_all
from daskmap.api.creation import asarray
from daskmap.api.options import Options
from daskmap.api.tensor import TensorLike, computables_in
from daskmap.io.tiles import Persisted
from daskmap.program.values import sources_of


def as_computable(given: TensorLike) -> Computable:
    return given if isinstance(given, Computable) else asarray(given)


def compute(*tensors: TensorLike, like: Any = None, **options: Unpack[Options]) -> tuple[Any, ...]:
    """The values, as NumPy arrays or scalars; as CuPy arrays if `like` is one. A sparse one is a SparseArray."""
    return compute_all([as_computable(each) for each in tensors], like, options)


def persist(
    *tensors: TensorLike, used_in: Any = None, checkpoint: Location | None = None, **options: Unpack[Options]
) -> tuple[Any, ...]:
    """Start computing, and return Tensors whose tiles stay on the workers.

    `used_in` is an expression of these tensors, or a list of some, that will be run later. The tiles then lie
    as it needs them, with copies where memory allows.

    With `checkpoint`, it waits, and also writes the values to that path or URL as Zarr, in place of an earlier
    checkpoint. Lost tiles are then read from there. Several tensors are members "0", "1", ... of a group.
    """
    return persist_all([as_computable(each) for each in tensors], computables_in(used_in), checkpoint, options)


def wait(*tensors: TensorLike) -> None:
    """Block until the persisted tiles of these tensors are there. Raises what went wrong in making them."""
    views = FlatComputables([each for given in tensors for each in computables_in(given)]).views
    persisted = [source for source in sources_of([view.value for view in views]) if isinstance(source, Persisted)]
    try:
        for source in persisted:
            source.tiling()
    except KeyboardInterrupt:
        for source in persisted:
            source.abandon()
        raise
