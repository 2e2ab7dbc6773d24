"""Sparse operands in mapped programs."""

import gc
import pickle

import numpy as np
import pytest
import scipy.sparse
import sparse
from allocations import with_peak
from arrays import assert_same, sample
from hypothesis import strategies as st
from places import Place, assert_results
from plans import labels_of, tasks_of
from programs import for_any
from sparse_cases import METHODS, SPECIAL, by_numpy, scattered

import daskmap as dm
from daskmap.io.sparse import inputs as inputs
from daskmap.lowering.graph import Compute
from daskmap.ops.sparse import product
from daskmap.program import pattern

SQUARE = Place(machine=dm.Machine(2, 2))


def check(place, tensors, expected, **options):
    """As `Place.check`, for results that may be sparse."""
    _, run = place.run(tensors, **options)
    results = [each.todense()[()] if isinstance(each, dm.SparseArray) else each for each in run.results]
    assert_results(tensors, results, expected)
    return run


@pytest.mark.parametrize("method", [None, *METHODS])
def test_each_kernel_matches_numpy_on_every_mode(place, method):
    tensor, dense = scattered((9, 12, 7, 10), 900)
    factors = [sample((extent, 5)) for extent in dense.shape]
    products = [dm.ttm(tensor, u, mode, method=method) for mode, u in enumerate(factors)]
    check(place, products, [by_numpy(dense, u, mode) for mode, u in enumerate(factors)])


@pytest.mark.parametrize("name", SPECIAL)
def test_empty_tensors_empty_slices_and_one_giant_fibre(cluster, name):
    tensor, dense = SPECIAL[name]()
    cases = [(sample((dense.shape[mode], 3)), mode) for mode in range(3)]
    products = [dm.ttm(tensor, *case, method=method) for case, method in zip(cases, METHODS, strict=True)]
    expected = [by_numpy(dense, *case) for case in cases]
    check(cluster, [*products, products[2].todense()], [*expected, expected[2]], spreads=dense.size > 0)


@st.composite
def einsums(draw):
    extents = dict(zip("ijklrs", draw(st.lists(st.integers(1, 6), min_size=6, max_size=6)), strict=True))
    own = draw(st.text("ijkl", min_size=1, max_size=4))
    terms = draw(st.lists(st.text("ijklrrss", max_size=3), max_size=3))
    terms.insert(position := draw(st.integers(0, len(terms))), own)
    names = draw(st.permutations(sorted(set("".join(terms)))))
    dtype = draw(st.sampled_from(["float64", "float64", "float32", "int64", "complex128", "bool"]))
    dense = [sample(tuple(map(extents.get, term)), dtype, seed) for seed, term in enumerate(terms)]
    operands = list(dense)
    operands[position], dense[position] = scattered(dense[position].shape, draw(st.sampled_from([0, 1, 9, 200])), dtype)
    return f"{','.join(terms)}->{''.join(names[: draw(st.integers(0, len(names)))])}", operands, dense


@for_any(einsums(), st.sampled_from([(1, 1), (2, 2), (1, 3)]), st.booleans(), quick=40, slow=120)
def test_any_einsum_with_a_sparse_operand_matches_numpy(case, machine, generates):
    subscripts, operands, dense = case
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(product, "MIN_GENERATED_SIZE", 0 if generates else np.inf)
        made = dm.einsum(subscripts, *operands)
        check(Place(machine=dm.Machine(*machine)), [made], [np.einsum(subscripts, *dense)], spreads=False)


def test_products_of_matrices_and_mttkrp_are_dense(place):
    (matrix, a), (tensor, t) = scattered((40, 30), 50), scattered((20, 9, 8), 400)
    x, y, b, c = sample((30, 6)), sample((5, 40)), sample((9, 4)), sample((8, 4))
    lazy = dm.asarray(matrix)
    made = [lazy @ x, y @ lazy, dm.asarray(y) @ matrix, np.exp(lazy.T @ y[0] / 9), dm.tensordot(x, matrix, (0, 1))]
    expected = [a @ x, y @ a, y @ a, np.exp(a.T @ y[0] / 9), (a @ x).T]
    place.check([*made, dm.einsum("ijk,jr,kr->ir", tensor, b, c)], [*expected, np.einsum("ijk,jr,kr->ir", t, b, c)])


def test_an_operand_without_repeats_is_read_once_to_build_a_program_and_once_to_run_it(spy):
    (tensor, dense), u = scattered((8, 9, 7), 200), sample((9, 3))
    tensor.sum_duplicates()
    dm.asarray(tensor)
    checksums = spy(inputs, "checksum")
    tensor.data *= 2
    assert_same(dm.ttm(tensor, u, 1).compute().todense(), by_numpy(2 * dense, u, 1))
    assert len(checksums) == 2


def test_repeated_entries_that_are_moved_apart_are_counted_anew():
    array = scipy.sparse.coo_array(([1.0, 2, 3], ([0, 0, 0], [0, 0, 0])), shape=(3, 3))
    assert dm.asarray(array).nnz == 1
    array.row[:] = [0, 1, 2]
    assert dm.asarray(array)._repr_html_() == dm.asarray(array.copy())._repr_html_()


@pytest.mark.parametrize("dense", [np.full((100, 100), 10.0), np.arange(300)[:, None] % 2 * np.ones(300)])
def test_a_mean_in_half_precision_does_not_overflow(dense):
    tensor = dm.asarray(scipy.sparse.coo_array(dense)).astype("float16")
    assert_same(tensor.mean().compute(), dense.astype("float16").mean())


def test_mttkrp_is_one_step():
    made = dm.einsum("ijk,ir,kr->jr", scattered((20, 9, 8), 90)[0], sample((20, 4)), sample((8, 4)))
    assert [label for label in labels_of(dm.plan(made)) if label != "load"] == ["sparse ijk,ir,kr->jr"]


def test_a_chain_of_products_sorts_once_and_each_layout_is_kept(place, spy):
    tensor, dense = scattered((8, 9, 7, 6), 500)
    lazy = dm.asarray(tensor)
    sorts = spy(pattern, "sort_permutation")
    for chain in (lazy, tensor):
        expected = dense
        for mode in (1, 3, 0):
            u = sample((dense.shape[mode], 2 + mode))
            chain, expected = dm.ttm(chain, u, mode), by_numpy(expected, u, mode)
        check(place, [chain], [expected])
    assert len(sorts) == 1 and "reorder" not in labels_of(dm.plan(chain))


def test_a_persisted_result_goes_on_along_any_mode(cluster):
    (tensor, dense), u = scattered((8, 9, 7), 300), sample((7, 4))
    kept, expected = dm.ttm(tensor, u, 2).persist(**cluster.options), by_numpy(dense, u, 2)
    dm.wait(kept)
    cases = [(sample((extent, 3)), mode) for mode, extent in enumerate(kept.shape)]
    check(cluster, [dm.ttm(kept, *case) for case in cases], [by_numpy(expected, *case) for case in cases])


def test_a_persisted_input_is_frozen_and_stays_on_the_workers(cluster):
    (tensor, dense), b, c = scattered((30, 9, 8), 900), sample((9, 4)), sample((8, 4))
    kept, b_kept = dm.persist(tensor, b, **cluster.options)
    tensor.data[:] = 0
    for _ in range(2):
        made, expected = dm.einsum("ijk,jr,kr->ir", kept, b_kept, c), np.einsum("ijk,jr,kr->ir", dense, b, c)
        assert cluster.check(made, expected).client_bytes == c.nbytes + expected.nbytes


def test_values_are_read_afresh_and_moved_nonzeros_are_noticed():
    matrix, x = scattered((6, 5), 12)[0].tolil(), sample((5, 2))
    lazy, place = dm.asarray(matrix), tuple(np.argwhere(matrix.toarray())[0])
    made = lazy @ x
    matrix[place] = 17
    assert_same(made.compute(), matrix @ x)
    matrix[place] = 0
    with pytest.raises(ValueError, match="have moved since this expression was built"):
        made.compute()
    assert_same((lazy @ x).compute(), matrix @ x)


@pytest.mark.parametrize("kind", ["array", "matrix"])
@pytest.mark.parametrize("name", ["coo", "csr", "csc", "bsr", "dia", "dok", "lil"])
def test_every_format_of_scipy_is_an_input(name, kind):
    dense, x = scattered((6, 8), 20)[1], sample((8, 2))
    matrix = getattr(scipy.sparse, f"{name}_{kind}")(dense)
    made = dm.matmul(matrix, x)
    assert_same(made.compute(), dense @ x)
    matrix *= 2
    assert_same(dm.matmul(matrix, x).compute(), 2 * dense @ x)
    assert_same(dm.compute(matrix)[0].todense(), 2 * dense)


@pytest.mark.parametrize("name", ["coo", "gcxs", "dok"])
def test_every_format_of_pydata_sparse_is_an_input(name):
    dense, u = scattered((6, 8, 3), 20)[1], sample((8, 2))
    tensor = sparse.COO.from_numpy(dense).asformat(name)
    assert_same(dm.ttm(tensor, u, 1).compute().todense(), by_numpy(dense, u, 1))


def test_layouts_go_with_their_array():
    matrix, _ = scattered((6, 5), 12)
    dm.matmul(matrix, np.ones(5)).compute()
    assert (key := id(matrix)) in inputs._contents_cache
    del matrix
    gc.collect()
    assert key not in inputs._contents_cache


@pytest.mark.parametrize(
    "function",
    [
        lambda t: -t * 2 / 4,
        lambda t: np.sqrt(abs(t)) ** 2,
        lambda t: t.transpose(2, 0, 1).astype("int32"),
        lambda t: (t > 1).sum(axis=(0, 2)),
        lambda t: t.T * sample((5, 1)),
        lambda t: sample((2, 1, 1, 1)) * t,
        lambda t: np.sum(t**2),
        lambda t: t.sum(1, keepdims=True),
        lambda t: t.mean(-1),
        lambda t: (square := t * t) + square,
        lambda t: t / (t * t).sum() / np.arange(1, 7),
        lambda t: t.conj().real,
    ],
)
def test_what_keeps_zeros_zero_stays_sparse(function):
    tensor, dense = scattered((4, 5, 6), 40)
    check(SQUARE, [pickle.loads(pickle.dumps(function(dm.asarray(tensor))))], [function(dense)], spreads=False)


@pytest.mark.parametrize(
    "function",
    [
        lambda t: t + 1, lambda t: dm.exp(t), lambda t: t + np.ones(5), lambda t: t @ t.T, np.asarray,
        lambda t: t * (2 * t),
        lambda t: t.max(), lambda t: t[0], lambda t: t.reshape(-1), lambda t: 1 / t, lambda t: t.to_dask(),
        lambda t: dm.apply(np.sum, t, shape=(), dtype=float), lambda t: dm.plan(t, into="t.zarr"),
        lambda t: dm.ttm(t, t.T, 1), lambda t: dm.ttm(np.ones((3, 4)), t, 1),
    ],
)  # fmt: skip
def test_an_operation_that_would_densify_says_so(function):
    with pytest.raises(TypeError, match=r"would densify.*todense\(\)"):
        function(dm.asarray(scattered((4, 5), 9)[0]))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda t: dm.ttm(t, np.ones((4, 2)), 1), ValueError, r"u must have shape \(5, rank\)"),
        (lambda t: dm.ttm(t, np.ones((4, 2)), 2), ValueError, "mode: axis 2 is out of bounds"),
        (lambda t: dm.ttm(t, np.ones((4, 2)), 0, method="fast"), ValueError, "method must be"),
        (lambda t: dm.asarray(sparse.full((2, 2), 1.0)), ValueError, "fill_value is 1.0"),
        (lambda t: dm.persist(t, checkpoint="t.zarr"), TypeError, "only dense tensors"),
        (lambda t: dm.asarray(scipy.sparse.csr_array(([1, 2], [0, 1], [0, 10**8, 2]))), ValueError, "damaged"),
        (
            lambda t: setattr((y := dm.compute(t)[0]).data, "shape", (1, -1)) or dm.asarray(y),
            ValueError,
            "data of shape",
        ),
        (lambda t: t.coords[0].fill(9) or dm.asarray(t), ValueError, "damaged"),
        (lambda t: [t := dm.asarray(t) * 2 for _ in range(999)], dm.LimitExceeded, "one sparse tensor"),
    ],
)
def test_a_mistake_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call(scattered((4, 5), 9)[0])


def test_time_and_memory_follow_the_nonzeros_where_extents_overflow():
    coords = np.array([[0, 2**50, 2**50], [2**40, 7, 7], [2, 0, 1]])
    tensor, u = scipy.sparse.coo_array(([1.0, 2.0, 3.0], tuple(coords)), (2**60, 2**60, 3)), sample((3, 2))

    def compute():
        return dm.compute(dm.ttm(tensor, u, 2), dm.einsum("ijk,kr->ir", tensor, u), dm.sum(tensor), **SQUARE.options)

    (made, rows, total), peak = with_peak(compute)
    assert (made.shape, made.nnz, rows.shape, total) == ((2**60, 2**60, 2), 4, (2**60, 2), 6) and peak < 50e6
    assert made.tocoo().coords.T.tolist() == [[0, 2**40, 0], [0, 2**40, 1], [2**50, 7, 0], [2**50, 7, 1]]
    assert_same(rows.data, np.array([u[2], 2 * u[0] + 3 * u[1]]))
    with pytest.raises(dm.DoesNotFit, match="tocoo"):
        made.todense()
    with pytest.raises(dm.LimitExceeded, match="todense"):
        dm.asarray(tensor).todense()


def test_the_rank_of_a_model_at_the_nonzeros_is_summed_in_blocks():
    (matrix, dense), v = scattered((300, 300), 40_000), sample((300, 256))
    run = check(SQUARE, [dm.einsum("ij,ir,jr->ij", matrix, v, v)], [dense * (v @ v.T)], memory="8 MiB")
    assert run.peak_bytes < 2**22


def test_a_product_is_dense_unless_it_would_be_vast_beside_its_operands():
    tall = scipy.sparse.coo_array(([1.0], ([7], [3])), (10**7, 50))
    assert dm.matmul(tall, dm.symbol((50, 4096))).sparse_axes == (0,)
    assert type(dm.matmul(scipy.sparse.coo_array((10**7, 10**7)), dm.symbol(10**7))) is dm.Tensor


def power_law(count=200_000, shape=(5000, 3000, 40_000)):
    rng = np.random.default_rng(0)
    coords = ((rng.zipf(1.6, count) - 1) % shape[0], (rng.zipf(1.4, count) - 1) % shape[1])
    return scipy.sparse.coo_array((np.ones(count), (*coords, rng.integers(shape[2], size=count))), shape)


@pytest.mark.slow
@pytest.mark.parametrize("machine", [(2, 2), (3, [3, 1, 2]), (8, 8)], ids=str)
@pytest.mark.parametrize("subscripts", ["ijk,kr->ijr", "ijk,jr,kr->ir", "ijk,ir->rjk"])
def test_the_busiest_device_has_little_more_than_the_mean_of_a_power_law_tensor(subscripts, machine):
    tensor = dm.asarray(power_law())
    factors = [dm.symbol((tensor.shape["ijk".index(term[0])], 1)) for term in subscripts.split("->")[0].split(",")[1:]]
    plan = dm.plan(dm.einsum(subscripts, tensor, *factors), machine=dm.Machine(*machine), spread=True)
    step = next(n for n, label in enumerate(labels_of(plan)) if label.startswith("sparse"))
    kernels = [t.work for t in tasks_of(plan) if isinstance(t.work, Compute) and t.phase.step == step]
    nonzeros = [kernel.operands[-1].shape[0] for kernel in kernels]
    assert len(nonzeros) == dm.Machine(*machine)._topology.devices and sum(nonzeros) == tensor.nnz
    assert max(nonzeros) <= 1.2 * np.mean(nonzeros)


def test_a_factor_enters_each_node_once_and_is_cut_by_rank_if_it_must_be():
    matrix, machine = scattered((2000, 1000), 400_000)[0], dm.Machine(4, 4)
    u = dm.symbol((1000, 1))
    plan = dm.plan(dm.ttm(matrix.tocsr()[:, :1000], u, 1), machine=machine, spread=True)
    assert (plan.inter_node_bytes, plan.intra_node_bytes) == (3 * u.nbytes, 12 * u.nbytes)

    (matrix, dense), wide = scattered((50, 3000), 400), sample((3000, 64))
    run = check(SQUARE, [dm.ttm(matrix, wide, 1)], [dense @ wide], memory=wide.nbytes * 3 // 4)
    assert run.peak_bytes < wide.nbytes
