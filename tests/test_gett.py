"""The generated contraction kernel is `numpy.einsum`, at any strides and sizes."""

import math
import random

import numpy as np
import pytest
from allocations import with_peak
from arrays import sample
from targets import fenced
from threadpoolctl import threadpool_limits

from daskmap.kernels import threads
from daskmap.kernels.contraction import Contract, gett
from daskmap.kernels.contraction.accumulation import Accumulation
from daskmap.kernels.contraction.gett import blocking, packing
from daskmap.kernels.contraction.gett.packing import Contiguity

on_each_cpu = pytest.mark.parametrize(
    "device", ["host", *(pytest.param(name, marks=pytest.mark.slow) for name in ("AVX2", "NEON"))], indirect=True
)


@pytest.fixture(autouse=True)
def fresh_plans(monkeypatch):
    """Plans are not cached, since the tests change the sizes of blocks."""
    monkeypatch.setattr(gett, "_prepare_all", gett._prepare_all.__wrapped__)


def shrink_blocks(patch, rng):
    """Small tensors then have several blocks of each kind."""
    patch.setattr(blocking, "TERM_BYTES", rng.choice([128, 512, 2048]))
    patch.setattr(blocking, "COLUMN_BLOCK_VECTORS", rng.choice([50, 400, 8192]))
    patch.setattr(blocking, "ROW_BLOCK_BYTES", rng.choice([1000, 10_000, 1 << 20]))
    patch.setattr(blocking, "CHUNK_BYTES", rng.choice([100, 2000, 1 << 14]))
    patch.setattr(blocking, "MAX_TABLE", rng.choice([40, 4096]))
    patch.setattr(blocking, "MAX_IN_PLACE_BLOCKS", rng.choice([0, 0, 3]))
    patch.setattr(threads, "_MIN_ELEMENTS_PER_THREAD", 1)


def fenced_empty(shape, dtype):
    """An array that ends at an unreadable page. It is full of NaNs."""
    memory = fenced(math.prod(shape) * dtype.itemsize)
    memory.fill(0xFF)
    return memory.view(dtype).reshape(shape)


def scattered(shape, dtype, rng, ways):
    """Returns memory that ends at an unreadable page, and a function that views this shape in it.

    The axes lie in any order, and each is taken in one of these ways.
    """
    order = rng.sample(range(len(shape)), len(shape))
    takes = {
        "whole": lambda n: (n, slice(None)),
        "sliced": lambda n: (n + 3, slice(3, None)),
        "stepped": lambda n: (2 * n, slice(1, None, 2)),
        "reversed": lambda n: (n, slice(None, None, -1)),
        "broadcast": lambda n: (1, slice(None)),
    }
    taken = [takes[rng.choice(ways)](shape[axis]) for axis in order]
    stored = [extent for extent, _ in taken]
    memory = fenced_empty(stored, dtype)
    memory[...] = sample(stored, dtype, seed=rng.randrange(100))

    def view(array):
        part = array[(*(key for _, key in taken), ...)].transpose(np.argsort(order))
        return part if part.shape == tuple(shape) else np.broadcast_to(part, shape)

    return memory, view


def check_random_contraction(seed, dtype):
    """A role says which of the operands a and b, and the result c, have an index."""
    rng = random.Random(seed)
    roles = ["ab", *rng.choices(["ac", "bc", "ab"] * 3 + ["abc"], k=rng.randint(1, 5))]
    extents = [math.inf]
    while math.prod(extents) > 400_000:
        extents = rng.choices([2, 3, 5, 8, 16, 19, 33, 50, 131], k=len(roles))
    a_labels, b_labels, labels = (tuple(n for n, role in enumerate(roles) if name in role) for name in "abc")
    plain = ["whole"] * 10 + ["sliced", "sliced", "stepped"]
    operands = []
    for own in (a_labels, b_labels):
        memory, view = scattered([extents[n] for n in own], dtype, rng, [*plain, "reversed", "broadcast"])
        operands.append(view(memory))
    a, b = operands
    product = np.einsum(a, a_labels, b, b_labels, labels, optimize=True)

    factor = dtype.type(rng.choice([1, -1, 0.5, 3]))
    overwrites = rng.random() < 0.4
    memory, view = scattered(product.shape, dtype, rng, plain)
    expected = memory.copy()
    view(expected)[...] = factor * product + (0 if overwrites else view(memory))
    if overwrites:
        view(memory)[...] = np.nan
    with pytest.MonkeyPatch.context() as patch, threads.limit_threads(rng.choice([1, 1, 2, 3])):
        shrink_blocks(patch, rng)
        patch.setattr(gett, "aligned_empty", fenced_empty)
        gett.add_into(Accumulation(view(memory), factor, overwrites), labels, a, a_labels, b, b_labels)
        made, made_labels = gett.contract(a, a_labels, b, b_labels, labels)
    np.testing.assert_array_equal(memory, expected, err_msg=f"seed {seed}")
    np.testing.assert_array_equal(np.einsum(made, made_labels, labels), product, err_msg=f"seed {seed}")


@on_each_cpu
@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("seeds", [range(150), pytest.param(range(150, 1500), marks=pytest.mark.slow)], ids=str)
def test_random_contractions_match_numpy(seeds, dtype, device):
    for seed in seeds:
        check_random_contraction(seed, np.dtype(dtype))


def labelled(subscripts, extents, make):
    """The arguments of `gett.contract`."""
    a_term, b_term, output = subscripts.replace("->", ",").split(",")
    a, b = (make([extents[name] for name in term]) for term in (a_term, b_term))
    a_labels, b_labels, labels = (tuple(map(ord, term)) for term in (a_term, b_term, output))
    return a, a_labels, b, b_labels, labels


@on_each_cpu
@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize(
    ("subscripts", "contiguity"),
    [
        ("ikl,lkjm->ijm", Contiguity.LANES),
        ("ikl,jmkl->ijm", Contiguity.TERMS),
        ("ikl,jmlk->ijm", Contiguity.SPACED_TERMS),
        ("ikl,klmj->ijm", Contiguity.STRIPS),
        ("ikl,kljm->jim", Contiguity.LANES),
    ],
)
def test_an_operand_is_packed_by_vectors_wherever_it_is_contiguous(subscripts, contiguity, dtype, device, spy):
    """The extents divide by nothing, so an axis that is split leaves a remainder."""
    extents = {"i": 11, "j": 19, "m": 37, "k": 21, "l": 35}
    a, a_labels, b, b_labels, labels = labelled(subscripts, extents, lambda shape: device.put(sample(shape, dtype)))
    expected = np.einsum(subscripts, a, b, optimize=True)
    total = device.put(np.zeros(expected.shape, dtype))
    packers = spy(packing, "source")
    gett.add_into(Accumulation(total, total.dtype.type(1), overwrites=False), labels, a, a_labels, b, b_labels)
    np.testing.assert_array_equal(total, expected)
    (*_, _of_a), (*_, of_b), *_ = packers
    assert of_b is contiguity


@pytest.mark.parametrize(
    ("subscripts", "extents"),
    [
        ("kil,ljk->ij", {"i": 301, "j": 97, "k": 23, "l": 37}),
        ("ik,kj->ij", {"i": 130, "j": 1501, "k": 301}),
        ("bik,kbj->bij", {"b": 6, "i": 99, "j": 77, "k": 601}),
    ],
)
def test_results_repeat_bit_for_bit_whatever_the_threads(subscripts, extents, spy):
    arguments = labelled(subscripts, extents, np.random.default_rng(0).standard_normal)
    shares = spy(gett._PreparedProduct, "_run_share")
    results = []
    counts = []
    for count in (1, 2, 3):
        shares.clear()
        with threads.limit_threads(count):
            results.append(gett.contract(*arguments)[0].tobytes())
        counts.append(len(shares))
    assert len(set(results)) == 1
    assert counts[0] < counts[1] < counts[2]


def test_large_tiles_are_contracted_without_copies_of_them():
    a, b = sample((40, 41, 42, 43)), sample((42, 39, 40, 11))
    kernel = Contract(((4, 0, 5, 1), (5, 2, 4, 3)), (0, 1, 2, 3), a.dtype)
    box = tuple(map(range, (41, 43, 39, 11, 40, 42)))
    with threadpool_limits(1):
        kernel(box, a, b)  # This compiles.
        result, peak = with_peak(lambda: kernel(box, a, b))
    assert peak < result.nbytes + (5 << 19)
    np.testing.assert_array_equal(result, np.einsum("eafb,fced->abcd", a, b, optimize=True))


def test_tiles_whose_elements_are_not_aligned_are_contracted_too():
    records = np.zeros((900, 700), [("flag", "u1"), ("value", "f8")])
    a = records["value"]
    a[...] = sample(a.shape)
    b = sample((700, 20))
    result = Contract(((0, 2), (2, 1)), (0, 1), a.dtype)((range(900), range(20), range(700)), a, b)
    np.testing.assert_array_equal(result, a @ b)
