"""Random programs on random machines give NumPy's answers, and move the bytes that were planned."""

import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from programs import machines, programs
from support import Place, assert_same, schedule_of

import daskmap as dm


@settings(max_examples=90)
@given(programs(), machines(), st.sampled_from(["two-level"] * 4 + ["flat", "greedy"]))
def test_values_are_numpys_and_bytes_are_as_planned(program, machine, strategy):
    Place(machine=machine).check(*program, spreads=False, strategy=strategy)


@settings(max_examples=50)
@given(programs(), machines())
def test_predicted_bytes_equal_lowered_bytes_and_only_transfers_leave_their_device(program, machine):
    plan = dm.plan(*program[0], machine=machine, spread=True)
    tasks, node_of = plan._origin.graph.tasks, schedule_of(plan).topology.node_of
    lowered = {True: 0, False: 0}
    for task in tasks:
        for read in (tasks[number] for number in task.inputs):
            assert task.device == (read.device if read.destination is None else read.destination)
        if task.destination is not None:
            size = task.work.dtype.itemsize
            for extent in task.work.shape:
                size *= extent
            lowered[node_of[task.device] != node_of[task.destination]] += size
    assert (lowered[True], lowered[False]) == (plan.inter_node_bytes, plan.intra_node_bytes)


@pytest.mark.slow
@settings(max_examples=20)
@given(programs(most_steps=4), machines(), st.floats(0.3, 0.95))
def test_a_tight_budget_is_kept_or_refused(program, machine, share):
    budget = max(int(share * dm.plan(*program[0], into="client", machine=machine, spread=True).peak_bytes), 1)
    try:
        plan = dm.plan(*program[0], into="client", machine=machine, spread=True, memory=budget)
    except dm.DoesNotFit as refusal:
        budget = int(str(refusal).rpartition("memory=")[2].rstrip("."))
        plan = dm.plan(*program[0], into="client", machine=machine, spread=True, memory=budget)
    assert plan.peak_bytes <= budget
    for strategy in ("flat", "greedy"):
        with contextlib.suppress(dm.DoesNotFit):
            assert (
                dm.plan(*program[0], machine=machine, spread=True, memory=budget, strategy=strategy).peak_bytes
                <= budget
            )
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
