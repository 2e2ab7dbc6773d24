"""Converts between dense and symmetric tensors, and between bandings."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from daskmap.kernels.symmetry.copies import copying_dtype
from daskmap.kernels.symmetry.regather import Regather
from daskmap.ops.movement import materialise
from daskmap.ops.symmetry.dense_identities import dense_identity
from daskmap.ops.symmetry.identities import group_of
from daskmap.ops.symmetry.nodes import Node, Operand, Symmetric
from daskmap.ops.symmetry.steps import BYTES_PER_COPY, CALLS_PER_TABLE, describe_loss
from daskmap.program.access import Access
from daskmap.program.op import Combine, Op, Role, Write, make_indices
from daskmap.program.symmetry.banding import Banding, uncharged_banding
from daskmap.program.symmetry.selection import Selection
from daskmap.program.symmetry.structure import BlockStructure, banding_for
from daskmap.program.values import Value, View, result


def regather(label: str, selection: Selection, value: Value, dense: str = "", loss: str = "") -> Value:
    """Return the stored tensor of a selection. `dense` is "source" or "target" if that one is a dense tensor."""
    target_shape = selection.target.extents if dense == "target" else selection.target.stored_shape
    source_shape = selection.source.extents if dense == "source" else selection.source.stored_shape
    roles = [Role.PARALLEL] * len(target_shape) + [Role.REDUCED] * len(source_shape)
    source_indices = iter(range(len(target_shape), len(roles)))
    if dense == "source":
        read = Access.along([None if extent == 1 else next(source_indices) for extent in value.shape])
    else:
        read = Access.along(list(source_indices))
        roles[-1] = Role.WHOLE
    working = copying_dtype(value.dtype)
    op = Op(
        label=label,
        indices=make_indices((*target_shape, *source_shape), roles),
        reads=(read,),
        writes=(Write(tuple(range(len(target_shape))), value.dtype),),
        kernel=Regather(selection, working, has_flat_axes=(dense != "target", dense != "source")),
        combine=Combine("add", (working,)),
        flops=1 / max(math.prod(source_shape), 1),
        counted_flops=0,
        bytes_per_flop=2 * BYTES_PER_COPY * working.itemsize,
        workspace=(working.itemsize, working.itemsize),
        calls=CALLS_PER_TABLE * selection.source.rank,
        loss=loss,
    )
    return result(op, value).value


def pack(view: View, structure: BlockStructure) -> Value:
    """Return what this structure stores of a dense tensor, which has no axis of extent 1."""
    is_in_order = list(view.axes) == sorted(view.axes, key=lambda axis: axis or 0)
    value = view.value if is_in_order else materialise(view).value
    return regather("pack", Selection.of(BlockStructure.of_dense(view.shape), structure), value, dense="source")


def unpack(symmetric: Symmetric) -> View:
    """Return the dense tensor."""
    node = symmetric.node
    dense = BlockStructure.of_dense(node.structure.extents)
    loss = describe_loss("{reader}, which needs it dense", dense, [node.structure])
    value = regather("todense", Selection.of(node.structure, dense), node.stored(), dense="target", loss=loss)
    return View(value, symmetric.axes)


def wrap_dense(view: View, indices: Sequence[int | None], bandings: Mapping[int, Banding]) -> Operand:
    """Return a dense tensor as an operand without laws. Its indices have these bandings, or the usual ones."""
    along = view.value_indices(indices)
    axes = [axis for axis, extent in enumerate(view.value.shape) if extent != 1]
    own = tuple(index for axis in axes if (index := along[axis]) is not None)
    chosen = [
        bandings.get(index) or uncharged_banding(view.value.shape[axis]) for index, axis in zip(own, axes, strict=True)
    ]
    identity = dense_identity(view.value)
    structure = BlockStructure.of(chosen, (), group_of(identity, len(own)))
    stored = pack(View(view.value, tuple(axes)), structure)
    return Operand(Node(structure, view.dtype, stored, identity), own)


def agree_on_bandings(
    operands: Sequence[Operand], keeps_first: bool = False
) -> tuple[list[Operand], dict[int, Banding]]:
    """Return the operands with one banding for each index, and those bandings.

    Where it can, an index keeps the banding of the largest operand, or with `keeps_first` that of the first.
    """
    users: dict[int, list[tuple[BlockStructure, int]]] = {}
    for node, indices in operands:
        for axis, index in enumerate(indices):
            users.setdefault(index, []).append((node.structure, axis))
    bandings = {index: _common_banding(each, keeps_first) for index, each in users.items()}
    return [
        Operand(reband(node, [bandings[index] for index in indices]), indices) for node, indices in operands
    ], bandings


def _common_banding(users: Sequence[tuple[BlockStructure, int]], keeps_first: bool) -> Banding:
    """Return a banding that suits the laws of all these axes."""
    bandings = [structure.bandings[axis] for structure, axis in users]
    if len(set(bandings)) == 1:
        return bandings[0]
    charges = [law.reduced(axis) for structure, axis in users for law in structure.position_laws]
    sizes = [structure.stored_size for structure, _ in users]
    by_size = sorted(zip(sizes, bandings, strict=True), key=lambda each: (-each[0], hash(each[1])))
    for banding in bandings[:1] if keeps_first else [banding for _, banding in by_size]:
        if all(np.array_equal(each, each[banding.firsts][banding.band_of]) for each in charges):
            return banding
    return banding_for(bandings[0].extent, charges)


def reband(node: Node, bandings: Sequence[Banding]) -> Node:
    """Return the same tensor with these bandings, which must suit its laws."""
    old = node.structure
    if tuple(bandings) == old.bandings:
        return node
    new = BlockStructure.of(bandings, [law.on(bandings) for law in old.position_laws], old.group)
    stored = regather("regroup", Selection.of(old, new), node.stored(), loss=describe_loss("a regrouping", new, [old]))
    return Node(new, node.dtype, stored, node.identity)
