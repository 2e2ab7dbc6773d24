"""Z3's choice of mappings, order and streams in one problem."""

import itertools
import math

import numpy as np
import pytest
from arrays import sample
from places import Place, assert_as_planned, assert_results
from plans import schedule_of

import daskmap as dm
from benchmarks.programs import reused_weights
from benchmarks.regimes import NO_OVERLAP
from daskmap.compiler.compile import plan_cache
from daskmap.mapping import mapper
from daskmap.mapping.cost.model import CostModel
from daskmap.mapping.joint import choices, improve
from daskmap.mapping.joint.precedence import Lifetime, Precedence
from daskmap.mapping.recost import is_valid_mapping
from daskmap.mapping.schedule import fits
from daskmap.transforms.reordering import can_reorder, reorder

ARRAYS = [sample((600, 600), seed=1), sample((600, 600), seed=2), sample((2400, 600), seed=3)]
BATCHES = [sample((600, 20), seed=4), sample((600, 20), seed=5)]
WEIGHT_BYTES = ARRAYS[0].nbytes
ONE_DEVICE = dm.Machine(1, 1, **NO_OVERLAP)
ROOM_FOR_ONE_WEIGHT = int(1.7 * WEIGHT_BYTES)


def two_batches(first, second, large):
    """Each weight is read twice. The large matrix sets the peak of every order, unless it streams."""
    return [second @ (first @ batch) for batch in BATCHES] + [large.sum(0)]


@pytest.fixture
def from_files(tmp_path):
    for name, array in zip(("first", "second", "large"), ARRAYS, strict=True):
        np.save(tmp_path / f"{name}.npy", array)
    return two_batches(*(dm.load(tmp_path / f"{name}.npy") for name in ("first", "second", "large")))


@pytest.fixture(autouse=True)
def no_cached_plans():
    plan_cache.clear()
    yield
    plan_cache.clear()


def plan_with(tensors, module, name, replacement, **options):
    """Plan with one function of the mapper replaced."""
    plan_cache.clear()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(module, name, replacement)
        plan = dm.plan(*tensors, **options)
    plan_cache.clear()
    return plan


def plan_without_joint_windows(tensors, **options):
    return plan_with(tensors, mapper, "improve_jointly", lambda program, request, schedule: schedule, **options)


def test_a_weight_is_held_where_only_another_order_leaves_it_room(from_files):
    options = {"machine": ONE_DEVICE, "memory": ROOM_FOR_ONE_WEIGHT}
    before = plan_without_joint_windows(from_files, **options)
    in_fixed_order = plan_with(from_files, improve, "movable_pairs", lambda *_: [], **options)
    with_fixed_streams = plan_with(from_files, improve, "switchable_tensors", lambda *_: [], **options)
    plan = dm.plan(*from_files, **options)
    assert plan.seconds < 0.95 * min(before.seconds, in_fixed_order.seconds, with_fixed_streams.seconds)
    assert plan._summary.streamed == ("large.npy",)
    assert plan.peak_bytes <= ROOM_FOR_ONE_WEIGHT
    assert "Z3" not in str(before)
    assert "reordered by Z3" in str(plan)
    assert "as Z3 chose" in str(plan)


def test_a_plan_from_a_joint_window_runs_repeats_and_can_be_saved(from_files):
    plan, run = Place(machine=ONE_DEVICE).run(from_files, spreads=False, memory=ROOM_FOR_ONE_WEIGHT)
    assert schedule_of(plan).is_ordered_by_z3
    assert_results(from_files, run.results, two_batches(*ARRAYS))
    plan_cache.clear()
    again, _ = Place(machine=ONE_DEVICE).run(from_files, spreads=False, memory=ROOM_FOR_ONE_WEIGHT)
    assert again.to_json() == plan.to_json()
    loaded = dm.Plan.from_json(plan.to_json(), *from_files)
    assert_as_planned(loaded, loaded.run())


@pytest.mark.slow
def test_copies_are_kept_where_only_another_order_leaves_them_room():
    tensors = reused_weights(weights=2, batches=3)
    machine = dm.Machine(17, 8, "2096 MiB")
    in_fixed_order = plan_with(tensors, improve, "movable_pairs", lambda *_: [], machine=machine)
    plan = dm.plan(*tensors, machine=machine)
    assert plan.seconds < 0.98 * in_fixed_order.seconds
    assert "reordered by Z3" in str(plan)


def test_no_window_is_solved_where_memory_is_ample(from_files):
    def fail(*_):
        raise AssertionError("memory does not bind")

    plan = plan_with(from_files, mapper, "improve_jointly", fail, machine=dm.Machine(2, 1), spread=True)
    assert "Z3 chose" not in str(plan)


def least_seconds_by_brute_force(variants, memory):
    """Cost every order of every variant with every combination of its choices, by the cost model itself."""
    least = math.inf
    for model, of_steps in variants:
        listed = [[each.grids.mapping(n) for n in range(len(each.grids))] for each in of_steps]
        for order in itertools.permutations(range(len(listed))):
            if not can_reorder(model.program, order):
                continue
            program = reorder(model.program, order)
            reordered = CostModel(program, model.topology, to_client=False)
            allowed = [
                [each for each in listed[old] if is_valid_mapping(program, new, program.steps[new], each)]
                for new, old in enumerate(order)
            ]
            for mappings in itertools.product(*allowed):
                costs = reordered.evaluate(mappings)
                if fits(costs, memory):
                    least = min(least, sum(cost.seconds for cost in costs))
    return least


@pytest.mark.parametrize(
    ("nodes", "weights_in_budget"),
    [(1, 1.7), pytest.param(1, 1.3, marks=pytest.mark.slow), pytest.param(2, 1.0, marks=pytest.mark.slow)],
)
def test_z3_finds_the_fastest_plan_of_a_window_that_brute_force_finds(
    from_files, monkeypatch, nodes, weights_in_budget
):
    windows = []

    class Recorded(improve.JointProblem):
        def __init__(self, variants, *others):
            super().__init__(variants, *others)
            windows.append((variants, self))

    monkeypatch.setattr(improve, "JointProblem", Recorded)
    monkeypatch.setattr(choices, "_WIDTH", 2)
    memory = int(weights_in_budget * WEIGHT_BYTES)
    dm.plan(*from_files, machine=dm.Machine(nodes, 1, **NO_OVERLAP), memory=memory, spread=True)
    variants, problem = windows[0]
    assert len(variants) > 1

    answer = problem.solve(least_gain_seconds=-1.0, rlimit=10**8)
    model, of_steps = variants[answer.variant]
    mappings = [of_steps[step].grids.mapping(answer.values[step]) for step in answer.run]
    costs = CostModel(reorder(model.program, answer.run), model.topology, to_client=False).evaluate(mappings)
    assert fits(costs, memory)
    assert sum(cost.seconds for cost in costs) == pytest.approx(least_seconds_by_brute_force(variants, memory), 1e-3)


def test_the_variables_of_an_order_allow_each_permutation_once_and_tell_when_a_load_is_on():
    run = range(4)
    precedence = Precedence(run, movable=list(itertools.combinations(run, 2)), first_variable=0)
    (switch,) = precedence.switches(Lifetime(opener=0, closers=(0, 1, 3)), step=2)
    may_be_off = {}
    orders = []
    for assignment in itertools.product((0, 1), repeat=len(precedence.present)):
        if not any(term.at(assignment) for term in precedence.constraints):
            order = tuple(precedence.order(assignment))
            may_be_off[order] = may_be_off.get(order, False) or not assignment[switch]
            orders += [order] * assignment[switch]
    assert sorted(orders) == list(itertools.permutations(run))
    for order, is_off in may_be_off.items():
        assert is_off != (order.index(0) < order.index(2) < max(order.index(1), order.index(3)))


def test_a_tensor_that_stops_streaming_keeps_a_first_reader_that_can_lay_it_out(from_files, tmp_path):
    def program(first, second, large):
        x, y = BATCHES
        return [second @ (first @ x), second @ (y * first[::2].sum(0)[:, None]), large.sum(0)]

    tensors = program(*(dm.load(tmp_path / f"{name}.npy") for name in ("first", "second", "large")))
    Place(machine=dm.Machine(1, 1)).check(tensors, program(*ARRAYS), memory=4_000_000)
