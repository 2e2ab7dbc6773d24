"""`fori_loop`, `while_loop`, and indexing by a Tensor."""

import gc
import logging
import os
import signal
import threading
import tracemalloc
from typing import NamedTuple

import dask.config
import numpy as np
import pytest
import scipy.sparse
from clusters import own_cluster
from loop_programs import InPython, random_program
from places import assert_as_planned, assert_results, slow_unless
from waiting import eventually

import daskmap as dm
from daskmap.compiler.compile import PlanCache
from daskmap.compiler.executable import CompiledPlan
from daskmap.lowering.instructions import Loop, Send
from daskmap.lowering.remainder import remainder
from daskmap.program.loops import GUESSED_TRIPS
from daskmap.runtime.mailbox import Mailbox
from daskmap.runtime.progress import Progress

RNG = np.random.default_rng(0)
MATRIX = RNG.uniform(-1, 1, (12, 12))
VECTOR = RNG.uniform(-1, 1, 12)
CUT = {"machine": dm.Machine(2, 2, latency=0), "spread": True}
"""Without latency no step is worth replicating, so even small tensors are cut and sent."""
REPLICATED = {"machine": dm.Machine(2, 2), "spread": True}


def power_iteration(xp, matrix, vector, trips):
    return xp.fori_loop(0, trips, lambda i, v: matrix @ v / np.sqrt(v @ v), vector)


def conjugate_gradients(xp, a, b, most_steps=200):
    def is_far(state):
        return (state["squares"] > 1e-20) & (state["steps"] < most_steps)

    def step(state):
        x, r, p = state["vectors"]
        product = a @ p
        alpha = state["squares"] / (p @ product)
        r = r - alpha * product
        vectors = x + alpha * p, r, r + (r @ r) / state["squares"] * p
        return {"steps": state["steps"] + 1, "squares": r @ r, "vectors": vectors}

    last = xp.while_loop(is_far, step, {"vectors": (0 * b, b, b), "squares": b @ b, "steps": 0})
    return last["vectors"][0], last["steps"]


def positive_definite(size):
    noise = np.random.default_rng(1).uniform(-1, 1, (size, size))
    return (noise + noise.T) / size + np.eye(size)


def run_with_a_test(tensors, **options):
    """Run a plan whose trips are a guess. Its tasks and its memory must still be as planned."""
    plan = dm.plan(*tensors, into="client", **options)
    run = plan.run()
    assert run.misplaced_tasks == 0
    assert run.peak_bytes <= plan.peak_bytes
    return plan, run


def in_loops(plan, device):
    """Return the device's instructions that lie in its first loop."""
    instructions = plan._compiled.instruction_lists[device].instructions
    start = next(n for n, each in enumerate(instructions) if isinstance(each, Loop))
    return instructions[start + 1 : start + 1 + instructions[start].length]


def repeated_labels(plan):
    program = plan._compiled.streamed_program
    return [step.op.label for step, loops in zip(program.steps, program.loops_around, strict=True) if loops]


# Results


def test_a_counted_loop_runs_as_planned(place):
    matrix = RNG.uniform(-1, 1, (400, 400))
    vector = RNG.uniform(-1, 1, 400)
    actual = power_iteration(dm, dm.asarray(matrix), vector, 5)
    place.check(actual, power_iteration(InPython, matrix, vector, 5))


def test_conjugate_gradients_converge(place):
    a = positive_definite(400)
    b = RNG.uniform(-1, 1, 400)
    resident = dm.asarray(a).persist(**place.options)
    _, run = run_with_a_test(conjugate_gradients(dm, resident, dm.asarray(b)), **place.options)
    x, steps = run.results
    np.testing.assert_allclose(a @ x, b, atol=1e-9)
    assert steps == conjugate_gradients(InPython, a, b)[1]


def test_a_loop_that_makes_the_guessed_trips_moves_the_planned_bytes(place):
    matrix = dm.asarray(MATRIX)
    _, last = dm.while_loop(lambda s: s[0] < GUESSED_TRIPS, lambda s: (s[0] + 1, np.sin(matrix @ s[1])), (0, VECTOR))
    plan, run = place.run([last])
    assert (run.inter_node_bytes, run.intra_node_bytes) == (plan.inter_node_bytes, plan.intra_node_bytes)


MACHINES = [(1, 1), (1, 2), (2, 2), (1, 5), (3, [3, 1, 2])]


@pytest.mark.parametrize("seed", slow_unless(range(24), range(6)))
def test_random_programs_with_loops(seed):
    is_counted = seed % 2 == 0
    machine = dm.Machine(*MACHINES[seed % len(MACHINES)], latency=0 if seed % 3 else 1e-3)
    tensors = random_program(seed, dm, is_counted)
    plan, run = run_with_a_test(tensors, machine=machine, spread=seed % 7 > 0, effort=0.1)
    np.testing.assert_allclose(run.results, random_program(seed, InPython, is_counted), atol=1e-10)
    if is_counted:
        assert_as_planned(plan, run)


@pytest.mark.parametrize("seed", slow_unless(range(100, 106), [101]))
def test_random_programs_with_loops_on_workers(cluster, seed):
    tensors = random_program(seed, dm)
    _, run = run_with_a_test(tensors, effort=0.1, **cluster.options)
    np.testing.assert_allclose(run.results, random_program(seed, InPython), atol=1e-10)


class Pair(NamedTuple):
    left: object
    right: object


@pytest.mark.parametrize("options", [{}, CUT, REPLICATED])
def test_a_state_may_be_any_nest_and_may_swap_its_parts(options):
    def body(i, state):
        left, right = state["pair"]
        return {"list": [state["list"][0] + i, None, 2], "pair": Pair(right.T, left + right), "empty": state["empty"]}

    first = {"pair": Pair(MATRIX, MATRIX.T), "list": [0, None, np.float32(1)], "empty": np.ones((0, 3))}
    last = dm.fori_loop(2, 6, body, first)
    expected = InPython.fori_loop(2, 6, body, first)
    assert isinstance(last["pair"], Pair)
    assert last["list"][1] is None
    tensors = [*last["pair"], last["list"][0], last["list"][2], last["empty"]]
    wanted = [*expected["pair"], np.int64(14), np.float32(2), np.ones((0, 3))]
    assert_results(tensors, dm.compute(*tensors, **options), wanted)


@pytest.mark.parametrize(("lower", "upper"), [(0, 0), (3, 1), (-2, 2)])
@pytest.mark.parametrize("bound", [int, np.int32, lambda n: dm.asarray(np.int8(n))])
def test_bounds_are_those_of_range(lower, upper, bound):
    last = dm.fori_loop(bound(lower), bound(upper), lambda i, v: 2 * v + i, VECTOR)
    expected = InPython.fori_loop(lower, upper, lambda i, v: 2 * v + i, VECTOR)
    assert_results([last], run_with_a_test([last], **CUT)[1].results, [expected])


def test_a_result_of_no_trips_is_not_the_users_array():
    last = dm.while_loop(lambda v: False, lambda v: v + 1, VECTOR).compute()
    assert not np.shares_memory(last, VECTOR)
    np.testing.assert_array_equal(last, VECTOR)


def test_bits_repeat():
    x, _ = conjugate_gradients(dm, dm.asarray(positive_definite(12)), dm.asarray(VECTOR))
    assert x.compute(**CUT).tobytes() == x.compute(**CUT).tobytes()


def test_results_feed_persist_storage_and_further_loops(cluster, tmp_path):
    matrix = dm.asarray(MATRIX)
    halfway = power_iteration(dm, matrix, VECTOR, 2).persist(**cluster.options)
    power_iteration(dm, matrix, halfway, 3).to_zarr(tmp_path / "last.zarr", **cluster.options)
    np.testing.assert_allclose(dm.load(tmp_path / "last.zarr").compute(), power_iteration(InPython, MATRIX, VECTOR, 5))


@pytest.mark.slow
def test_a_chain_of_many_loops_needs_no_recursion():
    total = 0
    for _ in range(400):
        total = dm.fori_loop(0, 2, lambda i, total: total + 1, total)
    assert total.compute() == 800


@pytest.mark.parametrize("options", slow_unless([CUT, REPLICATED], [CUT]))
def test_any_op_may_be_in_a_body(options):
    sparse = scipy.sparse.random_array((12, 12), density=0.3, rng=0)
    lazy_sparse = dm.asarray(sparse)

    def smooth(u):
        return (u[-1, 0] + u[1, 0] + u[0, -1] + u[0, 1]) / 4

    def body(i, x):
        x = dm.stencil(smooth, x, steps=3) + lazy_sparse @ x
        x = np.linalg.solve(x @ x.T + np.eye(12), x)
        return dm.apply(np.flipud, x, shape=x.shape, dtype=x.dtype)

    last = dm.fori_loop(0, 2, body, MATRIX)
    plan = dm.plan(last, into="client", effort=0.1, **options)
    run = plan.run()
    assert_as_planned(plan, run)
    assert_results([last], run.results, [InPython.fori_loop(0, 2, body, dm.asarray(MATRIX)).compute()])


def test_loops_work_inside_jit(cluster):
    @dm.jit(**cluster.options)
    def iterate(matrix, vector, trips):
        return power_iteration(dm, matrix, vector, trips)

    twice = dm.jit(lambda m, v: iterate(m, iterate(m, v, 1), 2), **cluster.options)
    matrix = dm.asarray(MATRIX).persist(**cluster.options)
    for trips in (3, 0, 2):
        expected = power_iteration(InPython, MATRIX, VECTOR, trips)
        np.testing.assert_allclose(iterate(matrix, VECTOR, trips).compute(**cluster.options), expected)
    expected = power_iteration(InPython, MATRIX, VECTOR, 3)
    np.testing.assert_allclose(twice(matrix, VECTOR).compute(**cluster.options), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("options", [CUT, REPLICATED])
def test_loops_run_on_a_gpu(options):
    cupy = pytest.importorskip("cupy")
    if not cupy.cuda.is_available():
        pytest.skip("no CUDA device")

    def program(xp, matrix):
        x, _ = conjugate_gradients(xp, matrix, matrix[0])
        return xp.fori_loop(0, 3, lambda i, v: v + matrix[i], x)

    a = positive_definite(12)
    np.testing.assert_allclose(program(dm, dm.asarray(cupy.asarray(a))).compute(**options), program(InPython, a))


def test_a_body_may_call_a_jitted_function():
    step = dm.jit(lambda v, scale: scale * (MATRIX @ v))
    last = dm.fori_loop(0, 3, lambda i, v: step(v, 0.5), VECTOR)
    np.testing.assert_allclose(last.compute(**CUT), np.linalg.matrix_power(MATRIX / 2, 3) @ VECTOR)


# Indexing


@pytest.mark.parametrize(
    "key", [lambda i: i, lambda i: (..., i), lambda i: (i, None, 1, i), lambda i: (slice(1, 3), i)]
)
@pytest.mark.parametrize("position", [3, -4])
def test_a_tensor_indexes_as_an_integer_does(key, position):
    x = RNG.uniform(-1, 1, (5, 4, 6))
    picked = dm.asarray(x).transpose(2, 0, 1)[key(dm.asarray(position))]
    assert_results([picked], [picked.compute(**CUT)], [x.transpose(2, 0, 1)[key(position)]])


@pytest.mark.parametrize("dtype", [bool, np.int8, np.float16, np.float64, np.complex64])
def test_picking_keeps_every_bit(dtype):
    x = np.array([1, -0.0, 0.0, 7] if np.dtype(dtype).kind in "bi" else [np.nan, -0.0, 0.0, -np.inf]).astype(dtype)
    picked = dm.compute(*(dm.asarray(x)[dm.asarray(np.uint8(n))] for n in range(4)), **CUT)
    assert np.array(picked).tobytes() == x.tobytes()


def test_an_index_out_of_range_is_an_index_error(place):
    rows = dm.asarray(MATRIX)
    total = dm.fori_loop(10, 13, lambda i, total: total + rows[:, i], VECTOR)
    with pytest.raises(IndexError, match="index 12 is out of bounds for axis 1 with size 12"):
        total.compute(**place.options)


# Plans


def test_the_body_is_traced_once_and_the_plan_shows_it():
    calls = []
    last = dm.fori_loop(0, 1000, lambda i, v: calls.append(i) or MATRIX @ v, dm.asarray(VECTOR))
    text = str(dm.plan(last, **CUT))
    assert len(calls) == 1
    assert text.count("| t3 = ik,k->i") == 1
    assert "Steps 3 to 5 are a loop of 1,000 trips" in text
    endless = dm.plan(dm.while_loop(lambda v: v.sum() > 0, np.abs, VECTOR), **CUT)
    assert f"a guess of {GUESSED_TRIPS} trips" in str(endless)
    assert "repeat" in endless._repr_html_()


def test_what_never_changes_is_computed_and_gathered_once():
    def moved_bytes(trips):
        factor = np.exp(dm.asarray(VECTOR))
        last = dm.fori_loop(0, trips, lambda i, x: x * np.cos(factor) * factor[:, None], MATRIX)
        plan = dm.plan(last, **CUT)
        assert repeated_labels(plan) == ["multiply+multiply", "carry", "repeat"]
        run = plan.run()
        return run.inter_node_bytes + run.intra_node_bytes

    assert moved_bytes(20) == moved_bytes(40) > 0


def test_state_that_no_result_needs_is_left_out():
    kept, _ = dm.fori_loop(0, 3, lambda i, s: (s[0] + 1, s[1] @ s[1]), (VECTOR, MATRIX))
    assert repeated_labels(dm.plan(kept)) == ["add", "carry", "repeat"]


@pytest.mark.parametrize("axes", slow_unless([(0, 1), (1, 0)], [(0, 1)]))
def test_a_trip_of_conjugate_gradients_takes_three_messages_on_two_devices(axes):
    options = {"machine": dm.Machine(1, 2, intra_node_bandwidth=1e9), "spread": True}
    a = dm.zeros((2000, 2000)).persist(**options).transpose(axes)
    plan = dm.plan(*conjugate_gradients(dm, a, dm.ones(2000)), **options)
    sends = [each for device in (0, 1) for each in in_loops(plan, device) if isinstance(each, Send)]
    assert len(sends) == 3
    assert not any(each.transfer.needs_credit for each in sends)


@pytest.mark.parametrize("options", [CUT, REPLICATED])
def test_a_saved_plan_runs_its_loop(options):
    last = power_iteration(dm, dm.asarray(MATRIX), VECTOR, 4)
    plan = dm.plan(last, into="client", **options)
    assert str(dm.Plan.from_json(plan.to_json())) == str(plan)
    run = dm.Plan.from_json(plan.to_json(), last).run()
    assert_as_planned(plan, run)
    assert_results([last], run.results, [power_iteration(InPython, MATRIX, VECTOR, 4)])


@pytest.mark.slow
@pytest.mark.parametrize("is_computed", [False, True])
def test_a_matrix_that_does_not_fit_is_streamed_at_each_trip(tmp_path, is_computed):
    matrix = RNG.uniform(-1, 1, (768, 768))
    vector = RNG.uniform(-1, 1, 768)
    np.save(tmp_path / "matrix.npy", matrix)
    stored = dm.load(tmp_path / "matrix.npy")
    last = power_iteration(dm, -stored if is_computed else stored, vector, 3)
    with dask.config.set({"daskmap.scratch": str(tmp_path)}):
        plan = dm.plan(last, into="client", machine=dm.Machine(1, 2), memory="1.5 MiB", spread=True)
        run = plan.run()
    assert_as_planned(plan, run)
    assert_results([last], run.results, [power_iteration(InPython, -matrix if is_computed else matrix, vector, 3)])


# Running


def test_a_sender_stays_within_one_trip_of_its_receiver(monkeypatch):
    """Only device 0 has anything to say here: the test. Nothing else would hold it back."""
    fullest = []
    deliver = Mailbox.deliver

    def deliver_and_count(mailbox, *message):
        deliver(mailbox, *message)
        fullest.append(len(mailbox.contents()))

    monkeypatch.setattr(Mailbox, "deliver", deliver_and_count)
    _, last = dm.while_loop(lambda s: s[0] < 200, lambda s: (s[0] + 1, s[1] + 1), (0, dm.zeros(12)))
    np.testing.assert_array_equal(last.compute(**CUT), np.full(12, 200.0))
    assert max(fullest) <= 4


def test_memory_does_not_grow_with_the_trips(monkeypatch):
    """This counts all that daskmap has allocated when the devices are done, and not only tiles."""
    allocated_bytes = []

    def count_at_the_end(progress, done, total):
        if done == total:
            gc.collect()  # This empties the lists in which Python keeps freed tuples.
            snapshot = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, f"{dm.__path__[0]}/*")])
            allocated_bytes.append(sum(trace.size for trace in snapshot.traces))

    def run(trips):
        last = dm.fori_loop(0, dm.asarray(trips), lambda i, x: np.tanh(x.T), MATRIX)
        last.compute(machine=dm.Machine(1, 2, latency=0), spread=True)

    run(1)
    monkeypatch.setattr(Progress, "show", count_at_the_end)
    tracemalloc.start()
    try:
        run(20)
        run(300)
    finally:
        tracemalloc.stop()
    few, many = allocated_bytes
    assert many < few + 10_000


def test_ctrl_c_stops_an_endless_loop(place):
    matrix = dm.asarray(MATRIX)
    endless = dm.while_loop(lambda v: (v < 2).all(), lambda v: np.sin(matrix @ v), VECTOR)
    dm.plan(endless, into="client", **place.options)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job ignores it.
    threading.Timer(0.3, signal.pthread_kill, (threading.main_thread().ident, signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        endless.compute(**place.options)
    if place.client:
        eventually(lambda: not any(place.client.run(lambda dask_worker: len(dask_worker.active_threads)).values()))
    place.check(matrix @ matrix, MATRIX @ MATRIX)


@pytest.mark.parametrize("wait", [dm.wait, dm.compute])
def test_a_persisted_endless_loop_lets_other_work_run_and_ends_at_ctrl_c(client_1x3, wait):
    def is_idle():
        return not any(client_1x3.run(lambda dask_worker: len(dask_worker.active_threads)).values())

    @dm.jit(client=client_1x3, spread=True)
    def spin(matrix):
        return dm.while_loop(lambda v: (v < 2).all(), lambda v: np.sin(matrix @ v), VECTOR)

    endless = spin(dm.asarray(MATRIX) * 2)
    eventually(lambda: not is_idle())
    for address in client_1x3.nthreads():
        assert client_1x3.submit(abs, -1, workers=[address], pure=False).result(timeout=30) == 1
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.5, signal.pthread_kill, (threading.main_thread().ident, signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        wait(endless)
    eventually(is_idle)


@pytest.mark.slow
def test_a_loop_that_loses_a_worker_starts_again(tmp_path):
    def kill_once(count):
        if count == 5 and not (tmp_path / "killed").exists():
            (tmp_path / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return count + 1

    def step(state):
        count, v = state
        return dm.apply(kill_once, count, shape=(), dtype=count.dtype), np.sin(MATRIX @ v)

    _, last = dm.while_loop(lambda state: state[0] < 10, step, (0, VECTOR))
    with own_cluster(1, 2, silence_logs=logging.CRITICAL) as client, pytest.warns(Warning, match="worker"):
        survived = last.compute(client=client, spread=True)
    assert (tmp_path / "killed").exists()
    np.testing.assert_allclose(survived, InPython.fori_loop(0, 10, lambda i, v: np.sin(MATRIX @ v), VECTOR))


@pytest.mark.parametrize("trips", [5, dm.asarray(0), dm.asarray(3 * GUESSED_TRIPS)], ids=["counted", "none", "many"])
def test_progress_never_falls_and_ends_at_its_total(spy, monkeypatch, trips):
    monkeypatch.setattr("daskmap.runtime.interpreter._TURN_SECONDS", 0)
    shown = spy(Progress, "show")

    def body(i, v):
        return dm.fori_loop(0, i % 2, lambda j, w: w + 1, v) / 2

    dm.fori_loop(0, trips, body, VECTOR).compute()
    _, counts, totals = zip(*shown, strict=True)
    assert list(counts) == sorted(counts)
    assert counts[-1] == totals[-1]


@pytest.mark.parametrize("rank_to_device", [(0, 0, 2, 3), (3, 1, 1, 3)])
def test_the_rest_of_a_graph_runs_its_loops_in_full_on_fewer_devices(monkeypatch, rank_to_device):
    x, _ = conjugate_gradients(dm, dm.asarray(positive_definite(12)), dm.asarray(VECTOR))
    expected = x.compute(**CUT)
    graph = dm.plan(x, into="client", **CUT)._compiled.graph
    surviving_tile = next(iter(graph.result_tasks))
    rest = remainder(graph, {surviving_tile: 3}, (), rank_to_device)
    assert rest.task_count == graph.task_count
    assert not remainder(graph, dict.fromkeys(graph.result_tasks, 3), (), rank_to_device).loops

    monkeypatch.setattr(CompiledPlan, "graph", property(lambda plan: rest))
    monkeypatch.setattr("daskmap.compiler.compile.plan_cache", PlanCache())
    assert x.compute(**CUT).tobytes() == expected.tobytes()


# Misuse


@pytest.mark.parametrize("ask", [float, bool, np.asarray, dm.Tensor.compute, dm.Tensor.persist, lambda t: VECTOR[t]])
def test_a_traced_value_cannot_be_asked_for(ask):
    with pytest.raises(TypeError, match=r"depends on i, which has no value while the body of fori_loop.*where\(\)"):
        dm.fori_loop(0, 3, lambda i, x: ask(i + 1), 0)
    with pytest.raises(TypeError, match=r"depends on state\['n'\], which has no value"):
        dm.while_loop(lambda s: ask(s["n"]), lambda s: s, {"n": 0})


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda i, s: (s[0][1:], s[1]), r"changes state\[0\] from shape \(12,\) to \(11,\)"),
        (lambda i, s: (s[0], s[1] / 2), r"changes state\[1\] from int64 to float64.*astype"),
        (lambda i, s: (s[0], 0.5), r"changes state\[1\] from int64 to float64"),
        (lambda i, s: list(s), "should be a tuple of length 2, but is a list of length 2"),
        (lambda i, s: None, "should be a tuple of length 2, but is None"),
        (lambda i, s: (s[0], "text"), r"state\[1\] must be a Tensor, an array or a number"),
        (lambda i, s: (scipy.sparse.coo_array(VECTOR), s[1]), r"state\[0\] is sparse"),
    ],
)
def test_a_state_cannot_change_its_form(body, message):
    with pytest.raises(TypeError, match=message):
        dm.fori_loop(0, 0, body, (VECTOR, 0))


@pytest.mark.parametrize(
    ("cond", "message"),
    [(lambda v: v > 0, r"any\(\) or all\(\)"), (np.sum, "comparison"), (lambda v: None, "NoneType")],
)
def test_a_test_must_be_one_boolean(cond, message):
    with pytest.raises(TypeError, match=f"must return a 0-d boolean.*{message}"):
        dm.while_loop(cond, lambda v: v, VECTOR)


@pytest.mark.parametrize("bound", [2.0, dm.asarray(2.0), dm.asarray([2])], ids=["float", "float Tensor", "vector"])
def test_a_bound_must_be_one_integer(bound):
    with pytest.raises(TypeError, match="fori_loop: upper must be"):
        dm.fori_loop(0, bound, lambda i, v: v, VECTOR)


def test_a_trip_cannot_change_a_shape():
    rows = dm.asarray(MATRIX)
    with pytest.raises(TypeError, match="shape of this result depends on the values"):
        dm.fori_loop(0, 2, lambda i, v: v + v[v > 0].sum(), VECTOR)
    with pytest.raises(IndexError, match="shapes are fixed"):
        dm.fori_loop(0, 2, lambda i, v: rows[i : i + 1][0], VECTOR)


def test_a_traced_value_cannot_leave_its_loop():
    leaked = []
    last = dm.fori_loop(0, 3, lambda i, v: leaked.append(v + 1) or leaked[0], VECTOR)
    uses = [
        leaked[0].compute,
        (last + leaked[0]).compute,
        lambda: dm.plan(last + leaked[0]),
        lambda: dm.plan(leaked[0] + last),
        lambda: dm.fori_loop(0, 2, lambda i, v: v + leaked[0], VECTOR),
    ]
    for use in uses:
        with pytest.raises(TypeError, match="do not keep it in an outer variable"):
            use()
