"""Brings what a step's kernels made to the devices that hold the tiles of its results, and merges it on the way."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from daskmap.lowering.graph import TaskId, TileTasks
from daskmap.lowering.writer import Fill, GraphWriter, Recipe, Ref
from daskmap.mapping.routes import Route, find_routes
from daskmap.program.access import Access, Footprint, project
from daskmap.program.box import Box, relative_slices, shape_of, volume
from daskmap.program.layout import Layout
from daskmap.program.op import Combine, Op
from daskmap.topology import Device, Topology

DeviceBoxes = Mapping[Device, Box]
"""The box of the index space that each device computes in one round."""
DeviceTasks = Mapping[Device, TaskId]


def group_by_footprint(access: Access, boxes: DeviceBoxes) -> Iterator[tuple[Footprint, list[Device]]]:
    """Yield each distinct footprint, with the devices that have it."""
    indices = access.indices
    groups: dict[Box, list[Device]] = {}
    for device, box in boxes.items():
        groups.setdefault(tuple(box[index] for index in indices), []).append(device)
    for devices in groups.values():
        yield access.footprint(boxes[devices[0]]), devices


class ResultCollector:
    """Gathers the pieces of one step's results round by round, and joins them into tiles at the end."""

    def __init__(self, writer: GraphWriter, op: Op, layouts: Sequence[Layout], topology: Topology) -> None:
        self._writer = writer
        self._op = op
        self._layouts = layouts
        self._topology = topology
        self._fills: defaultdict[tuple[int, int, Device], list[Fill]] = defaultdict(list)
        """For each write, each of its tiles and each holder of that, the pieces made so far."""

    def collect(self, boxes: DeviceBoxes, kernels: DeviceTasks) -> None:
        """Send what these kernels made of their boxes to its holders."""
        combine = self._op.combine
        if combine and not combine.ufunc:
            self._collect_together(boxes, kernels, combine)
        else:
            for write in range(len(self._op.writes)):
                self._collect_one(write, boxes, self._pick(write, kernels))

    def finish(self, write: int) -> TileTasks:
        """Return the tiles of one result, each joined from its pieces."""

        def join(tile: int, box: Box, holder: Device) -> TaskId:
            fills = self._fills[write, tile, holder]
            if len(fills) == 1:
                return fills[0].refs[0].task
            recipe = Recipe(shape_of(box), self._op.writes[write].dtype, fills)
            return self._writer.assemble("join", holder, recipe).task

        return TileTasks.build(self._layouts[write], join)

    def _pick(self, write: int, kernels: DeviceTasks) -> DeviceTasks:
        """Return the tasks that give one write of each kernel."""
        if len(self._op.writes) == 1:
            return kernels
        return {device: self._writer.pick(device, task, write) for device, task in kernels.items()}

    def _collect_one(self, write: int, boxes: DeviceBoxes, made: DeviceTasks) -> None:
        """Send one write's pieces to their holders. If the Op has a ufunc to merge them with, they merge on the way."""
        layout = self._layouts[write]
        dtype = self._op.partial_dtypes[write]
        ufunc = self._op.combine.ufunc if self._op.combine else None
        access = Access.along(self._op.writes[write].axes)
        for footprint, devices in group_by_footprint(access, boxes):
            for box, _ in footprint.parts:
                for route in find_routes(layout, box, devices, self._topology):
                    refs = {device: _piece_of(made[device], box, route) for device in devices}
                    for holder in layout.holders[route.tile]:
                        terms = self._writer.reduce(route, refs, holder, dtype, ufunc) if ufunc else [refs[holder]]
                        self._deliver(write, route, holder, terms, made.get(holder), ufunc)

    def _collect_together(self, boxes: DeviceBoxes, kernels: DeviceTasks, combine: Combine) -> None:
        """Merge all the writes at once, by the Combine's function.

        The mapper lays such writes out alike, so their pieces match one for one.
        """
        dtypes = self._op.partial_dtypes
        made = [self._pick(write, kernels) for write in range(len(self._op.writes))]
        for _, devices in group_by_footprint(Access.along(self._op.writes[0].axes), boxes):
            written = [project(boxes[devices[0]], write.axes) for write in self._op.writes]
            if not any(map(volume, written)):
                continue
            targets = zip(self._layouts, written, strict=True)
            routes_by_write = [find_routes(layout, box, devices, self._topology) for layout, box in targets]
            for matching in zip(*routes_by_write, strict=True):
                (holder,) = self._layouts[0].holders[matching[0].tile]
                partials = {}
                for device in devices:
                    tasks = (picked[device] for picked in made)
                    partials[device] = list(map(_piece_of, tasks, written, matching))
                totals = self._writer.reduce_together(matching, partials, holder, dtypes, combine)
                for write, total in enumerate(totals):
                    self._deliver(write, matching[write], holder, [total], total.task)

    def _deliver(
        self, write: int, route: Route, holder: Device, terms: list[Ref], local: TaskId | None, ufunc: str | None = None
    ) -> None:
        """Record a piece whose terms have reached its holder.

        Merging them takes a task, unless the only term is the whole result of the `local` task on the holder.
        """
        dtype = self._op.writes[write].dtype
        is_local = local is not None and terms == [Ref(local)]
        if not is_local or self._op.partial_dtypes[write] != dtype:
            recipe = Recipe.of(route.box, dtype, *terms, ufunc=ufunc)
            terms = [self._writer.assemble("merge", holder, recipe)]
        tile = self._layouts[write].tile(route.tile)
        self._fills[write, route.tile, holder].append(Fill(tuple(terms), route.box, tile))


def _piece_of(task: TaskId, box: Box, route: Route) -> Ref:
    """Return the route's piece of a task's result, which holds this box."""
    return Ref(task, () if route.box == box else relative_slices(route.box, box))
