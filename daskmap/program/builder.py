"""Flattens an expression graph into a Program, computing equal subexpressions once."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace

from daskmap.errors import check_limit
from daskmap.program.items import Items
from daskmap.program.layout import Layout
from daskmap.program.op import Op, load_op
from daskmap.program.program import Program, Step, TensorId, Variable
from daskmap.program.values import Choice, Excerpt, Origin, Result, Source, Value

Locate = Callable[[Source], Layout | None]
"""Where a source's tiles are now, if it is resident."""
Rewrite = Callable[[list[Step], list[Variable], set[TensorId]], list[Step]]
"""Gives steps that make the same results, from the steps, the tensors and the results."""


class Builder:
    def __init__(self, locate: Locate, ways: Mapping[Choice, int] | None = None) -> None:
        """`ways` says which way to take at each Choice, if not the default."""
        self.choices: list[Choice] = []
        self._locate = locate
        self._ways = ways or {}
        self._assumed: set[Hashable] = set()
        self._taken: dict[Choice, Value] = {}
        self._numbers: dict[Value, TensorId] = {}
        self._known: dict[Hashable, tuple[TensorId, ...]] = {}
        self._tensors: list[Variable] = []
        self._steps: list[Step] = []
        self._sources: dict[TensorId, Source] = {}

    def add(self, root: Value) -> TensorId:
        stack = [root]  # Not recursion: a user's loop makes chains thousands deep.
        while stack:
            value = stack[-1]
            if value not in self._numbers:
                inputs = self._inputs(value)
                if waiting := [each for each in inputs if each not in self._numbers]:
                    stack.extend(reversed(waiting))
                    continue
                self._numbers[value] = self._number(value, tuple(self._numbers[each] for each in inputs))
            stack.pop()
        return self._numbers[root]

    def assume(self, tensor: TensorId, origin: Origin) -> None:
        """Treat a tensor as an input of that origin, however it is really made."""
        self._tensors[tensor] = replace(self._tensors[tensor], origin=origin, layout=None, storage=None)
        if tensor in self._sources:
            self._assumed.add(self._sources[tensor].identity)

    def program(self, results: Sequence[TensorId], rewrite: Rewrite | None) -> tuple[Program, dict[TensorId, TensorId]]:
        """What `results` need, and the number that each of the builder's tensors has in it."""
        needed, steps = set(results), []
        for step in reversed(self._steps):
            if any(t in needed and self._tensors[t].origin is Origin.COMPUTED for t in step.outputs):
                needed.update(step.inputs)
                steps.append(step)
        steps.reverse()
        assembler = _Assembler(self._tensors, self._sources)
        for step in rewrite(steps, self._tensors, set(results)) if rewrite else steps:
            assembler.append(step)
        return assembler.finish(results), assembler.numbers

    def _inputs(self, value: Value) -> tuple[Value, ...]:
        if isinstance(value, Choice):
            if value not in self._taken:
                self._taken[value] = value.way(self._ways.get(value, 0))
                self.choices.append(value)
            return (self._taken[value],)
        if isinstance(value, Excerpt):
            return (value.sliced if value.source.identity in self._assumed else value.cropped,)
        return value.inputs if isinstance(value, Result) else ()

    def _number(self, value: Value, inputs: tuple[TensorId, ...]) -> TensorId:
        if isinstance(value, Source):
            return self._source(value)
        if isinstance(value, Result):
            return self._step(value.op, inputs)[value.position]
        return inputs[0]

    def _source(self, source: Source) -> TensorId:
        key = source.identity
        if key not in self._known:
            layout = self._locate(source)
            origin = Origin.RESIDENT if layout else source.origin
            self._known[key] = (len(self._tensors),)
            self._sources[len(self._tensors)] = source
            storage = None if layout else source.storage
            self._tensors.append(Variable(source.name or "", source.shape, source.dtype, origin, layout, storage))
        return self._known[key][0]

    def _step(self, op: Op, inputs: tuple[TensorId, ...]) -> tuple[TensorId, ...]:
        key = (op, op.kernel, inputs)
        if key not in self._known:
            check_limit("operations in one program", len(self._steps) + 1, "Persist a result along the way.")
            self._known[key] = tuple(range(len(self._tensors), len(self._tensors) + len(op.writes)))
            self._tensors += [Variable("", op.shape_of(w), w.dtype, Origin.COMPUTED) for w in op.writes]
            self._steps.append(Step(op, inputs, self._known[key]))
        return self._known[key]


class _Assembler:
    """Renumbers the steps that are kept, and adds a load step for each input that no step lays out."""

    def __init__(self, tensors: list[Variable], sources: dict[TensorId, Source]) -> None:
        self.numbers: dict[TensorId, TensorId] = {}
        self._old, self._old_sources = tensors, sources
        self._tensors: list[Variable] = []
        self._steps: list[Step] = []

    def append(self, step: Step) -> None:
        for tensor, access in zip(step.inputs, step.op.reads, strict=True):
            is_plain = access.plain_axes(step.op.extents, self._old[tensor].shape) is not None
            self._declare(tensor, is_plain, access.itemwise.items if access.itemwise else None)
        outputs = self._emit(step.op, tuple(self.numbers[tensor] for tensor in step.inputs))
        for old, new in zip(step.outputs, outputs, strict=True):
            if self._old[old].origin is Origin.COMPUTED:
                self.numbers[old] = new

    def finish(self, results: Sequence[TensorId]) -> Program:
        for tensor in results:
            self._declare(tensor, laid_out=False)
        sources = {self.numbers[t]: source for t, source in self._old_sources.items() if t in self.numbers}
        unnamed = (tensor for tensor, variable in enumerate(self._tensors) if not variable.name)
        for n, tensor in enumerate(sorted(unnamed, key=lambda t: sources[t].serial if t in sources else -1), 1):
            self._tensors[tensor] = replace(self._tensors[tensor], name=f"x{n}")
        numbers = tuple(self.numbers[tensor] for tensor in results)
        return Program(tuple(self._tensors), tuple(self._steps), numbers, sources)

    def _declare(self, tensor: TensorId, laid_out: bool, items: Items | None = None) -> None:
        if tensor in self.numbers:
            return
        variable = self._old[tensor]
        self.numbers[tensor] = len(self._tensors)
        self._tensors.append(variable)
        if not laid_out and variable.layout is None:
            self._emit(load_op(variable.shape, items), (self.numbers[tensor],))

    def _emit(self, op: Op, inputs: tuple[TensorId, ...]) -> tuple[TensorId, ...]:
        first, step = len(self._tensors), len(self._steps) + 1
        for n, write in enumerate(op.writes):
            name = f"t{step}" if len(op.writes) == 1 else f"t{step}.{n}"
            self._tensors.append(Variable(name, op.shape_of(write), write.dtype, Origin.COMPUTED))
        self._steps.append(Step(op, inputs, tuple(range(first, len(self._tensors)))))
        return self._steps[-1].outputs
