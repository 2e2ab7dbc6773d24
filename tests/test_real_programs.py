"""Plans for long programs and tight budgets, and what a plan says of how it was found."""

import itertools
import sys

import pytest
from plans import schedule_of

import daskmap as dm
from benchmarks.programs import binding_case, chain_widths, random_program, squared_chain
from benchmarks.regimes import NO_OVERLAP
from daskmap.compiler.compile import plan_cache
from daskmap.mapping.solve import smt
from daskmap.runtime.progress import PlanningProgress


def seconds_of_products_alone(widths, machine):
    shapes = list(itertools.pairwise(widths))
    alone = {(k, n): dm.plan(dm.symbol((300_000, k)) @ dm.symbol((k, n)), machine=machine) for k, n in set(shapes)}
    return sum(alone[shape].seconds for shape in shapes)


@pytest.fixture
def without_z3(monkeypatch):
    """Call it to have Z3 find and prove nothing from then on."""

    def switch_off():
        monkeypatch.setattr(smt, "minimise", lambda *_, **__: smt.Verdict(None, is_proven=False))
        plan_cache.clear()

    yield switch_off
    plan_cache.clear()


@pytest.mark.slow
@pytest.mark.parametrize("memory", ["80 GiB", "6 GiB"])
def test_a_long_chain_takes_about_as_long_as_its_products_alone(memory):
    """The products alone have 80 GiB. In 6 GiB, the chain's 40 weights take a third of the memory."""
    widths = chain_widths(seed=0)
    machine = dm.Machine(128, 8, memory)
    plan = dm.plan(*squared_chain(widths), machine=machine)
    assert plan.peak_bytes <= schedule_of(plan).memory
    assert plan.seconds <= 1.25 * seconds_of_products_alone(widths, dm.Machine(128, 8))


@pytest.mark.slow
@pytest.mark.parametrize("seed", [1, 2, 9, 21, 26, 27, 29, 30])
def test_more_memory_or_another_node_does_not_slow_a_plan(seed):
    tensors, nodes, devices, budget = binding_case(seed)
    plan = dm.plan(*tensors, machine=dm.Machine(nodes, devices, budget))
    assert plan.peak_bytes <= budget
    assert plan.gap < 0.05
    for machine in (dm.Machine(nodes, devices, budget * 5 // 4), dm.Machine(nodes + 1, devices, budget)):
        assert dm.plan(*tensors, machine=machine).seconds <= 1.05 * plan.seconds


@pytest.mark.slow
@pytest.mark.parametrize("fraction", [1, 0.85])
def test_a_very_long_program_is_nearly_as_fast_as_after_a_thorough_search(fraction):
    tensors = random_program(160)
    machine = dm.Machine(4, 2, "1 TiB", **NO_OVERLAP)
    budget = int(fraction * dm.plan(*tensors, machine=machine).peak_bytes)
    quick = dm.plan(*tensors, machine=machine, memory=budget)
    thorough = dm.plan(*tensors, machine=machine, memory=budget, effort=1.1)
    assert quick.peak_bytes <= budget
    assert quick.seconds / (1 + quick.gap) <= thorough.seconds * (1 + 1e-5)
    assert quick.seconds <= 1.15 * thorough.seconds


def test_z3_is_not_named_where_the_bounds_settle_a_plan(without_z3):
    tensor = dm.exp(dm.symbol((9000, 7000)) @ dm.symbol((7000, 8000))).sum(0)
    plan = dm.plan(tensor, machine=dm.Machine(2, 2))
    assert plan.optimal
    assert "Z3" not in str(plan)
    without_z3()
    assert str(dm.plan(tensor, machine=dm.Machine(2, 2))) == str(plan)


@pytest.mark.parametrize("wanted", [True, False, None])
def test_long_planning_shows_progress_if_asked_for_or_on_a_terminal(wanted, capsys, monkeypatch):
    def printed_while_planning():
        plan_cache.clear()
        dm.plan(*random_program(3), machine=dm.Machine(2, 2), progress=wanted)
        return capsys.readouterr().err

    monkeypatch.setattr("daskmap.runtime.progress._LONG_RUN_SECONDS", 1000)
    assert not printed_while_planning()
    monkeypatch.setattr("daskmap.runtime.progress._LONG_RUN_SECONDS", 0)
    line = "daskmap: planning for 0 s; looking for steps to slice across, 1 of 2"
    assert (line in printed_while_planning()) == (wanted is True)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert (line in printed_while_planning()) == (wanted is not False)


@pytest.mark.parametrize("reports", [0, 10, 25])
def test_ctrl_c_stops_planning_at_any_stage_and_leaves_no_trace(reports, monkeypatch):
    def plan():
        return dm.plan(*random_program(4), machine=dm.Machine(2, 2), memory="14 GiB")

    counter = itertools.count()

    def interrupt(*_):
        if next(counter) == reports:
            raise KeyboardInterrupt

    plan_cache.clear()
    expected = str(plan())
    plan_cache.clear()
    monkeypatch.setattr(PlanningProgress, "show", interrupt)
    with pytest.raises(KeyboardInterrupt):
        plan()
    assert str(plan()) == expected


@pytest.mark.slow
@pytest.mark.parametrize("seed", [28, 52, 152])
def test_another_node_does_not_cost_a_plan_the_cut_that_suits_all_its_steps(seed):
    tensors, nodes, devices, budget = binding_case(seed)
    plan = dm.plan(*tensors, machine=dm.Machine(nodes, devices, budget))
    assert dm.plan(*tensors, machine=dm.Machine(nodes + 1, devices, budget)).seconds <= 1.05 * plan.seconds


@pytest.mark.slow
@pytest.mark.parametrize("seed", [5, 104])
def test_a_plan_that_barely_fits_has_a_narrow_gap(seed):
    tensors, nodes, devices, budget = binding_case(seed)
    assert dm.plan(*tensors, machine=dm.Machine(nodes, devices, budget)).gap < 0.1
