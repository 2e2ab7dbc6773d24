"""Lower bounds for the candidates that are in no table, from two coarser problems.

One is to choose node factors alone. Traffic between nodes does not depend on how a node's share is cut among its
devices, so that problem is small even where a step has thousands of candidates. The other has one stand-in for
all that a step's shortlist leaves out.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from daskmap.mapping.cost.model import CostModel
from daskmap.mapping.solve.bounds import relax
from daskmap.mapping.solve.problem import PROHIBITIVE, Problem, Term, merge_terms
from daskmap.mapping.solve.ranking import Space
from daskmap.mapping.space.grids import Floats, Grids, distinct_columns
from daskmap.program.items import Ints

_STAND_IN_SUBGRADIENT_STEPS = 6


class _NodeClasses(NamedTuple):
    """A step's candidates, classed by their node grids. A last class has all those whose node grid is not listed."""

    grids: Grids
    """The node grid of each class but the last."""
    class_of: Ints
    """The class of each entry of `Space.all_least_seconds`."""
    least_seconds: Floats
    """The least seconds of any candidate in each class."""


def node_level_bounds(
    model: CostModel, spaces: Sequence[Space], width: int, known_seconds: float
) -> tuple[list[Floats], list[Floats]]:
    """Return, for each entry of each step's `Space.all_least_seconds`, the least seconds of a plan that takes it.

    Each step's node grids past the first `width` are taken to suit any neighbour. That keeps the bounds true but
    flatters those grids. So a second list, for ranking, has the bounds as if they were not there.
    """
    distinct = {id(space): space for space in spaces}
    by_space = {key: _classify(space, width) for key, space in distinct.items()}
    classes = [by_space[id(space)] for space in spaces]
    node_grids = [each.grids for each in classes]
    prohibitive = PROHIBITIVE * sum(float(space.least_seconds.max()) for space in spaces)
    finite_seconds = [np.minimum(each.least_seconds, prohibitive) for each in classes]
    pair_terms = [
        Term(scope, np.pad(table, (0, 1)))
        for step in range(len(spaces))
        for scope, table in model.node_extra_seconds(step, node_grids)
    ]

    def bound_candidates(class_seconds: list[Floats]) -> list[Floats]:
        step_terms = [Term((step,), table) for step, table in enumerate(class_seconds)]
        sizes = tuple(map(len, class_seconds))
        problem = Problem(sizes, merge_terms(step_terms + pair_terms), loads=[], capacity=math.inf)
        bounds: list[Floats] = []
        for step, class_bounds in enumerate(relax(problem, known_seconds).lower_bounds):
            rest_of_plan_seconds = (class_bounds - finite_seconds[step])[classes[step].class_of]
            bounds.append(rest_of_plan_seconds + spaces[step].all_least_seconds)
        return bounds

    true_bounds = bound_candidates(finite_seconds)
    if all(math.isinf(each.least_seconds[-1]) for each in classes):
        return true_bounds, true_bounds
    without_last = [np.append(each.least_seconds[:-1], prohibitive) for each in classes]
    return true_bounds, bound_candidates(without_last)


def _classify(space: Space, width: int) -> _NodeClasses:
    """Give each of the first `width` distinct node grids a class."""
    grids = space.grids
    first, which = distinct_columns(np.vstack([grids.nodes, grids.reuses, grids.even]))
    last_class = min(len(first), width)
    class_of = np.append(np.minimum(which, last_class), last_class)
    least_seconds = np.full(last_class + 1, np.inf)
    np.minimum.at(least_seconds, class_of, space.all_least_seconds)
    listed = grids.take(first[:last_class])
    node_grids = replace(listed, devices=np.ones_like(listed.nodes), rounds=np.ones_like(listed.nodes))
    return _NodeClasses(node_grids, class_of, least_seconds)


def stand_in_bounds(
    model: CostModel,
    problem: Problem,
    grids: Sequence[Grids],
    unlisted_seconds: Floats,
    known_seconds: float,
    multipliers: Floats | None,
) -> Floats:
    """Return, for each step, the least seconds of a plan in which it takes a mapping that is not among its `grids`.

    `problem` has the tables of those grids, and `unlisted_seconds` the least that each step takes outside them.
    """
    if np.isinf(unlisted_seconds).all():
        return unlisted_seconds
    # Each variable gets one more value, the stand-in.
    tables = {term.scope: np.pad(term.table, (0, 1)) for term in problem.costs}
    for step, listed in enumerate(grids):
        tables[step,][-1] = min(unlisted_seconds[step], PROHIBITIVE * problem.most_cost)
        # A stand-in's own seconds include its gathers; those from a stand-in still cost what any layout would.
        for scope, seconds in model.least_gather_seconds(step, listed):
            if scope in tables:
                tables[scope][-1, :-1] += seconds
    sizes = tuple(size + 1 for size in problem.sizes)
    costs = [Term(scope, table) for scope, table in tables.items()]
    loads = [_with_stand_ins(load, unlisted_seconds) for load in problem.loads]
    padded = Problem(sizes, costs, loads, problem.capacity)
    relaxation = relax(padded, known_seconds, _STAND_IN_SUBGRADIENT_STEPS, multipliers)
    bounds = [of_step[-1] for of_step in relaxation.lower_bounds]
    return np.where(np.isinf(unlisted_seconds), np.inf, bounds)


def _with_stand_ins(load: Term, unlisted_seconds: Floats) -> Term:
    """Return a load in which each stand-in takes the least possible, unless it stands for nothing."""
    # One that stands for nothing repeats a listed value, so that it seems to leave no room that those do not.
    table = np.pad(load.table, (0, 1), mode="edge")
    for axis, step in enumerate(load.scope):
        if math.isfinite(unlisted_seconds[step]):
            np.moveaxis(table, axis, 0)[-1] = load.least
    return replace(load, table=table)
