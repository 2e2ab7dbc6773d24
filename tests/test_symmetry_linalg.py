"""Factorisations of block-diagonal matrices have NumPy's shapes and orders, and keep their blocks."""

import numpy as np
import pytest
from places import Place, assert_cut, slow_unless
from symmetry_cases import allowed, assert_holds, in_miniature

import daskmap as dm
from daskmap.kernels import threads
from daskmap.kernels.symmetry import sectors


def block_diagonal(seed, is_hermitian=False, wrap=np.asarray):
    """Its sectors have any shapes, and some lack rows or columns."""
    rng = np.random.default_rng(seed)
    rows, columns = (rng.integers(-2, 3, (rng.integers(2, 30), 2)) for _ in range(2))
    total = 0 if is_hermitian else rows[0] - columns[0]
    symmetry = dm.Symmetry([rows, rows if is_hermitian else columns], [1, -1], [0, rng.choice([1, 2])], total)
    shape = tuple(map(len, symmetry.charges))
    array = (rng.standard_normal(shape) + (1j * rng.standard_normal(shape) if seed % 2 else 0)) * allowed(
        symmetry, shape
    )
    array = array + array.conj().T if is_hermitian else array
    tensor = dm.asarray(wrap(array), symmetry=symmetry)
    return (tensor.T, array.T) if seed % 3 == 0 else (tensor, array)


def assert_close(actual, expected):
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, atol=1e-11)


def computed(place, tensors, models):
    _, run = place.run(list(tensors), spreads=False)
    for tensor, result, model in zip(tensors, run.results, models, strict=True):
        assert (result.shape, result.dtype) == (model.shape, model.dtype)
        assert_holds(tensor.symmetry, result)
    return run.results


def check_factorisations(place, seed, wrap=np.asarray):
    tensor, array = block_diagonal(seed, wrap=wrap)
    for mode in ("reduced", "complete"):
        q, r = computed(place, np.linalg.qr(tensor, mode), np.linalg.qr(array, mode))
        assert_close(q @ r, array)
        assert_close(q.conj().T @ q, np.eye(q.shape[1]))
        assert not np.tril(r, -1).any()
    for is_full in (False, True):
        expected = np.linalg.svd(array, is_full)
        u, s, vh = computed(place, np.linalg.svd(tensor, is_full), expected)
        assert_close(s, expected.S)
        assert_close(u[:, : len(s)] * s @ vh[: len(s)], array)
        assert_close(u.conj().T @ u, np.eye(u.shape[1]))
        assert_close(vh @ vh.conj().T, np.eye(len(vh)))
    assert_close(np.linalg.svdvals(tensor).compute(**place.options), expected.S)

    tensor, array = block_diagonal(seed, is_hermitian=True, wrap=wrap)
    values, vectors = computed(place, np.linalg.eigh(tensor), np.linalg.eigh(array))
    assert_close(values, np.linalg.eigvalsh(array))
    assert_close(vectors * values @ vectors.conj().T, array)
    assert_close(np.linalg.eigvalsh(tensor, "U").compute(**place.options), values)


@pytest.mark.parametrize("seed", slow_unless(range(24), range(3)))
def test_factors_are_numpys(seed):
    check_factorisations(Place(), seed)


@pytest.mark.slow
def test_factors_are_numpys_when_spread(place):
    with in_miniature():
        check_factorisations(place, 31)


def test_sectors_go_to_several_devices_in_one_step(cluster):
    charges = np.arange(120) % 12
    array = np.random.default_rng(0).random((120, 120)) * (charges[:, None] == charges)
    q, r = np.linalg.qr(dm.asarray(array, symmetry=dm.Symmetry([charges, charges], [1, -1])))
    plan, run = cluster.run([q @ r])
    assert_cut(plan, "qr of sectors")
    assert_close(run.results[0], array)


@pytest.mark.parametrize(("sizes", "is_shared"), [([50, 60, 55, 52], True), ([150, 20, 20], False)])
def test_threads_share_out_the_sectors_unless_one_outweighs_the_rest(sizes, is_shared, spy):
    charges = np.repeat(range(len(sizes)), sizes)
    array = np.random.default_rng(0).random((len(charges),) * 2) * (charges[:, None] == charges)
    shared = spy(sectors, "share_out")
    with threads.limit_threads(2):
        u, s, vh = np.linalg.svd(dm.asarray(array, symmetry=dm.Symmetry([charges, charges], [1, -1])))
    assert bool(shared) == is_shared
    assert_close(s.compute(), np.linalg.svdvals(array))
    assert_close(u.compute() * s.compute() @ vh.compute(), array)


def test_truncation_works_across_sectors():
    tensor, array = block_diagonal(4)
    u, s, vh = np.linalg.svd(tensor, full_matrices=False)
    truncated = u[:, :3] * s[:3] @ vh[:3]
    left, values, right = np.linalg.svd(array)
    assert_close(truncated.compute(), left[:, :3] * values[:3] @ right[:3])
    assert truncated.nbytes <= tensor.nbytes < array.nbytes / 2


def test_without_values_an_svd_is_dense():
    tensor, array = block_diagonal(4)
    u, s, _ = dm.jit(lambda x: np.linalg.svd(x, full_matrices=False))(tensor)
    assert u.symmetry is None
    assert_close(s.compute(), np.linalg.svdvals(array))


def test_values_take_memory_in_proportion_to_the_blocks():
    charges = np.arange(4000) // 4
    x = dm.symbol((4000, 4000), symmetry=dm.Symmetry([charges, charges], [1, -1]))
    assert dm.plan(np.linalg.eigvalsh(x), machine=dm.Machine(1, 1)).peak_bytes < 20 * x.nbytes
