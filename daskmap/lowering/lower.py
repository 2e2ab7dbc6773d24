"""Turns each step of a Schedule into tasks: load, gather, compute, merge, store."""

import itertools
from collections.abc import Iterator

from daskmap.errors import check_limit
from daskmap.lowering import epilogue
from daskmap.lowering.graph import Compute, Load, Phase, Pick, Resident, Store, TaskGraph, TaskId, Tiles, Token, Upload
from daskmap.lowering.pacing import paced
from daskmap.lowering.writer import Fill, Recipe, Ref, Writer
from daskmap.mapping.layouts import layout_of, places_of
from daskmap.mapping.schedule import Mapping, Schedule
from daskmap.mapping.transfers import routes
from daskmap.program.access import Access, Axes, Footprint
from daskmap.program.box import Box, shape_of, volume, within
from daskmap.program.layout import Layout
from daskmap.program.op import DType, Op, Role
from daskmap.program.program import Program, TensorId, Use
from daskmap.program.values import Origin
from daskmap.topology import Device

Cells = dict[Device, Box]
"""The box of the index space that each device computes."""
Fills = dict[tuple[int, Device], list[Fill]]
"""For each tile of a result and each of its holders, the pieces made so far."""


def lower(program: Program, schedule: Schedule) -> TaskGraph:
    remedy = "Give each device more memory, or run the program in parts."
    check_limit("kernels in one run", schedule.kernel_count, remedy)
    return paced(_Lowering(program, schedule).graph(), schedule.leeway)


def _project(cell: Box, axes: Axes) -> Box:
    return tuple(range(1) if index is None else cell[index] for index in axes)


def _turns(op: Op, mapping: Mapping) -> list[dict[int, int]]:
    """Each round's position along each index."""
    order = op.loop_order
    return [dict(zip(order, at, strict=True)) for at in itertools.product(*(range(mapping.rounds[i]) for i in order))]


def _cells(op: Op, mapping: Mapping, places: dict[Device, list[int]], at: dict[int, int]) -> Cells:
    def part(index: int, place: int) -> range:
        position, parts = place * mapping.rounds[index] + at[index], mapping.cuts(index)
        return range(op.indices[index].cut(position, parts), op.indices[index].cut(position + 1, parts))

    return {device: tuple(itertools.starmap(part, enumerate(place))) for device, place in places.items()}


class _Lowering:
    def __init__(self, program: Program, schedule: Schedule) -> None:
        mappings = schedule.mappings
        self._program, self._mappings, self._topology = program, mappings, schedule.topology
        self._schedule, self._writer = schedule, Writer()
        self._tiles: dict[TensorId, Tiles] = {}
        self._stores: dict[TensorId, list[TaskId]] = {}
        self._barriers: dict[TensorId, tuple[TaskId, ...]] = {}
        """For each tensor that passes through storage, a token that follows all its writes."""
        self._lenders = {lender for use, lender in program.lenders.items() if mappings[use.step].reuses[use.read]}
        self._lent: dict[Use, dict[Device, tuple[Box, TaskId]]] = {}

    def graph(self) -> TaskGraph:
        for number in range(len(self._program.steps)):
            self._step(number)
        results = tuple(self._tiles_of(tensor) for tensor in self._program.results if tensor not in self._stores)
        stores = tuple(task for tensor in self._program.results for task in self._stores.get(tensor, ()))
        return TaskGraph(tuple(self._writer.tasks), results, stores)

    def _layout(self, tensor: TensorId) -> Layout:
        return layout_of(self._program, tensor, self._schedule)

    def _layout_by_rounds(self, tensor: TensorId) -> Layout:
        """No later step counts on one tile a device, and joining the rounds' pieces would take their memory twice."""
        step, axes = self._program.homes[tensor]
        op, mapping = self._program.steps[step].op, self._mappings[step]

        def cuts(index: int | None) -> list[int]:
            if index is None or mapping.rounds[index] == 1:
                return []
            parts = mapping.cuts(index)
            return [int(op.indices[index].cut(position, parts)) for position in range(parts)]

        return self._layout(tensor).refined([cuts(index) for index in axes])

    def _tiles_of(self, tensor: TensorId) -> Tiles:
        """An input's tasks are made when it is first asked for."""
        if tensor not in self._tiles:
            variable = self._program.tensors[tensor]

            def start(tile: int, box: Box, device: Device) -> TaskId:
                if variable.origin is Origin.CLIENT:
                    return self._writer.add("upload", device, Upload(tensor, box))
                if variable.origin is not Origin.WORKERS:
                    return self._writer.add("resident", device, Resident(tensor, tile))
                return self._writer.add("load", device, Load(tensor, box))

            self._tiles[tensor] = Tiles.made(self._layout(tensor), start)
        return self._tiles[tensor]

    def _step(self, number: int) -> None:
        step, op = self._program.steps[number], self._program.steps[number].op
        self._writer.phase = Phase(number, 0)
        if epilogue.product_read(self._program, number + 1) is not None:
            for tensor in self._program.steps[number + 1].inputs:  # A task comes after its inputs.
                if self._program.tensors[tensor].origin not in (Origin.COMPUTED, Origin.WORKERS, Origin.STORED):
                    self._tiles_of(tensor)
        if not op.writes:
            self._tiles_of(step.inputs[0])
        elif op.stores:
            self._stored_step(number)
        else:
            layouts = [self._layout(t) if self._program.uses[t] else self._layout_by_rounds(t) for t in step.outputs]
            fills: list[Fills] = [{} for _ in layouts]
            for cells, made in self._rounds(number):
                for position, layout in enumerate(layouts):
                    self._collect(op, position, layout, cells, made, fills[position])
            for tensor, layout, pieces in zip(step.outputs, layouts, fills, strict=True):
                self._tiles[tensor] = self._finish(tensor, layout, pieces)

    def _stored_step(self, number: int) -> None:
        step, writer = self._program.steps[number], self._writer
        (tensor,), (write,) = step.outputs, step.op.writes
        stores = self._stores[tensor] = [
            writer.add("store", device, Store(tensor, box), (made[device],))
            for cells, made in self._rounds(number)
            for device, cell in cells.items()
            if volume(box := _project(cell, write.axes))
        ]
        if self._program.uses[tensor]:
            self._barriers[tensor] = (writer.add("barrier", 0, Token(), after=tuple(stores)),)

    def _rounds(self, number: int) -> Iterator[tuple[Cells, dict[Device, TaskId]]]:
        """Writes the kernels of a step. Yields whenever each device has finished a tile of the result, or its part."""
        op, mapping = self._program.steps[number].op, self._mappings[number]
        inner = [n for n, index in enumerate(op.indices) if index.role in (Role.REDUCED, Role.TIME)]
        places, turns = places_of(op, mapping, self._topology), _turns(op, mapping)
        operands: dict[int, dict[Device, Recipe]] = {}
        partials: dict[Device, TaskId] = {}
        for turn, at in enumerate(turns):
            self._writer.phase, cells = Phase(number, turn), _cells(op, mapping, places, at)
            for read, access in enumerate(op.reads):
                before, after = (
                    0 <= n < len(turns) and all(turns[n][i] == at[i] for i in access.indices)
                    for n in (turn - 1, turn + 1)
                )
                if not before:
                    is_replaced = op.time is not None and not read
                    operands[read] = self._operand(Use(number, read), cells, outlasts_round=after and not is_replaced)
            if op.time is not None and at[op.time]:
                operands[0], partials = self._handed_on(number, partials, cells), {}
            recipes = {device: [each[device] for each in operands.values()] for device in cells}
            hosts = epilogue.hosts(self._program, number, self._writer.tasks, cells, recipes) if len(turns) == 1 else {}
            partials = hosts | {
                device: self._compute(op, device, cell, recipes[device], partials.get(device))
                for device, cell in cells.items()
                if device not in hosts
            }
            if all(at[index] == mapping.rounds[index] - 1 for index in inner):
                yield cells, partials
                partials = {}

    def _handed_on(self, number: int, made: dict[Device, TaskId], cells: Cells) -> dict[Device, Recipe]:
        """What the last round of time wrote, as the first operand of the next."""
        step = self._program.steps[number]
        layout, dtype = self._layout(step.outputs[0]), step.op.writes[0].dtype
        tiles = Tiles(layout, tuple((made[holder],) for (holder,) in layout.holders))
        return self._gather(tiles, dtype, step.op.reads[0], cells)

    def _operand(self, use: Use, cells: Cells, outlasts_round: bool) -> dict[Device, Recipe]:
        step = self._program.steps[use.step]
        tensor, axes = step.inputs[use.read], self._program.plain_axes(use) or ()
        dtype = self._program.tensors[tensor].dtype
        if self._program.tensors[tensor].origin is Origin.STORED:
            return {d: self._read(tensor, d, step.op.reads[use.read].footprint(cell)) for d, cell in cells.items()}
        if self._mappings[use.step].reuses[use.read]:
            lent = self._lent[use] = self._lent[self._program.lenders[use]]
            boxes = {device: _project(cell, axes) for device, cell in cells.items()}
            return {d: Recipe.of(box, dtype, Ref(lent[d][1], within(box, lent[d][0]))) for d, box in boxes.items()}

        recipes = self._gather(self._tiles_of(tensor), dtype, step.op.reads[use.read], cells)
        if not outlasts_round and use not in self._lenders:
            return recipes
        kept = {d: self._writer.assemble("gather", d, r) for d, r in recipes.items()}
        self._lent[use] = {device: (_project(cells[device], axes), ref.task) for device, ref in kept.items()}
        return {d: Recipe.of(tuple(map(range, recipes[d].shape)), dtype, ref) for d, ref in kept.items()}

    def _gather(self, tiles: Tiles, dtype: DType, access: Access, cells: Cells) -> dict[Device, Recipe]:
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

    def _read(self, tensor: TensorId, device: Device, footprint: Footprint) -> Recipe:
        after = self._barriers.get(tensor, ())
        fills = [
            Fill((Ref(self._writer.add("load", device, Load(tensor, part), after=after)),), part, part, place)
            for part, place in footprint.parts
        ]
        return Recipe(footprint.shape, self._program.tensors[tensor].dtype, fills)

    def _compute(self, op: Op, device: Device, cell: Box, operands: list[Recipe], partial: TaskId | None) -> TaskId:
        arguments: dict[TaskId, int] = {}
        assemblies = tuple(recipe.assembly(arguments) for recipe in operands)
        inputs = (*arguments, *(() if partial is None else (partial,)))
        adds_by = op.combine.ufunc if op.combine and partial is not None else None
        work = Compute(cell, assemblies, tuple(op.partial_dtype(write) for write in op.writes), adds_by)
        return self._writer.add("compute", device, work, inputs)

    def _collect(
        self, op: Op, position: int, layout: Layout, cells: Cells, made: dict[Device, TaskId], pieces: Fills
    ) -> None:
        """Bring what the kernels made to the holders of the result's tiles, and note it in `pieces`."""
        write, ufunc = op.writes[position], op.combine.ufunc if op.combine else None
        if len(op.writes) > 1:
            made = {d: self._writer.add("pick", d, Pick(position), (task,)) for d, task in made.items()}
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
                        if terms != [Ref(made.get(holder, -1))] or op.partial_dtype(write) != write.dtype:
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

        return Tiles.made(layout, joined)


def _sharers(access: Access, cells: Cells) -> Iterator[tuple[Footprint, list[Device]]]:
    """Each distinct footprint, and the devices that have it."""
    indices = access.indices
    groups: dict[Box, list[Device]] = {}
    for device, cell in cells.items():
        groups.setdefault(tuple(cell[index] for index in indices), []).append(device)
    return ((access.footprint(cells[devices[0]]), devices) for devices in groups.values())
