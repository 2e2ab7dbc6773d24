"""Formats a plan as a table of text."""

from collections import Counter
from collections.abc import Sequence

from daskmap.compiler.summary import StepSummary, Summary
from daskmap.formatting import format_bytes, format_count, format_seconds
from daskmap.mapping.schedule import Schedule, StepCost, StepMapping
from daskmap.program.layout import Layout
from daskmap.program.program import LoopRegion

_LEFT_ALIGNED = "", "nodes", "devices", "rounds", "blocks"
_HEADINGS = "step", *_LEFT_ALIGNED, "between nodes", "bound", "within nodes", "storage", "peak", "time"
_OPTIONAL = "rounds", "blocks", "bound", "storage"
"""These columns are left out if no step has anything in them."""
_EMPTY = "-"
_MAX_OPERANDS = 12
_LOOP_MARK = "| "
_INNER_MARK = "  · "
_FOLLOWS = "follows"
_USELESS_GAP = 10
"""From this relative gap between a plan and its lower bound, the title says that there is no useful bound."""
_DECIDERS = {
    "z3": "chosen by Z3",
    "bounds": "chosen by the bounds",
    "local search": "chosen by local search",
    "greedy": "chosen step by step",
    "one device": "kept on one device",
}


def _bytes_cell(count: int | None) -> str:
    return format_bytes(count) if count else _EMPTY


def _grid_cell(names: Sequence[str], factors: Sequence[int]) -> str:
    """Return the indices that are cut, each with its count of parts, such as "i:2 k:4"."""
    cuts = (f"{name}:{factor}" for name, factor in zip(names, factors, strict=True) if factor > 1)
    return " ".join(cuts) or _EMPTY


def _operation_cell(step: StepSummary, reuses: Sequence[bool]) -> str:
    """Return a step as "outputs = label [inputs]". A star marks an input whose gathered tiles are reused."""
    operands = zip(step.inputs, reuses, strict=True)
    names = [f"{name}*" if is_reused else name for name, is_reused in operands]
    if step.inner:
        names = list(dict.fromkeys(names))
    if len(names) > _MAX_OPERANDS:
        names[_MAX_OPERANDS - 2 : -1] = ["…"]
    inputs = ", ".join(names)
    operation = f"{step.label} [{inputs}]" if inputs else step.label
    return f"{', '.join(step.outputs)} = {operation}" if step.outputs else operation


def _step_row(
    number: int, step: StepSummary, mapping: StepMapping, cost: StepCost, depth: int, boxes: Layout | None
) -> list[str]:
    """Return the cells of a step that lies within `depth` loops. It has `boxes` if it follows tiles."""
    node_cell = _grid_cell(step.indices, mapping.nodes)
    device_cell = _grid_cell(step.indices, mapping.devices)
    if boxes:
        node_cell = _FOLLOWS
        device_cell = _grid_cell(step.indices, [len(points) - 1 for points in boxes.cuts])
    return [
        str(number),
        _LOOP_MARK * depth + _operation_cell(step, mapping.reuses),
        node_cell,
        device_cell,
        _grid_cell(step.indices, mapping.rounds),
        _grid_cell(step.indices[: len(step.blocks)], step.blocks),
        _bytes_cell(cost.inter_node_bytes),
        _bytes_cell(step.least_inter_node_bytes),
        _bytes_cell(cost.intra_node_bytes),
        _bytes_cell(cost.storage_bytes),
        _bytes_cell(cost.peak_bytes),
        format_seconds(cost.seconds),
    ]


def _inner_row(step: StepSummary, copies: int, depth: int) -> list[str]:
    """Return the cells of a step that a chain runs so many times on each block."""
    operation = _LOOP_MARK * depth + _INNER_MARK + _operation_cell(step, [False] * len(step.inputs))
    if copies > 1:
        operation += f" × {copies}"
    return [operation if heading == "" else "" for heading in _HEADINGS]


def _total_row(schedule: Schedule) -> list[str]:
    cells = {
        "": "total",
        "between nodes": _bytes_cell(schedule.inter_node_bytes),
        "bound": _EMPTY,
        "within nodes": _bytes_cell(schedule.intra_node_bytes),
        "storage": _bytes_cell(schedule.storage_bytes),
        "peak": _bytes_cell(schedule.peak_bytes),
        "time": format_seconds(schedule.seconds),
    }
    return [cells.get(heading, "") for heading in _HEADINGS]


def rows(summary: Summary) -> list[list[str]]:
    """Return the cells of the headings, the steps and the total, without the optional columns that are empty."""
    schedule = summary.schedule
    depths = (sum(number in loop.repeated for loop in summary.loops) for number in range(len(summary.steps)))
    following = {each.step: each.boxes for each in schedule.following}
    boxes = map(following.get, range(len(summary.steps)))
    steps = zip(summary.steps, schedule.mappings, schedule.costs, depths, boxes, strict=True)
    step_rows = []
    for number, (step, mapping, cost, depth, listed) in enumerate(steps, 1):
        step_rows.append(_step_row(number, step, mapping, cost, depth, listed))
        step_rows += [_inner_row(inner, copies, depth) for inner, copies in Counter(step.inner).items()]
    shown = [
        column
        for column, heading in enumerate(_HEADINGS)
        if heading not in _OPTIONAL or any(row[column] not in (_EMPTY, "") for row in step_rows)
    ]
    all_rows = [list(_HEADINGS), *step_rows, _total_row(schedule)]
    return [[row[column] for column in shown] for row in all_rows]


def format_plan(summary: Summary) -> str:
    """Return what `print(plan)` shows: the title, the rows in aligned columns, and the notes."""
    cells = rows(summary)
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    aligners = [str.ljust if heading in _LEFT_ALIGNED else str.rjust for heading in cells[0]]

    def format_row(row: Sequence[str]) -> str:
        columns = zip(aligners, row, widths, strict=True)
        return "  ".join(align(cell, width) for align, cell, width in columns).rstrip()

    headings, *steps, total = map(format_row, cells)
    rule = "-" * len(headings)
    lines = [title(summary.schedule), headings, rule, *steps, rule, total, *notes(summary)]
    return "\n".join(lines)


def title(schedule: Schedule) -> str:
    """Return the line that names the machine, the strategy, and how near the plan is to optimal."""
    if not schedule.gap:
        quality = "proved optimal by Z3" if schedule.is_proved_by_z3 else "optimal"
    elif schedule.gap < _USELESS_GAP:
        quality = f"within {schedule.gap:.2%} of optimal"
    else:
        quality = "no useful bound"
    if schedule.hidden_seconds:
        quality += " before overlap"
    return (
        f"Plan for {schedule.topology}, {format_bytes(schedule.memory)} each: "
        f"{schedule.strategy}, {_DECIDERS[schedule.decided_by]}, {quality}"
    )


def notes(summary: Summary) -> list[str]:
    """Return the sentences under the table: where the time goes, and what the columns do not show."""
    schedule = summary.schedule
    parts = {
        "compute": sum(cost.compute_seconds for cost in schedule.costs),
        "transfers": sum(cost.transfer_seconds for cost in schedule.costs),
        "overhead": sum(cost.overhead_seconds for cost in schedule.costs),
    }
    shares = ", ".join(f"{name} {format_seconds(seconds)}" for name, seconds in parts.items())
    bottleneck = max(parts, key=parts.__getitem__)
    lines = [f"Predicted: {shares}. The bottleneck is {bottleneck}."]
    if schedule.hidden_seconds:
        lines.append(f"Overlap hides {format_seconds(schedule.hidden_seconds)} of the transfers behind compute.")
    lines += map(_loop_note, summary.loops)
    if schedule.client_bytes:
        lines.append(f"{format_bytes(schedule.client_bytes)} pass to or from the client.")
    if schedule.host_bytes:
        lines.append(f"On their way, tiles take up to {format_bytes(schedule.host_bytes)} of a worker's host memory.")
    if summary.streamed:
        chooser = ", as Z3 chose" if schedule.is_streamed_by_z3 else ""
        lines.append(f"Streamed from or to storage{chooser}: {', '.join(summary.streamed)}.")
    if schedule.order:
        chooser = " by Z3" if schedule.is_ordered_by_z3 else ""
        lines.append(f"The steps are reordered{chooser}, to make better use of the memory.")
    if schedule.is_short_of_memory and not schedule.gap:
        lines.append("Memory binds, so other chains, another order or other streams may be faster still.")
    if any(any(mapping.reuses) for mapping in schedule.mappings):
        lines.append("* reuses the tiles gathered for an earlier step.")
    if not all(chain.is_halved_product for chain in schedule.chains):
        lines.append("A chain runs the steps under it block by block, and holds only its own results whole.")
    if any(chain.mirrored is not None for chain in schedule.chains):
        lines.append("Of a symmetric product, only half of the blocks are computed.")
    if schedule.following:
        lines.append(f"A step that {_FOLLOWS} is cut as its operands' tiles are, and works where they lie.")
    return lines


def _loop_note(loop: LoopRegion) -> str:
    steps = f"Steps {loop.head + 2} to {loop.tail + 1} are a loop"
    trips = format_count(loop.trips, "trip")
    if loop.has_test:
        return f"{steps} with a test. Their bytes and times are for a guess of {trips}."
    return f"{steps} of {trips}. Their bytes and times are for all of these."
