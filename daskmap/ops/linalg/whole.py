"""A function of `numpy.linalg` as one step. A stack is cut between its matrices, and each matrix stays whole.

The workspace in `_COSTS` is LAPACK's, as measured through NumPy. cuSOLVER's is taken to be no larger, which has not
been checked on a GPU.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from daskmap.kernels.linalg.whole import Lapack, OnMatrices
from daskmap.ops.contraction import flops_of
from daskmap.program.access import Access
from daskmap.program.box import Shape
from daskmap.program.expr import FLOAT64
from daskmap.program.op import DType, Op, Primitive, Role, Write, make_indices
from daskmap.program.substitution import Substitution
from daskmap.program.values import Algorithm, AlgorithmAlternatives, Excerpt, OpResult, Value, View, results


class _Cost(NamedTuple):
    """What a function takes for a matrix of m × n, of which k is the shorter side."""

    work: float
    """The multiply-adds of a GEMM that take as long, for each of m · n · k."""
    square_work: float = 0
    """The same for each of k³."""
    passes: float = 0
    """The elements that its products with vectors read, for each of k³. A GPU spends most of its time on those."""
    copies: float = 1
    """The arrays of the matrix's size that it works in."""
    result_copies: float = 0
    squares: float = 0
    """The further arrays of k × k."""


_COSTS = {
    "cholesky": _Cost(work=0.3),
    "det": _Cost(work=0.45),
    "slogdet": _Cost(work=0.45),
    "solve": _Cost(work=0.45, result_copies=1),
    "solve_triangular": _Cost(work=0),
    "inv": _Cost(work=1.6, result_copies=1),
    "qr": _Cost(work=2.5, copies=2, result_copies=1),
    "triangle": _Cost(work=1.3, copies=3, result_copies=1),
    "eigh": _Cost(work=1.5, passes=1 / 6, squares=2),
    "eigvalsh": _Cost(work=0.5, passes=1 / 6),
    "svd": _Cost(work=3, passes=1 / 3, copies=2, result_copies=1, squares=4),
    "svdvals": _Cost(work=1.3, passes=1 / 3),
    "eig": _Cost(work=25, passes=2, squares=3),
    "eigvals": _Cost(work=10, passes=2),
}
_RELEASED_COPIES = {"solve": 2, "inv": 3, "cholesky": 2, "qr": 3, "eigh": 4, "svd": 5}
"""The workspace that the plans of release 0.2.0 allow for, in copies of each tensor."""
_CALL_FLOPS = 1e5
"""What each matrix of a stack costs, however small it is."""
_ALWAYS_COMPLEX = ("eig", "eigvals")
"""NumPy's results of these are real if they happen to be so, but a lazy result's dtype cannot depend on the data."""


@dataclass(frozen=True)
class WholeMatrices:
    """The recipe of a function that has no other algorithm."""

    function: Lapack

    def algorithms(self, *operands: View) -> list[Algorithm]:
        matrices = math.prod(stack_shape_of(operands))
        build = partial(on_whole_matrices, self.function, operands)
        return [Algorithm(build, most_devices=matrices, is_estimated=True)]


def stack_shape_of(operands: Sequence[View]) -> Shape:
    return np.broadcast_shapes(*(view.shape[:-2] for view in operands))


def result_shapes(function: Lapack, operands: Sequence[View]) -> list[Shape]:
    """Return the shape of each result for one matrix."""
    rows, columns = operands[0].shape[-2:]
    shorter = min(rows, columns)
    match function.name:
        case "cholesky" | "inv":
            return [(rows, rows)]
        case "det":
            return [()]
        case "slogdet":
            return [(), ()]
        case "solve" | "solve_triangular":
            return [operands[1].shape[-2:]]
        case "eigh" | "eig":
            return [(rows,), (rows, rows)]
        case "svd" if function.option("compute_uv", True):
            left, right = (rows, columns) if function.option("full_matrices") else (shorter, shorter)
            return [(rows, left), (shorter,), (right, columns)]
        case "qr":
            inner = rows if function.option("mode") == "complete" else shorter
            return [(inner, columns)] if function.option("mode") == "r" else [(rows, inner), (inner, columns)]
        case "triangle":
            columns = sum(view.shape[-1] for view in operands)
            return [(min(rows, columns), columns)]
    return [(shorter,)]


@lru_cache(maxsize=1024)
def result_dtypes(function: Lapack, dtypes: tuple[DType, ...]) -> list[DType]:
    """Return the dtype of each result. A trial on 1 × 1 matrices lets NumPy settle them, or refuse."""
    trial = function(*(np.ones((1, 1), dtype) for dtype in dtypes))
    least = np.complex64 if function.name in _ALWAYS_COMPLEX else np.float32
    return [np.result_type(each.dtype, least) for each in trial]


def on_whole_matrices(function: Lapack, operands: Sequence[View], cuts_stack: bool = True) -> list[View]:
    """Return the function's results. Unless it `cuts_stack`, every axis of every tensor has a whole index to itself."""
    stack_shape = stack_shape_of(operands)
    extents = list(stack_shape) if cuts_stack else []
    roles = [Role.PARALLEL] * len(extents)

    def whole_index(extent: int) -> int:
        extents.append(extent)
        roles.append(Role.WHOLE)
        return len(extents) - 1

    def access(view: View) -> Access:
        own_stack = enumerate(view.axes[:-2], len(stack_shape) - len(view.shape[:-2]))
        # An axis that is broadcast along the stack stays whole.
        cut = {axis: index for index, axis in own_stack if cuts_stack}
        stored = enumerate(view.value.shape)
        return Access.along([cut[axis] if axis in cut and size != 1 else whole_index(size) for axis, size in stored])

    def write(shape: Shape, dtype: DType) -> Write:
        stack = range(len(stack_shape)) if cuts_stack else [*map(whole_index, stack_shape)]
        return Write((*stack, *map(whole_index, shape)), dtype)

    dtypes = result_dtypes(function, tuple(view.dtype for view in operands))
    reads = tuple(map(access, operands))
    writes = tuple(map(write, result_shapes(function, operands), dtypes))
    flops = _flops(function, operands)
    reread_elements = _cost_of(function).passes * min(operands[0].shape[-2:]) ** 3
    op = Op(
        label=function.name,
        indices=make_indices(extents, roles),
        reads=reads,
        writes=writes,
        kernel=OnMatrices(function, tuple(view.axes for view in operands)),
        primitive=Primitive.LINALG,
        flops=flops * math.prod(stack_shape) / max(math.prod(extents), 1),
        bytes_per_flop=reread_elements * _working_dtype(function, operands).itemsize / flops,
        workspace=_workspace(function, operands, dtypes),
    )
    return results(op, [view.value for view in operands])


def _cost_of(function: Lapack) -> _Cost:
    if function.name == "qr" and function.option("mode") == "r":
        return _COSTS["triangle"]._replace(copies=2)
    return _COSTS[function.name if function.option("compute_uv", True) else "svdvals"]


def _working_dtype(function: Lapack, operands: Sequence[View]) -> DType:
    """Return the dtype of the arithmetic. NumPy's is double precision, whatever the operands have."""
    if function.name == "solve_triangular":
        return operands[0].dtype
    is_complex = any(view.dtype.kind == "c" for view in operands)
    return np.dtype(np.complex128) if is_complex else FLOAT64


def _flops(function: Lapack, operands: Sequence[View]) -> float:
    """Return the cost of one matrix."""
    cost = _cost_of(function)
    rows, columns = operands[0].shape[-2:]
    shorter = min(rows, columns)
    multiply_adds = cost.work * rows * columns * shorter + cost.square_work * shorter**3
    if function.name in ("solve", "solve_triangular"):
        multiply_adds += rows * math.prod(operands[1].shape[-2:])
    elif function.option("full_matrices") or function.option("mode") == "complete":
        multiply_adds += 2 * shorter * (max(rows, columns) - shorter) ** 2
    return _CALL_FLOPS + multiply_adds * flops_of(_working_dtype(function, operands))


def _workspace(function: Lapack, operands: Sequence[View], dtypes: Sequence[DType]) -> tuple[int, ...]:
    """Return the bytes for each element of each tensor. One of another dtype than the arithmetic's is converted."""
    cost = _cost_of(function)
    working = _working_dtype(function, operands)
    sides = operands[0].shape[-2:]
    read_copies = [cost.copies * (function.name == "triangle")] * len(operands)
    read_copies[0] = cost.copies + cost.squares * min(sides) / max(*sides, 1)
    copies = [*read_copies, *[cost.result_copies] * len(dtypes)]
    all_dtypes = [*(view.dtype for view in operands), *dtypes]
    pairs = zip(copies, all_dtypes, strict=True)
    return tuple(math.ceil((count + (dtype != working)) * working.itemsize) for count, dtype in pairs)


def whole_step_of(value: Value) -> OpResult | None:
    """Return the step on whole matrices that gives a value, or that is the first of its algorithms."""
    if isinstance(value, AlgorithmAlternatives) and isinstance(value.choice.recipe, WholeMatrices):
        value = value.default
    return value if isinstance(value, OpResult) and isinstance(value.op.kernel, OnMatrices) else None


def operands_of_step(step: OpResult, values: Sequence[Value]) -> list[View]:
    """Return these values as a step on whole matrices would see them in place of its inputs."""
    assert isinstance(step.op.kernel, OnMatrices)
    return list(map(View, values, step.op.kernel.operands))


class OnOneDevice(Substitution):
    """Rebuilds expressions with each factorisation as the plans that release 0.2.0 saved have it."""

    def __init__(self) -> None:
        super().__init__(lambda source: source)

    def _rebuild(self, value: Value, operands: Sequence[Value]) -> Value:
        step = whole_step_of(value)
        if step is None:
            return value if isinstance(value, Excerpt) else super()._rebuild(value, operands)
        assert isinstance(step.op.kernel, OnMatrices)
        function = step.op.kernel.function
        whole = on_whole_matrices(function, operands_of_step(step, operands), cuts_stack=False)[step.position].value
        assert isinstance(whole, OpResult)
        dtypes = [*(each.dtype for each in operands), *(write.dtype for write in whole.op.writes)]
        workspace = tuple(_RELEASED_COPIES.get(function.name, 1) * dtype.itemsize for dtype in dtypes)
        return replace(whole, op=replace(whole.op, workspace=workspace))
