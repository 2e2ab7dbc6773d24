"""Generated maps, reductions and transposes at any strides, and how a GPU's threads share them."""

import numpy as np
import pytest
from arrays import assert_same, sample
from hypothesis import given, settings
from hypothesis import strategies as st

import daskmap as dm
from daskmap.kernels import formula
from daskmap.kernels.codegen.cuda import THREADS
from daskmap.kernels.loops import cuda, cuda_blocked
from daskmap.kernels.loops.nest import Geometry, Loop, loops_over, memory_order, nest_of
from daskmap.program.box import collapse_axes, row_major_strides
from daskmap.program.expr import FLOAT32, Expr, operand, store

X = operand(0, FLOAT32)


@pytest.fixture(autouse=True)
def generated_on_cpus_too(monkeypatch):
    monkeypatch.setattr(formula, "MIN_GENERATED_SIZE", 1)
    monkeypatch.setattr(formula, "_gains_by_generation", lambda expr, is_repeated: True)


@st.composite
def strided(draw):
    """A shape, and a view of such an array with any order of axes, steps and alignment."""
    shape = draw(st.lists(st.sampled_from([1, 2, 3, 4, 8, 33, 64, 200]), min_size=1, max_size=4))
    while np.prod(shape) > 30_000:
        shape[shape.index(max(shape))] //= 4
    order = draw(st.permutations(range(len(shape))))
    keys = [draw(st.sampled_from([slice(None)] * 5 + [slice(1, None), slice(None, None, -2)])) for _ in shape]
    key = tuple(each if extent > 1 else slice(None) for each, extent in zip(keys, shape, strict=True))
    return shape, lambda x: x[key].transpose(order)


def test_reductions_match_numpy_for_any_axes_and_strides(device):
    @settings(max_examples=40)
    @given(strided(), st.sampled_from(["f4", "f8", "i1", "c8"]), st.sampled_from(["sum", "max"]), st.data())
    def check(case, dtype, method, data):
        shape, view = case
        axes = tuple(data.draw(st.sets(st.integers(0, len(shape) - 1), min_size=1)))
        x = sample(shape, dtype)
        assert_same(getattr(dm.asarray(view(device.put(x))), method)(axes).compute(), getattr(view(x), method)(axes))

    check()


def test_maps_match_numpy_where_the_operands_lie_in_different_orders(device):
    @settings(max_examples=30)
    @given(strided(), st.sampled_from(["f4", "f8", "u1", "c16"]))
    def check(case, dtype):
        shape, view = case
        x = sample(shape, dtype)
        y = sample(view(x).shape, dtype, seed=1)
        assert_same((dm.asarray(view(device.put(x))) * 2 - device.put(y)).compute(), view(x) * 2 - y)

    check()


@pytest.mark.parametrize("shape", [(150, 130), (700, 3), (3, 700), (2,) * 11, (9, 70, 5, 18)])
def test_a_transposed_copy_matches_numpy(shape, device):
    x = sample(shape, "f4")
    assert_same(dm.asarray(device.put(x)).T.reshape(-1).compute(), x.T.reshape(-1))


def test_a_few_long_rows_are_split_and_merged(device):
    x = sample((40_000, 4), "f4")
    for axis in (0, None):
        assert_same(dm.asarray(device.put(x)).sum(axis).compute(), x.sum(axis))


def test_positions_of_64_bits_give_the_same_results(device, monkeypatch):
    for module in (cuda, cuda_blocked):
        monkeypatch.setattr(module, "HUGE", 1)
    x = sample((6, 35, 41), "i2")
    tensor = dm.asarray(device.put(x))
    assert_same((tensor[:, 1:] + tensor[0, 1:]).sum((0, 2)).compute(), (x[:, 1:] + x[0, 1:]).sum((0, 2)))
    assert_same(tensor.T.reshape(-1).compute(), x.T.reshape(-1))


def fold_launch(shape, strides, axes):
    kept = collapse_axes(shape, axes)
    views = [Geometry(shape, tuple(4 * each for each in strides))]
    order = memory_order(views)
    inner = row_major_strides([kept[axis] for axis in order])
    views.append(Geometry(kept, tuple(4 * inner[order.index(axis)] for axis in range(len(shape)))))
    loops = loops_over(views, order, axes)
    return cuda.prepare(nest_of([store(1, Expr("sum", FLOAT32, (X,), axes))], loops, is_fold=True), loops, (16, 16))[0]


@settings(max_examples=200)
@given(st.lists(st.sampled_from([2, 3, 32, 1000, 10_001]), min_size=1, max_size=3), st.data())
def test_every_large_reduction_has_blocks_enough_for_a_gpu(extents, data):
    shape = data.draw(st.permutations([*extents, max(10**9 // int(np.prod(extents)), 2)]))
    strides = [each * data.draw(st.sampled_from([1, 1, 2])) for each in row_major_strides(shape)]
    axes = tuple(sorted(data.draw(st.sets(st.integers(0, len(shape) - 1), min_size=1))))
    assert np.prod(fold_launch(tuple(shape), strides, axes).grid) * THREADS >= 4 * 132 * 2048


def test_aligned_arrays_are_loaded_sixteen_bytes_at_a_time():
    def source(extent, alignment):
        loops = [Loop(extent, (4, 4), False)]
        return cuda.prepare(nest_of([store(1, X * X)], loops, is_fold=False), loops, (alignment, 16))[0].source

    assert "Pack<float, 4> in0" in source(1000, 16)
    assert "Pack<float, 2> in0" in source(1000, 8)
    assert "Pack<float, 1> in0" in source(1001, 16)


def test_only_an_operand_that_lies_across_the_target_takes_tiles():
    def launch(strides):
        loops = [Loop(500, (strides[0], 4000), False), Loop(1000, (strides[1], 4), False)]
        return cuda_blocked.prepare(nest_of([store(1, X)], loops, is_fold=False), loops)

    assert "__shared__ float tile0[64][64 + 1]" in launch((4, 2000))[0].source
    assert launch((8000, 8)) is None
