"""Tensors of float16 and bfloat16."""

import dask.config
import ml_dtypes
import numpy as np
import pytest
import scipy.sparse
from arrays import sample

import daskmap as dm

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
each_half = pytest.mark.parametrize("dtype", [np.dtype(np.float16), BFLOAT16], ids=str)


@each_half
def test_a_program_has_numpys_dtypes_and_values(dtype, place):
    x = sample((12, 10), dtype)

    def program(x):
        moves = [x.T.reshape(-1), np.concatenate([x, x]), np.roll(x, 3, 0)[::-1]]
        return [*moves, np.maximum(x * x - x, 0), x.max(0), x.sum(1), (x + np.float32(1)).min(), x.astype("i2")]

    place.check(program(dm.asarray(x)), program(x))


@each_half
def test_sums_and_products_add_up_in_float32(dtype, place):
    """In their own dtype, sums of ones would stop at 2048 or at 256."""
    x = dm.ones((6, 8192), dtype)
    expected = [np.full(6, 8192, dtype), np.ones((), dtype), np.full((6, 6), 8192, dtype), np.full((6, 6), 8192, "f4")]
    place.check([x.sum(1), x.mean(), x @ x.T, dm.einsum("ik,jk", x, x, dtype="f4")], expected)


@each_half
def test_functions_of_floats_know_them_for_floats(dtype):
    x = np.array([1.25, np.nan, 3.5, -2.0], dtype)
    tensor = dm.asarray(x)
    made = dm.compute(
        np.nansum(tensor), np.nanmax(tensor), np.round(tensor)[2], np.linalg.norm(tensor[3:]), tensor[2:].var()
    )
    assert [float(each) for each in made] == [2.75, 3.5, 4, 2, 7.5625]
    assert {each.dtype for each in made} == {dtype}


def test_a_chain_of_float16_products_does_not_overflow_on_the_way():
    large, small = np.full((4, 4), 300, "f2"), np.full((4, 4), 2.0**-12, "f2")
    made = dm.einsum("ij,jk,kl", large, large, small, optimize=["einsum_path", (0, 1), (0, 1)]).compute()
    np.testing.assert_array_equal(made, np.full((4, 4), 300 * 300 * 16 / 4096, "f2"), strict=True)


@pytest.mark.parametrize("order", [None, 3])
def test_a_float16_norm_does_not_overflow_on_the_way(order):
    x = np.full(16, 300, "f2")
    expected = np.linalg.norm(x.astype("f8"), order).astype("f2")
    np.testing.assert_array_equal(dm.linalg.norm(x, order).compute(), expected, strict=True)


def test_bfloat16_passes_through_scratch_but_is_no_zarr_result(tmp_path):
    x = sample((512, 8), BFLOAT16)
    product = dm.matmul(x, x.T)
    with dask.config.set({"daskmap.scratch": str(tmp_path)}):
        plan = dm.plan(product.max(0), into="client", memory="300 KiB")
        assert "Streamed" in repr(plan)
        np.testing.assert_array_equal(plan.run().results[0], (x @ x.T).max(0).astype(BFLOAT16), strict=True)
    with pytest.raises(TypeError, match="astype"):
        product.to_zarr(tmp_path / "product.zarr")


@pytest.mark.parametrize("use", [lambda x: dm.stencil(lambda u: u[0, 1], x, 1), lambda x: dm.random(3, x.dtype)])
def test_what_has_no_half_precision_says_so_at_once(use):
    with pytest.raises(TypeError, match="bfloat16"):
        use(dm.ones((4, 4), BFLOAT16))


@each_half
def test_batches_and_sparse_products_take_them(dtype):
    a, b = sample((5, 6), dtype), sample((6, 3), dtype)
    expected = a.astype("f4") @ b.astype("f4")
    np.testing.assert_array_equal(dm.gemm_batch([a], [b]).compute()[0], expected.astype(dtype), strict=True)
    np.testing.assert_array_equal((dm.asarray(scipy.sparse.csr_array(a.astype("f4"))) @ b).compute(), expected)
