"""One two-site DMRG step of a Heisenberg chain, as `examples/dmrg.py` writes it, beside our dense run and symmray.

A step is eight Lanczos iterations and a truncated SVD. The environments and the first state are random. Their bonds
have the sectors of a long chain: a Gaussian in the spin along z. A time is the best of the repeats, in which the sides
take turns. The dense step runs once. symmray has every core, and the faster of its two ways to contract.
"""

import argparse
from functools import partial

import numpy as np
import symmray
from example_code import example
from printing import print_host, print_row
from scipy.linalg import eigh_tridiagonal
from timing import seconds_of

import daskmap as dm

DMRG = example("dmrg")
SPINS, CHANNELS = np.array(DMRG["SPINS"]), np.array(DMRG["CHANNELS"])
SPIN_SPREAD = 1.3
"""The standard deviation of the spin along z among a bond's states."""


def random_problem(bond):
    """The first state, the left environment, the operator and the right one: each an array, its charges and signs."""
    rng = np.random.default_rng(0)
    spins = np.arange(-6, 7)
    bounds = np.cumsum(np.exp(-0.5 * (spins / SPIN_SPREAD) ** 2))
    charges = np.repeat(2 * spins, np.diff(np.round(bond * bounds / bounds[-1]).astype(int), prepend=0))

    def random(axes, signs):
        is_allowed = sum(np.ix_(*map(np.multiply, axes, signs))) == 0
        return rng.standard_normal(is_allowed.shape) * is_allowed / bond**0.5, axes, signs

    def environment(signs, unit):
        array, axes, _ = random([CHANNELS, charges, charges], signs)
        array[2] = array[1].T
        array[[0, 3, 4]] += array[[0, 3, 4]].transpose(0, 2, 1)
        array[unit] = np.eye(bond)
        return array, axes, signs

    operator = DMRG["heisenberg_operator"](), [CHANNELS, CHANNELS, SPINS, SPINS], [1, -1, 1, -1]
    state = random([charges, SPINS, SPINS, charges], [1, 1, 1, -1])
    return state, environment([-1, 1, -1], unit=0), operator, environment([1, -1, 1], unit=4)


def our_step(tensors, bond):
    energy, factors = DMRG["two_site_step"](*tensors, bond)
    dm.wait(*factors)
    return energy


def symmray_step(tensors, bond, mode):
    guess, left, operator, right = tensors
    contract = partial(symmray.tensordot, mode=mode)
    vectors = [guess / guess.norm()]
    alphas, betas = [], [0.0]
    for _ in range(DMRG["LANCZOS_STEPS"]):
        image = contract(left, vectors[-1], ([2], [0]))
        image = contract(image, operator, ([0, 2], [0, 3]))
        image = contract(image, operator, ([3, 1], [0, 3]))
        image = contract(image, right, ([3, 1], [0, 2]))
        alphas.append(contract(vectors[-1].conj(), image, 4))
        rest = image - alphas[-1] * vectors[-1] - betas[-1] * vectors[-2:][0]
        betas.append(rest.norm())
        vectors.append(rest / betas[-1])
    energies, states = eigh_tridiagonal(alphas, betas[1:-1])
    first, *others = (float(weight) * vector for weight, vector in zip(states[:, 0], vectors, strict=False))
    u, _, vh = symmray.linalg.svd_truncated(sum(others, first).fuse((0, 1), (2, 3)), max_bond=bond, absorb=None)
    u.unfuse(0), vh.unfuse(1)
    return energies[0]


def measure(where, bond, repeats, with_dense):
    problem = random_problem(bond)
    symmetric = dm.persist(*(dm.asarray(array, symmetry=dm.Symmetry(axes, signs)) for array, axes, signs in problem))
    theirs = [
        symmray.U1Array.from_dense(array, [each.tolist() for each in axes], [sign < 0 for sign in signs], charge=0)
        for array, axes, signs in problem
    ]
    steps = [
        partial(our_step, symmetric, bond),
        *(partial(symmray_step, theirs, bond, mode) for mode in ("fused", "blockwise")),
    ]
    if with_dense:
        steps.append(partial(our_step, dm.persist(*(array for array, _, _ in problem)), bond))
    energies = []
    first = [seconds_of(lambda step=step: energies.append(step())) for step in steps]
    np.testing.assert_allclose(energies, energies[0], rtol=1e-10)
    dense = first[3:]
    ours, fused, blockwise = np.min([[seconds_of(step) for step in steps[:3]] for _ in range(repeats)], axis=0)
    peer = min(fused, blockwise)
    print_row(where, ours, first[0], peer, peer / ours, *([dense[0], dense[0] / ours] if dense else ["", ""]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bond", type=int, default=2000)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--no-dense", action="store_true", help="leave out the dense run, which takes minutes")
    arguments = parser.parse_args()
    print_host()
    print_row(
        "daskmap runs", "daskmap, s", "its first step, s", "symmray, s", "ratio", "dense, s", "ratio", heading=True
    )
    measure("in this process", arguments.bond, arguments.repeats, not arguments.no_dense)
    with dm.local_cluster(devices_per_node=2, threads_per_worker=1):
        measure("on two workers", arguments.bond, arguments.repeats, not arguments.no_dense)


if __name__ == "__main__":
    main()
