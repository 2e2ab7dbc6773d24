"""The batches on which batched GEMM is measured: for each product, m, n and k."""

import numpy as np
from example_code import example

import daskmap as dm
from daskmap.kernels.transfer import to_device
from daskmap.kernels.transpose import contiguous_copy

INCEPTION = example("gemm_batches")["INCEPTION"]


def random_sizes(count, least, most, seed=0):
    return np.random.default_rng(seed).integers(least, most, (count, 3), endpoint=True)


def inception_sizes():
    """The first product of each branch of each layer, for one image."""
    return np.array([(width, x.side**2, x.channels) for x in INCEPTION.values() for width in x.first_widths])


SMALL_BATCHES = {
    "256 of 8–32": random_sizes(256, 8, 32),
    "256 of 8–128": random_sizes(256, 8, 128),
    "256 of 16³": random_sizes(256, 16, 16),
}


def shapes_of(sizes):
    """Of the As, the Bs and the results."""
    return [sizes[:, columns] for columns in ([0, 2], [2, 1], [0, 1])]


def groups_of(sizes):
    """As grouped BLAS takes a batch: an order that puts equal products together, and each group's count, m, n and k."""
    groups, which, counts = np.unique(sizes, axis=0, return_inverse=True, return_counts=True)
    return np.argsort(which.ravel(), kind="stable"), counts.astype(np.int32), *groups.T.astype(np.int32, order="C")


def operands(sizes, dtype, gpu=False):
    """As, Bs and room for the results, packed."""
    rng = np.random.default_rng(0)

    def random(shapes):
        parts = rng.standard_normal((2, shapes.prod(axis=1).sum()))
        data = parts[0] + 1j * parts[1] if np.dtype(dtype).kind == "c" else parts[0]
        return dm.Ragged(to_device(contiguous_copy(data.astype(dtype)), gpu), shapes)

    return [random(shapes) for shapes in shapes_of(sizes)]
