"""The views of a tensor, a machine, a plan and a run."""

import math
from dataclasses import asdict
from xml.etree.ElementTree import Element

from daskmap.compiler.executable import CompiledPlan
from daskmap.compiler.summary import Summary
from daskmap.formatting import format_bytes, format_count, format_seconds, format_shape
from daskmap.io.tiles import Persisted
from daskmap.mapping.layouts import layout_of
from daskmap.mapping.schedule import Schedule
from daskmap.ops.sparse.entries import Sparse
from daskmap.program.program import Program
from daskmap.program.values import Origin, Source, Value, View, sources_of
from daskmap.report import text
from daskmap.report.html import charts
from daskmap.report.html.markup import note, row, section, table, tag, view
from daskmap.report.html.tiles import colour_key, machine_picture, tensor_figure
from daskmap.runtime.trace import Measurement
from daskmap.topology import Topology

_MOST_ROWS, _MOST_TENSORS, _MOST_TILES = 60, 24, 6144
_MOST_KERNELS = 20_000
"""Of a plan whose task graph is built just for its picture."""
_INPUTS = {
    Origin.CLIENT: "an input in this process",
    Origin.WORKERS: "an input that the workers read or make",
    Origin.SYMBOL: "a symbol, without data",
}


def _title(name: str | None, tensor: View | Sparse) -> str:
    return f"Tensor{f' {name}' if name else ''}: {format_shape(tensor.shape)}, {tensor.dtype}"


def _state(value: Value) -> str:
    if isinstance(value, Source):
        return "persisted" if isinstance(value, Persisted) else _INPUTS[value.origin]
    inputs = sources_of([value])
    names = [each.name for each in inputs if each.name][:8]
    return f"lazy, from {format_count(len(inputs), 'input')}" + f" ({', '.join(names)})" * bool(names)


def of_tensor(tensor: View) -> str:
    value = tensor.value
    title = _title(value.name if isinstance(value, Source) else None, tensor)
    facts = table((), [("size", format_bytes(value.nbytes)), ("state", _state(value))], left=(0, 1))
    tiled = value.placement() if isinstance(value, Persisted) else None
    if not tiled or not 0 < len(tiled[0].holders) <= _MOST_TILES:
        return view(title, facts)
    return view(title, row(facts, tensor_figure("", value.shape, *tiled)), *colour_key(tiled[1]))


def of_sparse(tensor: Sparse) -> str:
    entries = tensor.entries
    count = f"{'at most ' * bool(entries.depth)}{entries.most * math.prod(entries.block):,}"
    facts = [("sparse axes", ", ".join(map(str, tensor.sparse_axes)) or "none"), ("nonzeros", count)]
    return view(_title(getattr(entries, "name", None), tensor), table((), facts, left=(0, 1)))


def of_machine(topology: Topology) -> str:
    def spelt(name: str, value: float) -> str:
        if name in ("latency", "task_seconds"):
            return format_seconds(value)
        amount = f"{value / 1e9:.3g} G" if value < 1e12 else f"{value / 1e12:.3g} T"
        return amount + ("FLOP/s" if name == "flop_rate" else "B/s")

    figures = [(name, spelt(name, value)) for name, value in asdict(topology.rates).items()]
    figures.insert(0, ("device_memory", format_bytes(topology.device_memory)))
    devices = tag("div", machine_picture(topology), note("A column is a node, and a square is a device."))
    return view(f"Machine of {topology}", row(table((), figures), devices))


def of_plan(summary: Summary, compiled: CompiledPlan | None) -> str:
    """A plan that was read back without tensors is not `compiled`."""
    schedule, (headings, *steps, total) = summary.schedule, text.rows(summary)
    if len(steps) > _MOST_ROWS:
        gap = ["", f"… {len(steps) - _MOST_ROWS:,} more steps, which print() shows", *[""] * (len(headings) - 2)]
        steps = [*steps[: _MOST_ROWS // 2], gap, *steps[-_MOST_ROWS // 2 :]]
    parts = [table(headings, [*steps, total], left=(1,)), *map(note, text.notes(summary))]
    beside = [section("Memory by step", *charts.memory(schedule))] if schedule.costs else []
    if compiled is None:
        parts.append(note("Give Plan.from_json its tensors, to see their tiles and traffic."))
    else:
        parts.append(section("Tiles", *_tiles(compiled.streamed_program, schedule)))
        is_large = schedule.kernel_count > _MOST_KERNELS
        too_many = [note(f"Not drawn for over {_MOST_KERNELS:,} kernels.")]
        beside.insert(
            0, section("Traffic", *(too_many if is_large else charts.traffic(compiled.graph, schedule.topology)))
        )
    return view(text.title(schedule), *parts, row(*beside))


def _tiles(program: Program, schedule: Schedule) -> list[Element]:
    """The largest tensors, as many as keep the view small, in the program's order."""
    held = [n for n, each in enumerate(program.tensors) if each.size and (each.layout or n in program.layout_steps)]
    figures, room = dict[int, Element](), _MOST_TILES
    for tensor in sorted(held, key=lambda n: -program.tensors[n].nbytes)[:_MOST_TENSORS]:
        variable, layout = program.tensors[tensor], layout_of(program, tensor, schedule)
        if (room := room - len(layout.holders)) >= 0 or not figures:
            figures[tensor] = tensor_figure(variable.name, variable.shape, layout, schedule.topology)
    some = [note(f"The largest {len(figures)} of {len(held)} tensors.")] * (len(figures) < len(held))
    return [row(*(figures[tensor] for tensor in sorted(figures))), *colour_key(schedule.topology), *some]


def of_run(title: str, schedule: Schedule, measured: Measurement, seconds: float, client_bytes: int) -> str:
    sizes = {
        "between nodes": (schedule.inter_node_bytes, measured.inter_node_bytes),
        "within nodes": (schedule.intra_node_bytes, measured.intra_node_bytes),
        "to and from the client": (schedule.client_bytes, client_bytes),
        "peak on the fullest device": (schedule.peak_bytes, measured.peak_bytes),
    }
    rows = [["time", *map(format_seconds, (schedule.seconds, seconds))]]
    rows += [[name, *map(format_bytes, pair)] for name, pair in sizes.items()]
    rows.append(["misplaced tasks", "0", str(measured.misplaced_tasks)])
    timeline = section("Timeline", *charts.timeline(measured.spans, schedule.topology))
    return view(title, table(("", "predicted", "measured"), rows), timeline)
