"""Factorisations that span devices: their accuracy, their conventions, and what the planner makes of them."""

import itertools

import numpy as np
import pytest
import scipy.linalg
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from linalg_cases import CASES, RECTANGULAR, adjoint, definite, gaussian, general, hermitian, made_by_workers
from paths import GOLDEN
from places import Place, assert_cut, assert_results, slow_unless

import daskmap as dm

QUICK = {"effort": 0.05}
FOUR = Place(machine=dm.Machine(2, 2, latency=0))
"""With a latency, each device would do all of the small steps of a loop."""
SIDE = 71
TALL = (1013, 13)
DTYPES = ["float64", "complex128", "float32", "complex64"]


def labels_of(plan):
    return [step.op.label for step in plan._compiled.program.steps]


def check_every_spectrum(place, name, shape, dtype, wrap=dm.asarray, seed=0, spectra=None, **options):
    """All share one plan, which is returned."""
    case = CASES[name]
    for spectrum in spectra or case.spectra:
        matrix = case.matrix(shape, spectrum, dtype, seed)
        plan, run = place.run(case.tensors(matrix, wrap), **QUICK | options)
        case.assert_accurate(matrix, run.results)
    if "rotate pairs" in labels_of(plan):
        assert_cut(plan, "rotate pairs")
    return plan


def shape_for(name):
    return TALL if name in RECTANGULAR else (SIDE, SIDE)


@pytest.mark.parametrize("name", slow_unless(CASES, set(CASES) - {"complete qr", "full svd", "pinv", "inv"}))
def test_errors_are_a_small_multiple_of_lapacks(name):
    check_every_spectrum(FOUR, name, (211, 23) if name in ("complete qr", "full svd") else shape_for(name), "float64")


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
@settings(max_examples=3)
@given(data=st.data())
def test_so_they_are_at_any_size_and_dtype(name, data):
    side = data.draw(st.integers(65, 131))
    other = data.draw(st.sampled_from([side, side + 29, 3 * side + 1])) if name in RECTANGULAR else side
    shape = data.draw(st.permutations([side, other]))
    machine = data.draw(st.sampled_from([(1, 3), (2, 2), (3, [2, 1, 2])]))
    wrap = data.draw(st.sampled_from([dm.asarray, lambda matrix: dm.asarray(matrix.T.copy()).T]))
    dtype, seed = data.draw(st.sampled_from(DTYPES)), data.draw(st.integers(0, 99))
    check_every_spectrum(Place(machine=dm.Machine(*machine, latency=0)), name, tuple(shape), dtype, wrap, seed)


BEYOND_A_DEVICE = {
    **{f"{name}, tall": (name, (20011, 13), 0.99) for name in ("qr", "svd", "lstsq")},
    "svd, wide": ("svd", (13, 20011), 0.99),
    **{name: (name, (307, 307), 0.99) for name in ("cholesky", "solve", "solve_triangular", "eigh")},
    **{name: (name, (151, 151), 2.5) for name in ("qr", "inv", "svd")},
}
"""Each has the budget as a multiple of the matrix. That of 2.5 cannot hold it beside LAPACK's copies."""


@pytest.mark.parametrize("which", slow_unless(BEYOND_A_DEVICE, ["svd, tall"]))
def test_so_they_are_under_a_budget_that_rules_out_one_device(which):
    name, shape, share = BEYOND_A_DEVICE[which]
    budget = int(share * 8 * shape[0] * shape[1])
    place = Place(machine=dm.Machine(4 if share < 1 else 2, 4, budget))
    spread = name == "solve_triangular"  # Its triangle can stream through one device.
    plan = check_every_spectrum(place, name, shape, "float64", made_by_workers, spectra=["graded"], spread=spread)
    assert plan.peak_bytes <= budget


@pytest.mark.parametrize("name", slow_unless(CASES, ["svd", "solve"]))
def test_so_they_are_on_real_workers(cluster, name):
    shape = (211, 23) if name in ("complete qr", "full svd") else shape_for(name)
    if name == "eigh":  # Workers would not share the steps of a smaller loop.
        shape = (211, 211)
    check_every_spectrum(cluster, name, shape, "complex128", spectra=["graded"])


@pytest.mark.parametrize("shape", slow_unless([TALL, TALL[::-1], (SIDE, SIDE + 9)], [TALL]))
def test_qr_has_numpys_signs(shape):
    matrix = gaussian(shape)
    FOUR.check([*dm.linalg.qr(matrix), dm.linalg.qr(matrix, "r")], [*np.linalg.qr(matrix), np.linalg.qr(matrix, "r")])


@pytest.mark.parametrize("shape", [TALL, TALL[::-1]])
def test_a_tall_or_wide_svd_has_numpys_signs(shape):
    matrix = general(shape, "even")
    _, run = FOUR.run(dm.linalg.svd(matrix, full_matrices=False), **QUICK)
    for ours, numpys in zip(run.results, np.linalg.svd(matrix, full_matrices=False), strict=True):
        np.testing.assert_allclose(ours, numpys, atol=1e-12)


@pytest.mark.slow
def test_the_factors_of_a_square_svd_go_together_though_other_machines_computed_them():
    matrix = general((SIDE, SIDE), "even", "complex128")
    u, s, vh = dm.linalg.svd(matrix)
    left = u.compute(machine=dm.Machine(1, 2), spread=True, **QUICK)
    values, right = dm.compute(s, vh, machine=dm.Machine(1, 5), spread=True, **QUICK)
    np.testing.assert_allclose(left * values @ right, matrix, atol=1e-12)


def test_solve_finds_pivots_in_other_blocks():
    matrix = np.roll(np.eye(SIDE + 1), SIDE // 2 + 1, axis=0) + 1e-14 * gaussian((SIDE + 1, SIDE + 1))
    sides = gaussian((SIDE + 1,))
    FOUR.check(dm.linalg.solve(matrix, sides), np.linalg.solve(matrix, sides), **QUICK)


@pytest.mark.parametrize("dtype", slow_unless(["float64", "complex128"], ["complex128"]))
def test_determinants_have_the_sign_of_the_pivoting_and_are_0_if_singular(dtype):
    for seed in range(4):
        matrix = gaussian((SIDE, SIDE), dtype, seed)
        matrix[:, 40] *= seed > 0
        _, run = FOUR.run([*dm.linalg.slogdet(matrix), dm.linalg.det(matrix)], **QUICK)
        np.testing.assert_allclose(run.results, [*np.linalg.slogdet(matrix), np.linalg.det(matrix)], rtol=1e-11)


@pytest.mark.parametrize("lower", slow_unless([True, False], [True]))
def test_only_one_triangle_is_read(lower):
    matrix = definite((SIDE, SIDE), "even", "complex128")
    spoilt = np.where(np.tri(SIDE, dtype=bool) if lower else np.tri(SIDE, dtype=bool).T, matrix, np.nan)
    sides = gaussian((SIDE,))
    tensors = [dm.linalg.cholesky(spoilt, upper=not lower), dm.linalg.solve_triangular(spoilt, sides, lower)]
    expected = [np.linalg.cholesky(matrix, upper=not lower), scipy.linalg.solve_triangular(matrix, sides, lower=lower)]
    FOUR.check(tensors, expected, **QUICK)
    if not lower:
        FOUR.check(dm.linalg.eigvalsh(spoilt, "U"), np.linalg.eigvalsh(matrix), **QUICK)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["svd", "eigh"])
def test_jacobi_takes_zeros_the_identity_and_any_scale(name):
    case = CASES[name]
    matrix = hermitian((SIDE, SIDE), "even")
    special = [0 * matrix, np.eye(SIDE), np.ones_like(matrix) / SIDE]
    for unit, scale in [*zip(special, [1] * 3, strict=True), (matrix, 1e200), (matrix, 1e-200)]:
        _, run = FOUR.run(case.tensors(unit * scale), **QUICK)
        case.assert_accurate(unit, [each / scale if each.ndim == 1 else each for each in run.results])


def _with_zero_column(matrix):
    return matrix * (np.arange(SIDE) != SIDE - 5)


FAILURES = {
    "solve": lambda: dm.linalg.solve(_with_zero_column(gaussian((SIDE, SIDE))), np.ones(SIDE)),
    "solve_triangular": lambda: dm.linalg.solve_triangular(_with_zero_column(np.eye(SIDE)), np.ones(SIDE)),
    "cholesky": lambda: dm.linalg.cholesky(np.diag(np.linspace(1, -0.1, SIDE))),
    "eigh": lambda: dm.linalg.eigvalsh(np.full((SIDE, SIDE), np.nan)),
}


@pytest.mark.parametrize("name", slow_unless(FAILURES, ["solve", "cholesky"]))
def test_singular_or_indefinite_input_raises_on_real_workers(cluster, name):
    with pytest.raises(np.linalg.LinAlgError):
        FAILURES[name]().compute(**cluster.options, **QUICK)


# Least squares, and the other functions


@pytest.mark.parametrize("shape", [(9, 4), (4, 9), (4, 4), (5, 4), (0, 3), (3, 0)])
@pytest.mark.parametrize("dtype", ["float32", "complex128", "int64"])
def test_lstsq_has_numpys_shapes_dtypes_and_values(shape, dtype):
    full = (10 * gaussian(shape, np.result_type(dtype, np.float32))).astype(dtype)
    for matrix, sides in itertools.product([full, full[:, [0, 0, 1]] if full.size else full], [(), (2,)]):
        b = gaussian((shape[0], *sides), "float32")
        expected = np.linalg.lstsq(matrix, b)
        Place().check(list(np.linalg.lstsq(dm.asarray(matrix), b)), list(map(np.asarray, expected)))


def test_lstsq_runs_nothing_until_its_residuals_are_used(runs):
    column = np.arange(1.0, 5)
    x, residuals, *_ = dm.linalg.lstsq(np.c_[column, column], 2 * column)
    assert not runs
    assert residuals.copy().shape == (0,) and len(runs) == 1
    np.testing.assert_allclose(x.compute(), [1, 1])
    assert dm.linalg.lstsq(dm.symbol((9, 2)), dm.symbol(9)).residuals.shape == (1,)


OTHERS = {
    "lstsq with rcond=0": lambda t: np.linalg.lstsq(t(np.diag([1, 1e-20])), np.ones(2), rcond=0)[0],
    **{f"cond {p}": lambda t, p=p: np.linalg.cond(t(gaussian((2, 5, 5))), p) for p in (None, -2, 1, "fro", -np.inf)},
    **{f"cond {p}, singular": lambda t, p=p: np.linalg.cond(t(np.diag([1, 0])), p) for p in (None, 1)},
    "multi_dot": lambda t: np.linalg.multi_dot([t(gaussian(shape)) for shape in [(5,), (5, 3), (3, 4), (4, 2)]]),
    "multi_dot to a vector": lambda t: np.linalg.multi_dot([t(gaussian((5, 3))), gaussian((3, 4)), gaussian((4,))]),
    "tensorinv": lambda t: np.linalg.tensorinv(t(gaussian((2, 3, 6)))),
    "tensorsolve": lambda t: np.linalg.tensorsolve(t(gaussian((2, 6, 3))), gaussian((6,)), axes=(0, 2)),
}


@pytest.mark.parametrize("name", OTHERS)
def test_the_functions_that_follow_match_numpy(name):
    Place().check(OTHERS[name](dm.asarray), OTHERS[name](np.asarray))


def test_every_function_of_numpy_linalg_is_there():
    assert set(np.linalg.__all__) <= set(dm.linalg.__all__)


# Stacks, and independent factorisations


def test_a_stack_spreads_and_broadcasts(place):
    matrices = gaussian((9, 1, 6, 6)) + 6 * np.eye(6)
    sides = gaussian((2, 6, 3), "complex128")
    tensors = [dm.linalg.solve(matrices, sides), dm.linalg.solve_triangular(matrices, sides)]
    expected = [np.linalg.solve(matrices, sides), np.linalg.solve(np.triu(matrices), sides)]
    place.check([*tensors, dm.linalg.svdvals(matrices)], [*expected, np.linalg.svdvals(matrices)])


@pytest.mark.slow
def test_each_matrix_of_a_short_stack_can_span_devices():
    matrices = gaussian((2, 1, *TALL))
    plan, run = Place(machine=dm.Machine(4, 4, "100 kB")).run(dm.linalg.qr(made_by_workers(matrices)), **QUICK)
    assert labels_of(plan).count("expand blocks") >= 2
    for ours, numpys in zip(run.results, np.linalg.qr(matrices), strict=True):
        np.testing.assert_allclose(ours, numpys, atol=1e-12)


def test_a_stack_of_large_svds_takes_all_the_gpus():
    plan = dm.plan(*dm.linalg.svd(dm.symbol((64, 4000, 4000))), machine=dm.Machine(1, 8))
    alone = dm.plan(*dm.linalg.svd(dm.symbol((4000, 4000))), machine=dm.Machine(1, 1))
    assert labels_of(plan) == ["svd"] and plan.seconds < 9 * alone.seconds


def test_eight_independent_svds_on_eight_gpus_compute_for_as_long_as_one():
    factors = [dm.linalg.svd(dm.symbol((4000 + number, 4000)), False) for number in range(8)]
    plan = dm.plan(*itertools.chain(*factors), machine=dm.Machine(1, 8), **QUICK)
    alone = dm.plan(*factors[-1], machine=dm.Machine(1, 1))
    together, single = (sum(cost.compute_seconds for cost in each._compiled.schedule.costs) for each in (plan, alone))
    assert together < 1.1 * single and plan.seconds < 2 * alone.seconds


@pytest.mark.slow
def test_independent_factorisations_of_any_kind_run_side_by_side(cluster):
    a, b, c = hermitian((130, 130), "even"), gaussian((150, 110), "complex64"), gaussian((230, 230)) + 30 * np.eye(230)
    tensors = [dm.linalg.eigvalsh(a @ a), dm.linalg.svd(b, False).U[:, :3], dm.linalg.solve(c, c[0])]
    tensors += dm.linalg.slogdet(c)
    plan, run = cluster.run(tensors, **QUICK)
    assert any(" | " in label for label in labels_of(plan))
    expected = [np.linalg.eigvalsh(a @ a), np.linalg.svd(b, False).U[:, :3], np.linalg.solve(c, c[0])]
    expected += np.linalg.slogdet(c)
    for ours, numpys in zip(run.results, expected, strict=True):
        assert ours.dtype == numpys.dtype
        np.testing.assert_allclose(ours, numpys, atol=1e-6)


def test_a_factorisation_within_loops_is_not_grouped_with_one_outside():
    matrix = gaussian((230, 230)) + 30 * np.eye(230)

    def invert(_, state):
        return dm.linalg.inv(dm.fori_loop(0, 1, lambda _, inner: inner + 0, state))

    Place().check([dm.fori_loop(0, 2, invert, matrix), dm.linalg.inv(matrix)], [matrix, np.linalg.inv(matrix)])


# Plans


@pytest.mark.slow
def test_the_planner_picks_one_device_or_many():
    def labels(function, side, **options):
        return labels_of(dm.plan(function(dm.symbol((side, side))), machine=dm.Machine(1, 8), **QUICK, **options))

    assert labels(dm.linalg.cholesky, 2000) == ["cholesky"]
    assert "update panel" in labels(dm.linalg.cholesky, 60_000)
    assert "update panel" in labels(dm.linalg.cholesky, 2000, memory="30 MB")


def test_a_tall_svd_that_is_larger_than_a_device():
    tall = np.tile(np.diag([4.0, 3, 2, 1]), (62_500, 1))
    values = dm.linalg.svd(tall, full_matrices=False).S
    FOUR.check(values, np.array([1000.0, 750, 500, 250]), memory="6 MiB", spread=False, **QUICK)


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """It is four times the memory of two devices."""
    matrix = general((100_003, 12), "deficient")
    path = tmp_path_factory.mktemp("linalg") / "tall.zarr"
    zarr.create_array(path, data=matrix, chunks=(500, 12))
    return matrix, dm.load(path), Place(machine=dm.Machine(1, 2, "1200 kB"))


@pytest.mark.slow
def test_a_matrix_larger_than_the_cluster_streams_from_zarr_to_zarr(stored, tmp_path):
    matrix, tensor, place = stored
    u, s, vh = dm.linalg.svd(tensor, full_matrices=False)
    u.to_zarr(tmp_path / "u.zarr", machine=place.machine, **QUICK)
    _, run = place.run([s, vh], **QUICK)
    CASES["svd"].assert_accurate(matrix, [zarr.open_array(tmp_path / "u.zarr")[:], *run.results])


@pytest.mark.slow
def test_a_few_of_its_vectors_need_no_room_for_the_others(stored):
    matrix, tensor, _ = stored
    u, s, vh = dm.linalg.svd(tensor, full_matrices=False)
    plan, run = Place(machine=dm.Machine(1, 2, "2 MB")).run([u[:, :1], s[:1], vh[:1]], **QUICK)
    left, value, right = run.results
    np.testing.assert_allclose(matrix @ adjoint(right), left * value, atol=1e-15)
    np.testing.assert_allclose(value, 1)
    assert plan._compiled.schedule.storage_bytes < 3 * matrix.nbytes


def test_a_thin_svd_fits_three_times_its_matrix():
    tall = dm.from_function(np.zeros, (200_000, 500), float)
    machine = dm.Machine(1, 2, 3 * tall.nbytes // 2, flop_rate=4e10)
    assert "expand blocks" in labels_of(dm.plan(*dm.linalg.svd(tall, full_matrices=False), machine=machine, **QUICK))


def test_the_memory_of_r_alone_does_not_grow_with_the_rows():
    tall = dm.from_function(np.zeros, (10**7, 400), float)
    assert dm.plan(dm.linalg.svdvals(tall), machine=dm.Machine(2, 2, 40 * 8 * 400**2), **QUICK).seconds > 0


@pytest.mark.slow
def test_lstsq_streams_it_once(stored):
    matrix, tensor, place = stored
    sides = gaussian((len(matrix),))
    plan, run = place.run([dm.linalg.lstsq(tensor, made_by_workers(sides)).x], **QUICK)
    np.testing.assert_allclose(run.results[0], np.linalg.lstsq(matrix, sides)[0], atol=1e-12)
    assert plan._compiled.schedule.storage_bytes < 2 * matrix.nbytes


@pytest.mark.parametrize(
    ("refused", "advice", "cured"),
    [
        (dm.linalg.svd, "full_matrices=False", lambda a: dm.linalg.svd(a, full_matrices=False)),
        (lambda a: dm.linalg.qr(a, "complete"), "mode='reduced'", dm.linalg.qr),
    ],
)
@pytest.mark.slow
def test_a_refusal_of_a_square_factor_gives_advice_that_works(refused, advice, cured):
    tall = dm.symbol((10**7, 4))
    options = {"machine": dm.Machine(1, 2, "1 GB"), **QUICK}
    with pytest.raises(dm.DoesNotFit, match=advice):
        dm.plan(*refused(tall), **options)
    assert dm.plan(*cured(tall), **options).peak_bytes <= 10**9


def test_a_full_factor_that_is_not_used_is_not_made():
    _, s, vh = dm.linalg.svd(dm.symbol((10**7, 4)))
    assert dm.plan(s, vh, machine=dm.Machine(1, 2, "1 GB"), **QUICK).peak_bytes <= 10**9


@pytest.mark.slow
def test_forms_with_loops_run_under_jit_and_within_a_loop():
    matrix = hermitian((SIDE, SIDE), "even")

    def squared(_, state):
        values, vectors = dm.linalg.eigh(state)
        return vectors * values**2 @ vectors.T

    fourth_power = dm.jit(lambda a: dm.fori_loop(0, 2, squared, a), machine=dm.Machine(1, 2), spread=True, **QUICK)
    assert labels_of(fourth_power.plan(matrix)).count("rotate pairs") == 1
    np.testing.assert_allclose(fourth_power(matrix).compute(), np.linalg.matrix_power(matrix, 4), atol=1e-13)


def test_a_saved_plan_keeps_its_algorithm():
    matrix = gaussian(TALL)
    saved = dm.plan(*dm.linalg.qr(matrix), into="client", **FOUR.options, **QUICK).to_json()
    run = dm.Plan.from_json(saved, *dm.linalg.qr(2 * matrix)).run()
    assert run.devices_used > 1
    np.testing.assert_allclose(run.results[1], np.linalg.qr(2 * matrix).R, atol=1e-12)


def test_a_plan_that_release_0_2_0_saved_keeps_its_factorisations_on_one_device():
    tall, stack, square = gaussian(TALL), gaussian((4, 9, 9)), gaussian((230, 230)) + 30 * np.eye(230)

    def program(xp):
        inverses = xp.linalg.inv(square), xp.linalg.inv(square.T)
        return [xp.linalg.qr(tall)[1][:3], xp.linalg.solve(stack, stack[0]), *inverses]

    plan = dm.Plan.from_json((GOLDEN / "plan-v2-factorisations.json").read_text(), *program(dm))
    assert labels_of(plan).count("inv") == 2
    assert_results(program(dm), plan.run().results, program(np))
