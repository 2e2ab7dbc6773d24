"""Says why a program does not fit."""

from collections.abc import Sequence

from daskmap.errors import DoesNotFit
from daskmap.formatting import format_bytes
from daskmap.mapping.cost.model import CostModel
from daskmap.mapping.schedule import StepMapping
from daskmap.program.values import Origin

_SET_SCRATCH = "Set daskmap.scratch to a directory that all workers share, so that it can pass through storage."
_CHAIN_STENCILS = "Each box has a halo for all the steps. Chain stencils of fewer steps, with daskmap.scratch set."
_REMEDIES = {
    Origin.CLIENT: "Read it from Zarr, HDF5 or .npy, so that it can be streamed.",
    Origin.RESIDENT: "Read it from Zarr, HDF5 or .npy, so that it can be streamed.",
    Origin.COMPUTED: _SET_SCRATCH,
}


def out_of_memory_error(model: CostModel, memory: int, *plans: Sequence[StepMapping]) -> DoesNotFit:
    """It speaks of the plan that comes nearest."""
    profiles = [([cost.peak_bytes for cost in model.evaluate(plan)], plan) for plan in plans]
    peaks, leanest = min(profiles, key=lambda each: max(each[0]))
    step, program = peaks.index(max(peaks)), model.program
    taken = dict(model.resident_shares)
    for term in (term for cost_terms in model.exact_cost_terms(leanest) for term in cost_terms):
        if term.tensor is not None and step in term.during:
            taken[term.tensor] = taken.get(term.tensor, 0.0) + term.table.memory.item()
    tensor = max(taken, key=taken.__getitem__)
    culprit = program.tensors[tensor]
    remedy = _REMEDIES.get(culprit.origin, "")
    layouts = [each.layout for each in program.tensors if each.layout]
    even = sum(program.tensors[each].nbytes for each in model.resident_shares) / model.topology.devices
    if peaks[step] - model.resident_bytes + even <= memory and not any(layout.has_copies for layout in layouts):
        remedy = (
            f"The resident inputs lie unevenly: one device holds {format_bytes(model.resident_bytes)} of them, "
            f"where an even share is {format_bytes(even)}. Persist them with daskmap.persist(..., spread=True) instead."
        )
    elif culprit.storage and 2 * culprit.storage.workspace > taken[tensor]:
        remedy = f"Its chunks, of shape {culprit.storage.chunks}, are read whole. Smaller ones would need less."
    elif tensor in program.layout_steps and program.steps[program.layout_steps[tensor][0]].op.items:
        remedy = "A batch or a sparse product cannot be streamed. Multiply it in slices, such as As[:n] by Bs[:n]."
    elif culprit.origin is Origin.STORED and program.steps[step].op.time is not None:
        remedy = _CHAIN_STENCILS
    elif tensor in program.results:
        remedy = "" if culprit.storage else "Write it with to_zarr(), so that it can be streamed."
    return DoesNotFit(
        f"{program.describe(step)} needs {format_bytes(peaks[step])} on a device of "
        f"{model.topology}; the budget is {format_bytes(memory)}.\n"
        f"  {culprit} takes {format_bytes(taken[tensor])} of it. {remedy}".rstrip(),
        needed=peaks[step],
        suggests_scratch=remedy in (_SET_SCRATCH, _CHAIN_STENCILS),
    )
