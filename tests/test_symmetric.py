"""A tile times its own transpose takes half the flops, and is copied at most once."""

import numpy as np
import pytest
from arrays import assert_same, sample
from targets import needs_gpu

from daskmap.kernels.arrays import address
from daskmap.kernels.contraction import Contract, gemm, routes, symmetric
from daskmap.kernels.transfer import to_device

EXTENTS = {"i": 35, "j": 35, "a": 3, "b": 3, "k": 67, "l": 2, "n": 2}


def contract(subscripts, a, b, dtype):
    *terms, output = subscripts.replace("->", ",").split(",")
    extents = dict(zip("".join(terms), a.shape + b.shape, strict=True))
    *operands, labels = (tuple(map(list(extents).index, term)) for term in [*terms, output])
    return Contract(tuple(operands), labels, np.dtype(dtype))(tuple(map(range, extents.values())), a, b)


def tile_for(subscripts, dtype):
    return sample([EXTENTS[name] for name in subscripts.partition(",")[0]], dtype)


def reaches_syrk(left, right):
    """This is NumPy's own condition."""
    is_transpose = left.shape == right.mT.shape and left.strides == right.mT.strides
    return address(left) == address(right) and is_transpose and left.itemsize in left.strides[-2:]


SYMMETRIC = [
    ("ki,kj->ij", 0),
    ("ik,jk->ji", 0),
    ("kia,kjb->iajb", 0),
    ("kia,kjb->ijab", 0),
    ("ika,jkb->iajb", 1),
    ("kil,kjl->ij", 1),
]
"""Each has the number of copies that it needs."""


@pytest.mark.parametrize("dtype", ["f4", "f8", "c16"])
@pytest.mark.parametrize(("subscripts", "copies"), [*SYMMETRIC, ("nki,nkj->nij", 0), ("kin,kjn->inj", 1)])
def test_a_symmetric_product_reaches_syrk(subscripts, copies, dtype, spy):
    tile = tile_for(subscripts, dtype)
    expected = np.einsum(subscripts, tile, tile)
    products = spy(np, "matmul")
    copied = spy(gemm, "contiguous_copy")
    assert_same(contract(subscripts, tile, tile.view(), dtype), expected)
    assert [reaches_syrk(*operands) for operands in products] == [True]
    assert len(copied) == copies


@pytest.mark.parametrize("shape", [(70, 40), (3001, 200)])
@pytest.mark.parametrize("view", [np.s_[:], np.s_[:, 1:], np.s_[::-1], np.s_[:, ::-1]], ids=str)
@pytest.mark.parametrize("stored", ["f8", "i2"])
def test_a_matrix_times_a_transposed_view_of_it_reaches_syrk(stored, view, shape, spy):
    x = sample(shape, stored)[view]
    expected = x.T.astype(float) @ x
    products = spy(np, "matmul")
    assert_same(contract("ik,kj->ij", x.T, x, "f8"), expected)
    assert [reaches_syrk(*operands) for operands in products] == [True]


@pytest.mark.parametrize("subscripts", ["ik,kj->ij", "ik,ik->i", "ik,ki->i", "ik,ki->"])
def test_other_products_of_a_tile_with_itself_are_not_taken_for_symmetric(subscripts):
    x = sample((600, 600))
    assert_same(contract(subscripts, x, x, "f8")[()], np.einsum(subscripts, x, x, optimize=True))


def test_views_that_only_start_alike_are_not_taken_for_one_tile():
    x = sample((3000, 200))
    for a, b in [(x[:, :100], x[:, ::2]), (x[:, :100], x), (x[:1500], x[::2])]:
        assert_same(contract("ki,kj->ij", a, b, "f8"), a.T @ b)


def test_a_symmetric_product_adds_into_a_total(spy):
    x = sample((3000, 200))
    total = np.ones((200, 200))
    halved = spy(symmetric, "multiply")
    Contract(((2, 0), (2, 1)), (0, 1), x.dtype).add_into(
        total, np.float64(-2), (range(200), range(200), range(3000)), x, x
    )
    assert_same(total, 1 - 2 * x.T @ x)
    assert len(halved) == 1


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize("dtype", ["f4", "f8", "c8", "c16"])
@pytest.mark.parametrize(("subscripts", "copies"), SYMMETRIC)
def test_a_symmetric_product_takes_syrk_on_a_gpu(subscripts, copies, dtype, spy, monkeypatch):
    import cupy

    monkeypatch.setattr(routes, "MIN_GPU_SYRK_SIDE", 0)
    tile = tile_for(subscripts, dtype)
    on_gpu = to_device(tile, gpu=True)
    calls = spy(cupy.cuda.cublas, {"f4": "ssyrk", "f8": "dsyrk", "c8": "csyrk", "c16": "zsyrk"}[dtype])
    copied = spy(gemm, "contiguous_copy")
    assert_same(contract(subscripts, on_gpu, on_gpu, dtype).get(), np.einsum(subscripts, tile, tile))
    assert (len(calls), len(copied)) == (1, copies)
