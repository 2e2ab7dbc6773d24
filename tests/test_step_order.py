"""The order of steps and of the terms of sums, and Z3's choice of what streams."""

import itertools
import json
from random import Random

import numpy as np
import pytest
from arrays import assert_same, sample
from hypothesis import strategies as st
from places import Place, assert_as_planned
from plans import schedule_of
from programs import for_any, machines, programs

import daskmap as dm
from daskmap.mapping.order.choose import Order, choose_order
from daskmap.mapping.order.held import bytes_by_step
from daskmap.mapping.order.window import solve_around_peak
from daskmap.mapping.request import Request
from daskmap.transforms.reordering import can_reorder, find_sums, predecessors, reorder

MACHINE = dm.Machine(2, 2)
LEFTS = [sample((96, 4), seed=seed) for seed in range(8)]
RIGHT, U, V = sample((4, 96)), sample((96, 96), seed=1), sample((96, 96), seed=2)
MATRIX_BYTES = U.nbytes


def traced(*tensors):
    return dm.plan(*tensors, machine=dm.Machine(1, 1, "1 TiB"))._compiled.program


def two_passes(lefts, right, u, v):
    """Each term is read by both halves of the sum."""
    terms = [left @ right for left in lefts]
    first, *others = [term @ u for term in terms] + [v @ term for term in terms]
    return sum(others, first)


@pytest.mark.slow
def test_results_that_share_tensors_are_made_together(place):
    def statistics(lefts):
        products = [left @ RIGHT for left in lefts]
        return [each.sum(0) for each in products] + [each.max(1) for each in products]

    tensors = statistics([dm.asarray(left) for left in LEFTS])
    devices = schedule_of(dm.plan(*tensors, **place.options)).topology.devices
    place.check(tensors, statistics(LEFTS), memory=4 * MATRIX_BYTES // devices)


@pytest.mark.slow
def test_the_terms_of_a_sum_are_added_while_their_operands_are_held(place):
    total = two_passes([dm.asarray(left) for left in LEFTS], RIGHT, U, V)
    devices = schedule_of(dm.plan(total, **place.options)).topology.devices
    plan, run = place.run([total], memory=10 * MATRIX_BYTES // devices)
    assert_same(run.results[0], two_passes(LEFTS, RIGHT, U, V))
    program = plan._compiled.program
    assert bytes_by_step(program).max() >= 9 * MATRIX_BYTES
    assert bytes_by_step(plan._compiled.streamed_program).max() <= 5 * MATRIX_BYTES
    assert "reordered" in str(plan)


def test_with_ample_memory_the_order_stays():
    plan = dm.plan(two_passes([dm.asarray(left) for left in LEFTS], RIGHT, U, V), machine=MACHINE, spread=True)
    assert not schedule_of(plan).order


def test_only_sums_that_a_plan_would_round_anyway_may_change_order():
    a, b, c, d, e = (dm.symbol((8, 8)) for _ in range(5))
    kept = [a + b]
    for term in (c, d, e):
        kept.append(dm.roll(kept[-1], 1) + term)
    assert not find_sums(traced(kept[-1]))
    assert not find_sums(traced(a @ b - (a @ c - (a @ d - (a @ e - b @ c)))))
    assert len(find_sums(traced(a @ b - a @ c + 2 * (a @ d) - a @ e + b @ c))) == 1


@pytest.mark.slow
def test_a_saved_plan_keeps_its_order_and_refuses_an_impossible_one():
    total = two_passes([dm.asarray(left) for left in LEFTS], RIGHT, U, V)
    text = dm.plan(total, machine=MACHINE, spread=True, into="client", memory=4 * MATRIX_BYTES).to_json()
    plan = dm.Plan.from_json(text, total)
    run = plan.run()
    assert_as_planned(plan, run)
    assert_same(run.results[0], two_passes(LEFTS, RIGHT, U, V))
    fields = json.loads(text)
    fields["plan"]["schedule"]["order"].reverse()
    with pytest.raises(ValueError, match="cannot run in its order"):
        dm.Plan.from_json(json.dumps(fields), total)


def random_tree(random, depth):
    rows, columns = random.choice([10, 40, 90]), random.choice([10, 40, 90])

    def make(rows, columns, depth):
        if not depth:
            return dm.symbol((rows, columns))
        inner = random.choice([10, 40, 90])
        return make(rows, inner, depth - 1) @ make(inner, columns, depth - 1)

    return make(rows, columns, depth)


@pytest.mark.parametrize("seed", range(12))
def test_the_order_of_a_small_program_is_as_lean_as_brute_force_finds(seed):
    program = traced(random_tree(Random(seed), depth=3))
    orders = (order for order in itertools.permutations(range(6)) if can_reorder(program, (*order, 6)))
    least_bytes = min(bytes_by_step(reorder(program, (*order, 6))).max() for order in orders)
    chosen = choose_order(program, Request(dm.Machine(1, 1)._topology, memory=100), uses_z3=True)
    assert bytes_by_step(reorder(program, chosen.steps)).max() == least_bytes
    if least_bytes < bytes_by_step(program).max():
        by_z3 = solve_around_peak(program, least_bytes)
        assert bytes_by_step(reorder(program, by_z3)).max() == least_bytes
    assert solve_around_peak(program, least_bytes - 1) is None


@for_any(programs(), machines(), st.integers(0, 99), quick=25, slow=150)
def test_any_allowed_order_gives_numpys_values(program, machine, seed):
    def shuffled(program, request, uses_z3):
        before = predecessors(program, find_sums(program))
        random = Random(seed)
        order = []
        while ready := [n for n, earlier in enumerate(before) if n not in order and set(earlier) <= set(order)]:
            order.append(random.choice(ready))
        return Order(tuple(order))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("daskmap.mapping.mapper.choose_order", shuffled)
        patch.setattr("daskmap.mapping.mapper.MAX_SHORT_STEPS", 0)
        Place(machine=machine).check(*program, spreads=False, effort=1 + seed / 1000)


def test_z3_streams_what_is_read_once_rather_than_what_is_largest(tmp_path):
    def program(often, *rarely):
        x = often.sum(1)
        for matrix in rarely:
            x = often @ (x @ often) / 1e3 + matrix @ (x @ matrix) / 1e3
        return x

    arrays = [sample((600, columns)) for columns in (500, 490, 480, 470)]
    for number, array in enumerate(arrays):
        np.save(tmp_path / f"{number}.npy", array)
    tensors = [dm.load(tmp_path / f"{number}.npy") for number in range(4)]
    plan, run = Place(machine=dm.Machine(1, 1)).run([program(*tensors)], memory=int(1.7 * arrays[0].nbytes))
    assert_same(run.results[0], program(*arrays))
    assert plan._summary.streamed == ("1.npy", "2.npy")
    assert "as Z3 chose" in str(plan)
