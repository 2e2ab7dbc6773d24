"""Has Z3 reorder the few steps around a program's peak of memory.

The Problem has a variable for each step of that window, which is its position. It has one more for each tensor:
the last position at which that is read. Any assignment that is allowed and fits will do, so all of those cost nothing.
"""

import itertools
import math

import numpy as np

from daskmap.mapping.cost.holding import lifetime_of
from daskmap.mapping.order.held import bytes_by_step, held_tensors, unavoidable_bytes
from daskmap.mapping.solve import smt
from daskmap.mapping.solve.problem import Problem, Term
from daskmap.mapping.space.grids import Bools, Floats
from daskmap.program.lifetimes import overlap_in_time
from daskmap.program.program import Program, TensorId
from daskmap.program.values import Origin
from daskmap.transforms.reordering import predecessors

_WINDOW_STEPS = 9
_RLIMIT = 200_000


def solve_around_peak(program: Program, most_bytes: float) -> list[int] | None:
    """Return an order in which no step holds more than this, if Z3 finds one that moves only steps near the peak."""
    held_bytes = bytes_by_step(program)
    size = min(_WINDOW_STEPS, len(program.steps))
    first = int(np.clip(held_bytes.argmax() - size // 2, 0, len(program.steps) - size))
    window = range(first, first + size)
    before = predecessors(program, sums=())
    has_choice = any(step - 1 not in before[step] for step in window[1:])
    least_bytes = max(np.delete(held_bytes, window).max(initial=0), unavoidable_bytes(program))
    if not has_choice or least_bytes > most_bytes:
        return None

    is_earlier = np.less.outer(range(size), range(size))
    costs = []
    for a, b in itertools.combinations(range(size), 2):
        must_precede = window[a] in before[window[b]]
        costs.append(Term((a, b), _allow(is_earlier if must_precede else is_earlier | is_earlier.T)))
    loads = []
    tensors = [tensor for tensor in held_tensors(program) if overlap_in_time(lifetime_of(program, tensor), window)]
    for variable, tensor in enumerate(tensors, start=size):
        users = (step - first for step in window if tensor in program.steps[step].tensors)
        costs += [Term((user, variable), _allow(~is_earlier.T)) for user in users]
        loads += _loads(program, tensor, variable, window)
    sizes = (size,) * (size + len(tensors))
    costs += [Term((variable,), np.zeros(size)) for variable in range(len(sizes))]

    positions = smt.minimise(Problem(sizes, costs, loads, most_bytes), costs, limit=0.0, rlimit=_RLIMIT).best
    if positions is None:
        return None
    moved = sorted(window, key=lambda step: positions[step - first])
    return [*range(window.start), *moved, *range(window.stop, len(program.steps))]


def _allow(is_allowed: Bools) -> Floats:
    return np.where(is_allowed, 0.0, math.inf)


def _loads(program: Program, tensor: TensorId, variable: int, window: range) -> list[Term]:
    """Return the tensor's bytes at each position, by the positions of the step that makes it and of its last reader."""
    lifetime = lifetime_of(program, tensor)
    maker = max(lifetime.start - window.start, 0)
    # An input comes with whichever step reads it first, so it counts as held from the start.
    is_made_before = lifetime.start < window.start or program.tensors[tensor].origin is Origin.WORKERS
    is_read_after = lifetime.stop > window.stop or tensor in program.results
    nbytes = float(program.tensors[tensor].nbytes)
    positions = np.arange(len(window))
    loads = []
    for moment in range(len(window)):
        is_live = np.outer((positions <= moment) | is_made_before, (positions >= moment) | is_read_after)
        loads.append(Term((maker, variable), is_live * nbytes, range(moment, moment + 1)))
    return loads
