"""The first pass, from the results to the inputs: decides which parts of each value are computed."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace

from daskmap.program.box import Box, shape_of, volume, whole
from daskmap.program.values import Source
from daskmap.transforms.pushdown.estimates import Estimate, copy_cost, fraction_of
from daskmap.transforms.pushdown.graph import Node, Selection, adds_empty_axes
from daskmap.transforms.pushdown.grouping import group_boxes
from daskmap.transforms.pushdown.rules import Rule
from daskmap.transforms.pushdown.wrapping import unwrap

Parts = dict[Node, dict[Box, Box]]
"""For each node that is needed, the part that serves each box that is wanted of it."""

_MAX_EXTRA_STEPS = 512
"""The steps that a program may gain by computing values in several parts."""


class PartChooser:
    """Gathers the boxes that are wanted of each node, and asks its operands for what the chosen parts read."""

    def __init__(self, nodes: Sequence[Node], rules: dict[Node, Rule], results: Sequence[Selection]) -> None:
        self._nodes = nodes
        self._rules = rules
        self._results = results
        self._estimates = self._estimate()
        self._wanted: dict[Node, dict[Box, None]] = defaultdict(dict)
        self._spare_steps = _MAX_EXTRA_STEPS

    def choose(self) -> Parts:
        parts = {}
        self._ask_for(self._results)
        for node in reversed(self._nodes):
            if node in self._wanted:
                parts[node] = self._choose_parts(node, self._wanted[node])
                distinct = dict.fromkeys(parts[node].values())
                self._spare_steps -= len(distinct) - 1
                for part in distinct:
                    self._ask_for(self._reads(node, part))
        return parts

    def _estimate(self) -> dict[Node, Estimate]:
        needed_whole = {each.node for each in self._results if each.is_whole}
        for node in reversed(self._nodes):
            if not node.is_fixed and (node in needed_whole or node not in self._rules):
                needed_whole.add(node)
                needed_whole.update(each.node for each in node.operands if each.is_whole)
        estimates: dict[Node, Estimate] = {}
        for node in self._nodes:
            if node.is_fixed or node in needed_whole:
                estimates[node] = Estimate.of_whole(node.value)
                continue
            operands = []
            for operand in node.operands:
                estimate = estimates[operand.node]
                # An operand that is sliced already takes no further copy.
                operands.append(estimate if operand.is_whole else replace(estimate, copied_bytes=0))
            estimates[node] = Estimate.of(node.value, operands)
        return estimates

    def _ask_for(self, selections: Sequence[Selection]) -> None:
        for each in selections:
            if all(each.ranges) or each.is_whole:
                self._wanted[each.node][each.box] = None

    def _reads(self, node: Node, part: Box) -> Sequence[Selection]:
        """Return what a part of a node reads of other nodes."""
        if node.is_fixed or adds_empty_axes(node.value):
            return ()
        if part == whole(node.value.shape):
            return node.operands
        reads: list[Selection] = []
        for position, box in self._rules[node].reads(part).items():
            operand = node.operands[position]
            reads += map(operand.select, unwrap(box, shape_of(operand.ranges)))
        return reads

    def _choose_parts(self, node: Node, boxes: Collection[Box]) -> dict[Box, Box]:
        everything = whole(node.value.shape)
        if node in self._rules and everything not in boxes:
            estimate = self._estimates[node]
            overhead = estimate.part_overhead * volume(everything)
            most_parts = 1 + self._spare_steps // max(estimate.steps, 1)
            parts = group_boxes(boxes, self._rules[node], overhead, most_parts)
            if isinstance(node.value, Source) or self._pays(node, dict.fromkeys(parts.values())):
                return parts
        return dict.fromkeys(boxes, everything)

    def _pays(self, node: Node, parts: Collection[Box]) -> bool:
        """Return whether computing these parts costs no more than slicing them from the whole value."""
        value = node.value
        own_work = self._estimates[node].own_work
        worked_fraction = fraction_of(value, sum(map(self._rules[node].size, parts)))
        reads = [read for part in parts for read in self._reads(node, part)]
        cost_of_parts = worked_fraction * own_work + self._cost_of(reads)
        copied_bytes = fraction_of(value, sum(map(volume, parts))) * value.nbytes
        cost_of_whole = own_work + self._cost_of(node.operands) + copy_cost(copied_bytes)
        return cost_of_parts <= cost_of_whole

    def _cost_of(self, reads: Sequence[Selection]) -> float:
        costs = []
        for node, ranges in dict.fromkeys(reads):
            costs.append(self._estimates[node].cost(fraction_of(node.value, volume(ranges))))
        return sum(costs)
