"""Lists the sets of tensors that are worth keeping in storage, from where they stream through the devices."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from daskmap.mapping.chunking import choose_chunks
from daskmap.mapping.cost.launch import is_small
from daskmap.mapping.loop_costs import cost_model
from daskmap.mapping.request import Request
from daskmap.mapping.solve import smt
from daskmap.mapping.solve.problem import TOLERANCE, Problem, Term
from daskmap.mapping.solve.windows import fix_others
from daskmap.program.op import Primitive
from daskmap.program.program import Program, TensorId
from daskmap.program.values import Origin
from daskmap.transforms.streaming import can_stream, keep_in_storage, outputs_of

_HELD_FRACTIONS = (1 / 2, 1 / 8, 0)
"""For each trial, the fraction of the budget that held tensors may take, were they spread evenly."""
_Z3_HELD_FRACTIONS = (3 / 4, 1 / 2)
_SMALL_TENSOR_FRACTION = 1 / 16
"""Streaming a tensor of at most this fraction of the budget frees less memory than its chunks take."""
_MAX_Z3_TENSORS = 64
_RLIMIT = 200_000


class Trial(NamedTuple):
    """The tensors that stay in storage in one attempt to map a program."""

    tensors: frozenset[TensorId]
    is_by_z3: bool = False


def trial_groups(program: Program, request: Request, uses_z3: bool) -> Iterator[list[Trial]]:
    """Yield groups of trials, with repeats. A later group is for when nothing in the earlier ones fits."""
    nothing = Trial(frozenset())
    if is_small(program, request.topology) and not request.spread:
        yield [nothing]

    outputs = outputs_of(program)
    streamable = [tensor for tensor in range(len(program.tensors)) if can_stream(program, tensor)]
    inputs = [tensor for tensor in streamable if program.tensors[tensor].storage]
    cheap_inputs = frozenset(tensor for tensor in inputs if _is_cheap_to_stream(program, tensor))
    direct_outputs = frozenset(tensor for tensor in streamable if tensor in outputs)
    if len(outputs) > 1:
        direct_outputs = frozenset(tensor for tensor in direct_outputs if _is_cheap_to_write(program, tensor, request))
    trials = [nothing, Trial(cheap_inputs), Trial(cheap_inputs | direct_outputs)]
    if uses_z3 and any(_count_reads(program, tensor) > 1 for tensor in cheap_inputs):
        # There may be room to hold those that are read often, though not all of them.
        some_inputs = _Chooser(program, request, sorted(cheap_inputs)).cheapest(_Z3_HELD_FRACTIONS[0])
        if some_inputs.tensors:
            trials.append(some_inputs._replace(tensors=some_inputs.tensors | direct_outputs))
    yield trials

    computed = [tensor for tensor in streamable if program.tensors[tensor].origin is Origin.COMPUTED]
    spillable = [tensor for tensor in computed if request.may_spill or tensor in outputs]
    if tensors := inputs + spillable:
        chooser = _Chooser(program, request, tensors)
        trials = [chooser.largest(fraction) for fraction in _HELD_FRACTIONS]
        if uses_z3:
            trials[-1:-1] = map(chooser.cheapest, _Z3_HELD_FRACTIONS)
        yield trials


def switchable_tensors(program: Program, request: Request) -> list[TensorId]:
    """Return the large tensors that a plan may either hold or stream, with the same steps in both cases."""
    # A step that only loads or stores a tensor is gone if that streams.
    moving_steps = (step for step in program.steps if step.op.primitive in (Primitive.LOAD, Primitive.STORE))
    only_moved = {tensor for step in moving_steps for tensor in step.inputs}

    def is_switchable(tensor: TensorId) -> bool:
        variable = program.tensors[tensor]
        has_storage = request.may_spill if variable.origin is Origin.COMPUTED else bool(variable.storage)
        is_large = variable.nbytes > _SMALL_TENSOR_FRACTION * request.memory
        return has_storage and is_large and tensor not in only_moved and can_stream(program, tensor)

    return list(filter(is_switchable, range(len(program.tensors))))


def _count_reads(program: Program, tensor: TensorId) -> int:
    return sum(program.repeats(use.step) for use in program.uses[tensor] if program.steps[use.step].outputs)


def _is_cheap_to_stream(program: Program, tensor: TensorId) -> bool:
    """Return whether an input is a file, or else is only laid out and then sliced by one step."""
    storage = program.tensors[tensor].storage
    if storage and storage.is_file:
        return True
    if len(program.uses[tensor]) != 2:
        return False
    first, second = program.uses[tensor]
    is_only_laid_out = not program.steps[first.step].outputs
    is_sliced = program.steps[second.step].op.primitive is Primitive.SLICE
    return is_only_laid_out and is_sliced and program.plain_axes(second) is None


def _is_cheap_to_write(program: Program, tensor: TensorId, request: Request) -> bool:
    """Return whether an output is large, or loses nothing if its step writes it. That step cannot share out a sum."""
    variable = program.tensors[tensor]
    if variable.origin is not Origin.COMPUTED or variable.nbytes > _SMALL_TENSOR_FRACTION * request.memory:
        return True
    is_only_stored = len(program.uses[tensor]) == 1
    step, _ = program.layout_steps[tensor]
    return is_only_stored and not program.steps[step].op.combine


class _Chooser:
    """Chooses among these tensors, so that at each step the held ones take at most some fraction of the budget."""

    def __init__(self, program: Program, request: Request, tensors: Sequence[TensorId]) -> None:
        self._program = program = keep_in_storage(program, choose_chunks(program, frozenset(), request))
        self._model = cost_model(program, request.topology, request.to_client)
        self._capacity = (request.memory - self._model.base_bytes) * request.topology.devices
        least_bytes = _SMALL_TENSOR_FRACTION * request.memory
        large = (tensor for tensor in tensors if program.tensors[tensor].nbytes > least_bytes)
        self._tensors = sorted(large, key=lambda tensor: -program.tensors[tensor].nbytes)

    def largest(self, held_fraction: float) -> Trial:
        """Choose the largest tensors at each step that holds too much."""
        held_bytes = self._model.live_bytes()
        chosen = set()
        for tensor in self._tensors:
            lifetime = self._model.lifetime(tensor)
            if held_bytes[lifetime].max() > held_fraction * self._capacity:
                chosen.add(tensor)
                held_bytes[lifetime] -= self._program.tensors[tensor].nbytes
        return Trial(frozenset(chosen))

    def cheapest(self, held_fraction: float) -> Trial:
        """Have Z3 look for tensors that do as well as the largest, with less traffic to and from storage."""
        largest = self.largest(held_fraction)
        if not largest.tensors or not 1 < len(self._tensors) <= _MAX_Z3_TENSORS or self._capacity <= 0:
            return largest
        problem = self._problem(held_fraction * self._capacity)
        start = (*(int(tensor in largest.tensors) for tensor in self._tensors), 0)
        choices = fix_others(problem, start, range(len(self._tensors)))
        found = smt.minimise(choices, choices.costs, problem.cost(start) * (1 - TOLERANCE), _RLIMIT).best
        if found is None:
            return largest
        return Trial(frozenset(itertools.compress(self._tensors, found)), is_by_z3=True)

    def _problem(self, capacity: float) -> Problem:
        """Return the Problem in which each tensor is held (0) or stored (1). A last variable has all other tensors."""
        program = self._program
        other_bytes = self._model.live_bytes()
        costs = []
        loads = []
        for variable, tensor in enumerate(self._tensors):
            nbytes = program.tensors[tensor].nbytes
            reads = _count_reads(program, tensor)
            # A held input is read once anyway. Streaming it for one reader still tends to read it again and again.
            passes = reads + 1 if program.tensors[tensor].origin is Origin.COMPUTED else reads - 1 / 2
            costs.append(Term((variable,), np.array([0.0, max(passes, 0) * nbytes])))
            loads.append(Term((variable,), np.array([nbytes, 0.0]), self._model.lifetime(tensor)))
            other_bytes[self._model.lifetime(tensor)] -= nbytes
        others = (len(self._tensors),)
        costs.append(Term(others, np.zeros(1)))
        for step, nbytes in enumerate(np.minimum(other_bytes, capacity).tolist()):
            loads.append(Term(others, np.array([nbytes]), range(step, step + 1)))
        return Problem((2,) * len(self._tensors) + (1,), costs, loads, capacity)
