"""A dispatched equation: each call checks its arguments, and runs the stages."""

import numbers
import struct
from collections.abc import Sequence
from functools import cache
from itertools import accumulate
from typing import Any

import numpy as np

from daskmap.formatting import format_count
from daskmap.kernels.arrays import address, namespace, on_gpu
from daskmap.kernels.checks import check_current, check_writable
from daskmap.kernels.tpp.equation import Equation, Indices
from daskmap.kernels.tpp.primitives import check_rate
from daskmap.kernels.tpp.tiles import Batch, Tile, blocks, matrix, positions
from daskmap.program.op import Array

Argument = Tile | Batch | type


class Kernel:
    """Made by `dispatch`. Call it with arrays, all NumPy's or all CuPy's, from any number of threads."""

    def __init__(
        self,
        equation: Equation,
        arguments: Sequence[Argument],
        results: Sequence[Tile],
        several: bool,
        rates: Sequence[int],
    ) -> None:
        self._equation, self._arguments, self._results = equation, arguments, results
        self._several, self._rates = several, rates
        self._inner = equation.buffers[len(arguments) + len(results) :]
        self._lives = equation.lives(len(arguments) + len(results))
        self._may_overwrite = cache(equation.may_overwrite)
        self._names = [f"argument {number}" for number in range(len(arguments))]

    def __reduce__(self) -> tuple[Any, ...]:
        return Kernel, (self._equation, self._arguments, self._results, self._several, self._rates)

    @property
    def temporaries(self) -> int:
        """The most tiles that a call holds at once besides its results."""
        return max(accumulate(change for born, spent in self._lives for change in (len(born), -len(spent))))

    def __repr__(self) -> str:
        stages, results = format_count(len(self._equation.stages), "stage"), ", ".join(map(str, self._results))
        return f"<daskmap.tpp.Kernel of {stages}, giving {results}>"

    def __call__(self, *arguments: Any, out: Any = None) -> Any:
        """The result, or a tuple of them. `out` is the same, and may be an argument that is read elementwise."""
        buffers, inputs, scalars = self._checked(arguments)
        outs = [None] * len(self._results) if out is None else self._checked_outs(out, inputs)
        gpu = _is_on_gpu([array for _, array in inputs] + [each for each in outs if each is not None])
        xp = namespace(gpu)
        results = [_empty(xp, tile) if each is None else each for tile, each in zip(self._results, outs, strict=True)]
        buffers += [each if each.ndim == 2 else each[None] for each in results]
        buffers += [x if isinstance(x, Tile) else self._indices(x, buffers) for x in self._inner]
        for stage, (born, spent) in zip(self._equation.stages, self._lives, strict=True):
            for each in born:
                buffers[each] = _empty(xp, buffers[each])
            stage.action([buffers[each] for each in stage.reads + stage.writes], scalars)
            for each in spent:
                buffers[each] = None
        return tuple(results) if self._several else results[0]

    def _checked(self, arguments: Sequence[Any]) -> tuple[list[Any], list[tuple[int, Array]], bytes]:
        """Each argument as the stages take it; each array with its argument's number; and the scalars' slots."""
        if len(arguments) != len(self._arguments):
            raise TypeError(f"the kernel takes {len(self._arguments)} arguments, and {len(arguments)} were given")
        buffers: list[Any] = []
        inputs, scalars = [], b""
        for number, (kind, given, name) in enumerate(zip(self._arguments, arguments, self._names, strict=True)):
            if isinstance(kind, Tile):
                inputs.append((number, given := matrix(kind, given, name)))
            elif isinstance(kind, Batch):
                given = blocks(kind, given, name)
                inputs += [(number, array) for array in given.arrays]
            else:
                scalars += _slot(kind, given, name)
            buffers.append(given)
        for number in self._rates:
            check_rate(arguments[number])
        for a, b in self._equation.batch_pairs:
            if buffers[a].length != buffers[b].length:
                raise ValueError(
                    f"argument {a} has {buffers[a].length} tiles, and argument {b} has {buffers[b].length}"
                )
        return buffers, inputs, scalars

    def _checked_outs(self, out: Any, inputs: Sequence[tuple[int, Array]]) -> Sequence[Array | None]:
        outs = out if self._several else (out,)
        if not isinstance(outs, tuple | list) or len(outs) != len(self._results):
            raise TypeError(f"the kernel has {len(self._results)} results, so out= takes a tuple of as many")
        targets: list[Array] = []
        for result, (tile, given) in enumerate(zip(self._results, outs, strict=True), len(self._arguments)):
            if given is None:
                continue
            target = matrix(tile, given, "out")
            check_writable(target)
            if any(_overlap(target, each) for each in targets):
                raise ValueError("two arrays of out= share memory")
            for number, array in inputs:
                if _overlap(target, array) and not (_same(target, array) and self._may_overwrite(number, result)):
                    raise ValueError(
                        f"out shares memory with argument {number}, which is still read after it is written"
                    )
            targets.append(target)
        return outs

    def _indices(self, indices: Any, buffers: Sequence[Any]) -> Array:
        assert isinstance(indices, Indices)
        name = f"the indices in argument {indices.argument}"
        table = positions(buffers[indices.argument].ravel(), indices.stop, name)
        if indices.are_distinct and (repeats := np.flatnonzero(np.diff(ascending := np.sort(table)) == 0)).size:
            raise IndexError(f"{name}: {ascending[repeats[0]]} repeats, so scatter would write one place twice")
        return table


def _slot(kind: type, given: Any, name: str) -> bytes:
    if not isinstance(given, numbers.Real if kind is float else numbers.Integral):
        raise TypeError(f"{name} was dispatched as {kind.__name__}, and is a {type(given).__name__}")
    if isinstance(given, numbers.Integral) and kind is int and not 0 <= int(given) < 2**64:
        raise ValueError(f"{name} is a seed, from 0 to 2**64 - 1; not {given}")
    return struct.pack("d" if kind is float else "Q", given)


def _is_on_gpu(arrays: Sequence[Array]) -> bool:
    if not (count := sum(map(on_gpu, arrays))):
        return False
    if count < len(arrays):
        raise TypeError("some arrays are NumPy's and some are CuPy's; move them to one side first")
    for array in arrays:
        check_current(array.device.id)
    return True


def _empty(xp: Any, tile: Tile) -> Array:
    if len(tile.shape) == 1 or tile.leading == tile.shape[1]:
        return xp.empty(tile.shape, tile.dtype)
    return xp.empty((tile.shape[0], tile.leading), tile.dtype)[:, : tile.shape[1]]


def _overlap(a: Array, b: Array) -> bool:
    if isinstance(a, np.ndarray):
        return a is b or (isinstance(b, np.ndarray) and np.shares_memory(a, b))
    cupy = namespace(gpu=True)  # Its exact test lists every element's address.
    return on_gpu(b) and cupy.may_share_memory(a, b) and (_same(a, b) or cupy.shares_memory(a, b))


def _same(a: Array, b: Array) -> bool:
    has_same_rows = a.shape == b.shape and (a.shape[0] == 1 or a.strides[0] == b.strides[0])
    return a is b or (has_same_rows and a.itemsize == b.itemsize and address(a) == address(b))
