"""Programs whose intermediates need never exist, and chains that are forced on a program whatever they cost."""

import contextlib
import itertools
from unittest import mock

import numpy as np
from arrays import sample
from hypothesis import strategies as st

import daskmap as dm
from daskmap.compiler.compile import plan_cache
from daskmap.mapping.slicing import weigh
from daskmap.transforms.slicing.chain import Chain, InnerStep, SlicedIndex
from daskmap.transforms.slicing.dataflow import Dataflow
from daskmap.transforms.slicing.rewrite import can_slice

DTYPES = st.sampled_from(["float64"] * 4 + ["float32", "complex128", "int64", "int8", "bool"])
LARGEST = 20_000


def squared_gram(xp, a):
    return [((a @ a.T) ** 2).sum()]


def fitted_mp2(xp, factors, gaps):
    g = xp.einsum("Lia,Ljb->iajb", factors, factors)
    return [(g * (2 * g - g.transpose(0, 3, 2, 1)) / (gaps[:, :, None, None] + gaps)).sum()]


def fitted_ladder(xp, factors, amplitudes):
    return [xp.einsum("Lac,Lbd,ijcd->ijab", factors, factors, amplitudes, optimize=["einsum_path", (0, 1), (0, 1)])]


def triples(xp, ovvv, ovoo, ovov, t1, t2, gaps):
    """The closed-shell (T) energy, as Rendell, Lee and Komornicki write it. No loop runs over the occupied orbitals."""
    w = xp.einsum("iabd,kjcd->ijkabc", ovvv, t2) - xp.einsum("iajl,lkbc->ijkabc", ovoo, t2)
    w = sum(w.transpose(*order, *(3 + axis for axis in order)) for order in itertools.permutations(range(3)))
    singles = ("iajb,kc->ijkabc", "iakc,jb->ijkabc", "jbkc,ia->ijkabc")
    v = w + sum(xp.einsum(subscripts, ovov, t1) for subscripts in singles)
    denominators = gaps[:, None, None, :, None, None] + gaps[:, None, None, :, None] + gaps[:, None, None, :]
    cyclic = 4 * w + w.transpose(0, 1, 2, 4, 5, 3) + w.transpose(0, 1, 2, 5, 3, 4)
    return [(cyclic * (v - v.transpose(0, 1, 2, 5, 4, 3)) / denominators).sum() / 3]


def triples_shapes(o, v):
    return [(o, v, v, v), (o, v, o, o), (o, v, o, v), (o, v), (o, o, v, v), (o, v)]


def attention(xp, q, k, v):
    scores = q @ k.mT / 4
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return [weights / weights.sum(axis=-1, keepdims=True) @ v]


def gaussian_times_vector(xp, x, v):
    norms = (x * x).sum(axis=1)
    return [np.exp(-0.1 * (norms[:, None] + norms - 2 * (x @ x.T))) @ v]


def both_marginals(xp, a, b):
    kernel = np.exp(a @ b.T)
    return [kernel.sum(axis=0), kernel.sum(axis=1), kernel.max()]


def variance_of_a_product(xp, a, b):
    return [(a @ b.T).var()]


def product_and_its_transpose(xp, a, b):
    g = a @ b.T
    return [(g * g.T).sum(axis=0)]


CASES = {
    squared_gram: ([(400, 5)], 400**2),
    fitted_mp2: ([(6, 24, 20), (24, 20)], 480**2),
    fitted_ladder: ([(3, 24, 24), (2, 2, 24, 24)], 24**4),
    triples: (triples_shapes(10, 12), 120**3),
    attention: ([(2, 400, 3)] * 3, 2 * 400**2),
    gaussian_times_vector: ([(450, 3), (450,)], 450**2),
    both_marginals: ([(400, 3), (410, 3)], 400 * 410),
    variance_of_a_product: ([(400, 3), (410, 3)], 400 * 410),
    product_and_its_transpose: ([(400, 3), (400, 3)], 400**2),
}
"""For each program, the shapes of its inputs and the size of its largest intermediate."""


def build(function, to_device=np.asarray):
    """Return a case's results as Tensors and as arrays, and the bytes of its largest intermediate."""
    shapes, size = CASES[function]
    arrays = [0.5 + np.random.default_rng(seed).random(shape) / 2 for seed, shape in enumerate(shapes)]
    return function(dm, *(dm.asarray(to_device(each)) for each in arrays)), function(np, *arrays), 8 * size


@st.composite
def symmetric_programs(draw):
    """Sums of formulas of a tensor's product with itself, and of other products, which a chain can mirror."""
    side, depth = draw(st.sampled_from([9, 6, 13])), draw(st.sampled_from([3, 9]))
    pool = []
    for is_symmetric in draw(st.permutations([True, *draw(st.lists(st.booleans(), max_size=2))])):
        t, a = _new(draw, (side, depth), "float64")
        u, b = (t, a) if is_symmetric else _new(draw, (side, depth), "float64")
        pool.append((t @ u.T, a @ b.T))
        if draw(st.booleans()):
            pool.append((abs(pool[-1][0]), abs(pool[-1][1])))
    t, a = pool[0]
    for u, b in pool[1:] or pool:
        t, a = draw(st.sampled_from([(t * u, a * b), (t - 2 * u, a - 2 * b)]))
    v, c = _new(draw, (side,), "float64")
    results = [
        (t.sum(), a.sum()),
        (t.sum(0), a.sum(0)),
        (t @ v, a @ c),
        ((pool[-1][0] * v).sum(1), (pool[-1][1] * c).sum(1)),
    ]
    chosen = draw(st.lists(st.sampled_from(results), min_size=1, max_size=3))
    return [t for t, _ in chosen], [np.asarray(a) for _, a in chosen]


@st.composite
def sums_of_products(draw, side=5):
    """Long sums whose terms are products of earlier sums, so that many blocks are needed at once."""
    pool = [_new(draw, (side, side), "int64") for _ in range(3)]
    pool = [(t.astype(float), a.astype(float)) for t, a in pool]

    def pick():
        t, a = draw(st.sampled_from(pool[::-1]))
        return (t.T, a.T) if draw(st.booleans()) else (t, a)

    for _ in range(draw(st.integers(2, 4))):
        t, a = pick()
        for _ in range(draw(st.integers(1, 5))):
            (u, b), (v, c) = pick(), pick()
            change = draw(st.sampled_from([np.add, np.subtract, lambda x, y: x + 2 * y, lambda x, y: y.T - x]))
            t, a = change(t, (u % 3) @ v), change(a, (b % 3) @ c)
        pool.append((t, a))
    return [pool[-1][0]], [pool[-1][1]]


def _new(draw, shape, dtype=None):
    array = sample(tuple(shape), dtype or draw(DTYPES), draw(st.integers(0, 3)))
    return dm.asarray(np.asarray(array, order=draw(st.sampled_from("CCF")))), array


def _like(draw, pool, shape):
    """An earlier value that can be transposed to this shape, or else a new input."""
    fits = [(t, a) for t, a in pool if sorted(a.shape) == sorted(shape)]
    if not fits or not draw(st.integers(0, 4)):
        return _new(draw, shape)
    t, a = draw(st.sampled_from(fits[::-1]))
    left = list(draw(st.permutations(range(a.ndim))))
    axes = [left.pop([a.shape[axis] for axis in left].index(extent)) for extent in shape]
    return t.transpose(axes), a.transpose(axes)


def _contract(draw, pool, extents, t, a):
    own = "abcdef"[: a.ndim]
    sizes = dict(zip(own, a.shape, strict=True)) | {"x": draw(extents), "y": draw(extents)}
    other = "".join(draw(st.lists(st.sampled_from(list(sizes)[::-1]), min_size=1, max_size=3, unique=True)))
    u, b = _like(draw, pool, tuple(map(sizes.get, other)))
    output = "".join(draw(st.permutations(sorted({*own, *other})))[: draw(st.sampled_from([2, 3, 1, 4, 0]))])
    return dm.einsum(f"{own},{other}->{output}", t, u), np.einsum(f"{own},{other}->{output}", a, b)


def _weigh(draw, pool, extents, t, a):
    """A formula, times a vector along one of its axes."""
    t, a = _combine(draw, pool, extents, t, a)
    if not np.ndim(a):
        return t, a
    axis = draw(st.integers(0, a.ndim - 1))
    u, b = _new(draw, a.shape[axis : axis + 1], a.dtype)
    return np.tensordot(t, u, (axis, 0)), np.tensordot(a, b, (axis, 0))


def _multiply_by_itself(draw, pool, extents, t, a):
    own = "abcdef"[: a.ndim]
    roles = [draw(st.sampled_from(["free", "summed", "free", "batch"])) for _ in own]
    other = "".join(name.upper() if role == "free" else name for name, role in zip(own, roles, strict=True))
    kept = {
        name
        for pair, role in zip(zip(own, other, strict=True), roles, strict=True)
        if role != "summed"
        for name in pair
    }
    subscripts = f"{own},{other}->{''.join(draw(st.permutations(sorted(kept))))}"
    return (dm.einsum(subscripts, t, t), np.einsum(subscripts, a, a)) if a.size**2 <= 50 * LARGEST else (t, a)


def _combine(draw, pool, extents, t, a):
    u, b = _like(draw, pool, a.shape[draw(st.sampled_from([0, 0, 0, 1])) :])
    functions = [
        np.add,
        np.multiply,
        lambda x, y: 2 * x - y / 2,
        lambda x, y: 1 - (x + 3 * y),
        lambda x, y: x - 1.0 * y,
    ]
    function = draw(st.sampled_from(functions))
    return function(t, u), function(a, b)


def _reduce(draw, pool, extents, t, a):
    axis = tuple(draw(st.sets(st.integers(0, a.ndim - 1), min_size=1))) if a.ndim else None
    method = draw(st.sampled_from(["sum", "sum", "max", "any"]))
    return getattr(t, method)(axis=axis), getattr(a, method)(axis=axis)


def _centre(draw, pool, extents, t, a):
    axis = draw(st.integers(0, a.ndim - 1)) if a.ndim else None
    method = draw(st.sampled_from(["max", "sum"]))
    return tuple(1.0 * x - getattr(x, method)(axis=axis, keepdims=True) for x in (t, a))


@st.composite
def chain_programs(draw, extents=(6, 5, 9, 1), most_steps=7):
    """Contractions, formulas and reductions of whole numbers. Returns the results as Tensors and as arrays."""
    extents = st.sampled_from(extents)
    pool = [_new(draw, draw(st.lists(extents, min_size=1, max_size=3)))]
    for _ in range(draw(st.integers(2, most_steps))):
        t, a = draw(st.sampled_from(pool[-1:] * 3 + pool))
        step = draw(
            st.sampled_from([_contract, _combine, _multiply_by_itself, _contract, _combine, _reduce, _centre, _weigh])
        )
        t, a = step(draw, pool, extents, t, a)
        a = np.asarray(a)
        if a.ndim <= 4 and a.size <= LARGEST and np.abs(a).max() < 1000:
            pool.append((t, a))
    last = [_reduce(draw, pool, extents, *draw(st.sampled_from(pool[::-1]))) for _ in range(draw(st.integers(0, 2)))]
    results = last + pool[-1:] * (not last or draw(st.booleans()))
    return [t for t, _ in results], [np.asarray(a) for _, a in results]


def random_chain(program, random):
    """Return one chain of all the program's steps that can be in one, sliced at random. It may be impossible."""
    numbers = [number for number in range(len(program.steps)) if program.is_plain(number)]
    makers = {tensor: n for n, number in enumerate(numbers) for tensor in program.steps[number].outputs}
    steps = tuple(InnerStep(number, tuple(map(makers.get, program.steps[number].inputs))) for number in numbers)
    outside = {tensor for n, step in enumerate(program.steps) if n not in numbers for tensor in step.inputs}
    needed = outside.union(program.results)
    results = tuple(tensor for tensor, n in makers.items() if needed.intersection(program.steps[numbers[n]].outputs))
    if not results:
        return None
    flow = Dataflow(program, steps, results)
    block = {index: random.randint(1, flow.extents[index]) for index in flow.shares if random.random() < 0.8}
    mirrored = next((position for position in range(len(steps)) if flow.mirrored_pair(position, block)), None)
    if mirrored is not None:
        one, other = flow.mirrored_pair(mirrored, block)
        block[other] = block[one]
        if len(steps) == 1:
            block = {one: block[one], other: block[one]}
    places = {index: (position, own) for position, of in enumerate(flow.indices) for own, index in enumerate(of)}
    return Chain(steps, results, tuple(SlicedIndex(*places[index], n) for index, n in block.items()), mirrored)


@contextlib.contextmanager
def forced_chains(make_chain):
    """Within the block, the mapper takes the chain that this function makes of a program, if that is possible."""

    def only_set(program, request):
        chain = make_chain(program)
        yield (chain,) if chain and can_slice(program, [chain]) else ()

    plan_cache.clear()
    try:
        with mock.patch.object(weigh, "_sets_to_try", only_set):
            yield
    finally:
        plan_cache.clear()


ANY_CHAIN = st.one_of(chain_programs(), symmetric_programs(), sums_of_products())
