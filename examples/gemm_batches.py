"""Many small products of unequal sizes on 2 nodes × 2 devices: a block-sparse contraction, and GoogLeNet's layers."""

from typing import NamedTuple

import numpy as np

import daskmap as dm

rng = np.random.default_rng(0)


class Layer(NamedTuple):
    side: int
    channels: int
    first_widths: tuple[int, ...]
    """Of each branch's 1 × 1 convolution: alone, before the 3 × 3, before the 5 × 5, and after the pooling."""
    second_widths: tuple[int, ...]


INCEPTION = {  # Table 1 of Szegedy et al., Going Deeper with Convolutions (CVPR 2015).
    "3a": Layer(28, 192, (64, 96, 16, 32), (128, 32)),
    "3b": Layer(28, 256, (128, 128, 32, 64), (192, 96)),
    "4a": Layer(14, 480, (192, 96, 16, 64), (208, 48)),
    "4b": Layer(14, 512, (160, 112, 24, 64), (224, 64)),
    "4c": Layer(14, 512, (128, 128, 24, 64), (256, 64)),
    "4d": Layer(14, 512, (112, 144, 32, 64), (288, 64)),
    "4e": Layer(14, 528, (256, 160, 32, 128), (320, 128)),
    "5a": Layer(7, 832, (256, 160, 32, 128), (320, 128)),
    "5b": Layer(7, 832, (384, 192, 48, 128), (384, 128)),
}


def sectors(size):
    """The sizes of an index's sectors, by particle number and spin. Those far from the middle are small."""
    charge, spin = np.mgrid[-3:4, -3:4].reshape(2, -1)
    weights = np.exp(-((charge - rng.normal(0, 0.3)) ** 2 + spin**2) / 5)
    return np.rint(size * weights / weights.sum()).astype(int)


def dense(blocks):
    """The matrix that has these blocks on its diagonal."""
    corners = np.cumsum([(0, 0), *(block.shape for block in blocks)], axis=0)
    matrix = np.zeros(corners[-1])
    for (top, left), block in zip(corners, blocks, strict=False):
        matrix[top:, left:][: len(block), : block.shape[1]] = block
    return matrix


def block_sparse():
    """The density matrix θθᵀ, where θ = LR joins two sites of a matrix product state.

    A tensor that conserves a charge is block-diagonal once its indices are fused into rows and columns. So a
    contraction is one product for each sector of the charge.
    """
    rows, bond, columns = sectors(2000), sectors(600), sectors(1600)
    left = [rng.standard_normal(shape) for shape in zip(rows, bond, strict=True)]
    right = [rng.standard_normal(shape) for shape in zip(bond, columns, strict=True)]

    theta = dm.gemm_batch(left, right).persist(spread=True)  # Its blocks stay on the workers.
    plan = dm.plan(dm.gemm_batch(theta, theta, transpose_b=True), into="client", spread=True)
    run = plan.run()
    print(plan)

    whole = dense(left) @ dense(right)
    report(f"{len(bond)} sectors", run, [dense(run.results[0])], [whole @ whole.T])


def inception():
    """Each convolution is a product: filters by the patches of an image. Here are all 54, with their ReLU."""
    sizes = []
    for layer in INCEPTION.values():
        sizes += [(width, layer.side**2, layer.channels) for width in layer.first_widths]
        wider = zip(layer.second_widths, layer.first_widths[1:], (3, 5), strict=False)
        sizes += [(width, layer.side**2, reduced * window**2) for width, reduced, window in wider]
    filters = [rng.standard_normal((m, k), np.float32) for m, _, k in sizes]
    patches = [rng.standard_normal((k, n), np.float32) for _, n, k in sizes]

    products = dm.gemm_batch(filters, patches)
    run = dm.plan(dm.Ragged(dm.maximum(products.data, 0), products.shapes), into="client", spread=True).run()
    expected = [np.maximum(a @ b, 0) for a, b in zip(filters, patches, strict=True)]
    report(f"{len(sizes)} convolutions", run, run.results[0], expected)


def report(name, run, results, expected):
    error = max(abs(ours - theirs).max() / abs(theirs).max() for ours, theirs in zip(results, expected, strict=True))
    print(f"{name} on {run.devices_used} devices; differs from NumPy by {error:.1e}\n")


if __name__ == "__main__":
    with dm.local_cluster(nodes=2, devices_per_node=2):
        block_sparse()
        inception()
