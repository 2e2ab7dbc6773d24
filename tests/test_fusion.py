"""Chains of elementwise steps and reductions as one kernel, and as part of a contraction's task."""

import sys

import numpy as np
import pytest
from allocations import with_peak
from arrays import assert_same, sample
from hypothesis import given, settings
from hypothesis import strategies as st
from plans import labels_of, tasks_of

import daskmap as dm
from daskmap.kernels import formula
from daskmap.kernels.loops import reference

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

X, Y, Z = (sample((24, 24), seed=seed) / 4 for seed in range(3))
ROW = sample((24,))
OPERATIONS = [
    lambda a, b: a + b,
    lambda a, b: a * b,
    lambda a, b: 2 - a,
    lambda a, b: a / (b * b + 1),
    lambda a, b: np.maximum(a, b),
    lambda a, b: np.where((a > 0.5) & ~(b == 1), a, 0.25),
    lambda a, b: np.where(a, b, -a),
    lambda a, b: np.sqrt(abs(a) * 1.0),
    lambda a, b: a.astype(np.float32) * np.float64(0.1),
    lambda a, b: (a < b) * np.float32(3),
    lambda a, b: a**2,
    lambda a, b: np.sign(a),
]


@st.composite
def chains(draw):
    """Operands of mixed dtypes, strides and broadcasting, and a function of them that NumPy can run too."""
    shape = draw(st.lists(st.sampled_from([1, 2, 5, 19]), min_size=1, max_size=3))
    arrays = []
    for seed in range(draw(st.integers(1, 3))):
        own = [draw(st.sampled_from([n, n, n, 1])) for n in shape]
        array = sample(own, draw(st.sampled_from(["f8", "f8", "f4", "f4", "i4"])), seed)
        arrays.append(np.asarray(array, order=draw(st.sampled_from("CF")))[..., :: draw(st.sampled_from([1, -1]))])
    steps = draw(st.lists(st.tuples(st.sampled_from(OPERATIONS), st.integers(0, 9)), min_size=1, max_size=5))
    method = draw(st.sampled_from([None, None, "sum", "sum", "max", "min", "any"]))
    axes = tuple(draw(st.sets(st.integers(0, len(shape) - 1), min_size=1)))

    def function(*values):
        for operation, other in steps:
            values += (operation(values[-1], values[other % len(values)]),)
        return getattr(values[-1], method)(axes) if method else values[-1]

    return arrays, function


@pytest.mark.parametrize("is_generated", [True, False], ids=["generated", "in blocks"])
def test_random_chains_match_numpy(is_generated, device, monkeypatch):
    monkeypatch.setattr(formula, "MIN_GENERATED_SIZE", 1 if is_generated else 1e9)
    monkeypatch.setattr(reference, "BLOCK", 12)
    monkeypatch.setattr(reference, "_MAX_UNBLOCKED_BYTES", 0)
    monkeypatch.setattr(reference, "_CROSSING_SIDE", 3)

    @settings(max_examples=40 if device.gpu else 100)
    @given(chains())
    def check(chain):
        arrays, function = chain
        tensors = [dm.asarray(device.put(array) if device.gpu else array) for array in arrays]
        assert_same(function(*tensors).compute(), function(*arrays))

    check()


def gelu(x):
    return 0.5 * x * (1 + np.tanh(0.8 * (x + 0.045 * x * x * x)))


@pytest.mark.parametrize(
    ("function", "labels"),
    [
        (lambda x, y: np.exp(x - y).sum(1), ["subtract+exp+sum"]),
        (lambda x, y: gelu(x.T + y), ["add+8 more+multiply"]),
        (lambda x, y: (x[:, :, None] * y).max(1), ["multiply+max"]),
        (lambda x, y: (x * 1j + y).astype(np.complex64).sum(), ["multiply+add+astype+sum"]),
        (lambda x, y: x * np.exp(y.sum(0)), ["sum", "exp", "multiply"]),
        (lambda x, y: (e := np.exp(x + y)) / e.sum(1, keepdims=True), ["add+exp", "sum", "divide"]),
        (lambda x, y: (e := np.exp(x)) + e.T, ["exp", "add"]),
    ],
)
def test_a_chain_is_one_step_unless_that_would_repeat_work(function, labels, place):
    tensor = function(dm.asarray(X), dm.asarray(Y))
    assert labels_of(dm.plan(tensor, **place.options)) == labels
    place.check(tensor, function(X, Y))


def test_a_result_is_kept_and_scalars_share_a_plan(tiling):
    for scale in (2.0, -3.0):
        inner = dm.asarray(X) * scale + 1
        tiling.check([inner, (inner * inner - scale).sum(0)], [X * scale + 1, ((X * scale + 1) ** 2 - scale).sum(0)])


def test_a_long_loop_fuses_in_stretches():
    x, expected = dm.asarray(X), X
    for _ in range(500):
        x, expected = x * 0.5 + Y, expected * 0.5 + Y
    assert len(labels_of(dm.plan(x))) == 16
    assert_same(x.compute(), expected)


def test_a_sum_of_many_products_holds_few_at_once():
    def peak(count):
        return dm.plan(sum(dm.symbol((4096, 1)) @ dm.symbol((1, 4096)) for _ in range(count))).peak_bytes

    assert peak(8) < 1.01 * peak(3)


def test_steps_stay_apart_where_only_that_fits(whole_tensors):
    """Fused, the first two operands would be held while the last is made from them."""
    a, b = (dm.symbol((2048, 1)) @ dm.symbol((1, 2048)) for _ in range(2))
    total = (a + b) * dm.apply(
        np.sum, dm.symbol((4096, 2048)) @ (a @ b.sum(1))[:, None] @ dm.symbol((1, 2048)), shape=(), dtype=float
    )
    loose = dm.plan(total, machine=dm.Machine(1, 1))
    tight = dm.plan(total, machine=dm.Machine(1, 1), memory=loose.peak_bytes - 2**24)
    assert ("add+multiply" in labels_of(loose), "add" in labels_of(tight)) == (True, True)


@pytest.mark.parametrize("dtype", [np.float64, np.complex128])
def test_a_chain_takes_no_memory_but_its_results(dtype):
    x = sample((1100, 1000), dtype)
    tensor = gelu(dm.asarray(x) / 4)
    tensor.compute()
    result, peak = with_peak(tensor.compute)
    assert peak < 1.15 * x.nbytes
    assert_same(result, gelu(x / 4))


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: np.tanh(a @ b + 1),
        lambda a, b: np.maximum((a @ b).T, 0),
        lambda a, b: np.square(a @ b).sum(0),
        lambda a, b: a @ b - a,
    ],
)
def test_a_chain_runs_in_the_task_of_the_product_before_it(function, place):
    a, b = sample((4000, 6)) / 4, sample((6, 6)) / 4
    tensor = function(*dm.persist(a, b, **place.options))
    devices = place.check(tensor, function(a, b)).devices_used
    tasks = tasks_of(dm.plan(tensor, into="client", **place.options))
    assert sum(task.name == "compute" for task in tasks) == devices


def test_an_epilogue_never_overwrites_what_is_still_needed(place):
    product = dm.matmul(X, Y)
    place.check([product, product + Z], [X @ Y, X @ Y + Z])
    place.check(product * product.T, (X @ Y) * (X @ Y).T)
    place.check((product > 0) * ROW, (X @ Y > 0) * ROW)
    place.check(dm.einsum("ii->i", kept := dm.persist(X, **place.options)[0]) * 2, X.diagonal() * 2)
    place.check(kept + 0, X)


def test_workers_generate_the_kernels_of_large_tiles(cluster):
    a, b = sample((4200, 8), "f4") / 4, sample((8, 1100), "f4") / 4
    cluster.check(gelu(dm.matmul(a, b) + b[0]), gelu(a @ b + b[0]))
    cluster.check(np.exp(dm.matmul(a, b)).sum(1), np.exp(a @ b).sum(1))
    kernels = cluster.client.run(lambda: sys.modules["daskmap.kernels.loops"]._build_kernel.cache_info().currsize)
    assert min(kernels.values()) >= 2
