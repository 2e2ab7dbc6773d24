"""`eigsh` and `svds`: a few pairs, by an iteration on the devices."""

import numpy as np
import pytest
import scipy.sparse.linalg
from linalg_cases import adjoint, gaussian, general, hermitian, made_by_workers
from places import Place

import daskmap as dm

QUICK = {"effort": 0.05}
SIDE = 151
WANTED = {"LA": lambda values: -values, "SA": lambda values: values, "LM": lambda values: -abs(values)}


def tolerance_of(dtype):
    return 4 * np.finfo(dtype).eps ** 0.75


def assert_eigenpairs(matrix, which, values, vectors):
    spectrum = np.linalg.eigvalsh(matrix)
    expected = np.sort(spectrum[np.argsort(WANTED[which](spectrum))[: len(values)]])
    tolerance = tolerance_of(vectors.dtype)
    assert (values.dtype, vectors.dtype) == (spectrum.dtype, matrix.dtype)
    np.testing.assert_allclose(values, expected, rtol=0, atol=tolerance * abs(spectrum).max())
    np.testing.assert_allclose(matrix @ vectors, vectors * values, rtol=0, atol=tolerance * abs(spectrum).max())
    np.testing.assert_allclose(adjoint(vectors) @ vectors, np.eye(len(values)), atol=tolerance)


def assert_triples(matrix, u, s, vh):
    spectrum = np.linalg.svdvals(matrix)
    tolerance = tolerance_of(u.dtype)
    np.testing.assert_allclose(s, spectrum[: len(s)], rtol=0, atol=tolerance * spectrum[0])
    for ours, expected in [(matrix @ adjoint(vh), u * s), (adjoint(u) @ matrix, s[:, None] * vh)]:
        np.testing.assert_allclose(ours, expected, rtol=0, atol=tolerance * spectrum[0])
    for basis in (u, adjoint(vh)):
        np.testing.assert_allclose(adjoint(basis) @ basis, np.eye(len(s)), atol=tolerance)


@pytest.mark.parametrize(("which", "dtype"), [("LA", "float64"), ("SA", "complex128"), ("LM", "float32")])
def test_eigsh_finds_the_ends_of_any_spectrum(which, dtype):
    hard = [hermitian((SIDE, SIDE), spectrum, dtype) for spectrum in ("even", "graded", "deficient")]
    repeated = np.diag(np.resize([3, 1, -2], SIDE)).astype(dtype)
    for matrix in [*hard, repeated, 0 * repeated]:
        assert_eigenpairs(matrix, which, *dm.compute(*dm.linalg.eigsh(matrix, 4, which)))


@pytest.mark.parametrize(("shape", "dtype"), [((SIDE, 90), "float64"), ((90, SIDE), "complex64")])
def test_svds_holds_at_any_rank(shape, dtype):
    low_rank = gaussian((shape[0], 2), dtype) @ gaussian((2, shape[1]), dtype)
    for matrix in [*(general(shape, spectrum, dtype) for spectrum in ("even", "graded", "one large")), low_rank]:
        assert_triples(matrix, *dm.compute(*dm.linalg.svds(matrix, 5)))


def test_k_may_be_as_large_as_the_matrix():
    matrix = hermitian((7, 7), "even")
    assert_eigenpairs(matrix, "LA", *dm.compute(*dm.linalg.eigsh(matrix, 7)))
    assert_triples(matrix[:3], *dm.compute(*dm.linalg.svds(matrix[:3], 3)))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["dense", "sparse", "function"])
def test_eigsh_iterates_on_real_workers(cluster, kind):
    side = 601  # Workers would not share the steps of a smaller loop.
    beside = -np.ones(side - 1)
    sparse = scipy.sparse.diags_array([beside, np.arange(side) ** 0.5, beside], offsets=[-1, 0, 1])
    dense = dm.asarray(sparse.toarray())
    operator = {"dense": dense, "sparse": dm.asarray(sparse.tocsr()), "function": lambda block: dense @ block}[kind]
    plan, run = cluster.run(dm.linalg.eigsh(operator, 3, "SA", n=side), **QUICK)
    assert_eigenpairs(sparse.toarray(), "SA", *run.results)
    assert run.inter_node_bytes != plan.inter_node_bytes, "bytes move at each trip, and the trips are not the guess"


@pytest.mark.slow
def test_svds_of_a_sparse_tensor_on_real_workers(cluster):
    sparse = scipy.sparse.random_array((SIDE, 400), density=0.05, dtype=complex, rng=0)
    _, run = cluster.run(dm.linalg.svds(dm.asarray(sparse), 3), **QUICK)
    assert_triples(sparse.toarray(), *run.results)


@pytest.mark.slow
def test_svds_streams_a_matrix_that_is_larger_than_the_cluster():
    matrix = general((1501, 1009), "graded") + 1e-2
    place = Place(machine=dm.Machine(1, 2, "2 MB"))
    _, run = place.run(dm.linalg.svds(made_by_workers(matrix), 1, tol=1e-6), spread=False, **QUICK)
    np.testing.assert_allclose(run.results[1], np.linalg.svdvals(matrix)[:1], rtol=1e-10)


def test_a_function_that_returns_complex_vectors_gets_them():
    matrix = hermitian((40, 40), "even", "complex128")
    assert_eigenpairs(matrix, "LA", *dm.compute(*dm.linalg.eigsh(lambda block: matrix @ block, 2, n=40)))


def test_each_result_says_so_if_it_has_not_converged():
    matrix = hermitian((SIDE, SIDE), "even")
    for result in dm.linalg.eigsh(matrix, 2, maxiter=1):
        with pytest.raises(np.linalg.LinAlgError, match=r"eigsh did not converge in 1 trips.*Raise maxiter"):
            result.compute()


def test_a_start_that_is_another_eigenvector_does_not_end_the_search():
    matrix = np.diag(np.arange(1.0, 101))
    assert_eigenpairs(matrix, "LA", *dm.compute(*dm.linalg.eigsh(matrix, 1, v0=np.eye(100)[80])))
    assert_triples(matrix, *dm.compute(*dm.linalg.svds(matrix, 1, v0=np.eye(100)[98])))


def test_a_good_start_saves_trips():
    matrix = np.diag(np.linspace(0, 1, 100))
    assert_eigenpairs(matrix, "LA", *dm.compute(*dm.linalg.eigsh(matrix, 1, v0=np.eye(100)[99], maxiter=60)))
    with pytest.raises(np.linalg.LinAlgError):
        dm.linalg.eigsh(matrix, 1, maxiter=60).eigenvalues.compute()


@pytest.mark.parametrize(
    "spectrum", [np.r_[-1.02, np.linspace(0, 1, 99)], np.r_[np.linspace(-1, 0, 95), np.linspace(0.99, 0.994, 5)]]
)
def test_the_largest_magnitudes_are_found_at_either_end(spectrum):
    assert_eigenpairs(np.diag(spectrum), "LM", *dm.compute(*dm.linalg.eigsh(np.diag(spectrum), 3, "LM")))


@pytest.mark.slow
def test_a_dominant_value_leaves_the_others_their_digits():
    matrix = gaussian((2000, 100), "float32") + 1000
    np.testing.assert_allclose(dm.linalg.svds(matrix, 3).S.compute(), np.linalg.svdvals(matrix)[:3], rtol=1e-3)


@pytest.mark.parametrize("matrix", [gaussian((10, 10)), gaussian((40, 40)), np.full((40, 40), np.nan)])
def test_eigsh_says_if_the_matrix_is_not_hermitian(matrix):
    with pytest.raises(np.linalg.LinAlgError, match="not Hermitian"):
        dm.linalg.eigsh(matrix, 3).eigenvalues.compute()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: dm.linalg.eigsh(np.eye(5), 6), ValueError, "k must be from 1 to 5"),
        (lambda: dm.linalg.eigsh(np.eye(5), 2, "SM"), ValueError, "which must be"),
        (lambda: dm.linalg.eigsh(np.ones((5, 4)), 2), np.linalg.LinAlgError, "square"),
        (lambda: dm.linalg.eigsh(scipy.sparse.linalg.aslinearoperator(np.eye(5)), 2, n=5), TypeError, "traces"),
        (lambda: dm.linalg.eigsh(lambda x: x, 2), TypeError, "needs n="),
        (lambda: dm.linalg.eigsh(lambda x: x[1:], 2, n=9), ValueError, "returned"),
        (lambda: dm.linalg.eigsh(np.eye(5), 2, v0=np.ones(4)), ValueError, "v0 needs 5 rows"),
        (lambda: dm.linalg.svds(np.ones((2, 5, 5)), 2), np.linalg.LinAlgError, "one matrix"),
        (lambda: dm.linalg.svds(np.eye(5), 2, tol=0), ValueError, "above 0"),
    ],
)
def test_bad_arguments_are_refused_at_once(call, error, message):
    with pytest.raises(error, match=message):
        call()
