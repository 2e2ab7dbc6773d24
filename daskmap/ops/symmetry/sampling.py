"""Evaluates a dense elementwise expression, such as an energy denominator, only where a structure stores elements."""

import math
from collections import Counter
from collections.abc import Hashable
from functools import cache

import numpy as np

from daskmap.kernels.formula import Formula, Scalar
from daskmap.ops.elementwise import elementwise, elementwise_op
from daskmap.ops.indexing.constants import constant
from daskmap.ops.symmetry.nodes import Addend, Node, Operand, add_up, key_of
from daskmap.ops.symmetry.regathering import pack, wrap_dense
from daskmap.program.access import Axes
from daskmap.program.expr import FLOAT32
from daskmap.program.op import Primitive
from daskmap.program.symmetry.groups import Permutation
from daskmap.program.symmetry.structure import BlockStructure
from daskmap.program.values import OpResult, Value, View, result

_DEEPEST = 16
"""An operation that lies deeper in an expression counts as an input."""
_SMALL_MULTIPLE = 8
"""A part with at most so many times the root of the stored elements is computed as it is."""
_COMMUTATIVE = ("multiply", "maximum", "minimum")


def _parts_of(value: Value, indices: Axes) -> tuple[Formula, list[tuple[Value, Axes]]] | None:
    """If the value is a formula, return that, and its operands with the index along each of their axes."""
    if not isinstance(value, OpResult) or value.op.primitive is not Primitive.ELEMENTWISE:
        return None
    formula = value.op.kernel
    assert isinstance(formula, Formula)
    along = (tuple(None if axis is None else indices[axis] for axis in axes) for axes in formula.operands)
    return formula, list(zip(value.inputs, along, strict=True))


def _signed_operands(value: Value, indices: Axes) -> list[tuple[int, Value, Axes]]:
    """If the value is the sum or the difference of tensors of its dtype, and perhaps 0, return each with its sign."""
    if not (parts := _parts_of(value, indices)):
        return []
    formula, operands = parts
    expr = formula.expr
    assert isinstance(value, OpResult)
    are_alike = all(each.op in ("operand", "scalar") and each.dtype == value.dtype for each in expr.args)
    if expr.op not in ("add", "subtract") or not are_alike or any(value.op.scalars) or value.dtype.char not in "fdFD":
        return []
    signs = 1, -1 if expr.op == "subtract" else 1
    reads: list[tuple[int, int]] = [(sign, arg.value) for sign, arg in zip(signs, expr.args, strict=True) if arg.varies]
    return [(sign, *operands[read]) for sign, read in reads]


def is_invariant(value: Value, indices: Axes, permutation: Permutation) -> bool:
    """Return whether an expression is the same one when its indices are permuted, but for the order of sums."""

    @cache
    def terms_of(value: Value, indices: Axes, depth: int) -> frozenset[tuple[Hashable, int]]:
        parts = _parts_of(value, indices)
        if not parts or depth == _DEEPEST:
            return frozenset([((key_of(value), indices), 1)])
        terms: Counter[Hashable] = Counter()
        for sign, *operand in _signed_operands(value, indices):
            terms.update({term: sign * count for term, count in terms_of(*operand, depth + 1)})
        if terms:
            return frozenset(terms.items())
        assert isinstance(value, OpResult)
        formula, operands = parts
        arguments = tuple(terms_of(*operand, depth + 1) for operand in operands)
        is_commutative = formula.expr.op in _COMMUTATIVE and [each.op for each in formula.expr.args] == ["operand"] * 2
        scalars = tuple(each.tobytes() for each in value.op.scalars)
        return frozenset([((formula.expr, scalars, frozenset(arguments) if is_commutative else arguments), 1)])

    permuted = tuple(None if index is None else permutation.axes[index] for index in indices)
    return terms_of(value, indices, 0) == terms_of(value, permuted, 0)


def sample(value: Value, indices: Axes, structure: BlockStructure) -> Value:
    """Return the blocks that a structure stores of a dense expression. Their padding may hold anything."""
    bandings = dict(enumerate(structure.bandings))
    identity = structure.group[0].axes
    stored_axes = tuple(range(len(structure.stored_shape)))

    def addend_of(stored: Value) -> list[Addend]:
        return [Addend(1, (Operand(Node(structure, stored.dtype, stored), identity),))]

    @cache
    def addends_of(value: Value, indices: Axes, depth: int) -> list[Addend]:
        parts = _parts_of(value, indices)
        is_small = math.prod(value.shape) <= _SMALL_MULTIPLE * math.sqrt(structure.stored_size)
        if not parts or depth == _DEEPEST or (is_small and depth) or math.prod(value.shape) == 1:
            return leaf_addends(value, indices)
        signed = _signed_operands(value, indices)
        if signed and all(math.prod(operand.shape) > 1 for _, operand, _ in signed):
            return [
                each._replace(coefficient=sign * each.coefficient)
                for sign, *operand in signed
                for each in addends_of(*operand, depth + 1)
            ]
        assert isinstance(value, OpResult)
        formula, operands = parts
        inputs = [own if math.prod(own.shape) == 1 else stored_of(own, along, depth + 1) for own, along in operands]
        axes = tuple((None,) * len(own.shape) if math.prod(own.shape) == 1 else stored_axes for own, _ in operands)
        op = elementwise_op(value.op.label, structure.stored_shape, Formula(formula.expr, axes), value.op.scalars)
        return addend_of(result(op, *inputs).value)

    def leaf_addends(value: Value, indices: Axes) -> list[Addend]:
        if all(index in indices for index in identity):
            return addend_of(pack(View(value, tuple(map(indices.index, identity))), structure))
        return [Addend(1, (wrap_dense(View.of(value), indices, bandings),))]

    def stored_of(value: Value, indices: Axes, depth: int) -> Value:
        return add_up(addends_of(value, indices, depth), structure, value.dtype, "")

    return stored_of(value, indices, 0)


def fill_padding(stored: View, structure: BlockStructure, filler: View | Scalar) -> View:
    """Return a stored tensor with this number in its padding."""
    bandings = dict(enumerate(structure.bandings))
    padded = [axis for axis, banding in bandings.items() if banding.is_padded]
    if not padded:
        return stored
    ones = (wrap_dense(constant(np.ones(bandings[axis].extent, FLOAT32)), [axis], bandings) for axis in padded)
    count = View.of(add_up([Addend(1, (each,)) for each in ones], structure, FLOAT32, ""))
    return elementwise("where", elementwise("equal", count, len(padded)), stored, filler)
