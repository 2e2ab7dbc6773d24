"""Random programs and machines. Each program is built twice over: of Tensors, and of NumPy arrays."""

import math

import numpy as np
from arrays import sample
from hypothesis import strategies as st

import daskmap as dm
from benchmarks.regimes import FREE

EXTENTS = st.sampled_from([0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 5, 6, 6, 7, 7, 8, 9, 12, 13])
DTYPES = st.sampled_from(["bool", "uint8", "int32", "int64", "float64", "float64", "complex128"])
LARGEST = 3000


@st.composite
def machines(draw):
    nodes = draw(st.integers(1, 5))
    sizes = draw(st.integers(1, 4) | st.lists(st.integers(1, 4), min_size=nodes, max_size=nodes))
    overheads = draw(st.sampled_from([{}, FREE]))
    return dm.Machine(nodes, sizes, **overheads)


def _input(draw, shape, dtype=None):
    array = sample(tuple(shape), dtype or draw(DTYPES), draw(st.integers(0, 3)))
    if draw(st.booleans()):
        return dm.asarray(np.asarray(array, order=draw(st.sampled_from("CF")))), array
    return dm.from_function(array.__getitem__, array.shape, array.dtype), array


def _partner(draw, pool, shape):
    """An earlier value of this shape, perhaps transposed, or else a new input."""
    fits = [(t, a) for t, a in pool if a.shape == shape] + [(t.T, a.T) for t, a in pool if a.T.shape == shape]
    return draw(st.sampled_from(fits)) if fits and draw(st.integers(0, 3)) else _input(draw, shape)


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


STEPS = [_contract] * 4 + [_map] * 2 + [_reduce, _index, _reshape, _roll, _transpose, _apply]


@st.composite
def programs(draw, most_steps=7):
    """The results, as a list of Tensors and a list of arrays."""
    pool = [_input(draw, draw(st.lists(EXTENTS, min_size=1, max_size=3)))]
    for _ in range(draw(st.integers(1, most_steps))):
        t, a = draw(st.sampled_from(pool[::-1]))
        t, a = draw(st.sampled_from(STEPS))(draw, pool, t, a)
        a = np.asarray(a)
        # Floats stay exact, so that comparing them cannot depend on the order of a sum.
        if a.ndim <= 5 and math.prod(max(n, 1) for n in a.shape) <= LARGEST and np.abs(a).max(initial=0) < 1e6:
            pool.append((t, a))
    results = [pool[-1], *draw(st.lists(st.sampled_from(pool), max_size=2))]
    return [t for t, _ in results], [a for _, a in results]
