"""Words the refusal of a program that does not fit, with the changes to the machine or the options that would cure it.

A larger machine and scratch are tried on the leanest mappings of a short listing, which takes far less than a search.
"""

from dataclasses import replace

from daskmap.errors import LIMITS, DoesNotFit
from daskmap.mapping.chunking import choose_chunks
from daskmap.mapping.following import may_follow
from daskmap.mapping.mapper import best_schedule
from daskmap.mapping.order.choose import choose_order
from daskmap.mapping.request import Request
from daskmap.mapping.schedule import Infeasible
from daskmap.mapping.solve.effort import MAX_SHORT_STEPS
from daskmap.mapping.solve.strategies import surely_fits
from daskmap.mapping.streams import trial_groups
from daskmap.program.program import Program, TensorId
from daskmap.topology import Topology
from daskmap.transforms.reordering import reorder
from daskmap.transforms.slicing.rewrite import slice_steps
from daskmap.transforms.streaming import keep_in_storage, outputs_of

_MAX_SUGGESTED_DEVICES = 1024
_MAX_STEPS_FOR_SCRATCH = 150
_BISECTIONS = 3
_LARGE_SHARE = 1 / 16
"""A tensor that takes this share of all memory may be why a program does not fit."""


def refusal(program: Program, request: Request, failure: Infeasible) -> DoesNotFit:
    """Return the error for a failure to map this program."""
    loss = _describe_loss(program, request)
    if not failure.needed:
        return DoesNotFit(failure.reason + loss)
    cures = []
    reordered = reorder(slice_steps(program, failure.chains), failure.order)
    if larger := _find_larger_machine(_streamed(reordered, failure.stored, request), request):
        cures.append(f"on {larger}")
    reason = failure.reason
    if not request.may_spill:
        if failure.suggests_scratch and _may_fit_with_scratch(program, request):
            reason += " Set daskmap.scratch to a directory that all workers share, so that it can pass through storage."
        elif _would_fit_with_scratch(reordered, request):
            cures.append("with daskmap.scratch set to a directory that all workers share")
    budget = failure.needed
    uses_storage = bool(failure.stored or outputs_of(program))
    if failure.chains or uses_storage or _order_changes(program, request, failure):
        budget = _raise_budget_until_it_fits(program, request, budget)
    if may_follow(program, request):
        budget = _lower_budget_while_it_fits(program, request, budget)
    cures.append(f"with a budget of memory={budget}")
    return DoesNotFit(f"{reason}{loss}\n  It would fit {', or '.join(cures)}.")


def _describe_loss(program: Program, request: Request) -> str:
    """Return a line on the first step whose lack of symmetry makes a tensor large, or an empty string."""
    large_bytes = _LARGE_SHARE * request.memory * request.topology.devices
    for step in program.steps:
        if step.op.loss and program.tensors[step.outputs[0]].nbytes >= large_bytes:
            readers = [each.op.label for each in program.steps if step.outputs[0] in each.inputs]
            return f"\n  {step.op.loss.replace('{reader}', readers[0] if readers else 'the result')}"
    return ""


def _order_changes(program: Program, request: Request, failure: Infeasible) -> bool:
    """Return whether the steps would run in another order within the budget that the failure needs."""
    return choose_order(program, replace(request, memory=failure.needed), uses_z3=True).steps != failure.order


def _streamed(program: Program, tensors: frozenset[TensorId], request: Request) -> Program:
    return keep_in_storage(program, choose_chunks(program, tensors, request))


def _may_fit_with_scratch(program: Program, request: Request) -> bool:
    """Return whether a rough search finds a plan with scratch. A program that is too long for that may."""
    if len(program.steps) > MAX_SHORT_STEPS:
        return True
    return not isinstance(best_schedule(program, replace(request, may_spill=True), rough=True), Infeasible)


def _would_fit_with_scratch(program: Program, request: Request) -> bool:
    if not 1 < len(program.steps) <= _MAX_STEPS_FOR_SCRATCH:
        return False
    request = replace(request, may_spill=True)
    *_, last_group = trial_groups(program, request, uses_z3=False)
    most_streamed = last_group[-1].tensors
    return bool(most_streamed) and surely_fits(_streamed(program, most_streamed, request), request)


def _raise_budget_until_it_fits(program: Program, request: Request, budget: int) -> int:
    """Return a budget, from this one up, in which the program fits.

    The order, what is stored, and in which chunks, all depend on the budget. So a larger one may itself need more.
    """
    while True:
        found = best_schedule(program, replace(request, memory=budget), rough=True)
        if not isinstance(found, Infeasible) or not found.needed:
            return budget
        budget = max(found.needed, budget * 17 // 16)


def _lower_budget_while_it_fits(program: Program, request: Request, enough: int) -> int:
    """Bisect between the request's budget and one that is enough for grids. Steps that follow tiles may need less."""
    too_little = request.memory
    for _ in range(_BISECTIONS):
        middle = (too_little + enough) // 2
        if isinstance(best_schedule(program, replace(request, memory=middle), rough=True), Infeasible):
            too_little = middle
        else:
            enough = middle
    return enough


def _find_larger_machine(program: Program, request: Request) -> Topology | None:
    """Return a machine with more of the same nodes on which the program fits, if one is quickly found."""
    topology = request.topology
    has_resident = any(variable.layout for variable in program.tensors)
    if request.pins or has_resident or len(program.steps) > MAX_SHORT_STEPS:
        return None
    for times in (2, 4, 16):
        if topology.devices * times <= min(LIMITS["devices"], _MAX_SUGGESTED_DEVICES):
            larger = replace(topology, node_sizes=topology.node_sizes * times)
            if surely_fits(program, replace(request, topology=larger)):
                return larger
    return None
