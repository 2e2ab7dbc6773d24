"""Equations of several primitives, and what `daskmap.tpp` refuses."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import daskmap as dm
from daskmap import tpp
from daskmap.program.expr import FLOAT32, operand, topological_order
from examples.primitives import layer_norm, mlp_layer, softmax

UNARY = {
    "negate": (tpp.negate, np.negative),
    "relu": (tpp.relu, lambda x: np.maximum(x, 0)),
    "tanh": (tpp.tanh, np.tanh),
    "transpose": (tpp.transpose, np.transpose),
    "row sums": (lambda x: tpp.reduce_sum(x, 1), lambda x: x.sum(1, keepdims=True)),
    "row maxima": (lambda x: tpp.reduce_max(x, 1), lambda x: x.max(1, keepdims=True)),
    "column minima": (lambda x: tpp.reduce_min(x, 0), lambda x: x.min(0, keepdims=True)),
    "mean": (lambda x: tpp.reduce_sum(x) / 64, lambda x: x.sum(keepdims=True) / 64),
}
BINARY = {"add": (tpp.add, np.add), "mul": (tpp.mul, np.multiply), "gemm": (tpp.gemm, np.matmul)}


@st.composite
def equations(draw):
    """Arrays, steps that each read earlier values, the values to return, and NumPy's answers."""
    m, n = draw(st.sampled_from([(5, 5), (1, 1), (3, 37), (18, 2), (2, 150), (2, 4200)]))
    rng = np.random.default_rng(0)
    arrays = [rng.uniform(-1, 1, shape) for shape in [(m, n), (m, n), (1, n), (m, 1), (n, min(n, 5))]]
    values, steps = list(arrays), []
    for _ in range(draw(st.integers(1, 12))):
        name = draw(st.sampled_from([*UNARY, *BINARY, *BINARY]))
        reads = [len(values) - 1 - draw(st.integers(0, len(values) - 1)) for _ in range(1 + (name in BINARY))]
        shapes = np.array([values[read].shape for read in reads])
        broadcasts = ((shapes == shapes.max(0)) | (shapes == 1)).all()
        is_sound = shapes[0, 1] == shapes[-1, 0] if name == "gemm" else broadcasts
        if is_sound and shapes.max(0).prod() < 30_000:
            steps.append((name, reads))
            values.append((UNARY | BINARY)[name][1](*(values[read] for read in reads)))
    returned = [len(values) - 1, *draw(st.lists(st.integers(0, len(values) - 1), max_size=2))]
    return arrays, steps, returned, [values[each] for each in returned]


def test_random_equations_match_numpy_also_in_place(device):
    @settings(max_examples=25 if device.gpu else 100)
    @given(equations(), st.sampled_from([0, 3]))
    def check(equation, slack):
        arrays, steps, returned, expected = equation

        def function(*values):
            for name, reads in steps:
                values += ((UNARY | BINARY)[name][0](*(values[read] for read in reads)),)
            return [values[each] for each in returned]

        tiles = [device.put(array, slack) for array in arrays]
        outs = [None] * len(returned)
        outs[0] = next((tile for tile in tiles if tile.shape == expected[0].shape), None)
        kernel = tpp.dispatch(function, *tiles, out=outs)
        try:
            results = kernel(*tiles, out=outs)
        except ValueError as error:
            assert "still read after" in str(error)
            results = kernel(*tiles)
        for result, wanted in zip(results, expected, strict=True):
            np.testing.assert_allclose(device.get(result), wanted, atol=1e-10 * (1 + np.abs(wanted).max()), strict=True)

    check()


@pytest.mark.parametrize("columns", [7, 200, 4096, 9000])
def test_softmax_and_layer_norm_at_each_length_of_row(columns, device):
    x, scale = np.random.default_rng(0).standard_normal((2, 3, columns), np.float32)
    tile, row = device.put(x), device.put(scale[0])
    normalised = device.get(tpp.dispatch(layer_norm, tile, row, row, width=columns, epsilon=0)(tile, row, row))
    np.testing.assert_allclose(normalised, ((x.T - x.mean(1)) / x.std(1)).T * scale[0] + scale[0], atol=1e-5)
    tpp.dispatch(softmax, tile)(tile, out=tile)
    np.testing.assert_allclose(device.get(tile), np.exp(x) / np.exp(x).sum(1, keepdims=True), rtol=1e-5)


@pytest.mark.parametrize(
    ("function", "temporaries"),
    [
        (lambda x, y: softmax(x * y), 0),
        (lambda x, y: (layer_norm(x, y, y, width=8), tpp.reduce_sum(x, 1)), 0),
        (lambda x, y: mlp_layer(x, y, tpp.exp(y)), 0),
        (lambda x, y: tpp.reduce_sum(tpp.exp(x - y)), 0),
        (lambda x, y: tpp.transpose(x) * y, 1),
        (lambda x, y: x / tpp.reduce_sum(x * y, 0), 1),
        (lambda x, y: mlp_layer(mlp_layer(x, y, y), y, y), 1),
    ],
)
def test_only_moves_products_and_reductions_across_rows_take_a_temporary(function, temporaries):
    assert tpp.dispatch(function, tpp.Tile((8, 8)), tpp.Tile((8, 8))).temporaries == temporaries


def test_subtrees_are_ordered_so_that_fewest_values_are_live():
    chain = operand(0, FLOAT32)
    for number in range(1, 20):
        chain = operand(number, FLOAT32) * chain
    assert max(np.cumsum([1 - len(node.args) for node in topological_order([chain])])) == 2


def test_threads_share_a_kernel():
    xs = np.random.default_rng(0).random((16, 64, 300))
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(tpp.dispatch(lambda x: softmax(x + 16), xs[0]), xs))
    np.testing.assert_allclose(results, np.exp(xs) / np.exp(xs).sum(2, keepdims=True))


def test_tiles_side_by_side_in_one_matrix_do_not_overlap():
    matrix = np.arange(24.0).reshape(4, 6)
    left, right = matrix[:, :3], matrix[:, 3:]
    tpp.dispatch(tpp.negate, left, out=right)(left, out=right)
    np.testing.assert_array_equal(right, -left)


def test_a_long_chain_of_products_dispatches():
    def power(x, times):
        result = x
        for _ in range(times):
            result = tpp.gemm(result, x)
        return result

    shift = np.roll(np.eye(4), 1, 0)
    np.testing.assert_array_equal(tpp.dispatch(power, shift, times=900)(shift), shift)
    with pytest.raises(dm.LimitExceeded, match="operations in one equation"):
        tpp.dispatch(power, shift, times=2000)


X, TILE, ROWS = np.ones((4, 4), np.float32), tpp.Tile((4, 4)), tpp.Tile((2,), np.int64)


def batch_kernel(form):
    return tpp.dispatch(tpp.brgemm, tpp.Batch(TILE, form), tpp.Batch(TILE, form))


def wide_call(function):
    memory = np.ones(20, np.float32)
    return tpp.dispatch(function, TILE)(memory[:16].reshape(4, 4), out=memory[4:].reshape(4, 4))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: tpp.Tile((4, 0)), ValueError, "at least one element"),
        (lambda: tpp.Tile((4, 4), leading=3), ValueError, "overlap"),
        (lambda: tpp.Tile((4, 4), complex), TypeError, "not complex128"),
        (lambda: tpp.Tile((4, 4), ">f4"), TypeError, "not >f4"),
        (lambda: tpp.Tile((2**30, 2**30)), dm.LimitExceeded, "elements in one tile"),
        (lambda: tpp.Batch(TILE, "pointer"), ValueError, "form must be"),
        (lambda: tpp.relu(X), TypeError, "not a ndarray.*dispatch"),
        (lambda: tpp.dispatch(tpp.relu, X[:, ::2]), ValueError, "contiguous rows"),
        (lambda: tpp.dispatch(tpp.add, TILE, 2.0), TypeError, "by keyword"),
        (lambda: tpp.dispatch(tpp.add, TILE, tpp.Tile((3, 4))), ValueError, "do not broadcast"),
        (lambda: tpp.dispatch(tpp.gemm, TILE, tpp.Tile((3, 4))), ValueError, "cannot multiply"),
        (lambda: tpp.dispatch(tpp.gemm, TILE, tpp.Batch(TILE)), TypeError, "with another"),
        (lambda: tpp.dispatch(tpp.exp, ROWS), TypeError, "exp on int64"),
        (lambda: tpp.dispatch(tpp.relu, TILE, out=tpp.Tile((4, 3))), ValueError, "out has shape"),
        (lambda: tpp.dispatch(tpp.relu, TILE, out=tpp.Tile((4, 4), np.int8)), TypeError, "cannot take"),
        (lambda: tpp.dispatch(tpp.dropout, TILE, seed=0, rate=1), ValueError, "below 1"),
        (lambda: tpp.dispatch(lambda x: x if x > 0 else -x, TILE), TypeError, "use select"),
        (lambda: tpp.dispatch(lambda x: tpp.select(x == 0, x, 1), TILE), TypeError, "with compare"),
        (lambda: tpp.dispatch(lambda x: None, TILE), TypeError, "not None"),
        (lambda: tpp.dispatch(lambda x, i: tpp.gather(x, tpp.pad(i, (0, 0))), TILE, ROWS), ValueError, "an argument"),
        (lambda: tpp.dispatch(tpp.relu, TILE)(X, X), TypeError, "takes 1 arguments"),
        (lambda: tpp.dispatch(tpp.relu, TILE)(X.tolist()), TypeError, "NumPy or CuPy"),
        (lambda: tpp.dispatch(tpp.relu, TILE)(np.ma.array(X)), TypeError, "NumPy or CuPy"),
        (lambda: tpp.dispatch(tpp.relu, TILE)(X[:3]), ValueError, r"shape \(3, 4\)"),
        (lambda: tpp.dispatch(tpp.relu, TILE)(X.astype(float)), TypeError, "is float64"),
        (lambda: tpp.dispatch(tpp.relu, TILE)(X.T), ValueError, "strides"),
        (lambda: tpp.dispatch(tpp.relu, TILE)(X[::-1]), ValueError, "strides"),
        (lambda: tpp.dispatch(tpp.relu, TILE)(X, out=np.broadcast_to(X.copy(), X.shape)), ValueError, "read-only"),
        (lambda: wide_call(tpp.relu), ValueError, "shares memory"),
        (lambda: tpp.dispatch(tpp.transpose, TILE)(X, out=X), ValueError, "shares memory"),
        (lambda: tpp.dispatch(tpp.gemm, TILE, TILE)(X, X, out=X), ValueError, "shares memory"),
        (lambda: tpp.dispatch(tpp.mul, TILE, float)(X, "2"), TypeError, "dispatched as float"),
        (lambda: tpp.dispatch(tpp.dropout, TILE, int)(X, -1), ValueError, "is a seed"),
        (lambda: tpp.dispatch(tpp.gather, TILE, ROWS)(X, np.array([0, 4])), IndexError, "4, at position 1"),
        (lambda: tpp.dispatch(tpp.gather, TILE, ROWS)(X, np.array([-1, 0])), IndexError, "-1, at position 0"),
        (lambda: tpp.dispatch(tpp.scatter, X[:2], ROWS, X)(X[:2], np.array([1, 1]), X), IndexError, "1 repeats"),
        (lambda: batch_kernel("stride")(X[None], np.stack([X, X])), ValueError, "has 1 tiles"),
        (lambda: batch_kernel("stride")(X, X), ValueError, "three axes"),
        (lambda: batch_kernel("address")([X], [X[:, :3]]), ValueError, "tile 0 of argument 1"),
        (lambda: batch_kernel("offset")((X, [0]), (X, [1])), IndexError, "1, at position 0"),
        (lambda: batch_kernel("offset")((X, [0]), (X, [0.0])), TypeError, "integers"),
    ],
)
def test_a_wrong_call_raises_with_the_cause_and_writes_nothing(call, error, message):
    with pytest.raises(error, match=message):
        call()
    assert (X == 1).all()


def test_a_chain_of_products_holds_two_temporaries_and_can_be_pickled():
    def layers(h, w):
        for _ in range(10):
            h = tpp.relu(tpp.gemm(h, w))
        return h

    h, w = np.random.default_rng(0).random((2, 8, 8))
    kernel = tpp.dispatch(layers, h, w)
    assert kernel.temporaries == 2
    for each in (kernel, pickle.loads(pickle.dumps(kernel))):
        np.testing.assert_allclose(each(h, w), h @ np.linalg.matrix_power(w, 10))


def test_a_result_serves_as_the_temporary_of_another():
    x, w = np.random.default_rng(0).standard_normal((2, 8, 8))
    kernel = tpp.dispatch(lambda x, w: (z := tpp.gemm(x, w), tpp.relu(z)), x, w)
    assert kernel.temporaries == 0
    np.testing.assert_allclose(kernel(x, w), [x @ w, np.maximum(x @ w, 0)])
