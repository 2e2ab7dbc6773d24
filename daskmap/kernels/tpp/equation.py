"""Cuts an equation into as few kernels as can be.

Elementwise primitives and reductions along rows fuse freely, and so does a GEMM with the elementwise ones after it.
A move or a reduction across rows is a kernel of its own, and only there does a temporary tile come in.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from daskmap.kernels import loops
from daskmap.kernels.brgemm.product import Factor, Product, total
from daskmap.kernels.loops.nest import scalars_of
from daskmap.kernels.tpp import stages
from daskmap.kernels.tpp.shapes import MOVES, Shapes
from daskmap.kernels.tpp.tiles import Batch, Tile, strides_of, tile_of
from daskmap.program.box import Shape
from daskmap.program.expr import REDUCTIONS, Expr, down_to, operand, store, substitute, topological_order
from daskmap.program.lifetimes import last_uses

Buffer = int
"""The arguments are numbered first, then the results, the temporaries and the checked copies of indices."""


@dataclass(frozen=True, slots=True)
class Stage:
    action: stages.Action
    reads: tuple[Buffer, ...]
    writes: tuple[Buffer, ...]
    expendable: frozenset[Buffer] = frozenset()
    """Those that it reads each element of only before it writes the same one."""


@dataclass(frozen=True, slots=True)
class Indices:
    """What a call must check of an argument."""

    argument: Buffer
    stop: int
    are_distinct: bool


def _is_fold(node: Expr) -> bool:
    return node.op in REDUCTIONS and node.value != (1,)


def _is_along_rows(node: Expr) -> bool:
    return node.op in REDUCTIONS and node.value == (1,)


def _stands_alone(node: Expr) -> bool:
    return node.op in MOVES or _is_fold(node)


class Equation:
    def __init__(
        self, roots: Sequence[Expr], shapes: Shapes, arguments: Mapping[Expr, Buffer], given: Sequence[object]
    ):
        """`given` describes each argument, and then each result."""
        self.stages: list[Stage] = []
        self.buffers = list(given)
        self.batch_pairs: list[tuple[Buffer, Buffer]] = []
        self._shapes, self._held = shapes, dict(arguments)
        groups: dict[object, list[tuple[Expr, Buffer]]] = {}
        for target, root in enumerate(roots, len(given) - len(roots)):
            groups.setdefault(target if _stands_alone(root) else self._space(root), []).append((root, target))
        for group in groups.values():
            self._make(group)

    def may_overwrite(self, argument: Buffer, result: Buffer) -> bool:
        """Whether the two may be the same array."""
        first = next(number for number, stage in enumerate(self.stages) if result in stage.writes)
        writer, *later = self.stages[first:]
        is_spent = argument in writer.expendable or argument not in writer.reads
        return is_spent and all(argument not in stage.reads for stage in later)

    def lives(self, first: Buffer) -> list[tuple[list[Buffer], list[Buffer]]]:
        """For each stage, which tiles from that buffer on it is the first to use, and which the last."""
        others = {n for n, buffer in enumerate(self.buffers) if n < first or not isinstance(buffer, Tile)}
        used = [stage.reads + stage.writes for stage in self.stages]
        return list(zip(last_uses(used[::-1], others)[::-1], last_uses(used, others), strict=True))

    def _new(self, buffer: object) -> Buffer:
        self.buffers.append(buffer)
        return len(self.buffers) - 1

    def _frontier(self, roots: Sequence[Expr], stops: Callable[[Expr], bool]) -> list[Expr]:
        """The topmost such nodes that no buffer holds."""
        found = {node for node in topological_order(roots, self._held) if stops(node)}
        return [node for node in down_to(roots, found | self._held.keys()) if node in found]

    def _space(self, root: Expr) -> Shape:
        """Of the loops that compute it. A column can come from longer rows."""
        rows, columns = self._shapes[root]
        for node in self._frontier([root], lambda n: n.op in (*REDUCTIONS, *MOVES, "gemm")) if columns == 1 else ():
            if _is_along_rows(node) and self._shapes[node][0] == rows:
                return self._shapes[node.args[0]]
        return rows, columns

    def _needs(self, roots: Sequence[Expr]) -> list[Expr]:
        """What must be in buffers before one kernel can make these."""
        root, space = roots[0], max(map(self._space, roots))
        if root not in self._held and root.op in MOVES:
            return [] if root.op == "positions" else [each for each in root.args if each not in self._held]
        if root not in self._held and _is_fold(root):
            return self._frontier(root.args, lambda node: node.op in (*REDUCTIONS, *MOVES, "gemm"))

        def is_apart(node: Expr) -> bool:
            is_misfit = _is_along_rows(node) and self._shapes[node.args[0]] != space
            return is_misfit or node.op == "gemm" or _stands_alone(node)

        needs = self._frontier(roots, is_apart)
        needs.sort(key=lambda node: (node.op == "gemm", self._shapes[node] == space))
        if len(needs) == len(roots) == 1 and needs[0].op == "gemm" and self._shapes[needs[0]] == self._shapes[root]:
            has_reductions = any(map(_is_along_rows, topological_order(roots, {*needs, *self._held})))
            return needs if has_reductions else [each for each in needs[0].args if each not in self._held]
        return needs

    def _make(self, group: list[tuple[Expr, Buffer]]) -> None:
        pending = [group]  # Not recursion: a chain of products can be long.
        while pending:
            roots, targets = zip(*pending[-1], strict=True)
            if needs := self._needs(roots):
                if (need := needs[0]) in roots and len(roots) > 1:  # A result needs no temporary beside it.
                    pending.append([pending[-1].pop(roots.index(need))])
                else:
                    pending.append([(need, self._new(Tile(self._shapes[need], need.dtype)))])
                continue
            group, fused = pending.pop(), topological_order(roots, self._held)
            if roots[0] in fused and roots[0].op in MOVES:
                self._move(roots[0], targets[0])
            elif roots[0] in fused and _is_fold(roots[0]):
                (reduction,), reads = self._over_buffers(roots)
                self.stages.append(Stage(partial(stages.fold, reduction), reads, targets, frozenset(reads)))
            elif products := [node for node in fused if node.op == "gemm"]:
                self._multiply(products[0], roots[0], targets[0])
            elif any(map(_is_along_rows, fused)):
                self._map(group)
            else:
                for shape in dict.fromkeys(map(self._shapes.get, roots)):
                    self._map([each for each in group if self._shapes[each[0]] == shape])
            self._held = dict(group) | self._held

    def _over_buffers(
        self, roots: Sequence[Expr], given: Mapping[Expr, Expr] | None = None
    ) -> tuple[tuple[Expr, ...], tuple[Buffer, ...]]:
        """The formulas with operands numbered from 0, and the buffers that those stand for."""
        leaves = [node for node in down_to(roots, self._held.keys() | (given or {}).keys()) if node in self._held]
        operands = {leaf: operand(number, leaf.dtype) for number, leaf in enumerate(leaves)}
        return substitute(roots, {**operands, **(given or {})}), tuple(self._held[leaf] for leaf in leaves)

    def _map(self, group: Sequence[tuple[Expr, Buffer]]) -> None:
        roots, targets = zip(*group, strict=True)
        formulas, reads = self._over_buffers(roots)
        stores = tuple(store(number, formula) for number, formula in enumerate(formulas, len(reads)))
        self.stages.append(Stage(partial(loops.run, stores), reads, targets, frozenset(reads)))

    def _move(self, node: Expr, target: Buffer) -> None:
        reads = [] if node.op == "positions" else [self._held[each] for each in node.args]
        if node.op in ("gather", "scatter"):
            indexed = node.args[0 if node.op == "gather" else 2]
            reads[1] = self._new(Indices(reads[1], self._shapes[indexed][node.value], node.op == "scatter"))
        expendable = frozenset(reads[2:]) - set(reads[:2])
        self.stages.append(Stage(partial(stages.move, node), tuple(reads), (target,), expendable))

    def _multiply(self, node: Expr, root: Expr, target: Buffer) -> None:
        (formula,), reads = self._over_buffers([root], {node: total(node.dtype)})
        a, b = (self._held[each] for each in node.args)
        (m, n), k = self._shapes[node], self._shapes[node.args[0]][1]
        tiles = tuple(strides_of(tile_of(self.buffers[each])) for each in (*reads, target))
        factors = self._factor(a, 1), self._factor(b, 2 if node.value else 1)
        product = Product(m, n, k, node.dtype, *factors, store(len(reads), formula), tiles, is_vnni=node.value)
        action = stages.Multiply(product, 8 * len(scalars_of([formula])))
        self.stages.append(Stage(action, (a, b, *reads), (target,), frozenset(reads) - {a, b}))
        if isinstance(self.buffers[a], Batch):
            self.batch_pairs.append((a, b))

    def _factor(self, buffer: Buffer, interleaved: int) -> Factor:
        tile, each = tile_of(self.buffers[buffer]), self.buffers[buffer]
        is_listed = isinstance(each, Batch) and each.form != "stride"
        return Factor(tile.dtype, tile.leading * tile.dtype.itemsize, interleaved * tile.dtype.itemsize, is_listed)
