"""Builds an operation as a dense, a sparse or a symmetric one, according to its operands."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from daskmap.api.constants import without_windowed_constants
from daskmap.api.sparse import tensor as sparse
from daskmap.api.symmetry.tensor import symmetric_of, tensor_of
from daskmap.api.tensor import Tensor, TensorLike, view_of
from daskmap.api.traced_numbers import TracedNumber
from daskmap.frontend.tracing import Cell, Cells, trace_call
from daskmap.kernels.arrays import is_sparse
from daskmap.kernels.formula import Scalar
from daskmap.ops import contraction
from daskmap.ops.elementwise import conversion_dtypes, elementwise
from daskmap.ops.sparse.entries import Sparse
from daskmap.ops.subscripts import Network
from daskmap.ops.symmetry.contraction import as_dense, contract_symmetric
from daskmap.ops.symmetry.elementwise import symmetric_elementwise
from daskmap.ops.symmetry.nodes import Symmetric
from daskmap.program.expr import COMPARISONS, is_bfloat16
from daskmap.program.op import DType
from daskmap.program.values import View

Expression = View | Sparse | Symmetric


def operand_of(x: TensorLike) -> Expression:
    """Return the expression of a dense, a sparse or a symmetric tensor."""
    return sparse.sparse_of(x) if is_sparse(x) else symmetric_of(x) or view_of(x)


def contract_operands(
    network: Network, operands: Sequence[Expression], dtype: DType | None = None, optimize: Any = True
) -> Tensor:
    """Return the einsum of the operands. Its dtype is by default their common one."""
    if dtype is None:
        dtype = np.result_type(*(operand.dtype for operand in operands))
    views = [operand for operand in operands if isinstance(operand, View)]
    if len(views) == len(operands):
        return Tensor(contraction.contract(network, views, dtype, optimize))
    not_sparse = [operand for operand in operands if not isinstance(operand, Sparse)]
    if len(not_sparse) == len(operands):
        return tensor_of(contract_symmetric(network, not_sparse, dtype, optimize))
    return sparse.contract(network, [each if isinstance(each, Sparse) else as_dense(each) for each in operands], dtype)


def apply_elementwise(function: str, *arguments: TensorLike) -> Tensor:
    """Apply the NumPy function of this name to each element.

    Scalars stay scalars, so that Python's promote as weakly as they do in NumPy.
    """
    if any(isinstance(each, Cell | Cells) for each in arguments):
        return trace_call(getattr(np, function).__name__, arguments)  # Within a stencil's update.
    if any(isinstance(each, TracedNumber) for each in arguments):
        arguments = _convert_traced_numbers(function, arguments)
    if any(map(is_sparse, arguments)):
        return sparse.apply_elementwise(function, arguments)
    if all(isinstance(each, Scalar) for each in arguments):
        return Tensor(view_of(getattr(np, function)(*arguments)))
    if any(map(symmetric_of, arguments)):
        mixed = [each if _is_number(each) else symmetric_of(each) or view_of(each) for each in arguments]
        return tensor_of(symmetric_elementwise(function, mixed))
    operands = [each if _is_number(each) else view_of(each) for each in arguments]
    return Tensor(elementwise(function, *without_windowed_constants(operands)))


def _convert_traced_numbers(function: str, arguments: Sequence[TensorLike]) -> tuple[TensorLike, ...]:
    """Give each traced Python number the dtype that NumPy would convert it to."""
    dtypes = conversion_dtypes(function, [_sample_of(each) for each in arguments])
    converted = []
    for argument, dtype in zip(arguments, dtypes, strict=True):
        if isinstance(argument, TracedNumber):
            # NumPy compares integers exactly, even where the array's dtype cannot hold the number.
            is_exact = function in COMPARISONS and dtype.kind in "iu"
            converted.append(argument.as_tensor(argument.dtype if is_exact else dtype))
        else:
            converted.append(argument)
    return tuple(converted)


def _sample_of(x: TensorLike) -> Any:
    """Return a number or a small array that promotes as this operand does."""
    if isinstance(x, TracedNumber):
        return x.sample
    return x if _is_number(x) else np.ones(1, operand_of(x).dtype)


def _is_number(x: Any) -> bool:
    is_numpy_number = isinstance(x, np.generic) and (x.dtype.kind in "biufc" or is_bfloat16(x.dtype))
    return is_numpy_number or isinstance(x, int | float | complex)
