"""`jit` gives NumPy's answers, and a repeated call repeats no work on the client."""

import contextlib
import copy
import functools
import gc
import operator
import weakref
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor

import cloudpickle
import dask.array as da
import dask.config
import numpy as np
import pytest
import scipy.sparse
from arrays import assert_same
from clusters import own_cluster
from hypothesis import given, settings
from hypothesis import strategies as st
from places import assert_as_planned, tiles_of
from waiting import eventually

import daskmap as dm
from daskmap.api.nests import flatten
from daskmap.compiler import feedback
from daskmap.compiler.compile import Computation
from daskmap.io.tiles import Persisted
from daskmap.runtime.cluster import code_cache
from daskmap.runtime.local import LocalBackend, LocalTiles

MANY = {"machine": dm.Machine(2, 2), "spread": True}
Pair = namedtuple("Pair", "left right")


def random(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).random(shape)


def counting(function):
    """Return a function that does the same, and the list that grows at each of its calls."""
    calls = []

    def counted(*arguments, **keywords):
        calls.append(None)
        return function(*arguments, **keywords)

    return counted, calls


def assert_same_nests(actual, expected):
    tensors, structure = flatten(actual)
    arrays, expected_structure = flatten(expected)
    assert structure == expected_structure
    for tensor, array in zip(tensors, arrays, strict=True):
        assert isinstance(tensor._view.value, Persisted)
        assert tensor.dtype == np.asarray(array).dtype
        assert_same(tensor.compute(), array)


def executables(runs):
    return [compiled.executable for _, compiled, _ in runs]


def inputs(run):
    _, compiled, _ = run
    return list(compiled.arguments.inputs.values())


# Values


def test_nests_go_in_and_come_out(place):
    def f(state, pair, scale):
        product = state["a"] @ pair.left
        return {"sum": [product.T, None], "pair": Pair(scale * pair.right, product.sum())}

    compiled = dm.jit(f, **place.options)
    for seed in range(3):
        arguments = {"a": random(6, 5, seed=seed)}, Pair(random(5, 4), random(3)), seed + 0.5
        assert_same_nests(compiled(*arguments), f(*arguments))


def test_every_kind_of_argument_shares_one_trace(place, tmp_path):
    x = np.random.default_rng(0).random((6, 6))
    np.save(tmp_path / "x.npy", x)
    f, traces = counting(lambda x: x @ x + 1)
    compiled = dm.jit(f, **place.options)
    generated = dm.random((6, 6), seed=0)
    persisted = generated.persist(**place.options)
    for each in x, dm.asarray(x), dm.asarray(x / 2) * 2, generated, persisted, dm.load(tmp_path / "x.npy"):
        assert_same(compiled(each).compute(), x @ x + 1)
    if not place.client:  # Workers would take seconds to import dask.array.
        assert_same(compiled(da.from_array(x, 3)).compute(), x @ x + 1)
    assert len(traces) == 1
    assert_same(compiled(persisted.T).compute(), x.T @ x.T + 1)


def test_repeated_unused_constant_and_returned_arguments(place):
    def f(x, y, unused, n):
        total = x + y.T
        return total, total, x, y.T, np.arange(3), 7, n + 1

    x = random(4, 4)
    persisted = dm.asarray(x).persist(**place.options)
    compiled = dm.jit(f, **place.options)
    for n, given_x in enumerate([x, persisted, persisted, persisted]):
        results = compiled(given_x, given_x, dm.symbol(3), n)
        assert_same_nests(results, f(x, x, None, n))
    assert results[2]._view.value is persisted._view.value


def test_functions_without_inputs_or_outputs():
    assert dm.jit(lambda x: None)(np.ones(2)) is None
    assert_same_nests(dm.jit(lambda: dm.ones(3) + 1)(), np.full(3, 2.0))
    empty = dm.zeros((0, 3)).persist(**MANY)
    compiled = dm.jit(lambda x: x.sum(0), **MANY)
    for _ in range(3):
        assert_same_nests(compiled(empty), np.zeros(3))


def test_a_result_does_not_follow_its_array():
    x = np.ones(3)
    result = dm.jit(lambda x: x)(x)
    x += 1
    assert_same(result.compute(), np.ones(3))


def test_einsums_slices_and_sparse_constants():
    table = random(300, 40)
    sparse = scipy.sparse.random_array((6, 6), density=0.4, rng=0)

    def f(a, b, c):
        network = dm.einsum("ij,jk,kl,li->il", a, b, c, dm.asarray(table)[2:8, :6])
        return network, dm.asarray(sparse) @ a, dm.asarray(sparse) * 2

    a, b, c = (random(6, 6, seed=seed) for seed in range(3))
    network, product, doubled = dm.jit(f, **MANY)(a, b, c)
    assert_same(network.compute(), np.einsum("ij,jk,kl,li->il", a, b, c, table[2:8, :6]))
    assert_same(product.compute(), sparse @ a)
    assert_same(doubled.compute().todense(), 2 * sparse.toarray())


@settings(max_examples=60)
@given(
    dtype=st.sampled_from(["bool", "uint8", "int32", "float16", "float32", "complex64"]),
    numbers=st.lists(st.sampled_from([True, 2, 3, 0.5, 2.5, 1j, np.float32(2), np.int8(3)]), min_size=2, max_size=2),
    inner=st.sampled_from([operator.add, operator.mul, operator.truediv, operator.pow]),
    outer=st.sampled_from([operator.add, operator.mul, operator.truediv, operator.eq, np.multiply]),
    is_reflected=st.booleans(),
)
def test_numbers_promote_as_in_numpy(dtype, numbers, inner, outer, is_reflected):
    def f(x, m, n):
        number = inner(m, n)
        return outer(number, x) if is_reflected else outer(x, number), np.where(x == 1, x, m)

    x = np.arange(1, 5).astype(dtype)
    assert_same_nests(dm.jit(f)(x, *numbers), f(x, *numbers))


def test_numbers_at_the_edges():
    x = np.arange(3, dtype="int8")
    assert_same_nests(dm.jit(lambda x, n: x < n)(x, 1000), x < 1000)
    assert_same_nests(dm.jit(lambda x, n: x + n % 7)(x, 10**30), x + 10**30 % 7)
    assert_same_nests(dm.jit(lambda x, n: x * 1.0 * 2**-n)(x, 2), x * 0.25)
    with pytest.raises(OverflowError):
        dm.jit(lambda x, n: x + n)(x, 1000)
    with pytest.raises(TypeError, match=r"a power of n is 0\.25"):
        dm.jit(lambda x, n: x * 2**-n)(x, 2)


# Tracing


def test_only_shapes_dtypes_and_static_values_trace_anew():
    traces = []

    @dm.jit(static_argnames=["power", "mode"])
    def f(x, shift, power=1, *, label="unused", **more):
        traces.append(None)
        return (x + shift) ** power * (2 if more.get("mode") == "double" else 1)

    x = np.arange(3)
    calls = [
        (lambda: f(x, 1), x + 1, 1),
        (lambda: f(x + 1, shift=5, power=1), x + 6, 1),
        (lambda: f(x, 1, 1.0), x + 1.0, 2),
        (lambda: f(x, 0.5), x + 0.5, 3),
        (lambda: f(x[:2], 1), x[:2] + 1, 4),
        (lambda: f(x, 1, mode="double"), 2 * x + 2, 5),
        (lambda: f(x, 2, mode="double"), 2 * x + 4, 5),
    ]
    for call, expected, count in calls:
        assert_same_nests(call(), expected)
        assert len(traces) == count


def test_the_oldest_traces_are_dropped(monkeypatch):
    monkeypatch.setattr("daskmap.api.jit.function._MAX_TRACES", 2)
    f, traces = counting(lambda x: x + 1)
    compiled = dm.jit(f)
    for size in 1, 2, 1, 3, 1, 2:
        compiled(np.ones(size))
    assert len(traces) == 4


def test_jit_within_jit_is_one_program(runs):
    inner = dm.jit(lambda x, scale: scale * x)
    x = np.ones(3, "float32")
    result = dm.jit(lambda x, scale: inner(x, scale) + inner(np.ones(3, "float32"), 2.0))(x, 3.0)
    assert len(runs) == 1
    assert_same_nests(result, 5 * x)


def test_each_instance_has_its_own_traces_and_is_not_kept_alive():
    class Model:
        __hash__ = None

        def __init__(self, weight):
            self.weight = weight

        @dm.jit
        def apply(self, x):
            """Scale it."""
            return self.weight * x

    first, second = Model(2.0), Model(3.0)
    for model in first, second, first, copy.copy(second):
        assert_same_nests(model.apply(np.ones(2)), np.full(2, model.weight))
    assert Model.apply.__doc__ == "Scale it."
    assert "multiply" in str(first.apply.plan(dm.symbol(2)))
    reference = weakref.ref(first)
    del first
    assert reference() is None


def test_a_loop_takes_its_bounds_and_factors_from_numbers():
    f, traces = counting(lambda x, trips, rate: dm.fori_loop(0, trips, lambda i, y: y + rate / 2 * x[i], x[0]))
    compiled = dm.jit(f, **MANY)
    x = random(4, 6).astype("float32")
    for trips in 0, 3, 4:
        assert_same_nests(compiled(x, trips, trips + 0.5), x[0] + (trips + 0.5) / 2 * x[:trips].sum(axis=0))
    assert len(traces) == 1


def test_it_wraps_any_callable_and_can_be_pickled():
    x = random(3)
    assert_same_nests(dm.jit(np.add)(x, 2), x + 2)
    assert_same_nests(dm.jit(functools.partial(dm.einsum, "i,i"))(x, x), x @ x)
    compiled = dm.jit(lambda x, axis: x.sum(axis), static_argnames="axis")
    compiled(x, 0)
    assert_same_nests(cloudpickle.loads(cloudpickle.dumps(compiled))(x, 0), x.sum(0))


def test_a_plan_from_symbols_names_the_arguments():
    compiled = dm.jit(lambda a, b, scale: scale * (a @ b["x"]), **MANY)
    plan = compiled.plan(dm.symbol((64, 64)), {"x": dm.symbol((64, 64))}, 2.0)
    assert "[a, b['x']]" in str(plan)
    plan = compiled.plan(random(8, 8), {"x": random(8, 8)}, 2.0)
    run = plan.run()
    assert_as_planned(plan, run)
    assert_same(run.results[0].compute(), 2 * random(8, 8) @ random(8, 8))


# Repeated calls


def test_a_loop_settles_on_one_executable_and_sends_only_its_number(place, runs, spy):
    table = random(60, 60, seed=1) / 60

    def step(t, a, rate):
        return t - rate * (a @ t + t.T @ table)

    expected = random(60, 60)
    a = dm.asarray(random(60, 60) / 60).persist(**place.options)
    compiled = dm.jit(step, **place.options)
    t = dm.asarray(expected)
    flattenings = spy(Computation, "trace")
    for call in range(6):
        if call == 3:
            del runs[:-1], flattenings[:]
        t = compiled(t, a, 1 / (call + 1))
        expected = step(expected, random(60, 60) / 60, 1 / (call + 1))
    assert not flattenings
    assert len(runs) == 4
    assert len(set(map(id, executables(runs)))) == 1
    assert [each.shape for each in inputs(runs[-1]) if not isinstance(each, Persisted)] == [()]
    assert runs[-1][2].will_repeat
    assert_same(t.compute(), expected)


def test_a_repeated_call_sends_the_workers_no_code(cluster, spy):
    step = dm.jit(lambda a, x: dm.tanh(a @ x), **cluster.options)
    a, x = dm.persist(random(40, 40), random(40), **cluster.options)
    for _ in range(6):
        dm.wait(x := step(a, x))
    pickled = spy(code_cache, "pickle_code")
    dm.wait(step(a, x))
    assert not pickled


def test_threads_that_share_a_function_leave_no_code_behind(cluster):
    def code_keys(dask_scheduler):
        return {key for key in dask_scheduler.tasks if "daskmap:code" in str(key)}

    def call_from_threads():
        step = dm.jit(lambda x: x + 1, **cluster.options)
        with ThreadPoolExecutor(4) as pool:
            dm.wait(*pool.map(step, [random(40)] * 40))

    before = cluster.client.run_on_scheduler(code_keys)
    call_from_threads()
    eventually(lambda: gc.collect() >= 0 and cluster.client.run_on_scheduler(code_keys) <= before)


def test_a_traced_number_can_fill_a_tensor():
    fill = dm.jit(lambda value: dm.full((2, 3), value, "float32"))
    for value in (1.5, 2.5):
        assert_same(fill(value).compute(), np.full((2, 3), value, "float32"))


def test_a_returning_argument_is_placed_as_used_in_would(place):
    def f(a, x):
        return a @ x

    a = dm.asarray(random(300, 200))
    x = random(200, 4000)
    (placed,) = dm.persist(a, used_in=f(a, x), **place.options)
    best = dm.plan(f(placed, x), **place.options)
    compiled = dm.jit(f, **place.options)
    a = a.persist(**place.options)
    for _ in range(2):
        compiled(a, x)
    plan = compiled.plan(a, x)
    assert (plan.inter_node_bytes, plan.intra_node_bytes) == (best.inter_node_bytes, best.intra_node_bytes)


def test_threads_share_one_trace(place):
    f, traces = counting(lambda a, x: a @ x)
    compiled = dm.jit(f, **place.options)
    a = dm.asarray(random(12, 12)).persist(**place.options)

    def iterate(seed):
        x = random(12, seed=seed)
        for _ in range(4):
            x = compiled(a, x)
        return x.compute()

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(iterate, range(4)))
    for seed, result in enumerate(results):
        assert_same(result, np.linalg.matrix_power(random(12, 12), 4) @ random(12, seed=seed))
    assert len(traces) == 1


def test_a_result_that_would_wander_settles(runs, spy):
    """Left to itself, each call would leave this result cut along the next axis."""
    compiled = dm.jit(lambda t: t.transpose(1, 2, 0) + 1, machine=dm.Machine(2, 1), spread=True)
    pinnings = spy(feedback, "_pin_results")
    expected = random(96, 96, 96)
    t = dm.asarray(expected).persist(machine=dm.Machine(2, 1), spread=True)
    for _ in range(7):
        t = compiled(t)
        expected = expected.transpose(1, 2, 0) + 1
    assert pinnings
    assert len(set(map(id, executables(runs)[3:]))) == 1
    assert_same(t.compute(), expected)


@pytest.mark.parametrize("seed", range(6))
def test_any_state_settles_and_keeps_its_values(seed, runs):
    rng = np.random.default_rng(seed)
    moves = [
        lambda u, v: (v, u + v.T),
        lambda u, v: (u @ v / 24, u.T),
        lambda u, v: (u.T - v.sum(axis=0), v),
        lambda u, v: (np.roll(u, 5, axis=1).T * 0.5, v.reshape(6, 96).T.reshape(24, 24)),
    ]
    first, second = rng.choice(moves, 2)

    def step(u, v):
        return [each + 0 for each in second(*first(u, v))]

    compiled = dm.jit(step, machine=dm.Machine(*rng.integers(1, 4, 2).tolist()), spread=True)
    state = expected = [random(24, 24, seed=number) for number in range(2)]
    for _ in range(5):
        state = compiled(*state)
        expected = step(*expected)
    assert len(set(map(id, executables(runs)[2:]))) == 1
    assert_same_nests(state, expected)


def test_it_runs_on_whichever_client_is_current(client, runs):
    table = random(80, 80)
    f, traces = counting(lambda a, x: table @ (a @ x))
    compiled = dm.jit(f)
    a = dm.asarray(table).persist()
    for is_on_cluster in False, True, True, True, False:
        with client.as_current() if is_on_cluster else contextlib.nullcontext():
            result = compiled(a, np.ones(80))
        assert isinstance(result._view.value, LocalTiles) != is_on_cluster
        assert_same(result.compute(), table @ table.sum(axis=1))
    assert len(traces) == 1


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:worker .* left the cluster")
def test_it_follows_the_workers_as_they_go():
    table = random(80, 80) / 80
    with own_cluster(1, 3) as client:
        compiled = dm.jit(lambda a, x: table @ (a @ x), client=client, spread=True)
        a = dm.asarray(table).persist(client=client, spread=True)
        x = expected = np.ones(80)
        for workers in 3, 2, 1:
            client.retire_workers(list(client.nthreads())[workers:], close_workers=True)
            for _ in range(4):
                x = compiled(a, x)
                expected = table @ (table @ expected)
            assert_same(x.compute(), expected)
            assert compiled.plan(a, x).run().devices_used == workers


def test_a_placed_copy_goes_with_its_original(runs):
    a = dm.asarray(random(40, 40)).persist()
    compiled = dm.jit(lambda a, x: a @ x, **MANY)
    for _ in range(3):
        compiled(a, random(40))
    placed = next(each for each in inputs(runs[-1]) if each.shape == (40, 40))
    assert placed is not a._view.value
    references = [weakref.ref(placed), weakref.ref(a._view.value)]
    runs.clear()
    del a, placed
    assert [each() for each in references] == [None, None]


def test_the_workers_free_an_argument_and_its_copy_once_it_is_dropped(cluster):
    before = set(cluster.client.who_has())
    a = dm.asarray(random(300, 200)).persist(**cluster.options)
    compiled = dm.jit(lambda a, x: a @ x, **cluster.options)
    for _ in range(3):
        result = compiled(a, random(200, 4000))
    dm.wait(result)
    kept = {future.key for copies in tiles_of(result) for future in copies}
    del a
    eventually(lambda: {key for key in cluster.client.who_has() if key[0] == "daskmap:tile"} - before == kept)


def test_a_small_constant_is_read_when_it_is_traced():
    weights = np.ones(3)
    compiled = dm.jit(lambda x: x * weights)
    compiled(np.ones(3))
    weights += 1
    assert_same(compiled(np.ones(3)).compute(), np.ones(3))


def test_it_follows_the_configuration(runs):
    compiled = dm.jit(lambda x: x + 1, machine=dm.Machine(2, 2))
    x = dm.ones((8, 8)).persist()
    for spread in False, False, True, True:
        with dask.config.set({"daskmap.spread": spread}):
            compiled(x)
        assert len(executables(runs)[-1].code) == (4 if spread else 1)


def test_it_gives_up_its_copies_when_memory_is_short(monkeypatch, runs):
    table = random(200, 200)
    compiled = dm.jit(lambda x: table @ x)
    compiled(np.ones(200))
    placed = weakref.ref(next(each for each in inputs(runs[-1]) if isinstance(each, Persisted)))
    runs.clear()
    monkeypatch.setattr(LocalBackend, "free_memory", lambda *_, **__: 1000 if placed() else 1 << 30)
    for _ in range(2):
        result = compiled(np.ones(200))
    assert len(runs) == 2
    assert_same(result.compute(), table.sum(axis=1))


def test_a_file_larger_than_the_memory_streams(tmp_path):
    np.save(tmp_path / "x.npy", random(600, 600))
    total = dm.jit(lambda x: x.sum(axis=0), memory="1 MiB")(dm.load(tmp_path / "x.npy"))
    assert_same(total.compute(), random(600, 600).sum(axis=0))


# Misuse


@pytest.mark.parametrize(
    "ask", [float, bool, np.asarray, dm.compute, dm.persist, lambda t: t.to_dask(), lambda t: t.to_zarr("never.zarr")]
)
def test_a_traced_value_has_no_value(ask):
    leaked = []

    def step(state):
        leaked.append(state["x"].sum())
        ask(leaked[0])

    with pytest.raises(TypeError, match=r"state\['x'\], which has no value while jit of step is traced.*where"):
        dm.jit(step)({"x": np.ones(2)})
    for use in ask, dm.jit(lambda x: x + 1), lambda t: dm.jit(lambda: t + 1)():
        with pytest.raises(TypeError, match=r"while jit of step was traced.*Return the Tensor"):
            use(leaked[0])


@pytest.mark.parametrize(
    ("misuse", "error", "message"),
    [
        (lambda: dm.jit(lambda x: x, static_argnames="y"), ValueError, "'y', but the parameters .* are: x"),
        (lambda: dm.jit(lambda x: x, static_argnames=0), TypeError, "names of parameters"),
        (lambda: dm.jit(lambda x: x, static_argnames="x")([1]), TypeError, "x is a static .* hashable"),
        (lambda: dm.jit(lambda x: x)({"a": "text"}), TypeError, r"x\['a'\] .* is a str.*static_argnames='x'"),
        (lambda: dm.jit(lambda x: x)(object()), TypeError, "static_argnames='x'"),
        (lambda: dm.jit(lambda x: x)(scipy.sparse.eye_array(2)), TypeError, "sparse.*close over"),
        (lambda: dm.jit(lambda x: x)(), TypeError, "missing a required argument"),
        (lambda: dm.jit(lambda x: (x, "text"))(1), TypeError, r"a str as its result\[1\]"),
        (lambda: dm.jit(lambda x: x + 1)(dm.symbol(2)), ValueError, "symbols are for plan"),
        (lambda: dm.jit(lambda n: list(range(n)))(2), TypeError, "depends on n.*static_argnames"),
        (lambda: dm.jit(lambda x, n: x[:n])(np.ones(3), 2), IndexError, "static_argnames"),
        (lambda: dm.jit(lambda n: dm.ones(n))(2), TypeError, "depends on n.*static_argnames"),
        (lambda: dm.jit(lambda n: 1 if n > 0 else 2)(2), TypeError, "depends on n.*static_argnames"),
        (lambda: dm.jit(lambda x, n: x.sum(axis=n))(np.ones(3), 0), TypeError, "here: n.*static_argnames"),
        (lambda: dm.jit(lambda seed: dm.random(3, seed=seed))(1), TypeError, "static_argnames"),
        (lambda: dm.jit(memroy=1), TypeError, "unknown option 'memroy'"),
        (lambda: dm.jit("x"), TypeError, "takes a function"),
    ],
)
def test_misuse_is_refused_before_any_work(misuse, error, message, runs):
    with pytest.raises(error, match=message):
        misuse()
    assert not runs
