"""Writes the error that says why a program does not fit, and what to do about it."""

from collections.abc import Sequence

from daskmap.errors import DoesNotFit
from daskmap.formatting import format_bytes
from daskmap.mapping.cost.model import CostModel
from daskmap.mapping.schedule import StepMapping
from daskmap.program.op import Role
from daskmap.program.program import Program, TensorId
from daskmap.program.values import Origin
from daskmap.topology import Topology
from daskmap.transforms.streaming import can_stream

_CHAIN_STENCILS = "Each box has a halo for all the steps. Chain stencils of fewer steps, with daskmap.scratch set."
_READ_FROM_FILE = "Read it from Zarr, HDF5 or .npy, so that it can be streamed."
_REMEDIES = {Origin.CLIENT: _READ_FROM_FILE, Origin.RESIDENT: _READ_FROM_FILE}
_IS_WHOLE = "The step takes it whole, on one device, so it cannot be streamed."


def out_of_memory_error(model: CostModel, machine: Topology, memory: int, *plans: Sequence[StepMapping]) -> DoesNotFit:
    """Return an error that names the fullest step of the plan that comes nearest, and that step's largest tensor.

    `machine` is the user's, which the model may see flattened.
    """
    program = model.program
    with_peaks = [(plan, [cost.peak_bytes for cost in model.evaluate(plan)]) for plan in plans]
    nearest, peaks = min(with_peaks, key=lambda each: max(each[1]))
    needed = max(peaks)
    step = peaks.index(needed)
    taken = _bytes_by_tensor(model, nearest, step)
    tensor = max(taken, key=taken.__getitem__)
    remedy = _remedy_for_uneven_inputs(model, needed, memory)
    if remedy is None:
        remedy = _remedy(program, step, tensor, taken[tensor])
    is_intermediate = program.tensors[tensor].origin is Origin.COMPUTED and can_stream(program, tensor)
    return DoesNotFit(
        f"{program.describe(step)} needs {format_bytes(needed)} on a device of "
        f"{machine}; the budget is {format_bytes(memory)}.\n"
        f"  {program.tensors[tensor]} takes {format_bytes(taken[tensor])} of it. {remedy}".rstrip(),
        needed=needed,
        suggests_scratch=is_intermediate and not remedy,
    )


def _bytes_by_tensor(model: CostModel, mappings: Sequence[StepMapping], step: int) -> dict[TensorId, float]:
    """Return the memory that each tensor takes on a device during this step."""
    taken = dict(model.resident_shares)
    for terms in model.exact_cost_terms(mappings):
        for term in terms:
            if term.tensor is not None and step in term.during:
                taken[term.tensor] = taken.get(term.tensor, 0.0) + term.table.memory.item()
    return taken


def _remedy_for_uneven_inputs(model: CostModel, needed: int, memory: int) -> str | None:
    """Return advice to spread the resident inputs, if that alone would make the step fit."""
    resident = [model.program.tensors[tensor] for tensor in model.resident_shares]
    even_share = sum(variable.nbytes for variable in resident) / model.topology.devices
    has_copies = any(variable.layout and variable.layout.has_copies for variable in resident)
    if has_copies or needed - model.resident_bytes + even_share > memory:
        return None
    return (
        f"The resident inputs lie unevenly: one device holds {format_bytes(model.resident_bytes)} of them, where an "
        f"even share is {format_bytes(even_share)}. Persist them with daskmap.persist(..., spread=True) instead."
    )


def _remedy(program: Program, step: int, tensor: TensorId, taken_bytes: float) -> str:
    """Return advice on how to make a tensor take less memory, or an empty string."""
    variable = program.tensors[tensor]
    if variable.storage and 2 * variable.storage.workspace > taken_bytes:
        return f"Its chunks, of shape {variable.storage.chunks}, are read whole. Smaller ones would need less."
    if tensor in program.layout_steps and program.steps[program.layout_steps[tensor][0]].op.items:
        return "A batch or a sparse product cannot be streamed. Multiply it in slices, such as As[:n] by Bs[:n]."
    if variable.origin is Origin.STORED and program.steps[step].op.time is not None:
        return _CHAIN_STENCILS
    op = program.steps[step].op
    if op.indices and tensor in program.steps[step].tensors and all(index.role is Role.WHOLE for index in op.indices):
        return _IS_WHOLE
    if tensor in program.results:
        is_one_of_several = any(tensor in each.outputs and len(each.outputs) > 1 for each in program.steps)
        return "" if variable.storage or is_one_of_several else "Write it with to_zarr(), so that it can be streamed."
    return _REMEDIES.get(variable.origin, "")
