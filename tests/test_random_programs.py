"""Random programs on random machines give NumPy's answers, and move the bytes that were planned."""

import math
from collections import Counter

import pytest
from arrays import assert_same
from hypothesis import given, settings
from hypothesis import strategies as st
from places import Place
from plans import plan_within, schedule_of, tasks_of
from programs import for_any, machines, programs

import daskmap as dm
from daskmap.program.op import Primitive


@pytest.mark.slow
def test_random_programs_have_every_family_and_most_use_several_devices():
    seen = Counter()

    @settings(max_examples=150, derandomize=True)
    @given(programs(), machines())
    def count(program, machine):
        plan = dm.plan(*program[0], machine=machine, spread=True, strategy="greedy")
        devices = {task.device for task in tasks_of(plan) if task.name == "compute"}
        seen.update(["programs", *["spread"] * (len(devices) > 1)])
        seen.update({step.op.primitive for step in plan._compiled.program.steps})
        seen.update({str(tensor.dtype) for tensor in program[0]})

    count()
    assert seen["spread"] > 2 / 3 * seen["programs"]
    families = Primitive.CONCATENATE, Primitive.STENCIL, Primitive.SPARSE_PRODUCT, Primitive.GEMM_BATCH
    assert min(seen[each] for each in (*families, "float32")) >= 3, seen


@for_any(programs(), machines(), st.sampled_from(["two-level"] * 4 + ["flat", "greedy"]), quick=40, slow=150)
def test_values_are_numpys_and_bytes_are_as_planned(program, machine, strategy):
    Place(machine=machine).check(*program, spreads=False, strategy=strategy)


@for_any(programs(), machines(), quick=20, slow=60)
def test_predicted_bytes_equal_lowered_bytes_and_only_transfers_leave_their_device(program, machine):
    plan = dm.plan(*program[0], machine=machine, spread=True)
    tasks, node_of = tasks_of(plan), schedule_of(plan).topology.node_of
    lowered = {True: 0, False: 0}
    for task in tasks:
        for read in (tasks[number] for number in task.inputs):
            assert task.device == (read.device if read.destination is None else read.destination)
        if task.destination is not None:
            size = task.work.dtype.itemsize * math.prod(task.work.shape)
            lowered[node_of[task.device] != node_of[task.destination]] += size
    assert (lowered[True], lowered[False]) == (plan.inter_node_bytes, plan.intra_node_bytes)


@pytest.mark.slow
@pytest.mark.timeout(900)
@settings(max_examples=30)
@given(programs(most_steps=4), machines(), st.floats(0.3, 0.95))
def test_a_tight_budget_is_kept_or_refused(program, machine, share):
    tensors, options = program[0], {"machine": machine, "spread": True}
    asked = max(int(share * dm.plan(*tensors, into="client", **options).peak_bytes), 1)
    plan, budget = plan_within(asked, *tensors, into="client", **options)
    assert plan.peak_bytes <= budget
    for strategy in ("flat", "greedy"):
        baseline, its_budget = plan_within(budget, *tensors, strategy=strategy, **options)
        assert baseline.peak_bytes <= its_budget
    Place(machine=machine).check(*program, spreads=False, memory=budget)


@for_any(programs(most_steps=3), machines(), quick=15, slow=60)
def test_persisted_tiles_feed_later_programs(program, machine):
    place = Place(machine=machine)
    kept = dm.persist(*program[0], **place.options)
    place.check(
        [t.T * 2 for t in kept] + [t.sum() for t in kept],
        [a.T * 2 for a in program[1]] + [a.sum() for a in program[1]],
        spreads=False,
    )
    for tensor, array in zip(kept, program[1], strict=True):
        assert_same(tensor.compute(), array)


@pytest.mark.slow
@pytest.mark.timeout(900)
@settings(max_examples=60)
@given(program=programs(), spread=st.sampled_from([True, True, False]))
def test_real_workers_agree(client, program, spread):
    """Without `spread`, these stay on one device, and most run as one task."""
    Place(client=client).check(*program, spreads=False, spread=spread)
