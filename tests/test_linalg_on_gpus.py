"""The factorisations that span devices, on a GPU."""

import numpy as np
import pytest
from gpus import MARKS, cupy
from linalg_cases import CASES, gaussian, general, hermitian, made_by_workers
from test_few_pairs import assert_eigenpairs
from test_linalg import FAILURES, SIDE, TALL, labels_of

import daskmap as dm

pytestmark = MARKS
OPTIONS = {"machine": dm.Machine(1, 2, latency=0), "spread": True, "effort": 0.05}


def on_gpu(matrix):
    return dm.asarray(cupy.asarray(matrix))


@pytest.mark.parametrize(
    ("name", "shape", "dtype"),
    [
        *((name, TALL, "float64") for name in ("svd", "lstsq")),
        ("qr", TALL, "complex64"),
        ("complete qr", (90, SIDE), "complex128"),
        *((name, (SIDE, SIDE), "float64") for name in ("svd", "eigh", "cholesky", "solve", "solve_triangular")),
        *((name, (SIDE, SIDE), "complex128") for name in ("cholesky", "solve")),
    ],
)
def test_errors_are_a_small_multiple_of_lapacks(name, shape, dtype):
    case = CASES[name]
    matrix = case.matrix(shape, "graded", dtype)
    case.assert_accurate(matrix, dm.compute(*case.tensors(matrix, on_gpu), **OPTIONS))


def test_blocks_are_factored_again_if_their_bases_do_not_fit():
    matrix = general((20011, 13), "deficient")
    u, s, vh = dm.linalg.svd(made_by_workers(matrix), full_matrices=False)
    wanted = u[:, :1], s[:1], vh[:1], on_gpu(np.zeros(1)) + 1  # One input on the GPU takes the run there.
    left, value, right, _ = dm.compute(*wanted, machine=dm.Machine(1, 2, "900 kB"), effort=0.05)
    np.testing.assert_allclose(matrix @ right.T, left * value, atol=1e-14)


@pytest.mark.parametrize("name", ["solve", "solve_triangular", "cholesky"])
@pytest.mark.parametrize("spread", [False, True])
def test_singular_or_indefinite_input_raises(name, spread):
    with pytest.raises(np.linalg.LinAlgError):
        (FAILURES[name]() + on_gpu(np.zeros(()))).compute(**OPTIONS | {"spread": spread})


def test_a_singular_determinant_is_0_without_a_warning(recwarn):
    assert dm.linalg.det(on_gpu(np.diag(np.arange(SIDE, dtype=float)))).compute(**OPTIONS) == 0
    assert not [each for each in recwarn if each.category is RuntimeWarning]


def test_independent_factorisations():
    matrices = [gaussian((200 + number, 170)) for number in range(2)]
    plan = dm.plan(*(dm.linalg.svdvals(on_gpu(each)) for each in matrices), into="client", **OPTIONS)
    assert labels_of(plan).count("svd") == 1
    np.testing.assert_allclose(plan.run().results, list(map(np.linalg.svdvals, matrices)))


def test_a_few_eigenpairs():
    matrix = hermitian((40, 40), "graded")
    assert_eigenpairs(matrix, "LA", *dm.compute(*dm.linalg.eigsh(on_gpu(matrix), 2)))
