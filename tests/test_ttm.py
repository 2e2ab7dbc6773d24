"""The sparse kernels, through `prepared.Ttm` and in one process."""

import pickle

import numpy as np
import pytest
import scipy.sparse
from arrays import assert_same, sample
from hypothesis import given, settings
from hypothesis import strategies as st
from sparse_cases import METHODS, SPECIAL, by_numpy, scattered, tensors
from targets import needs_gpu
from threadpoolctl import threadpool_limits

import daskmap as dm
from daskmap.kernels.sparse import choice
from daskmap.prepared import Ttm
from daskmap.program.pattern import Pattern


def check(device, tensor, dense, u, mode, method):
    made = Ttm(tensor, mode, method=method)(device.put(u))
    assert_same(device.get(made.todense()), by_numpy(dense, u, mode))
    return made


@pytest.mark.parametrize("method", METHODS)
def test_each_kernel_matches_numpy_on_every_mode(device, method):
    @settings(max_examples=8 if device.gpu else 25)
    @given(tensors(), st.sampled_from([1, 3, 16, 37, 300]))
    def on_every_mode(case, rank):
        for mode, extent in enumerate(case[1].shape):
            check(device, *case, sample((extent, rank), case[1].dtype), mode, method)

    on_every_mode()


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("name", SPECIAL)
def test_empty_tensors_empty_slices_and_one_giant_fibre(device, name, method):
    tensor, dense = SPECIAL[name]()
    for mode, extent in enumerate(dense.shape):
        for rank in (0, 3):
            check(device, tensor, dense, sample((extent, rank)), mode, method)


@pytest.mark.parametrize("method", METHODS)
def test_a_semi_sparse_result_is_an_input(device, method):
    tensor, dense = scattered((5, 6, 7, 4), 90)
    for mode, rank in ((2, 3), (3, 2), (0, 5)):
        u = sample((dense.shape[mode], rank))
        tensor, dense = check(device, tensor, dense, u, mode, method), by_numpy(dense, u, mode)
    assert (tensor.sparse_axes, tensor.shape) == ((1,), (5, 6, 3, 2))


@pytest.mark.parametrize("method", METHODS)
def test_a_single_column_of_float32(device, method):
    """On a GPU, its teams have one thread, and the stand-in checks that those spill no registers."""
    check(device, *scattered((2, 3, 200), 500, "float32"), sample((200, 1), "float32"), 2, method)


@pytest.mark.parametrize("dtypes", ["ll", "bB", "??", "fD", "Fl", "lf"])
def test_dtypes_are_numpys(device, dtypes):
    check(device, *scattered((5, 6, 7), 90, dtypes[0]), sample((6, 3), dtypes[1]), 1, "coordinate")


@pytest.mark.parametrize("method", METHODS)
def test_what_is_not_a_number_stays_in_its_own_fibres(device, method):
    u = np.array([[np.nan], [np.inf], [2.0], [np.nan]])
    made = Ttm(scipy.sparse.eye_array(3, 4), 1, method=method)(device.put(u))
    np.testing.assert_array_equal(device.get(made.data), u[:3])


@pytest.mark.parametrize("method", METHODS)
def test_threads_and_prefetching_change_nothing(method):
    matrix, u = scipy.sparse.random_array((30_000, 9000), density=1e-3, rng=0), sample((9000, 70))
    with threadpool_limits(2):
        np.testing.assert_allclose(Ttm(matrix, 1, method=method)(u).todense(), matrix @ u, atol=1e-12)


@pytest.mark.parametrize("method", METHODS)
def test_out_takes_the_result_wherever_it_lies(device, method):
    tensor, dense = scattered((6, 6), 60)
    product, u = Ttm(tensor, 1, method=method), sample((6, 4))
    first = product(device.put(2 * u))
    assert product(device.put(u), out=first) is first
    assert_same(device.get(first.todense()), dense @ u)
    for out in (device.put(u), device.put(u, slack=3)):
        assert product(out, out=out).data is out
        assert_same(device.get(out), dense @ u)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda t, p: Ttm(t, 3), ValueError, "mode: axis 3 is out of bounds"),
        (lambda t, p: Ttm(t, 0, method="csf"), ValueError, "one of 'hierarchical', 'unfolded', 'coordinate'"),
        (lambda t, p: Ttm(np.ones((2, 2)), 0), TypeError, "must be a sparse array"),
        (lambda t, p: Ttm(p(np.ones((5, 2))), 1), ValueError, "axis 1 is dense"),
        (lambda t, p: p(np.ones((2, 5))), ValueError, r"shape \(5, rank\), not \(2, 5\). Pass its transpose"),
        (lambda t, p: p(np.ones(5)), ValueError, r"shape \(5, rank\)"),
        (lambda t, p: p([[1]] * 5), TypeError, "NumPy or CuPy array"),
        (lambda t, p: p(np.ones((5, 2)), out=np.ones((p.fibres, 3))), ValueError, "out has shape"),
        (lambda t, p: p(np.ones((5, 2)), out=np.ones((p.fibres, 2), "f")), TypeError, "of dtype float64"),
        (lambda t, p: p(np.ones((5, 2)), out=np.broadcast_to(1.0, (p.fibres, 2))), ValueError, "read-only"),
        (lambda t, p: p(np.ones((5, 2)), out=Ttm(t, 0)(np.ones((4, 2)))), ValueError, "other fibres"),
    ],
)
def test_a_wrong_call_says_why(call, error, message):
    tensor, _ = scattered((4, 5, 6), 30)
    with pytest.raises(error, match=message):
        call(tensor, Ttm(tensor, 1))


@given(st.lists(st.sampled_from([1, 3, 2**20, 2**31, 2**63 - 1]), min_size=1, max_size=5), st.randoms())
def test_entries_sort_as_pythons_tuples_do_at_any_extents(extents, random):
    places = [tuple(random.choice([0, n // 3, n // 2, n - 1]) for n in extents) for _ in range(40)]
    pattern, counts = Pattern.of(list(np.array(places).T), np.ones(40), tuple(extents))
    assert list(map(tuple, pattern.coords.T.tolist())) == sorted(set(places))
    assert counts.tolist() == [places.count(each) for each in sorted(set(places))]
    order = tuple(random.sample(range(len(extents)), len(extents)))
    turned, _ = pattern.transpose(order)
    assert turned.coords.T.tolist() == sorted([each[axis] for axis in order] for each in set(places))


def test_a_result_lists_its_entries_in_order_and_survives_a_pickle():
    tensor, dense = scattered((4, 5, 6), 30)
    made = pickle.loads(pickle.dumps(Ttm(tensor, 1)(u := sample((5, 3)))))
    listed, expected = made.tocoo(), by_numpy(dense, u, 1)
    assert listed.coords.shape == (3, made.nnz) and listed.coords.T.tolist() == sorted(listed.coords.T.tolist())
    assert_same(listed.data, expected[tuple(listed.coords)])
    assert_same(listed.todense(), expected)
    with pytest.raises(TypeError, match="would densify"):
        np.asarray(made)


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
def test_a_numpy_matrix_is_taken_as_an_array_and_a_masked_one_is_refused():
    (tensor, dense), u = scattered((4, 5, 6), 30), sample((5, 2))
    assert_same(Ttm(tensor, 1)(np.asmatrix(u)).todense(), by_numpy(dense, u, 1))
    with pytest.raises(TypeError, match="not MaskedArray"):
        Ttm(tensor, 1)(np.ma.array(u))


def test_a_memory_map_as_out_is_the_results_data(tmp_path):
    (tensor, dense), u = scattered((4, 5, 6), 30), sample((5, 2))
    product = Ttm(tensor, 1)
    out = np.memmap(tmp_path / "out", float, "w+", shape=(product.fibres, 2))
    made = product(u, out=out)
    assert made.data is out
    assert_same(made.todense(), by_numpy(dense, u, 1))


def test_a_dense_tensor_has_the_same_product():
    (_, dense), u = scattered((4, 5, 6), 30), sample((5, 2))
    assert_same(dm.ttm(dense, u, 1).compute(), by_numpy(dense, u, 1))


def test_the_shipped_tree_is_data_and_its_choice_depends_on_the_tensor():
    def leaves(node):
        if not isinstance(node, choice.Split):
            return {node}
        assert node.feature in choice.Features._fields
        return leaves(node.at_most) | leaves(node.above)

    assert len(leaves(choice._load_tree(gpu=False).root)) > 1
    assert Ttm(scattered((4, 5), 9)[0], 0, method="coordinate").method_for(np.ones((4, 2))) == "coordinate"


@pytest.mark.parametrize("method", METHODS)
def test_a_program_runs_each_kernel_on_tiles(device, method):
    (tensor, dense), u, v = SPECIAL["one giant fibre"](), sample((700, 5)), sample((4, 2))
    chain = dm.ttm(dm.ttm(tensor, device.put(u), 2, method=method), v, 1, method=method)
    mttkrp = dm.einsum("ijk,jr,kr->ir", tensor, sample((4, 5)), u)
    sampled = dm.einsum("ijk,jr,kr->ij", tensor, sample((4, 5)), u).todense()
    made = dm.compute(chain, chain.todense(), mttkrp, sampled, machine=dm.Machine(1, 3), spread=True)
    for each in (made[0].todense(), made[1]):
        assert_same(each, by_numpy(by_numpy(dense, u, 2), v, 1))
    assert_same(made[2], np.einsum("ijk,jr,kr->ir", dense, sample((4, 5)), u))
    assert_same(made[3], np.einsum("ijk,jr,kr->ij", dense, sample((4, 5)), u))


@pytest.mark.gpu
@needs_gpu
def test_cupys_sparse_matrices_are_inputs():
    import cupy

    from daskmap.kernels.sparse.unfolded import _csr_matrix

    host, u = scattered((9, 8), 30)[0].tocsr(), sample((8, 3))
    matrix = _csr_matrix(*map(cupy.asarray, (host.data, host.indices, host.indptr)), 8)
    assert_same(dm.matmul(matrix, u).compute(like=matrix.data).get(), host @ u)
    assert_same(Ttm(matrix, 1)(cupy.asarray(u)).todense().get(), host @ u)
