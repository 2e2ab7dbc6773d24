"""Stencils as steps of a program, mapped and run on several devices."""

import itertools
import math

import numpy as np
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from places import TILINGS, Place, assert_as_planned
from plans import schedule_of
from stencil_answers import assert_close, by_gcc, by_numpy
from stencil_cases import BOUNDARIES, cases, grid, heat, neighbours

import daskmap as dm
from benchmarks.regimes import FREE
from benchmarks.stencils_in_c import BENCHMARKS
from daskmap.kernels.stencil import task


def mapping_of(plan):
    return schedule_of(plan).mappings[-1]


def in_rounds(plan, count, *tensors, client=None):
    """The same plan, with so many rounds of time in its last step."""
    rounds = str(list(mapping_of(plan).rounds)).replace(" ", "")
    head, _, tail = plan.to_json().rpartition(f'"rounds":{rounds}')
    return dm.Plan.from_json(f'{head}"rounds":{rounds.rpartition(",")[0]},{count}]{tail}', *tensors, client=client)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * (b.radius > 1)) for n, b in BENCHMARKS.items()]
)
def test_the_papers_benchmarks_match_gcc_on_a_cluster(name, cluster):
    benchmark = BENCHMARKS[name]
    x = 10 * grid((61, 47) if benchmark.rank == 2 else (23, 17, 19), "float32")
    result = dm.stencil(dm.Stencil.from_c(benchmark.source), x, 7)
    plan = in_rounds(dm.plan(result, into="client", **cluster.options), 3, result, client=cluster.client)
    run = plan.run()
    assert_close(run.results[0], by_gcc(benchmark.source, x, 7))
    assert_as_planned(plan, run)
    assert run.devices_used == 4 and run.inter_node_bytes and run.intra_node_bytes


@pytest.mark.slow
@settings(max_examples=80)
@given(
    cases(),
    st.sampled_from([*TILINGS, (4, 3)]),
    st.sampled_from(["two-level", "two-level", "flat", "greedy"]),
    st.integers(0, 9),
    st.integers(0, 3),
)
def test_any_stencil_at_any_depth_moves_its_planned_bytes_within_its_planned_memory(
    case, sizes, strategy, rounds, luck
):
    result = dm.stencil(*case.arguments, **case.keywords)
    plan = dm.plan(result, into="client", machine=dm.Machine(*sizes, **FREE), spread=True, strategy=strategy)
    if rounds and len(schedule_of(plan).mappings) > 1:
        plan = in_rounds(plan, min(rounds, case.steps), result)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(task, "MIN_KERNEL_OPERATIONS", math.inf if luck else 0)
        run = plan.run()
    assert_close(run.results[0], case.expected)
    assert_as_planned(plan, run)
    assert run.peak_bytes <= plan.peak_bytes + 2 * 64  # Each result is aligned to a cache line.


@pytest.mark.slow
@pytest.mark.parametrize("boundary", BOUNDARIES)
def test_stencils_compose_with_other_operations(place, boundary):
    def update(u, k):
        return u[0, 0] + 0.1 * (k[1, 0] * (u[1, 0] - u[0, 0]) - k[0, 0] * (u[0, 0] - u[-1, 2]))

    def program(xp, stencil, a, b):
        first = stencil(update, (a @ b).T / 9, 4, boundary, value=2, coefficients=(xp.exp(-b[0])[:, None],))
        return stencil(heat, first[1:] - 1, 3, boundary) @ a

    a, b = grid((21, 9)), grid((9, 18))
    place.check(program(dm, dm.stencil, dm.asarray(a), dm.asarray(b)), program(np, by_numpy, a, b))


def test_views_with_new_and_permuted_axes(tiling):
    def update(u):
        return 0.5 * u[1, 0, 0] + 0.25 * u[0, -1, 0] + 0.25 * u[0, 0, 2]

    x = grid((7, 1, 12))
    for view in (lambda a: a.transpose(2, 0, 1), lambda a: a[:, 0][None], lambda a: a[:, 0].T[:, None]):
        tiling.check(dm.stencil(update, view(dm.asarray(x)), 5, "constant"), by_numpy(update, view(x), 5, "constant"))


@pytest.mark.parametrize(("shape", "steps"), [((5, 6), 0), ((0, 6), 3), ((2, 9), 3)])
def test_with_nothing_to_update_the_grid_is_the_result(shape, steps):
    x = grid(shape)
    np.testing.assert_array_equal(result := dm.stencil(heat, x, steps).compute(), x)
    assert not np.shares_memory(result, x)


def test_the_depth_trades_redundant_work_for_exchanges_and_tasks_follow_rounds():
    result = dm.stencil(heat, dm.symbol((8192, 8192), "float32"), 5000)
    depths, tasks = [], []
    for latency in (0, 1e-3, 1e-2):
        plan = dm.plan(result, machine=dm.Machine(2, 2, latency=latency, task_seconds=latency / 10), spread=True)
        depths.append(-(-5000 // mapping_of(plan).rounds[-1]))
        tasks.append(plan.task_count / mapping_of(plan).rounds[-1])
        assert plan.optimal
    assert 1 < depths[0] < depths[1] < depths[2] and max(tasks) <= 6 * 4


@pytest.mark.parametrize(("shape", "nodes"), [((4096, 4096), 16), ((16384, 1024), 16), ((512, 512, 2048), 32)])
def test_the_node_grid_has_the_least_surface(shape, nodes):
    def update(u):
        return neighbours(u, len(shape))

    def surface(factors):
        return sum((parts - 1) * math.prod(shape) // extent for parts, extent in zip(factors, shape, strict=True))

    machine = dm.Machine(nodes, 4, inter_node_bandwidth=1e9, **FREE)
    mapping = mapping_of(dm.plan(dm.stencil(update, dm.symbol(shape), 50, "periodic"), machine=machine, spread=True))
    grids = [each for each in itertools.product(range(1, nodes + 1), repeat=len(shape)) if math.prod(each) == nodes]

    def wrapped(factors):
        return surface([parts + (parts > 1) for parts in factors])

    assert wrapped(mapping.nodes[:-1]) == min(map(wrapped, grids))


def test_a_loop_of_persisted_sweeps_moves_only_halos(cluster):
    x = grid((64, 48))
    kept = dm.stencil(heat, x, 2).persist(**cluster.options)
    run = cluster.check(dm.stencil(heat, kept, 2), by_numpy(heat, x, 4))
    assert 0 < run.inter_node_bytes + run.intra_node_bytes < x.nbytes / 2


@pytest.mark.slow
@pytest.mark.parametrize("boundary", ["fixed", "periodic"])
def test_a_grid_larger_than_memory_streams_between_stores(boundary, tmp_path):
    x = grid((600, 500))
    zarr.create_array(tmp_path / "x.zarr", data=x, chunks=(40, 50))
    result = dm.stencil(heat, dm.load(tmp_path / "x.zarr"), 6, boundary)
    plan = dm.plan(result, into=tmp_path / "y.zarr", memory=x.nbytes // 4, **Place(machine=dm.Machine(1, 2)).options)
    assert plan.run().peak_bytes <= plan.peak_bytes <= x.nbytes // 4
    assert_close(zarr.open_array(tmp_path / "y.zarr")[...], by_numpy(heat, x, 6, boundary))


def test_a_stencil_that_does_not_fit_is_refused_with_its_step():
    with pytest.raises(dm.DoesNotFit, match=r"stencil\(10\)"):
        dm.plan(dm.stencil(heat, dm.symbol((4096, 4096)), 10), machine=dm.Machine(2, 2, device_memory="100 MiB"))
