"""NumPy's functions that are built on gathers and scatters, against NumPy."""

import numpy as np
import pytest
from arrays import assert_same, sample, seq
from places import Place

import daskmap as dm

SPREAD = Place(machine=dm.Machine(1, 3))
X = seq(5, 7) * sample((5, 7))
RNG = np.random.default_rng(0)
LINES = RNG.integers(-7, 7, (5, 9))
LABELS = RNG.integers(0, 6, 60)


def changed(function, target, *arguments, **keywords):
    target = target.copy()
    function(target, *arguments, **keywords)
    return target


CASES = {
    "take": lambda t: [
        np.take(t(X), LINES, 1),
        np.take(t(X), t(LINES * 9), mode="wrap"),
        t(X).take(LINES, 0, mode="clip"),
    ],
    "take_along_axis": lambda t: [np.take_along_axis(t(X), t(LINES), 1), np.take_along_axis(t(X[:1]), LINES, 1)],
    "choose": lambda t: [np.choose(t(LINES[:, :7] % 3), [t(X), 2, t(X[0])])],
    "compress": lambda t: [np.compress([1, 0, 1], t(X), 1), np.compress(t(X[0]), X, 1), np.extract(t(X) > 0, t(X))],
    "nonzero": lambda t: [*np.nonzero(t(X).T), np.flatnonzero(t(X)), np.argwhere(t(X) > 9), *np.where(t(X) > 999)],
    "argwhere of a number": lambda t: [np.argwhere(t(np.array(2)))],
    "ix_": lambda t: [t(X)[np.ix_(t(X[:, 0]) > 0, t(LINES[0]))]],
    "repeat": lambda t: [np.repeat(t(X), 3, 0), np.repeat(t(X), LABELS[:7], 1), np.repeat(t(X), t(LABELS[:35]))],
    "tile": lambda t: [np.tile(t(X), (2, 1, 3)), np.tile(t(X), 0), np.resize(t(X), (9, 9))],
    "delete": lambda t: [
        np.delete(t(X), [-1, 2, 2], 1),
        np.delete(t(X), np.s_[::2]),
        np.delete(t(X), np.s_[3:1:-1], 0),
        np.delete(t(X), t(LINES[0]), 1),
    ],
    "insert": lambda t: [
        np.insert(t(X), 2, X[:, 0], 1),
        np.insert(t(X), [1], X[:2], 0),
        np.insert(t(X), [9, -1, 9, 35], [1, 2, 3, 4]),
    ],
    "bincount": lambda t: [np.bincount(t(LABELS)), np.bincount(LABELS, t(seq(60)), 9), np.bincount(t(LABELS[:0]))],
    "reduceat": lambda t: [np.add.reduceat(t(X) > 0, [0, 2, 3], 1), np.maximum.reduceat(t(X), [3, 1, 1, 4, 0])],
    "at": lambda t: [
        changed(np.add.at, t(X), (LINES[0] % 5, t(LINES[1])), 1),
        changed(np.multiply.at, t(X), [0, 0, 3], t(X[1])),
        changed(np.fmin.at, t(X), np.s_[:, [1, 1]], t(X[:, 2:4])),
    ],
    "put": lambda t: [
        changed(np.put_along_axis, t(X), t(LINES), seq(5, 9), 1),
        changed(np.put_along_axis, t(X), LINES[:1], -1, 1),
        changed(np.put, t(X), [3, 99, 0], [1, 2], mode="clip"),
        changed(np.putmask, t(X), t(X) > 0, [1, 2, 3]),
    ],
}


@pytest.mark.parametrize("case", CASES)
def test_a_function_matches_numpy(case):
    SPREAD.check(CASES[case](dm.asarray), CASES[case](np.asarray), spreads=case != "argwhere of a number")


def test_padding_wraps_further_than_the_axis(place):
    place.check(np.pad(dm.asarray([3, 8, 4]), (0, 5), "wrap"), np.array([3, 8, 4, 3, 8, 4, 3, 8]))


@pytest.mark.parametrize(
    ("mode", "keywords"),
    [
        *((mode, {}) for mode in ("edge", "wrap", "reflect", "symmetric", "mean")),
        ("constant", {"constant_values": ((1, 2), (3, 4), (5, 6))}),
        ("linear_ramp", {"end_values": (40, -3)}),
        ("maximum", {"stat_length": (2, 9)}),
    ],
)
def test_padding_matches_numpy(mode, keywords):
    x = LINES[:4, None, :3]
    widths = ((11, 2), (0, 2), (4, 8))
    assert_same(np.pad(dm.asarray(x), widths, mode, **keywords).compute(), np.pad(x, widths, mode, **keywords))


@pytest.mark.parametrize("width", [1, 600], ids=["short rows", "long rows"])
def test_float32_sums_by_group_are_accurate(width):
    rows = 200_000 // width
    totals = dm.zeros((2, width), "float32")
    np.add.at(totals, np.arange(rows) % 5 // 4, dm.full((rows, width), 287.3, "float32"))
    counts = np.bincount(np.arange(rows) % 5 // 4)[:, None]
    np.testing.assert_allclose(totals.compute(), np.repeat(counts * 287.3, width, 1), rtol=2e-7)


def test_sums_by_group_on_workers(place):
    place.check(np.bincount(dm.asarray(LABELS), seq(60), minlength=8), np.bincount(LABELS, seq(60), minlength=8))


def test_a_traced_bincount_has_its_least_length():
    count = dm.jit(lambda labels: np.bincount(labels, minlength=6))
    assert_same(count(LABELS).compute(), np.bincount(LABELS))
    for shift in (1, -1):
        with pytest.raises(IndexError, match="out of bounds"):
            count(LABELS + shift).compute()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda t: np.take(t, [0.5]), TypeError, "must be integers"),
        (lambda t: np.take(t, [0], mode="bounce"), ValueError, "mode must be"),
        (lambda t: np.take_along_axis(t, LINES[0], 1), ValueError, "as many axes"),
        (lambda t: np.take_along_axis(t, LINES[:2], 1), IndexError, "may differ only along axis 1"),
        (lambda t: np.take_along_axis(t, LINES * 2, 1), IndexError, "out of bounds for axis 1"),
        (lambda t: np.repeat(t, [1, 2], 0), ValueError, "do not suit axis 0"),
        (lambda t: np.repeat(t, dm.asarray(-1)), ValueError, "must not be negative"),
        (lambda t: np.bincount(dm.asarray([1, -1])), ValueError, "must not be negative"),
        (lambda t: np.pad(t, -1), ValueError, "must not be negative"),
        (lambda t: np.pad(t, 1, "edge", constant_values=1), ValueError, "takes no constant_values"),
        (lambda t: np.pad(t[:0], 1, "wrap"), ValueError, "axis 0 is empty"),
        (lambda t: np.power.at(t, [0], 2), TypeError, "to_dask"),
        (lambda t: np.putmask(X.copy(), t > 0, 1), TypeError, "Compute the Tensor first"),
    ],
)
def test_a_mistake_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call(dm.asarray(X))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("ufunc", "other", "operand"),
    [
        (np.add, np.int64(2**62 + 1), 1.0),
        (np.add, np.uint64(2**62 + 1), np.int64(1)),
        (np.maximum, np.int64(2**62 + 1), 7.0),
        (np.logical_or, np.int8(5), 1),
        (np.logical_and, np.float32(2.5), 0),
        (np.subtract, np.float64(-0.0), 1),
        (np.subtract, np.uint8(9), np.uint8(3)),
        (np.multiply, np.complex128(np.inf), 2),
    ],
)
@pytest.mark.parametrize("rows", [[0, 4, 0], []])
def test_at_leaves_other_elements_as_they_are(ufunc, other, operand, rows):
    x = np.full((6, 4), other)
    x[[0, 4]] = 1
    tensor = dm.asarray(x.copy())
    ufunc.at(tensor, rows, operand)
    ufunc.at(x, rows, operand)
    assert tensor.compute(machine=dm.Machine(1, 2), spread=True).tobytes() == x.tobytes()
