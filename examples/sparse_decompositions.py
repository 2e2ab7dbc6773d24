"""Tucker by HOOI, and CP by alternating least squares, of a sparse tensor on a cluster. It needs TensorLy.

The tensor stays on the workers, and only factors and products of their size travel. TensorLy then takes the same
steps from the same start on a dense copy, to check the fits.
"""

import dask.config
import numpy as np
import scipy.sparse
from tensorly import cp_to_tensor, tucker_to_tensor
from tensorly.decomposition import parafac, tucker

import daskmap as dm

SHAPE, RANK, SWEEPS = (200, 150, 100), 6, 5


def communities(rng, shape):
    """Overlapping blocks of rank one, among scattered noise."""
    coords, values = [rng.integers(shape, size=(5 * sum(shape), len(shape))).T], [rng.random(5 * sum(shape))]
    for _ in range(RANK):
        members = np.meshgrid(*(rng.choice(extent, extent // 6, replace=False) for extent in shape))
        coords.append(np.reshape(members, (len(shape), -1)))
        values.append(np.prod([rng.random(n)[row] + 0.5 for n, row in zip(shape, coords[-1], strict=True)], axis=0))
    return scipy.sparse.coo_array((np.concatenate(values), tuple(np.hstack(coords))), shape)


def fit(squared_norm, squared_error):
    return 1 - np.sqrt(squared_error / squared_norm)


def hooi(t, factors, sweeps):
    """Each factor in turn spans the tensor's projection onto the others."""
    factors, squared_norm = list(factors), (t**2).sum().compute()
    for _ in range(sweeps):
        for mode in range(t.ndim):
            projected = t
            for other in set(range(t.ndim)) - {mode}:
                projected = dm.ttm(projected, factors[other], other)  # semi-sparse
            unfolded = np.moveaxis(projected.todense().compute(), mode, 0).reshape(t.shape[mode], -1)
            factors[mode] = np.linalg.svd(unfolded, full_matrices=False).U[:, : factors[mode].shape[1]]
    core = factors[-1].T @ unfolded
    return fit(squared_norm, squared_norm - (core**2).sum())


def cp_als(t, factors, sweeps):
    factors, squared_norm, axes = list(factors), (t**2).sum().compute(), range(t.ndim)
    for _ in range(sweeps):
        for mode in axes:
            others = [part for n in axes if n != mode for part in (factors[n], [n, t.ndim])]
            mttkrp = dm.einsum(t, axes, *others, [mode, t.ndim]).compute()
            gram = np.prod([each.T @ each for each in others[::2]], axis=0)
            factors[mode] = np.linalg.solve(gram, mttkrp.T).T
    last = factors[-1]
    return fit(squared_norm, squared_norm - 2 * (mttkrp * last).sum() + (gram * (last.T @ last)).sum())


def compare(shape, sweeps):
    rng = np.random.default_rng(0)
    tensor, start = communities(rng, shape), [np.linalg.qr(rng.random((extent, RANK))).Q for extent in shape]
    t, dense = dm.asarray(tensor, name="T").persist(spread=True), tensor.todense()
    plan = dm.plan(dm.einsum("ijk,jr,kr->ir", t, *start[1:]), spread=True)
    print(f"{plan}\nMTTKRP of {t.nnz:,} nonzeros runs on {plan.run().devices_used} devices.")

    options = {"n_iter_max": sweeps, "tol": 0}
    by_tensorly = (
        tucker_to_tensor(tucker(dense, [RANK] * 3, init=(np.ones([RANK] * 3), list(start)), **options)),
        cp_to_tensor(parafac(dense, RANK, init=(np.ones(RANK), list(start)), **options)),
    )
    for name, decompose, theirs in zip(("Tucker", "CP"), (hooi, cp_als), by_tensorly, strict=True):
        ours, expected = decompose(t, start, sweeps), fit((dense**2).sum(), ((dense - theirs) ** 2).sum())
        print(f"{name}: fit {ours:.6f} after {sweeps} sweeps; differs from TensorLy's by {abs(ours - expected):.1e}")


if __name__ == "__main__":
    # This tensor is small enough for one device, and is spread only for the show.
    with dm.local_cluster(nodes=2, devices_per_node=2), dask.config.set({"daskmap.spread": True}):
        compare(SHAPE, SWEEPS)
