"""Updates and coefficients as they are written in Python, and the mistakes made in them."""

import math

import numpy as np
import pytest
from stencil_answers import assert_close, by_numpy
from stencil_cases import grid, heat

import daskmap as dm
from daskmap.kernels.stencil import task

WEIGHTS = np.arange(9.0).reshape(3, 3) / 36


@pytest.mark.parametrize(
    ("update", "plainly"),
    [
        (lambda u: (WEIGHTS * u[-1:2, -1:2]).sum(),
         lambda u: sum(w * u[i - 1, j - 1] for (i, j), w in np.ndenumerate(WEIGHTS))),
        (lambda u: np.sum(u[-1:2, 0] - u) + u / 2, lambda u: u[-1, 0] + u[1, 0] - 1.5 * u[0, 0]),
        (lambda u: dm.where(u[0, 1] > u, dm.sqrt(u[1, 0]), dm.exp(-u)),
         lambda u: np.where(u[0, 1] > u[0, 0], np.sqrt(u[1, 0]), np.exp(-u[0, 0]))),
        (lambda u: (u[0, 1] > 0.5) + (u[1, 0] > 0.5), lambda u: (u[0, 1] > 0.5) * 1.0 + (u[1, 0] > 0.5)),
        (lambda u: u[0, 1] ** 3 + (u[1, 0] + 1) ** -1.5 + 0.5 ** u[0, 0] + (u[0, 0] + 1) ** 0.3, None),
        (lambda u: np.clip(np.sign(u[0, 1] - 0.5) * np.tanh(u[1, 0]), -0.25, 0.5) + np.log(abs(u[-1, 0]) + 1), None),
        (lambda u: np.where((u[0, 1] == u[0, 1]) & ~(u[1, 0] < 0.5) | (u[0, 0] >= 0.9), 1, np.fmin(u[1, 1], np.nan)),
         None),
        (lambda u: 3, None),
        (lambda u: np.clip(u[0, 1], a_max=0.7, a_min=0.2) + np.clip(u[1, 0], None, 0.4) + np.clip(u[0, 0], min=0.5),
         None),
        (lambda u: (u[0, 1] - 2) ** np.rint(3 * u[1, 0]) / 9 + (0 * u[0, 0]) ** (1.0 * (u[1, 1] > 0.5)), None),
        (lambda u: u[-1:2, -1:1].max() - np.exp(u[0, 0:2]).mean() / 2 + np.where(u[0:2, 0] > 0.5, 1, 0) @ [0.1, 0.2],
         lambda u: np.max([u[i, j] for i in (-1, 0, 1) for j in (-1, 0)], 0) - np.exp([u[0, 0], u[0, 1]]).sum(0) / 4
         + 0.1 * (u[0, 0] > 0.5) + 0.2 * (u[1, 0] > 0.5)),
    ],
)  # fmt: skip
@pytest.mark.parametrize("least", [0, math.inf], ids=["generated", "NumPy"])
def test_updates_are_written_as_in_numpy(update, plainly, least, monkeypatch):
    monkeypatch.setattr(task, "MIN_KERNEL_OPERATIONS", least)
    x = grid((12, 35))
    assert_close(dm.stencil(update, x, 2, "reflect").compute(), by_numpy(plainly or update, x, 2, "reflect"))


def test_coefficients_are_numbers_arrays_or_tensors_by_position_or_name():
    x, mask = grid((8, 9), "float32"), grid((9,)) > 0.5
    expected = by_numpy(lambda u, a, m: a[0, 0] * u[1, 0] + m[0, 1], x, 2, coefficients=(0.5, mask))
    for coefficients in [
        (0.5, mask),
        [dm.asarray(np.full(2, 0.25)).sum(), mask.tolist()],
        {"m": mask, "a": np.float64(0.5)},
    ]:
        made = dm.stencil(lambda u, a, m: a * u[1, 0] + m[0, 1], x, 2, coefficients=coefficients)
        assert_close(made.compute(), expected)


X = np.ones((6, 7))


@pytest.mark.parametrize(
    ("error", "words", "arguments", "keywords"),
    [
        (TypeError, "float32 or float64, not int64", (heat, X.astype(int), 1), {}),
        (ValueError, "1 to 3 axes", (heat, X[None, None], 1), {}),
        (IndexError, "has 1 axes, and the stencil gives 2", (heat, X[0], 1), {}),
        (ValueError, "steps must be at least 0", (heat, X, -1), {}),
        (TypeError, "steps must be an integer", (heat, X, 1.5), {}),
        (dm.LimitExceeded, "steps of one stencil", (heat, X, 2**41), {}),
        (ValueError, "boundary must be one of 'fixed'", (heat, X, 1, "wrap"), {}),
        (ValueError, "or 2 of them", (heat, X, 1, ["fixed"]), {}),
        (TypeError, "value must be a real number", (heat, X, 1), {"value": 1j}),
        (TypeError, "Stencil.from_c", ("A[i]", X, 1), {}),
        (TypeError, "the grid and 1 coefficients", (heat, X, 1), {"coefficients": (X,)}),
        (TypeError, r"such as \(k,\)", (lambda u, k: u, X, 1), {"coefficients": X}),
        (ValueError, r"it has shape \(3, 3\)", (lambda u, k: u, X, 1), {"coefficients": (WEIGHTS,)}),
        (TypeError, "must be real", (lambda u, k: u, X, 1), {"coefficients": (X * 1j,)}),
        (TypeError, "np.maximum", (lambda u: max(u[0, 1], u[1, 0]), X, 1), {}),
        (TypeError, "np.sqrt", (lambda u: math.sqrt(u[0, 1]), X, 1), {}),
        (TypeError, "has no sin", (lambda u: np.sin(u), X, 1), {}),
        (TypeError, "in coefficients=", (lambda u: X * u[0, 1], X, 1), {}),
        (TypeError, "in coefficients=", (lambda u: dm.asarray(X) * u[0, 1], X, 1), {}),
        (TypeError, "an integer, or a slice", (lambda u: u[0.5, :], X, 1), {}),
        (TypeError, "Sum it", (lambda u: u[-1:2, 0], X, 1), {}),
        (TypeError, "not with NoneType", (lambda u: None, X, 1), {}),
        (dm.LimitExceeded, "radius", (lambda u: u[65, 0], X, 1), {}),
        (dm.LimitExceeded, "operations in one stencil", (lambda u: u[-10**6:10**6, 0].sum(), X, 1), {}),
    ],
)  # fmt: skip
def test_mistakes_raise_as_the_expression_is_built(error, words, arguments, keywords):
    with pytest.raises(error, match=words):
        dm.stencil(*arguments, **keywords)


@pytest.mark.parametrize(
    ("update", "message"), [(lambda u: u & 2, "only comparisons"), (lambda u: u[1:-1], "no cells")]
)
def test_what_numpy_would_read_otherwise_is_refused(update, message):
    with pytest.raises((TypeError, IndexError), match=message):
        dm.stencil(update, np.ones(5), 1)
