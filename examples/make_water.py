"""Writes water.npz, the input of mp2.py: restricted Hartree-Fock on water in cc-pVDZ. Needs PySCF."""

from pathlib import Path

import numpy as np
from pyscf import gto, mp, scf

molecule = gto.M(atom="O 0 0 0; H 0 0.757 0.587; H 0 -0.757 0.587", basis="cc-pvdz", verbose=0)
hartree_fock = scf.RHF(molecule).run(conv_tol=1e-12)
np.savez_compressed(
    Path(__file__).with_name("water.npz"),
    eri=molecule.intor("int2e", aosym="s8"),  # One of each eight integrals that symmetry makes equal.
    mo_coeff=hartree_fock.mo_coeff,
    mo_energy=hartree_fock.mo_energy,
    nocc=molecule.nelectron // 2,
    e_mp2=mp.MP2(hartree_fock).run().e_corr,
)
