"""The mapper's optimum is the true one, and its claims about it hold."""

import itertools
import math
import os
import signal
import threading

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from plans import schedule_of
from scipy import optimize, sparse

import daskmap as dm
from benchmarks.regimes import NO_OVERLAP
from daskmap.mapping.cost.model import CostModel
from daskmap.mapping.schedule import StepMapping
from daskmap.mapping.solve import smt
from daskmap.mapping.solve.bounds import relax
from daskmap.mapping.solve.effort import Effort
from daskmap.mapping.solve.elimination import eliminate
from daskmap.mapping.solve.problem import Problem, Term
from daskmap.mapping.solve.ranking import build_spaces
from daskmap.mapping.solve.search import make_problem
from daskmap.mapping.solve.tightening import bound_by_small_tables, bound_with_ample_memory
from daskmap.mapping.solve.windows import fix_others, improve_in_windows
from daskmap.mapping.space.candidates import list_candidates, with_even_scatter, with_reuses
from daskmap.mapping.space.grids import Grids
from daskmap.mapping.space.orders import index_orders
from daskmap.mapping.space.rounds import with_rounds
from daskmap.program.program import Use

pytestmark = pytest.mark.usefixtures("whole_tensors")
"""Brute force knows the candidates of the traced steps, and no chains."""


def least_cost_by_brute_force(problem):
    """Return the least cost of all the assignments that fit, from the full grid of them."""

    def broadcast(term):
        shape = [size if variable in term.scope else 1 for variable, size in enumerate(problem.sizes)]
        return term.table.reshape(shape)

    cost = sum(map(broadcast, problem.costs))
    for moment in range(len(problem.sizes)):
        load = sum(broadcast(term) for term in problem.loads if moment in term.during)
        cost = np.where(load <= problem.capacity, cost, np.inf)
    return cost.min()


def least_cost_by_milp(problem):
    """Return the same from SciPy's MILP solver. Each entry of each table has an unknown, which is 1 if it is taken."""
    unknowns = {}
    count = 0
    for scope in dict.fromkeys(term.scope for term in problem.costs + problem.loads):
        shape = [problem.sizes[variable] for variable in scope]
        unknowns[scope] = count + np.arange(math.prod(shape)).reshape(shape)
        count += math.prod(shape)

    def coefficients(terms):
        row = np.zeros(count)
        for term in terms:
            row[unknowns[term.scope]] += term.table
        return row

    loads = []
    for moment in range(len(problem.sizes)):
        load = coefficients(term for term in problem.loads if moment in term.during)
        loads.append(load / problem.capacity)
    cost = coefficients(problem.costs)
    is_allowed = np.isfinite(cost)
    scale = 1e4 / np.median(cost[is_allowed & (cost > 0)])
    of_single_variables = (Term((variable,), np.ones(size)) for variable, size in enumerate(problem.sizes))
    answer = optimize.milp(
        np.where(is_allowed, cost * scale, 0),
        integrality=coefficients(of_single_variables),
        bounds=optimize.Bounds(0, is_allowed * 1.0),
        constraints=[consistency_constraint(unknowns, count), optimize.LinearConstraint(np.array(loads), ub=1)],
        options={"mip_rel_gap": 1e-8},
    )
    return answer.fun / scale if answer.success else math.inf


def consistency_constraint(unknowns, count):
    """Make each variable take one value, and each pair's table the entry in the row and column of those values."""
    equations = []  # Each has a coefficient for some of the unknowns, and a right-hand side.
    for scope, table in unknowns.items():
        if len(scope) == 1:
            equations.append((dict.fromkeys(table, 1), 1))
            continue
        for variable, lines in zip(scope, (table, table.T), strict=True):
            for value, line in zip(unknowns[variable,], lines, strict=True):
                equations.append((dict.fromkeys(line, 1) | {value: -1}, 0))
    matrix = sparse.dok_array((len(equations), count))
    for row, (coefficients, _) in enumerate(equations):
        for column, coefficient in coefficients.items():
            matrix[row, column] = coefficient
    totals = [total for _, total in equations]
    return optimize.LinearConstraint(matrix.tocsr(), totals, totals)


@st.composite
def problems(draw):
    """Draw problems with cycles, forbidden pairs and a capacity that binds, which bounds alone do not settle."""
    rng = np.random.default_rng(draw(st.integers(0, 10**6)))
    sizes = tuple(rng.integers(1, 6, rng.integers(2, 7)).tolist())
    variables = range(len(sizes))
    scopes = [(variable,) for variable in variables]
    scopes += [pair for pair in itertools.combinations(variables, 2) if rng.random() < 0.6]
    costs = []
    loads = []
    for scope in scopes:
        shape = [sizes[variable] for variable in scope]
        is_forbidden = rng.random(shape) < (0.1 if len(scope) == 2 else 0)
        costs.append(Term(scope, np.where(is_forbidden, np.inf, rng.random(shape))))
        first = int(rng.integers(len(sizes)))
        table = rng.integers(0, 10**10, shape) * 1.0
        last = rng.integers(first, len(sizes))
        loads.append(Term(scope, table, during=range(first, last + 1)))
    typical_load = Problem(sizes, costs, loads, math.inf).usage([0] * len(sizes)).max()
    return Problem(sizes, costs, loads, capacity=max(typical_load * rng.uniform(0.6, 1.2), 1))


@pytest.mark.slow
@settings(max_examples=120)
@given(problems())
def test_bounds_hold_and_z3_finds_the_optimum(problem):
    least = least_cost_by_brute_force(problem)
    relaxation = relax(problem)
    assert relaxation.bound <= least * (1 + 1e-9)
    for variable, lower_bounds in enumerate(relaxation.lower_bounds):
        for value, lower_bound in enumerate(lower_bounds):
            values = [range(size) for size in problem.sizes]
            values[variable] = [value]
            assert lower_bound <= least_cost_by_brute_force(problem.restrict(values)) * (1 + 1e-9)
    verdict = smt.minimise(problem, relaxation.reparametrised, limit=math.inf, rlimit=10**7)
    assert verdict.is_proven
    found = math.inf if verdict.best is None else problem.cost(verdict.best)
    assert found == pytest.approx(least, rel=1e-5)


@settings(max_examples=60)
@given(problems())
def test_elimination_finds_the_optimum_without_a_capacity(problem):
    unlimited = Problem(problem.sizes, problem.costs, loads=[], capacity=math.inf)
    found = unlimited.cost(eliminate(unlimited, most_entries=math.inf))
    assert found == pytest.approx(least_cost_by_brute_force(unlimited))


def assignments_that_fit(problem):
    every = itertools.product(*map(range, problem.sizes))
    return (each for each in every if problem.fits(each) and math.isfinite(problem.cost(each)))


@settings(max_examples=40)
@given(problems())
def test_a_window_gives_the_best_values_beside_those_of_the_other_variables(problem):
    start = next(assignments_that_fit(problem), None)
    assume(start)
    window = range(len(start))[::2]
    values = [range(size) if variable in window else [start[variable]] for variable, size in enumerate(problem.sizes)]
    part = fix_others(problem, start, window)
    best = min(assignments_that_fit(part), key=part.cost)
    whole = list(start)
    whole[::2] = best
    assert problem.fits(whole)
    assert problem.cost(whole) == pytest.approx(least_cost_by_brute_force(problem.restrict(values)))
    found = improve_in_windows(problem, start, most_windows=2)
    assert problem.fits(found)
    assert problem.cost(found) <= problem.cost(start)


def test_z3_has_a_distant_step_give_way_where_no_single_change_gains():
    """The last of 20 steps gains 10 by taking memory that the first holds throughout, and gives up for 1."""
    sizes = (2, *[1] * 18, 2)
    costs = [Term((variable,), np.ones(1)) for variable in range(1, 19)]
    costs += [Term((0,), np.array([1.0, 2.0])), Term((19,), np.array([11.0, 1.0]))]
    loads = [Term((0,), np.array([6.0, 2.0]), range(20)), Term((19,), np.array([1.0, 7.0]), range(19, 20))]
    problem = Problem(sizes, costs, loads, capacity=10)
    start = (0,) * 20
    assert problem.descend(start) == start
    assert improve_in_windows(problem, start, most_windows=1) == (1, *[0] * 18, 1)


def test_an_overflow_is_mended_where_that_costs_least():
    costs = [Term((0,), np.array([1.0, 1000.0])), Term((1,), np.array([1.0, 1.1])), Term((2,), np.array([1.0, 1.1]))]
    loads = [Term((variable,), np.array([size, 0.0]), range(3)) for variable, size in enumerate([4.0, 2.0, 2.0])]
    assert Problem((2, 2, 2), costs, loads, capacity=4).descend((0, 0, 0)) == (0, 1, 1)


@st.composite
def products(draw, steps):
    """Draw products, sums and transposes of skewed matrices, some of which are used several times."""
    extents = st.sampled_from([96, 250, 512, 1001, 4096])
    pool = [dm.symbol((draw(extents), draw(extents)))]
    for _ in range(draw(steps)):
        left = pool[-1].T if draw(st.booleans()) else pool[-1]
        conforming = [x for each in pool for x in (each, each.T) if x.shape[0] == left.shape[1]]
        fresh = dm.symbol((left.shape[1], draw(extents)))
        right = draw(st.sampled_from([fresh, fresh, *conforming]))
        is_sum = left.shape == right.T.shape and draw(st.booleans())
        pool += [right, left + right.T if is_sum else left @ right]
    return pool[-1]


def every_mapping(program, topology):
    """List the mappings of each step by plain loops, apart from the mapper's own enumeration."""

    def factorings(rank, most):
        every = itertools.product(range(1, most + 1), repeat=rank)
        return [factors for factors in every if math.prod(factors) <= most]

    spaces = []
    for number, (step, order) in enumerate(zip(program.steps, index_orders(program), strict=True)):
        rank = len(step.op.indices)
        node_grids = factorings(rank, len(topology.node_sizes))
        device_grids = factorings(rank, topology.node_sizes[0])
        can_reuse = [Use(number, read) in program.reuse_sources for read in range(len(step.inputs))]
        reuse_patterns = itertools.product(*({False, can} for can in can_reuse))
        choices = itertools.product(reuse_patterns, node_grids, device_grids, (False, True))
        mappings = [
            StepMapping(nodes, devices, (1,) * rank, order, packed=False, even=even, reuses=reuses)
            for reuses, nodes, devices, even in choices
        ]
        spaces.append(Grids.concatenate(*(Grids.of(step.op, mapping) for mapping in mappings)))
    return spaces


def every_candidate_with_rounds(model):
    """List all the candidates that the mapper has for each step when it spreads and memory is short."""
    program = model.program
    spaces = []
    for number, (step, order) in enumerate(zip(program.steps, index_orders(program), strict=True)):
        lifetimes = (0,) * len(order)
        grids = list_candidates(step.op, order, lifetimes, model.topology, most_devices=None).grids
        grids = with_even_scatter(grids, model.shardings(number))
        grids = with_rounds(grids, program, step)
        reusable = [read for read in range(len(step.inputs)) if Use(number, read) in program.reuse_sources]
        spaces.append(with_reuses(grids, reusable))
    return spaces


def machine_of(shape, task_seconds):
    return dm.Machine(
        *shape,
        flop_rate=1e11,
        inter_node_bandwidth=1e9,
        intra_node_bandwidth=1e10,
        task_seconds=task_seconds,
        latency=0,
        dispatch_seconds=task_seconds,
        **NO_OVERLAP,
    )


def model_of(plan):
    return CostModel(plan._compiled.program, schedule_of(plan).topology, to_client=False)


@settings(max_examples=25)
@given(products(st.integers(1, 3)), st.sampled_from([(2, 2), (3, 1), (1, 4), (3, 2)]), st.sampled_from([0, 1e-4]))
def test_the_optimum_equals_brute_force(tensor, shape, task_seconds):
    plan = dm.plan(tensor, machine=machine_of(shape, task_seconds))
    model = model_of(plan)
    problem = make_problem(model, every_mapping(model.program, model.topology), math.inf, exact=True)
    assert plan.seconds == pytest.approx(least_cost_by_brute_force(problem), rel=1e-5)
    assert plan.optimal


@pytest.mark.slow
@settings(max_examples=10)
@given(products(st.integers(2, 3)), st.sampled_from([(4, 2), (3, 4)]), st.integers(0, 1000))
def test_a_plan_costs_the_same_in_a_table_as_alone(tensor, shape, seed):
    model = model_of(dm.plan(tensor, machine=machine_of(shape, 1e-5), spread=True, effort=0.01))
    rng = np.random.default_rng(seed)
    every = every_candidate_with_rounds(model)
    grids = [each.take(rng.choice(np.flatnonzero(~each.reuses.any(axis=0)), 12)) for each in every]
    problem = make_problem(model, grids, memory=1e18, exact=True)
    for column in range(12):
        costs = model.evaluate([each.mapping(column) for each in grids])
        assignment = (column,) * len(grids)
        assert problem.cost(assignment) == pytest.approx(sum(cost.seconds for cost in costs))
        assert problem.usage(assignment) + model.base_bytes == pytest.approx([cost.peak_bytes for cost in costs], abs=1)


def check_optimum_under_a_binding_cap(tensor, shape, fraction, least_cost_of):
    """Plan within a fraction of the memory that the fastest plan takes, and compare with an independent optimum."""
    options = {"machine": machine_of(shape, task_seconds=1e-5), "spread": True}
    loose = dm.plan(tensor, **options)
    budget = int(loose.peak_bytes * fraction)
    model = model_of(loose)
    least = least_cost_of(make_problem(model, every_candidate_with_rounds(model), budget, exact=True))
    if math.isinf(least):
        with pytest.raises(dm.DoesNotFit):
            dm.plan(tensor, **options, memory=budget)
        return
    plan = dm.plan(tensor, **options, memory=budget)
    assert plan.peak_bytes <= budget
    assert plan.seconds == pytest.approx(least, rel=1e-5)
    assert plan.optimal


@pytest.mark.slow
@settings(max_examples=20)
@given(products(st.integers(1, 3)), st.sampled_from([(2, 2), (3, 1)]), st.floats(0.6, 0.98))
def test_the_optimum_under_a_binding_cap_equals_brute_force(tensor, shape, fraction):
    check_optimum_under_a_binding_cap(tensor, shape, fraction, least_cost_by_brute_force)


@pytest.mark.slow
@settings(max_examples=12)
@given(products(st.integers(2, 3)), st.floats(0.6, 0.98), st.sampled_from([1e-5, 1e-3, 1.0]))
def test_the_tightened_bounds_never_pass_the_optimum(tensor, fraction, scale):
    """A low effort leaves out candidates and tables."""
    loose = dm.plan(tensor, machine=machine_of((3, 1), task_seconds=1e-5), spread=True)
    budget = int(loose.peak_bytes * fraction)
    model = model_of(loose)
    least = least_cost_by_brute_force(make_problem(model, every_candidate_with_rounds(model), budget, exact=True))
    assume(math.isfinite(least))
    effort = Effort(scale, len(model.program.steps), model.pair_count)
    ample_spaces = build_spaces(model, True, math.inf, {}, effort)
    spaces = build_spaces(model, True, budget, {}, effort)
    assert 0 < bound_with_ample_memory(model, ample_spaces, effort, 2 * least) <= least * (1 + 1e-5)
    assert 0 < bound_by_small_tables(model, spaces, budget, effort, 2 * least) <= least * (1 + 1e-5)


@pytest.mark.release
@pytest.mark.timeout(900)
@settings(max_examples=7)
@given(products(st.integers(4, 7)), st.sampled_from([(2, 2), (4, 1)]), st.floats(0.75, 0.98))
def test_the_optimum_of_longer_programs_under_a_binding_cap_equals_milp(tensor, shape, fraction):
    check_optimum_under_a_binding_cap(tensor, shape, fraction, least_cost_by_milp)


def test_ctrl_c_stops_the_solver(monkeypatch):
    """Z3 takes the signal itself, so here it arrives while Z3 works on a problem that it cannot finish."""
    import z3

    def add_pigeonhole_problem(solver, text):
        holes = range(14)
        pigeons = [[z3.Bool(f"pigeon{n}_{hole}", solver.ctx) for hole in holes] for n in range(len(holes) + 1)]
        solver.add(*(z3.Or(pigeon) for pigeon in pigeons))
        for one, other in itertools.combinations(pigeons, 2):
            solver.add(*(z3.Not(z3.And(one[hole], other[hole])) for hole in holes))
        threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()

    monkeypatch.setattr(z3.Solver, "from_string", add_pigeonhole_problem)
    problem = Problem((2,), [Term((0,), np.array([1.0, 2.0]))], loads=[], capacity=np.inf)
    with pytest.raises(KeyboardInterrupt):
        smt.minimise(problem, problem.costs, limit=5.0, rlimit=10**9)


def test_a_vast_effort_does_not_wrap_around():
    assert Effort(4295, steps=3, pairs=2).rlimit == 2**32 - 1
