"""Workers make new tiles in the memory of freed ones, and keep no more of that than the plan's peak allows."""

import numpy as np
from arrays import assert_same, sample
from hypothesis import given
from hypothesis import strategies as st
from plans import schedule_of
from waiting import eventually

import daskmap as dm
from daskmap.kernels import recycling
from daskmap.kernels.arrays import address
from daskmap.kernels.recycling import MIN_BYTES, SpareBlocks
from daskmap.lowering.graph import Compute
from daskmap.lowering.instructions import Run, Spare

BYTE = np.dtype(np.uint8)


def test_a_block_is_reused_only_when_its_last_view_is_gone():
    spare = SpareBlocks()
    spare.set_limit(4 * MIN_BYTES)
    view = spare.empty(MIN_BYTES, BYTE).reshape(2, -1).T[:5]
    first_address = address(view)
    other = spare.empty(MIN_BYTES, BYTE)
    assert not np.shares_memory(view, other)
    del view
    assert spare.nbytes == MIN_BYTES
    assert address(spare.empty(MIN_BYTES // 8, np.dtype(float))) == first_address


@given(st.lists(st.tuples(st.sampled_from(["make", "drop", "limit"]), st.integers(0, 3)), max_size=30))
def test_no_array_is_overwritten_and_the_limit_holds(actions):
    spare = SpareBlocks()
    arrays = {}
    for mark, (action, size) in enumerate(actions):
        if action == "make":
            arrays[mark] = spare.empty(size * MIN_BYTES + 1, BYTE)
            arrays[mark][0] = mark
        elif action == "limit":
            spare.set_limit(2 * size * MIN_BYTES)
        elif arrays:
            del arrays[list(arrays)[size % len(arrays)]]
        assert spare.nbytes <= spare.limit
        assert all(arrays[mark][0] == mark for mark in arrays)


def narrowing(a):
    """Return a program whose first step needs far more memory than its later ones."""
    gram = a.T @ a
    for _ in range(3):
        gram = gram @ gram / abs(gram).max()
    return gram


def test_spare_memory_and_the_steps_own_stay_within_the_plans_peak():
    plan = dm.plan(narrowing(dm.symbol((8000, 600))), machine=dm.Machine(1, 2), spread=True)
    costs = schedule_of(plan).costs
    limits = []
    for listed in plan._compiled.instruction_lists.values():
        for each in listed.instructions:
            if isinstance(each, Spare):
                limits.append(each.nbytes)
            elif isinstance(each, Run) and isinstance(each.task.work, Compute):
                assert costs[each.task.phase.step].peak_bytes + limits[-1] <= plan.peak_bytes
    assert any(limits)


def test_an_idle_worker_gives_its_spare_memory_back(cluster):
    def keep_a_block():
        recycling.spare_blocks.set_limit(2 * MIN_BYTES)
        recycling.spare_blocks.empty(MIN_BYTES, BYTE)
        return recycling.spare_blocks.nbytes

    a = sample((12000, 800)) / 100
    assert all(cluster.client.run(keep_a_block).values())
    assert_same(narrowing(dm.asarray(a)).compute(**cluster.options), narrowing(a))
    eventually(lambda: not any(cluster.client.run(lambda: recycling.spare_blocks.nbytes).values()))
