"""Orders in which to contract many operands pairwise, from opt_einsum."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Protocol, TypeVar

import opt_einsum

from daskmap.ops.subscripts import Network

Path = tuple[tuple[int, ...], ...]
"""Each entry takes those operands off the list, and puts their contraction at its end."""

_MAX_ALTERNATIVES = 3
_MAX_FLOPS_RATIO = 4
"""A path counts among the next best only if it takes at most this many times the flops of the default path."""
_MAX_ENUMERATED = 5
"""Up to this many operands, every order is looked at."""
_MAX_FOR_DYNAMIC_PROGRAMMING = 14
"""With more operands, only the greedy searches run."""


class _Indexed(Protocol):
    @property
    def indices(self) -> Sequence[str]: ...


Operand = TypeVar("Operand", bound=_Indexed)


def follow_path(
    path: Path,
    operands: Sequence[Operand],
    output: tuple[str, ...],
    contract_pair: Callable[[list[Operand], tuple[str, ...], bool], Operand],
) -> Operand:
    """Contract one or two operands at a time. `contract_pair` gets those, the indices to keep, and if it is last."""
    pending = list(operands)
    # An index is summed as soon as neither a pending operand nor the output has it.
    uses_left = Counter(name for operand in operands for name in operand.indices)
    uses_left.update(output)

    def step(taken: list[Operand], is_last: bool) -> Operand:
        names = [name for operand in taken for name in operand.indices]
        uses_left.subtract(names)
        kept = output if is_last else tuple(name for name in dict.fromkeys(names) if uses_left[name])
        uses_left.update(kept)
        return contract_pair(taken, kept, is_last)

    for positions in path or ((0,),):
        taken = [pending[position] for position in sorted(positions)]
        pending = [operand for position, operand in enumerate(pending) if position not in positions]
        while len(taken) > 2:
            taken[:2] = [step(taken[:2], is_last=False)]
        pending.append(step(taken, is_last=not pending))
    return pending[0]


@dataclass(frozen=True, slots=True)
class _Rating:
    """The flops of a path, and the size of its largest intermediate result."""

    flops: int
    largest: int
    steps: frozenset[tuple[frozenset[str], frozenset[str]]]
    """They are equal for paths that differ only in the order of independent steps."""


def _equation_and_shapes(network: Network) -> tuple[str, list[tuple[int, ...]]]:
    """Return the network as opt_einsum takes it."""
    extents = dict(network.extents)
    symbols = {name: opt_einsum.get_symbol(n) for n, name in enumerate(extents)}
    inputs = []
    shapes = []
    for term in network.operands:
        names = [name for name in dict.fromkeys(term) if name is not None]
        inputs.append("".join(symbols[name] for name in names))
        shapes.append(tuple(max(extents[name], 1) for name in names))
    output = "".join(symbols[name] for name in network.output)
    return f"{','.join(inputs)}->{output}", shapes


def find_path(network: Network, optimize: Any) -> Path:
    """Return the path that `optimize` asks for. As in NumPy and opt_einsum, it is a flag, name, optimiser or path."""
    count = len(network.operands)
    if isinstance(optimize, list | tuple):
        if len(optimize) == 2 and isinstance(optimize[0], str) and isinstance(optimize[1], int | float):
            return find_path(network, optimize[0])  # NumPy's (name, memory limit); the mapper minds memory.
        return _check_path([step for step in optimize if not isinstance(step, str)], count)
    if optimize is False:
        return (tuple(range(count)),)
    if optimize is None or optimize is True:
        return default_path(network)
    equation, shapes = _equation_and_shapes(network)
    try:
        path, _ = opt_einsum.contract_path(equation, *shapes, shapes=True, optimize=optimize)
    except KeyError as error:
        raise ValueError(f"einsum: {error.args[0]}") from None
    return tuple(map(tuple, path))


def _check_path(steps: list[Any], count: int) -> Path:
    """Return a user's steps as a Path. Raises unless they contract `count` operands down to one."""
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
    """Return the path that opt_einsum picks by itself."""
    count = len(network.operands)
    return (tuple(range(count)),) if count <= 2 else find_path(network, "auto")


def _rate_path(network: Network, path: Path) -> _Rating:
    equation, shapes = _equation_and_shapes(network)
    _, info = opt_einsum.contract_path(equation, *shapes, shapes=True, optimize=list(path))
    steps = []
    for _, summed, step_equation, *_ in info.contraction_list:
        _, _, output = step_equation.partition("->")
        steps.append((frozenset(summed), frozenset(output)))
    return _Rating(int(info.opt_cost), int(info.largest_intermediate), frozenset(steps))


def _every_path(count: int) -> Iterator[Path]:
    pairs_by_step = (itertools.combinations(range(left), 2) for left in range(count, 1, -1))
    return itertools.product(*pairs_by_step)


def _candidate_paths(network: Network) -> list[Path]:
    count = len(network.operands)
    if count <= _MAX_ENUMERATED:
        return list(_every_path(count))
    optimisers: list[Any] = ["greedy", opt_einsum.RandomGreedy(max_repeats=16, minimize="size")]
    if count <= _MAX_FOR_DYNAMIC_PROGRAMMING:
        optimisers += [opt_einsum.DynamicProgramming(minimize=goal) for goal in ("flops", "size", "write")]
    return [find_path(network, optimiser) for optimiser in optimisers]


@lru_cache(maxsize=1024)
def other_paths(network: Network) -> tuple[Path, ...]:
    """Return the next best paths by flops, and the one with the smallest intermediates."""
    paths = _candidate_paths(network)
    default = _rate_path(network, default_path(network))
    rated = {_rate_path(network, path): path for path in reversed(paths)}
    ranked = [rating for rating in rated if rating != default]
    ranked.sort(key=lambda rating: (rating.flops, rating.largest, rated[rating]))
    affordable = [rating for rating in ranked if rating.flops <= _MAX_FLOPS_RATIO * default.flops]
    chosen = affordable[:_MAX_ALTERNATIVES]
    leanest = min(ranked, key=lambda rating: rating.largest, default=default)
    if all(leanest.largest < rating.largest for rating in (default, *chosen)):
        chosen.append(leanest)
    return tuple(rated[rating] for rating in chosen)
