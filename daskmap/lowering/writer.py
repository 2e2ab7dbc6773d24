"""Appends tasks to a graph, and moves pieces of tiles along their routes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from daskmap.kernels.assembly import Assembly, Part, Piece
from daskmap.lowering.graph import Merge, Phase, Pick, Task, TaskId, TaskKind
from daskmap.mapping.routes import Route
from daskmap.program.box import Box, Shape, Slices, shape_of, within
from daskmap.program.op import Combine, DType
from daskmap.topology import Device


@dataclass(frozen=True, slots=True)
class Ref:
    """A task's result, or a slice of it."""

    task: TaskId
    slices: Slices = ()


@dataclass(frozen=True, slots=True)
class Fill:
    """Refs that merge into the `piece` of a `part` of a tensor, which lies at `place` in a tile."""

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
        """`positions` numbers the inputs of the task, and gains those that this recipe needs."""

        def part(fill: Fill) -> Part:
            pieces = tuple(Piece(positions.setdefault(ref.task, len(positions)), ref.slices) for ref in fill.refs)
            if len(self.fills) == 1:
                return Part(pieces)
            return Part(pieces, fill.place, shape_of(fill.part), within(fill.piece, fill.part))

        return Assembly(self.shape, self.dtype, tuple(map(part, self.fills)), self.ufunc)


class GraphWriter:
    """The tasks so far. New ones belong to the present `phase`."""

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
        is_relay: bool = False,
    ) -> TaskId:
        self.tasks.append(Task(name, device, self.phase, work, inputs, after, to, is_relay))
        return len(self.tasks) - 1

    def assemble(
        self, name: str, device: Device, recipe: Recipe, to: Device | None = None, is_relay: bool = False
    ) -> Ref:
        """Add a task that follows the recipe."""
        positions: dict[TaskId, int] = {}
        assembly = recipe.assembly(positions)
        return Ref(self.add(name, device, assembly, tuple(positions), to=to, is_relay=is_relay))

    def pick(self, device: Device, task: TaskId, position: int) -> TaskId:
        return self.add("pick", device, Pick(position), (task,))

    def broadcast(self, route: Route, held: Mapping[Device, Ref], dtype: DType) -> dict[Device, Ref]:
        """Send a piece from its holders along the route, and return where each device then finds it."""
        refs = dict(held)
        relays = {parent for parent, _ in route.hops}
        for parent, child in route.hops:
            # Dask fetches the whole of a dependency, so the piece is cut out where it lies.
            refs[child] = self.assemble("send", parent, Recipe.of(route.box, dtype, refs[parent]), to=child)
            if child in relays:
                # Dask may drop a fetched copy between two uses and fetch it again. A key made here is safe.
                refs[child] = self.assemble("receive", child, Recipe.of(route.box, dtype, refs[child]), is_relay=True)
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
            return [Recipe.of(route.box, dtype, ref) for route, dtype, ref in zip(routes, dtypes, refs, strict=True)]

        def subtotal(device: Device) -> Sequence[Ref]:
            if len(terms[device]) == 1:
                return terms[device][0]
            positions: dict[TaskId, int] = {}
            assemblies = tuple(tuple(recipe.assembly(positions) for recipe in recipes(refs)) for refs in terms[device])
            merged = self.add("merge", device, Merge(combine, assemblies), tuple(positions))
            return [Ref(self.pick(device, merged, position)) for position in range(len(routes))]

        terms = {device: [refs] for device, refs in partials.items()}
        for parent, child in reversed(routes[0].hops):
            sent = [self.assemble("send", child, recipe, to=parent) for recipe in recipes(subtotal(child))]
            terms.setdefault(parent, []).append(sent)
        return subtotal(root)
