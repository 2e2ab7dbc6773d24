"""The kernels of batched GEMM, through `prepared.GemmBatch` and `einsum`."""

import pickle
import threading

import numpy as np
import pytest
from arrays import assert_same, sample
from batch_cases import assert_all_same, operands
from hypothesis import given, settings
from hypothesis import strategies as st
from targets import GPUS, needs_gpu
from threadpoolctl import threadpool_limits

import daskmap as dm
from daskmap.kernels.contraction import Contract, cutensor
from daskmap.kernels.gemm_batch import batching, cpu, cuda, persistent, selection, stacks, tiling
from daskmap.kernels.gemm_batch.arguments import Scaling
from daskmap.kernels.gemm_batch.matrices import ListedMatrices
from daskmap.kernels.gemm_batch.shapes import Pairs, Shapes, estimate_work
from daskmap.kernels.transfer import to_device
from daskmap.prepared import GemmBatch

DTYPES = ["float32", "float64", "complex64", "complex128"]
HEURISTICS = [batching.group_singly, batching.group_by_threshold, batching.group_in_pairs]

extents = st.integers(0, 20) | st.integers(0, 140)
sizes = st.lists(st.tuples(extents, extents, extents), max_size=6)


def pairs_of(sizes):
    table = np.array(sizes, np.int64).reshape(-1, 3)
    return Pairs(Shapes.of(table[:, [0, 2]]), Shapes.of(table[:, [2, 1]]))


def placed(device, matrices, form):
    put = device.put
    if form == "packed":
        ragged = dm.Ragged.pack(matrices)
        return dm.Ragged(put(ragged.data), ragged.shapes)
    forms = [lambda x: put(x, 3), lambda x: put(x.T).T, lambda x: put(x[::-1])[::-1]]
    return [forms[n % 3](x) if form == "mixed" else put(x.repeat(2, 1))[:, ::2] for n, x in enumerate(matrices)]


@pytest.mark.parametrize("dtype", DTYPES)
def test_any_batch_matches_numpy(device, dtype):
    turned = st.just(dtype in DTYPES[1::2]) if device.gpu else st.booleans()  # Each pair is a kernel of its own there.
    forms = st.sampled_from(["packed", "mixed", "strided"])
    factors = st.sampled_from([1, 0, -2, 0.5, *[1 - 2j] * dtype.startswith("complex")])

    @settings(max_examples=12 if device.gpu else 60)
    @given(sizes, st.tuples(turned, turned), st.tuples(forms, forms, forms), factors, factors)
    def check(sizes, transposes, forms, alpha, beta):
        *given, products = operands([(1, 1, 1), *sizes], dtype, transposes)
        a, b, c = map(placed, [device] * 3, given, forms)
        batch = GemmBatch(a, b, transpose_a=transposes[0], transpose_b=transposes[1])
        assert_all_same(batch(a, b), products)
        expected = [alpha * product + beta * addend for product, addend in zip(products, given[2], strict=True)]
        assert batch(a, b, c, alpha=alpha, beta=beta, out=c) is c
        assert_all_same(c, expected)

    check()


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_block_of_registers_and_every_edge_is_right(device, dtype):
    sizes = [(m, n, 3) for m in range(1, 10) for n in range(1, 67, 1 if m == 3 else 7)] + [(5, 9, 129), (9, 70, 300)]
    transposes = [(dtype in DTYPES[1::2],) * 2] if device.gpu else [(False, False), (True, True)]
    for turned in transposes:
        a, b, _, products = operands(sizes, dtype, turned)
        a, b = (placed(device, each, "packed") for each in (a, b))
        assert_all_same(GemmBatch(a, b, transpose_a=turned[0], transpose_b=turned[1])(a, b), products)


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize("threads", tiling.THREAD_COUNTS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_each_tile_shape_and_heuristic_is_right_on_a_gpu(dtype, threads, monkeypatch):
    dtype, transposes = np.dtype(dtype), (threads == 128, dtype in DTYPES[1::2])
    a, b, c, products = operands([(130, 129, 19), (1, 70, 40), (33, 2, 0), (17, 17, 1)], dtype, transposes)
    a, b, c = (ListedMatrices.of(tuple(to_device(x, gpu=True) for x in each), "") for each in (a, b, c))
    pairs = Pairs(a.shapes, b.shapes, transposes)
    shapes, source = persistent.shapes_for(dtype, threads), persistent.source
    monkeypatch.setattr(persistent, "source", lambda *given: source(dtype, threads, tuple(shapes), transposes))
    monkeypatch.setattr(cuda, "_enough_threads", lambda device: 2 * threads)
    for shape in shapes:
        for heuristic, order in zip(HEURISTICS[1:], GPUS * 2, strict=False):
            if order != "CUDA":
                monkeypatch.setattr("host_cuda.backwards", order.endswith("backwards"))
            kernel = cuda.CudaKernel(pairs, np.arange(4), dtype, cuda.Policy(threads, shape, heuristic))
            out = c.pack(dtype)
            assert kernel.schedule.groups < len(kernel.schedule.tiles)
            kernel(a.locate(dtype), b.locate(dtype), Scaling(2, -1, out.data), out.data)
            assert_all_same([out[n] for n in range(4)], [2 * p - c[n].get() for n, p in enumerate(products)])


@given(
    st.lists(st.tuples(*[st.integers(1, 300)] * 2, st.integers(0, 600)), min_size=1, max_size=30),
    st.sampled_from([None, *selection.POLICIES.values()]),
    st.sampled_from([256, 4096, 1e5]),
    st.sampled_from(DTYPES),
)
def test_the_tiles_of_any_schedule_cover_each_result_once(sizes, choices, enough, dtype):
    pairs, every = pairs_of(sizes), np.arange(len(sizes))
    on_gpu, threads = cuda.schedule(pairs, every, np.dtype(dtype), enough, choices)
    assert set(on_gpu.tiles[:, tiling.SHAPE]) <= set(persistent.shapes_for(np.dtype(dtype), threads))
    assert (np.diff(on_gpu.starts) > 0).all()
    for schedule in (on_gpu, cpu.schedule(pairs, every)):
        counts = [np.zeros(size[:2], int) for size in sizes]
        for start, stop in zip(schedule.starts, schedule.starts[1:], strict=False):
            for product, top, left, shape in schedule.tiles[start:stop]:
                rows, columns = tiling.SHAPES[shape]
                tile = counts[product][top : top + rows, left : left + columns]
                assert tile.size
                tile += 1
        assert all((each == 1).all() for each in counts)


@pytest.mark.parametrize(
    ("count", "shape", "threads"),
    [(4, (16, 16), 256), (16, (32, 32), 256), (200, (64, 128), 256), (600, (64, 128), 128)],
)
def test_tiles_grow_while_the_launch_has_threads_enough(count, shape, threads):
    pairs = pairs_of([(128, 128, 512)] * count + [(9, 9, 512)])
    schedule, chosen = cuda.schedule(pairs, np.arange(count + 1), np.dtype("f"), 65_536, cuda.Policy())
    shapes = dict(schedule.tiles[:, [tiling.PRODUCT, tiling.SHAPE]].tolist())
    assert (tiling.SHAPES[shapes[0]], tiling.SHAPES[shapes[count]], chosen) == (shape, (16, 16), threads)


def test_the_heuristics_batch_short_sums_but_leave_blocks_enough():
    def sums(heuristic, k, fewest):
        k = np.array(k)
        schedule = heuristic(tiling.cover(np.arange(len(k)), k * 0 + 1, k * 0 + 1, k * 0), k, fewest)
        return [each.tolist() for each in np.split(k[schedule.tiles[:, tiling.PRODUCT]], schedule.starts[1:-1])]

    assert sums(batching.group_by_threshold, [512, 128, 128, 64, 64, 64, 64], 1) == [[512], [128, 128], [64] * 4]
    assert sums(batching.group_by_threshold, [8] * 8, 4) == [[8, 8]] * 4
    assert sums(batching.group_in_pairs, [10, 40, 20, 30, 50], 1) == [[50, 10], [40, 20], [30]]
    assert sums(batching.group_in_pairs, [10, 40, 20, 30], 3) == [[40, 10], [30], [20]]


def test_threads_get_groups_of_equal_work():
    sizes = np.random.default_rng(0).integers(1, 33, (3000, 3))
    schedule = cpu.schedule(pairs_of(sizes), np.arange(len(sizes)))
    costs = estimate_work(*sizes.T)
    shares = np.add.reduceat(costs, schedule.starts[:-1])
    assert schedule.groups > 100 and abs(shares - shares.mean()).max() <= costs.max()


def test_many_threads_and_callers_share_one_batch():
    a, b, _, products = operands(np.random.default_rng(0).integers(1, 90, (100, 3)).tolist())
    batch, expected, results = GemmBatch(a, b), dm.Ragged.pack(products).data, []
    with threadpool_limits(4):
        callers = [
            threading.Thread(target=lambda: results.extend(batch(a, b).data.copy() for _ in range(20))) for _ in "abc"
        ]
        for step in (threading.Thread.start, threading.Thread.join):
            list(map(step, callers))
    assert len(results) == 60 and all(np.array_equal(each, expected) for each in results)


def test_large_products_go_to_the_library_beside_small_ones(device, monkeypatch):
    monkeypatch.setattr(cuda, "is_large", cpu.is_large)
    a, b, c, products = operands([(3, 4, 5), (600, 610, 620), (2, 2, 2)], "float32")
    given = [placed(device, each, "packed") for each in (a, b, c)]
    batch = GemmBatch(*given[:2])
    assert batch._batch._large == [1]
    expected = [2 * p + 3 * x for p, x in zip(products, c, strict=True)]
    assert_all_same(batch(*given, alpha=2, beta=3, out=given[2]), expected)


@pytest.mark.parametrize(
    "dtypes",
    [("int32",) * 2, ("bool",) * 2, ("float16",) * 2, ("longdouble",) * 2, ("int8", "float32"), (">f8", "complex64")],
    ids=str,
)
def test_other_and_mixed_dtypes_are_numpys(dtypes):
    a = [sample(shape, dtypes[0]) for shape in [(2, 3), (4, 0)]]
    b = [sample(shape, dtypes[1]) for shape in [(3, 5), (0, 1)]]
    assert_all_same(GemmBatch(a, b)(a, b), [x @ y for x, y in zip(a, b, strict=True)])
    assert_all_same(dm.gemm_batch(a, b).compute(), [x @ y for x, y in zip(a, b, strict=True)])


@pytest.mark.filterwarnings("ignore:invalid value")
def test_special_values_stay_in_their_own_rows_and_beta_0_reads_nothing(device):
    a, b, c, _ = operands([(3, 5, 4), (2, 2, 2)], "float32")
    a[0][1, 2], b[0][2], c[0][...] = np.inf, 1, np.nan
    given = [placed(device, each, "packed") for each in (a, b, c)]
    expected = [2 * x @ y for x, y in zip(a, b, strict=True)]
    assert_all_same(GemmBatch(*given[:2])(*given, alpha=2, out=given[2]), expected)


def test_a_pickled_batch_outlives_its_original(device):
    a, b, _, products = operands([(3, 4, 5)] * 2, "float32")
    a, b = (device.put(np.array(each)) for each in (a, b))
    original = GemmBatch(a, b)
    pickled = pickle.dumps(original)
    for table in original._batch._kernel._tables:
        table[...] = 0
    assert_all_same(pickle.loads(pickled)(a, b), products)


@pytest.mark.gpu
@needs_gpu
def test_a_batch_refuses_arrays_of_another_gpu_than_the_current_one(monkeypatch):
    a = to_device(np.ones((2, 3, 3)), gpu=True)
    batch = GemmBatch(a, a)
    monkeypatch.setattr("cupy.cuda.runtime.getDevice", lambda: 1)
    for call in (batch, GemmBatch):
        with pytest.raises(ValueError, match="on GPU 0, and the current one is 1"):
            call(a, a)


def test_an_empty_batch_gives_an_empty_sequence():
    assert list(GemmBatch([], [])([], [])) == list(dm.gemm_batch([], []).compute()) == list(dm.Ragged([], [])) == []


@pytest.mark.parametrize("form", [dm.Ragged.pack, list, np.array])
def test_out_may_be_an_operand(form):
    a, b, _, products = operands([(70, 70, 70)] * 3)
    a = form(a)
    GemmBatch(a, b)(a, b, out=a)
    assert_all_same(a, products)


def test_out_may_overlap_a_list_or_cs_in_part():
    a, b, c, products = operands([(9, 9, 9)] * 3)
    memory = np.concatenate([*a, a[0]], axis=None)
    early, late = (dm.Ragged(memory[start:][:243], [(9, 9)] * 3) for start in (0, 81))
    assert_all_same(GemmBatch(a, b)(list(early), b, out=late), products)
    early.data[:] = dm.Ragged.pack(c).data
    assert_all_same(GemmBatch(a, b)(a, b, early, beta=1, out=late), np.add(products, c))


A, B, C, _ = operands([(2, 3, 4), (5, 6, 7)])
FROZEN = dm.Ragged(np.frombuffer(bytes(288)), [(2, 3), (5, 6)])


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda f: GemmBatch(A, B[:1]), ValueError, "As has 2 matrices and Bs has 1"),
        (lambda f: GemmBatch(A, [B[0]] * 2), ValueError, r"pair 1 .* \(5, 7\) has 7 columns.* \(4, 3\) has 4 rows"),
        (lambda f: dm.gemm_batch(A, B, transpose_b=True), ValueError, r"pair 0 .*\(4, 3\), transposed, has 3 rows"),
        (lambda f: dm.gemm_batch(A, B, transpose_a="N"), TypeError, "True or False for the whole batch"),
        (lambda f: GemmBatch(A, B, transpose_b=[False] * 2), TypeError, "transpose_b must be True or False"),
        (lambda f: f(A[::-1], B), ValueError, r"As\[0\] has shape \(5, 7\), but the batch was prepared for .*\(2, 4\)"),
        (lambda f: f(A, [B[0], B[1][0]]), ValueError, r"Bs\[1\] has shape \(6,\), so it is not a matrix"),
        (lambda f: f(A[0], B), ValueError, r"As has shape \(2, 4\). Give a list"),
        (lambda f: f(A, None), TypeError, "Bs must be a list"),
        (lambda f: f(A, B, A, beta=1), ValueError, r"Cs\[0\] has shape \(2, 4\), but the products have shape \(2, 3\)"),
        (lambda f: dm.gemm_batch(A, B, C[:1]), ValueError, "Cs has 1 matrices, but the products have 2"),
        (lambda f: f(A, B, beta=1), ValueError, "no Cs"),
        (lambda f: f(A, B, alpha=[1, 2]), TypeError, "one number"),
        (lambda f: f(A, B, alpha=1j), TypeError, "do not fit the batch's float64"),
        (lambda f: f([x + 0j for x in A], B), TypeError, "As has dtype complex128"),
        (lambda f: f([A[0], A[1].astype(str)], B), TypeError, r"As\[1\] has dtype <U"),
        (lambda f: f([A[0], np.ma.array(A[1])], B), TypeError, r"As\[1\] is masked"),
        (lambda f: f(list(map(dm.asarray, A)), B), TypeError, "use daskmap.gemm_batch"),
        (lambda f: f(A, B, out=[x.astype("f") for x in C]), TypeError, "out has dtype float32"),
        (lambda f: f(A, B, out=[x.tolist() for x in C]), TypeError, "a list of arrays"),
        (lambda f: f(A, B, out=FROZEN), ValueError, "read-only"),
        (lambda f: dm.Ragged(np.zeros(5), [(2, 3)]), ValueError, r"need \(6,\)"),
        (lambda f: dm.Ragged(np.zeros(6), [(-2, -3)]), ValueError, "negative"),
        (lambda f: dm.Ragged(np.zeros(6), (2, 3)), ValueError, "pairs of integers"),
        (lambda f: dm.Ragged(np.zeros(0), [(2**30, 2**30)] * 16), dm.LimitExceeded, "elements"),
        (lambda f: dm.sum(FROZEN), TypeError, r"as its \.data"),
        (lambda f: FROZEN[2], IndexError, "no matrix 2 among 2"),
    ],
)
def test_a_bad_call_names_its_cause(call, error, words):
    with pytest.raises(error, match=words):
        call(GemmBatch(A, B))


@pytest.mark.parametrize(
    ("shapes", "axes", "dtype"),
    [
        ([(1100, 3, 5), (1100, 5, 4)], [(0, 1, 2), (0, 1, 2)], "complex128"),
        ([(9000, 2, 3), (9000, 4, 3)], [(0, 1, 2), (0, 2, 1)], "float64"),
        ([(2, 8200, 3, 2), (2, 8200, 3, 4)], [(0, 1, 3, 2), (0, 1, 2, 3)], "complex64"),
    ],
)
def test_matmul_of_many_small_matrices_takes_this_kernel(shapes, axes, dtype, spy):
    a, b = (sample(shape, dtype).transpose(order) for shape, order in zip(shapes, axes, strict=True))
    calls = spy(stacks, "_plan")
    assert_same(dm.matmul(a, b).compute(), a @ b)
    assert calls


def test_stacks_with_several_loops_are_right(device, monkeypatch):
    monkeypatch.setattr(cutensor, "is_installed", lambda: False)
    a, b = sample((20, 60, 3, 4), "complex64"), sample((60, 20, 4, 2), "complex64")
    tiles, box = (device.put(a, 1), device.put(b)), tuple(map(range, (20, 60, 3, 2, 4)))
    stacks._plan.cache_clear()
    made = Contract(((0, 1, 2, 4), (1, 0, 4, 3)), (0, 1, 2, 3), a.dtype)(box, *tiles)
    assert_same(device.get(made), np.einsum("abik,bakj->abij", a, b))
    assert stacks._plan.cache_info().misses
