"""Random programs and machines. Each program is built twice over: of Tensors, and of NumPy arrays."""

import math

import numpy as np
import pytest
from arrays import sample
from hypothesis import given, settings
from hypothesis import strategies as st
from sparse_cases import scattered
from stencil_answers import by_numpy

import daskmap as dm
from benchmarks.regimes import FREE

# Hypothesis favours the first of each list, so that is a value which spreads over several devices.
EXTENTS = st.sampled_from([6, 5, 4, 7, 3, 2, 8, 9, 12, 13, 6, 5, 4, 7, 3, 2, 1, 1, 0])
DTYPES = st.sampled_from(["float64", "float32", "bool", "uint8", "int32", "int64", "float64", "complex128"])
NODES = st.sampled_from([2, 3, 1, 4, 5])
DEVICES = st.sampled_from([2, 3, 1, 4])
LARGEST = 3000


def for_any(*strategies, quick, slow):
    """Run a property on `quick` examples in `make test`, and on `slow` of them in `make test-slow`."""

    def decorate(holds):
        @pytest.mark.hypothesis
        @pytest.mark.timeout(900)
        @pytest.mark.parametrize("examples", [quick, pytest.param(slow, marks=pytest.mark.slow)])
        def test(examples):
            settings(max_examples=examples)(given(*strategies)(holds))()

        return test

    return decorate


@st.composite
def machines(draw):
    nodes = draw(NODES)
    sizes = draw(DEVICES | st.lists(DEVICES, min_size=nodes, max_size=nodes))
    overheads = draw(st.sampled_from([{}, FREE]))
    return dm.Machine(nodes, sizes, **overheads)


def _input(draw, shape, dtype=None, make_tensor=None):
    array = sample(tuple(shape), dtype or draw(DTYPES), draw(st.integers(0, 3)))
    if make_tensor:
        return make_tensor(array), array
    if draw(st.booleans()):
        return dm.asarray(np.asarray(array, order=draw(st.sampled_from("CF")))), array
    return dm.from_function(array.__getitem__, array.shape, array.dtype), array


class _Pool(list):
    """The values so far, each as a Tensor and an array."""

    make_tensor = None
    """If set, it turns the array of each new input into its Tensor."""


def _partner(draw, pool, shape):
    """An earlier value of this shape, perhaps transposed, or else a new input."""
    fits = [(t, a) for t, a in pool if a.shape == shape] + [(t.T, a.T) for t, a in pool if a.T.shape == shape]
    return (
        draw(st.sampled_from(fits))
        if fits and draw(st.integers(0, 3))
        else _input(draw, shape, make_tensor=pool.make_tensor)
    )


def _contract(draw, pool, t, a):
    extents = dict(zip("abcdefgh", a.shape, strict=False)) | {"x": draw(EXTENTS), "y": draw(EXTENTS)}
    own = "abcdefgh"[: a.ndim]
    names = st.lists(st.sampled_from(list(extents)), max_size=3)
    terms = [own, *("".join(draw(names)) for _ in range(draw(st.integers(0, 2))))]
    present = sorted(set("".join(terms)))
    output = "".join(draw(st.permutations(present))[: draw(st.integers(0, 3))])
    pairs = [(t, a)] + [_partner(draw, pool, tuple(extents[name] for name in term)) for term in terms[1:]]
    subscripts = f"{','.join(terms)}->{output}"
    return dm.einsum(subscripts, *(p[0] for p in pairs)), np.einsum(subscripts, *(p[1] for p in pairs))


def _map(draw, pool, t, a):
    shape = tuple(draw(st.sampled_from([n, n, n, 1])) for n in a.shape[draw(st.integers(0, a.ndim)) :])
    u, b = (2, 2) if draw(st.integers(0, 4)) == 0 else _partner(draw, pool, shape)
    function = draw(st.sampled_from([np.add, np.multiply, np.equal]))
    return function(t, u), function(a, b)


def _reduce(draw, pool, t, a):
    axis = tuple(draw(st.sets(st.integers(0, a.ndim - 1)))) if a.ndim else None
    method = draw(st.sampled_from(["sum", "any"] + ["max", "min"] * bool(a.size)))
    keepdims = draw(st.booleans())
    return getattr(t, method)(axis=axis, keepdims=keepdims), getattr(a, method)(axis=axis, keepdims=keepdims)


def _index(draw, pool, t, a):
    key = [draw(st.slices(n) | st.just(slice(None)) | (st.integers(-n, n - 1) if n else st.nothing())) for n in a.shape]
    if draw(st.booleans()):
        key.insert(draw(st.integers(0, len(key))), None)
    return t[tuple(key)], a[tuple(key)]


def _reshape(draw, pool, t, a):
    shape, left = [], a.size
    for _ in range(draw(st.integers(0, 3))):
        shape.append(draw(st.sampled_from([n for n in range(1, max(left, 2) + 1) if left % n == 0])))
        left //= shape[-1]
    return t.reshape(*shape, left), a.reshape(*shape, left)


def _roll(draw, pool, t, a):
    has_axes = a.ndim and draw(st.integers(0, 3))
    axis = tuple(draw(st.lists(st.integers(0, a.ndim - 1), min_size=1, max_size=3))) if has_axes else None
    shift = draw(st.integers(-9, 9))
    return dm.roll(t, shift, axis), np.roll(a, shift, axis)


def _transpose(draw, pool, t, a):
    axes = draw(st.permutations(range(a.ndim)))
    return t.transpose(axes), a.transpose(axes)


def _apply(draw, pool, t, a):
    def reverse(array):
        return array.ravel()[::-1]

    return dm.apply(reverse, t, shape=a.size, dtype=a.dtype), reverse(a)


def _join(draw, pool, t, a):
    axis = draw(st.integers(0, a.ndim))
    count = draw(st.integers(1, 2))
    if axis == a.ndim:
        function = np.stack
        axis = draw(st.integers(0, a.ndim))
        shapes = [a.shape] * count
    else:
        function = np.concatenate
        shapes = [(*a.shape[:axis], draw(EXTENTS), *a.shape[axis + 1 :]) for _ in range(count)]
    tensors, arrays = zip((t, a), *(_partner(draw, pool, shape) for shape in shapes), strict=True)
    return function(tensors, axis), function(arrays, axis)


def _as_floats(t, a):
    return (t, a) if a.dtype.kind == "f" else (t.real.astype(float), a.real.astype(float))


def _stencil(draw, pool, t, a):
    if not (a.size and 1 <= a.ndim <= 3):
        return t, a
    t, a = _as_floats(t, a)
    offsets = st.tuples(*[st.integers(-2, 2)] * a.ndim)
    added = draw(offsets)
    subtracted = draw(offsets)

    def update(u):
        return 2 * u[added] - u[subtracted]

    steps = draw(st.integers(1, 4))
    boundary = draw(st.sampled_from(["periodic", "fixed", "constant", "reflect"]))
    return dm.stencil(update, t, steps, boundary), by_numpy(update, a, steps, boundary)


def _multiply_by_sparse(draw, pool, t, a):
    if not 1 <= a.ndim <= 2:
        return t, a
    shape = (draw(EXTENTS), a.shape[0], draw(EXTENTS))
    sparse, dense = scattered(shape, draw(st.sampled_from([40, 5, 300, 0])))
    rank = "r" * (a.ndim - 1)
    subscripts = f"ijk,j{rank}->{draw(st.sampled_from(['ik', 'i', 'k']))}{rank}"
    product = dm.einsum(subscripts, sparse, t)
    return getattr(product, "todense", lambda: product)(), np.einsum(subscripts, dense, a)


def _multiply_as_batch(draw, pool, t, a):
    """Cut its rows into matrices of unequal height, and multiply each by a matrix of its own."""
    if not (a.size and a.ndim):
        return t, a
    inner = a.shape[-1]
    rows = a.reshape(-1, inner)
    cuts = sorted(draw(st.lists(st.integers(0, len(rows)), min_size=2, max_size=6)))
    lefts = np.split(rows, cuts)
    rights = [sample((inner, draw(EXTENTS)), seed=number) for number in range(len(lefts))]
    products = dm.gemm_batch(dm.Ragged(t.reshape(-1), [each.shape for each in lefts]), rights)
    return products.data, np.concatenate([(x @ y).ravel() for x, y in zip(lefts, rights, strict=True)])


STEPS = [
    *[_contract] * 4, *[_map, _stencil, _multiply_by_sparse, _multiply_as_batch] * 2, _join, _reduce, _index, _reshape,
    _roll, _transpose, _apply,
]  # fmt: skip


def _stays_exact(array):
    """Floats hold small whole numbers, so that comparing them cannot depend on the order of a sum."""
    limit = 4096 if array.dtype == np.float32 else 1e6
    return np.abs(array).max(initial=0) < limit


@st.composite
def programs(draw, most_steps=7, make_tensor=None, steps=STEPS):
    """The results, as a list of Tensors and a list of arrays."""
    pool = _Pool([_input(draw, draw(st.lists(EXTENTS, min_size=1, max_size=3)), make_tensor=make_tensor)])
    pool.make_tensor = make_tensor
    for _ in range(draw(st.integers(1, most_steps))):
        t, a = draw(st.sampled_from(pool[::-1]))
        t, a = draw(st.sampled_from(steps))(draw, pool, t, a)
        a = np.asarray(a)
        if a.ndim <= 5 and math.prod(max(n, 1) for n in a.shape) <= LARGEST and _stays_exact(a):
            pool.append((t, a))
    results = [pool[-1], *draw(st.lists(st.sampled_from(pool), max_size=2))]
    return [t for t, _ in results], [a for _, a in results]
