"""The least communication of a matrix product (Al Daas, Ballard, Grigori, Kumar and Rouse, SPAA 2022)."""

import math

from daskmap.program.op import Op


def least_words(sizes: tuple[int, int, int], processors: int) -> float:
    """Received by all processors together, if they share the work evenly and data starts and ends in one copy."""
    m, n, k = sorted(sizes, reverse=True)
    if processors * n <= m:
        touched = (m * n + m * k) / processors + n * k
    elif processors * k * k <= m * n:
        touched = 2 * math.sqrt(m * n * k * k / processors) + m * n / processors
    else:
        touched = 3 * (m * n * k / processors) ** (2 / 3)
    return max(processors * touched - (m * n + m * k + n * k), 0.0)


def product_sizes(op: Op) -> tuple[int, int, int] | None:
    """Rows, columns and depth, if the Op is one matrix product once indices of a role are merged."""
    if len(op.reads) != 2 or len(op.writes) != 1 or op.combine is None or not op.points:
        return None
    a, b, c = set(op.reads[0].indices), set(op.reads[1].indices), set(op.writes[0].axes)
    roles = (a - b) & c, (b - a) & c, (a & b) - c
    m, n, k = (math.prod(op.indices[index].extent for index in role) for role in roles)
    return (m, n, k) if m * n * k == op.points else None
