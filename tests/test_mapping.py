"""What plans decide, and what they promise."""

import itertools
import math
from dataclasses import replace

import numpy as np
import pytest
from arrays import sample
from hypothesis import given, settings
from hypothesis import strategies as st
from paths import GOLDEN
from places import Place
from plans import labels_of, schedule_of, tasks_of
from programs import for_any, machines, programs

import daskmap as dm
from benchmarks.programs import advised_budget, mttkrp
from benchmarks.regimes import FREE, NO_OVERLAP
from benchmarks.summa import summa_seconds
from daskmap.mapping.cost.communication_bound import least_words_received
from daskmap.mapping.loop_costs import cost_model
from daskmap.mapping.mapper import best_schedule
from daskmap.mapping.routes import FAN_OUT
from daskmap.mapping.solve.effort import Effort
from daskmap.mapping.solve.ranking import build_spaces


def product(m, k, n):
    """Return the product of an m × k symbol and a k × n one."""
    return dm.symbol((m, k), name="A") @ dm.symbol((k, n), name="B")


def test_a_plan_prints_as_a_table():
    plan = dm.plan(dm.exp(product(*[65536] * 3)).sum(0), machine=dm.Machine(8, 8), spread=True)
    assert f"{plan}\n" == (GOLDEN / "plan.txt").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("shape", "nodes", "grid"),
    [((4096,) * 3, 64, (4, 4, 4)), ((2**20, 256, 256), 16, (16, 1, 1)), ((2**15, 64, 2**15), 16, (4, 4, 1))],
)
def test_one_product_gets_the_grid_that_meets_the_lower_bound(shape, nodes, grid):
    plan = dm.plan(product(*shape), machine=dm.Machine(nodes, 4, **FREE, **NO_OVERLAP), spread=True)
    assert schedule_of(plan).mappings[0].nodes == grid
    assert plan.inter_node_bytes == pytest.approx(8 * least_words_received(shape, nodes))
    assert plan.optimal


def test_the_lower_bound_is_under_every_grid():
    for shape, processors in itertools.product([(60, 60, 60), (600, 60, 6), (360, 360, 12)], range(1, 40)):
        m, n, k = shape
        triples = itertools.product(range(1, processors + 1), repeat=3)
        grids = (grid for grid in triples if math.prod(grid) == processors)
        best = min(m * k * (b - 1) + k * n * (a - 1) + m * n * (c - 1) for a, b, c in grids)
        assert least_words_received(shape, processors) <= best + 1e-6


def test_a_tight_budget_trades_transfers_for_memory():
    tensor = product(*[16384] * 3)
    options = {"machine": dm.Machine(64, 1, **FREE, **NO_OVERLAP), "spread": True}
    loose = dm.plan(tensor, **options)
    tight = dm.plan(tensor, **options, memory=loose.peak_bytes // 5)
    (mapping,) = schedule_of(tight).mappings
    assert schedule_of(loose).mappings[0].rounds == (1, 1, 1)
    assert math.prod(mapping.rounds) > 1
    assert tight.peak_bytes <= loose.peak_bytes // 5
    assert tight.inter_node_bytes > loose.inter_node_bytes


@pytest.mark.slow
@pytest.mark.parametrize("nodes", [1, 2, 4])
@pytest.mark.parametrize(("figures", "slack"), [(NO_OVERLAP, 1e-5), ({}, 0.02)], ids=["no overlap", "overlap"])
def test_no_summa_plan_that_fits_is_faster(nodes, figures, slack):
    """The mapper takes another grid for the sake of overlap only if that gains 2%."""
    plan = dm.plan(product(*[131_072] * 3), machine=dm.Machine(nodes, 8, **figures), spread=True)
    assert plan.seconds <= summa_seconds(plan) * (1 + slack)


@pytest.mark.slow
def test_rounds_run_on_real_workers_within_their_planned_memory(cluster):
    a = sample((300, 400))
    b = sample((400, 200))
    budget = (a.nbytes + b.nbytes + 300 * 200 * 8) // 2
    plan = dm.plan(dm.matmul(a, b), into="client", memory=budget, **cluster.options)
    assert math.prod(schedule_of(plan).mappings[0].rounds) > 1
    assert 0 < cluster.check(dm.matmul(a, b), a @ b, memory=budget).peak_bytes <= budget


def test_a_weight_stays_replicated_between_uses_only_if_there_is_room(whole_tensors):
    weight = dm.symbol((4096, 4096))
    first = dm.symbol((2**16, 4096)) @ weight
    between = (first @ dm.symbol((4096, 64))) @ dm.symbol((64, 2**15))
    tensor = (between @ dm.symbol((2**15, 64)) @ dm.symbol((64, 4096))) @ weight
    options = {"machine": dm.Machine(4, 1, **FREE), "spread": True}
    loose = dm.plan(tensor, **options)
    tight = dm.plan(tensor, **options, memory=loose.peak_bytes - weight.nbytes // 2)
    assert [schedule_of(plan).mappings[-1].reuses[1] for plan in (loose, tight)] == [True, False]
    assert tight.inter_node_bytes - loose.inter_node_bytes >= 3 * weight.nbytes


def test_what_cannot_fit_names_the_tensor_and_a_budget_that_would():
    tensor = product(32768, 32768, 64)
    machine = dm.Machine(2, 2)
    message = r"(?s)step 1 \(ik,kj->ij\).* 1.00 GiB.*A \(32768 × 32768 float64\)"
    with pytest.raises(dm.DoesNotFit, match=message) as refusal:
        dm.plan(tensor, machine=machine, memory="1 GiB")
    assert dm.plan(tensor, machine=machine, memory=advised_budget(refusal.value)).peak_bytes > 2**31


def test_a_flat_refusal_names_the_users_machine():
    with pytest.raises(dm.DoesNotFit, match="on a device of 2 nodes × 2 devices;"):
        dm.plan(product(32768, 32768, 64), machine=dm.Machine(2, 2), memory="1 GiB", strategy="flat")


def test_a_run_is_launched_once_however_many_steps_it_has():
    figures = FREE | {"start_seconds": 3.0, "dispatch_seconds": 0.5}
    a = dm.symbol((64, 64))
    for tensor in (a @ a, a @ a @ a.T @ a):
        plan = dm.plan(tensor, machine=dm.Machine(2, 2, **figures), spread=True)
        assert plan.seconds == pytest.approx(3.0 + 4 * 0.5, rel=1e-5)


def test_devices_interpret_their_tasks_in_parallel():
    figures = FREE | {"task_seconds": 1.0}
    for nodes in (1, 16):
        plan = dm.plan(dm.symbol((4096, 64)) + 1, machine=dm.Machine(nodes, 4, **figures), spread=True)
        assert plan.seconds == pytest.approx(1.0, rel=1e-5)


def test_work_stays_on_one_device_until_half_of_it_repays_a_dask_task():
    def is_kept(dispatch_seconds):
        machine = dm.Machine(1, 2, flop_rate=2 * 256**3, dispatch_seconds=dispatch_seconds)
        schedule = schedule_of(dm.plan(product(256, 256, 256), machine=machine))
        return schedule.decided_by == "one device", schedule.mappings[0].device_count == 1

    assert is_kept(0.51) == (True, True)
    assert is_kept(0.49) == (False, False)


def test_devices_idle_where_they_would_not_pay():
    def devices_used(machine, **options):
        plan = dm.plan(product(*[8192] * 3), machine=machine, **options)
        return schedule_of(plan).mappings[0].device_count

    assert 1 < devices_used(dm.Machine(128, 8)) < 32
    assert devices_used(dm.Machine(128, 8), spread=True) == 1024
    assert 100 < devices_used(dm.Machine(127, 1, **FREE)) < 127


@pytest.mark.slow
def test_the_modes_of_mttkrp_share_a_step_and_no_baseline_is_faster():
    options = {"machine": dm.Machine(16, 8), "spread": True}
    plan = dm.plan(*mttkrp(), strategy="two-level", **options)
    assert len(labels_of(plan)) == 5
    for baseline in ("flat", "greedy"):
        assert plan.seconds <= dm.plan(*mttkrp(), strategy=baseline, **options).seconds


def test_adding_a_node_never_makes_the_search_find_a_slower_plan():
    tensor = product(30000, 20000, 10000)
    times = [dm.plan(tensor, machine=dm.Machine(nodes, 2, **FREE, **NO_OVERLAP)).seconds for nodes in range(1, 20)]
    assert all(after <= before * (1 + 1e-5) for before, after in itertools.pairwise(times))
    assert times[-1] < times[0] / 2


def test_unequal_nodes_take_shares_in_proportion_to_their_devices():
    plan = dm.plan(product(2**20, 4096, 4096), machine=dm.Machine(3, [4, 2, 1], **FREE))
    (result,) = plan._compiled.graph.results
    rows = [0, 0, 0]
    for tile, (holder,) in zip(result.layout.tiles(), result.layout.holders, strict=True):
        rows[schedule_of(plan).topology.node_of[holder]] += len(tile[0])
    assert rows == pytest.approx([2**20 * share / 7 for share in (4, 2, 1)], abs=4)


@pytest.mark.slow
@pytest.mark.parametrize("cut", [0, 1, 2])
def test_the_contraction_order_suits_the_resident_layout(cut):
    """All orders take the same flops. Those that start with the cut index must merge a large partial result."""
    options = {"machine": dm.Machine(4, 1, flop_rate=1e10, inter_node_bandwidth=1e7, **FREE), "spread": True}
    array = sample((40, 40, 40))
    matrices = [sample((40, 8), seed=n) for n in range(3)]
    cut_first = [cut, *(axis for axis in range(3) if axis != cut)]
    cube = dm.asarray(array.transpose(cut_first))
    cube = cube.persist(used_in=cube.sum((1, 2)), **options).transpose(np.argsort(cut_first))
    tensor = dm.einsum("pqr,pi,qj,rk->ijk", cube, *matrices)
    assert dm.plan(tensor, **options).inter_node_bytes < array.nbytes / 10
    expected = np.einsum("pqr,pi,qj,rk->ijk", array, *matrices, optimize=True)
    Place(machine=options["machine"]).check(tensor, expected)


def test_a_contraction_order_with_more_flops_is_taken_if_only_it_fits(whole_tensors):
    operands = [dm.symbol(shape) for shape in [(64, 256, 256), (256, 512), (256, 512)]]
    machine = dm.Machine(1, 1)
    tensor = dm.einsum("ijk,jr,kr->ir", *operands)
    by_flops = dm.einsum("ijk,jr,kr->ir", *operands, optimize=[(1, 2), (0, 1)])
    with pytest.raises(dm.DoesNotFit):
        dm.plan(by_flops, machine=machine, memory="160 MiB")
    assert labels_of(dm.plan(tensor, machine=machine, memory="160 MiB"))[0].startswith("ijk,")


def test_a_broadcast_is_a_tree_that_enters_each_node_once():
    machine = dm.Machine(32, 4)
    plan = dm.plan(product(2**22, 16, 16), machine=machine, spread=True)
    sends = [task for task in tasks_of(plan) if task.destination is not None]
    assert len(sends) == 127
    hops = [(task.device // 4, task.destination // 4) for task in sends]
    entered_nodes = [target for source, target in hops if source != target]
    assert sorted(entered_nodes) == list(range(1, 32))
    assert np.bincount([task.device for task in sends]).max() <= 2 * FAN_OUT


@pytest.mark.slow
@pytest.mark.parametrize("figures", [{}, pytest.param(FREE, marks=pytest.mark.slow)], ids=["default", "free tasks"])
@pytest.mark.parametrize("strategy", ["two-level", "flat", "greedy"])
def test_plans_for_128_devices_run_and_match_numpy(strategy, figures):
    a, b, c = map(sample, [(37, 41), (41, 29), (29, 37)])
    operands = [sample(shape) for shape in [(12, 11, 13), (11, 6), (13, 6)]]
    tensors = [dm.matmul(a, b) @ c @ a, dm.einsum("ijk,jr,kr->ir", *operands)]
    expected = [a @ b @ c @ a, np.einsum("ijk,jr,kr->ir", *operands)]
    place = Place(machine=dm.Machine(16, 8, **figures))
    run = place.check(tensors, expected, strategy=strategy, effort=0.1)
    assert run.devices_used == 128


@pytest.mark.slow
@settings(max_examples=40)
@given(programs(most_steps=5), machines())
def test_no_greedy_plan_is_faster_and_no_plan_beats_the_stated_gap(program, machine):
    tensors, _ = program
    plan = dm.plan(*tensors, machine=machine, spread=True)
    # With other options, dm.plan may take other contraction paths. A gap holds only among plans of the same steps.
    compiled = plan._compiled
    hurried = best_schedule(compiled.program, replace(compiled.request, effort=0.01))
    greedy = best_schedule(compiled.program, replace(compiled.request, strategy="greedy"))
    assert plan.seconds <= greedy.seconds * (1 + 1e-5)
    for schedule in (hurried, greedy):
        assert schedule.seconds / (1 + schedule.gap) <= (plan.seconds + schedule_of(plan).hidden_seconds) * (1 + 1e-5)


@pytest.mark.parametrize("figures", [{}, FREE], ids=["default", "free tasks"])
@pytest.mark.parametrize("spread", [False, True])
def test_bounds_from_shortlists_and_samples_hold_against_a_thorough_search(figures, spread):
    a = dm.symbol((30000, 20000))
    tensor = (a @ dm.symbol((20000, 9000))).T @ a @ dm.symbol((20000, 50000))
    options = {"machine": dm.Machine(6, 4, **figures, **NO_OVERLAP), "spread": spread}
    quick = dm.plan(tensor, **options, effort=0.002)
    thorough = dm.plan(tensor, **options, effort=4)
    assert thorough.optimal
    assert quick.seconds / (1 + quick.gap) <= thorough.seconds * (1 + 1e-5) <= quick.seconds * (1 + 2e-5)


def test_a_tighter_budget_is_no_faster_than_an_optimal_plan():
    options = {"machine": dm.Machine(1, 3), "spread": True}
    a, _ = dm.persist(np.ones((13, 13)), np.ones((13, 24), complex), **options)
    tensor = dm.einsum("ii->i", a @ a.T)
    loose = dm.plan(tensor, **options)
    tight = dm.plan(tensor, **options, memory=6144)
    assert loose.optimal
    assert loose.seconds <= tight.seconds * (1 + 1e-5)


def test_the_flat_strategy_is_no_faster_where_its_grids_are_two_level_ones():
    machine = dm.Machine(2, 2, flop_rate=1e8, memory_bandwidth=1e8, intra_node_bandwidth=1e7, inter_node_bandwidth=1e7)
    a, b = dm.persist(np.ones((256, 130)), np.ones((130, 256)), machine=machine, spread=True)
    two_level = dm.plan(a @ b @ a, machine=machine, spread=True, strategy="two-level")
    flat = dm.plan(a @ b @ a, machine=machine, spread=True, strategy="flat")
    assert two_level.seconds <= flat.seconds * (1 + 1e-5)


def test_a_search_that_leaves_candidates_out_does_not_claim_to_be_optimal():
    state = dm.symbol((2,) * 24)
    plan = dm.plan(dm.tensordot(state, state, 12), machine=dm.Machine(128, 8), spread=True, effort=0.1)
    assert schedule_of(plan).mappings[0].device_count == 1024
    assert not plan.optimal


@pytest.mark.slow
def test_planning_does_not_build_the_graph():
    plan = dm.plan(product(*[50000] * 3), machine=dm.Machine(128, 8), spread=True)
    assert str(plan)
    assert "graph" not in vars(plan._compiled)
    assert 1024 <= plan.task_count <= 40 * 1024


@pytest.mark.slow
def test_orders_that_share_a_step_are_given_up_together_to_spare_a_slow_link():
    machine = dm.Machine(2, 2, inter_node_bandwidth=5e7, flop_rate=2e10, memory_bandwidth=4e9)
    assert dm.plan(*mttkrp(size=256, rank=128), machine=machine).inter_node_bytes < 8 * 256**3 / 16


@for_any(programs(most_steps=3), machines(), st.integers(0, 99), quick=15, slow=100)
def test_no_mapping_takes_less_time_or_memory_than_its_estimate(program, machine, seed):
    traced = dm.plan(*program[0], machine=machine, spread=True)._compiled.program
    model = cost_model(traced, machine._topology, to_client=False)
    spaces = build_spaces(model, False, 1e9, {}, Effort(0.01, len(traced.steps), model.pair_count))
    rng = np.random.default_rng(seed)
    grids = [space.grids.take(rng.integers(len(space.grids), size=5)) for space in spaces]
    for step, some in enumerate(grids):
        terms = model.cost_terms(step, grids, exact=True)
        least = model.refine(step, some, model.estimate(step, some))
        seconds = sum(term.table.seconds.reshape(-1, 5).min(axis=0) for term in terms)
        nbytes = sum(term.table.memory.reshape(-1, 5).min(axis=0) for term in terms)
        assert (least.least_seconds <= seconds * (1 + 1e-5)).all()
        assert (least.least_bytes <= nbytes * (1 + 1e-5)).all()


def test_a_long_list_of_mappings_costs_the_same_as_its_parts():
    compiled = dm.plan(product(4000, 5000, 6000), machine=dm.Machine(12, 4), spread=True)._compiled
    model = cost_model(compiled.program, compiled.request.topology, to_client=False)
    (space,) = build_spaces(model, False, 1e9, {}, Effort(1, 1, 0))
    assert len(space.grids) > 5000

    def seconds(grids):
        return sum(term.table.seconds for term in model.cost_terms(0, [grids], exact=True))

    assert seconds(space.grids)[-50:] == pytest.approx(seconds(space.grids.take(slice(-50, None))))


def test_a_refusal_of_a_long_program_suggests_scratch():
    x = dm.symbol((20_000, 8))
    for _ in range(12):
        x = dm.roll(dm.tanh(x @ x.T), 1, axis=0) @ x
    with pytest.raises(dm.DoesNotFit, match="scratch"):
        dm.plan(x, machine=dm.Machine(1, 2, "200 MiB"))
