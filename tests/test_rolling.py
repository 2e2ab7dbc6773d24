"""Long sums that a Python loop has built, which run as loops."""

import itertools
import random
from unittest import mock

import numpy as np
import pytest
from arrays import sample
from chain_programs import triples, triples_shapes
from hypothesis import strategies as st
from places import Place
from plans import labels_of
from programs import for_any, machines

import daskmap as dm

rolls_short_programs = mock.patch("daskmap.compiler.rolling._LONG_PROGRAM", 0)


def looped_triples(xp, ovvv, ovoo, ovov, t1, t2, gaps):
    """The (T) energy, by the usual loop over i ≥ j ≥ k."""

    def connected(i, j, k):
        return xp.einsum("abd,cd->abc", ovvv[i], t2[k, j]) - xp.einsum("al,lbc->abc", ovoo[i, :, j], t2[:, k])

    energy = 0.0
    for ijk in itertools.combinations_with_replacement(range(len(t1)), 3):
        i, j, k = ijk
        orders = itertools.permutations(range(3))
        w = sum(connected(*(ijk[n] for n in order)).transpose(np.argsort(order)) for order in orders)
        v = (
            w
            + ovov[i, :, j, :, None] * t1[k]
            + ovov[i, :, None, k] * t1[j, :, None]
            + ovov[j, :, k] * t1[i, :, None, None]
        )
        cyclic = 4 * w + w.transpose(1, 2, 0) + w.transpose(2, 0, 1)
        swapped = w.transpose(2, 1, 0) + w.transpose(0, 2, 1) + w.transpose(1, 0, 2)
        denominators = gaps[i, :, None, None] + gaps[j, :, None] + gaps[k]
        orderings = len(set(itertools.permutations(ijk)))
        energy += orderings / 3 * ((cyclic - 2 * swapped) * v / denominators).sum()
    return energy


def triples_inputs(occupied, virtual):
    shapes = triples_shapes(occupied, virtual)
    ovvv, ovoo, ovov, t1, t2, gaps = (1 + np.random.default_rng(n).random(shape) for n, shape in enumerate(shapes))
    return ovvv, ovoo, ovov + ovov.transpose(2, 3, 0, 1), t1, t2, gaps[:, :1] + gaps[0]


@pytest.mark.slow
def test_a_loop_over_triples_past_the_limit_of_operations_runs_on_workers(cluster):
    arrays = triples_inputs(12, 14)
    budget = 8 * (12 * 14) ** 3 // 64
    plan, run = cluster.run([looped_triples(dm, *map(dm.asarray, arrays))], memory=budget, effort=0.2)
    assert len(labels_of(plan)) < 150
    np.testing.assert_allclose(run.results, triples(np, *arrays), rtol=1e-10)


def random_sum(xp, arrays, seed):
    """A sum of a few kinds of term, with each of the things that may differ between alike terms."""
    a, b, c = map(xp.asarray, arrays)
    rng = random.Random(seed)
    kinds = [
        lambda i, j: a[i] @ b[:, j],
        lambda i, j: (i - 2.5) * a[i, ::-1] @ b[::-1, j],
        lambda i, j: a[i][j][::-2].sum() * c,
        lambda i, j: np.exp(a[-1 - i, :, :] / (j + 1)).T,
        lambda i, j: (a + b)[i, j : j + 1] * (arrays[2] * i),
        lambda i, j: (a if i % 2 else b)[:, :, j] + c[i, j],
        lambda i, j: xp.einsum("ab,bc,cd->da", a[i], b[j], c),
        lambda i, j: a[i, : j + 1].sum(axis=0),
        lambda i, j: c,
    ]
    chosen = rng.sample(kinds, rng.randint(1, 3))
    total = rng.choice([0, c, c[0]])
    merged = rng.choice([1, c.max()])  # Terms that depend on a merge may change places.
    partial_sums = []
    for _ in range(rng.randint(20, 40)):
        term = merged * rng.choice(chosen)(rng.randrange(4), rng.randrange(4))
        total = rng.choices([total + term, total - term, term + total], [8, 1, 1])[0]
        partial_sums.append(total)
    return [total * 2, rng.choice(partial_sums)][: rng.randint(1, 2)]


@for_any(st.integers(0, 10**6), machines(), quick=4, slow=30)
def test_any_rolled_sum_gives_numpys_values(seed, machine):
    arrays = [sample((4, 4, 4)), sample((4, 4, 4), seed=1), sample((4, 4), seed=2)]
    with rolls_short_programs:
        _, run = Place(machine=machine).run(random_sum(dm, arrays, seed), spreads=False, strategy="greedy")
    for result, wanted in zip(run.results, random_sum(np, arrays, seed), strict=True):
        np.testing.assert_allclose(result, wanted, atol=1e-10 * np.abs(wanted).max())


def squares_of_rows(a, rows):
    return sum(row * (a[row % len(a)] ** 2).sum() for row in range(rows))


@pytest.mark.slow
def test_only_a_long_program_is_rolled():
    a = sample((50, 6))
    assert "loop" not in labels_of(dm.plan(squares_of_rows(dm.asarray(a), 20)))
    plan, run = Place().run([squares_of_rows(dm.asarray(a), 3000)])
    assert len(labels_of(plan)) < 30
    np.testing.assert_allclose(run.results[0], squares_of_rows(a, 3000))


@rolls_short_programs
def test_a_rolled_plan_is_saved_and_jitted():
    a, b = sample((50, 6)), sample((50, 6), seed=1)
    saved = dm.plan(squares_of_rows(dm.asarray(b), 60), into="client").to_json()
    (result,) = dm.Plan.from_json(saved, squares_of_rows(dm.asarray(a), 60)).run().results
    np.testing.assert_allclose(result, squares_of_rows(a, 60))
    jitted = dm.jit(lambda x: squares_of_rows(x, 60))
    assert "loop" in labels_of(jitted.plan(a))
    for each in (a, b):
        np.testing.assert_allclose(jitted(each).compute(), squares_of_rows(each, 60))


def rows_of_a_huge_function():
    x = dm.from_function(np.ones, (12, 10**8), float)
    return sum((x[i] ** 2).sum() for i in range(12))


def few_rows_of_an_array():
    x = dm.asarray(np.zeros((2000, 10)))
    return sum((x[i] ** 2).sum() for i in range(12))


def few_elements_of_a_product():
    x = dm.symbol((200_000, 8))
    kernel = dm.exp(x @ x.T)
    return sum(kernel[i, i + 1] for i in range(12))


def terms_that_share_a_product():
    a, b = dm.symbol((2, 500, 500)), dm.symbol((12, 500))
    squares = [each @ each for each in a]
    return sum(((square @ b[j]) ** 2).sum() for square in squares for j in range(12))


def large_numpy_operands():
    array = np.zeros(10**6 + 12)
    return sum(dm.ones(10**6) @ array[i : i + 10**6] for i in range(12))


@pytest.mark.parametrize(
    "program",
    [
        rows_of_a_huge_function,
        few_rows_of_an_array,
        few_elements_of_a_product,
        terms_that_share_a_product,
        large_numpy_operands,
    ],
)
def test_terms_stay_as_written_if_a_loop_would_do_far_more(program):
    with rolls_short_programs:
        assert "loop" not in labels_of(dm.plan(program(), strategy="greedy"))


@rolls_short_programs
def test_terms_that_cancel_keep_their_order():
    def alternating_sum(a, b):
        total = a[0] - b[0]
        for i in range(1, 20):
            total = total + a[i] - b[i]
        return total

    b = np.full((20, 3), 1e7, "float32")
    a = b + np.arange(60, dtype="float32").reshape(20, 3) % 7
    np.testing.assert_array_equal(alternating_sum(dm.asarray(a), dm.asarray(b)).compute(), alternating_sum(a, b))
