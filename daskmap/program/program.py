"""A Program: Ops in the order they run, over numbered tensors."""

import math
from dataclasses import dataclass
from functools import cached_property

from daskmap.formatting import format_shape
from daskmap.program.access import Axes
from daskmap.program.box import Shape
from daskmap.program.layout import Layout
from daskmap.program.op import DType, Op
from daskmap.program.values import Origin, Storage

TensorId = int


@dataclass(frozen=True, slots=True)
class Variable:
    """A tensor of a program: its shape and dtype, and where it is when the program starts."""

    name: str
    shape: Shape
    dtype: DType
    origin: Origin
    layout: Layout | None = None
    """Only a resident tensor has one before the program is mapped."""
    storage: Storage | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{self.name} ({format_shape(self.shape)} {self.dtype})"


@dataclass(frozen=True, slots=True)
class Step:
    """An Op, applied to some of a program's tensors."""

    op: Op
    inputs: tuple[TensorId, ...]
    outputs: tuple[TensorId, ...]

    @property
    def tensors(self) -> tuple[TensorId, ...]:
        """Its inputs and then its outputs, in the order of the Op's accesses."""
        return self.inputs + self.outputs


@dataclass(frozen=True, slots=True)
class Use:
    """One read of one step."""

    step: int
    read: int


@dataclass(frozen=True)
class Program:
    """Steps in the order in which they run. Programs that compare equal can share a plan.

    The first use of an input that has no layout is always plain, and the input is laid out to suit it.
    """

    tensors: tuple[Variable, ...]
    steps: tuple[Step, ...]
    results: tuple[TensorId, ...]

    @cached_property
    def uses(self) -> list[list[Use]]:
        """The reads of each tensor, in the order in which they run."""
        uses: list[list[Use]] = [[] for _ in self.tensors]
        for number, step in enumerate(self.steps):
            for read, tensor in enumerate(step.inputs):
                uses[tensor].append(Use(number, read))
        return uses

    def plain_axes(self, use: Use) -> Axes | None:
        """Return the index along each axis if the use is plain, reading all of its tensor as it lies; or else None."""
        step = self.steps[use.step]
        shape = self.tensors[step.inputs[use.read]].shape
        return step.op.reads[use.read].plain_axes(step.op.extents, shape)

    @cached_property
    def layout_steps(self) -> dict[TensorId, tuple[int, Axes]]:
        """For each tensor that is neither resident nor stored, the step that lays it out, and by which indices."""
        layout_steps = {}
        for number, step in enumerate(self.steps):
            for read, tensor in enumerate(step.inputs):
                origin = self.tensors[tensor].origin
                if tensor not in layout_steps and origin not in (Origin.RESIDENT, Origin.STORED):
                    axes = self.plain_axes(Use(number, read))
                    assert axes is not None
                    layout_steps[tensor] = number, axes
            for tensor, write in zip(step.outputs, step.op.writes, strict=True):
                if not step.op.stores:
                    layout_steps[tensor] = number, write.axes
        return layout_steps

    @cached_property
    def reuse_sources(self) -> dict[Use, Use]:
        """For each use that might reuse tiles gathered by an earlier step, that step's use."""
        reuse_sources = {}
        for uses, variable in zip(self.uses, self.tensors, strict=True):
            if not variable.size or variable.origin is Origin.STORED:
                continue
            reuse_source = latest = None
            for use in filter(self._can_share_tiles, uses):
                if latest and latest.step < use.step:
                    reuse_source = latest
                if reuse_source:
                    reuse_sources[use] = reuse_source
                latest = use
        return reuse_sources

    def _can_share_tiles(self, use: Use) -> bool:
        op = self.steps[use.step].op
        return bool(op.writes) and not (op.stores or op.items) and self.plain_axes(use) is not None

    @property
    def flops(self) -> float:
        return sum(step.op.total_flops for step in self.steps)

    def describe(self, step: int) -> str:
        """Return what tables and errors call the step with this number."""
        return f"step {step + 1} ({self.steps[step].op.label})"

    def structure(self) -> "Program":
        """Return an equal Program without kernels, scalars or functions."""
        steps = tuple(Step(step.op.structure(), step.inputs, step.outputs) for step in self.steps)
        return Program(self.tensors, steps, self.results)
