"""Lazy sparse and semi-sparse Tensors, and the operations that keep them so."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from daskmap.api.arguments import densify_error, optional_dtype, refuse_out, unpack_varargs
from daskmap.api.computable import Unflatten
from daskmap.api.handles import Handle
from daskmap.api.options import Options
from daskmap.api.sparse.array import SparseArray
from daskmap.api.sparse.layout_cache import SparseLayoutCache
from daskmap.api.tensor import Tensor, TensorLike, view_of
from daskmap.errors import LIMITS, LimitExceeded
from daskmap.io.sparse.inputs import FrozenEntries, ReferencedEntries, SparseContents
from daskmap.kernels.arrays import is_sparse
from daskmap.kernels.formula import Scalar
from daskmap.kernels.sparse.choice import Method
from daskmap.kernels.transfer import to_device
from daskmap.ops import movement
from daskmap.ops.broadcasting import broadcast_shapes
from daskmap.ops.elementwise import astype, elementwise
from daskmap.ops.reduction import Axis, axes_of, mean_dtype
from daskmap.ops.sparse import contraction as sparse_contraction
from daskmap.ops.sparse.entries import MappedEntries, SortedEntries, Sparse, StoredEntries
from daskmap.ops.subscripts import Network, resolve
from daskmap.program.expr import working_dtype
from daskmap.program.op import DType, index_names
from daskmap.program.pattern import Order
from daskmap.program.values import View
from daskmap.runtime.free_memory import check_client_memory

_TABLE_BYTES_PER_BLOCK = 8
"""To densify a tensor, the client builds a table with an int64 for every coordinate of its sparse axes."""


class SparseTensor(Tensor):
    """A Tensor that has entries at only some coordinates along its sparse axes. It computes to a `SparseArray`.

    It takes `ttm`, contractions with dense tensors, transposes, `sum`, `mean`, and elementwise functions that keep
    zeros zero. Anything else raises `TypeError`, unless `todense` is called first.

    The exception is a *compact* semi-sparse Tensor, which is densified as needed; a compact contraction is dense at
    once. It has at most one sparse axis, and its dense form has at most 2**22 elements plus 16 for each element of its
    stored values and of its largest factor.

    `t / dense` multiplies by the reciprocal, so its last bit can differ from NumPy's, and a denormal divisor overflows.
    """

    def __init__(self, sparse: Sparse) -> None:
        Handle.__init__(self)
        self._sparse = sparse

    def __reduce__(self) -> tuple[Any, ...]:
        return SparseTensor, (self._sparse,)

    @property
    def _view(self) -> View:  # type: ignore[override]
        """The dense expression, which every dense operation asks for. It is refused unless it takes little memory."""
        if not _is_dense_in_effect(self._sparse):
            raise densify_error(self.shape)
        return self._sparse.to_dense()

    @property
    def shape(self) -> tuple[int, ...]:
        return self._sparse.shape

    @property
    def dtype(self) -> DType:
        return self._sparse.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def sparse_axes(self) -> tuple[int, ...]:
        """The axes along which only some coordinates have entries."""
        return self._sparse.sparse_axes

    @property
    def data(self) -> Tensor:
        """The stored values, as a dense Tensor that computes to the `data` of its `SparseArray`."""
        return Tensor(self._sparse.sort().values)._as_view_of(self)

    @property
    def nnz(self) -> int:
        """The number of values that it stores, any zeros among them included."""
        return self.data.size

    @property
    def nbytes(self) -> int:
        """The bytes of the stored values, without their coordinates."""
        return self.data.nbytes

    def __repr__(self) -> str:
        return f"<daskmap.Tensor shape={self.shape} dtype={self.dtype}, sparse along {self.sparse_axes}>"

    def _repr_html_(self) -> str:
        from daskmap.report.html.views import render_sparse

        return render_sparse(self._sparse)

    def _flatten(self) -> tuple[View, Unflatten]:
        entries = self._sparse.sort()
        return entries.values, partial(_unflatten, entries, self.sparse_axes)

    def _persist_without_a_run(self, options: Options) -> Self | None:
        """Freeze the values of an input. Each of its layouts goes to the workers when it is first used."""
        entries = self._sparse.entries
        if not isinstance(entries, FrozenEntries | ReferencedEntries):
            return None
        frozen = FrozenEntries(entries.contents, entries.name, SparseLayoutCache(options))
        return type(self)(replace(self._sparse, entries=frozen))

    def todense(self) -> Tensor:
        limit = LIMITS["elements in one tile"]
        if self.size > limit:
            raise LimitExceeded(f"todense() takes at most {limit:,} elements, not {self.shape}")
        table_bytes = _TABLE_BYTES_PER_BLOCK * math.prod(self._sparse.entries.extents)
        check_client_memory(table_bytes, "Multiply it along more modes first.")
        return Tensor(self._sparse.to_dense())

    def copy(self, order: str = "K", subok: bool = False) -> Self:
        return type(self)(self._sparse)

    def _check_assignable(self) -> None:
        raise TypeError("a sparse Tensor cannot be assigned into. Assign into its todense(), or build a new one.")

    def transpose(self, *axes: Any) -> "SparseTensor":
        order = movement.permutation(self.shape, unpack_varargs(axes) if axes else None)
        stored_axes = tuple(self._sparse.axes[axis] for axis in order)
        return SparseTensor(replace(self._sparse, axes=stored_axes))

    def _convert(self, dtype: DType) -> "SparseTensor":
        return _map_values(self._sparse, partial(astype, dtype=dtype), dtype)

    def sum(
        self, axis: Axis = None, dtype: DTypeLike | None = None, out: None = None, keepdims: bool = False
    ) -> Tensor:
        refuse_out(out, "sum")
        names = axis_names(self.ndim)
        target = np.ones(1, self.dtype).sum(dtype=optional_dtype(dtype)).dtype
        summed = [names[each] for each in axes_of(self.ndim, axis)]
        if not keepdims:
            kept = tuple(name for name in names if name not in summed)
            return contract(resolve([names], kept, [self.shape]), [self._sparse], target)
        # The axes that stay, with an extent of 1, come from a factor.
        one = view_of(np.ones([1] * len(summed), target))
        unit_names = tuple(name.upper() for name in summed)
        output = tuple(name.upper() if name in summed else name for name in names)
        network = resolve([names, unit_names], output, [self.shape, one.shape])
        return contract(network, [self._sparse, one], target)

    def mean(
        self, axis: Axis = None, dtype: DTypeLike | None = None, out: None = None, keepdims: bool = False
    ) -> Tensor:
        count = math.prod(self.shape[each] for each in axes_of(self.ndim, axis))
        target = mean_dtype(self.dtype, optional_dtype(dtype))
        total = self.sum(axis, working_dtype(target), out, keepdims)
        return (total / float(count)).astype(target)


def _unflatten(entries: SortedEntries, sparse_axes: Order, values: Any) -> SparseArray | SparseTensor:
    """Join the pattern of the entries to their values, which are a computed array or a View of persisted tiles."""
    if not isinstance(values, View):
        return SparseArray(entries.pattern, values, sparse_axes)
    stored = StoredEntries(replace(entries, values=values))
    return SparseTensor(Sparse.of(stored, sparse_axes))


def axis_names(count: int) -> tuple[str, ...]:
    """Return the index names of a sparse tensor's axes. They stop before r, which a product's dense axes take."""
    return index_names(count, "ijklmnopq")


def sparse_of(x: TensorLike, name: str | None = None) -> Sparse:
    """Return the expression of a sparse Tensor, of a SparseArray, or of another library's sparse array."""
    if isinstance(x, SparseTensor):
        return x._sparse
    if isinstance(x, SparseArray):
        contents = SparseContents(x._pattern, to_device(x.data, gpu=False).copy())
        return Sparse.of(FrozenEntries(contents, name), x.sparse_axes)
    return Sparse.of(ReferencedEntries(x, name), tuple(range(x.ndim)))


def common_dtype(operands: Sequence[View | Sparse]) -> DType:
    """Return the dtype that NumPy promotes the operands to."""
    return np.result_type(*(each.dtype for each in operands))


def product(network: Network, operands: Sequence[View | Sparse], dtype: DType, method: Method | None = None) -> Sparse:
    """Return an einsum with a sparse operand, as a sparse expression. Any other sparse one must be dense in effect."""
    sparse = {position: each for position, each in enumerate(operands) if isinstance(each, Sparse)}
    must_stay_sparse = [position for position, each in sparse.items() if not _is_dense_in_effect(each)]
    if len(must_stay_sparse) > 1:
        raise TypeError("this would densify a second sparse operand. Call todense() on it, or work on its .data.")
    stays_sparse = min(must_stay_sparse or sparse)
    factors = list(operands)
    for position, each in sparse.items():
        if position != stays_sparse:
            factors[position] = each.to_dense()
    return sparse_contraction.contract(network, factors, dtype, method)


def _is_dense_in_effect(sparse: Sparse) -> bool:
    """Return whether it may be densified unasked: it is semi-sparse or has no axes, and its dense form is not vast."""
    entries = sparse.entries
    is_all_sparse = bool(entries.extents) and not entries.block
    return not is_all_sparse and entries.is_compact


def contract(network: Network, operands: Sequence[View | Sparse], dtype: DType) -> Tensor:
    """Return an einsum with a sparse operand. The result is dense if that takes about as little memory."""
    result = product(network, operands, dtype)
    return Tensor(result.to_dense()) if result.entries.is_compact else SparseTensor(result)


def apply_elementwise(function: str, arguments: Sequence[TensorLike]) -> Tensor:
    """Apply the NumPy function of this name to arguments of which one is sparse. Stay sparse if zeros stay zero."""
    operands = [_as_operand(each) for each in arguments]
    tensors = [each for each in operands if isinstance(each, View | Sparse)]
    first = tensors[0]
    if len(set(tensors)) == 1 and isinstance(first, Sparse):
        operands = [first if isinstance(each, Sparse) else each for each in operands]
        result = _apply_to_stored_values(function, first, operands)
        if result is not None:
            return result
    elif function == "divide" and isinstance(operands[0], Sparse) and isinstance(operands[1], View):
        dtype = np.divide(*(np.ones(1, each.dtype) for each in tensors)).dtype
        reciprocal = 1 / Tensor(operands[1]).astype(dtype)
        return apply_elementwise("multiply", [arguments[0], reciprocal])
    elif function == "multiply":
        return _multiply(tensors)
    # The result is dense, so `_view` refuses each sparse operand that is not dense in effect.
    dense = [SparseTensor(each)._view if isinstance(each, Sparse) else each for each in operands]
    return Tensor(elementwise(function, *dense))


def _as_operand(x: TensorLike) -> Any:
    """Return a scalar as it is, and the dense or sparse expression of anything else."""
    if isinstance(x, Scalar):
        return x
    return sparse_of(x) if is_sparse(x) else view_of(x)


def _apply_to_stored_values(function: str, sparse: Sparse, operands: Sequence[Any]) -> SparseTensor | None:
    """Apply a function of one sparse tensor and scalars. Return None if it does not take 0 to 0."""
    zero = np.zeros(1, sparse.dtype)
    with np.errstate(all="ignore"):
        at_zero = getattr(np, function)(*(zero if each is sparse else each for each in operands))
    if at_zero[0] != 0:
        return None
    scalars = [None if each is sparse else each for each in operands]
    return _map_values(sparse, partial(_call_with_values, function, scalars), at_zero.dtype)


def _call_with_values(function: str, scalars: Sequence[Any], values: View) -> View:
    """Apply the function to the scalars, with the values in place of each None."""
    return elementwise(function, *(values if each is None else each for each in scalars))


def _map_values(sparse: Sparse, function: Callable[[View], View], dtype: DType) -> SparseTensor:
    """Return a tensor of the same pattern, whose values are a function of the stored ones."""
    entries = MappedEntries(sparse.entries, function, sparse.entries.block, dtype)
    return SparseTensor(replace(sparse, entries=entries))


def _multiply(tensors: Sequence[View | Sparse]) -> SparseTensor:
    """Multiply tensors elementwise, as an einsum that sums over no index."""
    shapes = [each.shape for each in tensors]
    names = axis_names(len(broadcast_shapes("multiply", shapes)))
    terms = [names[len(names) - len(shape) :] for shape in shapes]
    network = resolve(terms, names, shapes)
    return SparseTensor(product(network, tensors, common_dtype(tensors)))
