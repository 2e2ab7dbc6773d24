"""The mapper's answer: a Schedule, or a refusal that says what would make the program fit."""

from dataclasses import replace

from daskmap.errors import LIMITS, DoesNotFit
from daskmap.mapping.chunking import with_chunks
from daskmap.mapping.out_of_core import Infeasible, fastest_that_fits
from daskmap.mapping.request import Request
from daskmap.mapping.schedule import Schedule
from daskmap.mapping.solve.effort import LONG
from daskmap.mapping.solve.strategies import least_memory
from daskmap.program.program import Program
from daskmap.transforms.streaming import keep_in_storage, output_of


def best_schedule(program: Program, request: Request) -> Schedule:
    """The steps of the Schedule are those of `streamed(program, schedule.stored)`."""
    if not isinstance(found := fastest_that_fits(program, request, rough=False), Infeasible):
        return found
    reason, needed, suggests_scratch, tensors = found
    if not needed:  # It is a GPU's host that lacks memory.
        raise DoesNotFit(reason)
    more = _enough_nodes(keep_in_storage(program, with_chunks(program, tensors, request)), request)
    if tensors or output_of(program) is not None:
        needed = _enough_memory(program, request, needed)
    if not request.may_spill and not suggests_scratch and len(program.steps) > 1:
        fits = not _miss(program, replace(request, may_spill=True))
        more += "with daskmap.scratch set to a directory that all workers share, or " * fits
    raise DoesNotFit(f"{reason}\n  It would fit {more}with a budget of memory={needed}.")


def _miss(program: Program, request: Request) -> Infeasible | None:
    return found if isinstance(found := fastest_that_fits(program, request, rough=True), Infeasible) else None


def _enough_memory(program: Program, request: Request, budget: int) -> int:
    """What is stored, and in which chunks, follows the budget. So a larger budget may itself need a little more."""
    while (miss := _miss(program, replace(request, memory=budget))) and miss.needed:
        budget = max(miss.needed, budget * 17 // 16)
    return budget


def _enough_nodes(program: Program, request: Request) -> str:
    """Words for a larger machine of the same nodes on which the program fits, if one is quickly found."""
    topology = request.topology
    if request.pins or len(program.steps) > LONG or any(variable.layout for variable in program.tensors):
        return ""
    for times in (2, 4, 16):
        if topology.devices * times <= min(LIMITS["devices"], 1024):
            larger = replace(topology, node_sizes=topology.node_sizes * times)
            if least_memory(program, replace(request, topology=larger)) <= request.memory:
                return f"on {larger}, or "
    return ""
