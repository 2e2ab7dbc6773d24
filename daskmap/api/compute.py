"""Runs several Tensors as one program."""

from typing import Any, Unpack

from daskmap.api.arguments import Location
from daskmap.api.computable import Computable, FlatComputables, compute_all, persist_all
from daskmap.api.inputs import asarray
from daskmap.api.options import Options
from daskmap.api.tensor import TensorLike, computables_in
from daskmap.io.tiles import Persisted
from daskmap.program.values import sources_of


def as_computable(given: TensorLike) -> Computable:
    """Return a lazy object as it is, and anything else as a Tensor."""
    return given if isinstance(given, Computable) else asarray(given)


def compute(*tensors: TensorLike, like: Any = None, **options: Unpack[Options]) -> tuple[Any, ...]:
    """Run the tensors as one program, and return their values.

    They share their common steps. The program runs on a Dask cluster if there is a client, and otherwise in this
    process, on the GPU if an input is there.

    Parameters
    ----------
    *tensors : Tensor, Ragged or array_like
        The expressions to compute.
    like : array, optional
        If it is a CuPy array, so are the results.
    **options
        Any of those below. `persist`, `plan`, `Tensor.to_zarr` and `Tensor.to_dask` take them too. Dask's configuration
        can set the defaults of the last six, as in `dask.config.set({"daskmap.spread": True})`.

    Other Parameters
    ----------------
    client : dask.distributed.Client, optional
        A synchronous client. By default, the one that holds the inputs, or else the current one.
    machine : Machine, optional
        The devices to plan for, by default read from the client. With no client, they run in turn in this process.
    memory : int or str, optional
        The budget of each device, in bytes or as text such as "500 MiB". By default, a safe share of its memory.
    spread : bool, default False
        Use every device that the extents allow, even where fewer would be faster.
    strategy : {"two-level", "flat", "greedy"}, default "two-level"
        How to search for the plan. The last two are baselines: one is blind to nodes, and one maps a step at a time.
    effort : float, default 1
        Scales the work that the search may do.
    precision : {"full", "tf32"}, default "full"
        "tf32" lets GPUs round the operands of float32 products.
    progress : bool, optional
        Whether to show a progress bar. By default it appears after 2 s, on a terminal or in a notebook. Unless this
        is False, so does a line that says what a long search for the plan is doing.

    Returns
    -------
    tuple
        An array or a scalar for each dense tensor, a `SparseArray` for each sparse one, and a `Ragged` for each batch.

    Raises
    ------
    DoesNotFit
        If no plan stays within `memory`, or the results are too large for the client.
    WorkerLost
        If lost tiles cannot be made again, or a task keeps killing workers.

    Examples
    --------
    >>> a = dm.asarray([[1, 2], [3, 4]])
    >>> gram = a.T @ a
    >>> dm.compute(gram.sum(axis=0), gram.max())  # The product is made once.
    (array([24, 34]), np.int64(20))
    >>> dm.compute(gram.trace(), machine=dm.Machine(2, 2), spread=True)
    (np.int64(30),)
    """
    return compute_all([as_computable(each) for each in tensors], like, options)


def persist(
    *tensors: TensorLike, used_in: Any = None, checkpoint: Location | None = None, **options: Unpack[Options]
) -> tuple[Any, ...]:
    """Start computing, and return Tensors whose tiles stay on the workers.

    On a cluster it returns at once, unless it reads or writes files. A later program waits for the tiles, and starts
    from where they lie. They are freed when the Tensor is dropped.

    Parameters
    ----------
    *tensors : Tensor, Ragged or array_like
        The expressions to run, as one program.
    used_in : Tensor, Ragged or a list of them, optional
        Expressions of these tensors that will be run later. The tiles then lie as those need them, with copies where
        memory allows.
    checkpoint : str or path-like, optional
        A path or a URL at which to write the values as Zarr too, in place of an earlier checkpoint. The call then
        waits, and lost tiles are read from there. Several tensors are the members "0", "1", ... of a group. None may be
        sparse.
    **options
        As for `compute`.

    Returns
    -------
    tuple
        A Tensor for each tensor, and a `Ragged` for each batch.

    Examples
    --------
    >>> a, v = dm.ones((4, 3)), dm.ones(3)
    >>> a, v = dm.persist(a, v, used_in=a @ v)
    >>> a
    <daskmap.Tensor shape=(4, 3) dtype=float64, persisted>
    >>> (a @ v).compute()
    array([3., 3., 3., 3.])
    """
    computables = [as_computable(each) for each in tensors]
    return persist_all(computables, computables_in(used_in), checkpoint, options)


def wait(*tensors: TensorLike) -> None:
    """Block until the persisted tiles of these tensors are there, and raise whatever went wrong in making them.

    Interrupting it cancels their run, unless its inputs have changed or gone. They are then made when next used.

    Parameters
    ----------
    *tensors : Tensor, Ragged or a list of them
        Results of `persist`. For a lazy expression, it waits for the persisted tensors that the expression reads.

    Examples
    --------
    >>> x = dm.random((100, 100)).persist()
    >>> dm.wait(x)
    """
    flat = FlatComputables([each for given in tensors for each in computables_in(given)])
    sources = sources_of([view.value for view in flat.views])
    persisted = [source for source in sources if isinstance(source, Persisted)]
    try:
        for source in persisted:
            source.wait_for_tiles()
    except KeyboardInterrupt:
        for source in persisted:
            source.abandon()
        raise
