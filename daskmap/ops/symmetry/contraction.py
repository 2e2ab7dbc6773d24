"""Contractions with symmetric operands, as one product for each pair along a path."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from daskmap.kernels.symmetry.copies import copying_dtype
from daskmap.kernels.symmetry.weights import Weigh, block_weights
from daskmap.ops import contraction, reduction
from daskmap.ops.elementwise import astype, elementwise
from daskmap.ops.indexing.constants import constant
from daskmap.ops.movement import reshape
from daskmap.ops.paths import find_path, follow_path
from daskmap.ops.subscripts import Network, join
from daskmap.ops.symmetry.identities import add_identities, group_of, multiply_identities
from daskmap.ops.symmetry.linear import convert, laws_along
from daskmap.ops.symmetry.nodes import Addend, Node, Operand, Symmetric, add_up, number_long_axes
from daskmap.ops.symmetry.regathering import agree_on_bandings, unpack, wrap_dense
from daskmap.ops.symmetry.steps import CALLS_PER_TABLE
from daskmap.program.access import Access, axes_with
from daskmap.program.op import DType, Op, Write, make_indices
from daskmap.program.symmetry.groups import trivial_group
from daskmap.program.symmetry.laws import reduce_laws
from daskmap.program.symmetry.structure import BlockStructure
from daskmap.program.values import View, result

Names = tuple[str, ...]


class _Named(NamedTuple):
    """A tensor without axes of extent 1, and the name of the index along each axis."""

    tensor: View | Symmetric
    indices: Names


def contract_symmetric(
    network: Network, tensors: Sequence[View | Symmetric], dtype: DType, optimize: Any = True
) -> View | Symmetric:
    """Return the contraction of tensors of which some are symmetric. A result of one element is dense."""
    extents = dict(network.extents)
    if 0 in extents.values():
        return contraction.contract(network, list(map(as_dense, tensors)), dtype, optimize)
    output = tuple(name for name in network.output if extents[name] != 1)
    operands = []
    for tensor, names in zip(tensors, network.operands, strict=True):
        long = {axis: name for axis, name in enumerate(names) if name and extents[name] != 1}
        operands.append(_Named(tensor.select(list(long)), tuple(long.values())))

    def step(taken: list[_Named], kept: Names, is_last: bool) -> _Named:
        return _Named(_contract_named(taken, kept, dtype), kept)

    product = follow_path(find_path(network, optimize), operands, output, step)
    return product.tensor.select(number_long_axes(tuple(extents[name] for name in network.output)))


def as_dense(tensor: View | Symmetric) -> View:
    return unpack(tensor) if isinstance(tensor, Symmetric) else tensor


def _contract_named(operands: Sequence[_Named], output: Names, dtype: DType) -> View | Symmetric:
    """Return the contraction of one or two operands."""
    views = [tensor for tensor, _ in operands if isinstance(tensor, View)]
    if len(views) == len(operands):
        extents = {name: extent for tensor, names in operands for name, extent in zip(names, tensor.shape, strict=True)}
        network = Network(tuple(names for _, names in operands), output, tuple(extents.items()))
        return contraction.contract(network, views, dtype)
    if len(operands) == 1:
        return _contract_one(operands[0], output, dtype)
    first, second = (_sum_own_indices(own, other, output, dtype) for own, other in (operands, operands[::-1]))
    if isinstance(first.tensor, View) and isinstance(second.tensor, View):
        return _contract_named([first, second], output, dtype)
    return _multiply([first, second], output, dtype)


def _sum_own_indices(operand: _Named, other: _Named, output: Names, dtype: DType) -> _Named:
    """Sum an operand over the indices that nothing else has."""
    kept = tuple(dict.fromkeys(name for name in operand.indices if name in output or name in other.indices))
    return operand if set(kept) == set(operand.indices) else _Named(_contract_named([operand], kept, dtype), kept)


def _contract_one(operand: _Named, output: Names, dtype: DType) -> View | Symmetric:
    """Return a transpose, a diagonal or a sum of a symmetric tensor. The last two are its product with 1."""
    tensor, names = operand
    assert isinstance(tensor, Symmetric)
    if Counter(names) == Counter(output):
        return convert(tensor.select(axes_with(output, names)), dtype)
    if not output and len(set(names)) == len(names):
        return _sum_all(tensor.node, dtype)
    return _multiply([operand, _Named(constant(np.ones((), dtype)), ())], output, dtype)


def _multiply(named: Sequence[_Named], output: Names, dtype: DType) -> View | Symmetric:
    """Return the product of two operands, of which the first has every summed index."""
    names = list(dict.fromkeys([*output, *named[0].indices, *named[1].indices]))
    is_dot = not output and all(sorted(each.indices) == sorted(names) for each in named)
    if is_dot:
        product = _multiply(named, tuple(names), dtype)
        assert isinstance(product, Symmetric)
        return _sum_all(product.node, dtype)

    coefficient, operands = _as_operands(named, names, dtype)
    label = f"{','.join(join(each.indices) for each in named)}->{join(output)}"
    rank = len(output)
    by_index = {
        index: banding
        for node, indices in operands
        for index, banding in zip(indices, node.structure.bandings, strict=True)
    }
    bandings = [by_index[index] for index in range(len(names))]
    if not rank:
        scalar = add_up([Addend(coefficient, operands, label)], BlockStructure((), (), trivial_group(0)), dtype, label)
        return reshape(View.of(scalar), ())
    counts = tuple(map(len, bandings))
    laws = reduce_laws(tuple(law for operand in operands for law in laws_along(operand, counts)), len(names) - rank)
    identity = multiply_identities([(node.identity, node.atom, indices) for node, indices in operands], rank)
    identity = add_identities([(coefficient, identity, tuple(range(rank)))])
    group = group_of(identity, rank)
    structure = BlockStructure.of(bandings[:rank], laws, group)

    is_elementwise = len(names) == rank and any(len(set(indices)) == rank for _, indices in operands)
    if not is_elementwise:
        return Symmetric.of(Node(structure, dtype, [Addend(coefficient, operands, label)], identity, label))
    left, right = (
        View.of(add_up([Addend(scale, (operand,))], structure, dtype, label))
        for scale, operand in zip((coefficient, 1), operands, strict=True)
    )
    return Symmetric.of(Node(structure, dtype, elementwise("multiply", left, right).value, identity))


def _as_operands(named: Sequence[_Named], names: list[str], dtype: DType) -> tuple[float, tuple[Operand, ...]]:
    """Return the operands with one banding for each index, and the coefficient that has been taken out of them."""
    coefficient: float = 1
    indices = [axes_with(each.indices, names) for each in named]
    symmetric = {}
    for position, (tensor, _) in enumerate(named):
        if isinstance(tensor, Symmetric):
            is_exact = tensor.dtype.kind in "fc" and np.can_cast(tensor.dtype, dtype)
            node, own = (tensor if is_exact else convert(tensor, dtype)).operand(indices[position])
            while (multiple := node.as_multiple()) and node.may_lend_coefficients:
                coefficient *= multiple.coefficient
                node, inner = multiple.operands[0]
                own = tuple(own[axis] for axis in inner)
            symmetric[position] = Operand(node, own)
    agreed, bandings = agree_on_bandings(list(symmetric.values()))
    operands = dict(zip(symmetric, agreed, strict=True))
    for position, (tensor, _) in enumerate(named):
        if isinstance(tensor, View):
            castable = tensor if np.can_cast(tensor.dtype, dtype) else astype(tensor, dtype)
            operands[position] = wrap_dense(castable, indices[position], bandings)
    return coefficient, (operands[0], operands[1])


def _sum_all(node: Node, dtype: DType) -> View:
    """Return the sum of all elements, in which each stored block counts for all that it stands for."""
    node = convert(Symmetric.of(node), dtype).node
    stored = View.of(node.stored())
    if (block_weights(node.structure) != 1).any():
        axes = tuple(range(len(stored.shape)))
        working = copying_dtype(dtype)
        op = Op(
            label="weigh blocks",
            indices=make_indices(stored.shape),
            reads=(Access.along(axes),),
            writes=(Write(axes, working),),
            kernel=Weigh(node.structure, working),
            counted_flops=1,
            workspace=(working.itemsize,),
            calls=CALLS_PER_TABLE // 2,
        )
        stored = result(op, stored.value)
    return astype(reduction.reduce("sum", stored, None, False, stored.dtype), dtype)
