"""Random groups, charges and programs match dense NumPy, and the algebra under them matches brute force."""

import contextlib
import itertools

import numpy as np
import pytest
from places import Place, slow_unless
from symmetry_cases import RandomProgram, check_program, in_miniature

import daskmap as dm
from daskmap.kernels import threads
from daskmap.kernels.symmetry import copies, panels, products
from daskmap.ops.symmetry import steps
from daskmap.program.symmetry.laws import Law, common_laws, reduce_laws

SIZES = {"as they are": contextlib.nullcontext, "in miniature": in_miniature}


@pytest.mark.parametrize("sizes", SIZES)
@pytest.mark.parametrize("batch", slow_unless(range(10), [0]))
def test_random_programs_match_numpy(batch, sizes):
    with SIZES[sizes]():
        for seed in range(20 * batch, 20 * batch + 20):
            check_program(Place(), RandomProgram(seed))


@pytest.mark.parametrize("seed", slow_unless(range(1000, 1012), [1000]))
def test_random_programs_match_numpy_when_spread(place, seed):
    with in_miniature():
        program = RandomProgram(seed)
        has_something_to_cut = any(twin.array.size > 1 for twin in program.twins)
        check_program(place, program, spreads=has_something_to_cut)


@pytest.mark.parametrize("seed", slow_unless(range(2000, 2020), [2000]))
def test_random_programs_keep_to_tight_budgets(seed):
    place = Place(machine=dm.Machine(2, 2))
    with in_miniature():
        program = RandomProgram(seed, length=3, longest=12)
        budget = check_program(place, program).peak_bytes * 2 // 3
        try:
            plan = check_program(place, program, memory=budget)
        except dm.DoesNotFit as refusal:
            budget = int(str(refusal).rpartition("memory=")[2].rstrip("."))
            plan = check_program(place, program, memory=budget)
    assert plan.peak_bytes <= budget


def test_numpy_can_do_the_work_of_the_generated_kernels(monkeypatch):
    monkeypatch.setattr(copies, "can_generate", lambda: False)
    for seed in range(3000, 3006):
        check_program(Place(), RandomProgram(seed))


@pytest.mark.parametrize("count", [2, 3])
def test_threads_share_out_the_stages_of_a_product(count, monkeypatch, spy):
    monkeypatch.setattr(threads, "_MIN_ELEMENTS_PER_THREAD", 1)
    monkeypatch.setattr(panels, "_MOST_ELEMENTS", 64)
    monkeypatch.setattr(products, "CACHED_ELEMENTS", 64)
    shared = spy(products, "share_out")
    charges = np.arange(60) % 2
    arrays = np.random.default_rng(0).integers(9, size=(2, 60, 60)) * (charges[:, None] == charges) * 1.0
    with threads.limit_threads(count):
        a, b = (dm.asarray(array, symmetry=dm.Symmetry([charges, charges], [1, -1])) for array in arrays)
        np.testing.assert_array_equal((a @ b).compute(), arrays[0] @ arrays[1])
    assert sum(len(runners) == count <= len(stages) for runners, stages in shared) > 1  # There are several waves.


@pytest.mark.parametrize("count", [1, 2, 8])
@pytest.mark.parametrize("is_huge", [False, True])
def test_the_buffers_of_all_threads_keep_within_the_plans_peak(is_huge, count, monkeypatch, spy):
    extent = 44 + 4 * is_huge  # Tables are cached by their structure, so each case has its own.
    if is_huge:
        monkeypatch.setattr(products, "HUGE_ELEMENTS", 1)
        monkeypatch.setattr(steps, "HUGE_ELEMENTS", 1)
    monkeypatch.setattr(products, "CACHED_ELEMENTS", 1 << 12)  # Small cells share a stage up to this size.
    buffers = spy(products, "aligned_empty")
    symmetry = dm.Symmetry([np.arange(extent) % 4] * 4, modulus=4)
    x = dm.zeros((extent,) * 4, symmetry=symmetry).persist()
    product = dm.einsum("abcd,cdef->abef", x, x)
    plan = dm.plan(product)
    with threads.limit_threads(count):
        plan.run()
    assert 0 < sum(8 * size for (size,), *_ in buffers) <= plan.peak_bytes - x.nbytes - product.nbytes


@pytest.mark.parametrize("adds", [False, True])
@pytest.mark.parametrize("dtype", ["i1", "i8", "f4", "f8", "c16"])
def test_lines_of_any_length_are_copied_once_and_touch_nothing_else(dtype, adds):
    lengths = np.arange(1, 140)
    starts = 150 * np.arange(len(lengths))
    source, target = np.random.default_rng(0).integers(1, 9, (2, 150 * len(lengths))).astype(dtype)
    is_copied = (np.arange(150) < lengths[:, None]).ravel()
    expected = np.where(is_copied, -2 * source + adds * target, target)
    lines = copies.Strided(starts, np.ones((len(lengths), 1), int))
    copies.BlockCopies(lengths[:, None], lines, lines, np.full(len(lengths), -1), gpu=False)(source, target, 2, adds)
    np.testing.assert_array_equal(target, expected)


def random_laws(rng, counts, modulus):
    def law():
        return Law(
            modulus, tuple(tuple(rng.integers(-3, 4, count).tolist()) for count in counts), int(rng.integers(-2, 3))
        )

    return tuple(law() for _ in range(rng.integers(1, 4)))


def blocks_of(laws, counts):
    def keeps(law, bands):
        excess = sum(own[band] for own, band in zip(law.charges, bands, strict=True)) - law.total
        return (excess % law.modulus if law.modulus else excess) == 0

    return {bands for bands in itertools.product(*map(range, counts)) if all(keeps(law, bands) for law in laws)}


@pytest.mark.parametrize("modulus", [0, 2, 3, 4, 6, 12])
def test_what_follows_from_laws_holds(modulus):
    rng = np.random.default_rng(modulus)
    counts = (3, 2, 4)
    for _ in range(40):
        first, second = random_laws(rng, counts, modulus), random_laws(rng, counts, modulus)
        blocks = blocks_of(first, counts)
        assert blocks_of(reduce_laws(first), counts) == blocks
        assert reduce_laws(first[::-1]) == reduce_laws(first)
        assert blocks_of(reduce_laws(first, 1), counts[:2]) >= {bands[:2] for bands in blocks}
        assert blocks_of(common_laws(first, second), counts) >= blocks | blocks_of(second, counts)
        assert common_laws(reduce_laws(first), reduce_laws(first + second)) == reduce_laws(first)
