"""Appends tasks to a graph, and moves pieces of tiles along their routes."""

from collections.abc import Sequence
from dataclasses import dataclass

from daskmap.kernels.assembly import Assembly, Part, Piece
from daskmap.lowering.graph import Phase, Task, TaskId, Work
from daskmap.mapping.transfers import Route
from daskmap.program.box import Box, Shape, Slices, shape_of, within
from daskmap.program.op import DType
from daskmap.topology import Device


@dataclass(frozen=True, slots=True)
class Ref:
    """A task's result, or a slice of it."""

    task: TaskId
    slices: Slices = ()


@dataclass(frozen=True, slots=True)
class Fill:
    """Refs that merge into the `piece` of a `part`, which lies at `place` in a tile."""

    refs: tuple[Ref, ...]
    piece: Box
    part: Box
    place: Slices = ()


@dataclass(frozen=True, slots=True)
class Recipe:
    """An Assembly that has yet to be given to a task."""

    shape: Shape
    dtype: DType
    fills: Sequence[Fill]
    ufunc: str | None = None

    @classmethod
    def of(cls, box: Box, dtype: DType, *refs: Ref, ufunc: str | None = None) -> "Recipe":
        return cls(shape_of(box), dtype, [Fill(refs, box, box)], ufunc)

    def assembly(self, arguments: dict[TaskId, int]) -> Assembly:
        """`arguments` numbers the task's inputs, and gains those that this needs."""

        def part(fill: Fill) -> Part:
            pieces = tuple(Piece(arguments.setdefault(ref.task, len(arguments)), ref.slices) for ref in fill.refs)
            if len(self.fills) == 1:
                return Part(pieces)
            return Part(pieces, fill.place, shape_of(fill.part), within(fill.piece, fill.part))

        return Assembly(self.shape, self.dtype, tuple(map(part, self.fills)), self.ufunc)


class Writer:
    def __init__(self) -> None:
        self.tasks: list[Task] = []
        self.phase = Phase(0, 0)

    def add(
        self,
        name: str,
        device: Device,
        work: Work,
        inputs: tuple[TaskId, ...] = (),
        after: tuple[TaskId, ...] = (),
        to: Device | None = None,
    ) -> TaskId:
        self.tasks.append(Task(name, device, self.phase, work, inputs, after, to))
        return len(self.tasks) - 1

    def assemble(self, name: str, device: Device, recipe: Recipe, to: Device | None = None) -> Ref:
        arguments: dict[TaskId, int] = {}
        assembly = recipe.assembly(arguments)
        return Ref(self.add(name, device, assembly, tuple(arguments), to=to))

    def broadcast(self, route: Route, held: dict[Device, Ref], dtype: DType) -> dict[Device, Ref]:
        """Where each device on the route finds the piece, given where its holders do."""
        refs, relays = dict(held), {parent for parent, _ in route.hops}
        for parent, child in route.hops:
            # Dask fetches the whole of a dependency, so the piece is cut out where it lies.
            refs[child] = self.assemble("send", parent, Recipe.of(route.box, dtype, refs[parent]), child)
            if child in relays:
                # Dask may drop a fetched copy between two uses and fetch it again. A key made here is safe.
                refs[child] = self.assemble("receive", child, Recipe.of(route.box, dtype, refs[child]))
        return refs

    def merge(self, route: Route, partials: dict[Device, Ref], root: Device, dtype: DType, ufunc: str) -> list[Ref]:
        """The terms that meet at the root. Their order is fixed, so a plan rounds alike at each run."""
        terms = {device: [ref] for device, ref in partials.items()}
        for parent, child in reversed(route.hops):
            subtotal = Recipe.of(route.box, dtype, *terms[child], ufunc=ufunc)
            terms.setdefault(parent, []).append(self.assemble("send", child, subtotal, parent))
        return terms[root]
