"""The CCSD(T) energy of benzene, from plain equations. Only the inputs know of symmetry. It needs PySCF.

The closed-shell CCSD equations are those of Hirata, Podeszwa, Tobita and Bartlett, J. Chem. Phys. 120, 2581 (2004), for
canonical orbitals, and the triples are the closed-shell form of the (T) of Raghavachari et al. (1989).
"""

import argparse
import itertools
from typing import Any, NamedTuple

import numpy as np
from pyscf import ao2mo, gto, scf

import daskmap as dm
from daskmap import einsum

CARBON_RADIUS, HYDROGEN_RADIUS = 1.39, 2.48
"""In ångström."""
INTEGRAL_SWAPS = [(1, 0, 2, 3), (0, 1, 3, 2), (2, 3, 0, 1)]
"""(pq|rs) = (qp|rs) = (pq|sr) = (rs|pq)."""
DIIS_VECTORS = 6


class Integrals(NamedTuple):
    """The orbital energies, and blocks of (pq|rs) over occupied and virtual orbitals."""

    occupied: Any
    virtual: Any
    oooo: Any
    ovoo: Any
    ovov: Any
    oovv: Any
    ovvv: Any
    vvvv: Any


def symmetry_of(block, irreps):
    """That of a block of integrals, such as "ovov". `irreps` has PySCF's numbers for each kind of orbital."""
    # Irreps of D2h and its subgroups multiply as their numbers XOR, so each bit is a charge modulo 2.
    charges = [irreps[kind][:, None] >> np.arange(3) & 1 for kind in block]
    candidates = INTEGRAL_SWAPS if len(block) == 4 else []
    swaps = [(axes, 1) for axes in candidates if "".join(block[axis] for axis in axes) == block]
    return dm.Symmetry(charges, modulus=2, permutations=swaps)


def integrals_of(field, with_symmetry=True):
    """The integrals of a converged Hartree-Fock calculation."""
    is_kind = {"o": field.mo_occ > 0, "v": field.mo_occ == 0}
    labels = field.get_orbsym() % 10 if field.mol.symmetry else np.zeros(len(field.mo_occ), int)
    irreps = {kind: labels[mask] for kind, mask in is_kind.items()}
    atomic = field.mol.intor("int2e", aosym="s8")

    def block(name):
        orbitals = [field.mo_coeff[:, is_kind[kind]] for kind in name]
        array = ao2mo.general(atomic, orbitals, compact=False).reshape([each.shape[1] for each in orbitals])
        return dm.asarray(array, name=name, symmetry=symmetry_of(name, irreps) if with_symmetry else None)

    energies = [field.mo_energy[mask] for mask in is_kind.values()]
    return Integrals(*dm.persist(*energies, *map(block, Integrals._fields[2:])))


def gaps(g, pairs):
    """The energy denominator of an excitation of so many electrons, with the occupied axes first."""
    axes = range(2 * pairs)
    levels = [g.occupied] * pairs + [-g.virtual] * pairs
    return sum(dm.expand_dims(each, [other for other in axes if other != axis]) for axis, each in enumerate(levels))


def first_amplitudes(g):
    """Those of MP2. The singles are zeros with the symmetry of the occupied and virtual orbitals."""
    return dm.zeros_like(einsum("iajj->ia", g.ovoo)), g.ovov.transpose(0, 2, 1, 3) / gaps(g, 2)


def update(t1, t2, g):
    """The next amplitudes, and the correlation energy of the present ones."""
    singles_squared = einsum("ia,jb->ijab", t1, t1)
    tau = t2 + singles_squared
    u2 = 2 * t2 - t2.transpose(0, 1, 3, 2)
    l_ovov = 2 * g.ovov - g.ovov.transpose(0, 3, 2, 1)
    l_ovoo = 2 * g.ovoo - g.ovoo.transpose(2, 1, 0, 3)
    direct = einsum("kcad,id->iakc", g.ovvv, t1)
    exchange = einsum("kdac,id->iakc", g.ovvv, t1)
    paired = einsum("kdac,ijcd->ijka", g.ovvv, tau)

    f_oo = einsum("kcld,ilcd->ki", l_ovov, tau)
    f_vv = -einsum("kcld,klad->ac", l_ovov, tau)
    f_ov = einsum("kcld,ld->kc", l_ovov, t1)
    r1 = (
        einsum("ac,ic->ia", f_vv, t1)
        - einsum("ki,ka->ia", f_oo, t1)
        + einsum("kc,kica->ia", f_ov, u2)
        + einsum("kc,ic,ka->ia", f_ov, t1, t1)
        + 2 * einsum("kcia,kc->ia", g.ovov, t1)
        - einsum("kiac,kc->ia", g.oovv, t1)
        + 2 * einsum("ikka->ia", paired)
        - einsum("kika->ia", paired)
        - einsum("lcki,klac->ia", l_ovoo, tau)
    )

    l_oo = f_oo + einsum("lcki,lc->ki", l_ovoo, t1)
    l_vv = f_vv + 2 * einsum("kakc->ac", exchange) - einsum("kakc->ac", direct)
    dressing = einsum("lcki,jc->klij", g.ovoo, t1)
    w_oooo = (
        g.oooo.transpose(0, 2, 1, 3)
        + dressing
        + dressing.transpose(1, 0, 3, 2)
        + einsum("kcld,ijcd->klij", g.ovov, tau)
    )
    w_exchange = (
        g.oovv.transpose(1, 2, 0, 3)
        + exchange
        - einsum("lcki,la->iakc", g.ovoo, t1)
        - einsum("lckd,ilda->iakc", g.ovov, 0.5 * t2 + singles_squared)
    )
    w_ring = (
        2 * (g.ovov + direct)
        - (g.oovv.transpose(1, 2, 0, 3) + exchange)
        - einsum("kcli,la->iakc", l_ovoo, t1)
        + einsum("ldkc,ilad->iakc", l_ovov, 0.5 * u2 - singles_squared.transpose(0, 1, 3, 2))
    )
    w_ooov = (
        g.ovoo.transpose(0, 2, 3, 1)
        + einsum("kcia,jc->ijka", g.ovov, t1)
        + einsum("kjac,ic->ijka", g.oovv, t1)
        + paired
    )
    crossed = einsum("iakc,kjbc->ijab", w_exchange, t2)
    half = (
        einsum("ac,ijcb->ijab", l_vv, t2)
        - einsum("ki,kjab->ijab", l_oo, t2)
        + direct.transpose(0, 2, 1, 3)
        - einsum("ijka,kb->ijab", w_ooov, t1)
        + 0.5 * einsum("iakc,kjcb->ijab", w_ring, u2)
        - 0.5 * crossed
        - crossed.transpose(0, 1, 3, 2)
    )
    r2 = (
        g.ovov.transpose(0, 2, 1, 3)
        + einsum("klij,klab->ijab", w_oooo, tau)
        + einsum("acbd,ijcd->ijab", g.vvvv, tau)
        + half
        + half.transpose(1, 0, 3, 2)
    )
    return r1 / gaps(g, 1), r2 / gaps(g, 2), einsum("iajb,ijab->", l_ovov, tau)


def triples_energy(t1, t2, g):
    """The (T) correction."""
    orders = list(itertools.permutations(range(3)))

    def over_pairs(x):
        """The sum over all orders of the pairs ia, jb and kc."""
        return sum(x.transpose(*order, *(3 + axis for axis in order)) for order in orders)

    w = over_pairs(einsum("iabd,kjcd->ijkabc", g.ovvv, t2) - einsum("iajl,lkbc->ijkabc", g.ovoo, t2))
    v = w + over_pairs(einsum("iajb,kc->ijkabc", g.ovov, t1)) / 2
    weights = [4, -2, -2, 1, 1, -2]
    z = sum(
        weight * w.transpose(0, 1, 2, *(3 + axis for axis in order))
        for weight, order in zip(weights, orders, strict=True)
    )
    return (z * v / gaps(g, 3)).sum() / 3


class Ccsd:
    """Iterates the amplitudes, with Pulay's DIIS. Only numbers leave the workers."""

    def __init__(self, integrals):
        self.integrals = integrals
        self.update = dm.jit(update)
        self.amplitudes = dm.persist(*first_amplitudes(integrals))
        self.trials = []
        self.errors = []
        self.overlaps = np.zeros((0, 0))
        self.energy = 0.0

    def iterate(self):
        """Take one step, and return the norm of the change in the amplitudes."""
        *trial, energy = self.update(*self.amplitudes, self.integrals)
        error = dm.persist(*(new - old for new, old in zip(trial, self.amplitudes, strict=True)))
        kept = slice(1 - DIIS_VECTORS, None)
        self.trials = [*self.trials[kept], trial]
        self.errors = [*self.errors[kept], error]
        self.energy, *overlaps = dm.compute(energy, *(sum(map(np.vdot, error, other)) for other in self.errors))
        self.overlaps = np.pad(self.overlaps[kept, kept], (0, 1))
        self.overlaps[-1] = self.overlaps[:, -1] = overlaps
        weights = np.linalg.solve(self.overlaps, np.ones(len(overlaps)))
        weights /= weights.sum()
        self.amplitudes = dm.persist(*(sum(map(np.multiply, weights, each)) for each in zip(*self.trials, strict=True)))
        return overlaps[-1] ** 0.5

    def solve(self, tolerance=1e-8, most_iterations=100):
        """Iterate until the amplitudes settle, and return them."""
        for _ in range(most_iterations):
            if self.iterate() < tolerance:
                return self.amplitudes
        raise RuntimeError(f"CCSD has not converged in {most_iterations} iterations")


def benzene():
    angles = np.radians(np.arange(0, 360, 60))
    rings = [("C", CARBON_RADIUS), ("H", HYDROGEN_RADIUS)]
    return [(atom, (r * np.cos(angle), r * np.sin(angle), 0)) for atom, r in rings for angle in angles]


def hartree_fock(atoms, basis, symmetry):
    molecule = gto.M(atom=atoms, basis=basis, symmetry=symmetry, verbose=0, max_memory=12_000)
    return scf.RHF(molecule).run(conv_tol=1e-12, conv_tol_grad=1e-8)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--basis", default="cc-pvdz")
    field = hartree_fock(benzene(), parser.parse_args().basis, "D2h")
    print(f"Hartree-Fock  {field.e_tot:15.10f}")
    with dm.local_cluster(devices_per_node=2):
        solver = Ccsd(integrals_of(field))
        t1, t2 = solver.solve()
        print(f"CCSD          {solver.energy:15.10f}")
        print(f"(T)           {float(triples_energy(t1, t2, solver.integrals)):15.10f}")
    print(f"The doubles are {t2}, with {t2.symmetry}.")


if __name__ == "__main__":
    main()
