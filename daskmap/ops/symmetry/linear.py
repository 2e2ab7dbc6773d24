"""Linear combinations of symmetric tensors."""

from collections.abc import Sequence
from functools import reduce

from daskmap.ops.elementwise import astype
from daskmap.ops.symmetry.identities import add_identities, group_of
from daskmap.ops.symmetry.nodes import Addend, Node, Operand, Symmetric, add_up
from daskmap.ops.symmetry.regathering import agree_on_bandings
from daskmap.program.box import Shape
from daskmap.program.op import DType
from daskmap.program.symmetry.groups import extend, generate
from daskmap.program.symmetry.laws import Laws, common_laws, reduce_laws
from daskmap.program.symmetry.structure import BlockStructure
from daskmap.program.values import Value, View


def combine(parts: Sequence[tuple[float, Operand]], dtype: DType, cause: str) -> Node:
    """Return the sum of these multiples of operands, each of which has every index once."""
    operands, shared = common_structure([operand for _, operand in parts])
    pairs = [(coefficient, operand) for (coefficient, _), operand in zip(parts, operands, strict=True)]
    identity = add_identities((coefficient, node.identity, indices) for coefficient, (node, indices) in pairs)
    group = group_of(identity, shared.rank, shared.group)
    addends = [Addend(coefficient, (operand,)) for coefficient, operand in pairs]
    structure = BlockStructure.of(shared.bandings, shared.laws, group)
    return Node(structure, dtype, addends, identity, cause)


def common_structure(
    operands: Sequence[Operand], keeps_first_bandings: bool = False
) -> tuple[list[Operand], BlockStructure]:
    """Return the operands with one banding for each index, and the structure that they all have."""
    operands, by_index = agree_on_bandings(operands, keeps_first_bandings)
    rank = len(by_index)
    bandings = [by_index[index] for index in range(rank)]
    counts = tuple(map(len, bandings))
    laws = reduce(common_laws, (laws_along(operand, counts) for operand in operands))
    shared = set.intersection(*(set(extend(node.structure.group, indices, rank)) for node, indices in operands))
    return operands, BlockStructure.of(bandings, laws, generate(rank, sorted(shared)))


def store_as(operand: Operand, structure: BlockStructure, cause: str) -> Value:
    """Return the blocks that another structure, of the same bandings, stores of an operand."""
    return add_up([Addend(1, (operand,))], structure, operand.node.dtype, cause)


def convert(tensor: Symmetric, dtype: DType) -> Symmetric:
    """Return the tensor in another dtype."""
    if tensor.dtype == dtype:
        return tensor
    structure = tensor.node.structure
    stored = tensor.node.stored()
    # Negatives that wrap around, or that become True, are negatives no more.
    keeps_signs = tensor.dtype.kind not in "biu" and dtype.kind not in "biu"
    if not keeps_signs and any(each.sign < 0 for each in structure.group):
        group = tuple(each for each in structure.group if each.sign > 0)
        structure = BlockStructure(structure.bandings, structure.laws, group)
        stored = store_as(Operand(tensor.node, group[0].axes), structure, "astype")
    return Symmetric(Node(structure, dtype, astype(View.of(stored), dtype).value), tensor.axes)


def laws_along(operand: Operand, counts: Shape) -> Laws:
    """Return an operand's laws on all the indices, which have so many bands."""
    return reduce_laws(tuple(law.relabel(operand.indices, counts) for law in operand.node.structure.laws))
