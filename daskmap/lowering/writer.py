"""Appends tasks to a graph, and moves pieces of tiles along their routes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from daskmap.kernels.assembly import Assembly, Part, Piece
from daskmap.lowering.graph import Merge, Phase, Pick, Task, TaskId, TaskKind
from daskmap.mapping.routes import Route
from daskmap.program.box import Box, Shape, Slices, relative_slices, shape_of
from daskmap.program.op import Combine, DType
from daskmap.topology import Device


@dataclass(frozen=True, slots=True)
class Ref:
    """A task's result, or a slice of it."""

    task: TaskId
    slices: Slices = ()


@dataclass(frozen=True, slots=True)
class Fill:
    """One piece of a tile that is being put together.

    The `refs` merge into the box `piece` of a tensor. That lies within the box `part`, which fills `place` in the tile.
    """

    refs: tuple[Ref, ...]
    piece: Box
    part: Box
    place: Slices = ()


@dataclass(frozen=True, slots=True)
class Recipe:
    """How to put a tile together from the results of tasks. It becomes an Assembly when it is given to a task."""

    shape: Shape
    dtype: DType
    fills: Sequence[Fill]
    ufunc: str | None = None

    @classmethod
    def of(cls, box: Box, dtype: DType, *refs: Ref, ufunc: str | None = None) -> "Recipe":
        """Return the recipe for a tile that is all of one ref, or of several merged by the ufunc."""
        return cls(shape_of(box), dtype, [Fill(refs, box, box)], ufunc)

    def assembly(self, positions: dict[TaskId, int]) -> Assembly:
        """Return the recipe as an Assembly of a task's inputs. `positions` numbers those, and gains any new ones."""

        def part(fill: Fill) -> Part:
            pieces = []
            for ref in fill.refs:
                position = positions.setdefault(ref.task, len(positions))
                pieces.append(Piece(position, ref.slices))
            if len(self.fills) == 1:
                return Part(tuple(pieces))
            return Part(tuple(pieces), fill.place, shape_of(fill.part), relative_slices(fill.piece, fill.part))

        return Assembly(self.shape, self.dtype, tuple(map(part, self.fills)), self.ufunc)


class GraphWriter:
    """Collects the tasks of a graph. Each new task belongs to the present `phase`."""

    def __init__(self) -> None:
        self.tasks: list[Task] = []
        self.phase = Phase(0, 0)

    def add(
        self,
        name: str,
        device: Device,
        work: TaskKind,
        inputs: tuple[TaskId, ...] = (),
        after: tuple[TaskId, ...] = (),
        to: Device | None = None,
    ) -> TaskId:
        """Append a task, and return its number. For a transfer, `to` is the device that reads it."""
        self.tasks.append(Task(name, device, self.phase, work, inputs, after, to))
        return len(self.tasks) - 1

    def assemble(self, name: str, device: Device, recipe: Recipe, to: Device | None = None) -> Ref:
        """Add a task that follows the recipe."""
        positions: dict[TaskId, int] = {}
        assembly = recipe.assembly(positions)
        return Ref(self.add(name, device, assembly, tuple(positions), to=to))

    def pick(self, device: Device, task: TaskId, position: int) -> TaskId:
        """Add a task that takes one array out of the tuple that another task gave."""
        return self.add("pick", device, Pick(position), (task,))

    def broadcast(self, route: Route, held: Mapping[Device, Ref], dtype: DType) -> dict[Device, Ref]:
        """Send a piece from its holders along the route, and return where each device then finds it."""
        refs = dict(held)
        for parent, child in route.hops:
            piece = Recipe.of(route.box, dtype, refs[parent])
            refs[child] = self.assemble("send", parent, piece, to=child)
        return refs

    def reduce(self, route: Route, partials: Mapping[Device, Ref], root: Device, dtype: DType, ufunc: str) -> list[Ref]:
        """Merge partial results back along the route, and return the terms that meet at the root.

        Their order is fixed, so a plan rounds alike at each run.
        """
        terms = {device: [ref] for device, ref in partials.items()}
        for parent, child in reversed(route.hops):
            subtotal = Recipe.of(route.box, dtype, *terms[child], ufunc=ufunc)
            terms.setdefault(parent, []).append(self.assemble("send", child, subtotal, to=parent))
        return terms[root]

    def reduce_together(
        self,
        routes: Sequence[Route],
        partials: Mapping[Device, Sequence[Ref]],
        root: Device,
        dtypes: Sequence[DType],
        combine: Combine,
    ) -> Sequence[Ref]:
        """Merge partial results by a function, and return the totals at the root.

        Each of the sequences has an entry for each write. The routes differ only in their boxes.
        """

        def recipes(refs: Sequence[Ref]) -> list[Recipe]:
            writes = zip(routes, dtypes, refs, strict=True)
            return [Recipe.of(route.box, dtype, ref) for route, dtype, ref in writes]

        def subtotal(device: Device) -> Sequence[Ref]:
            if len(terms[device]) == 1:
                return terms[device][0]
            positions: dict[TaskId, int] = {}
            assemblies = []
            for refs in terms[device]:
                assemblies.append(tuple(recipe.assembly(positions) for recipe in recipes(refs)))
            merged = self.add("merge", device, Merge(combine, tuple(assemblies)), tuple(positions))
            return [Ref(self.pick(device, merged, position)) for position in range(len(routes))]

        terms = {device: [refs] for device, refs in partials.items()}
        for parent, child in reversed(routes[0].hops):
            pieces = recipes(subtotal(child))
            sent = [self.assemble("send", child, piece, to=parent) for piece in pieces]
            terms.setdefault(parent, []).append(sent)
        return subtotal(root)
