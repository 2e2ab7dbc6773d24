"""Stencils as steps of a program: traced, mapped and run on several devices."""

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
        patch.setattr(task, "WORTH_A_KERNEL", math.inf if luck else 0)
        run = plan.run()
    assert_close(run.results[0], case.expected)
    assert_as_planned(plan, run)
    assert run.peak_bytes <= plan.peak_bytes + 2 * 64  # Each result is aligned to a cache line.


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


WEIGHTS = np.arange(9.0).reshape(3, 3) / 36


@pytest.mark.parametrize(
    ("update", "plainly"),
    [
        (lambda u: (WEIGHTS * u[-1:2, -1:2]).sum(),
         lambda u: sum(w * u[i - 1, j - 1] for (i, j), w in np.ndenumerate(WEIGHTS))),
        (lambda u: np.sum(u[-1:2, 0] - u) + u / 2, lambda u: u[-1, 0] + u[1, 0] - 1.5 * u[0, 0]),
        (lambda u: dm.where(u[0, 1] > u, dm.sqrt(u[1, 0]), dm.exp(-u)),
         lambda u: np.where(u[0, 1] > u[0, 0], np.sqrt(u[1, 0]), np.exp(-u[0, 0]))),
        (lambda u: (u[0, 1] > 0.5) + (u[1, 0] > 0.5), lambda u: (u[0, 1] > 0.5) * 1.0 + (u[1, 0] > 0.5)),
        (lambda u: u[0, 1] ** 3 + (u[1, 0] + 1) ** -1.5 + 0.5 ** u[0, 0] + (u[0, 0] + 1) ** 0.3, None),
        (lambda u: np.clip(np.sign(u[0, 1] - 0.5) * np.tanh(u[1, 0]), -0.25, 0.5) + np.log(abs(u[-1, 0]) + 1), None),
        (lambda u: np.where((u[0, 1] == u[0, 1]) & ~(u[1, 0] < 0.5) | (u[0, 0] >= 0.9), 1, np.fmin(u[1, 1], np.nan)),
         None),
        (lambda u: 3, None),
        (lambda u: np.clip(u[0, 1], a_max=0.7, a_min=0.2) + np.clip(u[1, 0], None, 0.4) + np.clip(u[0, 0], min=0.5),
         None),
        (lambda u: (u[0, 1] - 2) ** np.rint(3 * u[1, 0]) / 9 + (0 * u[0, 0]) ** (1.0 * (u[1, 1] > 0.5)), None),
        (lambda u: u[-1:2, -1:1].max() - np.exp(u[0, 0:2]).mean() / 2 + np.where(u[0:2, 0] > 0.5, 1, 0) @ [0.1, 0.2],
         lambda u: np.max([u[i, j] for i in (-1, 0, 1) for j in (-1, 0)], 0) - np.exp([u[0, 0], u[0, 1]]).sum(0) / 4
         + 0.1 * (u[0, 0] > 0.5) + 0.2 * (u[1, 0] > 0.5)),
    ],
)  # fmt: skip
@pytest.mark.parametrize("least", [0, math.inf], ids=["generated", "NumPy"])
def test_updates_are_written_as_in_numpy(update, plainly, least, monkeypatch):
    monkeypatch.setattr(task, "WORTH_A_KERNEL", least)
    x = grid((12, 35))
    assert_close(dm.stencil(update, x, 2, "reflect").compute(), by_numpy(plainly or update, x, 2, "reflect"))


def test_coefficients_are_numbers_arrays_or_tensors_by_position_or_name():
    x, mask = grid((8, 9), "float32"), grid((9,)) > 0.5
    expected = by_numpy(lambda u, a, m: a[0, 0] * u[1, 0] + m[0, 1], x, 2, coefficients=(0.5, mask))
    for coefficients in [
        (0.5, mask),
        [dm.asarray(np.full(2, 0.25)).sum(), mask.tolist()],
        {"m": mask, "a": np.float64(0.5)},
    ]:
        assert_close(
            dm.stencil(lambda u, a, m: a * u[1, 0] + m[0, 1], x, 2, coefficients=coefficients).compute(), expected
        )


X = np.ones((6, 7))


@pytest.mark.parametrize(
    ("error", "words", "arguments", "keywords"),
    [
        (TypeError, "float32 or float64, not int64", (heat, X.astype(int), 1), {}),
        (ValueError, "1 to 3 axes", (heat, X[None, None], 1), {}),
        (IndexError, "has 1 axes, and the stencil gives 2", (heat, X[0], 1), {}),
        (ValueError, "steps must be at least 0", (heat, X, -1), {}),
        (TypeError, "steps must be an integer", (heat, X, 1.5), {}),
        (dm.LimitExceeded, "steps of one stencil", (heat, X, 2**41), {}),
        (ValueError, "boundary must be one of 'fixed'", (heat, X, 1, "wrap"), {}),
        (ValueError, "or 2 of them", (heat, X, 1, ["fixed"]), {}),
        (TypeError, "value must be a real number", (heat, X, 1), {"value": 1j}),
        (TypeError, "Stencil.from_c", ("A[i]", X, 1), {}),
        (TypeError, "the grid and 1 coefficients", (heat, X, 1), {"coefficients": (X,)}),
        (TypeError, r"such as \(k,\)", (lambda u, k: u, X, 1), {"coefficients": X}),
        (ValueError, r"it has shape \(3, 3\)", (lambda u, k: u, X, 1), {"coefficients": (WEIGHTS,)}),
        (TypeError, "must be real", (lambda u, k: u, X, 1), {"coefficients": (X * 1j,)}),
        (TypeError, "np.maximum", (lambda u: max(u[0, 1], u[1, 0]), X, 1), {}),
        (TypeError, "np.sqrt", (lambda u: math.sqrt(u[0, 1]), X, 1), {}),
        (TypeError, "has no sin", (lambda u: np.sin(u), X, 1), {}),
        (TypeError, "in coefficients=", (lambda u: X * u[0, 1], X, 1), {}),
        (TypeError, "in coefficients=", (lambda u: dm.asarray(X) * u[0, 1], X, 1), {}),
        (TypeError, "an integer, or a slice", (lambda u: u[0.5, :], X, 1), {}),
        (TypeError, "Sum it", (lambda u: u[-1:2, 0], X, 1), {}),
        (TypeError, "not with NoneType", (lambda u: None, X, 1), {}),
        (dm.LimitExceeded, "radius", (lambda u: u[65, 0], X, 1), {}),
        (dm.LimitExceeded, "operations in one stencil", (lambda u: u[-10**6:10**6, 0].sum(), X, 1), {}),
    ],
)  # fmt: skip
def test_mistakes_raise_as_the_expression_is_built(error, words, arguments, keywords):
    with pytest.raises(error, match=words):
        dm.stencil(*arguments, **keywords)


@pytest.mark.parametrize(
    ("update", "message"), [(lambda u: u & 2, "only comparisons"), (lambda u: u[1:-1], "no cells")]
)
def test_what_numpy_would_read_otherwise_is_refused(update, message):
    with pytest.raises((TypeError, IndexError), match=message):
        dm.stencil(update, np.ones(5), 1)
