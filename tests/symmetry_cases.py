"""Random symmetric tensors and programs on them, with NumPy's answers."""

import contextlib
import itertools
from string import ascii_lowercase
from typing import NamedTuple
from unittest import mock

import numpy as np

import daskmap as dm
from daskmap.kernels.symmetry import panels, products, tiles
from daskmap.ops.symmetry import nodes, steps
from daskmap.program.symmetry import banding


class Twin(NamedTuple):
    """A Tensor, its value by NumPy, and the space along each of its axes."""

    tensor: object
    array: np.ndarray
    spaces: tuple


def allowed(symmetry, shape):
    """Where the charges add up, by brute force."""
    mask = np.ones(shape, bool)
    for factor, (modulus, total) in enumerate(zip(symmetry.modulus, symmetry.total, strict=True)):
        signed = (sign * each[:, factor] for sign, each in zip(symmetry.signs, symmetry.charges, strict=True))
        excess = sum(np.ix_(*signed)) - total
        mask &= (excess % modulus if modulus else excess) == 0
    return mask


def all_permutations(symmetry, rank):
    found = {(tuple(range(rank)), 1)}
    while True:
        products = {(tuple(a[n] for n in b), s * t) for a, s in found for b, t in symmetry.permutations}
        if products <= found:
            return found
        found |= products


def random_array(rng, shape, symmetry, dtype=float):
    """Small whole numbers with this symmetry, so that most programs are exact."""
    array = rng.integers(-3, 4, shape) + (1j * rng.integers(-3, 4, shape) if np.dtype(dtype).kind == "c" else 0)
    mask = allowed(symmetry, shape)
    permutations = all_permutations(symmetry, len(shape))
    array = sum(sign * array.transpose(axes) for axes, sign in permutations)
    for axes, _ in permutations:
        array = array * mask.transpose(axes)
    return array.astype(dtype)


def symmetric_pair(rng, shape, symmetry, dtype=float):
    array = random_array(rng, shape, symmetry, dtype)
    return dm.asarray(array, symmetry=symmetry), array


def assert_holds(symmetry, array):
    """The array really has this symmetry."""
    if symmetry is None:
        return
    rounding = 1e-5 * np.abs(array).max(initial=1)
    assert np.abs(array[~allowed(symmetry, array.shape)]).max(initial=0) <= rounding
    for axes, sign in symmetry.permutations:
        np.testing.assert_allclose(array.transpose(axes), sign * array, rtol=0, atol=rounding)


class RandomProgram:
    """Steps on tensors over a few spaces, each of which has random charges."""

    def __init__(self, seed, length=5, longest=9, wrap=np.asarray):
        self.wrap = wrap
        """It puts an array on the device that the program is for."""
        self.rng = rng = np.random.default_rng(seed)
        self.modulus = rng.choice([0, 2, 2, 3, 4, 6], rng.integers(1, 3)).tolist()
        self.dtype = rng.choice(["f8", "f8", "f8", "c16", "i8"])
        extents = rng.integers(1, longest + 1, rng.integers(1, 4))
        self.charges = [rng.integers(-1, rng.integers(1, 3), (extent, len(self.modulus))) for extent in extents]
        self.twins = [self.declare(self.some_spaces()) for _ in range(2)]
        kinds = [self.contract] * 3 + [self.add_transposed, self.add, self.scale, self.apply, self.divide, self.reduce]
        kinds += [self.index, self.reshape, self.multiply]
        while len(self.twins) < length + 2:
            twin = self.pick(kinds)(self.twins[-1] if rng.random() < 0.6 else self.pick(self.twins))
            if twin and twin.array.size <= 50_000 and np.abs(twin.array).max(initial=0) < 1e9:
                self.twins.append(twin)

    def pick(self, items):
        return items[self.rng.integers(len(items))]

    def some_spaces(self):
        return tuple(self.rng.integers(len(self.charges), size=self.rng.integers(1, 5)).tolist())

    def shape_of(self, spaces):
        return tuple(len(self.charges[space]) for space in spaces)

    def swaps(self, spaces):
        orders = itertools.permutations(range(len(spaces)))
        return [axes for axes in orders if tuple(spaces[axis] for axis in axes) == spaces]

    def declare(self, spaces):
        rng = self.rng
        shape = self.shape_of(spaces)
        if rng.random() < 0.2:
            array = rng.integers(-3, 4, shape).astype(self.dtype)
            return Twin(dm.asarray(self.wrap(array)), array, spaces)
        charges = [self.charges[space] for space in spaces]
        signs = rng.choice([1, -1], len(spaces)) if rng.random() < 0.5 else np.ones(len(spaces), int)
        total = sum(sign * self.pick(each) for sign, each in zip(signs, charges, strict=True))
        laws = (charges, signs, self.modulus, total) if spaces and rng.random() < 0.8 else ()
        swaps = self.swaps(tuple(zip(spaces, signs, strict=True)) if rng.random() < 0.8 else spaces)
        try:
            permutations = [(self.pick(swaps), self.pick([1, -1])) for _ in range(rng.integers(3))]
            symmetry = dm.Symmetry(*laws, permutations=permutations)
        except ValueError:  # The signs contradict each other.
            symmetry = dm.Symmetry(*laws)
        array = random_array(rng, shape, symmetry, self.dtype)
        makers = [
            lambda: dm.asarray(self.wrap(array), symmetry=symmetry),
            lambda: dm.asarray(array, symmetry=symmetry),
            lambda: dm.asarray(dm.asarray(array) * 1, symmetry=symmetry),
            lambda: dm.from_function(array.__getitem__, shape, array.dtype, symmetry=symmetry),
        ]
        return Twin(self.pick(makers)(), array, spaces)

    def both(self, function, *twins, spaces):
        tensor = function(*(each.tensor for each in twins))
        return Twin(tensor, np.asarray(function(*(each.array for each in twins))), tuple(spaces))

    def contract(self, twin):
        rng = self.rng
        count = self.pick([0, 1, 1, 1, 1, 2])
        others = [self.pick([twin, self.pick(self.twins), self.declare(self.some_spaces())]) for _ in range(count)]
        space_of = {}
        terms = []
        for each in [twin, *others]:
            term = ""
            for space in each.spaces:
                known = [
                    name for name in space_of if space_of[name] == space and (name not in term or rng.random() < 0.1)
                ]
                name = self.pick(known) if known and rng.random() < 0.7 else ascii_lowercase[len(space_of)]
                space_of[name] = space
                term += name
            terms.append(term)
        is_single = {name: "".join(terms).count(name) == 1 for name in space_of}
        output = "".join(
            name for name in rng.permutation(list(space_of)) if rng.random() < 0.15 + 0.75 * is_single[name]
        )
        if len(output) > 5 or np.prod(self.shape_of(space_of.values())) > 1e6:
            return None
        subscripts = f"{','.join(terms)}->{output}"
        return self.both(lambda *x: np.einsum(subscripts, *x), twin, *others, spaces=map(space_of.get, output))

    def add_transposed(self, twin):
        axes = self.pick(self.swaps(twin.spaces))
        function = self.pick([np.add, np.subtract])
        return self.both(lambda x: function(x, x.transpose(axes)), twin, spaces=twin.spaces)

    def add(self, twin):
        other = self.pick([each for each in self.twins if each.spaces == twin.spaces] + [self.declare(twin.spaces)])
        function = self.pick([np.add, np.subtract, np.add, np.maximum if self.dtype != "c16" else np.add])
        return self.both(function, twin, other, spaces=twin.spaces)

    def multiply(self, twin):
        other = self.pick([twin, self.declare(twin.spaces[self.rng.integers(len(twin.spaces) + 1) :])])
        return self.both(self.pick([np.multiply, np.multiply, np.add]), twin, other, spaces=twin.spaces)

    def scale(self, twin):
        functions = [lambda x: 2 * x, lambda x: x / 4, lambda x: -x, lambda x: 0 + x, lambda x: x * x.sum()]
        return self.both(self.pick(functions), twin, spaces=twin.spaces)

    def apply(self, twin):
        functions = [np.conj, abs, np.square, lambda x: x + 1, lambda x: np.where(x == 0, 3, x), np.real]
        return self.both(self.pick(functions), twin, spaces=twin.spaces)

    def divide(self, twin):
        levels = {space: self.rng.integers(1, 4, len(self.charges[space])).astype(float) for space in twin.spaces}

        def divide(x):
            wrap = np.asarray if isinstance(x, np.ndarray) else dm.asarray
            ends = range(len(twin.spaces) - 1, -1, -1)
            return x / 2.0 ** sum(
                wrap(levels[space])[(..., *[None] * n)] for space, n in zip(twin.spaces, ends, strict=True)
            )

        return self.both(divide, twin, spaces=twin.spaces)

    def reduce(self, twin):
        if self.rng.random() < 0.4 and twin.array.dtype.kind != "c":
            method = self.pick(["max", "min", "any", "all"])
            return self.both(lambda x: 1 * getattr(x, method)(), twin, spaces=())
        axes = tuple(axis for axis in range(len(twin.spaces)) if self.rng.random() < 0.5)
        return self.both(lambda x: x.sum(axes), twin, spaces=np.delete(twin.spaces, axes).tolist())

    def index(self, twin):
        if not twin.spaces:
            return None
        space = self.pick(twin.spaces)
        extent = len(self.charges[space])
        entry = self.pick(
            [slice(extent // 2, None), slice(None, None, -2), self.rng.integers(extent, size=3), extent // 2]
        )
        axes = [axis for axis, each in enumerate(twin.spaces) if each == space]
        axes = axes if isinstance(entry, slice) and self.rng.random() < 0.7 else [self.pick(axes)]
        key = tuple(entry if axis in axes else slice(None) for axis in range(len(twin.spaces)))
        if isinstance(entry, int):
            return self.both(lambda x: x[key], twin, spaces=np.delete(twin.spaces, axes).tolist())
        self.charges.append(self.charges[space][entry])
        spaces = (len(self.charges) - 1 if axis in axes else each for axis, each in enumerate(twin.spaces))
        return self.both(lambda x: x[key], twin, spaces=spaces)

    def reshape(self, twin):
        """Merge some axes, and split them again."""
        order = self.rng.permutation(len(twin.spaces)).tolist()
        spaces = [twin.spaces[axis] for axis in order]
        shape = self.shape_of(spaces)
        rows = int(np.prod(shape[: self.rng.integers(len(shape) + 1)]))
        return self.both(lambda x: (2 * x.transpose(order).reshape(rows, -1)).reshape(shape), twin, spaces=spaces)


@contextlib.contextmanager
def in_miniature():
    """Tiny tensors get the phases, padding, panels and windows that otherwise only large ones have."""
    settings = [
        (banding, {"_MOST_SLOTS": 3, "_SLOTS_PER_ROOT": 0, "_MOST_PADDING": 0.5, "_SHORTEST_BAND": 2}),
        (panels, {"CACHED_ELEMENTS": 16, "_MOST_ELEMENTS": 32}),
        (products, {"CACHED_ELEMENTS": 16}),
        (steps, {"_LEAST_REACHED_ELEMENTS": 1, "_MOST_REACHED_FRACTION": 1}),
        (tiles, {"_MOST_COPIED_ELEMENTS": 64}),
        (nodes, {"_LARGE_ELEMENTS": 1}),
    ]
    with contextlib.ExitStack() as stack:
        for module, values in settings:
            stack.enter_context(mock.patch.multiple(module, **values))
        stack.callback(banding.uncharged_banding.cache_clear)
        banding.uncharged_banding.cache_clear()
        yield


def check_program(place, program, spreads=False, **options):
    """Every inferred symmetry holds, and the last results are NumPy's. Returns the plan."""
    for twin in program.twins:
        assert_holds(twin.tensor.symmetry, twin.array)
    last = program.twins[-3:]
    plan, run = place.run([twin.tensor for twin in last], spreads=spreads, **options)
    for twin, result in zip(last, run.results, strict=True):
        assert (result.shape, result.dtype, twin.tensor.dtype) == (twin.array.shape, *[twin.array.dtype] * 2)
        np.testing.assert_allclose(result, twin.array, rtol=1e-9, atol=1e-9)
    return plan
