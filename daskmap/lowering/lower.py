"""Turns each step of a Schedule into tasks: load, gather, compute, merge, store."""

import itertools
from collections.abc import Iterator, Sequence

from daskmap.errors import check_limit
from daskmap.lowering import epilogue
from daskmap.lowering.graph import (
    Barrier,
    Compute,
    Load,
    LoopTasks,
    Phase,
    Resident,
    Store,
    TaskGraph,
    TaskId,
    TileTasks,
    Upload,
)
from daskmap.lowering.loops import LoopWriter, devices_in
from daskmap.lowering.results import DeviceBoxes, DeviceTasks, ResultCollector, group_by_footprint
from daskmap.lowering.writer import Fill, GraphWriter, Recipe, Ref
from daskmap.mapping.layouts import device_coordinates, layout_of
from daskmap.mapping.routes import find_routes
from daskmap.mapping.schedule import Schedule, StepMapping
from daskmap.program.access import Access, Footprint, project
from daskmap.program.box import Box, relative_slices, volume, whole
from daskmap.program.layout import Layout
from daskmap.program.op import DType, Op, Primitive, Role
from daskmap.program.program import Program, TensorId, Use
from daskmap.program.values import Origin
from daskmap.topology import Device
from daskmap.transforms.following import (
    OperandPart,
    devices_of,
    group_devices,
    operand_parts,
    parallel_indices,
    readers_of,
)

RoundPosition = dict[int, int]
"""Which round it is along each index."""


def lower(program: Program, schedule: Schedule) -> TaskGraph:
    """Return the tasks that run the program as the schedule maps it, each on its device."""
    remedy = "Give each device more memory, or run the program in parts."
    check_limit("kernels in one run", schedule.kernel_count, remedy)
    return _Lowering(program, schedule).graph()


def _round_positions(op: Op, mapping: StepMapping) -> list[RoundPosition]:
    """Return the rounds of a step, in the order in which they run."""
    order = op.loop_order
    positions = itertools.product(*(range(mapping.rounds[index]) for index in order))
    return [dict(zip(order, position, strict=True)) for position in positions]


def _device_boxes(op: Op, mapping: StepMapping, places: dict[Device, list[int]], at: RoundPosition) -> DeviceBoxes:
    """Return the box that each device computes in one round. `places` has each device's position along each index."""

    def part(index: int, place: int) -> range:
        position = place * mapping.rounds[index] + at[index]
        parts = mapping.cuts(index)
        start = op.indices[index].cut(position, parts)
        stop = op.indices[index].cut(position + 1, parts)
        return range(start, stop)

    return {device: tuple(itertools.starmap(part, enumerate(place))) for device, place in places.items()}


def _reads_same_tiles(access: Access, rounds: list[RoundPosition], first: int) -> bool:
    """Return whether there are rounds `first` and `first + 1`, and they read the same tiles."""
    if not 0 <= first < len(rounds) - 1:
        return False
    return all(rounds[first][index] == rounds[first + 1][index] for index in access.indices)


class _Lowering:
    """Writes the tasks of one program, step by step."""

    def __init__(self, program: Program, schedule: Schedule) -> None:
        self._program = program
        self._schedule = schedule
        self._writer = GraphWriter()
        self._tiles: dict[TensorId, TileTasks] = {}
        self._stores: dict[TensorId, list[TaskId]] = {}
        self._barriers: dict[TensorId, tuple[TaskId, ...]] = {}
        """For each tensor that passes through storage, a task that follows all its writes."""
        self._reused = {source for use, source in program.reuse_sources.items() if self._reuses(use)}
        """The reads whose gathered tiles a later step takes again."""
        self._gathered: dict[Use, dict[Device, tuple[Box, TaskId]]] = {}
        self._gathered_ahead: dict[Use, dict[Device, Recipe]] = {}
        """The operands that were gathered before their loop, for all its trips."""
        self._open_loops: list[LoopWriter] = []
        self._loops: list[LoopTasks] = []

    def graph(self) -> TaskGraph:
        for number in range(len(self._program.steps)):
            self._step(number)
        results = []
        stores = []
        for tensor in self._program.results:
            if tensor in self._stores:
                stores += self._stores[tensor]
            else:
                results.append(self._tiles_of(tensor))
        loops = sorted(self._loops, key=lambda loop: loop.tasks.start)
        return TaskGraph(tuple(self._writer.tasks), tuple(results), tuple(stores), tuple(loops))

    # Steps

    def _step(self, number: int) -> None:
        step = self._program.steps[number]
        self._writer.phase = Phase(number, 0)
        if epilogue.product_read(self._program, number + 1) is not None:
            # The next step may join this one's tasks, and a task must come after its inputs.
            for tensor in self._program.steps[number + 1].inputs:
                origin = self._program.tensors[tensor].origin
                if origin not in (Origin.COMPUTED, Origin.WORKERS, Origin.STORED):
                    self._tiles_of(tensor)
        if step.op.primitive is Primitive.LOOP:
            self._begin_loop(number)
        elif step.op.primitive is Primitive.CARRY:
            self._carry(number)
        elif step.op.primitive is Primitive.REPEAT:
            self._loops.append(self._open_loops.pop().finish(self._test(number)))
        elif not step.op.writes:
            self._tiles_of(step.inputs[0])
        elif step.op.stores:
            self._step_into_storage(number)
        else:
            self._step_into_memory(number)

    def _step_into_memory(self, number: int) -> None:
        step = self._program.steps[number]
        layouts = [self._result_layout(tensor) for tensor in step.outputs]
        collector = ResultCollector(self._writer, step.op, layouts, self._schedule.topology)
        for boxes, kernels in self._listed_boxes(number) if step.boxes else self._rounds(number):
            collector.collect(boxes, kernels)
        for write, tensor in enumerate(step.outputs):
            self._tiles[tensor] = collector.finish(write)

    def _step_into_storage(self, number: int) -> None:
        step = self._program.steps[number]
        (tensor,) = step.outputs
        stores = self._stores[tensor] = []
        for boxes, kernels in self._rounds(number):
            for device, box in boxes.items():
                written = project(box, step.op.writes[0].axes)
                if volume(written):
                    work = Store(tensor, written)
                    stores.append(self._writer.add("store", device, work, (kernels[device],)))
        if self._program.uses[tensor]:
            self._barriers[tensor] = (self._writer.add("barrier", 0, Barrier(), after=tuple(stores)),)

    def _rounds(self, number: int) -> Iterator[tuple[DeviceBoxes, DeviceTasks]]:
        """Write the kernels of a step. Yield whenever each device has finished a tile of the result, or its part."""
        op = self._program.steps[number].op
        mapping = self._schedule.mappings[number]
        places = device_coordinates(op, mapping, self._schedule.topology)
        rounds = _round_positions(op, mapping)
        # A tile is finished only by the last round along these indices.
        inner = [n for n, index in enumerate(op.indices) if index.role in (Role.REDUCED, Role.TIME)]
        operands: dict[int, dict[Device, Recipe]] = {}
        partials: dict[Device, TaskId] = {}
        for count, at in enumerate(rounds):
            self._writer.phase = Phase(number, count)
            boxes = _device_boxes(op, mapping, places, at)
            for read, access in enumerate(op.reads):
                if not _reads_same_tiles(access, rounds, count - 1):
                    is_replaced = op.time is not None and read == 0
                    outlasts_round = _reads_same_tiles(access, rounds, count) and not is_replaced
                    operands[read] = self._operand(Use(number, read), boxes, outlasts_round)
            if op.time is not None and at[op.time]:
                operands[0] = self._previous_time_step(number, partials, boxes)
                partials = {}
            recipes = {device: [operand[device] for operand in operands.values()] for device in boxes}
            kernels = {}
            if len(rounds) == 1:
                kernels = epilogue.attach(self._program, number, self._writer.tasks, boxes, recipes)
            for device, box in boxes.items():
                if device not in kernels:
                    kernels[device] = self._compute(op, device, box, recipes[device], partials.get(device))
            partials = kernels
            if all(at[index] == mapping.rounds[index] - 1 for index in inner):
                yield boxes, partials
                partials = {}

    def _listed_boxes(self, number: int) -> Iterator[tuple[DeviceBoxes, DeviceTasks]]:
        """Write the kernels of a step that follows tiles. Yield the devices' parts of each tile of the result."""
        step = self._program.steps[number]
        assert step.boxes
        boxes = step.boxes.tiles()
        devices = devices_of(step.boxes)
        parts = operand_parts(self._program, number, boxes)
        recipes = {part: self._gather_part(part, group) for part, group in readers_of(parts, devices).items()}
        operands = [[recipes[part][device] for part in of_box] for of_box, device in zip(parts, devices, strict=True)]

        def waits(position: int) -> bool:
            refs = (ref for recipe in operands[position] for fill in recipe.fills for ref in fill.refs)
            return any(self._writer.tasks[ref.task].destination is not None for ref in refs)

        results = [project(box, parallel_indices(step.op)) for box in boxes]
        partials: dict[tuple[Box, Device], TaskId] = {}
        for position in sorted(range(len(boxes)), key=waits):
            key = results[position], devices[position]
            partials[key] = self._compute(step.op, key[1], boxes[position], operands[position], partials.get(key))
        some_box = dict(zip(results, boxes, strict=True))
        for result, group in group_devices(results, devices).items():
            yield dict.fromkeys(group, some_box[result]), {device: partials[result, device] for device in group}

    def _gather_part(self, part: OperandPart, devices: Sequence[Device]) -> dict[Device, Recipe]:
        dtype = self._program.tensors[part.tensor].dtype
        access = Access.along(range(len(part.box)))
        return self._gather(self._tiles_of(part.tensor), dtype, access, dict.fromkeys(devices, part.box))

    def _compute(self, op: Op, device: Device, box: Box, operands: list[Recipe], partial: TaskId | None) -> TaskId:
        """Add the task of one kernel. `partial` is what the device's earlier rounds gave, to be merged with it."""
        if op.is_replicated:
            box = box[:-1]
        positions: dict[TaskId, int] = {}
        assemblies = tuple(recipe.assembly(positions) for recipe in operands)
        if partial is None:
            work = Compute(box, assemblies, op.partial_dtypes)
            return self._writer.add("compute", device, work, tuple(positions))
        work = Compute(box, assemblies, op.partial_dtypes, op.combine)
        return self._writer.add("compute", device, work, (*positions, partial))

    # Loops

    def _begin_loop(self, head: int) -> None:
        """Load the inputs and gather the operands that are the same at each trip, and begin the body."""
        program = self._program
        region = program.loops_around[head + 1][-1]
        for number in region.repeated:
            for tensor in program.steps[number].inputs:
                if program.tensors[tensor].origin not in (Origin.COMPUTED, Origin.STORED):
                    self._tiles_of(tensor)
            if max(self._schedule.mappings[number].rounds, default=1) > 1:
                continue
            for use in (Use(number, read) for read in range(len(program.steps[number].inputs))):
                if program.gathers_ahead(use) == region and not self._reuses(use):
                    self._gathered_ahead[use] = self._operand(use, self._only_boxes(number), outlasts_round=True)
        devices = devices_in(region, program, self._schedule, self._gathered_ahead)
        loop = LoopWriter(self._writer, region, devices, self._schedule.topology)
        loop.begin(self._test(head))
        self._open_loops.append(loop)

    def _carry(self, number: int) -> None:
        """Bring what the body made into the layout of its state."""
        step = self._program.steps[number]
        assert step.carries_to is not None
        state = self._tiles[step.carries_to]
        following = self._tiles[step.inputs[0]]
        if (state.layout.cuts, state.layout.holders) == (following.layout.cuts, following.layout.holders):
            self._open_loops[-1].carry_in_place(state, following)
        else:
            state_step, _ = self._program.layout_steps[step.carries_to]
            recipes = self._operand(Use(number, 0), self._only_boxes(state_step), outlasts_round=False)
            self._open_loops[-1].carry(state, recipes)

    def _test(self, number: int) -> dict[Device, Recipe]:
        """Bring the test that a loop's head or tail reads to its one device. A loop that counts its trips has none."""
        if not self._program.steps[number].inputs:
            return {}
        return self._operand(Use(number, 0), self._only_boxes(number), outlasts_round=False)

    def _only_boxes(self, number: int) -> DeviceBoxes:
        """Return the box of each device in a step that has one round."""
        op = self._program.steps[number].op
        mapping = self._schedule.mappings[number]
        (at,) = _round_positions(op, mapping)
        return _device_boxes(op, mapping, device_coordinates(op, mapping, self._schedule.topology), at)

    # Operands

    def _reuses(self, use: Use) -> bool:
        return self._schedule.mappings[use.step].reuses[use.read]

    def _operand(self, use: Use, boxes: DeviceBoxes, outlasts_round: bool) -> dict[Device, Recipe]:
        """Bring one operand to the devices, and return how each puts its tile together."""
        if use in self._gathered_ahead:
            return self._gathered_ahead[use]
        step = self._program.steps[use.step]
        tensor = step.inputs[use.read]
        access = step.op.reads[use.read]
        dtype = self._program.tensors[tensor].dtype
        if self._program.tensors[tensor].origin is Origin.STORED:
            return {device: self._read(tensor, device, access.footprint(box)) for device, box in boxes.items()}
        if self._reuses(use):
            return self._reuse(use, boxes, dtype)
        recipes = self._gather(self._tiles_of(tensor), dtype, access, boxes)
        if not outlasts_round and use not in self._reused:
            return recipes

        # The tile is needed again, so it gets a task of its own.
        axes = self._program.plain_axes(use) or ()
        gathered = self._gathered[use] = {}
        whole_tiles = {}
        for device, recipe in recipes.items():
            tile = self._writer.assemble("gather", device, recipe)
            gathered[device] = project(boxes[device], axes), tile.task
            whole_tiles[device] = Recipe.of(whole(recipe.shape), dtype, tile)
        return whole_tiles

    def _reuse(self, use: Use, boxes: DeviceBoxes, dtype: DType) -> dict[Device, Recipe]:
        """Cut an operand out of the tiles that an earlier step gathered."""
        gathered = self._gathered[use] = self._gathered[self._program.reuse_sources[use]]
        axes = self._program.plain_axes(use) or ()
        recipes = {}
        for device, box in boxes.items():
            held, task = gathered[device]
            wanted = project(box, axes)
            recipes[device] = Recipe.of(wanted, dtype, Ref(task, relative_slices(wanted, held)))
        return recipes

    def _previous_time_step(self, number: int, kernels: DeviceTasks, boxes: DeviceBoxes) -> dict[Device, Recipe]:
        """Gather what the last round of time wrote, as the first operand of the next."""
        step = self._program.steps[number]
        layout = layout_of(self._program, step.outputs[0], self._schedule)
        tiles = TileTasks(layout, tuple((kernels[holder],) for (holder,) in layout.holders))
        return self._gather(tiles, step.op.writes[0].dtype, step.op.reads[0], boxes)

    def _gather(self, tiles: TileTasks, dtype: DType, access: Access, boxes: DeviceBoxes) -> dict[Device, Recipe]:
        """Send each device the pieces of its footprint that it lacks."""
        layout = tiles.layout
        recipes: dict[Device, Recipe] = {}
        for footprint, devices in group_by_footprint(access, boxes):
            fills: dict[Device, list[Fill]] = {device: [] for device in devices}
            for part, place in footprint.parts:
                for route in find_routes(layout, part, devices, self._schedule.topology):
                    slices = relative_slices(route.box, layout.tile(route.tile))
                    copies = zip(layout.holders[route.tile], tiles.tasks[route.tile], strict=True)
                    held = {holder: Ref(task, slices) for holder, task in copies}
                    refs = self._writer.broadcast(route, held, dtype)
                    for device in devices:
                        fills[device].append(Fill((refs[device],), route.box, part, place))
            recipes |= {device: Recipe(footprint.shape, dtype, fills[device]) for device in devices}
        return recipes

    def _read(self, tensor: TensorId, device: Device, footprint: Footprint) -> Recipe:
        """Load a footprint from storage."""
        barrier = self._barriers.get(tensor, ())
        fills = []
        for part, place in footprint.parts:
            load = self._writer.add("load", device, Load(tensor, part), after=barrier)
            fills.append(Fill((Ref(load),), part, part, place))
        return Recipe(footprint.shape, self._program.tensors[tensor].dtype, fills)

    # Tensors

    def _tiles_of(self, tensor: TensorId) -> TileTasks:
        """Return the tasks that give a tensor's tiles. Those of an input are added when it is first asked for."""
        origin = self._program.tensors[tensor].origin

        def add_input(tile: int, box: Box, device: Device) -> TaskId:
            if origin is Origin.CLIENT:
                return self._writer.add("upload", device, Upload(tensor, box))
            if origin is Origin.WORKERS:
                return self._writer.add("load", device, Load(tensor, box))
            return self._writer.add("resident", device, Resident(tensor, tile))

        if tensor not in self._tiles:
            layout = layout_of(self._program, tensor, self._schedule)
            self._tiles[tensor] = TileTasks.build(layout, add_input)
        return self._tiles[tensor]

    def _result_layout(self, tensor: TensorId) -> Layout:
        """Return the layout of a step's result.

        One that no later step reads keeps a tile for each round, since joining those would take their memory twice.
        """
        layout = layout_of(self._program, tensor, self._schedule)
        if self._program.uses[tensor] or self._program.tensors[tensor].layout:
            return layout
        step, axes = self._program.layout_steps[tensor]
        op = self._program.steps[step].op
        mapping = self._schedule.mappings[step]

        def round_cuts(index: int | None) -> list[int]:
            if index is None or mapping.rounds[index] == 1:
                return []
            parts = mapping.cuts(index)
            return [int(op.indices[index].cut(position, parts)) for position in range(parts)]

        return layout.refine([round_cuts(index) for index in axes])
