"""Calls a function of `numpy.linalg` on whole matrices, or on a GPU its counterpart in `cupy.linalg`."""

import itertools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from daskmap.kernels.arithmetic import convert
from daskmap.kernels.arrays import namespace, namespace_of, on_gpu, permute
from daskmap.kernels.linalg.tiles import check_not_singular, empty, solve_in_place
from daskmap.kernels.moves import Join
from daskmap.kernels.transpose import copy, reshape_tile
from daskmap.program.access import Axes
from daskmap.program.box import Box, Shape, whole
from daskmap.program.expr import FLOAT64, is_bfloat16
from daskmap.program.op import Array, DType


@dataclass(frozen=True, slots=True)
class Lapack:
    """A function of `linalg`, by its name and keyword arguments. On a GPU it converts and raises as NumPy does.

    Two names are not NumPy's: "solve_triangular", and "triangle" for the R of several matrices side by side.
    """

    name: str
    options: tuple[tuple[str, Any], ...] = ()

    def option(self, name: str, default: Any = None) -> Any:
        return dict(self.options).get(name, default)

    def __call__(self, *arrays: Array) -> tuple[Array, ...]:
        returned = self._call(arrays)
        return tuple(returned) if isinstance(returned, tuple) else (returned,)

    def _call(self, arrays: tuple[Array, ...]) -> Any:
        options = dict(self.options)
        if self.name == "solve_triangular":
            return _solve_triangular(*arrays, **options)
        if self.name == "triangle":
            return Lapack("qr", (("mode", "r"),))(_side_by_side(arrays))
        if not on_gpu(arrays[0]):
            return getattr(np.linalg, self.name)(*arrays, **options)
        from cupyx import errstate

        arrays = tuple(map(_widen_bfloat16, arrays))
        if self.name == "solve":
            arrays = _broadcast_stacks(*arrays)
        # By default CuPy ignores the solver's status, and gives NaN or half a factor where NumPy raises.
        with errstate(linalg="raise"):
            return getattr(namespace(gpu=True).linalg, self.name)(*arrays, **options)


@dataclass(frozen=True, slots=True)
class OnMatrices:
    """The kernel that calls a function on each matrix of its tiles."""

    function: Lapack
    operands: tuple[Axes, ...]
    """For each tile, the axes that the function sees, as `permute` takes them."""

    def __call__(self, box: Box, *tiles: Array) -> Any:
        arrays = self.results(*tiles)
        return arrays[0] if len(arrays) == 1 else arrays

    def results(self, *tiles: Array) -> tuple[Array, ...]:
        return self.function(*map(permute, tiles, self.operands))


@dataclass(frozen=True, slots=True)
class Problem:
    """One of several independent calls, and where its results go in the rows of `SideBySide`."""

    kernel: OnMatrices
    shapes: tuple[Shape, ...]
    """Those of its tiles, which arrive flat."""
    places: tuple[tuple[int, int], ...]
    """For each result, the write that it goes to, and where in its row it starts."""


@dataclass(frozen=True, slots=True)
class SideBySide:
    """The kernel that solves the problems of its box. Each has a row of each write, with its results end to end."""

    problems: tuple[Problem, ...]
    rows: tuple[tuple[int, DType], ...]
    """The length and the dtype of the rows of each write."""

    def __call__(self, box: Box, *tiles: Array) -> Any:
        xp = namespace_of(*tiles)
        written = tuple(xp.zeros((len(box[0]), length), dtype) for length, dtype in self.rows)
        remaining = iter(tiles)
        for number, problem in enumerate(self.problems):
            flat = list(itertools.islice(remaining, len(problem.shapes)))
            if number in box[0]:
                operands = list(map(reshape_tile, flat, problem.shapes))
                _solve_into([each[number - box[0].start] for each in written], problem, operands)
        return written[0] if len(written) == 1 else written


def _solve_into(rows: list[Array], problem: Problem, operands: list[Array]) -> None:
    xp = namespace_of(*operands)
    for array, (write, start) in zip(problem.kernel.results(*operands), problem.places, strict=True):
        flat = xp.asarray(array).reshape(-1)
        copy(flat, rows[write][start : start + len(flat)])


def _side_by_side(matrices: tuple[Array, ...]) -> Array:
    """Join matrices of equal height, in double precision."""
    dtype = np.result_type(FLOAT64, *(each.dtype for each in matrices))
    shape = (len(matrices[0]), sum(each.shape[1] for each in matrices))
    return Join(1, ((0, 1),) * len(matrices), dtype)(whole(shape), *matrices)


def _widen_bfloat16(array: Array) -> Array:
    """Convert bfloat16 to float64, in which NumPy solves it."""
    return convert(array, FLOAT64) if is_bfloat16(array.dtype) else array


def _broadcast_stacks(a: Array, b: Array) -> tuple[Array, ...]:
    """Give both sides as many matrices, which CuPy's `solve` needs unless `b` is a vector."""
    if b.ndim == 1:
        return a, b
    stack_shape = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return tuple(namespace_of(a).broadcast_to(stack, stack_shape + stack.shape[-2:]) for stack in (a, b))


def _solve_triangular(a: Array, b: Array, lower: bool) -> Array:
    """Solve for stacks of triangles and of matrices, which have one dtype."""
    triangles, sides = _broadcast_stacks(a, b)
    solutions = empty(sides.shape, sides)
    copy(sides, solutions)
    stack_shape: Shape = sides.shape[:-2]
    for position in np.ndindex(stack_shape) if math.prod(triangles.shape) else ():
        check_not_singular(triangles[position])
        solve_in_place(triangles[position], solutions[position], lower)
    return solutions
