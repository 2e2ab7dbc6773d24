"""Batches of products, each with NumPy's answers."""

from arrays import assert_same, sample

from daskmap.kernels.transfer import to_device


def operands(sizes, dtype="float64", transposes=(False, False)):
    """As, Bs and Cs as they are stored, and the products."""
    a, b, c = (
        [sample((size[rows], size[columns]), dtype, seed=3 * n + rows + columns) for n, size in enumerate(sizes)]
        for rows, columns in ((0, 2), (2, 1), (0, 1))
    )
    stored = ([x.T.copy() for x in xs] if turned else xs for xs, turned in zip((a, b), transposes, strict=True))
    return *stored, c, [x @ y for x, y in zip(a, b, strict=True)]


def assert_all_same(actual, expected):
    assert len(actual) == len(expected)
    for ours, theirs in zip(actual, expected, strict=True):
        assert_same(to_device(ours, gpu=False), theirs)
