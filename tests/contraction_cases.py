"""Random contractions of two tiles."""

import math

import numpy as np
from arrays import sample
from hypothesis import strategies as st


@st.composite
def contractions(draw):
    """Arguments for the local kernel, with operands in any order in memory, and NumPy's answer."""
    any_extents = st.lists(st.sampled_from([1, 2, 3, 5, 26]), min_size=1, max_size=5)
    extents = draw(any_extents.filter(lambda each: math.prod(each) < 60_000))
    dtype = draw(st.sampled_from(["float64", "float64", "float32", "complex64", "complex128", "int64"]))
    indices = st.sampled_from(range(len(extents)))
    operands = tuple(tuple(draw(st.lists(indices, max_size=4, unique=draw(st.integers(0, 5)) > 0))) for _ in range(2))
    present = draw(st.permutations(sorted({*operands[0], *operands[1]})))
    output = tuple(present[: draw(st.integers(0, len(present)))])
    arrays = []
    for axes in operands:
        order = draw(st.permutations(range(len(axes))))
        padded = sample(tuple(extents[axes[axis]] + draw(st.sampled_from([0, 0, 1])) for axis in order), dtype)
        arrays.append(padded.transpose(np.argsort(order))[(*(slice(extents[index]) for index in axes), ...)])
    expected = np.einsum(arrays[0], operands[0], arrays[1], operands[1], output)
    return tuple(map(range, extents)), operands, output, arrays, np.asarray(expected)
