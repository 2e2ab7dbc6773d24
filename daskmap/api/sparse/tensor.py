"""Lazy sparse and semi-sparse Tensors, and the operations that keep them so."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from daskmap.api.arguments import densify_error, optional_dtype, refuse_out, unpack_varargs
from daskmap.api.computable import Unflatten
from daskmap.api.options import Options
from daskmap.api.sparse.array import SparseArray
from daskmap.api.sparse.layout_cache import SparseLayoutCache
from daskmap.api.tensor import Tensor, TensorLike, view_of
from daskmap.errors import LIMITS, LimitExceeded
from daskmap.io.sparse.inputs import Contents, Frozen, Referred
from daskmap.kernels.arrays import is_sparse
from daskmap.kernels.checks import numeric_dtype
from daskmap.kernels.formula import Scalar
from daskmap.kernels.sparse.choice import Method
from daskmap.kernels.transfer import to_device
from daskmap.ops import movement
from daskmap.ops.broadcasting import broadcast
from daskmap.ops.elementwise import astype, elementwise
from daskmap.ops.reduction import Axis, axes_of, mean_dtype
from daskmap.ops.sparse import contraction as sparse_contraction
from daskmap.ops.sparse.entries import Mapped, Sorted, Sparse, StoredEntries
from daskmap.ops.subscripts import Network, resolve
from daskmap.program.expr import working_dtype
from daskmap.program.op import DType, index_names
from daskmap.program.pattern import Order
from daskmap.program.values import View
from daskmap.runtime.free_memory import check_client_memory


class SparseTensor(Tensor):
    """A Tensor whose entries lie at some places along its sparse axes. It computes to a `SparseArray`."""

    def __init__(self, sparse: Sparse) -> None:
        self._sparse = sparse

    def __reduce__(self) -> tuple[Any, ...]:
        return SparseTensor, (self._sparse,)

    @property
    def _view(self) -> View:  # type: ignore[override]
        """Any dense operation asks for this."""
        if not _is_dense_in_effect(self._sparse):
            raise densify_error(self.shape)
        return self._sparse.dense()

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
        return self._sparse.sparse_axes

    @property
    def data(self) -> Tensor:
        """What its `SparseArray` will have under this name."""
        return Tensor(self._sparse.sorted().values)

    @property
    def nnz(self) -> int:
        return self.data.size

    @property
    def nbytes(self) -> int:
        return self.data.nbytes

    def __repr__(self) -> str:
        return f"<daskmap.Tensor shape={self.shape} dtype={self.dtype}, sparse along {self.sparse_axes}>"

    def _repr_html_(self) -> str:
        from daskmap.report.html.views import of_sparse

        return of_sparse(self._sparse)

    def _flatten(self) -> tuple[View, Unflatten]:
        own = self._sparse.sorted()
        return own.values, partial(_unflatten, own, self.sparse_axes)

    def _persist_without_a_run(self, options: Options) -> Self | None:
        if not isinstance(entries := self._sparse.entries, Frozen | Referred):
            return None
        return type(self)(
            replace(self._sparse, entries=Frozen(entries.contents, entries.name, SparseLayoutCache(options)))
        )

    def todense(self) -> Tensor:
        """A dense Tensor, which is lazy too."""
        if self.size > (most := LIMITS["elements in one tile"]):
            raise LimitExceeded(f"todense() takes at most {most:,} elements, not {self.shape}")
        check_client_memory(8 * math.prod(self._sparse.entries.extents), "Multiply it along more modes first.")
        return Tensor(self._sparse.dense())

    def transpose(self, *axes: Any) -> "SparseTensor":
        order = movement.permutation(self.shape, unpack_varargs(axes) if axes else None)
        return SparseTensor(replace(self._sparse, axes=tuple(self._sparse.axes[axis] for axis in order)))

    def astype(self, dtype: DTypeLike, *, copy: bool = True) -> "SparseTensor":
        target = numeric_dtype(dtype, "the result of astype")
        return self._mapped(partial(astype, dtype=target), target)

    def _mapped(self, function: Any, dtype: DType) -> "SparseTensor":
        entries = self._sparse.entries
        return SparseTensor(replace(self._sparse, entries=Mapped(entries, function, entries.block, dtype)))

    def sum(
        self, axis: Axis = None, dtype: DTypeLike | None = None, out: None = None, keepdims: bool = False
    ) -> Tensor:
        refuse_out(out, "sum")
        names, target = axis_names(self.ndim), np.ones(1, self.dtype).sum(dtype=optional_dtype(dtype)).dtype
        summed = [names[n] for n in axes_of(self.ndim, axis)]
        if not keepdims:
            kept = tuple(name for name in names if name not in summed)
            return contract(resolve([names], kept, [self.shape]), [self._sparse], target)
        # The axes that stay, with an extent of 1, come from a factor.
        units, one = tuple(name.upper() for name in summed), view_of(np.ones([1] * len(summed), target))
        output = tuple(name.upper() if name in summed else name for name in names)
        return contract(resolve([names, units], output, [self.shape, one.shape]), [self._sparse, one], target)

    def mean(
        self, axis: Axis = None, dtype: DTypeLike | None = None, out: None = None, keepdims: bool = False
    ) -> Tensor:
        count = math.prod(self.shape[n] for n in axes_of(self.ndim, axis))
        target = mean_dtype(self.dtype, optional_dtype(dtype))
        return (self.sum(axis, working_dtype(target), out, keepdims) / float(count)).astype(target)


def _unflatten(own: Sorted, sparse_axes: Order, data: Any) -> SparseArray | SparseTensor:
    if not isinstance(data, View):
        return SparseArray(own.pattern, data, sparse_axes)
    return SparseTensor(Sparse.of(StoredEntries(replace(own, values=data)), sparse_axes))


def axis_names(count: int) -> tuple[str, ...]:
    """The letters stop before r, which a sparse product's dense axes take."""
    return index_names(count, "ijklmnopq")


def sparse_of(x: TensorLike, name: str | None = None) -> Sparse:
    """Return the expression of a sparse Tensor, of a SparseArray, or of another library's sparse array."""
    if isinstance(x, SparseTensor):
        return x._sparse
    if isinstance(x, SparseArray):
        contents = Contents(x._pattern, to_device(x.data, gpu=False).copy())
        return Sparse.of(Frozen(contents, name), x.sparse_axes)
    return Sparse.of(Referred(x, name), tuple(range(x.ndim)))


def common_dtype(operands: Sequence[View | Sparse]) -> DType:
    return np.result_type(*(each.dtype for each in operands))


def product(network: Network, operands: Sequence[View | Sparse], dtype: DType, method: Method | None = None) -> Sparse:
    """Of several sparse operands, all but one must be dense in effect."""
    sparse = {n: each for n, each in enumerate(operands) if isinstance(each, Sparse)}
    chosen, *others = [n for n, each in sparse.items() if not _is_dense_in_effect(each)] or [min(sparse)]
    if others:
        raise TypeError("this would densify a second sparse operand. Call todense() on it, or work on its .data.")
    taken = [sparse[n].dense() if n in sparse and n != chosen else each for n, each in enumerate(operands)]
    return sparse_contraction.contract(network, taken, dtype, method)


def _is_dense_in_effect(sparse: Sparse) -> bool:
    entries = sparse.entries
    return bool(entries.block or not entries.extents) and entries.is_compact


def contract(network: Network, operands: Sequence[View | Sparse], dtype: DType) -> Tensor:
    """Return an einsum with a sparse operand. The result is dense if that takes about as little memory."""
    made = product(network, operands, dtype)
    return Tensor(made.dense()) if made.entries.is_compact else SparseTensor(made)


def apply_elementwise(function: str, arguments: Sequence[TensorLike]) -> Tensor:
    """An elementwise function with a sparse argument."""
    operands = [_as_operand(each) for each in arguments]
    tensors = [each for each in operands if isinstance(each, View | Sparse)]
    if len(set(tensors)) == 1 and isinstance(only := tensors[0], Sparse):
        operands = [only if isinstance(each, Sparse) else each for each in operands]
        with np.errstate(all="ignore"):
            of_zero = getattr(np, function)(*(np.zeros(1, only.dtype) if each is only else each for each in operands))
        if of_zero[0] == 0:
            on_values = partial(_on_values, function, [None if each is only else each for each in operands])
            return SparseTensor(only)._mapped(on_values, of_zero.dtype)
    elif function == "divide" and isinstance(operands[0], Sparse) and isinstance(divisor := operands[1], View):
        dtype = np.divide(*(np.ones(1, each.dtype) for each in tensors)).dtype
        return apply_elementwise("multiply", [arguments[0], 1 / Tensor(divisor).astype(dtype)])
    elif function == "multiply":
        names = axis_names(len(broadcast(function, [each.shape for each in tensors])))
        terms = [names[len(names) - len(each.shape) :] for each in tensors]
        network = resolve(terms, names, [each.shape for each in tensors])
        return SparseTensor(product(network, tensors, common_dtype(tensors)))
    return Tensor(elementwise(function, *(SparseTensor(x)._view if isinstance(x, Sparse) else x for x in operands)))


def _as_operand(x: TensorLike) -> Any:
    if isinstance(x, Scalar):
        return x
    return sparse_of(x) if is_sparse(x) else view_of(x)


def _on_values(function: str, scalars: Sequence[Any], values: View) -> View:
    return elementwise(function, *(values if each is None else each for each in scalars))
