"""Slicing across steps: intermediates that exist only as blocks."""

import importlib
import json
import random
import threading
import time
from collections import Counter

import dask
import dask.array as da
import numpy as np
import opt_einsum
import pytest
import zarr
from arrays import assert_same, sample
from chain_programs import (
    ANY_CHAIN,
    CASES,
    attention,
    build,
    chain_programs,
    fitted_mp2,
    forced_chains,
    random_chain,
    sums_of_products,
)
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from paths import ROOT
from places import Place, assert_as_planned
from plans import labels_of, plan_within, schedule_of
from programs import for_any, machines
from test_following import SLOW_LINKS, in_tiles
from test_new_ops import max_and_argmax

import daskmap as dm
from daskmap.kernels.chain.blocks import is_computed
from daskmap.kernels.contraction import Contract
from daskmap.kernels.threads import limit_threads

EAGER = {"cache_bytes": 256, "task_seconds": 0, "dispatch_seconds": 0, "start_seconds": 0, "memory_bandwidth": 1e6}
"""Figures with which even tiny tensors are worth slicing."""


def chains_of(plan):
    return schedule_of(plan).chains


def assert_close(results, expected):
    for result, wanted in zip(results, expected, strict=True):
        np.testing.assert_allclose(result, wanted, rtol=1e-11)


@pytest.mark.parametrize("function", CASES, ids=lambda function: function.__name__)
def test_it_runs_in_a_budget_far_under_its_largest_intermediate(place, function):
    tensors, expected, largest_bytes = build(function)
    plan, run = place.run(tensors, memory=largest_bytes // 16)
    assert plan.peak_bytes <= largest_bytes // 16
    assert not schedule_of(plan).stored
    assert_close(run.results, expected)


def circuit_amplitude(qubits=14, gates=56):
    """Returns the subscripts and the arrays of a network whose best order makes tensors of about 2**qubits elements."""
    rng = np.random.default_rng(0)
    names = map(opt_einsum.get_symbol, range(qubits + 2 * gates))
    wires = [next(names) for _ in range(qubits)]
    terms = list(wires)
    for _ in range(gates):
        a, b = rng.choice(qubits, 2, replace=False)
        old, wires[a], wires[b] = wires[a] + wires[b], next(names), next(names)
        terms.append(old + wires[a] + wires[b])
    terms += wires
    arrays = [(rng.normal(size=(2,) * len(term)) + 1j * rng.normal(size=(2,) * len(term))) / 2 for term in terms]
    return ",".join(terms) + "->", arrays


@pytest.mark.slow
def test_a_circuit_is_sliced_and_its_recomputation_counted(cluster):
    subscripts, arrays = circuit_amplitude(qubits=22, gates=90)
    path, info = opt_einsum.contract_path(subscripts, *arrays, optimize="greedy")
    amplitude = dm.einsum(subscripts, *arrays, optimize=path)
    budget = 16 * int(info.largest_intermediate) // 8
    plan, run = cluster.run([amplitude], memory=budget, spread=False)
    assert chains_of(plan)
    assert 1 <= plan.flops / dm.plan(amplitude, machine=dm.Machine(1, 1)).flops < 10
    np.testing.assert_allclose(run.results[0], opt_einsum.contract(subscripts, *arrays, optimize=path), rtol=1e-9)


@for_any(ANY_CHAIN, machines(), st.integers(0, 1000), quick=80, slow=600)
def test_any_chain_that_the_rules_allow_gives_numpys_values(program, machine, seed):
    with forced_chains(lambda traced: random_chain(traced, random.Random(seed))):
        Place(machine=machine).check(*program, spreads=False, strategy="greedy")


@for_any(sums_of_products(), st.integers(0, 1000), quick=25, slow=300)
def test_no_block_is_overwritten_before_a_later_sum_has_read_it(program, seed):
    with forced_chains(lambda traced: random_chain(traced, random.Random(seed))):
        Place().check(*program)


@pytest.mark.parametrize("memory", ["1 GiB", "500 KiB"])
def test_a_ccsd_update_in_chains_gives_numpys_values(memory, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    ccsd = importlib.import_module("ccsd")
    integrals = ccsd.random_integrals(5, 11)
    amplitudes = [np.random.default_rng(0).random(shape) for shape in ((5, 11), (5, 5, 11, 11))]
    tensors = ccsd.update(dm.einsum, *map(dm.asarray, amplitudes), ccsd.Integrals(*map(dm.asarray, integrals)))
    plan = dm.plan(*tensors, into="client", machine=dm.Machine(1, 1, memory, **EAGER))
    assert max(len(chain.steps) for chain in chains_of(plan)) > 10
    for result, wanted in zip(plan.run().results, ccsd.update(np.einsum, *amplitudes, integrals), strict=True):
        np.testing.assert_allclose(result, wanted, atol=1e-12 * np.abs(wanted).max())


@pytest.mark.slow
def test_forced_chains_cover_each_way_of_slicing():
    seen = Counter()

    @settings(max_examples=400)
    @given(ANY_CHAIN, st.integers(0, 1000))
    def count(program, seed):
        with forced_chains(lambda traced: random_chain(traced, random.Random(seed))):
            plan = dm.plan(*program[0])
        for step in plan._compiled.streamed_program.steps:
            if step.op.slicing:
                wiring = step.op.kernel.wiring
                seen["mirrored"] += wiring.mirror is not None
                seen["zeros"] += wiring.starts_from_zeros
                seen["terms"] += any(call.terms for call in wiring.calls)
                seen["weighted"] += any(call.weighted is not None for call in wiring.calls)
                seen["several results"] += len(wiring.results) > 1
                seen["recomputed"] += any(set(range(len(wiring.block))) - set(call.indices) for call in wiring.calls)

    count()
    assert len(seen) == 6
    assert min(seen.values()) >= 5, seen


@for_any(chain_programs(), st.sampled_from([(1, 1), (2, 2), (1, 3)]), st.floats(0.05, 1), quick=25, slow=150)
def test_the_planners_chains_keep_the_budget_and_give_numpys_values(program, sizes, share):
    machine = dm.Machine(*sizes, **EAGER)
    options = {"into": "client", "machine": machine, "spread": True}
    asked = max(int(share * dm.plan(*program[0], **options).peak_bytes), 1)
    plan, budget = plan_within(asked, *program[0], **options)
    assert plan.peak_bytes <= budget
    Place(machine=machine).check(*program, spreads=False, memory=budget)


@pytest.mark.slow
@pytest.mark.timeout(900)
@settings(max_examples=40)
@given(program=ANY_CHAIN, seed=st.integers(0, 1000))
def test_real_workers_agree(client, program, seed):
    cluster = Place(client=client)
    with forced_chains(lambda traced: random_chain(traced, random.Random(seed))):
        plan = dm.plan(*program[0], into="client", **cluster.options)
        steps = zip(plan._compiled.streamed_program.steps, schedule_of(plan).mappings, strict=True)
        assume(any(step.inner and mapping.device_count > 1 for step, mapping in steps))
        cluster.check(*program)


@pytest.fixture
def multiply_adds(monkeypatch):
    """Gives a list that gets the multiply-adds of each product that a chain makes in this process."""
    counts = []
    add_into = Contract.add_into

    def counting(self, total, factor, box, *tiles, **options):
        counts.append(np.prod([len(axis) for axis in box]))
        add_into(self, total, factor, box, *tiles, **options)

    monkeypatch.setattr(Contract, "add_into", counting)
    return counts


def test_flops_are_those_that_the_kernels_do(multiply_adds):
    a, b = sample((300, 7)), sample((310, 7), seed=1)
    plan = dm.plan((dm.asarray(a) @ b.T).var(), into="client", memory="100 KiB", machine=dm.Machine(1, 2))
    assert_close(plan.run().results, [(a @ b.T).var()])
    assert sum(multiply_adds) == 2 * 300 * 310 * 7  # The mean and the deviations each make the product.
    assert plan.flops == 2 * sum(multiply_adds) + 4 * 300 * 310 + 2


@pytest.mark.parametrize("devices", [1, 2, 3])
def test_a_symmetric_product_in_a_chain_takes_half_the_work(multiply_adds, devices):
    factors, gaps = np.random.default_rng(0).random((400, 16, 60)), np.full((16, 60), 2.0)
    machine = dm.Machine(1, devices, flop_rate=1e8)
    (energy,) = fitted_mp2(dm, dm.asarray(factors), dm.asarray(gaps))
    plan, run = Place(machine=machine).run([energy], memory="7 MiB", spreads=devices > 1)
    assert_close(run.results, fitted_mp2(np, factors, gaps))
    whole = 400 * 960**2
    assert plan.flops == pytest.approx(whole, rel=0.03)
    # A block on the diagonal counts in full here, though the product's kernel halves it.
    assert sum(multiply_adds) <= 0.76 * whole


def test_of_two_mirror_images_just_one_is_computed_and_each_row_has_its_share():
    computed = np.array([[is_computed(row, column) and row != column for column in range(9)] for row in range(9)])
    assert (computed ^ computed.T == ~np.eye(9, dtype=bool)).all()
    assert set(computed.sum(axis=1)) == {4}


def test_a_gram_matrix_takes_half_the_flops_and_reads_its_file_once(tmp_path, cluster):
    x = sample((40_000, 60))
    zarr.create_array(tmp_path / "x.zarr", data=x, chunks=(1000, 60))
    stored = dm.load(tmp_path / "x.zarr")
    plan, run = cluster.run([stored.T @ stored], memory="4 MiB")
    assert_same(run.results[0], x.T @ x)
    assert plan.flops == 40_000 * 60 * 60
    assert schedule_of(plan).storage_bytes == pytest.approx(x.nbytes, rel=0.01)


@pytest.mark.parametrize("subscripts", ["ik,jk->ij", "iak,jbk->ajib"])
def test_a_symmetric_product_that_is_cut_among_devices_takes_half_the_work(multiply_adds, subscripts):
    x = sample((1200, 20) if len(subscripts) == 9 else (40, 30, 20))
    machine = dm.Machine(2, 2, flop_rate=1e6)
    tensor = dm.asarray(x)
    plan, run = Place(machine=machine).run([dm.einsum(subscripts, tensor, tensor)], memory="20 MiB")
    assert_same(run.results[0], np.einsum(subscripts, x, x))
    assert labels_of(plan) == ["half", "add"]
    assert plan.flops == 1200**2 * (20 + 1)
    assert sum(multiply_adds) < 0.62 * 1200**2 * 20  # The cells on the diagonal count in full here.
    assert str(dm.Plan.from_json(plan.to_json(), dm.einsum(subscripts, tensor, tensor))) == str(plan)


def test_a_wide_gram_matrix_on_many_gpus_takes_half_the_time():
    x, y = dm.symbol((1_000_000, 200_000)), dm.symbol((1_000_000, 200_000))
    symmetric, general = (dm.plan(x.T @ other, machine=dm.Machine(16, 8)) for other in (x, y))
    assert symmetric.seconds < 0.65 * general.seconds


@pytest.mark.parametrize("dtype", ["float64", "float32", "complex128"])
def test_the_terms_of_a_sum_add_into_one_tile(dtype, multiply_adds):
    a, b, c, d = (sample((30, 30), dtype, seed) for seed in range(4))
    e = sample((30,), "uint8")

    def total(a, b, c, d, e):
        return a @ b + (c @ d).T / 2 - e - b @ c + 3 * (a @ d) + 1

    plan = dm.plan(total(*map(dm.asarray, (a, b, c, d, e))), into="client", machine=dm.Machine(1, 1, **EAGER))
    assert_same(plan.run().results[0], total(a, b, c, d, e))
    (step,) = plan._compiled.streamed_program.steps
    assert all(tensor.buffer is None for tensor in step.op.kernel.wiring.tensors)
    assert sum(multiply_adds) == 4 * 30**3


@pytest.mark.parametrize("factor", [0.0, np.inf])
def test_a_term_keeps_its_nans_whatever_its_factor(factor):
    a, b = sample((30, 30)), sample((30, 30), seed=1)
    a[3, 4] = np.nan
    with np.errstate(invalid="ignore"):
        expected = b @ b + factor * (a @ b)
    a, b = dm.asarray(a), dm.asarray(b)
    plan = dm.plan(b @ b + factor * (a @ b), into="client", machine=dm.Machine(1, 1, **EAGER))
    assert labels_of(plan) == ["chain"]
    np.testing.assert_array_equal(plan.run().results[0], expected)


@pytest.mark.parametrize("scale", [0.0, 1e-30, 1e-20])
def test_a_scalar_of_a_whole_sum_is_not_applied_to_each_term(scale):
    a, b = (1e10 * (1 + abs(sample((30, 30), "float32", seed))) for seed in range(2))

    def totals(a, b):
        tiny = 1e-20 * a
        return [
            (a @ b - 2 * (b @ a)) / scale,
            (a @ a - a.T.T @ (1 * a)) / scale,
            (tiny @ tiny / scale + b @ tiny) / scale,
        ]

    with np.errstate(all="ignore"):
        expected = totals(a, b)
    results = dm.compute(*totals(dm.asarray(a), dm.asarray(b)), machine=dm.Machine(1, 1, **EAGER))
    for result, wanted in zip(results, expected, strict=True):
        np.testing.assert_allclose(result, wanted, rtol=1e-4)


def test_a_mirrored_product_outlasts_the_steps_that_run_again_for_its_image():
    def alignment(a, b, x):
        k = (a @ a.T) * abs(b @ b.T)
        g = x @ x.T
        return [(k * g).sum(), (k * k).sum(), (g * g).sum()]

    arrays = [sample((600, depth), seed=seed) for seed, depth in enumerate((4, 4, 200))]
    place = Place(machine=dm.Machine(1, 1, "2 MiB", flop_rate=1e8))
    plan, run = place.run(alignment(*map(dm.asarray, arrays)), spreads=False)
    (chain,) = chains_of(plan)
    assert chain.mirrored
    assert list(run.results) == alignment(*arrays)


@pytest.mark.parametrize("memory", ["200 MiB", "600 MiB", "16 GiB", "64 GiB"])
def test_a_kernel_that_is_centred_by_its_own_means_plans_in_any_budget(memory):
    def gaussian(x):
        return np.exp(-((x * x).sum(1)[:, None] + (x * x).sum(1) - 2 * x @ x.T))

    def independence(x, y):
        k = gaussian(x)
        return ((k - k.mean(0) - k.mean(1)[:, None] + k.mean()) * gaussian(y)).sum()

    plan = dm.plan(independence(*(dm.symbol((100_000, 32)) for _ in range(2))), machine=dm.Machine(1, 1, memory))
    assert plan.flops < 6 * 2 * 32 * 100_000**2
    x, y = np.random.default_rng(0).random((2, 300, 3))
    assert_close([independence(dm.asarray(x), dm.asarray(y)).compute(memory="200 KiB")], [independence(x, y)])


def test_blocks_that_stay_in_the_cache_are_taken_with_ample_memory():
    a = dm.symbol((5000, 16))
    machine = dm.Machine(1, 1, flop_rate=4e10, memory_bandwidth=8e9, cache_bytes=2**21)
    plan = dm.plan(np.exp(a @ (2 * a).T) @ a, machine=machine)
    (*_, chain) = plan._compiled.streamed_program.steps
    assert 2**19 <= 8 * np.prod(chain.op.slicing.block[:2]) <= 2**21


def test_a_tensor_stays_whole_if_making_it_again_would_take_longer():
    a, b = dm.symbol((3000, 50_000)), dm.symbol((50_000, 3000))
    assert not chains_of(dm.plan((a @ b).var(), machine=dm.Machine(1, 1)))


def test_scratch_is_weighed_against_making_a_tensor_again(tmp_path):
    def plan_for(depth):
        a, b = (dm.symbol((20_000, depth)) for _ in range(2))
        machine = dm.Machine(1, 1, "1 GiB", flop_rate=1e10, storage_bandwidth=1e10)
        with dask.config.set({"daskmap.scratch": str(tmp_path)}):
            return dm.plan((a @ b.T).var(), machine=machine)

    assert chains_of(plan_for(depth=2))
    assert plan_for(depth=1000)._compiled.uses_scratch


def test_an_op_with_its_own_merge_can_end_a_chain(tiling):
    a, b = sample((200, 3)), sample((210, 3), seed=1)
    product = a @ b.T
    tensors = list(max_and_argmax(dm.asarray(a) @ b.T))
    plan, run = tiling.run(tensors, memory=product.nbytes // 12)
    assert labels_of(plan) == ["chain"]
    assert_same(run.results[0], product.max(axis=1))
    assert_same(run.results[1], product.argmax(axis=1))


@pytest.mark.parametrize("axis", [1, None])
def test_threads_share_the_blocks(axis, monkeypatch):
    threads = set()
    add_into = Contract.add_into
    monkeypatch.setattr(Contract, "add_into", lambda *a, **k: threads.add(threading.get_ident()) or add_into(*a, **k))
    a, b = sample((900, 3)), sample((800, 3), seed=1)
    with limit_threads(2):
        result = abs(dm.asarray(a) @ b.T).sum(axis).compute(memory="2 MiB")
    assert_same(result, abs(a @ b.T).sum(axis))
    assert len(threads) == 2


def test_scalars_change_without_a_new_plan_and_jit_keeps_the_chain(place):
    a = sample((300, 4))

    def total(x, scale):
        return (scale * (x @ (x + 1).T) + 2).max(axis=0)

    compiled = dm.jit(total, **place.options, memory="100 KiB")
    for scale in (2.0, -3.0):
        assert_same(compiled(a, scale).compute(), total(a, scale))
        place.check(total(dm.asarray(a), scale), total(a, scale), memory="100 KiB")


def test_a_loops_body_is_sliced(place):
    x, start = np.random.default_rng(0).random((300, 3)), np.ones(300)

    def body(xp, x, v):
        weighted = np.exp(-(x * v[:, None]) @ x.T).sum(axis=1)
        return weighted / weighted.max()

    expected = body(np, x, body(np, x, body(np, x, start)))
    result = dm.fori_loop(0, 3, lambda _, v: body(dm, dm.asarray(x), v), dm.asarray(start))
    _, run = place.run([result], memory="100 KiB")
    assert_close(run.results, [expected])


def test_what_never_changes_in_a_loop_is_made_again_if_it_cannot_be_held(place):
    x = np.random.default_rng(0).random((300, 3))

    def sinkhorn(kernel, u):
        return 1 / (kernel @ (1 / (kernel.T @ u)))

    kernel = np.exp(-(x @ (x + 1).T))
    expected = sinkhorn(kernel, sinkhorn(kernel, np.ones(300)))
    kernel = np.exp(-(dm.asarray(x) @ (x + 1).T))
    result = dm.fori_loop(0, 2, lambda _, u: sinkhorn(kernel, u), dm.ones(300))
    plan, run = place.run([result], memory="100 KiB")
    assert_close(run.results, [expected])
    assert_close(dm.Plan.from_json(plan.to_json(), result, client=place.client).run().results, [expected])
    assert not chains_of(dm.plan(result, machine=dm.Machine(1, 1)))


def test_an_input_that_a_chain_reads_can_be_sliced_before_it(tiling):
    x = sample((200, 4))

    def total(x):
        return ((x @ (x + 1).T) * np.roll(x, 1, axis=0).sum(axis=1)).max(axis=1)

    tiling.check(total(dm.asarray(x)), total(x), memory="40 KiB")


@pytest.mark.slow
def test_a_chain_streams_from_a_file_and_into_one(tmp_path, cluster):
    x, w = sample((6000, 20)), sample((20, 900), seed=1)
    zarr.create_array(tmp_path / "x.zarr", data=x, chunks=(100, 20))
    result = np.maximum(dm.load(tmp_path / "x.zarr") @ w, 0) @ w.T
    plan = dm.plan(result, into=tmp_path / "y.zarr", memory="800 KiB", **cluster.options)
    assert_as_planned(plan, plan.run())
    assert_same(zarr.open_array(tmp_path / "y.zarr")[...], np.maximum(x @ w, 0) @ w.T)


def test_a_chain_follows_a_dask_arrays_chunks(client):
    x, w = sample((9000, 20)), sample((20, 700), seed=1)
    chunks = client.persist(da.from_array(x, chunks=((1000, 3000, 500, 1500, 2000, 1000), 20)))
    client.gather(client.compute(chunks.sum()))
    machine = dm.Machine.from_client(client, intra_node_bandwidth=1e7, inter_node_bandwidth=1e7)
    plan = dm.plan(abs(dm.asarray(chunks) @ w).sum(axis=1), into="client", client=client, machine=machine)
    run = plan.run()
    assert_as_planned(plan, run)
    assert labels_of(plan) == ["chain"]
    assert schedule_of(plan).following
    assert_same(run.results[0], abs(x @ w).sum(axis=1))


def test_partial_sums_of_chunks_do_not_cross_a_slow_link():
    machine = dm.Machine(2, 2, **SLOW_LINKS, cache_bytes=2**16)
    x, b, c = sample((64, 64, 64)), sample((64, 32)), sample((64, 32), seed=1)
    chunks = in_tiles(x, ((0, 32, 64),) * 3, [0, 2, 3, 1, 2, 0, 1, 3], machine)
    plan, run = Place(machine=machine).run([dm.einsum("ijk,jr,kr->ir", chunks, b, c)], spread=False)
    assert_same(run.results[0], np.einsum("ijk,jr,kr->ir", x, b, c))
    assert plan.inter_node_bytes < x.nbytes / 20


def test_inputs_are_persisted_for_a_chain(cluster):
    _, expected, largest_bytes = build(attention)
    shapes, _ = CASES[attention]
    inputs = [dm.asarray(0.5 + np.random.default_rng(seed).random(shape) / 2) for seed, shape in enumerate(shapes)]
    options = cluster.options | {"memory": largest_bytes // 16}
    placed = dm.persist(*inputs, used_in=attention(dm, *inputs), **options)
    plan, run = cluster.run(attention(dm, *placed), memory=largest_bytes // 16)
    assert plan.inter_node_bytes == plan.intra_node_bytes == 0
    assert_close(run.results, expected)


def test_the_table_shows_a_chains_steps_and_blocks():
    a = dm.symbol((4000, 50), name="A")
    plan = dm.plan(((a @ (a + 1).T) ** 2).sum(), memory="50 MiB", machine=dm.Machine(1, 1))
    _, headings, _, _, chain, product, total, *_ = str(plan).splitlines()
    assert "blocks" in headings
    assert "t3 = chain [A, t1]" in chain
    assert (product.strip(), total.strip()) == ("· t2 = ik,kj->ij [A, t1]", "· t3 = square+sum [t2]")
    assert "· t2 = ik,kj-&gt;ij" in plan._repr_html_()


def test_a_saved_plan_keeps_its_chains_and_refuses_impossible_ones():
    tensors, expected, largest_bytes = build(attention)
    plan = dm.plan(*tensors, into="client", memory=largest_bytes // 16, machine=dm.Machine(1, 2))
    text = plan.to_json()
    assert (str(dm.Plan.from_json(text)), dm.Plan.from_json(text).flops) == (str(plan), plan.flops)
    assert_close(dm.Plan.from_json(text, *tensors).run().results, expected)

    softmax_axis = {"position": 0, "index": 2, "length": 7}
    damages = [{"sliced": [softmax_axis]}, {"results": []}, {"results": [0]}, {"mirrored": 0}, {"steps": []}]
    for damage in damages:
        fields = json.loads(text)
        fields["plan"]["schedule"]["chains"][0] |= damage
        with pytest.raises(ValueError, match="cannot run as its chains"):
            dm.Plan.from_json(json.dumps(fields), *tensors)


def test_a_refusal_names_a_budget_that_counts_on_slicing():
    a = dm.asarray(sample((4000, 50)))
    plan, budget = plan_within(1000, ((a @ a.T) ** 2).sum(), machine=dm.Machine(1, 1))
    assert chains_of(plan)
    assert budget < 3 * a.nbytes


@pytest.mark.slow
def test_a_long_chain_stops_when_its_run_is_cancelled(client):
    a = dm.ones((3_000_000, 8))
    running = np.exp(a @ (a + 1).T).sum().persist(client=client, spread=True, memory="600 MiB")
    time.sleep(2)
    del running
    # Each worker would be busy for hours, and this would wait for its cores.
    assert dm.ones((8, 8)).sum().compute(client=client, spread=True) == 64


def test_density_fitted_mp2_on_eight_gpus_takes_little_more_than_its_flops():
    (energy,) = fitted_mp2(dm, dm.symbol((5000, 200, 2000)), dm.symbol((200, 2000)))
    plan = dm.plan(energy, machine=dm.Machine(1, 8))
    assert plan.flops == pytest.approx(5000 * (200 * 2000) ** 2, rel=0.01)
    assert plan.seconds < 1.5 * plan.flops / (8 * 50e12)


def test_a_density_fitted_ladder_never_builds_its_integrals():
    factors = dm.symbol((3000, 1000, 1000))
    ladder = dm.einsum("Lac,Lbd,ijcd->ijab", factors, factors, dm.symbol((100, 100, 1000, 1000)))
    plan = dm.plan(ladder, machine=dm.Machine(4, 8))
    assert plan.flops == pytest.approx(2 * 1000**4 * (3000 + 100**2))
    assert plan.seconds < 1.25 * plan.flops / (32 * 50e12)
