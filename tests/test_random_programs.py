"""Random programs on random machines give NumPy's answers, and move the bytes that were planned."""

import contextlib
import math

import pytest
from arrays import assert_same
from hypothesis import given, settings
from hypothesis import strategies as st
from places import Place
from plans import plan_within, schedule_of, tasks_of
from programs import machines, programs

import daskmap as dm


@settings(max_examples=90)
@given(programs(), machines(), st.sampled_from(["two-level"] * 4 + ["flat", "greedy"]))
def test_values_are_numpys_and_bytes_are_as_planned(program, machine, strategy):
    Place(machine=machine).check(*program, spreads=False, strategy=strategy)


@settings(max_examples=50)
@given(programs(), machines())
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
@settings(max_examples=20)
@given(programs(most_steps=4), machines(), st.floats(0.3, 0.95))
def test_a_tight_budget_is_kept_or_refused(program, machine, share):
    tensors, options = program[0], {"machine": machine, "spread": True}
    asked = max(int(share * dm.plan(*tensors, into="client", **options).peak_bytes), 1)
    plan, budget = plan_within(asked, *tensors, into="client", **options)
    assert plan.peak_bytes <= budget
    for strategy in ("flat", "greedy"):
        with contextlib.suppress(dm.DoesNotFit):
            assert dm.plan(*tensors, memory=budget, strategy=strategy, **options).peak_bytes <= budget
    Place(machine=machine).check(*program, spreads=False, memory=budget)


@settings(max_examples=30)
@given(programs(most_steps=3), machines())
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
@settings(max_examples=40)
@given(program=programs())
def test_real_workers_agree(client, program):
    Place(client=client).check(*program, spreads=False)
