"""Every ufunc, cast and reduction of the generator, on every dtype, against NumPy."""

import itertools
import math

import ml_dtypes
import numpy as np
import pytest
from arrays import sample

import daskmap as dm
from daskmap.kernels import formula

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::numpy.exceptions.ComplexWarning")

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
UFUNCS = sorted(
    {each for each in vars(np).values() if isinstance(each, np.ufunc) and each.nout == 1 and not each.signature},
    key=lambda each: each.__name__,
)
QUICK = [np.dtype(each) for each in ("i8", "f4", "f8", "c16")]
DTYPES = [*QUICK, *map(np.dtype, ("?", "i1", "u2", "i4", "u8", "f2", BFLOAT16, "c8"))]
EACH_DTYPE = [pytest.param(each, marks=() if each in QUICK else pytest.mark.slow, id=each.name) for each in DTYPES]
ROUNDED = {
    *(f"{arc}{name}{h}" for arc in ("", "arc") for name in ("sin", "cos", "tan") for h in ("", "h")),
    "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "logaddexp", "logaddexp2", "power", "float_power", "cbrt",
    "arctan2", "hypot", "deg2rad", "radians", "rad2deg", "degrees",
}  # fmt: skip
"""Of real numbers, these may differ from the exact value by `ULPS`. All others give NumPy's own bits."""
ULPS = 4
EITHER_ZERO = ("maximum", "minimum", "fmax", "fmin", "nextafter", "sign")
"""The sign of a zero that these give depends on NumPy's loop."""


@pytest.fixture
def generated(device, monkeypatch):
    """Gives the value of a function of arrays, from a generated kernel."""
    monkeypatch.setattr(formula, "MIN_GENERATED_SIZE", 1)
    monkeypatch.setattr(formula, "_gains_by_generation", lambda expr, is_repeated: True)
    return lambda function, *arrays: function(*(dm.asarray(device.put(each)) for each in arrays)).compute()


def corners(dtype):
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        numbers = [limits.min, limits.min + 1, -64, -7, -2, -1, 0, 1, 2, 3, 7, 8, 31, 32, 63, 64, limits.max]
        return np.array([each for each in numbers if each >= limits.min], dtype)
    if dtype.kind == "c":
        parts = [sign * each for each in (0.0, 0.5, 1, 2, 1e-20, 1e20, math.inf) for sign in (1, -1)] + [math.nan]
        return np.array([complex(*pair) for pair in itertools.product(parts, parts)], dtype)
    limits = ml_dtypes.finfo(dtype)
    sizes = [0, limits.smallest_subnormal, limits.smallest_normal, 0.1, 0.5, 1, 1.5, 2, 2.5, 3, 10, 1000, limits.max]
    numbers = [sign * float(each) for each in [*sizes, 1e17, math.inf] for sign in (1, -1)]
    return np.array([*numbers, math.nan]).astype(dtype)


def ordinary(dtype, seed):
    """Of many sizes, with many near 0 and 1."""
    rng, count = np.random.default_rng(seed), 3000
    if dtype.kind in "biu":
        bits = rng.integers(-(2**63), 2**63, count) >> rng.integers(0, 64, count)
        return (bits & 1 if dtype.kind == "b" else bits).astype(dtype)
    if dtype.kind == "c":
        parts = rng.standard_normal((2, count)) * 10 ** rng.uniform(-4, 1, (2, count))
        return (parts[0] + rng.integers(-1, 2, count) + 1j * parts[1]).astype(dtype)
    widest = math.log10(float(ml_dtypes.finfo(dtype).max))
    exponents = rng.uniform(-1, 1, count) * rng.choice([1, 3, 9, widest], count)
    return (rng.standard_normal(count) * 10**exponents + (rng.random(count) < 0.2)).astype(dtype)


def arguments_for(ufunc, dtype):
    """All pairs of corners, then random numbers. None if NumPy takes no such dtype."""
    dtypes = [dtype, np.dtype("i8")] if ufunc is np.ldexp else [dtype] * ufunc.nin
    try:
        result = ufunc(*(np.ones(1, each) for each in dtypes))
    except TypeError:
        return None
    if result.dtype.kind == "f" and dtype.kind in "biu" and ufunc is not np.divide:
        return None  # That is a cast, and then the function of floats.
    grid = np.meshgrid(*map(corners, dtypes))
    arrays = [np.concatenate([each.ravel(), ordinary(each.dtype, seed)]) for seed, each in enumerate(grid)]
    if ufunc is np.power and dtype.kind == "i":
        arrays[1] = np.maximum(arrays[1], 0)
    if "power" in ufunc.__name__ and dtype.kind == "c":  # Of the others, even the angle is lost.
        arrays = [each[np.isfinite(arrays[0]) & (abs(arrays[1]) < 1e3)] for each in arrays]
    if ufunc is np.reciprocal and dtype.kind in "biu":
        arrays[0][arrays[0] == 0] = 1  # NumPy leaves that to the processor.
    return arrays


def faults_of_reals(ufunc, arrays, actual, expected):
    """Where they differ by more than is allowed."""
    wide = np.longdouble if actual.dtype == np.float64 else np.float64
    made, wanted = actual.astype(wide), expected.astype(wide)
    is_same = (made == wanted) & ((np.signbit(made) == np.signbit(wanted)) | (ufunc.__name__ in EITHER_ZERO))
    is_same |= np.isnan(made) & np.isnan(wanted)
    if ufunc.__name__ not in ROUNDED:
        return ~is_same
    exact, limits = ufunc(*(each.astype(wide) for each in arrays)), ml_dtypes.finfo(actual.dtype)
    size = abs(exact) + ("logadd" in ufunc.__name__)  # That is a sum, whose terms may cancel.
    is_near = abs(made - exact) <= ULPS * np.maximum(size * float(limits.eps) / 2, float(limits.smallest_subnormal))
    return ~(is_same | (is_near & (np.signbit(made) == np.signbit(exact))))


def faults_of_complexes(ufunc, arrays, actual, expected):
    """The error counts beside the size of the whole number. For NumPy's NaN, the exact value will do too."""
    exact = ufunc(*(each.astype(np.clongdouble) for each in arrays))
    size = abs(exact)
    if "power" in ufunc.__name__:  # The logarithm's rounding is magnified.
        size = size * (1 + abs(arrays[1] * np.log(arrays[0].astype(np.clongdouble))))
    if ufunc in (np.log1p, np.expm1, np.exp2):  # NumPy's own formulas round their argument, or cancel.
        size = size + 1 if ufunc is not np.exp2 else size * (1 + abs(arrays[0]))
    tolerance = 8 * np.finfo(actual.dtype).eps * np.where(np.isfinite(size), size, 0) + np.finfo(actual.dtype).tiny
    pairs = (actual.real, expected.real), (actual.imag, expected.imag)
    agree = [(a == b) | (np.isfinite(b) & (abs(a - b) <= tolerance + 8 * np.spacing(abs(b)))) for a, b in pairs]
    return ~np.where(np.isnan(expected), ~np.isfinite(actual) | (abs(actual - exact) <= tolerance), agree[0] & agree[1])


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("dtype", EACH_DTYPE)
def test_every_ufunc_matches_numpy(dtype, generated):
    wrong = {}
    for ufunc in UFUNCS:
        if not (arrays := arguments_for(ufunc, dtype)):
            continue
        actual, expected = generated(ufunc, *arrays), ufunc(*arrays)
        assert actual.dtype == expected.dtype, ufunc
        if expected.dtype.kind in "biu":
            faults = actual != expected
        else:
            faults = (faults_of_complexes if dtype.kind == "c" else faults_of_reals)(ufunc, arrays, actual, expected)
        if faults.any():
            examples = (each[faults][:3].tolist() for each in (*arrays, actual, expected))
            wrong[ufunc.__name__] = f"{faults.sum()}: {list(zip(*examples, strict=True))}"
    assert not wrong, "\n".join(f"{name} {examples}" for name, examples in wrong.items())


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_results_that_are_whole_numbers_are_exact(dtype, generated):
    counts = np.arange(1, 11, dtype=dtype)
    assert (generated(np.log10, np.round(10.0 ** counts.astype(float)).astype(dtype)) == counts).all()
    assert (generated(np.log2, np.ldexp(np.ones(10, dtype), np.arange(1, 11))) == counts).all()
    assert (generated(np.exp2, counts) == 2 ** np.arange(1, 11)).all()
    assert (generated(np.cbrt, counts * counts * counts) == counts).all()
    bases, exponents = np.arange(-15, 16)[:, None], np.arange(7)[None]
    assert (generated(np.power, bases.astype(dtype), exponents.astype(dtype)) == bases**exponents).all()


@pytest.mark.parametrize("dtype", EACH_DTYPE)
def test_every_cast_matches_numpy(dtype, generated):
    values = np.concatenate([corners(dtype), ordinary(dtype, 0)])
    for new in DTYPES:
        given = values
        if new.kind in "iu" and dtype.kind not in "biu":  # Out of range, NumPy leaves the result to the processor.
            size = given.real.astype(float) if dtype.kind == "c" else given.astype(float)
            given = given[(size > np.iinfo(new).min - 1) & (size < float(np.iinfo(new).max))]
        actual = generated(lambda x, new=new: x.astype(new), given)
        np.testing.assert_array_equal(actual.astype("c16"), given.astype(new).astype("c16"), f"to {new}")
        assert new.kind not in "iu" or (actual == given.astype(new)).all()


@pytest.mark.parametrize("dtype", EACH_DTYPE)
def test_every_reduction_matches_numpy(dtype, generated):
    x = sample((7, 12), dtype)
    for method, axis in itertools.product(["sum", "prod", "max", "min", "any", "all"], [0, 1]):
        actual = generated(lambda x, method=method, axis=axis: getattr(x, method)(axis), x)
        expected = getattr(x.astype("f4") if dtype.itemsize == 2 and dtype.kind != "u" else x, method)(axis)
        assert actual.dtype == getattr(x, method)(axis).dtype
        assert (actual == expected.astype(actual.dtype)).all(), (method, axis)


@pytest.mark.parametrize(
    ("dtype", "function"),
    [
        ("i8", lambda x: x + (2**62 + 1)),
        ("u8", lambda x: x * (2**64 - 3)),
        ("u8", lambda x: x > -1),
        ("i8", lambda x: x < 2**63),
        ("i1", lambda x: (x == 300) | (x <= -200)),
        ("i8", lambda x: x >= np.uint64(2)),
        ("i1", lambda x: x / 300 + np.where(x > 0, x, 7)),
        ("c8", lambda x: (x * (1 - 2j) + 0.5).imag),
        ("c16", lambda x: np.where(x.real > 0, 2j, x) * np.complex64(3)),
        ("f2", lambda x: x * 0.1 + np.float16(3)),
        ("f4", lambda x: np.ldexp(x, 3) + True),
        ("?", lambda x: np.logical_or(x, 0.0) ^ True),
    ],
)
def test_scalars_are_taken_as_numpy_takes_them(dtype, function, generated):
    x = sample((40,), dtype)
    np.testing.assert_array_equal(generated(function, x), function(x), strict=True)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize(
    ("exponent", "shortcut"), [(-1, np.reciprocal), (0.5, np.sqrt), (1, np.copy), (2.0, np.square)]
)
def test_powers_that_numpy_has_a_shortcut_for_have_its_bits(dtype, exponent, shortcut, generated):
    x = np.concatenate([corners(np.dtype(dtype)), ordinary(np.dtype(dtype), 0)])
    actual, expected = generated(lambda x: np.power(x, exponent) * 1, x), shortcut(x)
    np.testing.assert_array_equal(actual, expected, strict=True)
    assert (np.signbit(actual) == np.signbit(expected))[~np.isnan(expected)].all()


def test_an_integer_to_a_negative_power_raises(generated):
    with pytest.raises(ValueError, match="negative integer powers"):
        generated(lambda x, y: x ** (y - 1), np.arange(40), np.arange(40))
