"""A plan as a table of text."""

from collections.abc import Sequence

from daskmap.compiler.summary import StepSummary, Summary
from daskmap.formatting import format_bytes, format_seconds
from daskmap.mapping.schedule import Schedule, StepCost, StepMapping

_LEFT_ALIGNED = "", "nodes", "devices", "rounds"
_HEADINGS = "step", *_LEFT_ALIGNED, "between nodes", "bound", "within nodes", "storage", "peak", "time"
_DECIDERS = {
    "z3": "chosen by Z3",
    "bounds": "chosen by the bounds",
    "greedy": "chosen step by step",
    "one device": "kept on one device",
}


def _bytes(count: int | None) -> str:
    return format_bytes(count) if count else "-"


def _grid(names: Sequence[str], factors: Sequence[int]) -> str:
    return " ".join(f"{name}:{factor}" for name, factor in zip(names, factors, strict=True) if factor > 1) or "-"


def _row(number: int, step: StepSummary, mapping: StepMapping, cost: StepCost) -> list[str]:
    inputs = ", ".join(name + "*" * reused for name, reused in zip(step.inputs, mapping.reuses, strict=True))
    moved = cost.inter_node_bytes, step.least_inter_node_bytes, cost.intra_node_bytes, cost.storage_bytes
    return [
        str(number),
        f"{', '.join(step.outputs)} = " * bool(step.outputs) + f"{step.label} [{inputs}]",
        *(_grid(step.indices, factors) for factors in (mapping.nodes, mapping.devices, mapping.rounds)),
        *map(_bytes, (*moved, cost.peak_bytes)),
        format_seconds(cost.seconds),
    ]


def rows(summary: Summary) -> list[list[str]]:
    """The headings, the steps and the total, without the optional columns that are empty."""
    schedule = summary.schedule
    steps = zip(summary.steps, schedule.mappings, schedule.costs, strict=True)
    totals = (schedule.inter_node_bytes, None, schedule.intra_node_bytes, schedule.storage_bytes, schedule.peak_bytes)
    cells = [
        list(_HEADINGS),
        *(_row(number, *step) for number, step in enumerate(steps, 1)),
        ["", "total", "", "", "", *map(_bytes, totals), format_seconds(schedule.seconds)],
    ]
    optional = set(map(_HEADINGS.index, ("rounds", "bound", "storage")))
    columns = [n for n in range(len(_HEADINGS)) if n not in optional or any(row[n] != "-" for row in cells[1:-1])]
    return [[row[n] for n in columns] for row in cells]


def table(summary: Summary) -> str:
    headings, *_ = cells = rows(summary)
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    aligners = [str.ljust if heading in _LEFT_ALIGNED else str.rjust for heading in headings]
    lines = ["  ".join(align(cell, n) for align, cell, n in zip(aligners, row, widths, strict=True)) for row in cells]
    rule = "-" * len(lines[0])
    return "\n".join([title(summary.schedule), lines[0], rule, *lines[1:-1], rule, lines[-1], *notes(summary)])


def title(schedule: Schedule) -> str:
    bound = f"within {schedule.gap:.2%} of optimal" if schedule.gap < 10 else "no useful bound"
    quality = bound if schedule.gap else "optimal"
    return (
        f"Plan for {schedule.topology}, {format_bytes(schedule.memory)} each: "
        f"{schedule.strategy}, {_DECIDERS[schedule.decided_by]}, {quality}"
    )


def notes(summary: Summary) -> list[str]:
    schedule = summary.schedule
    parts = {
        "compute": sum(cost.compute_seconds for cost in schedule.costs),
        "transfers": sum(cost.transfer_seconds for cost in schedule.costs),
        "Dask's scheduler": sum(cost.scheduler_seconds for cost in schedule.costs),
    }
    shares = ", ".join(f"{name} {format_seconds(seconds)}" for name, seconds in parts.items())
    lines = [f"Predicted: {shares}. The bottleneck is {max(parts, key=parts.__getitem__)}."]
    if schedule.client_bytes:
        lines.append(f"{format_bytes(schedule.client_bytes)} pass to or from the client.")
    if schedule.host_bytes:
        lines.append(f"On their way, tiles take up to {format_bytes(schedule.host_bytes)} of a worker's host memory.")
    if summary.streamed:
        lines.append(f"Streamed from or to storage: {', '.join(summary.streamed)}.")
    if any(any(mapping.reuses) for mapping in schedule.mappings):
        lines.append("* reuses the tiles gathered for an earlier step.")
    return lines
