"""The batches on which batched GEMM is measured: for each product, m, n and k."""

import runpy
from pathlib import Path

import numpy as np

import daskmap as dm
from daskmap.kernels.arrays import moved
from daskmap.kernels.transpose import contiguous

INCEPTION = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "gemm_batches.py"))["INCEPTION"]


def random_sizes(count, least, most, seed=0):
    return np.random.default_rng(seed).integers(least, most, (count, 3), endpoint=True)


def inception_sizes():
    """The first product of each branch of each layer, for one image."""
    return np.array([(width, x.side**2, x.channels) for x in INCEPTION.values() for width in x.first_widths])


def operands(sizes, dtype, gpu=False):
    """As, Bs and room for the results, packed."""
    rng = np.random.default_rng(0)

    def random(shapes):
        parts = rng.standard_normal((2, shapes.prod(axis=1).sum()))
        data = parts[0] + 1j * parts[1] if np.dtype(dtype).kind == "c" else parts[0]
        return dm.Ragged(moved(contiguous(data.astype(dtype)), gpu), shapes)

    return [random(sizes[:, columns]) for columns in ([0, 2], [2, 1], [0, 1])]
