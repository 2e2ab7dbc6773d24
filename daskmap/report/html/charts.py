"""Draws the traffic between devices, the memory of each step, and a run's timeline. Lengths are in pixels."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from xml.etree.ElementTree import Element

import numpy as np

from daskmap.formatting import format_bytes, format_seconds
from daskmap.kernels.assembly import Assembly
from daskmap.lowering.graph import TaskGraph
from daskmap.mapping.schedule import Schedule
from daskmap.program.op import Array
from daskmap.report.html.markup import Rectangle, label, legend, note, picture, rectangles, tag
from daskmap.runtime.trace import Activity, BusyInterval
from daskmap.topology import Device, Topology

_BLUE = "hsl(215 70% 55%)"
_ORANGE = "hsl(28 85% 55%)"
_GREEN = "hsl(150 45% 48%)"
_RED = "hsl(0 75% 58%)"
# The colours of traffic are unlike those of the first nodes, which are shown beside them.
_BETWEEN_NODES = "hsl(310 65% 58%)"
_WITHIN_NODES = "hsl(178 65% 42%)"
_ACTIVITY_COLOURS = {Activity.KERNEL: _BLUE, Activity.RECEIVING: _ORANGE, Activity.OTHER: _GREEN}
_BACKGROUND = {"fill": "currentColor", "fill_opacity": 0.07}

_MAX_BINS = 32
_MAX_BIN_LABELS = 8
_OPACITY_LEVELS = 8

_MAX_BARS = 160
_MAX_BUDGET_OVER_PEAK = 8
"""A budget further above the peak would flatten the bars, so it is named and not drawn to scale."""
_STEP_LABEL_WIDTH = 32

_MAX_LANES = 48
_TIMELINE_WIDTH = 620
_PAINT_ORDER = (Activity.OTHER, Activity.KERNEL, Activity.RECEIVING)


def traffic_chart(graph: TaskGraph, topology: Topology) -> list[Element]:
    """Return a heat map of the bytes that each device sends to each other one, with its legend."""
    bin_of, unit, bin_size = _bin_devices(topology)
    within, between = _bytes_sent(graph, topology, bin_of)
    totals = within + between
    most = totals.max()
    if not most:
        return [note("No tile moves between devices.")]

    bins = len(totals)
    left = 44
    top = 30
    side = min(224 // bins, 40)
    painted_side = side - 1 if side > 8 else side
    squares = defaultdict[tuple[str, int], list[Rectangle]](list)
    for y, x in np.argwhere(totals).tolist():
        colour = _BETWEEN_NODES if between[y, x] > within[y, x] else _WITHIN_NODES
        level = math.ceil(_OPACITY_LEVELS * math.sqrt(totals[y, x] / most))
        squares[colour, level].append((left + x * side, top + y * side, painted_side, painted_side))

    shapes = [rectangles([(left, top, bins * side, bins * side)], **_BACKGROUND)]
    for (colour, level), areas in squares.items():
        opacity = 0.15 + 0.85 * level / _OPACITY_LEVELS
        shapes.append(rectangles(areas, fill=colour, fill_opacity=opacity))
    for n in range(0, bins, math.ceil(bins / _MAX_BIN_LABELS)):
        middle = (n + 0.5) * side
        shapes.append(label(str(n * bin_size), left + middle, top - 4, "middle"))
        shapes.append(label(str(n * bin_size), left - 4, top + middle + 4, "end"))
    shapes.append(label(f"to {unit}", left, 10))
    shapes.append(label("from", 0, top - 4))

    binning = f"Each square sums {bin_size} {unit}s by {bin_size}. " if bin_size > 1 else ""
    return [
        picture("traffic between devices", left + bins * side + 12, top + bins * side, *shapes),
        legend([(_BETWEEN_NODES, "between nodes"), (_WITHIN_NODES, "within a node")]),
        note(f"{binning}The fullest square is {format_bytes(most)}."),
    ]


def _bin_devices(topology: Topology) -> tuple[list[int], str, int]:
    """Return the bin of each device, whether bins count in "device" or "node", and how many of those each has."""
    if topology.devices <= _MAX_BINS or len(topology.node_sizes) == 1:
        unit = "device"
        unit_of = list(range(topology.devices))
    else:
        unit = "node"
        unit_of = list(topology.node_of)
    bin_size = math.ceil((unit_of[-1] + 1) / _MAX_BINS)
    return [each // bin_size for each in unit_of], unit, bin_size


def _bytes_sent(graph: TaskGraph, topology: Topology, bin_of: Sequence[int]) -> tuple[Array, Array]:
    """Return the bytes from each bin to each other one, as a matrix for within nodes and one for between them."""
    bins = bin_of[-1] + 1
    within = np.zeros((bins, bins))
    between = np.zeros((bins, bins))
    for task in graph.tasks:
        if task.destination is not None and isinstance(task.work, Assembly):
            crosses_nodes = topology.node_of[task.device] != topology.node_of[task.destination]
            sent = between if crosses_nodes else within
            sent[bin_of[task.device], bin_of[task.destination]] += task.work.nbytes
    return within, between


def memory_chart(schedule: Schedule) -> list[Element]:
    """Return a bar chart of each step's peak on the fullest device, under a line for the budget."""
    step_peaks = [cost.peak_bytes for cost in schedule.costs]
    steps_per_bar = math.ceil(len(step_peaks) / _MAX_BARS)
    starts = range(0, len(step_peaks), steps_per_bar)
    bar_peaks = [max(step_peaks[start : start + steps_per_bar]) for start in starts]
    budget = schedule.memory
    peak = max(schedule.peak_bytes, 1)
    is_to_scale = budget <= _MAX_BUDGET_OVER_PEAK * peak

    left = 64
    top = 30
    height = 160
    bottom = top + height
    width = min(max(48 * len(bar_peaks), 160), 400)
    pitch = width / len(bar_peaks)
    bar_width = pitch - min(pitch / 5, 4)
    pixels_per_byte = height / (max(budget, peak) if is_to_scale else 1.25 * peak)
    bars = []
    for n, nbytes in enumerate(bar_peaks):
        bar_height = max(nbytes * pixels_per_byte, 1)
        bars.append((left + n * pitch, bottom - bar_height, bar_width, bar_height))

    budget_y = bottom - budget * pixels_per_byte if is_to_scale else top
    budget_line = f"M{left} {budget_y:.0f}h{width}"
    budget_text = f"budget {format_bytes(budget)}{'' if is_to_scale else ', off the scale'}"
    dashes = 0 if is_to_scale else 5
    shapes = [
        rectangles([(left, top, width, height)], **_BACKGROUND),
        rectangles(bars, fill=_BLUE),
        tag("path", d=budget_line, stroke=_RED, stroke_width=2, stroke_dasharray=dashes),
        label(budget_text, left + width, budget_y - 6, "end"),
        label(format_bytes(peak), left - 4, bottom - peak * pixels_per_byte + 4, "end"),
        label("step", left - 4, bottom + 14, "end"),
    ]
    for n in range(0, len(bar_peaks), math.ceil(_STEP_LABEL_WIDTH / pitch)):
        shapes.append(label(str(starts[n] + 1), left + (n + 0.4) * pitch, bottom + 14, "middle"))

    share = f"{peak / budget:.0%}" if peak > budget / 100 else "under 1%"
    return [
        picture("memory by step", left + width + 8, bottom + 18, *shapes),
        note(f"On the fullest device. The peak is {share} of the budget."),
    ]


def timeline_chart(timeline: Sequence[BusyInterval], topology: Topology) -> list[Element]:
    """Return a lane for each device, or for a sample of them, that shows what it did when."""
    if not timeline:
        return [note("No task ran.")]
    start = min(busy.start for busy in timeline)
    seconds = max(busy.stop for busy in timeline) - start
    devices = sorted({busy.device for busy in timeline})
    shown = devices[:: math.ceil(len(devices) / _MAX_LANES)]
    lane_of = {device: lane for lane, device in enumerate(shown)}

    left = 124
    lane_height = 22 if len(shown) <= 8 else 13
    height = len(shown) * lane_height
    lanes = ((left, lane * lane_height, _TIMELINE_WIDTH, lane_height - 2) for lane in lane_of.values())
    shapes = [rectangles(lanes, **_BACKGROUND)]
    for activity, pixels in _rasterise(timeline, lane_of, start, seconds).items():
        bars = _activity_bars(activity, pixels, left, lane_height)
        shapes.append(rectangles(bars, fill=_ACTIVITY_COLOURS[activity]))
    for device, lane in lane_of.items():
        name = f"node {topology.node_of[device]}, device {device}"
        shapes.append(label(name, left - 6, (lane + 0.5) * lane_height + 3, "end"))
    for share, anchor in ((0, "start"), (0.5, "middle"), (1, "end")):
        time = format_seconds(share * seconds) if share else "0"
        shapes.append(label(time, left + share * _TIMELINE_WIDTH, height + 12, anchor))

    elements = [
        picture("a timeline for each device", left + _TIMELINE_WIDTH, height + 16, *shapes),
        legend((colour, activity.value) for activity, colour in _ACTIVITY_COLOURS.items()),
    ]
    if len(shown) < len(devices):
        elements.append(note(f"{len(shown)} of the {len(devices)} devices at work are shown."))
    return elements


def _rasterise(
    timeline: Sequence[BusyInterval], lane_of: Mapping[Device, int], start: float, seconds: float
) -> dict[Activity, Array]:
    """Return, for each activity, a row of pixels for each lane, with ones where it went on and a zero at each end.

    Drawing from pixels keeps the picture's size from growing with the count of tasks.
    """

    def column_of(time: float) -> int:
        return 1 + int((time - start) / max(seconds, 1e-9) * (_TIMELINE_WIDTH - 1))

    shape = (len(lane_of), _TIMELINE_WIDTH + 2)
    pixels = {activity: np.zeros(shape, np.int8) for activity in _PAINT_ORDER}
    for busy in timeline:
        if busy.device in lane_of:
            row = pixels[busy.activity][lane_of[busy.device]]
            row[column_of(busy.start) : column_of(busy.stop) + 1] = 1
    return pixels


def _activity_bars(activity: Activity, pixels: Array, left: int, lane_height: int) -> list[Rectangle]:
    """Return a bar for each run of ones. Receiving overlaps other work, so it takes the lowest third of a lane."""
    if activity is Activity.RECEIVING:
        offset = lane_height * 2 // 3
        height = lane_height // 3 - 1
    else:
        offset = 0
        height = lane_height * 2 // 3
    edges = np.diff(pixels)
    rises = np.argwhere(edges == 1).tolist()
    falls = np.argwhere(edges == -1).tolist()
    return [
        (left + begin, lane * lane_height + offset, end - begin, height)
        for (lane, begin), (_, end) in zip(rises, falls, strict=True)
    ]
