"""A loop over groups, whose results are joined, runs as one pass and gives NumPy's values."""

import numpy as np
import pytest
from arrays import assert_same
from places import Place

import daskmap as dm
from daskmap.api.tensor import view_of
from daskmap.ops.indexing.lists import JoinedGroups

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

SPREAD = Place(machine=dm.Machine(1, 3))
RNG = np.random.default_rng(0)
X = RNG.normal(size=(60, 4, 3))
X[RNG.random(X.shape) < 0.2] = np.nan
X[:, 0, 0] = np.nan
WHOLE = RNG.integers(-5, 5, X.shape, "int16")
LABELS = RNG.integers(0, 5, 60)
GROUPINGS = {
    "scattered": [np.flatnonzero(label == LABELS) for label in range(5)],
    "slices": [slice(0, 1), slice(1, 20), slice(20, 23), slice(23, 60)],
    "strides": [slice(start, None, 4) for start in range(4)],
    "some, in no order": [[7], [50, 3, 4], [20, 21, 40, 41], slice(15, 10, -1), [9, 30, 32, 34, 36, 38]],
}


def in_one_pass(tensor):
    return isinstance(view_of(tensor).value, JoinedGroups)


def assert_as_numpy(program, *arrays, is_one_pass=True, place=SPREAD):
    tensor = program(*map(dm.asarray, arrays))
    assert in_one_pass(tensor) == is_one_pass
    place.check(tensor, program(*arrays))


@pytest.mark.parametrize("name", ["sum", "prod", "mean", "std", "max", "any", "all", "nanmean", "nanvar", "nanmin"])
def test_each_reduction_is_one_pass(name):
    x = X if name.startswith("nan") else WHOLE
    assert_as_numpy(lambda x: np.stack([getattr(np, name)(x[each], 0) for each in GROUPINGS["scattered"]]), x)


@pytest.mark.parametrize("groups", GROUPINGS.values(), ids=GROUPINGS)
def test_groups_may_be_any_positions(groups):
    assert_as_numpy(lambda x: np.stack([x[each].var(0) for each in groups], -1), WHOLE)
    assert_as_numpy(
        lambda x: np.concatenate([np.nansum(x[:, each], (0, 1), keepdims=True) for each in groups], 1), X.T[0]
    )


@pytest.mark.parametrize(
    ("name", "dtype", "keywords"),
    [
        ("sum", "float64", {"dtype": "int32"}),
        ("sum", "int16", {"dtype": "uint8"}),
        ("sum", "bool", {}),
        ("sum", "float16", {}),
        ("mean", "complex64", {}),
        ("any", "float32", {}),
        ("all", "complex128", {}),
        ("max", "bool", {}),
    ],
)
@pytest.mark.parametrize("width", [3, 2000])
def test_dtypes_are_numpys(name, dtype, keywords, width):
    x = (np.random.default_rng(1).integers(0, 8, (12, width)) / 2).astype(dtype)

    def program(x):
        return np.stack([getattr(x[start::4], name)(0, **keywords) for start in range(4)])

    tensor = program(dm.asarray(x))
    assert in_one_pass(tensor)
    assert_same(tensor.compute(), program(x))


def test_groups_under_jit():
    def program(x, factor):
        return np.stack([(x[each] * factor).sum(0) for each in GROUPINGS["scattered"]])

    compiled = dm.jit(program)
    for factor in (2.0, 3.0):
        assert_same(compiled(WHOLE, factor).compute(), program(WHOLE, factor))


def test_a_function_of_each_group_may_read_other_tensors(cluster):
    def program(x, weights, offset):
        groups = GROUPINGS["scattered"]
        means = [(x[each] * weights[each] + offset).sum(0) / weights[each].sum(0) + len(each) for each in groups]
        return np.stack([np.sqrt(abs(each)).max(1) for each in means])

    assert_as_numpy(program, WHOLE, RNG.random((60, 1, 1)), RNG.random((4, 1)), place=cluster)


def test_members_that_go_back_to_their_places_are_never_moved():
    groups = GROUPINGS["scattered"]

    def program(x):
        in_turn = np.concatenate([x[each] - x[each].mean(0) for each in groups])
        return in_turn[np.argsort(np.concatenate(groups))]

    tensor = program(dm.asarray(WHOLE))
    assert view_of(tensor).value.op.label == "subtract"
    SPREAD.check(tensor, program(WHOLE))


UNLIKE = {
    "groups overlap": lambda x: [x[start : start + 9].sum(0) for start in range(0, 20, 5)],
    "one is empty": lambda x: [x[start : min(start + 5, 15)].sum(0) for start in range(0, 20, 5)],
    "other reductions": lambda x: [getattr(x[n::4], name)(0) for n, name in enumerate(["max", "min"] * 2)],
    "other tensors": lambda x: [(x + n)[n::4].sum(0) for n in range(4)],
    "members of two groups meet": lambda x: [(x[n::4] * x[(n + 1) % 4 :: 4]).sum(0) for n in range(4)],
    "members meet one vector": lambda x: [(x[n::4] * np.arange(15)[:, None, None]).sum(0) for n in range(4)],
    "members meet each other": lambda x: [(x[n::4, None] * x[None, n::4]).sum((0, 1)) for n in range(4)],
}


@pytest.mark.parametrize("results", UNLIKE.values(), ids=UNLIKE)
def test_anything_else_is_joined_as_written(results):
    tensor = np.stack(results(dm.asarray(WHOLE)))
    assert not in_one_pass(tensor)
    assert_same(tensor.compute(), np.stack(results(WHOLE)))


def test_the_steps_do_not_grow_with_the_groups():
    def count_steps(groups):
        x = dm.symbol((2000, 8))
        means = np.stack([np.nanmean(x[start::groups], 0) for start in range(groups)])
        return len(repr(dm.plan(means)).splitlines())

    assert count_steps(366) == count_steps(12)


def test_a_plan_that_has_the_loop_as_written_still_loads(monkeypatch):
    def program(x):
        groups = [slice(start, start + 15) for start in (30, 0, 45, 15)]
        in_turn = np.concatenate([x[each] - x[each].mean(0) for each in groups])
        return in_turn[np.r_[15:30, 45:60, 0:15, 30:45]], np.stack([x[each].sum(0) for each in groups])

    with monkeypatch.context() as released:
        released.setattr("daskmap.api.numpy.joining.join_groups", lambda *arguments: None)
        released.setattr("daskmap.compiler.compile.push_slices", lambda roots, *_: list(roots))
        text = dm.plan(*program(dm.asarray(WHOLE)), into="client").to_json()
    loaded = dm.Plan.from_json(text, *program(dm.asarray(WHOLE)))
    for result, expected in zip(loaded.run().results, program(WHOLE), strict=True):
        assert_same(result, expected)


@pytest.mark.gpu
def test_groups_on_a_gpu():
    import cupy

    def program(x):
        return np.stack([np.nanmean(x[each], 0) for each in GROUPINGS["scattered"]])

    assert_same(program(dm.asarray(cupy.asarray(X))).compute(), program(X))
