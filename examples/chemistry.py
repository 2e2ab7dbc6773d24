"""MP2, and the ladder term of CCSD, from integrals that PySCF builds on the workers. It needs PySCF.

No process ever holds all the integrals. Both results are checked against PySCF's own.
"""

import numpy as np
from mp2 import mp2_energy
from pyscf import ao2mo, gto, mp, scf

import daskmap as dm

WATER_DIMER = """
O -1.551 -0.115 0.000; H -1.934 0.763 0.000; H -0.600 0.041 0.000
O  1.351  0.111 0.000; H  1.680 -0.374 -0.759; H 1.680 -0.374 0.759
"""


def integrals(atoms, basis):
    """(pq|rs). PySCF computes whole shells, so a worker takes those that meet its box, and trims them."""
    starts = gto.M(atom=atoms, basis=basis).ao_loc_nr()

    def box(slices):
        shells = [(np.searchsorted(starts, s.start, "right") - 1, np.searchsorted(starts, s.stop)) for s in slices]
        block = gto.M(atom=atoms, basis=basis).intor("int2e", shls_slice=np.ravel(shells).tolist())
        firsts = (starts[first] for first, _ in shells)
        return block[tuple(slice(s.start - first, s.stop - first) for s, first in zip(slices, firsts, strict=True))]

    return dm.from_function(box, (starts[-1],) * 4, float)


def compare(atoms, basis):
    molecule = gto.M(atom=atoms, basis=basis, verbose=0)
    field, occupied = scf.RHF(molecule).run(conv_tol=1e-11), molecule.nelectron // 2
    reference, virtual = mp.MP2(field).run(), field.mo_coeff[:, occupied:]

    eri = integrals(atoms, basis)
    energy = mp2_energy(eri, field.mo_coeff, field.mo_energy, occupied)
    # The mapper orders these five products, and never forms the integrals over four virtual orbitals.
    ladder = dm.einsum("pqrs,pa,qc,rb,sd,ijcd->ijab", eri, *[virtual] * 4, reference.t2)
    plan = dm.plan(energy, ladder, into="client", spread=True)
    print(plan)
    run = plan.run()

    vvvv = ao2mo.restore(1, ao2mo.kernel(molecule, virtual), virtual.shape[1])
    expected = reference.e_corr, np.einsum("acbd,ijcd->ijab", vvvv, reference.t2, optimize=True)
    print(f"{molecule.nao} orbitals on {run.devices_used} devices; the MP2 energy is {run.results[0]:.9f} hartree")
    for name, ours, theirs in zip(("MP2", "The ladder term"), run.results, expected, strict=True):
        print(f"{name} differs from PySCF's by {np.abs(ours - theirs).max():.1e}")


if __name__ == "__main__":
    with dm.local_cluster(nodes=2, devices_per_node=2):
        compare(WATER_DIMER, "cc-pvdz")
