"""The messages that the cost model counts for a step that moves elements, beside those that the lowering sends."""

import math
import random
from collections import Counter

import numpy as np
import pytest

import daskmap as dm
from daskmap.compiler.compile import Computation
from daskmap.lowering.lower import lower
from daskmap.mapping.cost.exchange import exchange_cost, least_seconds
from daskmap.mapping.cost.model import CostModel
from daskmap.mapping.schedule import Schedule, StepMapping
from daskmap.mapping.space.grids import Grids
from daskmap.program.op import Role

MACHINE = dm.Machine(4, 8, start_seconds=0, dispatch_seconds=0, task_seconds=0)
"""A step's overhead on this machine is that of its messages alone."""
TOPOLOGY = MACHINE._topology


def random_shape(rng, most_axes=3):
    return [rng.choice([3, 7, 16, 30, 64, 101, 256]) for _ in range(rng.randint(1, most_axes))]


def reshape(rng):
    factors = [rng.choice([2, 3, 4, 5, 7, 8, 16, 31]) for _ in range(6)]

    def regroup():
        rng.shuffle(factors)
        ends = sorted(rng.sample(range(1, 6), rng.randint(0, 3)))
        return tuple(math.prod(factors[start:stop]) for start, stop in zip([0, *ends], [*ends, 6], strict=True))

    old = new = regroup()
    while new == old:
        new = regroup()
    return (dm.symbol(old) + 1).reshape(new)


def roll(rng):
    shape = random_shape(rng)
    return dm.roll(dm.symbol(shape) + 1, rng.choice([1, 2, shape[0] // 2, shape[0] - 1]), 0)


def concatenate(rng):
    first, *rest = random_shape(rng)
    return dm.concatenate([dm.symbol((first, *rest)) + 1, dm.symbol((rng.choice([2, 64, 1000]), *rest)) + 1])


def strided_slice(rng):
    def entry(extent):
        start = rng.choice([0, 1, extent // 2])
        stop = rng.choice([extent, rng.randint(start + 1, extent)])
        return rng.choice([start, slice(start, stop), slice(start, stop, rng.randint(2, 9)), slice(None, None, -2)])

    shape = random_shape(rng)
    return (dm.symbol(shape) + 1)[tuple(map(entry, shape))]


def random_mapping(rng, op):
    """A grid that is valid for the Op, with rounds now and then."""
    count = len(op.indices)
    nodes, devices, rounds = [1] * count, [1] * count, [1] * count
    wanted = [(nodes, factor) for factor in rng.choice([(2, 2), (3,), (4,), (2,)])]
    wanted += [(devices, factor) for factor in rng.choice([(2, 2, 2), (2, 3), (7,), (8,), (2, 4)])]
    if all(read.is_additive for read in op.reads) and op.label != "add" and rng.random() < 0.2:
        wanted.append((rounds, 3))
    for factors, factor in wanted:
        cuts = [math.prod(each) for each in zip(nodes, devices, rounds, strict=True)]
        free = [
            n
            for n, index in enumerate(op.indices)
            if cuts[n] * factor <= index.extent
            and (index.role is not Role.TRAILING or cuts[n - 1] == op.extents[n - 1])
        ]
        if free:
            factors[rng.choice(free)] *= factor
    reuses = (False,) * len(op.reads)
    return StepMapping(tuple(nodes), tuple(devices), tuple(rounds), tuple(range(count)), False, False, reuses)


def busiest_messages(graph, step):
    """The most pieces that one device sends or receives in a step."""
    transfers = [task for task in graph.tasks if task.phase.step == step and task.destination is not None]
    sent = Counter(task.device for task in transfers)
    received = Counter(task.destination for task in transfers)
    return max([0, *sent.values(), *received.values()])


def random_case(make, seed):
    rng = random.Random(seed)
    program = Computation([make(rng)._view.value], {}).trace(TOPOLOGY.device_memory).program
    return CostModel(program, TOPOLOGY, to_client=False), tuple(random_mapping(rng, step.op) for step in program.steps)


def counted_and_lowered(make, seed):
    model, mappings = random_case(make, seed)
    costs = model.evaluate(mappings)
    schedule = Schedule(TOPOLOGY, TOPOLOGY.device_memory, "two-level", mappings, costs, 0, 0, 0, 0.0, "greedy")
    counted = costs[-1].overhead_seconds / TOPOLOGY.rates.message_seconds
    return counted, busiest_messages(lower(model.program, schedule), len(mappings) - 1)


MOVES = [reshape, roll, concatenate, strided_slice]


@pytest.mark.parametrize("make", MOVES)
@pytest.mark.parametrize("seeds", [range(40), pytest.param(range(40, 500), marks=pytest.mark.slow)], ids=str)
def test_the_counted_messages_are_near_those_of_the_busiest_device(make, seeds):
    counted, lowered = np.array([counted_and_lowered(make, seed) for seed in seeds]).T
    ratios = (counted + 1) / (lowered + 1)
    assert 1 / 3 < ratios.min() <= ratios.max() < 3
    assert 0.8 < np.median(ratios) < 1.3


@pytest.mark.parametrize("make", MOVES)
def test_bounds_and_tables_agree_with_the_cost_of_each_pair_of_mappings(make):
    for seed in range(8):
        model, _ = random_case(make, seed)
        steps = model.program.steps
        gather = model._profiles[-1].exchanges[0].exchange
        rng = random.Random(seed)
        holder_op = steps[model.program.layout_steps[steps[-1].inputs[0]][0]].op
        holders = [Grids.of(holder_op, random_mapping(rng, holder_op)) for _ in range(3)]
        readers = [Grids.of(steps[-1].op, random_mapping(rng, steps[-1].op)) for _ in range(3)]

        def seconds(holder, reader, exact=True, gather=gather):
            return exchange_cost(gather, holder, reader, TOPOLOGY, 0, exact, with_memory=False).seconds

        each = np.block([[seconds(holder, reader) for reader in readers] for holder in holders])
        all_holders, all_readers = Grids.concatenate(*holders), Grids.concatenate(*readers)
        np.testing.assert_allclose(seconds(all_holders, all_readers), each, rtol=1e-12)
        assert (seconds(all_holders, all_readers, exact=False) <= each * (1 + 1e-6)).all()
        assert (
            least_seconds(gather, all_readers, TOPOLOGY, prefetch_bytes=1 << 30, is_laid_out_here=False)[0] <= each
        ).all()


def test_a_reshape_is_not_laid_out_across_the_rows_that_it_gathers():
    tensor = dm.symbol((7, 302, 301, 300)).reshape(2100, -1) + 1
    plan = dm.plan(tensor, machine=dm.Machine(16, 8), spread=True)
    assert plan.task_count < 20 * 128
