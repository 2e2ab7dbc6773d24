"""Says why a program does not fit."""

from collections.abc import Sequence

from daskmap.errors import DoesNotFit
from daskmap.mapping.cost import CostModel
from daskmap.mapping.schedule import Mapping
from daskmap.program.values import Origin
from daskmap.words import format_bytes

_REMEDIES = {
    Origin.CLIENT: "Read it from Zarr, HDF5 or .npy, so that it can be streamed.",
    Origin.RESIDENT: "Read it from Zarr, HDF5 or .npy, so that it can be streamed.",
    Origin.COMPUTED: "Set daskmap.scratch to a directory that all workers share, so that it can pass through storage.",
}


def refusal(model: CostModel, memory: int, *plans: Sequence[Mapping]) -> DoesNotFit:
    """It speaks of the plan that comes nearest."""
    profiles = [([cost.peak_bytes for cost in model.evaluate(plan)], plan) for plan in plans]
    peaks, leanest = min(profiles, key=lambda each: max(each[0]))
    step, program = peaks.index(max(peaks)), model.program
    taken = dict(model.resident_shares)
    for charge in (charge for charges in model.exact_charges(leanest) for charge in charges):
        if charge.tensor is not None and step in charge.during:
            taken[charge.tensor] = taken.get(charge.tensor, 0.0) + charge.price.memory.item()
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
    elif tensor in program.homes and program.steps[program.homes[tensor][0]].op.items:
        remedy = "A batch or a sparse product cannot be streamed. Multiply it in slices, such as As[:n] by Bs[:n]."
    elif culprit.origin is Origin.STORED and program.steps[step].op.time is not None:
        remedy = "Each box has a halo for all the steps. Chain stencils of fewer steps, with daskmap.scratch set."
    elif tensor in program.results:
        remedy = "" if culprit.storage else "Write it with to_zarr(), so that it can be streamed."
    return DoesNotFit(
        f"{program.describe(step)} needs {format_bytes(peaks[step])} on a device of "
        f"{model.topology}; the budget is {format_bytes(memory)}.\n"
        f"  {culprit} takes {format_bytes(taken[tensor])} of it. {remedy}".rstrip(),
        peaks[step],
    )
