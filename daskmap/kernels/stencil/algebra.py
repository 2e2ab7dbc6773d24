"""Rewrites of a stencil's formula that change only its rounding. Brackets around a later term of a sum are kept."""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from functools import reduce

from daskmap.kernels.stencil.taps import last_cells
from daskmap.program.expr import Expr, apply, constant, number_of, substitute, topological_order


def _terms(total: Expr, readers: Mapping[Expr, int]) -> list[tuple[str, Expr]]:
    """A chain such as a + b - c, with the operation that takes in each term. It ends at a sum that is used twice."""
    terms: list[tuple[str, Expr]] = []
    while total.op in ("add", "subtract") and (not terms or readers[total] == 1):
        terms.append((total.op, total.args[1]))
        total = total.args[0]
    return [("add", total), *reversed(terms)]


def _chains(expr: Expr) -> Iterable[tuple[Expr, list[tuple[str, Expr]]]]:
    """Each node after its arguments, with its terms if it is a sum. The inner links of a chain are left out."""
    nodes = topological_order([expr])
    readers = Counter(each for node in nodes for each in node.args)
    sums = {node for node in nodes if node.op in ("add", "subtract")}
    links = {node.args[0] for node in sums if node.args[0] in sums and readers[node.args[0]] == 1}
    return ((node, _terms(node, readers) if node in sums else []) for node in nodes if node not in links)


def by_planes(expr: Expr) -> Expr:
    """Each sum with its terms in the order of the cells that they read, so that a partial sum can follow a stream."""
    new: dict[Expr, Expr] = {}
    last = last_cells([expr])
    for node, terms in _chains(expr):
        if not terms:
            new[node] = node.on(*(new[each] for each in node.args))
            continue
        (op, first), *others = sorted(terms, key=lambda each: last[each[1]])
        new[node] = new[first] if op == "add" else -new[first]
        for op, term in others:
            new[node] = Expr(op, node.dtype, (new[node], new[term]))
    return new[expr]


def fused(expr: Expr) -> Expr:
    """Products join the sums that they are terms of. A constant divisor becomes a factor, which joins weights."""
    return substitute([expr], {}, _fuse)[0]


def _fuse(node: Expr) -> Expr:
    match node.op, node.args:
        case "negative", (x,) if x.op == "constant":
            return constant(-number_of(x), node.dtype)
        case "divide", (x, y) if y.op == "constant" and _is_moderate(number_of(y)):
            return _scaled(x, 1 / float(number_of(y)))
        case "multiply", (x, y) if "constant" in (x.op, y.op):
            factor, other = (y, x) if y.op == "constant" else (x, y)
            return _scaled(other, float(number_of(factor)))
        case "add" | "subtract", (x, y) if y.op == "multiply":
            return apply("multiply_add", y.args[0] if node.op == "add" else _fuse(-y.args[0]), y.args[1], x)
        case "add" | "subtract", (x, y) if x.op == "multiply":
            return apply("multiply_add", *x.args, y if node.op == "add" else -y)
    return node


def _is_moderate(number: float) -> bool:
    """Far from overflow and from denormals."""
    return 1e-30 < abs(number) < 1e30


def _scaled(total: Expr, factor: float) -> Expr:
    """If every term of the total has a weight, the factor goes into those. A product has its constant first."""
    links = [total]
    while links[-1].op == "multiply_add":
        links.append(links[-1].args[2])
    if links[-1].op == "multiply" and all(link.args[0].op == "constant" for link in links):
        terms = [(constant(factor * float(number_of(n.args[0])), total.dtype), n.args[1]) for n in reversed(links)]
        if all(_is_moderate(number_of(weight)) for weight, _ in terms):
            return reduce(lambda made, term: apply("multiply_add", *term, made), terms[1:], terms[0][0] * terms[0][1])
    return constant(factor, total.dtype) * total


def are_alike(a: Expr, b: Expr) -> bool:
    """Whether they differ only in the order of commuting arguments."""
    forms: dict[Hashable, int] = {}
    return _form(a, forms) == _form(b, forms)


def _form(expr: Expr, forms: dict[Hashable, int]) -> int:
    numbers: dict[Expr, int] = {}
    for node, terms in _chains(expr):
        if terms:
            key: Hashable = tuple(sorted((op, numbers[term]) for op, term in terms))
        else:
            parts = [numbers[each] for each in node.args]
            commutes = node.op in ("multiply", "maximum", "minimum", "bitwise_and", "bitwise_or")
            key = node.op, node.dtype, node.value, tuple(sorted(parts) if commutes else parts)
        numbers[node] = forms.setdefault(key, len(forms))
    return numbers[expr]
