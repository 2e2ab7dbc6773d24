"""NumPy's habits: assignment, `out=`, operands that change, and comparisons with things that are not numbers."""

import copy
import operator
import pickle
import warnings

import array_api_compat
import dask.array as da
import numpy as np
import pytest
import scipy.sparse
from arrays import assert_same, sample, seq

import daskmap as dm
from daskmap.api.bare_operands import MAX_CHECKED_BYTES

# Assignment


def test_assignment_rebinds_that_tensor_and_leaves_earlier_ones(place):
    x = sample((8, 6))
    t = alias = dm.asarray(x.copy())
    earlier = [t * 2, t[1:], t.T]
    expected = [x * 2, x[1:].copy(), x.T.copy(), x]
    for array in (t, x):
        array[1] = 5
        array[2:5, ::2] += array[:3, 1::2]
        array[[0, 7], 1] *= 3
        array[array < 0] = 0
        array[6, :2] = [array[0, 0], 2]
    place.check([*earlier, alias], expected)


def test_an_assigned_value_is_converted_and_copied_at_once():
    t = dm.zeros((3, 2), "int8")
    buffer = np.zeros(2)
    for row in range(3):
        buffer += 1.5
        t[row] = buffer
    assert_same(t.compute(), np.array([[1, 1], [3, 3], [4, 4]], "int8"))
    with pytest.raises(OverflowError):
        t[0] = 300


RESULTS = [
    "a[1:]", "a[0]", "a[...]", "a[0, 0, ...]", "a[None]", "a[[0, 1]]", "a[:, [1]]", "a.T", "a.mT", "a.T[1:].T", "+a",
    "a.reshape(-1)", "a.ravel()", "a.flatten()", "a.squeeze()", "a.swapaxes(0, 1)", "a.diagonal()", "a.real", "a.imag",
    "a.copy()", "a[1:].copy()", "copy.copy(a.T)", "copy.deepcopy(a)", "a.astype(a.dtype)", "a.conj()", "a.take(1, 0)",
    "np.copy(a)", "np.flip(a)", "np.roll(a, 0)", "np.broadcast_to(a, (2, 3, 3))", "np.concatenate([a])",
    "np.moveaxis(a, 0, 1)", "np.expand_dims(a, 0)", "np.einsum('ii->i', a)", "np.einsum('ij->ji', a)", "np.pad(a, 0)",
    "np.einsum('ij->i', a)", "np.diag(a)", "np.diag(a[0])", "np.conjugate(a.real)", "np.astype(a, a.dtype)",
    "np.stack([a])",
]  # fmt: skip


@pytest.mark.parametrize("source", RESULTS)
def test_what_numpy_gives_as_a_view_refuses_assignment_and_a_copy_is_apart(source):
    x = sample((3, 3), "complex128")
    t = dm.asarray(x.copy())
    ours, theirs = (eval(source, {"np": np, "copy": copy, "a": each}) for each in (t, x))
    if np.shares_memory(theirs, x):
        with pytest.raises(TypeError, match=r"view of another.*copy\(\)"):
            ours[...] = 0
    else:
        ours[...] = 0
        assert_same(ours.compute(), np.zeros_like(theirs))
    assert_same(t.compute(), x)


def test_a_view_of_a_tensor_that_nobody_holds_is_assignable():
    t = dm.zeros(6).reshape(2, 3).T
    t[0] = 1
    assert t.tolist() == [[1, 1], [0, 0], [0, 0]]
    with pytest.raises(TypeError, match="view of another"):
        t[1:][0][0] = 2


def test_methods_that_work_in_place():
    t = dm.asarray([[3, 1], [2, 0]])
    t.sort(axis=0)
    assert t.tolist() == [[2, 0], [3, 1]]
    for method in (t.T.sort, lambda: t[0].fill(1)):
        with pytest.raises(TypeError, match="view of another"):
            method()
    t.fill(7.5)
    assert t.tolist() == [[7, 7], [7, 7]]


@pytest.mark.parametrize(
    "change",
    [
        lambda a: np.fill_diagonal(a, 0),
        lambda a: np.fill_diagonal(a, a[0, :2] * 9, wrap=True),
        lambda a: np.copyto(a, [7, 8, 9], where=a > 10),
        lambda a: np.copyto(a, a[::-1] * 2),
    ],
)
def test_functions_that_overwrite_an_argument(change):
    x = seq(8, 3)
    t = dm.asarray(x.copy())
    change(t)
    change(x)
    assert_same(t.compute(), x)


def test_copyto_computes_into_an_array_by_numpys_rules():
    x = np.zeros(3, int)
    np.copyto(x, dm.asarray([1, 2, 3]), where=dm.asarray([True, False, True]))
    assert x.tolist() == [1, 0, 3]
    with pytest.raises(TypeError, match="same_kind"):
        np.copyto(x, dm.ones(3))


def test_results_of_runs_are_tensors_of_their_own():
    t = dm.asarray(seq(3)).persist()
    made = [t.persist(), dm.jit(lambda x: x)(t), dm.fori_loop(0, 0, lambda i, x: x, t), pickle.loads(pickle.dumps(t))]
    for each in made:
        each[0] = 9
    assert [each.tolist() for each in (t, *made)] == [[1, 2, 3]] + [[9, 2, 3]] * 4


def test_traced_functions_assign_into_their_own_tensors_only():
    def record(i, history):
        history[i] = i * i
        return history

    first = dm.zeros(4)
    assert dm.fori_loop(0, 4, record, first).tolist() == [0, 1, 4, 9]
    assert dm.jit(record)(2, first).tolist() == [0, 0, 4, 0]
    with pytest.raises(TypeError, match="from outside"):
        dm.fori_loop(0, 4, lambda i, state: record(i, first), first)
    assert first.tolist() == [0, 0, 0, 0]


def test_a_sparse_tensor_refuses_assignment():
    t = dm.asarray(scipy.sparse.eye_array(3))
    for target, reason in [(t, "todense"), (t.copy(), "todense"), (t.data, "view of another")]:
        with pytest.raises(TypeError, match=reason):
            target[0] = 1


# Ufuncs


@pytest.mark.parametrize("update", [operator.iadd, operator.imul, operator.isub, operator.imatmul])
def test_an_update_of_a_numpy_array_computes_into_it(update):
    x = sample((6, 6))
    f = np.ones((12, 6), "float32")
    expected = f.copy()
    half = f[::2]
    assert update(half, dm.asarray(x) @ x) is half
    update(expected[::2], x @ x)
    np.testing.assert_allclose(f, expected, rtol=1e-6)


def test_out_takes_masks_reductions_and_tensors():
    def program(a, wrap):
        masked, total, counts, own = np.zeros((3, 4)), np.zeros(4), np.zeros(3), wrap(np.ones((3, 4), "float32"))
        np.sqrt(a, out=masked, where=a > 4)
        np.add.reduce(a, out=total)
        np.add.at(counts, [0, 0, 2], a[:, 0])
        assert np.multiply(a, 2, out=own, where=a > 6) is own
        return masked, total, counts, np.asarray(own)

    for ours, theirs in zip(program(dm.asarray(seq(3, 4)), dm.asarray), program(seq(3, 4), np.asarray), strict=True):
        assert_same(ours, theirs)


def test_a_bad_out_is_refused_before_any_run(runs):
    t = dm.ones((2, 2))
    for ufunc in (np.add, np.matmul):
        with pytest.raises(TypeError, match="same_kind"):
            ufunc(t, t, out=np.zeros((2, 2), int))
        with pytest.raises(ValueError, match="out= has shape"):
            ufunc(t, t, out=np.zeros(2))
        with pytest.raises(ValueError, match="read-only"):
            ufunc(t, t, out=np.broadcast_to(0.0, (2, 2)))
    assert not runs


def test_dtype_chooses_the_loop():
    x = np.array([100, 120], "int8")
    t = dm.asarray(x)
    for call in (lambda a: np.add(a, a, dtype="int16"), lambda a: np.divide(a, 3, dtype="float32")):
        assert_same(call(t).compute(), call(x))
    with pytest.raises(TypeError, match="same_kind"):
        np.add(t, 0.5, dtype="int16")


@pytest.mark.parametrize("ufunc", [np.add, np.multiply, np.maximum, np.fmin, np.logical_and, np.logical_or])
def test_reduce(ufunc):
    x = sample((4, 3), "int8")
    calls = [(x, {}), (x, {"axis": None, "keepdims": True}), (x, {"axis": 1, "initial": 1, "where": x > 0})]
    calls += [(x[:0], {"initial": 1})]
    made = dm.compute(*(ufunc.reduce(dm.asarray(array), **keywords) for array, keywords in calls))
    for ours, (array, keywords) in zip(made, calls, strict=True):
        assert_same(ours, ufunc.reduce(array, **keywords))


@pytest.mark.parametrize("other", [None, "auto", b"x", object(), int, {}, ..., [None, None], np.array([["a"], ["b"]])])
def test_comparing_with_other_things_gives_an_array(other):
    x = seq(2)
    t = dm.asarray(x)
    assert_same((t == other).compute(), x == other)
    assert_same((other != t).compute(), x != other)
    with pytest.raises(TypeError):
        operator.lt(t, other)


def test_an_object_that_opts_out_of_ufuncs_does_the_comparing():
    assert (dm.asarray([1.0, 2.0]) == pytest.approx([1, 2])) is True


@pytest.mark.parametrize("call", [np.polyfit, np.hypot.reduce, lambda t, *_: np.add(t, t, order="F")])
def test_what_is_not_supported_names_to_dask(call):
    t = dm.ones(3)
    with pytest.raises(TypeError, match=r"to_dask\(\)"):
        call(t, t, 1) if call is np.polyfit else call(t)


# Operands that change


def test_a_bare_operand_that_changes_gives_a_warning_at_the_users_line():
    t = dm.asarray(seq(2, 2))
    x = np.ones(2)
    products = []
    for _ in range(3):
        products.append(t @ x)
        x *= 2
    products.append(t @ x)
    with pytest.warns(UserWarning, match="operand of shape .2,. has changed") as caught:
        results = dm.compute(*products[::-1])
    assert [each.filename for each in caught] == [__file__]
    assert all((each == seq(2, 2) @ x).all() for each in results)


@pytest.mark.parametrize("build", [dm.sum, dm.exp, lambda x: dm.stack([x, x])[0, 1], lambda x: x + dm.ones(4)])
@pytest.mark.parametrize("run", [dm.compute, dm.persist, lambda t: dm.plan(t).run()])
def test_each_way_to_build_and_to_run_warns(build, run):
    x = seq(4)
    t = build(x)
    x[1] = 0
    with pytest.warns(UserWarning, match="has changed"):
        run(t)


def test_asarray_and_arrays_that_are_as_they_were_give_no_warning():
    x = seq(4)
    bare = np.array([np.nan, 1, 2, 3])
    t = dm.asarray(x) + bare[::-1]
    x *= 2
    bare *= 1
    with warnings.catch_warnings(action="error"):
        assert_same(t.compute(), x + bare[::-1])
        assert_same(pickle.loads(pickle.dumps(t)).compute(), x + bare[::-1])


@pytest.mark.parametrize("part", [np.s_[1234], np.s_[:, 77]])
def test_the_sample_of_a_large_operand_meets_each_row_and_column(part):
    x = np.zeros((MAX_CHECKED_BYTES // 4000, 600))
    t = dm.max(x)
    x[part] = 1
    with pytest.warns(UserWarning, match="has changed"):
        assert t.compute() == 1


# Other libraries


def test_a_persisted_tensor_in_a_task_names_to_dask(cluster):
    client = cluster.client
    t = dm.ones(4).persist(client=client)
    for send in (lambda: client.submit(len, t), lambda: client.map(len, [[t + 1]]), lambda: pickle.dumps(t)):
        with pytest.raises(TypeError, match="to_dask"):
            send()
    assert client.submit(len, dm.ones(4) + 1).result() == 4


def test_the_array_apis_hooks(runs):
    t = dm.asarray(seq(2, 3))
    position = dm.asarray(1) + 0
    assert array_api_compat.array_namespace(t, api_version="2024.12") is dm
    assert array_api_compat.is_lazy_array(t)
    row = t[position]
    assert not runs
    assert_same(np.from_dlpack(row), seq(2, 3)[1])
    assert ("ab"[position], t[:, position:].shape) == ("b", (2, 2))
    with pytest.raises(ValueError, match="2019"):
        t.__array_namespace__(api_version="2019.12")
    with pytest.raises(TypeError, match="0-d integer"):
        operator.index(t[0, 0])


@pytest.mark.parametrize("chunks", ["auto", 2])
def test_dask_array_still_wraps_a_tensor(chunks):
    assert_same(np.asarray(da.from_array(dm.asarray(seq(3, 4)), chunks=chunks).compute()), seq(3, 4))


# What NumPy has and daskmap lacks


def test_assigning_to_flat_is_refused():
    with pytest.raises(AttributeError, match=r"t\[\.\.\.\] = v"):
        dm.zeros(3).flat = 1


@pytest.mark.parametrize(("owner", "name"), [(dm.zeros(3), "tobytes"), (dm.zeros(3), "view"), (dm, "unwrap")])
def test_a_missing_method_or_function_names_the_way_on(owner, name):
    with pytest.raises(AttributeError, match=rf"{name} is not supported.*to_dask\(\)"):
        getattr(owner, name)
