"""A Program: Ops in the order they run, over numbered tensors."""

import itertools
import math
from dataclasses import dataclass, field, replace
from functools import cached_property

from daskmap.formatting import format_shape
from daskmap.program.access import Axes
from daskmap.program.box import Shape
from daskmap.program.layout import Layout
from daskmap.program.op import DType, Op, Primitive, Role
from daskmap.program.values import Origin, Storage

TensorId = int

_PLAIN_PRIMITIVES = (
    Primitive.CONTRACTION,
    Primitive.ELEMENTWISE,
    Primitive.REDUCTION,
    Primitive.TRANSPOSE,
    Primitive.CHAIN,
    Primitive.OTHER,
)


@dataclass(frozen=True, slots=True)
class Variable:
    """A tensor of a program: its shape and dtype, and where it is when the program starts."""

    name: str = field(compare=False)
    """What tables and errors call it. Programs that differ only in names share a plan."""
    shape: Shape
    dtype: DType
    origin: Origin
    layout: Layout | None = None
    """It is *settled* if the tensor is resident, or made by a step that has `boxes`. Otherwise a mapping decides it."""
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
    carries_to: TensorId | None = None
    """For a carry, the tensor of a loop's state that has the value of its input from the next trip on."""
    boxes: Layout | None = None
    """If it follows its operands' tiles, the cuts of each index and the device of each box. These replace a grid."""
    inner: tuple["Step", ...] = ()
    """If it is a chain, the steps that it runs."""

    @property
    def tensors(self) -> tuple[TensorId, ...]:
        """Its inputs and then its outputs, in the order of the Op's accesses."""
        return self.inputs + self.outputs


@dataclass(frozen=True, slots=True)
class Use:
    """One read of one step."""

    step: int
    read: int


@dataclass(frozen=True, slots=True)
class LoopRegion:
    """The steps of one loop. `loops.py` describes them."""

    head: int
    tail: int
    trips: int
    """The number of trips, which is a guess if the loop has a test."""
    has_test: bool

    @property
    def repeated(self) -> range:
        """The steps that run at each trip."""
        return range(self.head + 1, self.tail + 1)


@dataclass(frozen=True)
class Program:
    """Steps in the order in which they run. Programs that compare equal can share a plan.

    The first use of an input that has no layout is always plain, and the input is laid out to suit it.
    """

    tensors: tuple[Variable, ...]
    steps: tuple[Step, ...]
    results: tuple[TensorId, ...]

    @cached_property
    def nbytes(self) -> int:
        """The bytes of all its tensors together."""
        return sum(variable.nbytes for variable in self.tensors)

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

    def window_axes(self, use: Use) -> Axes | None:
        """Return the same as `plain_axes`, for a use that may also read its tensor through sliding windows."""
        step = self.steps[use.step]
        shape = self.tensors[step.inputs[use.read]].shape
        return step.op.reads[use.read].window_axes(step.op.extents, shape)

    def is_plain(self, number: int) -> bool:
        """Return whether a step's kernel can take any box at all. It reads whole tensors, as they lie or by windows."""
        op = self.steps[number].op
        if op.primitive not in _PLAIN_PRIMITIVES or not (op.writes and op.points) or op.items:
            return False
        has_plain_indices = all(index.role in (Role.PARALLEL, Role.REDUCED, Role.WHOLE) for index in op.indices)
        return has_plain_indices and all(self.window_axes(Use(number, n)) is not None for n in range(len(op.reads)))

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
                if latest and self._last_boundary[latest.step] != self._last_boundary[use.step]:
                    reuse_source = None
                elif latest and latest.step < use.step:
                    reuse_source = latest
                if reuse_source:
                    reuse_sources[use] = reuse_source
                latest = use
        return reuse_sources

    def _can_share_tiles(self, use: Use) -> bool:
        step = self.steps[use.step]
        op = step.op
        return bool(op.writes) and not (op.stores or op.items or step.boxes) and self.plain_axes(use) is not None

    @cached_property
    def _last_boundary(self) -> list[int]:
        """For each step, how many heads and tails of loops come before it. No gathered tile is reused across one."""
        is_boundary = (step.op.primitive in (Primitive.LOOP, Primitive.REPEAT) for step in self.steps)
        return list(itertools.accumulate(is_boundary, initial=0))

    @cached_property
    def loops(self) -> list[LoopRegion]:
        """Its loops, in the order of their heads."""
        loops = []
        heads = []
        for number, step in enumerate(self.steps):
            if step.op.primitive is Primitive.LOOP:
                heads.append(number)
            elif step.op.primitive is Primitive.REPEAT:
                head = heads.pop()
                (trips,) = self.steps[head].op.extents
                loops.append(LoopRegion(head, number, trips, has_test=bool(step.inputs)))
        return sorted(loops, key=lambda loop: loop.head)

    @cached_property
    def loops_around(self) -> list[tuple[LoopRegion, ...]]:
        """For each step, the loops that repeat it, outermost first."""
        around: list[tuple[LoopRegion, ...]] = [()] * len(self.steps)
        for loop in self.loops:
            for number in loop.repeated:
                around[number] += (loop,)
        return around

    def repeats(self, step: int) -> int:
        """Return how often a step runs."""
        return math.prod(loop.trips for loop in self.loops_around[step])

    @cached_property
    def carried_in(self) -> dict[TensorId, LoopRegion]:
        """For each tensor of a loop's state, that loop."""
        steps = zip(self.steps, self.loops_around, strict=True)
        return {step.carries_to: around[-1] for step, around in steps if step.carries_to is not None}

    def invariant_in(self, use: Use) -> LoopRegion | None:
        """Return the outermost loop around the use in which its tensor never changes, if there is one."""
        tensor = self.steps[use.step].inputs[use.read]
        is_computed = self.tensors[tensor].origin is Origin.COMPUTED
        last_change = self.layout_steps[tensor][0] if is_computed else -1
        if tensor in self.carried_in:
            last_change = self.carried_in[tensor].head
        return next((loop for loop in self.loops_around[use.step] if last_change < loop.head), None)

    def gathers_ahead(self, use: Use) -> LoopRegion | None:
        """Return the loop at whose head the use's operand is gathered for all trips, unless its step has rounds."""
        step = self.steps[use.step]
        is_held = self.tensors[step.inputs[use.read]].origin is not Origin.STORED
        return self.invariant_in(use) if is_held and step.op.writes else None

    @property
    def flops(self) -> float:
        return sum(step.op.total_flops * self.repeats(number) for number, step in enumerate(self.steps))

    def describe(self, step: int) -> str:
        """Return what tables and errors call the step with this number."""
        return f"step {step + 1} ({self.steps[step].op.label})"

    def structure(self) -> "Program":
        """Return an equal Program without kernels, scalars or functions."""
        steps = tuple(replace(step, op=step.op.structure()) for step in self.steps)
        return Program(self.tensors, steps, self.results)
