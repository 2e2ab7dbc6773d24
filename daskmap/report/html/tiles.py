"""Tiles and devices, coloured by node and shaded by device."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable
from xml.etree.ElementTree import Element

from daskmap.formatting import format_shape
from daskmap.program.box import Shape
from daskmap.program.layout import Layout
from daskmap.report.html.markup import Corners, boxes, legend, note, picture, tag
from daskmap.topology import Device, Topology

_HUES = (215, 28, 150, 340, 265, 50, 185, 0, 95, 300)
_SHADES = 8
_SIDE, _THINNEST = 140, 24
"""Pixels."""


def colour(topology: Topology, device: Device) -> str:
    """Of middling lightness, to stand out on white and on black."""
    node = topology.node_of[device]
    seat, size = device - int(topology.members[node, 0]), topology.node_sizes[node]
    shade = seat * min(size, _SHADES) // size / max(min(size, _SHADES) - 1, 2)
    return f"hsl({_HUES[node % len(_HUES)]} 62% {42 + 36 * shade:.0f}%)"


def colour_key(topology: Topology) -> list[Element]:
    nodes = len(topology.node_sizes)
    firsts = [(colour(topology, int(topology.members[n, 0])), f"node {n}") for n in range(min(nodes, len(_HUES)))]
    repeats = f" Colours repeat every {len(_HUES)} nodes." * (nodes > len(_HUES))
    return [legend(firsts), note(f"Within a node, later devices are lighter.{repeats}")]


def _painted(topology: Topology, owned: Iterable[tuple[Device, Corners]]) -> list[Element]:
    by_colour = defaultdict[str, list[Corners]](list)
    for device, (x, y, width, height) in owned:
        gap = min(width, height) > 6
        by_colour[colour(topology, device)].append((x, y, width - gap, height - gap))
    return [boxes(corners, fill=each) for each, corners in by_colour.items()]


def _sides(shape: Shape, counts: list[int]) -> tuple[list[int], list[int]]:
    """The axes that run down the picture, and those that run across it. Further axes nest within the first two."""
    if len(shape) <= 2:
        return list(range(len(shape) - 1)), list(range(len(shape)))[-1:]
    cut = [axis for axis, count in enumerate(counts) if count > 1]
    return cut[: (len(cut) + 1) // 2], cut[(len(cut) + 1) // 2 :]


def _stretches(layout: Layout, axes: list[int], length: float) -> dict[Shape, tuple[float, float]]:
    """For each position along these axes, where it starts and how long it is, in whole pixels if those will do."""
    stretches: dict[Shape, tuple[float, float]] = {(): (0, length)}
    for cuts in (layout.cuts[axis] for axis in axes):
        stretches = {
            (*at, n): (start + span * a / cuts[-1], span * (b - a) / cuts[-1])
            for at, (start, span) in stretches.items()
            for n, (a, b) in enumerate(itertools.pairwise(cuts))
        }
    digits = 0 if len(stretches) <= length / 2 else 1
    return {at: (round(a, digits), round(a + span, digits) - round(a, digits)) for at, (a, span) in stretches.items()}


def tensor_figure(name: str, shape: Shape, layout: Layout, topology: Topology) -> Element:
    counts = [len(cuts) - 1 for cuts in layout.cuts]
    down, across = _sides(shape, counts)
    extents = shape if len(shape) == 2 else (1, 1) if len(shape) != 1 else (1, _SIDE)
    height, width = (max(round(_SIDE * each / max(extents)) * bool(shape), _THINNEST) for each in extents)
    rows, columns = _stretches(layout, down, height), _stretches(layout, across, width)

    def corners(at: Shape) -> Corners:
        (y, tall), (x, wide) = rows[tuple(at[axis] for axis in down)], columns[tuple(at[axis] for axis in across)]
        return x, y, wide, tall

    places = zip(itertools.product(*map(range, counts)), layout.holders, strict=True)
    shapes = _painted(topology, ((holders[0], corners(at)) for at, holders in places))
    copies, tiles = max(map(len, layout.holders)), math.prod(counts)
    grid = f"{format_shape(counts)} tiles" if tiles > 1 else "1 tile"
    caption = note(format_shape(shape)), note(grid + f", in {copies} copies" * (copies > 1))
    return tag("div", tag("b", name), *caption, picture(f"the tiles of {name}", width, height, *shapes), kind="figure")


def machine_picture(topology: Topology) -> Element:
    """A column for each node, in as many bands as they take."""
    nodes, tallest = len(topology.node_sizes), max(topology.node_sizes)
    side = 22 if topology.devices <= 64 else 9 if topology.devices <= 2048 else 4
    columns, rows = -(-tallest // 8), min(tallest, 8)
    step, band = columns * side + side // 3, rows * side + side
    in_a_band = max(780 // step, 1)

    def corners(device: Device) -> Corners:
        node = topology.node_of[device]
        (below, beside), (right, down) = divmod(node, in_a_band), divmod(device - int(topology.members[node, 0]), rows)
        return beside * step + right * side, below * band + down * side, side, side

    shapes = _painted(topology, ((device, corners(device)) for device in range(topology.devices)))
    width, height = min(nodes, in_a_band) * step, -(-nodes // in_a_band) * band - side
    return picture("the devices of each node", width, height, *shapes)
