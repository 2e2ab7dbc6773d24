"""Calls a dispatched equation: checks the arguments, allocates the results and temporaries, and runs the stages."""

import numbers
import struct
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from daskmap.formatting import format_count
from daskmap.kernels.arrays import address, namespace, on_gpu
from daskmap.kernels.checks import check_current, check_writable
from daskmap.kernels.tpp.equation import CheckedIndices, Equation
from daskmap.kernels.tpp.primitives import check_rate
from daskmap.kernels.tpp.tiles import Batch, Tile, check_batch, check_indices, check_tile
from daskmap.program.op import Array

ArgumentKind = Tile | Batch | type
"""What an argument was dispatched as. The types are `float`, for a number, and `int`, for a seed."""


class Kernel:
    """A primitive or an equation, ready to be called on arrays of the kinds that it was dispatched for.

    Make one with `dispatch`, which supplies the parameters below. Call it with arrays that are all NumPy's or all
    CuPy's, from any number of threads. It can be pickled, and so sent to workers.

    Parameters
    ----------
    equation : Equation
        The stages that a call runs.
    arguments : sequence of Tile, Batch or type
        What each call must pass.
    results : sequence of Tile
        What each call gives.
    several : bool
        Whether a call gives a tuple.
    rates : sequence of int
        The positions of the arguments that are rates of `dropout`, which each call checks.

    Examples
    --------
    >>> kernel = tpp.dispatch(tpp.relu, tpp.Tile((1, 2), "float64"))
    >>> isinstance(kernel, tpp.Kernel)
    True
    >>> kernel(np.array([[-1.0, 2.0]]))
    array([[0., 2.]])
    """

    def __init__(
        self,
        equation: Equation,
        arguments: Sequence[ArgumentKind],
        results: Sequence[Tile],
        several: bool,
        rates: Sequence[int],
    ) -> None:
        self._equation = equation
        self._arguments = arguments
        self._results = results
        self._returns_tuple = several
        self._rates = rates
        first_temporary = len(arguments) + len(results)
        self._internal_buffers = equation.buffers[first_temporary:]
        self._lifetimes = equation.lifetimes(first_temporary)
        self._may_overwrite = cache(equation.may_overwrite)
        self._names = [f"argument {number}" for number in range(len(arguments))]

    def __reduce__(self) -> tuple[Any, ...]:
        return Kernel, (self._equation, self._arguments, self._results, self._returns_tuple, self._rates)

    @property
    def temporaries(self) -> int:
        """The most tiles that a call holds at once, besides its arguments and results.

        Returns
        -------
        int
            It is 0 if the whole equation is fused.

        Examples
        --------
        >>> tile = tpp.Tile((8, 8))
        >>> tpp.dispatch(lambda x, y: tpp.exp(x) * y, tile, tile).temporaries
        0
        >>> tpp.dispatch(lambda x, y: tpp.transpose(x) * y, tile, tile).temporaries
        1
        """
        live = peak = 0
        for allocated, freed in self._lifetimes:
            live += len(allocated)
            peak = max(peak, live)
            live -= len(freed)
        return peak

    def __repr__(self) -> str:
        stages = format_count(len(self._equation.stages), "stage")
        results = ", ".join(map(str, self._results))
        return f"<daskmap.tpp.Kernel of {stages}, giving {results}>"

    def __call__(self, *arguments: Any, out: Any = None) -> Any:
        """Compute the results. Every argument is checked before anything is written.

        On a GPU it runs on the current stream. Indices are checked on the host, so a call that has indices waits until
        the GPU has produced them.

        Parameters
        ----------
        *arguments : array, batch, float or int
            One for each argument that the kernel was dispatched for. `Batch` describes the forms of a batch.
        out : array or tuple of arrays, optional
            Where to write the results. In a tuple, None asks for a new array. An array may also be an argument, if
            that is read only element by element or along rows; any other overlap raises `ValueError`.

        Returns
        -------
        array or tuple of arrays
            The results, on the device of the arguments. It is a tuple if the equation returned several.

        Raises
        ------
        TypeError
            If an argument has the wrong type or dtype.
        ValueError
            If an array has the wrong shape or strides.
        IndexError
            If an index or an offset is out of range. Negative ones do not wrap.

        Examples
        --------
        >>> x = np.array([[1.0, 2.0]])
        >>> scale = tpp.dispatch(tpp.mul, x, float)
        >>> scale(x, 10.0, out=x)
        array([[10., 20.]])
        >>> x
        array([[10., 20.]])
        """
        buffers, inputs, scalars = self._check_arguments(arguments)
        outs = [None] * len(self._results) if out is None else self._check_outs(out, inputs)
        arrays = [array for _, array in inputs] + [each for each in outs if each is not None]
        xp = namespace(_are_on_gpu(arrays))
        results = []
        for tile, given in zip(self._results, outs, strict=True):
            result = _allocate(xp, tile) if given is None else given
            results.append(result)
            buffers.append(result if result.ndim == 2 else result[None])
        # A temporary's Tile holds its place until the first stage that uses it.
        for internal in self._internal_buffers:
            is_temporary = isinstance(internal, Tile)
            buffers.append(internal if is_temporary else _copy_indices(internal, buffers))

        for stage, (allocated, freed) in zip(self._equation.stages, self._lifetimes, strict=True):
            for number in allocated:
                buffers[number] = _allocate(xp, buffers[number])
            stage.action([buffers[number] for number in stage.reads + stage.writes], scalars)
            for number in freed:
                buffers[number] = None
        return tuple(results) if self._returns_tuple else results[0]

    def _check_arguments(self, arguments: Sequence[Any]) -> tuple[list[Any], list[tuple[int, Array]], bytes]:
        """Return each argument as the stages take it, each array with its argument's number, and the scalars' slots."""
        if len(arguments) != len(self._arguments):
            raise TypeError(f"the kernel takes {len(self._arguments)} arguments, and {len(arguments)} were given")
        buffers: list[Any] = []
        inputs = []
        scalars = b""
        for number, given in enumerate(arguments):
            kind = self._arguments[number]
            name = self._names[number]
            if isinstance(kind, Tile):
                given = check_tile(kind, given, name)
                inputs.append((number, given))
            elif isinstance(kind, Batch):
                given = check_batch(kind, given, name)
                inputs += [(number, array) for array in given.arrays]
            else:
                scalars += _pack_scalar(kind, given, name)
            buffers.append(given)
        for number in self._rates:
            check_rate(arguments[number])
        for a, b in self._equation.batch_pairs:
            if buffers[a].length != buffers[b].length:
                raise ValueError(
                    f"argument {a} has {buffers[a].length} tiles, and argument {b} has {buffers[b].length}"
                )
        return buffers, inputs, scalars

    def _check_outs(self, out: Any, inputs: Sequence[tuple[int, Array]]) -> Sequence[Array | None]:
        """Return the array, or None, for each result. Raises if writing one would spoil an input or another result."""
        outs = out if self._returns_tuple else (out,)
        if not isinstance(outs, tuple | list) or len(outs) != len(self._results):
            raise TypeError(f"the kernel has {len(self._results)} results, so out= takes a tuple of as many")
        targets: list[Array] = []
        first_result = len(self._arguments)
        for result, (tile, given) in enumerate(zip(self._results, outs, strict=True), first_result):
            if given is None:
                continue
            target = check_tile(tile, given, "out")
            check_writable(target)
            if any(_is_overlapping(target, each) for each in targets):
                raise ValueError("two arrays of out= share memory")
            for number, array in inputs:
                if not _is_overlapping(target, array):
                    continue
                if not (_is_same_view(target, array) and self._may_overwrite(number, result)):
                    raise ValueError(
                        f"out shares memory with argument {number}, which is still read after it is written"
                    )
            targets.append(target)
        return outs


def _copy_indices(indices: Any, buffers: Sequence[Any]) -> Array:
    """Return a copy of an argument's indices on the host. Raises if they are not as `indices` requires."""
    assert isinstance(indices, CheckedIndices)
    name = f"the indices in argument {indices.argument}"
    table = check_indices(buffers[indices.argument].ravel(), indices.stop, name)
    if indices.are_distinct:
        ascending = np.sort(table)
        repeats = np.flatnonzero(np.diff(ascending) == 0)
        if repeats.size:
            raise IndexError(f"{name}: {ascending[repeats[0]]} repeats, so scatter would write one place twice")
    return table


def _pack_scalar(kind: type, given: Any, name: str) -> bytes:
    if not isinstance(given, numbers.Real if kind is float else numbers.Integral):
        raise TypeError(f"{name} was dispatched as {kind.__name__}, and is a {type(given).__name__}")
    if isinstance(given, numbers.Integral) and kind is int and not 0 <= int(given) < 2**64:
        raise ValueError(f"{name} is a seed, from 0 to 2**64 - 1; not {given}")
    return struct.pack("d" if kind is float else "Q", given)


def _are_on_gpu(arrays: Sequence[Array]) -> bool:
    """Return True if all the arrays are on the current GPU, and False if all are on the host. Raises otherwise."""
    count = sum(map(on_gpu, arrays))
    if not count:
        return False
    if count < len(arrays):
        raise TypeError("some arrays are NumPy's and some are CuPy's; move them to one side first")
    for array in arrays:
        check_current(array.device.id)
    return True


def _allocate(xp: Any, tile: Tile) -> Array:
    if len(tile.shape) == 1 or tile.leading == tile.shape[1]:
        return xp.empty(tile.shape, tile.dtype)
    rows, columns = tile.shape
    return xp.empty((rows, tile.leading), tile.dtype)[:, :columns]


def _is_overlapping(a: Array, b: Array) -> bool:
    if isinstance(a, np.ndarray):
        return a is b or (isinstance(b, np.ndarray) and np.shares_memory(a, b))
    cupy = namespace(gpu=True)
    if not (on_gpu(b) and cupy.may_share_memory(a, b)):
        return False
    # CuPy's exact test lists every element's address, so it comes last.
    return _is_same_view(a, b) or cupy.shares_memory(a, b)


def _is_same_view(a: Array, b: Array) -> bool:
    """Return whether each element of one lies exactly on the same element of the other."""
    has_same_rows = a.shape == b.shape and (a.shape[0] == 1 or a.strides[0] == b.strides[0])
    return a is b or (has_same_rows and a.itemsize == b.itemsize and address(a) == address(b))
