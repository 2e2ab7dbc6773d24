"""Programs to plan, over symbols. The first seven are DiMage's (Kong, Abu Yosef, Rountev and Sadayappan, SC 2023)."""

import functools
import itertools
import operator
import random
import re

import numpy as np
import opt_einsum

import daskmap as dm

N = 16_384


def matrices(count):
    return [dm.symbol((N, N)) for _ in range(count)]


def chain(*extents):
    return [functools.reduce(operator.matmul, (dm.symbol(extents[n : n + 2]) for n in range(len(extents) - 1)))]


def right_first():
    a, b, c = matrices(3)
    return [c @ (a @ b)]


def tree():
    a, b, c, d = matrices(4)
    return [(a @ b) @ (c @ d)]


def mttkrp(size=512, rank=512):
    x, (a, b, c) = dm.symbol((size,) * 3), (dm.symbol((size, rank)) for _ in range(3))
    return [
        dm.einsum("ijk,jr,kr->ir", x, b, c),
        dm.einsum("ijk,ir,kr->jr", x, a, c),
        dm.einsum("ijk,ir,jr->kr", x, a, b),
    ]


def four_index(size=256):
    c = dm.symbol((size, size))
    return [dm.einsum("pqrs,pi,qj,rk,sl->ijkl", dm.symbol((size,) * 4), c, c, c, c)]


def transformer(batch=64, length=2048, width=8192, heads=64):
    x = dm.symbol((batch, length, width))
    q, k, v = (dm.einsum("bse,ehd->bhsd", x, dm.symbol((width, heads, width // heads))) for _ in range(3))
    scores = dm.exp(dm.einsum("bhsd,bhtd->bhst", q, k))
    mixed = dm.einsum("bhst,bhtd->bhsd", scores / scores.sum(-1, keepdims=True), v)
    x = x + dm.einsum("bhsd,hde->bse", mixed, dm.symbol((heads, width // heads, width)))
    return [x + dm.maximum(x @ dm.symbol((width, 4 * width)), 0) @ dm.symbol((4 * width, width))]


def reused_weights(weights=3, batches=4):
    layers = matrices(weights)
    return [functools.reduce(operator.matmul, layers, dm.symbol((4 * N, N))) for _ in range(batches)]


def random_program(steps, seed=0):
    """Products and sums of matrices of mixed shapes. One step in four also reads an earlier result again."""
    rng = np.random.default_rng(seed)

    def extent():
        return int(rng.choice([N // 4, N // 2, N, 2 * N, 4 * N]))

    made = [dm.symbol((extent(), extent()))]
    while len(made) <= steps:
        left = made[-1].T if rng.random() < 0.3 else made[-1]
        earlier = [x for each in made[-12:-1] for x in (each, each.T) if x.shape[0] == left.shape[1]]
        if earlier and rng.random() < 0.25:
            right = earlier[rng.integers(len(earlier))]
            made.append(left + right.T if right.T.shape == left.shape else left @ right)
        else:
            made.append(left @ dm.symbol((left.shape[1], extent())))
    return made[-1:]


def tensor_network(qubits=30, gates=40, seed=0):
    """Two-qubit gates on a state of rank 30 whose extents are all 2."""
    rng = np.random.default_rng(seed)
    names = map(opt_einsum.get_symbol, range(qubits + 2 * gates))
    wires = [next(names) for _ in range(qubits)]
    terms = ["".join(wires)]
    for _ in range(gates):
        a, b = rng.choice(qubits, 2, replace=False)
        old, wires[a], wires[b] = wires[a] + wires[b], next(names), next(names)
        terms.append(old + wires[a] + wires[b])
    operands = (dm.symbol((2,) * len(term), complex) for term in terms)
    return [dm.einsum(f"{','.join(terms)}->{''.join(wires)}", *operands)]


def chain_widths(seed, products=40):
    rng = random.Random(seed)
    return [60_000, *(rng.choice([40_000, 60_000, 90_000]) for _ in range(products))]


def squared_chain(widths, rows=300_000):
    """Products that are each squared. On 128 × 8 devices of 80 GiB, the fastest plan of each does not fit."""
    x = dm.symbol((rows, widths[0]))
    for shape in itertools.pairwise(widths):
        x = x @ dm.symbol(shape)
        x = x * x
    return [x]


def random_case(seed):
    """Return random tensors, the nodes and devices of a machine, and a budget in which the fastest plan does not fit.

    The budget is 40% to 90% of that plan's peak. It may be too small for any plan.
    """
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return int(rng.choice(choices))

    makers = [
        lambda: random_program(pick(2, 4, 8, 12, 20), seed),
        lambda: random_program(pick(2, 4, 8, 12, 20), seed),
        lambda: squared_chain(chain_widths(seed, products=pick(2, 3, 6)), rows=pick(50_000, 300_000)),
        lambda: reused_weights(weights=pick(1, 2, 3), batches=pick(2, 3)),
        lambda: mttkrp(size=pick(1000, 1536, 2048), rank=pick(256, 1000)),
        lambda: four_index(size=pick(200, 256, 300)),
        lambda: transformer(batch=pick(16, 48), length=pick(1024, 2048)),
    ]
    tensors = makers[rng.integers(len(makers))]()
    nodes = int(rng.integers(1, 17))
    devices = pick(1, 2, 4, 8) if nodes > 1 else pick(2, 4, 8)
    peak_bytes = dm.plan(*tensors, machine=dm.Machine(nodes, devices, "100 TiB", copy_bandwidth=1)).peak_bytes
    return tensors, nodes, devices, int(peak_bytes * rng.uniform(0.4, 0.9))


def advised_budget(refusal):
    return int(re.search(r"memory=(\d+)\.$", str(refusal))[1])


def binding_case(seed):
    """Return the same as `random_case`, with the budget that a refusal names if that one is too small."""
    tensors, nodes, devices, budget = random_case(seed)
    try:
        dm.plan(*tensors, machine=dm.Machine(nodes, devices, budget))
    except dm.DoesNotFit as refusal:
        budget = advised_budget(refusal)
    return tensors, nodes, devices, budget


DIMAGE = {
    "2 products": lambda: chain(*[N] * 4),
    "3 products": lambda: chain(*[N] * 5),
    "4 products": lambda: chain(*[N] * 6),
    "C(AB)": right_first,
    "(AB)(CD)": tree,
    "((AB)(CD))E": lambda: [tree()[0] @ dm.symbol((N, N))],
    "MTTKRP, 3 modes": mttkrp,
}
OURS = {
    "tall chain": lambda: chain(16 * N, N // 4, N // 4, N // 4),
    "bottleneck chain": lambda: chain(2 * N, 2 * N, N // 8, 2 * N, 2 * N),
    "deep chain": lambda: chain(N // 4, 16 * N, N // 4, 4 * N),
    "four-index transform": four_index,
    "transformer block": transformer,
    "3 weights, 4 batches": reused_weights,
    "random, 20 Ops": lambda: random_program(20),
    "random, 100 Ops": lambda: random_program(100),
}
