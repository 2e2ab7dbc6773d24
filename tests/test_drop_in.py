"""NumPy's own functions on Tensors."""

import numpy as np
import pytest
from arrays import assert_same, sample
from hypothesis import given, settings
from hypothesis import strategies as st
from places import TILINGS, Place, slow_unless

import daskmap as dm

A, B, CUBE, V = sample((6, 5)), sample((4, 5), "int32"), sample((4, 5, 6), "complex128"), sample((5,), "float32")
SQUARE = A.T @ A + np.eye(5)
HOLED = np.where(A > 1, np.nan, A) * np.r_[np.nan, np.ones(4)]
SKIPPING = np.nansum, np.nanprod, np.nanmean, np.nanstd, np.nanmax, np.nanmin


CALLS = {
    "concatenate": lambda t: np.concatenate([t(A), B, t(A)[:0], t(V)[None]]),
    "concatenate across": lambda t: np.concatenate((t(A).T, t(B).T), axis=-1, dtype="float32"),
    "concatenate flat": lambda t: np.concatenate([t(A), CUBE], axis=None),
    "stack": lambda t: np.stack([t(A), 2 * t(A), A], axis=1),
    "stack of many": lambda t: np.stack([t(A)[n % 6].sum() + n for n in range(20)]),
    "vstack and hstack": lambda t: np.vstack([np.hstack([t(V), V]), np.hstack([t(B), B])]),
    "conj": lambda t: np.conj(t(CUBE)) + np.conj(t(A)).T,
    "diagonal": lambda t: np.diagonal(t(CUBE), -1, 2, 0),
    "diagonal beyond the edge": lambda t: t(A).diagonal(9),
    "diag": lambda t: np.diag(np.diag(t(A), 1), -2) + np.diag(t(V), 1),
    "trace": lambda t: np.trace(t(CUBE), 1) + t(B).trace(),
    "outer": lambda t: np.outer(t(A), V),
    "dot": lambda t: np.dot(t(A), CUBE).dot(2) + np.dot(t(V), V),
    "inner and vdot": lambda t: np.inner(t(A), B) + np.vdot(t(CUBE), CUBE) + np.vdot(A, t(A).T),
    "kron": lambda t: np.kron(t(B), V),
    "axes": lambda t: np.expand_dims(np.moveaxis(t(CUBE), (0, 1), (2, 0)), (0, -1)).swapaxes(1, 2).squeeze(0),
    "flip and ravel": lambda t: np.flip(t(CUBE), (0, 2)).ravel("F").copy(),
    "broadcast_to": lambda t: np.broadcast_to(t(V)[:, None], (3, 5, 4)),
    "clip past a dtype": lambda t: np.clip(t(B).astype("u1"), -5, 300) + np.clip(t(B).astype("i1"), -300, 2),
    "clip": lambda t: np.clip(t(A), a_max=1, a_min=-2) + t(A).clip(min=0),
    "like": lambda t: np.zeros_like(t(B)) + np.ones_like(t(V)) + np.full_like(t(B), 2.5),
    "isclose": lambda t: np.isclose(t(HOLED), A + 1e-9) ^ np.allclose(t(HOLED), HOLED, equal_nan=True),
    "without NaN": lambda t: np.stack([f(t(HOLED), axis=0) for f in SKIPPING]),
    "lists and take": lambda t: t(CUBE)[..., [1, 2, 0, -1], :][[3, 3]].take(2, axis=-1) + np.take(t(A), [7, 8, 1, 1]),
    "pad": lambda t: np.pad(t(B), ((1, 0), (2, 3)), constant_values=7),
    "round": lambda t: (t(CUBE) / 7).round(2) + np.round(t(B) * 17, -1)[..., None] + np.count_nonzero(t(A)),
    "weak scalars": lambda t: np.isclose(t(V) / 10, 0.1, 1e-9, 0) + np.full_like(t(A), V).mT[:, 0],
    "solve": lambda t: np.linalg.solve(t(SQUARE), CUBE) + np.linalg.solve(SQUARE, t(V))[:, None],
    "inv and cholesky": lambda t: np.linalg.inv(t(SQUARE)) + np.linalg.cholesky(t(SQUARE)),
    "svd": lambda t: np.linalg.svd(t(CUBE)).Vh[:, :5] + np.linalg.svd(t(CUBE), False)[0][..., :1],
    "singular values": lambda t: np.linalg.svd(t(B), compute_uv=False),
    "eigh": lambda t: np.linalg.eigh(t(SQUARE)).eigenvectors * np.linalg.eigh(t(SQUARE), "U")[0],
    "qr": lambda t: np.linalg.qr(t(A), "complete").Q[:, :5] @ np.linalg.qr(t(A), "r") + np.linalg.qr(t(A))[0],
}


@pytest.mark.filterwarnings("ignore:Mean of empty slice", "ignore:All-NaN", "ignore:Degrees of freedom")
@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("tiling", slow_unless(TILINGS, [(1, 1), (3, [3, 1, 2])]), indirect=True)
def test_numpys_function_stays_lazy_and_gives_numpys_answer(name, tiling, runs):
    tensor = CALLS[name](dm.asarray)
    assert not runs
    tiling.check(tensor, CALLS[name](np.asarray), spreads=False)


@pytest.mark.filterwarnings("ignore:Mean of empty slice", "ignore:All-NaN", "ignore:Degrees of freedom")
def test_they_run_as_one_program_on_a_cluster(cluster):
    names = ["concatenate", "stack", "diagonal", "outer", "solve", "svd", "eigh", "qr"]
    cluster.check([CALLS[name](dm.asarray) for name in names], [CALLS[name](np.asarray) for name in names])


@pytest.mark.parametrize(
    ("order", "axis"),
    [
        (None, None),
        (2, 1),
        *((n, -1) for n in (0, 1, 3, np.inf, -np.inf)),
        *((n, (2, 0)) for n in ("fro", "nuc", 1, -1, 2, -2, np.inf)),
    ],
)
def test_each_norm_is_numpys(order, axis):
    keeps = order != 2
    tensor, expected = (np.linalg.norm(x, order, axis, keeps) for x in (dm.asarray(CUBE), CUBE))
    Place(machine=dm.Machine(2, 2)).check(tensor, expected)


@pytest.mark.parametrize(("order", "axis", "shape"), [(np.inf, 0, (3,)), (np.inf, None, ()), (1, None, ())])
def test_a_norm_of_no_elements_is_zero(order, axis, shape):
    assert_same(np.linalg.norm(dm.zeros((0, 3)), order, axis).compute(), np.zeros(shape))


@pytest.mark.parametrize("function", [np.nanmean, np.nanvar, np.nanstd])
def test_reductions_that_skip_nan_take_a_dtype_and_sum_halves_widely(function):
    values = np.r_[np.nan, np.arange(20_000) % 2 * 8 + 4]
    assert_same(function(dm.asarray(values), dtype="float32").compute(), function(values, dtype="float32"))
    assert_same(function(dm.asarray(values.astype("float16"))).compute(), np.float16(function(values)))


@pytest.mark.slow
@settings(max_examples=30)
@given(st.lists(st.integers(0, 9), min_size=1, max_size=5), st.integers(0, 2), st.sampled_from([None, 2500]))
def test_any_concatenation_moves_its_planned_bytes(lengths, axis, memory):
    arrays = [np.moveaxis(sample((length, 3, 4), seed=n), 0, axis) for n, length in enumerate(lengths)]
    joined = dm.concatenate([dm.asarray(each) + 1 for each in arrays], axis)
    place = Place(machine=dm.Machine(3, 2))
    place.check(joined, np.concatenate(arrays, axis) + 1, spreads=False, memory=memory and 3 * memory)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("shape", [(), (0, 3), (301,), (7, 9, 11), (5, 3001), (3, 200_001), (40_001, 5)])
def test_random_is_numpys_stream_at_any_tiling(tiling, shape, dtype):
    tensor, expected = dm.random(shape, dtype, seed=7), np.random.default_rng(7).random(shape, dtype)
    for key in (..., (slice(1, None, 3),) * len(shape)):
        assert np.array_equal(tensor[key].compute(**tiling.options), expected[key])


def test_zeros_ones_and_random_are_made_on_the_workers(cluster):
    noise = dm.random((30, 20))
    total = (dm.zeros((30, 20), int) + dm.ones(20, "float32") + noise - noise).sum()
    assert cluster.check(total, 600.0).client_bytes == 8
    assert noise.compute()[0, 0] == noise.compute()[0, 0] != dm.random((30, 20)).compute()[0, 0]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda t: np.concatenate([t, t.T]), ValueError, r"tensor 1 has shape \(5, 6\).*only along axis 0"),
        (lambda t: dm.concatenate([]), ValueError, "at least one"),
        (lambda t: np.stack([t, t[1:]]), ValueError, "must have one shape"),
        (lambda t: np.linalg.solve(t, V), np.linalg.LinAlgError, "square matrices"),
        (lambda t: np.linalg.solve(t[1:], A), ValueError, "b needs 5 rows"),
        (lambda t: np.linalg.solve(0 * t[1:], V).compute(), np.linalg.LinAlgError, "Singular"),
        (lambda t: np.linalg.norm(t, "max"), ValueError, "Invalid norm order"),
        (lambda t: np.polyfit(t[0], t[1], 1), TypeError, r"numpy\.polyfit is not supported"),
        (lambda t: np.cov(t, fweights=[1]), TypeError, r"this form of numpy\.cov"),
        (lambda t: t[[0, 6]], IndexError, "index 6 is out of bounds"),
        (lambda t: np.add(t, [[t[0, 0]]]), TypeError, r"stack\(\)"),
        (lambda t: np.dot(t, V, out=V), TypeError, "no out="),
        (lambda t: dm.random(3, int), TypeError, "float32 or float64"),
        (
            lambda t: dm.plan(dm.linalg.eigvals(dm.symbol((10**5,) * 2)), machine=dm.Machine(9, 8)),
            dm.DoesNotFit,
            r"\(eigvals\)",
        ),
    ],
)
def test_a_mistake_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call(dm.asarray(A))


def test_a_number_is_formatted_and_rounded_as_numpys_is():
    total = dm.asarray(A).sum() / 7
    assert (f"{total:.3f}", round(total, 2)) == (f"{A.sum() / 7:.3f}", round(A.sum() / 7, 2))


@pytest.mark.parametrize("fill_value", [None, 2**64, "seven"])
def test_full_refuses_what_is_no_number_of_numpys(fill_value):
    with pytest.raises(TypeError, match=f"the fill value {fill_value!r} has dtype"):
        dm.full(2, fill_value)
