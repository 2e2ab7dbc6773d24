"""Plans one time step of the GPU stencil kernel, which passes through the grid plane by plane.

The plan says what a thread computes as each plane arrives, and what it keeps in registers for later planes.

There are two forms. A *star* reads other threads' cells in the centre plane alone. So a thread keeps its own column of
cells, and evaluates the whole formula when the last one comes. In the *associative* form, each part of the formula is
evaluated as soon as its cells have come, and kept until it is used. For a sum that leaves one partial sum for each
plane, and it serves any other formula too, with more registers.
"""

from dataclasses import dataclass
from functools import lru_cache

from daskmap.kernels.stencil.taps import GRID, is_cell, order_by_loads, shift, tap
from daskmap.kernels.stencil.update import Update
from daskmap.program.expr import BOOL, Expr, scalar, topological_order, where

WORD_BYTES = 4
"""The size of a GPU's register."""
IS_UPDATED = scalar(0, BOOL)
"""A condition that is false for a cell that keeps its value."""


@dataclass(frozen=True)
class Pipeline:
    """The formula of one level, rewritten as the work that it does for each incoming plane.

    Its taps count planes from the incoming one. The taps of the grid are the neighbours in the shared plane.
    """

    form: str
    """Either "star" or "associative"."""
    incoming: Expr
    """The thread's own cell of the incoming plane."""
    shared: Expr
    """The thread's own cell of the shared plane."""
    result: Expr
    """The thread's new cell, in the plane one radius behind the incoming one."""
    delays: dict[Expr, list[int]]
    """For each value that is kept, the numbers of planes after which it is used."""
    nodes: list[Expr]
    """What to evaluate, in the order of the neighbours, so that all uses of one follow its load."""

    @property
    def period(self) -> int:
        """The number of planes after which the names of registers repeat."""
        return 1 + max(map(max, self.delays.values()), default=0)

    @property
    def words(self) -> int:
        """The number of registers that a level keeps."""
        return sum(max(ages) * -(-node.dtype.itemsize // WORD_BYTES) for node, ages in self.delays.items())

    @property
    def neighbours(self) -> int:
        """The number of cells that a level loads from the shared plane."""
        return sum(is_cell(node) and node is not self.incoming for node in self.nodes)


def delay(node: Expr, planes: int) -> Expr:
    """Return a leaf that stands for the value that the node had so many planes ago."""
    return Expr("aged", node.dtype, (), (node, planes)) if planes else node


def _is_star(update: Update) -> bool:
    """Return whether the formula reads only its own column of the grid outside the centre plane."""
    return not any(array == GRID and offset[0] and any(offset[1:]) for array, offset in update.taps)


@lru_cache(maxsize=256)
def pipeline_of(update: Update) -> Pipeline:
    """Return the pipeline of an update: a star if it is one, and otherwise the associative form."""
    radius = update.radius[0]
    centre = (0,) * update.rank
    is_star = _is_star(update)
    incoming = tap(GRID, centre, update.dtype)
    delays: dict[Expr, set[int]] = {}
    # For each node that depends on the grid: its new form, and the plane at which that is evaluated. Those planes
    # count from the one that the result belongs to.
    rewritten: dict[Expr, Expr] = {}
    plane_of: dict[Expr, int] = {}

    def use_at(node: Expr, plane: int) -> Expr:
        """Return the node's value as that plane comes in, and note how long it has to be kept."""
        if node not in plane_of:  # Coefficients come from global memory, where they are used.
            return shift(node, (-plane, *centre[1:]))
        if age := plane - plane_of[node]:
            delays.setdefault(rewritten[node], set()).add(age)
        return delay(rewritten[node], age)

    root = where(IS_UPDATED, update.primitive, incoming)
    for node in topological_order([root]):
        if is_cell(node):
            plane, *across = node.value.offset
            rewritten[node] = tap(GRID, (0, *across), node.dtype)
            plane_of[node] = radius if is_star and any(across) else plane
        elif argument_planes := [plane_of[each] for each in node.args if each in plane_of]:
            plane = radius if is_star or node is root else max(argument_planes)
            plane_of[node] = plane
            rewritten[node] = node.with_args(*(use_at(each, plane) for each in node.args))

    shared = use_at(incoming, radius) if is_star else incoming
    return Pipeline(
        form="star" if is_star else "associative",
        incoming=incoming,
        shared=shared,
        result=rewritten[root],
        delays={node: sorted(ages) for node, ages in delays.items()},
        nodes=order_by_loads([*delays, rewritten[root]]),
    )
