"""opt_einsum, xarray, cotengra and TensorLy build programs from Tensors."""

import cotengra
import numpy as np
import opt_einsum
import pytest
import tensorly
import xarray
from arrays import assert_same, sample
from tensorly.decomposition import parafac, tucker

import daskmap as dm
import daskmap.tensorly

A, B, CUBE = sample((6, 5)), sample((4, 5), "int32"), sample((4, 5, 6), "complex128")


@pytest.mark.parametrize("operand", [np.asarray, dm.asarray])
def test_opt_einsum_builds_one_program(cluster, runs, operand):
    subscripts, arrays = "ijk,lj,mj,kn->ilmn", [CUBE, A, B, A]
    tensor = opt_einsum.contract(subscripts, dm.asarray(CUBE), *map(operand, arrays[1:]), backend="daskmap")
    assert not runs
    cluster.check(tensor, np.einsum(subscripts, *arrays))


def test_xarray_builds_one_program(cluster, runs):
    def program(wrap):
        a = xarray.DataArray(wrap(A), {"x": np.arange(6)}, ("x", "y"))
        b = xarray.DataArray(wrap(B), dims=("z", "y"))
        product = xarray.dot(a, b, dim="y")
        made = np.exp(product / 50) * a.sel(x=2).mean() - (a * b).sum("y").T + a.where(a > 0).max("y")
        made = made + (a.data * a).std("y") + (a + a.isel(x=[1, 2, 4])).sum()
        return xarray.concat([made, product.isel(z=slice(1, 3))], "z")

    made = program(dm.asarray)
    assert "daskmap" in repr(made) and "concatenate" in repr(dm.plan(made)) and not runs
    cluster.check(made.data, program(np.asarray).data)


def test_xarrays_groups_stay_lazy(runs):
    def program(wrap):
        groups = xarray.DataArray(wrap(A), {"x": [0, 1, 0, 2, 1, 0]}, ("x", "y")).groupby("x")
        return (groups - groups.mean()).data

    made = program(dm.asarray)
    assert not runs
    assert_same(made.compute(), program(np.asarray))


def test_cotengra_builds_one_program_through_autoray(cluster, runs):
    inputs, output, shapes, _ = cotengra.utils.rand_equation(10, 3, n_out=2, n_hyper_in=1, seed=0, d_max=4)
    arrays = [sample(shape, seed=n) for n, shape in enumerate(shapes)]
    tensor = cotengra.array_contract(list(map(dm.asarray, arrays)), inputs, output, optimize="greedy")
    assert not runs
    cluster.check(tensor, cotengra.array_contract(arrays, inputs, output, optimize="greedy"))


NOISE = np.random.default_rng(0).random((9, 8, 7))


@pytest.mark.slow
def test_tensorlys_cp_is_one_program_on_its_own_backend(cluster, runs):
    with tensorly.tenalg.backend_context("einsum"):
        lazy, expected = (parafac(x, 3, 2, "random", tol=0, random_state=0) for x in (dm.asarray(NOISE), NOISE))
    assert not runs
    for ours, theirs in zip(dm.compute(*lazy.factors, **cluster.options), expected.factors, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-9)


@pytest.mark.parametrize("algebra", ["einsum", "core"])
@pytest.mark.parametrize("decompose", [parafac, tucker])
def test_tensorlys_decompositions_run_with_their_defaults_on_ours(decompose, algebra, runs):
    expected = decompose(NOISE, 3 if decompose is parafac else [3] * 3, n_iter_max=4).to_tensor()
    with tensorly.backend_context(daskmap.tensorly.backend), tensorly.tenalg.backend_context(algebra):
        made = decompose(dm.asarray(NOISE), 3 if decompose is parafac else [3] * 3, n_iter_max=4)
    assert max(len(compiled.executable.plan.program.steps) for _, compiled, _ in runs) < 8
    assert_same(np.round(made.to_tensor(), 8), np.round(expected, 8))
