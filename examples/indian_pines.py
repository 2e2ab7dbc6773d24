"""CP and Tucker decompositions of the Indian Pines hyperspectral cube, which comes with TensorLy.

The data is by Baumgardner, Biehl and Landgrebe (Purdue University, 2015; doi:10.4231/R7RX991C; CC BY 3.0).
"""

import numpy as np
import tensorly
from tensorly.datasets import load_indian_pines
from tensorly.decomposition import tucker

import daskmap as dm
import daskmap.tensorly

RANK, SWEEPS = 16, 3


def sweep(x, a, b, c):
    """Of alternating least squares, in plain NumPy. Also gives the squared error, less the squared norm of `x`."""
    xc = np.einsum("ijk,kr->ijr", x, c, optimize=True)
    a = np.linalg.solve((b.T @ b) * (c.T @ c), np.einsum("ijr,jr->ri", xc, b)).T
    b = np.linalg.solve((a.T @ a) * (c.T @ c), np.einsum("ijr,ir->rj", xc, a)).T
    gram, mttkrp = (a.T @ a) * (b.T @ b), np.einsum("ijk,ir,jr->rk", x, a, b, optimize=["einsum_path", (1, 2), (0, 1)])
    c = np.linalg.solve(gram, mttkrp).T
    return a, b, c, np.sum(gram * (c.T @ c)) - 2 * np.sum(mttkrp.T * c)


def cp_als(x, sweeps=SWEEPS):
    """The relative error. On a Tensor each sweep is one program, and all share one plan."""
    rng, squared_norm = np.random.default_rng(0), float(np.vdot(x, x))
    factors = [rng.random((extent, RANK)) for extent in x.shape]
    for _ in range(sweeps):
        made = sweep(x, *factors)
        *factors, excess = dm.compute(*made) if isinstance(x, dm.Tensor) else made
    return np.sqrt(1 + excess / squared_norm)


def placed(cube):
    """On the workers, as a sweep will read it."""
    x = dm.asarray(cube, name="cube")
    return x.persist(used_in=sweep(x, *(np.ones((extent, RANK)) for extent in x.shape)))


def tensorlys_tucker(x):
    with tensorly.backend_context(daskmap.tensorly.backend), tensorly.tenalg.backend_context("einsum"):
        return tucker(x, [RANK] * 3, n_iter_max=SWEEPS, init="random", random_state=0, return_errors=True)[1][-1]


def compare(cube):
    x = placed(cube)
    for name, decompose in (("CP", cp_als), ("Tucker", tensorlys_tucker)):
        ours, theirs = float(decompose(x)), decompose(cube)
        print(f"{name} of rank {RANK}: relative error {ours:.6f}; differs from NumPy's by {abs(ours - theirs):.1e}")


if __name__ == "__main__":
    with dm.local_cluster(nodes=1, devices_per_node=2):
        compare(load_indian_pines().tensor)
