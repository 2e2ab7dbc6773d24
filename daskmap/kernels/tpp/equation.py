"""Cuts an equation into as few stages as can be, each of which is one generated kernel or one move.

Elementwise primitives and reductions along rows fuse freely, and so does a GEMM with the elementwise ones after it.
A move, or a reduction across rows (a fold), is a stage of its own, and only there does a temporary tile come in.

The row and column numbers that `dropout` hashes, in place of storing a mask, count as a move. Each temporary is freed
after its last use.

A fused stage passes over each row once for each level of nested reductions, with subexpressions ordered by the
registers that they need. A costly value that a later pass needs is kept on the stack if the row has at most 4,096
elements.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from daskmap.kernels import loops
from daskmap.kernels.brgemm.product import OperandLayout, Product, total_leaf
from daskmap.kernels.loops.nest import scalars_of
from daskmap.kernels.tpp import stages
from daskmap.kernels.tpp.shapes import MOVES, NodeShapes
from daskmap.kernels.tpp.tiles import Batch, Tile, strides_of, tile_of
from daskmap.program.box import Shape
from daskmap.program.expr import REDUCTIONS, Expr, nodes_down_to, operand, store, substitute, topological_order
from daskmap.program.lifetimes import last_uses

Buffer = int
"""A position in `Equation.buffers`: the arguments, the results, and then temporaries and checked copies of indices."""

_Group = list[tuple[Expr, Buffer]]
"""Formulas to compute together, each with the buffer that takes it."""

_SLOT_BYTES = 8


@dataclass(frozen=True, slots=True)
class Stage:
    """One step of a call: a function, and the buffers that it is given."""

    action: stages.StageFunction
    reads: tuple[Buffer, ...]
    writes: tuple[Buffer, ...]
    overwritable: frozenset[Buffer] = frozenset()
    """The reads that may be the same array as a write, since each element is read only before it is written."""


@dataclass(frozen=True, slots=True)
class CheckedIndices:
    """A buffer that each call fills with a copy of an argument's indices, once it has checked them."""

    argument: Buffer
    stop: int
    """Each index must be in `range(stop)`."""
    are_distinct: bool
    """Whether no index may repeat."""


def _is_fold(node: Expr) -> bool:
    return node.op in REDUCTIONS and node.value != (1,)


def _is_row_reduction(node: Expr) -> bool:
    return node.op in REDUCTIONS and node.value == (1,)


def _is_whole_stage(node: Expr) -> bool:
    """Return whether the node is one that nothing after it can fuse with."""
    return node.op in MOVES or _is_fold(node)


def _is_not_elementwise(node: Expr) -> bool:
    return node.op in REDUCTIONS or node.op in MOVES or node.op == "gemm"


class Equation:
    """The stages that compute some formulas, and the buffers that those read and write."""

    def __init__(
        self, roots: Sequence[Expr], shapes: NodeShapes, arguments: Mapping[Expr, Buffer], buffers: Sequence[object]
    ) -> None:
        """`buffers` describes each argument, and then the result of each root."""
        self.stages: list[Stage] = []
        self.buffers = list(buffers)
        self.batch_pairs: list[tuple[Buffer, Buffer]] = []
        """The Batch arguments that are multiplied together, and so must have one length."""
        self._shapes = shapes
        self._stored = dict(arguments)
        """The buffer of each node that is an argument, or that the stages so far compute."""

        first_result = len(buffers) - len(roots)
        groups: dict[object, _Group] = {}
        for target, root in enumerate(roots, first_result):
            key = target if _is_whole_stage(root) else self._loop_shape(root)
            groups.setdefault(key, []).append((root, target))
        for group in groups.values():
            self._schedule(group)

    def may_overwrite(self, argument: Buffer, result: Buffer) -> bool:
        """Return whether the argument and the result may be the same array."""
        first = next(number for number, stage in enumerate(self.stages) if result in stage.writes)
        writer, *later = self.stages[first:]
        is_safe_in_writer = argument in writer.overwritable or argument not in writer.reads
        return is_safe_in_writer and all(argument not in stage.reads for stage in later)

    def lifetimes(self, first_temporary: Buffer) -> list[tuple[list[Buffer], list[Buffer]]]:
        """Return, for each stage, the temporary tiles to allocate before it and those to free after it."""
        kept = set(range(first_temporary))
        kept.update(number for number, buffer in enumerate(self.buffers) if not isinstance(buffer, Tile))
        used = [stage.reads + stage.writes for stage in self.stages]
        first_uses = last_uses(used[::-1], kept)[::-1]
        return list(zip(first_uses, last_uses(used, kept), strict=True))

    def _add_buffer(self, description: object) -> Buffer:
        self.buffers.append(description)
        return len(self.buffers) - 1

    def _frontier(self, roots: Sequence[Expr], predicate: Callable[[Expr], bool]) -> list[Expr]:
        """Return the nodes nearest to the roots that satisfy the predicate and are not yet stored."""
        found = {node for node in topological_order(roots, self._stored) if predicate(node)}
        return [node for node in nodes_down_to(roots, found | self._stored.keys()) if node in found]

    def _loop_shape(self, root: Expr) -> Shape:
        """Return the extents of the loops that compute a node. For a column, they may be of the rows it reduces."""
        rows, columns = self._shapes[root]
        if columns == 1:
            for node in self._frontier([root], _is_not_elementwise):
                if _is_row_reduction(node) and self._shapes[node][0] == rows:
                    return self._shapes[node.args[0]]
        return rows, columns

    def _unstored_arguments(self, node: Expr) -> list[Expr]:
        return [each for each in node.args if each not in self._stored]

    def _prerequisites(self, roots: Sequence[Expr]) -> list[Expr]:
        """Return the nodes that must be stored before one stage can compute these roots."""
        root = roots[0]
        if root not in self._stored and root.op in MOVES:
            return [] if root.op == "positions" else self._unstored_arguments(root)
        if root not in self._stored and _is_fold(root):
            return self._frontier(root.args, _is_not_elementwise)

        loop_shape = max(map(self._loop_shape, roots))

        def is_unfusable(node: Expr) -> bool:
            has_other_loops = _is_row_reduction(node) and self._shapes[node.args[0]] != loop_shape
            return has_other_loops or node.op == "gemm" or _is_whole_stage(node)

        needed = self._frontier(roots, is_unfusable)
        # Products of the loops' shape go last, since the one that is left may take the root as its epilogue.
        needed.sort(key=lambda node: (node.op == "gemm", self._shapes[node] == loop_shape))
        if len(needed) == len(roots) == 1 and self._is_epilogue(root, needed[0]):
            return self._unstored_arguments(needed[0])
        return needed

    def _is_epilogue(self, root: Expr, node: Expr) -> bool:
        """Return whether the node is a product, and the root an elementwise formula of it that has its shape."""
        if node.op != "gemm" or self._shapes[node] != self._shapes[root]:
            return False
        formula = topological_order([root], {node, *self._stored})
        return not any(map(_is_row_reduction, formula))

    def _schedule(self, group: _Group) -> None:
        """Add the stages that compute a group, after those that compute whatever it needs."""
        pending = [group]  # Not recursion: a chain of products can be long.
        while pending:
            group = pending[-1]
            roots = [root for root, _ in group]
            needed = self._prerequisites(roots)
            if not needed:
                self._add_stages(pending.pop())
                continue
            node = needed[0]
            if node in roots and len(roots) > 1:  # A result needs no temporary beside it.
                pending.append([group.pop(roots.index(node))])
            else:
                temporary = self._add_buffer(Tile(self._shapes[node], node.dtype))
                pending.append([(node, temporary)])

    def _add_stages(self, group: _Group) -> None:
        """Add the stages of a group whose prerequisites are all stored."""
        roots = [root for root, _ in group]
        root, target = group[0]
        fused = topological_order(roots, self._stored)
        if root in fused and root.op in MOVES:
            self._add_move(root, target)
        elif root in fused and _is_fold(root):
            self._add_fold(root, target)
        elif products := [node for node in fused if node.op == "gemm"]:
            self._add_product(products[0], root, target)
        elif any(map(_is_row_reduction, fused)):
            self._add_loops(group)
        else:
            by_shape: dict[Shape, _Group] = {}
            for root, target in group:
                by_shape.setdefault(self._shapes[root], []).append((root, target))
            for same_shape in by_shape.values():
                self._add_loops(same_shape)
        self._stored = dict(group) | self._stored

    def _read_from_buffers(
        self, roots: Sequence[Expr], replacements: Mapping[Expr, Expr]
    ) -> tuple[tuple[Expr, ...], tuple[Buffer, ...]]:
        """Return the formulas with an operand in place of each stored node, and the buffer of each such operand."""
        stops = self._stored.keys() | replacements.keys()
        leaves = [node for node in nodes_down_to(roots, stops) if node in self._stored]
        operands = {leaf: operand(number, leaf.dtype) for number, leaf in enumerate(leaves)}
        formulas = substitute(roots, {**operands, **replacements})
        return formulas, tuple(self._stored[leaf] for leaf in leaves)

    def _add_loops(self, group: _Group) -> None:
        roots, targets = zip(*group, strict=True)
        formulas, reads = self._read_from_buffers(roots, {})
        numbered = enumerate(formulas, start=len(reads))
        stores = tuple(store(number, formula) for number, formula in numbered)
        self.stages.append(Stage(partial(loops.run, stores), reads, targets, frozenset(reads)))

    def _add_fold(self, node: Expr, target: Buffer) -> None:
        (reduction,), reads = self._read_from_buffers([node], {})
        action = partial(stages.fold, reduction)
        self.stages.append(Stage(action, reads, (target,), frozenset(reads)))

    def _add_move(self, node: Expr, target: Buffer) -> None:
        reads = [] if node.op == "positions" else [self._stored[each] for each in node.args]
        if node.op in ("gather", "scatter"):
            indexed = node.args[0 if node.op == "gather" else 2]
            stop = self._shapes[indexed][node.value]
            indices = CheckedIndices(reads[1], stop, are_distinct=node.op == "scatter")
            reads[1] = self._add_buffer(indices)
        # Only scatter has a third argument, `into`, which it can update in place.
        overwritable = frozenset(reads[2:]) - set(reads[:2])
        self.stages.append(Stage(partial(stages.move, node), tuple(reads), (target,), overwritable))

    def _add_product(self, node: Expr, root: Expr, target: Buffer) -> None:
        """Add a stage that makes the product `node`, with `root` as its epilogue."""
        (epilogue,), reads = self._read_from_buffers([root], {node: total_leaf(node.dtype)})
        a, b = (self._stored[each] for each in node.args)
        m, n = self._shapes[node]
        is_vnni = node.value
        product = Product(
            m=m,
            n=n,
            k=self._shapes[node.args[0]][1],
            dtype=node.dtype,
            a=self._layout_of(a, interleaved_rows=1),
            b=self._layout_of(b, interleaved_rows=2 if is_vnni else 1),
            store=store(len(reads), epilogue),
            tiles=tuple(strides_of(tile_of(self.buffers[each])) for each in (*reads, target)),
            is_vnni=is_vnni,
        )
        action = stages.Multiply(product, scalar_bytes=_SLOT_BYTES * len(scalars_of([epilogue])))
        self.stages.append(Stage(action, (a, b, *reads), (target,), frozenset(reads) - {a, b}))
        if isinstance(self.buffers[a], Batch):
            self.batch_pairs.append((a, b))

    def _layout_of(self, buffer: Buffer, interleaved_rows: int) -> OperandLayout:
        description = self.buffers[buffer]
        tile = tile_of(description)
        return OperandLayout(
            tile.dtype,
            row_stride=tile.leading * tile.dtype.itemsize,
            column_stride=interleaved_rows * tile.dtype.itemsize,
            is_listed=isinstance(description, Batch) and description.form != "stride",
        )
