"""Traffic between devices, memory by step, and a run's timeline."""

import math
from collections import defaultdict
from collections.abc import Sequence
from xml.etree.ElementTree import Element

import numpy as np

from daskmap.formatting import format_bytes, format_seconds
from daskmap.kernels.assembly import Assembly
from daskmap.lowering.graph import TaskGraph
from daskmap.mapping.schedule import Schedule
from daskmap.report.html.markup import Corners, boxes, label, legend, note, picture, tag
from daskmap.runtime.trace import Activity, Busy
from daskmap.topology import Topology

_BLUE, _ORANGE, _RED = "hsl(215 70% 55%)", "hsl(28 85% 55%)", "hsl(0 75% 58%)"
_ACROSS, _WITHIN = "hsl(310 65% 58%)", "hsl(178 65% 42%)"
"""Unlike the colours of the first nodes."""
_ACTIVITIES = {Activity.KERNEL: _BLUE, Activity.RECEIVING: _ORANGE, Activity.OTHER: "hsl(150 45% 48%)"}
_MOST_BINS, _LEVELS, _MOST_BARS, _MOST_LANES = 32, 8, 160, 48
_FAINT = {"fill": "currentColor", "fill_opacity": 0.07}


def _bins(topology: Topology) -> tuple[list[int], str, int]:
    """The row of each device; what a row stands for; and how many of those it has."""
    if topology.devices <= _MOST_BINS or len(topology.node_sizes) == 1:
        owners, unit = list(range(topology.devices)), "device"
    else:
        owners, unit = list(topology.node_of), "node"
    size = -(-(owners[-1] + 1) // _MOST_BINS)
    return [owner // size for owner in owners], unit, size


def traffic(graph: TaskGraph, topology: Topology) -> list[Element]:
    bins, unit, size = _bins(topology)
    sent = np.zeros((2, count := bins[-1] + 1, count))
    for task in graph.tasks:
        if task.destination is not None and isinstance(task.work, Assembly):
            crosses = topology.node_of[task.device] != topology.node_of[task.destination]
            sent[int(crosses), bins[task.device], bins[task.destination]] += task.work.nbytes
    if not (most := (totals := sent.sum(axis=0)).max()):
        return [note("No tile moves between devices.")]

    side, left, top = min(224 // count, 40), 44, 30
    cells = defaultdict[tuple[bool, int], list[Corners]](list)
    for y, x in np.argwhere(totals).tolist():
        level, inner = math.ceil(_LEVELS * math.sqrt(totals[y, x] / most)), side - (side > 8)
        cells[sent[1, y, x] > sent[0, y, x], level].append((left + x * side, top + y * side, inner, inner))
    shapes = [boxes([(left, top, count * side, count * side)], **_FAINT)]
    for (crosses, level), corners in cells.items():
        shapes.append(boxes(corners, fill=_ACROSS if crosses else _WITHIN, fill_opacity=0.15 + 0.85 * level / _LEVELS))
    for n in range(0, count, -(-count // 8)):
        middle = (n + 0.5) * side
        shapes += (
            label(str(n * size), left + middle, top - 4, "middle"),
            label(str(n * size), left - 4, top + middle + 4, "end"),
        )
    shapes += label(f"to {unit}", left, 10), label("from", 0, top - 4)
    each = f"Each square sums {size} {unit}s by {size}. " * (size > 1)
    return [
        picture("traffic between devices", left + count * side + 12, top + count * side, *shapes),
        legend([(_ACROSS, "between nodes"), (_WITHIN, "within a node")]),
        note(f"{each}The fullest square is {format_bytes(most)}."),
    ]


def memory(schedule: Schedule) -> list[Element]:
    """A budget far above the peak would flatten the bars, so it is then only named."""
    size, budget, peak = -(-len(schedule.costs) // _MOST_BARS), schedule.memory, max(schedule.peak_bytes, 1)
    peaks = [max(cost.peak_bytes for cost in schedule.costs[n : n + size]) for n in range(0, len(schedule.costs), size)]
    left, top, height, width = 64, 30, 160, min(max(48 * len(peaks), 160), 400)
    is_near, bar = budget <= 8 * peak, width / len(peaks)
    scale = height / (max(budget, peak) if is_near else 1.25 * peak)
    bars = (
        (left + n * bar, top + height - max(each * scale, 1), bar - min(bar / 5, 4), max(each * scale, 1))
        for n, each in enumerate(peaks)
    )
    line = top + height - (budget * scale if is_near else height)
    shapes = [
        boxes([(left, top, width, height)], **_FAINT),
        boxes(bars, fill=_BLUE),
        tag("path", d=f"M{left} {line:.0f}h{width}", stroke=_RED, stroke_width=2, stroke_dasharray=0 if is_near else 5),
        label(f"budget {format_bytes(budget)}{'' if is_near else ', off the scale'}", left + width, line - 6, "end"),
        label(format_bytes(peak), left - 4, top + height - peak * scale + 4, "end"),
        label("step", left - 4, top + height + 14, "end"),
    ]
    ticks = range(0, len(peaks), math.ceil(32 / bar))
    shapes += (label(str(n * size + 1), left + (n + 0.4) * bar, top + height + 14, "middle") for n in ticks)
    share = f"{peak / budget:.0%}" if peak > budget / 100 else "under 1%"
    return [
        picture("memory by step", left + width + 8, top + height + 18, *shapes),
        note(f"On the fullest device. The peak is {share} of the budget."),
    ]


def timeline(spans: Sequence[Busy], topology: Topology) -> list[Element]:
    if not spans:
        return [note("No task ran.")]
    start, stop = min(span.start for span in spans), max(span.stop for span in spans)
    used = sorted({span.device for span in spans})
    lanes = {device: n for n, device in enumerate(used[:: -(-len(used) // _MOST_LANES)])}
    left, width, tall = 124, 620, 22 if len(lanes) <= 8 else 13
    # By pixel, so that the picture's size does not grow with the tasks.
    lit = {
        each: np.zeros((len(lanes), width + 2), np.int8)
        for each in (Activity.OTHER, Activity.KERNEL, Activity.RECEIVING)
    }
    for span in spans:
        if span.device in lanes:
            first, last = (
                int((each - start) / max(stop - start, 1e-9) * (width - 1)) for each in (span.start, span.stop)
            )
            lit[span.activity][lanes[span.device], 1 + first : 2 + last] = 1

    shapes = [boxes(((left, n * tall, width, tall - 2) for n in lanes.values()), **_FAINT)]
    for activity, pixels in lit.items():
        runs = zip(*(np.argwhere(np.diff(pixels) == step).tolist() for step in (1, -1)), strict=True)
        down, depth = (tall * 2 // 3, tall // 3 - 1) if activity is Activity.RECEIVING else (0, tall * 2 // 3)
        corners = ((left + x, lane * tall + down, end - x, depth) for (lane, x), (_, end) in runs)
        shapes.append(boxes(corners, fill=_ACTIVITIES[activity]))
    for device, n in lanes.items():
        shapes.append(label(f"node {topology.node_of[device]}, device {device}", left - 6, (n + 0.5) * tall + 3, "end"))
    for share, anchor in ((0, "start"), (0.5, "middle"), (1, "end")):
        text = format_seconds(share * (stop - start)) if share else "0"
        shapes.append(label(text, left + share * width, len(lanes) * tall + 12, anchor))
    some = [note(f"{len(lanes)} of the {len(used)} devices at work are shown.")] * (len(lanes) < len(used))
    key = legend((colour, activity.value) for activity, colour in _ACTIVITIES.items())
    return [picture("a timeline for each device", left + width, len(lanes) * tall + 16, *shapes), key, *some]
