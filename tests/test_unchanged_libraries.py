"""quimb, ebcc, einops, scikit-learn and a k-means run on Tensors as they were written, and give NumPy's answers."""

import math
from dataclasses import replace

import autoray
import dask.config
import einops
import numpy as np
import pytest
from arrays import assert_same, sample

import daskmap as dm
from daskmap.api.driver import Driver

RNG = np.random.default_rng(0)
IMAGES = sample((4, 6, 8))


def longest_program(runs):
    return max(len(compiled.executable.plan.program.steps) for _, compiled, _ in runs)


def assert_only_small_results_came(runs):
    """The library asked for a few numbers, and never turned its data into NumPy's arrays."""
    views = [view for driver, _, _ in runs if driver.request.to_client for view in driver._views]
    assert max(math.prod(view.shape) for view in views) <= 2


def assert_close(tensor, expected, tolerance=1e-9):
    assert isinstance(tensor, dm.Tensor)
    np.testing.assert_allclose(tensor.compute(), expected, rtol=tolerance, atol=tolerance)


def test_einops_builds_one_program(cluster, runs):
    def program(x):
        packed, shapes = einops.pack([x, x[:, 0]], "b * w")
        return [
            einops.rearrange(x, "b (h p) (w q) -> (b h) w (p q)", p=2, q=4),
            einops.rearrange([x, -x], "s b h w -> b (s h) w"),
            einops.reduce(x, "b (h 2) w -> h b", "mean"),
            einops.repeat(x[0], "h w -> (h 2) c w", c=3),
            einops.einsum(x, x[0], "batch h w, other w -> batch h other"),
            einops.unpack(packed, shapes, "b * w")[1],
        ]

    tensors = program(dm.asarray(IMAGES))
    assert not runs
    cluster.check(tensors, program(IMAGES), effort=0.1)


def test_einops_also_works_through_the_array_api():
    from einops import array_api

    made = array_api.repeat(array_api.reduce(dm.asarray(IMAGES), "b h w -> w b", "max"), "w b -> w (b 2)")
    assert_same(made.compute(), IMAGES.max(axis=1).T.repeat(2, axis=1))


def test_autorays_svd_is_the_reduced_one():
    tall = dm.asarray(np.ones((8, 2)))
    assert [each.shape for each in autoray.do("linalg.svd", tall)] == [(8, 2), (2,), (2, 2)]
    assert autoray.do("linalg.svd", tall, full_matrices=True)[0].shape == (8, 8)


@pytest.fixture
def workers_used(monkeypatch):
    """For each run, how many devices worked."""
    run = Driver._run
    workers_used = []

    def run_measured(driver, compiled, options):
        outcome = run(driver, compiled, replace(options, measured=True))
        workers_used.append(outcome.measurement.devices_used)
        return outcome

    monkeypatch.setattr(Driver, "_run", run_measured)
    return workers_used


def k_means(points, centres):
    """Lloyd's algorithm, as it is commonly written."""
    for iteration in range(100):
        distances = ((points[:, None, :] - centres[None, :, :]) ** 2).sum(axis=-1)
        labels = distances.argmin(axis=1)
        members = labels[:, None] == np.arange(len(centres))
        moved = members.T @ points / members.sum(axis=0)[:, None]
        if np.allclose(moved, centres):
            return centres, labels, iteration
        centres = moved
    raise AssertionError("k-means did not converge")


@pytest.mark.parametrize("on_a_cluster", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_k_means_converges_as_with_numpy(on_a_cluster, request, runs, workers_used):
    points = np.random.default_rng(2).standard_normal((400, 2))
    options = {"client": request.getfixturevalue("client"), "spread": True} if on_a_cluster else {}
    tensor = dm.asarray(points).persist(**options)
    with dask.config.set({"daskmap.spread": True, "daskmap.effort": 0.1} if on_a_cluster else {}):
        centres, labels, iterations = k_means(tensor, tensor[:4])
    assert not on_a_cluster or sum(count > 1 for count in workers_used) > iterations
    expected_centres, expected_labels, expected_iterations = k_means(points, points[:4])
    assert iterations == expected_iterations > 12
    assert longest_program(runs[-4:]) < 25
    assert_only_small_results_came(runs)
    assert_close(centres, expected_centres)
    assert_close(labels, expected_labels)


@pytest.fixture
def quimb(monkeypatch):
    """quimb, whose functions for NumPy's arrays run without Numba. Compiling them would take half a minute."""
    monkeypatch.setattr("numba.config.DISABLE_JIT", True)
    import quimb.tensor

    return quimb


def with_tensors(network):
    copy = network.copy()
    copy.apply_to_arrays(dm.asarray)
    return copy


@pytest.mark.slow
def test_quimb_splits_and_compresses_with_its_default_cutoffs(quimb, runs):
    low_rank = (RNG.random((12, 3)) @ RNG.random((3, 20))).reshape(3, 4, 5, 4)
    left, right = quimb.tensor.Tensor(dm.asarray(low_rank), "abcd").split(["a", "b"], get="tensors")
    assert left.shape == (3, 4, 3)

    state = quimb.tensor.MPS_rand_state(6, 3, seed=0)
    doubled = with_tensors(state) + with_tensors(state)
    assert doubled.max_bond() == 6
    doubled.compress()
    assert doubled.bond_sizes() == [2, 3, 3, 3, 2]

    assert_only_small_results_came(runs)
    assert_close((left @ right).transpose(*"abcd").data, low_rank)
    assert_close(doubled.to_dense(), 2 * np.asarray(state.to_dense()))


@pytest.mark.slow
def test_quimbs_tebd_takes_a_fixed_amount_of_work_for_each_gate(quimb, runs):
    def evolve(state):
        tebd = quimb.tensor.TEBD(state, quimb.tensor.ham_1d_heis(5), dt=0.1, progbar=False)
        tebd.update_to(0.6, order=2)
        return tebd.pt

    start = quimb.tensor.MPS_neel_state(5, dtype="complex128")
    evolved = evolve(with_tensors(start))
    expected = evolve(start)
    assert_only_small_results_came(runs)
    assert evolved.bond_sizes() == expected.bond_sizes()
    assert_close(evolved.to_dense(), np.asarray(expected.to_dense()), 1e-7)
    assert longest_program(runs[len(runs) // 2 :]) < 60


@pytest.mark.slow
def test_ebccs_ccsd_takes_a_fixed_amount_of_work_for_each_iteration(runs):
    import ebcc
    from pyscf import gto, scf

    field = scf.RHF(gto.M(atom="Li 0 0 0; H 0 0 1.6", basis="sto-3g", verbose=0)).run()
    expected = ebcc.REBCC(field, ansatz="CCSD", log=ebcc.NullLogger())
    expected.kernel()

    class Resident:
        """Keeps each block of an ebcc Hamiltonian on the workers."""

        def __getitem__(self, key):
            if key not in self:
                self[key] = dm.asarray(super().__getitem__(key)).persist()
            return super().__getitem__(key)

    class OnTensors(ebcc.REBCC):
        class ERIs(Resident, ebcc.REBCC.ERIs): ...

        class Fock(Resident, ebcc.REBCC.Fock): ...

    ccsd = OnTensors(field, ansatz="CCSD", log=ebcc.NullLogger())
    ccsd.kernel()
    assert_only_small_results_came(runs)
    assert ccsd.converged
    assert ccsd.e_corr == pytest.approx(expected.e_corr, abs=1e-10)
    assert_close(ccsd.t2, expected.t2, 1e-7)
    assert 100 < longest_program(runs[len(runs) // 2 :]) < 200  # One update has about 170 steps.


@pytest.fixture
def array_api_dispatch(monkeypatch):
    """scikit-learn only checks this variable. SciPy reads it at import, and is given no Tensor here."""
    import sklearn

    monkeypatch.setenv("SCIPY_ARRAY_API", "1")
    with sklearn.config_context(array_api_dispatch=True):
        yield


FEATURES = RNG.standard_normal((60, 5)) * [1, 2, 3, 4, 5] + 10
TARGETS = FEATURES @ RNG.standard_normal(5) + RNG.standard_normal(60)


@pytest.mark.slow
@pytest.mark.usefixtures("array_api_dispatch")
def test_scikit_learns_standard_scaler(runs):
    from sklearn.preprocessing import StandardScaler

    ours = StandardScaler().fit(dm.asarray(FEATURES))
    assert_only_small_results_came(runs)
    theirs = StandardScaler().fit(FEATURES)
    assert_close(ours.scale_, theirs.scale_)
    assert_close(ours.transform(dm.asarray(FEATURES)), theirs.transform(FEATURES))
    assert_close(ours.inverse_transform(ours.fit_transform(dm.asarray(FEATURES))), FEATURES)


@pytest.mark.slow
@pytest.mark.usefixtures("array_api_dispatch")
@pytest.mark.filterwarnings("ignore:Using Array API dispatch")
@pytest.mark.parametrize("solver", ["auto", "svd"])
def test_scikit_learns_ridge(solver, runs):
    from sklearn.linear_model import Ridge

    x, y = dm.asarray(FEATURES), dm.asarray(TARGETS)
    ours = Ridge(0.5, solver=solver).fit(x, y)
    assert_only_small_results_came(runs)
    theirs = Ridge(0.5).fit(FEATURES, TARGETS)
    assert_close(ours.coef_, theirs.coef_)
    assert_close(ours.predict(x), theirs.predict(FEATURES))
    assert ours.score(x, y) == pytest.approx(theirs.score(FEATURES, TARGETS))


@pytest.mark.slow
@pytest.mark.usefixtures("array_api_dispatch")
@pytest.mark.parametrize(
    "options",
    [
        {"n_components": 3},
        {"n_components": 0.9, "svd_solver": "full", "whiten": True},
        {"n_components": 2, "svd_solver": "randomized", "power_iteration_normalizer": "QR", "random_state": 0},
    ],
    ids=str,
)
def test_scikit_learns_pca(options, runs):
    from sklearn.decomposition import PCA

    ours, theirs = PCA(**options), PCA(**options)
    x = dm.asarray(FEATURES)
    projected = ours.fit_transform(x)
    assert_only_small_results_came(runs)
    assert_close(projected, theirs.fit_transform(FEATURES))
    assert_close(ours.components_, theirs.components_)
    assert_close(ours.explained_variance_ratio_, theirs.explained_variance_ratio_)
    assert ours.score(x) == pytest.approx(theirs.score(FEATURES))


@pytest.mark.slow
@pytest.mark.usefixtures("array_api_dispatch")
def test_scikit_learn_spreads_over_the_current_client(client, workers_used):
    from sklearn.preprocessing import StandardScaler

    with client.as_current(), dask.config.set({"daskmap.spread": True, "daskmap.effort": 0.1}):
        scaled = StandardScaler().fit_transform(dm.asarray(FEATURES))
        assert max(workers_used) > 1
        assert_close(scaled, StandardScaler().fit_transform(FEATURES))
    assert workers_used[-1] > 1
