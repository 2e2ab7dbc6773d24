"""The mapper's optimum is the true one, and its claims about it hold."""

import itertools
import math
import os
import signal
import threading

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from plans import schedule_of
from scipy import optimize, sparse

import daskmap as dm
from daskmap.mapping.cost.model import CostModel
from daskmap.mapping.schedule import StepMapping
from daskmap.mapping.solve import smt
from daskmap.mapping.solve.bounds import relax
from daskmap.mapping.solve.effort import Effort
from daskmap.mapping.solve.elimination import eliminate
from daskmap.mapping.solve.problem import Problem, Term
from daskmap.mapping.solve.search import tabulate
from daskmap.mapping.space.candidates import candidates, with_even_scatter, with_reuses
from daskmap.mapping.space.grids import Grids
from daskmap.mapping.space.orders import index_orders
from daskmap.mapping.space.rounds import with_rounds
from daskmap.program.program import Use


def brute_force(problem):
    """The least cost of all choices that fit, from the full grid of them."""

    def spread(term):
        return term.table.reshape([size if n in term.scope else 1 for n, size in enumerate(problem.sizes)])

    cost = sum(map(spread, problem.costs))
    for moment in range(len(problem.sizes)):
        load = sum(spread(term) for term in problem.loads if moment in term.during)
        cost = np.where(load <= problem.capacity, cost, np.inf)
    return cost.min()


def by_milp(problem):
    """The same from SciPy: a variable for each entry of each table, tied to those for its row and column."""
    scopes = dict.fromkeys(term.scope for term in problem.costs + problem.loads)
    sizes = [math.prod(problem.sizes[n] for n in scope) for scope in scopes]
    first = dict(zip(scopes, np.cumsum([0, *sizes]), strict=False))

    def row(terms):
        values = np.zeros(sum(sizes))
        for term in terms:
            values[first[term.scope] : first[term.scope] + term.table.size] += term.table.ravel()
        return values

    def columns(scope):
        shape = [problem.sizes[n] for n in scope]
        return first[scope] + np.arange(math.prod(shape)).reshape(shape)

    ties, totals = [], []
    for scope in scopes:
        if len(scope) == 1:
            ties, totals = [*ties, dict.fromkeys(columns(scope), 1)], [*totals, 1]
            continue
        for variable, lines in zip(scope, (columns(scope), columns(scope).T), strict=True):
            ties += [dict.fromkeys(line, 1) | {own: -1} for own, line in zip(columns((variable,)), lines, strict=True)]
            totals += [0] * len(lines)
    entries = [(value, r, c) for r, tie in enumerate(ties) for c, value in tie.items()]
    values, *where = zip(*entries, strict=True)
    loads = [
        row(t for t in problem.loads if moment in t.during) / problem.capacity for moment in range(len(problem.sizes))
    ]
    cost = row(problem.costs)
    scale = 1e4 / np.median(cost[np.isfinite(cost) & (cost > 0)])
    answer = optimize.milp(
        np.where(np.isfinite(cost), cost * scale, 0),
        integrality=row(Term((n,), np.ones(size)) for n, size in enumerate(problem.sizes)),
        bounds=optimize.Bounds(0, np.isfinite(cost) * 1.0),
        constraints=[
            optimize.LinearConstraint(sparse.csr_array((values, where), (len(ties), sum(sizes))), totals, totals),
            optimize.LinearConstraint(np.array(loads), ub=1),
        ],
        options={"mip_rel_gap": 1e-8},
    )
    return answer.fun / scale if answer.success else math.inf


@st.composite
def problems(draw):
    """With cycles, forbidden pairs and a capacity that binds, so that bounds alone do not settle them."""
    rng = np.random.default_rng(draw(st.integers(0, 10**6)))
    sizes = tuple(rng.integers(1, 6, rng.integers(2, 7)).tolist())
    scopes = [(n,) for n in range(len(sizes))]
    scopes += [pair for pair in itertools.combinations(range(len(sizes)), 2) if rng.random() < 0.6]
    costs, loads = [], []
    for scope in scopes:
        shape = [sizes[n] for n in scope]
        costs.append(Term(scope, np.where(rng.random(shape) < 0.1 * (len(scope) - 1), np.inf, rng.random(shape))))
        start = int(rng.integers(len(sizes)))
        table = rng.integers(0, 10**10, shape) * 1.0
        loads.append(Term(scope, table, range(start, rng.integers(start, len(sizes)) + 1)))
    typical = Problem(sizes, costs, loads, math.inf).usage([0] * len(sizes)).max()
    return Problem(sizes, costs, loads, max(typical * rng.uniform(0.6, 1.2), 1))


@settings(max_examples=120)
@given(problems())
def test_bounds_hold_and_z3_finds_the_optimum(problem):
    least, relaxed = brute_force(problem), relax(problem)
    assert relaxed.bound <= least * (1 + 1e-9)
    for variable, floors in enumerate(relaxed.floors):
        for value, floor in enumerate(floors):
            only = [[value] if n == variable else range(size) for n, size in enumerate(problem.sizes)]
            assert floor <= brute_force(problem.restricted(only)) * (1 + 1e-9)
    verdict = smt.cheapest(problem, relaxed.shifted, math.inf, 10**7)
    assert verdict.proven
    assert (math.inf if verdict.best is None else problem.cost(verdict.best)) == pytest.approx(least, rel=1e-5)


@settings(max_examples=60)
@given(problems())
def test_elimination_finds_the_optimum_without_a_capacity(problem):
    loose = Problem(problem.sizes, problem.costs, [], math.inf)
    assert loose.cost(eliminate(loose, math.inf)) == pytest.approx(brute_force(loose))


@st.composite
def products(draw, steps):
    """Products, sums and transposes of skewed matrices, some of them used several times."""
    extents = st.sampled_from([96, 250, 512, 1001, 4096])
    pool = [dm.symbol((draw(extents), draw(extents)))]
    for _ in range(draw(steps)):
        left = pool[-1].T if draw(st.booleans()) else pool[-1]
        fits = [x for each in pool for x in (each, each.T) if x.shape[0] == left.shape[1]]
        fresh = dm.symbol((left.shape[1], draw(extents)))
        right = draw(st.sampled_from([fresh, fresh, *fits]))
        pool += [right, left + right.T if left.shape == right.T.shape and draw(st.booleans()) else left @ right]
    return pool[-1]


def every_mapping(program, topology):
    """Listed by plain loops, apart from the mapper's own enumeration."""
    spaces = []
    for number, (step, order) in enumerate(zip(program.steps, index_orders(program), strict=True)):
        rank = len(step.op.indices)
        nodes, devices = (
            [factors for factors in itertools.product(range(1, most + 1), repeat=rank) if math.prod(factors) <= most]
            for most in (len(topology.node_sizes), topology.node_sizes[0])
        )
        reuses = itertools.product(
            *({False, Use(number, read) in program.reuse_sources} for read in range(len(step.inputs)))
        )
        mappings = [
            StepMapping(n, d, (1,) * rank, order, False, even, r)
            for r, n, d, even in itertools.product(reuses, nodes, devices, (False, True))
        ]
        spaces.append(Grids.joined(*(Grids.of(step.op, mapping) for mapping in mappings)))
    return spaces


def machine_of(shape, task_seconds):
    return dm.Machine(
        *shape,
        flop_rate=1e11,
        inter_node_bandwidth=1e9,
        intra_node_bandwidth=1e10,
        task_seconds=task_seconds,
        latency=0,
    )


@settings(max_examples=25)
@given(products(st.integers(1, 3)), st.sampled_from([(2, 2), (3, 1), (1, 4), (3, 2)]), st.sampled_from([0, 1e-4]))
def test_the_optimum_equals_brute_force(tensor, shape, task_seconds):
    plan = dm.plan(tensor, machine=machine_of(shape, task_seconds))
    program, topology = plan._compiled.program, schedule_of(plan).topology
    model = CostModel(program, topology, to_client=False)
    problem = tabulate(model, every_mapping(program, topology), math.inf, exact=True)
    assert plan.seconds == pytest.approx(brute_force(problem), rel=1e-5)
    assert plan.optimal


def under_a_binding_cap(tensor, shape, share, oracle):
    machine = machine_of(shape, 1e-5)
    loose = dm.plan(tensor, machine=machine, spread=True)
    program, topology, budget = (loose._compiled.program, schedule_of(loose).topology, int(loose.peak_bytes * share))
    model, spaces = CostModel(program, topology, False), []
    for number, (step, order) in enumerate(zip(program.steps, index_orders(program), strict=True)):
        grids = candidates(step.op, order, (0,) * len(order), topology, most=None).grids
        lent = [read for read in range(len(step.inputs)) if Use(number, read) in program.reuse_sources]
        spaces.append(with_reuses(with_rounds(with_even_scatter(grids, model.shardings(number)), program, step), lent))
    least = oracle(tabulate(model, spaces, budget, exact=True))
    if math.isinf(least):
        with pytest.raises(dm.DoesNotFit):
            dm.plan(tensor, machine=machine, spread=True, memory=budget)
        return
    plan = dm.plan(tensor, machine=machine, spread=True, memory=budget)
    assert plan.peak_bytes <= budget
    assert plan.seconds == pytest.approx(least, rel=1e-5)
    assert plan.optimal


@settings(max_examples=20)
@given(products(st.integers(1, 3)), st.sampled_from([(2, 2), (3, 1)]), st.floats(0.6, 0.98))
def test_the_optimum_under_a_binding_cap_equals_brute_force(tensor, shape, share):
    under_a_binding_cap(tensor, shape, share, brute_force)


@pytest.mark.release
@settings(max_examples=4)
@given(products(st.integers(4, 5)), st.sampled_from([(2, 2), (4, 1)]), st.floats(0.75, 0.98))
def test_the_optimum_of_longer_programs_under_a_binding_cap_equals_milp(tensor, shape, share):
    under_a_binding_cap(tensor, shape, share, by_milp)


def test_ctrl_c_stops_the_solver(monkeypatch):
    """Z3 takes the signal itself, so here it arrives while Z3 works on a problem that it cannot finish."""
    import z3

    def pigeonhole(solver, text):
        holes = [[z3.Bool(f"pigeon{n}_{m}", solver.ctx) for m in range(14)] for n in range(15)]
        solver.add(*(z3.Or(each) for each in holes))
        solver.add(*(z3.Not(z3.And(a[m], b[m])) for a, b in itertools.combinations(holes, 2) for m in range(14)))
        threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()

    monkeypatch.setattr(z3.Solver, "from_string", pigeonhole)
    problem = Problem((2,), [Term((0,), np.array([1.0, 2.0]))], [], np.inf)
    with pytest.raises(KeyboardInterrupt):
        smt.cheapest(problem, problem.costs, 5.0, rlimit=10**9)


def test_a_vast_effort_does_not_wrap_around():
    assert Effort(4295, steps=3, pairs=2).rlimit == 2**32 - 1
