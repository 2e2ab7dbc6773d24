"""Reads the identity of a dense tensor from its expression.

So `t2 + einsum("ia,jb->ijab", t1, t1)` keeps the permutation of `t2`, though `t1` has no symmetry to declare.
"""

import math
from functools import cache
from typing import Any

from daskmap.kernels.formula import Formula
from daskmap.ops.symmetry.identities import (
    Atom,
    Identity,
    add_identities,
    identity_of,
    is_too_long,
    multiply_identities,
)
from daskmap.ops.symmetry.nodes import key_of
from daskmap.program.op import Primitive
from daskmap.program.symmetry.groups import trivial_group
from daskmap.program.values import OpResult, PathAlternatives, Value

_DEEPEST = 12
"""An operation that lies deeper in an expression counts as an atom."""


def dense_identity(root: Value) -> Identity:
    """Return the identity of a value without its axes of extent 1."""

    @cache
    def identity_at(value: Value, depth: int) -> Identity:
        value = value.default if isinstance(value, PathAlternatives) else value
        found = of_step(value, depth + 1) if depth < _DEEPEST and _is_plain_step(value) else None
        atom = _atom_of(value)
        return found if found and not is_too_long(found) else identity_of(atom.key, atom.group)

    def of_step(value: Any, depth: int) -> Identity | None:
        op = value.op
        operands = [
            (identity_at(each, depth), _atom_of(each), read.indices)
            for each, read in zip(value.inputs, op.reads, strict=True)
        ]
        rank = len(value.shape)
        if op.primitive is Primitive.CONTRACTION:
            return multiply_identities(operands, rank)
        assert isinstance(op.kernel, Formula)
        expr = op.kernel.expr
        used = [operands[each.value] for each in expr.args if each.op == "operand"]
        if expr.op == "multiply" and len(used) == 2:
            return multiply_identities(used, rank)
        coefficients = _coefficients(expr.op, len(used), op.scalars)
        if not coefficients or any(len(indices) < rank for _, _, indices in used):
            return None
        pairs = zip(coefficients, used, strict=True)
        return add_identities((scale, identity, indices) for scale, (identity, _, indices) in pairs)

    return identity_at(root, 0)


def _atom_of(value: Value) -> Atom:
    return Atom(key_of(value), trivial_group(sum(extent != 1 for extent in value.shape)))


def _is_plain_step(value: Value) -> bool:
    """Return whether it is a contraction or a formula of floats of one dtype, none with an axis of extent 1."""
    if not isinstance(value, OpResult) or value.op.primitive not in (Primitive.CONTRACTION, Primitive.ELEMENTWISE):
        return False
    tensors = value, *value.inputs
    return value.dtype.char in "fdFD" and all(
        each.dtype == value.dtype and min(each.shape, default=1) > 1 for each in tensors
    )


def _coefficients(function: str, operands: int, scalars: tuple[Any, ...]) -> list[float]:
    """Return what a linear function multiplies each of its tensors by, or nothing for any other function."""
    if operands == 2:
        return {"add": [1.0, 1.0], "subtract": [1.0, -1.0]}.get(function, [])
    if function == "multiply" and scalars and not scalars[0].imag and math.isfinite(scalars[0].real):
        return [float(scalars[0].real)]
    return [-1.0] if function == "negative" else []
