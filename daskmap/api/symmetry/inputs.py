"""Gives inputs the symmetry that is declared for them, and checks their data."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from daskmap.api.symmetries import Symmetry
from daskmap.api.symmetry.tensor import SymmetricTensor, with_form
from daskmap.api.tensor import Tensor, view_of
from daskmap.io.functions import FunctionSource
from daskmap.io.sources import ArraySource
from daskmap.io.symmetry import Form, StoredBlocks
from daskmap.io.zarr.arrays import ZarrSource
from daskmap.kernels.arrays import on_gpu, permute
from daskmap.kernels.symmetry.claims import Claim, PassIfTrue, refuse, tolerance
from daskmap.kernels.symmetry.copies import copying_dtype
from daskmap.kernels.symmetry.regather import Regather
from daskmap.kernels.transpose import as_contiguous
from daskmap.ops.movement import materialise
from daskmap.ops.symmetry.nodes import number_long_axes
from daskmap.ops.symmetry.regathering import pack
from daskmap.ops.symmetry.selecting import structure_without_unit_axes
from daskmap.program.access import Access
from daskmap.program.box import Shape, Slices, blocks, grow_block, slices_of, whole
from daskmap.program.expr import is_inexact
from daskmap.program.op import Array, Op, Write, make_indices
from daskmap.program.symmetry.selection import Selection
from daskmap.program.symmetry.structure import BlockStructure, PositionLaw
from daskmap.program.symmetry.tables import number_rows
from daskmap.program.values import View, result

_SLAB_ELEMENTS = 1 << 20
"""An array in memory is checked in parts of so many elements."""


def form_of(symmetry: Symmetry, shape: Shape) -> Form | None:
    """Return the form of a tensor with this symmetry, or None if it has too few elements to have one."""
    if not isinstance(symmetry, Symmetry):
        raise TypeError(f"symmetry must be a daskmap.Symmetry, not a {type(symmetry).__name__}")
    laws, group = symmetry._for_shape(shape)
    if math.prod(shape) <= 1:
        return None
    return Form(structure_without_unit_axes(shape, laws, group), number_long_axes(shape))


def make_stored(symmetry: Symmetry | None, shape: Shape, make: Callable[[Shape], Tensor]) -> Tensor:
    """Return a tensor of this shape and symmetry, whose stored elements a function makes from their shape."""
    form = None if symmetry is None else form_of(symmetry, shape)
    return with_form(form, view_of(make(form.structure.stored_shape)), symmetry) if form else make(shape)


def from_source(source: FunctionSource, symmetry: Symmetry | None) -> Tensor:
    """Return the tensor that a user's function makes. Its symmetry is taken on trust."""
    form = None if symmetry is None else form_of(symmetry, source.shape)
    if not form:
        return Tensor(View.of(source))
    maker = StoredBlocks(source, form.structure)
    if not maker.is_worthwhile:
        return with_form(form, View.of(pack(_squeezed(View.of(source)), form.structure)), symmetry)
    shape = form.structure.stored_shape
    return with_form(form, View.of(FunctionSource(shape, source.dtype, None, maker, whole(shape))), symmetry)


def as_opened(view: View) -> Tensor:
    """Return the Tensor of an input. A checkpoint has the symmetry that it was written with."""
    form = view.value.form if isinstance(view.value, ZarrSource) else None
    return with_form(form, view) if form else Tensor(view)


def declare(tensor: Tensor, symmetry: Symmetry, name: str | None) -> Tensor:
    """Return the tensor with this symmetry. An array in memory is checked now, and anything else as it runs."""
    form = form_of(symmetry, tensor.shape)
    if isinstance(tensor, SymmetricTensor) and tensor.symmetry == symmetry:
        return tensor
    if not tensor.size:
        return tensor
    view = view_of(tensor)
    claims = _Claims.of(symmetry, tensor.shape, name or getattr(view.value, "name", None) or "the tensor")
    if not isinstance(view.value, ArraySource) or on_gpu(view.value.array):
        stored = claims.guard(View.of(pack(_squeezed(view), form.structure)) if form else view, Tensor(view))
        return with_form(form, stored, symmetry) if form else Tensor(stored)
    array = permute(view.value.array, view.axes)
    claims.check_now(array)
    if not form:
        return tensor
    packed = _pack_now(array, form.structure)
    return with_form(form, View.of(ArraySource(packed.shape, packed.dtype, name, packed)), symmetry)


def _squeezed(view: View) -> View:
    return view.select([axis for axis, extent in enumerate(view.shape) if extent != 1])


def _pack_now(array: Array, structure: BlockStructure) -> Array:
    selection = Selection.of(BlockStructure.of_dense(structure.extents), structure)
    kernel = Regather(selection, copying_dtype(array.dtype), has_flat_axes=(True, False))
    return as_contiguous(kernel(whole(structure.stored_shape + structure.extents), array), array.dtype)


class _Claims(NamedTuple):
    """What a symmetry says of a dense tensor. Its formulas take NumPy arrays and Tensors alike."""

    name: str
    claims: tuple[Claim, ...]
    halves: tuple[Array, ...]
    """Two arrays that broadcast to the tensor's shape, and are equal just where the charges add up."""

    @classmethod
    def of(cls, symmetry: Symmetry, shape: Shape, name: str) -> "_Claims":
        laws, _ = symmetry._for_shape(shape)
        if not laws:
            return cls(name, symmetry._permutations, ())
        return cls(name, (None, *symmetry._permutations), _charges_of_halves(laws, shape))

    def _errors(self, claim: Claim, x: Any, part: Callable[[Any], Any]) -> Any:
        """Return by how much each element of a part of `x` misses a claim. A NaN is right only beside another."""
        own = part(x)
        if claim is None:
            needed, offered = map(part, self.halves)
            expected = np.where(needed == offered, own, own.dtype.type(0))
        else:
            expected = part(x.transpose(claim.axes))
            expected = -expected if claim.sign < 0 and x.dtype.kind != "b" else expected
        if not is_inexact(x.dtype):
            is_negated_truth = claim is not None and claim.sign < 0 and x.dtype.kind == "b"
            return np.where(own if is_negated_truth else own != expected, np.maximum(abs(1.0 * own - expected), 1), 0)
        errors = abs(own - expected)
        is_right = (own == expected) | (np.isnan(own) & np.isnan(expected))
        return np.where(is_right, 0, np.where(np.isnan(errors), np.inf, errors))

    def check_now(self, array: Array) -> None:
        """Raise `ValueError` if the array breaks a claim."""
        slab_shape = grow_block((1,) * array.ndim, array.shape, _SLAB_ELEMENTS)
        slabs = list(map(slices_of, blocks(whole(array.shape), slab_shape)))
        limit = tolerance(array.dtype) * max(float(_largest_magnitude(array[slab])) for slab in slabs)
        for claim in self.claims:
            for slab in slabs:
                with np.errstate(all="ignore"):
                    errors = self._errors(claim, array, partial(_slab_of, array.shape, slab))
                if errors.max() > limit:
                    within = np.unravel_index(errors.argmax(), errors.shape)
                    element = tuple(int(own + each.start) for own, each in zip(within, slab, strict=True))
                    raise refuse(claim, self.name, element, float(errors.max()))

    def guard(self, stored: View, dense: Tensor) -> View:
        """Return the stored elements behind a step that raises `ValueError` if the dense tensor breaks a claim."""
        findings = [_largest_magnitude(dense)]
        for claim in self.claims:
            errors = self._errors(claim, dense, lambda each: Tensor(view_of(each)))
            findings += [errors.max(), errors.argmax()]
        scalars = [materialise(view_of(each)).value for each in findings]
        value = materialise(stored).value
        axes = tuple(range(len(value.shape)))
        op = Op(
            label="check symmetry",
            indices=make_indices(value.shape),
            reads=(Access.along(axes), *[Access(())] * len(scalars)),
            writes=(Write(axes, value.dtype),),
            kernel=PassIfTrue(self.name, dense.shape, self.claims),
        )
        return result(op, value, *scalars)


def _slab_of(shape: Shape, slab: Slices, array: Array) -> Array:
    return np.broadcast_to(array, shape)[slab]


def _largest_magnitude(x: Any) -> Any:
    """Return that of the finite elements."""
    return np.where(np.isfinite(x), abs(x), 0).max()


def _charges_of_halves(laws: Sequence[PositionLaw], shape: Shape) -> tuple[Array, ...]:
    """Return a number for the charges that the first axes need of the others, and for those that the others have."""
    middle = min(range(len(shape) + 1), key=lambda axis: math.prod(shape[:axis]) + math.prod(shape[axis:]))
    ones = (1,) * len(shape)
    shapes = shape[:middle] + ones[middle:], ones[:middle] + shape[middle:]
    columns = []
    for law in laws:
        along_axes = np.ix_(*law.charges)
        sums = np.ravel(law.total - sum(along_axes[:middle])), np.ravel(sum(along_axes[middle:]))
        columns.append(np.concatenate(sums) % law.modulus if law.modulus else np.concatenate(sums))
    numbers = np.split(number_rows(np.column_stack(columns)).astype(np.int32), [math.prod(shapes[0])])
    return tuple(each.reshape(own) for each, own in zip(numbers, shapes, strict=True))
