"""Random sparse tensors, each with the dense array that it stands for."""

import numpy as np
import scipy.sparse
from arrays import sample
from hypothesis import strategies as st

METHODS = ["hierarchical", "unfolded", "coordinate"]


def scattered(shape, count, dtype="float64", seed=0):
    """Entries come in any order, and some repeat."""
    rng, count = np.random.default_rng([seed, count]), count * all(shape)
    coords, values = tuple(rng.integers(max(extent, 1), size=count) for extent in shape), sample((count,), dtype, seed)
    dense = np.zeros(shape, dtype)
    np.add.at(dense, coords, values)
    return scipy.sparse.coo_array((values, coords), shape), dense


def from_dense(dense):
    return scipy.sparse.coo_array((dense[dense.nonzero()], dense.nonzero()), dense.shape), dense


def giant_fibre():
    dense = np.zeros((3, 4, 700))
    dense[1, 2], dense[0, 0, 5], dense[2, 3, ::100] = 1 + abs(sample((700,))), 2, 3
    return from_dense(dense)


def empty_slices():
    dense = sample((7, 6, 5))
    dense[:2], dense[-1], dense[:, 3], dense[..., 0] = 0, 0, 0, 0
    return from_dense(dense)


SPECIAL = {
    "no entries": lambda: scattered((4, 3, 5), 0),
    "an empty axis": lambda: scattered((4, 0, 5), 0),
    "one entry": lambda: scattered((4, 3, 5), 1),
    "empty slices": empty_slices,
    "one giant fibre": giant_fibre,
}


@st.composite
def tensors(draw, dtypes=("float64", "float32")):
    shape = tuple(draw(st.lists(st.integers(1, 7), min_size=1, max_size=5)))
    return scattered(shape, draw(st.sampled_from([0, 1, 5, 40, 300])), draw(st.sampled_from(dtypes)))


def by_numpy(dense, u, mode):
    return np.moveaxis(np.tensordot(dense, u, (mode, 0)), -1, mode)
