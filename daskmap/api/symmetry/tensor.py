"""Tensors that store only the blocks which their symmetry needs."""

import math
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from daskmap.api.arguments import optional_dtype, refuse_out, unpack_varargs
from daskmap.api.computable import Unflatten
from daskmap.api.handles import Handle
from daskmap.api.history import track
from daskmap.api.symmetries import Symmetry, symmetry_of
from daskmap.api.tensor import Tensor, TensorLike
from daskmap.io.symmetry import Form
from daskmap.io.tiles import Persisted
from daskmap.kernels.arithmetic import convert
from daskmap.kernels.arrays import permute
from daskmap.kernels.symmetry.copies import copying_dtype
from daskmap.kernels.symmetry.regather import Regather
from daskmap.ops import movement, reduction
from daskmap.ops.reduction import Axis
from daskmap.ops.subscripts import resolve
from daskmap.ops.symmetry import linear, reductions, reshaping, selecting
from daskmap.ops.symmetry.contraction import contract_symmetric
from daskmap.ops.symmetry.nodes import Node, Symmetric
from daskmap.ops.symmetry.regathering import unpack
from daskmap.program.box import collapse_axes, whole
from daskmap.program.expr import working_dtype
from daskmap.program.op import DType, index_names
from daskmap.program.symmetry.selection import Selection
from daskmap.program.symmetry.structure import BlockStructure
from daskmap.program.values import Value, View


class SymmetricTensor(Tensor):
    """A Tensor with a `symmetry`. An operation that has no symmetric form reads its dense expression."""

    def __init__(self, symmetric: Symmetric, declared: Symmetry | None = None) -> None:
        Handle.__init__(self)
        self._symmetric = symmetric
        self._declared = declared
        track(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return SymmetricTensor, (self._symmetric, self._declared)

    @cached_property
    def _view(self) -> View:  # type: ignore[override]
        return unpack(self._symmetric)

    def __setitem__(self, key: Any, value: TensorLike) -> None:
        """`t[...] = v` takes the symmetry of `v`, and so does `out=`."""
        is_whole = key is ... or (isinstance(key, slice) and key == slice(None))
        if not (is_whole and isinstance(value, SymmetricTensor) and value.shape == self.shape):
            return super().__setitem__(key, value)
        self._check_assignable()
        self._symmetric = linear.convert(value._symmetric, self.dtype)
        self._declared = None
        vars(self).pop("_view", None)

    def _set_view(self, view: View) -> None:
        """Any other assignment makes it an ordinary Tensor."""
        vars(self).clear()
        self.__class__ = Tensor  # type: ignore[assignment]
        self._set_view(view)

    def _held_values(self) -> list[Value]:
        return self._symmetric.node.held_values()

    @property
    def symmetry(self) -> Symmetry | None:
        return self._declared or symmetry_of(self._symmetric)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._symmetric.shape

    @property
    def dtype(self) -> DType:
        return self._symmetric.dtype

    @property
    def ndim(self) -> int:
        return len(self._symmetric.axes)

    @property
    def nbytes(self) -> int:
        """The bytes of the elements that it stores."""
        return self._symmetric.node.structure.stored_size * self.itemsize

    @property
    def _form(self) -> Form:
        return Form(self._symmetric.node.structure, self._symmetric.axes)

    def __repr__(self) -> str:
        node = self._symmetric.node
        name = getattr(node.value, "name", None)
        label = f" {name!r}" if name else ""
        state = "persisted" if isinstance(node.value, Persisted) else "lazy"
        stored = f"stores {100 * node.structure.density:.3g}%"
        return f"<daskmap.Tensor{label} shape={self.shape} dtype={self.dtype}, {stored}, {state}>"

    def _repr_html_(self) -> str:
        from daskmap.report.html.views import render_symmetric

        return render_symmetric(self._symmetric)

    def _flatten(self) -> tuple[View, Unflatten]:
        return View.of(self._symmetric.node.stored()), partial(unflatten, self._form, self._declared)

    @property
    def _unflattened_bytes(self) -> int:
        return self.size * self.itemsize

    def todense(self) -> Tensor:
        return Tensor(self._view)

    def copy(self, order: str = "K", subok: bool = False) -> Self:
        return type(self)(self._symmetric, self._declared)

    def transpose(self, *axes: Any) -> Tensor:
        order = movement.permutation(self.shape, unpack_varargs(axes) if axes else None)
        return SymmetricTensor(self._symmetric.select(order))._as_view_of(self)

    def _reshape(self, shape: Any) -> Tensor:
        reshaped = reshaping.reshape(self._symmetric, shape)
        return SymmetricTensor(reshaped) if reshaped else super()._reshape(shape)

    def _index(self, entries: tuple[Any, ...]) -> Tensor:
        picked = selecting.getitem(self._symmetric, entries)
        return tensor_of(picked) if picked else super()._index(entries)

    def _convert(self, dtype: DType) -> Tensor:
        return SymmetricTensor(linear.convert(self._symmetric, dtype))

    def _reduce(self, method: str, axis: Axis, out: None, keepdims: bool, dtype: DTypeLike | None = None) -> Tensor:
        refuse_out(out, method)
        axes = reduction.axes_of(self.ndim, axis)
        reduced: Symmetric | View | None = None
        if method == "sum":
            names = index_names(self.ndim)
            kept = tuple(name for number, name in enumerate(names) if number not in axes)
            target = np.ones(1, self.dtype).sum(dtype=optional_dtype(dtype)).dtype
            reduced = contract_symmetric(resolve([names], kept, [self.shape]), [self._symmetric], target)
        elif len(axes) == self.ndim:
            reduced = reductions.reduce_all(method, self._symmetric.node)
        if reduced is None:
            return super()._reduce(method, axis, out, keepdims, dtype)
        return (
            tensor_of(reduced).reshape(collapse_axes(self.shape, axes), copy=True) if keepdims else tensor_of(reduced)
        )

    def mean(
        self, axis: Axis = None, dtype: DTypeLike | None = None, out: None = None, keepdims: bool = False
    ) -> Tensor:
        count = math.prod(self.shape[each] for each in reduction.axes_of(self.ndim, axis))
        target = reduction.mean_dtype(self.dtype, optional_dtype(dtype))
        return (self.sum(axis, working_dtype(target), out, keepdims) / count).astype(target)


def tensor_of(expression: Symmetric | View) -> Tensor:
    """Return the Tensor of a symmetric or a dense expression."""
    return SymmetricTensor(expression) if isinstance(expression, Symmetric) else Tensor(expression)


def symmetric_of(x: TensorLike) -> Symmetric | None:
    """Return the expression of a symmetric Tensor, and None for anything else."""
    return x._symmetric if isinstance(x, SymmetricTensor) else None


def with_form(form: Form, stored: View, declared: Symmetry | None = None) -> SymmetricTensor:
    """Return the Tensor of this form that stores these elements."""
    value = movement.materialise(stored).value
    return SymmetricTensor(Symmetric(Node(form.structure, value.dtype, value), form.axes), declared)


def unflatten(form: Form, declared: Symmetry | None, stored: Any) -> Any:
    """Return the Tensor for a View of stored elements, and the dense array for an array of them."""
    if isinstance(stored, View):
        return with_form(form, stored, declared)
    extents = form.structure.extents
    selection = Selection.of(form.structure, BlockStructure.of_dense(extents))
    kernel = Regather(selection, copying_dtype(stored.dtype), has_flat_axes=(False, True))
    return permute(convert(kernel(whole(extents + stored.shape), stored), stored.dtype), form.axes)
