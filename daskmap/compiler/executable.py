"""What the compiler gives: an `Executable`, which holds no data, and the `Arguments` that fill its slots.

A step is known here by the first tensor that it writes. That number stays the same under every plan of a program.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from daskmap.lowering.graph import Compute, TaskGraph, TaskId
from daskmap.lowering.instructions import InstructionList, Run
from daskmap.lowering.lower import lower
from daskmap.lowering.split import split
from daskmap.mapping.request import Request
from daskmap.mapping.schedule import Schedule
from daskmap.program.box import Box
from daskmap.program.builder import TracedProgram
from daskmap.program.op import Divisible, DType, OpKernel
from daskmap.program.program import Program, TensorId, Variable
from daskmap.program.values import Origin, Source, Value
from daskmap.topology import Device


@dataclass(frozen=True)
class CompiledPlan:
    """All that depends only on a program's structure and on the machine. This is what the cache keeps."""

    program: Program
    """Its Ops have no kernels, scalars or functions."""
    request: Request
    schedule: Schedule
    paths: tuple[int, ...] = ()
    """Which contraction path the program takes for each einsum that has several."""
    is_fused: bool = True
    original: "CompiledPlan | None" = field(default=None, compare=False, repr=False)
    """A plan that differs only in the names of its tensors, and whose tasks this one shares."""

    def with_names_of(self, program: Program) -> "CompiledPlan":
        """Return the plan with the names that its tensors have in an equal program. It is not lowered again."""
        pairs = zip(self.program.tensors, program.tensors, strict=True)
        if all(own.name == other.name for own, other in pairs):
            return self
        renamed = replace(self.program, tensors=program.tensors)
        return replace(self, program=renamed, original=self.original or self)

    @cached_property
    def streamed_program(self) -> Program:
        """The program whose steps the schedule maps. In it, the tensors that stream stay in storage."""
        return self.schedule.rewrite(self.program)

    @cached_property
    def graph(self) -> TaskGraph:
        """The plan is lowered when this is first read, since a plan that is only looked at needs no tasks."""
        if self.original:
            return self.original.graph
        return lower(self.streamed_program, self.schedule)

    @cached_property
    def instruction_lists(self) -> dict[Device, InstructionList]:
        if self.original:
            return self.original.instruction_lists
        return split(self.graph, self.streamed_program, self.schedule)

    @cached_property
    def uses_scratch(self) -> bool:
        """Whether an intermediate result passes through storage."""
        written = {each.tensor for each in self.schedule.stored if each.chunks is not None}
        return not written.issubset(self.streamed_program.results)


@dataclass(frozen=True, slots=True)
class Arguments:
    """What can change between two runs of one Executable. The numbers in a stencil's update are part of its kernel."""

    inputs: Mapping[TensorId, Source]
    scalars: Mapping[TensorId, tuple[np.generic, ...]]
    """The scalars of each step that has any."""
    functions: Mapping[TensorId, Callable[..., Any]]
    """The function of each step that calls one."""


class StepKernel(NamedTuple):
    """A step's kernel, and the slot in which the Arguments have its scalars and its function."""

    slot: TensorId
    kernel: OpKernel
    inner: tuple["StepKernel", ...] = ()
    """The kernels that it runs, if it is a chain's."""


@dataclass(frozen=True, eq=False)
class DeviceKernels:
    """The kernels that one device needs."""

    by_task: Mapping[TaskId, tuple[StepKernel, ...]]
    """For each compute task, its step's kernel, and then that of its epilogue if it has one."""


class DeviceCode(NamedTuple):
    """One device's share of an Executable."""

    instructions: InstructionList
    kernels: DeviceKernels


@dataclass(frozen=True)
class Executable:
    """A plan with its kernels. A backend runs it on any Arguments that fit its slots."""

    plan: CompiledPlan
    kernels: Mapping[TensorId, OpKernel]
    scalar_slots: Mapping[TensorId, tuple[DType, ...]]

    @cached_property
    def code(self) -> dict[Device, DeviceCode]:
        """The code of each device that has something to do."""
        return self._with_kernels(self.plan.instruction_lists)

    def code_for(self, graph: TaskGraph) -> dict[Device, DeviceCode]:
        """Return the code for the plan's graph, or for what is left of it after a fault."""
        if graph is self.plan.graph:
            return self.code
        return self._with_kernels(split(graph, self.plan.streamed_program, self.plan.schedule))

    def _with_kernels(self, lists: Mapping[Device, InstructionList]) -> dict[Device, DeviceCode]:
        code = {}
        for device, instructions in lists.items():
            by_task = {}
            for each in instructions.instructions:
                if isinstance(each, Run) and isinstance(work := each.task.work, Compute):
                    boxes = [work.box, work.epilogue.work.box] if work.epilogue else [work.box]
                    steps = enumerate(boxes, start=each.task.phase.step)
                    by_task[each.number] = tuple(self._kernel_for(step, box) for step, box in steps)
            code[device] = DeviceCode(instructions, DeviceKernels(by_task))
        return code

    def _kernel_for(self, number: int, box: Box) -> StepKernel:
        step = self.plan.streamed_program.steps[number]
        slot = step.outputs[0]
        if step.op.has_kernel:  # The plan has made this step. Only the kernels of its inner steps were traced.
            inner = tuple(StepKernel(each.outputs[0], self.kernels[each.outputs[0]]) for each in step.inner)
            return StepKernel(slot, step.op.kernel, inner)
        kernel = self.kernels[slot]
        return StepKernel(slot, kernel.part(box) if isinstance(kernel, Divisible) else kernel)

    @cached_property
    def input_slots(self) -> dict[TensorId, Variable]:
        """The tensors for which the Arguments must give a source."""
        tensors = enumerate(self.plan.program.tensors)
        return {tensor: variable for tensor, variable in tensors if variable.origin is not Origin.COMPUTED}

    def check(self, arguments: Arguments) -> None:
        """Raise unless the arguments have the shapes and dtypes of the slots."""
        wanted = {tensor: (variable.shape, variable.dtype) for tensor, variable in self.input_slots.items()}
        given = {tensor: (source.shape, source.dtype) for tensor, source in arguments.inputs.items()}
        if given != wanted:
            raise ValueError(f"the executable takes the inputs {wanted}, but was given {given}")
        dtypes = _dtypes_of(arguments.scalars)
        if dtypes != self.scalar_slots:
            raise ValueError(f"the executable takes the scalars {self.scalar_slots}, but was given {dtypes}")


class Compiled(NamedTuple):
    """An Executable, with the Arguments of the expressions that it was compiled from."""

    executable: Executable
    arguments: Arguments
    tensors: Mapping[Value, TensorId]
    """The tensors of the values that were assumed or pinned."""

    @classmethod
    def of(cls, traced: TracedProgram, plan: CompiledPlan) -> "Compiled":
        """Separate a traced program's data, for the Arguments, from its code, for the Executable."""
        ops = {step.outputs[0]: step.op for step in traced.program.steps if step.outputs}
        kernels = {tensor: op.kernel for tensor, op in ops.items()}
        scalars = {tensor: op.scalars for tensor, op in ops.items() if op.scalars}
        functions = {tensor: op.function for tensor, op in ops.items() if op.function is not None}
        executable = Executable(plan, kernels, _dtypes_of(scalars))
        return cls(executable, Arguments(traced.inputs, scalars, functions), traced.tensors)


def _dtypes_of(scalars: Mapping[TensorId, tuple[np.generic, ...]]) -> dict[TensorId, tuple[DType, ...]]:
    return {tensor: tuple(scalar.dtype for scalar in values) for tensor, values in scalars.items()}
