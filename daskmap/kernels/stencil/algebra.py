"""Rewrites of a stencil's formula that change only its rounding. Brackets around a later term of a sum are kept."""

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from typing import NamedTuple

from daskmap.kernels.stencil.taps import last_offsets
from daskmap.program.expr import Expr, apply, constant, constant_value, substitute, topological_order

_SUMS = ("add", "subtract")
_COMMUTATIVE = ("multiply", "maximum", "minimum", "bitwise_and", "bitwise_or")


class _Term(NamedTuple):
    """One term of a chain such as a + b - c."""

    op: str
    """The operation that takes it into the sum: "add" or "subtract"."""
    node: Expr


def _terms_of(total: Expr, uses: Mapping[Expr, int]) -> list[_Term]:
    """Return the terms of a chain, from the left. A partial sum that is used twice counts as one term."""
    terms: list[_Term] = []
    while total.op in _SUMS and (not terms or uses[total] == 1):
        terms.append(_Term(total.op, total.args[1]))
        total = total.args[0]
    return [_Term("add", total), *reversed(terms)]


def _walk_chains(expr: Expr) -> Iterator[tuple[Expr, list[_Term]]]:
    """Yield each node after its arguments, with its terms if it is a sum. A chain's partial sums are left out."""
    nodes = topological_order([expr])
    uses = Counter(argument for node in nodes for argument in node.args)
    sums = {node for node in nodes if node.op in _SUMS}
    left_arguments = {node.args[0] for node in sums}
    partial_sums = {node for node in left_arguments & sums if uses[node] == 1}
    for node in nodes:
        if node not in partial_sums:
            yield node, _terms_of(node, uses) if node in sums else []


def sort_terms(expr: Expr) -> Expr:
    """Put the terms of each sum in the order of the cells that they read, so that a partial sum can follow a stream."""
    rewritten: dict[Expr, Expr] = {}
    last_offset = last_offsets([expr])
    for node, terms in _walk_chains(expr):
        if not terms:
            rewritten[node] = node.with_args(*(rewritten[each] for each in node.args))
            continue
        first, *others = sorted(terms, key=lambda term: last_offset[term.node])
        total = rewritten[first.node] if first.op == "add" else -rewritten[first.node]
        for term in others:
            total = Expr(term.op, node.dtype, (total, rewritten[term.node]))
        rewritten[node] = total
    return rewritten[expr]


def fuse_products(expr: Expr) -> Expr:
    """Turn sums of products into multiply-adds. A constant divisor becomes a factor, which is folded into weights."""
    return substitute([expr], {}, _fuse_node)[0]


def _fuse_node(node: Expr) -> Expr:
    match node.op, node.args:
        case "negative", (x,) if x.op == "constant":
            return constant(-constant_value(x), node.dtype)
        case "divide", (x, y) if y.op == "constant" and _is_moderate(constant_value(y)):
            return _scale(x, 1 / float(constant_value(y)))
        case "multiply", (x, y) if y.op == "constant":
            return _scale(x, float(constant_value(y)))
        case "multiply", (x, y) if x.op == "constant":
            return _scale(y, float(constant_value(x)))
        case "add" | "subtract", (x, y) if y.op == "multiply":
            factor = y.args[0] if node.op == "add" else _fuse_node(-y.args[0])
            return apply("multiply_add", factor, y.args[1], x)
        case "add" | "subtract", (x, y) if x.op == "multiply":
            addend = y if node.op == "add" else -y
            return apply("multiply_add", *x.args, addend)
    return node


def _is_moderate(number: float) -> bool:
    """Return whether the number is far from overflow and from denormals."""
    return 1e-30 < abs(number) < 1e30


def _scale(total: Expr, factor: float) -> Expr:
    """Return `factor * total`. If every term of the total has a constant weight, the factor goes into those.

    A product has its constant first, both in the total and in the result.
    """
    links = [total]
    while links[-1].op == "multiply_add":
        links.append(links[-1].args[2])
    links.reverse()
    if links[0].op == "multiply" and all(link.args[0].op == "constant" for link in links):
        weights = [constant(factor * float(constant_value(link.args[0])), total.dtype) for link in links]
        if all(_is_moderate(constant_value(weight)) for weight in weights):
            scaled = weights[0] * links[0].args[1]
            for weight, link in zip(weights[1:], links[1:], strict=True):
                scaled = apply("multiply_add", weight, link.args[1], scaled)
            return scaled
    return constant(factor, total.dtype) * total


def is_same_formula(a: Expr, b: Expr) -> bool:
    """Return whether the two differ only in the order of arguments that commute."""
    numbering: dict[Hashable, int] = {}
    return _value_number(a, numbering) == _value_number(b, numbering)


def _value_number(expr: Expr, numbering: dict[Hashable, int]) -> int:
    """Return the number of the formula's canonical form. Forms that `numbering` lacks are added to it."""
    numbers: dict[Expr, int] = {}
    key: Hashable
    for node, terms in _walk_chains(expr):
        if terms:
            key = tuple(sorted((term.op, numbers[term.node]) for term in terms))
        else:
            arguments = [numbers[each] for each in node.args]
            if node.op in _COMMUTATIVE:
                arguments.sort()
            key = (node.op, node.dtype, node.value, tuple(arguments))
        numbers[node] = numbering.setdefault(key, len(numbering))
    return numbers[expr]
