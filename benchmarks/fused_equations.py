"""The equations on which fusion is measured, on CPUs and on GPUs."""

from example_code import example

EXAMPLES = example("primitives")


def chain(xp, x, y):
    return xp.tanh(x * y + 0.5) * x - y
