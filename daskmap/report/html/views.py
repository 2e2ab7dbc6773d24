"""Builds the HTML views of a tensor, a machine, a plan and a run."""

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
from daskmap.ops.symmetry.nodes import Symmetric
from daskmap.program.program import Program
from daskmap.program.values import Origin, Source, Value, View, sources_of
from daskmap.report import text
from daskmap.report.html.charts import memory_chart, timeline_chart, traffic_chart
from daskmap.report.html.markup import note, row, section, table, tag, view
from daskmap.report.html.tiles import colour_key, machine_picture, tensor_figure
from daskmap.runtime.trace import Measurement
from daskmap.topology import DURATIONS, Topology

_MAX_ROWS = 60
_MAX_TENSORS = 24
_MAX_TILES = 6144
_MAX_INPUT_NAMES = 8
_MAX_KERNELS = 20_000
"""A plan with more kernels gets no picture of its traffic, for which its task graph would have to be built."""
_INPUT_STATES = {
    Origin.CLIENT: "an input in this process",
    Origin.WORKERS: "an input that the workers read or make",
    Origin.SYMBOL: "a symbol, without data",
}


def render_tensor(tensor: View) -> str:
    """Return the view of a dense tensor. A persisted one has a picture of its tiles."""
    value = tensor.value
    title = _tensor_title(value.name if isinstance(value, Source) else None, tensor)
    facts = [("size", format_bytes(value.nbytes)), ("state", _describe_state(value))]
    return _with_tiles(title, facts, value)


def _with_tiles(title: str, facts: list[tuple[str, str]], value: Value | None) -> str:
    facts_table = table((), facts, left=(0, 1))
    placement = value.placement() if isinstance(value, Persisted) else None
    if value and placement:
        layout, topology = placement
        if 0 < len(layout.holders) <= _MAX_TILES:
            figure = tensor_figure("", value.shape, layout, topology)
            return view(title, row(facts_table, figure), *colour_key(topology))
    return view(title, facts_table)


def render_sparse(tensor: Sparse) -> str:
    """Return the view of a sparse tensor. The nonzeros of a lazy result are only an upper bound."""
    entries = tensor.entries
    nonzeros = f"{entries.max_entries * math.prod(entries.block):,}"
    facts = [
        ("sparse axes", ", ".join(map(str, tensor.sparse_axes)) or "none"),
        ("nonzeros", f"at most {nonzeros}" if entries.depth else nonzeros),
    ]
    title = _tensor_title(getattr(entries, "name", None), tensor)
    return view(title, table((), facts, left=(0, 1)))


def render_symmetric(tensor: Symmetric) -> str:
    """Return the view of a symmetric tensor. A persisted one has a picture of the tiles of its stored blocks."""
    structure = tensor.node.structure
    value = tensor.node.value
    size = format_bytes(structure.stored_size * tensor.dtype.itemsize)
    facts = [
        ("stored", f"{size}, or {100 * structure.density:.3g}% of the dense size"),
        ("blocks", f"{len(structure.blocks.stored):,} of {math.prod(structure.counts):,}"),
        ("conservation laws", str(len(structure.laws))),
        ("permutations", str(len(structure.group))),
        ("state", _describe_state(value) if value else "lazy"),
    ]
    return _with_tiles(_tensor_title(getattr(value, "name", None), tensor), facts, value)


def _tensor_title(name: str | None, tensor: View | Sparse | Symmetric) -> str:
    subject = f"Tensor {name}" if name else "Tensor"
    return f"{subject}: {format_shape(tensor.shape)}, {tensor.dtype}"


def _describe_state(value: Value) -> str:
    if isinstance(value, Source):
        return "persisted" if isinstance(value, Persisted) else _INPUT_STATES[value.origin]
    inputs = sources_of([value])
    state = f"lazy, from {format_count(len(inputs), 'input')}"
    names = [each.name for each in inputs if each.name][:_MAX_INPUT_NAMES]
    return f"{state} ({', '.join(names)})" if names else state


def render_machine(topology: Topology) -> str:
    """Return the view of a machine: its memory and its rates, beside a picture of its devices."""
    figures = [("device_memory", format_bytes(topology.device_memory))]
    figures += [(name, _format_rate(name, value)) for name, value in asdict(topology.rates).items()]
    devices = tag("div", machine_picture(topology), note("A column is a node, and a square is a device."))
    return view(f"Machine of {topology}", row(table((), figures), devices))


def _format_rate(name: str, value: float) -> str:
    if name in DURATIONS:
        return format_seconds(value)
    if name == "cache_bytes":
        return format_bytes(round(value))
    amount = f"{value / 1e9:.3g} G" if value < 1e12 else f"{value / 1e12:.3g} T"
    return amount + ("FLOP/s" if name == "flop_rate" else "B/s")


def render_plan(summary: Summary, compiled: CompiledPlan | None) -> str:
    """Return the view of a plan. `compiled` is None for one that was read back without its tensors."""
    schedule = summary.schedule
    parts = [_steps_table(summary), *map(note, text.notes(summary))]
    charts = []
    if compiled is None:
        parts.append(note("Give Plan.from_json its tensors, to see their tiles and traffic."))
    else:
        parts.append(_tiles_section(compiled.streamed_program, schedule))
        charts.append(_traffic_section(compiled, schedule))
    if schedule.costs:
        charts.append(section("Memory by step", *memory_chart(schedule)))
    return view(text.title(schedule), *parts, row(*charts))


def _steps_table(summary: Summary) -> Element:
    """Return the table of steps. A long one keeps only its first and its last rows."""
    headings, *steps, total = text.rows(summary)
    if len(steps) > _MAX_ROWS:
        gap = [""] * len(headings)
        gap[1] = f"… {len(steps) - _MAX_ROWS:,} more steps, which print() shows"
        steps = [*steps[: _MAX_ROWS // 2], gap, *steps[-_MAX_ROWS // 2 :]]
    return table(headings, [*steps, total], left=(1,))


def _traffic_section(compiled: CompiledPlan, schedule: Schedule) -> Element:
    if schedule.kernel_count > _MAX_KERNELS:
        return section("Traffic", note(f"Not drawn for over {_MAX_KERNELS:,} kernels."))
    return section("Traffic", *traffic_chart(compiled.graph, schedule.topology))


def _tiles_section(program: Program, schedule: Schedule) -> Element:
    """Return pictures of the largest tensors, as many as keep the view small, in the program's order."""
    tiled = [
        tensor
        for tensor, variable in enumerate(program.tensors)
        if variable.size and (variable.layout or tensor in program.layout_steps)
    ]
    largest = sorted(tiled, key=lambda tensor: -program.tensors[tensor].nbytes)[:_MAX_TENSORS]
    figures: dict[int, Element] = {}
    tile_count = 0
    for tensor in largest:
        variable = program.tensors[tensor]
        layout = layout_of(program, tensor, schedule)
        tile_count += len(layout.holders)
        if tile_count <= _MAX_TILES or not figures:
            figures[tensor] = tensor_figure(variable.name, variable.shape, layout, schedule.topology)
    in_order = (figures[tensor] for tensor in sorted(figures))
    contents = [row(*in_order), *colour_key(schedule.topology)]
    if len(figures) < len(tiled):
        contents.append(note(f"The largest {len(figures)} of {len(tiled)} tensors."))
    return section("Tiles", *contents)


def render_run(title: str, schedule: Schedule, measured: Measurement, seconds: float, client_bytes: int) -> str:
    """Return the view of a run: what was predicted beside what was measured, and a timeline."""
    sizes = {
        "between nodes": (schedule.inter_node_bytes, measured.inter_node_bytes),
        "within nodes": (schedule.intra_node_bytes, measured.intra_node_bytes),
        "to and from the client": (schedule.client_bytes, client_bytes),
        "peak on the fullest device": (schedule.peak_bytes, measured.peak_bytes),
    }
    rows = [["time", format_seconds(schedule.seconds), format_seconds(seconds)]]
    rows += [[name, *map(format_bytes, pair)] for name, pair in sizes.items()]
    rows.append(["misplaced tasks", "0", str(measured.misplaced_tasks)])
    timeline = section("Timeline", *timeline_chart(measured.timeline, schedule.topology))
    return view(title, table(("", "predicted", "measured"), rows), timeline)
