"""Reads a formula as a sum: which operands it only scales and adds, and what is left without them."""

from collections import Counter
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

from daskmap.program.expr import Expr, cast, topological_order, working_dtype


class Terms(NamedTuple):
    """A formula, as the sum of `rest` and all of `scaled`."""

    rest: Expr | None
    scaled: dict[int, Expr]
    """For some operands, a formula that scales just that operand."""


@lru_cache(maxsize=4096)
def added_operands(expr: Expr) -> list[int]:
    """Return the operands that are terms of a sum at the root, with its dtype, and that nothing else reads."""
    return _operands_below(expr, _added_arguments)


@lru_cache(maxsize=4096)
def scaled_operands(expr: Expr) -> list[int]:
    """Return the same operands, and also those that are negated, or are multiplied or divided by one scalar."""
    return _operands_below(expr, _scaled_arguments)


def _added_arguments(node: Expr) -> tuple[Expr, ...]:
    return {"add": node.args, "subtract": node.args[:1]}.get(node.op, ())


def _scaled_arguments(node: Expr) -> tuple[Expr, ...]:
    if node.op in ("add", "subtract", "negative"):
        return node.args
    varying = tuple(argument for argument in node.args if argument.varies)
    is_multiple = node.op == "multiply" and len(varying) == 1
    is_fraction = node.op == "divide" and node.args[0].varies and not node.args[1].varies
    return varying if (is_multiple or is_fraction) and varying[0].op == "operand" else ()


def _operands_below(expr: Expr, arguments_of: Callable[[Expr], tuple[Expr, ...]]) -> list[int]:
    """Return the operands that these arguments lead to, through nodes that have the root's dtype and one reader."""
    if expr.dtype.kind not in "fc" or expr.dtype != working_dtype(expr.dtype):
        return []
    readers = Counter(argument for node in topological_order([expr]) for argument in node.args)
    found = []
    terms = [expr]
    while terms:
        term = terms.pop()
        if term.dtype != expr.dtype or readers[term] > 1:
            continue
        if term.op == "operand":
            found.append(term.value)
        terms += arguments_of(term)
    return sorted(found)


@lru_cache(maxsize=1024)
def split_terms(expr: Expr, operands: tuple[int, ...]) -> Terms:
    """Take these operands out of a formula. Each must be among its `scaled_operands`."""
    if expr.op == "operand" and expr.value in operands:
        return Terms(None, {expr.value: expr})
    parts = [split_terms(argument, operands) for argument in expr.args]
    if not any(part.scaled for part in parts):
        return Terms(expr, {})
    if expr.op in ("add", "subtract"):
        return _join_terms(expr, *parts)

    (inner,) = (part for part in parts if part.scaled)

    def scale(term: Expr) -> Expr:
        return expr.with_args(*(term if argument.varies else argument for argument in expr.args))

    return _map_terms(inner, scale)


def _join_terms(node: Expr, left: Terms, right: Terms) -> Terms:
    """Return the terms of an addition or a subtraction, given those of its arguments."""
    left = _map_terms(left, lambda term: cast(term, node.dtype))
    right = _map_terms(right, lambda term: cast(term, node.dtype))
    signed = right
    if node.op == "subtract":
        signed = _map_terms(right, lambda term: Expr("negative", node.dtype, (term,), (node.dtype,)))
    scaled = left.scaled | signed.scaled
    if left.rest is None:
        return Terms(signed.rest, scaled)
    if right.rest is None:
        return Terms(left.rest, scaled)
    return Terms(node.with_args(left.rest, right.rest), scaled)


def _map_terms(terms: Terms, change: Callable[[Expr], Expr]) -> Terms:
    rest = None if terms.rest is None else change(terms.rest)
    return Terms(rest, {number: change(term) for number, term in terms.scaled.items()})
