"""Elementwise functions, reductions, indexing and moves are NumPy's, whatever the tiling."""

import copy
import itertools
import operator

import numpy as np
import pytest
from arrays import assert_same, sample, seq
from boxes import ones
from places import TILINGS, slow_unless
from plans import labels_of

import daskmap as dm

DTYPES = ["bool", "int8", "uint16", "int64", "float16", "float32", "float64", "complex64"]
BINARY = [
    "add",
    "sub",
    "mul",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "and_",
    "or_",
    "xor",
    "lshift",
    "rshift",
    "lt",
    "le",
    "gt",
    "ge",
    "eq",
    "ne",
]


def outcome(function, *arguments):
    try:
        with np.errstate(all="ignore"):
            return function(*arguments)
    except (TypeError, OverflowError) as error:
        return error


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", BINARY)
def test_operators_have_numpys_values_dtypes_and_errors(name, dtype):
    function, x = getattr(operator, name), abs(sample((3, 4), dtype))
    for other in (2, 2.5, True, 1j, np.float32(3), np.int64(2), abs(sample((4,), "int16")), np.array(2, np.uint8)):
        for flip in (1, -1):
            expected, actual = (outcome(function, *(each, other)[::flip]) for each in (x, dm.asarray(x)))
            if isinstance(expected, Exception):
                assert isinstance(actual, TypeError | OverflowError)
            else:
                assert_same(actual.compute(), expected)


def test_a_scalar_that_overflows_is_refused_as_in_numpy():
    with pytest.raises(OverflowError):
        dm.asarray(np.ones(3, np.uint8)) + 300


def test_broadcasting_and_functions(place):
    a, b, c = seq(5, 1, 3), seq(4, 1), seq(3) - 2
    x, y, z = map(dm.asarray, (a, b, c))
    place.check(
        [dm.where(z > 0, dm.sqrt(x), -dm.exp(y)), np.arctan2(x, b), dm.maximum(y.T, y), (x * 1j).conj().imag],
        [np.where(c > 0, np.sqrt(a), -np.exp(b)), np.arctan2(a, b), np.maximum(b.T, b), (a * 1j).conj().imag],
    )


def test_a_broadcasting_mistake_names_operands_axis_and_sizes():
    with pytest.raises(ValueError, match=r"axis -1, which has size 3 in operand 0.* size 4 in operand 1"):
        dm.asarray(seq(2, 3)) + seq(4)


@pytest.mark.parametrize("tiling", slow_unless(TILINGS, [(1, 1), (3, [3, 1, 2])]), indirect=True)
@pytest.mark.parametrize("dtype", slow_unless(DTYPES, ["bool", "float64"]))
@pytest.mark.parametrize("method", ["sum", "prod", "max", "min", "mean", "any", "all", "var", "std"])
@pytest.mark.parametrize("keepdims", slow_unless([(False, True), (True, False)], [(False, True)]))
def test_reductions(tiling, method, dtype, keepdims):
    array = sample((3, 2, 1), dtype).T
    tensor = dm.asarray(array.T).T
    axes = [None, 0, -1, (1, 2), ()]
    cases = [{"axis": axis, "keepdims": keep} for axis, keep in zip(axes, itertools.cycle(keepdims))]
    tiling.check([getattr(dm, method)(tensor, **c) for c in cases], [getattr(np, method)(array, **c) for c in cases])


def test_reductions_with_nan_dtype_and_empty_axes(tiling):
    holed, empty, small = np.array([1, np.nan, 3, 4, 5]), np.zeros((0, 4)), np.full(600, 100, np.int8)
    tiling.check(
        [
            dm.max(holed),
            dm.sum(empty, 0),
            dm.max(empty, 1),
            dm.mean(empty, 0),
            dm.sum(small, dtype=np.int8),
            dm.mean(small),
        ],
        [np.nan, np.zeros(4), np.zeros(0), np.full(4, np.nan), small.sum(dtype=np.int8), 100.0],
    )
    with pytest.raises(ValueError, match=r"axis 0 of shape \(0, 4\) is empty"):
        dm.max(empty, 0)
    with pytest.raises(np.exceptions.AxisError):
        dm.sum(empty, 2)


@pytest.mark.parametrize(
    "key",
    [
        np.s_[1:],
        np.s_[::-1],
        np.s_[-1],
        np.s_[..., 2],
        np.s_[6:1:-2, None, ::3],
        np.s_[2, 1, -3],
        np.s_[3:3],
        np.s_[:99, ..., None],
    ],
    ids=str,
)
def test_basic_indexing(place, key, slices_as_written):
    array = seq(7, 5, 6)
    sources = [dm.asarray(array), dm.from_function(array.__getitem__, array.shape, float), dm.asarray(array) + 0]
    place.check([source[key] for source in sources], [array[key]] * 3)


def test_an_input_can_be_read_sliced_and_then_whole(tiling):
    a = seq(8, 8)
    tiling.check(dm.asarray(a)[1:] @ a, a[1:] @ a)


def test_a_small_slice_of_an_input_loads_only_itself():
    asked = []

    def noted(slices):
        asked.append(slices)
        return ones(slices)

    assert dm.from_function(noted, (10**9, 10**9), float)[5:8, -2:][1:].sum().compute() == 4
    assert asked == [(slice(6, 8), slice(10**9 - 2, 10**9))]


@pytest.mark.parametrize("key", [7, (0, 0, 0), (..., ...), [[0, 7]], np.array([True] * 6), 1.0, [0.5]], ids=str)
def test_bad_indices_are_refused(key):
    with pytest.raises(IndexError):
        dm.asarray(seq(7, 5))[key]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ((7, 6), (-1,)),
        ((60,), (3, 4, 5)),
        ((3, 4, 5), (10, 6)),
        ((6, 5, 7), (3, 2, 35)),
        ((32,), (2,) * 5),
        ((2, 3, 1, 4), (1, 4, 6)),
    ],
)
def test_reshape(place, old, new):
    array = seq(*old)
    tensor = dm.asarray(array) + 0
    place.check(
        [tensor.reshape(new), tensor.T.reshape(*new), dm.reshape(tensor, new, order="F")],
        [array.reshape(new), array.T.reshape(new), array.reshape(new, order="F")],
    )


def test_a_reshape_into_short_axes_still_uses_every_device(cluster):
    tensor = dm.asarray(seq(32)).persist(**cluster.options)
    assert cluster.check(tensor.reshape((2,) * 5), seq(*(2,) * 5)).devices_used == 4


@pytest.mark.parametrize("shape", [(5, 2), (-1, 5), (-1, -1), (0, -1)])
def test_a_reshape_must_keep_the_size(shape):
    with pytest.raises(ValueError, match="reshape"):
        dm.asarray(seq(3, 4)).reshape(shape)


@pytest.mark.parametrize(
    ("shift", "axis"), [(2, 0), (-9, 1), ((1, 3), (0, 1)), (4, None), ((1, 1), (1, 1)), (1, (0, -1))]
)
def test_roll(place, shift, axis):
    array = seq(7, 5)
    place.check(dm.roll(dm.asarray(array).T + 0, shift, axis), np.roll(array.T, shift, axis))


def test_apply_runs_inside_the_program(place):
    a = seq(6, 6) + 40 * np.eye(6)
    gram = dm.asarray(a).T @ a
    solution = dm.apply(np.linalg.solve, gram, seq(6), shape=(6,), dtype=float)
    values, vectors = dm.apply(np.linalg.eigh, gram, shape=((6,), (6, 6)), dtype=(float, float))
    place.check([gram @ solution, vectors * values @ vectors.T], [seq(6), a.T @ a])


def test_apply_cannot_change_its_inputs():
    array = seq(3)
    doubled = dm.apply(lambda x: np.multiply(x, 2, out=x), array, shape=3, dtype=float)
    assert (doubled + array).compute().tolist() == [3, 6, 9]


def test_users_functions_are_held_to_what_was_declared(place):
    with pytest.raises(ValueError, match=r"returned shape \(3,\) where \(4,\) was expected"):
        dm.apply(np.sort, seq(3), shape=4, dtype=float).compute(**place.options)
    with pytest.raises(TypeError, match="returned complex128 where float64 was declared"):
        dm.from_function(lambda s: ones(s) * 1j, 4, float).compute(**place.options)


def test_equal_subexpressions_are_computed_once():
    a = seq(4, 4)
    first, second = (dm.exp(dm.matmul(a, a) * 2) for _ in range(2))
    assert labels_of(dm.plan(first + second.T, second)) == ["ik,kj->ij", "multiply+exp", "add"]


def test_scalars_that_compare_equal_are_not_confused():
    x = dm.asarray(np.ones(2, np.int8))
    ints, floats, up, down = dm.compute(x + 1, x + 1.0, x / 0.0, x / -0.0)
    assert (ints.dtype, floats.dtype, up[0], down[0]) == (np.int8, np.float64, np.inf, -np.inf)


def test_inputs_are_read_afresh_and_results_are_the_users_own(place):
    array = seq(4)
    tensor = dm.asarray(array)
    frozen = tensor.persist(**place.options)
    for result in dm.compute(tensor, frozen, frozen[::2], **place.options):
        result += 100
    array += 1
    place.check([tensor + 0, frozen + 0], [seq(4) + 1, seq(4)])


def test_any_byte_order_and_any_strides(tiling):
    swapped, repeated = seq(4, 6).astype(">f8")[::-1, ::2], np.broadcast_to(seq(3), (5, 3))
    tiling.check(dm.matmul(swapped, repeated.T), (swapped @ repeated.T).astype(float))


def test_only_conversions_compute():
    tensor = dm.asarray(seq(2, 3))
    total = tensor.sum()
    assert (float(total), int(total), bool(total > 30), complex(total)) == (21.0, 21, False, 21)
    np.testing.assert_array_equal(np.asarray(tensor), seq(2, 3))
    for lazy in (np.sum(tensor), np.exp(tensor), np.einsum("ij->j", tensor), seq(3) * tensor, np.float64(2) * tensor):
        assert isinstance(lazy, dm.Tensor)
    with pytest.raises(TypeError, match=r"numpy\.roots is not supported"):
        np.roots(tensor)
    with pytest.raises(ValueError, match="one element"):
        bool(tensor)


def test_pythons_protocols_treat_a_tensor_as_an_array():
    t = dm.asarray(a := seq(3, 4))
    made = [*t, *divmod(t, 5), [1, 2, 3] @ t, t[None][:0], t[np.array(1)], copy.deepcopy(t)]
    expected = [*a, *divmod(a, 5), [1, 2, 3] @ a, a[None][:0], a[1], a]
    for actual, wanted in zip(dm.compute(*made), expected, strict=True):
        assert_same(actual, wanted)
    assert (7 in t, 13 in t, t.itemsize) == (True, False, 8)


def test_an_augmented_assignment_rebinds_only_the_name():
    first = second = dm.asarray(seq(2))
    second += 1
    assert (first.compute().tolist(), second.compute().tolist()) == ([1, 2], [2, 3])
    second *= np.full((2, 1), 1j)
    assert (second.shape, second.dtype, first.shape) == ((2, 2), complex, (2,))


@pytest.mark.parametrize("data", [["a"], None, np.array([1], "datetime64[s]")])
def test_data_that_is_not_numbers_is_refused(data):
    with pytest.raises(TypeError, match="daskmap takes bool, integers"):
        dm.asarray(data)


@pytest.mark.slow
def test_a_long_chain_needs_no_recursion():
    tensor = dm.asarray(np.zeros(2))
    for _ in range(3000):
        tensor = tensor + 1
    assert tensor.compute().tolist() == [3000, 3000]
