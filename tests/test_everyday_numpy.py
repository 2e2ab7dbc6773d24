"""NumPy's everyday functions beyond the array API, and the edges of those that make tensors on the workers."""

import ml_dtypes
import numpy as np
import pytest
from arrays import assert_same, sample
from hypothesis import strategies as st
from places import Place
from programs import for_any

import daskmap as dm

A, B, CUBE, V = sample((6, 5)), sample((4, 5), "int32"), sample((4, 5, 6), "complex128"), sample((5,), "float32")
SPECIAL = np.array([[np.nan, np.inf, -np.inf], [-0.0, 2.5, -1]], "float32")
LOW_RANK = A[:, :2] @ B[:2]
SPREAD = Place(machine=dm.Machine(2, 2))

CALLS = {
    "split": lambda t: np.split(t(A), 3) + np.split(t(B), [1, 4, 9], axis=-1) + np.array_split(t(V), 3),
    "at least": lambda t: [np.atleast_1d(t(V)[0]), *np.atleast_2d(t(V), A), *np.atleast_3d(t(V), B, CUBE, 1.0)],
    "stacks": lambda t: [np.dstack([t(A), A]), np.column_stack([t(V), A.T]), np.append(t(A), V)],
    "flips": lambda t: [np.flipud(t(A)), np.fliplr(t(CUBE)), np.copy(t(B))],
    "nan_to_num": lambda t: [
        np.nan_to_num(t(SPECIAL)),
        np.nan_to_num(t(SPECIAL + 1j), nan=7, neginf=-9),
        np.nan_to_num(t(B)),
    ],
    "infinities": lambda t: [np.isposinf(t(SPECIAL)), np.isneginf(t(SPECIAL))],
    "array_equal": lambda t: [
        np.array_equal(t(SPECIAL), SPECIAL),
        np.array_equal(t(SPECIAL), SPECIAL, equal_nan=True),
        np.array_equal(t(A), B),
    ],
    "select": lambda t: [np.select([t(A) > 1, A < 0, V > 0], [t(V), 2, A]), np.select([t(B) > 0], [t(V)], np.nan)],
    "complex": lambda t: [np.angle(t(CUBE), deg=True), np.angle(t(V)), np.isreal(t(CUBE)), np.iscomplex(t(A))],
    "isin": lambda t: [np.isin(t(B), [1, -2], invert=True)],
    "sinc": lambda t: [np.sinc(t(V) / 4), np.sinc(t(B) / 3)],
    "cov": lambda t: [np.cov(t(A)), np.cov(t(CUBE[0]), CUBE[1], rowvar=False, ddof=0), np.cov(t(V), bias=True)],
    "corrcoef": lambda t: [np.corrcoef(t(A), V), np.corrcoef(t(V))],
    "cross": lambda t: [np.cross(t(CUBE)[:3], B[0, :3], axisa=0, axisc=1), np.cross(t(A)[:3], A[3:], axis=0)],
    "outer": lambda t: [np.subtract.outer(t(B), V), np.vecdot(t(A), A, axis=0)],
    "linspace": lambda t: [*np.linspace(t(V), 9, 7, retstep=True, axis=1), np.linspace(-3, t(B), 4, dtype=int)],
    "meshgrid": lambda t: [*np.meshgrid(t(V), B, [1, 2], sparse=True), *np.meshgrid(t(V))],
    "triangles": lambda t: [np.tril(t(V), -1), np.triu(t(A) > 0, 9)],
    "like=": lambda t: [np.arange(3, 9, like=t(V)), np.eye(3, like=t(V)), np.array([[1, 2]], like=t(V))],
    "rank": lambda t: [np.linalg.matrix_rank(t(x)) for x in (LOW_RANK, V, 0 * A)] + [np.linalg.matrix_rank(t(A), 4)],
    "pinv": lambda t: [np.linalg.pinv(t(LOW_RANK)), np.linalg.pinv(t(CUBE)[:2], rcond=[0.5, 0.01])],
    "power": lambda t: [np.linalg.matrix_power(t(B[:, :4]), n) for n in (0, 1, 6)],
    "upper": lambda t: [np.linalg.cholesky(t(np.triu(CUBE[0] @ CUBE[0].conj().T) + np.eye(5)), upper=True)],
}


@pytest.mark.parametrize("name", CALLS)
def test_numpys_function_stays_lazy_and_gives_numpys_answer(name, runs):
    tensors = CALLS[name](lambda array: 1 * dm.asarray(array))
    assert not runs
    SPREAD.check(tensors, CALLS[name](np.asarray), effort=0.1)


def test_daskmap_has_the_name_of_each_lazy_function_of_numpys():
    assert_same(dm.arctan2(V, 2).compute(), np.arctan2(V, 2))
    assert_same(dm.nan_to_num(SPECIAL).compute(), np.nan_to_num(SPECIAL))
    assert dm.lib.stride_tricks.sliding_window_view(V, 2).shape == (4, 2)
    assert not hasattr(dm, "savetxt")


NUMBERS = st.integers(-40, 40) | st.integers(-400, 400).map(lambda tenths: tenths / 10)


@for_any(NUMBERS, NUMBERS, NUMBERS.filter(bool), st.sampled_from([None, "f4", "f2", "i1", "c16"]), quick=40, slow=300)
def test_arange_and_its_slices_have_numpys_bits(start, stop, step, dtype):
    tensor = dm.arange(start, stop, step, dtype)
    expected = np.arange(start, stop, step, dtype)
    for result, key in zip(dm.compute(tensor, tensor[:1:-3]), (..., slice(None, 1, -3)), strict=True):
        np.testing.assert_array_equal(result, expected[key], strict=True)


@for_any(NUMBERS, NUMBERS, st.integers(0, 30), st.booleans(), quick=20, slow=200)
def test_linspace_has_numpys_bits(start, stop, count, endpoint):
    made = dm.linspace(start, stop, count, endpoint).compute()
    np.testing.assert_array_equal(made, np.linspace(start, stop, count, endpoint), strict=True)


def test_arange_is_exact_at_the_ends_of_the_integers():
    for start, stop, step in [(-(2**63), 2**63 - 1, 2**62 + 1), (2**64 - 9, 2**64 - 1, 2)]:
        dtype = "int64" if start < 0 else "uint64"
        assert dm.arange(start, stop, step, dtype).compute().tolist() == list(range(start, stop, step))


def test_grids_take_no_memory_on_the_client(cluster):
    x, y = dm.meshgrid(dm.linspace(0, 1, 41), dm.arange(41))
    total = (dm.tril(x * y) + dm.eye(41)).sum()
    expected = np.tril(np.outer(np.arange(41), np.linspace(0, 1, 41))).sum() + 41
    assert cluster.check(total, expected).client_bytes == 8


def test_a_range_longer_than_the_memory_is_made_in_rounds():
    SPREAD.check(dm.arange(400_000).sum(), np.arange(400_000).sum(), memory="200 kB")


def test_grids_work_under_jit_and_in_loops():
    @dm.jit
    def smooth(x, stop):
        return dm.fori_loop(0, 3, lambda i, x: dm.tril(x) + dm.eye(5) * dm.linspace(0, stop, 5)[i], x)

    for stop in (2.0, 4.0):
        assert_same(smooth(A[:5], stop).compute(), np.tril(A[:5]) + np.eye(5) * stop * 3 / 4)


def test_bfloat16_is_a_real_floating_dtype():
    tensor = dm.ones(2, ml_dtypes.bfloat16)
    assert dm.isdtype(tensor.dtype, "real floating")
    assert not dm.isdtype(tensor.dtype, (dm.float32, "integral"))
    assert dm.finfo(tensor).eps == 2**-7


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: dm.arange(0, 5, 0), ZeroDivisionError, "the step is 0"),
        (lambda: dm.arange(np.inf), ValueError, "finite"),
        (lambda: dm.arange("5"), TypeError, "real numbers"),
        (lambda: dm.arange(2**50), dm.LimitExceeded, "elements along one axis"),
        (lambda: dm.linspace(0, 1, -1), ValueError, "negative"),
        (lambda: dm.eye(-1), ValueError, "negative"),
        (lambda: dm.meshgrid(V, indexing="yx"), ValueError, "'xy' or 'ij'"),
        (lambda: dm.split(V, 2), ValueError, "5 elements make no 2 equal parts"),
        (lambda: dm.vecdot(A, A[:, :1]), ValueError, "5 elements, and those of x2 1"),
        (lambda: dm.linalg.cross(A, A), ValueError, "3 elements"),
        (lambda: dm.linalg.outer(A, V), ValueError, "takes vectors"),
        (lambda: dm.linalg.det(A), dm.linalg.LinAlgError, "square"),
        (lambda: dm.linalg.matrix_power(A[:5], 0.5), TypeError, "integer"),
        (lambda: dm.where(A > 0, A), ValueError, "both x and y"),
    ],
)
def test_bad_arguments_are_refused_at_the_call(call, error, message):
    with pytest.raises(error, match=message):
        call()
