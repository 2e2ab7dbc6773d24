"""What one level of a GPU's stream does as a plane comes in, and what it keeps in registers for later planes.

There are two forms. A *star* reads other threads' cells in the centre plane alone. So a thread keeps its own column of
cells, and evaluates the whole formula when the last one comes. In the *associative* form, each part of the formula is
evaluated as soon as its cells have come, and kept until it is used. For a sum that leaves one partial sum for each
plane, and it serves any other formula too, with more registers.
"""

from dataclasses import dataclass
from functools import lru_cache

from daskmap.kernels.stencil.taps import GRID, as_read, is_cell, shifted, tap
from daskmap.kernels.stencil.update import Update
from daskmap.program.expr import BOOL, Expr, scalar, topological_order, where

IS_UPDATED = scalar(0, BOOL)
"""False for a cell that keeps its value."""


@dataclass(frozen=True)
class Pipeline:
    """Its taps count planes from the incoming one. Those of the grid are the neighbours in the shared plane."""

    form: str
    incoming: Expr
    shared: Expr
    """The thread's own cell of the shared plane."""
    result: Expr
    delays: dict[Expr, list[int]]
    """For each value that is kept, after how many planes it is used."""
    nodes: list[Expr]
    """What to evaluate, in the order of the neighbours, so that all uses of one follow its load."""

    @staticmethod
    def aged(node: Expr, planes: int) -> Expr:
        return Expr("aged", node.dtype, (), (node, planes)) if planes else node

    @property
    def period(self) -> int:
        """The planes after which the names of registers repeat."""
        return 1 + max(map(max, self.delays.values()), default=0)

    @property
    def words(self) -> int:
        """The registers that a level keeps."""
        return sum(max(ages) * -(-node.dtype.itemsize // 4) for node, ages in self.delays.items())

    @property
    def neighbours(self) -> int:
        return sum(is_cell(node) and node is not self.incoming for node in self.nodes)


@lru_cache(maxsize=256)
def pipeline_of(update: Update) -> Pipeline:
    radius, here = update.radius[0], (0,) * update.rank
    is_star = not any(array == GRID and offset[0] and any(offset[1:]) for array, offset in update.taps)
    incoming, delays = tap(GRID, here, update.dtype), dict[Expr, set[int]]()
    made: dict[Expr, Expr] = {}
    when: dict[Expr, int] = {}
    """For each node that depends on the grid, at which plane it is evaluated, counted from its result's."""

    def at(node: Expr, plane: int) -> Expr:
        if node not in when:  # Coefficients come from global memory, where they are used.
            return shifted(node, (-plane, *here[1:]))
        if age := plane - when[node]:
            delays.setdefault(made[node], set()).add(age)
        return Pipeline.aged(made[node], age)

    root = where(IS_UPDATED, update.primitive, incoming)
    for node in topological_order([root]):
        if is_cell(node):
            plane, *across = node.value.offset
            made[node] = tap(GRID, (0, *across), node.dtype)
            when[node] = radius if is_star and any(across) else plane
        elif planes := [when[each] for each in node.args if each in when]:
            when[node] = radius if is_star or node is root else max(planes)
            made[node] = node.on(*(at(each, when[node]) for each in node.args))
    shared = at(incoming, radius) if is_star else incoming
    nodes = as_read([*delays, made[root]])
    ages = {node: sorted(each) for node, each in delays.items()}
    return Pipeline("star" if is_star else "associative", incoming, shared, made[root], ages, nodes)
