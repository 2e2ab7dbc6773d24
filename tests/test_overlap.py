"""Transfers and file reads go on while kernels run, where that pays, and within the planned memory."""

import itertools
import json
import math
from collections import Counter
from dataclasses import asdict, replace

import dask.config
import numpy as np
import pytest
import zarr
from arrays import assert_same, sample
from hypothesis import given, settings
from hypothesis import strategies as st
from loop_programs import InPython, random_program
from places import Place, assert_as_planned, assert_results
from plans import plan_within, schedule_of
from programs import for_any, programs

import daskmap as dm
from benchmarks.regimes import FREE, NO_OVERLAP
from daskmap.lowering.graph import Compute, Load, Store
from daskmap.lowering.instructions import Forward, Grant, Run, Send, Start, Wait
from daskmap.lowering.split import split
from daskmap.mapping.mapper import best_schedule
from daskmap.topology import Host, cpu_rates

SLOW = {"flop_rate": 1e7, "intra_node_bandwidth": 2e6, "inter_node_bandwidth": 1e6, "storage_bandwidth": 1e6, **FREE}
"""At these rates, tiny tiles take about as long to compute as to move."""
CPUS = asdict(cpu_rates(threads=1))
SLOW_NETWORK = CPUS | {"inter_node_bandwidth": 5e7}
A = sample((48, 40))
B = sample((40, 56))


def large_product():
    return dm.symbol((4096, 4096)) @ dm.symbol((4096, 4096))


def rounds_of(plan):
    return [math.prod(mapping.rounds) for mapping in schedule_of(plan).mappings]


def lists_of(plan):
    compiled = plan._compiled
    lists = split(compiled.graph, compiled.streamed_program, compiled.schedule)
    return [each.instructions for each in lists.values()]


def in_zarr(array, path, length=4):
    zarr.create_array(path, data=array, chunks=(length,) * array.ndim, compressors=None)
    return dm.load(path)


def in_npy(array, path):
    np.save(path, array)
    return dm.load(path)


# What the mapper chooses


@pytest.mark.parametrize("budget", ["3 GiB", "280 MiB"])
def test_a_product_across_a_slow_link_hides_most_of_its_transfer(budget):
    plan = dm.plan(large_product(), machine=dm.Machine(2, 1, budget, **SLOW_NETWORK))
    (cost,) = schedule_of(plan).costs
    link_seconds = plan.inter_node_bytes / 2 / 5e7
    assert plan.inter_node_bytes == 8 * 4096**2
    assert 0.7 < link_seconds / cost.compute_seconds < 1
    assert cost.hidden_seconds > 0.75 * link_seconds
    assert 0 < cost.overlap_bytes < plan.peak_bytes <= schedule_of(plan).memory
    assert "optimal before overlap" in str(plan)
    assert "Overlap hides" in str(plan)


@pytest.mark.parametrize("budget", ["3 GiB", "100 MiB"])
def test_a_product_from_slow_storage_hides_most_of_its_reads(budget, tmp_path):
    zarr.create_array(tmp_path / "a", shape=(32768, 2048), chunks=(256, 2048), dtype=float)
    tensor = dm.load(tmp_path / "a") @ dm.symbol((2048, 2048))
    machine = dm.Machine(1, 1, budget, **CPUS | {"storage_bandwidth": 1.5e8})
    plan = dm.plan(tensor, into=tmp_path / "c", machine=machine)
    costs = schedule_of(plan).costs
    compute_seconds = sum(cost.compute_seconds for cost in costs)
    storage_seconds = 2 * 32768 * 2048 * 8 / 1.5e8
    assert 0.8 < storage_seconds / compute_seconds < 1.2
    assert plan.seconds < 1.4 * max(compute_seconds, storage_seconds)


@pytest.mark.parametrize("bandwidth", [1e9, 6e8])
def test_nothing_overlaps_where_the_cores_do_the_copying(bandwidth):
    links = {"intra_node_bandwidth": bandwidth, "inter_node_bandwidth": bandwidth}
    plan = dm.plan(large_product(), machine=dm.Machine(2, 2, **CPUS | links))
    assert rounds_of(plan) == [1]
    assert not schedule_of(plan).overlapped_steps


def test_a_transfer_that_is_short_beside_its_kernel_gets_no_rounds():
    plan = dm.plan(large_product(), machine=dm.Machine(2, 1, flop_rate=1e11))
    assert rounds_of(plan) == [1]


def test_rounds_do_not_cut_the_axis_along_which_the_operand_lies():
    """Each round's panel would come from one node, and the other's link would stand idle."""
    machine = dm.Machine(2, 1, **SLOW)
    (b,) = dm.persist(sample((40, 40)), machine=machine, spread=True)
    plan = dm.plan(b @ b, machine=machine)
    for instructions in lists_of(plan):
        sending_rounds = {each.task.phase.round for each in instructions if isinstance(each, Send)}
        assert len(sending_rounds) == rounds_of(plan)[0] > 1


def test_a_gpus_host_has_room_for_the_pieces_that_come_early():
    def plan_on(host_memory, **figures):
        topology = dm.Machine(2, 1, **SLOW | figures)._topology
        machine = dm.Machine._of(replace(topology, host=Host(host_memory, relays_pieces=True)))
        return schedule_of(dm.plan(dm.symbol((400, 40)) @ dm.symbol((40, 400)), machine=machine, spread=True))

    roomy = plan_on(1 << 30)
    (cost,) = roomy.costs
    assert cost.host_bytes == 2 * cost.overlap_bytes > 0
    tight = plan_on(roomy.host_bytes - 1)
    assert tight.host_bytes < roomy.host_bytes


# What the devices do


def kernel_positions(instructions, step):
    runs = ((n, each.task) for n, each in enumerate(instructions) if isinstance(each, Run))
    return {task.phase.round: n for n, task in runs if isinstance(task.work, Compute) and task.phase.step == step}


def test_each_piece_is_sent_and_granted_before_the_kernel_of_the_round_before(place):
    figures = dm.Machine.from_client(place.client, **SLOW) if place.client else dm.Machine(3, 2, **SLOW)
    plan, run = Place(place.client, figures).run([dm.matmul(A, B)])
    assert_same(run.results[0], A @ B)
    assert schedule_of(plan).overlapped_steps == {0}

    tasks = plan._compiled.graph.tasks
    early = 0
    for instructions in lists_of(plan):
        kernels = kernel_positions(instructions, step=0)
        for position, each in enumerate(instructions):
            pieces = each.pieces if isinstance(each, Grant) else ()
            if isinstance(each, Send | Forward):
                pieces = (each.transfer.number,)
            for task in (tasks[number] for number in pieces):
                is_operand = not any(isinstance(tasks[number].work, Compute) for number in task.inputs)
                if is_operand and task.phase.round:
                    assert position < kernels[task.phase.round - 1]
                    early += 1
    assert early


def test_files_are_read_a_round_ahead_and_written_a_round_behind(place, tmp_path):
    machine = dm.Machine.from_client(place.client, **SLOW) if place.client else dm.Machine(1, 1, **SLOW)
    tall = sample((4096, 40))
    tensor = in_zarr(tall, tmp_path / "a", length=64) @ B
    plan = dm.plan(tensor, into=tmp_path / "c", memory="600 KiB", **Place(place.client, machine).options)
    assert_as_planned(plan, plan.run())
    assert_same(zarr.open(tmp_path / "c")[...], tall @ B)

    (step,) = schedule_of(plan).overlapped_steps
    seen = Counter()
    for instructions in lists_of(plan):
        kernels = kernel_positions(instructions, step)
        waits = {n: at for at, each in enumerate(instructions) if isinstance(each, Wait) for n in each.numbers}
        for position, each in enumerate(instructions):
            if isinstance(each, Start):
                number = each.task.phase.round
                seen[type(each.task.work)] += 1
                if isinstance(each.task.work, Load) and number:
                    assert position < kernels[number - 1]
                if isinstance(each.task.work, Store) and number + 1 in kernels:
                    assert waits[each.number] > kernels[number + 1]
    assert min(seen[Load], seen[Store]) > 2


def test_a_read_that_fails_in_the_background_fails_the_run(tmp_path):
    tensor = in_zarr(A, tmp_path / "a", length=8) @ B
    plan = dm.plan(tensor, machine=dm.Machine(2, 1, **SLOW), spread=True)
    assert any(isinstance(each, Start) for instructions in lists_of(plan) for each in instructions)
    (tmp_path / "a" / "c" / "5" / "4").write_bytes(b"cut short")
    with pytest.raises(Exception, match=r"size|reshape"):
        plan.run()


def test_a_saved_plan_overlaps_again_unless_it_has_lost_the_room():
    tensor = dm.matmul(A, B)
    plan = dm.plan(tensor, into="client", machine=dm.Machine(2, 1, **SLOW), spread=True)
    restored = dm.Plan.from_json(plan.to_json(), tensor)
    assert schedule_of(restored) == schedule_of(plan)
    assert schedule_of(restored).overlapped_steps
    assert_as_planned(restored, restored.run())

    fields = json.loads(plan.to_json())
    fields["plan"]["schedule"]["memory"] = plan.peak_bytes - 1
    cramped = dm.Plan.from_json(json.dumps(fields), tensor)
    assert not schedule_of(cramped).overlapped_steps
    assert_same(cramped.run().results[0], A @ B)


# Any program


@st.composite
def slow_machines(draw):
    """Draw machines on which tiny programs overlap. Some have hosts, through which pieces pass as on GPU workers."""
    nodes, sizes = draw(st.sampled_from([(2, 1), (2, 2), (1, 3), (1, 1), (3, [2, 1, 2]), (6, 1), (3, 2)]))
    figures = SLOW | {"flop_rate": draw(st.sampled_from([1e6, 1e5, 1e7]))}
    host = draw(st.sampled_from([None, Host(1 << 30, relays_pieces=True)]))
    return dm.Machine._of(replace(dm.Machine(nodes, sizes, **figures)._topology, host=host))


@st.composite
def stored_products(draw):
    """Draw a function that makes a chain of products in a directory, and NumPy's result. Some operands are files."""
    extents = draw(st.lists(st.sampled_from([24, 17, 40, 8, 31]), min_size=3, max_size=5))
    arrays = [sample((rows, columns), seed=rows) for rows, columns in itertools.pairwise(extents)]
    kinds = [draw(st.sampled_from(["npy", "zarr", "client", "function"])) for _ in arrays]
    is_squared = draw(st.booleans())

    def chain(operands):
        result = operands[0]
        for operand in operands[1:]:
            result = result @ operand
        return result @ result.T + 1 if is_squared else result

    def build(directory):
        makers = {
            "npy": lambda array, name: in_npy(array, directory / f"{name}.npy"),
            "zarr": lambda array, name: in_zarr(array, directory / f"{name}.zarr", length=8),
            "client": lambda array, _: dm.asarray(array),
            "function": lambda array, _: dm.from_function(array.__getitem__, array.shape, array.dtype),
        }
        return chain([makers[kind](array, name) for name, (kind, array) in enumerate(zip(kinds, arrays, strict=True))])

    return build, chain(arrays)


def plan_in_a_share(share, tensors, **options):
    """Plan within a share of the memory that the fastest plan takes, or else within the least that will do."""
    asked = max(int(share * dm.plan(*tensors, **options).peak_bytes), 1)
    plan, budget = plan_within(asked, *tensors, **options)
    assert plan.peak_bytes <= budget
    return plan


SHARES = st.sampled_from([1.0, 0.8, 0.5, 0.3])


@for_any(programs(most_steps=4), slow_machines(), SHARES, quick=2, slow=100)
def test_any_program_is_right_and_within_its_peak(program, machine, share):
    tensors, expected = program
    plan = plan_in_a_share(share, tensors, into="client", machine=machine, spread=True, effort=0.1)
    run = plan.run()
    assert_as_planned(plan, run)
    assert_results(tensors, run.results, expected)


@pytest.mark.timeout(900)
@pytest.mark.parametrize("examples", [1, pytest.param(30, marks=pytest.mark.slow)])
def test_any_product_of_files_is_right_and_within_its_peak(examples, tmp_path_factory):
    seen = Counter()

    @settings(max_examples=examples)
    @given(stored_products(), slow_machines(), SHARES, st.booleans())
    def holds(product, machine, share, is_stored):
        build, expected = product
        directory = tmp_path_factory.mktemp("files")
        into = directory / "result.zarr" if is_stored else "client"
        with dask.config.set({"daskmap.scratch": str(directory)}):
            plan = plan_in_a_share(share, [build(directory)], into=into, machine=machine, spread=True, effort=0.1)
            run = plan.run()
        assert_as_planned(plan, run)
        assert_same(zarr.open(into)[...] if is_stored else run.results[0], expected)
        seen["overlapped"] += bool(schedule_of(plan).overlapped_steps)

    holds()
    assert seen["overlapped"] >= examples / 2


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_loops_that_overlap_are_right_and_within_their_peak():
    overlapped = 0
    for seed in range(45):
        machine = dm.Machine(*[(2, 1), (2, 2), (1, 3)][seed % 3], **SLOW | {"flop_rate": 1e6})
        tensors = random_program(seed, dm, counted_only=True)
        plan = dm.plan(*tensors, into="client", machine=machine, spread=True, effort=0.1)
        run = plan.run()
        assert_as_planned(plan, run)
        for actual, expected in zip(run.results, random_program(seed, InPython, counted_only=True), strict=True):
            np.testing.assert_allclose(actual, expected, atol=1e-9)
        overlapped += bool(schedule_of(plan).overlapped_steps)
    assert overlapped >= 10


@pytest.mark.slow
@pytest.mark.timeout(900)
@settings(max_examples=25)
@given(program=programs(most_steps=4), share=SHARES)
def test_real_workers_overlap_within_their_peak(client, program, share):
    tensors, expected = program
    machine = dm.Machine.from_client(client, **SLOW | {"flop_rate": 1e6, "copy_bandwidth": 1e12})
    plan = plan_in_a_share(share, tensors, into="client", client=client, machine=machine, spread=True, effort=0.1)
    run = plan.run()
    assert_as_planned(plan, run)
    assert_results(tensors, run.results, expected)


@pytest.mark.slow
@settings(max_examples=40)
@given(programs(most_steps=4), slow_machines())
def test_overlap_never_slows_a_plan_and_the_gap_holds_for_plans_without_it(program, machine):
    compiled = dm.plan(*program[0], machine=machine, spread=True)._compiled
    topology = compiled.request.topology
    without = replace(topology, rates=replace(topology.rates, **NO_OVERLAP))
    serial = best_schedule(compiled.program, replace(compiled.request, topology=without))
    assert not serial.overlapped_steps
    assert compiled.schedule.seconds <= serial.seconds * (1 + 1e-5)
    assert compiled.schedule.gap == serial.gap
