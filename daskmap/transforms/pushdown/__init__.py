"""Moves slices from results towards inputs, so that a program computes and reads only what is asked of it.

It rewrites the expression graph, in two passes. The first goes from the results to the inputs. It gathers the boxes
that are wanted of each value, chooses the *parts* of the value to compute, and asks the operands for what those read.
The second goes the other way, and builds each part from slices of its operands' parts.

Near slices of one value, as in `y[1:] - y[:-1]`, are cut from their bounding box. A program that does not fit once its
slices have moved is planned as it was written. A persisted tensor, a symbol and a dask.array that is an argument of
`jit` are sliced by a step. Other inputs are cropped, and a plan counts a crop as if the file's chunks ended at its
edges, although a run decodes them whole.
"""

from collections.abc import Container, Sequence
from enum import Enum

from daskmap.program.values import (
    AlgorithmAlternatives,
    Excerpt,
    Loop,
    LoopResult,
    OpResult,
    PathAlternatives,
    Source,
    Value,
)
from daskmap.transforms.pushdown.factors import factor_rule_for
from daskmap.transforms.pushdown.graph import Graph, Node, Selection, is_slice
from daskmap.transforms.pushdown.lanes import lane_rule_for
from daskmap.transforms.pushdown.parts import PartChooser
from daskmap.transforms.pushdown.rebuilding import Rebuilder
from daskmap.transforms.pushdown.rules import Rule, rule_for


class Pushdown(Enum):
    """How far slices move."""

    INTO_SOURCES = "into sources"
    TO_SOURCES = "to sources"
    """They stop at the inputs, as they do at symbols."""
    OFF = "off"


def push_slices(
    roots: Sequence[Value], assumed: Sequence[Value], resident: Container[Source], depth: Pushdown
) -> list[Value]:
    """Return values that equal the roots, with their slices pushed down.

    The `assumed` values and the `resident` sources stay as they are. Assumed values that only the original roots need
    are returned after the others, since the caller asks where a plan lays them out.
    """

    def may_crop(source: Source) -> bool:
        return depth is Pushdown.INTO_SOURCES and source.can_crop and source not in resident

    if depth is Pushdown.OFF or all(isinstance(each, Source) and not may_crop(each) for each in _sliced_values(roots)):
        return list(roots)
    graph = Graph(assumed)
    results = [graph.add(root) for root in roots]
    rules = {}
    for node in graph.nodes:
        stays_whole = node.is_fixed or (isinstance(node.value, Source) and not may_crop(node.value))
        if not stays_whole and (rule := _any_rule_for(node.value)):
            rules[node] = rule
    parts = PartChooser(graph.nodes, rules, results).choose()
    rebuilder = Rebuilder(rules, parts)
    for node in graph.nodes:
        rebuilder.build(node)
    used = _nodes_behind(results, graph.nodes)
    unneeded = [value for value in assumed if (node := graph.add(value).node) in used and node not in parts]
    return [*map(rebuilder.value_of, results), *unneeded]


def _any_rule_for(value: Value) -> Rule | None:
    return rule_for(value) or lane_rule_for(value) or factor_rule_for(value, _push_within)


def _push_within(root: Value, fixed: Sequence[Value]) -> Value:
    return push_slices([root], fixed, resident=(), depth=Pushdown.TO_SOURCES)[0]


def _sliced_values(roots: Sequence[Value]) -> list[Value]:
    """Return the operand of each slice. This is all that a program without slices pays for."""
    sliced: list[Value] = []
    seen: set[Value | Loop] = set()
    stack: list[Value | Loop] = list(roots)
    while stack:
        item = stack.pop()
        if item in seen:
            continue
        seen.add(item)
        if isinstance(item, OpResult):
            stack += item.inputs
            if is_slice(item):
                sliced += item.inputs
        elif isinstance(item, PathAlternatives):
            stack.append(item.default)
        elif isinstance(item, AlgorithmAlternatives):
            stack += (view.value for view in item.operands)
        elif isinstance(item, Excerpt):
            stack.append(item.cropped)
        elif isinstance(item, LoopResult):
            stack.append(item.loop)
        elif isinstance(item, Loop):
            stack += item.inputs
    return sliced


def _nodes_behind(results: Sequence[Selection], nodes: Sequence[Node]) -> set[Node]:
    """Return the nodes that the results depend on before any slice has moved."""
    used = {each.node for each in results}
    for node in reversed(nodes):
        if node in used and not node.is_fixed:
            used.update(each.node for each in node.operands)
    return used
