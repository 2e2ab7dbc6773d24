"""Draws tiles and devices, coloured by node and shaded by device."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable
from xml.etree.ElementTree import Element

from daskmap.formatting import format_shape
from daskmap.program.box import Shape
from daskmap.program.layout import Layout
from daskmap.report.html.markup import Rectangle, legend, note, picture, rectangles, tag
from daskmap.topology import Device, Topology

_HUES = (215, 28, 150, 340, 265, 50, 185, 0, 95, 300)
_MAX_SHADES = 8

# These are in pixels.
_FIGURE_SIDE = 140
_THINNEST_FIGURE = 24
_LARGEST_WITHOUT_GAP = 6
_MACHINE_WIDTH = 780

_DEVICES_IN_A_COLUMN = 8


def _local_rank(topology: Topology, device: Device) -> int:
    """Return the device's number within its node."""
    node = topology.node_of[device]
    return device - int(topology.devices_by_node[node, 0])


def _colour_of(topology: Topology, device: Device) -> str:
    """Return a colour of middling lightness, which stands out on white and on black."""
    node = topology.node_of[device]
    node_size = topology.node_sizes[node]
    shades = min(node_size, _MAX_SHADES)
    shade = _local_rank(topology, device) * shades // node_size
    lightness = 42 + 36 * (shade / max(shades - 1, 2))
    return f"hsl({_HUES[node % len(_HUES)]} 62% {lightness:.0f}%)"


def colour_key(topology: Topology) -> list[Element]:
    """Return the legend of the nodes' colours, and a note on their shades."""
    nodes = len(topology.node_sizes)
    entries = []
    for node in range(min(nodes, len(_HUES))):
        first_device = int(topology.devices_by_node[node, 0])
        entries.append((_colour_of(topology, first_device), f"node {node}"))
    explanation = "Within a node, later devices are lighter."
    if nodes > len(_HUES):
        explanation += f" Colours repeat every {len(_HUES)} nodes."
    return [legend(entries), note(explanation)]


def _paint(topology: Topology, areas: Iterable[tuple[Device, Rectangle]]) -> list[Element]:
    """Return the rectangles in the colours of their devices, with a gap between those that are large enough."""
    by_colour = defaultdict[str, list[Rectangle]](list)
    for device, (x, y, width, height) in areas:
        gap = 1 if min(width, height) > _LARGEST_WITHOUT_GAP else 0
        by_colour[_colour_of(topology, device)].append((x, y, width - gap, height - gap))
    return [rectangles(group, fill=colour) for colour, group in by_colour.items()]


def _split_axes(tile_counts: list[int]) -> tuple[list[int], list[int]]:
    """Return the axes that run down the picture, and those that run across it. Later axes nest within earlier ones."""
    axes = list(range(len(tile_counts)))
    if len(axes) <= 2:
        return axes[:-1], axes[-1:]
    cut_axes = [axis for axis in axes if tile_counts[axis] > 1]
    half = (len(cut_axes) + 1) // 2
    return cut_axes[:half], cut_axes[half:]


def _figure_size(shape: Shape) -> tuple[int, int]:
    """Return the height and the width. A matrix keeps its proportions, and a tensor of more axes is a square."""
    if len(shape) == 0:
        return _THINNEST_FIGURE, _THINNEST_FIGURE
    if len(shape) == 1:
        return _THINNEST_FIGURE, _FIGURE_SIDE
    if len(shape) > 2:
        return _FIGURE_SIDE, _FIGURE_SIDE
    height, width = (round(_FIGURE_SIDE * extent / max(shape)) for extent in shape)
    return max(height, _THINNEST_FIGURE), max(width, _THINNEST_FIGURE)


def _divide_side(layout: Layout, axes: list[int], side: float) -> dict[Shape, tuple[float, float]]:
    """Return the start and the length on one side of the picture, for each tile's position along these axes."""
    intervals: dict[Shape, tuple[float, float]] = {(): (0, side)}
    for axis in axes:
        cuts = layout.cuts[axis]
        extent = cuts[-1]
        intervals = {
            (*position, n): (start + length * low / extent, length * (high - low) / extent)
            for position, (start, length) in intervals.items()
            for n, (low, high) in enumerate(itertools.pairwise(cuts))
        }
    # Whole pixels will do if a tile has two of them on average.
    digits = 0 if len(intervals) <= side / 2 else 1
    rounded = {}
    for position, (start, length) in intervals.items():
        rounded_start = round(start, digits)
        rounded[position] = rounded_start, round(start + length, digits) - rounded_start
    return rounded


def tensor_figure(name: str, shape: Shape, layout: Layout, topology: Topology) -> Element:
    """Return a captioned picture of a tensor's tiles, each in the colour of its first holder."""
    tile_counts = [len(cuts) - 1 for cuts in layout.cuts]
    down, across = _split_axes(tile_counts)
    height, width = _figure_size(shape)
    rows = _divide_side(layout, down, height)
    columns = _divide_side(layout, across, width)

    areas = []
    positions = itertools.product(*map(range, tile_counts))
    for position, holders in zip(positions, layout.holders, strict=True):
        y, tile_height = rows[tuple(position[axis] for axis in down)]
        x, tile_width = columns[tuple(position[axis] for axis in across)]
        areas.append((holders[0], (x, y, tile_width, tile_height)))
    drawing = picture(f"the tiles of {name}", width, height, *_paint(topology, areas))

    grid = f"{format_shape(tile_counts)} tiles" if math.prod(tile_counts) > 1 else "1 tile"
    copies = max(map(len, layout.holders))
    if copies > 1:
        grid += f", in {copies} copies"
    return tag("div", tag("b", name), note(format_shape(shape)), note(grid), drawing, kind="figure")


def _square_side(devices: int) -> int:
    """Return the pixels along a device's square, which shrinks on a larger machine."""
    if devices <= 64:
        return 22
    return 9 if devices <= 2048 else 4


def machine_picture(topology: Topology) -> Element:
    """Return a picture with a square for each device and a column for each node, in as many bands as they take."""
    nodes = len(topology.node_sizes)
    largest_node = max(topology.node_sizes)
    side = _square_side(topology.devices)
    rows = min(largest_node, _DEVICES_IN_A_COLUMN)
    columns = -(-largest_node // _DEVICES_IN_A_COLUMN)
    node_width = columns * side + side // 3
    band_height = rows * side + side
    nodes_per_band = max(_MACHINE_WIDTH // node_width, 1)

    areas = []
    for device in range(topology.devices):
        band, place_in_band = divmod(topology.node_of[device], nodes_per_band)
        column, row = divmod(_local_rank(topology, device), rows)
        x = place_in_band * node_width + column * side
        y = band * band_height + row * side
        areas.append((device, (x, y, side, side)))
    bands = -(-nodes // nodes_per_band)
    width = min(nodes, nodes_per_band) * node_width
    height = bands * band_height - side
    return picture("the devices of each node", width, height, *_paint(topology, areas))
