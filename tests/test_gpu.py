"""The GPU path. Without a GPU, `test_gpu_standin.py` runs this file against a stand-in for CuPy."""

import numpy as np
import pytest
from hypothesis import given, settings
from programs import contractions
from support import Place, assert_same, sample, seq

import daskmap as dm
from daskmap.kernels.contraction import Contract

cupy = pytest.importorskip("cupy")
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not cupy.cuda.is_available(), reason="no CUDA device")]


def program(xp, a, b):
    product = xp.einsum("ijk,kl->lji", a, b)
    return [
        product,
        xp.roll(product * 2, 1, 0).reshape(-1)[::-3],
        xp.where(product > 0, product, 1.5).max(axis=1),
        a.sum(),
    ]


@settings(max_examples=200)
@given(contractions())
def test_the_local_kernel_matches_numpy(contraction):
    box, operands, output, arrays, expected = contraction
    # Transposing after the upload keeps the operands' strides.
    orders = [np.argsort(array.strides)[::-1] for array in arrays]
    tiles = [
        cupy.asarray(a.transpose(o).copy()).transpose(np.argsort(o).tolist())
        for a, o in zip(arrays, orders, strict=True)
    ]
    assert_same(Contract(operands, output, expected.dtype)(box, *tiles).get()[()], expected)


@pytest.mark.parametrize("machine", [None, dm.Machine(2, 2)], ids=["alone", "2x2 in-process"])
def test_cupy_inputs_are_computed_on_the_gpu(machine):
    a, b = sample((5, 6, 7)), sample((7, 4))
    tensors = program(dm, dm.asarray(cupy.asarray(a)), b)
    Place(machine=machine).check(tensors, program(np, a, b))
    kept = tensors[0].persist(machine=machine, spread=True)
    assert all(isinstance(tile, cupy.ndarray) for copies in kept._view.value.tiling().handles for tile in copies)
    assert isinstance(kept.compute(like=cupy.empty(0)), cupy.ndarray)
    inverse = dm.apply(lambda x: cupy.negative(x), kept, shape=kept.shape, dtype=float)
    assert_same(inverse.compute(), -program(np, a, b)[0])


@pytest.mark.slow
def test_gpu_workers_hold_cupy_tiles():
    pytest.importorskip("dask_cuda")
    a, b = sample((50, 60, 70)), sample((70, 4))
    with dm.local_cluster() as client:
        several = len(client.nthreads()) > 1
        Place(client=client).check(program(dm, dm.asarray(a), cupy.asarray(b)), program(np, a, b), spreads=several)
        kept = dm.persist(seq(8, 8), dm.from_function(seq(8, 8).__getitem__, (8, 8), float), spread=True)
        tiles = [future for each in kept for copies in each._view.value.tiling().handles for future in copies]
        assert all(client.gather(client.map(lambda tile: hasattr(tile, "get"), tiles)))
        assert_same((kept[0] @ kept[1]).compute(like=cupy.empty(0), spread=True).get(), seq(8, 8) @ seq(8, 8))
