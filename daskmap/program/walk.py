"""Walks a graph without recursion, since a user's loop makes chains that are thousands deep."""

from collections.abc import Callable, Container, Iterator, Sequence
from typing import TypeVar

Node = TypeVar("Node")


def post_order(
    root: Node, operands_of: Callable[[Node], Sequence[Node]], done: Container[Node]
) -> Iterator[tuple[Node, Sequence[Node]]]:
    """Yield each node that is not `done` with its operands, after those. The caller then makes it one of the `done`."""
    stack = [root]
    while stack:
        node = stack[-1]
        if node not in done:
            operands = operands_of(node)
            if waiting := [each for each in operands if each not in done]:
                stack.extend(reversed(waiting))
                continue
            yield node, operands
        stack.pop()
