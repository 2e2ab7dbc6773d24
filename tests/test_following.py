"""Steps that follow the tiles of their operands, however uneven those are and wherever they lie."""

import json
import math
from random import Random
from unittest import mock

import dask.array as da
import numpy as np
import pytest
from arrays import assert_same, sample
from hypothesis import strategies as st
from places import Place, assert_as_planned
from plans import plan_within, schedule_of
from programs import for_any, machines, programs

import daskmap as dm
from benchmarks.regimes import FREE, NO_OVERLAP
from daskmap.api.tensor import view_of
from daskmap.compiler.compile import plan_cache
from daskmap.io.tiles import TileHandles
from daskmap.mapping import mapper
from daskmap.mapping.following import following_trials
from daskmap.program.box import slices_of
from daskmap.program.layout import Layout
from daskmap.program.values import View
from daskmap.runtime.local import LocalTiles
from daskmap.transforms.following import FollowingStep, follow

SLOW_LINKS = FREE | {"intra_node_bandwidth": 1e8, "inter_node_bandwidth": 1e7, "flop_rate": 1e10}
X = sample((90, 70, 50))
X_CUTS = ((0, 57, 90), (0, 44, 70), (0, 50))


def in_tiles(array, cuts, holders, machine):
    """A tensor that lies on the machine's devices as a dask.array's chunks might. A holder may be a tuple of copies."""
    layout = Layout(cuts, tuple(each if isinstance(each, tuple) else (each,) for each in holders))
    tiles = [array[(*slices_of(box), ...)] for box in layout.tiles()]
    handles = tuple(tuple(tile.copy() for _ in copies) for tile, copies in zip(tiles, layout.holders, strict=True))
    source = LocalTiles(
        array.shape, array.dtype, None, False, TileHandles(layout, handles), machine._topology.node_sizes
    )
    return dm.Tensor(View.of(source))


def check(machine, tensors, expected, **options):
    plan, run = Place(machine=machine).run(tensors, spread=False, **options)
    for actual, wanted in zip(run.results, expected, strict=True):
        assert_same(actual, wanted)
    return plan


def moved_bytes(plan):
    return plan.inter_node_bytes + plan.intra_node_bytes


def test_a_large_operand_is_not_moved_to_meet_small_ones():
    machine = dm.Machine(2, 2, **SLOW_LINKS)
    b, c = sample((70, 3)), sample((50, 3))
    x = in_tiles(X, X_CUTS, [3, 0, 2, 1], machine)
    plan = check(machine, [dm.einsum("ijk,jr,kr->ir", x, b, c)], [np.einsum("ijk,jr,kr->ir", X, b, c)])
    assert moved_bytes(plan) < X.nbytes / 10
    assert "follows" in str(plan)


def test_results_stay_in_the_chunks_of_their_inputs():
    machine = dm.Machine(2, 2, **SLOW_LINKS)
    cuts = ((0, 46, 90), (0, 34, 70), (0, 50))
    x = in_tiles(X, cuts, [3, 0, 2, 1], machine)
    centred = x - x.mean(axis=0)
    plan = check(machine, [centred * centred], [(X - X.mean(axis=0)) ** 2])
    assert moved_bytes(plan) <= 2 * X[0].nbytes
    kept = view_of((centred * centred).persist(machine=machine)).value.tiles.layout
    assert (kept.cuts, kept.holders) == (cuts, ((3,), (0,), (2,), (1,)))


def test_boxes_move_to_idle_devices_where_that_pays(whole_tensors):
    machine = dm.Machine(1, 4, **FREE, flop_rate=1e9, intra_node_bandwidth=3e9, **NO_OVERLAP)
    a = sample((4000, 20))
    x = in_tiles(a, (tuple(range(0, 4001, 250)), (0, 20)), [1] * 10 + [2] * 6, machine)
    plan = check(machine, [x.T @ x], [a.T @ a])
    assert plan.seconds < 1.2 * 2 * 4000 * 20 * 20 / 1e9 / 4
    assert moved_bytes(plan) < 0.5 * a.nbytes + 3 * 20 * 20 * 8 + 1, "half of the chunks move, once for both reads"


def test_memory_is_counted_for_each_device():
    """The first device has most of one input, and the second most of the other. No grid fits beside them."""
    machine = dm.Machine(1, 2, **SLOW_LINKS)
    a, b = sample((1000, 40)), sample((1000, 40), seed=1)
    x = in_tiles(a, ((0, 900, 1000), (0, 40)), [0, 1], machine)
    y = in_tiles(b, ((0, 100, 1000), (0, 40)), [0, 1], machine)
    budget = int(1.05 * (a.nbytes + b.nbytes))
    plan = check(machine, [x * 2, y * 3], [a * 2, b * 3], memory=budget)
    assert moved_bytes(plan) == 0


def covariance_in_ragged_chunks(machine):
    cuts = ((0, 100, 3000, 3001, 5000, 6000), (0, 130, 500))
    x = in_tiles(np.zeros((6000, 500)), cuts, [0, 1, 0, 1, 1, 0, 1, 0, 1, 0], machine)
    return ((x - x.mean(0)) * 2).T @ x


@pytest.mark.slow
def test_the_budget_that_a_refusal_names_allows_for_following_and_any_larger_one_fits():
    machine = dm.Machine(1, 2)
    tensor = covariance_in_ragged_chunks(machine)
    _, least_budget = plan_within(15_000_000, tensor, machine=machine)
    assert least_budget < 30_000_000, "grids alone need 37 MB"
    for budget in range(least_budget, 40_000_000, 1_000_000):
        assert dm.plan(tensor, machine=machine, memory=budget).peak_bytes <= budget


def test_the_gap_holds_for_other_lists_of_boxes():
    machine = dm.Machine(2, 2, **SLOW_LINKS)
    tensor = covariance_in_ragged_chunks(machine)
    hurried, thorough = (dm.plan(tensor, machine=machine, effort=effort) for effort in (0.01, 3))
    assert schedule_of(hurried).following
    assert not hurried.optimal
    assert hurried.seconds / (1 + hurried.gap) <= thorough.seconds


def test_a_saved_plan_keeps_its_boxes_wherever_the_inputs_then_lie():
    machine = dm.Machine(2, 2, **SLOW_LINKS)
    text = dm.plan(in_tiles(X, X_CUTS, [3, 0, 2, 1], machine).sum(1), machine=machine, into="client").to_json()
    for x in (in_tiles(X, X_CUTS, [0, 0, 1, 2], machine), dm.asarray(X)):
        plan = dm.Plan.from_json(text, x.sum(1))
        assert schedule_of(plan).following
        run = plan.run()
        assert_as_planned(plan, run)
        assert_same(run.results[0], X.sum(1))


@pytest.mark.parametrize(
    "damage", [{"holders": [[0]]}, {"holders": [[9]] * 4}, {"cuts": [[0, 57, 57], [0, 44, 70], [0, 50]]}], ids=str
)
def test_damaged_boxes_are_refused(damage):
    machine = dm.Machine(2, 2, **SLOW_LINKS)
    fields = json.loads(dm.plan(in_tiles(X, X_CUTS, [3, 0, 2, 1], machine).sum(1), machine=machine).to_json())
    fields["plan"]["schedule"]["following"][0]["boxes"] |= damage
    with pytest.raises(dm.FormatError, match="boxes"):
        dm.Plan.from_json(json.dumps(fields))


def test_workers_compute_on_the_chunks_of_a_dask_array(client):
    a, w = sample((700, 300)), sample((300, 4))
    x = dm.asarray(client.persist(da.from_array(a, chunks=((190, 210, 10, 150, 140), 300)) + 0))
    machine = dm.Machine(2, 2, **SLOW_LINKS)
    plan, run = Place(client, machine).run([(x - x.max(axis=0)) @ w], spread=False)
    assert_same(run.results[0], (a - a.max(axis=0)) @ w)
    assert len(schedule_of(plan).following) == 3, str(plan)
    assert moved_bytes(plan) < a.nbytes / 20


@st.composite
def programs_on_chunks(draw):
    machine = draw(machines())
    devices = st.integers(0, machine._topology.devices - 1)

    def chunked(array):
        if not array.size or not draw(st.integers(0, 3)):
            return dm.asarray(array)
        cuts = tuple(tuple(sorted({0, n, *draw(st.sets(st.integers(0, n), max_size=2))})) for n in array.shape)
        count = math.prod(len(points) - 1 for points in cuts)
        holders = [tuple(draw(st.sets(devices, min_size=1, max_size=2))) for _ in range(count)]
        return in_tiles(array, cuts, holders, machine)

    return machine, *draw(programs(most_steps=4, make_tensor=chunked)), draw(st.integers(0, 99))


@for_any(programs_on_chunks(), quick=40, slow=300)
def test_any_list_of_boxes_gives_numpys_values_and_keeps_the_invariants(case):
    """Every step that can follows, whether that pays or not, and some of its boxes go to random devices."""
    machine, tensors, arrays, seed = case
    random = Random(seed)

    def always_follow(program, request, rough):
        trials = following_trials(program, request, grid_seconds=None)
        following = tuple(map(scrambled, next(trials, ())))
        schedule = mapper.make_schedule(follow(program, following), request, rough)
        return mapper.replace(schedule, following=following)

    def scrambled(each):
        anywhere = [(device,) for device in range(machine._topology.devices)]
        holders = tuple(random.choice([holder, random.choice(anywhere)]) for holder in each.boxes.holders)
        return FollowingStep(each.step, Layout(each.boxes.cuts, holders))

    plan_cache.clear()
    with mock.patch.object(mapper, "_with_or_without_following", always_follow):
        Place(machine=machine).check(tensors, arrays, spreads=False, spread=False)
    plan_cache.clear()
