"""Flattens an expression graph into a Program, in which equal subexpressions are computed once."""

from collections.abc import Container, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from daskmap.errors import check_limit
from daskmap.program.box import Shape
from daskmap.program.items import Items
from daskmap.program.layout import Layout
from daskmap.program.loops import carry_op, state_op, tail_op
from daskmap.program.op import DType, Op, copy_op, load_op
from daskmap.program.program import Program, Step, TensorId, Variable
from daskmap.program.scopes import Carried, LoopStep, Rewrite, needed_steps, rewrite_scopes
from daskmap.program.values import Alternatives, Excerpt, Loop, LoopResult, OpResult, Origin, Source, Value
from daskmap.program.walk import post_order

PathChoices = dict[Alternatives, int]
"""Which contraction path or algorithm each value takes, where it is not the default one."""


@dataclass(frozen=True, slots=True)
class TracedProgram:
    """A Program, with what ties it to the expressions that it was built from."""

    program: Program
    inputs: dict[TensorId, Source]
    alternatives: list[Alternatives]
    """Its values that have several contraction paths or algorithms, in the order in which tracing reached them."""
    tensors: dict[Value, TensorId]
    """The tensors of the values that were asked about, as far as the program has them."""

    def has_paths(self, numbers: Sequence[int]) -> bool:
        """Return whether these are the numbers of a path for each of its `alternatives`."""
        if len(numbers) != len(self.alternatives):
            return False
        pairs = zip(self.alternatives, numbers, strict=True)
        return all(number == 0 or 0 < number < value.path_count for value, number in pairs)


class Builder:
    """Numbers the values of an expression graph, and collects the steps that compute them."""

    def __init__(self, layouts: Mapping[Source, Layout], paths: PathChoices) -> None:
        """`layouts` says where the tiles of the resident sources are."""
        self._layouts = layouts
        self._paths = paths
        self._assumed: set[Hashable] = set()
        self._taken: dict[Alternatives, Value] = {}
        self._numbers: dict[Value, TensorId] = {}
        self._known: dict[Hashable, tuple[TensorId, ...]] = {}
        """The tensors of each distinct source and step."""
        self._tensors: list[Variable] = []
        self._steps: dict[Loop | None, list[Step]] = {None: []}
        """The steps outside all loops, and those of each loop whose body is being numbered, outermost first."""
        self._step_count = 0
        self._inputs: dict[TensorId, Source] = {}
        self._varies_with: dict[TensorId, frozenset[Loop]] = {}
        """For each tensor that depends on the state of loops around it, those loops."""

    def assume(self, value: Value, origin: Origin) -> None:
        """Treat a value as an input of that origin, however it is really made."""
        tensor = self._add(value)
        self._tensors[tensor] = replace(self._tensors[tensor], origin=origin, layout=None, storage=None)
        if tensor in self._inputs:
            self._assumed.add(self._inputs[tensor].identity)

    def build(self, values: Sequence[Value], rewrite: Rewrite | None, asked: Sequence[Value] = ()) -> TracedProgram:
        """Return the program that computes these values, with the numbers that the `asked` values have in it."""
        results = [self._add(value) for value in values]
        self._loops_of(results)
        steps = needed_steps(self._steps[None], self._tensors, results)
        if rewrite:
            steps = rewrite_scopes(steps, self._tensors, results, rewrite)
        assembler = _Assembler(self._tensors, self._inputs)
        for step in steps:
            assembler.append(step)
        program, inputs = assembler.finish(results)
        tensors = {}
        for value in asked:
            old = self._add(value)
            if old in assembler.numbers:
                tensors[value] = assembler.numbers[old]
        return TracedProgram(program, inputs, list(self._taken), tensors)

    def _add(self, root: Value) -> TensorId:
        """Number a value and all that it depends on, and return its tensor."""
        for value, operands in post_order(root, self._operands, self._numbers):
            tensors = tuple(self._numbers[each] for each in operands)
            self._numbers[value] = self._number(value, tensors)
        return self._numbers[root]

    def _operands(self, value: Value) -> tuple[Value, ...]:
        if isinstance(value, Alternatives):
            if value not in self._taken:
                self._taken[value] = value.path(self._paths.get(value, 0))
            return (self._taken[value],)
        if isinstance(value, Excerpt):
            return (value.sliced if value.source.identity in self._assumed else value.cropped,)
        if isinstance(value, LoopResult):
            loop = value.loop
            if loop in self._known:
                return ()
            self._open_loop(loop)
            return *loop.first, *loop.tests, *loop.following
        return value.inputs if isinstance(value, OpResult) else ()

    def _number(self, value: Value, operands: tuple[TensorId, ...]) -> TensorId:
        if isinstance(value, Source):
            return self._add_input(value)
        if isinstance(value, OpResult):
            return self._add_step(value.op, operands)[value.position]
        if isinstance(value, LoopResult):
            return self._add_loop(value.loop)[value.position]
        return operands[0]

    def _add_input(self, source: Source) -> TensorId:
        key = source.identity
        if key not in self._known:
            layout = self._layouts.get(source)
            origin = Origin.RESIDENT if layout else source.origin
            storage = None if layout else source.storage
            self._known[key] = (len(self._tensors),)
            self._inputs[len(self._tensors)] = source
            name = source.name or ""
            self._tensors.append(Variable(name, source.shape, source.dtype, origin, layout, storage))
        return self._known[key][0]

    def _add_step(self, op: Op, operands: tuple[TensorId, ...]) -> tuple[TensorId, ...]:
        # Bits tell apart what == does not: 1 from 1.0 and True, and 0.0 from -0.0.
        scalars = tuple((type(scalar), scalar.tobytes()) for scalar in op.scalars)
        key: Any = (op, op.kernel, scalars, id(op.function), operands)
        if key not in self._known:
            remedy = "Persist a result along the way, or write a loop over blocks as one formula."
            check_limit("operations in one program", self._step_count + 1, remedy)
            self._known[key] = tuple(self._new_tensor(op.shape_of(write), write.dtype) for write in op.writes)
            self._place(Step(op, operands, self._known[key]))
        return self._known[key]

    def _new_tensor(self, shape: Shape, dtype: DType) -> TensorId:
        self._tensors.append(Variable("", shape, dtype, Origin.COMPUTED))
        return len(self._tensors) - 1

    def _place(self, step: Step) -> None:
        """Add a step to the innermost loop whose state it depends on. So what never changes is computed once."""
        self._step_count += 1
        loops = self._loops_of(step.inputs)
        innermost = None
        if loops:
            self._varies_with |= dict.fromkeys(step.outputs, loops)
            innermost = next(loop for loop in reversed(self._steps) if loop in loops)
        self._steps[innermost].append(step)

    def _loops_of(self, tensors: Sequence[TensorId]) -> frozenset[Loop]:
        """Return the loops whose state these tensors depend on. Raises if one of them has leaked out of its loop."""
        if not self._varies_with:
            return frozenset()
        loops = frozenset[Loop]().union(*(self._varies_with.get(tensor, ()) for tensor in tensors))
        for closed in loops - self._steps.keys():
            closed.current[0].check()
        return loops

    def _open_loop(self, loop: Loop) -> None:
        """Number the tensors of the state as the body reads them, unless that is done."""
        if loop in self._steps:
            return
        self._steps[loop] = []
        for placeholder in loop.current:
            if placeholder in self._numbers:  # It has leaked out of the loop.
                placeholder.check()
            tensor = self._numbers[placeholder] = self._new_tensor(placeholder.shape, placeholder.dtype)
            self._varies_with[tensor] = frozenset([loop])

    def _add_loop(self, loop: Loop) -> tuple[TensorId, ...]:
        """Add a loop whose values all have their numbers, and return the tensors of its last state."""
        if loop not in self._known:
            carried = []
            for values in zip(loop.first, loop.current, loop.following, strict=True):
                first, current, following = (self._numbers[value] for value in values)
                last = self._new_tensor(values[0].shape, values[0].dtype)
                carried.append(Carried(first, current, following, last))
            tests = tuple(self._numbers[test] for test in loop.tests)
            step = LoopStep.of(carried, self._steps.pop(loop), loop.trips, first_test=tests[:1], next_test=tests[1:])
            self._place(step)
            self._known[loop] = step.outputs
        return self._known[loop]


class _Assembler:
    """Renumbers the steps that are kept, and adds a load step for each input that no step lays out."""

    def __init__(self, tensors: list[Variable], inputs: dict[TensorId, Source]) -> None:
        self.numbers: dict[TensorId, TensorId] = {}
        """The new number of each of the builder's tensors."""
        self._old_tensors = tensors
        self._old_inputs = inputs
        self._tensors: list[Variable] = []
        self._steps: list[Step] = []

    def append(self, step: Step) -> None:
        if isinstance(step, LoopStep):
            self._append_loop(step)
            return
        self._declare_reads(step, step.inputs)
        outputs = self._emit(step.op, tuple(self.numbers[tensor] for tensor in step.inputs))
        for old, new in zip(step.outputs, outputs, strict=True):
            if self._old_tensors[old].origin is Origin.COMPUTED:
                self.numbers[old] = new

    def _append_loop(self, loop: LoopStep) -> None:
        """Append the steps of a loop, in the order that `loops.py` describes."""
        variables = [self._old_tensors[each.current] for each in loop.carried]
        self._declare_inputs_of(loop, outside=set(loop.inputs))
        for each, variable in zip(loop.carried, variables, strict=True):
            self.append(Step(state_op(variable.shape, variable.dtype), (each.first,), (each.current,)))
        self.append(Step(loop.op, loop.first_test, ()))

        first_in_body = len(self._tensors)
        for step in loop.body:
            self.append(step)
        following = [self._made_in_body(self.numbers[each.following], first_in_body) for each in loop.carried]
        for each, tensor in zip(loop.carried, following, strict=True):
            state = self.numbers[each.current]
            self._steps.append(Step(carry_op(self._tensors[state].shape), (tensor,), (), carries_to=state))
            if self._old_tensors[each.last].origin is Origin.COMPUTED:
                self.numbers[each.last] = state
        self.append(Step(tail_op(has_test=bool(loop.next_test)), loop.next_test, ()))

    def _declare_inputs_of(self, loop: LoopStep, outside: Container[TensorId]) -> None:
        """Number the inputs from outside that a loop's body reads, so that any load steps come before the loop."""
        for step in loop.body:
            if isinstance(step, LoopStep):
                self._declare_inputs_of(step, outside)
            else:
                self._declare_reads(step, outside)
        tests = loop.first_test + loop.next_test
        copied = (tensor for each in loop.carried for tensor in (each.first, each.following))
        for tensor in (*tests, *copied):
            if tensor in outside:
                self._declare(tensor, is_laid_out=tensor not in tests)

    def _declare_reads(self, step: Step, wanted: Container[TensorId]) -> None:
        for tensor, access in zip(step.inputs, step.op.reads, strict=True):
            if tensor in wanted:
                shape = self._old_tensors[tensor].shape
                is_plain = access.plain_axes(step.op.extents, shape) is not None
                self._declare(tensor, is_laid_out=is_plain, items=access.items)

    def _made_in_body(self, tensor: TensorId, first_in_body: TensorId) -> TensorId:
        """Return the tensor, or a copy if the body did not make it. No carry then reads what another replaces."""
        if tensor >= first_in_body:
            return tensor
        variable = self._tensors[tensor]
        axes = tuple(range(len(variable.shape)))
        (copy,) = self._emit(copy_op(variable.shape, axes, variable.dtype), (tensor,))
        return copy

    def finish(self, results: Sequence[TensorId]) -> tuple[Program, dict[TensorId, Source]]:
        """Return the program and its inputs. Unnamed inputs are called x1, x2, ..., in the order they were made."""
        for tensor in results:
            self._declare(tensor, is_laid_out=False)
        inputs = {self.numbers[old]: source for old, source in self._old_inputs.items() if old in self.numbers}
        unnamed = [tensor for tensor, variable in enumerate(self._tensors) if not variable.name]
        unnamed.sort(key=lambda tensor: inputs[tensor].serial if tensor in inputs else -1)
        for count, tensor in enumerate(unnamed, 1):
            self._tensors[tensor] = replace(self._tensors[tensor], name=f"x{count}")
        new_results = tuple(self.numbers[old] for old in results)
        return Program(tuple(self._tensors), tuple(self._steps), new_results), inputs

    def _declare(self, tensor: TensorId, is_laid_out: bool, items: Items | None = None) -> None:
        """Number an input at its first use. It gets a load step unless that use lays it out, or it is resident."""
        if tensor in self.numbers:
            return
        variable = self._old_tensors[tensor]
        self.numbers[tensor] = len(self._tensors)
        self._tensors.append(variable)
        if not is_laid_out and variable.layout is None:
            self._emit(load_op(variable.shape, items), (self.numbers[tensor],))

    def _emit(self, op: Op, inputs: tuple[TensorId, ...]) -> tuple[TensorId, ...]:
        """Append a step, and return the new tensors that it writes."""
        first = len(self._tensors)
        step = len(self._steps) + 1
        for position, write in enumerate(op.writes):
            name = f"t{step}" if len(op.writes) == 1 else f"t{step}.{position}"
            self._tensors.append(Variable(name, op.shape_of(write), write.dtype, Origin.COMPUTED))
        self._steps.append(Step(op, inputs, tuple(range(first, len(self._tensors)))))
        return self._steps[-1].outputs
