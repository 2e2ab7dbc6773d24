"""Extrema and truth values of all the elements of a symmetric tensor. Sums are contractions."""

import math

from daskmap.ops import reduction
from daskmap.ops.elementwise import elementwise
from daskmap.ops.indexing import getitem
from daskmap.ops.symmetry.nodes import Node
from daskmap.ops.symmetry.sampling import fill_padding
from daskmap.program.expr import REDUCTIONS
from daskmap.program.values import View


def reduce_all(method: str, node: Node) -> View | None:
    """Return `max`, `min`, `any` or `all` of every element. Return None if the stored ones do not settle it."""
    structure = node.structure
    has_negatives = any(each.sign < 0 for each in structure.group)
    if method == "prod" or not structure.stored_size or (has_negatives and node.dtype.kind != "f"):
        return None
    stored = View.of(node.stored())
    if has_negatives and method in ("max", "min"):  # Each element has its negative among the others.
        largest = reduction.reduce("max", elementwise("absolute", stored), None, keepdims=False)
        return largest if method == "max" else elementwise("negative", largest)
    has_zeros = len(structure.blocks.allowed) < math.prod(structure.counts)
    if not has_zeros and structure.is_padded:
        stored = fill_padding(stored, structure, getitem(stored, (0,) * len(stored.shape)))
    reduced = reduction.reduce(method, stored, None, keepdims=False)
    return elementwise(REDUCTIONS[method], reduced, reduced.dtype.type(0)) if has_zeros else reduced
