"""Each Tensor Processing Primitive beside NumPy, at random shapes and leading dimensions, on each device."""

import itertools
import re

import mpmath
import numpy as np
import pytest
from ml_dtypes import bfloat16, finfo
from scipy.special import expit, ndtr

from daskmap import tpp

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

REALS = [np.float32, np.float64, bfloat16]
EXACT = {
    tpp.copy: np.positive,
    tpp.zero: np.zeros_like,
    tpp.square: np.square,
    tpp.sqrt: np.sqrt,
    tpp.rsqrt: lambda x: 1 / np.sqrt(x),
    tpp.reciprocal: np.reciprocal,
    tpp.negate: np.negative,
    tpp.increment: lambda x: x + 1,
    tpp.relu: lambda x: np.maximum(x, 0),
    tpp.leaky_relu: lambda x: np.where(x > 0, x, x * 0.01),
    tpp.relu_backward: lambda dy, x: np.where(x > 0, dy, 0),
    tpp.leaky_relu_backward: lambda dy, x: np.where(x > 0, dy, dy * 0.01),
    tpp.add: np.add,
    tpp.sub: np.subtract,
    tpp.mul: np.multiply,
    tpp.div: np.divide,
    tpp.maximum: np.maximum,
    tpp.minimum: np.minimum,
}


def bell(x):
    return np.exp(-x * x / 2) / np.sqrt(2 * np.pi)


APPROXIMATE = {
    tpp.exp: np.exp,
    tpp.log: np.log,
    tpp.tanh: np.tanh,
    tpp.sigmoid: expit,
    tpp.elu: lambda x: np.where(x > 0, x, np.expm1(x)),
    tpp.gelu: lambda x: np.maximum(x, -50) * ndtr(x),
    tpp.elu_backward: lambda dy, x: dy * np.where(x > 0, 1, np.exp(x)),
    tpp.tanh_backward: lambda dy, x: dy * (1 / np.cosh(x) ** 2),
    tpp.sigmoid_backward: lambda dy, x: dy * (expit(x) * expit(-x)),
    tpp.gelu_backward: lambda dy, x: dy * (ndtr(x) + np.clip(x, -50, 50) * bell(x)),
}
BINARY = (tpp.add, tpp.sub, tpp.mul, tpp.div, tpp.maximum, tpp.minimum)


def named(function):
    return function.__name__


def wide(array):
    return array.astype(np.float32) if array.dtype == bfloat16 else array


class Trial:
    def __init__(self, device, dtype, seed):
        self.device, self.dtype, self.rng = device, dtype, np.random.default_rng(seed)
        self.shape = self.extent(), int(self.rng.choice([self.extent(), self.extent(), self.extent(300)]))

    def extent(self, most=40):
        return int(self.rng.integers(1, most))

    def normal(self, *shape):
        return self.rng.standard_normal(shape or self.shape).astype(self.dtype)

    def whole(self, *shape):
        return self.rng.integers(-3, 4, shape or self.shape).astype(self.dtype)

    def unusual(self, *shape):
        limits, values = finfo(self.dtype), self.normal(*shape)
        odd = [0.0, -0.0, np.inf, -np.inf, np.nan, limits.max, limits.min, limits.smallest_subnormal, limits.tiny / -4]
        picks = self.rng.choice(np.array(odd, self.dtype), values.shape)
        return np.where(self.rng.random(values.shape) < 0.2, picks, values)

    def broadcast_shape(self):
        return tuple(n if self.rng.random() < 0.6 else 1 for n in self.shape)

    def run(self, function, *arrays, **parameters):
        """Into a result with margins, which must stay as they were."""
        tiles = [self.device.put(array, int(self.rng.choice([0, 3]))) for array in arrays]
        fresh = tpp.dispatch(function, *tiles, **parameters)._results[0]
        out = self.device.put(np.ones(fresh.shape, fresh.dtype), int(self.rng.choice([0, 5])))
        assert tpp.dispatch(function, *tiles, out=out, **parameters)(*tiles, out=out) is out
        assert self.device.margins_are_intact(out)
        return self.device.get(out)

    def check(self, function, expected, *arrays, **parameters):
        result = self.run(function, *arrays, **parameters)
        assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
        np.testing.assert_array_equal(wide(result), wide(expected))


@pytest.fixture
def trials(device, request):
    """Both orders of CUDA's threads get the same ones, and so share their kernels."""
    seeds = itertools.count(sum(re.sub("(for|back)wards", "", request.node.name).encode()))
    return [Trial(device, dtype, next(seeds)) for _ in range(1 if device.gpu else 3) for dtype in REALS]


def operands_for(primitive, trial, draw):
    if primitive in BINARY:
        return [draw(), draw(*trial.broadcast_shape())][:: trial.rng.choice([1, -1])]
    return [draw() for _ in range(1 + primitive.__name__.endswith("backward"))]


@pytest.mark.parametrize("primitive", EXACT, ids=named)
def test_arithmetic_gives_numpys_bits(primitive, trials):
    for trial in trials:
        arrays = operands_for(primitive, trial, trial.unusual)
        trial.check(primitive, EXACT[primitive](*map(wide, arrays)).astype(trial.dtype), *arrays)


@pytest.mark.parametrize("primitive", APPROXIMATE, ids=named)
def test_functions_match_numpy_also_on_nan_infinities_and_denormals(primitive, trials):
    for trial in trials:
        *gradient, x = operands_for(primitive, trial, trial.normal)
        arrays, limits = [*gradient, trial.unusual()], finfo(trial.dtype)
        expected = APPROXIMATE[primitive](*(each.astype(float) for each in arrays)).astype(trial.dtype).astype(float)
        result, eps = trial.run(primitive, *arrays).astype(float), float(limits.eps)
        near_zero = 4 * eps if primitive is tpp.gelu_backward else float(limits.smallest_subnormal)
        np.testing.assert_allclose(result, expected, rtol=eps * (1 if x.itemsize == 2 else 32), atol=near_zero)


def slope_of_gelu(x):
    return mpmath.ncdf(x) + x * mpmath.npdf(x)


ULPS = {
    tpp.exp: (1.1, mpmath.exp),
    tpp.log: (1, mpmath.log),
    tpp.elu: (2, lambda x: x if x > 0 else mpmath.expm1(x)),
    tpp.tanh: (3, mpmath.tanh),
    tpp.sigmoid: (3, mpmath.sigmoid),
    tpp.gelu: (8, lambda x: x * mpmath.ncdf(x)),
    tpp.elu_backward: (1.1, lambda x: 1 if x > 0 else mpmath.exp(x)),
    tpp.tanh_backward: (4, lambda x: mpmath.sech(x) ** 2),
    tpp.sigmoid_backward: (4, lambda x: mpmath.sigmoid(x) * mpmath.sigmoid(-x)),
    tpp.gelu_backward: (3, slope_of_gelu),
}
"""The bounds in docs/tpp.md."""


def worst_ulps(primitive, dtype, device, count):
    """Over all magnitudes, with the range where results overflow and underflow. GELU's slope is in ulps of 1."""
    rng, limits = np.random.default_rng(0), np.finfo(dtype)
    least, most = np.log(limits.smallest_subnormal), np.log(limits.max) - 1e-3
    spans = rng.normal(0, 1, count), rng.uniform(-40, 40, count), rng.uniform(least, most, count)
    x = np.concatenate([*spans, np.exp(rng.uniform(least, 1, count)) * rng.choice([-1, 1], count)])
    x[0] = -5.8756723  # The worst case known for exp in float32.
    if primitive is tpp.log:
        x = np.concatenate([np.abs(x), np.exp(rng.uniform(least, most, count))])
    tiles = [device.put(x.astype(dtype)[None])]
    tiles[:0] = [device.put(np.ones((1, 1), dtype))] * primitive.__name__.endswith("backward")
    result = device.get(tpp.dispatch(primitive, *tiles)(*tiles))[0]
    with mpmath.workprec(100):
        exact = [ULPS[primitive][1](mpmath.mpf(float(each))) for each in x.astype(dtype)]
        scales = [1 if primitive is tpp.gelu_backward else abs(each) for each in exact]
        ulps = np.spacing(np.array(scales, float).astype(dtype)).tolist()
        return float(max(abs(mpmath.mpf(a) - b) / ulp for a, b, ulp in zip(result.tolist(), exact, ulps, strict=True)))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("primitive", ULPS, ids=named)
def test_errors_are_within_the_stated_ulps(primitive, dtype, device):
    assert worst_ulps(primitive, dtype, device, 300) <= ULPS[primitive][0]


@pytest.mark.parametrize("axis", [0, 1, None])
@pytest.mark.parametrize(
    ("primitive", "reference"),
    [
        (tpp.reduce_sum, np.sum),
        (tpp.reduce_sum_of_squares, lambda x, **options: np.sum(x * x, **options)),
        (tpp.reduce_max, np.max),
        (tpp.reduce_min, np.min),
    ],
    ids=["sum", "squares", "max", "min"],
)
def test_reductions(primitive, reference, axis, trials):
    for trial in trials:
        x = trial.whole()
        for odd in (0, np.inf, np.nan):
            x[-1, trial.rng.integers(x.shape[1])] = odd
            trial.check(primitive, reference(wide(x), axis=axis, keepdims=True).astype(x.dtype), x, axis=axis)


@pytest.mark.parametrize(
    ("shape", "axis"), [((1, 300_007), 1), ((5000, 37), None), ((20_001, 3), 0), ((3, 9001), None)]
)
def test_rounding_does_not_grow_with_the_length_of_a_float32_sum(shape, axis, device):
    x = np.full(shape, 0.1, np.float32)
    total = Trial(device, np.float32, 0).run(tpp.reduce_sum, x, axis=axis)
    np.testing.assert_allclose(total, x.sum(axis, float, keepdims=True), rtol=2e-6)


def test_compare_select_and_multiply_add(trials):
    relations = {"<": np.less, "<=": np.less_equal, ">": np.greater, ">=": np.greater_equal}
    relations |= {"==": np.equal, "!=": np.not_equal}
    for number, trial in enumerate(trials):
        a, b = trial.unusual(), trial.unusual(*trial.broadcast_shape())
        for relation in list(relations)[number % 3 :: 3]:
            trial.check(tpp.compare, mask := relations[relation](a, b), a, b, relation=relation)
        trial.check(tpp.select, np.where(mask, a, b), mask, a, b)
        a, b, c = trial.whole(), trial.whole(*trial.broadcast_shape()), trial.whole(*trial.broadcast_shape())
        trial.check(tpp.multiply_add, a * b + c, a, b, c)


def test_dropout_keeps_the_stated_share_and_its_backward_form_the_same_elements(device):
    trial, ones = Trial(device, np.float32, 0), np.ones((200, 301), np.float32)
    kept = trial.run(tpp.dropout, ones, seed=2**40 + 7, rate=0.25)
    assert set(np.unique(kept)) == {0, np.float32(1 / 0.75)}
    assert max(np.abs((kept == 0).mean(axis) - 0.25).max() for axis in (0, 1)) < 0.12
    np.testing.assert_array_equal(tpp.dispatch(tpp.dropout, ones, int, float)(ones, 2**40 + 7, 0.25), kept)
    trial.check(tpp.dropout_backward, kept * 2, ones * 2, seed=2**40 + 7, rate=0.25)
    for other in (trial.run(tpp.dropout, ones, seed=7, rate=0.25), np.roll(kept, 1, 0), np.roll(kept, 1, 1)):
        assert abs(np.corrcoef(kept.ravel(), other.ravel())[0, 1]) < 0.02


def test_dropout_favours_no_position():
    ones = np.ones((8, 8), np.float32)
    kernel = tpp.dispatch(tpp.dropout, ones, int, float)
    shares = np.mean([kernel(ones, seed, 0.1) == 0 for seed in range(4000)], axis=0)
    assert np.abs(shares - 0.1).max() < 0.02
    for rate in (1.5, -1, np.nan):
        with pytest.raises(ValueError, match="rate must be"):
            kernel(ones, 0, rate)


def test_wide_numbers_round_to_bfloat16_once(device):
    ties = (1 + np.arange(1, 256, 2) / 256) * np.array([[1], [-(2.0**-126)], [2.0**127]])
    steps = np.abs(ties[:, :1]) / (1 + 1 / 256) / 256
    trial = Trial(device, np.float64, 0)
    for side in (-1, 1):
        with np.errstate(over="ignore"):
            expected = (ties + side * steps).astype(bfloat16)
        trial.check(tpp.convert, expected, ties + side * steps * 2.0**-30, dtype=bfloat16)
    assert trial.run(tpp.convert, np.array([[2**24 + 2**16 + 1]], np.int32), dtype=bfloat16) == 2**24 + 2**17


def test_what_an_equation_widens_stays_float32():
    def run(function, *arrays):
        return tpp.dispatch(function, *arrays)(*arrays)

    x, ones = np.array([[1.001]], np.float32), np.ones((1, 257), bfloat16)
    assert run(lambda high, low: tpp.join(high, low) * 1, *run(tpp.split, x)) == x
    assert run(lambda x: tpp.reduce_sum(tpp.convert(x, "float32")), ones).item() == 257
    assert run(lambda q, x: tpp.dequantize(q, 1.001) * x, np.ones((1, 1), np.int8), ones).dtype == np.float32
    assert run(lambda x: tpp.convert(tpp.convert(x, "float32"), bfloat16) * 2, ones).dtype == bfloat16


def test_a_split_reduction_keeps_denormals_and_a_dropped_scalar_takes_no_slot(device):
    trial, x = Trial(device, np.float32, 0), np.full((1, 100_000), 1e-40, np.float32)
    assert trial.run(tpp.reduce_max, x) == x[0, 0]
    tile = device.put(x[:, :5])
    assert not device.get(tpp.dispatch(lambda x, s: tpp.zero(x + s), tile, float)(tile, 2.0)).any()


@pytest.mark.parametrize("widths", [1, (1,), ((1, 2),), ((1,), (2,))], ids=str)
def test_widths_broadcast_as_numpys(widths):
    x = np.ones((2, 3))
    np.testing.assert_array_equal(tpp.dispatch(tpp.pad, x, widths=widths)(x), np.pad(x, widths))


def test_moves(trials):
    for trial in trials:
        x, widths = trial.unusual(), trial.rng.integers(0, 3, (2, 2)).tolist()
        trial.check(tpp.transpose, x.T, x)
        trial.check(tpp.pad, np.pad(x, widths), x, widths=widths)
        small = trial.unusual(*trial.broadcast_shape())
        trial.check(tpp.replicate, np.broadcast_to(small, x.shape), small, shape=x.shape)
        for axis, dtype in ((0, np.int32), (1, np.int64)):
            indices = trial.rng.integers(0, x.shape[axis], trial.extent(), dtype)
            trial.check(tpp.gather, x.take(indices, axis), x, indices, axis=axis)
            indices = trial.rng.permutation(np.unique(indices))
            values, expected = -x.take(indices, axis), x.copy()
            expected[(slice(None),) * axis + (indices,)] = values
            trial.check(tpp.scatter, expected, values, indices, x, axis=axis)


@pytest.mark.parametrize("dtype", [bool, np.int8, np.uint16, np.float32, np.int64])
def test_transposes_of_every_width(dtype, device):
    trial = Trial(device, dtype, 0)
    for shape in [(4, 4), (5, 3), (70, 131), (1, 9)]:
        trial.check(tpp.transpose, (x := trial.rng.integers(0, 100, shape).astype(dtype)).T, x)


def packed(b):
    pairs_of_rows = np.pad(b, [(0, len(b) % 2), (0, 0)]).reshape(-1, 2, b.shape[1])
    return pairs_of_rows.transpose(0, 2, 1).reshape(-1, 2 * b.shape[1])


def test_conversions(trials):
    for trial in trials:
        x = trial.unusual()
        for dtype in REALS:
            trial.check(tpp.convert, x.astype(dtype), x, dtype=dtype)
        x[0, 0], levels = 0.625, np.int8(trial.rng.integers(-128, 128, trial.shape))
        trial.check(tpp.quantize, np.int8(np.nan_to_num(np.rint(wide(x) / 0.25)).clip(-128, 127)), x, scale=0.25)
        trial.check(tpp.dequantize, levels * np.float32(0.3), levels, scale=0.3)
        trial.check(tpp.vnni_pack, packed(b := x.astype(bfloat16)), b)


def test_every_float32_pattern_rounds_to_bfloat16_as_ml_dtypes_does_and_splits_losslessly(device):
    bits = np.arange(1 << 16, dtype=np.uint32)[:, None] << 16 | np.uint32([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
    trial, x = Trial(device, np.float32, 0), bits.view(np.float32)
    trial.check(tpp.convert, x.astype(bfloat16), x, dtype=bfloat16)
    high, low = (trial.run(lambda x, half: tpp.split(x)[half], x, half=half) for half in (0, 1))
    np.testing.assert_array_equal([high.view(np.uint16), low], [bits >> 16, bits & 0xFFFF])
    np.testing.assert_array_equal(trial.run(tpp.join, high, low).view(np.uint32), bits)


def test_gemm(trials):
    for trial in trials:
        (m, n), k = trial.shape, trial.extent()
        a, b, c = trial.whole(m, k), trial.whole(k, n), trial.whole()
        trial.check(tpp.gemm, (wide(a) @ wide(b) + 0.5 * wide(c)).astype(c.dtype), a, b, c, beta=0.5)
        a, b = a.astype(bfloat16), b.astype(bfloat16)
        trial.check(tpp.gemm, (wide(a) @ wide(b)).astype(bfloat16), a, packed(b), vnni=True)


@pytest.mark.parametrize("size", [370, 720])
def test_gemm_on_large_tiles(size, device):
    trial = Trial(device, np.float64, 0)
    a, b = trial.whole(size, 3), trial.whole(3, size + 1)
    trial.check(lambda a, b: tpp.relu(tpp.gemm(a, b)), np.maximum(a @ b, 0), a, b)


@pytest.mark.parametrize("columns", [1, 2, 3, 5, 9, 17, 33])
def test_a_narrow_result_of_gemm_ends_where_its_row_does(columns, device):
    trial = Trial(device, bfloat16, 0)
    a, b = trial.whole(2, 3), trial.whole(3, columns)
    trial.check(tpp.gemm, (product := wide(a) @ wide(b)).astype(bfloat16), a, b)
    trial.check(lambda a, b: tpp.quantize(tpp.gemm(a, b), 1), np.int8(product), a, b)


def batch_of(trial, stack, form):
    slack = int(trial.rng.choice([0, 2]))
    batch = tpp.Batch(tpp.Tile(stack.shape[1:], stack.dtype, stack.shape[2] + slack), form)
    if form == "stride":
        return batch, trial.device.put(stack, slack)
    if form == "address":
        return batch, [trial.device.put(x, slack) for x in stack]
    flat = np.pad(stack[::-1], [(0, 0), (0, 0), (0, slack)]).ravel()
    starts = np.arange(len(stack))[::-1] * stack.shape[1] * batch.tile.leading
    return batch, (trial.device.put(flat[: flat.size - slack]), starts)


@pytest.mark.parametrize("form", ["stride", "offset", "address"])
def test_batch_reduce_gemm_with_beta_bias_and_activation(form, trials):
    def layer(a, b, c, beta, bias):
        return tpp.leaky_relu(tpp.brgemm(a, b, c, beta) + bias, alpha=0.5)

    for trial, beta in zip(trials, itertools.cycle([1, 2, 0, 0.5])):
        (m, n), k, count = trial.shape, trial.extent(), trial.extent(5)
        a, b, c, bias = trial.whole(count, m, k), trial.whole(count, k, n), trial.whole(), trial.whole(n)
        linear = (wide(a) @ wide(b)).sum(0) + beta * wide(c) + wide(bias)
        batches, given = zip(*(batch_of(trial, each, form) for each in (a, b)), strict=True)
        c, bias = trial.device.put(c if beta else c * np.nan, 1), trial.device.put(bias)
        kernel = tpp.dispatch(layer, *batches, c, float, bias, out=c)
        kernel(*given, c, beta, bias, out=c)
        assert kernel.temporaries == 0 and trial.device.margins_are_intact(c)
        np.testing.assert_array_equal(trial.device.get(c), np.where(linear > 0, linear, linear / 2).astype(c.dtype))


def test_bfloat16_products_accumulate_in_float32(device):
    ones = np.ones((1, 1001), bfloat16)
    tiles = device.put(ones), device.put(ones.T)
    assert device.get(tpp.dispatch(tpp.gemm, *tiles, out=tpp.Tile((1, 1)))(*tiles)).item() == 1001


def test_an_empty_batch_sums_to_zero():
    batch = tpp.Batch(tpp.Tile((2, 2)))
    none = np.empty((0, 2, 2), np.float32)
    np.testing.assert_array_equal(tpp.dispatch(tpp.brgemm, batch, batch)(none, none), np.zeros((2, 2)))
