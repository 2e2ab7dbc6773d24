"""Writes what a loop adds to the tasks of its steps: the hand-over of its state, and the news of its test."""

from collections.abc import Container, Mapping
from dataclasses import dataclass, field

from daskmap.lowering.graph import Carry, LoopTasks, LoopTest, TaskId, TileTasks, Trim
from daskmap.lowering.writer import GraphWriter, Recipe, Ref
from daskmap.mapping.layouts import device_coordinates, layout_of
from daskmap.mapping.routes import find_routes
from daskmap.mapping.schedule import Schedule
from daskmap.program.expr import BOOL
from daskmap.program.layout import Layout
from daskmap.program.program import LoopRegion, Program, Use
from daskmap.program.values import Origin
from daskmap.topology import Device, Topology

_DECIDER: Device = 0
"""The device whose test counts. Were each to make its own, devices that round differently could part ways."""


def devices_in(loop: LoopRegion, program: Program, schedule: Schedule, gathered: Container[Use]) -> list[Device]:
    """Return the devices that may have work in a trip. The `gathered` operands were brought before the loop."""
    devices = {_DECIDER}
    for number in loop.repeated:
        step = program.steps[number]
        devices.update(device_coordinates(step.op, schedule.mappings[number], schedule.topology))
        tensors = [tensor for read, tensor in enumerate(step.inputs) if Use(number, read) not in gathered]
        if step.carries_to is not None:
            tensors.append(step.carries_to)
        for tensor in tensors:
            if program.tensors[tensor].origin is not Origin.STORED:
                devices.update(*layout_of(program, tensor, schedule).holders)
    return sorted(devices)


@dataclass
class LoopWriter:
    """Collects the parts of one loop while its steps are lowered."""

    writer: GraphWriter
    region: LoopRegion
    devices: list[Device]
    topology: Topology
    _start: TaskId = 0
    _carries: list[Carry] = field(default_factory=list)
    _first_tests: list[TaskId] = field(default_factory=list)
    _announcements: list[TaskId] = field(default_factory=list)

    def begin(self, test: Mapping[Device, Recipe]) -> None:
        """Begin the body. If the loop has a test, the recipe says where the decider finds the first."""
        self._first_tests = self._announce(test)
        self._start = len(self.writer.tasks)

    def carry_in_place(self, state: TileTasks, following: TileTasks) -> None:
        """Hand on a tensor that was made in the layout of its state."""
        for state_copies, following_copies in zip(state.tasks, following.tasks, strict=True):
            self._carries += map(Carry, state_copies, following_copies)

    def carry(self, state: TileTasks, recipes: Mapping[Device, Recipe]) -> None:
        """Hand on a tensor whose tiles the state's holders put together by these recipes."""
        for holders, copies in zip(state.layout.holders, state.tasks, strict=True):
            for holder, task in zip(holders, copies, strict=True):
                positions: dict[TaskId, int] = {}
                work = Trim(recipes[holder].assembly(positions))
                self._carries.append(Carry(task, self.writer.add("carry", holder, work, tuple(positions))))

    def finish(self, test: Mapping[Device, Recipe]) -> LoopTasks:
        """End the body. If the loop has a test, the recipe says where the decider finds the next."""
        tests = tuple(map(LoopTest, self._first_tests, self._announce(test)))
        return LoopTasks(
            tasks=range(self._start, len(self.writer.tasks)),
            trips=self.region.trips,
            carries=tuple(self._carries),
            tests=tests,
            announcements=frozenset(self._announcements),
        )

    def _announce(self, test: Mapping[Device, Recipe]) -> list[TaskId]:
        """Send the decider's test to the loop's other devices, and return the task that gives it on each."""
        if not test:
            return []
        (fill,) = test[_DECIDER].fills
        (route,) = find_routes(Layout((), ((_DECIDER,),)), (), self.devices, self.topology)
        first = len(self.writer.tasks)
        refs = self.writer.broadcast(route, {_DECIDER: Ref(fill.refs[0].task)}, BOOL)
        self._announcements += range(first, len(self.writer.tasks))
        return [refs[device].task for device in self.devices]
