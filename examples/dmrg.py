"""The ground state of a Heisenberg chain by two-site DMRG (White, 1992), with the total spin along z conserved.

Only the Hamiltonian and the first state declare charges. Each bond gets its own from an SVD.
"""

import argparse

import numpy as np
from scipy.linalg import eigh_tridiagonal

import daskmap as dm

SPINS = [1, -1]
"""Twice the spin along z of each state of a site."""
CHANNELS = [0, 2, -2, 0, 0]
"""The charge of each operator that the left part of the chain hands on: 1, S+, S-, Sz and its energy."""
LANCZOS_STEPS = 8


def heisenberg_operator():
    """The matrix product operator of one site. Its axes are the two channels, the bra and the ket."""
    raising = np.array([[0.0, 1.0], [0.0, 0.0]])
    along_z = np.diag([0.5, -0.5])
    operator = np.zeros((5, 5, 2, 2))
    operator[0, :4] = np.eye(2), raising, raising.T, along_z
    operator[1:, 4] = raising.T / 2, raising / 2, along_z, np.eye(2)
    return operator


def operator_symmetry():
    return dm.Symmetry([CHANNELS, CHANNELS, SPINS, SPINS], signs=[1, -1, 1, -1])


@dm.jit
def lanczos_step(vector, previous, beta, left, operator, right):
    """The next Lanczos vector of the two sites' Hamiltonian, and the two new entries of its tridiagonal form."""
    image = dm.einsum("wxa,astb,wvps,vuqt,uyb->xpqy", left, vector, operator, operator, right)
    alpha = np.vdot(vector, image)
    rest = image - alpha * vector - beta * previous
    norm = dm.linalg.norm(rest)
    return rest / norm, dm.stack([alpha, norm])


def lowest_state(guess, left, operator, right):
    vectors = [(guess / dm.linalg.norm(guess)).persist()]
    alphas, betas = [], [0.0]
    while len(alphas) < LANCZOS_STEPS and (not alphas or betas[-1] > 1e-10):
        vector, entries = lanczos_step(vectors[-1], vectors[-2:][0], betas[-1], left, operator, right)
        alpha, beta = entries.compute().tolist()
        vectors.append(vector)
        alphas.append(alpha)
        betas.append(beta)
    energies, states = eigh_tridiagonal(alphas, betas[1:-1])
    return energies[0], sum(weight * vector for weight, vector in zip(states[:, 0], vectors, strict=False))


def two_site_step(guess, left, operator, right, bond, cutoff=1e-10):
    """Optimise two sites, and split them again. Return the energy and the truncated SVD."""
    energy, state = lowest_state(guess, left, operator, right)
    rows, _, _, columns = state.shape
    u, s, vh = dm.linalg.svd(state.reshape(2 * rows, 2 * columns), full_matrices=False)
    kept = min(int((s > cutoff).sum()), bond)
    return energy, dm.persist(u[:, :kept].reshape(rows, 2, kept), s[:kept], vh[:kept].reshape(kept, 2, columns))


def ground_energy(length, bond, sweeps):
    """Sweep from the Néel state. After each sweep the chain is turned around, so that all sweeps go to the right."""

    def basis_state(number, charges, shape):
        on_all_axes = [charges if extent > 1 else [0] for extent in shape]
        vector = np.eye(len(charges))[number].reshape(shape)
        return dm.asarray(vector, symmetry=dm.Symmetry(on_all_axes, total=charges[number]))

    def extend(environment, operator, site):
        return dm.einsum("wxa,xpy,wvps,asb->vyb", environment, site, operator, site).persist()

    operator = dm.asarray(heisenberg_operator(), symmetry=operator_symmetry())
    sites = [basis_state(number % 2, SPINS, (1, 2, 1)) for number in range(length)]
    lefts = [basis_state(0, CHANNELS, (5, 1, 1))]
    rights = [basis_state(4, CHANNELS, (5, 1, 1))]
    for site in sites[:1:-1]:
        rights.append(extend(rights[-1], operator.transpose(1, 0, 2, 3), site.T))
    for _ in range(sweeps):
        for n in range(length - 1):
            guess = dm.tensordot(sites[n], sites[n + 1], 1)
            energy, (u, s, vh) = two_site_step(guess, lefts[-1], operator, rights[-1], bond)
            sites[n : n + 2] = u, s[:, None, None] * vh
            if n < length - 2:
                lefts.append(extend(lefts[-1], operator, u))
                rights.pop()
        sites = [site.T for site in reversed(sites)]
        lefts, rights, operator = rights, lefts, operator.transpose(1, 0, 2, 3)
    return energy, sites


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--length", type=int, default=16)
    parser.add_argument("--bond", type=int, default=64)
    parser.add_argument("--sweeps", type=int, default=6)
    arguments = parser.parse_args()
    energy, sites = ground_energy(arguments.length, arguments.bond, arguments.sweeps)
    print(f"The energy is {energy:.10f}, and the middle site is {sites[arguments.length // 2]}.")


if __name__ == "__main__":
    main()
