"""Orders in which to contract many operands pairwise, from opt_einsum."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import opt_einsum

from daskmap.ops.subscripts import Network

Path = tuple[tuple[int, ...], ...]
"""Each entry takes those operands off the list, and puts their contraction at its end."""

_ALTERNATIVES = 3
_ENUMERATED = 5
"""Up to this many operands, every order is looked at."""


@dataclass(frozen=True, slots=True)
class _Rating:
    flops: int
    largest: int
    steps: frozenset[tuple[frozenset[str], frozenset[str]]]
    """Equal for paths that differ only in the order of independent steps."""


def _problem(network: Network) -> tuple[str, list[tuple[int, ...]]]:
    extents = dict(network.extents)
    symbols = {name: opt_einsum.get_symbol(n) for n, name in enumerate(extents)}
    terms = [list(dict.fromkeys(name for name in term if name is not None)) for term in network.operands]
    *inputs, output = ("".join(symbols[name] for name in term) for term in (*terms, network.output))
    return f"{','.join(inputs)}->{output}", [tuple(max(extents[name], 1) for name in term) for term in terms]


def find_path(network: Network, optimize: Any) -> Path:
    """`optimize` is whatever NumPy or opt_einsum takes: a flag, a name, an optimiser or a path."""
    count = len(network.operands)
    if isinstance(optimize, list | tuple):
        if len(optimize) == 2 and isinstance(optimize[0], str) and isinstance(optimize[1], int | float):
            return find_path(network, optimize[0])  # NumPy's (name, memory limit); the mapper minds memory.
        return _checked([step for step in optimize if not isinstance(step, str)], count)
    if optimize is None or isinstance(optimize, bool):
        return default_path(network) if optimize is not False else (tuple(range(count)),)
    equation, shapes = _problem(network)
    try:
        path, _ = opt_einsum.contract_path(equation, *shapes, shapes=True, optimize=optimize)
    except KeyError as error:
        raise ValueError(f"einsum: {error.args[0]}") from None
    return tuple(map(tuple, path))


def _checked(steps: list[Any], count: int) -> Path:
    path = tuple(map(tuple, steps))
    for step in path:
        if not step or len(set(step)) < len(step) or not set(step) <= set(range(count)):
            raise ValueError(f"einsum: step {step} of the path must name distinct operands among the {count} left")
        count -= len(step) - 1
    if count > 1:
        raise ValueError(f"einsum: the path leaves {count} operands, not one")
    return path


@lru_cache(maxsize=1024)
def default_path(network: Network) -> Path:
    count = len(network.operands)
    return (tuple(range(count)),) if count <= 2 else find_path(network, "auto")


def _rating(network: Network, path: Path) -> _Rating:
    equation, shapes = _problem(network)
    _, info = opt_einsum.contract_path(equation, *shapes, shapes=True, optimize=list(path))
    steps = ((frozenset(step[1]), frozenset(step[2].partition("->")[2])) for step in info.contraction_list)
    return _Rating(int(info.opt_cost), int(info.largest_intermediate), frozenset(steps))


def _every_path(count: int) -> Iterator[Path]:
    return itertools.product(*(itertools.combinations(range(left), 2) for left in range(count, 1, -1)))


@lru_cache(maxsize=1024)
def other_paths(network: Network) -> tuple[Path, ...]:
    """The next best orders by flops, and the one with the smallest intermediates."""
    if len(network.operands) <= _ENUMERATED:
        paths = list(_every_path(len(network.operands)))
    else:
        optimisers: list[Any] = ["greedy", opt_einsum.RandomGreedy(max_repeats=16, minimize="size")]
        if len(network.operands) <= 14:
            optimisers += [opt_einsum.DynamicProgramming(minimize=goal) for goal in ("flops", "size", "write")]
        paths = [find_path(network, optimiser) for optimiser in optimisers]
    default = _rating(network, default_path(network))
    rated = {_rating(network, path): path for path in reversed(paths)}
    ranked = sorted((r for r in rated if r != default), key=lambda r: (r.flops, r.largest, rated[r]))
    chosen = [rating for rating in ranked if rating.flops <= 4 * default.flops][:_ALTERNATIVES]
    leanest = min(ranked, key=lambda rating: rating.largest, default=default)
    if all(leanest.largest < rating.largest for rating in (default, *chosen)):
        chosen.append(leanest)
    return tuple(rated[rating] for rating in chosen)
