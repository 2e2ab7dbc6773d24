"""Says why a program does not fit."""

from collections.abc import Sequence

from daskmap.errors import DoesNotFit
from daskmap.mapping.cost import CostModel
from daskmap.mapping.schedule import Mapping
from daskmap.topology import format_bytes


def refusal(model: CostModel, leanest: Sequence[Mapping], memory: int) -> DoesNotFit:
    peaks = [cost.peak_bytes for cost in model.evaluate(leanest)]
    step, program = peaks.index(max(peaks)), model.program
    taken = dict(model.resident_shares)
    for charge in (charge for charges in model.exact_charges(leanest) for charge in charges):
        if charge.tensor is not None and step in charge.during:
            taken[charge.tensor] = taken.get(charge.tensor, 0.0) + charge.price.memory.item()
    culprit = max(taken, key=taken.__getitem__)
    return DoesNotFit(
        f"step {step + 1} ({program.steps[step].op.label}) needs {format_bytes(peaks[step])} on a device of "
        f"{model.topology}; the budget is {format_bytes(memory)}.\n"
        f"  {program.tensors[culprit]} takes {format_bytes(taken[culprit])} of it.\n"
        f"  Use more devices, or a budget of memory={peaks[step]}."
    )
