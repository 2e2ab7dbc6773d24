"""Kinds of input on which chunked array libraries have been reported to go wrong."""

import dask.array as da
import numpy as np
import pytest
from arrays import seq

import daskmap as dm


def test_inner_sizes_that_differ_are_refused_even_if_one_is_1():
    with pytest.raises(ValueError, match=r"has size 1.* has size 4"):
        dm.matmul(da.from_array(seq(2, 1), chunks=(1, 2)), da.from_array(seq(4, 2), chunks=(1, 2)))


@pytest.mark.parametrize("shape", [(3, 1), (1, 3)])
def test_a_diagonal_must_be_square(shape):
    with pytest.raises(ValueError, match=f"operand 0.* index 'i': its sizes are {shape[0]} and {shape[1]}"):
        dm.einsum("ii->i", seq(*shape))


def test_a_diagonal_on_uneven_chunks(place):
    lazy = da.from_array(seq(4, 4), chunks=((1, 3), (3, 1)))
    for array in (lazy, place.client.persist(lazy)) if place.client else (lazy,):
        place.check(dm.einsum("ii->i", array), np.array([1.0, 6, 11, 16]))


def test_negative_axes(place):
    a, b, axes = seq(3, 2, 4), seq(2, 4, 5), ([-2, -1], [0, 1])
    (result,) = place.check(dm.tensordot(a, b, axes), np.tensordot(a, b, axes)).results
    assert (result.shape, result[0, :2].tolist()) == ((3, 5), [876, 912])


def test_booleans_stay_booleans(place):
    true = np.ones((2, 4), bool)
    products = [dm.matmul(true, true.T), dm.matmul(true[:1], true[:1].T)]
    place.check(products, [np.ones((2, 2), bool), np.ones((1, 1), bool)])


def test_narrow_integers_wrap(place):
    tens = np.full((1, 4), 10, np.uint8)
    place.check(dm.matmul(tens, tens.T), np.array([[144]], np.uint8))


def test_half_precision_sums_in_single(place):
    row, column = np.array([[200, 200, -200, -200]], np.float16), np.full((4, 1), 200, np.float16)
    place.check([dm.matmul(row, column), dm.sum(row * np.float16(300))], [np.zeros((1, 1), np.float16), np.float16(0)])


def test_unknown_chunk_sizes_are_refused():
    x = da.arange(10, chunks=3)
    with pytest.raises(ValueError, match=r"compute_chunk_sizes\(\)"):
        dm.sum(x[x > 4])


@pytest.mark.parametrize("wrap", [lambda x: x, da.from_array])
def test_masked_arrays_are_refused(wrap):
    masked = wrap(np.ma.masked_less(seq(2, 2), 2))
    for use in (dm.asarray, lambda x: dm.matmul(seq(2, 2), x), lambda x: dm.asarray(seq(2, 2)) + x):
        with pytest.raises(TypeError, match=r"filled\(\)"):
            use(masked)


def test_out_is_refused_and_left_alone():
    buffer, x = np.zeros((2, 2)), dm.asarray(seq(2, 2))
    for use in (
        lambda: dm.einsum("ij,jk->ik", seq(2, 4), seq(4, 2), out=buffer),
        lambda: dm.matmul(x, x, out=buffer),
        lambda: np.einsum("ij,jk->ik", x, x, out=buffer),
        lambda: dm.sum(x, axis=(), out=buffer),
    ):
        with pytest.raises(TypeError, match="lazy"):
            use()
    assert not buffer.any()


@pytest.mark.parametrize(("size", "rounds"), [(2, 100), (300, 20)], ids=["sent in the graph", "scattered"])
@pytest.mark.slow
def test_the_same_value_can_be_sent_again_and_again(client, size, rounds):
    for _ in range(rounds):
        product = dm.matmul(np.eye(size), np.eye(size)).compute(client=client, spread=True)
        np.testing.assert_array_equal(product, np.eye(size))
