"""Turns each step of a Schedule into tasks: load, gather, compute, merge."""

import itertools
from collections.abc import Iterator

from daskmap.lowering.graph import Compute, Load, Pick, Resident, Task, TaskGraph, TaskId, Tiles, Token, Upload
from daskmap.lowering.writer import Fill, Recipe, Ref, Writer
from daskmap.mapping.cost import holding_of
from daskmap.mapping.grids import cells_of, layout_of
from daskmap.mapping.schedule import Mapping, Schedule
from daskmap.mapping.transfers import routes
from daskmap.program.access import Access, Axes, Footprint
from daskmap.program.box import Box, Layout, even_part, shape_of, within
from daskmap.program.op import Op, Role
from daskmap.program.program import Program, TensorId, Use
from daskmap.program.values import Origin
from daskmap.topology import Device

Cells = dict[Device, Box]
"""The box of the index space that each device computes."""
Fills = dict[tuple[int, Device], list[Fill]]
"""For each tile of a result and each of its holders, the pieces made so far."""


def lower(program: Program, schedule: Schedule) -> TaskGraph:
    return _Lowering(program, schedule).graph()


def _project(cell: Box, axes: Axes) -> Box:
    return tuple(range(1) if index is None else cell[index] for index in axes)


def _rounds(op: Op, mapping: Mapping, cells: Cells) -> Iterator[tuple[dict[int, int], Cells]]:
    """Each round's position along each index, and each device's box in it."""
    order = op.loop_order
    for positions in itertools.product(*(range(mapping.rounds[index]) for index in order)):
        at = dict(zip(order, positions, strict=True))
        yield (
            at,
            {
                device: tuple(even_part(axis, mapping.rounds[index], at[index]) for index, axis in enumerate(cell))
                for device, cell in cells.items()
            },
        )


class _Lowering:
    def __init__(self, program: Program, schedule: Schedule) -> None:
        mappings = schedule.mappings
        self._program, self._mappings, self._topology = program, mappings, schedule.topology
        self._writer = Writer(leeway=min(schedule.peak_bytes // 32, schedule.memory - schedule.peak_bytes))
        self._tiles: dict[TensorId, Tiles] = {}
        self._lenders = {lender for use, lender in program.lenders.items() if mappings[use.step].reuses[use.read]}
        self._lent: dict[Use, dict[Device, tuple[Box, TaskId]]] = {}

    def graph(self) -> TaskGraph:
        for number in range(len(self._program.steps)):
            self._step(number)
        results = tuple(map(self._tiles_of, self._program.results))
        tasks = self._writer.tasks
        used = {each for task in tasks for each in task.inputs + task.after}
        used.update(task for tiles in results for copies in tiles.tasks for task in copies)
        unused: dict[Device, list[TaskId]] = {}
        for number, task in enumerate(tasks):
            if number not in used and not task.is_given:
                unused.setdefault(task.device, []).append(number)
        ends = tuple(self._writer.add(Task("token", d, Token(), after=tuple(own))) for d, own in unused.items())
        return TaskGraph(tuple(tasks), results, ends)

    def _layout(self, tensor: TensorId) -> Layout:
        step, _ = self._program.homes[tensor]
        holding = holding_of(self._program, tensor, self._topology)
        return layout_of(self._program.steps[step].op, self._mappings[step], self._topology, holding)

    def _tiles_of(self, tensor: TensorId) -> Tiles:
        """An input's tasks are made when it is first asked for."""
        if tensor not in self._tiles:
            variable = self._program.tensors[tensor]
            layout = variable.layout or self._layout(tensor)

            def start(tile: int, box: Box, device: Device) -> TaskId:
                if variable.origin is Origin.CLIENT:
                    return self._writer.add(Task("upload", device, Upload(tensor, box)))
                if variable.origin is not Origin.WORKERS:
                    return self._writer.add(Task("resident", device, Resident(tensor, tile)))
                return self._writer.add(Task("load", device, Load(tensor, box), after=self._writer.when_free(device)))

            tiles = enumerate(zip(layout.tiles(), layout.holders, strict=True))
            tasks = tuple(tuple(start(tile, box, device) for device in holders) for tile, (box, holders) in tiles)
            self._tiles[tensor] = Tiles(layout, tasks)
        return self._tiles[tensor]

    def _step(self, number: int) -> None:
        step, mapping = self._program.steps[number], self._mappings[number]
        op = step.op
        if not op.writes:
            self._tiles_of(step.inputs[0])
            return
        layouts = [self._layout(tensor) for tensor in step.outputs]
        fills: list[Fills] = [{} for _ in layouts]
        summed = [n for n, index in enumerate(op.indices) if index.role is Role.REDUCED]
        operands: dict[int, dict[Device, Recipe]] = {}
        partials: dict[Device, TaskId] = {}
        rounds = list(_rounds(op, mapping, cells_of(op, mapping, self._topology)))
        for turn, (at, cells) in enumerate(rounds):
            for read, access in enumerate(op.reads):
                before, after = (
                    0 <= n < len(rounds) and all(rounds[n][0][i] == at[i] for i in access.indices)
                    for n in (turn - 1, turn + 1)
                )
                if not before:
                    operands[read] = self._operand(Use(number, read), cells, outlasts_round=after)
            partials = {
                device: self._compute(
                    number, device, cell, [each[device] for each in operands.values()], partials.get(device)
                )
                for device, cell in cells.items()
            }
            self._writer.latest |= partials
            if all(at[index] == mapping.rounds[index] - 1 for index in summed):
                for position, layout in enumerate(layouts):
                    self._collect(op, position, layout, cells, partials, fills[position])
                partials = {}
        for tensor, layout, pieces in zip(step.outputs, layouts, fills, strict=True):
            self._tiles[tensor] = self._finish(tensor, layout, pieces)

    def _operand(self, use: Use, cells: Cells, outlasts_round: bool) -> dict[Device, Recipe]:
        step = self._program.steps[use.step]
        tensor, axes = step.inputs[use.read], self._program.plain_axes(use) or ()
        dtype = self._program.tensors[tensor].dtype
        if self._mappings[use.step].reuses[use.read]:
            lent = self._lent[use] = self._lent[self._program.lenders[use]]
            boxes = {device: _project(cell, axes) for device, cell in cells.items()}
            return {d: Recipe.of(box, dtype, Ref(lent[d][1], within(box, lent[d][0]))) for d, box in boxes.items()}

        recipes = self._gather(tensor, step.op.reads[use.read], cells)
        if not outlasts_round and use not in self._lenders:
            return recipes
        kept = {d: self._writer.assemble("gather", d, r, after=self._writer.when_free(d)) for d, r in recipes.items()}
        self._lent[use] = {device: (_project(cells[device], axes), ref.task) for device, ref in kept.items()}
        return {d: Recipe.of(tuple(map(range, recipes[d].shape)), dtype, ref) for d, ref in kept.items()}

    def _gather(self, tensor: TensorId, access: Access, cells: Cells) -> dict[Device, Recipe]:
        tiles, dtype = self._tiles_of(tensor), self._program.tensors[tensor].dtype
        recipes: dict[Device, Recipe] = {}
        for footprint, devices in _sharers(access, cells):
            fills: dict[Device, list[Fill]] = {device: [] for device in devices}
            for part, place in footprint.parts:
                for route in routes(tiles.layout, part, devices, self._topology):
                    slices = within(route.box, tiles.layout.tile(route.tile))
                    copies = zip(tiles.layout.holders[route.tile], tiles.tasks[route.tile], strict=True)
                    refs = self._writer.broadcast(route, {d: Ref(task, slices) for d, task in copies}, dtype)
                    for device in devices:
                        fills[device].append(Fill((refs[device],), route.box, part, place))
            recipes |= {device: Recipe(footprint.shape, dtype, fills[device]) for device in devices}
        return recipes

    def _compute(
        self, number: int, device: Device, cell: Box, operands: list[Recipe], partial: TaskId | None
    ) -> TaskId:
        op = self._program.steps[number].op
        arguments: dict[TaskId, int] = {}
        assemblies = tuple(recipe.assembly(arguments) for recipe in operands)
        inputs = (*arguments, *(() if partial is None else (partial,)))
        adds_by = op.combine.ufunc if op.combine and partial is not None else None
        work = Compute(number, cell, assemblies, tuple((op.combine or write).dtype for write in op.writes), adds_by)
        wait = () if self._writer.latest.get(device) in inputs else self._writer.when_free(device)
        return self._writer.add(Task("compute", device, work, inputs, wait))

    def _collect(
        self, op: Op, position: int, layout: Layout, cells: Cells, made: dict[Device, TaskId], pieces: Fills
    ) -> None:
        """Bring what the kernels made to the holders of the result's tiles, and note it in `pieces`."""
        write, ufunc = op.writes[position], op.combine.ufunc if op.combine else None
        if len(op.writes) > 1:
            made = {d: self._writer.add(Task("pick", d, Pick(position), (task,))) for d, task in made.items()}
        for footprint, devices in _sharers(Access.along(write.axes), cells):
            for box, _ in footprint.parts:
                for route in routes(layout, box, devices, self._topology):
                    slices = () if route.box == box else within(route.box, box)
                    refs = {device: Ref(made[device], slices) for device in devices}
                    for holder in layout.holders[route.tile]:
                        if op.combine:
                            terms = self._writer.merge(route, refs, holder, op.combine.dtype, op.combine.ufunc)
                        else:
                            terms = [refs[holder]]
                        if terms != [Ref(made.get(holder, -1))] or (op.combine or write).dtype != write.dtype:
                            total = Recipe.of(route.box, write.dtype, *terms, ufunc=ufunc)
                            terms = [self._writer.assemble("merge", holder, total)]
                        fill = Fill(tuple(terms), route.box, layout.tile(route.tile))
                        pieces.setdefault((route.tile, holder), []).append(fill)

    def _finish(self, tensor: TensorId, layout: Layout, pieces: Fills) -> Tiles:
        dtype = self._program.tensors[tensor].dtype

        def joined(tile: int, box: Box, holder: Device) -> TaskId:
            fills = pieces[tile, holder]
            if len(fills) == 1:
                return fills[0].refs[0].task
            return self._writer.assemble("join", holder, Recipe(shape_of(box), dtype, fills)).task

        tiles = enumerate(zip(layout.tiles(), layout.holders, strict=True))
        return Tiles(layout, tuple(tuple(joined(tile, box, d) for d in holders) for tile, (box, holders) in tiles))


def _sharers(access: Access, cells: Cells) -> Iterator[tuple[Footprint, list[Device]]]:
    """Each distinct footprint, and the devices that have it."""
    indices = access.indices
    groups: dict[Box, list[Device]] = {}
    for device, cell in cells.items():
        groups.setdefault(tuple(cell[index] for index in indices), []).append(device)
    return ((access.footprint(cells[devices[0]]), devices) for devices in groups.values())
