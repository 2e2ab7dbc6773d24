"""The least communication of a matrix product (Al Daas, Ballard, Grigori, Kumar and Rouse, SPAA 2022)."""

import math

from daskmap.program.op import Op


def least_words_received(sizes: tuple[int, int, int], processors: int) -> float:
    """Return the fewest words that all processors together must receive.

    The bound holds if they share the work evenly, and the data starts and ends in one copy.
    """
    m, n, k = sorted(sizes, reverse=True)
    # The words that each processor touches, where the best grid has one, two or three dimensions.
    if processors * n <= m:
        touched = (m * n + m * k) / processors + n * k
    elif processors * k * k <= m * n:
        touched = 2 * math.sqrt(m * n * k * k / processors) + m * n / processors
    else:
        touched = 3 * (m * n * k / processors) ** (2 / 3)
    owned = m * n + m * k + n * k
    return max(processors * touched - owned, 0.0)


def product_sizes(op: Op) -> tuple[int, int, int] | None:
    """Return the rows, columns and depth of an Op that is one matrix product once the indices of a role are merged."""
    if len(op.reads) != 2 or len(op.writes) != 1 or op.combine is None or not op.points:
        return None
    left = set(op.reads[0].indices)
    right = set(op.reads[1].indices)
    result = set(op.writes[0].axes)

    def size(indices: set[int]) -> int:
        return math.prod(op.indices[index].extent for index in indices)

    rows = size((left - right) & result)
    columns = size((right - left) & result)
    depth = size((left & right) - result)
    return (rows, columns, depth) if rows * columns * depth == op.points else None
