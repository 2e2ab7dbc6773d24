"""The symmetry of a loop's state, which must hold for the first state and for all that follow."""

from daskmap.api.symmetry.tensor import SymmetricTensor, symmetric_of
from daskmap.api.tensor import Tensor, TensorLike
from daskmap.ops.symmetry.linear import common_structure, store_as
from daskmap.ops.symmetry.nodes import Node, Operand, Symmetric, number_long_axes
from daskmap.ops.symmetry.regathering import reband
from daskmap.program.symmetry.structure import BlockStructure


def shared_structure(state: TensorLike, other: TensorLike) -> BlockStructure | None:
    """Return the structure that a state shares with a tensor of its shape, or None if either is dense."""
    operands = [_operand_of(symmetric) for each in (state, other) if (symmetric := symmetric_of(each))]
    return common_structure(operands, keeps_first_bandings=True)[1] if len(operands) == 2 else None


def in_axis_order(tensor: SymmetricTensor) -> Tensor:
    """Return the tensor, stored in the order of its axes."""
    return weaken(tensor, shared_structure(tensor, tensor))


def weaken(tensor: TensorLike, structure: BlockStructure | None) -> TensorLike:
    """Return a tensor with just this structure, which it must have. With None it is dense."""
    if not isinstance(tensor, SymmetricTensor):
        return tensor
    if structure is None:
        return tensor.todense()
    node, indices = _operand_of(tensor._symmetric)
    rebanded = reband(node, [structure.bandings[index] for index in indices])
    stored = store_as(Operand(rebanded, indices), structure, "the body of a loop")
    return SymmetricTensor(Symmetric(Node(structure, tensor.dtype, stored), number_long_axes(tensor.shape)))


def _operand_of(symmetric: Symmetric) -> Operand:
    return symmetric.operand(number_long_axes(symmetric.shape))
